"""Text to token ids and back, such that only a template can produce a control token."""

import json
import re
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from cachetools import LRUCache
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from omlx_lite.chat.json_schema import to_list
from omlx_lite.errors import ContextOverflowError
from omlx_lite.types import Json

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

# Inserted into a control token's text to keep it text. No request can hold a lone surrogate.
ESCAPE_MARKER = "\ud800"
MAX_MEMO_TOKENS = 2**22
# Encoding takes about 300 bytes for each character, so long text is encoded in slices.
SLICE_CHARS = 2**16
_BYTE_VALUES = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, directory: Path) -> None:
        pretrained = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        self.chat_template: str | None = pretrained.chat_template
        self.special_tokens: Json = pretrained.special_tokens_map
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added_tokens = self.backend.get_added_tokens_decoder()
        self.control_token_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.special or re.fullmatch(r"<\S+>", token.content)
        }
        self.generation_config = _read_json_file(directory / "generation_config.json")
        config = _read_json_file(directory / "config.json")
        sources = (config, config.get("text_config", {}), self.generation_config)
        eos_values = [pretrained.eos_token_id, *(source.get("eos_token_id") for source in sources)]
        self.eos_token_ids = frozenset(token for value in eos_values for token in to_list(value))
        # Templates search messages for the think tags even where they are not tokens.
        self._tag_pattern = _compile_alternatives({*self.control_token_ids, THINK_START, THINK_END})
        self._control_pattern = _compile_alternatives(set(self.control_token_ids))
        # Shares the vocabulary with `backend`, where a copy would take seconds.
        self._text_backend = tokenizers.Tokenizer(self.backend.model)
        for component in ("normalizer", "pre_tokenizer"):
            if (value := getattr(self.backend, component)) is not None:
                setattr(self._text_backend, component, value)
        words = {i: t for i, t in added_tokens.items() if t.content not in self.control_token_ids}
        self._text_backend.add_tokens(list(words.values()))
        self._word_ids = {self._text_backend.token_to_id(t.content): i for i, t in words.items()}
        self._memo: LRUCache[str, array[int]] = LRUCache(MAX_MEMO_TOKENS, lambda ids: len(ids) + 64)
        self._memo_lock = threading.Lock()

    def escape_value(self, value: Any) -> Any:
        """Escape the control tokens in every string of a JSON value, keys included."""
        if isinstance(value, str):
            # Templates put some names between angle brackets, which could complete a tag.
            return self._tag_pattern.sub(_escape_tag, f"<{value}>")[1:-1]
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        return [self.escape_value(item) for item in value] if isinstance(value, list) else value

    def split_chunks(self, text: str) -> list[str]:
        """Split before each control token. No token spans such a boundary."""
        offsets = [0, *(match.start() for match in self._control_pattern.finditer(text)), len(text)]
        return [text[start:end] for start, end in pairwise(offsets) if start < end]

    def get_leading_control_id(self, chunk: str) -> int | None:
        match = self._control_pattern.match(chunk)
        return self.control_token_ids[match[0]] if match else None

    def encode_chunks(self, chunks: Sequence[str], max_tokens: int) -> list["array[int]"]:
        """Return the token ids of each chunk, from the memo if it was encoded recently."""
        with self._memo_lock:
            encoded = {chunk: self._memo[chunk] for chunk in chunks if chunk in self._memo}
        new_chunks = {chunk: array("I") for chunk in chunks if chunk not in encoded}
        for chunk, token_ids in self._encode_slices(list(new_chunks), max_tokens):
            new_chunks[chunk].extend(token_ids)
        with self._memo_lock:
            self._memo.update({c: ids for c, ids in new_chunks.items() if len(ids) < 2**20})
        encoded |= new_chunks
        return [encoded[chunk] for chunk in chunks]

    def encode_text(self, text: str, max_tokens: int = 2**31) -> list[int]:
        """Encode raw text, in which a control token's text is that token."""
        self.check_length([text], max_tokens)
        chunks = self.encode_chunks(self.split_chunks(text), max_tokens)
        return [token_id for chunk in chunks for token_id in chunk]

    def check_length(self, texts: Sequence[str], max_tokens: int) -> None:
        """Raise ContextOverflowError if `texts` far exceed `max_tokens`, without copying them."""
        if _is_oversized(texts, max_tokens):
            for _ in self._encode_slices(texts, max_tokens):
                pass

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def create_detokenizer(self) -> Callable[[int], str]:
        """Return a function that decodes token by token, buffering an incomplete character."""
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token_id: stream.step(self.backend, token_id) or ""

    def get_token_bytes(self, token_id: int) -> bytes:
        text, symbols = self.decode_tokens([token_id]), self.backend.id_to_token(token_id) or ""
        if "\ufffd" in text and all(symbol in _BYTE_VALUES for symbol in symbols):
            return bytes(_BYTE_VALUES[symbol] for symbol in symbols)  # part of a character
        return text.encode()

    def clear_memo(self) -> None:
        with self._memo_lock:
            self._memo.clear()

    def _encode_slices(
        self, texts: Sequence[str], max_tokens: int
    ) -> Iterator[tuple[str, list[int]]]:
        """Yield each text with the token ids of each of its slices, in order."""
        is_oversized, num_tokens, num_chars = _is_oversized(texts, max_tokens), 0, 0
        for text in texts:
            start = 0
            while start < len(text):
                end = self._find_slice_end(text, start + SLICE_CHARS)
                token_ids = self._encode_slice(text[start:end])
                num_tokens, num_chars = num_tokens + len(token_ids), num_chars + end - start
                if is_oversized and num_tokens > max_tokens * 1.05:
                    estimate = num_tokens * sum(map(len, texts)) // num_chars
                    raise ContextOverflowError(estimate, max_tokens)
                yield text, token_ids
                start = end

    def _find_slice_end(self, text: str, min_end: int) -> int:
        """Return an offset at which a split leaves the tokens around it unchanged."""
        for end in range(min_end, min(min_end + 256, len(text))):
            if text[end - 1] != text[end]:  # a run's tokens depend on where it started
                left, right = text[end - 128 : end], text[end : end + 128]
                split_ids = self._encode_slice(left) + self._encode_slice(right)
                if split_ids == self._encode_slice(left + right):
                    return end
        return len(text) if len(text) < min_end + 256 else min_end

    def _encode_slice(self, text: str) -> list[int]:
        if ESCAPE_MARKER not in text:
            return _encode_with(self.backend, text)
        match = self._control_pattern.match(text)
        plain_text = text[match.end() if match else 0 :].replace(ESCAPE_MARKER, "")
        token_ids = [self._word_ids.get(i, i) for i in _encode_with(self._text_backend, plain_text)]
        return [self.control_token_ids[match[0]], *token_ids] if match else token_ids


def _encode_with(backend: Any, text: str) -> list[int]:
    # The batch call, unlike `encode`, releases the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _is_oversized(texts: Sequence[str], max_tokens: int) -> bool:
    return sum(map(len, texts)) > max(8 * max_tokens, 4 * SLICE_CHARS)


def _escape_tag(tag: re.Match[str]) -> str:
    return tag[0][:2] + ESCAPE_MARKER + tag[0][2:]


def _compile_alternatives(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _read_json_file(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}
