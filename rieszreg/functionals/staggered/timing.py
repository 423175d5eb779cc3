"""Who adopts when, and the comparisons of two periods that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data.columns import Values, show
from rieszreg.exceptions import DataError, SizeError
from rieszreg.limits import MIN_ARM, MIN_ROWS

MAX_CELLS = 20_000
NEVER = np.iinfo(np.int32).max
UNKNOWN = -1  # no period just before adoption is on record
PANEL_ARMS = {"comparison": -1.0, "treated": 1.0}
CROSS_SECTION_ARMS = {
    "comparison before": 1.0,
    "comparison after": -1.0,
    "treated before": -1.0,
    "treated after": 1.0,
}


class Cell(NamedTuple):
    """One cohort's change from a base period to another. All are positions among the periods."""

    base: int
    period: int
    cohort: int

    @property
    def event_time(self) -> int:
        return self.period - self.cohort


class Part(NamedTuple):
    """One arm of a cell. In a panel its rows are of the base period, and its outcome a change."""

    arm: str
    sign: float
    rows: np.ndarray
    other_rows: np.ndarray | None = None  # the same units in the cell's other period

    def outcome(self, y: np.ndarray) -> np.ndarray:
        return y[self.rows] if self.other_rows is None else y[self.other_rows] - y[self.rows]

    def level(self, y: np.ndarray) -> np.ndarray:
        """Give the outcome in the cell's own period, and not its change."""
        return y[self.rows if self.other_rows is None else self.other_rows]


@dataclass(frozen=True, eq=False)
class Timing:
    """Arrays are over the rows. Periods and cohorts are positions among the `periods`."""

    name: str
    periods: pd.Index
    period: np.ndarray
    cohort: np.ndarray
    unit: np.ndarray | None
    not_yet: bool  # whether those who adopt later serve as comparisons too
    universal: bool  # whether periods before adoption have the same base as those after it
    no_base: np.ndarray | None = None  # the rows that lack their controls

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def arms(self) -> dict[str, float]:
        """The sign of each arm. The effect is averaged over the last."""
        return CROSS_SECTION_ARMS if self.unit is None else PANEL_ARMS

    @cached_property
    def cohorts(self) -> list[int]:
        return np.setdiff1d(pd.unique(self.cohort), [UNKNOWN, NEVER]).tolist()

    @cached_property
    def by_period(self) -> list[np.ndarray]:
        order = np.argsort(self.period, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.period))[:-1])

    @cached_property
    def units(self) -> int:
        return 0 if self.unit is None else int(self.unit.max()) + 1

    @cached_property
    def shown(self) -> list[str]:
        return [show(period) for period in self.periods]

    def label(self, cell: Cell) -> str:
        return f"cohort {self.shown[cell.cohort]}, {self.name} {self.shown[cell.period]}"

    def cells(self) -> list[Cell]:
        """List every cohort's comparisons, whether or not they have rows."""
        count = len(self.periods)
        if len(self.cohorts) * (count - 1) > MAX_CELLS:
            raise SizeError(
                f"{len(self.cohorts):,} cohorts in {count:,} periods are more than "
                f"{MAX_CELLS:,} group-time effects. Use longer periods or a shorter window."
            )
        if self.universal:
            return [Cell(g - 1, t, g) for g in self.cohorts for t in range(count) if t != g - 1]
        return [Cell(min(g, t) - 1, t, g) for g in self.cohorts for t in range(1, count)]

    def compared(self, cohort: np.ndarray, cell: Cell) -> np.ndarray:
        """Mark the cohorts that serve as the cell's comparison."""
        if not self.not_yet:
            return cohort == NEVER
        return (cohort > max(cell.period, cell.base)) & (cohort != cell.cohort)

    def parts(self, cell: Cell) -> list[Part]:
        """Give the cell's rows in each of the `arms`."""
        before, after = self.by_period[cell.base], self.by_period[cell.period]
        if self.unit is None:
            cohorts = [(rows, self.cohort[rows]) for rows in (before, after)]
            each = [rows[self.compared(cohort, cell)] for rows, cohort in cohorts]
            each += [rows[cohort == cell.cohort] for rows, cohort in cohorts]
            return [Part(*arm, rows) for arm, rows in zip(self.arms.items(), each, strict=True)]
        if self.no_base is not None:
            before = before[~self.no_base[before]]
        row_after = np.full(self.units, -1)
        row_after[self.unit[after]] = after
        after = row_after[self.unit[before]]
        cohort = np.where(after >= 0, self.cohort[before], UNKNOWN)
        masks = [self.compared(cohort, cell), cohort == cell.cohort]
        arms = zip(self.arms.items(), masks, strict=True)
        return [Part(*arm, before[mask], after[mask]) for arm, mask in arms]

    def has_rows(self, parts: list[Part]) -> bool:
        """Tell whether each arm has a row, and the comparison enough to measure its noise."""
        sizes = [len(part.rows) for part in parts]
        compared = sizes[: len(sizes) // 2]
        return min(sizes) > 0 and min(compared) >= MIN_ARM and sum(sizes) >= MIN_ROWS


def cohorts_from_treatment(
    on: np.ndarray, period: np.ndarray, owners: Values, name: str, owner: str, time: str
) -> np.ndarray:
    """Give the period in which each row's unit or group is first treated."""
    ids, names = pd.factorize(owners)
    first, last_untreated = np.full(len(names), NEVER), np.full(len(names), -1)
    np.minimum.at(first, ids[on], period[on])
    np.maximum.at(last_untreated, ids[~on], period[~on])
    reversed_ = last_untreated >= first
    if reversed_.any():
        raise DataError(
            f"{name!r} is both on and off, or switches off again, for {owner} "
            f"{show(names[reversed_.argmax()])}. It must be 0 until adoption and 1 from then on, "
            f"as data.groupby({owner!r})[{name!r}].cummax() is on rows sorted by time. For a "
            f"treatment that ends, use 'y ~ att({name}) | x | {owner} + {time}', which learns the "
            "untreated outcome from the untreated rows."
        )
    first[(first != NEVER) & ((first == 0) | (last_untreated != first - 1))] = UNKNOWN
    return first[ids]


def cohorts_from_dates(
    position: np.ndarray, count: int, owners: Values | None, name: str, owner: str | None
) -> np.ndarray:
    """Do the same from each row's `position` of adoption. One row may speak for its unit."""
    if owners is not None:
        ids, names = pd.factorize(owners)
        first = np.full(len(names), count)
        np.minimum.at(first, ids, position)
        differs = (position < count) & (position != first[ids])
        if differs.any():
            raise DataError(
                f"adoption={name} has more than one date for {owner} "
                f"{show(names[ids[differs.argmax()]])}. Give each the date of its first treatment."
            )
        position = first[ids]
    return np.select([position == 0, position == count], [UNKNOWN, NEVER], position)
