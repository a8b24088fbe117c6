"""Speculative decoding changes no output and leaves the cache exact."""

import json
import math
import random
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.conversation import TOOLS, to_history_message
from benchmarks.reference import generate_reference_text, load_reference_model
from omlx_lite.config import ModelConfig
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.types import ChatRequest, ResponseFormat, Tool
from omlx_lite.worker import drafter
from tests.harness import generate_text, parse_events, system_message, user_message
from tests.samples import GREETING

QWEN_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {"first_long_property": {"enum": ["a", "b"]}, "second_one": {"type": "boolean"}},
    "required": ["first_long_property", "second_one"],
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
OPTIONS = [
    {},
    QWEN_SAMPLING,
    {"temperature": 2, "seed": 1, "frequency_penalty": 0.7, "repetition_penalty": 1.1, "top_k": 0},
    QWEN_SAMPLING | {"thinking_budget": 17},
    QWEN_SAMPLING | {"response_format": JSON_FORMAT},
    {"tools": TOOLS, "tool_choice": "required", "max_tokens": 100},
    {"max_tokens": 14},
]


@pytest.fixture
def serve_with_head(serve, standin_with_head):
    """The entry "plain" has the same weights and no speculation. Both share one cache."""

    def create_server(template="qwen3_8", **options):
        target, head = standin_with_head(template)
        plain = {"plain": ModelConfig(source=str(target), num_draft_tokens=0)}
        options = {"draft_model": str(head), "num_draft_tokens": 4} | options
        server = serve(target, extra_models=plain, **options)
        server.tokenize_chat(GREETING, model="plain")  # opens it
        return server

    return create_server


def get_acceptance(completion):
    return completion.timings["draft_n_accepted"] / completion.timings["draft_n"]


@pytest.mark.parametrize("num_draft_tokens", [4, None])
def test_output_is_unchanged_alone_and_batched(serve_with_head, num_draft_tokens):
    server = serve_with_head(num_draft_tokens=num_draft_tokens)
    # The first reply crosses a block boundary.
    chats = [[user_message(generate_text(n, n))] for n in (100, 5, 9)]
    steps = server.record_steps()
    for options in OPTIONS:
        expected = server.send_together(chats, model="plain", **options)
        assert not any(completion.timings["draft_n"] for completion in expected)
        server.http.delete("/api/cache")
        batched = server.send_together(chats, **options)
        warm = server.send_chat_request(chats[0], **options)
        assert warm.cached_tokens
        assert [c.output for c in (*batched, warm)] == [c.output for c in (*expected, expected[0])]
    assert any(len(step) > 1 and all(e.draft_source == "head" for e in step) for step in steps)
    entries = [entry for step in steps for entry in step]
    assert not num_draft_tokens or any(
        e.start < 256 <= e.start + e.num_draft_tokens for e in entries
    )


def test_logprobs_are_unchanged(serve_with_head):
    server, options = serve_with_head(), QWEN_SAMPLING | {"logprobs": True, "top_logprobs": 2}
    expected, actual = (
        server.post_chat(GREETING, model=name, **options).json()["choices"][0]["logprobs"][
            "content"
        ]
        for name in ("plain", "qwen")
    )
    assert [item["token"] for item in actual] == [item["token"] for item in expected]
    expected_values = pytest.approx([item["logprob"] for item in expected], abs=1e-3)
    assert [item["logprob"] for item in actual] == expected_values


def test_stop_string_inside_a_draft_leaves_a_reusable_state(serve_with_head):
    server, options = serve_with_head(), {"enable_thinking": False}
    words = server.send_chat_request(GREETING, model="plain", **options).content.split()
    for index in range(2, 7):
        server.http.delete("/api/cache")
        completion = server.send_chat_request(GREETING, stop=f" {words[index]} ", **options)
        assert completion.content.split() == words[:index]
        messages = [*GREETING, to_history_message(completion, "echo"), user_message("More")]
        follow_up = server.send_chat_request(messages, **options)
        assert follow_up.cached_tokens >= completion.prompt_tokens + index
        prompt_ids = server.tokenize_chat(messages, **options)
        expected = generate_reference_text(server.model_directory, prompt_ids, 11)
        assert follow_up.content.startswith(expected)


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_5_think"])
def test_later_turns_recompute_nothing(serve_with_head, template):
    server = serve_with_head(template)
    for num_tool_calls, history_mode in ((0, "drop"), (2, "rewrite")):
        _, *follow_ups = server.run_conversation(num_tool_calls, history_mode)
        assert all(completion.num_recomputed_tokens <= 0 for completion in follow_ups)
        assert all(completion.timings["draft_n_accepted"] for completion in follow_ups)


def test_cache_hit_restores_the_head_state_exactly(serve_with_head, tmp_path):
    messages, states = [system_message(generate_text(400)), user_message("Hi")], []

    def run_request(server):
        completion = server.send_chat_request(messages)
        server.wait_until_idle()

        def read_head_state():
            (state,) = server.runner.states.values()
            attention = state.cache.draft.attention
            (arrays,) = attention.export_arrays(1, attention.offset)
            return attention.first_index, np.array(arrays)

        states.append(server.engine.call_in_thread(read_head_state).result())
        return completion.cache_report["tier"]

    options = {"data_dir": tmp_path, "prefill_ahead": False}
    server = serve_with_head(**options)
    tiers = [run_request(server), run_request(server)]
    server.send_chat_request(GREETING)  # replaces the retained state
    tiers.append(run_request(server))
    server.stop()
    assert [*tiers, run_request(serve_with_head(**options))] == [None, "ram", "ram", "disk"]
    for first_index, arrays in states:
        assert first_index == 1 and np.allclose(arrays, states[0][1], atol=1e-3)


@pytest.mark.parametrize("restarts", [False, True])
def test_adding_or_removing_a_head_preserves_the_cache(serve_with_head, tmp_path, restarts):
    server, messages = serve_with_head(data_dir=tmp_path), [system_message(generate_text(300))]
    num_tokens = 0
    for name in ("plain", "qwen", "qwen", "plain", "qwen"):
        messages.append(user_message(generate_text(90, num_tokens)))
        completion = server.send_chat_request(messages, model=name)
        assert completion.cached_tokens == num_tokens
        assert name == "plain" or get_acceptance(completion) > 0.3
        server.assert_matches_cold_run(messages, completion)
        messages.append(to_history_message(completion, "echo"))
        num_tokens = completion.prompt_tokens + completion.output_tokens
        if restarts:
            server.stop()
            server = serve_with_head(data_dir=tmp_path)


def test_shared_noise_gives_high_acceptance_when_sampling(serve_with_head):
    server = serve_with_head(num_draft_tokens=1)
    # At this temperature the three candidates are about equally likely.
    options = {"temperature": 5, "top_k": 3, "seed": 0}
    assert get_acceptance(server.send_chat_request(GREETING, **options)) > 0.75


def test_sampling_preserves_the_target_distribution(serve_with_head):
    server, temperature = serve_with_head(num_draft_tokens=2), 0.3
    prompt_ids = server.tokenize_chat(GREETING)
    model = load_reference_model(server.model_directory)
    probabilities = {(): 1.0}
    for _ in range(3):  # the second and third tokens are drafted
        prefixes = list(probabilities)
        logits = model(mx.array([[*prompt_ids, *prefix] for prefix in prefixes]))[:, -1]
        top_ids = mx.argsort(-logits)[:, :2]
        top = mx.softmax(mx.take_along_axis(logits, top_ids, 1) / temperature, 1).tolist()
        probabilities = {
            (*prefix, token_id): probabilities[prefix] * value
            for prefix, ids, values in zip(prefixes, top_ids.tolist(), top, strict=True)
            for token_id, value in zip(ids, values, strict=True)
        }
    body = {"prompt": prompt_ids, "max_tokens": 4, "n": 16, "temperature": temperature}
    counts = Counter()
    for seed in range(25):
        options = {"seed": seed, "top_k": 2, "top_p": 1}
        for choice in server.http.post("/v1/completions", json=body | options).json()["choices"]:
            counts[tuple(server.model.tokenizer.encode_text(choice["text"])[:3])] += 1
    stats = server.wait_until_idle()
    assert 0 < stats["accepted_draft_tokens"] < stats["draft_tokens"]
    assert counts.keys() <= probabilities.keys()
    chi_square = sum((counts[k] - 400 * p) ** 2 / (400 * p) for k, p in probabilities.items())
    assert chi_square < 24.3  # p = 0.001, with 7 degrees of freedom


def test_drafts_use_the_whole_vocabulary_for_text_with_high_ids(serve_with_head, monkeypatch):
    monkeypatch.setattr(drafter, "DRAFT_VOCAB_SIZE", 128)
    server = serve_with_head()
    completion = server.send_chat_request(GREETING, **QWEN_SAMPLING)
    assert get_acceptance(completion) > 0.3
    monkeypatch.setattr(drafter, "MAX_RECENT_HIGH_IDS", 99)
    limited = server.send_chat_request(GREETING, **QWEN_SAMPLING)
    assert limited.output == completion.output and get_acceptance(limited) < 0.1


@pytest.mark.parametrize("arch", ["dense", "hybrid"])
def test_prediction_is_drafted_and_counted(serve, standin, arch):
    server, rng = serve(standin(arch=arch, think=80), num_draft_tokens=9), random.Random(0)
    for options in ({}, QWEN_SAMPLING):
        expected = server.send_chat_request(GREETING, **options)
        words = [w if rng.random() < 0.9 else "other" for w in expected.reasoning.split()]
        prediction = {"type": "content", "content": [{"type": "text", "text": " ".join(words)}]}
        body = server.post_chat(GREETING, prediction=prediction, **options).json()
        message, details = body["choices"][0]["message"], body["usage"]["completion_tokens_details"]
        assert (message["reasoning_content"], message["content"]) == expected.output[:2]
        assert details["accepted_prediction_tokens"] > 25 and details["rejected_prediction_tokens"]
    too_long = {"type": "content", "content": "word " * 200_000}
    assert server.post_chat(GREETING, prediction=too_long).json()["error"]["param"] == "prediction"


def test_tokens_that_a_grammar_forces_are_drafted(serve):
    server = serve(num_draft_tokens=8)
    steps = server.record_steps()
    options = {"response_format": JSON_FORMAT, "enable_thinking": False}
    completion = server.send_chat_request(GREETING, **options)
    assert json.loads(completion.content).keys() == SCHEMA["properties"].keys()
    assert any(entry.draft_source == "grammar" for step in steps for entry in step)


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3"])
def test_drafting_changes_no_grammar_mask(serve, standin, template):
    compiler, rng = serve(standin(template)).model.grammar_compiler, random.Random(0)
    requests = [
        ChatRequest([], tools=[Tool("f", parameters=SCHEMA)], tool_choice="required"),
        ChatRequest([], tools=[Tool("f", parameters=SCHEMA, is_strict=True)]),
        ChatRequest([], response_format=ResponseFormat(SCHEMA)),
    ]
    for request in requests * 5:
        matcher = compiler.create_matcher(request, "answer")
        grammar, token_ids, masks = StructuredOutput(matcher.deep_copy(), 0), [], []
        while not matcher.is_stopped() and len(token_ids) < 80:
            masks.append(matcher.compute_bitmask())
            bits = np.unpackbits(np.frombuffer(masks[-1], np.uint8), bitorder="little")
            token_ids.append(int(rng.choice(np.flatnonzero(bits))))
            matcher.consume_token(token_ids[-1])
        for start in range(0, len(token_ids), 3):
            grammar.compute_forced_tokens(token_ids[:start])
            expected = masks[start : start + 5]
            draft = token_ids[start : start + len(expected) - 1]
            assert grammar.compute_bitmasks(token_ids[:start], draft) == b"".join(expected)


def test_timings_and_metrics_report_acceptance(serve_with_head):
    server = serve_with_head()
    server.send_chat_request(GREETING)
    before = server.wait_until_idle()
    body = server.post_chat(GREETING).json()
    timings, usage, stats = body["timings"], body["usage"], server.wait_until_idle()
    assert (
        timings["prompt_n"] + timings["cache_n"] == usage["prompt_tokens"] > timings["cache_n"] > 0
    )
    assert timings["predicted_n"] == usage["completion_tokens"] and timings["prompt_ms"] > 0
    rate = 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
    assert math.isclose(timings["predicted_per_second"], rate)
    num_accepted = stats["accepted_draft_tokens"]
    assert 0 < timings["draft_n_accepted"] == num_accepted - before["accepted_draft_tokens"]
    assert stats["acceptance_rate"] == round(100 * num_accepted / stats["draft_tokens"], 2)
    line = f'omlx_lite_accepted_draft_tokens_total{{model="qwen"}} {num_accepted}'
    assert line in server.http.get("/metrics").text
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    assert parse_events(response)[-1]["timings"].keys() == timings.keys()


def test_preempted_request_resumes_with_its_head(serve, standin_with_head):
    target, head = standin_with_head(think=300, context=1024)
    server = serve(target, draft_model=str(head), num_draft_tokens=3, memory=30 * 2**20)
    chats = [[user_message(generate_text(200, seed))] for seed in range(4)]
    completions = server.send_together(chats)
    assert server.wait_until_idle()["scheduler"]["preemptions"] > 0
    for chat, completion in zip(chats, completions, strict=True):
        assert get_acceptance(completion) > 0.3
        server.assert_matches_cold_run(chat, completion)
