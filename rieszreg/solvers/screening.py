"""A quick in-sample post-lasso, for choices that need only a rough fit."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from rieszreg.solvers.gram import FEW_COLUMNS, LazyGram, Symmetric
from rieszreg.solvers.lasso import LassoProgram


def critical_value(columns: int) -> float:
    """The largest of this many standard normals passes it about one time in ten."""
    return float(-ndtri(0.05 / max(columns, 1)))


def post_lasso(
    gram: Symmetric, moments: np.ndarray, total: float, n: int, usable: np.ndarray, rounds: int = 2
) -> np.ndarray:
    """Fit least squares on what a lasso selects, for a target whose mean square is `total`.

    Each round sets the penalty by the noise that the last one left.
    """
    bounds = 0.5 * critical_value(len(moments)) * np.sqrt(gram.diagonal() / n)
    program, noise = LassoProgram(gram, moments), total
    for _ in range(rounds):
        support = program.solve(np.where(usable, bounds * np.sqrt(noise), np.inf)) != 0
        coefficients = program.refit(support)
        noise = max(total - coefficients @ moments, 0.01**rounds * total)
    return coefficients


def rough_coefficients(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress each row of `targets` on the rows of `columns`. All must be centred."""
    width, n = columns.shape
    gram = LazyGram.of(columns) if width > FEW_COLUMNS else columns @ columns.T / n
    every = np.ones(width, bool)
    coefficients = np.zeros((len(targets), width))
    for k, target in enumerate(targets):
        if width and target.any():
            coefficients[k] = post_lasso(gram, columns @ target / n, target @ target / n, n, every)
    return coefficients
