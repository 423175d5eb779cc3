"""A score as a curve in a variable v: its points and windows, and how the functional moves v."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from rieszreg.crossfit.fits import CrossFit, plug_in
from rieszreg.data.columns import numbers
from rieszreg.dictionary.dictionary import counterfactual
from rieszreg.dictionary.matrices import Matrix, dense, stack, times
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.localization import Localization
from rieszreg.estimand.means import mixing_of
from rieszreg.estimand.queries import changes
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.inference.corrections import left_by
from rieszreg.inference.influence import Estimates
from rieszreg.inference.mixing import Mixing, hats, indicators
from rieszreg.inference.roughness import Roughness
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Bandwidths, Smoother
from rieszreg.inference.windows import Axis
from rieszreg.limits import MIN_ARM, SMALL_LEVEL
from rieszreg.overlap.support import beyond, moved_outside, rows_per_unit
from rieszreg.solvers.gram import pseudo_inverse

_MOST_KNOTS = 400


def _moves(representer: CrossFit, along: Expression) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each piece's coefficient, and where it sends v."""
    functional, sample = representer.functional, representer.study.sample
    rows = sample.gather([*functional.columns, *along.variables])
    for piece in functional.pieces(rows):
        changed = counterfactual(rows, piece.changes, list(rows), sample.n)
        yield np.broadcast_to(piece.coefficient, sample.n), along.numbers(changed, sample.n)


def leaves_the_data(representer: CrossFit, along: Expression) -> bool:
    """Tell whether a piece sends all the rows that it counts past the range of v."""
    seen = numbers(representer.study.sample.column(along.label))
    for coefficient, moved in _moves(representer, along):
        if coefficient.any() and np.logical_or(*beyond(moved[coefficient != 0], seen)).all():
            return True
    return False


def axis_of(pool: Pool, group: str) -> Axis:
    """Sort a group's rows along the curve's variable, as far as the arms meet there."""
    along, arms, moved = pool.along, pool.arms, changes(pool.estimand, pool.along)
    clusters = pool.variance.clusters
    unit = rows_per_unit(clusters, [arm for arm in arms if not arm.all()])
    name = along.label + (f" in {group}" if group else "")
    axis = Axis.of(name, pool.v, np.flatnonzero(pool.rows_of(group)), moved)
    axis = replace(axis, dated=pool.is_dated, arms=arms, clusters=clusters).where_arms_meet(unit)
    # A mass point's rows say nothing of a slope there, and may jump from their neighbours.
    return replace(axis, mass_points={}) if moved and pool.estimand.design.stays_in_range else axis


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


class Moved:
    """The functional moves v, so each point has a representer of its own.

    It is learned by least squares on B-splines in v and their products with α̂. Those span the
    true one for a derivative (ℓ·α − ℓ′) and for a transport. Being linear in the kernel, this is
    the same as one least-squares correction of γ̂, shared by all points.
    """

    def __init__(self, pool: Pool, score: Score) -> None:
        regression, representer = pool.members[0]["regression"], pool.members[0]["representer"]
        tilt = pool.estimand.localization.tilt
        self.score, self.regression, self.representer = score, regression, representer
        self.v = numbers(representer.study.sample.column(pool.along.label))
        self.tilt = 1.0 if tilt is None else tilt
        self.moves = list(_moves(representer, pool.along))
        self.alphas = averaged(representer.at_pieces(representer.functional))

    def bandwidths(self, axis: Axis) -> Bandwidths:
        """Choose the windows, on an axis that skips where the move leaves the data."""
        v, rows = self.v[axis.rows], axis.rows
        steps = [(factor[rows], moved[rows] - v) for factor, moved in self.moves]
        slope_noise = 0.0  # what multiplies the kernel's derivative, if the move acts like one
        if max(np.median(np.abs(step)) for _, step in steps) <= 2 * v.std() * len(v) ** -0.2:
            speed = sum(factor * step for factor, step in steps)
            slope_noise = np.mean((speed * averaged(self.regression.residuals)[rows]) ** 2)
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

        plain, alpha = splines(self.v), averaged(self.representer.values)
        # Only the part of α̂ that v does not explain adds anything to the splines.
        trend = _inverse_gram(plain, weights) @ (plain @ (weights * alpha))

        def basis(spline: Matrix, alpha: np.ndarray, factor: np.ndarray | float) -> Matrix:
            factor = member * factor * self.tilt
            return stack([times(spline, factor), times(spline, factor * (alpha - trend @ spline))])

        observed, pieces = basis(plain, alpha, 1.0), zip(self.moves, self.alphas, strict=True)
        applied = reduce(add, (basis(splines(v), a, c * self.tilt) for (c, v), a in pieces))
        residuals, effects = self.regression.residuals, self.regression.study.effects
        if effects is not None:
            observed, weights = effects.within(dense(observed)), variance.row_weights
        inverse = _inverse_gram(observed, weights)
        corrections = (observed @ (residuals * weights).T).T @ inverse
        numerator = plug_in(self.regression, self.representer) * self.tilt + corrections @ applied
        score = replace(self.score, numerator=numerator)
        local = smoother.estimates(score)
        # A dense line reads `applied` in order, where a sparse product would jump about in it.
        lines = (np.bincount(w.rows, w.weights, variance.n) for w in smoother.windows(score))
        mix = np.array([applied @ line for line in lines]) @ inverse
        left = averaged(residuals) - averaged(corrections) @ observed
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


def localized(pool: Pool, score: Score, group: str) -> Localized:
    """Gather what a curve needs, which is more where the functional moves v itself."""
    if changes(pool.estimand, pool.along):
        return Moved(pool, score)
    by = pool.estimand.localization.by
    return Unmoved(score, mixing_of(pool), None if by is None else by.codes)


def point_labels(axis: Axis, points: np.ndarray) -> list[str]:
    """Show the points, which are rounded if they are many, as far as keeps them apart."""
    if len(points) >= 12 and not axis.dated:
        gap = np.diff(np.sort(points)).min()
        points = points.round(max(0, 1 - int(np.floor(np.log10(gap))))) + 0.0  # no "-0"
    return [axis.show(point) for point in points]


def _points(axis: Axis, at: np.ndarray | None, rule: Bandwidths | None) -> np.ndarray:
    """Of its own accord, a curve skips the mass points that have too few rows in an arm."""
    usable = []
    for value, rows in axis.mass_points.items():
        if min([len(rows), *(arm[rows].sum() for arm in axis.arms)]) >= MIN_ARM:
            usable.append(value)
    if at is not None:
        points = axis.checked(at)
    elif rule is not None:
        typical = rule.widened(axis.quantile([0.25, 0.5, 0.75])).min()
        points = np.union1d(axis.grid(typical), usable)
    else:
        points = np.array(usable or list(axis.mass_points))
    for point in points:
        if point in axis.mass_points and point not in usable:
            raise DataError(
                f"Too few rows in an arm at {axis.name} = {axis.show(point)}: each needs "
                f"{MIN_ARM}. Choose other points with at=, or merge values with by=."
            )
    return points


def _smoother(axis: Axis, curve: Localized, local: Localization, pool: Pool) -> Smoother:
    if not len(axis.rows):
        points = _points(axis, local.at, None)
        return Smoother(axis, points, np.zeros(len(points)), np.zeros(len(points)), pool.variance)
    if isinstance(curve, Moved):  # its scores have a local mean only with each point's representer
        rule, roughness = curve.bandwidths(axis), None
    else:
        roughness = Roughness(axis, curve.score, pool.variance)
        rule = roughness.rule
    if local.bandwidth is not None:
        rule = Bandwidths(rule.axis, local.bandwidth)
    points = _points(rule.axis, local.at, rule)
    widths = np.where(np.isin(points, list(axis.mass_points)), 0, rule.widened(points))
    biases = np.zeros(len(points))
    if roughness is not None:
        for i in np.flatnonzero(widths):
            if local.bandwidth is None:
                widths[i] = roughness.best_width(points[i], widths[i])
            biases[i] = roughness.bias(points[i], widths[i])
    return Smoother(rule.axis, points, widths, biases, pool.variance)


def sections(
    estimand: Estimand, pool: Pool, localize: Callable[[Pool, Score, str], Localized] = localized
) -> Iterator[Section]:
    """Yield a curve for each group."""
    local, score = estimand.localization, pool.score
    for group in pool.group_labels:
        axis, curve = axis_of(pool, group), localize(pool, score, group)
        smoother = _smoother(axis, curve, local, pool)
        points = zip(smoother.points, point_labels(axis, smoother.points), strict=True)
        labels = [pool.point_label(group, float(point), shown) for point, shown in points]
        yield Section(labels, curve.estimates(smoother), smoother=smoother, score=curve.score)
