"""Messages, Responses and completions, through the official SDKs."""

import json

import openai
import pytest

from benchmarks.conversation import TOOL, TOOLS, count_new_tokens
from benchmarks.reference import compute_reference_logprobs
from tests.harness import (
    assistant_message,
    generate_text,
    parse_events,
    system_message,
    user_message,
)
from tests.samples import ANTHROPIC_TOOL, RESPONSES_TOOL, SCHEMA

SYSTEM_PROMPT = generate_text(40)
USER_PROMPT = "Read two files. USETOOL USETOOL"
TOOL_RESULT = "The file is empty."
GREEDY_OPTIONS = {"model": "qwen", "extra_body": {"temperature": 0}}


def send_sdk_request(api, stream, final_method, options, **streaming_options):
    """Return the final response, using the SDK's stream helper if `stream` is set."""
    if not stream:
        return api.create(**options)
    with api.stream(**options, **streaming_options) as chunks:
        return getattr(chunks, final_method)()


def run_chat_loop(server, stream, echo_reasoning):
    api = server.openai.chat.completions
    messages = [system_message(SYSTEM_PROMPT), user_message(USER_PROMPT)]
    while True:
        options = {
            "messages": messages,
            "tools": [{"type": "function", "function": TOOL | {"strict": True}}],
            **GREEDY_OPTIONS,
        }
        response = send_sdk_request(
            api, stream, "get_final_completion", options, stream_options={"include_usage": True}
        )
        message, usage = response.choices[0].message, response.usage
        yield usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, message.content or ""
        if not message.tool_calls:
            return
        excluded_fields = None if echo_reasoning else {"reasoning_content"}
        messages.append(message.model_dump(exclude=excluded_fields))
        call_id = message.tool_calls[0].id
        messages.append({"role": "tool", "tool_call_id": call_id, "content": TOOL_RESULT})


def run_messages_loop(server, stream, echo_reasoning):
    api, messages = server.anthropic.messages, [user_message(USER_PROMPT)]
    while True:
        options = {
            "messages": messages,
            "system": SYSTEM_PROMPT,
            "tools": [ANTHROPIC_TOOL],
            "thinking": {"type": "adaptive"},
            "max_tokens": 999,
            **GREEDY_OPTIONS,
        }
        response = send_sdk_request(api, stream, "get_final_message", options)
        thinking, last_block = response.content
        assert thinking.thinking and thinking.signature
        cached_tokens = response.usage.cache_read_input_tokens
        prompt_tokens = response.usage.input_tokens + cached_tokens
        yield prompt_tokens, cached_tokens, getattr(last_block, "text", "")
        assert response.stop_reason == {"tool_use": "tool_use", "text": "end_turn"}[last_block.type]
        if last_block.type == "text":
            return
        assert last_block.input == {"path": "notes.txt", "limit": 7}
        messages.append(assistant_message(response.content if echo_reasoning else [last_block]))
        tool_result = {"type": "tool_result", "tool_use_id": last_block.id, "content": TOOL_RESULT}
        messages.append(user_message([tool_result]))


def run_responses_loop(server, stream, echo_reasoning, chained=False):
    api, items, chain_options = server.openai.responses, [user_message(USER_PROMPT)], {}
    while True:
        options = {
            "input": items,
            "instructions": SYSTEM_PROMPT,
            "tools": [RESPONSES_TOOL],
            "store": chained,
            **chain_options,
            **GREEDY_OPTIONS,
        }
        response = send_sdk_request(api, stream, "get_final_response", options)
        reasoning, last_item = response.output
        assert reasoning.summary[0].text == reasoning.content[0].text != ""
        usage = response.usage
        yield usage.input_tokens, usage.input_tokens_details.cached_tokens, response.output_text
        if last_item.type == "message":
            return
        if chained:
            items, chain_options = [], {"previous_response_id": response.id}
        else:
            history_items = response.output if echo_reasoning else [last_item]
            items += [item.model_dump() for item in history_items]
        call_id = last_item.call_id
        items.append({"type": "function_call_output", "call_id": call_id, "output": TOOL_RESULT})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo_reasoning", [False, True])
def test_tool_loop_is_identical_in_every_protocol(server, stream, echo_reasoning):
    new_messages = [{"role": "tool", "content": TOOL_RESULT}]
    num_new_tokens, transcripts = count_new_tokens(server.model_directory, new_messages), []
    for run_loop in (
        run_chat_loop,
        run_messages_loop,
        run_responses_loop,
        lambda *args: run_responses_loop(*args, chained=True),
    ):
        server.http.delete("/api/cache")
        transcripts.append(list(run_loop(server, stream, echo_reasoning)))
    assert [prompt - cached for prompt, cached, _ in transcripts[0][1:]] == [num_new_tokens] * 2
    assert all(transcript == transcripts[0] for transcript in transcripts)


def test_claude_code_request_has_same_token_count_as_chat_request(server):
    reminder = system_message("Two tasks remain.")
    billing_header = {
        "type": "text",
        "text": "x-anthropic-billing-header: cch=1;",
        "cache_control": {"type": "ephemeral"},
    }
    thinking_block = {"type": "thinking", "thinking": "Pear or fig.", "signature": "x"}
    body = {
        "system": [billing_header, {"type": "text", "text": SYSTEM_PROMPT}],
        "messages": [
            user_message("Hi"),
            assistant_message([thinking_block, {"type": "text", "text": "Pear."}]),
            reminder,
            user_message("Why?"),
        ],
        "tools": [ANTHROPIC_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
    }
    chat = [
        system_message(SYSTEM_PROMPT),
        user_message("Hi"),
        assistant_message("Pear.", reasoning="Pear or fig."),
        reminder,
        user_message("Why?"),
    ]
    expected = len(server.tokenize_chat(chat, tools=TOOLS))
    assert server.anthropic.messages.count_tokens(model="qwen", **body).input_tokens == expected
    response = server.http.post("/v1/messages?beta=true", json=body)
    assert response.json()["usage"]["input_tokens"] == expected


def test_messages_api_applies_generation_controls(server):
    def create_message(messages=None, **options):
        return server.anthropic.messages.create(
            messages=messages or [user_message("Hi")],
            **({"max_tokens": 99} | options),
            **GREEDY_OPTIONS,
        )

    disabled = {"type": "disabled"}
    assert [block.type for block in create_message(thinking=disabled).content] == ["text"]
    response = create_message(thinking={"type": "enabled", "budget_tokens": 3})
    assert len(response.content[0].thinking.split()) == 3
    assert create_message(max_tokens=3).stop_reason == "max_tokens"
    response = create_message(tools=[ANTHROPIC_TOOL], tool_choice={"type": "any"})
    assert response.stop_reason == "tool_use"
    output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    response = create_message(output_config=output_config, max_tokens=500)
    assert json.loads(response.content[0].text).keys() == {"fruit", "ripe"}
    first_word, remainder = create_message(thinking=disabled).content[0].text.split(" ", 1)
    messages = [user_message("Hi"), assistant_message(first_word)]
    assert create_message(messages, thinking=disabled).content[0].text == f" {remainder}"
    body = {"model": "nope", "messages": [user_message("Hi")]}
    error = server.http.post("/v1/messages", json=body).json()
    assert (error["type"], error["error"]["type"]) == ("error", "not_found_error")


def test_responses_stream_emits_events_in_order(server):
    tools = [
        {"type": "namespace", "name": "files", "description": "", "tools": [RESPONSES_TOOL]},
        {"type": "web_search"},
    ]
    options = {"input": "USETOOL USETOOL", "tools": tools, "stream": True, **GREEDY_OPTIONS}
    events = list(server.openai.responses.create(**options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_summary_part.added"),
        *("reasoning_text.delta", "reasoning_summary_text.delta"),
        *("reasoning_text.done", "reasoning_summary_text.done"),
        *("content_part.done", "reasoning_summary_part.done", "output_item.done"),
        *("function_call_arguments.delta", "function_call_arguments.done", "completed"),
    ]
    call = events[-1].response.output[1]
    assert (call.namespace, call.name) == ("files", "read_file")


def test_responses_api_applies_generation_controls(server):
    def create_response(**options):
        return server.openai.responses.create(input="Hi", **options, **GREEDY_OPTIONS)

    assert create_response(max_output_tokens=3).incomplete_details.reason == "max_output_tokens"
    response = create_response(reasoning={"effort": "none"})
    assert [item.type for item in response.output] == ["message"]
    tool_choice = {"type": "function", "name": "read_file"}
    assert create_response(tools=[RESPONSES_TOOL], tool_choice=tool_choice).output[1].call_id
    text_format = {"type": "json_schema", "name": "fruit", "schema": SCHEMA}
    response = create_response(text={"format": text_format})
    assert json.loads(response.output_text).keys() == {"fruit", "ripe"}
    part = create_response(top_logprobs=2).output[1].content[0]
    assert "".join(entry.token for entry in part.logprobs) == part.text
    with pytest.raises(openai.NotFoundError, match="not found"):
        create_response(previous_response_id=create_response(store=False).id)


def test_stored_response_persists_across_restart(serve):
    first_server = serve()
    response = first_server.openai.responses.create(input="Hi", **GREEDY_OPTIONS)
    first_server.stop()
    follow_up = serve(data_dir=first_server.data_dir).openai.responses.create(
        input="More", previous_response_id=response.id, **GREEDY_OPTIONS
    )
    assert follow_up.usage.input_tokens_details.cached_tokens == response.usage.total_tokens


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_match_reference_forward_pass(server, max_tokens):
    prompts = [
        server.http.post("/tokenize", json={"prompt": generate_text(num_words)}).json()["tokens"]
        for num_words in (4, 500)
    ]
    body = {
        "prompt": prompts,
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    for _ in range(2):  # the second iteration computes logprobs for a cached prompt
        choices = server.http.post("/v1/completions", json=body).json()["choices"]
        for token_ids, choice in zip(prompts, choices, strict=True):
            expected = compute_reference_logprobs(server.model_directory, token_ids)
            logprobs = choice["logprobs"]["token_logprobs"]
            assert logprobs[0] is None and len(logprobs) == len(token_ids) + max_tokens
            assert logprobs[1 : len(token_ids)] == pytest.approx(expected, abs=1e-2)
            prompt = server.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
            assert choice["text"].startswith(prompt)


def test_streaming_completion_matches_non_streaming(server):
    body = {
        "prompt": "<think>\n",
        "temperature": 0,
        "max_tokens": 60,
        "stop": "</think>",
        "echo": True,
    }
    expected = server.http.post("/v1/completions", json=body).json()["choices"][0]
    chunks = parse_events(server.http.post("/v1/completions", json=body | {"stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]
    assert expected["text"].startswith("<think>\n") and expected["text"].endswith(".\n")


def test_messages_api_thinks_only_when_the_request_or_the_config_enables_it(serve):
    def list_block_types(server, **fields):
        body = {"messages": [user_message("Hi")], "max_tokens": 99} | fields
        return [
            block["type"] for block in server.http.post("/v1/messages", json=body).json()["content"]
        ]

    server = serve()
    assert (
        list_block_types(server)
        == list_block_types(server, output_config={"effort": "high"})
        == ["text"]
    )
    assert list_block_types(server, thinking={"type": "adaptive"}) == ["thinking", "text"]
    server = serve(chat_template_kwargs={"enable_thinking": True})
    assert list_block_types(server) == ["thinking", "text"]
    assert list_block_types(server, thinking={"type": "disabled"}) == ["text"]


def test_max_tokens_of_minus_one_is_unlimited_and_zero_only_prefills(server):
    messages = [user_message(generate_text(300))]
    prefill = server.anthropic.messages.create(messages=messages, max_tokens=0, **GREEDY_OPTIONS)
    assert (prefill.content, prefill.stop_reason, prefill.usage.output_tokens) == (
        [],
        "max_tokens",
        0,
    )
    message = server.anthropic.messages.create(messages=messages, max_tokens=-1, **GREEDY_OPTIONS)
    assert message.stop_reason == "end_turn" and message.usage.input_tokens < 6
    assert server.send_chat_request(messages, max_tokens=-1).finish_reason == "stop"
    assert (
        server.openai.responses.create(input="Hi", max_output_tokens=-1, **GREEDY_OPTIONS).status
        == "completed"
    )
