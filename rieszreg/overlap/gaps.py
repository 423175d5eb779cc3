"""Rows that need an arm, and lie where it has none: along a variable, or in a level.

Evidence is minus the log of the chance of such a gap, were arms assigned at random.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_END_EVIDENCE = 3.0
_LEVEL_EVIDENCE = 7.0
# Stretches between an arm's rows are many, so one counts only if it is long, or holds
# every other row.
_INNER_EVIDENCE, _INNER_SHARE = 25.0, 0.04
NEARLY_ALL = 0.97


@dataclass(frozen=True)
class Need:
    """An arm, and the rows at which an effect asks for the regression in it."""

    label: str
    members: np.ndarray
    asking: np.ndarray

    @property
    def surprise(self) -> float:
        """The evidence from one row that is not in the arm."""
        return float(-np.log1p(-min(self.members.mean(), 1 - 1e-9)))


@dataclass(frozen=True)
class Gap:
    lacking: np.ndarray  # over (arms, rows)
    share: float
    evidence: float


def _gap(lacking: list[np.ndarray], needs: Sequence[Need], mass: np.ndarray, found: float) -> Gap:
    asked = np.array(lacking) & [need.asking for need in needs]
    return Gap(asked, float(mass @ asked.any(axis=0)), found)


def along(
    values: np.ndarray, needs: Sequence[Need], mass: np.ndarray, rows_per_unit: float
) -> list[Gap]:
    """For each line of `values`, the stretches without an arm. `mass` sums to one."""
    ordered = np.sort(values, axis=1)
    n = values.shape[1]
    lacking = np.zeros((len(values), len(needs), n), bool)
    evidence = np.zeros(len(values))
    for a, need in enumerate(needs):
        per_row = need.surprise / rows_per_unit
        own = np.sort(values.compress(need.members, axis=1), axis=1)
        shortest = min(max(_INNER_EVIDENCE / per_row, _INNER_SHARE * n), n - own.shape[1])
        for j, line in enumerate(values):
            below = ordered[j].searchsorted(own[j], "left")
            through = ordered[j].searchsorted(own[j], "right")
            inner = (below[1:] - through[:-1] >= shortest).nonzero()[0]
            stretches = [(own[j, i], own[j, i + 1], below[i + 1] - through[i]) for i in inner]
            stretches += [(-np.inf, own[j, 0], below[0]), (own[j, -1], np.inf, n - through[-1])]
            for low, high, count in stretches:
                if count * per_row >= _END_EVIDENCE:
                    lacking[j, a] |= (low < line) & (line < high) & need.asking
                    evidence[j] += count * per_row
    shares = lacking.any(axis=1) @ mass
    return [Gap(*each) for each in zip(lacking, shares, evidence, strict=True)]


def in_levels(
    codes: np.ndarray, needs: Sequence[Need], mass: np.ndarray, rows_per_unit: float
) -> Gap:
    """Small levels hold one arm by chance, so they count only if nearly all levels do."""
    sizes = np.bincount(codes)
    empty = [np.bincount(codes, need.members) == 0 for need in needs]
    evidence = [need.surprise * np.maximum(sizes / rows_per_unit - 1, 0) for need in needs]

    def counting(least: float) -> Gap:
        counted = [none & (each >= least) for none, each in zip(empty, evidence, strict=True)]
        total = sum(each @ levels for each, levels in zip(evidence, counted, strict=True))
        return _gap([levels[codes] for levels in counted], needs, mass, total)

    every = counting(0.0)
    return every if every.share >= NEARLY_ALL else counting(_LEVEL_EVIDENCE)


def rows_per_cluster(cluster: np.ndarray, arms: np.ndarray) -> float:
    """How many rows are worth one independent draw of the treatment: its design effect."""
    centred = arms - arms.mean(axis=1, keepdims=True)
    return max(1.0, *(np.sum(np.bincount(cluster, c) ** 2) / (c @ c) for c in centred))
