"""Curves in a variable v. How the scores are localized depends on what the functional does to v."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from rieszreg.dictionary.matrices import Matrix, dense, stack, times
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import Inference
from rieszreg.inference.mixing import Mixing, hats, indicators
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Smoother
from rieszreg.inference.windows import Axis
from rieszreg.limits import ROUNDING
from rieszreg.overlap.support import moved_outside
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.gram import pseudo_inverse

_ROWS_BETWEEN_KNOTS = 30
_MOST_KNOTS = 100


@dataclass(frozen=True)
class Unmoved:
    """The functional leaves v alone, so a kernel times α is the local representer."""

    score: Score
    mixing: Mixing | None = None
    groups: np.ndarray | None = None  # the codes of any by=

    def estimates(self, smoother: Smoother) -> Estimates:
        if self.mixing is None:
            return smoother.allowing_for_bias(smoother.estimates(self.score))
        axis, n = smoother.axis, smoother.variance.n
        massed = [np.full(len(rows), value) for value, rows in axis.mass_points.items()]
        rows = np.concatenate([axis.rows, *axis.mass_points.values()])
        basis = hats(np.concatenate([axis.values, *massed]), rows, n)
        if len(rows) < n:
            others = indicators(np.zeros(n, int) if self.groups is None else self.groups)
            others[:, rows] = 0.0
            basis = np.vstack([basis, others])
        return smoother.allowing_for_bias(
            self.mixing.estimates(self.score, basis, smoother.estimates)
        )


@dataclass(frozen=True)
class Moved:
    """The functional moves v, so each point has a representer of its own.

    It is learned by least squares on B-splines in v and their products with α̂. Those span the
    true one for a derivative (ℓ·α − ℓ′) and for a transport. Being linear in the kernel, this is
    the same as one least-squares correction of γ̂, shared by all points.
    """

    score: Score
    plug_in: np.ndarray  # over (repeats, rows), as are the residuals
    residuals: np.ndarray
    tilt: np.ndarray | float
    observed: tuple[np.ndarray, np.ndarray]  # v and α̂
    pieces: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]  # coefficient, v and α̂
    effects: FixedEffects | None = None

    def slope_noise(self, axis: Axis) -> float:
        """Give the variance that multiplies the kernel's derivative. It is zero for a move too long
        to act like one."""
        v = self.observed[0]
        steps = [(coefficient, moved - v) for coefficient, moved, _ in self.pieces]
        longest = max(np.median(np.abs(step[axis.rows])) for _, step in steps)
        if longest > 2 * axis.values.std() * len(axis.values) ** -0.2:
            return 0.0
        speed = np.sum([coefficient * step for coefficient, step in steps], axis=0)
        return float(np.mean((speed * averaged(self.residuals))[axis.rows] ** 2))

    def within_the_data(self, axis: Axis) -> Axis:
        v, rows = self.observed[0], axis.rows
        moves = (np.where(factor != 0, moved, v)[rows] for factor, moved, _ in self.pieces)
        found = moved_outside(axis.values, moves, np.r_[axis.values, list(axis.mass_points)])
        return replace(axis, unidentified=(*axis.unidentified, *found))

    def _knots(self, smoother: Smoother) -> np.ndarray:
        values = smoother.axis.values
        smooth = smoother.bandwidths > 0
        points, widths = smoother.points[smooth], smoother.bandwidths[smooth]
        if not smooth.any():
            points, widths = values[:1], values.std(keepdims=True)
        order = np.argsort(points)
        spacing = np.interp(values, points[order], widths[order]) / 1.5
        inner, i = [], _ROWS_BETWEEN_KNOTS
        least = max(_ROWS_BETWEEN_KNOTS, len(values) // (4 * _MOST_KNOTS))
        while i < len(values) - least and values[i] < values[-1]:
            if values[i] > values[0]:
                inner.append(values[i])
            i = max(i + least, int(np.searchsorted(values, values[i] + spacing[i], "right")))
        return np.r_[[values[0]] * 4, inner, [values[-1]] * 4]

    def estimates(self, smoother: Smoother) -> Estimates:
        from scipy.interpolate import BSpline

        knots, variance = self._knots(smoother), smoother.variance
        member = np.zeros(variance.n)
        mass_points = smoother.axis.mass_points
        member[np.concatenate([smoother.axis.rows, *mass_points.values()])] = 1.0
        weights = variance.weighted(member)

        def splines(v: np.ndarray) -> Matrix:
            smooth = BSpline.design_matrix(v.clip(knots[0], knots[-1]), knots, 3).T
            if not mass_points:
                return smooth
            on_mass_point = v == np.array(list(mass_points))[:, None]
            off_mass_point = times(smooth, 1.0 - on_mass_point.any(axis=0))
            return stack([off_mass_point, sparse.csc_array(1.0 * on_mass_point)])

        v, alpha = self.observed
        plain = splines(v)
        # Only the part of α̂ that v does not explain adds anything to the splines.
        trend = _inverse_gram(plain, weights) @ (plain @ (weights * alpha))

        def basis(spline: Matrix, alpha: np.ndarray, factor: np.ndarray | float) -> Matrix:
            factor = member * factor * self.tilt
            return stack([times(spline, factor), times(spline, factor * (alpha - trend @ spline))])

        observed = basis(plain, alpha, 1.0)
        applied = reduce(add, (basis(splines(v), a, c * self.tilt) for c, v, a in self.pieces))
        if self.effects is not None:
            observed, weights = (
                self.effects.within(dense(observed)),
                variance.weighted(np.ones(len(v))),
            )
        inverse = _inverse_gram(observed, weights)
        corrections = (observed @ (self.residuals * weights).T).T @ inverse
        score = replace(self.score, numerator=self.plug_in * self.tilt + corrections @ applied)
        local = smoother.estimates(score)
        # A dense line reads `applied` in order, where a sparse product would jump about in it.
        lines = smoother.weights(score)
        mix = np.array([applied @ dense(lines[[j]])[0] for j in range(lines.shape[0])]) @ inverse
        left = averaged(self.residuals) - averaged(corrections) @ observed
        left /= 1 - (_quadratic_forms(observed, inverse) * weights).clip(0, 0.9)
        return replace(local, parts=[*local.parts, (mix, times(observed, weights * left))])


def _inverse_gram(basis: Matrix, weights: np.ndarray) -> np.ndarray:
    spans = [slice(i, i + 16384) for i in range(0, basis.shape[1], 16384)]
    blocks = ((basis[:, span], weights[span]) for span in spans)
    gram = reduce(add, (dense(times(block, own) @ block.T) for block, own in blocks))
    return pseudo_inverse(gram, ROUNDING)


def _quadratic_forms(basis: Matrix, matrix: np.ndarray) -> np.ndarray:
    blocks = (basis[:, i : i + 16384] for i in range(0, basis.shape[1], 16384))
    return np.concatenate([dense((block * (matrix @ block)).sum(axis=0)) for block in blocks])


@dataclass(frozen=True)
class Traced:
    """The score holds a mean that the pieces trace at some nodes. That mean is estimated too,
    which adds variance (Takatsu and Westling, 2025)."""

    score: Score
    nodes: np.ndarray
    part: np.ndarray  # each row's influence on the mean at each node

    def estimates(self, smoother: Smoother) -> Estimates:
        local = smoother.allowing_for_bias(smoother.estimates(self.score))
        mix = [np.interp(smoother.points, self.nodes, unit) for unit in np.eye(len(self.nodes))]
        return replace(local, parts=[*local.parts, (np.transpose(mix), self.part)])


Localized = Unmoved | Moved | Traced


def allowing_for_rounding(differences: Inference, curve: Inference) -> Inference:
    """Where all points share their noise, it cancels in differences and leaves only rounding."""
    rounding = 1e-5 * curve.se.max() + ROUNDING * np.abs(curve.values).max()
    floor = rounding**2 * np.eye(len(differences.values))
    return replace(differences, covariance=differences.covariance + floor)
