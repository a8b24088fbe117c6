"""Tensor parallelism over MLX's distributed group, by mlx-lm's own sharding."""

import functools
import os
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm.models import qwen3_5


@functools.cache
def get_group() -> mx.distributed.Group | None:
    """The first call joins the group that MLX's rank variables describe, if there is one."""
    group = mx.distributed.init(strict=True) if "MLX_RANK" in os.environ else None
    return group if group and group.size() > 1 else None


def shard_model(model: Any, config: dict[str, Any]) -> None:
    if not (group := get_group()):
        return
    if not hasattr(model, "shard"):
        raise ValueError(f"mlx-lm cannot divide a {config['model_type']} model among ranks")
    config, size = config.get("text_config", config), group.size()
    for key in ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads"):
        count = config.get(key, size)
        is_repeated = key == "num_key_value_heads" and isinstance(model, qwen3_5.Model)
        if count % size and not (is_repeated and size % count == 0):
            raise ValueError(f"its {key} of {count} cannot be divided among {size} ranks")
    model.shard(group)


def shard_head(head: Any) -> None:
    """An MTP head's layer is divided like a layer of its target."""
    if group := get_group():
        no_output_matrix = SimpleNamespace(args=SimpleNamespace(tie_word_embeddings=True))
        model = SimpleNamespace(language_model=no_output_matrix, layers=head.layers)
        qwen3_5.Model.shard(model, group)


def broadcast_array(array: mx.array) -> mx.array:
    """Return rank 0's array on every rank. Ranks on different chips may round differently."""
    if not (group := get_group()):
        return array
    # Every rank's term depends on `array`, so all evaluate their collectives in the same order.
    return mx.distributed.all_sum(array * int(group.rank() == 0), group=group)
