"""Output with a warm cache must equal the output of a cold mlx-lm run."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.conversation import TOOLS, to_history_message
from benchmarks.reference import generate_reference_text
from omlx_lite.cache.block_hash import BLOCK_SIZE
from tests.harness import (
    assistant_message,
    generate_text,
    system_message,
    tool_message,
    user_message,
)

MODELS = [
    ("qwen3", {"arch": "dense"}),
    ("qwen3_5_think", {}),
    ("qwen3_6", {"arch": "moe"}),
    ("qwen3_8", {}),
]


@pytest.fixture(params=MODELS, ids=lambda model: model[0])
def qwen_server(request, serve, standin):
    return serve(standin(request.param[0], **request.param[1]))


def test_repeat_edit_and_tool_loop_hit_the_cache_and_match_cold_run(qwen_server):
    def send_and_verify(messages):
        completion = qwen_server.send_chat_request(messages, tools=TOOLS)
        qwen_server.assert_matches_cold_run(messages, completion, tools=TOOLS)
        return completion

    messages = [system_message(generate_text(200)), user_message("The box is red. Colour?")]
    first = send_and_verify(messages)
    repeated = send_and_verify(messages)
    edited = send_and_verify([messages[0], user_message("The box is blue. Colour?")])
    assert first.cached_tokens == 0
    assert repeated.cached_tokens >= repeated.prompt_tokens - 2
    assert edited.prompt_tokens - 30 < edited.cached_tokens < edited.prompt_tokens - 10
    messages += [to_history_message(first, "echo"), user_message("Read it. USETOOL USETOOL")]
    for _ in range(2):
        completion = send_and_verify(messages)
        messages += [to_history_message(completion, "echo"), tool_message(completion)]
    last = send_and_verify(messages)
    assert last.content and last.cached_tokens > last.prompt_tokens - 20
    messages += [to_history_message(last, "echo"), user_message("Thanks")]
    assert send_and_verify(messages).cached_tokens > first.prompt_tokens - 3


def test_prompt_lengths_at_block_boundaries_match_cold_run(qwen_server):
    token_ids = qwen_server.model.tokenizer.encode_text(generate_text(600))
    think_prefix = qwen_server.model.tokenizer.encode_text("<think>\n")
    for length in (
        BLOCK_SIZE - 1,
        BLOCK_SIZE,
        BLOCK_SIZE + 1,
        BLOCK_SIZE + 2,
        2 * BLOCK_SIZE + 1,
        2 * BLOCK_SIZE,
    ):
        prompt = token_ids[: length - 2] + think_prefix
        for is_repeat in (False, True):
            body = {"prompt": prompt, "max_tokens": 12, "temperature": 0}
            response = qwen_server.http.post("/v1/completions", json=body).json()
            expected = generate_reference_text(qwen_server.model_directory, prompt, 12)
            assert response["choices"][0]["text"] == expected
            cached_tokens = response["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert not is_repeat or cached_tokens == length - 1


def test_padded_and_unpadded_batches_match_cold_run(qwen_server):
    padding_modes = set()

    def record_padding(scheduled):
        states = [
            qwen_server.runner.states.get(e.request_id) for e in scheduled if e.num_tokens == 1
        ]
        if len(states) > 1 and all(states):
            padding_modes.add(states[0].cache.groups[0].stack.num_rows > 1)

    qwen_server.record_steps(record_padding)
    chats = [[user_message(generate_text(num_words, num_words))] for num_words in (5, 9, 400, 420)]
    token_limits = (200, 200, 200, 7)
    with ThreadPoolExecutor(4) as pool, qwen_server.block_engine(4) as unblock_engine:
        futures = [
            pool.submit(qwen_server.send_chat_request, messages, max_tokens=max_tokens)
            for messages, max_tokens in zip(chats, token_limits, strict=True)
        ]
        unblock_engine()
    assert padding_modes == {True, False}
    for messages, future in zip(chats[:3], futures, strict=False):
        qwen_server.assert_matches_cold_run(messages, future.result())
        messages += [to_history_message(future.result(), "echo"), user_message("More")]
        qwen_server.assert_matches_cold_run(messages, qwen_server.send_chat_request(messages))


def test_sixteen_concurrent_chats_match_cold_run(qwen_server):
    chats = [
        [system_message(generate_text(100, i % 3)), user_message(generate_text(3 + 7 * i, i))]
        for i in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        first_turns = list(pool.map(qwen_server.send_chat_request, chats))
        follow_ups = [
            [*messages, to_history_message(completion, "drop"), user_message("More")]
            for messages, completion in zip(chats, first_turns, strict=True)
        ]
        second_turns = list(pool.map(qwen_server.send_chat_request, follow_ups))
    for messages, completion in zip(chats + follow_ups, first_turns + second_turns, strict=True):
        qwen_server.assert_matches_cold_run(messages, completion)
    for first, second in zip(first_turns, second_turns, strict=True):
        assert second.cached_tokens >= first.prompt_tokens - 2


@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 8, "arch": "moe"}], ids=str)
def test_quantized_model_matches_cold_run(serve, standin, options):
    server = serve(standin(**options))
    messages = [user_message(generate_text(30))]
    first = server.send_chat_request(messages)
    messages += [to_history_message(first, "echo"), user_message("More")]
    completion = server.send_chat_request(messages)
    assert completion.cached_tokens
    server.assert_matches_cold_run(messages, completion)


def test_corrupt_recurrent_state_changes_standin_output(serve):
    """Negative control: the cold-run comparisons must be able to fail."""
    server, messages = serve(), [system_message(generate_text(100)), user_message("Hi")]
    expected = server.send_chat_request(messages)
    server.wait_until_idle()

    def zero_recurrent_state():
        spec = server.model.info.cache_specs[1]
        for payload in server.runner.payload_store.payloads.values():
            payload[spec] = [array * 0 for array in payload[spec]]

    server.engine.call_in_thread(zero_recurrent_state).result()
    assert server.send_chat_request(messages).output != expected.output


def test_changed_weights_or_config_at_same_path_invalidate_the_cache(serve, standin, tmp_path):
    model_directory = tmp_path / "model"
    messages = [system_message(generate_text(300)), user_message("Hi")]
    cached_counts = []
    for seed in (0, 1, 0):
        shutil.copytree(standin(seed=seed), model_directory, dirs_exist_ok=True)
        server = serve(model_directory, data_dir=tmp_path / "data")
        cached_counts.append(server.send_chat_request(messages).cached_tokens)
        server.stop()
    config_path = model_directory / "config.json"
    config_path.write_text(config_path.read_text().replace("1e-06", "1e-05"))
    server = serve(model_directory, data_dir=tmp_path / "data")
    cached_counts.append(server.send_chat_request(messages).cached_tokens)
    assert [bool(count) for count in cached_counts] == [False, False, True, False]


@pytest.mark.parametrize("seed", range(4))
def test_random_history_modes_and_edits_match_cold_run(serve, standin, seed):
    rng = random.Random(seed)
    template, options = MODELS[seed]
    server = serve(standin(template, **options), ram_cache=rng.choice([2**20, 2**26]))
    chats = [[system_message(generate_text(rng.randrange(20, 250), i % 2))] for i in range(3)]
    for _ in range(20):
        messages = rng.choice(chats)
        if rng.random() < 0.25 and len(messages) > 2:
            del messages[rng.randrange(1, len(messages)) :]
            if messages[-1]["role"] == "assistant":
                messages[-1] = assistant_message("Edited.")
        if messages[-1]["role"] != "tool":
            text = generate_text(rng.randrange(1, 60), rng.random())
            messages.append(user_message(text + " USETOOL" * rng.randrange(2)))
        max_tokens = rng.choice([9, 200, 200, 200])
        completion = server.send_chat_request(messages, tools=TOOLS, max_tokens=max_tokens)
        server.assert_matches_cold_run(messages, completion, tools=TOOLS)
        history_mode = rng.choice(["echo", "inline", "drop", "rewrite", "plain"])
        messages.append(to_history_message(completion, history_mode))
        messages += [tool_message(completion)] if completion.tool_calls else []
