"""The rows as a grid of units by periods, with the donors first, and each unit's path on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.data.columns import codes, levels, show
from rieszreg.dictionary.matrices import Matrix, dense
from rieszreg.estimand.inputs import Inputs
from rieszreg.exceptions import DataError, SizeError, listing
from rieszreg.functionals.staggered.panel import Panel
from rieszreg.functionals.staggered.periods import NEVER
from rieszreg.functionals.synthetic.weights import serial_covariance
from rieszreg.limits import HELD_VALUES, MAX_FACTORED, MIN_ARM, ROUNDING, ROWS_PER_COLUMN, TINY
from rieszreg.solvers.ridge import Ridge

MIN_BEFORE = 3  # periods, for at least one treated unit
_ROUNDS = 3  # the covariance, the gaps and the slopes each depend on the others
_SWEEPS = 20
_FREE_LEVEL = 1e4  # the variance of a unit's level, beside that of its path


@dataclass(frozen=True, eq=False)
class PanelGrid:
    """Periods are positions among those that are kept."""

    units: pd.Index
    periods: pd.Index
    donors: int
    start: np.ndarray  # each treated unit's first period after its last untreated record
    since: np.ndarray  # periods since adoption, over (treated units, periods)
    mass: np.ndarray  # the mean weight of each treated unit's treated cells
    observed: np.ndarray  # over (units, periods)
    shares: Matrix  # of each row in its cell's mean, over (rows, cells)
    notes: list[str]

    def means(self, values: Matrix) -> np.ndarray:
        """Take values over (k, rows) to (k, units, periods), with zeros in the empty cells."""
        return dense(values @ self.shares).reshape(values.shape[0], *self.observed.shape)

    @property
    def treated(self) -> np.ndarray:
        """It marks the cells that have an effect, over (treated units, periods)."""
        return self.observed[self.donors :] & (self.since >= 0)

    @property
    def treated_shares(self) -> np.ndarray:
        """It gives the weight of each of those cells in the mean effect."""
        masses = self.treated * self.mass[:, None]
        return masses / masses.sum()


def read_grid(data: Inputs, panel: Panel) -> PanelGrid:
    """Keep the units and periods that can be compared. A row that lacks a control is a gap."""
    call, periods, owners = data.call, panel.periods, data.sample.column(str(panel.owner))
    units = levels(owners)
    cell = (codes(owners, units), panel.period)
    first = np.empty(len(units), int)
    first[cell[0]] = panel.cohort
    weights = np.ones(len(owners)) if data.weights is None else data.weights
    if panel.incomplete is not None:
        weights = weights * ~panel.incomplete
    count = int(np.sum(first != NEVER))
    if len(periods) > MAX_FACTORED or len(units) * max(len(periods), count) > HELD_VALUES:
        raise SizeError(
            f"{call} has {len(units):,} units, {count:,} of them treated, in {len(periods):,} "
            f"periods. It takes {MAX_FACTORED:,} periods, and {HELD_VALUES:,} cells or pairs of a "
            "unit and a treated unit. Use longer periods or fewer donors, or did() for many "
            "treated units."
        )
    if not count:
        raise DataError(f"{call} finds no unit that is treated by {show(periods[-1])}.")
    mass, time, notes = np.zeros((len(units), len(periods))), np.arange(len(periods)), []
    np.add.at(mass, cell, weights)
    seen = mass > 0
    untreated = seen & (time < first[:, None])
    # Where too few are never treated, the last to adopt are donors and the panel ends before them.
    end = min(np.sort(first)[-min(MIN_ARM, len(first))], len(periods))
    end = end if (first[untreated.any(axis=1)] < end).any() else len(periods)
    is_donor = first >= end
    donors = np.flatnonzero(is_donor & (2 * seen[:, :end].sum(axis=1) > end))
    if len(donors) < MIN_ARM:
        raise DataError(
            f"Too few donors: {call} has {len(donors)} untreated units that are seen in most of "
            f"the {end} periods, and needs {MIN_ARM}. Add untreated units, or shorten the panel."
        )
    kept = np.flatnonzero((time < end) & (2 * seen[donors].sum(axis=0) > len(donors)))
    before = untreated[:, kept]
    treated = np.flatnonzero(~is_donor & before.any(axis=1) & (seen[:, kept] & ~before).any(axis=1))
    most = before[treated].sum(axis=1).max(initial=0)
    if most < MIN_BEFORE:
        raise DataError(
            f"Too few periods: {call} has {most} before adoption, and needs {MIN_BEFORE} and one "
            "after it. Add earlier periods. The treatment must be 1 only while a unit is treated."
        )
    last = np.flatnonzero((seen & ~untreated)[np.ix_(treated, kept)].any(axis=0))[-1]
    kept, order = kept[: last + 1], np.concatenate([donors, treated])
    lost = ~np.isin(np.arange(len(units)), order)
    for names, why in [
        (periods[np.setdiff1d(time[: kept[-1]], kept)], "periods that most donors lack"),
        (periods[end:], f"periods with fewer than {MIN_ARM} untreated units"),
        (units[lost & is_donor], "untreated units that lack half the periods"),
        (units[lost & ~is_donor], "treated units that are not seen both before and after adoption"),
    ]:
        if len(names):
            notes.append(f"It leaves out the {why}: {listing([*map(show, names)])}.")
    observed = seen[np.ix_(order, kept)]
    if not observed.all():
        notes.append(
            f"{np.sum(~observed):,} cells are missing. Untreated ones are predicted from the "
            "unit's other periods, and treated ones have no effect in the means."
        )
    place = np.full(mass.shape, -1)
    place[np.ix_(order, kept)] = np.arange(observed.size).reshape(observed.shape)
    rows = np.flatnonzero((place[cell] >= 0) & (weights > 0))
    entries = weights[rows] / mass[cell][rows], (rows, place[cell][rows])
    shares = sparse.csr_array(entries, shape=(len(weights), observed.size))
    since = kept - first[treated, None]
    start = len(kept) - untreated[np.ix_(treated, kept)][:, ::-1].argmax(axis=1)
    on = observed[len(donors) :] & (since >= 0)
    own = np.mean(mass[np.ix_(treated, kept)], axis=1, where=on)
    periods = periods[kept].rename(panel.time)
    return PanelGrid(units[order], periods, len(donors), start, since, own, observed, shares, notes)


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
    """Give the paths about the donors' mean, with gaps filled and controls taken out, and the
    donors' serial covariance.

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
