"""Repeating a set of measurements for as long as the time limit allows."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tqdm import tqdm

from omlx_lite.cli.bench.server import BenchServer

Case = TypeVar("Case")
Result = TypeVar("Result")

# The share of a time limit that a workload is sized to fill, since its speed is an estimate.
TIME_MARGIN = 0.7


def repeat_cases(
    server: BenchServer,
    title: str,
    cases: Sequence[Case],
    measure: Callable[[Case], Result],
    max_runs: int,
) -> dict[Case, list[Result]]:
    """Alternate the cases, so that a drift in speed affects all. Omit those that time out."""
    results: dict[Case, list[Result]] = {}
    with tqdm(desc=title, total=len(cases) * max_runs, unit="run") as progress:
        try:
            for _ in range(max_runs):
                start_time = time.monotonic()
                for case in cases:
                    result = measure(case)
                    results.setdefault(case, []).append(result)
                    progress.update()
                if time.monotonic() - start_time > server.deadline - time.monotonic():
                    break
        except TimeoutError:
            pass
        progress.total = progress.n
    return results
