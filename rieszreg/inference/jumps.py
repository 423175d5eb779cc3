"""The jump of a mean at a cut-off, from a local line on each side, and the choice of bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial.polynomial import polyder, polyval

from rieszreg.exceptions import DataError, OverlapError
from rieszreg.inference.corrections import Corrector
from rieszreg.inference.influence import Estimates, sparse_rows
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Shape, Window, local_fit, worst_bias
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import MIN_ARM, MIN_ROWS_PER_COLUMN, ROUNDING
from rieszreg.solvers.effects import FixedEffects

SIDES = ("below", "at or above")
_NEIGHBOURS = 3
_RESTATED = 0.01  # the share of a variance that is left
_NARROW = 0.05  # of the running variable's variance within clusters; ten equal ranges leave 0.01
_DECISIVE = 5.0  # standard errors
_QUARTIC_REACH = 4.0  # standard deviations of the running variable
_TRUSTED_SHARE = 0.95  # of a side's rows: among the furthest, a quartic's bend is mostly noise
_MARGIN = 1.2  # the kernel is zero at a window's edge, so a window reaches past the rows it needs


class Widths(NamedTuple):
    """The half-widths for the lines, and for the quadratics that remove their bias, if any do."""

    line: float
    bias: float | None = None

    @property
    def outer(self) -> float:
        return self.bias or self.line

    def times(self, factor: float) -> Widths:
        return Widths(self.line * factor, self.bias and self.bias * factor)


@dataclass(frozen=True)
class Jump:
    """A gap between two lines, after any correction for bias."""

    by_repeat: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    influence: np.ndarray
    bias: float  # the largest that is left, among means with a second derivative of at most one

    @property
    def centre(self) -> float:
        return float(self.by_repeat.mean())

    def over(self, stage: Jump) -> Jump:
        """Divide by another jump on the same rows."""
        ratio = self.centre / stage.centre
        return Jump(
            ratio + (self.by_repeat - ratio * stage.by_repeat) / stage.centre,
            self.rows,
            self.weights / stage.centre,
            (self.influence - ratio * stage.influence) / stage.centre,
            self.bias / abs(stage.centre),
        )

    def estimates(
        self,
        label: str,
        outcome: np.ndarray | None,
        variance: Variance,
        smoothness: float = 0.0,
    ) -> Estimates:
        """Report the gap, whose tests and intervals allow for a second derivative of this size."""
        ones = np.ones(variance.n)
        correct = Corrector(Score(ones[None], None, {}, outcome, ones), variance, by_row=False)
        found = correct(label, self.rows, self.weights, np.abs(self.weights))
        return Estimates(
            self.by_repeat[:, None],
            [(None, sparse_rows([self.rows], [self.influence], variance.n))],
            support=np.array([len(self.rows)]),
            corrections=[replace(found, bias=smoothness * self.bias)],
        )


@dataclass(frozen=True)
class Cut:
    """Some rows in the order of the running variable, split at the cut-off."""

    axis: Axis
    cutoff: float
    variance: Variance
    effects: Sequence[np.ndarray] = ()  # the codes of fixed effects, which only `jump` fits

    @classmethod
    def of(
        cls, name: str, v: np.ndarray, rows: np.ndarray, cutoff: float, variance: Variance
    ) -> Cut:
        """`rows` are positions in v, in the order of their values."""
        values = v[rows]
        return cls(Axis(name, rows, values, {}, _distinct(values), []), cutoff, variance)

    @cached_property
    def sides(self) -> list[Axis]:
        below = np.nextafter(self.cutoff, -np.inf)
        return [self.axis.between(-np.inf, below), self.axis.between(self.cutoff, np.inf)]

    @property
    def highest_degree(self) -> int:
        """The degree of the polynomial that has a term for each value of the poorer side."""
        return min(len(side.distinct) for side in self.sides) - 1

    def within(self, width: float) -> list[Axis]:
        """Give the part of each side that has weight in a window."""
        inner = width * (1 - ROUNDING)
        return [side.between(self.cutoff - inner, self.cutoff + inner) for side in self.sides]

    def rows_within(self, width: float) -> np.ndarray:
        return np.concatenate([side.rows for side in self.within(width)])

    def _keeping(self, places: np.ndarray, name: str) -> Cut:
        values = self.axis.values[places]
        axis = replace(self.axis, name=name, rows=self.axis.rows[places], values=values)
        return replace(self, axis=replace(axis, distinct=_distinct(values)))

    def among(self, marked: np.ndarray, name: str) -> Cut:
        """Keep the marked rows, under a new name for errors."""
        return self._keeping(marked[self.axis.rows], name)

    def thinned(self, count: int) -> Cut:
        """Keep evenly spaced rows, at most this many on each side, and its first and last."""
        below, n = len(self.sides[0].rows), len(self.axis.rows)
        places = np.r_[np.linspace(0, below - 1, count), np.linspace(below, n - 1, count)]
        return self._keeping(np.unique(places.round().astype(int)), self.axis.name)

    # Estimates

    def fits(self, score: Score, width: float, degree: int, term: int = 0) -> list[Window]:
        """Fit a polynomial on each side, with a triangular kernel."""
        shape = Shape(degree, taper=1, term=term)
        return [local_fit(s, score, self.variance, self.cutoff, width, shape) for s in self.sides]

    def jump(self, score: Score, widths: Widths) -> Jump:
        """Estimate the limit from the right less that from the left.

        With a second width, each line's bias is estimated by a quadratic and removed, and the
        influence includes the noise of doing so (Calonico, Cattaneo and Titiunik, 2014).
        """
        if self.effects:
            line, fit = self._within_levels(score, widths)
        else:
            lines = fits = self.fits(score, widths.line, 1)
            if widths.bias is not None:
                fits = list(map(_corrected, lines, self.fits(score, widths.bias, 2, term=2)))
            elif not self.variance.clusters:
                fits = list(map(_with_neighbours_residuals, lines))
            line, fit = _difference(lines), _difference(fits)
        bias = worst_bias(line.offsets, line.masses) if widths.bias is None else 0.0
        influence = self._with_shared_leverage(fit).influence
        return Jump(fit.by_repeat, fit.rows, fit.weights, influence, bias)

    def _within_levels(self, score: Score, widths: Widths) -> tuple[Window, Window]:
        """Give the gap between the lines, and its corrected form, with fixed effects in each."""
        (line,) = self._joint_fit(score, widths.line, 1, [0])
        if widths.bias is None:
            return line, line
        below, above = self._joint_fit(score, widths.bias, 2, [3, 4])
        fit = _corrected(line, below, line.offsets < 0)
        added = line.masses @ np.maximum(line.offsets, 0) ** 2
        weights, by_repeat = added * above.weights, added * above.by_repeat
        return line, replace(
            fit, weights=fit.weights - weights, by_repeat=fit.by_repeat - by_repeat
        )

    def _joint_fit(self, score: Score, width: float, degree: int, terms: list[int]) -> list[Window]:
        """Fit both sides and the fixed effects at once, and give a window for each wanted term.

        The terms are the jump, and then each power below the cut-off and above it.
        """
        rows, variance = self.rows_within(width), self.variance
        offsets = np.concatenate([side.values for side in self.within(width)]) - self.cutoff
        unit, above = np.abs(offsets).max(), offsets >= 0
        kernel = variance.weighted(np.ones(variance.n))[rows] * (1 - np.abs(offsets) / width)
        powers = np.repeat(np.arange(degree + 1), 2)[1:, None]
        design = (offsets / unit) ** powers * np.resize([above, ~above], (len(powers), len(rows)))
        effects = FixedEffects([pd.factorize(codes[rows])[0] for codes in self.effects], kernel)
        design, outcome = effects.within(design), effects.within(score.numerator[:, rows])
        gram = (design * kernel) @ design.T
        spare = len(rows) - effects.count - len(gram)
        if spare < MIN_ARM or np.linalg.eigvalsh(gram)[0] < ROUNDING * kernel.sum():
            raise OverlapError(
                f"The jump is not identified: within {width:.4g} of the cut-off, the fixed effects "
                f"determine {self.axis.name} or its side, or leave too few rows to compare. "
                "List the factor among the controls, in C(), or cluster by it instead."
            )
        solved = np.linalg.solve(gram, design)
        leverage = np.einsum("kn,kn->n", solved, design) * kernel
        residuals = averaged(outcome) - solved @ (kernel * averaged(outcome)) @ design
        # Fixed effects take more of a window's degrees of freedom than of the whole sample's,
        # which the covariance allows for. Those within a cluster take none.
        taken = np.zeros(len(rows))
        for codes in effects.codes:
            if not any(is_nested(codes, cluster[rows]) for cluster in variance.clusters):
                taken += kernel / np.bincount(codes, kernel)[codes]
        residuals *= np.sqrt((1 - variance.absorbed / variance.n) / (1 - taken.clip(0, 0.9)))
        weights = (solved * kernel / unit**powers)[terms]
        return [Window(rows, offsets, w, w, outcome @ w, residuals, leverage) for w in weights]

    def _with_shared_leverage(self, fit: Window) -> Window:
        """Rows that share a cluster and a value of the running variable pull a fit as one row.
        So do whole clusters that follow each other along it, as blocks of time may."""
        leverage = fit.leverage
        for cluster in self.variance.clusters:
            own = pd.factorize(cluster[fit.rows])[0]
            within = fit.offsets - (np.bincount(own, fit.offsets) / np.bincount(own))[own]
            # They do so only in part, and get the root, as in HC2.
            if within.var() < _NARROW * fit.offsets.var():
                whole = np.bincount(own, fit.leverage)[own].clip(0, 0.9)
                leverage = np.maximum(leverage, 1 - np.sqrt(1 - whole))
            cell = combine([own, pd.factorize(fit.offsets)[0]], len(fit.rows))
            leverage = np.maximum(leverage, np.bincount(cell, fit.leverage)[cell])
        return replace(fit, leverage=leverage)

    def gap_variance(self, fits: list[Window]) -> float:
        """Give the variance of the gap between two fits. Of two ways to cluster, the worse."""
        if not self.variance.clusters:
            return sum(float(np.square(fit.influence).sum()) for fit in fits)
        gap = self._with_shared_leverage(_difference(fits))
        totals = [np.bincount(codes[gap.rows], gap.influence) for codes in self.variance.clusters]
        return max(float(each @ each) for each in totals)

    # Bandwidths

    @cached_property
    def widest(self) -> float:
        return _MARGIN * float(np.abs(self.axis.values[[0, -1]] - self.cutoff).max())

    @cached_property
    def _distances(self) -> list[list[np.ndarray]]:
        """For each side, how far out its nearest rows, values and clusters lie, in order."""
        found = []
        for side, step in zip(self.sides, (-1, 1), strict=True):
            values, rows = side.values[::step], side.rows[::step]
            units = [values, side.distinct[::step]]
            units += [values[~pd.Index(c[rows]).duplicated()] for c in self.variance.clusters]
            found.append([np.abs(each[:100] - self.cutoff) for each in units])
        return found

    def bounded(self, width: float, degree: int) -> float:
        """Keep a width within the data, and wide enough for a polynomial of this degree."""
        counts = [MIN_ROWS_PER_COLUMN * (degree + 1), degree + 2, 2 * degree + 3, 2 * degree + 3]
        reaches = [
            distances[:count][-1]
            for side in self._distances
            for distances, count in zip(side, counts, strict=False)
        ]
        return float(np.clip(width, _MARGIN * max(reaches), self.widest))

    @cached_property
    def _spread(self) -> float:
        low, high = self.axis.quantile(np.array([0.25, 0.75]))
        return float(min(self.axis.values.std(), (high - low) / 1.349 or np.inf))

    @cached_property
    def pilot(self) -> float:
        """The normal-reference width for a density, within which the noise is measured."""
        return 2.576 * self._spread * len(self.axis.distinct) ** (-1 / 5)

    def curvature(self, score: Score) -> float:
        """Give the largest |second derivative| of a quartic on each side (Armstrong and Kolesár,
        2020). A long tail is left out, or it would flatten the quartic near the cut-off."""
        outcome, largest = averaged(score.numerator), 0.0
        for side in self.within(self.bounded(_QUARTIC_REACH * self._spread, 4)):
            if len(side.distinct) < 3:
                continue
            half = np.ptp(side.values) / 2
            u = (side.values - side.values[0]) / half - 1
            powers = np.vander(u, min(5, len(side.distinct)), increasing=True).T
            weights = self.variance.weights
            weighted = powers if weights is None else powers * weights[side.rows]
            own = outcome[side.rows]
            fit = np.linalg.lstsq(weighted @ powers.T, weighted @ (own - own[0]))[0]
            distance = np.abs(side.values - self.cutoff)
            near = u[distance <= np.quantile(distance, _TRUSTED_SHARE, method="higher")]
            bends = polyval(np.linspace(near[0], near[-1], 201), polyder(fit, 2))
            largest = max(largest, np.abs(bends).max() / half**2)
        return float(largest)

    def widths_for(self, width: float) -> Widths:
        """Give the quadratics the window of the lines, or else one that has enough values."""
        enough = min(len(side.distinct) for side in self.within(width)) >= 3
        return Widths(width, width if enough else self.bounded(width, 2))

    def robust_widths(self, score: Score) -> Widths:
        """Minimize mean squared error in three steps (Calonico, Cattaneo and Titiunik, 2014).

        A quartic on all rows gives the width for a cubic, that gives the width for the quadratic,
        and that the width for the line.
        """
        cubic = self._best_width(score, 3, term=3, wider=self.widest, caution=1.0)
        quadratic = self._best_width(score, 2, term=2, wider=cubic)
        line = self._best_width(score, 1, term=0, wider=quadratic)
        return Widths(line, max(line, quadratic))

    def _best_width(
        self, score: Score, degree: int, term: int, wider: float, caution: float = 3.0
    ) -> float:
        """Balance the variance of one coefficient against the bias from the next power.

        `caution` times the variance of that bias is added to its square, so that a mean which
        looks straight by chance does not get a very wide window
        (Imbens and Kalyanaraman, 2012).
        """
        if degree >= self.highest_degree:
            return self.bounded(0.0, degree)  # the next power cannot be seen
        pilot = self.bounded(self.pilot, degree)
        fits = self.fits(score, pilot, degree, term)
        if _is_exact(fits, score):
            return pilot
        next_terms = self.fits(score, self.bounded(wider, degree + 1), degree + 1, degree + 1)
        biases = []
        for fit, power in zip(fits, next_terms, strict=True):
            response = fit.masses @ _power(fit.offsets, degree + 1)
            scaled = {"weights": response * power.weights, "by_repeat": response * power.by_repeat}
            biases.append(replace(power, **scaled))
        squared = _gap(biases) ** 2 + caution * self.gap_variance(biases)
        if not squared:
            return self.widest
        ratio = (2 * term + 1) * self.gap_variance(fits) / (2 * (degree + 1 - term) * squared)
        return self.bounded(pilot * ratio ** (1 / (2 * degree + 3)), degree)

    def honest_width(self, score: Score, smoothness: float) -> float:
        """Minimize the largest mean squared error among means with |second derivative| at most
        `smoothness` (Armstrong and Kolesár, 2020)."""
        from scipy.optimize import minimize_scalar

        def size(lines: list[Window]) -> float:
            return sum(float(line.weights @ line.weights) for line in lines)

        pilot = self.fits(score, self.bounded(self.pilot, 1), 1)
        if _is_exact(pilot, score):
            return self.bounded(self.pilot, 1)
        noise = self.gap_variance(pilot) / size(pilot)

        def error(log_share: float) -> float:
            lines = self.fits(score, self.widest * np.exp(log_share), 1)
            bias = sum(worst_bias(line.offsets, line.masses) for line in lines)
            return (smoothness * bias) ** 2 + noise * size(lines)

        span = (np.log(self.bounded(0.0, 1) / self.widest), 0.0)
        best = minimize_scalar(error, bounds=span, options={"xatol": 0.01})
        return float(self.widest * np.exp(best.x))

    # Checks

    def decides(self, column: np.ndarray, width: float) -> bool:
        """Tell whether a column is all but a function of the running variable, or plainly jumps."""
        fits = self.fits(Score(column[None], None), width, 2)
        residuals = np.concatenate([fit.residuals for fit in fits])
        restates = residuals.var() < _RESTATED * column[self.rows_within(width)].var()
        return bool(restates or _gap(fits) ** 2 > _DECISIVE**2 * self.gap_variance(fits))

    def check(self, width: float, rows: int, values: int, remedy: str) -> None:
        """Refuse a window with fewer rows or values than these on a side, or too few clusters."""
        name, cutoff = self.axis.name, self.axis.show(self.cutoff)
        where = f" and within {width:.4g} of it" if width < np.inf else ""
        for side, part in zip(SIDES, self.within(width), strict=True):
            counts = [("row", len(part.rows), rows), ("distinct value", len(part.distinct), values)]
            for cluster in self.variance.clusters:
                counts.append(("cluster", len(pd.unique(cluster[part.rows])), MIN_ARM))
            for unit, count, needed in counts:
                if count < needed:
                    raise DataError(
                        f"{name} has {count} {unit}{'s' * (count != 1)} {side} the cut-off "
                        f"{cutoff}{where}, but a fit needs {needed} on each side. {remedy}"
                    )


def _is_exact(fits: list[Window], score: Score) -> bool:
    """As where a rare event never occurs nearby. No noise then calls for no narrow window."""
    return bool(
        max(np.abs(fit.residuals).max() for fit in fits) <= ROUNDING * np.ptp(score.numerator)
    )


def _distinct(ordered: np.ndarray) -> np.ndarray:
    return ordered[np.diff(ordered, prepend=-np.inf) > 0]


def _power(values: np.ndarray, exponent: int) -> np.ndarray:
    """NumPy's own power is slow on negative numbers."""
    return np.prod([values] * exponent, axis=0)


def _gap(fits: list[Window]) -> float:
    return float(np.mean(fits[1].by_repeat - fits[0].by_repeat))


def _difference(fits: list[Window]) -> Window:
    """Give the fit on the right less that on the left, as one window."""
    left, right = fits
    return Window(
        np.r_[left.rows, right.rows],
        np.r_[left.offsets, right.offsets],
        np.r_[-left.weights, right.weights],
        np.r_[-left.masses, right.masses],
        right.by_repeat - left.by_repeat,
        np.r_[left.residuals, right.residuals],
        np.r_[left.leverage, right.leverage],
    )


def _corrected(line: Window, bend: Window, side: np.ndarray | float = 1.0) -> Window:
    """Take from a line's estimate what the squared term of a wider quadratic adds to it."""
    response = line.masses @ (side * line.offsets**2)
    start = bend.offsets.searchsorted(line.offsets[0])
    weights = -response * bend.weights
    weights[start : start + len(line.rows)] += line.weights
    return replace(bend, weights=weights, by_repeat=line.by_repeat - response * bend.by_repeat)


def _with_neighbours_residuals(line: Window) -> Window:
    """Measure each row against its nearest neighbours, with all ties (Abadie and Imbens, 2006).

    A line's own residuals hold its misfit, which a bound on the bias allows for already.
    """
    offsets, n = line.offsets, len(line.rows)
    start, stop = offsets.searchsorted(offsets), offsets.searchsorted(offsets, "right")
    padded = np.r_[-np.inf, offsets, np.inf]
    for _ in range(_NEIGHBOURS):
        short = stop - start <= min(_NEIGHBOURS, n - 1)
        behind, ahead = offsets - padded[start], padded[stop + 1] - offsets
        start = np.where(short & (behind <= ahead), offsets.searchsorted(padded[start]), start)
        further = offsets.searchsorted(padded[stop + 1], "right")
        stop = np.where(short & (ahead <= behind), further, stop)
    totals, count = np.r_[0.0, line.residuals.cumsum()], stop - start
    departures = line.residuals - (totals[stop] - totals[start]) / count
    return replace(line, residuals=departures * np.sqrt(count / (count - 1)), leverage=np.zeros(n))
