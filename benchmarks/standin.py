"""Build a tiny Qwen-architecture checkpoint that emits reasoning, content and tool calls.

The weights are constructed, not trained, so the output text is meaningless. The
architecture, kernels, cache state and chat template are real, and any server built on
mlx-lm loads the directory like a downloaded model.

The residual stream has two subspaces. A fixed code per token drives a state machine, one
transition per token: reasoning, `</think>`, then content or a tool call. Each transition
has NUM_CANDIDATES successors, and random layers that read the full context select one, so
an incorrect KV block or recurrent state changes the output.

The model emits a tool call while the prompt contains more " USETOOL" markers than tool
responses: a user message with three markers produces three calls and then content.
"""

import argparse
import inspect
import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3, qwen3_5
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.standin_tower import VISION_TOKENS, add_tower
from omlx_lite.config import get_resource_path

HIDDEN_SIZE, HEAD_DIM, NUM_HEADS, NUM_CANDIDATES = 256, 64, 2, 3
NUM_WORD_TOKENS = 8000  # the added tokens follow them
CODE_DIMS, NOISE_DIMS = slice(0, 128), slice(136, HIDDEN_SIZE)
BIAS_DIM, IS_MARKER_DIM, MARKER_SIGN_DIM, MARKER_MEAN_DIM, TOOL_CALL_DIM = range(128, 133)
NOISE_SCALE = 0.05  # keeps the residual norm nearly constant, so that the marker signs cancel

# A regular token, not an added token, so that a server's control token escaping preserves it.
TOOL_MARKER = " USETOOL"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAG_TOKENS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|file_sep|>")
# One token, so that the newline after the role differs from the one after "<think>".
ROLE_TOKEN = "assistant\n"
SPLIT_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# Qwen's templates are third-party files. `make setup` extracts them here from the trl wheel.
TRL_TEMPLATE_DIRECTORY = Path(__file__).parent.parent / ".tools/trl/trl/chat_templates"


@dataclass(frozen=True)
class StandinConfig:
    template: str = "qwen3_8"  # a trl or bundled template name, or a file path
    arch: str = "hybrid"  # hybrid, dense, or moe (a hybrid with mixture-of-experts MLPs)
    layers: int = 2
    mlp: int = HIDDEN_SIZE  # its width; 16384 makes decoding memory-bound
    think: int = 400  # reasoning words per turn
    answer: int = 150  # content words per turn
    tool: str = "read_file"
    arguments: str = '{"path": "notes.txt", "limit": 7}'
    seed: int = 0
    context: int = 131072
    dtype: str = "float32"
    bits: int = 0  # quantization bits; 0 disables quantization
    vision: bool = False  # adds a vision tower to a hybrid
    fim: bool = False  # adds the fill-in-the-middle tokens
    rerank: bool = False  # adds the token "yes"


def read_template(name: str) -> str:
    filename = f"{name}.jinja"
    for path in (
        TRL_TEMPLATE_DIRECTORY / filename,
        get_resource_path("templates") / filename,
        Path(name),
    ):
        if path.is_file():
            return path.read_text(encoding="utf-8")
    raise SystemExit(
        f"Template {name!r} was not found. Run `make setup` to install Qwen's templates."
    )


def format_call_body(template: str, name: str, arguments: dict[str, object]) -> str:
    """Return the text between the tool call tags, in the XML or JSON syntax of `template`."""
    if "<function=" not in template:
        return f"\n{json.dumps({'name': name, 'arguments': arguments})}\n"
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"\n<function={name}>\n{parameters}</function>\n"


@cache
def train_tokenizer(call_body: str, extra_tokens: tuple[str, ...] = ()) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    corpus = [*topics.values(), *map(inspect.getsource, (argparse, inspect)), TOOL_MARKER * 99]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=NUM_WORD_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([*TAG_TOKENS, ROLE_TOKEN, call_body])
    tokenizer.add_tokens(list(extra_tokens))
    return tokenizer


def build_transitions(
    tokenizer: Tokenizer, call_body: str, num_reasoning_words: int, num_content_words: int
) -> list[tuple[list[int], list[int]]]:
    """Return (token ids, successor token ids) for each state transition."""

    def encode_token(text: str) -> list[int]:
        (token_id,) = tokenizer.encode(text).ids
        return [token_id]

    def group_words(pattern: str) -> list[list[int]]:
        texts = (tokenizer.decode([i]) for i in range(tokenizer.get_vocab_size()))
        matches = (text for text in texts if re.fullmatch(pattern, text) and text != TOOL_MARKER)
        encodings = (tokenizer.encode(text).ids for text in matches)
        token_ids = [encoding[0] for encoding in encodings if len(encoding) == 1]
        starts = range(0, len(token_ids) - NUM_CANDIDATES, NUM_CANDIDATES)
        return [token_ids[start : start + NUM_CANDIDATES] for start in starts]

    capitalized_groups, word_groups = group_words("[A-Z][a-z]{2,}"), group_words(" [A-Za-z]{2,}")
    num_words = num_reasoning_words + num_content_words
    if num_words > len(word_groups):
        raise SystemExit(f"--think plus --answer is {num_words}; the maximum is {len(word_groups)}")
    blank_line, end_of_turn = encode_token("\n\n"), encode_token("<|im_end|>")
    reasoning_path = [
        *map(encode_token, (ROLE_TOKEN, "<think>", "\n")),
        capitalized_groups[0],
        *word_groups[:num_reasoning_words],
        *map(encode_token, (".\n", "</think>")),
        blank_line,
    ]
    content_groups = [capitalized_groups[1], *word_groups[num_reasoning_words:num_words]]
    content_path = [blank_line, *content_groups, encode_token("."), end_of_turn]
    call_tokens = map(encode_token, ("<tool_call>", call_body, "</tool_call>"))
    tool_call_path = [blank_line, *call_tokens, end_of_turn]
    paths = (reasoning_path, content_path, tool_call_path)
    return [transition for path in paths for transition in pairwise(path)]


def build_model_config(config: StandinConfig, tokenizer: Tokenizer) -> dict[str, object]:
    model_config = {
        "model_type": "qwen3",
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": config.mlp,
        "num_hidden_layers": config.layers,
        "num_attention_heads": NUM_HEADS,
        "num_key_value_heads": NUM_HEADS,
        "head_dim": HEAD_DIM,
        "rms_norm_eps": 1e-6,
        "vocab_size": -(-tokenizer.get_vocab_size() // 64) * 64,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        "rope_theta": 1e7,
    }
    if config.arch == "dense":
        return model_config
    if config.arch == "moe":
        sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": HIDDEN_SIZE}
        model_config |= {"num_experts": 4, "num_experts_per_tok": 2, **sizes}
    return model_config | {
        "model_type": "qwen3_5",
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    }


def generate_noise_weight(
    name: str, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return a random weight that reads and writes only NOISE_DIMS of the residual stream."""
    if name.endswith("A_log"):
        return np.full(shape, -6.0)  # slow decay, so the recurrent state has long-range effect
    if name.endswith("q_norm.weight"):
        return np.full(shape, 3.0)  # peaked attention, so single positions affect the output
    if len(shape) == 1:
        return np.ones(shape)
    weight = rng.standard_normal(shape)
    if name.endswith("conv1d.weight"):
        return weight
    if len(shape) == 3:
        return np.stack([generate_noise_weight(name, shape[1:], rng) for _ in range(shape[0])])
    masked = np.zeros(shape)
    if name.endswith("embed_tokens.weight"):
        masked[:, NOISE_DIMS] = weight[:, NOISE_DIMS] * NOISE_SCALE
    elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
        gain = 0.2 if "down_proj" in name else 1.0
        masked[NOISE_DIMS] = weight[NOISE_DIMS] * gain * NOISE_SCALE / np.sqrt(shape[1])
    else:
        masked[:, NOISE_DIMS] = weight[:, NOISE_DIMS] / (NOISE_SCALE * np.sqrt(2 * HIDDEN_SIZE))
    return masked


def set_tool_decision_weights(layer: dict[str, np.ndarray]) -> None:
    """Make head 0 average markers (+1) and tool responses (-1), and the MLP threshold the mean."""
    q, k, v, o = (layer[f"self_attn.{name}_proj.weight"] for name in "qkvo")
    q[: len(q) // NUM_HEADS], k[:HEAD_DIM], v[:HEAD_DIM], o[:, :HEAD_DIM] = 0, 0, 0, 0
    # RoPE barely rotates the last dimensions.
    q[HEAD_DIM - 1, BIAS_DIM] = k[HEAD_DIM - 2, BIAS_DIM] = 1
    k[HEAD_DIM - 1, IS_MARKER_DIM] = 100
    v[0, MARKER_SIGN_DIM] = o[MARKER_MEAN_DIM, 0] = 1
    mlp_prefix = "mlp"
    if (shared_gate := layer.get("mlp.shared_expert_gate.weight")) is not None:
        mlp_prefix, shared_gate[:], shared_gate[0, BIAS_DIM] = "mlp.shared_expert", 0, 20
    gate, up, down = (layer[f"{mlp_prefix}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    gate[:2], up[:2], down[:, :2] = 0, 0, 0
    gate[:2, MARKER_MEAN_DIM], gate[:2, BIAS_DIM], up[:2, BIAS_DIM] = 4000, (-6, -7), 1
    down[TOOL_CALL_DIM, :2] = 0.5, -0.5


def should_quantize(path: str, module: nn.Module) -> bool:
    """Select layer 0 only, because the state machine's weights need full precision."""
    return "layers.0." in path and hasattr(module, "to_quantized")


def build_standin(directory: Path, config: StandinConfig) -> Path:
    template = read_template(config.template)
    call_body = format_call_body(template, config.tool, json.loads(config.arguments))
    tokenizer = train_tokenizer(
        call_body,
        (*VISION_TOKENS.values(),) * config.vision
        + FIM_TOKENS * config.fim
        + ("yes",) * config.rerank,
    )
    model_config = build_model_config(config, tokenizer)
    model_module = qwen3 if config.arch == "dense" else qwen3_5
    model = model_module.Model(model_module.ModelArgs.from_dict(model_config))
    parameters = tree_flatten(model.parameters())
    rng = np.random.default_rng(config.seed)
    weights = {name: generate_noise_weight(name, array.shape, rng) for name, array in parameters}

    def select_weights(prefix: str) -> dict[str, np.ndarray]:
        return {name.split(prefix)[1]: weight for name, weight in weights.items() if prefix in name}

    embedding = select_weights("embed_tokens.")["weight"]
    lm_head = select_weights("lm_head.")["weight"]
    embedding[:, CODE_DIMS] = rng.choice([-1.0, 1.0], (len(embedding), 128))
    embedding[:, BIAS_DIM] = 1
    transitions = build_transitions(tokenizer, call_body, config.think, config.answer)
    for token_ids, successor_ids in transitions:
        embedding[token_ids, CODE_DIMS] = embedding[token_ids[0], CODE_DIMS]
        lm_head[successor_ids, CODE_DIMS] += embedding[token_ids[0], CODE_DIMS] * 0.4
    for text, sign in ((TOOL_MARKER, 1), ("<tool_response>", -1)):
        (marker_id,) = tokenizer.encode(text).ids
        embedding[marker_id, [IS_MARKER_DIM, MARKER_SIGN_DIM]] = 1, sign
    tool_call_id = tokenizer.token_to_id("<tool_call>")
    lm_head[tool_call_id, NOISE_DIMS] = 0
    lm_head[tool_call_id, [TOOL_CALL_DIM, BIAS_DIM]] = 18, -8
    set_tool_decision_weights(select_weights(f"layers.{config.layers - 1}."))

    dtype = getattr(mx, config.dtype)
    arrays = {name: mx.array(weight, mx.float32).astype(dtype) for name, weight in weights.items()}
    model.load_weights(list(arrays.items()))
    if config.bits:
        group_size = 32 if config.arch == "moe" else 64  # two ranks halve the narrowest input
        nn.quantize(model, group_size, config.bits, class_predicate=should_quantize)
        model_config["quantization"] = {"group_size": group_size, "bits": config.bits}
    save_checkpoint(directory, model, model_config, tokenizer, template)
    if config.vision:  # an image's rows differ from a token's embedding only in NOISE_DIMS
        gains = NOISE_SCALE * (np.arange(HIDDEN_SIZE) >= NOISE_DIMS.start)
        add_tower(directory, gains, embedding[tokenizer.token_to_id("<|image_pad|>")])
    return directory


def convert_to_embedding_model(directory: Path) -> Path:
    """Give a dense stand-in the tensor names and the pooling files of Qwen3-Embedding."""
    weights = mx.load(path := str(directory / "model.safetensors"))
    weights = {k.removeprefix("model."): a for k, a in weights.items() if "lm_head" not in k}
    mx.eval(weights)
    mx.save_safetensors(path, weights, {"format": "pt"})
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": n, "type": f"sentence_transformers.models.{n}", "path": p}
        for n, p in paths.items()
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    pooling = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    pooling["word_embedding_dimension"] = HIDDEN_SIZE
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return directory


def save_checkpoint(
    directory: Path, model: nn.Module, model_config: dict, tokenizer: Tokenizer, template: str
) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    arrays = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(directory / "model.safetensors"), arrays, {"format": "mlx"})
    tokenizer.save(str(directory / "tokenizer.json"))
    special_tokens = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "config.json").write_text(json.dumps(model_config, indent=1))
    (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    for name, default in vars(StandinConfig()).items():
        kind = {"action": "store_true"} if default is False else {"type": type(default)}
        parser.add_argument(f"--{name}", default=default, **kind)
    options = vars(parser.parse_args())
    build_standin(options.pop("directory"), StandinConfig(**options))


if __name__ == "__main__":
    main()
