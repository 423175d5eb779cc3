"""The local polynomial behind every curve and jump, and the global one that is its pilot."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyder

from rieszreg.exceptions import DataError
from rieszreg.inference.corrections import left_by
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.windows import Axis
from rieszreg.limits import TINY
from rieszreg.solvers.gram import NOISE


def triangular(u: np.ndarray) -> np.ndarray:
    return 1 - np.abs(u)


def epanechnikov(u: np.ndarray) -> np.ndarray:
    return 1 - u**2


def powers(u: np.ndarray, degree: int) -> np.ndarray:
    """Give 1, u, u², …, over (powers, rows). NumPy's own ways are slower."""
    found = np.ones((degree + 1, len(u)))
    for power in range(degree):
        np.multiply(found[power], u, out=found[power + 1])
    return found


class Window(NamedTuple):
    """One local estimate. Its arrays are over its rows, in the order of v."""

    rows: np.ndarray
    offsets: np.ndarray  # v minus the point
    weights: np.ndarray  # the estimate is weights @ numerator
    by_repeat: np.ndarray
    residuals: np.ndarray
    leverage: np.ndarray

    @property
    def estimate(self) -> float:
        return float(self.by_repeat.mean())

    @property
    def influence(self) -> np.ndarray:
        """As in HC3, a row's residual is taken from the fit without it."""
        return self.weights * self.residuals / left_by(self.leverage)

    def worst_bias(self, denominator: np.ndarray | float = 1.0) -> float:
        """Give the largest bias among curves with |θ″| ≤ 1, for weights that reproduce lines.

        It is ∫|g|, with g(t) = Σ w·(|offset| − t)₊ on each side (Armstrong and Kolesár, 2018).
        """
        total, offsets, weights = 0.0, self.offsets, self.weights * denominator
        for distance, weight in ((offsets[::-1], weights[::-1]), (-offsets, weights)):
            distance, weight = distance[distance > 0], weight[distance > 0]
            gaps = -np.diff(distance, append=0.0)
            g = np.append(0.0, np.cumsum(np.cumsum(weight) * gaps))
            outer, inner = np.abs(g[:-1]), np.abs(g[1:])
            # g is linear between rows, so where it changes sign the area is two triangles.
            crossing = 2 * outer * inner / np.maximum(outer + inner, TINY) * (g[:-1] * g[1:] < 0)
            total += gaps @ (outer + inner - crossing) / 2
        return float(total)


class WeightedFit:
    """It solves Σ weight·p·(numerator − denominator·p′β) = 0, where p holds a row's `terms`.

    That fits the ratio E[numerator | v] / E[denominator | v], with a bias that depends on the curve
    alone. The terms and the weights are over the score's `rows`.
    """

    def __init__(
        self, terms: np.ndarray, weights: np.ndarray, score: Score, rows: np.ndarray
    ) -> None:
        self.terms, self.weights, self.rows = terms, weights, rows
        top = score.numerator.take(rows, axis=1)
        below = None if score.denominator is None else score.denominator.take(rows, axis=1)
        self.masses = weights if below is None else weights * averaged(below)
        gram = (terms * self.masses) @ terms.T
        self.inverse, _, _, self.roots = np.linalg.lstsq(gram, np.eye(len(gram)))
        self.coefficients = self.inverse @ (terms @ (weights * averaged(top)))
        fitted = self.coefficients @ terms
        self.residuals = top - (fitted if below is None else below * fitted)

    def combined(self, contrast: np.ndarray, offsets: np.ndarray) -> Window:
        """Estimate contrast′β."""
        solved = self.inverse @ self.terms
        weights = contrast @ solved * self.weights
        by_repeat = contrast @ self.coefficients + self.residuals @ weights
        leverage = np.einsum("kn,kn->n", solved, self.terms) * self.masses
        return Window(self.rows, offsets, weights, by_repeat, averaged(self.residuals), leverage)


class LocalPolynomial(WeightedFit):
    """A polynomial in v minus a point, fitted to the rows of an axis within `width` of the point.

    A point at or past the axis's end gets a one-sided window. The degree falls where the window
    has too few values for it, so a lone value's rows are just averaged.
    """

    def __init__(
        self,
        axis: Axis,
        score: Score,
        point: float,
        width: float,
        degree: int,
        kernel: Callable[[np.ndarray], np.ndarray],
        weights: np.ndarray | None = None,
    ) -> None:
        ends = np.array([point - width, point + width])
        self.axis, self.point, self.span = axis, point, slice(*axis.values.searchsorted(ends))
        rows, self.offsets = axis.rows[self.span], axis.values[self.span] - point
        first, last = axis.distinct.searchsorted(ends)
        # In units of a width far past the data, the powers would vanish.
        self.unit = np.abs(self.offsets).max(initial=0) or 1.0
        terms = powers(self.offsets / self.unit, min(degree, max(last - first - 1, 0)))
        near = kernel(self.offsets / width)
        super().__init__(terms, near if weights is None else near * weights[rows], score, rows)

    def contrast(self, power: int) -> np.ndarray:
        """Pick out the coefficient of one power, in the units of v."""
        return np.eye(len(self.terms))[power] / self.unit**power

    def window(self, power: int = 0, factor: float = 1.0) -> Window:
        """Estimate a multiple of one power's coefficient: by default, the value at the point."""
        if self.roots[-1] <= NOISE * self.roots[0]:
            raise DataError(
                f"Too few rows carry weight near {self.axis.name} = {self.axis.show(self.point)}. "
                "Choose other points with at=, or a larger bandwidth=."
            )
        return self.combined(factor * self.contrast(power), self.offsets)


class PilotPolynomial(WeightedFit):
    """One polynomial on a whole axis. Its bends stand for the curve's in a rule of thumb.

    It may jump at `steps`. It runs from −1 to 1 in `places`, of which one is `unit` in v.
    """

    def __init__(
        self,
        axis: Axis,
        score: Score,
        degree: int,
        weights: np.ndarray | None,
        steps: Collection[float] = (),
    ) -> None:
        self.unit = np.ptp(axis.values) / 2
        self.places = (axis.values - axis.values[0]) / self.unit - 1
        terms = powers(self.places, degree)
        if len(steps):
            terms = np.vstack([terms, *(axis.values > step for step in steps)])
        weights = np.ones(len(axis.rows)) if weights is None else weights[axis.rows]
        super().__init__(terms, weights, score, axis.rows)
        # It takes the coefficients to those of the second derivative.
        self.bend = polyder(np.eye(degree + 1, len(terms)), 2)
