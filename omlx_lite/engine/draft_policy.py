"""Which decoding requests verify a draft in the next step, from which source, and how long."""

from collections.abc import Sequence
from typing import NamedTuple

from omlx_lite.engine.request import Request
from omlx_lite.speculation.planner import choose_proposal, choose_shape, get_max_width
from omlx_lite.speculation.proposer import Proposal
from omlx_lite.speculation.step_costs import StepCosts, StepShape

# A stop string is detected a step or two late, and a checkpoint must still precede it.
MAX_DRAFT_TOKENS_WITH_STOP_STRINGS = 15
MIN_CONTEXT_BUCKET = 2048  # below this, attention costs little
MIN_FIXED_DRAFT_GAIN = 0.5  # in expected tokens, for a source other than the head


class Draft(NamedTuple):
    width: int = 0
    proposal: Proposal | None = None  # None: padding, which keeps the request in its batch


class DraftPolicy:
    def __init__(self) -> None:
        self.costs = StepCosts()

    def plan_drafts(self, requests: Sequence[Request]) -> tuple[StepShape, list[Draft]]:
        """With a token in flight, the result shows only whether to wait for it."""
        proposals = [_list_proposals(r, get_max_width(len(requests))) for r in requests]
        adaptive_proposals = [
            options if request.spec.num_draft_tokens is None else []
            for request, options in zip(requests, proposals, strict=True)
        ]
        shape = choose_shape(self.costs, get_plain_shape(requests).batch, adaptive_proposals)
        return shape, [_choose_draft(r, p, shape) for r, p in zip(requests, proposals, strict=True)]


def get_plain_shape(requests: Sequence[Request]) -> StepShape:
    num_tokens = max(sum(request.num_tokens for request in requests), MIN_CONTEXT_BUCKET)
    models = frozenset(request.model.root_hash for request in requests)
    return StepShape(batch=(models, len(requests), num_tokens.bit_length()))


def _clamp_width(request: Request, width: int) -> int:
    spec = request.spec
    max_width = min(
        width if spec.num_draft_tokens is None else spec.num_draft_tokens,
        MAX_DRAFT_TOKENS_WITH_STOP_STRINGS if spec.may_stop_early else width,
        request.max_total_tokens - request.num_tokens - 1,
        request.model.max_rollback_tokens - 1,
    )
    return max(min(width, max_width), 0)


def _list_proposals(request: Request, max_width: int) -> list[Proposal]:
    if not (max_width := _clamp_width(request, max_width)):
        return []
    forced_ids = request.grammar.compute_forced_tokens(request.token_ids) if request.grammar else []
    forced_ids = forced_ids[request.num_inflight_tokens :]
    return request.proposer.list_proposals(request.token_ids, forced_ids, max_width)


def _choose_draft(request: Request, proposals: list[Proposal], shape: StepShape) -> Draft:
    if request.spec.num_draft_tokens is None:
        width = _clamp_width(request, shape.width)
        return Draft(width, choose_proposal(proposals, width, shape.uses_head) if width else None)
    proposal = choose_proposal(proposals, request.spec.num_draft_tokens, uses_head=True)
    if proposal and (
        proposal.source == "head" or proposal.expected_counts[-1] >= MIN_FIXED_DRAFT_GAIN
    ):
        return Draft(proposal.num_tokens, proposal)
    return Draft()
