"""Predicting the start of a conversation's next prompt, to compute it while the engine is idle."""

from collections.abc import Sequence
from dataclasses import replace

from omlx_lite.chat.messages import is_empty_turn
from omlx_lite.chat.prompt_builder import Prompt, build_prompt
from omlx_lite.errors import RequestError
from omlx_lite.sequences import count_common_prefix
from omlx_lite.serving.request_renderer import RenderedRequest
from omlx_lite.types import Message, Tool


def predict_next_prompts(rendered: RenderedRequest, turn: Message, is_stored: bool) -> list[Prompt]:
    """Return likely prompts through the end of `turn`, except those that may not be stored."""
    model, messages = rendered.scope.model, rendered.messages
    if not model.config.prefill_ahead or is_empty_turn(turn):
        return []
    if not model.config.replay_reasoning:
        echoes_reasoning = any(message.reasoning for message in messages)
        turn = replace(turn, token_ids=(), reasoning=turn.reasoning if echoes_reasoning else "")
    retention = model.template.get_retention(rendered.template_kwargs)
    shows_reasoning = turn.reasoning and (
        retention.in_tool_loop if turn.tool_calls else retention.in_history
    )
    if shows_reasoning and model.config.cache_reasoning_output is False:
        return []
    histories = [] if is_stored and _is_rendered_verbatim(rendered, turn) else [messages]
    if messages[-1].note and not turn.tool_calls:  # a new response format may be for one turn
        histories.append([*messages[:-1], replace(messages[-1], note="")])
    prompts = (
        _render_through_turn(rendered, [*h, turn], rendered.request.tools) for h in histories
    )
    return [prompt for prompt in prompts if prompt.token_ids]


def _is_rendered_verbatim(rendered: RenderedRequest, turn: Message) -> bool:
    """Renders the turn alone, which is much faster than with a long history."""
    token_ids = _render_through_turn(rendered, [Message("user", "a"), turn], tools=()).token_ids[
        :-1
    ]
    return bool(turn.token_ids) and token_ids[-len(turn.token_ids) :] == list(turn.token_ids)


def _render_through_turn(
    rendered: RenderedRequest, messages: list[Message], tools: Sequence[Tool]
) -> Prompt:
    model = rendered.scope.model

    def render_followed_by(text: str) -> Prompt:
        following = [Message("tool", text) for _ in messages[-1].tool_calls] or [
            Message("user", text)
        ]
        return build_prompt(
            model.template,
            [*messages, *following],
            tools,
            rendered.template_kwargs,
            model.max_model_len,
            images=rendered.images,
        )

    try:
        prompt = render_followed_by("a")
        if prompt.turns:
            end = prompt.turns[-1].end
        else:
            end = count_common_prefix(prompt.token_ids, render_followed_by("?").token_ids) - 1
    except RequestError:
        return Prompt()
    max_model_len = model.max_len_with_images if prompt.images else model.max_model_len
    return Prompt(prompt.token_ids[:end], prompt.images) if 0 < end < max_model_len else Prompt()
