"""What a checkpoint's files say about its task, and about turning hidden states into a vector."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omlx_lite.errors import SetupError
from omlx_lite.types import Json, PoolingMode, Task

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
_MODES: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}
_MODULE_TYPES = {"Transformer", "Pooling", "Normalize"}


@dataclass(frozen=True)
class PoolingConfig:
    mode: PoolingMode
    is_normalized: bool
    max_tokens: int | None
    is_lowercased: bool
    default_prompt: str


def infer_directory_task(directory: Path) -> Task:
    return infer_task(_read_json(directory / "config.json"), _read_module_paths(directory))


def infer_task(config: Json, modules: Collection[str]) -> Task:
    """`modules` has the types of its sentence-transformers modules."""
    is_classifier = any("SequenceClassification" in a for a in config.get("architectures") or ())
    if is_classifier or "LogitScore" in modules:
        return "rerank"
    is_encoder = config.get("model_type") in ENCODER_TYPES
    return "embedding" if is_encoder or "Pooling" in modules else "generate"


def read_pooling_config(directory: Path, task: Task, is_causal: bool) -> PoolingConfig:
    """Reads the files of sentence-transformers. Raises SetupError rather than skip a module."""
    modules = _read_module_paths(directory) if task == "embedding" else {}
    mode: PoolingMode = "last" if is_causal else "mean" if task == "embedding" else "cls"
    unsupported = modules.keys() - _MODULE_TYPES
    # A converted copy of a model may list the module, and lack its directory.
    if (
        pooling := _read_json(directory / modules["Pooling"] / "config.json")
        if "Pooling" in modules
        else {}
    ):
        names = [
            key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for key, value in pooling.items()
            if key.startswith("pooling_mode_") and value
        ]
        name = str(pooling.get("pooling_mode") or " and ".join(names))
        if name not in _MODES or (is_causal and name != "lasttoken"):
            unsupported.add(f"{name} pooling")
        unsupported |= set() if pooling.get("include_prompt", True) else {"include_prompt: false"}
        mode = _MODES.get(name, mode)
    if unsupported:
        raise SetupError(f"The model in {directory} uses {min(unsupported)}, which is unsupported.")
    limits = _read_json(directory / "sentence_bert_config.json")
    prompts = _read_json(directory / "config_sentence_transformers.json")
    return PoolingConfig(
        mode,
        is_normalized="Normalize" in modules or (is_causal and not modules),
        max_tokens=limits.get("max_seq_length"),
        is_lowercased=bool(limits.get("do_lower_case")),
        default_prompt=(prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), ""),
    )


def _read_module_paths(directory: Path) -> dict[str, str]:
    modules = _read_json(directory / "modules.json")
    return {module["type"].rpartition(".")[2]: module["path"] for module in modules}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from error
