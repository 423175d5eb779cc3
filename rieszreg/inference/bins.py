"""Bins on each side of a cut-off: the means to draw, and the test for a jump in the density."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.polynomial.polynomial import polyval
from scipy.special import ndtr

from rieszreg.inference.jumps import LONG_TAIL, Cut, Jump
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis
from rieszreg.limits import DRAWN_BINS

_DRAWN_WIDTHS = 3  # bandwidths on each side, to show what the lines leave out


def binned_means(jump: Jump, score: Score) -> pd.DataFrame:
    """Give the mean `point` and the `mean` of the score in equal bins, a few bandwidths out."""
    found, outcome, weights = [], averaged(score.numerator), jump.cut.variance.row_weights
    for side in jump.cut.within(_DRAWN_WIDTHS * jump.width).sides:
        bins = side.distinct.searchsorted(side.values)
        if len(side.distinct) > 2 * DRAWN_BINS:
            edges = np.linspace(side.values[0], side.values[-1], DRAWN_BINS + 1)
            bins = edges[1:-1].searchsorted(side.values)
        lines = (1.0, side.values, outcome[side.rows])
        mass, *totals = (np.bincount(bins, weights[side.rows] * line) for line in lines)
        found.append(np.transpose(totals)[mass > 0] / mass[mass > 0, None])
    return pd.DataFrame(np.concatenate(found), columns=["point", "mean"])


def fitted_lines(jump: Jump, score: Score) -> pd.DataFrame:
    """Give each side's line from the cut-off, (start, first), to its window's end, (stop, last)."""
    found = []
    for side, ends in zip(jump.cut.sides, ([0, -1], [0, 1]), strict=True):
        fit = jump.cut.fit(side, score, jump.width, 1)
        found.append(np.r_[fit.point + fit.unit * np.array(ends), polyval(ends, fit.coefficients)])
    return pd.DataFrame(found, columns=["start", "stop", "first", "last"])


def histogram(cut: Cut) -> tuple[Cut, Score, np.ndarray]:
    """Give fine bins that no cut-off splits, as the rows of a regression (McCrary, 2008), with
    their heights, and the variance of each were the rows independent.

    A bin spans a whole number of the steps between values, so that rounding is no jump.
    """
    axis, weights = cut.axis, cut.variance.row_weights
    spread = np.ptp(axis.quantile([0.25, 0.75])) or axis.values.std()
    step = np.quantile(np.diff(axis.distinct), 0.5, method="lower")
    width = step * np.ceil(spread / np.sqrt(len(axis.rows)) / step)
    shares = weights / weights[axis.rows].sum() / width
    points, heights, noise = [], [], []
    for side, sign in zip(cut.sides, (-1, 1), strict=True):
        inner = side.values[-1 if sign < 0 else 0] - sign * step / 2
        places = sign * (side.values - inner) / width
        whole = places.max() + step / 2 / width + 1e-6  # errors in `step` add up
        count = int(min(whole, max(LONG_TAIL * spread / width, 3)))
        bins, own = np.minimum(places, count).astype(int), shares[side.rows]
        points.append(inner + sign * width * (np.arange(count) + 0.5))
        heights.append(np.bincount(bins, own, count)[:count])
        noise.append(np.bincount(bins, own**2, count)[:count])
    v = np.concatenate(points)
    binned = Cut(Axis(axis.name, np.argsort(v), np.sort(v)), cut.cutoff, Variance(len(v)))
    return binned, Score(np.concatenate(heights)[None], None), np.concatenate(noise)


def density_test(jump: Jump, heights: Score, noise: np.ndarray) -> dict[str, float]:
    """Test that a histogram has no jump, with the correction for bias of any other jump."""
    cut, gap = jump.cut, jump.window(heights)
    variance = gap.weights**2 @ noise[gap.rows]
    # Mass points and clusters scatter the heights more than counts would be. The two bins at the
    # cut-off are left out of that comparison, or bunching in them would hide itself.
    rest = cut.keeping(~np.isin(cut.axis.rows, [cut.sides[0].rows[-1], cut.sides[1].rows[0]]))
    if rest.highest_degree >= 3:
        fit = rest.gap(heights, rest.bounded(jump.bias_width, 2), 2)
        scatter, expected = fit.residuals @ fit.residuals, noise[fit.rows] @ (1 - fit.leverage)
        variance *= scatter / expected if scatter > expected else 1.0
    statistic = gap.estimate / np.sqrt(variance) if variance else 0.0
    below, above = fitted_lines(jump, heights)["first"]
    test = {"statistic": statistic, "pvalue": 2 * ndtr(-abs(statistic))}
    return {"below": below, "above": above} | test
