"""Derive a target checkpoint and a matching MTP head from an unquantized, dense, hybrid stand-in.

The head has the layout of the mlx-community *-MTP-* repositories. It predicts the stand-in's state
machine, but not the context's effect on each choice. The target's output rows are rescaled so
that one choice usually wins, and `skew` therefore sets the acceptance rate.
"""

import argparse
import json
import shutil
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.qwen3_5 import TextModelArgs

from benchmarks.standin import NUM_WORD_TOKENS
from benchmarks.standin_fullsize import generate_layer_weight
from omlx_lite.models.mtp import MtpHead


def build_standin_with_head(source: Path, directory: Path, skew: float) -> tuple[Path, Path]:
    """Return the directories of the target and of the head."""
    target_directory, head_directory = directory / "target", directory / "head"
    mx.random.seed(0)
    shutil.copytree(source, target_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = dict(mx.load(str(source / "model.safetensors")))
    (name,) = (name for name in weights if name.endswith("lm_head.weight"))
    (vocab_size, hidden_size), dtype = weights[name].shape, weights[name].dtype
    is_word = (mx.arange(vocab_size) < NUM_WORD_TOKENS)[:, None]
    is_scaled = is_word & (mx.arange(hidden_size) < hidden_size // 2)
    scales = 1 + is_scaled * mx.random.uniform(-skew, skew, (vocab_size, 1))
    weights[name] = (weights[name] * scales).astype(dtype)
    mx.save_safetensors(str(target_directory / "model.safetensors"), weights, {"format": "mlx"})
    config = json.loads((source / "config.json").read_text())
    write_head(head_directory, config.get("text_config", config), dtype)
    return target_directory, head_directory


def write_head(
    directory: Path, text_config: dict, dtype: mx.Dtype, embedding_gain: float = 1
) -> Path:
    """With an `embedding_gain` of 0, the head's drafts are never accepted."""
    head = MtpHead(TextModelArgs.from_dict(json.loads(json.dumps(text_config))))
    hidden_size = text_config["hidden_size"]
    code_width = hidden_size // 2 + 8
    weights = {
        name: generate_layer_weight(name, array.shape, code_width)
        for name, array in tree_flatten(head.parameters())
    }
    hidden_gains = mx.diag(0.5 * (mx.arange(hidden_size) >= code_width))
    weights["fc.weight"] = mx.concatenate([embedding_gain * mx.eye(hidden_size), hidden_gains], 1)
    directory.mkdir(parents=True)
    arrays = {name: weight.astype(dtype) for name, weight in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), arrays, {"format": "mlx"})
    config = {"model_type": "qwen3_5_mtp", "text_config": text_config}
    (directory / "config.json").write_text(json.dumps(config, indent=1))
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--skew", type=float, default=0.07)
    build_standin_with_head(**vars(parser.parse_args()))
