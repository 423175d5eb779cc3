"""The jump of a mean at a cut-off, from a local line on each side, and the choice of bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.polynomial.polynomial import polyval
from scipy.linalg import block_diag

from rieszreg.exceptions import DataError, OverlapError
from rieszreg.inference.corrections import Corrector, left_by
from rieszreg.inference.influence import Estimates, bessel, sparse_rows
from rieszreg.inference.polynomials import (
    LocalPolynomial,
    PilotPolynomial,
    WeightedFit,
    Window,
    powers,
    triangular,
)
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import MIN_ARM, MIN_ROWS_PER_COLUMN, ROUNDING, WITHIN_SHARE
from rieszreg.solvers.effects import FixedEffects

_NEIGHBOURS = 3  # against which a row's noise is measured
LONG_TAIL = 4  # spreads of the running variable from the cut-off, past which rows are left out
_TRUSTED_SHARE = 0.95  # of a side's rows: among the furthest, a quartic's bend is mostly noise
_MARGIN = 1.2  # the kernel is zero at a window's edge, so a window reaches past the rows it needs


@dataclass(frozen=True)
class Cut:
    """Some rows in the order of the running variable, split at the cut-off."""

    axis: Axis
    cutoff: float
    variance: Variance
    effects: Sequence[np.ndarray] = ()  # the codes of fixed effects, which join the fits of a `gap`

    @cached_property
    def sides(self) -> list[Axis]:
        below = np.nextafter(self.cutoff, -np.inf)
        return [self.axis.between(-np.inf, below), self.axis.between(self.cutoff, np.inf)]

    @property
    def highest_degree(self) -> int:
        """The degree of the polynomial that has a term for each value of the poorer side."""
        return min(len(side.distinct) for side in self.sides) - 1

    def keeping(self, places: np.ndarray) -> Cut:
        return replace(self, axis=self.axis.keeping(places))

    def within(self, width: float) -> Cut:
        """Keep the rows that have weight in a window."""
        inner = width * (1 - ROUNDING)
        return replace(self, axis=self.axis.between(self.cutoff - inner, self.cutoff + inner))

    def check(self, width: float, rows: int, values: int, remedy: str) -> None:
        """Refuse a window with fewer rows or values than these on a side, or too few clusters."""
        name, cutoff = self.axis.name, self.axis.show(self.cutoff)
        where = f" and within {width:.4g} of it" if width < np.inf else ""
        for side, part in zip(("below", "at or above"), self.within(width).sides, strict=True):
            counts = [("row", len(part.rows), rows), ("distinct value", len(part.distinct), values)]
            counts += [("cluster", each, MIN_ARM) for each in self.variance.counts_among(part.rows)]
            for unit, count, needed in counts:
                if count < needed:
                    raise DataError(
                        f"{name} has {count} {unit}{'s' * (count != 1)} {side} the cut-off "
                        f"{cutoff}{where}, but a fit needs {needed} on each side. {remedy}"
                    )

    @cached_property
    def spread(self) -> float:
        low, high = self.axis.quantile([0.25, 0.75])
        return float(min(self.axis.values.std(), (high - low) / 1.349 or np.inf))

    @cached_property
    def _outward(self) -> list[list[np.ndarray]]:
        """For each side, its rows' values, its distinct ones and each cluster's nearest."""
        found = []
        for side, step in zip(self.sides, (-1, 1), strict=True):
            values, rows = side.values[::step], side.rows[::step]
            nearest = [values[~pd.Index(c[rows]).duplicated()] for c in self.variance.clusters]
            found.append([values, side.distinct[::step], *nearest])
        return found

    def bounded(self, width: float, degree: int) -> float:
        """Keep a width within the data, with the rows, values and clusters for this degree."""
        counts = [MIN_ROWS_PER_COLUMN * (degree + 1), degree + 2, 2 * degree + 3, 2 * degree + 3]
        needed = [v[:k][-1] for side in self._outward for v, k in zip(side, counts, strict=False)]
        least = _MARGIN * max(abs(value - self.cutoff) for value in needed)
        most = _MARGIN * np.abs(self.axis.values[[0, -1]] - self.cutoff).max()
        return float(np.clip(width, least, most))

    def pilot_width(self, degree: int) -> float:
        """Give the normal-reference width for a density, within which the noise is measured."""
        return self.bounded(2.576 * self.spread * len(self.axis.distinct) ** (-1 / 5), degree)

    def fit(self, side: Axis, score: Score, width: float, degree: int) -> LocalPolynomial:
        weights = self.variance.weights
        return LocalPolynomial(side, score, self.cutoff, width, degree, triangular, weights)

    def gap(
        self, score: Score, width: float, degree: int, power: int = 0, factors: Sequence = (-1, 1)
    ) -> Window:
        """Estimate a power's coefficient above the cut-off less that below it, or another sum."""
        if self.effects:
            return self.within(width)._gap_within_levels(score, width, degree, power, factors)
        sides = zip(self.sides, factors, strict=True)
        below, above = (self.fit(s, score, width, degree).window(power, k) for s, k in sides)
        joined = Window(*map(np.concatenate, zip(below, above, strict=True)))
        return joined._replace(by_repeat=below.by_repeat + above.by_repeat)

    def _gap_within_levels(
        self, score: Score, width: float, degree: int, power: int, factors: Sequence
    ) -> Window:
        """Fit both sides at once. The fixed effects take the place of the first constant."""
        rows, variance = self.axis.rows, self.variance
        fits = [self.fit(side, score, width, degree) for side in self.sides]
        kernel = np.concatenate([fit.weights for fit in fits])
        effects = FixedEffects([pd.factorize(codes[rows])[0] for codes in self.effects], kernel)
        terms = effects.within(block_diag(*(fit.terms for fit in fits))[1:])
        within = np.zeros(score.numerator.shape)
        within[:, rows] = effects.within(score.numerator[:, rows])
        joint = WeightedFit(terms, kernel, Score(within, None), rows)
        spare = len(rows) - effects.count - len(terms)
        if spare < MIN_ARM or joint.roots[-1] < ROUNDING * kernel.sum():
            raise OverlapError(
                f"The jump is not identified: within {width:.4g} of the cut-off, the fixed effects "
                f"determine {self.axis.name} or its side, or leave too few rows to compare. "
                "List the factor among the controls, in C(), or cluster by it instead."
            )
        # Fixed effects take more of a window's degrees of freedom than of the whole sample's,
        # which the covariance allows for. Those within a cluster take none.
        taken = np.zeros(len(rows))
        for codes in effects.codes:
            if not any(is_nested(codes, cluster[rows]) for cluster in variance.clusters):
                taken += kernel / np.bincount(codes, kernel)[codes]
        scale = np.sqrt((1 - variance.absorbed / variance.n) / left_by(taken))
        contrasts = [fit.contrast(power) * each for fit, each in zip(fits, factors, strict=True)]
        gap = joint.combined(np.concatenate(contrasts)[1:], self.axis.values - self.cutoff)
        return gap._replace(residuals=gap.residuals * scale)

    def bias(self, gap: Window, score: Score, width: float, power: int) -> Window:
        """Estimate what the next power adds to a gap, from polynomials that have it."""
        added = gap.weights * powers(gap.offsets, power)[-1]
        by_side = [added[gap.offsets < 0].sum(), added[gap.offsets >= 0].sum()]
        return self.gap(score, width, power, power, by_side)

    def with_shared_leverage(self, gap: Window) -> Window:
        """Rows that share a cluster and a value of the running variable pull a fit as one row.
        So do whole clusters that follow each other along it, as blocks of time may."""
        leverage = gap.leverage
        for cluster in self.variance.clusters:
            own = pd.factorize(cluster[gap.rows])[0]
            within = gap.offsets - (np.bincount(own, gap.offsets) / np.bincount(own))[own]
            # They do so only in part, and get the root, as in HC2.
            if within.var() < WITHIN_SHARE * gap.offsets.var():
                left = left_by(np.bincount(own, gap.leverage)[own])
                leverage = np.maximum(leverage, 1 - np.sqrt(left))
            cell = combine([own, pd.factorize(gap.offsets)[0]], len(gap.rows))
            leverage = np.maximum(leverage, np.bincount(cell, gap.leverage)[cell])
        return gap._replace(leverage=leverage)

    def gap_variance(self, gap: Window) -> float:
        """Of two ways to cluster, give the worse."""
        influence = self.with_shared_leverage(gap).influence
        totals = [self.variance.totals(influence, gap.rows, way) for way in self.variance.ways]
        return max(float(each @ each) for each in totals)


@dataclass(frozen=True)
class Jump:
    """The limit from the right less that from the left, as the gap between two lines.

    Their bias is either bounded, or estimated by quadratics and removed. The influence then
    includes the noise of doing so (Calonico, Cattaneo and Titiunik, 2014).
    """

    cut: Cut
    width: float
    bias_width: float = 0.0  # that of the quadratics, if there are any
    smoothness: float = 0.0  # otherwise, the bound on the mean's second derivative

    def window(self, score: Score) -> Window:
        cut = self.cut
        gap = cut.gap(score, self.width, 1)
        if self.bias_width:
            bias = cut.bias(gap, score, self.bias_width, 2)
            start, weights = bias.offsets.searchsorted(gap.offsets[0]), -bias.weights
            weights[start : start + len(gap.rows)] += gap.weights
            gap = bias._replace(weights=weights, by_repeat=gap.by_repeat - bias.by_repeat)
        elif not cut.variance.clusters and not cut.effects:
            # A line's own residuals hold its misfit, which the bound allows for already.
            sides = (gap.offsets < 0, gap.offsets >= 0)
            noise = [_from_neighbours(gap.offsets[side], gap.residuals[side]) for side in sides]
            gap = gap._replace(residuals=np.concatenate(noise), leverage=0 * gap.leverage)
        return cut.with_shared_leverage(gap)

    def estimates(
        self, label: str, gap: Window, outcome: np.ndarray | None, variance: Variance
    ) -> Estimates:
        """Report a gap, whose tests and intervals allow for any bias that is left."""
        ones = np.ones(variance.n)
        correct = Corrector(Score(ones[None], None, {}, outcome, ones), variance, by_row=False)
        found = correct(label, gap.rows, gap.weights, np.abs(gap.weights))
        bias = self.smoothness * gap.worst_bias() if self.smoothness else 0.0
        return Estimates(
            gap.by_repeat[:, None],
            [(None, sparse_rows([gap.rows], [gap.influence], variance.n))],
            support=np.array([len(gap.rows)]),
            corrections=[replace(found, bias=bias)],
        )


def _from_neighbours(offsets: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Measure each row against its nearest neighbours, with all ties (Abadie and Imbens, 2006)."""
    start, stop = offsets.searchsorted(offsets), offsets.searchsorted(offsets, "right")
    padded = np.r_[-np.inf, offsets, np.inf]
    for _ in range(_NEIGHBOURS):
        short = stop - start <= min(_NEIGHBOURS, len(offsets) - 1)
        behind, ahead = offsets - padded[start], padded[stop + 1] - offsets
        start = np.where(short & (behind <= ahead), offsets.searchsorted(padded[start]), start)
        further = offsets.searchsorted(padded[stop + 1], "right")
        stop = np.where(short & (ahead <= behind), further, stop)
    totals, count = np.r_[0.0, residuals.cumsum()], stop - start
    return (residuals - (totals[stop] - totals[start]) / count) * np.sqrt(bessel(count))


# Bandwidths


def _is_exact(gap: Window, score: Score) -> bool:
    """As where a rare event never occurs nearby. No noise then calls for no narrow window."""
    return bool(np.abs(gap.residuals).max() <= ROUNDING * np.ptp(score.numerator))


def curvature(cut: Cut, score: Score) -> float:
    """Give the largest |second derivative| of a quartic on each side (Armstrong and Kolesár,
    2020). A long tail is left out, or it would flatten the quartic near the cut-off."""
    sides = cut.within(cut.bounded(LONG_TAIL * cut.spread, 4)).sides
    return max(_sharpest_bend(cut, side, averaged(score.numerator)) for side in sides)


def _sharpest_bend(cut: Cut, side: Axis, outcome: np.ndarray) -> float:
    if len(side.distinct) < 3:
        return 0.0
    centred = Score(outcome[None] - outcome[side.rows[0]], None)  # a constant has no bend
    pilot = PilotPolynomial(side, centred, min(4, len(side.distinct) - 1), cut.variance.weights)
    distance = np.abs(side.values - cut.cutoff)
    near = pilot.places[distance <= np.quantile(distance, _TRUSTED_SHARE, method="higher")]
    bends = polyval(np.linspace(near[0], near[-1], 201), pilot.bend @ pilot.coefficients)
    return float(np.abs(bends).max() / pilot.unit**2)


def honest_width(cut: Cut, score: Score, smoothness: float) -> float:
    """Minimize the largest mean squared error among means with |second derivative| at most
    `smoothness` (Armstrong and Kolesár, 2020)."""
    from scipy.optimize import minimize_scalar

    width, widest = cut.pilot_width(1), cut.bounded(np.inf, 1)
    pilot = cut.gap(score, width, 1)
    if _is_exact(pilot, score):
        return width
    noise = cut.gap_variance(pilot) / (pilot.weights @ pilot.weights)

    def error(log_share: float) -> float:
        gap = cut.gap(score, widest * np.exp(log_share), 1)
        return (smoothness * gap.worst_bias()) ** 2 + noise * (gap.weights @ gap.weights)

    span = (np.log(cut.bounded(0.0, 1) / widest), 0.0)
    return float(widest * np.exp(minimize_scalar(error, bounds=span, options={"xatol": 0.01}).x))


def corrected_jump(cut: Cut, width: float) -> Jump:
    """Give the quadratics the window of the lines, or else one that has enough values."""
    enough = cut.within(width).highest_degree >= 2
    return Jump(cut, width, width if enough else cut.bounded(width, 2))


def best_corrected_jump(cut: Cut, score: Score) -> Jump:
    """Minimize mean squared error in three steps (Calonico, Cattaneo and Titiunik, 2014).

    A quartic on all rows gives the width for a cubic, that gives the width for the quadratic, and
    that the width for the line.
    """
    cubic = _best_width(cut, score, 3, power=3, wider=np.inf, caution=1.0)
    quadratic = _best_width(cut, score, 2, power=2, wider=cubic)
    line = _best_width(cut, score, 1, power=0, wider=quadratic)
    return Jump(cut, line, max(line, quadratic))


def _best_width(
    cut: Cut, score: Score, degree: int, power: int, wider: float, caution: float = 3.0
) -> float:
    """Balance the variance of one power's coefficient against the bias from the next degree.

    `caution` times the variance of that bias is added to its square, so that a mean which looks
    straight by chance does not get a very wide window (Imbens and Kalyanaraman, 2012).
    """
    if degree >= cut.highest_degree:
        return cut.bounded(0.0, degree)  # the next degree cannot be seen
    width = cut.pilot_width(degree)
    gap = cut.gap(score, width, degree, power)
    if _is_exact(gap, score):
        return width
    bias = cut.bias(gap, score, cut.bounded(wider, degree + 1), degree + 1)
    squared = 2 * (degree + 1 - power) * (bias.estimate**2 + caution * cut.gap_variance(bias))
    ratio = (2 * power + 1) * cut.gap_variance(gap) / squared if squared else np.inf
    return cut.bounded(width * ratio ** (1 / (2 * degree + 3)), degree)
