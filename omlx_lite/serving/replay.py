"""Reasoning replay: recognizing past turns in a request, and restoring what the client dropped."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

from omlx_lite.chat.messages import is_empty_turn
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.storage.turn_store import TurnRecord, TurnStore
from omlx_lite.types import Message


@dataclass(frozen=True)
class ReplayScope:
    """Equal text does not make two turns the same if they were generated under another scope."""

    model: ServedModel
    is_thinking: bool
    tools_digest: bytes
    cache_salt: str

    def get_lookup_keys(self, conversation_hash: bytes) -> list[bytes]:
        """Return a turn's keys, best match first."""
        key = _hash_parts(conversation_hash, self.model.name.encode(), b"%d" % self.is_thinking)
        return [_hash_parts(key, self.tools_digest), key]


@dataclass
class History:
    """A request's messages after replay. Dictionaries are keyed by message index."""

    messages: list[Message]
    conversation_hash: bytes = b""
    previous_id: int | None = None  # the record of its last assistant turn
    records: dict[int, TurnRecord] = field(default_factory=dict)  # the recognized turns
    restored: dict[int, TurnRecord] = field(default_factory=dict)  # those that lacked reasoning
    num_misses: int = 0  # turns that lack reasoning and have no record
    omitted_indices: Sequence[int] = ()  # turns whose reasoning would not leave `max_tokens`

    def omit_reasoning(self, indices: Sequence[int]) -> "History":
        messages, restored = list(self.messages), dict(self.restored)
        for index in indices:
            messages[index] = replace(messages[index], reasoning="", token_ids=())
            del restored[index]
        return replace(self, messages=messages, restored=restored, omitted_indices=indices)


def hash_message(message: Message) -> bytes:
    """Ignores what clients change: reasoning, ids, padding, part boundaries and key order."""
    text = "".join(message.parts) or message.text
    return _hash_parts(
        message.role.encode(), _encode_calls(message), text.strip().encode(errors="surrogatepass")
    )


def replay_history(store: TurnStore, messages: Sequence[Message], scope: ReplayScope) -> History:
    history, ambiguous_indices = History(list(messages), scope.cache_salt.encode()), set()
    for index, message in enumerate(messages):
        if message.role == "assistant":
            if not (record := _find_by_id(store, message)):
                record = _find_by_content(store, history.conversation_hash, message, scope)
                if (
                    record
                    and not message.reasoning
                    and record.answer.strip() == message.text.strip()
                ):
                    ambiguous_indices.add(index)
            if record and _has_valid_tokens(record, scope.model):
                history.records[index] = record
            elif not message.reasoning:
                history.num_misses += 1
            if record and record.conversation_hash:
                message = replace(message, text=record.answer)
            elif is_empty_turn(message):
                continue
        history.conversation_hash = _hash_parts(history.conversation_hash, hash_message(message))
    _resolve_branches(store, history.records, ambiguous_indices, scope.model)
    for index, record in history.records.items():
        if messages[index].reasoning in ("", record.reasoning):  # the client's own always wins
            if record.reasoning and not messages[index].reasoning:
                history.restored[index] = record
            history.messages[index] = _apply_record(messages[index], record, scope.model)
            history.previous_id = record.id
    store.extend_expiry(history.records.values())
    return history


def replay_named_record(history: History, record: TurnRecord, call_id: str) -> None:
    """Restore a record into the turn that has `call_id`, or else the last without reasoning."""
    turns = [(i, m) for i, m in enumerate(history.messages) if m.role == "assistant"]
    owners = [(i, m) for i, m in turns if any(call.id == call_id for call in m.tool_calls)]
    candidates = [(i, m) for i, m in owners or turns if not m.reasoning]
    if candidates and isinstance(record.reasoning, str) and record.reasoning.strip():
        index, message = candidates[-1]
        history.messages[index] = replace(message, reasoning=record.reasoning.strip())
        history.restored[index] = record


def record_turn(
    store: TurnStore, history: History, scope: ReplayScope, turn: Message, details: TurnRecord
) -> None:
    conversation_hash = _hash_parts(history.conversation_hash, hash_message(turn))
    record = replace(
        details,
        model=scope.model.name,
        tokenizer_fingerprint=scope.model.tokenizer_fingerprint,
        conversation_hash=conversation_hash,
        previous_id=history.previous_id,
        reasoning=turn.reasoning,
        answer=turn.text,
        tool_calls=turn.tool_calls,
        token_ids=turn.token_ids,
    )
    keys = [
        *scope.get_lookup_keys(conversation_hash),
        _hash_with_reasoning(history.conversation_hash, turn),
    ]
    store.add_record(record, [*keys, turn.response_id] if turn.response_id else keys)


def _find_by_id(store: TurnStore, message: Message) -> TurnRecord | None:
    for public_id in filter(None, [message.response_id, *(call.id for call in message.tool_calls)]):
        record = store.find_record(public_id)
        if (
            record
            and isinstance(record.reasoning, str)
            and (not record.conversation_hash or _is_same_turn(record, message))
        ):
            return record
    return None


def _find_by_content(
    store: TurnStore, parent_hash: bytes, message: Message, scope: ReplayScope
) -> TurnRecord | None:
    if not message.reasoning:
        conversation_hash = _hash_parts(parent_hash, hash_message(message))
        for key in scope.get_lookup_keys(conversation_hash):
            if (record := store.find_record(key)) and _is_same_turn(record, message):
                return record
        # Schema version 1 has this key alone, and shows the thinking switch only by its effect.
        record = store.find_record(conversation_hash, scope.model.name)
        if record and scope.is_thinking and _is_same_turn(record, message):
            return record
    record = store.find_record(_hash_with_reasoning(parent_hash, message))
    return record if record and _is_same_turn(record, message) else None


def _is_same_turn(record: TurnRecord, message: Message) -> bool:
    """The message may have the reasoning as plain text before the answer."""
    text, answer = message.text.strip(), record.answer.strip()
    is_same_text = text == answer or text.removeprefix(str(record.reasoning)).strip() == answer
    return is_same_text and _encode_calls(message) == _encode_calls(record)


def _has_valid_tokens(record: TurnRecord, model: ServedModel) -> bool:
    """A record without a checksum is checked by comparing its token ids with its text."""
    token_ids = record.token_ids
    if (
        record.has_checksum
        or not token_ids
        or record.tokenizer_fingerprint != model.tokenizer_fingerprint
    ):
        return True
    text = (
        model.tokenizer.decode_tokens(token_ids) if max(token_ids) < model.info.vocab_size else ""
    )
    return bool(text) and str(record.reasoning) in text and record.answer[:64] in text


def _resolve_branches(
    store: TurnStore,
    records: dict[int, TurnRecord],
    ambiguous_indices: set[int],
    model: ServedModel,
) -> None:
    """Regenerated turns can have the same answer. A later turn records which one it followed."""
    later = None
    for index, record in reversed(records.items()):
        if index in ambiguous_indices and later and later.previous_id not in (None, record.id):
            followed = store.get_record(later.previous_id or 0)
            is_alternative = followed and followed.conversation_hash == record.conversation_hash
            if followed and is_alternative and _has_valid_tokens(followed, model):
                records[index] = followed
        later = records[index]


def _apply_record(message: Message, record: TurnRecord, model: ServedModel) -> Message:
    message = replace(message, reasoning=str(record.reasoning).strip())
    if not record.conversation_hash:
        return message
    token_ids = (
        record.token_ids if record.tokenizer_fingerprint == model.tokenizer_fingerprint else ()
    )
    return replace(message, text=record.answer, tool_calls=record.tool_calls, token_ids=token_ids)


def _hash_with_reasoning(parent_hash: bytes, message: Message) -> bytes:
    """The same key whether the reasoning is in its own field or before the text."""
    text = (message.reasoning + message.text).encode().translate(None, b" \t\r\n")
    return _hash_parts(parent_hash, b"with reasoning", _encode_calls(message), text)


def _encode_calls(turn: Message | TurnRecord) -> bytes:
    if not turn.tool_calls:
        return b""
    # A JavaScript client sends 7.0 back as 7.
    text = json.dumps([(call.name, call.arguments) for call in turn.tool_calls])
    calls = json.loads(text, parse_float=lambda t: int(f) if (f := float(t)).is_integer() else f)
    return json.dumps(calls, sort_keys=True).encode()


def _hash_parts(*parts: bytes) -> bytes:
    return sha256(b"\0".join(parts)).digest()
