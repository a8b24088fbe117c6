"""Seeded simulations of the scheduler, against a runner that holds token ids and no tensors."""

import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from omlx_lite.cache.operations import DeleteFile, EvictEntry, PersistEntry, StoreEntry
from omlx_lite.cache.prefix_cache import PrefixCache
from omlx_lite.cache.spec import ArraySpec, AttentionSpec, RecurrentSpec
from omlx_lite.engine import step
from omlx_lite.engine.cache_policy import CachePolicy
from omlx_lite.engine.commands import (
    AddRequest,
    Failed,
    FinishRequest,
    Paused,
    Resumed,
    ResumeRequest,
    Token,
)
from omlx_lite.engine.memory_budget import MemoryBudget
from omlx_lite.engine.request import EngineRequest
from omlx_lite.engine.scheduler import MAX_NUM_SEQS, Scheduler
from omlx_lite.engine.token_budget import TokenBudget
from omlx_lite.model_info import ModelInfo
from omlx_lite.speculation.planner import MAX_VERIFIED_TOKENS
from omlx_lite.storage.model_files import ModelFiles

ATTENTION = AttentionSpec(1, 1, 250, "float16", 2)  # 1,000 bytes for each token
RECURRENT = RecurrentSpec((ArraySpec((50_000,), "uint8", 1),))
HYBRID, DENSE = (
    ModelInfo(name * 32, ModelFiles(Path(), ()), 10**6, specs, 100, 1, 10**5, 64)
    for name, specs in ((b"h", (ATTENTION, RECURRENT)), (b"d", (ATTENTION,)))
)
STOP_TOKEN_ID = 0


def predict_token(token_ids):
    """Depends on the whole context, and repeats itself enough for prompt lookup."""
    checksum = sum(token_ids) + len(token_ids)
    return STOP_TOKEN_ID if checksum % 97 == 0 else 1 + (token_ids[-1] + (checksum % 11 == 0)) % 7


class FakeState:
    def __init__(self, request, token_ids, computed):
        self.request, self.token_ids, self.computed = request, list(token_ids), computed
        self.checkpoint_offsets, self.step_start, self.has_stopped = set(), len(computed), False

    def can_return_to(self, offset):
        return not self.request.model.requires_snapshot or offset in self.checkpoint_offsets


class Simulation:
    """Drives the scheduler as EngineCore does, and checks that each operation is valid."""

    def __init__(self, memory_bytes=10**8, ram_bytes=10**7, disk_bytes=10**7, loss_rate=0):
        self.cache = PrefixCache(ram_bytes, disk_bytes)
        self.scheduler = Scheduler(
            MemoryBudget(memory_bytes), CachePolicy(self.cache), TokenBudget()
        )
        self.ram, self.disk, self.states, self.models = {}, {}, {}, set()
        self.events, self.counts, self.now_ns = [], Counter(), 10**18
        self._output, self._unread = step.ModelRunnerOutput(), []
        self._rng, self._loss_rate = random.Random(0), loss_rate

    def send_command(self, command):
        self._collect_output()
        self.scheduler.handle_command(command, self.now_ns)

    def run_step(self):
        self.now_ns += 10**7
        operations, scheduled, _ = output = self.scheduler.schedule_step(self.now_ns)
        self.scheduler.record_step_time(output, 1 + 0.05 * (output.shape or [0, 0])[1])
        for operation in operations:
            self._execute_operation(operation)
        scheduled = [entry for entry in scheduled if entry.request_id in self.states]
        self.counts["overlapped"] += bool(self._unread and scheduled)
        self._collect_output()
        for entry in scheduled:
            state = self.states[entry.request_id]
            assert entry.start == len(state.computed)
            state.computed += state.token_ids[entry.start : entry.start + entry.num_tokens]
            assert len(state.computed) == entry.start + entry.num_tokens
            assert all(
                o in state.checkpoint_offsets or o >= entry.start for o in entry.checkpoint_offsets
            )
            state.checkpoint_offsets = set(entry.checkpoint_offsets)
            state.step_start = entry.start if entry.num_tokens <= 64 else len(state.computed)
        self._unread = [(e, self.states[e.request_id]) for e in scheduled if e.is_sampled]
        self._unread = [(entry, state) for entry, state in self._unread if not state.has_stopped]
        if self.scheduler.needs_output:
            self._collect_output()
        self._check_budgets(scheduled)
        return scheduled

    def _check_budgets(self, scheduled):
        scheduler, sizes = self.scheduler, [entry.num_tokens for entry in scheduled]
        self.counts["mixed"] += bool(sizes) and min(sizes) == 1 < max(sizes)
        assert sum(sizes) <= TokenBudget.exclusive + MAX_NUM_SEQS >= len(scheduler.running)
        assert sum(e.num_draft_tokens + 1 for e in scheduled) <= MAX_VERIFIED_TOKENS + MAX_NUM_SEQS
        used_bytes = self.cache.ram.num_bytes + scheduler.policy.retained_bytes
        slack_bytes = MAX_NUM_SEQS * 25 * 1000  # the tokens that this step adds
        is_preemptible = sum(not request.is_paused for request in scheduler.running.values()) > 1
        assert used_bytes <= scheduler.memory.get_free_bytes(
            scheduler.running.values()
        ) + slack_bytes or not (used_bytes or is_preemptible)
        assert self.cache.disk.num_bytes <= self.cache.disk_capacity

    def _collect_output(self):
        for entry, state in self._unread:
            tokens = self._output.tokens[entry.request_id] = []
            for draft_token_id in [*entry.draft_token_ids, None]:
                tokens.append(Token(token_id := predict_token(state.computed)))
                state.token_ids.append(token_id)
                state.has_stopped = token_id in state.request.stop_token_ids
                if state.has_stopped or token_id != draft_token_id:
                    break
                state.computed.append(token_id)
                self.counts["accepted"] += 1
        self.events += self.scheduler.update_from_output(self._output)
        self._output, self._unread = step.ModelRunnerOutput(), []

    def _execute_operation(self, operation):
        self.counts[type(operation).__name__] += 1
        match operation:
            case step.LoadModel(model):
                self.models.add(model.root_hash)
            case step.UnloadModel(root_hash):
                self.models.remove(root_hash)
            case step.RestoreState(request, token_ids, keys, source_id, num_reused):
                assert request.model.root_hash in self.models
                computed = (
                    [] if source_id is None else self.states.pop(source_id).computed[:num_reused]
                )
                if lost := [
                    k for k in keys if k not in self.ram and self._rng.random() < self._loss_rate
                ]:
                    self._output.lost_keys += lost
                    self._output.failed_restores.append(request.id)
                    return
                for key in keys:
                    computed += self.ram[key] if key in self.ram else self.disk[key]
                assert computed == token_ids[: len(computed)]
                self.states[request.id] = FakeState(request, token_ids, computed)
            case step.RollbackState(request_id, offset, output_token_ids):
                state = self.states[request_id]
                assert offset >= state.step_start or state.can_return_to(offset)
                state.token_ids = [*state.request.prompt_token_ids, *output_token_ids]
                state.has_stopped = False
                del state.computed[offset:]
                state.step_start = min(state.step_start, offset)
                assert state.computed == state.token_ids[:offset]
            case step.FreeState(request_id):
                self.states.pop(request_id, None)
            case StoreEntry(key, request_id, start):
                state, end = self.states[request_id], start + key.num_tokens
                assert end == len(state.computed) or not key.is_snapshot or state.can_return_to(end)
                assert end <= len(state.computed)
                self.ram[key] = state.computed[start:end]
            case EvictEntry(key):
                del self.ram[key]
            case PersistEntry(key):
                self.disk[key] = self.ram[key]
            case DeleteFile(key):
                del self.disk[key]


@pytest.mark.parametrize("seed", range(12))
def test_random_workload_completes_correctly_within_budgets_and_leaks_nothing(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        7 * 10**6, rng.choice([0, 10**6, 10**7]), rng.choice([0, 10**7]), loss_rate=0.02
    )
    documents = [[rng.randrange(1, 100) for _ in range(2000)] for _ in range(3)]
    active, outputs, resumed_ids, stale_ids, num_added = {}, {}, set(), set(), 0
    for _ in range(20_000):
        if num_added < 120 and rng.random() < 0.15:
            prompt = [*rng.choice(documents)[: rng.choice([1, 40, 300, 2000])], rng.randrange(1, 4)]
            request = EngineRequest(
                rng.choice([HYBRID, HYBRID, DENSE]),
                prompt,
                rng.choice([0, 1, 30, 400]),
                stop_token_ids=rng.choice([(), {STOP_TOKEN_ID}]),
                snapshot_offsets=[len(prompt) - 1, 35],
                may_stop_early=rng.random() < 0.3,
                is_prefill_ahead=rng.random() < 0.1,
            )
            simulation.send_command(AddRequest(request))
            num_added += 1
            if not request.is_prefill_ahead:
                active[request.id], outputs[request.id] = request, []
        if active and rng.random() < 0.02:  # a disconnect, or a stop string
            request_id = rng.choice(list(active))
            simulation.send_command(
                FinishRequest(request_id, max(len(outputs[request_id]) - rng.randrange(9), 0))
            )
            del active[request_id]
        simulation.run_step()
        events, simulation.events = simulation.events, []
        for request_id, event in events:
            assert not isinstance(event, Failed)
            request, output = active.get(request_id), outputs.get(request_id)
            if isinstance(event, Resumed):
                stale_ids.discard(request_id)
            elif not request or request_id in stale_ids:
                continue
            elif isinstance(event, Token):
                assert event.id == predict_token([*request.prompt_token_ids, *output])
                output.append(event.id)
            elif isinstance(event, Paused) and request_id not in resumed_ids and rng.random() < 0.4:
                assert event.reason == "stop" or len(output) == request.max_tokens
                output[len(output) - min(rng.choice([0, 1, 5]), len(output)) :] = [3, 4]
                simulation.send_command(ResumeRequest(request_id, list(output), len(output) + 20))
                resumed_ids.add(request_id)
                stale_ids.add(request_id)
            elif isinstance(event, Paused):
                simulation.send_command(FinishRequest(request_id, rng.choice([0, len(output)])))
                del active[request_id]
        if num_added == 120 and not active and not simulation.scheduler.has_work:
            break
    scheduler, counts = simulation.scheduler, simulation.counts
    assert not (active or scheduler.running or scheduler.waiting)
    retained = scheduler.policy.retained
    assert list(simulation.states) == ([retained.request_id] if retained else [])
    assert simulation.ram.keys() == simulation.cache.ram.sizes.keys()
    assert simulation.disk.keys() == simulation.cache.disk.sizes.keys()
    assert (
        scheduler.num_preemptions
        and counts["mixed"]
        and counts["overlapped"]
        and counts["RollbackState"]
        and counts["accepted"]
    )


def test_short_prompts_do_not_starve_a_long_one():
    simulation, rng = Simulation(), random.Random(0)
    long_request = EngineRequest(HYBRID, [7] * 2574, 1)
    simulation.send_command(AddRequest(long_request))
    for _ in range(2 * (2574 // TokenBudget.shared + 1)):
        while len(simulation.scheduler.running) + len(simulation.scheduler.waiting) < 5:
            simulation.send_command(
                AddRequest(EngineRequest(HYBRID, rng.choices(range(1, 99), k=200), 2))
            )
        simulation.run_step()
        for request_id, event in list(simulation.events):
            if isinstance(event, Paused):
                simulation.send_command(FinishRequest(request_id))
    finished_ids = [
        request_id for request_id, event in simulation.events if isinstance(event, Paused)
    ]
    assert long_request.id in finished_ids[5:]


def test_short_prompt_does_not_share_its_step_with_a_long_one():
    simulation, short_request = Simulation(), EngineRequest(HYBRID, [5] * 30, 1)
    simulation.send_command(AddRequest(EngineRequest(HYBRID, [7] * 2574, 1)))
    simulation.run_step()
    simulation.send_command(AddRequest(short_request))
    assert [entry.request_id for entry in simulation.run_step()] == [short_request.id]


def test_engine_and_serving_import_no_mlx():
    code = "import sys, omlx_lite.api.app; print('mlx.core' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
