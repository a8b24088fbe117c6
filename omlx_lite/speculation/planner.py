"""Choosing the draft width that gives a batch the most tokens per second.

The requests of a batch share one width, so that they stay in one stack and one attention call.
"""

from collections.abc import Hashable, Sequence
from operator import itemgetter

from omlx_lite.speculation.proposer import MAX_HEAD_TOKENS, Proposal
from omlx_lite.speculation.step_costs import StepCosts, StepShape

LOOKUP_WIDTHS = (1, 3, 7, 15, 31, 63)
HEAD_WIDTHS = tuple(range(1, MAX_HEAD_TOKENS + 1))
MAX_VERIFIED_TOKENS = 128  # in one step: each takes a row of logits, several times over
# A draft ends the overlap of host and device, which also delays the steps around it.
MIN_SPEEDUP = 1.03


def get_max_width(num_requests: int) -> int:
    return min(MAX_VERIFIED_TOKENS // max(num_requests, 1) - 1, LOOKUP_WIDTHS[-1])


def choose_shape(
    costs: StepCosts, batch: Hashable, proposals: Sequence[Sequence[Proposal]]
) -> StepShape:
    """`proposals` has those of each request in the batch."""
    candidates, max_width = [(MIN_SPEEDUP, StepShape(batch))], get_max_width(len(proposals))
    for uses_head in {p.source == "head" for options in proposals for p in options}:
        widths = [w for w in (HEAD_WIDTHS if uses_head else LOOKUP_WIDTHS) if w <= max_width]
        for width, cost in costs.estimate_costs(batch, widths, uses_head).items():
            chosen = (choose_proposal(options, width, uses_head) for options in proposals)
            num_accepted = sum(p.get_expected_count(width) for p in chosen if p)
            speedup = (1 + num_accepted / len(proposals)) / cost
            candidates.append((speedup, StepShape(batch, width, uses_head)))
    return max(candidates, key=itemgetter(0))[1]


def choose_proposal(proposals: Sequence[Proposal], width: int, uses_head: bool) -> Proposal | None:
    usable = (proposal for proposal in proposals if uses_head or proposal.source != "head")
    return max(usable, key=lambda proposal: proposal.get_expected_count(width), default=None)
