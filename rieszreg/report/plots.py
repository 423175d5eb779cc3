"""Plots of intervals: curves with their bands, forest plots, and ranges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.limits import MOST_SHOWN
from rieszreg.report.canvas import GUIDE, Canvas, Series, row_label
from rieszreg.report.numbers import format_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Limits = tuple[float, float]

_THICK = 3.5  # a pointwise bar; other lines have matplotlib's width
_BAND_OPACITY = 0.16
_DENSITY_HEIGHT = 0.12  # as a share of the axes


def plot_curves(
    canvas: Canvas,
    band: pd.DataFrame,
    xlabel: str = "",
    ylabel: str = "",
    *,
    density: pd.DataFrame | None = None,
    discrete: bool = False,
    dated: bool = False,
    onset: str = "",
    reference: float | None = None,
    alpha: float = 0.05,
) -> Axes:
    """Draw each curve with its pointwise and simultaneous bands, above the data's density.

    `band` has the columns point, estimate, lower, upper, pointwise_lower and pointwise_upper,
    and `curve` to tell several apart. `density` has point and density. With `discrete`, the
    estimates are points with error bars, as are the rows marked in a column `apart`.
    A line breaks where a column `piece` changes. With `dated`, points are days since 1970.
    `onset` names a line between the points −1 and 0. At the point `reference`, the estimate is
    zero by construction. `alpha` is the level at which `band` was computed.
    """
    ax = canvas.open()
    drawn_before = ax.dataLim.frozen()
    low, high = limits = _value_limits(band)
    fixed = [] if reference is None else [reference]
    points = np.union1d(band["point"].to_numpy(dtype=float), fixed)
    discrete = discrete or len(points) == 1
    spacing = float(np.diff(points).min()) if len(points) > 1 else 1.0
    band = band.assign(apart=discrete | band.get("apart", False), piece=band.get("piece", 0))
    curves = band.assign(curve=band.get("curve", "")).groupby("curve", sort=False, observed=True)

    for name, rows in curves:
        series = canvas.next_series(str(name))
        apart = rows[rows["apart"]]
        if len(apart):
            at = apart["point"].to_numpy(dtype=float)
            artists = _draw_intervals(ax, at, apart, limits, series, vertical=True)
            handle = artists[-1]
            if discrete:
                series.movable, series.places = artists, [*at, *fixed]
            if fixed:
                series.movable += ax.plot(
                    fixed, _nulls(rows)[:1], series.marker, c=series.colour, gid="reference"
                )
        for _, piece in rows[~rows["apart"]].sort_values("point").groupby("piece"):
            handle = _draw_band(ax, piece, limits, series)
        series.attach(handle)
    canvas.dodge(spacing, vertical=True)
    keys = _interval_keys(canvas, alpha, bars=discrete)
    if onset and points[0] <= 0 <= points[-1] + 1:
        keys[onset] = ax.axvline(-0.5, linestyle="--", gid="onset", **GUIDE)
    above = canvas.add_legend(keys)
    below = 0.0 if density is None else _DENSITY_HEIGHT
    if density is not None and canvas.alone:
        _draw_density(ax, density, 0.6 * spacing if discrete else None)
    for null in _nulls(band, limits):
        ax.axhline(null, gid="zero", **GUIDE)

    # An infinite band must not set the view. matplotlib widens it for shared and earlier plots.
    margin = spacing / 2 if discrete else 0.02 * np.ptp(points) * band["apart"].any()
    height = (high - low) / (1 - above - below)
    ax.dataLim.set(drawn_before)
    ax.update_datalim([(points[0] - margin, low - below * height)])
    ax.update_datalim([(points[-1] + margin, high + above * height)])
    ax.margins(0)
    ticks = sorted(canvas.places(points))
    if dated:
        canvas.label_dates()
    elif discrete and np.ptp(ticks) <= MOST_SHOWN * spacing:
        ax.set_xticks(ticks, [f"{point:.6g}".replace("-", "−") for point in ticks])
    return canvas.name_axes(xlabel, canvas.shared_label(ax.get_ylabel(), ylabel))


def plot_forest(
    canvas: Canvas, rows: pd.DataFrame, xlabel: str = "", ylabel: str = "", alpha: float = 0.05
) -> Axes:
    """Draw a point and both intervals for each row, the first on top, labelled by the index.

    Without pointwise columns, `lower` and `upper` are the only interval. A row joins any
    that the axes hold under its name, and one without an estimate is left empty.
    """
    single = len(rows) == 1 or "pointwise_lower" not in rows
    if "pointwise_lower" not in rows:
        rows = rows.assign(pointwise_lower=rows["lower"], pointwise_upper=rows["upper"])
    row_height = 0.16 * (2 + max(row_label(name).count("\n") for name in rows.index))
    ax = canvas.open(height=1.2 + row_height * len(rows))
    limits = _value_limits(rows)
    series = canvas.next_series()
    series.places = list(rows.index)
    names = canvas.places(rows.index)
    at = np.array([names.index(name) for name in rows.index])
    series.movable = _draw_intervals(ax, at, rows, limits, series, vertical=False)
    series.attach(series.movable[-1])
    canvas.dodge(1.0, vertical=False)
    keys = _interval_keys(canvas, alpha, bars=True)
    if single:
        keys = {f"{format_level(alpha)} confidence interval": next(iter(keys.values()))}
    for null in _nulls(rows, limits):
        ax.axvline(null, gid="zero", **GUIDE)
    groups = [str(name).split(" = ") for name in names]
    one_variable = all(len(group) == 2 and group[0] == groups[0][0] for group in groups)
    if one_variable and len(groups) > 1 and not ylabel:
        ylabel, names = groups[0][0], [group[-1] for group in groups]
    canvas.label_rows(names, canvas.add_legend(keys))
    ax.update_datalim([(end, 0) for end in limits])
    ax.margins(x=0)
    return canvas.name_axes(canvas.shared_label(ax.get_xlabel(), xlabel), ylabel)


def plot_ranges(
    canvas: Canvas, frames: Mapping[str, pd.DataFrame], null: float, xlabel: str, ylabel: str
) -> Axes:
    """Draw a bar from `lower` to `upper`, with no estimate, at each point of each frame's index."""
    ax = canvas.open(height=3.4)
    ax.axhline(null, **GUIDE)
    for name, frame in frames.items():
        series = canvas.next_series(name)
        bars = ax.vlines(frame.index, frame["lower"], frame["upper"], series.colour, lw=_THICK)
        series.movable, series.places = [bars], list(frame.index)
        series.attach(bars)
    points = np.sort(canvas.places())
    spacing = min(np.diff(points), default=1.0)
    canvas.dodge(spacing, vertical=True)
    if len(points) <= 10:
        ax.set_xticks(points, [f"{point:g}" for point in points])
    ax.set_xlim(points[0] - spacing / 2, points[-1] + spacing / 2)
    canvas.add_legend_above()
    return canvas.name_axes(xlabel, canvas.shared_label(ax.get_ylabel(), ylabel))


def _nulls(rows: pd.DataFrame, limits: Limits = (-np.inf, np.inf)) -> list[float]:
    """Give the values within limits that stand for no effect: a column `null`, or else zero."""
    nulls = rows["null"].unique() if "null" in rows else [0.0]
    return [null for null in nulls if limits[0] <= null <= limits[1]]


def _value_limits(rows: pd.DataFrame) -> Limits:
    """Give limits around the finite values, with more room if some are unbounded."""
    values = rows.filter(regex="^estimate$|lower$|upper$").to_numpy(dtype=float)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    span = (high - low) or abs(high) or 1.0
    # A distant null would flatten the picture.
    ends = [low, high, *_nulls(rows, (low - 0.5 * span, high + 0.5 * span))]
    room = span * (0.2 if np.isinf(values).any() else 0.06)
    return min(ends) - room, max(ends) + room


def _draw_intervals(
    ax: Axes, at: np.ndarray, rows: pd.DataFrame, limits: Limits, series: Series, vertical: bool
) -> list[Any]:
    """Draw points with a thick pointwise and a thin simultaneous bar. Arrows mark infinity.

    Of the artists that it returns, the last holds the points.
    """
    look: dict[str, Any] = {"color": series.colour, "marker": series.marker}
    artists = []

    def plot(where: np.ndarray, values: np.ndarray, **style: Any) -> Any:
        xy = (where, values) if vertical else (values, where)
        return ax.plot(*xy, linestyle="none", **(look | style))[0]

    bars = ax.vlines if vertical else ax.hlines
    for prefix, width in (("", None), ("pointwise_", _THICK)):
        ends = rows[[prefix + "lower", prefix + "upper"]].to_numpy(dtype=float)
        artists.append(bars(at, *ends.clip(*limits).T, color=series.colour, linewidth=width))
    arrows = "v^" if vertical else "<>"
    for end, edge, arrow in zip(("lower", "upper"), limits, arrows, strict=True):
        unbounded = at[np.isinf(rows[end].to_numpy(dtype=float))]
        if unbounded.size:
            edges = np.full(unbounded.size, edge)
            artists.append(plot(unbounded, edges, marker=arrow, clip_on=False))
    estimates = rows["estimate"].to_numpy(dtype=float)
    return [*artists, plot(at, estimates, markerfacecolor="white", zorder=3)]


def _draw_band(ax: Axes, rows: pd.DataFrame, limits: Limits, series: Series) -> Any:
    points, estimates = rows[["point", "estimate"]].to_numpy(dtype=float).T
    # An infinite limit runs off the axes, past the room for the legend and the density.
    beyond = 2 * (limits[1] - limits[0])
    for prefix in ("", "pointwise_"):
        ends = rows[[prefix + "lower", prefix + "upper"]].to_numpy(dtype=float)
        lower, upper = ends.clip(limits[0] - beyond, limits[1] + beyond).T
        ax.fill_between(points, lower, upper, color=series.colour, alpha=_BAND_OPACITY, linewidth=0)
    return ax.plot(points, estimates, color=series.colour, linestyle=series.line_style)[0]


def _draw_density(ax: Axes, density: pd.DataFrame, bar_width: float | None) -> None:
    points, heights = density.sort_values("point")[["point", "density"]].to_numpy(dtype=float).T
    heights = 0.9 * _DENSITY_HEIGHT * heights / (np.nanmax(heights) or 1.0)
    style: dict[str, Any] = {"color": "0.85", "linewidth": 0, "zorder": 0, "gid": "density"}
    if bar_width is None:
        ax.fill_between(points, 0, heights, transform=ax.get_xaxis_transform(), **style)
    else:
        ax.bar(points, heights, width=bar_width, transform=ax.get_xaxis_transform(), **style)


def _interval_keys(canvas: Canvas, alpha: float, bars: bool) -> dict[str, Any]:
    """Give the legend's handles for the two intervals, as bars or as shades, by their names."""
    from matplotlib.lines import Line2D

    first, *others = canvas.drawn().values()
    colour = "0.25" if others else first.colour
    looks: list[dict[str, Any]] = [{"linewidth": _THICK}, {}]
    if not bars:  # the inner band lies on the outer one, and is about twice as dark
        looks = [{"linewidth": 7, "alpha": layers * _BAND_OPACITY} for layers in (2, 1)]
    inner, outer = (Line2D([], [], color=colour, solid_capstyle="butt", **look) for look in looks)
    level = format_level(alpha)
    return {f"{level} pointwise": inner, f"{level} simultaneous": outer}
