"""A chat request in, a prompt out: validation, replay and rendering."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from itertools import accumulate, pairwise

from omlx_lite.chat.messages import is_empty_turn, normalize_messages
from omlx_lite.chat.prompt_builder import Prompt, build_prompt
from omlx_lite.chat.template_kwargs import resolve_template_kwargs
from omlx_lite.chat.tools import format_tool_definition, sort_keywords
from omlx_lite.errors import ContextOverflowError, RequestError
from omlx_lite.images import IMAGE_MARKER, ImageInput
from omlx_lite.json_codec import format_json, iterate_values
from omlx_lite.serving.image_resolver import resolve_images
from omlx_lite.serving.replay import History, ReplayScope, replay_history, replay_named_record
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.storage.database import suppress_database_errors
from omlx_lite.storage.turn_store import TurnRecord, TurnStore
from omlx_lite.types import ChatRequest, Json, Message

# Replay leaves this many tokens for the output, or a quarter of the context, if no limit is set.
DEFAULT_OUTPUT_TOKENS = 32768
# Counting tokens is allowed up to this multiple of the context length.
COUNT_LIMIT_FACTOR = 8


@dataclass(frozen=True)
class RenderedRequest:
    request: ChatRequest
    template_kwargs: Json
    scope: ReplayScope
    history: History
    messages: list[Message]  # as rendered: the history without its empty turns
    assistant_prefill: Message  # the start of the turn, if the client wrote it
    format_digest: bytes | None
    images: dict[str, ImageInput]
    prompt: Prompt


def render_request(
    model: ServedModel, request: ChatRequest, store: TurnStore, only_counts: bool = False
) -> RenderedRequest:
    """Raises RequestError. With `only_counts`, the prompt may exceed the context length."""
    has_images = model.takes_images and any(message.images for message in request.messages)
    max_model_len = model.max_len_with_images if has_images else model.max_model_len
    max_prompt_tokens = max_model_len * (COUNT_LIMIT_FACTOR if only_counts else 1)
    _check_tools(model, request)
    named_record = _find_named_record(store, request)
    if named_record and isinstance(named_record.reasoning, dict):
        effort = named_record.reasoning.get("effort") or request.reasoning_effort
        request = replace(request, reasoning_effort=effort)
    kwargs = resolve_template_kwargs(model.template, model.config, request)
    # Rendering copies text several times, so oversized input is refused first.
    model.tokenizer.check_length(_list_texts(model, request, kwargs), max_prompt_tokens)
    request, images = resolve_images(model, request, max_prompt_tokens)
    messages, prefill = _split_prefill(request)
    scope = ReplayScope(
        model,
        model.template.is_thinking_enabled(kwargs),
        _hash_tools(request),
        request.options.cache_salt,
    )
    history = History(messages)
    if model.config.replay_reasoning:
        with suppress_database_errors("replay reasoning"):
            history = replay_history(store, messages, scope)
    if named_record and named_record not in history.restored.values():
        replay_named_record(history, named_record, request.replay_call_id or "")
    format_digest = _add_format_note(history, request)

    def render_history(history: History) -> RenderedRequest:
        messages = [message for message in history.messages if not is_empty_turn(message)]
        if not messages:
            raise RequestError("messages: no message has any content.", param="messages")
        prompt = build_prompt(
            model.template, messages, request.tools, kwargs, max_prompt_tokens, prefill, images
        )
        return RenderedRequest(
            request, kwargs, scope, history, messages, prefill, format_digest, images, prompt
        )

    rendered = _fit_reasoning(
        history, render_history, max_model_len - _get_output_reserve(max_model_len, request)
    )
    if not only_counts and len(rendered.prompt.token_ids) >= max_model_len:
        raise ContextOverflowError(len(rendered.prompt.token_ids), max_model_len)
    return rendered


def _check_tools(model: ServedModel, request: ChatRequest) -> None:
    if request.tools and not model.template.supports_tools:
        raise RequestError(
            f"The chat template of model {model.name!r} does not support `tools`. "
            "Set `chat_template: inline` for it in models.yaml.",
            param="tools",
        )
    if request.tool_choice == "required" and not request.callable_tools:
        raise RequestError("tool_choice requires a tool that is not in tools.", param="tool_choice")


def _find_named_record(store: TurnStore, request: ChatRequest) -> TurnRecord | None:
    with suppress_database_errors("read the named record"):
        if request.replay_call_id and (record := store.find_record(request.replay_call_id)):
            store.extend_expiry([record])
            return record
    return None


def _list_texts(model: ServedModel, request: ChatRequest, kwargs: Json) -> list[str]:
    """Return the request's strings that the prompt is certain to hold."""
    messages = request.messages
    texts = [
        IMAGE_MARKER.sub("", message.text) if message.images else message.text
        for message in messages
        if message.role != "assistant" or "<think>" not in message.text[:64]
    ]
    if model.template.get_retention(kwargs).in_history:
        texts += [message.reasoning for message in messages]
    values = [call.arguments for message in messages for call in message.tool_calls]
    values += [
        {"": t.description, **(t.parameters or {})} for t in request.tools if not t.is_deferred
    ]
    values += [request.response_format.schema or {}] if request.response_format else []
    return texts + [item for value in values for item in iterate_values(value) if type(item) is str]


def _split_prefill(request: ChatRequest) -> tuple[list[Message], Message]:
    messages = normalize_messages(request.messages)
    if not request.continues_final_message:
        return messages, Message("assistant")
    if not messages or messages[-1].role != "assistant" or messages[-1].tool_calls:
        message = "Only a final assistant message without tool calls can be continued."
        raise RequestError(message, param="messages")
    return messages[:-1], messages[-1]


def _hash_tools(request: ChatRequest) -> bytes:
    definitions = [format_tool_definition(tool) for tool in request.tools if not tool.is_deferred]
    return sha256(format_json(definitions).encode()).digest()


def _add_format_note(history: History, request: ChatRequest) -> bytes | None:
    """Show the response schema as late as the cached prefix allows. Return the note's digest.

    That is before the new turn, or before the latest turns if they were generated with this note.
    """
    response_format, messages = request.response_format, history.messages
    indices = [index for index, message in enumerate(messages) if not is_empty_turn(message)]
    if not (response_format and response_format.schema and indices):
        return None
    lines = ["From now on, give your final answer as JSON that matches this schema."]
    lines += [response_format.description, format_json(sort_keywords(response_format.schema))]
    note = "\n".join(filter(None, lines))
    digest, note_index = sha256(note.encode()).digest(), indices[-1]
    for previous_index, index in reversed(list(pairwise(indices))):
        if messages[index].role == "assistant":
            if index not in history.records or history.records[index].format_digest != digest:
                break
            note_index = previous_index
    messages[note_index] = replace(messages[note_index], note=note)
    return digest


def _get_output_reserve(max_model_len: int, request: ChatRequest) -> int:
    max_tokens = request.options.max_tokens
    if max_tokens is None or max_tokens >= max_model_len:  # clients send this for "no limit"
        return min(DEFAULT_OUTPUT_TOKENS, max_model_len // 4)
    return max(max_tokens, 1)


def _fit_reasoning(
    history: History, render: Callable[[History], RenderedRequest], max_prompt_tokens: int
) -> RenderedRequest:
    """Omit the oldest restored reasoning until the prompt fits, or until none is left.

    Omitting more invalidates the cache from that turn on, so it goes in steps of half the limit.
    """
    indices, step = sorted(history.restored), max(max_prompt_tokens // 2, 1)
    records = (history.restored[index] for index in indices)
    offsets = list(
        accumulate((r.num_reasoning_tokens or len(r.reasoning) // 4 for r in records), initial=0)
    )
    counts = sorted(
        {
            0,
            len(indices),
            *(n for n in range(1, len(indices)) if offsets[n] // step > offsets[n - 1] // step),
        }
    )

    @cache
    def render_omitting(count: int) -> RenderedRequest:
        return render(history.omit_reasoning(indices[:count]))

    def fits_limit(count: int) -> bool:
        try:
            return len(render_omitting(count).prompt.token_ids) <= max_prompt_tokens
        except ContextOverflowError:
            return False

    if not indices or fits_limit(0):
        return render_omitting(0)
    return render_omitting(counts[bisect_left(counts, True, hi=len(counts) - 1, key=fits_limit)])
