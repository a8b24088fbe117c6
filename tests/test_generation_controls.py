import json
import math
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import mlx.core as mx
import openai
import pytest

from benchmarks.conversation import TOOLS
from omlx_lite.config import load_config
from omlx_lite.engine.structured_output import StructuredOutput
from omlx_lite.types import SamplingParams
from omlx_lite.worker.logits_processor import LogitsProcessor
from omlx_lite.worker.sampler import SamplingRow, sample_tokens
from tests.harness import (
    assistant_message,
    generate_text,
    parse_events,
    request_both_modes,
    user_message,
)
from tests.samples import GREETING, RESPONSE_FORMAT, SCHEMA


def test_seeded_output_is_identical_batched_and_unbatched(server):
    def sample_output(seed):
        return server.send_chat_request(GREETING, temperature=1.5, top_k=3, seed=seed).output

    unbatched = sample_output(7)
    with ThreadPoolExecutor(4) as pool:
        batched = list(pool.map(sample_output, [7, 8, 7, -(2**70)]))
    assert batched[0] == batched[2] == unbatched != batched[1]


def get_sampling_params(server, **fields):
    """Return the parameters that the model runner receives for a request with `fields`."""
    params = []
    server.record_steps(lambda step: params.append(server.scheduler.running[step[0].request_id]))
    server.http.post("/v1/chat/completions", json={"messages": GREETING, "max_tokens": 2} | fields)
    server.wait_until_idle()
    return params[0].spec.sampling_params


def test_sampling_precedence_is_request_then_config_then_model(serve, standin, tmp_path):
    model_directory = shutil.copytree(standin(), tmp_path / "model")
    generation_config = '{"temperature": 0.6, "top_k": 20, "top_p": 0.95}'
    (model_directory / "generation_config.json").write_text(generation_config)
    server = serve(model_directory, sampling={"top_k": 5})
    params = get_sampling_params(server, top_p=1)
    assert (params.temperature, params.top_k, params.top_p) == (0.6, 5, 1)


def test_checkpoint_without_generation_config_gets_top_k_and_top_p(server):
    params = get_sampling_params(server)
    assert (params.temperature, params.top_k, params.top_p) == (1, 20, 0.95)


@pytest.mark.parametrize(
    ("name", "thinking_penalty"),
    [("qwen3.5-4b", 1.5), ("qwen3.6-35b-a3b", 1.5), ("qwen3.8-27b", 0)],
)
def test_bundled_entries_use_their_cards_values_in_both_modes(serve, name, thinking_penalty):
    entry = load_config(None, name).models[name]
    server = serve(sampling=entry.sampling, non_thinking_sampling=entry.non_thinking_sampling)
    modes = get_sampling_params(server), get_sampling_params(server, reasoning_effort="none")
    values = [(p.temperature, p.top_p, p.top_k, p.presence_penalty) for p in modes]
    assert values == [(1, 0.95, 20, thinking_penalty), (0.7, 0.8, 20, 1.5)]


@pytest.mark.parametrize(
    ("options", "output_token_ids", "weights"),
    [
        ({}, [], [8, 4, 2, 1]),
        ({"temperature": 0.5}, [], [64, 16, 4, 1]),
        ({"top_k": 2}, [], [8, 4, 0, 0]),
        ({"top_p": 0.7}, [], [8, 4, 0, 0]),
        ({"top_p": 0.7, "temperature": 0.5}, [], [1, 0, 0, 0]),
        ({"top_p": 0}, [], [1, 0, 0, 0]),
        ({"min_p": 0.2}, [], [8, 4, 2, 0]),
        ({"presence_penalty": math.log(2)}, [0, 0], [4, 4, 2, 1]),
        ({"frequency_penalty": math.log(2)}, [0, 0], [2, 4, 2, 1]),
        ({"repetition_penalty": 2}, [0], [8**0.5, 2, 2, 1]),
    ],
)
def test_sampled_tokens_follow_the_expected_distribution(options, output_token_ids, weights):
    params = SamplingParams(**{"temperature": 1} | options)
    processor = LogitsProcessor(params, [1, *output_token_ids], 1, 4)
    logits = processor.process_logits(mx.log(mx.array([[8.0, 4, 2, 1]])), None)
    rows = [SamplingRow(replace(params, seed=i // 100), i % 100) for i in range(10_000)]
    counts = Counter(sample_tokens(mx.repeat(logits, len(rows), axis=0), rows).tolist())
    for token_id, weight in enumerate(weights):
        expected = pytest.approx(weight / sum(weights), abs=0.015 if weight else 0)
        assert counts[token_id] / len(rows) == expected


def test_top_k_and_noise_do_not_depend_on_the_vocabulary_layout():
    """The noise is indexed by token id, so a filter that keeps the winner changes nothing."""
    logits = mx.random.normal((64, 16384), key=mx.random.key(0)) * 8
    unfiltered, filtered = (
        sample_tokens(logits, [SamplingRow(SamplingParams(1, top_k=k), i) for i in range(64)])
        for k in (0, 50)
    )
    assert unfiltered.tolist() == filtered.tolist() != logits.argmax(axis=-1).tolist()


def test_logprobs_match_sampled_tokens_and_logit_bias_applies(server):
    options = {"model": "qwen", "messages": GREETING, "temperature": 0, "max_tokens": 5}
    completion = server.openai.chat.completions.create(**options, logprobs=True, top_logprobs=3)
    choice = completion.choices[0]
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.reasoning_content
    assert all(e.top_logprobs[0].logprob == e.logprob > e.top_logprobs[2].logprob for e in entries)
    chunks = parse_events(server.post_chat(GREETING, max_tokens=5, logprobs=True, stream=True))
    streamed = [
        e for chunk in chunks for e in chunk["choices"][0].get("logprobs", {}).get("content", [])
    ]
    assert [e["logprob"] for e in streamed] == pytest.approx([e.logprob for e in entries], abs=1e-3)
    (first_token_id,) = server.model.tokenizer.encode_text(entries[0].token)
    biased = server.send_chat_request(GREETING, logit_bias={first_token_id: -100})
    assert biased.reasoning.split()[0] == entries[0].top_logprobs[1].token


def test_choices_share_one_prefill(server):
    completion = server.openai.chat.completions.create(
        model="qwen", messages=[user_message(generate_text(300))], n=4, seed=1, temperature=1.5
    )
    assert len({choice.message.reasoning_content for choice in completion.choices}) == 4
    records = server.http.get("/api/requests").json()["requests"]
    num_prefilled_tokens = sum(r["prompt_tokens"] - r["cached_tokens"] for r in records)
    assert num_prefilled_tokens <= completion.usage.prompt_tokens + 6
    assert completion.usage.completion_tokens == sum(r["output_tokens"] for r in records)


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3"])
def test_thinking_budget_limits_reasoning_and_content_follows(serve, standin, template):
    server = serve(standin(template), thinking_budget=6)
    for options, max_words in (({}, 6), ({"thinking_budget": 0}, 0), ({"thinking_budget": 30}, 25)):
        completion = request_both_modes(server, **options)
        assert max_words - 2 <= len(completion.reasoning.split()) <= max_words
        assert (len(completion.content.split()), completion.finish_reason) == (11, "stop")
    completion = server.send_chat_request(GREETING, response_format=RESPONSE_FORMAT)
    assert json.loads(completion.content).keys() == {"fruit", "ripe"}


def test_continue_final_message_resumes_from_assistant_prefill(server):
    expected = server.send_chat_request(GREETING)
    prefill = " ".join(expected.content.split()[:4])
    messages = [*GREETING, assistant_message(prefill, reasoning_content=expected.reasoning)]
    continuation = request_both_modes(server, messages, continue_final_message=True)
    assert prefill + continuation.content == expected.content
    prompt = server.render_prompt([*GREETING, assistant_message("{")], continue_final_message=True)
    assert prompt.endswith("<think>\n\n</think>\n\n{")


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3"])
def test_structured_output_is_batched_with_unconstrained_requests(serve, standin, template):
    server = serve(standin(template))
    requests = [
        {"response_format": RESPONSE_FORMAT},
        {},
        {"response_format": RESPONSE_FORMAT, "reasoning_effort": "none"},
        {},
    ]
    with ThreadPoolExecutor(4) as pool:
        completions = list(
            pool.map(lambda options: server.send_chat_request(GREETING, **options), requests)
        )
    for completion in completions[::2]:
        jsonschema.validate(json.loads(completion.content), SCHEMA)
    assert len(completions[0].reasoning.split()) == len(completions[1].reasoning.split())
    server.assert_matches_cold_run(GREETING, completions[1])
    json_mode = {"type": "json_object"}
    completion = server.send_chat_request(GREETING, response_format=json_mode, max_tokens=40)
    assert completion.content[0] == "{"


def test_unsupported_schema_keyword_is_named_in_the_error(server):
    schema = {"type": "array", "contains": {}}
    with pytest.raises(openai.BadRequestError, match="contains"):
        server.openai.chat.completions.create(
            model="qwen",
            messages=GREETING,
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        )


def test_grammar_error_does_not_affect_other_requests_in_the_batch(server, monkeypatch):
    def fail_bitmasks(*_):
        raise ValueError("no valid token")

    monkeypatch.setattr(StructuredOutput, "compute_bitmasks", fail_bitmasks)
    with ThreadPoolExecutor(2) as pool, server.block_engine(2) as unblock_engine:
        constrained = pool.submit(server.post_chat, GREETING, response_format=RESPONSE_FORMAT)
        unconstrained = pool.submit(server.send_chat_request, GREETING)
        unblock_engine()
    assert "no valid token" in constrained.result().json()["error"]["message"]
    server.assert_matches_cold_run(GREETING, unconstrained.result())


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3"])
def test_tool_choice_forces_or_suppresses_tool_calls(serve, standin, template):
    server = serve(standin(template))
    tools = [{"type": "function", "function": {"name": "lamp"}}, *TOOLS]
    named_choice = {"type": "function", "function": {"name": "read_file"}}
    for tool_choice in ("required", named_choice):
        request_tools = TOOLS if tool_choice == "required" else tools
        completion = request_both_modes(server, tools=request_tools, tool_choice=tool_choice)
        arguments = json.loads(completion.tool_calls[0]["function"]["arguments"])
        assert arguments == {"path": "notes.txt", "limit": 7}
    messages = [user_message("Read. USETOOL")]
    with_call = server.send_chat_request(messages, tools=tools)
    without_call = server.send_chat_request(messages, tools=tools, tool_choice="none")
    assert with_call.tool_calls
    assert not without_call.tool_calls and "tool_call" not in without_call.content
    assert without_call.cached_tokens >= with_call.prompt_tokens - 2
    assert server.post_chat(GREETING, tool_choice=named_choice).status_code == 400
