"""Who adopts when, and the comparisons of two periods that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data.columns import show
from rieszreg.estimand.design import Batch
from rieszreg.exceptions import SizeError
from rieszreg.functionals.staggered.panel import Uncached
from rieszreg.functionals.staggered.periods import NEVER
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import combine
from rieszreg.limits import MIN_ARM, MIN_ROWS

MAX_CELLS = 20_000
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
class Timing(Uncached):
    """Arrays are over the rows. Periods and cohorts are positions among the `periods`."""

    name: str
    periods: pd.Index
    period: np.ndarray
    cohort: np.ndarray  # it is 0 where no period just before adoption is on record
    unit: np.ndarray | None
    not_yet: bool  # whether those who adopt later serve as comparisons too
    no_base: np.ndarray | None  # the rows that lack their controls

    @property
    def arms(self) -> dict[str, float]:
        """The sign of each arm. The effect is averaged over the last."""
        return CROSS_SECTION_ARMS if self.unit is None else PANEL_ARMS

    @cached_property
    def cohorts(self) -> list[int]:
        return np.setdiff1d(pd.unique(self.cohort), [0, NEVER]).tolist()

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

    def cells(self, universal: bool) -> list[Cell]:
        """List all comparisons, with or without rows. A `universal` base serves every period."""
        count = len(self.periods)
        if len(self.cohorts) * (count - 1) > MAX_CELLS:
            raise SizeError(
                f"{len(self.cohorts):,} cohorts in {count:,} periods are more than "
                f"{MAX_CELLS:,} group-time effects. Use longer periods or a shorter window."
            )
        if universal:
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
        cohort = np.where(after >= 0, self.cohort[before], 0)
        masks = [self.compared(cohort, cell), cohort == cell.cohort]
        arms = zip(self.arms.items(), masks, strict=True)
        return [Part(*arm, before[mask], after[mask]) for arm, mask in arms]

    def has_rows(self, cell: Cell) -> bool:
        """Tell whether each arm has a row, and the comparison enough to measure its noise."""
        sizes = [len(part.rows) for part in self.parts(cell)]
        compared = sizes[: len(sizes) // 2]
        return min(sizes) > 0 and min(compared) >= MIN_ARM and sum(sizes) >= MIN_ROWS

    def count_compared(self, cell: Cell, variance: Variance) -> int:
        """Count the clusters in a cell's comparison, or without clusters its rows."""
        compared = [part.rows for part in self.parts(cell) if part.arm.startswith("comparison")]
        counts = [count for rows in compared for count in variance.counts_among(rows)]
        return int(min(counts or map(len, compared)))

    def typical_comparison(self, cells: list[Cell]) -> tuple[Batch, pd.Categorical]:
        """Give the rows, outcome and arms of one comparison that stands for all.

        In a panel it has one row for each unit. The never treated take the cohorts' bases in turn.
        """
        adopting = sorted(cell.cohort for cell in cells if cell.event_time >= 0)
        middle, cohort = adopting[len(adopting) // 2], self.cohort
        treated = cohort <= middle if self.not_yet else cohort != NEVER
        rows = np.flatnonzero(cohort)
        if self.unit is None:
            code = 2 * treated + (self.period >= np.where(treated, cohort, middle))
        else:
            code = treated.astype(int)
            turns = np.random.default_rng(0).choice(adopting, self.units)[self.unit]
            base = np.where(treated, cohort, turns) - 1
            distance = np.abs(self.period - base)
            if self.no_base is not None:
                distance[self.no_base] += len(self.periods)
            rows = rows[np.argsort(distance[rows], kind="stable")]
            rows = np.sort(rows[np.unique(self.unit[rows], return_index=True)[1]])
        return Batch(rows, self._trend), pd.Categorical.from_codes(code, list(self.arms))

    def _trend(self, y: np.ndarray) -> np.ndarray:
        """Take out the means of periods and treated cells. In a panel, give the change to come."""
        on = self.period >= self.cohort
        cell = combine([self.period, np.where(on, self.cohort + 1, 0)], len(y))
        centred = y - (np.bincount(cell, y) / np.bincount(cell))[cell]
        if self.unit is None:
            return centred
        trend, total, count = np.zeros(len(y)), np.zeros(self.units), np.zeros(self.units)
        for rows in self.by_period[::-1]:
            units = self.unit[rows]
            trend[rows] = (total[units] - count[units] * centred[rows]) / count[units].clip(1)
            total[units] += centred[rows]
            count[units] += 1
        return trend
