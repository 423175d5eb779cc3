"""Intervals for an effect whose trend may depart from parallel by a multiple of its largest
departure before adoption: the relative magnitudes of Rambachan and Roth (2023)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

from rieszreg.inference.intervals import Inference, critical_values
from rieszreg.limits import ROUNDING, TINY

_GAPS = np.append(np.linspace(0, 3, 31), np.inf)[:, None]  # in standard errors
_NODES = (np.arange(100) + 0.5) / 100
_ANGLES = np.pi * np.linspace(0, 1, 40) ** 2  # whose cosines are the correlations of a table


@lru_cache
def _tails(alpha: float) -> np.ndarray:
    rho, tail = np.cos(_ANGLES)[:, None, None], np.full(len(_ANGLES), alpha)
    rest = np.sqrt(np.maximum(1 - rho**2, ROUNDING))
    for _ in range(5):
        first = -ndtri(tail[:, None, None] * _NODES)  # an error beyond the limit
        other = rho * first + ndtri(tail)[:, None, None]
        both = ndtr((other + _GAPS) / rest) + ndtr((other - _GAPS) / rest)
        tail = alpha / both.mean(axis=2).max(axis=1)
    return tail


def tail_between(correlation: np.ndarray, alpha: float) -> np.ndarray:
    """Give the tail for limits around two estimates that hold any point between their means.

    A point at one mean is missed only if both estimates lie far to the same side. So the tail is
    alpha where their errors differ, and falls to alpha / 2 as they become one (Imbens and Manski,
    2004). It allows for the worst gap between the means.
    """
    return np.interp(np.arccos(correlation.clip(-1, 1)), _ANGLES, _tails(alpha))


@dataclass(frozen=True)
class RelativeMagnitudes:
    """The true effect lies within ± multiple × periods × the largest change, of the estimand.

    Which change is the largest is not known, so a value is kept if any of them could explain it.
    """

    estimates: Inference  # the effect, and then each one-period change before adoption
    periods: float  # over which departures add up, from the last untreated one
    alpha: float

    def limits(self, multiple: float) -> tuple[float, float]:
        """They always hold the ordinary interval, which is that of no change."""
        centres, covariance = self.estimates.centres, self.estimates.covariance
        reach = multiple * self.periods * (np.arange(len(centres)) > 0)
        effect, change = covariance[0, 0], reach**2 * covariance.diagonal()
        signs = np.array([[-1.0], [1.0]])
        se = np.sqrt(np.maximum(effect + change + 2 * signs * reach * covariance[0], 0))
        tail = tail_between((effect - change) / np.maximum(se.prod(axis=0), TINY), self.alpha)
        df, share = self.estimates.df, change / np.maximum(effect + change, TINY)
        blended = 1 / np.maximum((1 - share) / df[0] + share / df, TINY)
        ends, margins = centres[0] + signs * reach * centres, critical_values(tail, blended) * se
        return float((ends - margins).min()), float((ends + margins).max())

    def breakdown(self) -> float:
        """Give the least multiple whose interval holds zero."""

        def clearance(multiple: float) -> float:
            lower, upper = self.limits(multiple)
            return max(lower, -upper)

        if clearance(0) <= 0:
            return 0.0
        enough = next((m for m in 4.0 ** np.arange(20) if clearance(m) <= 0), np.inf)
        return float(brentq(clearance, 0, enough, rtol=1e-6)) if enough < np.inf else np.inf
