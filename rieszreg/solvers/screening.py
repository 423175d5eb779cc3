"""A quick in-sample post-lasso, for choices that need only a rough fit."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from rieszreg.solvers.gram import Symmetric
from rieszreg.solvers.lasso import LassoProgram

_FEW_COLUMNS = 200  # up to here, all of G costs less than a few requests for rows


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


class RowsOnDemand:
    """It stands for the mean products of many columns, of which a lasso reads only a few rows."""

    def __init__(self, columns: np.ndarray) -> None:
        self._columns = columns
        self._diagonal = np.vecdot(columns, columns) / columns.shape[1]
        self._rows: dict[int, np.ndarray] = {}

    def diagonal(self) -> np.ndarray:
        return self._diagonal

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        width, n = self._columns.shape
        missing = [row for row in rows if row not in self._rows]
        if missing:
            formed = self._columns[missing] @ self._columns.T / n
            self._rows.update(zip(missing, formed, strict=True))
        return np.array([self._rows[row] for row in rows]).reshape(len(rows), width)


def rough_coefficients(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress each row of `targets` on the rows of `columns`. All must be centred."""
    width, n = columns.shape
    gram = RowsOnDemand(columns) if width > _FEW_COLUMNS else columns @ columns.T / n
    every = np.ones(width, bool)
    coefficients = np.zeros((len(targets), width))
    for k, target in enumerate(targets):
        if width and target.any():
            coefficients[k] = post_lasso(gram, columns @ target / n, target @ target / n, n, every)
    return coefficients
