"""Shallow trees that assign each row the action with the largest total reward.

Numbers are cut at round values near their quantiles, and a factor's levels are sorted by their mean
score. Each split is the root of the best tree of depth two on coarser bins, and its cut is then
refined. Each leaf must add half a standard error of the mean score, which removes most splits that
only fit noise.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from rieszreg.limits import HELD_VALUES

BINS = np.iinfo(np.uint8).max + 1  # of a variable at most, so that a code fits in a byte
_COARSE_BINS = 24  # in the search over pairs of variables
_FEWEST_PAIRED, _MOST_PAIRED = 8, 30  # variables; a pair's table has a cost even on few rows
_LEAF_PENALTY = 0.5  # of a leaf, in standard errors of the total reward


@dataclass(frozen=True)
class Tree:
    """A leaf has an action. A branch sends left the rows whose bin of one variable is marked."""

    action: int = 0
    variable: int = -1
    goes_left: np.ndarray | None = None  # over BINS
    children: tuple[Tree, ...] = ()

    def assign(self, codes: np.ndarray) -> np.ndarray:
        """Give each row's action. `codes` holds their bins, over (variables, rows)."""
        if self.goes_left is None:
            return np.full(codes.shape[1], self.action, np.int16)
        left, right = (child.assign(codes) for child in self.children)
        return np.where(self.goes_left[codes[self.variable]], left, right)

    def leaves(self, allowed: dict[int, np.ndarray]) -> Iterator[tuple[dict[int, np.ndarray], int]]:
        """Yield each leaf's action, after the bins that lead to it for each variable on the way."""
        if self.goes_left is None:
            yield allowed, self.action
            return
        for child, bins in zip(self.children, (self.goes_left, ~self.goes_left), strict=True):
            narrower = bins & allowed.get(self.variable, True)
            yield from child.leaves(allowed | {self.variable: narrower})


def reward_of(rewards: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Pick each row's entry from `rewards`, which is over (actions, ..., rows)."""
    picked = np.zeros(rewards.shape[1:])
    for action, reward in enumerate(rewards):
        np.copyto(picked, reward, where=actions == action)
    return picked


def _totals(codes: np.ndarray, rewards: np.ndarray, size: int) -> np.ndarray:
    """Sum the rewards within each bin, over (actions, size). The first action's are zero."""
    totals = np.zeros((len(rewards), size))
    for action in range(1, len(rewards)):
        totals[action] = np.bincount(codes, rewards[action], size)
    return totals


def _earnings(totals: np.ndarray) -> np.ndarray:
    """Give what each cut along the last axis can earn, with actions on the first axis."""
    below = totals.cumsum(axis=-1)
    return below.max(axis=0) + (below[..., -1:] - below).max(axis=0)


def best_tree(codes: np.ndarray, rewards: np.ndarray, ordered: np.ndarray, depth: int) -> Tree:
    """Maximize the total reward, less a penalty for each leaf, over trees of at most this depth.

    `codes` is over (variables, rows), and `rewards` over (actions, rows), with zeros for the first
    action. Where a variable is not `ordered`, its bins are labels, and are sorted by their reward.
    """
    noise = np.sqrt(rewards.shape[1] * rewards[1:].var(axis=1).mean())
    return _Node(codes, rewards, ordered, _LEAF_PENALTY * noise).grow(depth)


@dataclass(frozen=True)
class _Node:
    """A node holds some rows, and finds the best trees for them."""

    codes: np.ndarray
    rewards: np.ndarray
    ordered: np.ndarray
    penalty: float

    def _part(self, chosen: np.ndarray) -> _Node:
        codes, rewards = (np.compress(chosen, each, axis=1) for each in (self.codes, self.rewards))
        return replace(self, codes=codes, rewards=rewards)

    def grow(self, depth: int) -> Tree:
        """Find a tree of each depth, and keep the one that is worth most."""
        trees = [Tree(int(self.rewards.sum(axis=1).argmax()))]
        if not depth or not self.codes.size:
            return trees[0]
        ranks, totals = self._sorted_totals()
        variable, cut = divmod(int(_earnings(totals).argmax()), BINS)
        goes_left = ranks[variable] <= cut
        for below in range(depth):
            if below == 1:
                variable, goes_left = self._split_before_another(ranks, totals)
            left = goes_left[self.codes[variable]]
            children = self._part(left).grow(below), self._part(~left).grow(below)
            trees.append(self._with_best_root(Tree(0, variable, goes_left, children), ranks))
        return max(trees, key=self._worth)

    def _worth(self, tree: Tree) -> float:
        return self._earned(tree).sum() - self.penalty * len(list(tree.leaves({})))

    def _earned(self, tree: Tree) -> np.ndarray:
        return reward_of(self.rewards, tree.assign(self.codes))

    def _sorted_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Give ranks over (variables, BINS), and totals over (actions, variables, ranks)."""
        ranks = np.tile(np.arange(BINS), (len(self.codes), 1))
        totals = np.stack([_totals(codes, self.rewards, BINS) for codes in self.codes], axis=1)
        second, first = np.argsort(self.rewards.sum(axis=1))[-2:]
        for j in np.flatnonzero(~self.ordered):
            counts = np.maximum(np.bincount(self.codes[j], minlength=BINS), 1)
            order = np.argsort((totals[first, j] - totals[second, j]) / counts, kind="stable")
            ranks[j], totals[:, j] = np.argsort(order), totals[:, j, order]
        return ranks, totals

    def _split_before_another(
        self, ranks: np.ndarray, totals: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """Find the root of the best tree of depth two, from a table for each pair of variables."""
        n = self.codes.shape[1]
        # Each variable is read once for each other, which comes to n × count² values.
        count = int(np.clip(np.sqrt(HELD_VALUES / n), _FEWEST_PAIRED, _MOST_PAIRED))
        merged, drift = [], []
        for j, codes in enumerate(self.codes):
            sizes = np.bincount(ranks[j], np.bincount(codes, minlength=BINS), BINS)
            shares, below = sizes.cumsum() / n, totals[:, j].cumsum(axis=1)
            # How far the running total strays from an even one tells whether a variable matters.
            drift.append(np.abs(below - shares * below[:, -1:]).max())
            coarse = (sizes > 0).cumsum() - (sizes > 0)
            if coarse[-1] >= _COARSE_BINS:
                coarse = ((shares - sizes / n / 2) * (_COARSE_BINS - 1e-6)).astype(int)
            merged.append(coarse[ranks[j]])
        chosen = np.argsort(drift, kind="stable")[::-1][:count]
        codes = [merged[j].astype(np.int16)[self.codes[j]] for j in chosen]
        # For each root, side and cut of the root: the most that one more split can earn.
        earned = np.full((len(chosen), 2, _COARSE_BINS), -np.inf)
        for a, b in [*combinations(range(len(chosen)), 2), *((a, a) for a in range(len(chosen)))]:
            table = _totals(codes[a] * _COARSE_BINS + codes[b], self.rewards, _COARSE_BINS**2)
            table = table.reshape(-1, _COARSE_BINS, _COARSE_BINS)
            for root, own in ((a, table), (b, table.swapaxes(1, 2))):
                below = own.cumsum(axis=1)
                sides = _earnings(np.stack([below, below[:, -1:] - below], axis=1)).max(axis=-1)
                np.maximum(earned[root], sides, out=earned[root])
        root, cut = divmod(int(earned.sum(axis=1).argmax()), _COARSE_BINS)
        return int(chosen[root]), merged[chosen[root]] <= cut

    def _with_best_root(self, tree: Tree, ranks: np.ndarray) -> Tree:
        """With the two subtrees fixed, move the root's cut among the fine bins."""
        advantage = np.subtract(*map(self._earned, tree.children))
        rank = ranks[tree.variable]
        cut = np.bincount(rank[self.codes[tree.variable]], advantage, BINS).cumsum().argmax()
        goes_left = rank <= cut
        left = goes_left[self.codes[tree.variable]]
        if left.all() or not left.any():
            return tree.children[0 if left.all() else 1]
        return Tree(0, tree.variable, goes_left, tree.children)
