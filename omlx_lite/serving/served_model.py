"""A generative model as requests see it."""

import contextlib
import secrets
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import sha256

from pydantic import ValidationError

from omlx_lite.chat.grammar import GrammarCompiler
from omlx_lite.chat.image_processor import ImageProcessor
from omlx_lite.chat.template import load_template
from omlx_lite.chat.tokenizer import IMAGE_TOKENS
from omlx_lite.config import ModelConfig
from omlx_lite.errors import ContextOverflowError, RequestError
from omlx_lite.model_info import ModelInfo
from omlx_lite.types import GenerationOptions, Json, SamplingOptions, SamplingParams, Task

# For a checkpoint without its own values. Sampling from the whole vocabulary derails long output.
DEFAULT_SAMPLING: Json = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}


class ServedModel:
    """One entry of models.yaml, with its tokenizer, template and limits."""

    task: Task = "generate"

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        info: ModelInfo,
        max_model_len: int,
        max_len_with_images: int,
    ) -> None:
        """The vision tower needs memory, so `max_len_with_images` may be less, or 0."""
        self.name, self.config, self.info, self.max_model_len = name, config, info, max_model_len
        self.max_len_with_images = max_len_with_images
        self.template = load_template(info.files.directory, config.chat_template)
        self.tokenizer = self.template.tokenizer
        has_image_tokens = self.tokenizer.control_token_ids.keys() >= {*IMAGE_TOKENS}
        self.takes_images = bool(info.tower) and has_image_tokens
        tokenizer_json = self.tokenizer.backend.to_str()
        self.grammar_compiler = GrammarCompiler(
            self.tokenizer, tokenizer_json, info.vocab_size, self.template.uses_xml_calls
        )
        fingerprint = sha256((name + self.template.source + tokenizer_json).encode())
        self.tokenizer_fingerprint = fingerprint.hexdigest()[:16]
        checkpoint_sampling = _read_sampling_overrides(self.tokenizer.generation_config)
        self._default_sampling = (
            DEFAULT_SAMPLING | checkpoint_sampling | config.sampling.get_overrides()
        )

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(self.info.files.directory, self.config.max_image_tokens)

    def create_sampling_params(
        self, options: GenerationOptions, choice: int, is_thinking: bool = True
    ) -> SamplingParams:
        self.check_token_ids(list(options.logit_bias), "logit_bias")
        mode_sampling = {} if is_thinking else self.config.non_thinking_sampling.get_overrides()
        seed = secrets.randbits(63) if options.seed is None else options.seed + choice * 2**32
        return SamplingParams(
            **self._default_sampling | mode_sampling | options.sampling.get_overrides(),
            seed=seed % 2**64,
            logit_bias=options.logit_bias,
            top_logprobs=options.top_logprobs,
        )

    def clamp_max_tokens(
        self, num_prompt_tokens: int, requested_max_tokens: int | None, has_images: bool = False
    ) -> int:
        max_model_len = self.max_len_with_images if has_images else self.max_model_len
        num_free_tokens = max_model_len - num_prompt_tokens
        return (
            num_free_tokens
            if requested_max_tokens is None
            else min(num_free_tokens, requested_max_tokens)
        )

    @contextlib.contextmanager
    def explain_overflow(self) -> Iterator[None]:
        """If memory limits the context, add the setting that would help to an overflow error."""
        try:
            yield
        except ContextOverflowError as error:
            limit = min(self.info.max_position_embeddings, self.config.max_model_len or sys.maxsize)
            if error.max_tokens >= limit:
                raise
            setting = "" if self.config.kv_bits else "set `kv_bits: 8` in models.yaml, or "
            advice = f" Memory limits it: {setting}raise --memory."
            raise ContextOverflowError(error.num_tokens, error.max_tokens, advice) from None

    def encode_prediction(self, options: GenerationOptions) -> list[int]:
        with contextlib.suppress(ContextOverflowError):
            token_ids = self.tokenizer.encode_text(options.prediction, self.max_model_len)
            if len(token_ids) <= self.max_model_len:
                return token_ids
        message = f"prediction is longer than the context of {self.max_model_len} tokens."
        raise RequestError(message, param="prediction")

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.info.vocab_size:
            message = f"{param}: token ids must be from 0 to {self.info.vocab_size - 1}."
            raise RequestError(message, param=param)

    def clear_memos(self) -> None:
        """They hold text from recent requests."""
        self.template.clear_memo()
        self.grammar_compiler.clear_memo()
        vars(self).pop("image_processor", None)


def _read_sampling_overrides(generation_config: Json) -> Json:
    try:
        return SamplingOptions.model_validate(generation_config).get_overrides()
    except ValidationError:
        return {}
