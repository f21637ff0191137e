"""Which of a head's candidates are drafted."""

import math
import random
from itertools import accumulate

import pytest

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.spec_decode.acceptance import acceptance, favouring
from fairlane.engine.spec_decode.draft_lengths import HeadLengths
from fairlane.engine.spec_decode.draft_tree import DraftTree
from fairlane.engine.spec_decode.head_drafter import HeadDrafter
from fairlane.engine.spec_decode.head_plan import Candidates
from fairlane.engine.step_plan import ROOT, uniform
from fairlane.engine_api import SamplingParams


@pytest.mark.parametrize("has_leaves", [True, False])
def test_a_tree_holds_the_likeliest_nodes_each_after_its_parent(has_leaves):
    rng = random.Random(0)
    for _ in range(500):
        max_tokens, min_chance = rng.randint(1, 8), rng.choice([0, 0.05, 0.3])
        tree = DraftTree(max_tokens, rng.choice([1, 2]) * min_chance, min_chance, has_leaves=has_leaves)
        offered, reached = {}, 1
        while tree.may_grow:
            chances = sorted((rng.choice([1, rng.random()]) for _ in range(rng.randint(0, 4))), reverse=True)
            level = [(chance, 10 * len(tree.path) + index) for index, chance in enumerate(chances)]
            offered |= {token: reached * chance for chance, token in level[: None if has_leaves else 1]}
            reached *= chances[0] if chances else 0
            tree.add_level(level)
        tokens, parents = tree.draft()
        best = sorted((chance for chance in offered.values() if chance > min_chance), reverse=True)[:max_tokens]
        assert sorted((offered[token] for token in tokens), reverse=True) == best
        for node, (token, parent) in enumerate(zip(tokens, parents or range(ROOT, len(tokens) - 1), strict=True)):
            assert parent < node
            assert (tokens[parent] if parent != ROOT else -10) == token // 10 * 10 - 10


def test_a_token_can_be_worth_verifying_and_not_worth_another_run_of_the_head():
    tree = DraftTree(8, 0.2, 0.05, has_leaves=True)
    tree.add_level([(0.3, 1), (0.1, 2), (0.04, 3)])
    assert not tree.may_grow
    assert tree.draft() == ([1, 2], [ROOT, ROOT])


def test_a_leafs_discount_shrinks_as_arithmetic_takes_over_from_reading_the_weights():
    drafter = HeadDrafter(None, None, has_trees=True)
    lengths, shares = HeadLengths(CostModel(token_s=0.001, step_s=0.008), drafter), []
    for rows in (1, 2, 4):
        lengths.choose({}, rows, 64)
        shares.append(drafter.min_leaf_chance / drafter.min_chance)
    assert shares == pytest.approx([0.40, 0.66, 0.87], abs=0.01)


CANDIDATES = Candidates([7, 2, 9], [math.log(each) for each in (0.5, 0.3, 0.2)])


def test_for_greedy_text_the_heads_likeliest_token_is_the_best_guess():
    assert [token for _, token in acceptance(CANDIDATES, SamplingParams(1, temperature=0), 5)] == [7, 2, 9]


def test_for_sampled_text_the_random_number_gives_a_better_guess():
    right = 0
    for position in range(1000):
        passed = [total > uniform(3, 0, position) for total in accumulate((0.3, 0.5, 0.2))]
        chances = acceptance(CANDIDATES, SamplingParams(1, seed=3), position)
        assert sum(chance for chance, _ in chances) == pytest.approx(1, abs=1e-3)
        right += chances[0][1] == [2, 7, 9][passed.index(True)]
    assert right > 900  # and always guessing the likeliest would give 500


@pytest.mark.parametrize("temperature", [0, 1e-4, 2, 100])
def test_extreme_logprobs_give_chances(temperature):
    chances = acceptance(Candidates([1, 2], [0.0, -1e30]), SamplingParams(1, temperature=temperature), 0)
    assert [(round(chance, 3), token) for chance, token in chances] == [(1, 1), (0, 2)]


def test_a_favoured_token_gains_by_its_match_and_the_others_keep_their_proportions():
    rng = random.Random(0)
    for _ in range(300):
        weights = sorted((rng.random() ** 8 for _ in range(10)), reverse=True)
        total = sum(weights) / rng.uniform(0.3, 1)
        before = Candidates(rng.sample(range(20), 10), [math.log(weight / total) for weight in weights])
        token, given = rng.randrange(20), dict(zip(*before, strict=True))
        short, long = (dict(zip(*favouring(before, token, matched), strict=True)) for matched in (2, 4))
        assert given.get(token, -math.inf) < short[token] < long[token] < 0
        assert list(long.values()) == sorted(long.values(), reverse=True)
        assert sum(map(math.exp, long.values())) < 1 + 1e-9
        shifts = [long[other] - logprob for other, logprob in given.items() if other != token]
        assert max(shifts) - min(shifts) < 1e-9
