"""A random vision tower for the stand-in, in the layout of the mlx-community checkpoints."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from omlx_lite.models.vision import VisionTower

VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
VISION_CONFIG = {
    "model_type": "qwen3_5",
    "depth": 2,
    "hidden_size": 72,
    "intermediate_size": 96,
    "num_heads": 1,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
PROCESSOR_CONFIG = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def add_tower(directory: Path, output_gains: np.ndarray, output_bias: np.ndarray) -> None:
    """Add a tower to the checkpoint in `directory`. Its output is scaled for each channel."""
    text_config, rng = json.loads((directory / "config.json").read_text()), np.random.default_rng(0)
    vision_config = VISION_CONFIG | {"out_hidden_size": text_config["hidden_size"]}
    tower = {}
    for name, array in tree_flatten(VisionTower(vision_config).parameters()):
        scale = array.shape[1] ** -0.5 if array.ndim == 2 and "pos_embed" not in name else 0.3
        is_gain = "norm" in name and name.endswith("weight")
        tower[name] = is_gain + scale * rng.standard_normal(array.shape)
    tower["merger.linear_fc2.weight"] *= output_gains[:, None]
    tower["merger.linear_fc2.bias"] = output_bias
    kernel = tower["patch_embed.proj.weight"].reshape(-1, 3, 2, 16, 16)
    tower["patch_embed.proj.weight"] = np.moveaxis(kernel, 1, -1)
    weights = dict(mx.load(weights_path := str(directory / "model.safetensors")))
    dtype = weights["language_model.model.norm.weight"].dtype
    for name, array in tower.items():
        weights[f"vision_tower.{name}"] = mx.array(array, mx.float32).astype(dtype)
    mx.eval(weights)
    mx.save_safetensors(weights_path, weights, {"format": "mlx"})
    added_tokens = json.loads((directory / "tokenizer.json").read_text())["added_tokens"]
    token_ids = {token["content"]: token["id"] for token in added_tokens}
    text_config["rope_parameters"]["mrope_section"] = [3, 3, 2]
    config = {key: text_config[key] for key in ("model_type", "eos_token_id", "vocab_size")}
    config |= {key: text_config.pop(key) for key in text_config.keys() & {"quantization"}}
    config |= {key: token_ids[token] for key, token in VISION_TOKENS.items()}
    config |= {"text_config": text_config, "vision_config": vision_config}
    (directory / "config.json").write_text(json.dumps(config, indent=1))
    (directory / "preprocessor_config.json").write_text(json.dumps(PROCESSOR_CONFIG))
