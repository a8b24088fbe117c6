"""Opening a checkpoint. Its sizes are known before any weight is read."""

import hashlib
import json
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce
from mlx_lm.models.cache import ArraysCache, KVCache, make_prompt_cache
from mlx_lm.models.qwen3_5 import TextModelArgs
from mlx_lm.utils import _get_classes, load_model

from omlx_lite.cache.block_hash import BlockHash
from omlx_lite.cache.spec import ArraySpec, AttentionSpec, CacheSpec, DraftSpec, RecurrentSpec
from omlx_lite.errors import SetupError, summarize_error
from omlx_lite.model_info import ModelInfo, PartInfo, TowerInfo
from omlx_lite.model_sizes import estimate_activation_bytes
from omlx_lite.models import HAS_OPENBLAS
from omlx_lite.models.attention import has_fused_kernel
from omlx_lite.models.bert import Encoder, open_encoder
from omlx_lite.models.checkpoint import Weights
from omlx_lite.models.forward_batch import ModelAdapter
from omlx_lite.models.generic import GenericAdapter
from omlx_lite.models.layer_cache import describe_array, get_dtype
from omlx_lite.models.mtp import MtpHead, open_head, read_head_weights
from omlx_lite.models.qwen import ARCHITECTURES, QwenAdapter
from omlx_lite.models.sharding import get_group, shard_head, shard_model
from omlx_lite.models.vision import open_tower
from omlx_lite.storage.disk_cache import FORMAT_VERSION
from omlx_lite.storage.model_files import ModelFiles, get_max_model_len
from omlx_lite.storage.pooling_config import ENCODER_TYPES
from omlx_lite.types import Json, Task


def inspect_model(files: ModelFiles, digest: bytes, task: Task = "generate") -> ModelInfo:
    """`digest` is `files.compute_digest()`."""
    try:
        model, config = _open_checkpoint(files, task)
        text_config = config.get("text_config", config)
        max_tokens, vocab_size = get_max_model_len(config), text_config["vocab_size"]
        specs: tuple[CacheSpec, ...] = ()
        dtype, max_rollback_tokens, has_fused_attention = mx.float32, 0, False
        if isinstance(model, Encoder):
            max_tokens -= model.first_position
        else:
            # This pass is never evaluated: MLX infers its shapes for free.
            layers = make_prompt_cache(model)
            vocab_size = model(mx.array([[0]]), cache=layers).shape[-1]
            specs = attention_spec, *_ = _describe_caches(layers)
            adapter, dtype = create_adapter(model), get_dtype(attention_spec.dtype)
            max_rollback_tokens = adapter.max_rollback_tokens
            if isinstance(adapter, QwenAdapter) and task == "generate":
                has_fused_attention = has_fused_kernel(attention_spec.head_dim, dtype)
        # Everything that determines cached values, and no name or path. Changing this tuple
        # orphans every disk cache entry.
        numerics: tuple[Any, ...] = (FORMAT_VERSION, version("mlx-lm"), mx.default_device(), dtype)
        if task != "generate":
            numerics += (task,)
        elif group := get_group():
            numerics += (group.size(),)  # each rank has a cache directory of its own
        return ModelInfo(
            root_hash=BlockHash(hashlib.sha256(repr(numerics).encode() + digest).digest()),
            files=files,
            weight_bytes=_count_weight_bytes(model),
            cache_specs=specs,
            vocab_size=vocab_size,
            num_attention_heads=text_config["num_attention_heads"],
            max_position_embeddings=max_tokens,
            max_rollback_tokens=max_rollback_tokens,
            activation_bytes=estimate_activation_bytes(config, dtype.size),
            has_fused_attention=has_fused_attention,
            task=task,
            output_size=text_config.get("hidden_size", 0),
        )
    except Exception as error:
        raise SetupError(
            f"The model in {files.directory} cannot be loaded: {summarize_error(error)}. "
            "Check that it is a complete MLX or safetensors checkpoint of a supported model."
        ) from error


def has_head_weights(files: ModelFiles) -> bool:
    try:
        return bool(read_head_weights(files))
    except Exception as error:
        raise SetupError(f"It cannot be read: {summarize_error(error)}.") from error


def attach_head(info: ModelInfo, files: ModelFiles, digest: bytes) -> ModelInfo:
    """Return `info` with the MTP head in `files`, whose digest includes the head."""
    try:
        head = _open_head(info, files, create_adapter(_open_checkpoint(info.files)[0]))
    except Exception as error:
        raise SetupError(f"It does not fit the model: {summarize_error(error)}.") from error
    root_hash = BlockHash(hashlib.sha256(info.root_hash + digest).digest())
    attention_spec = replace(info.attention_spec, num_layers=1)
    spec = DraftSpec(attention_spec, head.norm.weight.size, tag=root_hash)
    head_info = PartInfo(root_hash, files, _count_weight_bytes(head))
    return replace(info, cache_specs=(*info.cache_specs, spec), head=head_info)


def attach_tower(info: ModelInfo) -> ModelInfo:
    """Return `info` with the vision tower in its checkpoint, if there is one."""
    config, spec = (
        json.loads((info.files.directory / "config.json").read_bytes()),
        info.attention_spec,
    )
    if "vision_config" not in config or config["model_type"] not in ("qwen3_5", "qwen3_5_moe"):
        return info
    try:
        if not (tower := open_tower(info.files, get_dtype(spec.dtype))):
            return info
        if not any(info.files.directory.glob("*processor_config.json")):
            raise ValueError("preprocessor_config.json is missing")
        vision, text = config["vision_config"], config["text_config"]
        patch_bytes = (
            spec.item_bytes * 2 * (vision["intermediate_size"] + 4 * vision["hidden_size"])
        )
        tower_info = TowerInfo(
            BlockHash(hashlib.sha256(info.root_hash + b"tower").digest()),
            info.files,
            _count_weight_bytes(tower),
            num_blocks=len(tower.blocks),
            scratch_bytes=patch_bytes * tower.merge_size**2,
            token_features=ArraySpec((text["hidden_size"],), spec.dtype, spec.item_bytes),
            pad_token_id=config["image_token_id"],
            mrope_sections=tuple(text["rope_parameters"]["mrope_section"]),
        )
    except Exception as error:
        raise SetupError(f"Its vision tower cannot be read: {summarize_error(error)}.") from error
    return replace(info, tower=tower_info)


def open_part(info: ModelInfo, part: ModelInfo | PartInfo, target: Any) -> Any:
    """Return a part of `info`, with lazy parameters. `target` is its first part, if loaded."""
    if part is info.head:
        return _open_head(info, part.files, target)
    if part is info.tower:
        return open_tower(part.files, get_dtype(info.attention_spec.dtype))
    model, _ = _open_checkpoint(info.files, info.task)
    return create_adapter(model) if info.task == "generate" else model


def load_weights(files: ModelFiles) -> Any:
    """Return mlx-lm's model."""
    model, _ = _open_checkpoint(files)
    mx.eval(model.parameters())
    return model


def create_adapter(model: Any) -> ModelAdapter:
    is_native = type(model).__module__.rpartition(".")[2] in ARCHITECTURES
    return QwenAdapter(model) if is_native else GenericAdapter(model)


def _open_head(info: ModelInfo, files: ModelFiles, target: ModelAdapter) -> MtpHead:
    if not (isinstance(target, QwenAdapter) and isinstance(target.args, TextModelArgs)):
        raise ValueError("only models with the Qwen3.5 architecture take an MTP head")
    head = open_head(files, target.args, get_dtype(info.attention_spec.dtype))
    shard_head(head)
    return head


def _count_weight_bytes(module: Any) -> int:
    return int(tree_reduce(lambda total, array: total + array.nbytes, module.parameters(), 0))


def _open_checkpoint(files: ModelFiles, task: Task = "generate") -> tuple[Any, Json]:
    config = json.loads((files.directory / "config.json").read_bytes())
    if "model_file" in config:
        raise ValueError("its config.json names a model_file, and a model's code is never run")
    if config.get("model_type") in ENCODER_TYPES:
        if task == "generate":
            raise ValueError("it is an encoder, so its task must be embedding or rerank")
        return open_encoder(files, config, has_score_head=task == "rerank"), config
    if task == "embedding":
        model, config = load_model(
            files.directory, lazy=True, get_model_classes=_get_headless_classes
        )
    else:
        model, config = load_model(files.directory, lazy=True)
    if task == "generate":
        shard_model(model, config)
    if HAS_OPENBLAS and mx.default_device() == mx.cpu and "quantization" not in config:
        model.set_dtype(mx.float32)  # only float32 goes through BLAS
    return model, config


def _get_headless_classes(config: Json) -> tuple[Any, Any]:
    """Qwen3-Embedding has no output matrix, and no `model.` before its tensors' names."""
    model_class, args_class = _get_classes(config)
    config.get("text_config", config)["tie_word_embeddings"] = True

    class HeadlessModel(model_class):  # type: ignore[misc, valid-type]
        def sanitize(self, weights: Weights) -> Weights:
            prefix = "model." if "embed_tokens.weight" in weights else ""
            weights = {prefix + k: array for k, array in weights.items() if "lm_head." not in k}
            return super().sanitize(weights)  # type: ignore[no-any-return]

    return HeadlessModel, args_class


def _describe_caches(layers: list[Any]) -> tuple[AttentionSpec, *tuple[CacheSpec, ...]]:
    """`layers` are mlx-lm's caches after one token."""
    if unsupported := {type(layer) for layer in layers} - {KVCache, ArraysCache}:
        raise ValueError(f"its {unsupported.pop().__name__} layers are not supported")
    kv_arrays = [
        a for layer in layers if type(layer) is KVCache for a in (layer.keys, layer.values)
    ]
    if len(kv_specs := set(map(describe_array, kv_arrays))) != 1:
        raise ValueError(f"all attention layers must have one KV shape and dtype; found {kv_specs}")
    (_, num_heads, _, head_dim), dtype, item_bytes = kv_specs.pop()
    attention_spec = AttentionSpec(len(kv_arrays) // 2, num_heads, head_dim, dtype, item_bytes)
    arrays = [array for layer in layers if type(layer) is ArraysCache for array in layer.cache]
    return (
        (attention_spec, RecurrentSpec(tuple(map(describe_array, arrays))))
        if arrays
        else (attention_spec,)
    )
