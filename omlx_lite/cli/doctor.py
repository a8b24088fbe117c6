"""`omlx-lite doctor`: a report that can be pasted into a bug report."""

import base64
import io
import json
import math
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from PIL import Image

from omlx_lite.chat.prompt_builder import build_prompt
from omlx_lite.chat.template import ChatTemplate, load_template
from omlx_lite.cli.assembly import generate_events, open_context
from omlx_lite.config import Config
from omlx_lite.engine.commands import DraftResult, Started, Token
from omlx_lite.engine.memory_budget import MemoryBudget
from omlx_lite.engine.request import EngineRequest
from omlx_lite.errors import SetupError
from omlx_lite.images import ImageFile
from omlx_lite.models.loader import has_head_weights, inspect_model
from omlx_lite.serving.context import ServingContext
from omlx_lite.serving.model_catalog import download_model, read_task
from omlx_lite.serving.served_model import ServedModel
from omlx_lite.settings import Settings
from omlx_lite.storage.model_files import ModelFiles, resolve_model_directory
from omlx_lite.types import Message, SamplingParams
from omlx_lite.units import format_size
from omlx_lite.worker import device
from omlx_lite.worker.self_check import TOLERANCES, CheckResult, run_checks

SAMPLE_TEXT = (
    "The ferry leaves at seven, unless the river is high. Ana keeps the timetable in a tin by "
    "the door, with 14 coins and the key to the boathouse. On Tuesdays her brother takes over, "
    "and he never remembers where the tin is, so he asks the baker, who always knows. "
)
HEAD_PROMPT = "Write a Python function that merges two sorted lists, and explain how it works."
HEAD_DEPTH, MIN_ACCEPTANCE = 3, 0.5
LOGITS_STD = 3  # typical; the tolerances are relative to it


def print_report(config: Config, memory_bytes: int | None) -> bool:
    """Return whether every check passed."""
    model_config = config.models[config.default]
    memory = MemoryBudget(memory_bytes or device.get_default_budget())
    packages = ("omlx-lite", "mlx", "mlx-lm", "transformers")
    _print_row("Versions", ", ".join(f"{name} {version(name)}" for name in packages))
    _print_row("Machine", f"{platform.platform()}, Python {platform.python_version()}")
    _print_row("Device", device.describe_device())
    physical, budget = map(format_size, (device.get_physical_memory(), memory.total_bytes))
    _print_row("Memory", f"{physical}, with a budget of {budget}")
    if (task := read_task(model_config)) != "generate":
        raise SetupError(
            f"doctor checks generative models, and the task of {config.default} is {task}."
        )
    download_model(config.default, model_config, memory.total_bytes)
    files = ModelFiles.from_directory(resolve_model_directory(model_config.source))
    info = inspect_model(files, digest=b"")
    sizes = (served_info := info.with_kv_bits(model_config.kv_bits)).sizes
    weights, token, snapshot = map(
        format_size, (info.weight_bytes, sizes.token_bytes, sizes.snapshot_bytes)
    )
    _print_row(
        "Model", f"{Path(config.default).name}: {weights}, run in {info.attention_spec.dtype}"
    )
    _print_row("State", f"{token} a token, plus {snapshot}")
    context_text = (
        f"{memory.compute_max_model_len(served_info)} of its {info.max_position_embeddings}"
    )
    _print_row("Fits", f"yes, with {context_text} tokens of context")
    template = load_template(info.files.directory, model_config.chat_template)
    _print_template_properties(template)
    has_passed = True
    for check in run_checks(info, template.tokenizer.encode_text(SAMPLE_TEXT)):
        has_passed &= _print_check(check)
    has_head = bool(model_config.draft_model or has_head_weights(files))
    has_head &= model_config.num_draft_tokens != 0
    if has_head or "vision_config" in json.loads((files.directory / "config.json").read_bytes()):
        with (
            TemporaryDirectory() as directory,
            open_context(
                Settings(Path(directory), memory=memory_bytes, disk_cache=0), config
            ) as context,
        ):
            model = cast(ServedModel, context.models.opened[config.default])
            if model.takes_images and model.max_len_with_images:
                has_passed &= _print_check(_check_image(context, model))
            has_passed &= not has_head or _check_head(context, model)
    print("All checks passed." if has_passed else "A check failed. Please report this output.")
    return has_passed


def _check_image(context: ServingContext, model: ServedModel) -> CheckResult:
    """Compare the top logprobs after an image, cold and resumed from inside that image."""
    picture = Image.effect_mandelbrot((480, 288), (-2.0, -1.0, 1.0, 1.0), 50)
    picture.save(buffer := io.BytesIO(), "PNG")
    file = ImageFile(base64.b64encode(buffer.getvalue()).decode(), "image/png")
    images = {file.digest: model.image_processor.prepare_image(file)}
    messages = [Message("user", f"{file.marker}What is in this picture?")]
    prompt = build_prompt(model.template, messages, (), {}, 2000, images=images)
    middle = (prompt.images[0].start + prompt.images[0].end) // 2

    def compute_logprobs(token_ids: list[int], cache_salt: str) -> tuple[int, list[float]]:
        request = EngineRequest(
            replace(model.info, uses_tower=True),
            token_ids,
            max_tokens=1,
            sampling_params=SamplingParams(top_logprobs=20),
            snapshot_offsets=[middle],
            cache_salt=cache_salt,
            images=prompt.images,
        )
        started, token, *_ = generate_events(context, request)
        assert isinstance(started, Started) and isinstance(token, Token) and token.logprob
        return started.num_cached_tokens, [value for _, value in token.logprob.top_logprobs]

    compute_logprobs([*prompt.token_ids[: prompt.images[0].end], 0], "warm")
    _, cold = compute_logprobs(prompt.token_ids, "cold")
    num_cached, warm = compute_logprobs(prompt.token_ids, "warm")
    error = math.dist(warm, cold) / len(cold) ** 0.5 if num_cached >= middle else math.inf
    dtype = "bfloat16" if model.info.kv_bits else model.info.attention_spec.dtype
    return CheckResult("an image prompt, warm against cold", error, LOGITS_STD * TOLERANCES[dtype])


def _check_head(context: ServingContext, model: ServedModel) -> bool:
    """A wrong head costs speed and changes no output, so only its acceptance shows it."""
    if not model.info.head:
        _print_row("MISSING", "the MTP head is not used; the warning above has the cause")
        return False
    prompt = build_prompt(model.template, [Message("user", HEAD_PROMPT)], (), {}, 1000)
    request = EngineRequest(
        model.info,
        prompt.token_ids,
        max_tokens=256,
        stop_token_ids=model.tokenizer.eos_token_ids,
        num_draft_tokens=HEAD_DEPTH,
    )
    events = generate_events(context, request)
    counts = [e.num_accepted for e in events if isinstance(e, DraftResult) and e.source == "head"]
    rates = [sum(n > depth for n in counts) / max(len(counts), 1) for depth in range(HEAD_DEPTH)]
    by_depth = ", ".join(f"{rate:.0%} at depth {i}" for i, rate in enumerate(rates, 1))
    has_passed = rates[0] >= MIN_ACCEPTANCE
    text = f"MTP head acceptance: {by_depth} (at least {MIN_ACCEPTANCE:.0%} at depth 1)"
    _print_row("ok" if has_passed else "LOW", text)
    return has_passed


def _print_template_properties(template: ChatTemplate) -> None:
    prompt = build_prompt(template, [Message("user", "Hi")], (), {}, 1000)
    retention = template.get_retention({"preserve_thinking": True})
    tool_syntax = "XML" if template.uses_xml_calls else "JSON"
    properties = {
        "reads reasoning_content": template.reads_reasoning_field,
        "needs_think_prefix": prompt.initial_state == "thinking",
        "supports preserve_thinking": template.supports_preserve_thinking,
        "retains reasoning in a tool loop": retention.in_tool_loop,
        "retains reasoning in history": retention.in_history,
        "allows late system messages": template.allows_late_system,
        "tool syntax": tool_syntax if template.supports_tools else "none",
        "reasoning efforts": ", ".join(template.reasoning_efforts),
        "assistant header": repr(template.assistant_header),
    }
    for name, value in properties.items():
        text = ("yes" if value else "no") if isinstance(value, bool) else value
        _print_row("Template", f"{name}: {text}")


def _print_check(check: CheckResult) -> bool:
    text = f"{check.name}: {check.error:.1e} (at most {check.tolerance:.0e})"
    _print_row("ok" if check.has_passed else "MISMATCH", text)
    return check.has_passed


def _print_row(label: str, text: str) -> None:
    print(f"{label:<9} {text}", flush=True)
