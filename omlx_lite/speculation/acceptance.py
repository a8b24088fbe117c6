"""Estimating the probability that a draft token is accepted."""

PRIOR_WEIGHT = 2
# Each trial discounts the earlier ones, because acceptance changes with the text.
TRIAL_DECAY = 0.98
# Without trials the estimate returns to the prior, so a rejected source is tried again.
IDLE_DECAY = 0.995


class AcceptanceRate:
    def __init__(self, prior: float) -> None:
        self._prior, self._num_accepted, self._num_trials = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._num_accepted + PRIOR_WEIGHT * self._prior) / (self._num_trials + PRIOR_WEIGHT)

    def record_draft(self, num_drafted: int, num_accepted: int) -> None:
        """The tokens after the first rejected one are no trials."""
        num_trials = min(num_drafted, num_accepted + 1)
        decay = TRIAL_DECAY**num_trials if num_trials else IDLE_DECAY
        self._num_accepted = self._num_accepted * decay + num_accepted
        self._num_trials = self._num_trials * decay + num_trials
