"""`omlx-lite bench`."""

import json
import time

import pytest
from markdown_it import MarkdownIt

from omlx_lite.cli.bench import flags
from omlx_lite.cli.bench.profile import ModelProfile, measure_profile
from omlx_lite.cli.bench.report import format_report
from omlx_lite.cli.bench.server import SPECULATION_ENTRIES, STORE_ENTRIES, BenchServer
from omlx_lite.config import ModelConfig
from tests.executables import ScratchHome


def test_storing_reasoning_beats_not_storing_it(tmp_path, standin):
    home = ScratchHome(tmp_path)
    arguments = [
        "bench",
        standin(arch="dense", think=6, answer=2, context=1024),
        "--json",
        "--runs",
        1,
    ]
    process = home.run_cli(*arguments, OMLX_LITE_DATA_DIR=str(tmp_path / "data"))
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    rows = {tuple(row[name] for name in flags.Case._fields): row for row in results["flags"]}
    assert len(rows) == 8
    for workload in flags.WORKLOADS:
        on, off = rows[workload, True, True], rows[workload, True, False]
        assert on["prompt_tokens"] == off["prompt_tokens"]
        assert on["cached_tokens"] > off["cached_tokens"] + 6  # the stand-in's reasoning
        assert on["prompt_tokens"] > rows[workload, False, True]["prompt_tokens"]
    assert [row["tokens_per_second"] > 0 for row in results["speed"]] == [True] * 6
    assert not any(row["draft_tokens"] for row in results["speed"] if not row["speculation"])
    assert "Cache settings" in process.stderr
    assert list(tmp_path.iterdir()) == [home.bin_directory]
    html = MarkdownIt().enable("table").render(format_report(results))
    assert html.count("<tr>") == (1 + 8) + (1 + 6)
    assert f"mlx-lm {results['versions']['mlx-lm']}" in html


def test_profile_detects_a_plain_model_and_the_deadline_ends_a_run(serve, standin, tmp_path):
    template_path = tmp_path / "plain.jinja"
    template_path.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
    )
    entry = ModelConfig(source=str(standin()), chat_template=str(template_path))
    names = [*SPECULATION_ENTRIES.values(), *STORE_ENTRIES.values()]
    server = BenchServer(serve(extra_models=dict.fromkeys(names, entry)).http)
    profile = measure_profile(server, server.open_models())
    assert not profile.has_reasoning and flags.list_workloads(profile) == ["chat"]
    server.deadline = time.monotonic() + 0.2
    size = flags.ConversationSize(system_words=20_000)
    assert flags.measure_requests(server, profile, size, max_runs=1) == []
    assert time.monotonic() < server.deadline + 2


@pytest.mark.parametrize(("prefill_rate", "decode_rate"), [(100, 8), (250, 25), (1000, 100)])
def test_conversations_are_sized_to_the_time_limit(prefill_rate, decode_rate):
    profile = ModelProfile(32768, prefill_rate, decode_rate, 1.5, True, 300)
    size = flags.choose_size(profile, seconds=180)
    num_replies = len(flags.FLAG_COMBINATIONS) * sum(map(len, flags.WORKLOADS.values()))
    assert 18 < num_replies * size.thinking_budget / decode_rate < 180 * 0.7
