"""The debiased survival curve under one arm, at every time at once.

Time is cut into short windows. In each, a hazard model predicts who dies, and weights on those at
risk correct it. Those who are censored hand their weight on to others like them (Efron, 1967), so
the weights are the nested representers of censoring. With no controls, this is Kaplan–Meier.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rieszreg.limits import MIN_ARM, PILOT_ROWS, ROUNDING, TINY
from rieszreg.overlap.propensity import some_rows
from rieszreg.solvers.glm import LOG, ridge_glm

_LEAVING = 0.08  # the share of those at risk that leaves in one window
_DEATHS_A_SPAN, _MOST_SPANS = 60, 4  # each span of time has its own hazard ratios
_RIDGE = 2.0  # in deaths, on standardized fits


class LifeTable:
    """Deaths come before the censorings that tie with them."""

    def __init__(self, time: np.ndarray, died: np.ndarray, weights: np.ndarray) -> None:
        self.times, self.codes = np.unique(time, return_inverse=True)
        at_risk = np.bincount(self.codes, weights)[::-1].cumsum()[::-1]
        hazards = np.bincount(self.codes, weights * died) / at_risk
        self._hazards, self._starts = np.r_[0, hazards.cumsum()], np.r_[0, self.times]
        self._heights = np.r_[1, np.cumprod(1 - hazards)]
        self._areas = np.r_[0, np.cumsum(np.diff(self._starts) * self._heights[:-1])]

    def cumulative_hazard(self, time: np.ndarray | float) -> np.ndarray:
        return self._hazards[self.times.searchsorted(time, "right")]

    def survival(self, time: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Give Kaplan–Meier's curve, and the area under it so far."""
        step = self.times.searchsorted(time, "right")
        heights = self._heights[step]
        return heights, self._areas[step] + (time - self._starts[step]) * heights


@dataclass(frozen=True)
class ArmSurvival:
    """Arrays have the rows last. The arm's own come after the others, in the order of time."""

    time: np.ndarray
    died: np.ndarray
    count: int  # of its own rows
    alpha: np.ndarray  # it makes those stand for the population
    population: np.ndarray  # each row's weight in the average
    mass: np.ndarray  # its sampling weight
    fits: np.ndarray  # held-out predictions of death and of censoring, under this arm

    @cached_property
    def _table(self) -> LifeTable:
        return LifeTable(*(each[-self.count :] for each in (self.time, self.died, self.mass)))

    @cached_property
    def _design(self) -> np.ndarray:
        """It holds a constant, and the fits that vary, standardized."""
        own = self.fits[:, -self.count :]
        varies = own.std(axis=1) > ROUNDING
        fits = (self.fits - own.mean(axis=1, keepdims=True))[varies] / own.std(axis=1)[varies, None]
        return np.vstack([np.ones(len(self.time)), fits])

    def _after(self, time: float) -> int:
        """Give the position of the arm's first row that outlasts a time."""
        others = len(self.time) - self.count
        return others + int(self.time[others:].searchsorted(time, "right"))

    def _hazard_ratios(self, start: float, stop: float) -> np.ndarray:
        """Fit proportional hazards within a span, as a Poisson regression on the time at risk."""
        first, hazard = self._after(start), self._table.cumulative_hazard
        rows = first + some_rows(len(self.time) - first, PILOT_ROWS)
        time, mass, design = self.time[rows], self.mass[rows], self._design[:, rows]
        exposure = hazard(np.minimum(time, stop)) - hazard(start)
        rate = (self.died[rows] & (time <= stop)) / np.maximum(exposure, TINY)
        index = ridge_glm(LOG, design, rate, exposure * mass / mass.mean(), _RIDGE) @ self._design
        return np.exp(np.minimum(index, index[first:].max()))

    def _ends(self, points: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the end of each window, with every row's relative hazard in it."""
        time, last = self.time[-self.count :], points.max()
        deaths = time[self.died[-self.count :] & (time <= last)]
        spans = np.clip(len(deaths) // _DEATHS_A_SPAN, 1, _MOST_SPANS)
        stops = np.unique([*deaths[np.arange(1, spans) * len(deaths) // spans], last])
        left = self.count * np.exp(-np.arange(_LEAVING, np.log(self.count), _LEAVING))
        ends = np.unique([*time[-left.astype(int).clip(1)], *stops, *points])
        for start, stop in pairwise([-1.0, *stops]):
            ratios = self._hazard_ratios(start, stop)
            yield from ((end, ratios) for end in ends[(start < ends) & (ends <= stop)])

    def scores(
        self, points: np.ndarray
    ) -> Iterator[tuple[float, np.ndarray, np.ndarray, np.ndarray]]:
        """At each point, yield it, each row's scores of being alive and of the time lived, and the
        weights on the arm's own outcomes. The points must lie within its follow-up."""
        design, mass, start = self._design, self.mass, -1.0
        alive, lived, weights = self.population * 1.0, np.zeros(len(mass)), self.alpha * 1.0
        totals = design @ (alive * mass)
        for end, ratios in self._ends(points):
            first, stop = self._after(start), self._after(end)
            own, leaving = weights[first:], slice(first, stop)
            own += _balancing_step(design[:, first:], own, mass[first:], totals)
            lived += (end - max(start, 0)) * alive
            dying, lost = np.zeros((2, len(own)))
            seen = mass[leaving] @ self.died[leaving]
            if seen:
                times = np.r_[max(start, 0), self.time[leaving], end]
                heights, areas = self._table.survival(times)
                heights[0] = 1.0 if start < 0 else heights[0]
                drop = heights[0] - heights[-1]
                chances = _chances(ratios, mass[first:], drop / heights[0])
                # Of the window's deaths, the share after each time, and the time that those lose.
                later = (heights - heights[-1]) / drop
                losses = (heights * (end - times) - (areas[-1] - areas)) / drop
                # A row that is censored in the window may yet die in the rest of it.
                odds = chances[leaving] / np.maximum(1 - chances[leaving] * (1 - later[1:-1]), TINY)
                died = self.died[leaving]
                dying[: stop - first] = np.where(died, 1.0, odds * later[1:-1])
                lost[: stop - first] = np.where(died, end - times[1:-1], odds * losses[1:-1])
                # The deaths that are seen also stand for those that are imputed.
                scaled = own * (drop / heights[0] * mass[first:].sum() / seen)
                lived -= losses[0] * chances * alive
                lived[first:] -= scaled * (lost - losses[0] * chances[first:])
                alive *= 1 - chances
                alive[first:] -= scaled * (dying - chances[first:])
            totals, start = design[:, first:] @ (own * mass[first:] * (1 - dying)), end
            weights[leaving] *= self.died[leaving] | (self.time[leaving] == points.max())
            if end in points:
                yield end, alive, lived, weights[-self.count :]


def _chances(ratios: np.ndarray, mass: np.ndarray, share: float) -> np.ndarray:
    """Give each row's chance of dying in a window, where this share of those at risk die.

    They are the last rows, and have this `mass`.
    """
    if share >= 1 - ROUNDING:
        return np.ones(len(ratios))
    own, shares = ratios[-len(mass) :], mass / mass.sum()
    baseline = -np.log1p(-share) / (shares @ own)
    surviving = shares * np.exp(-baseline * own)
    baseline += (surviving.sum() - (1 - share)) / (surviving @ own)  # one step of Newton's
    return -np.expm1(-baseline * ratios)


def _balancing_step(
    design: np.ndarray, weights: np.ndarray, mass: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Give the least change in the weights, relative to their size, that brings the design's sums
    to `totals`. The constant's is exact. A ridge spares the others where few rows are left."""
    sizes = np.abs(weights) + ROUNDING
    gram = (design * (sizes * mass)) @ design.T
    gram[1:, 1:] += MIN_ARM * gram[0, 0] / len(sizes) * np.eye(len(gram) - 1)
    return sizes * (np.linalg.solve(gram, totals - design @ (weights * mass)) @ design)
