"""Two ranks on loopback, beside mlx_lm.server on two ranks."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

from benchmarks.comparison import TURN_DELAY_SECONDS
from benchmarks.conversation import format_scenario, run_conversation
from benchmarks.decoding import get_decode_rate
from benchmarks.rank_group import launch_two_ranks
from benchmarks.report import Json
from benchmarks.standin import StandinConfig, build_standin

ENV = {"OPENBLAS_NUM_THREADS": "1", "LD_PRELOAD": "libopenblas.so.0", "HF_HUB_OFFLINE": "1"}
SCENARIOS = ((0, "echo"), (0, "drop"), (2, "drop"))


def measure_two_ranks(directory: Path) -> Iterator[Json]:
    """The servers run one after the other, because mlx_lm.server's ranks poll while idle."""
    model = build_standin(directory / "model", StandinConfig(layers=8))
    commands = {
        "omlx-lite": [sys.executable, "-m", "omlx_lite", "serve", model, "--data-dir", "data"],
        "mlx_lm.server": [sys.executable, "-m", "mlx_lm", "server", "--model", model],
    }
    rates, ttfts = defaultdict(list), defaultdict(list)
    for num_tool_calls, history_mode in SCENARIOS:
        for name, command in commands.items():
            with launch_two_ranks(command, directory / name, ENV) as (server, _):
                first, *later = run_conversation(
                    server.client,
                    model,
                    num_tool_calls,
                    history_mode,
                    seed=history_mode,
                    pause=lambda: time.sleep(TURN_DELAY_SECONDS),
                    turns=1 if num_tool_calls else 3,
                    model=str(model),
                )
            rates[name].append(get_decode_rate(first))  # later replies repeat, which helps drafts
            ttfts[name].append(1000 * mean(completion.ttft for completion in later))
    ours, theirs = (median(rates[name]) for name in commands)
    yield {
        "work": "decoding, tokens/s",
        "omlx-lite": ours,
        "mlx_lm.server": theirs,
        "ratio": ours / theirs,
    }
    for (num_tool_calls, history_mode), ours, theirs in zip(
        SCENARIOS, *ttfts.values(), strict=True
    ):
        work = f"later TTFT, ms: {format_scenario(num_tool_calls, history_mode)}"
        yield {"work": work, "omlx-lite": ours, "mlx_lm.server": theirs, "ratio": theirs / ours}
