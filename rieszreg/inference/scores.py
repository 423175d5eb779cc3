"""A score: the rows' contributions to a ratio of two sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
    # In a system, the row of A in ψ = b − A·θ: what multiplies each other θ, under its position.
    coupling: Mapping[int, np.ndarray] = field(default_factory=dict)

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


def decoupled(scores: Sequence[Score], weights: np.ndarray, group: np.ndarray) -> list[Score]:
    """Solve a system within each group, and give each θ as a plain mean with the same influence."""
    b = np.array([score.numerator for score in scores])
    a = np.zeros((len(scores), *b.shape))
    for j, score in enumerate(scores):
        a[j, j] = 1.0 if score.denominator is None else score.denominator
        for k, values in score.coupling.items():
            a[j, k] = values
    solved = np.zeros(b.shape)
    for code in np.unique(group[weights > 0]):
        rows = group == code
        shares = weights[rows] / weights[rows].sum()
        inverse = np.linalg.pinv((a[..., rows] @ shares).mean(axis=2))
        theta = inverse @ (b[..., rows] @ shares).mean(axis=1)
        centred = b[..., rows] - np.tensordot(theta, a[..., rows], (0, 1))
        solved[..., rows] = theta[:, None, None] + np.tensordot(inverse, centred, 1)
    return [Score(numerator, None) for numerator in solved]
