"""Curves in a variable v. How the scores are localized depends on what the functional does to v."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from rieszreg.dictionary.matrices import Matrix, dense, stack, times
from rieszreg.inference.corrections import left_by
from rieszreg.inference.influence import Estimates
from rieszreg.inference.mixing import Mixing, hats, indicators
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Bandwidths, Smoother
from rieszreg.inference.windows import Axis
from rieszreg.limits import SMALL_LEVEL
from rieszreg.overlap.support import moved_outside
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.gram import pseudo_inverse

_MOST_KNOTS = 400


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
        curve = self.mixing.estimates(self.score, basis, smoother.estimates)
        return smoother.allowing_for_bias(curve)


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

    def bandwidths(self, axis: Axis) -> Bandwidths:
        """Choose the windows, on an axis that skips where the move leaves the data."""
        v, rows = self.observed[0][axis.rows], axis.rows
        steps = [(factor[rows], moved[rows] - v) for factor, moved, _ in self.pieces]
        slope_noise = 0.0  # what multiplies the kernel's derivative, if the move acts like one
        if max(np.median(np.abs(step)) for _, step in steps) <= 2 * v.std() * len(v) ** -0.2:
            speed = sum(factor * step for factor, step in steps)
            slope_noise = np.mean((speed * averaged(self.residuals)[rows]) ** 2)
        moves = (v + step * (factor != 0) for factor, step in steps)
        found = moved_outside(axis.values, moves, np.r_[axis.values, list(axis.mass_points)])
        axis = replace(axis, unidentified=(*axis.unidentified, *found))
        return Bandwidths.choose(axis, self.score, slope_noise)

    def _knots(self, smoother: Smoother) -> np.ndarray:
        values = smoother.axis.values
        smooth = smoother.bandwidths > 0
        points, widths = smoother.points[smooth], smoother.bandwidths[smooth]
        if not smooth.any():
            points, widths = values[:1], values.std(keepdims=True)
        order = np.argsort(points)
        spacing = np.interp(values, points[order], widths[order]) / 1.5
        inner, i = [], SMALL_LEVEL
        least = max(SMALL_LEVEL, len(values) // _MOST_KNOTS)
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
            observed = self.effects.within(dense(observed))
            weights = variance.row_weights
        inverse = _inverse_gram(observed, weights)
        corrections = (observed @ (self.residuals * weights).T).T @ inverse
        score = replace(self.score, numerator=self.plug_in * self.tilt + corrections @ applied)
        local = smoother.estimates(score)
        # A dense line reads `applied` in order, where a sparse product would jump about in it.
        lines = smoother.weights(score)
        mix = np.array([applied @ dense(lines[[j]])[0] for j in range(lines.shape[0])]) @ inverse
        left = averaged(self.residuals) - averaged(corrections) @ observed
        left /= left_by(_quadratic_forms(observed, inverse) * weights)
        return replace(local, parts=[*local.parts, (mix, times(observed, weights * left))])


Localized = Unmoved | Moved


def _inverse_gram(basis: Matrix, weights: np.ndarray) -> np.ndarray:
    spans = [slice(i, i + 16384) for i in range(0, basis.shape[1], 16384)]
    blocks = ((basis[:, span], weights[span]) for span in spans)
    gram = reduce(add, (dense(times(block, own) @ block.T) for block, own in blocks))
    return pseudo_inverse(gram)


def _quadratic_forms(basis: Matrix, matrix: np.ndarray) -> np.ndarray:
    blocks = (basis[:, i : i + 16384] for i in range(0, basis.shape[1], 16384))
    return np.concatenate([dense((block * (matrix @ block)).sum(axis=0)) for block in blocks])
