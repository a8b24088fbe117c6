"""What a configured model needs and offers, before it is opened or downloaded. Imports no MLX."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from omlx_lite.config import ModelConfig
from omlx_lite.errors import SetupError
from omlx_lite.model_sizes import MIN_CONTEXT_WITH_HEAD, estimate_context, estimate_tower_bytes
from omlx_lite.storage.manifest import (
    HEAD_WEIGHTS,
    HUB_TIMEOUT_SECONDS,
    TARGET_WEIGHTS,
    Manifest,
    fetch_manifest,
    read_cached_manifest,
    read_directory_manifest,
)
from omlx_lite.storage.model_files import (
    MODEL_TIMEOUT_SECONDS,
    find_local_directory,
    get_max_model_len,
    require_manifest,
)
from omlx_lite.storage.pooling_config import infer_directory_task, infer_task
from omlx_lite.types import Task
from omlx_lite.units import format_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSummary:
    is_downloaded: bool
    size_bytes: int | None  # with the head. None: not known without the hub
    max_model_len: int | None  # 0: it does not fit
    task: Task
    takes_images: bool


def summarize_model(config: ModelConfig, memory_bytes: int) -> ModelSummary:
    """Uses no network: `refresh_manifests` supplies what is not downloaded."""
    target, head = _read_manifests(config)
    task = read_task(config)
    return ModelSummary(
        is_downloaded=find_local_directory(config.source) is not None,
        size_bytes=target.count_bytes() + head.count_bytes() if target.file_sizes else None,
        max_model_len=_estimate_max_model_len(config, target, head, memory_bytes),
        task=task,
        takes_images=task == "generate" and "vision_config" in target.config,
    )


def read_task(config: ModelConfig) -> Task:
    if config.task:
        return config.task
    with contextlib.suppress(SetupError):  # opening the model reports it
        if directory := find_local_directory(config.source):
            return infer_directory_task(directory)
    manifest = _read_manifests(config)[0]
    return infer_task(
        manifest.config, {path.split("/")[0].rpartition("_")[2] for path in manifest.file_sizes}
    )


def refresh_manifests(configs: Iterable[ModelConfig]) -> None:
    """Ask the hub about each source that is neither downloaded nor in the manifest cache."""
    hub_ids = {
        hub_id
        for config in configs
        for hub_id in list_missing_sources(config)
        if (manifest := read_cached_manifest(hub_id)) is None or manifest.is_expired
    }
    with ThreadPoolExecutor(16) as pool:
        pool.map(fetch_manifest, hub_ids)


def list_missing_sources(config: ModelConfig) -> list[str]:
    """Return the hub ids that remain to be downloaded, the target before its head."""
    return [
        source
        for source, is_head in ((config.source, False), (_get_head_source(config), True))
        if source and not Path(source).is_absolute() and not find_local_directory(source, is_head)
    ]


def download_model(
    name: str,
    config: ModelConfig,
    memory_bytes: int,
    on_progress: Callable[[int, int], object] = lambda done_bytes, total_bytes: None,
) -> str | None:
    """Check the fit, and download what is missing. Return why the head failed, if it did."""
    if not (hub_ids := list_missing_sources(config)):
        return None
    from omlx_lite.storage.download import download_repository

    on_progress(0, 0)
    manifests, head_error = dict[str, Manifest](), None
    for hub_id in hub_ids:
        if hub_id == config.source:
            manifests[hub_id] = require_manifest(hub_id, MODEL_TIMEOUT_SECONDS)
            continue
        try:
            manifests[hub_id] = require_manifest(hub_id, HUB_TIMEOUT_SECONDS, is_head=True)
        except SetupError as error:
            head_error = str(error)
    if manifests:
        _check_fit(name, config, memory_bytes)
    total_bytes, start = sum(manifest.count_bytes() for manifest in manifests.values()), 0
    for hub_id, manifest in manifests.items():
        try:
            download_repository(
                hub_id,
                manifest,
                lambda num_bytes: on_progress(start + num_bytes, total_bytes),  # noqa: B023
            )
        except SetupError as error:
            if hub_id == config.source:
                raise
            head_error = str(error)
        start += manifest.count_bytes()
    return head_error


def _check_fit(name: str, config: ModelConfig, memory_bytes: int) -> None:
    target, head = _read_manifests(config)
    num_tokens = _estimate_max_model_len(config, target, head, memory_bytes)
    if num_tokens == 0:
        raise SetupError(
            f"{name} was not downloaded: its {format_size(target.count_bytes(TARGET_WEIGHTS))} of "
            f"weights do not run in a memory budget of {format_size(memory_bytes)}. "
            "Raise --memory, or choose a smaller model from `omlx-lite list`."
        )
    limit = min(get_max_model_len(target.config), config.max_model_len or sys.maxsize)
    is_generative = read_task(config) == "generate"
    if is_generative and num_tokens and num_tokens < min(limit, MIN_CONTEXT_WITH_HEAD):
        advice = "Raise --memory, or choose a smaller model."
        if config.kv_bits is None:
            quantized = config.model_copy(update={"kv_bits": 8})
            longer = _estimate_max_model_len(quantized, target, head, memory_bytes)
            advice = f"`kv_bits: 8` in models.yaml gives {longer:,}."
        log.warning(
            "%s",
            f"{name} will have {num_tokens:,} tokens of context in a memory budget of "
            f"{format_size(memory_bytes)}, and agents need {MIN_CONTEXT_WITH_HEAD:,}. {advice}",
        )


def _estimate_max_model_len(
    config: ModelConfig, target: Manifest, head: Manifest, memory_bytes: int
) -> int | None:
    head_bytes = head.count_bytes("*.safetensors") or target.count_bytes(HEAD_WEIGHTS)
    # The config may be unknown, or lack keys that the estimate needs.
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
        if target.config:
            is_float32 = "quantization" not in target.config and _has_openblas()
            text_config = target.config.get("text_config", target.config)
            if is_float32 and not {"dtype", "torch_dtype"} & {*text_config, *target.config}:
                # Do not double weights of an unstated dtype: a low estimate refuses a download.
                text_config = text_config | {"dtype": "float32"}
            num_tokens = estimate_context(
                text_config,
                max(target.count_bytes(TARGET_WEIGHTS) - estimate_tower_bytes(target.config), 0),
                memory_bytes,
                config.kv_bits,
                0 if config.num_draft_tokens == 0 else head_bytes,
                is_float32,
            )
            return min(num_tokens, config.max_model_len or num_tokens)
    return None


def _has_openblas() -> bool:
    """Looks for the library, because loading it takes longer than all else in `list`."""
    patterns = ("lib*/libopenblas.so.0", "lib/*-linux-gnu/libopenblas.so.0")
    return sys.platform == "linux" and any(any(Path("/usr").glob(p)) for p in patterns)


def _get_head_source(config: ModelConfig) -> str | None:
    return None if config.num_draft_tokens == 0 else config.draft_model


def _read_manifests(config: ModelConfig) -> tuple[Manifest, Manifest]:
    """Return the target's and the head's. One that is unknown or absent is empty."""

    def read_manifest(source: str | None, is_head: bool) -> Manifest:
        if source and (directory := find_local_directory(source, is_head)):
            return read_directory_manifest(directory)
        return (source and read_cached_manifest(source)) or Manifest()

    return read_manifest(config.source, False), read_manifest(_get_head_source(config), True)
