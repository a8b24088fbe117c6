"""Why a request could not reuse what its conversation had already computed."""

import json
import time
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from omlx_lite.sequences import count_common_prefix
from omlx_lite.serving.metrics import CacheMiss
from omlx_lite.serving.replay import hash_message
from omlx_lite.serving.request_renderer import RenderedRequest
from omlx_lite.types import Message

MAX_FINGERPRINTS, MAX_TOKENS = 512, 2**23
TOLERANCE_TOKENS = 2  # an EOS token, and the last token of a repeated prompt, are always computed


@dataclass(frozen=True, eq=False)
class TurnFingerprint:
    """A request, and then its output, as hashes and token ids."""

    cache_salt: str
    system_hash: bytes
    tools_hash: bytes
    format_hash: bytes | None
    thinking_kwargs: str
    message_hashes: list[bytes]  # without the system prompt
    reasoning_hashes: list[int]
    token_ids: "array[int]"
    turn_start: int
    is_output_stored: bool = False
    finish_time: float = 0

    @classmethod
    def from_request(cls, rendered: RenderedRequest) -> "TurnFingerprint":
        num_system, kwargs = _count_system_prompts(rendered), rendered.template_kwargs
        messages = rendered.messages[num_system:]
        return cls(
            cache_salt=rendered.scope.cache_salt,
            system_hash=hash_message(rendered.messages[0]) if num_system else b"",
            tools_hash=rendered.scope.tools_digest,
            format_hash=rendered.format_digest,
            thinking_kwargs=json.dumps(
                [kwargs.get("enable_thinking"), kwargs.get("reasoning_effort")]
            ),
            message_hashes=[hash_message(message) for message in messages],
            reasoning_hashes=[hash(message.reasoning) for message in messages],
            token_ids=array("I", rendered.prompt.token_ids),
            turn_start=rendered.prompt.turn_start,
        )

    def with_output(
        self, turn: Message, token_ids: list[int], is_stored: bool
    ) -> "TurnFingerprint":
        return replace(
            self,
            message_hashes=[*self.message_hashes, hash_message(turn)],
            reasoning_hashes=[*self.reasoning_hashes, hash(turn.reasoning)],
            token_ids=self.token_ids + array("I", token_ids),
            is_output_stored=is_stored,
            finish_time=time.time(),
        )

    def get_lookup_keys(self) -> list[tuple[int, bytes]]:
        """A conversation is found by its start, or by any later message at the same index."""
        start_hash = self.system_hash + b"".join(self.message_hashes[:1])
        salt_hash = sha256(self.cache_salt.encode()).digest()  # other salts share no cache entry
        return list(enumerate(salt_hash + h for h in (start_hash, *self.message_hashes[1:])))


class MissAnalyzer:
    """Holds one model's recent turns. Used from the event loop alone."""

    def __init__(self) -> None:
        self._fingerprints: OrderedDict[TurnFingerprint, None] = OrderedDict()
        self._latest: dict[tuple[int, bytes], TurnFingerprint] = {}
        self._num_tokens = 0

    def add_fingerprint(self, fingerprint: TurnFingerprint) -> None:
        self._fingerprints[fingerprint] = None
        self._latest |= dict.fromkeys(fingerprint.get_lookup_keys(), fingerprint)
        self._num_tokens += len(fingerprint.token_ids)
        while len(self._fingerprints) > MAX_FINGERPRINTS or self._num_tokens > MAX_TOKENS:
            oldest, _ = self._fingerprints.popitem(last=False)
            self._num_tokens -= len(oldest.token_ids)
            for key in oldest.get_lookup_keys():
                if self._latest.get(key) is oldest:
                    del self._latest[key]

    def explain_miss(
        self,
        rendered: RenderedRequest,
        current: TurnFingerprint,
        num_cached: int,
        arrival_time: float,
    ) -> CacheMiss | None:
        if (previous := self._find_previous_turn(rendered, current, arrival_time)) is None:
            return None
        prompt = rendered.prompt
        num_same = count_common_prefix(previous.message_hashes, current.message_hashes)
        is_regeneration = num_same == len(current.message_hashes)
        num_reusable = (
            min(prompt.turn_start, previous.turn_start)
            if is_regeneration
            else len(previous.token_ids)
        )
        num_expected = num_reusable
        if num_same == len(previous.message_hashes):
            last_index = _count_system_prompts(rendered) + num_same - 1
            num_expected = next(
                (t.end for t in prompt.turns if t.message_index == last_index), num_reusable
            )
        if num_cached >= min(num_expected - TOLERANCE_TOKENS, num_reusable):
            return None
        index, cause = _find_cause(rendered, current, previous, num_cached, num_same)
        message = rendered.messages[min(index, len(rendered.messages) - 1)]
        description = _describe_message(message, rendered.request.messages)
        return CacheMiss(message.index, cause, num_reusable - num_cached, description)

    def _find_previous_turn(
        self, rendered: RenderedRequest, current: TurnFingerprint, arrival_time: float
    ) -> TurnFingerprint | None:
        """Return the turn that this request continues, or None for a new conversation."""
        messages = rendered.messages[_count_system_prompts(rendered) :]
        keys = current.get_lookup_keys()
        turn_keys = [key for key, m in zip(keys, messages, strict=False) if m.role == "assistant"]
        candidates = [self._latest[k] for k in (*turn_keys[::-1][:4], keys[0]) if k in self._latest]

        def compute_similarity(other: TurnFingerprint) -> tuple[int, bool]:
            pairs = zip(other.message_hashes, current.message_hashes, strict=False)
            return sum(a == b for a, b in pairs), other.system_hash == current.system_hash

        finished = (candidate for candidate in candidates if candidate.finish_time <= arrival_time)
        best = max(finished, key=compute_similarity, default=None)
        # Without an assistant turn, a request continues nothing unless it is an exact repeat.
        is_repeat = best and best.token_ids[: len(current.token_ids)] == current.token_ids
        return best if turn_keys or is_repeat else None


def _find_cause(
    rendered: RenderedRequest,
    current: TurnFingerprint,
    previous: TurnFingerprint,
    num_cached: int,
    num_same: int,
) -> tuple[int, str]:
    """Return an index into `rendered.messages`, and the cause."""
    prompt = rendered.prompt
    config = rendered.scope.model.config
    num_system = _count_system_prompts(rendered)
    divergence_offset = count_common_prefix(previous.token_ids, current.token_ids)
    if divergence_offset < min([prompt.turn_start, *(turn.start for turn in prompt.turns[:1])]):
        if (
            previous.thinking_kwargs != current.thinking_kwargs
            and divergence_offset <= prompt.system_end
        ):
            return 0, "the reasoning effort or thinking switch changed"
        if previous.tools_hash != current.tools_hash:
            return 0, "the tools changed"
        if previous.system_hash != current.system_hash:
            return 0, "the system prompt changed"
    if num_same < min(len(previous.message_hashes), len(current.message_hashes)):
        return num_system + num_same, "this message was edited"
    if previous.format_hash != current.format_hash and divergence_offset < previous.turn_start:
        return _find_message_index(rendered, divergence_offset), "the response format changed"
    turn = next((turn for turn in prompt.turns if turn.end > divergence_offset), None)
    if turn and turn.message_index in rendered.history.omitted_indices:
        return turn.message_index, "restored reasoning was omitted so that max_tokens fits"
    if turn is None or num_cached < min(turn.start, previous.turn_start) - TOLERANCE_TOKENS:
        if (
            previous.is_output_stored
            or num_cached < previous.turn_start - TOLERANCE_TOKENS
            or not prompt.turns
        ):
            return _find_message_index(
                rendered, num_cached
            ), "eviction: raise --ram-cache or --disk-cache"
        setting = (
            "cache_reasoning_output"
            if config.cache_reasoning_output is False
            else "preserve_thinking"
        )
        return num_system + num_same - 1, f"a setting stores the prompt only: {setting} is false"
    index = turn.message_index - num_system
    is_reasoning_same = previous.reasoning_hashes[index : index + 1] in (
        [],
        [current.reasoning_hashes[index]],
    )
    cause = (
        None
        if is_reasoning_same
        else _describe_reasoning_change(rendered, turn.message_index, index == num_same - 1)
    )
    return turn.message_index, cause or _describe_rewrite(rendered)


def _describe_message(message: Message, messages: Sequence[Message]) -> str:
    """Counts as the request body does, where a system prompt may be outside the list."""
    if message.role == "system" and any(
        other.index == message.index and other.role != "system" for other in messages
    ):
        return "system prompt"
    number, count = message.index + 1, max(other.index for other in messages) + 1
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(0 if number % 100 // 10 == 1 else number % 10, "th")
    return f"{number}{suffix} of {count} message{'s' * (count > 1)} ({message.role})"


def _describe_reasoning_change(
    rendered: RenderedRequest, index: int, is_last_turn: bool
) -> str | None:
    message, model = rendered.messages[index], rendered.scope.model
    if message.reasoning:
        return "this message's reasoning was edited"
    if not (
        model.template.get_retention(rendered.template_kwargs).in_history
        or (is_last_turn and message.tool_calls)
    ):
        return None
    advice = (
        "raise --reasoning-ttl" if model.config.replay_reasoning else "set replay_reasoning: true"
    )
    return f"reasoning was dropped and is not on record: {advice}"


def _describe_rewrite(rendered: RenderedRequest) -> str:
    cause = "the template rewrote the history from this turn on"
    if rendered.template_kwargs.get("preserve_thinking") is False:
        return f"{cause}: set preserve_thinking: true"
    if not rendered.scope.model.config.prefill_ahead:
        return f"{cause}: set prefill_ahead: true, or chat_template: native"
    return f"{cause}: set chat_template: native"


def _count_system_prompts(rendered: RenderedRequest) -> int:
    return int(rendered.messages[0].role == "system")


def _find_message_index(rendered: RenderedRequest, offset: int) -> int:
    """Return the first message that is not known to end before `offset`."""
    index = _count_system_prompts(rendered) if offset >= rendered.prompt.system_end else 0
    for turn in rendered.prompt.turns:
        if offset >= turn.start:
            index = turn.message_index + (offset >= turn.end)
    return index
