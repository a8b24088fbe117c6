"""How much context fits into a memory budget. It needs no MLX and no weights."""

from dataclasses import dataclass
from typing import Any

from omlx_lite.cache.block_hash import BLOCK_SIZE
from omlx_lite.cache.spec import count_entry_bytes, create_attention_spec

MIN_CONTEXT_WITH_HEAD = 40_000  # agents need this much context more than they need speed
# A running request holds its recurrent state, the next step's, and the one to roll back to.
NUM_STATE_COPIES = 3
# Scratch memory is reserved for a chunk of this size. Larger chunks use whatever else is free.
RESERVED_CHUNK_TOKENS, RESERVED_LOGITS_ROWS = 256, 32
MIN_CHUNK_TOKENS = 16  # where attention is not fused, chunks shrink to this at the longest context


@dataclass(frozen=True)
class ModelSizes:
    """In bytes, on one rank."""

    weight_bytes: int
    token_bytes: int  # keys and values
    snapshot_bytes: int  # recurrent state
    activation_bytes: int = 0  # for each token of a chunk
    logits_bytes: int = 0  # for each output position
    score_bytes: int = 0  # for each query and key; 0 if attention is fused
    dequantized_bytes: int = 0  # for each key: prefill dequantizes one layer at a time

    def estimate_state_bytes(self, num_tokens: int) -> int:
        """Allows one block of unused capacity, and one of padding in a batch."""
        kv_bytes = (num_tokens + 2 * BLOCK_SIZE) * self.token_bytes
        return kv_bytes + NUM_STATE_COPIES * self.snapshot_bytes

    def estimate_scratch_bytes(self, num_tokens: int) -> int:
        """Return the least scratch memory that prefills a context of `num_tokens`."""
        key_bytes = MIN_CHUNK_TOKENS * self.score_bytes + self.dequantized_bytes
        chunk_bytes = RESERVED_CHUNK_TOKENS * self.activation_bytes
        return chunk_bytes + RESERVED_LOGITS_ROWS * self.logits_bytes + num_tokens * key_bytes

    def count_fitting_tokens(self, total_bytes: int) -> int:
        """Return the longest sequence that fits when it runs alone. May be negative."""
        free_bytes = total_bytes - self.weight_bytes - self.estimate_state_bytes(0)
        fixed_bytes = self.estimate_scratch_bytes(0)
        key_bytes = self.estimate_scratch_bytes(1) - fixed_bytes
        return max(
            (free_bytes - fixed_bytes) // max(self.token_bytes + key_bytes, 1),
            (free_bytes - get_max_scratch_bytes(total_bytes)) // max(self.token_bytes, 1),
        )


def get_max_scratch_bytes(total_bytes: int) -> int:
    return min(total_bytes // 10, 2 * 2**30)


def estimate_activation_bytes(config: dict[str, Any], item_bytes: int) -> int:
    """Per token. A GPU holds the intermediate arrays of a few layers at once."""
    config = config.get("text_config", config)
    hidden_size = config.get("hidden_size", 0)
    expert_size = config.get("num_experts_per_tok", 0) * config.get("moe_intermediate_size", 0)
    mlp_size = expert_size or config.get("intermediate_size") or 4 * hidden_size
    return int(8 * item_bytes * (mlp_size + 4 * hidden_size))


def estimate_tower_bytes(config: dict[str, Any]) -> int:
    """The matrices of a vision tower, at 16 bits. It is in the files, but text does not load it."""
    vision = config.get("vision_config") or {}
    if not vision.keys() >= {"depth", "hidden_size", "intermediate_size", "out_hidden_size"}:
        return 0
    size, merged_size = vision["hidden_size"], 4 * vision["hidden_size"]
    block_size = size * (4 * size + 2 * vision["intermediate_size"])
    return int(
        2 * (vision["depth"] * block_size + merged_size * (merged_size + vision["out_hidden_size"]))
    )


def estimate_sizes(
    config: dict[str, Any],
    weight_bytes: int,
    kv_bits: int | None = None,
    head_bytes: int = 0,
    is_float32: bool = False,
) -> ModelSizes:
    """From config.json and the sizes of the files. `is_float32`: it runs on a CPU in float32."""
    config = config.get("text_config", config)
    is_stored_as_float32 = config.get("dtype", config.get("torch_dtype")) == "float32"
    item_bytes = 4 if is_float32 or is_stored_as_float32 else 2
    num_layers, num_heads = config["num_hidden_layers"], config["num_attention_heads"]
    num_attention_layers = num_layers // config.get("full_attention_interval", 1)
    num_kv_heads = config.get("num_key_value_heads", num_heads)
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    spec = create_attention_spec(1, num_kv_heads, head_dim, "", item_bytes, kv_bits)
    snapshot_bytes = 0
    if num_attention_layers < num_layers:
        key_dim = config["linear_key_head_dim"]
        value_size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        conv_size = 2 * config["linear_num_key_heads"] * key_dim + value_size
        conv_bytes = (config["linear_conv_kernel_dim"] - 1) * conv_size * item_bytes
        snapshot_bytes = (num_layers - num_attention_layers) * (
            conv_bytes + 4 * value_size * key_dim
        )
    return ModelSizes(
        (weight_bytes + head_bytes) * (2 if is_float32 and not is_stored_as_float32 else 1),
        (num_attention_layers + bool(head_bytes)) * count_entry_bytes([spec], 1),
        snapshot_bytes,
        estimate_activation_bytes(config, item_bytes),
        logits_bytes=8 * config["vocab_size"],
        score_bytes=8 * num_heads * is_float32,
        dequantized_bytes=spec.dequantized_bytes,
    )


def estimate_context(
    config: dict[str, Any],
    weight_bytes: int,
    total_bytes: int,
    kv_bits: int | None = None,
    head_bytes: int = 0,
    is_float32: bool = False,
) -> int:
    """Return the context that the server would offer, or 0 if the model does not fit."""
    max_tokens = config.get("text_config", config).get("max_position_embeddings", 32768)
    without_head, with_head = (
        min(max_tokens, sizes.count_fitting_tokens(total_bytes))
        for size in (0, head_bytes)
        for sizes in [estimate_sizes(config, weight_bytes, kv_bits, size, is_float32)]
    )
    num_tokens = (
        with_head if with_head >= min(without_head, MIN_CONTEXT_WITH_HEAD) else without_head
    )
    return int(num_tokens) if num_tokens >= MIN_CHUNK_TOKENS else 0
