"""Our forward passes give mlx-lm's logits, for every architecture and every kind of step."""

import json
import random
from copy import deepcopy

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.generic import GenericAdapter
from omlx_lite.models.loader import create_adapter, inspect_model, load_weights
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.storage.model_files import ModelFiles

CONFIG = {
    **dict.fromkeys(
        ["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"], 64
    ),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "linear_num_value_heads", "linear_conv_kernel_dim"], 4),
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
EXPERTS = {
    "num_experts": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
EXPERTS |= {"shared_expert_intermediate_size": 32}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | {"partial_rotary_factor": 0.5},
    "qwen3_5": {"num_hidden_layers": 4},
    "qwen3_5_moe": EXPERTS,
    "phi3": {},
}


def write_random_checkpoint(directory, model_type, **overrides):
    config = CONFIG | MODELS[model_type] | {"model_type": model_type} | overrides
    (directory / "config.json").write_text(json.dumps(config))
    model_class, args_class = _get_classes(config)
    mx.random.seed(0)
    weights = dict(tree_flatten(model_class(args_class.from_dict(deepcopy(config))).parameters()))
    weights = {name: w * 0 - 3 if "A_log" in name else w * 2 for name, w in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), weights, {"format": "mlx"})
    return config


@pytest.mark.parametrize("is_generic", [False, True])
@pytest.mark.parametrize("model_type", MODELS)
def test_random_steps_match_mlx_lm(tmp_path, model_type, is_generic):
    write_random_checkpoint(tmp_path, model_type)
    files = ModelFiles.from_directory(tmp_path)
    model, specs = load_weights(files), inspect_model(files, b"").cache_specs
    adapter, rng = GenericAdapter(model) if is_generic else create_adapter(model), random.Random(0)
    sequences = [[rng.randrange(64) for _ in range(500)] for _ in range(4)]
    expected = model(mx.array(sequences))
    caches = [RequestCache(specs) for _ in sequences]

    def create_group(rows, num_tokens, num_outputs, checkpoint_offsets=()):
        token_ids = mx.array([sequences[row][caches[row].offset :][:num_tokens] for row in rows])
        groups = [caches[row].groups for row in rows]
        return ForwardGroup(token_ids, groups, num_outputs, checkpoint_offsets)

    def run_step(groups):
        outputs = iter(adapter.compute_hidden_states(groups))
        for group in (group for group in groups if group.num_outputs):
            all_logits = adapter.compute_logits(next(outputs))
            for layer_caches, logits in zip(group.caches, all_logits, strict=True):
                row, end = [c.groups for c in caches].index(layer_caches), layer_caches[0].offset
                reference = expected[row, end - group.num_outputs : end]
                assert mx.allclose(logits, reference, atol=2e-3)

    run_step([create_group([0], 300, 1, [100, 300]), create_group([1, 2], 9, 0)])
    caches[0].rollback_to(100)
    run_step([create_group([0], 190, 2)])
    for _ in range(20):
        rows = sorted(rng.sample(range(4), rng.randint(2, 4)))
        split, width = rng.randint(0, 2), rng.randint(1, 5)
        groups = [create_group(rows[split:], width, width)] if rows[split:] else []
        run_step(groups + [create_group([row], 7, rng.randrange(2)) for row in rows[:split]])
        for row in rows if adapter.max_rollback_tokens else ():
            caches[row].rollback_to(caches[row].offset - rng.randint(0, width))
