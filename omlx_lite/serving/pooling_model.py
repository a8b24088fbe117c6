"""An embedding or reranking model as requests see it: texts in, rows of token ids out."""

from array import array
from collections.abc import Sequence

from omlx_lite.chat.tokenizer import Tokenizer
from omlx_lite.config import ModelConfig
from omlx_lite.engine.pooling import PoolingRow
from omlx_lite.errors import ContextOverflowError, SetupError, summarize_error
from omlx_lite.model_info import ModelInfo
from omlx_lite.storage.pooling_config import read_pooling_config

# The prompt that Qwen3-Reranker was trained on.
RERANK_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
RERANK_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
RERANK_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
END_OF_TEXT = "<|endoftext|>"  # Qwen3-Embedding pools at this token, and not at its EOS token
# Before truncation to a number of tokens, a text is cut to this many characters for each.
MAX_CHARS_PER_TOKEN, MIN_TRUNCATION_CHARS = 16, 2**18


class PoolingModel:
    """Its methods raise ValueError, with a message that continues the name of the input."""

    takes_images = False

    def __init__(self, name: str, config: ModelConfig, info: ModelInfo, max_model_len: int) -> None:
        self.name, self.config, self.info, self.task = name, config, info, info.task
        self.is_causal, directory = bool(info.cache_specs), info.files.directory
        self.pooling = read_pooling_config(directory, self.task, self.is_causal)
        self.max_model_len = min(max_model_len, self.pooling.max_tokens or max_model_len)
        self.score_token_ids: list[int] = []
        self._separator: list[int] = []
        self._has_token_types = False
        try:
            self.tokenizer = Tokenizer(directory)
            self._find_framing()
        except Exception as error:
            message = f"The tokenizer in {directory} cannot be used: {summarize_error(error)}."
            raise SetupError(message) from error

    def encode_input(
        self, value: str | list[int], instruction: str, truncated_length: int | None
    ) -> PoolingRow:
        if not value:
            raise ValueError("is empty")
        if isinstance(value, str):
            is_query = instruction and self.is_causal
            prompt = f"Instruct: {instruction}\nQuery:" if is_query else instruction
            token_ids = self._encode_text(
                (prompt or self.pooling.default_prompt) + value, truncated_length
            )
        elif not 0 <= min(value) <= max(value) < self.info.vocab_size:
            raise ValueError(
                f"has a token id that is not from 0 to {self.info.vocab_size - 1}. LangChain sends "
                "another tokenizer's ids unless check_embedding_ctx_length is False"
            )
        else:  # the client may have added the framing tokens, or not
            token_ids = (
                value[len(self._start) :] if value[: len(self._start)] == self._start else value
            )
            has_end = token_ids[-len(self._end) :] == self._end
            token_ids = token_ids[: -len(self._end)] if has_end else token_ids
        return PoolingRow(self._add_framing(token_ids, truncated_length))

    def encode_pair(
        self, query: str, document: str, instruction: str, truncated_length: int | None
    ) -> PoolingRow:
        if not document:
            raise ValueError("is empty")
        if self.is_causal:
            head = f"<Instruct>: {instruction or RERANK_INSTRUCTION}\n<Query>: {query}\n<Document>:"
            self._add_framing([*self._encode_text(head, None), 0], None)  # the document must remain
            token_ids = self._encode_text(f"{head} {document}", truncated_length)
            return PoolingRow(self._add_framing(token_ids, truncated_length))
        first, second = (
            self._encode_text(t, truncated_length) for t in (instruction + query, document)
        )
        if truncated_length:  # the longer of the two loses tokens first
            num_tokens = truncated_length - len([*self._start, *self._separator, *self._end])
            first = first[
                : max((num_tokens + (len(first) > len(second))) // 2, num_tokens - len(second), 0)
            ]
        row = self._add_framing([*first, *self._separator, *second], truncated_length)
        second_start = len(self._start) + len(first) + len(self._separator)
        return PoolingRow(row, second_start if self._has_token_types else None)

    def truncate_text(self, text: str, max_tokens: int) -> str:
        text = text[: max(MIN_TRUNCATION_CHARS, MAX_CHARS_PER_TOKEN * self.max_model_len)]
        offsets = self.tokenizer.backend.encode(text, add_special_tokens=False).offsets
        return text[: offsets[max_tokens - 1][1]] if len(offsets) > max_tokens else text

    def clear_memos(self) -> None:
        self.tokenizer.clear_memo()

    def _find_framing(self) -> None:
        """Sets the tokens before, between and after the texts of a row."""
        tokenizer = self.tokenizer
        if self.is_causal and self.task == "rerank":
            self._start, self._end = map(tokenizer.encode_text, (RERANK_PREFIX, RERANK_SUFFIX))
            (yes_id,), (no_id,) = map(tokenizer.encode_text, ("yes", "no"))
            self.score_token_ids = [yes_id, no_id]
        elif self.is_causal:
            self._start, self._end = [], [tokenizer.control_token_ids[END_OF_TEXT]]
        else:
            pair = tokenizer.backend.encode("a", "a")
            first, second = (pair.sequence_ids.index(index) for index in (0, 1))
            self._start, self._end = pair.ids[:first], pair.ids[second + 1 :]
            self._separator = pair.ids[first + 1 : second]
            self._has_token_types = any(pair.type_ids)

    def _encode_text(self, text: str, truncated_length: int | None) -> list[int]:
        if truncated_length:
            text = text[: max(MIN_TRUNCATION_CHARS, MAX_CHARS_PER_TOKEN * truncated_length)]
        text = text.lower() if self.pooling.is_lowercased else text
        max_tokens = 2**31 if truncated_length else self.max_model_len
        try:
            self.tokenizer.check_length([text], max_tokens)  # escaping would copy it
            return self.tokenizer.encode_text(self.tokenizer.escape_value(text))
        except ContextOverflowError as error:
            raise self._create_length_error(error.num_tokens) from None

    def _add_framing(self, token_ids: Sequence[int], truncated_length: int | None) -> "array[int]":
        num_framing_tokens = len(self._start) + len(self._end)
        if truncated_length:
            token_ids = token_ids[: max(truncated_length - num_framing_tokens, 1)]
        if len(token_ids) + num_framing_tokens > self.max_model_len:
            raise self._create_length_error(len(token_ids) + num_framing_tokens)
        return array("I", [*self._start, *token_ids, *self._end])

    def _create_length_error(self, num_tokens: int) -> ValueError:
        return ValueError(
            f"has {num_tokens} tokens, and this model's maximum is {self.max_model_len}. "
            'Shorten it, or send "truncate": true'
        )
