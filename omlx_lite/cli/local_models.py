"""`list`, `pull` and `rm`, which need no server."""

import logging
import os
import shlex
import sys
from pathlib import Path

import typer

from omlx_lite.cli.table import print_table
from omlx_lite.config import Config, ModelConfig, load_config, read_pulled_sources, set_pulled
from omlx_lite.errors import SetupError
from omlx_lite.serving.model_catalog import download_model, refresh_manifests, summarize_model
from omlx_lite.storage import hub_cache
from omlx_lite.storage.model_files import find_local_directory, resolve_model_directory
from omlx_lite.units import format_size


def print_models(config_path: Path | None, memory_bytes: int | None) -> None:
    config = load_config(config_path, None, includes_bundled=True)
    memory_bytes = memory_bytes or estimate_default_budget()
    refresh_manifests(config.models.values())
    rows = [("NAME", "SIZE", "DOWNLOADED", "CONTEXT", "SOURCE")]
    for name, entry in config.models.items():
        summary = summarize_model(entry, memory_bytes)
        size = "?" if summary.size_bytes is None else format_size(summary.size_bytes)
        downloaded = "yes" if summary.is_downloaded else "no"
        rows.append((name, size, downloaded, _format_context(summary.max_model_len), entry.source))
    print_table(rows)
    notes = f"CONTEXT is an estimate, in tokens, for --memory {format_size(memory_bytes)}."
    if any("?" in row for row in rows):
        notes += " ?: the metadata is not available."
    print(f"\n{notes}", file=sys.stderr)


def pull_model(config_path: Path | None, model: str, memory_bytes: int | None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("omlx_lite").setLevel(logging.INFO)
    config = _select_model(config_path, model)
    name, entry = config.default, config.models[config.default]
    memory_bytes = memory_bytes or estimate_default_budget()
    head_error = download_model(name, entry, memory_bytes)
    resolve_model_directory(entry.source)  # raises if a file is missing
    if not Path(entry.source).is_absolute():
        set_pulled(entry.source, True)
    elif name not in load_config(config_path, None).models:
        raise SetupError(
            f"{name} is a directory. Give it to `omlx-lite serve`, or add it to models.yaml."
        )
    if head_error:
        raise SetupError(f"{name} can be served, but without its MTP head. {head_error}")
    context = _format_context(summarize_model(entry, memory_bytes).max_model_len)
    print(f"{name} is downloaded. Estimated context: {context}.")
    print(f"Request it by that name, or make it the default: omlx-lite serve {shlex.quote(name)}")


def remove_model(config_path: Path | None, model: str, is_confirmed: bool) -> None:
    config = _select_model(config_path, model)
    name, entry = config.default, config.models[config.default]
    if Path(entry.source).is_absolute():
        raise SetupError(
            f"{name} is the directory {entry.source}, and `rm` deletes only downloads."
        )
    hub_ids = [entry.source, *_list_unshared_heads(config, entry)]
    hub_ids = [hub_id for hub_id in hub_ids if hub_cache.get_repository_directory(hub_id).exists()]
    if not hub_ids and entry.source not in read_pulled_sources():
        raise SetupError(f"{name} is not downloaded. `omlx-lite list` shows what is.")
    for hub_id in hub_ids:
        size = format_size(hub_cache.count_repository_bytes(hub_id))
        print(f"{hub_cache.get_repository_directory(hub_id)} ({size})")
    if hub_ids and not is_confirmed:
        typer.confirm("Other programs share this cache. Delete these files?", abort=True)
    for hub_id in hub_ids:
        hub_cache.delete_repository(hub_id)
    set_pulled(entry.source, False)
    print(f"Removed {name}.")


def estimate_default_budget() -> int:
    """Approximates `device.get_default_budget`, which asks MLX for Metal's working set."""
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    is_small_mac = sys.platform == "darwin" and total_bytes <= 32 * 2**30
    return total_bytes * 2 // 3 if is_small_mac else total_bytes * 7 // 10


def _select_model(config_path: Path | None, model: str) -> Config:
    if not model:  # which would select the default
        raise SetupError("MODEL is empty. Choose a name from `omlx-lite list`.")
    return load_config(config_path, model, includes_bundled=True)


def _list_unshared_heads(config: Config, entry: ModelConfig) -> list[str]:
    head = entry.draft_model
    is_shared = any(
        head in (other.draft_model, other.source) and find_local_directory(other.source)
        for other in config.models.values()
        if other.source != entry.source
    )
    return [] if not head or Path(head).is_absolute() or is_shared else [head]


def _format_context(num_tokens: int | None) -> str:
    return "?" if num_tokens is None else f"{num_tokens:,}" if num_tokens else "does not fit"
