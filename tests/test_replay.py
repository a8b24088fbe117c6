import stat
import time

import pytest

from benchmarks.conversation import TOOLS, to_history_message
from omlx_lite.config import ModelConfig
from omlx_lite.errors import SetupError
from omlx_lite.storage.database import Database, count_turns
from omlx_lite.storage.turn_store import TurnRecord, TurnStore
from tests.harness import (
    assistant_message,
    generate_text,
    system_message,
    tool_message,
    user_message,
    wait_until,
)

ROUTE = "/api/cache/reasoning"
NON_ECHO_MODES = ["inline", "drop", "rewrite", "plain"]
MESSAGES = [system_message("Rules."), user_message("Pick a fruit.")]
FOLLOW_UP = [*MESSAGES, assistant_message("Pear."), user_message("Why?")]


def generate_turn(server, reasoning, content, messages=MESSAGES, **options):
    server.script_output(f"{reasoning}\n</think>\n\n{content}")
    return server.send_chat_request(messages, **options)


@pytest.mark.parametrize("template", ["qwen3_8", "qwen3_5_think", "qwen3"])
def test_every_history_mode_matches_echo_prompt_and_output(serve, standin, template):
    server = serve(standin(template))

    def collect_transcript(history_mode):
        completions = server.run_conversation(2, history_mode, turns=2)
        return [(completion.prompt_tokens, completion.output) for completion in completions]

    expected = collect_transcript("echo")
    for history_mode in NON_ECHO_MODES:
        server.http.delete("/api/cache")
        assert collect_transcript(history_mode) == expected


def test_exact_token_ids_are_replayed_for_mixed_history_modes(server):
    reasoning_ids, content_ids = map(server.encode_bytewise, ("Pear or fig.", "Pear, żółw."))
    server.script_output(*reasoning_ids, "</think>", *content_ids)
    completions, messages = [], list(MESSAGES)
    for _ in range(3):
        completions.append(server.send_chat_request(messages))
        messages += [to_history_message(completions[-1], "echo"), user_message("Why?")]
    expected = server.tokenize_chat(messages)
    prompt = server.render_prompt(messages)
    assert prompt.count("<think>\nPear or fig.</think>Pear, żółw.<|im_end|>") == 3
    _, second, third = completions
    assert third.cached_tokens == second.prompt_tokens + second.output_tokens
    for mode_offset in range(4):
        for turn, completion in enumerate(completions):
            history_mode = NON_ECHO_MODES[(turn + mode_offset) % 4]
            messages[2 + 2 * turn] = to_history_message(completion, history_mode)
        assert server.tokenize_chat(messages) == expected


def test_replay_ignores_surrounding_whitespace_and_skips_edited_turns(server):
    generate_turn(server, "Pear or fig.", "Pear.")

    def render_prompt(question, content, **fields):
        turn = [user_message(question), assistant_message(content, **fields)]
        return server.render_prompt([MESSAGES[0], *turn, user_message("Why?")])

    expected = render_prompt("Pick a fruit.", "Pear.")
    assert "fig" in expected
    assert render_prompt(" Pick a fruit.\n", "\n\nPear. ") == expected
    assert "fig" not in render_prompt("Pick a fruit.", "Plum.")
    assert "fig" not in render_prompt("Pick a tree.", "Pear.")
    prompt = render_prompt("Pick a fruit.", "Pear.", reasoning_content="My own.")
    assert "My own." in prompt and "fig" not in prompt


def test_regenerated_branches_replay_their_own_reasoning(server):
    def build_branch(*messages):
        return [*MESSAGES, assistant_message("Pear."), *messages]

    generate_turn(server, "First thought.", "Pear.")
    generate_turn(server, "Later.", "Sweet.", build_branch(user_message("Why?")))
    generate_turn(server, "Second thought.", "Pear.")
    generate_turn(server, "Third thought.", "Fig.")
    messages = build_branch(user_message("Why?"), assistant_message("Sweet."), user_message("Go"))
    assert "First thought." in server.render_prompt(messages)
    # The turn that followed the first branch is not in this request, so the newest is used.
    assert "Second thought." in server.render_prompt(build_branch(user_message("Why?")))
    assert "Second thought." in server.render_prompt(build_branch(user_message("When?")))
    messages = [*MESSAGES, assistant_message("Fig."), user_message("Why?")]
    assert "Third thought." in server.render_prompt(messages)


def test_tool_call_is_matched_by_id_and_rendered_verbatim(server):
    messages = [user_message("Read. USETOOL")]
    completion = server.send_chat_request(messages, tools=TOOLS)
    turn = to_history_message(completion, "drop")
    function = turn["tool_calls"][0]["function"]
    function["arguments"] = '{"limit":7.0,"path":"notes.txt"}'
    messages += [turn, tool_message(completion)]
    prompt = server.render_prompt([system_message("A new day."), *messages])
    assert completion.reasoning in prompt
    assert prompt.index("<parameter=path>") < prompt.index("<parameter=limit>\n7\n")
    function["arguments"] = '{"path": "other.txt"}'
    assert completion.reasoning not in server.render_prompt(messages)


def test_template_strips_replayed_reasoning_from_earlier_turns(serve, standin):
    server, messages = serve(standin("qwen3_5_think")), [user_message("Read. USETOOL")]
    completion = server.send_chat_request(messages, tools=TOOLS)
    messages += [to_history_message(completion, "drop"), tool_message(completion)]
    assert completion.reasoning in server.render_prompt(messages)
    assert completion.reasoning not in server.render_prompt([*messages, user_message("Thanks")])


def test_another_model_gets_reasoning_by_call_id_but_not_by_content(serve, standin):
    server = serve(extra_models={"other": ModelConfig(source=str(standin("qwen3_6")))})
    call = server.send_chat_request(messages := [user_message("Read. USETOOL")], tools=TOOLS)
    messages += [to_history_message(call, "drop"), tool_message(call)]
    assert call.reasoning in server.render_prompt(messages, model="other")
    generate_turn(server, "Pear or fig.", "Pear.")
    assert "fig" in server.render_prompt(FOLLOW_UP)
    assert "fig" not in server.render_prompt(FOLLOW_UP, model="other")


def test_content_match_requires_the_thinking_switch_and_prefers_the_tools(server):
    generate_turn(server, "With tools.", "Pear.", tools=TOOLS)
    assert "With tools." in server.render_prompt(FOLLOW_UP)
    assert "With tools." not in server.render_prompt(FOLLOW_UP, reasoning_effort="none")
    generate_turn(server, "Without tools.", "Pear.")
    server.script_output("Pear.")
    server.send_chat_request(MESSAGES, tools=TOOLS, reasoning_effort="none")
    assert "With tools." in server.render_prompt(FOLLOW_UP, tools=TOOLS)
    assert "Without tools." in server.render_prompt(FOLLOW_UP)


def test_previous_response_id_names_its_turn_exactly(server):
    def create_response(**fields):
        return server.http.post("/v1/responses", json={"input": "Hi"} | fields).json()

    server.script_output(*server.encode_bytewise("Pear."))
    first = create_response(reasoning={"effort": "none"})
    server.script_output("Another chat's reasoning.\n</think>\n\nPear.")
    create_response()
    follow_up = create_response(previous_response_id=first["id"])
    assert follow_up["cache_report"]["replayed"] == 0


def test_replay_leaves_max_tokens_and_omits_old_reasoning_in_large_steps(serve, standin):
    server, messages, completions = serve(standin(think=200, context=2100)), [], []
    for turn in range(16):
        messages.append(user_message(f"Question {turn}"))
        completions.append(server.send_chat_request(messages, max_tokens=700))
        messages.append(to_history_message(completions[-1], "drop"))
    assert all(c.content and c.prompt_tokens + 700 <= 2100 for c in completions)
    assert all(completion.cache_report["replayed"] for completion in completions[1:])
    misses = [c.cache_report["miss"] for c in completions if c.cache_report["miss"]]
    assert 0 < len(misses) <= 4 and all("max_tokens" in miss["cause"] for miss in misses)
    prompt = server.render_prompt([*messages, user_message("More")], max_tokens=700)
    assert completions[-1].reasoning in prompt and completions[0].reasoning not in prompt


def test_tool_call_id_in_request_replays_the_posted_entry(server):
    call = {"id": "matched", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *MESSAGES,
        assistant_message("One.", tool_calls=[call]),
        user_message("A"),
        assistant_message("Two."),
        user_message("B"),
    ]
    entries = {
        "matched": "For the call.",
        "unmatched": "For the last.",
        "low": {"effort": "low", "summary": "auto"},
    }
    for call_id, reasoning in [("unmatched", "Replaced."), *entries.items()]:
        body = {"toolCallId": call_id, "reasoning": reasoning}
        assert server.http.post(ROUTE, json=body).is_success

    def render_prompt(call_id):
        return server.render_prompt(messages, reasoning={"toolCallId": call_id})

    assert render_prompt("matched").count("For the call.") == 1
    assert "For the call.\n</think>\n\nOne." in render_prompt("matched")
    assert "For the last.\n</think>\n\nTwo." in render_prompt("unmatched")
    assert render_prompt("low") == server.render_prompt(messages, reasoning_effort="low")
    assert render_prompt("unknown") == server.render_prompt(messages) != render_prompt("low")


def test_replay_does_not_cause_context_overflow(serve, standin):
    server = serve(standin(think=200, context=400))
    completion = server.send_chat_request(MESSAGES)
    messages = [*MESSAGES, to_history_message(completion, "drop"), user_message(generate_text(90))]
    echo_messages = [*MESSAGES, to_history_message(completion, "echo"), messages[-1]]
    assert server.post_chat(echo_messages).status_code == 400
    assert server.send_chat_request(messages, max_tokens=5).cache_report["replayed"] == 0


def test_reasoning_routes_list_get_and_delete_entries(server):
    completions = server.run_conversation(1, "drop", turns=1)
    call_id = completions[0].tool_calls[0]["id"]
    listing = server.http.get(ROUTE).json()
    stats = listing["stats"]
    assert (stats["reasoningReplays"], stats["reasoningReplayRate"], stats["entries"]) == (1, 50, 2)
    assert stats["tokensRestored"] > 24
    assert stats["byModel"]["qwen"]["sizeBytes"] == stats["sizeBytes"]
    expected_reasoning = [completion.reasoning for completion in completions[::-1]]
    assert [entry["reasoning"] for entry in listing["entries"]] == expected_reasoning
    page = server.http.get(ROUTE, params={"limit": 1, "offset": 1}).json()
    assert page["entries"][0]["toolCallId"] == call_id
    assert server.http.get(ROUTE, params={"model": "other"}).json()["entries"] == []
    assert server.http.get(ROUTE, params={"limit": "many"}).status_code == 400
    assert server.http.post(ROUTE, json={"toolCallId": "x"}).json()["error"]["param"] == "reasoning"
    assert server.http.get(f"{ROUTE}/{call_id}").json()["calls"][0]["name"] == "read_file"
    assert [server.http.delete(f"{ROUTE}/{call_id}").status_code for _ in range(2)] == [200, 404]
    assert server.http.get(f"{ROUTE}/{call_id}").status_code == 404
    server.http.delete(ROUTE)
    assert server.http.get(ROUTE).json()["entries"] == []
    database_bytes = b"".join(file.read_bytes() for file in server.data_dir.glob("reasoning.db*"))
    assert not any(completion.reasoning.encode() in database_bytes for completion in completions)


def test_access_extends_ttl_and_expired_entries_are_purged(serve, monkeypatch):
    server, real_time, clock_offset = serve(reasoning_ttl=100), time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real_time() + clock_offset[0])
    generate_turn(server, "Pear or fig.", "Pear.")
    messages, replayed = [*MESSAGES, assistant_message("Pear."), user_message("Why?")], []
    for clock_offset[0] in (60, 120, 180, 300):
        replayed.append("fig" in server.render_prompt(messages))
    assert replayed == [True, True, True, False]
    monkeypatch.undo()
    short_ttl_server = serve(reasoning_ttl=0.3)
    short_ttl_server.send_chat_request(MESSAGES)
    with short_ttl_server.context.database.open_transaction() as connection:
        assert connection.execute("SELECT seq FROM sqlite_sequence").fetchone() == (1,)
    wait_until(lambda: not count_turns(short_ttl_server.data_dir / "reasoning.db"))


def test_nothing_is_recorded_when_replay_is_disabled(serve):
    server = serve(replay_reasoning=False)
    completions = server.run_conversation(0, "drop")
    assert server.http.get(ROUTE).json()["stats"]["entries"] == 0
    # Prefill-ahead detects the client's history mode.
    assert [completion.num_recomputed_tokens for completion in completions[1:]] == [0, 0]


def test_database_error_does_not_fail_requests(server):
    server.context.database.close()
    server.context.database.path.write_text("not a database" * 100)
    assert all(completion.content for completion in server.run_conversation(0, "drop", turns=2))


def test_database_file_is_private_versioned_and_size_limited(tmp_path):
    path = tmp_path / "reasoning.db"
    database = Database(path, 100, max_bytes=2**20)
    records = TurnStore(database)
    for index in range(300):
        records.add_record(TurnRecord(reasoning="x" * 10_000, public_id=str(index)))
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    database.purge_rows()
    assert 2**19 < database.get_used_bytes() <= 2**20
    assert records.find_record("299") and not records.find_record("0")
    with database.open_transaction() as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert connection.execute("PRAGMA user_version").fetchone() == (3,)
        connection.execute("PRAGMA user_version = 4")
    with pytest.raises(SetupError, match="newer"):
        Database(path, 100)


def test_corrupt_database_is_renamed_and_recreated(tmp_path):
    (tmp_path / "reasoning.db").write_text("not a database" * 100)
    records = TurnStore(Database(tmp_path / "reasoning.db", 100))
    records.add_record(TurnRecord(reasoning="fine", public_id="a"))
    assert records.find_record("a").reasoning == "fine"
    assert (tmp_path / "reasoning.db.damaged").read_text().startswith("not a")
