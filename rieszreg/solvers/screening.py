"""A quick in-sample post-lasso, for choices that need only a rough fit."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from rieszreg.solvers.gram import least_squares
from rieszreg.solvers.lasso import LassoProgram


def critical_value(columns: int) -> float:
    """The largest of this many standard normals passes it about one time in ten."""
    return float(-ndtri(0.05 / max(columns, 1)))


def rough_coefficients(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress each row of `targets` on the rows of `columns`. All must be centred."""
    n = columns.shape[1]
    gram = columns @ columns.T / n
    bounds = 0.5 * critical_value(len(columns)) * np.sqrt(np.diag(gram) / n)
    coefficients = np.zeros((len(targets), len(columns)))
    for k, target in enumerate(targets):
        moments = columns @ target / n
        program = LassoProgram(gram, moments)
        total = noise = target @ target / n
        for _ in range(2 if total > 0 and len(columns) else 0):
            support = program.solve(bounds * np.sqrt(noise)) != 0
            coefficients[k] = least_squares(gram, moments, support)
            noise = max(total - coefficients[k] @ moments, 1e-4 * total)
    return coefficients
