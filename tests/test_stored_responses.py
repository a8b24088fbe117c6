"""Stored Responses, and the fields that every response has."""

import openai
import pytest

from tests.harness import user_message
from tests.samples import RESPONSES_TOOL

# What the Open Responses schema requires of a response.
REQUIRED_FIELDS = {
    *(
        "id",
        "object",
        "created_at",
        "completed_at",
        "status",
        "incomplete_details",
        "model",
        "error",
    ),
    *(
        "previous_response_id",
        "instructions",
        "output",
        "tools",
        "tool_choice",
        "truncation",
        "text",
    ),
    *(
        "parallel_tool_calls",
        "top_p",
        "presence_penalty",
        "frequency_penalty",
        "top_logprobs",
        "usage",
    ),
    *("temperature", "reasoning", "max_output_tokens", "max_tool_calls", "store", "background"),
    *("service_tier", "metadata", "safety_identifier", "prompt_cache_key"),
}


def create_response(server, input="Hi", **fields):
    return server.openai.responses.create(model="qwen", input=input, **fields)


def read_database(server):
    return b"".join(file.read_bytes() for file in server.data_dir.glob("reasoning.db*"))


def test_response_has_every_required_field_and_the_values_used(serve):
    response = (
        serve(sampling={"temperature": 0.5}).http.post("/v1/responses", json={"input": "Hi"}).json()
    )
    assert response.keys() >= REQUIRED_FIELDS
    assert (response["temperature"], response["top_p"]) == (0.5, 0.95)
    assert response["completed_at"] >= response["created_at"]


def test_get_returns_the_response_and_delete_erases_its_text(server):
    response = create_response(server, "A private question")
    assert server.openai.responses.retrieve(response.id) == response
    server.openai.responses.delete(response.id)
    for method in (server.openai.responses.retrieve, server.openai.responses.delete):
        with pytest.raises(openai.NotFoundError):
            method(response.id)
    assert b"private" not in read_database(server)
    assert response.output_text.encode() not in read_database(server)


def test_item_references_give_the_prompt_of_the_whole_items(server):
    items, options = [user_message("Read. USETOOL")], {"tools": [RESPONSES_TOOL], "temperature": 0}
    first = create_response(server, items, **options)
    result = {
        "type": "function_call_output",
        "call_id": first.output[1].call_id,
        "output": "Empty.",
    }
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    by_reference = create_response(server, [*items, *references, result], **options)
    by_value = create_response(
        server, [*items, *(item.to_dict() for item in first.output), result], **options
    )
    assert by_reference.usage.input_tokens_details.cached_tokens == first.usage.total_tokens
    assert (by_reference.usage.input_tokens, by_reference.output_text) == (
        by_value.usage.input_tokens,
        by_value.output_text,
    )
    with pytest.raises(openai.NotFoundError, match="msg_unknown"):
        create_response(server, [{"type": "item_reference", "id": "msg_unknown"}])


def test_deleting_a_turn_erases_it_from_every_stored_response(server):
    server.script_output("Secret reasoning.\n</think>\n\nSecret answer.")
    first = create_response(server)
    (entry,) = server.http.get("/api/cache/reasoning").json()["entries"]
    server.script_output()
    create_response(
        server,
        [user_message("Hi"), *(item.to_dict() for item in first.output), user_message("More")],
    )
    unrelated = create_response(server, "Other")
    server.http.delete(f"/api/cache/reasoning/{entry['toolCallId']}")
    assert b"Secret" not in read_database(server)
    assert server.openai.responses.retrieve(unrelated.id) == unrelated
