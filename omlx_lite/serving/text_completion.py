"""Generations from raw prompts, and between a prompt and a suffix (fill-in-the-middle)."""

from collections.abc import Sequence

from omlx_lite.chat.output_parser import OutputParser
from omlx_lite.engine.request import EngineRequest
from omlx_lite.errors import ContextOverflowError, RequestError
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.generation import Generation
from omlx_lite.serving.metrics import RequestRecord
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.types import GenerationOptions

FIM_PREFIX, FIM_SUFFIX, FIM_MIDDLE = FIM_TOKENS = (
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
)
FIM_STOP_TOKENS = (*FIM_TOKENS, "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>")
# A keystroke changes the last tokens before the cursor, so the snapshot precedes them. It moves
# in steps, so that most keystrokes store none.
MAX_RETYPED_TOKENS, CURSOR_SNAPSHOT_INTERVAL = 4, 16


class _TextCompletion(Generation):
    @property
    def ends_in_eos(self) -> bool:
        return bool(self.token_ids) and self.token_ids[-1] in self.engine_request.stop_token_ids


def create_text_completions(
    context: ServingContext,
    model: ServedModel,
    prompts: Sequence[str | list[int]],
    suffix: str,
    options: GenerationOptions,
    num_choices: int,
    has_prompt_logprobs: bool,
    arrival_time: float,
) -> list[Generation]:
    """Return `num_choices` generations for each prompt. Blocks."""
    generations, max_model_len = list[Generation](), model.max_model_len
    control_ids = model.tokenizer.control_token_ids
    for prompt in prompts:
        with model.explain_overflow():
            if not (token_ids := _encode_prompt(model, prompt, suffix)):
                raise RequestError("prompt is empty.", param="prompt")
            if len(token_ids) + (options.max_tokens != 0) > max_model_len:
                raise ContextOverflowError(len(token_ids), max_model_len)
        stop_token_ids, snapshot_offsets = model.tokenizer.eos_token_ids, [len(token_ids) - 1]
        if control_ids.get(FIM_SUFFIX) in token_ids:  # the client may have written the tokens
            stop_token_ids |= {control_ids[t] for t in FIM_STOP_TOKENS if t in control_ids}
            cursor = max(token_ids.index(control_ids[FIM_SUFFIX]) - MAX_RETYPED_TOKENS, 0)
            snapshot_offsets.append(cursor - cursor % CURSOR_SNAPSHOT_INTERVAL)
        for choice in range(num_choices):
            request = EngineRequest(
                model.info,
                token_ids,
                model.clamp_max_tokens(len(token_ids), options.max_tokens),
                model.create_sampling_params(options, choice),
                stop_token_ids=stop_token_ids,
                snapshot_offsets=snapshot_offsets,
                num_draft_tokens=model.config.num_draft_tokens,
                has_prompt_logprobs=has_prompt_logprobs,
                may_stop_early=bool(options.stop_strings),
                cache_salt=options.cache_salt,
            )
            parser = OutputParser("answer", stop_strings=options.stop_strings)
            record = RequestRecord("completions", model.name, len(token_ids), arrival_time)
            generations.append(_TextCompletion(context, model, request, parser, record))
    return generations


def _encode_prompt(model: ServedModel, prompt: str | list[int], suffix: str) -> list[int]:
    tokenizer = model.tokenizer
    tokenizer.check_length(
        [prompt, suffix] if isinstance(prompt, str) else [suffix], model.max_model_len
    )
    if isinstance(prompt, str):
        # With a suffix, both are the contents of a file.
        prompt = tokenizer.encode_text(tokenizer.escape_value(prompt) if suffix else prompt)
    model.check_token_ids(prompt, "prompt")
    if not suffix:
        return prompt
    if not tokenizer.control_token_ids.keys() >= {*FIM_TOKENS}:
        message = f"suffix needs fill-in-the-middle tokens, which {model.name} does not have."
        raise RequestError(message, param="suffix")
    suffix_ids = tokenizer.encode_text(FIM_SUFFIX + tokenizer.escape_value(suffix) + FIM_MIDDLE)
    return [tokenizer.control_token_ids[FIM_PREFIX], *prompt, *suffix_ids]
