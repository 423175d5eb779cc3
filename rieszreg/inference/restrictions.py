"""Tests of linear restrictions on several ratios, which allow their denominators to be weak."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import brentq, minimize

from rieszreg.inference.intervals import Inference, critical_values, on_tangent, upper_tail
from rieszreg.limits import ROUNDING

_STARTS = 60
_POLISHED = 3
_FAR = 1e6  # standard errors


def combines_ratios(inference: Inference, matrix: np.ndarray) -> bool:
    """Tell whether the restrictions name several rows, of which some have a noisy denominator
    or a log scale."""
    named = np.atleast_2d(matrix).any(axis=0)
    # A bound on the bias is allowed for by the usual test, and not here.
    if named.sum() < 2 or inference.bias is not None:
        return False
    is_noisy = inference.denominators is not None and inference.denominator_variance[named].any()
    return bool(is_noisy or np.isfinite(inference.heights[named]).any())


class Restrictions:
    """It tests Rθ = q by the least Anderson–Rubin statistic among the θ that satisfy it.

    With δ = θ̂ − θ, that statistic is δ′V(δ)⁻¹δ, where V(δ) is the covariance of the numerators less
    θ times the denominators. The least is at most χ² with the rank of R (Guggenberger, Kleibergen,
    Mavroeidis and Chen, 2012), and is Wald's statistic where all denominators are strong. On the
    log scale, δ is a gap of logarithms.
    """

    def __init__(self, inference: Inference, matrix: np.ndarray) -> None:
        matrix = np.atleast_2d(matrix)
        named = np.flatnonzero(matrix.any(axis=0))
        rows = inference.subset(named)
        below, between = np.zeros((2, 1, 1)) if rows.denominators is None else rows.denominators
        size = np.where(rows.se > 0, rows.se, 1.0)
        self._centres, self._df = matrix[:, named] @ rows.centres, rows.df.min()
        self._matrix = matrix[:, named] * size  # δ is in standard errors from here on
        self._above = rows.covariance / size / size[:, None] + ROUNDING * np.eye(len(size))
        self._below, self._between = below + 0 * self._above, between / size[:, None]
        self._heights = rows.heights / size
        self._lengths = np.linalg.norm(self._matrix, axis=1)
        self._matrix /= self._lengths[:, None]
        self._free = null_space(self._matrix)

    def _statistic(self, steps: np.ndarray, origin: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the statistic and its gradient, some steps along the restrictions from `origin`."""
        gap, stretch = on_tangent(origin + self._free @ steps, self._heights)
        mixed = self._between * gap
        variance = self._above + mixed + mixed.T + self._below * np.outer(gap, gap)
        solved = np.linalg.solve(variance + ROUNDING * np.diag(variance.diagonal()), gap)
        slopes = 2 * solved * (1 - solved @ self._between - self._below @ (gap * solved))
        return float(gap @ solved), (slopes * stretch) @ self._free

    def least(self, target: np.ndarray | float) -> float:
        """Minimize from several starts: any one weak ratio may take up the whole departure."""
        departure = (self._centres - target) / self._lengths
        origin = np.linalg.lstsq(self._matrix, departure)[0]
        if not self._free.size:
            return self._statistic(np.empty(0), origin)[0]
        rng, starts = np.random.default_rng(0), [np.zeros(self._free.shape[1])]
        for _ in range(_STARTS):
            # This is the nearest point when the rows are given very unequal weights.
            weights = np.exp(3 * rng.standard_normal(len(origin)))
            steps = np.linalg.lstsq(self._free * weights[:, None], -origin * weights)[0]
            starts += [steps, steps + rng.standard_cauchy(len(steps))]
        starts.sort(key=lambda steps: self._statistic(steps, origin)[0])
        found = (minimize(self._statistic, s, (origin,), jac=True) for s in starts[:_POLISHED])
        return max(min(float(each.fun) for each in found), 0.0)

    def signed_root(self, target: float) -> float:
        """Give the t statistic of a single restriction."""
        return float(np.sign(self._centres[0] - target) * np.sqrt(self.least(target)))

    def limits(self, alpha: float) -> tuple[float, float]:
        """Give the ends of the values of a single combination that the test accepts."""
        square = float(critical_values(alpha / 2, self._df)) ** 2
        if square * self._below.diagonal().max() >= 1:
            return -np.inf, np.inf

        def end(side: float) -> float:
            def excess(reach: float) -> float:
                return self.least(self._centres + side * self._lengths * np.expm1(reach)) - square

            if excess(np.log(_FAR)) <= 0:
                return side * np.inf
            reach = np.expm1(brentq(excess, 0, np.log(_FAR), xtol=1e-7))
            return float(self._centres[0] + side * self._lengths[0] * reach)

        return end(-1), end(1)


class OneByOne:
    """It tests each row of R alone, and gives its interval."""

    def __init__(self, inference: Inference, matrix: np.ndarray) -> None:
        self.contrasts = inference.mapped(matrix)
        combining = [i for i, row in enumerate(matrix) if combines_ratios(inference, row)]
        self._combining = {i: Restrictions(inference, matrix[i]) for i in combining}

    def test(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the t statistics and their p-values."""
        departures = replace(self.contrasts, null=target)
        statistics, pvalues = departures.statistics, departures.pvalues
        for i, restriction in self._combining.items():
            statistics[i] = restriction.signed_root(target[i])
            pvalues[i] = 2 * upper_tail(np.abs(statistics[i]), departures.df[i])
        return statistics, pvalues

    def limits(self, alpha: float = 0.05) -> np.ndarray:
        """Give the intervals, over (rows of R, 2)."""
        limits = np.column_stack(self.contrasts.limits(alpha))
        for i, restriction in self._combining.items():
            limits[i] = restriction.limits(alpha)
        return limits
