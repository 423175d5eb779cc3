"""Each unit's path about the donors' mean, with its gaps filled and its controls taken out."""

from __future__ import annotations

import numpy as np

from rieszreg.exceptions import DataError
from rieszreg.functionals.synthetic.panel import PanelGrid
from rieszreg.functionals.synthetic.weights import serial_covariance
from rieszreg.learners.ridge import Ridge
from rieszreg.limits import ROUNDING, ROWS_PER_COLUMN, TINY

_ROUNDS = 3
_SWEEPS = 20
_FREE_LEVEL = 1e4  # the variance of a unit's level, beside that of its path


def _levelled(grid: PanelGrid, values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Take out the effects of units and periods, and leave zeros in the gaps."""
    for _ in range(1 if grid.observed.all() else _SWEEPS):
        donors = slice(grid.donors)
        values = values - values[:, donors].mean(axis=1, keepdims=True, where=known[donors])
        values = values - values.mean(axis=2, keepdims=True, where=known)
    return values * grid.observed


def _filled(
    grid: PanelGrid, values: np.ndarray, covariance: np.ndarray, donors: np.ndarray
) -> np.ndarray:
    """Give each untreated gap its best linear prediction from the unit's untreated periods.

    `covariance` holds the outer product of each of the `donors`, which must not predict itself.
    """
    values, count = values.copy(), grid.donors
    ends = np.concatenate([np.full(count, len(covariance)), grid.start])
    gappy = np.flatnonzero(~grid.observed.all(axis=1))
    precisions = {end: np.linalg.inv(covariance[:end, :end]) for end in set(ends[gappy])}
    for unit in gappy:
        end = ends[unit]
        gaps, seen = ~grid.observed[unit, :end], grid.observed[unit, :end]
        rows, path = precisions[end][gaps], values[:, unit, :end]
        if unit < count:
            own = precisions[end] @ donors[unit]
            rows = rows + np.outer(own[gaps], own) / (1 - own @ donors[unit])
        path[:, gaps] = -path[:, seen] @ np.linalg.solve(rows[:, gaps], rows[:, seen]).T
    return values - values[:, :count].mean(axis=1, keepdims=True)


def _slopes(
    values: np.ndarray, covariance: np.ndarray, donors: np.ndarray, written: np.ndarray
) -> np.ndarray:
    """Regress the outcome on the controls, by generalized least squares with a ridge penalty on
    the columns that the dictionary added."""
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    values, own = values @ whitening, donors @ whitening
    # One more entry for each donor takes its own path out of the covariance that weights it.
    restored = np.sum(values * own, axis=2) / np.sqrt(1 - np.sum(own**2, axis=1))
    y, *others = np.hstack([values.reshape(len(values), -1), restored])
    sizes = np.std(others, axis=1)
    columns = np.vstack([np.ones(len(y)), others / sizes[:, None]])
    free = np.append(True, written & (ROWS_PER_COLUMN * written.sum() <= len(y)))
    ridge = Ridge(columns, ~free, np.ones(len(y)), np.ones((1, len(y))))
    return ridge.regression(y)[0, 1:] / sizes


def net_paths(
    grid: PanelGrid, outcome: np.ndarray, written: np.ndarray, added: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the paths over (units, periods), and the donors' serial covariance.

    The controls are those `written` in the formula, and those that the dictionary `added`.
    """
    count, known = grid.donors, grid.observed.copy()
    known[count:] &= ~grid.treated
    controls = np.concatenate([written, added])
    values = _levelled(grid, np.concatenate([outcome[None], controls]), known)
    left, whole = (np.sum(each[:, :count] ** 2, axis=(1, 2)) for each in (values[1:], controls))
    varies = left > ROUNDING * whole
    values, is_written = values[np.append(True, varies)], np.flatnonzero(varies) < len(written)
    paths = values[0]
    for _ in range(0 if grid.observed.all() and len(values) == 1 else _ROUNDS):
        donors = paths[:count] - paths[:count].mean(axis=1, keepdims=True)
        donors = donors / np.sqrt(count * np.mean(donors**2) + TINY)
        covariance = serial_covariance(donors) + donors.T @ donors + _FREE_LEVEL
        values = _filled(grid, values, covariance, donors)
        paths = values[0]
        if len(values) > 1:
            slopes = _slopes(values[:, :count], covariance, donors, is_written)
            paths = paths - np.tensordot(slopes, values[1:], 1)
    rounding = ROUNDING * np.abs(outcome).max()
    own = np.std(paths[count:], axis=1, where=known[count:]).max()
    if np.abs(paths[:count]).max() <= rounding < own:
        raise DataError(
            f"The outcomes of all {count} donors move in parallel, so they cannot show how far a "
            f"treated unit strays: by {own:.3g} before adoption. Add donors whose outcomes vary."
        )
    return paths, serial_covariance(paths[:count])
