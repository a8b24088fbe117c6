"""BERT and XLM-RoBERTa encoders, with the score head of a cross-encoder."""

import re
from typing import Any

import mlx.core as mx
from mlx import nn

from omlx_lite.models.checkpoint import Weights, apply_weights, read_weights
from omlx_lite.models.encoder_ops import compute_full_attention, compute_gelu
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import Json

# From transformers' tensor names to these modules', in order. Other tensors are not needed.
_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"LayerNorm\.gamma": "LayerNorm.weight",
    r"LayerNorm\.beta": "LayerNorm.bias",
    r"^embeddings\.LayerNorm": "embedding_norm",
    r"^embeddings\.(\w+_embeddings)": r"\1",
    r"^encoder\.layer": "layers",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "attention_output",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "mlp_input",
    r"output\.dense": "mlp_output",
    r"output\.LayerNorm": "mlp_norm",
    r"^(pooler|classifier)\.dense": "pooler",
    r"^classifier\.out_proj": "classifier",
}


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json) -> None:
        super().__init__()
        size, mlp_size = config["hidden_size"], config["intermediate_size"]
        self.query, self.key, self.value = (nn.Linear(size, size) for _ in range(3))
        self.attention_output = nn.Linear(size, size)
        self.mlp_input, self.mlp_output = nn.Linear(size, mlp_size), nn.Linear(mlp_size, size)
        self.attention_norm, self.mlp_norm = (_create_norm(config) for _ in range(2))
        self.num_heads = config["num_attention_heads"]

    def __call__(self, hidden: mx.array, mask: mx.array | None, num_outputs: int) -> mx.array:
        """Returns the first `num_outputs` positions."""
        outputs = hidden[:, :num_outputs]
        queries, keys, values = (
            mx.unflatten(states, -1, (self.num_heads, -1)).swapaxes(1, 2)
            for states in (self.query(outputs), self.key(hidden), self.value(hidden))
        )
        attended = compute_full_attention(queries, keys, values, mask).swapaxes(1, 2).flatten(2)
        hidden = self.attention_norm(outputs + self.attention_output(attended))
        expanded = compute_gelu(self.mlp_input(hidden))
        return self.mlp_norm(hidden + self.mlp_output(expanded))  # type: ignore[no-any-return]


class Encoder(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json, has_score_head: bool) -> None:
        super().__init__()
        size = config["hidden_size"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], size)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], size)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), size)
        self.embedding_norm = _create_norm(config)
        self.layers = [_Layer(config) for _ in range(config["num_hidden_layers"])]
        self.first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
        if has_score_head:
            self.pooler, self.classifier = nn.Linear(size, size), nn.Linear(size, 1)

    def __call__(
        self, token_ids: mx.array, type_ids: mx.array, mask: mx.array | None, only_first: bool
    ) -> mx.array:
        """`mask` is [rows, 1, 1, tokens], and False at padding."""
        length = token_ids.shape[1]
        hidden = self.word_embeddings(token_ids) + self.token_type_embeddings(type_ids)
        hidden += self.position_embeddings(mx.arange(length) + self.first_position)
        hidden = self.embedding_norm(hidden)
        for layer in self.layers:
            hidden = layer(hidden, mask, 1 if only_first and layer is self.layers[-1] else length)
        return hidden  # type: ignore[no-any-return]

    def compute_scores(self, first_states: mx.array) -> mx.array:
        return self.classifier(mx.tanh(self.pooler(first_states)))  # type: ignore[no-any-return]


def open_encoder(files: ModelFiles, config: Json, has_score_head: bool) -> Encoder:
    """The parameters are lazy, and in float32: these models are small."""
    variant = config.get("hidden_act", "gelu"), config.get("position_embedding_type", "absolute")
    if variant != ("gelu", "absolute"):
        raise ValueError(f"an encoder needs gelu and absolute positions, and this has {variant}")
    encoder, weights = Encoder(config, has_score_head), Weights()
    for name, array in read_weights(files.list_weight_paths()).items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.partition(".")[0] in encoder:
            weights[name] = array
    apply_weights(encoder, weights, config, mx.float32)
    return encoder


def _create_norm(config: Json) -> Any:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))
