"""The variables that a request's chat template is rendered with."""

from omlx_lite.chat.template import REASONING_EFFORTS, ChatTemplate
from omlx_lite.config import ModelConfig
from omlx_lite.errors import RequestError
from omlx_lite.types import ChatRequest, Json

_RESERVED_NAMES = {
    *("messages", "tools", "documents", "chat_template", "conversations"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


def resolve_template_kwargs(
    template: ChatTemplate, config: ModelConfig, request: ChatRequest
) -> Json:
    """In rising precedence: our defaults, models.yaml, the request's fields, its kwargs."""
    kwargs: Json = {"preserve_thinking": True} if template.supports_preserve_thinking else {}
    enable_thinking = request.enable_thinking
    if not request.thinks_by_default:
        kwargs["enable_thinking"] = False
    elif enable_thinking is None and request.reasoning_effort:
        enable_thinking = True
    kwargs |= config.chat_template_kwargs
    for source in (
        {"preserve_thinking": config.preserve_thinking},
        {"enable_thinking": enable_thinking, "reasoning_effort": request.reasoning_effort},
        request.template_kwargs,
    ):
        kwargs |= {name: value for name, value in source.items() if value not in (None, "")}
    _check_kwargs(kwargs)
    effort = kwargs.pop("reasoning_effort", None)
    if effort == "none":
        kwargs["enable_thinking"] = request.template_kwargs.get("enable_thinking", False)
    elif effort in REASONING_EFFORTS:
        kwargs["reasoning_effort"] = template.find_nearest_effort(effort)
    elif effort is not None:
        message = f"reasoning_effort must be one of: none, {', '.join(REASONING_EFFORTS)}."
        raise RequestError(message, param="reasoning_effort")
    return kwargs


def _check_kwargs(kwargs: Json) -> None:
    if reserved_names := _RESERVED_NAMES & kwargs.keys():
        message = f"chat_template_kwargs may not set {min(reserved_names)}."
        raise RequestError(message, param="chat_template_kwargs")
    for name in ("enable_thinking", "preserve_thinking"):
        if not isinstance(kwargs.get(name, True), bool):
            message = f"chat_template_kwargs.{name} must be true or false."
            raise RequestError(message, param="chat_template_kwargs")
