"""A score: the rows' contributions to a ratio of two sums, or to a system of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Score:
    """θ = Σ w·numerator / Σ w·denominator. Both are over (repeats, rows)."""

    numerator: np.ndarray
    denominator: np.ndarray | None  # None stands for one; a single row serves every repeat
    # Each row's influence on θ in another sample, under that sample's key.
    outside: dict[int, np.ndarray] = field(default_factory=dict)
    # Over the rows, for small-sample corrections: the outcome, and the numerator's slope in it.
    outcome: np.ndarray | None = None
    representer: np.ndarray | None = None
    instrumented: bool = False  # the denominator is a noisy first stage, and no row's weight

    def mean_denominator(self) -> np.ndarray | None:
        return None if self.denominator is None else averaged(self.denominator)

    @property
    def masses(self) -> np.ndarray:
        """It gives each row's denominator, averaged over repeats."""
        below = self.mean_denominator()
        return np.ones(self.numerator.shape[1]) if below is None else below

    def times(self, weight: np.ndarray) -> Score:
        below = weight[None] if self.denominator is None else self.denominator * weight
        alpha = None if self.representer is None else self.representer * weight
        numerator = self.numerator * weight
        return replace(self, numerator=numerator, denominator=below, representer=alpha)


def averaged(by_repeat: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Average over the first axis, with no copy where there is one repeat."""
    return by_repeat[0] if len(by_repeat) == 1 else np.mean(by_repeat, axis=0)


def added_up(scores: Sequence[Score], positions: Sequence[Any], n: int) -> Score:
    """Add scores that each have their own `positions` among n rows."""
    numerator, denominator = np.zeros((len(scores[0].numerator), n)), np.zeros((1, n))
    representer, outcome = np.zeros(n), None
    for score, rows in zip(scores, positions, strict=True):
        numerator[:, rows] += score.numerator
        denominator[:, rows] += score.masses
        representer[rows] += 0.0 if score.representer is None else score.representer
    if len(scores) == 1 and scores[0].outcome is not None:
        outcome = np.bincount(positions[0], scores[0].outcome, n)
    return Score(numerator, denominator, {}, outcome, representer, scores[0].instrumented)


class Solved(NamedTuple):
    """It holds the θ for which ψ = b − A·θ has a weighted mean of zero, in each group."""

    terms: np.ndarray  # over (equations, b and each column of A, repeats, rows), times `inverse`
    group: np.ndarray  # of each row
    inverse: np.ndarray  # of each group's mean A, or zeros if it has no weight
    theta: np.ndarray  # over (groups, parameters)

    @classmethod
    def of(cls, terms: np.ndarray, weights: np.ndarray, group: np.ndarray) -> Solved:
        """The `terms` are overwritten."""
        found = []
        for code in range(group.max() + 1):
            rows = group == code if group.any() else slice(None)
            means = (terms[..., rows] @ weights[rows]).mean(axis=2) / (weights[rows].sum() or 1.0)
            inverse = inverted(means[:, 1:])
            terms[..., rows] = np.tensordot(inverse, terms[..., rows], 1)
            found.append((inverse, inverse @ means[:, 0]))
        return cls(terms, group, *map(np.array, zip(*found, strict=True)))

    def times(self, j: int, multiples: np.ndarray) -> np.ndarray:
        """Give the j-th line of A times a vector for each group, over (repeats, rows)."""
        return np.einsum("nk,krn->rn", multiples[self.group], self.terms[j, 1:])

    def score(self, j: int) -> Score:
        """Give the j-th parameter as a plain mean with the same influence."""
        return Score(self.theta[self.group, j] + self.terms[j, 0] - self.times(j, self.theta), None)


def inverted(matrix: np.ndarray) -> np.ndarray:
    """Give a pseudo-inverse, whatever the units of the columns."""
    size = np.sqrt(np.abs(np.where(matrix.diagonal(), matrix.diagonal(), 1.0)))
    return np.linalg.pinv(matrix / size / size[:, None]) / size / size[:, None]
