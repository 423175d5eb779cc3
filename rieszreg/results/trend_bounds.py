"""Bounds on the effects of an event study, for trends that may not be parallel."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.data.columns import LARGEST, show
from rieszreg.estimand.labels import DRIFTS, Label
from rieszreg.exceptions import RieszError, check_alpha, listing
from rieszreg.inference.intervals import Inference
from rieszreg.inference.trends import RelativeMagnitudes
from rieszreg.limits import MAX_COUNT
from rieszreg.report.canvas import Canvas
from rieszreg.report.plots import plot_ranges
from rieszreg.results.fit import AssembledFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TrendBounds(pd.DataFrame):
    """This frame has `lower` and `upper`, with a row for each multiple.

    `breakdown` is the least multiple whose interval holds no effect. With several groups, outcomes
    or calls, the index has their labels first, and `breakdown` is a Series.
    """

    _metadata = ["breakdown", "_null", "_quantity"]  # noqa: RUF012 (pandas pickles these)
    breakdown: Any
    _null: float
    _quantity: str

    def _remark(self) -> str:
        found = self.breakdown
        shown = f"\n{found.to_string(header=False)}" if np.ndim(found) else f" {found:.3g}"
        return f"Breakdown multiple:{shown}"

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self._remark()}"

    def _repr_html_(self) -> str:
        return f"{self.to_html()}<pre>{escape(self._remark())}</pre>"

    def plot(self, ax: Axes | None = None, *, label: str | None = None, color: Any = None) -> Axes:
        """Draw each multiple's interval. It stands beside any that the axes hold."""
        several = isinstance(self.index, pd.MultiIndex)
        frames = {name: self.loc[name] for name in self.breakdown.index} if several else {"": self}
        xlabel = "Multiple of the largest drift before adoption"
        return plot_ranges(Canvas(ax, label, color), frames, self._null, xlabel, self._quantity)


def _numbers(given: Any, name: str, example: str) -> np.ndarray:
    try:
        values = pd.unique(np.ravel(np.asarray(given, float)))
    except (TypeError, ValueError):
        values = np.empty(0)
    if not 0 < len(values) <= MAX_COUNT or not 0 <= values.min() <= values.max() <= LARGEST:
        raise RieszError(
            f"{name} is {given!r:.60}, but must be a number from 0 to {LARGEST:g} or "
            f"a list of up to {MAX_COUNT:,}, as in {example}."
        )
    return values


def _effect_and_drifts(own: Inference, name: str, points: list[Any], at: np.ndarray) -> Inference:
    """Give the mean effect at those event times, and then each row before adoption."""
    for absent in np.setdiff1d(at, points):
        known = listing(show(point) for point in sorted(points) if point >= 0) or "none"
        raise RieszError(
            f"{name} has no estimate at event time {show(absent)}. From adoption on, it has "
            f"{known}. Change at=."
        )
    if min(points) >= 0:
        raise RieszError(
            f"{name} has no estimate before adoption, which the bounds are multiples of. Add "
            "earlier periods, so that enough treated units have two before they adopt."
        )
    matrix = np.vstack([np.isin(points, at) / len(at), np.eye(len(points))[np.less(points, 0)]])
    if np.isfinite(own.floor).all():
        own = replace(own.logged(), values=np.log(own.heights / (own.nulls - own.floor)))
    return own.mapped(matrix)


def _name_of_study(label: Label) -> str:
    return f"{label.family}[{label.group}]" if label.group else label.family


def trend_bounds(fit: AssembledFit, multiples: Any, at: Any, alpha: float) -> TrendBounds:
    check_alpha(alpha)
    sizes, times = _numbers(multiples, "multiples", "[0.5, 1, 2]"), _numbers(at, "at", "at=0")
    event_study, studies = fit.further(DRIFTS), defaultdict(list)
    for i, label in enumerate(event_study._labels):
        studies[_name_of_study(label)].append(i)
    # A group may lack the earliest event times, so the order is that of the fit's own rows.
    names = dict.fromkeys([*map(_name_of_study, fit.main._labels), *studies])
    frames, breakdown = {}, {}
    for name in filter(studies.get, names):
        rows = studies[name]
        own = event_study._inference.subset(np.array(rows))
        points = [event_study._labels[i].point for i in rows]
        estimates = _effect_and_drifts(own, name, points, times)
        bounds = RelativeMagnitudes(estimates, times.mean() + 1, alpha)
        limits = np.array([bounds.limits(size) for size in sizes])
        if np.isfinite(own.floor).all():
            with np.errstate(over="ignore"):
                limits = own.floor[0] + (own.nulls - own.floor)[0] * np.exp(limits)
        frames[name] = pd.DataFrame(limits, pd.Index(sizes, name="multiple"), ["lower", "upper"])
        breakdown[name] = bounds.breakdown()
    several = len(frames) > 1
    table = TrendBounds(pd.concat(frames, names=["effect"]) if several else frames[name])
    table.breakdown = pd.Series(breakdown) if several else breakdown[name]
    table._null = float(own.nulls[0])
    when = ", ".join(map(show, times))
    table._quantity = f"Effect on {fit.description.measured}, event time {when}"
    return table
