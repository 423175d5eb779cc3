"""Trees and rankings, against exhaustive search and plain sorting."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rieszreg.inference.trees import _Node, best_tree, reward_of
from rieszreg.results.targeting import Ranking


def exhaustive(codes, rewards, depth):
    best = rewards.sum(axis=1).max()
    for values, cut in product(codes if depth else [], range(4)):
        sides = (values <= cut, values > cut)
        best = max(best, sum(exhaustive(codes[:, s], rewards[:, s], depth - 1) for s in sides))
    return best


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(1, 2))
def test_without_a_price_the_search_is_exact_to_depth_two(seed, actions, depth):
    rng = np.random.default_rng(seed)
    codes, rewards = rng.integers(5, size=(3, 40), dtype=np.uint8), rng.normal(size=(actions, 40))
    rewards[0] = 0
    tree = _Node(codes, rewards, np.ones(3, bool), 0.0).grow(depth)
    earned = reward_of(rewards, tree.assign(codes)).sum()
    assert earned == pytest.approx(exhaustive(codes, rewards, depth))


def test_variables_that_matter_only_together_are_found():
    rng = np.random.default_rng(0)
    codes = rng.integers(256, size=(10, 4000), dtype=np.uint8)
    good = (codes[3] > 120) == (codes[7] > 135)
    rewards = np.array([0 * good, good - 0.5 + rng.normal(size=4000)])
    tree = best_tree(codes, rewards, np.ones(10, bool), 3)
    assert np.mean(tree.assign(codes) == good) > 0.97
    assert len(list(tree.leaves({}))) == 4


@given(st.lists(st.integers(0, 3), min_size=4, max_size=30), st.floats(0.05, 0.95))
def test_the_top_share_has_that_mass_in_each_fold_whatever_the_ties(values, share):
    priority, fold = np.array(values), np.arange(len(values)) % 2
    masses = 1 + np.arange(len(values)) % 3
    top = Ranking(priority, fold, masses).in_top(share)
    for own in (fold == 0, fold == 1):
        assert np.average(top[own], weights=masses[own]) == pytest.approx(share)
        assert (np.diff(top[own][np.argsort(priority[own])]) >= 0).all()
