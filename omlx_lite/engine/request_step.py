"""One request's part of a step: advancing it when scheduled, and applying the result."""

from collections.abc import Iterator

from omlx_lite.engine.commands import DraftResult, EngineEvent, Paused, PromptLogprobs, Token
from omlx_lite.engine.draft_policy import Draft
from omlx_lite.engine.request import Request
from omlx_lite.engine.step import ScheduledRequest
from omlx_lite.types import Logprob

# A stop string is detected a few tokens late, so such requests keep checkpoints to return to.
CHECKPOINT_INTERVAL = 32


def schedule_tokens(request: Request, num_tokens: int, draft: Draft) -> ScheduledRequest:
    start, end = request.num_computed_tokens, request.num_computed_tokens + num_tokens
    if request.is_decoding:
        offsets = [o for o in request.checkpoint_offsets if o >= request.num_prompt_tokens]
        is_due = not offsets or start >= offsets[-1] + CHECKPOINT_INTERVAL
        offsets = [*offsets[-1:], start] if request.spec.may_stop_early and is_due else offsets
    else:
        offsets = sorted(o for o in request.snapshot_offsets if start < o <= end)
        request.unstored_offsets = list(offsets)
    request.checkpoint_offsets = offsets if request.model.requires_snapshot else []
    request.num_computed_tokens = end
    can_replay = num_tokens + draft.width <= request.model.max_rollback_tokens
    request.min_rollback_offset = start if can_replay else end
    is_sampled = end == request.num_tokens and not request.is_store_only
    request.num_inflight_tokens += is_sampled
    return ScheduledRequest(
        request.id,
        start,
        num_tokens,
        is_sampled,
        request.checkpoint_offsets,
        request.needs_prompt_logprobs,
        draft.width,
        draft.proposal.source if draft.proposal else None,
        draft.proposal.token_ids[: draft.width] if draft.proposal else (),
    )


def append_prompt_logprobs(
    request: Request, entry: ScheduledRequest, logprobs: list[Logprob]
) -> Iterator[EngineEvent]:
    # After a preemption, the first of them may have been sent already.
    if logprobs := logprobs[request.num_prompt_logprobs_sent - entry.start :]:
        request.num_prompt_logprobs_sent += len(logprobs)
        yield PromptLogprobs(logprobs)


def append_tokens(
    request: Request, entry: ScheduledRequest | None, tokens: list[Token]
) -> Iterator[EngineEvent]:
    """`entry` is from the last step, which is the tokens' own if it has a draft."""
    if tokens:
        if (
            len(request.token_ids) > request.num_prompt_tokens
            and request.spec.num_draft_tokens != 0
        ):
            yield from _record_draft(request, entry, len(tokens) - 1)
        request.num_inflight_tokens -= 1
        request.num_computed_tokens += len(tokens) - 1
        request.token_ids += [token.id for token in tokens]
        yield from tokens
    is_stop = bool(tokens) and tokens[-1].id in request.spec.stop_token_ids
    if is_stop or not (request.is_paused or request.is_store_only or request.has_tokens_left):
        request.is_paused, request.num_inflight_tokens = True, 0
        yield Paused("stop" if is_stop else "length")


def _record_draft(
    request: Request, entry: ScheduledRequest | None, num_accepted: int
) -> Iterator[DraftResult]:
    if entry and entry.draft_source:
        num_drafted = len(entry.draft_token_ids) or entry.num_draft_tokens  # without padding
        num_accepted = min(num_accepted, num_drafted)
        request.proposer.record_step(entry.draft_source, num_drafted, num_accepted)
        yield DraftResult(entry.draft_source, num_drafted, num_accepted)
    else:
        request.proposer.record_step(None, 0, 0)
