"""Prefix reuse across turns: the store rule, snapshots and prefill-ahead."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from benchmarks.conversation import SCENARIOS, TOOLS, to_history_message
from benchmarks.standin import read_template
from omlx_lite.cache.block_hash import BLOCK_SIZE, BlockHasher
from omlx_lite.engine.token_budget import TokenBudget
from omlx_lite.sequences import count_common_prefix
from tests.harness import assistant_message, generate_text, system_message, user_message, wait_until

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_8_v2", "qwen3_coder"]
TEMPLATES += ["qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_nothink", "native", "inline"]
PROMPT_AND_OUTPUT, PROMPT_ONLY = "prompt + output", "prompt only"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_tokens_are_recomputed_in_any_history_mode(serve, standin, template):
    server = serve(standin(template, think=8, answer=4))
    for seed, (num_tool_calls, history_mode) in enumerate([*SCENARIOS, (0, "plain")]):
        if template == "qwen3_5_nothink" and history_mode == "plain":
            continue
        completions = server.run_conversation(
            num_tool_calls, history_mode, seed=seed, turns=2, system_words=20
        )
        assert len(completions) == 2 * (num_tool_calls + 1)
        max_recomputed = max(completion.num_recomputed_tokens for completion in completions[1:])
        assert max_recomputed <= 0, (num_tool_calls, history_mode)
        assert not any(completion.cache_report["miss"] for completion in completions)


def test_prefix_is_reused_with_custom_template_that_rewrites_history(serve, standin, tmp_path):
    template = read_template("native").replace("{{- text }}", "{{- text | upper }}")
    (tmp_path / "custom.jinja").write_text(template)
    server = serve(chat_template=str(tmp_path / "custom.jinja"))
    messages = [user_message("Hi")]
    first = server.send_chat_request(messages, stop=["."])
    server.wait_until_idle()
    messages += [to_history_message(first, "drop"), user_message("More")]
    assert first.content.upper() in server.render_prompt(messages)
    completion = server.send_chat_request(messages)
    assert completion.prompt_tokens - completion.cached_tokens < 15


@pytest.mark.parametrize(
    ("template", "settings", "options", "calls_tool", "expected"),
    [
        ("qwen3_8", {"cache_reasoning_output": False}, NO_THINKING, False, PROMPT_AND_OUTPUT),
        ("qwen3_8", {"cache_reasoning_output": False}, {}, True, PROMPT_ONLY),
        ("qwen3", {"cache_reasoning_output": False}, {}, False, PROMPT_ONLY),
        ("qwen3_5_think", {"cache_reasoning_output": True}, {}, False, PROMPT_AND_OUTPUT),
        ("qwen3_6", {}, {}, False, PROMPT_AND_OUTPUT),
        ("qwen3_5_think", {"preserve_thinking": True}, {}, False, PROMPT_ONLY),
        ("qwen3_5_think", {}, {}, True, PROMPT_AND_OUTPUT),
        ("qwen3_8", {"preserve_thinking": False}, {}, True, PROMPT_AND_OUTPUT),
        ("qwen3_8", {"preserve_thinking": False}, {}, False, PROMPT_ONLY),
        (
            "qwen3_8",
            {"preserve_thinking": False},
            {"chat_template_kwargs": {"preserve_thinking": True}},
            False,
            PROMPT_AND_OUTPUT,
        ),
        ("qwen3_8", {}, {"stop": ["."]}, False, PROMPT_AND_OUTPUT),
        ("qwen3_5_think", {}, {"stop": ["."]}, False, PROMPT_ONLY),
        ("qwen3_5_think", {}, {"max_tokens": 5}, False, PROMPT_ONLY),
        ("inline", {}, {}, False, PROMPT_AND_OUTPUT),
        ("inline", {"preserve_thinking": False}, {}, True, PROMPT_ONLY),
    ],
)
def test_store_rule_selects_the_cached_tokens(
    serve, standin, caplog, template, settings, options, calls_tool, expected
):
    caplog.set_level(logging.INFO, "omlx_lite")
    server = serve(standin(template), prefill_ahead=False, **settings)
    messages = [user_message("Hi" + " USETOOL" * calls_tool)]
    completion = server.send_chat_request(messages, tools=TOOLS, **options)
    server.wait_until_idle()
    assert completion.cache_report["stored"] == expected
    stores_output = expected == PROMPT_AND_OUTPUT
    num_stored_tokens = completion.prompt_tokens + completion.output_tokens * stores_output
    assert f"stored {expected} ({num_stored_tokens} tokens)" in caplog.text
    entry_lengths = {key.num_tokens for key in server.cache.ram.sizes}
    is_stopped = "stop" in options  # the stop string's own token is not stored
    total_tokens = completion.prompt_tokens + completion.output_tokens - is_stopped
    assert (total_tokens % BLOCK_SIZE in entry_lengths) == stores_output


def test_without_cache_reasoning_output_only_previous_output_is_recomputed(serve):
    completions = serve(cache_reasoning_output=False).run_conversation(2, "echo", turns=2)
    for previous, completion in pairwise(completions):
        assert 0 <= completion.num_recomputed_tokens - previous.output_tokens <= 2


def test_without_prefill_ahead_only_rewritten_tool_loop_is_recomputed(serve, standin):
    server = serve(standin("qwen3_5_think"), prefill_ahead=False)
    completions = server.run_conversation(3, "echo", turns=2)
    assert completions[4].num_recomputed_tokens > 0
    assert completions[4].cached_tokens == completions[0].prompt_tokens - 2


@pytest.mark.parametrize("num_words", [3, 400])
@pytest.mark.parametrize("options", [{}, NO_THINKING])
def test_hybrid_model_resumes_from_snapshot_at_turn_start(serve, standin, num_words, options):
    server = serve(standin("qwen3_5_think"), prefill_ahead=False)
    messages = [system_message(generate_text(num_words)), user_message("Name a river.")]
    first = server.send_chat_request(messages, **options)
    messages += [assistant_message("Another answer."), user_message("Another?")]
    second = server.send_chat_request(messages, **options)
    assert first.prompt_tokens - 4 <= second.cached_tokens < first.prompt_tokens


def test_compacted_history_reuses_system_prompt_and_tools(server):
    system_prompt = system_message(generate_text(300))
    history = [user_message("One"), assistant_message("Pears."), user_message("Two")]
    server.send_chat_request([system_prompt, *history], tools=TOOLS)
    messages = [system_prompt, user_message("Summary: we chose pears.")]
    completion = server.send_chat_request(messages, tools=TOOLS)
    token_ids = server.tokenize_chat(messages, tools=TOOLS)
    uncached_text = server.model.tokenizer.decode_tokens(token_ids[completion.cached_tokens :])
    assert uncached_text.startswith("<|im_start|>user\nSummary")


def test_snapshot_is_stored_at_prefix_divergence(server):
    chats = [[user_message(f"{generate_text(600)} {i} {generate_text(300, i)}")] for i in range(3)]
    _, second, third = map(server.send_chat_request, chats)
    num_shared = count_common_prefix(*map(server.tokenize_chat, chats[:2]))
    assert second.cached_tokens < BLOCK_SIZE
    assert third.cached_tokens == num_shared // BLOCK_SIZE * BLOCK_SIZE


@pytest.mark.parametrize("num_trailing_words", [3, 200, 1500])
def test_at_most_1024_shared_tokens_of_a_long_message_are_recomputed(server, num_trailing_words):
    chats = [
        [user_message(f"{generate_text(2500)} {i} {generate_text(num_trailing_words, i)}")]
        for i in range(2)
    ]
    _, second = (server.send_chat_request(chat, max_tokens=8) for chat in chats)
    num_shared = count_common_prefix(*map(server.tokenize_chat, chats))
    assert num_shared - second.cached_tokens < (64 if num_trailing_words == 3 else 1024)
    server.assert_matches_cold_run(chats[1], second)


def test_cached_request_does_not_wait_for_a_cold_prefill_of_its_prefix(server):
    document = generate_text(2500)
    chat = [user_message(f"{document} Question one?")]
    chat += [to_history_message(server.send_chat_request(chat), "drop"), user_message("More")]
    # Without its earlier snapshots, the second question is a cold prefill of the document.
    hasher = BlockHasher(server.model.info.root_hash, server.tokenize_chat(chat))
    server.wait_until_idle()
    offsets = list(server.cache.find_snapshot_offsets(hasher, 0, len(server.tokenize_chat(chat))))
    server.cache.remove_entries([hasher.get_snapshot_key(offset) for offset in offsets[1:]])
    steps = server.record_steps()
    with ThreadPoolExecutor(2) as pool, server.block_engine(2) as unblock_engine:
        cold = pool.submit(server.send_chat_request, [user_message(f"{document} Question two?")])
        wait_until(lambda: server.context.metrics.active_records)
        warm = pool.submit(server.send_chat_request, chat)
        unblock_engine()
    assert cold.result().cached_tokens < 100 and warm.result().cached_tokens == offsets[0]
    assert [(entry.start, entry.is_sampled) for entry in steps[0]] == [(offsets[0], True)]


@pytest.mark.parametrize("arch", ["hybrid", "dense"])
def test_eos_inside_a_think_block_recomputes_no_reasoning(serve, standin, arch):
    server = serve(standin(arch=arch), prefill_ahead=False)
    reasoning_ids = server.model.tokenizer.encode_text(generate_text(200))
    server.script_output(*reasoning_ids, "<|im_end|></think>\n\nDone.")
    num_computed = server.wait_until_idle()["scheduler"]["computed_tokens"]
    completion = server.send_chat_request([user_message("Hi")])
    num_computed = server.wait_until_idle()["scheduler"]["computed_tokens"] - num_computed
    assert (
        completion.content
        and num_computed <= completion.prompt_tokens + completion.output_tokens + 1
    )
    server.script_output()
    messages = [user_message("Hi"), to_history_message(completion, "drop"), user_message("More")]
    follow_up = server.send_chat_request(messages)
    assert follow_up.cached_tokens == completion.prompt_tokens + completion.output_tokens
    server.assert_matches_cold_run(messages, follow_up)


def test_side_request_does_not_supersede_the_conversations_snapshot(serve, standin):
    first_server = serve(standin("qwen3_5_think"))
    messages = [system_message(generate_text(300)), user_message("Hi")]
    for question in ("More", "Write a title for this chat."):
        completion = first_server.send_chat_request(messages)
        messages += [to_history_message(completion, "drop"), user_message(question)]
        first_server.wait_until_idle()
    first_server.send_chat_request(messages)
    first_server.wait_until_idle()
    first_server.stop()
    server = serve(standin("qwen3_5_think"), data_dir=first_server.data_dir)
    completion = server.send_chat_request([*messages[:-1], user_message("Go on")])
    assert completion.prompt_tokens - completion.cached_tokens < 15


@pytest.mark.parametrize("word_index", [1, 5, 150])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_output_before_a_stop_string_is_reused(serve, standin, word_index, batch_size):
    server = serve(standin(think=100, answer=200), prefill_ahead=False)
    messages = [user_message("Hi")]
    words = server.send_chat_request(messages).content.split(" ")
    server.http.delete("/api/cache")
    stop = " ".join(words[word_index : word_index + 3])[1:]  # starts inside a token
    first, *_ = server.send_together([messages] * batch_size, stop=stop)
    messages += [to_history_message(first, "drop"), user_message("More")]
    second = server.send_chat_request(messages)
    assert first.cache_report["stored"] == PROMPT_AND_OUTPUT
    assert second.prompt_tokens - second.cached_tokens < 15
    server.assert_matches_cold_run(messages, second)


@pytest.mark.parametrize(
    "build_messages",
    [
        lambda prefix, question: [system_message(prefix), user_message(question)],
        lambda prefix, question: [user_message(f"{prefix} {question}")],
    ],
)
def test_concurrent_cold_requests_compute_shared_prefix_once(server, build_messages):
    chats = [build_messages(generate_text(1500), f"Question {i}") for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        completions = list(pool.map(server.send_chat_request, chats))
    num_prefilled_tokens = sum(c.prompt_tokens - c.cached_tokens for c in completions)
    assert num_prefilled_tokens < completions[0].prompt_tokens + 8 * 45


def test_single_turn_requests_do_not_evict_a_conversation(serve):
    server = serve(ram_cache=2**21, disk_cache=0)

    def send_single_turn_requests():
        for index in range(8):
            seed = f"side {index} {server.wait_until_idle()['requests']}"
            server.send_chat_request([user_message(generate_text(300, seed))], max_tokens=2)

    pauses = iter([server.wait_until_idle, send_single_turn_requests])
    completions = server.run_conversation(0, "echo", pause=lambda: next(pauses)())
    assert completions[-1].num_recomputed_tokens == 0


def test_request_preempts_prefill_ahead_and_reuses_its_progress(serve, standin):
    server = serve(standin("qwen3_5_think", think=5, answer=400))
    chunks, unblocked = [], threading.Event()

    def block_second_chunk(scheduled):
        entry = scheduled[0]
        if server.scheduler.running[entry.request_id].spec.is_prefill_ahead:
            chunks.append((entry.start, entry.start + entry.num_tokens))
            if len(chunks) == 2:
                unblocked.wait(30)

    server.record_steps(block_second_chunk)
    messages = [user_message("Hi")]
    first = server.send_chat_request(messages)
    messages += [to_history_message(first, "drop"), user_message("More")]
    wait_until(lambda: len(chunks) == 2)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(server.send_chat_request, messages, max_tokens=4)
        wait_until(lambda: server.context.metrics.active_records)
        unblocked.set()
    assert all(end - start <= TokenBudget.prefill_ahead for start, end in chunks)
    assert future.result().cached_tokens == chunks[1][1]
    server.assert_matches_cold_run(messages, future.result())


@pytest.mark.parametrize("has_disk", [False, True])
def test_prefill_ahead_does_not_evict_active_entries(serve, standin, has_disk):
    model_directory = standin("qwen3_5_think", think=5, answer=400)
    messages = [user_message(generate_text(300))]
    reference_server = serve(model_directory, prefill_ahead=False)
    reference_server.send_chat_request(messages)
    reference_server.wait_until_idle()
    expected_index = reference_server.cache.ram
    capacity = expected_index.num_bytes + 10_000
    server = serve(model_directory, ram_cache=capacity, disk_cache=capacity * has_disk)
    server.send_chat_request(messages)
    assert server.wait_until_idle()["prefill_ahead"]["tokens"] > 400
    assert server.cache.ram.sizes == expected_index.sizes


def test_nothing_is_cached_when_both_tiers_are_disabled(serve):
    server = serve(ram_cache=0, disk_cache=0)
    completions = server.run_conversation(0, "echo", turns=2)
    assert [completion.cached_tokens for completion in completions] == [0, 0]
