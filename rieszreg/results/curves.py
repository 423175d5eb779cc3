"""A fit's curves: their bands, tests and plots."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.data.columns import numbers
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.labels import Binned, Marks, Paths, Section
from rieszreg.estimand.protocols import HasFigures
from rieszreg.estimand.queries import has_own_bandwidth, smoothed
from rieszreg.exceptions import RieszError
from rieszreg.inference import hypotheses
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference
from rieszreg.inference.windows import as_dates, check_bandwidth, check_smoothness
from rieszreg.limits import ROUNDING
from rieszreg.report.canvas import Canvas
from rieszreg.report.figures import draw
from rieszreg.report.names import Namer
from rieszreg.report.plots import plot_curves
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.parameters import Parameters

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def band(
    fit: AssembledFit, alpha: float, bandwidth: float | None, smoothness: float | None
) -> pd.DataFrame:
    return _limits(fit, alpha, bandwidth, smoothness).drop(columns=["piece", "null"])


def _limits(
    fit: AssembledFit, alpha: float, bandwidth: float | None, smoothness: float | None
) -> pd.DataFrame:
    """Give the band, with the unbroken piece of its curve that each point is on."""
    local = any(has_own_bandwidth(pool.estimand) for pool in fit.pools)
    is_smooth = local or any(section.smoother for section in fit.sections)
    if not is_smooth and (bandwidth is not None or smoothness is not None):
        raise RieszError("bandwidth= and smoothness= need a smooth curve. Add along=v.")
    sections, assembly = fit.sections, fit.assembly
    bandwidth, smoothness = check_bandwidth(bandwidth), check_smoothness(smoothness)
    if bandwidth is not None or (local and smoothness is not None):
        each = (smoothed(p.estimand, bandwidth, smoothness).sections(p) for p in fit.pools)
        sections = [section for own in each for section in own]
        assembly = assemble(sections, assembly.variance)
    rows = assembly.subtable()
    on_curve = [i for i in rows if assembly.labels[i].point is not None]
    rows = np.array(on_curve) if on_curve else rows
    labels = [assembly.labels[i] for i in rows]
    bias = None
    if smoothness is not None:
        bias = smoothness * np.concatenate([_worst_bias(section) for section in sections])[rows]
    points = [p.point if on_curve else p.group or p.text for p in labels]
    band = pd.DataFrame({"point": points} | assembly.inference.subset(rows).band(alpha, bias))
    if all(p.dated for p in labels):
        band["point"] = as_dates(np.array(points))
    parts_of_names = [[p.family for p in labels]]
    if on_curve:
        parts_of_names += [[p.group for p in labels], [f"along {p.axis}" for p in labels]]
    differing = [each for each in parts_of_names if len(set(each)) > 1]
    if differing:
        band["curve"] = [", ".join(filter(None, name)) for name in zip(*differing, strict=True)]
    lines = [s.smoother.segments if s.smoother else [0] * len(s.labels) for s in sections]
    return band.assign(piece=np.concatenate(lines)[rows], null=assembly.inference.nulls[rows])


def _curve(fit: AssembledFit) -> Inference:
    if not len(fit.on_curve):
        raise RieszError("These results hold no curve. Add along=v to the functional.")
    return fit.main._inference.subset(fit.on_curve)


def test_zero(fit: AssembledFit) -> JointTest:
    curve = _curve(fit)
    return hypotheses.sup_test(curve, f"the curve is {'one' if curve.nulls.all() else 'zero'}")


def test_constant(fit: AssembledFit) -> JointTest:
    main, curve = fit.main, _curve(fit).logged()
    keys = [None if p.point is None else (p.family, p.group, p.axis) for p in main._labels]
    matrix = main._from_their_mean(keys)
    if matrix is None:
        raise RieszError("A curve at one point is always constant. Give at= more points.")
    contrasts = main._inference.logged().mapped(matrix)
    # Where all points share their noise, it cancels in differences and leaves only rounding.
    rounding = 1e-5 * curve.se.max() + ROUNDING * np.abs(curve.values).max()
    covariance = contrasts.covariance + rounding**2 * np.eye(len(contrasts.values))
    return hypotheses.sup_test(replace(contrasts, covariance=covariance), "the curve is constant")


def plot(
    fit: AssembledFit,
    alpha: float,
    ax: Axes | None,
    bandwidth: float | None,
    smoothness: float | None,
    label: str | None,
    color: Any,
) -> Axes:
    main = fit.main
    if len(fit.pools) == 1:
        bandwidth, smoothness = check_bandwidth(bandwidth), check_smoothness(smoothness)
        figure = _figure(smoothed(fit.pools[0].estimand, bandwidth, smoothness), fit.pools[0])
        if not isinstance(figure, Marks):
            return draw(Canvas(ax, label, color), figure, main._description.measured)
    if not len(fit.on_curve):
        if bandwidth is not None or smoothness is not None:
            raise RieszError("bandwidth= and smoothness= need a smooth curve. Add along=v.")
        return main.plot(alpha, ax, label=label, color=color)
    band = _limits(fit, alpha, bandwidth, smoothness)
    labels = [each for each in main._labels if each.point is not None]
    axes, dated = {each.axis for each in labels}, labels[0].dated
    if len(axes) > 1:
        raise RieszError("The curves run along different variables. Fit and plot each alone.")
    if dated:
        band["point"] = numbers(band["point"])
    along = [pool for pool in fit.pools if pool.estimand.localization.along]
    smooth = any(s.smoother and s.smoother.bandwidths.any() for s in fit.sections)
    chosen = [pool.estimand.localization.at for pool in along]
    discrete = not smooth or any(at is not None and len(at) < 12 for at in chosen)
    if all("at" in pool.estimand.design.own_options for pool in fit.pools):
        discrete = band["point"].nunique() < 12
    density = _density(along[0], band["point"]) if smooth else None
    if "curve" in band:
        band["curve"] = band["curve"].map(partial(_curve_name, main))
    figures = (_figure(p.estimand, p) for p in fit.pools if p.heading.point is not None)
    marks = [figure for figure in figures if isinstance(figure, Marks)]
    references = {each.reference for each in marks}
    return plot_curves(
        Canvas(ax, label, color),
        band.assign(apart=band["piece"] < 0),
        xlabel=axes.pop(),
        ylabel=main._quantity(labels) or main._description.measured,
        density=density,
        discrete=discrete,
        dated=dated,
        onset=marks[0].onset if marks else "",
        reference=references.pop() if len(references) == 1 else None,
        alpha=alpha,
    )


def _figure(estimand: Estimand, pool: Pool) -> Binned | Paths | Marks:
    return estimand.figure(pool) if isinstance(estimand, HasFigures) else Marks()


def _curve_name(main: Parameters, name: str) -> str:
    """Word the name that `band()` gives a curve, which is a call, a group or both."""
    for family in sorted({each.family for each in main._labels}, key=len, reverse=True):
        if name.startswith(family):
            words = Namer().row(family, main._description.phrases).label
            return words + Namer().details(name.removeprefix(family))
    return Namer().details(name)


def _worst_bias(section: Section) -> np.ndarray:
    if section.smoother and section.score:
        return section.smoother.worst_bias(section.score)
    return np.zeros(len(section.labels))


def _density(pool: Pool, points: pd.Series) -> pd.DataFrame | None:
    if points.min() == points.max():
        return None
    from scipy.ndimage import gaussian_filter1d

    span = (points.min(), points.max())
    counts, edges = np.histogram(pool.v, 100, span, weights=pool.variance.weights)
    width = max(40 * pool.variance.n**-0.25, 50 / len(np.unique(points)))
    centres = np.linspace(edges[0], edges[-1], len(counts))
    density = gaussian_filter1d(counts / counts.sum(), width)
    return pd.DataFrame({"point": centres, "density": density})
