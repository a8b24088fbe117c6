"""The durations of decode steps, measured on this device while it serves requests."""

from collections import deque
from collections.abc import Hashable, Sequence
from statistics import median_low
from typing import NamedTuple

# The first pass of a shape compiles kernels, so the lower of two samples is the first estimate.
MIN_SAMPLES, MAX_SAMPLES = 2, 7
MAX_AGE_STEPS = 2000  # an unused shape is measured again, in case the device was busy
MIN_COST_PER_TOKEN = 0.01  # of a plain step


class StepShape(NamedTuple):
    batch: Hashable  # equal for batches that cost about the same
    width: int = 0  # draft tokens for each request
    uses_head: bool = False


class StepCosts:
    def __init__(self) -> None:
        self._samples: dict[StepShape, deque[float]] = {}
        self._medians: dict[StepShape, tuple[float, int]] = {}  # with the last sample's step
        self._num_steps = 0

    def record_step(self, shape: StepShape, seconds: float) -> None:
        self._num_steps += 1
        samples = self._samples.setdefault(shape, deque(maxlen=MAX_SAMPLES))
        if shape in self._medians and self.get_seconds(shape) is None:
            del self._medians[shape]
            samples.clear()
        samples.append(seconds)
        if len(samples) >= MIN_SAMPLES:
            self._medians[shape] = median_low(samples), self._num_steps

    def get_seconds(self, shape: StepShape) -> float | None:
        seconds, last_step = self._medians.get(shape, (None, 0))
        return seconds if self._num_steps - last_step <= MAX_AGE_STEPS else None

    def estimate_costs(
        self, batch: Hashable, widths: Sequence[int], uses_head: bool
    ) -> dict[int, float]:
        """Return the cost of each candidate width, in plain steps. `widths` is ascending.

        Only the narrowest unmeasured width is a candidate. Its estimate is optimistic, so that
        it is tried if it could be faster.
        """
        costs: dict[int, float] = {}
        last_width, last_cost, slope = 0, 1.0, 0.0
        if plain_seconds := self.get_seconds(StepShape(batch)):
            has_estimate = False
            for width in widths:
                if seconds := self.get_seconds(StepShape(batch, width, uses_head)):
                    costs[width] = seconds / plain_seconds
                    slope = (costs[width] - last_cost) / (width - last_width)
                    last_width, last_cost = width, costs[width]
                elif not has_estimate:
                    # Past the first step, which may change kernels, a head's cost grows linearly.
                    is_linear = uses_head and len(costs) > 1
                    token_cost = max(slope if is_linear else slope / 2, MIN_COST_PER_TOKEN)
                    costs[width], has_estimate = last_cost + token_cost * (width - last_width), True
        return {width: max(cost, 1 + MIN_COST_PER_TOKEN * width) for width, cost in costs.items()}
