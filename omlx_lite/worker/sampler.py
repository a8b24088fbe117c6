"""Batched sampling: temperature, then top-k, top-p and min-p, then the Gumbel-max trick.

The noise is a hash of the seed, the output position and the token id. So a seed gives the same
tokens in any batch and with any draft, and a draft model can share its target's noise.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from xxhash import xxh3_64_digest

from omlx_lite.types import Logprob, SamplingParams

MIN_TEMPERATURE = 1e-4  # below this, decoding is greedy
_TOP_K_GROUP_SIZE = 128


class SamplingRow(NamedTuple):
    params: SamplingParams
    output_index: int


class LogprobArrays(NamedTuple):
    values: mx.array
    top_token_ids: mx.array
    top_values: mx.array

    def read_logprobs(self, token_ids: Sequence[int]) -> list[Logprob]:
        rows = zip(token_ids, *(np.array(array).tolist() for array in self), strict=False)
        return [Logprob(t, value, list(zip(ids, top, strict=True))) for t, value, ids, top in rows]


def sample_tokens(logits: mx.array, rows: Sequence[SamplingRow]) -> mx.array:
    """Return a token id for each row of `logits`. Rows with equal filters share operations."""
    indices_by_filter: defaultdict[tuple[float, int, float, float], list[int]] = defaultdict(list)
    for index, (params, _) in enumerate(rows):
        indices_by_filter[params.temperature, params.top_k, params.top_p, params.min_p].append(
            index
        )
    if len(indices_by_filter) == 1:
        return _sample_rows(logits, rows)
    groups = indices_by_filter.values()
    parts = [_sample_rows(logits[mx.array(group)], [rows[i] for i in group]) for group in groups]
    return mx.concatenate(parts)[
        mx.array(np.argsort([index for group in groups for index in group]))
    ]


def compute_logprobs(logits: mx.array, token_ids: mx.array, num_top: int) -> LogprobArrays:
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    top_values, top_token_ids = _select_top_k(logprobs, max(num_top, 1))
    values = _gather_columns(logprobs, token_ids[:, None])[:, 0]
    return LogprobArrays(values, top_token_ids[:, :num_top], top_values[:, :num_top])


def _sample_rows(logits: mx.array, rows: Sequence[SamplingRow]) -> mx.array:
    params, vocab_size = rows[0].params, logits.shape[-1]
    if params.temperature < MIN_TEMPERATURE:
        return mx.argmax(logits, axis=-1)
    if 0 < params.top_k < vocab_size:
        logits, token_ids = _select_top_k(logits, params.top_k)
    elif params.top_p < 1:
        logits, token_ids = _select_top_k(logits, vocab_size)
    else:
        token_ids = mx.broadcast_to(mx.arange(vocab_size, dtype=mx.uint32), logits.shape)
    logits = logits.astype(mx.float32) / params.temperature
    if params.top_p < 1:
        preceding_mass = mx.cumsum(mx.softmax(logits, axis=-1), axis=-1, inclusive=False)
        logits = mx.where(preceding_mass < max(params.top_p, 1e-30), logits, -mx.inf)
    if params.min_p:
        threshold = logits.max(axis=-1, keepdims=True) + math.log(params.min_p)
        logits = mx.where(logits >= threshold, logits, -mx.inf)
    keys = b"".join(xxh3_64_digest(b"%d %d" % (row.params.seed, row.output_index)) for row in rows)
    key_words = np.frombuffer(keys, np.uint32).reshape(-1, 2, 1)
    scores = _add_gumbel_noise(
        logits, token_ids, mx.array(key_words[:, 0]), mx.array(key_words[:, 1])
    )
    return _gather_columns(token_ids, mx.argmax(scores, axis=-1, keepdims=True))[:, 0]


@partial(mx.compile, shapeless=True)
def _add_gumbel_noise(logits: mx.array, token_ids: mx.array, *key_words: mx.array) -> mx.array:
    bits = token_ids
    for key_word in key_words:  # each round is MurmurHash3's finalizer
        bits = bits ^ key_word
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ (bits >> shift)) * mx.array(multiplier, mx.uint32)
        bits = bits ^ (bits >> 16)
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) / 2**23
    return logits - mx.log(-mx.log(uniform))


def _select_top_k(values: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Return the `k` largest values of each row and their indices, largest first."""
    num_rows, width = values.shape
    if width % _TOP_K_GROUP_SIZE or 2 * k * _TOP_K_GROUP_SIZE > width:
        indices = mx.argsort(-values, axis=-1)[:, :k]
        return _gather_columns(values, indices), indices
    # The k largest values lie in the k groups with the largest maxima, which avoids a full sort.
    groups = values.reshape(num_rows, -1, _TOP_K_GROUP_SIZE)
    group_indices = mx.argsort(-groups.max(axis=-1), axis=-1)[:, :k, None]
    candidates = mx.take_along_axis(groups, group_indices, axis=1).flatten(1)
    indices = mx.argsort(-candidates, axis=-1)[:, :k]
    candidate_ids = group_indices * _TOP_K_GROUP_SIZE + mx.arange(
        _TOP_K_GROUP_SIZE, dtype=mx.uint32
    )
    return _gather_columns(candidates, indices), _gather_columns(candidate_ids.flatten(1), indices)


def _gather_columns(values: mx.array, indices: mx.array) -> mx.array:
    return mx.take_along_axis(values, indices, axis=-1)
