"""The forward pass of Qwen models, and of Llama, whose layers are a subset of theirs.

It runs mlx-lm's modules and kernels. Projections and MLPs take all requests' tokens at once.
"""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.qwen3_5 import gather_last_axis

from omlx_lite.models.attention import AttentionGroup
from omlx_lite.models.forward_batch import ForwardGroup, Packing
from omlx_lite.models.gated_delta import MAX_ROLLBACK_TOKENS, RecurrentGroup
from omlx_lite.models.layer_cache import RecurrentCache
from omlx_lite.models.mtp import MtpHead

# mlx-lm's modules, not model names: a checkpoint's config selects one.
ARCHITECTURES = {"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"}


class QwenAdapter:
    max_rollback_tokens = MAX_ROLLBACK_TOKENS

    def __init__(self, model: Any) -> None:
        self._language_model = getattr(model, "language_model", model)
        self._body = self._language_model.model
        self._output_layer = self._language_model.get("lm_head", self._body.embed_tokens)
        self._output_layers: dict[int | None, Any] = {
            None: self._output_layer
        }  # by vocabulary size
        self.args = self._language_model.args

    def parameters(self) -> Any:
        return self._language_model.parameters()

    def compute_hidden_states(self, groups: Sequence[ForwardGroup]) -> list[mx.array]:
        forward = _ForwardPass(groups)
        token_ids = forward.packing.pack_arrays([group.token_ids for group in groups])
        hidden, group_start = self._body.embed_tokens(token_ids), 0
        for group in groups:
            for index, rows in group.image_runs:
                hidden[0, group_start + index : group_start + index + len(rows)] = rows
            group_start += group.token_ids.size
        return forward.run_layers(self._body, hidden)

    def compute_head_states(
        self, head: MtpHead, groups: Sequence[ForwardGroup], hidden_states: Sequence[mx.array]
    ) -> list[mx.array]:
        """`hidden_states` has, for each group, the state before each of its tokens."""
        forward = _ForwardPass(groups)
        token_ids = forward.packing.pack_arrays([group.token_ids for group in groups])
        hidden = forward.packing.pack_arrays(hidden_states)
        return forward.run_layers(
            head, head.combine_inputs(self._body.embed_tokens(token_ids), hidden)
        )

    def compute_logits(self, hidden_states: mx.array, vocab_size: int | None = None) -> mx.array:
        """`vocab_size` limits the logits to the lowest token ids."""
        if group := getattr(self._language_model, "sharding_group", None):
            return gather_last_axis(self._output_layer(hidden_states), group)  # type: ignore[no-any-return]
        if vocab_size not in self._output_layers:
            layer = self._output_layers[vocab_size] = copy.copy(self._output_layer)
            layer.update(tree_map(lambda rows: rows[:vocab_size], layer.parameters()))  # views
        layer = self._output_layers[vocab_size]
        return getattr(layer, "as_linear", layer)(hidden_states)  # type: ignore[no-any-return]


class _ForwardPass:
    def __init__(self, groups: Sequence[ForwardGroup]) -> None:
        self.packing = Packing([(len(g.caches), g.num_tokens) for g in groups])
        self.has_outputs = any(group.num_outputs for group in groups)
        # If there is no output, a lazy one keeps the last layer's code the same.
        self._output_counts = (
            [g.num_outputs for g in groups] if self.has_outputs else [1] * len(groups)
        )
        shapes = zip((len(group.caches) for group in groups), self._output_counts, strict=True)
        self.output_packing = Packing([shape for shape in shapes if shape[1]])
        self._outputs_all_tokens = self._output_counts == [group.num_tokens for group in groups]
        self._recurrent_groups = [
            RecurrentGroup(caches, group.num_tokens, group.get_split_points())
            for group in groups
            if (caches := group.get_caches(RecurrentCache))
        ]
        self._attention_groups = list(map(AttentionGroup, groups))
        self._num_attention_layers = 0

    def run_layers(self, body: Any, hidden: mx.array) -> list[mx.array]:
        for layer in body.layers:
            inputs, is_last = layer.input_layernorm(hidden), layer is body.layers[-1]
            if "linear_attn" in layer:
                hidden = hidden + self.compute_gated_delta(layer.linear_attn, inputs)
                hidden = self.select_outputs(hidden) if is_last else hidden
            else:
                # Past the last layer's keys and values, only the output positions matter.
                hidden = self.select_outputs(hidden) if is_last else hidden
                hidden = hidden + self.compute_attention(layer.self_attn, inputs, is_last)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.output_packing.unpack_array(body.norm(hidden)) if self.has_outputs else []

    def select_outputs(self, packed: mx.array) -> mx.array:
        if self._outputs_all_tokens:
            return packed
        arrays = zip(self.packing.unpack_array(packed), self._output_counts, strict=True)
        return self.output_packing.pack_arrays(
            [array[:, -count:] for array, count in arrays if count]
        )

    def compute_attention(self, attention: Any, inputs: mx.array, only_outputs: bool) -> mx.array:
        queries, gate, keys, values = project_attention_inputs(
            attention, self.select_outputs(inputs) if only_outputs else inputs, inputs
        )
        query_packing = self.output_packing if only_outputs else self.packing
        group_queries = iter(query_packing.unpack_array(queries))
        group_states = zip(*map(self.packing.unpack_array, (keys, values)), strict=True)
        outputs = [
            group.compute_attention(
                attention,
                self._num_attention_layers,
                next(group_queries) if count or not only_outputs else None,
                *states,
            )
            for group, count, states in zip(
                self._attention_groups, self._output_counts, group_states, strict=True
            )
        ]
        self._num_attention_layers += 1
        output = query_packing.pack_arrays([output for output in outputs if output is not None])
        return project_attention_output(attention, output, gate)

    def compute_gated_delta(self, layer: Any, inputs: mx.array) -> mx.array:
        if "in_proj_qkvz" in layer:
            q, k, v, z, b, a = layer.fix_query_key_value_ordering(
                layer.in_proj_qkvz(inputs), layer.in_proj_ba(inputs)
            )
            qkv = mx.concatenate([x.flatten(2) for x in (q, k, v)], axis=-1)
        else:
            qkv, a, b = layer.in_proj_qkv(inputs), layer.in_proj_a(inputs), layer.in_proj_b(inputs)
            z = mx.unflatten(layer.in_proj_z(inputs), -1, (-1, layer.head_v_dim))
        parts = zip(
            self._recurrent_groups, *map(self.packing.unpack_array, (qkv, a, b)), strict=True
        )
        output = self.packing.pack_arrays(
            [group.compute_recurrence(layer, *arrays) for group, *arrays in parts]
        )
        output = layer.out_proj(layer.norm(output, z).flatten(2))
        group = getattr(layer, "sharding_group", None)
        return mx.distributed.all_sum(output, group=group) if group else output


def project_attention_inputs(
    attention: Any, query_inputs: mx.array, inputs: mx.array
) -> tuple[mx.array, mx.array | None, mx.array, mx.array]:
    """Return the queries, output gate, keys and values, as [requests, tokens, heads, head_dim]."""
    is_gated = hasattr(attention, "num_key_value_heads")
    num_kv_heads = attention.num_key_value_heads if is_gated else attention.n_kv_heads
    keys, values = (
        mx.unflatten(p(inputs), -1, (num_kv_heads, -1))
        for p in (attention.k_proj, attention.v_proj)
    )
    queries = mx.unflatten(
        attention.q_proj(query_inputs), -1, (-1, keys.shape[-1] * (1 + is_gated))
    )
    gate = None
    if is_gated:
        queries, gate = mx.split(queries, 2, axis=-1)
    if "q_norm" in attention:
        queries, keys = attention.q_norm(queries), attention.k_norm(keys)
    return queries, gate, keys, values


def project_attention_output(attention: Any, output: mx.array, gate: mx.array | None) -> mx.array:
    output = output if gate is None else output * mx.sigmoid(gate)
    return attention.o_proj(output.flatten(2))  # type: ignore[no-any-return]
