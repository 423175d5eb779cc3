"""The bias that a rough stretch of a curve can bring, and the windows that keep it small.

Any curve is a sum of steps: one for a jump, several for a staircase, and many small ones for a
steep slope. So a step is added to local quadratics at every place, and each place keeps the
largest that the data support. A point allows for the most that a rise and a fall would move it.
Nothing has to decide whether the curve truly jumps, and a step found by chance costs only width.

A step counts if its |t| passes a bar, and it lies in the window's 99% likelihood-ratio set for the
place (Hansen, 2000). The bar falls when the mean t² along the curve is above chance, since a curve
with several faint steps may have more.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtr

from rieszreg.dictionary.matrices import dense
from rieszreg.inference.polynomials import LocalPolynomial, epanechnikov
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Bandwidths
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import FEWEST_VALUES, Axis, reach
from rieszreg.limits import ROUNDING, TINY

_BINS = 512  # their covariance is held whole
_FEW_CLUSTERS = 50  # with more, Student's t finds few more true steps, and many false ones
_NARROWER = 1.5  # from each width that is tried to the next
_SHARES = _NARROWER ** -np.arange(6.0)  # of the usual bandwidth
_BAR, _LOWEST_BAR = 3.7, 1.5  # in |t|: about one flat curve in ten passes the first
_CHANCE = 1.5  # about twice the spread of (mean t² − 1) × √(half-widths spanned) on a flat curve
_FALL = 6.5  # of the bar, for each unit of the mean t² beyond that
_PLAIN = 4.2  # a |t| that about one flat curve in fifty passes
_WORSE_FIT = 10.6  # the 99% point of the likelihood ratio for a threshold (Hansen, 2000)
_SHORTFALL = 0.5  # standard errors, added to a step, which looks smaller beside another
_BAND = 3.0  # standard errors, about, in a simultaneous band


class _Steps(NamedTuple):
    """The steps in the middle half of one window."""

    places: np.ndarray  # the bin before each
    sizes: np.ndarray
    statistics: np.ndarray  # |t|
    gains: np.ndarray  # t² against the residuals of the window's best step, which has no ceiling
    deficits: np.ndarray  # how much worse it fits than the window's best, as a likelihood ratio

    def record(self, found: np.ndarray, largest: np.ndarray) -> None:
        """Raise in place the largest rise and fall after each bin."""
        falls = 1 * (self.sizes[found] < 0)
        np.maximum.at(largest, (falls, self.places[found]), np.abs(self.sizes[found]))


class _Bins:
    """The weighted scores, summed over short runs of the axis, so that more rows cost no more."""

    def __init__(self, axis: Axis, score: Score, variance: Variance) -> None:
        n, edges = len(axis.rows), axis.distinct
        self.merged = len(edges) > _BINS  # a bin may then hold several values
        if self.merged:
            edges = edges[edges.searchsorted(axis.values[:: n // _BINS + 1], "right") - 1]
        starts = np.unique(axis.values.searchsorted(edges))
        count, summed = len(starts), partial(np.add.reduceat, indices=starts)
        top = variance.weighted(averaged(score.numerator))[axis.rows]
        below = variance.weighted(score.masses)[axis.rows]
        if below.sum() < 0:  # as for an instrument that lowers the treatment
            top, below = -top, -below
        rounding = n * (ROUNDING * np.abs(top).mean()) ** 2
        top = top - below * (top @ below) / (below @ below or 1.0)  # a high level costs digits
        # The products of those two, for each way to cluster, over (2, 2, bins, bins).
        lines, products = (top, below), []
        for cluster in variance.clusters:
            place = cluster[axis.rows], np.repeat(np.arange(count), np.diff(starts, append=n))
            totals = sparse.hstack([sparse.csr_array((line, place)) for line in lines], "csr")
            if 10 * totals.nnz > np.prod(totals.shape):
                totals = totals.toarray()
            products.append(dense(totals.T @ totals).reshape(2, count, 2, count).swapaxes(1, 2))
        if not products:
            products = [np.array([[np.diag(summed(a * b)) for b in lines] for a in lines])]
        for each in products:
            each[0, 0] += rounding * np.eye(count)
        mass = np.abs(below) + (ROUNDING * np.abs(below).max() or 1.0)
        self.values, self.below = summed(mass * axis.values) / summed(mass), summed(below)
        self.axis = Axis(axis.name, np.arange(count), self.values)
        self.score = Score(summed(top)[None], self.below[None])
        self.products, self.clustered = products, bool(variance.clusters)

    def around(self, places: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Mark the bins that have one of these within their width."""
        return np.any(np.abs(self.values - self.values[places, None]) <= widths, axis=0)

    def _variances(self, span: slice, lines: np.ndarray, fit: np.ndarray) -> np.ndarray:
        """Give the variance of lines @ top around a fit. Of two ways to cluster, the worse."""
        found = []
        for each in self.products:
            (tt, tb), (bt, bb) = each[:, :, span, span]
            covariance = tt - tb * fit - fit[:, None] * (bt - bb * fit)
            found.append((lines @ covariance * lines).sum(axis=-1))
        return np.maximum(np.max(found, axis=0), 0)

    def steps(self, centre: float, width: float) -> _Steps:
        local = LocalPolynomial(self.axis, self.score, centre, width, 2, np.ones_like)
        span, below, fit = local.span, local.masses, local.coefficients @ local.terms
        # Each line is a step, less the quadratic that is nearest to it.
        nearest = (local.inverse @ local.terms * below).cumsum(axis=1)[:, :-1].T @ local.terms
        lines = np.tri(len(below) - 1, len(below)) - nearest
        rises, spreads = lines @ self.score.numerator[0, span], lines**2 @ below
        # Residuals from the fit without a step keep one wild row or cluster from making one.
        variances = self._variances(span, lines, fit)
        seen = (spreads > ROUNDING * np.abs(below).sum()) & (variances > 0)
        spreads, variances = np.where(seen, [spreads, variances], np.inf)
        sizes, statistics = rises / spreads, np.abs(rises) / np.sqrt(variances)
        best = np.argmax(rises * sizes)
        noise = self._variances(span, lines[best], fit + sizes[best] * lines[best]) / spreads[best]
        gains = rises * sizes / max(noise, TINY)
        statistics = np.maximum(statistics, self._between_clusters(span, gains))
        sizes += np.sign(sizes) * _SHORTFALL * np.sqrt(noise / spreads)
        kept = np.flatnonzero(seen & (np.abs(local.offsets[:-1] + local.offsets[1:]) <= width))
        found = np.array([sizes, statistics, gains, gains[best] - gains])
        return _Steps(span.start + kept, *found[:, kept])

    def _between_clusters(self, span: slice, gains: np.ndarray) -> np.ndarray | float:
        """With G clusters, |t| around the fit without a step cannot pass √G. Where a few clusters
        each run along the axis, give the normal score of Student's t instead."""
        if not self.clustered:
            return 0.0
        inside, overall = (
            min(self.below[s].sum() ** 2 / (p[1, 1, s, s].sum() or 1.0) for p in self.products)
            for s in (span, slice(None))
        )
        if not max(overall / 2, 2) < inside < _FEW_CLUSTERS:
            return 0.0
        return -ndtri(stdtr(inside - 1, -np.sqrt(gains * (1 - 1 / inside))).clip(TINY))

    def scan(self, rule: Bandwidths, share: float = 1.0) -> _Steps:
        """Give the steps in windows of this share of the rule's, a quarter of a width apart."""
        centres = (self.values[:-1] + self.values[1:]) / 2
        least = reach(self.values, centres, FEWEST_VALUES)
        widths = np.maximum(share * rule.at(centres), 1.0001 * least)
        travelled = np.cumsum(np.diff(centres, prepend=centres[0]) / widths)
        spaced = np.unique(np.floor(4 * travelled), return_index=True)[1]
        windows = [self.steps(centres[i], widths[i]) for i in spaced]
        return _Steps(*map(np.concatenate, zip(*windows, strict=True)))

    def bar(self, steps: _Steps, widths: np.ndarray) -> float:
        """Give the |t| that a step needs. It falls as the mean t² rises above chance."""
        # A step far above the bar spoils the windows around it, and hints at no hidden ones.
        towering = steps.places[(steps.deficits == 0) & (steps.gains > (2 * _BAR) ** 2)]
        kept = ~self.around(towering, 1.5 * widths)
        rest = steps.statistics[kept[steps.places]]
        if not len(rest):
            return _BAR
        length = np.sum((np.gradient(self.values) / widths).clip(0, 1)[kept])  # in half-widths
        excess = np.mean(np.minimum(rest, _BAR) ** 2) - 1 - _CHANCE / np.sqrt(length)
        return float(np.clip(_BAR - _FALL * excess, _LOWEST_BAR, _BAR))

    def errors(self, point: float, width: float, sizes: np.ndarray) -> tuple[float, float]:
        """Give the largest bias of a local quadratic under one rise and one fall, and its noise."""
        local = LocalPolynomial(self.axis, self.score, point, width, 2, epanechnikov)
        span, offsets, fit = local.span, local.offsets, local.coefficients @ local.terms
        if not len(offsets):
            return 0.0, np.inf
        weights = local.inverse[0] @ local.terms * local.weights
        before = (weights * self.below[span]).cumsum()[:-1]
        # A step biases the estimate by the weight on its far side, which is either if the point
        # lies between the two bins.
        left = -before * (offsets[:-1] < -ROUNDING * width)
        right = (1 - before) * (offsets[1:] > ROUNDING * width)
        rises, falls = sizes[:, span][:, :-1]
        moves = np.array([rises, -falls])[:, None] * [left, right]
        # Both count at a spike. Each is the worst of its kind, so they add as errors do.
        bias = max(np.hypot(*(sign * moves).max(axis=(1, 2), initial=0)) for sign in (1, -1))
        return float(bias), float(np.sqrt(self._variances(span, weights, fit)))


class Roughness:
    """The largest rise and fall that the data support after each bin of a curve's axis, and the
    rule for the bandwidths in which they were sought."""

    def __init__(self, axis: Axis, score: Score, variance: Variance) -> None:
        self.bins, self.rule = _Bins(axis, score, variance), Bandwidths.choose(axis, score)
        self.sizes, self.plain = self._search()
        if len(self.plain):  # a step is no bend, so it should narrow only the windows near it
            self.rule = Bandwidths.choose(axis, score, steps=self.plain)
            self.sizes, self.plain = self._search()

    def _search(self) -> tuple[np.ndarray, np.ndarray]:
        """Look in the rule's windows, and then in narrower ones around any steps that show.

        Give their sizes, over (2, bins), and the values at which the rule's own plainly step.
        """
        bins, rule, values = self.bins, self.rule, self.bins.values
        sizes, near = np.zeros((2, len(values))), np.ones(len(values), bool)
        if len(values) < FEWEST_VALUES:
            return sizes, np.empty(0)
        # A steep slope narrows the rule's windows until it hides in them, so begin with wider ones.
        wide = bins.scan(replace(rule, width=_NARROWER * rule.width))
        wide.record((wide.statistics > _PLAIN) & (wide.deficits < _WORSE_FIT), sizes)
        for share in _SHARES:
            steps, widths = bins.scan(rule, share), share * rule.at(values)
            found = near[steps.places] & (steps.deficits < _WORSE_FIT)
            found &= steps.statistics > bins.bar(steps, widths)
            if share == 1:
                plain = np.unique(steps.places[(steps.deficits == 0) & (steps.statistics > _PLAIN)])
            if not found.any():
                break
            steps.record(found, sizes)
            near = bins.around(np.flatnonzero(sizes.any(axis=0)), widths)
        if bins.merged:  # a step may lie inside the bin on either side
            padded = np.pad(sizes, ((0, 0), (1, 1)))
            sizes = np.max([padded[:, :-2], sizes, padded[:, 2:]], axis=0)
        return sizes, (values[plain] + values[plain + 1]) / 2

    def bias(self, point: float, width: float) -> float:
        return self.bins.errors(point, width, self.sizes)[0] if self.sizes.any() else 0.0

    def best_width(self, point: float, width: float) -> float:
        """Narrow a window as far as that shortens its interval.

        Around a step found by chance, a narrow window would follow the noise, so one must be plain.
        """
        if not len(self.plain) or not self.bias(point, width):
            return width
        least = self.rule.axis.least_width(np.array([point]))[0]
        if self.bins.merged:
            least = max(least, *reach(self.bins.values, np.array([point]), 2 * FEWEST_VALUES))
        widths = np.maximum(width * _SHARES, min(least, width))
        own = [] if self.bins.merged else self.rule.axis.own_window(point)
        lengths = {}
        for each in dict.fromkeys([*widths, *own]):
            bias, se = self.bins.errors(point, each, self.sizes)
            lengths[each] = bias + _BAND * se
            if not bias:
                break
        return float(min(lengths, key=lengths.__getitem__))
