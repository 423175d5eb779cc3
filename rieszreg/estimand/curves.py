"""A score as a curve in a variable v: its points and windows, and how the functional moves v."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rieszreg.crossfit.fits import CrossFit, plug_in
from rieszreg.data.columns import numbers
from rieszreg.dictionary.dictionary import counterfactual
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.localization import Localization
from rieszreg.estimand.means import mixing_of
from rieszreg.estimand.queries import changes
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.inference.curves import Localized, Moved, Unmoved
from rieszreg.inference.roughness import Roughness
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Bandwidths, Smoother
from rieszreg.inference.windows import Axis
from rieszreg.limits import MIN_ARM
from rieszreg.overlap.support import beyond, rows_per_unit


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


def localized(pool: Pool, score: Score, group: str) -> Localized:
    """Gather what a curve needs, which is more where the functional moves v itself."""
    local, along = pool.estimand.localization, pool.along
    if not changes(pool.estimand, along):
        return Unmoved(score, mixing_of(pool), None if local.by is None else local.by.codes)
    regression, representer = pool.members[0]["regression"], pool.members[0]["representer"]
    tilt = 1.0 if local.tilt is None else local.tilt
    at_pieces = averaged(representer.at_pieces(representer.functional))
    moves = zip(_moves(representer, along), at_pieces, strict=True)
    pieces = [(coefficient, moved, alpha) for (coefficient, moved), alpha in moves]
    v = numbers(representer.study.sample.column(along.label))
    observed, effects = (v, averaged(representer.values)), regression.study.effects
    estimate = plug_in(regression, representer)
    return Moved(score, estimate, regression.residuals, tilt, observed, pieces, effects)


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
