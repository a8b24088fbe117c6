"""Running each part of the benchmark within its share of the time limit."""

import sys
import time
from dataclasses import asdict

from omlx_lite.cli.bench import flags, report, speed
from omlx_lite.cli.bench.profile import ModelProfile, measure_profile
from omlx_lite.cli.bench.server import start_bench_server
from omlx_lite.cli.local_models import estimate_default_budget
from omlx_lite.config import Config
from omlx_lite.errors import SetupError
from omlx_lite.serving.model_catalog import download_model
from omlx_lite.types import Json

SPEED_TIME_SHARE = 0.25


def run_benchmark(config: Config, memory: int | None, seconds: float, max_runs: int) -> Json:
    """Return what `bench --json` prints. `seconds` counts from when the model has loaded."""
    model = config.models[config.default]
    download_model(config.default, model, memory or estimate_default_budget())
    print(f"Loading {config.default}", file=sys.stderr)
    with start_bench_server(model, memory) as server:
        max_model_len = server.open_models()
        server.deadline = end_time = time.monotonic() + seconds
        try:
            profile = measure_profile(server, max_model_len)
        except TimeoutError:
            raise SetupError("Two short requests exceeded --time-limit. Raise it.") from None
        speed_seconds = SPEED_TIME_SHARE * (end_time - time.monotonic())
        server.deadline -= speed_seconds
        # Without reasoning the settings are equivalent, which a short run shows.
        flag_seconds = (
            server.deadline - time.monotonic() if profile.has_reasoning else speed_seconds
        )
        size = flags.choose_size(profile, flag_seconds)
        flag_runs = max_runs if profile.has_reasoning else 1
        flag_rows = flags.summarize_requests(
            flags.measure_requests(server, profile, size, flag_runs)
        )
        server.deadline = end_time
        speed_rows = speed.measure_speed(server, profile, speed_seconds, max_runs)
    return {
        "model": config.default,
        "source": model.source,
        "machine": report.describe_machine(),
        "versions": report.list_versions(),
        "conversation": asdict(size),
        "flags": flag_rows,
        "speed": speed_rows,
        "notes": _list_notes(profile, size, flag_rows, speed_rows),
    }


def _list_notes(
    profile: ModelProfile,
    size: flags.ConversationSize,
    flag_rows: list[Json],
    speed_rows: list[Json],
) -> list[str]:
    notes = [
        f"Each reply could reason for {size.thinking_budget} tokens. "
        "The gain from `cache_reasoning_output` grows with longer reasoning."
        if profile.has_reasoning
        else "This model does not reason, so neither cache setting has any effect on it."
    ]
    if profile.num_tool_tokens is None:
        notes.append("Its chat template has no tools, so there is no tool loop.")
    num_cases = len(flags.list_workloads(profile)) * len(flags.FLAG_COMBINATIONS) + len(speed.CASES)
    if num_missing := num_cases - len(flag_rows) - len(speed_rows):
        notes.append(f"{num_missing} of {num_cases} rows did not finish. Raise --time-limit.")
    return notes
