"""Anderson–Rubin tests for estimates that solve b = A·θ, where A is noisy and may be near singular.

A ratio is the case of one equation. Each system is multiplied through by the inverse of its
estimated A, so that the moments at θ are δ = θ̂ − θ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import eigh, null_space
from scipy.optimize import brentq, minimize
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rieszreg.limits import ROUNDING, TINY

# Several weak systems give the statistic several local minima. So many points are drawn, and the
# search starts from the best few of them.
_STARTS, _POLISHED = 60, 3


def on_tangent(gaps: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give h·log(h / (h − gap)) and its slope in the gap, which stays as it is where h is NaN.

    That is a gap of logarithms in the estimate's own units, so the standard error still applies.
    Past the floor, it goes on as a steep line.
    """
    left = 1 - gaps / heights
    kept = np.maximum(left, ROUNDING)
    bent = heights * (1 - left / kept - np.log(kept))
    return np.where(np.isnan(heights), gaps, bent), np.where(np.isnan(heights), 1.0, 1 / kept)


@dataclass(frozen=True)
class System:
    """The noise in k estimates and in the entries of A."""

    entries: np.ndarray  # over (2, entries): the equation, and the estimate that is multiplied
    covariance: np.ndarray  # of the estimates, and then the entries
    block: np.ndarray  # a code that the estimates share which are solved together
    shown: np.ndarray  # the estimates of a table. The others may still be solved with them

    @classmethod
    def of(cls, entries: np.ndarray, covariance: np.ndarray) -> System:
        k = len(covariance) - entries.shape[1]
        links = coo_array((np.ones(entries.shape[1]), tuple(entries)), (k, k))
        return cls(entries, covariance, connected_components(links)[1], np.arange(k))

    def subset(self, rows: np.ndarray) -> System:
        return replace(self, shown=self.shown[rows])

    @property
    def coupled(self) -> np.ndarray:
        """It marks the rows that are solved together with others."""
        return np.bincount(self.block)[self.block[self.shown]] > 1


class Restrictions:
    """It tests Rθ = q by the least Anderson–Rubin statistic among the θ that satisfy it.

    That statistic is δ′V(δ)⁻¹δ, where V(δ) is the covariance of b − A·θ. The least is at most χ²
    with the rank of R (Guggenberger, Kleibergen, Mavroeidis and Chen, 2012), and is Wald's
    statistic where A is precise. On the log scale, δ is a gap of logarithms.
    """

    def __init__(
        self, system: System, matrix: np.ndarray, centres: np.ndarray, heights: np.ndarray
    ) -> None:
        """R is `matrix`. Its columns are the rows that are shown, as for `Inference.heights`."""
        matrix, k = np.atleast_2d(matrix), len(system.block)
        whole, every_height = np.zeros((len(matrix), k)), np.full(k, np.nan)
        whole[:, system.shown], every_height[system.shown] = matrix, heights
        blocks = np.unique(system.block[whole.any(axis=0)])
        rows = np.flatnonzero(np.isin(system.block, blocks))
        own = np.flatnonzero(np.isin(system.entries[0], rows))
        equation, factor = rows.searchsorted(system.entries[:, own])
        size = np.sqrt(system.covariance[rows, rows])
        size = np.where(size > 0, size, 1.0)  # δ is in standard errors from here on
        scale, used = np.append(size, size[equation] / size[factor]), np.append(rows, k + own)
        self._covariance = system.covariance[np.ix_(used, used)] / scale / scale[:, None]
        self._covariance += ROUNDING * np.diag(self._covariance.diagonal() + (used < k))
        # Each noisy term enters one equation, times one coordinate of (s, s·δ).
        self._equations = np.eye(len(rows))[:, np.append(np.arange(len(rows)), equation)]
        self._factors = np.append(np.zeros(len(rows), int), 1 + factor)
        self._lengths = np.linalg.norm(whole[:, rows] * size, axis=1)
        self._matrix = whole[:, rows] * size / self._lengths[:, None]
        self._free, self._heights = null_space(self._matrix), every_height[rows] / size
        self._centres, self._is_one_system = matrix @ centres, len(blocks) == 1

    def _statistic(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the statistic and its gradient at (s, s·δ), where s = 0 stands for infinity."""
        gaps, stretch = on_tangent(point[1:], self._heights)
        loadings = self._equations * np.append(point[0], gaps)[self._factors]
        mixed = loadings @ self._covariance
        solved = np.linalg.solve(mixed @ loadings.T + TINY * np.eye(len(gaps)), gaps)
        terms = (solved @ self._equations) * (solved @ mixed)
        slopes = 2 * (np.append(0, solved) - np.bincount(self._factors, terms, len(point)))
        return float(gaps @ solved), slopes * np.append(1, stretch)

    @cached_property
    def _pencil(self) -> tuple[np.ndarray, np.ndarray]:
        """Two quadratic forms, whose ratio is the statistic in one system with equal variances."""
        k = len(self._equations)
        precision = np.linalg.inv(self._covariance[:k, :k])
        factors = np.eye(k + 1)[:, self._factors]
        traces = self._equations.T @ precision @ self._equations * self._covariance
        return np.pad(precision, (1, 0)), factors @ traces @ factors.T / k

    def least(self, target: np.ndarray | float) -> float:
        """Minimize over the points `origin + basis @ steps`."""
        nearest = np.linalg.lstsq(self._matrix, (self._centres - target) / self._lengths)[0]
        origin, basis = np.append(1, nearest), np.pad(self._free, ((1, 0), (0, 0)))
        if not self._free.size:
            return self._statistic(origin)[0]
        if self._is_one_system:  # start from LIML's answer, and let the search cross infinity
            origin, basis = 0 * origin, np.column_stack([origin / np.linalg.norm(origin), basis])
            above, below = (basis.T @ form @ basis for form in self._pencil)
            vectors = eigh(above, below + ROUNDING * below.max() * np.eye(len(below)))[1]
            starts = list((vectors / np.linalg.norm(vectors, axis=0)).T)
        else:  # any one weak system may take up the whole departure
            rng, starts = np.random.default_rng(0), [np.zeros(basis.shape[1])]
            for _ in range(_STARTS):
                # This is the nearest point when the rows are given very unequal weights.
                weights = np.exp(3 * rng.standard_normal(len(nearest)))
                steps = np.linalg.lstsq(self._free * weights[:, None], -nearest * weights)[0]
                starts += [steps, steps + rng.standard_cauchy(len(steps))]

        def statistic(steps: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = self._statistic(origin + basis @ steps)
            return value, slopes @ basis

        starts.sort(key=lambda steps: statistic(steps)[0])
        best = starts[: 1 if self._is_one_system else _POLISHED]
        return max(min(float(minimize(statistic, steps, jac=True).fun) for steps in best), 0.0)

    def signed_root(self, target: float) -> float:
        """Give the t statistic of a single restriction."""
        return float(np.sign(self._centres[0] - target) * np.sqrt(self.least(target)))

    def limits(self, critical: float) -> tuple[float, float]:
        """Give the ends of the values of a single combination that the test accepts."""
        centre, length = self._centres[0], self._lengths[0]
        far = np.log(1 / ROUNDING) / 2  # any further, and the estimate's own variance is rounding

        def excess(reach: float, side: float) -> float:
            return np.sqrt(self.least(centre + side * length * np.expm1(reach))) - critical

        def end(side: float) -> float:
            low, high = 0.0, np.log1p(2 * critical)
            if excess(high, side) <= 0:
                low, high = high, far
            return centre + side * length * np.expm1(brentq(excess, low, high, (side,), xtol=1e-7))

        if min(excess(far, side) for side in (-1, 1)) <= 0:
            return -np.inf, np.inf
        return end(-1), end(1)
