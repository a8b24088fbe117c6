"""One step of one model: the forward pass, sampling, and reading the result."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import mlx.core as mx
import numpy as np

from omlx_lite.engine.commands import Token
from omlx_lite.engine.step import ScheduledRequest
from omlx_lite.models.forward_batch import ForwardGroup, ModelAdapter
from omlx_lite.models.layer_cache import RecurrentCache
from omlx_lite.models.positions import (
    Positions,
    compute_position_grid,
    create_text_positions,
    get_text_position,
)
from omlx_lite.models.sharding import broadcast_array
from omlx_lite.types import Logprob
from omlx_lite.worker.drafter import MAX_PENDING_TOKENS, Drafter
from omlx_lite.worker.logits_processor import apply_bitmask
from omlx_lite.worker.request_state import RequestState
from omlx_lite.worker.sampler import LogprobArrays, SamplingRow, compute_logprobs, sample_tokens


@dataclass
class StepEntry:
    scheduled: ScheduledRequest
    state: RequestState
    logits_start: int = 0  # its first row in the step's logits
    sample_start: int | None = None  # its first row in the step's samples
    draft_ids: mx.array | None = None
    logprobs: LogprobArrays | None = None

    @property
    def num_tokens(self) -> int:
        return self.scheduled.num_tokens + self.scheduled.num_draft_tokens

    @property
    def num_samples(self) -> int:
        return self.scheduled.is_sampled + self.scheduled.num_draft_tokens

    @property
    def num_logits(self) -> int:
        return self.num_tokens if self.scheduled.has_prompt_logprobs else self.num_samples

    def read_draft_ids(self) -> list[int]:
        return [] if self.draft_ids is None else np.asarray(self.draft_ids).tolist()


class ModelStep:
    def __init__(self, model: ModelAdapter, entries: Sequence[StepEntry]) -> None:
        self.entries, self._model = entries, model
        self._logits = self._token_ids = mx.zeros(0, mx.uint32)

    def start_drafting(self, drafters: Mapping[RequestState, Drafter]) -> None:
        """The device drafts while the host builds the target's pass."""
        batches: defaultdict[object, list[StepEntry]] = defaultdict(list)
        for entry in self.entries:
            scheduled, drafter = entry.scheduled, drafters.get(entry.state)
            if drafter and scheduled.draft_source == "head":
                batches[
                    id(drafter.head), entry.state.request.model.kv_bits, scheduled.num_draft_tokens
                ].append(entry)
                continue
            if drafter:
                drafter.update_cache(entry.state, MAX_PENDING_TOKENS)
            elif draft_cache := entry.state.cache.draft:  # its head failed to load
                draft_cache.restart_at(draft_cache.offset)
            if num_drafts := scheduled.num_draft_tokens:
                padded_ids = [*scheduled.draft_token_ids, *[0] * num_drafts][:num_drafts]
                entry.draft_ids = mx.array(padded_ids, mx.uint32)
        for entries in batches.values():
            drafter, depth = drafters[entries[0].state], entries[0].scheduled.num_draft_tokens
            drafts = drafter.draft_tokens([entry.state for entry in entries], depth)
            for row, entry in enumerate(entries):
                entry.draft_ids = drafts[row]
            mx.async_eval([entry.draft_ids for entry in entries])

    def start_forward(self, previous_step: "ModelStep | None") -> None:
        """`previous_step` has the tokens that the device may still be sampling."""
        batches = self._group_entries()
        self.entries = [entry for entries in batches for entry in entries]
        starts = accumulate((entry.num_logits for entry in self.entries), initial=0)
        for entry, start in zip(self.entries, starts, strict=False):
            entry.logits_start = start
        groups = [_create_group(entries, previous_step) for entries in batches]
        outputs, logits_inputs = iter(self._model.compute_hidden_states(groups)), []
        for entries, group in zip(batches, groups, strict=True):
            if group.num_outputs:
                hidden, num_logits = next(outputs), entries[0].num_logits
                for row, entry in enumerate(entries):
                    if draft_cache := entry.state.cache.draft:
                        draft_cache.append_hidden_states(hidden, row)
                if num_logits:
                    hidden = hidden[:, -num_logits:] if num_logits < group.num_outputs else hidden
                    logits_inputs.append(hidden.flatten(0, 1))
        if logits_inputs:
            self._logits = self._model.compute_logits(_concatenate_rows(logits_inputs))
        # Evaluating all state in each step keeps the lazy graph from growing: on Metal each of
        # its nodes pins a buffer, and the number of buffers is limited.
        arrays = {id(a): a for entry in self.entries for a in entry.state.cache.get_arrays()}
        mx.async_eval(self._logits, list(arrays.values()))

    def read_prompt_logprobs(self) -> dict[int, list[Logprob]]:
        logprobs = {}
        for entry in self.entries:
            start, request = entry.scheduled.start, entry.state.request
            targets = list(request.prompt_token_ids[start + 1 : start + 1 + entry.num_tokens])
            if entry.scheduled.has_prompt_logprobs and targets:
                logits = self._logits[entry.logits_start : entry.logits_start + len(targets)]
                arrays = compute_logprobs(
                    logits, mx.array(targets), request.sampling_params.top_logprobs or 0
                )
                logprobs[request.id] = arrays.read_logprobs(targets)
        return logprobs

    def start_sampling(self, bitmasks: Mapping[int, bytes]) -> None:
        entries = [e for e in self.entries if e.scheduled.is_sampled and not e.state.has_stopped]
        if not entries:
            return
        rows: list[SamplingRow] = []
        for entry in entries:
            entry.sample_start, first_index = len(rows), entry.state.num_output_tokens
            params = entry.state.request.sampling_params
            rows += [SamplingRow(params, first_index + i) for i in range(entry.num_samples)]
        logits = self._logits
        if (
            bitmasks
            or len(rows) < len(logits)
            or any(e.state.logits_processor.is_active for e in entries)
        ):
            logits = _concatenate_rows([self._process_logits(entry, bitmasks) for entry in entries])
        self._token_ids = broadcast_array(sample_tokens(logits, rows))
        for entry in entries:
            # Logprobs are the model's own, before any penalty, bias or temperature.
            if (num_top := entry.state.request.sampling_params.top_logprobs) is not None:
                token_ids = self._token_ids[entry.sample_start :][: entry.num_samples]
                entry.logprobs = compute_logprobs(
                    self._get_sample_logits(entry), token_ids, num_top
                )
        mx.async_eval(
            self._token_ids, [tuple(entry.logprobs) for entry in entries if entry.logprobs]
        )

    def read_tokens(self) -> dict[int, list[Token]]:
        """Wait for the samples. A draft token counts only if the sample before it equals it."""
        if not self._token_ids.size:
            mx.eval([entry.state.cache.get_arrays() for entry in self.entries])
        sampled_ids, tokens = np.asarray(self._token_ids).tolist(), {}
        for entry in self.entries:
            if entry.sample_start is None:
                continue
            state, token_ids = entry.state, []
            samples = sampled_ids[entry.sample_start : entry.sample_start + entry.num_samples]
            for token_id, draft_id in zip(samples, [*entry.read_draft_ids(), None], strict=True):
                token_ids.append(token_id)
                state.has_stopped = token_id in state.request.stop_token_ids
                if state.has_stopped or token_id != draft_id:
                    break
            state.token_ids += token_ids
            if len(token_ids) < len(samples):
                state.cache.rollback_to(len(state.token_ids) - 1)
            logprobs = (
                entry.logprobs.read_logprobs(token_ids)
                if entry.logprobs
                else [None] * len(token_ids)
            )
            tokens[state.request.id] = list(map(Token, token_ids, logprobs))
        return tokens

    def get_sampled_ids(self, states: Sequence[RequestState]) -> mx.array:
        """Return the token that each request is sampling, without waiting for it."""
        starts = {entry.state: entry.sample_start for entry in self.entries}
        rows = [starts[state] for state in states]
        return (
            self._token_ids
            if rows == list(range(self._token_ids.size))
            else self._token_ids[mx.array(rows)]
        )

    def _group_entries(self) -> list[list[StepEntry]]:
        groups: defaultdict[object, list[StepEntry]] = defaultdict(list)
        for entry in self.entries:
            scheduled = entry.scheduled
            for cache in entry.state.cache.groups:
                if isinstance(cache, RecurrentCache):
                    cache.keep_checkpoints(scheduled.checkpoint_offsets)
            has_split = any(offset > scheduled.start for offset in scheduled.checkpoint_offsets)
            is_alone = has_split or entry.state.images.overlaps_tokens(
                scheduled.start, scheduled.end
            )
            shape = scheduled.num_tokens, scheduled.num_draft_tokens, entry.num_logits
            key = scheduled.request_id if is_alone else (shape, entry.state.request.model.kv_bits)
            groups[key].append(entry)
        return list(groups.values())

    def _get_sample_logits(self, entry: StepEntry) -> mx.array:
        if entry.num_samples == len(self._logits):
            return self._logits
        end = entry.logits_start + entry.num_logits
        return self._logits[end - entry.num_samples : end]

    def _process_logits(self, entry: StepEntry, bitmasks: Mapping[int, bytes]) -> mx.array:
        logits = self._get_sample_logits(entry)
        logits = entry.state.logits_processor.process_logits(logits, entry.draft_ids)
        bitmask = bitmasks.get(entry.scheduled.request_id)
        return apply_bitmask(logits, bitmask) if bitmask else logits


def _create_group(entries: Sequence[StepEntry], previous_step: ModelStep | None) -> ForwardGroup:
    first, caches = entries[0], [entry.state.cache for entry in entries]
    token_ids = _gather_input_ids(entries, previous_step)
    if draft_ids := [entry.draft_ids for entry in entries if entry.draft_ids is not None]:
        token_ids = mx.concatenate([token_ids, mx.stack(draft_ids)], axis=1)
    # An MTP head reads the hidden state of every position.
    num_outputs = first.num_tokens if any(cache.draft for cache in caches) else first.num_logits
    groups = [cache.groups for cache in caches]
    group = ForwardGroup(token_ids, groups, num_outputs, first.scheduled.checkpoint_offsets)
    return _add_images(group, entries) if any(e.state.images.spans for e in entries) else group


def _add_images(group: ForwardGroup, entries: Sequence[StepEntry]) -> ForwardGroup:
    state, start, end = entries[0].state, entries[0].scheduled.start, entries[0].scheduled.end
    if (tower := state.request.model.tower) and (runs := state.images.take_embeddings(start, end)):
        grid = compute_position_grid(state.images.spans, start, end)
        return replace(group, positions=Positions(0, grid, tower.mrope_sections), image_runs=runs)
    starts = [get_text_position(e.state.images.spans, e.scheduled.start) for e in entries]
    return replace(group, positions=create_text_positions(starts))


def _gather_input_ids(entries: Sequence[StepEntry], previous_step: ModelStep | None) -> mx.array:
    rows = [e.state.token_ids[e.scheduled.start : e.scheduled.end] for e in entries]
    if all(rows) or previous_step is None:
        return mx.array(rows, mx.uint32)
    if not any(rows):
        return previous_step.get_sampled_ids([entry.state for entry in entries])[:, None]
    return mx.stack(
        [
            mx.array(row, mx.uint32) if row else previous_step.get_sampled_ids([e.state])
            for e, row in zip(entries, rows, strict=True)
        ]
    )


def _concatenate_rows(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)
