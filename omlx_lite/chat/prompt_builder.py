"""Messages to token ids, with the offsets that the cache needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from omlx_lite.chat.output_parser import InitialState
from omlx_lite.chat.template import ChatTemplate
from omlx_lite.chat.tokenizer import ESCAPE_MARKER, IMAGE_TOKENS, THINK_END, THINK_START, Tokenizer
from omlx_lite.images import IMAGE_MARKER, ImageInput, ImageSpan
from omlx_lite.types import Json, Message, Tool

MAX_FRAMING_TOKENS = 24  # the template's own, between two messages


class TurnSpan(NamedTuple):
    """A past assistant turn, from the end of its header to the end of its EOS token."""

    message_index: int
    start: int
    end: int


@dataclass
class Prompt:
    token_ids: list[int] = field(default_factory=list)
    images: list[ImageSpan] = field(default_factory=list)
    system_end: int = 0
    turns: list[TurnSpan] = field(default_factory=list)
    # The start and end of the new turn's header. None if the template has no such header.
    header: tuple[int, int] | None = None
    generation_prompt: str = ""
    initial_state: InitialState = "undecided"
    # Where a later prompt is likely to diverge from this one.
    snapshot_offsets: set[int] = field(default_factory=set)
    # Where the last two user turns start. A side request, such as for a title, forks there.
    fork_offsets: list[int] = field(default_factory=list)

    @property
    def turn_start(self) -> int:
        return self.header[1] if self.header else len(self.token_ids) - 1


def needs_think_prefix(generation_prompt: str) -> bool:
    """Return whether the model starts inside a think block."""
    return generation_prompt.rfind(THINK_START) > generation_prompt.rfind(THINK_END)


def build_prompt(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    kwargs: Json,
    max_tokens: int,
    assistant_prefill: Message | None = None,
    images: Mapping[str, ImageInput] | None = None,
) -> Prompt:
    """`images` is keyed by the digests in the messages' markers."""
    tokenizer, header = template.tokenizer, template.assistant_header
    text = template.render_text(messages, tools, kwargs)
    pending_images = [images[digest] for digest in IMAGE_MARKER.findall(text)] if images else []
    chunks = tokenizer.split_chunks(
        IMAGE_MARKER.sub("".join(IMAGE_TOKENS), text) if images else text
    )
    starts = [i for i, chunk in enumerate(chunks) if header and chunk.startswith(header)]
    indices = [i for i, message in enumerate(messages) if message.role == "assistant"]
    if len(starts) != len(indices) + 1:
        starts, indices = [], []
    turns = [
        (index, start, _find_turn_end(tokenizer, chunks, start, next_start))
        for index, start, next_start in zip(indices, starts, starts[1:], strict=False)
    ]
    recorded_ids: dict[int, Sequence[int]] = {}
    for index, start, end in turns:
        message, body = messages[index], "".join(chunks[start:end])[len(header) :]
        if message.token_ids and _is_rendered_verbatim(tokenizer, message, body):
            recorded_ids[start] = message.token_ids
            chunks[start:end] = [""] * (end - start)

    prompt, offsets = Prompt(), []
    for index, token_ids in enumerate(tokenizer.encode_chunks(chunks, max_tokens)):
        offsets.append(len(prompt.token_ids))
        if pending_images and chunks[index] == IMAGE_TOKENS[1]:
            prompt.images.append(ImageSpan(offsets[-1], pending_images.pop(0)))
            token_ids = prompt.images[-1].image.compute_token_ids()
        prompt.token_ids += recorded_ids.get(index, token_ids)
    header_length = len(tokenizer.encode_text(header))
    prompt.turns = [TurnSpan(i, offsets[s] + header_length, offsets[e] + 1) for i, s, e in turns]
    if starts:
        prompt.header = offsets[starts[-1]], offsets[starts[-1]] + header_length
        prompt.generation_prompt = "".join(chunks[starts[-1] :])
    else:  # client text is escaped, so any think tag here is the template's
        prompt.generation_prompt = "".join(chunks)[-200:]
    if template.user_header:
        users = (i for i, chunk in enumerate(chunks) if chunk.startswith(template.user_header))
        prompt.system_end = offsets[next(users, 0)]
    _append_prefill(prompt, tokenizer, assistant_prefill or Message("assistant"), max_tokens)
    _set_cache_offsets(prompt, messages)
    if note := messages[-1].note:  # the next request may have another note, or none
        note_length = len(tokenizer.encode_text(tokenizer.escape_value(note)))
        prompt.snapshot_offsets.add(prompt.turn_start - note_length - MAX_FRAMING_TOKENS)
    return prompt


def _append_prefill(
    prompt: Prompt, tokenizer: Tokenizer, prefill: Message, max_tokens: int
) -> None:
    suffix, text = prompt.generation_prompt, ""
    if prefill.reasoning and THINK_END not in suffix:
        text = "" if needs_think_prefix(suffix) else f"{THINK_START}\n"
        text += tokenizer.escape_value(prefill.reasoning)
    if prefill.text:
        text += f"\n{THINK_END}\n\n" if needs_think_prefix(suffix + text) else ""
        text += tokenizer.escape_value(prefill.text)
    if text and prompt.header:
        # Encoded together with the generation prompt, as it will be in a later request's history.
        prompt.token_ids[prompt.header[0] :] = tokenizer.encode_text(suffix + text, max_tokens)
    elif text:
        prompt.token_ids += tokenizer.encode_text(text, max_tokens)
    if needs_think_prefix(suffix + text):
        prompt.initial_state = "thinking"
    elif prefill.text or THINK_END in suffix:
        prompt.initial_state = "answer"


def _set_cache_offsets(prompt: Prompt, messages: Sequence[Message]) -> None:
    user_indices = [i for i, message in enumerate(messages) if message.role == "user"]
    # The next user turn makes most templates rewrite the whole tool loop.
    last_user_index = max(user_indices, default=-1)
    loop_starts = [turn.start for turn in prompt.turns if turn.message_index > last_user_index]
    prompt.snapshot_offsets = {prompt.system_end, prompt.turn_start, *loop_starts[:1]}
    # A client may send the same text again with another image.
    last_turn_end = prompt.turns[-1].end if prompt.turns else 0
    new_starts = [span.start for span in prompt.images if span.start > last_turn_end]
    prompt.snapshot_offsets.update(new_starts[:1], new_starts[-2:])
    fork_offsets = {
        max((turn.end for turn in prompt.turns if turn.message_index < index), default=0)
        for index in user_indices[-8:]
    }
    prompt.fork_offsets = sorted(fork_offsets)[-2:]


def _find_turn_end(tokenizer: Tokenizer, chunks: list[str], start: int, next_start: int) -> int:
    for index in range(start + 1, next_start):
        if tokenizer.get_leading_control_id(chunks[index]) in tokenizer.eos_token_ids:
            return index
    return start


def _is_rendered_verbatim(tokenizer: Tokenizer, message: Message, body: str) -> bool:
    """Return whether `body` shows this turn as the model generated it, apart from whitespace."""
    has_think_block = message.reasoning or THINK_END in tokenizer.decode_tokens(
        message.token_ids[:12]
    )
    parts = [THINK_START, message.reasoning, THINK_END] if has_think_block else []
    body = body.replace(ESCAPE_MARKER, "").lstrip()
    if not body:
        return False
    for part in (part.strip() for part in (*parts, message.text)):
        if not body.startswith(part):
            return False
        body = body[len(part) :].lstrip()
    if message.tool_calls:
        return body.startswith("<") and not body.startswith(THINK_START)
    return not body
