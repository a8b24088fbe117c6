"""Option parsing, model preparation and result output, shared by all benchmarks."""

import argparse
import json
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.standin import StandinConfig, build_standin
from omlx_lite.cli.bench.report import format_table
from omlx_lite.config import load_config
from omlx_lite.storage.model_files import resolve_head_directory, resolve_model_directory
from omlx_lite.worker import device

Json = dict[str, Any]
RESULTS_DIRECTORY = Path("results")


def parse_options(
    description: str | None, benchmark_names: Iterable[str], has_model_option: bool = True
) -> argparse.Namespace:
    names = list(benchmark_names)
    parser = argparse.ArgumentParser(description=description)
    if has_model_option:
        parser.add_argument("--model", help="as for `omlx-lite serve`; default: stand-ins")
        parser.add_argument("--head", help="the directory of an MTP head for --model")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    return parser.parse_args()


def fetch_model(model: str) -> Path:
    config = load_config(None, model)
    return resolve_model_directory(config.models[config.default].source)


def get_head(model: str) -> str:
    config = load_config(None, model)
    if not (head := config.models[config.default].draft_model):
        raise SystemExit(f"{model} has no draft_model. Pass --head.")
    return str(resolve_head_directory(head))


def prepare_model(model: str | None, temp_directory: Path, **standin_options: Any) -> Path:
    """Return the directory of `model`, or of a stand-in if `model` is None."""
    if model:
        return fetch_model(model)
    directory = temp_directory / "-".join(["standin", *map(str, standin_options.values())])
    if directory.exists():
        return directory
    return build_standin(directory, StandinConfig(**standin_options))


def print_table(title: str, rows: list[Json]) -> None:
    """Print `rows` as a Markdown table."""
    print(f"\n{title}\n\n{format_table(rows)}", flush=True)


def save_results(name: str, model: str | None, results: Json) -> None:
    machine = f"{platform.platform()}, {os.cpu_count()} cores, {device.describe_device()}"
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    path = RESULTS_DIRECTORY / f"{name}.json"
    path.write_text(json.dumps({"machine": machine, "model": model} | results, indent=1))
    print(f"\nMeasured on {machine}. Saved in {path}.")
