"""Quantiles of estimated distribution functions, and intervals for their differences.

A distribution function's error is close to normal for any outcome, and a quantile's is not. So
limits are found among probabilities, and then mapped to the outcome's values.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rieszreg.inference.intervals import Inference, critical_values, joint_tail
from rieszreg.limits import ROUNDING

_ANGLES = np.linspace(0, 2 * np.pi, 240, endpoint=False)
_SECANTS = (1.96, 4.0)  # in standard errors; the second serves where the first sees no slope
_LARGEST_STATISTIC = 40.0  # a normal p-value is zero there, and a round number reads as a cap


@dataclass(frozen=True)
class Distribution:
    """A step function: `chances`, which never fall, are P(Y ≤ value) at the sorted `values`."""

    values: np.ndarray
    chances: np.ndarray
    rows: int

    def position(self, chance: np.ndarray | float) -> np.ndarray:
        """Find the first value whose chance reaches this one."""
        return np.minimum(self.chances.searchsorted(chance - ROUNDING), len(self.values) - 1)

    def nearest_step(self, level: float) -> int:
        """Find the step whose error decides this quantile. The last is one, and has no error."""
        at = int(self.position(level))
        steps = np.clip([at, at - 1], 0, max(len(self.values) - 2, 0))
        return int(steps[np.abs(self.chances[steps] - level).argmin()])

    def quantiles(self, level: float, se: float, errors: np.ndarray) -> np.ndarray:
        """Give the quantile if the distribution function errs by each of these multiples of `se`.

        Errors are added on the arcsine scale, on which a share's variance is constant. With less
        than one effective row beyond it, a quantile may lie anywhere past the data.
        """
        one_row = se / np.sqrt(level * (1 - level))
        angle = np.arcsin(np.sqrt(level)) + errors * one_row / 2
        inside = self.values[self.position(np.sin(angle) ** 2)]
        least = 0.0 if self.values[0] == 0 else -np.inf  # as for earnings and counts
        return np.select([angle < one_row, angle > np.pi / 2 - one_row], [least, np.inf], inside)

    def slope(self, level: float, se: float) -> float:
        """Give the quantile function's rise for each unit of chance, over the likely errors."""
        for reach in _SECANTS:
            points = self.quantiles(level, se, reach * np.linspace(-1, 1, 9))
            points = points.clip(self.values[0], self.values[-1])
            below, above = points[4] - points[0], points[8] - points[4]
            if below or above:
                # Beside a mass, the quantile can err by the whole of the step on one side.
                stepped = points[4] in (points[3], points[5])
                return float(max(below, above) if stepped else (below + above) / 2) / (reach * se)
        return 0.0


@dataclass(frozen=True)
class QuantileGap:
    """One distribution's quantile less another's. `covariance`, 2 × 2, is that of the two
    distribution functions at their quantiles."""

    first: Distribution
    second: Distribution
    level: float
    covariance: np.ndarray
    df: float

    @property
    def estimate(self) -> float:
        first, second = (d.values[d.position(self.level)] for d in (self.first, self.second))
        return float(first - second)

    def limits(self, critical: float) -> tuple[float, float]:
        """Give the range of the gap over the errors' ellipse of this radius.

        Where both quantile functions are straight, that is the estimate ± critical × its error.
        """
        se = np.sqrt(np.diag(self.covariance))
        correlation = self.covariance[0, 1] / se.prod() if se.all() else 0.0
        lag = np.arccos(np.clip(correlation, -1, 1))
        first = self.first.quantiles(self.level, se[0], critical * np.cos(_ANGLES))
        second = self.second.quantiles(self.level, se[1], critical * np.cos(_ANGLES - lag))
        with np.errstate(invalid="ignore"):  # two infinite quantiles say nothing of their gap
            gaps = np.append(first - second, self.estimate)
        return (-np.inf, np.inf) if np.isnan(gaps).any() else (gaps.min(), gaps.max())

    @cached_property
    def statistic(self) -> float:
        """It gives the radius at which the limits reach zero, with the sign of the estimate."""
        low, high = 0.0, _LARGEST_STATISTIC
        for _ in range(20):
            middle = (low + high) / 2
            lower, upper = self.limits(middle)
            low, high = (low, middle) if lower <= 0 <= upper else (middle, high)
        return float(np.sign(self.estimate) * high)


@dataclass(frozen=True, kw_only=True)
class WithQuantiles(Inference):
    """Some rows take their tests and intervals from a `QuantileGap`. The others have None."""

    gaps: Sequence[QuantileGap | None]

    def subset(self, rows: np.ndarray) -> Inference:
        return with_quantiles(super().subset(rows), [self.gaps[i] for i in rows])

    @property
    def statistics(self) -> np.ndarray:
        pairs = zip(super().statistics, self.gaps, strict=True)
        return np.array([gap.statistic if gap else plain for plain, gap in pairs])

    def limits(self, alpha: float, joint: bool = False) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = super().limits(alpha, joint)
        tail = joint_tail(self.covariance, alpha) if joint else alpha / 2
        for i, critical in enumerate(critical_values(tail, self.df)):
            gap = self.gaps[i]
            if gap:
                lower[i], upper[i] = gap.limits(critical)
        return lower, upper


def with_quantiles(inference: Inference, gaps: Sequence[QuantileGap | None]) -> Inference:
    if not any(gaps):
        return inference
    values, df = inference.values.copy(), inference.df.copy()
    for i, gap in enumerate(gaps):
        if gap:
            values[i], df[i] = gap.estimate, gap.df
    return WithQuantiles(**vars(replace(inference, values=values, df=df)), gaps=gaps)
