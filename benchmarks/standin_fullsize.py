"""Build a stand-in with a real Qwen model's dimensions and dtype. It needs a GPU.

It has the costs that the small stand-in hides: kernel launches, a vocabulary of 248,320 tokens and
49 MiB of recurrent state. It follows the same state machine, but calls no tool.
"""

import argparse
import copy
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

from benchmarks import standin

COMMON_CONFIG = {
    "model_type": "qwen3_5",
    "head_dim": 256,
    "num_key_value_heads": 4,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SIZE_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "linear_num_value_heads"),
)
SIZES = {
    "test": (256, 256, 4, 4, 16),  # small enough for a CPU
    "4b": (2560, 9216, 32, 16, 32),
    "27b": (5120, 17408, 64, 24, 48),
}


def generate_layer_weight(name: str, shape: tuple[int, ...], code_width: int) -> mx.array:
    """Return a random weight that leaves the first `code_width` residual channels unchanged."""
    if name.endswith("A_log"):
        return mx.full(shape, -6.0)
    if len(shape) == 1:
        return mx.ones(shape)
    weight = mx.random.normal(shape)
    if name.endswith("conv1d.weight"):
        return weight
    if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
        weight *= standin.NOISE_SCALE * (mx.arange(shape[0]) >= code_width)[:, None]
    return weight / shape[1] ** 0.5


def generate_embeddings(
    transitions: list, vocab_size: int, hidden_size: int
) -> dict[str, mx.array]:
    """Return the embedding and the output matrix that implement the state machine."""
    code_width, code_indices = hidden_size // 2, list(range(vocab_size))
    for token_ids, _ in transitions:
        for token_id in token_ids:
            code_indices[token_id] = token_ids[0]
    shape = (vocab_size, code_width)
    codes = mx.where(mx.random.bernoulli(shape=shape), 1.0, -1.0)[mx.array(code_indices)]
    pairs = sorted(
        {(ids[0], successor) for ids, successors in transitions for successor in successors}
    )
    sources, targets = (mx.array(column) for column in zip(*pairs, strict=True))
    readout = mx.zeros(shape).at[targets].add(codes[sources] * 40 / code_width)
    return {
        "embed_tokens": mx.concatenate([codes, mx.random.normal(shape) * standin.NOISE_SCALE], 1),
        "lm_head": mx.concatenate([readout, mx.random.normal(shape) * 0.1], 1),
    }


def build_fullsize_standin(
    directory: Path, size: str = "4b", bits: int = 0, think: int = 400, answer: int = 150
) -> Path:
    template = standin.read_template("qwen3_8")
    call_body = standin.format_call_body(template, "read_file", {"path": "notes.txt"})
    tokenizer = standin.train_tokenizer(call_body)
    transitions = standin.build_transitions(tokenizer, call_body, think, answer)
    transitions = [t for t in transitions if t[1] != [tokenizer.token_to_id("<tool_call>")]]
    config = COMMON_CONFIG | dict(zip(SIZE_KEYS, SIZES[size], strict=True))
    config["eos_token_id"] = tokenizer.token_to_id("<|im_end|>")
    mx.random.seed(0)
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(copy.deepcopy(config)))
    embeddings = generate_embeddings(transitions, config["vocab_size"], config["hidden_size"])
    for name, array in tree_flatten(model.parameters()):
        weight = embeddings.pop(name.split(".")[-2], None)
        if weight is None:
            weight = generate_layer_weight(name, array.shape, config["hidden_size"] // 2)
        mx.eval(weight := weight if name.endswith("A_log") else weight.astype(mx.bfloat16))
        model.load_weights([(name, weight)], strict=False)
    if bits:
        config["quantization"] = {"group_size": 64, "bits": bits}
        nn.quantize(model, **config["quantization"])
    return standin.save_checkpoint(directory, model, config, tokenizer, template)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--size", choices=SIZES, default="4b")
    for option, default in {"bits": 0, "think": 400, "answer": 150}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    build_fullsize_standin(**vars(parser.parse_args()))
