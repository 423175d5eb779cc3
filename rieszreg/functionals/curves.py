"""A score as a curve in a variable v: its points and windows, and how the functional moves v."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rieszreg.crossfit.fits import CrossFit, plug_in
from rieszreg.data.columns import numbers
from rieszreg.dictionary.dictionary import counterfactual
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.inference.curves import Localized, Moved
from rieszreg.inference.influence import Sampling
from rieszreg.inference.roughness import Roughness
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Smoother
from rieszreg.inference.windows import Axis, Bandwidths
from rieszreg.limits import MIN_ARM
from rieszreg.overlap.gaps import beyond


def _moves(representer: CrossFit, along: Expression) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each piece's coefficient, and where it sends v."""
    functional, sample = representer.functional, representer.study.sample
    rows = sample.gather([*functional.columns, *along.variables])
    for piece in functional.pieces(rows):
        changed = counterfactual(rows, piece.changes, list(rows), sample.n)
        yield piece.coefficient, along.numbers(changed, sample.n)


def leaves_the_data(representer: CrossFit, along: Expression) -> bool:
    """Tell whether a piece sends all the rows that it counts past the range of v."""
    seen = numbers(representer.study.sample.column(along.label))
    for coefficient, moved in _moves(representer, along):
        counted = np.broadcast_to(coefficient != 0, moved.shape)
        if counted.any() and np.logical_or(*beyond(moved[counted], seen)).all():
            return True
    return False


def moved_curve(
    regression: CrossFit,
    representer: CrossFit,
    score: Score,
    along: Expression,
    tilt: np.ndarray | float,
) -> Moved:
    """Gather what a curve needs where the functional moves v itself."""
    at_pieces = averaged(representer.at_pieces(representer.functional))
    moves = zip(_moves(representer, along), at_pieces, strict=True)
    pieces = [(coefficient, moved, alpha) for (coefficient, moved), alpha in moves]
    v = numbers(representer.study.sample.column(along.label))
    observed = (v, averaged(representer.values))
    estimate = plug_in(regression, representer)
    return Moved(
        score, estimate, regression.residuals, tilt, observed, pieces, regression.study.effects
    )


def point_labels(axis: Axis, points: np.ndarray) -> list[str]:
    """Show the points, which are rounded if they are many, as far as keeps them apart."""
    if len(points) >= 12 and not axis.dated:
        gap = np.diff(np.sort(points)).min()
        points = points.round(max(0, 1 - int(np.floor(np.log10(gap))))) + 0.0  # no "-0"
    return [axis.show(point) for point in points]


def _points(axis: Axis, arms: list[np.ndarray], at: np.ndarray | None, width: float) -> np.ndarray:
    """Of its own accord, a curve skips the heaps that have too few rows in an arm."""
    usable = [
        value
        for value, rows in axis.heaps.items()
        if min([len(rows), *(arm[rows].sum() for arm in arms)]) >= MIN_ARM
    ]
    if at is not None:
        points = axis.checked(at)
    elif len(axis.rows):
        points = np.union1d(axis.grid(width), usable)
    else:
        points = np.array(usable or list(axis.heaps))
    thin = [point for point in points if point in axis.heaps and point not in usable]
    if thin:
        raise DataError(
            f"Too few rows in an arm at {axis.name} = {axis.show(thin[0])}: each needs {MIN_ARM}. "
            "Choose other points with at=, or merge values with by=."
        )
    return points


def place_windows(
    axis: Axis,
    curve: Localized,
    arms: list[np.ndarray],
    at: np.ndarray | None,
    bandwidth: float | None,
    sampling: Sampling,
) -> Smoother:
    if not len(axis.rows):
        points = _points(axis, arms, at, 0.0)
        return Smoother(axis, points, np.zeros(len(points)), sampling)
    numerator, below = averaged(curve.score.numerator), curve.score.mean_denominator()
    if isinstance(curve, Moved):  # its scores have a local mean only with each point's representer
        axis, roughness = curve.within_the_data(axis), None
        rule = Bandwidths.choose(axis, numerator, below, curve.slope_noise(axis))
    else:
        rule = Bandwidths.choose(axis, numerator, below, 0.0)
        roughness = Roughness.of(rule, curve.score, sampling)
        if len(roughness.plain):  # a step is no bend, so it should narrow only the windows near it
            rule = Bandwidths.choose(axis, numerator, below, 0.0, roughness.plain)
            roughness = Roughness.of(rule, curve.score, sampling)
    if bandwidth is not None:
        rule = Bandwidths(axis, bandwidth, share=None)
    points = _points(axis, arms, at, rule.typical())
    widths = np.where(np.isin(points, list(axis.heaps)), 0, axis.widened(points, rule.at(points)))
    if roughness is None:
        return Smoother(axis, points, widths, sampling)
    biases = np.zeros(len(points))
    for i in np.flatnonzero(widths):
        if bandwidth is None:
            widths[i] = roughness.best_width(points[i], widths[i])
        biases[i] = roughness.bias(points[i], widths[i])
    return Smoother(axis, points, widths, sampling, biases)
