"""Attention and GELU for encoders. MLX's `exp` and `erf` would be most of their time on a CPU."""

from functools import partial, reduce

import mlx.core as mx

from omlx_lite.models.attention import MAX_UNFUSED_SCORES, has_fused_kernel

# A minimax fit of (Phi(x) - 0.5) / x as a ratio of polynomials in x squared, highest power first.
_GELU_NUMERATOR = (
    2.27494857e-8,
    6.35206811e-6,
    1.68822314e-4,
    4.67724044e-3,
    0.0338523453,
    0.398942235,
)
_GELU_DENOMINATOR = (1.1975037e-6, 7.36462761e-5, 1.88442623e-3, 0.0286456944, 0.251521165, 1.0)
_GELU_LIMIT = 5.5


_EXP_SERIES = (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)
_EXP_SQUARINGS = 5


@partial(mx.compile, shapeless=True)
def compute_gelu(values: mx.array) -> mx.array:
    """Exact to float32 rounding."""
    clipped = mx.clip(values, -_GELU_LIMIT, _GELU_LIMIT)
    numerator = _evaluate_polynomial(_GELU_NUMERATOR, squares := clipped * clipped)
    return values * (0.5 + clipped * numerator / _evaluate_polynomial(_GELU_DENOMINATOR, squares))


def compute_full_attention(
    queries: mx.array, keys: mx.array, values: mx.array, key_mask: mx.array | None = None
) -> mx.array:
    """Without a fused kernel, it takes a few queries at a time, which bounds the scores' memory."""
    num_rows, num_heads, num_queries, head_dim = queries.shape
    if num_queries > 8 and has_fused_kernel(head_dim, queries.dtype):
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=head_dim**-0.5, mask=key_mask, force_fused=True
        )
    step, outputs = max(MAX_UNFUSED_SCORES // (num_rows * num_heads * keys.shape[2]), 1), []
    for start in range(0, num_queries, step):
        scores = (queries[:, :, start : start + step] * head_dim**-0.5) @ keys.swapaxes(2, 3)
        scores = scores if key_mask is None else mx.where(key_mask, scores, -mx.inf)
        weights = _compute_exp(scores, scores.max(-1, keepdims=True))
        output = weights.astype(values.dtype) @ values / weights.sum(-1, keepdims=True)
        outputs.append(output.astype(values.dtype))
    return mx.concatenate(outputs, axis=2)


@partial(mx.compile, shapeless=True)
def _compute_exp(scores: mx.array, maxima: mx.array) -> mx.array:
    """Return exp(scores - maxima) within 1e-5, as the 32nd power of a Taylor series."""
    reduced = mx.maximum((scores.astype(mx.float32) - maxima) / 2**_EXP_SQUARINGS, -1)
    root = _evaluate_polynomial(_EXP_SERIES, reduced)
    return reduce(lambda power, _: power * power, range(_EXP_SQUARINGS), root)


def _evaluate_polynomial(coefficients: tuple[float, ...], values: mx.array) -> mx.array:
    first, *rest = coefficients
    return reduce(lambda total, term: total * values + term, rest, mx.array(first))
