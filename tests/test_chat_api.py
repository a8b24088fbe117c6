import json

import pytest

from benchmarks.conversation import TOOLS
from omlx_lite.api import streaming
from tests.harness import (
    assistant_message,
    generate_text,
    parse_events,
    request_both_modes,
    user_message,
)
from tests.samples import GREETING, format_xml_call

IMAGE_MESSAGE = user_message(
    [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
)


def test_usage_and_models_are_reported_and_unknown_fields_are_ignored(server):
    extra_fields = {
        "store": False,
        "max_tokens": 128_000_000,
        "user": "a",
        "extra_body": {"unknown": [1], "stop": None},
    }
    completion = server.openai.chat.completions.create(
        model="qwen", messages=GREETING, temperature=0, **extra_fields
    )
    assert completion.choices[0].message.model_extra.keys() == {"reasoning_content"}
    usage = completion.usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (41, 27)
    models = server.openai.models.list()
    assert [(model.id, model.max_model_len) for model in models] == [("qwen", 131072)]


def test_chunks_have_one_delta_field_and_the_last_has_cache_report(server):
    response = server.post_chat([user_message("USETOOL USETOOL")], tools=TOOLS, stream=True)
    chunks = parse_events(response)
    assert all(len(chunk["choices"][0]["delta"]) <= 1 for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    expected = {"stored": "prompt + output", "miss": None, "tier": None, "replayed": 0}
    assert chunks[-1]["cache_report"] == expected


@pytest.mark.parametrize("limit_field", ["max_tokens", "max_completion_tokens"])
def test_token_limit_truncates_reasoning(server, limit_field):
    completion = request_both_modes(server, **{limit_field: 4})
    assert (len(completion.reasoning.split()), completion.content) == (4, "")
    assert (completion.finish_reason, completion.output_tokens) == ("length", 4)


def test_eos_in_reasoning_closes_think_block_and_resumes_generation(server):
    tokenizer = server.model.tokenizer
    token_ids = tokenizer.encode_text("Row 8, row 9\n</think>\n\nNine.")
    eos_token_id = tokenizer.control_token_ids["<|im_end|>"]
    eos_index = len(tokenizer.encode_text("Row 8, row 9"))
    server.script_output(*token_ids[:eos_index], eos_token_id, *token_ids[eos_index + 1 :])
    completion = request_both_modes(server)
    assert (completion.output, completion.finish_reason) == (("Row 8, row 9", "Nine.", []), "stop")


def test_tool_call_in_unclosed_think_block_is_parsed(server):
    server.script_output("Need light.\n" + format_xml_call("read_file", path="hall"))
    completion = request_both_modes(server, tools=TOOLS)
    expected_call = {"name": "read_file", "arguments": '{"path": "hall"}'}
    assert completion.output == ("Need light.", "", [expected_call])


def test_stop_string_applies_to_content_only(server):
    server.script_output("End with HALT.\n</think>\n\nSeven HALT extra")
    assert request_both_modes(server, stop="HALT").output == ("End with HALT.", "Seven ", [])
    response = server.anthropic.messages.create(
        model="qwen", messages=GREETING, max_tokens=99, stop_sequences=["HALT"]
    )
    assert (response.stop_reason, response.stop_sequence) == ("stop_sequence", "HALT")


def test_multibyte_characters_split_across_tokens_are_decoded(server):
    text = "żółw 🐢 龜"
    call_prefix, call_suffix = format_xml_call("read_file", path="@").split("@")
    byte_ids = server.encode_bytewise(text)
    server.script_output(*byte_ids, "</think>", *byte_ids, call_prefix, *byte_ids, call_suffix)
    reasoning, content, calls = request_both_modes(server, tools=TOOLS).output
    assert reasoning == content == json.loads(calls[0]["arguments"])["path"] == text
    assert request_both_modes(server, max_tokens=10).reasoning == "żółw"
    assert request_both_modes(server, stop="🐢").content == "żółw "


def test_parallel_calls_are_parsed_and_truncated_calls_are_omitted(server):
    long_path = 'say("a\\b")\n' * 30
    long_call = format_xml_call("read_file", path=long_path)
    short_call = format_xml_call("read_file", limit=3, path="b")
    server.script_output(f"</think>{long_call}\n{short_call}")
    completion = request_both_modes(server, tools=TOOLS)
    arguments = [json.loads(call["function"]["arguments"]) for call in completion.tool_calls]
    assert arguments == [{"path": long_path}, {"limit": 3, "path": "b"}]
    assert completion.tool_calls[0]["id"] != completion.tool_calls[1]["id"]
    assert len(request_both_modes(server, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
    assert server.send_chat_request(GREETING, tools=TOOLS, max_tokens=200).finish_reason == "length"
    truncated = server.post_chat(GREETING, tools=TOOLS, max_tokens=200).json()["choices"][0]
    assert truncated["finish_reason"] == "length" and "tool_calls" not in truncated["message"]


def test_image_is_rejected_in_last_message_and_omitted_from_history(server):
    response = server.post_chat([IMAGE_MESSAGE])
    assert response.status_code == 400 and "text only" in response.text
    messages = [IMAGE_MESSAGE, assistant_message("No."), user_message("Fine")]
    assert "See \n\n[image omitted]" in server.render_prompt(messages)


@pytest.mark.parametrize("stream", [False, True])
def test_context_overflow_returns_400_with_exact_token_counts(serve, standin, stream):
    server = serve(standin(context=400))
    messages = [user_message(generate_text(400))]
    num_tokens = len(server.tokenize_chat(messages))
    error = server.post_chat(messages, stream=stream).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert (
        f"maximum context length is 400 tokens. However, your messages resulted in {num_tokens} "
        in error["message"]
    )
    body = {"messages": messages, "stream": stream, "thinking": {"type": "adaptive"}}
    response = server.http.post("/v1/messages", json=body)
    assert response.status_code == 400
    expected_message = f"prompt is too long: {num_tokens} tokens > 400 maximum"
    assert response.json()["error"]["message"] == expected_message
    responses = [server.http.post("/v1/completions", json={"prompt": [9] * n}) for n in (399, 400)]
    assert (responses[0].json()["usage"]["completion_tokens"], responses[1].status_code) == (1, 400)


@pytest.mark.parametrize(
    ("path", "heartbeat"),
    [
        ("chat/completions", '"delta":{},"finish_reason":null'),
        ("messages", "event: ping"),
        ("responses", "event: response.in_progress"),
    ],
)
def test_queued_stream_receives_heartbeat_events(server, monkeypatch, path, heartbeat):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    body = {"messages": GREETING, "input": "Hi", "stream": True}
    with (
        server.block_engine() as unblock_engine,
        server.http.stream("POST", f"/v1/{path}", json=body) as response,
    ):
        heartbeats = (line for line in response.iter_lines() if heartbeat in line)
        assert all(next(heartbeats) for _ in range(3))
        unblock_engine()
