"""The convolution and the recurrence of Gated DeltaNet layers, for one forward group."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from omlx_lite.models.layer_cache import RecurrentCache

MAX_ROLLBACK_TOKENS = 64


class _LayerInputs(NamedTuple):
    layer: Any
    conv_input: mx.array
    sequences: Sequence[mx.array]  # q, k, v, a and b
    initial_state: mx.array


class RecurrentGroup:
    """Creating it advances the caches' offsets. A stack has two arrays for each layer."""

    def __init__(
        self, caches: Sequence[RecurrentCache], num_tokens: int, split_points: list[int]
    ) -> None:
        self._stack = stack = RecurrentCache.stack_caches(caches)
        self._boundaries = sorted({0, *split_points, num_tokens})
        self._checkpoints = {
            n: caches[0].checkpoints.setdefault(caches[0].offset + n, []) for n in split_points
        }
        self._inputs: list[_LayerInputs] = []
        self._initial_arrays, stack.arrays = stack.arrays, []
        stack.num_kept_tokens = [num_tokens] * len(caches)
        stack.replay_step = (
            partial(_replay_step, self._inputs) if num_tokens <= MAX_ROLLBACK_TOKENS else None
        )
        for cache in caches:
            cache.offset += num_tokens

    def compute_recurrence(self, layer: Any, qkv: mx.array, a: mx.array, b: mx.array) -> mx.array:
        """Call it once for each layer, in order."""
        index = len(self._stack.arrays)
        conv_state, state = self._initial_arrays[index : index + 2]
        conv_input = mx.concatenate([conv_state, qkv], axis=1)
        parts = mx.split(nn.silu(layer.conv1d(conv_input)), [layer.key_dim, 2 * layer.key_dim], -1)
        head_dims = (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim)
        q, k, v = (mx.unflatten(x, -1, (-1, dim)) for x, dim in zip(parts, head_dims, strict=True))
        sequences = [*normalize_qk(q, k, inv_scale=layer.head_k_dim**-0.5, eps=1e-6), v, a, b]
        self._inputs.append(_LayerInputs(layer, conv_input, sequences, state))
        outputs = []
        # Only the recurrence is split at a checkpoint, so a snapshot costs no extra forward pass.
        for start, end in pairwise(self._boundaries):
            segment = (
                sequences if len(self._boundaries) == 2 else [x[:, start:end] for x in sequences]
            )
            output, state = gated_delta_update(*segment, layer.A_log, layer.dt_bias, state)
            conv_state = mx.contiguous(conv_input[:, end : end + layer.conv_kernel_size - 1])
            outputs.append(output)
            if end in self._checkpoints:
                self._checkpoints[end] += [conv_state, state]
        self._stack.arrays += [conv_state, state]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=1)


def _replay_step(inputs: list[_LayerInputs], num_kept_tokens: list[int]) -> list[mx.array]:
    """Return the arrays after each row's first tokens. Reads no weight matrix."""
    arrays, end = [], max(num_kept_tokens)
    is_ragged, counts = min(num_kept_tokens) < end, mx.array(num_kept_tokens)[:, None, None]
    conv_width = inputs[0].layer.conv_kernel_size - 1
    is_kept = mx.arange(end)[:, None] < counts
    conv_indices = counts + mx.arange(conv_width)[:, None]
    for layer, conv_input, sequences, state in inputs:
        if end:
            q, k, v, a, b = (x[:, :end] for x in sequences)
            if is_ragged:  # a decay of 1 and a beta of 0 leave the state unchanged
                a, b = mx.where(is_kept, a, -mx.inf), mx.where(is_kept, b, -mx.inf)
            _, state = gated_delta_update(q, k, v, a, b, layer.A_log, layer.dt_bias, state)
        arrays += [mx.take_along_axis(conv_input, conv_indices, axis=1), state]
    return arrays
