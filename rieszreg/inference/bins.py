"""Bins on each side of a cut-off: the means to draw, and the test for a jump in the density."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr

from rieszreg.inference.jumps import Cut, Widths
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.limits import DRAWN_BINS

_DRAWN_WIDTHS = 3
_HISTOGRAM_REACH = 4  # interquartile ranges


def binned_means(cut: Cut, score: Score, width: float) -> pd.DataFrame:
    """Give the mean `point` and the `mean` of the score in equal bins, a few bandwidths out."""
    found, outcome = [], averaged(score.numerator)
    for side in cut.within(_DRAWN_WIDTHS * width):
        weights = cut.variance.weighted(np.ones(cut.variance.n))[side.rows]
        bins = side.distinct.searchsorted(side.values)
        if len(side.distinct) > 2 * DRAWN_BINS:
            edges = np.linspace(side.values[0], side.values[-1], DRAWN_BINS + 1)
            bins = edges[1:-1].searchsorted(side.values)
        lines = (1.0, side.values, outcome[side.rows])
        mass, *totals = (np.bincount(bins, weights * line) for line in lines)
        found.append(np.transpose(totals)[mass > 0] / mass[mass > 0, None])
    return pd.DataFrame(np.concatenate(found), columns=["point", "mean"])


def fitted_lines(cut: Cut, score: Score, width: float) -> pd.DataFrame:
    """Give each side's line from the cut-off, (start, first), to its window's end, (stop, last)."""
    found = []
    for level, slope in zip(cut.fits(score, width, 1), cut.fits(score, width, 1, 1), strict=True):
        reach, first = max(level.offsets[[0, -1]], key=abs), level.by_repeat.mean()
        found.append(
            [cut.cutoff, cut.cutoff + reach, first, first + reach * slope.by_repeat.mean()]
        )
    return pd.DataFrame(found, columns=["start", "stop", "first", "last"])


@dataclass(frozen=True)
class Histogram:
    """Fine bins that no cut-off splits, as the rows of a regression (McCrary, 2008)."""

    cut: Cut
    heights: Score
    noise: np.ndarray  # the variance of each height, were the rows independent

    @classmethod
    def of(cls, cut: Cut) -> Histogram:
        """A bin spans a whole number of the steps between values, so that rounding is no jump."""
        axis, weights = cut.axis, cut.variance.weighted(np.ones(cut.variance.n))
        spread = np.ptp(axis.quantile(np.array([0.25, 0.75]))) or axis.values.std()
        step = np.quantile(np.diff(axis.distinct), 0.5, method="lower")
        width = step * np.ceil(spread / np.sqrt(len(axis.rows)) / step)
        shares = weights / weights[axis.rows].sum() / width
        points, heights, noise = [], [], []
        for side, sign in zip(cut.sides, (-1, 1), strict=True):
            inner = side.values[-1 if sign < 0 else 0] - sign * step / 2
            places = sign * (side.values - inner) / width
            whole = places.max() + step / 2 / width + 1e-6
            count = int(min(whole, max(_HISTOGRAM_REACH * spread / width, 3)))
            bins, own = np.minimum(places, count).astype(int), shares[side.rows]
            points.append(inner + sign * width * (np.arange(count) + 0.5))
            heights.append(np.bincount(bins, own, count)[:count])
            noise.append(np.bincount(bins, own**2, count)[:count])
        v = np.concatenate(points)
        binned = Cut.of(axis.name, v, np.argsort(v), cut.cutoff, Variance(len(v)))
        return cls(binned, Score(np.concatenate(heights)[None], None), np.concatenate(noise))

    def _excess_scatter(self, width: float) -> float:
        """Compare the heights' scatter with that of counts. Mass points and clusters raise it.

        The two bins at the cut-off are left out, or bunching in them would hide itself.
        """
        beside = [self.cut.sides[0].rows[-1], self.cut.sides[1].rows[0]]
        rest = self.cut.among(~np.isin(np.arange(len(self.noise)), beside), self.cut.axis.name)
        if rest.highest_degree < 3:
            return 1.0
        fits = rest.fits(self.heights, rest.bounded(width, 2), 2)
        scatter = sum(fit.residuals @ fit.residuals for fit in fits)
        expected = sum(self.noise[fit.rows] @ (1 - fit.leverage) for fit in fits)
        return scatter / expected if scatter > expected else 1.0

    def test(self, widths: Widths) -> dict[str, float]:
        """Test that the density has no jump, with the correction for bias of any other jump."""
        jump = self.cut.jump(self.heights, widths)
        se = np.sqrt(self._excess_scatter(widths.outer) * jump.weights**2 @ self.noise[jump.rows])
        statistic = jump.centre / se if se else 0.0
        below, above = fitted_lines(self.cut, self.heights, widths.line)["first"]
        test = {"statistic": statistic, "pvalue": 2 * ndtr(-abs(statistic))}
        return {"below": below, "above": above} | test
