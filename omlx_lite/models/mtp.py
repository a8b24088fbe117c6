"""Qwen's multi-token prediction (MTP) head: one layer that guesses the token after the next."""

import json
import re
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.qwen3_5 import DecoderLayer

from omlx_lite.models.checkpoint import Weights, apply_weights, read_weights
from omlx_lite.storage.model_files import ModelFiles

_KEY_PREFIX = re.compile(r"(?:.*\.)?mtp\.")
_EXPERT_KEY = re.compile(r"(.*)\.experts\.(\d+)\.(.*)")


class MtpHead(nn.Module):  # type: ignore[misc]
    """It uses its target's embedding and output matrix."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.layers = [DecoderLayer(args, args.full_attention_interval - 1)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def combine_inputs(self, embeddings: mx.array, previous_hidden_states: mx.array) -> mx.array:
        inputs = [
            self.pre_fc_norm_embedding(embeddings),
            self.pre_fc_norm_hidden(previous_hidden_states),
        ]
        return self.fc(mx.concatenate(inputs, axis=-1))  # type: ignore[no-any-return]


def read_head_weights(files: ModelFiles) -> Weights:
    """Return the lazy tensors of a separate head, or of one in a checkpoint. Empty if none."""
    weights = read_weights(files.list_weight_paths())
    if "pre_fc_norm_embedding.weight" in weights:
        return weights
    return {
        key[m.end() :]: array for key, array in weights.items() if (m := _KEY_PREFIX.match(key))
    }


def open_head(files: ModelFiles, args: Any, dtype: mx.Dtype) -> MtpHead:
    """`args` are the target's, so a head of other dimensions raises ValueError."""
    if not (weights := read_head_weights(files)):
        raise ValueError("it has no MTP tensors")
    weights, head = _convert_experts(weights), MtpHead(args)
    if _has_raw_norms(weights):
        weights |= {key: array + 1 for key, array in weights.items() if array.ndim == 1}
    config = json.loads((files.directory / "config.json").read_bytes())
    apply_weights(head, weights, config, dtype)
    return head


def _has_raw_norms(weights: Weights) -> bool:
    """Raw checkpoints store w for a gain of 1 + w. Only the values tell the two forms apart."""
    embedding_mean, query_mean = (
        float(weights[key].astype(mx.float32).mean())
        for key in ("pre_fc_norm_embedding.weight", "layers.0.self_attn.q_norm.weight")
    )
    is_raw = embedding_mean < 0.13  # published heads: at most -0.44 raw, at least 0.27 converted
    if query_mean > 1.5 if is_raw else query_mean < 0.9:  # 0.75 raw, at least 1.73 converted
        raise ValueError("some of its norms are raw and some are converted")
    return is_raw


def _convert_experts(weights: Weights) -> Weights:
    """Rename the two raw layouts of experts, fused and numbered, to mlx-lm's."""
    converted: Weights = {}
    numbered: dict[str, dict[int, mx.array]] = {}
    for key, array in weights.items():
        prefix, _, name = key.partition(".experts.")
        if match := _EXPERT_KEY.fullmatch(key):
            numbered.setdefault(f"{prefix}.switch_mlp.{match[3]}", {})[int(match[2])] = array
        elif name:
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            for part, matrix in zip(parts, mx.split(array, len(parts), axis=-2), strict=True):
                converted[f"{prefix}.switch_mlp.{part}.weight"] = mx.contiguous(matrix)
        else:
            converted[key] = array
    stacked = {
        key: mx.stack([arrays[i] for i in sorted(arrays)]) for key, arrays in numbered.items()
    }
    return converted | stacked
