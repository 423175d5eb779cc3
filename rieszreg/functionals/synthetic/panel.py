"""The rows as a grid of units by periods, with the donors first."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.data.columns import show
from rieszreg.dictionary.matrices import Matrix, dense
from rieszreg.exceptions import DataError, SizeError, listing
from rieszreg.functionals.staggered.timing import NEVER
from rieszreg.limits import HELD_VALUES, MIN_ARM

MIN_BEFORE = 3  # periods, for at least one treated unit
MAX_PERIODS = 2_000  # the cost is their cube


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


def _check_size(call: str, units: int, periods: int, treated: int) -> None:
    if periods > MAX_PERIODS or units * max(periods, treated) > HELD_VALUES:
        raise SizeError(
            f"{call} has {units:,} units, {treated:,} of them treated, in {periods:,} periods. It "
            f"takes {MAX_PERIODS:,} periods, and {HELD_VALUES:,} cells or pairs of a unit and a "
            "treated unit. Use longer periods or fewer donors, or did() for many treated units."
        )


def read_grid(
    call: str,
    units: pd.Index,
    periods: pd.Index,
    cell: tuple[np.ndarray, np.ndarray],
    first: np.ndarray,
    weights: np.ndarray,
) -> PanelGrid:
    """Keep the units and periods that can be compared.

    `cell` has each row's unit and period, and `first` each unit's adoption. A row without weight
    is a gap.
    """
    _check_size(call, len(units), len(periods), int(np.sum(first != NEVER)))
    if (first == NEVER).all():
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
    return PanelGrid(
        units[order], periods[kept], len(donors), start, since, own, observed, shares, notes
    )
