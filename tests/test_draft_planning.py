"""Prompt lookup and the choice of the draft depth, without a model."""

import random

import pytest

from omlx_lite.speculation.planner import choose_proposal, choose_shape
from omlx_lite.speculation.prompt_lookup import PromptLookup
from omlx_lite.speculation.proposer import Proposer
from omlx_lite.speculation.step_costs import StepCosts


def test_prompt_lookup_proposes_what_followed_a_longest_match():
    rng = random.Random(0)
    for _ in range(100):
        token_ids = rng.choices([1, 2, 256], k=40)
        lookup = PromptLookup(token_ids, ())
        for _ in range(10):
            lookup.append_tokens(new_ids := rng.choices([1, 2, 256], k=rng.randint(1, 3)))
            token_ids += new_ids
            matches = [
                [
                    token_ids[end]
                    for end in range(n, len(token_ids))
                    if token_ids[end - n : end] == token_ids[-n:]
                ]
                for n in range(3, 33)
            ]
            longest = next((ids for ids in reversed(matches) if ids), [])
            assert lookup.propose_tokens(1)[0] in ([[i] for i in longest] or [[]])


def simulate_decoding(acceptance, token_cost, num_requests=20):
    """Return the speed-up on a device where each draft token costs `token_cost` of a step."""
    costs, rng, seen_shapes, seconds, num_tokens = StepCosts(), random.Random(0), set(), 0, 0
    for _ in range(num_requests):
        proposer, end = Proposer([], [], has_head=True), num_tokens + 400
        while num_tokens < end:
            proposals = proposer.list_proposals([], [], 63)
            shape = choose_shape(costs, None, [proposals])
            num_accepted = 0
            while num_accepted < shape.width and rng.random() < acceptance:
                num_accepted += 1
            source = shape.width and choose_proposal(proposals, shape.width, True).source
            proposer.record_step(source, shape.width, num_accepted)
            cost = (1 + token_cost * shape.width) * rng.uniform(0.95, 1.05)
            costs.record_step(shape, cost if shape in seen_shapes else 100)  # kernels compile
            seen_shapes.add(shape)
            seconds, num_tokens = seconds + cost, num_tokens + 1 + num_accepted
    return num_tokens / seconds


@pytest.mark.parametrize("token_cost", [0.05, 0.2, 0.5, 1.0])
@pytest.mark.parametrize("acceptance", [0, 0.4, 0.7, 0.9])
def test_adaptive_depth_is_near_the_best_fixed_depth(acceptance, token_cost):
    best = max(
        sum(acceptance**i for i in range(depth + 1)) / (1 + token_cost * depth)
        for depth in range(8)
    )
    assert simulate_decoding(acceptance, token_cost) > max(0.97, 0.92 * best)
