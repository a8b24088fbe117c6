"""`kv_bits`, `cache_salt`, and the context that fits."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from benchmarks import report
from benchmarks.conversation import to_history_message
from benchmarks.reference import load_reference_model, normalize_output
from benchmarks.standin_fullsize import COMMON_CONFIG, SIZE_KEYS, SIZES
from omlx_lite.config import ModelConfig
from omlx_lite.model_sizes import estimate_context, estimate_sizes, estimate_tower_bytes
from tests.harness import generate_text, user_message


def assert_matches_mlx_lm(server, messages, completion, bits):
    model = load_reference_model(server.model_directory)
    cache = [
        QuantizedKVCache(64, bits) if type(c) is KVCache else c for c in make_prompt_cache(model)
    ]
    prompt = mx.array(server.tokenize_chat(messages))
    steps = generate_step(prompt, model, max_tokens=completion.output_tokens, prompt_cache=cache)
    expected = server.model.tokenizer.decode_tokens([token_id for token_id, _ in steps])
    assert normalize_output(completion) == normalize_output(expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_output_equals_mlx_lm_batched_with_drafts_and_from_disk(serve, standin_with_head, bits):
    target, head = standin_with_head(think=20)
    options = {"kv_bits": bits, "draft_model": str(head), "num_draft_tokens": 2}
    server = serve(target, **options)
    chats = [[user_message(generate_text(length, seed=length))] for length in (5, 9, 250)]
    for messages, completion in zip(chats, server.send_together(chats), strict=True):
        assert_matches_mlx_lm(server, messages, completion, bits)
    server.stop()
    server = serve(target, data_dir=server.data_dir, **options)
    messages += [to_history_message(completion, "drop"), user_message("More")]
    warm = server.send_chat_request(messages)
    assert warm.cached_tokens == completion.prompt_tokens + completion.output_tokens
    assert warm.timings["draft_n_accepted"] > 10
    assert_matches_mlx_lm(server, messages, warm, bits)


def test_pretrained_model_with_grouped_query_heads_continues_a_pattern(serve):
    """The stand-in has one query head for each key head, and SmolLM2 has three."""
    server = serve(report.fetch_model("smollm2-135m"), kv_bits=8, num_draft_tokens=3)
    prompt = "one two three four, one two three four, one two three"
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 10}
    response = server.http.post("/v1/completions", json=body).json()
    assert response["choices"][0]["text"] == " four, one two three four, one two three"
    assert response["timings"]["draft_n_accepted"]


def test_entries_share_weights_but_no_cache_across_bits_or_salts(serve, standin):
    directory = standin(dtype="bfloat16", bits=4, arch="dense")
    server = serve(directory, extra_models={"q8": ModelConfig(source=str(directory), kv_bits=8)})
    messages, sizes = [user_message(generate_text(60))], []
    for options in ({}, {"model": "q8"}, {"cache_salt": "a"}, {"cache_salt": "b"}):
        initial_bytes = server.wait_until_idle()["ram_cache"]["bytes"]
        first, second = (
            server.send_chat_request(messages, max_tokens=1, **options) for _ in range(2)
        )
        assert first.cached_tokens == 0 < second.cached_tokens and not first.cache_report["miss"]
        sizes.append(server.wait_until_idle()["ram_cache"]["bytes"] - initial_bytes)
    assert sizes[1] / sizes[0] == pytest.approx(17 / 32, abs=0.01)
    assert len(server.runner.weights.modules) == 1


def test_reasoning_is_replayed_only_under_the_same_salt(server):
    messages = [user_message("Hi")]
    first = server.send_chat_request(messages, cache_salt="a")
    messages += [to_history_message(first, "drop"), user_message("More")]
    for salt, num_replayed in (("b", 0), ("", 0), ("a", 1)):
        completion = server.send_chat_request(messages, cache_salt=salt, max_tokens=1)
        assert (completion.cache_report["replayed"], completion.cache_report["miss"]) == (
            num_replayed,
            None,
        )


def test_estimate_from_the_config_equals_the_opened_model(serve, standin):
    server = serve(standin(), kv_bits=8, memory=30 * 2**20)
    config, sizes = json.loads((standin() / "config.json").read_text()), server.model.info.sizes
    estimate = estimate_sizes(config | {"dtype": "float32"}, sizes.weight_bytes, 8, is_float32=True)
    assert replace(estimate, score_bytes=sizes.score_bytes) == sizes


def test_27b_gets_40000_tokens_on_a_24_gb_mac():
    config = COMMON_CONFIG | dict(zip(SIZE_KEYS, SIZES["27b"], strict=True))
    weight_bytes, head_bytes = 15_133_000_000, 238_930_944  # at 4 bits
    plain, quantized = (
        estimate_context(config, weight_bytes, 17_800_000_000, bits, head_bytes)
        for bits in (None, 8)
    )
    assert 25_000 < plain < 40_000 <= quantized


def test_tower_size_is_estimated_from_the_config(serve, standin):
    server = serve(standin(vision=True, dtype="bfloat16", bits=4))
    config = json.loads((server.model_directory / "config.json").read_text())
    patch_kernel_bytes = 2 * 72 * 1536  # negligible in a real tower
    expected = server.model.info.tower.weight_bytes - patch_kernel_bytes
    assert estimate_tower_bytes(config) == pytest.approx(expected, rel=0.05)


def test_refusal_for_memory_suggests_kv_bits(serve):
    for options, has_advice in (({"memory": 24 * 2**20}, True), ({"max_model_len": 99}, False)):
        response = serve(**options).post_chat([user_message(generate_text(9000))])
        assert response.status_code == 400 and ("kv_bits: 8" in response.text) == has_advice


def test_prefill_takes_no_more_memory_than_without_kv_bits(serve, standin):
    peaks = []
    for bits in (None, 8):
        server = serve(standin(arch="dense", layers=4), kv_bits=bits)
        initial_bytes = mx.get_active_memory()
        mx.reset_peak_memory()
        server.send_chat_request([user_message(generate_text(1200))], max_tokens=1)
        peaks.append(mx.get_peak_memory() - initial_bytes)
        server.stop()
    assert peaks[1] < peaks[0]
