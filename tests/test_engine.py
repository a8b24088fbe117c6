"""Memory, faults, cancellation and scheduling."""

import io
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from omlx_lite.config import ModelConfig
from omlx_lite.engine.token_budget import GpuTokenBudget, TokenBudget
from tests.harness import generate_text, parse_events, system_message, user_message, wait_until
from tests.samples import GREETING

MB = 2**20


def test_active_memory_is_bounded_by_the_cache_budget(serve):
    server, active_bytes = serve(ram_cache=2 * MB, disk_cache=0), []
    for index in range(60):
        server.send_chat_request([user_message(generate_text(200, index))], max_tokens=1)
        stats = server.wait_until_idle()
        assert stats["ram_cache"]["bytes"] <= 2 * MB
        active_bytes.append(stats["memory"]["mlx_active"])
    # This fails if a cached slice retains its parent array.
    assert max(active_bytes[30:]) - active_bytes[0] < 3 * MB
    assert max(active_bytes[30:]) - max(active_bytes[:30]) < MB / 2


def test_memory_budget_preempts_requests_and_rejects_oversized_prompts(serve, standin):
    server = serve(standin(think=300), memory=23 * MB, num_draft_tokens=0)
    max_model_len = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert 1000 < max_model_len < 4000
    response = server.post_chat([user_message(generate_text(max_model_len))])
    assert response.json()["error"]["code"] == "context_length_exceeded"
    chats, free_bytes = [[user_message(generate_text(20 + 100 * i, i))] for i in range(4)], []

    def record_free_bytes(_):
        status = server.engine.core.get_status()
        used_bytes = sum(status.weight_bytes.values()) + status.state_bytes + status.ram_cache_bytes
        free_bytes.append(23 * MB - used_bytes)

    server.record_steps(record_free_bytes)
    completions = server.send_together(chats)
    assert 0 <= min(free_bytes) < 4 * MB
    assert server.wait_until_idle()["scheduler"]["preemptions"] > 0
    for chat, completion in zip(chats, completions, strict=True):
        server.assert_matches_cold_run(chat, completion)


def test_preemption_does_not_repeat_echoed_logprobs(serve, standin):
    server = serve(standin(think=300), memory=23 * MB, num_draft_tokens=0)
    prompts = [
        server.model.tokenizer.encode_text(generate_text(60, i) + "<think>\n") for i in range(4)
    ]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 300, "temperature": 0}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert server.wait_until_idle()["scheduler"]["preemptions"] > 0
    for prompt, choice in zip(prompts, choices, strict=True):
        assert len(choice["logprobs"]["tokens"]) == len(prompt) + 300
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"]


def test_prefill_chunk_size_decreases_with_context_length(serve):
    server = serve(memory=200 * MB)
    steps = server.record_steps()
    server.send_chat_request([user_message(generate_text(2500))], max_tokens=1)
    sizes = [entry.num_tokens for (entry,) in steps if not entry.is_sampled]
    assert TokenBudget.exclusive >= sizes[0] > 1.5 * sizes[-2]


def test_models_load_on_demand_and_unload_in_lru_order(serve, standin):
    extra_models = {
        name: ModelConfig(source=str(standin(seed=seed)))
        for name, seed in (("b", 1), ("c", 2), ("twin", 0))
    }
    server = serve(extra_models=extra_models, memory=48 * MB)

    def get_loaded_models():
        return {model["name"] for model in server.wait_until_idle()["models"] if model["loaded"]}

    chat = [system_message(generate_text(100)), user_message("Hi")]
    first = server.send_chat_request(chat, model="b")
    assert server.send_chat_request(chat, model="twin").output != first.output
    assert get_loaded_models() == {"qwen", "twin", "b"}
    server.send_chat_request(chat, model="c")
    assert get_loaded_models() == {"qwen", "twin", "c"}
    reloaded = server.send_chat_request(chat, model="b")
    assert reloaded.cached_tokens and reloaded.output == first.output


def test_idle_model_is_unloaded_and_its_memory_is_freed(serve):
    server = serve(unload_after=0.3)
    first = server.send_chat_request(GREETING)
    initial_bytes = mx.get_active_memory()
    wait_until(lambda: initial_bytes - mx.get_active_memory() > 15 * MB)
    wait_until(lambda: server.wait_until_idle()["memory"]["weights"] == 0)
    assert server.send_chat_request(GREETING).output == first.output


def test_only_the_weights_are_wired_by_default(serve, monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**32})
    serve(wired_limit=0).send_chat_request(GREETING)
    serve(wired_limit=64 * MB).send_chat_request(GREETING)
    assert limits == [64 * MB]
    server = serve(unload_after=0.3)
    wait_until(lambda: limits[1:] == [server.model.info.weight_bytes, 0])


def test_gpu_chunks_follow_the_measured_prefill_speed():
    budget = GpuTokenBudget()
    for tokens_per_second, expected in {
        200: (1024, 128, 64),
        800: (1600, 192, 64),
        20_000: (2048, 2048, 960),
    }.items():
        budget.record_step(1000, 1000 / tokens_per_second)
        budget.record_step(5, 1)
        assert (budget.exclusive, budget.shared, budget.prefill_ahead) == expected


@pytest.mark.parametrize(("batch_size", "max_padded"), [(1, 0), (2, 0), (2, 100)])
def test_lazy_graph_does_not_grow_during_decoding(
    serve, standin, monkeypatch, batch_size, max_padded
):
    """On Metal each unevaluated node retains a buffer, and 499,000 buffers abort the process."""
    monkeypatch.setattr("omlx_lite.models.attention.MAX_PADDED_TOKENS", max_padded)
    server, edge_counts = serve(standin(layers=4)), []

    def count_graph_edges(_):
        arrays = [a for state in server.runner.states.values() for a in state.cache.get_arrays()]
        mx.export_to_dot(dot := io.StringIO(), *arrays)
        edge_counts.append(dot.getvalue().count("->"))

    server.record_steps(count_graph_edges)
    suppress_eos = {server.model.tokenizer.control_token_ids["<|im_end|>"]: -100}
    options = {
        "logit_bias": suppress_eos,
        "presence_penalty": 0.1,
        "stop": "never",
        "n": batch_size,
    }
    server.post_chat(GREETING, max_tokens=1000, **options)
    assert len(edge_counts) > 40 and max(edge_counts) < 100


@pytest.mark.parametrize("stream", [False, True])
def test_model_exception_fails_one_request_and_caches_no_output(server, stream):
    (model,), calls = server.runner.weights.modules.values(), []
    compute_logits = model.compute_logits

    def fail_third_call(hidden_states):
        calls.append(1)
        if len(calls) == 3:
            raise RuntimeError("injected failure")
        return compute_logits(hidden_states)

    model.compute_logits = fail_third_call
    response = server.post_chat(GREETING, stream=stream)
    error = parse_events(response)[-1] if stream else response.json()
    assert "injected failure" in error["error"]["message"]
    assert len(server.cache.ram.sizes) <= 2
    server.assert_matches_cold_run(GREETING, server.send_chat_request(GREETING))
    assert server.http.get("/health").status_code == 200


def test_engine_crash_fails_health_check_and_queued_requests(server):
    with ThreadPoolExecutor(1) as pool, server.block_engine(1) as unblock_engine:
        queued = pool.submit(server.post_chat, GREETING)
        server.scheduler.schedule_step = None
        unblock_engine()
    responses = queued.result(), server.http.get("/health"), server.post_chat(GREETING)
    assert [response.status_code for response in responses] == [503] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_during_prefill_cancels_request_and_caches_progress(server, stream):
    def wait_for_disconnect(_):
        if len(steps) == 2:
            wait_until(lambda: not server.context.metrics.active_records)

    messages, steps = [user_message(generate_text(2000))], server.record_steps(wait_for_disconnect)
    with server.open_raw_request({"messages": messages, "stream": stream}):
        wait_until(lambda: len(steps) == 2)
    assert server.wait_until_idle()["running"] == [] and len(steps) == 2
    retry = server.send_chat_request(messages, max_tokens=8)
    assert retry.cached_tokens == steps[1][0].start + steps[1][0].num_tokens
    server.assert_matches_cold_run(messages, retry)


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_queued_and_decoding_requests(server, stream):
    body = {
        "messages": GREETING,
        "stream": stream,
        "logit_bias": {server.model.tokenizer.control_token_ids["<|im_end|>"]: -100},
    }
    steps = server.record_steps()
    with server.block_engine():
        with server.open_raw_request(body):
            wait_until(lambda: server.context.metrics.active_records)
        wait_until(lambda: not server.context.metrics.active_records)
    server.wait_until_idle()
    assert steps == []
    with server.open_raw_request(body):
        wait_until(
            lambda: any(
                r.num_output_tokens > 5
                for r in server.context.metrics.active_records.copy().values()
            )
        )
    server.wait_until_idle()
    assert not server.scheduler.running
    assert [record.finish_reason for record in server.context.metrics.recent_records] == [
        "cancelled"
    ] * 2
    server.assert_matches_cold_run(GREETING, server.send_chat_request(GREETING))


def test_prefill_and_decode_share_a_forward_pass(server):
    steps = server.record_steps()
    chats = [[user_message(generate_text(1500))], GREETING]
    long_completion, short_completion = server.send_together(chats)
    assert sum(entry.num_tokens for entry in steps[0]) <= TokenBudget.shared
    assert any(entry.is_sampled for entry in steps[0])
    assert all(
        min(e.num_tokens for e in step) == 1 < max(e.num_tokens for e in step)
        for step in steps[1:9]
    )
    server.assert_matches_cold_run(chats[0], long_completion)
    server.assert_matches_cold_run(chats[1], short_completion)


def test_burst_of_short_prompts_is_prefilled_in_shared_passes(serve, standin):
    server = serve(standin("qwen3_6"))
    steps = server.record_steps()
    chats = [[user_message(generate_text(2 + i, i))] for i in range(16)]
    completions = server.send_together(chats)
    assert sum(any(entry.start == 0 for entry in step) for step in steps) == 1
    for chat, completion in zip(chats, completions, strict=True):
        server.assert_matches_cold_run(chat, completion)


def test_stats_are_readable_during_generation_and_disk_writes(serve):
    server = serve(ram_cache=MB // 4)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.run_conversation, 1, "drop")
        while not future.done():
            assert server.http.get("/api/stats").is_success
            assert server.http.get("/metrics").is_success
    assert all(completion.num_recomputed_tokens <= 0 for completion in future.result()[1:])
