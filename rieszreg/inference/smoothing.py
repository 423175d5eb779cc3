"""A curve as local regressions of the scores on v, with the worst bias that each can have."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rieszreg.dictionary.matrices import Matrix
from rieszreg.exceptions import DataError
from rieszreg.inference.corrections import Corrector
from rieszreg.inference.influence import Estimates, sparse_rows
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis
from rieszreg.limits import TINY


class Shape(NamedTuple):
    """A local polynomial with the kernel 1 − |u|^taper, and the term whose coefficient is read."""

    degree: int
    taper: int  # 1 is the triangular kernel, and 2 is Epanechnikov's
    term: int = 0


_QUADRATIC = Shape(degree=2, taper=2)


@dataclass(frozen=True)
class Window:
    """One local fit. Its arrays are over its rows, in the order of v."""

    rows: np.ndarray
    offsets: np.ndarray  # v minus the point
    weights: np.ndarray  # the estimate is weights @ numerator
    masses: np.ndarray  # weights × denominator, which reproduce any polynomial of its degree
    by_repeat: np.ndarray
    residuals: np.ndarray
    leverage: np.ndarray

    @property
    def influence(self) -> np.ndarray:
        """As in HC3, a row's residual is taken from the fit without it."""
        return self.weights * self.residuals / (1 - self.leverage.clip(0, 0.9))


def local_fit(
    axis: Axis,
    score: Score,
    variance: Variance,
    point: float,
    bandwidth: float,
    shape: Shape = _QUADRATIC,
) -> Window:
    """The local polynomial that solves Σ K·w·p·(numerator − denominator·p′β) = 0.

    That is the ratio E[numerator | v] / E[denominator | v], with a bias that depends on the curve
    alone. Only the rows of `axis` count, so a point at or past its end gets a one-sided window.
    A bandwidth of zero marks a mass point. Its rows, like a lone value's, are just averaged.
    """
    if bandwidth:
        span = slice(*axis.values.searchsorted([point - bandwidth, point + bandwidth]))
        rows, offsets = axis.rows[span], axis.values[span] - point
        values = np.ptp(axis.distinct.searchsorted([point - bandwidth, point + bandwidth]))
        terms = 1 if values == 1 and not shape.term else min(shape.degree + 1, len(axis.distinct))
        powers = np.ones((terms, len(rows)))
        # A bandwidth far past the data would make the powers vanish.
        unit = np.abs(offsets).max(initial=0) or 1.0
        for power in range(1, len(powers)):
            np.multiply(powers[power - 1], offsets / unit, out=powers[power])
        kernel = 1 - np.abs(offsets / bandwidth) ** shape.taper
    else:
        rows, unit = axis.mass_points[point], 1.0
        offsets, powers, kernel = np.zeros(len(rows)), np.ones((1, len(rows))), np.ones(len(rows))
    if variance.weights is not None:
        kernel *= variance.weights[rows]
    numerator = score.numerator.take(rows, axis=1)
    denominator = None if score.denominator is None else score.denominator.take(rows, axis=1)
    mass = kernel if denominator is None else kernel * averaged(denominator)
    gram = (powers * mass) @ powers.T
    if not gram.any() or np.linalg.cond(gram) > 1e12:
        raise DataError(
            f"Too few rows carry weight near {axis.name} = {axis.show(point)}. "
            "Choose other points with at=, or a larger bandwidth=."
        )
    solved = np.linalg.inv(gram) @ powers
    fit = (solved @ (kernel * averaged(numerator))) @ powers
    residuals = numerator - (fit if denominator is None else denominator * fit)
    wanted = solved[shape.term] / unit**shape.term
    own = wanted * kernel
    leverage = np.einsum("kn,kn->n", solved, powers) * mass
    by_repeat = own @ averaged(numerator) + residuals @ own
    return Window(rows, offsets, own, wanted * mass, by_repeat, averaged(residuals), leverage)


@dataclass(frozen=True)
class Smoother:
    """A local fit at each point."""

    axis: Axis
    points: np.ndarray
    bandwidths: np.ndarray
    variance: Variance
    biases: np.ndarray | None = None  # that the curve's roughness can bring at each point

    @property
    def segments(self) -> np.ndarray:
        """It numbers the points, alike where a line may join them. -1 stands alone."""
        skips = np.searchsorted(sorted(s.low for s in self.axis.unidentified), self.points)
        return np.where(self.bandwidths == 0, -1, skips)

    def at(self, kept: np.ndarray) -> Smoother:
        """Keep the points in these positions."""
        biases = None if self.biases is None else self.biases[kept]
        return Smoother(self.axis, self.points[kept], self.bandwidths[kept], self.variance, biases)

    def _windows(self, score: Score) -> Iterator[Window]:
        for point, bandwidth in zip(self.points, self.bandwidths, strict=True):
            yield local_fit(self.axis, score, self.variance, point, bandwidth)

    def estimates(self, score: Score) -> Estimates:
        correct, found = Corrector(score, self.variance, by_row=False), []
        for point, w in zip(self.points, self._windows(score), strict=True):
            label = f"The curve at {self.axis.name} = {self.axis.show(point)}"
            found.append((w.rows, w.influence, w.by_repeat, correct(label, w.rows, w.weights)))
        rows, influence, by_repeat, corrections = zip(*found, strict=True)
        part = sparse_rows(rows, influence, self.variance.n)
        position = np.empty(self.variance.n, int)
        position[self.axis.rows] = np.arange(len(self.axis.rows))
        return Estimates(
            np.array(by_repeat).T,
            [(None, part)],
            support=np.diff(part.indptr),
            starts=np.where(self.segments < 0, -1, position[[own[0] for own in rows]]),
            corrections=corrections,
        )

    def allowing_for_bias(self, curve: Estimates) -> Estimates:
        """The biases are the curve's own, and not those of another score, such as a first stage."""
        if self.biases is None:
            return curve
        pairs = zip(curve.corrections, self.biases, strict=True)
        return replace(curve, corrections=[replace(each, bias=bias) for each, bias in pairs])

    def weights(self, score: Score) -> Matrix:
        """Give the matrix, over (points, rows), that takes the numerator to the estimates."""
        rows, weights = zip(*((w.rows, w.weights) for w in self._windows(score)), strict=True)
        return sparse_rows(rows, weights, self.variance.n)

    def worst_bias(self, score: Score) -> np.ndarray:
        """Give the largest bias at each point among curves with |θ″| ≤ 1."""
        return np.array([worst_bias(w.offsets, w.masses) for w in self._windows(score)])


def worst_bias(offsets: np.ndarray, weights: np.ndarray) -> float:
    """Give ∫|g|, with g(t) = Σ w·(|offset| − t)₊ on each side (Armstrong and Kolesár, 2018).

    The offsets must be sorted, and the weights must reproduce lines.
    """
    total = 0.0
    for distance, weight in ((offsets[::-1], weights[::-1]), (-offsets, weights)):
        distance, weight = distance[distance > 0], weight[distance > 0]
        gaps = -np.diff(distance, append=0.0)
        g = np.append(0.0, np.cumsum(np.cumsum(weight) * gaps))
        outer, inner = np.abs(g[:-1]), np.abs(g[1:])
        # g is linear between rows, so where it changes sign the area is two triangles.
        crossing = 2 * outer * inner / np.maximum(outer + inner, TINY) * (g[:-1] * g[1:] < 0)
        total += gaps @ (outer + inner - crossing) / 2
    return float(total)
