"""Reading an MTP head in each published layout, and its logits against mlx-vlm's."""

import json
import logging
import shutil
import socket

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.qwen3_5 import TextModelArgs
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel
from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import split_qwen3_5_mtp

from benchmarks.launch import launch_omlx_lite
from benchmarks.standin_head import write_head
from omlx_lite.cli.doctor import print_report
from omlx_lite.config import Config, ModelConfig
from omlx_lite.engine.request import EngineRequest
from omlx_lite.models import loader
from omlx_lite.models.forward_batch import ForwardGroup
from omlx_lite.models.mtp import MtpHead
from omlx_lite.models.request_cache import RequestCache
from omlx_lite.storage.model_files import ModelFiles
from omlx_lite.worker.drafter import Drafter
from omlx_lite.worker.request_state import RequestState
from tests.harness import wait_until
from tests.samples import GREETING
from tests.test_model_adapters import write_random_checkpoint

ROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
TOKEN_IDS = [(7 * index) % 64 for index in range(20)]


def write_raw_head(directory, config, numbers_experts=False):
    """Write a random head as Qwen publishes it: prefixed keys, unshifted norms, raw experts."""
    mx.random.seed(1)
    head = MtpHead(TextModelArgs.from_dict(json.loads(json.dumps(config))))
    weights = dict(tree_flatten(head.parameters()))
    for name, array in weights.items():
        mean = -0.4 if name.startswith("pre_fc") else 0.7
        weights[name] = mx.random.normal(array.shape) * 0.2 + (mean if array.ndim == 1 else 0)
    prefix = "layers.0.mlp"
    if config.get("num_experts"):
        parts = {
            p: weights.pop(f"{prefix}.switch_mlp.{p}_proj.weight") for p in ("gate", "up", "down")
        }
        fused = {
            "gate_up_proj": mx.concatenate([parts["gate"], parts["up"]], 1),
            "down_proj": parts["down"],
        }
        numbered = {f"{i}.{p}_proj.weight": w for p in parts for i, w in enumerate(parts[p])}
        weights |= {
            f"{prefix}.experts.{k}": w for k, w in (numbered if numbers_experts else fused).items()
        }
    directory.mkdir()
    arrays = {f"mtp.{name}": array for name, array in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), arrays, {"format": "pt"})
    text_config = config | {
        "mtp_num_hidden_layers": 1,
        "model_type": config["model_type"] + "_text",
    }
    (directory / "config.json").write_text(json.dumps({"text_config": text_config}))
    return directory


def compute_draft_logits(target_directory, head_directory):
    """Return the logits of three chained drafts, after a prompt that was prefilled in chunks."""
    files, head_files = map(ModelFiles.from_directory, (target_directory, head_directory))
    info = loader.attach_head(loader.inspect_model(files, b""), head_files, b"")
    adapter = loader.create_adapter(loader.load_weights(files))
    drafter = Drafter(adapter, loader.open_part(info, info.head, adapter))
    state = RequestState(EngineRequest(info, TOKEN_IDS), TOKEN_IDS, RequestCache(info.cache_specs))
    for start, end in ((0, 1), (1, 9), (9, 12), (12, 19)):
        drafter.update_cache(state, min_pending_tokens=1 if start < 12 else 99)
        group = ForwardGroup(mx.array([TOKEN_IDS[start:end]]), [state.cache.groups], end - start)
        state.cache.draft.append_hidden_states(adapter.compute_hidden_states([group])[0], 0)
    logits, compute_logits = [], adapter.compute_logits
    adapter.compute_logits = lambda *args: logits.append(compute_logits(*args)) or logits[-1]
    drafter.draft_tokens([state], 3)
    return mx.concatenate(logits)


def compute_reference_logits(target_directory, head_directory, quantization):
    target = loader.load_weights(ModelFiles.from_directory(target_directory))
    config = Qwen3_5MTPConfig.from_dict(json.loads((head_directory / "config.json").read_text()))
    head = Qwen3_5MTPDraftModel(config)
    head.load_weights(str(head_directory / "model.safetensors"))
    if quantization:
        nn.quantize(head, **quantization)
        mx.eval(weights := dict(tree_flatten(head.parameters())))
        mx.save_safetensors(str(head_directory / "model.safetensors"), weights, {"format": "mlx"})
    head.reset(target)
    token_ids, logits = mx.array([TOKEN_IDS]), []
    hidden, token_ids = target.language_model.model(token_ids[:, :-1]), token_ids[:, 1:]
    for _ in range(3):
        hidden = head._forward_tokens(token_ids, hidden, mx.int32)[:, -1:]
        logits.append(target.language_model.lm_head(hidden)[0])
        token_ids = logits[-1].argmax(-1)[None]
    return mx.concatenate(logits)


@pytest.mark.parametrize("quantization", [None, {"bits": 5, "group_size": 32}])
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_head_logits_match_mlx_vlm(tmp_path, model_type, quantization):
    config = write_random_checkpoint(
        tmp_path, model_type, rope_parameters=ROPE | {"type": "default"}
    )
    raw_directory, converted_directory = write_raw_head(tmp_path / "raw", config), tmp_path / "mlx"
    split_qwen3_5_mtp(str(raw_directory), str(converted_directory))
    expected = compute_reference_logits(tmp_path, converted_directory, quantization)
    directories = [converted_directory]
    if not quantization:
        directories += [raw_directory, write_raw_head(tmp_path / "numbered", config, True)]
    for directory in directories:
        assert mx.allclose(compute_draft_logits(tmp_path, directory), expected, atol=1e-4)


@pytest.mark.parametrize("file_name", ["mtp.safetensors", "model.safetensors"])
def test_head_inside_a_checkpoint_is_used(serve, standin_with_head, tmp_path, file_name):
    target, head = standin_with_head()
    shutil.copytree(target, directory := tmp_path / "model")
    weights = mx.load(str(target / file_name)) if (target / file_name).exists() else {}
    weights |= {f"mtp.{k}": v for k, v in mx.load(str(head / "model.safetensors")).items()}
    mx.save_safetensors(str(directory / file_name), weights, {"format": "mlx"})
    timings = serve(directory, num_draft_tokens=2).send_chat_request(GREETING).timings
    assert timings["draft_n_accepted"] > timings["draft_n"] / 2


def damage_head(kind, directory):
    path = directory / "model.safetensors"
    mx.eval(weights := mx.load(str(path)))
    if kind == "dimensions":
        weights["fc.weight"] = mx.zeros((8, 16))
    if kind == "norms":
        weights["layers.0.self_attn.q_norm.weight"] *= 0.75
    mx.save_safetensors(str(path), weights)
    if kind == "truncated":
        path.write_bytes(path.read_bytes()[:100_000])
    if kind == "missing":
        shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("missing", "does not exist"),
        ("truncated", "does not fit"),
        ("dimensions", "fc.weight"),
        ("norms", "some of its norms"),
        ("memory", "--memory"),
    ],
)
def test_unusable_head_is_logged_once(serve, standin_with_head, tmp_path, caplog, kind, cause):
    target, head = standin_with_head()
    damage_head(kind, directory := shutil.copytree(head, tmp_path / "head"))
    server = serve(
        target, draft_model=str(directory), memory=40 * 2**20 if kind == "memory" else None
    )
    for _ in range(2):
        server.assert_matches_cold_run(GREETING, server.send_chat_request(GREETING))
    (record,) = (r for r in caplog.records if r.levelno >= logging.WARNING)
    assert cause in record.getMessage() and "without the MTP head" in record.getMessage()


def test_head_deleted_before_a_reload_is_not_needed(serve, standin_with_head, tmp_path):
    target, head = standin_with_head()
    directory = shutil.copytree(head, tmp_path / "head")
    server = serve(target, draft_model=str(directory), num_draft_tokens=3, unload_after=0.2)
    shutil.rmtree(directory)
    wait_until(lambda: server.wait_until_idle()["memory"]["weights"] == 0)
    for _ in range(2):
        server.assert_matches_cold_run(GREETING, server.send_chat_request(GREETING))


def test_silent_hub_does_not_block_start_up_for_a_head(standin, tmp_path, monkeypatch):
    config = {"models": {"qwen": {"source": str(standin()), "draft_model": "example/head"}}}
    (tmp_path / "models.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with launch_omlx_lite(tmp_path) as process:
            assert "could not be downloaded" in process.log_path.read_text()


def test_doctor_flags_a_head_with_low_acceptance(standin_with_head, tmp_path, capsys):
    target, head = standin_with_head()
    config = json.loads((target / "config.json").read_text())
    wrong_head = write_head(tmp_path / "head", config, mx.float32, embedding_gain=0)
    for directory, label in ((head, "ok"), (wrong_head, "LOW")):
        entry = ModelConfig(source=str(target), draft_model=str(directory))
        assert print_report(Config("qwen", {"qwen": entry}), None) == (label == "ok")
        assert f"{label:<9} MTP head acceptance" in capsys.readouterr().out
