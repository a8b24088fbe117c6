"""Tensors from a checkpoint, for the modules that mlx-lm does not load."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn

from omlx_lite.types import Json

Weights = dict[str, mx.array]


def read_weights(paths: Iterable[Path]) -> Weights:
    """The arrays are lazy."""
    weights: Weights = {}
    for path in paths:
        weights |= mx.load(str(path))  # type: ignore[arg-type]
    return weights


def apply_weights(module: Any, weights: Weights, config: Json, dtype: mx.Dtype) -> None:
    """Raises ValueError unless `weights` has exactly the parameters of `module`."""

    def get_quantization(path: str, layer: Any) -> bool | dict[str, Any]:
        """From the shapes: a checkpoint's config need not describe this module."""
        if f"{path}.scales" not in weights:
            return False
        input_size, is_affine = layer.weight.shape[-1], f"{path}.biases" in weights
        return {
            "bits": 32 * weights[f"{path}.weight"].shape[-1] // input_size,
            "group_size": input_size // weights[f"{path}.scales"].shape[-1],
            "mode": "affine" if is_affine else config["quantization"]["mode"],
        }

    nn.quantize(module, class_predicate=get_quantization)
    module.load_weights(list(weights.items()))
    module.set_dtype(dtype)
    module.eval()
