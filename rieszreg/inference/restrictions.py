"""Tests of linear restrictions on several ratios, which allow their denominators to be weak."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rieszreg.inference.intervals import Inference, critical_values, upper_tail


def combines_ratios(inference: Inference, matrix: np.ndarray) -> bool:
    """Tell whether the restrictions rest on several rows, of which some have a noisy denominator
    or a log scale."""
    named, system = np.atleast_2d(matrix).any(axis=0), inference.system
    # A bound on the bias is allowed for by the usual test, and not here.
    if inference.bias is not None:
        return False
    if named.sum() < 2:
        return bool(system and system.coupled[named].any())
    is_noisy = system is not None and inference.denominator_variance[named].any()
    return bool(is_noisy or np.isfinite(inference.heights[named]).any())


class OneByOne:
    """It tests each row of R alone, and gives its interval."""

    def __init__(self, inference: Inference, matrix: np.ndarray) -> None:
        self.contrasts = inference.mapped(matrix)
        combining = [i for i, row in enumerate(matrix) if combines_ratios(inference, row)]
        self._combining = {i: inference.restricted(matrix[i]) for i in combining}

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
        critical = critical_values(alpha / 2, self.contrasts.df)
        for i, restriction in self._combining.items():
            limits[i] = restriction.limits(critical[i])
        return limits
