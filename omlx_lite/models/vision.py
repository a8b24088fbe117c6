"""The vision tower of Qwen3.5 and later, for one still image at a time."""

import json
import re

import mlx.core as mx
from mlx import nn

from omlx_lite.models.checkpoint import apply_weights, read_weights
from omlx_lite.models.encoder_ops import compute_full_attention
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.types import Json

_KEY_PREFIX = re.compile(r"vision_tower\.|model\.(?:language_model\.)?visual\.")
ROPE_BASE, NORM_EPSILON = 10_000, 1e-6


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Json) -> None:
        super().__init__()
        size, mlp_size = config["hidden_size"], config["intermediate_size"]
        self.norm1, self.norm2 = (nn.LayerNorm(size, NORM_EPSILON) for _ in range(2))
        self.attn = {"qkv": nn.Linear(size, 3 * size), "proj": nn.Linear(size, size)}
        self.mlp = {
            "linear_fc1": nn.Linear(size, mlp_size),
            "linear_fc2": nn.Linear(mlp_size, size),
        }
        self.num_heads = config["num_heads"]

    def __call__(self, hidden: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
        qkv = self.attn["qkv"](self.norm1(hidden)).reshape(1, len(hidden), 3, self.num_heads, -1)
        queries, keys, values = qkv.transpose(2, 0, 3, 1, 4)
        queries, keys = (_rotate_halves(x, cosines, sines) for x in (queries, keys))
        output = compute_full_attention(queries, keys, values)
        hidden = hidden + self.attn["proj"](output[0].transpose(1, 0, 2).flatten(1))
        expanded = nn.gelu_approx(self.mlp["linear_fc1"](self.norm2(hidden)))
        return hidden + self.mlp["linear_fc2"](expanded)  # type: ignore[no-any-return]


class VisionTower(nn.Module):  # type: ignore[misc]
    """Patches are in groups of `merge_size` squared, and each group becomes one token."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        size, self.merge_size = config["hidden_size"], config["spatial_merge_size"]
        self.num_frames, merged_size = config["temporal_patch_size"], size * self.merge_size**2
        patch_values = 3 * self.num_frames * config["patch_size"] ** 2
        self.patch_embed = {"proj": nn.Linear(patch_values, size)}
        self.pos_embed = nn.Embedding(config["num_position_embeddings"], size)
        self.blocks = [_Block(config) for _ in range(config["depth"])]
        self.merger = {
            "norm": nn.LayerNorm(size, NORM_EPSILON),
            "linear_fc1": nn.Linear(merged_size, merged_size),
            "linear_fc2": nn.Linear(merged_size, config["out_hidden_size"]),
        }

    def embed_patches(self, pixels: mx.array, num_rows: int, num_columns: int) -> mx.array:
        """`pixels` is normalized, as [patches, channels, pixels]. The grid is in tokens."""
        frames = mx.repeat(pixels[:, :, None], self.num_frames, axis=2).flatten(1)
        side = round(len(self.pos_embed.weight) ** 0.5)
        table = self.pos_embed(mx.arange(side**2)).reshape(side, side, -1)
        row_weights, column_weights = (
            _compute_interpolation(side, n * self.merge_size) for n in (num_rows, num_columns)
        )
        positions = mx.einsum("ri,ijd,cj->rcd", row_weights, table, column_weights)
        rows, columns = self._list_coordinates(num_rows, num_columns)
        hidden = self.patch_embed["proj"](frames.astype(table.dtype))
        return hidden + positions[rows, columns].astype(table.dtype)  # type: ignore[no-any-return]

    def run_blocks(
        self, hidden: mx.array, num_rows: int, num_columns: int, start: int, end: int
    ) -> mx.array:
        num_frequencies = hidden.shape[-1] // self.blocks[0].num_heads // 4
        frequencies = ROPE_BASE ** -(mx.arange(num_frequencies) / num_frequencies)
        coordinates = self._list_coordinates(num_rows, num_columns)
        angles = mx.concatenate([axis[:, None] * frequencies for axis in coordinates], axis=1)
        cosines, sines = mx.cos(angles), mx.sin(angles)
        for block in self.blocks[start:end]:
            hidden = block(hidden, cosines, sines)
            mx.eval(hidden)  # bounds the scratch memory
        return hidden

    def merge_patches(self, hidden: mx.array) -> mx.array:
        groups = self.merger["norm"](hidden).reshape(-1, hidden.shape[-1] * self.merge_size**2)
        expanded = nn.gelu(self.merger["linear_fc1"](groups))
        return self.merger["linear_fc2"](expanded)  # type: ignore[no-any-return]

    def _list_coordinates(self, num_rows: int, num_columns: int) -> tuple[mx.array, mx.array]:
        size = self.merge_size
        indices = mx.arange(num_rows * num_columns * size**2)
        indices = indices.reshape(num_rows, size, num_columns, size).swapaxes(1, 2).flatten()
        return indices // (num_columns * size), indices % (num_columns * size)


def open_tower(files: ModelFiles, dtype: mx.Dtype) -> VisionTower | None:
    """Return the checkpoint's tower, with lazy parameters, or None if it has none."""
    all_weights = read_weights(files.list_weight_paths(includes_head=False)).items()
    weights = {key[m.end() :]: array for key, array in all_weights if (m := _KEY_PREFIX.match(key))}
    if not weights:
        return None
    config = json.loads((files.directory / "config.json").read_bytes())
    kernel = weights["patch_embed.proj.weight"]
    # Qwen's own checkpoints have the channels first, as the patches do; MLX's have them last.
    kernel = mx.moveaxis(kernel, -1, 1) if kernel.shape[-1] == 3 else kernel
    tower = VisionTower(config["vision_config"])
    apply_weights(tower, weights | {"patch_embed.proj.weight": kernel.flatten(1)}, config, dtype)
    return tower


def _compute_interpolation(num_inputs: int, num_outputs: int) -> mx.array:
    """Return the matrix of linear interpolation with aligned corners."""
    targets = mx.linspace(0, num_inputs - 1, num_outputs)[:, None]
    return mx.maximum(1 - mx.abs(targets - mx.arange(num_inputs)), 0)


def _rotate_halves(states: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
    first, second = mx.split(states, 2, axis=-1)
    rotated = [first * cosines - second * sines, second * cosines + first * sines]
    return mx.concatenate(rotated, axis=-1).astype(states.dtype)
