"""Curves with their bands, forest plots, and binned means."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report import canvas, overlay
from rieszreg.report.canvas import GUIDE
from rieszreg.report.numbers import format_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Limits = tuple[float, float]

_THIN, _THICK = 1.0, 3.0
_BAND_OPACITY = 0.16
_DENSITY_HEIGHT = 0.12  # as a share of the axes
_MOST_TICKS = 13


def plot_curves(
    band: pd.DataFrame,
    *,
    xlabel: str = "",
    ylabel: str = "",
    density: pd.DataFrame | None = None,
    discrete: bool = False,
    dated: bool = False,
    onset: str = "",
    reference: float | None = None,
    alpha: float = 0.05,
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw each curve with its pointwise and simultaneous bands, above the data's density.

    `band` has the columns point, estimate, lower, upper, pointwise_lower and pointwise_upper,
    and `curve` to tell several apart. `density` has point and density. With `discrete`, the
    estimates are points with error bars, as are the rows marked in a column `apart`.
    A line breaks where a column `piece` changes. With `dated`, points are days since 1970.
    `onset` names a line between the points −1 and 0. At the point `reference`, the estimate is
    zero by construction. `alpha` is the level at which `band` was computed.
    """
    ax = canvas.axes(ax, height=3.8)
    drawn_before = ax.dataLim.frozen()
    low, high = limits = _value_limits(band)
    fixed = [] if reference is None else [reference]
    points = np.union1d(band["point"].to_numpy(dtype=float), fixed)
    discrete = discrete or len(points) == 1
    spacing = float(np.diff(points).min()) if len(points) > 1 else 1.0
    band = band.assign(apart=discrete | band.get("apart", False), piece=band.get("piece", 0))
    curves = band.assign(curve=band.get("curve", "")).groupby("curve", sort=False, observed=True)

    earlier = overlay.drawn(ax)
    for name, rows in curves:
        series = overlay.next_series(ax, label, color, str(name))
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
            handle = _draw_band(ax, piece, limits, series.colour, series.line_style)
        series.attach(handle)
    overlay.dodge(ax, spacing, vertical=True)
    keys = _interval_keys(ax, alpha, bars=discrete)
    marked = bool(onset) and points[0] <= 0 <= points[-1] + 1
    if marked:
        keys[onset] = ax.axvline(-0.5, linestyle="--", gid="onset", **GUIDE)
    above = overlay.add_legend(ax, keys)
    _end_below_legend(ax, "onset", above)
    below = 0.0 if density is None else _DENSITY_HEIGHT
    if density is not None and not earlier:
        _draw_density(ax, density, 0.6 * spacing if discrete else None)
    for null in _nulls(band):
        if low <= null <= high:
            ax.axhline(null, gid="zero", **GUIDE)

    # An infinite band must not set the view. matplotlib widens it for shared and earlier plots.
    margin = spacing / 2 if discrete else 0.02 * np.ptp(points) * band["apart"].any()
    height = (high - low) / (1 - above - below)
    ax.dataLim.set(drawn_before)
    ax.update_datalim([(points[0] - margin, low - below * height)])
    ax.update_datalim([(points[-1] + margin, high + above * height)])
    ax.margins(0)
    ticks = sorted(overlay.places(ax, points))
    if dated:
        _label_with_dates(ax)
    elif discrete and np.ptp(ticks) <= _MOST_TICKS * spacing:
        ax.set_xticks(ticks, [f"{point:.6g}".replace("-", "−") for point in ticks])
    return canvas.name_axes(ax, xlabel, overlay.shared_label(earlier, ax.get_ylabel(), ylabel))


def plot_forest(
    rows: pd.DataFrame,
    *,
    xlabel: str = "",
    ylabel: str = "",
    alpha: float = 0.05,
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw a point and both intervals for each row, the first on top, labelled by the index.

    Without pointwise columns, `lower` and `upper` are the only interval. A row joins any
    that the axes hold under its name, and one without an estimate is left empty.
    """
    single = len(rows) == 1 or "pointwise_lower" not in rows
    if "pointwise_lower" not in rows:
        rows = rows.assign(pointwise_lower=rows["lower"], pointwise_upper=rows["upper"])
    labels = canvas.row_labels(rows.index)
    row_height = 0.16 * (2 + max(label.count("\n") for label in labels))
    ax = canvas.axes(ax, height=1.2 + row_height * len(rows))
    low, high = limits = _value_limits(rows)
    earlier, series = overlay.drawn(ax), overlay.next_series(ax, label, color)
    series.places = list(rows.index)
    names = overlay.places(ax, rows.index)
    at = np.array([names.index(name) for name in rows.index])
    series.movable = _draw_intervals(ax, at, rows, limits, series, vertical=False)
    series.attach(series.movable[-1])
    overlay.dodge(ax, 1.0, vertical=False)
    keys = _interval_keys(ax, alpha, bars=True)
    if single:
        keys = {f"{format_level(alpha)} confidence interval": next(iter(keys.values()))}
    above = overlay.add_legend(ax, keys)
    groups = [str(name).split(" = ") for name in names]
    one_variable = all(len(group) == 2 and group[0] == groups[0][0] for group in groups)
    if one_variable and len(groups) > 1 and not ylabel:
        ylabel, names = groups[0][0], [group[-1] for group in groups]
    canvas.label_rows(ax, canvas.row_labels(names), above)
    for null in _nulls(rows):
        if low <= null <= high:
            ax.axvline(null, gid="zero", **GUIDE)
    _end_below_legend(ax, "zero", above)
    ax.update_datalim([(low, 0), (high, 0)])
    ax.margins(x=0)
    return canvas.name_axes(ax, overlay.shared_label(earlier, ax.get_xlabel(), xlabel), ylabel)


def plot_binned(
    means: pd.DataFrame,
    lines: pd.DataFrame,
    *,
    threshold: float,
    xlabel: str = "",
    ylabel: str = "",
    dated: bool = False,
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw binned means and fitted lines, with a colour for each `group` of the two frames.

    `means` has the columns point and mean. A line runs from (start, first) to (stop, last).
    """
    ax = canvas.axes(ax, height=3.8)
    ylabel = overlay.shared_label(overlay.drawn(ax), ax.get_ylabel(), ylabel, "Mean")
    groups = means.groupby("group", sort=False)
    for name, rows in groups:
        series = overlay.next_series(ax, label, color, str(name) if len(groups) > 1 else "")
        look: dict[str, Any] = {"c": series.colour, "markersize": 4, "alpha": 0.6, "gid": "means"}
        series.attach(*ax.plot(rows["point"], rows["mean"], series.marker, **look))
        for line in lines[lines["group"] == name].itertuples():
            ends = [line.start, line.stop], [line.first, line.last]
            ax.plot(*ends, c=series.colour, lw=1.8, gid="fit")
    above = overlay.add_legend(ax)
    ax.update_datalim([(threshold, ax.dataLim.ymin + ax.dataLim.height / (1 - above))])
    ax.axvline(threshold, gid="threshold", **GUIDE)
    _end_below_legend(ax, "threshold", above)
    ax.autoscale_view()
    if dated:
        _label_with_dates(ax)
    return canvas.name_axes(ax, xlabel, ylabel)


def _end_below_legend(ax: Axes, gid: str, legend_share: float) -> None:
    for line in ax.lines:
        if line.get_gid() == gid:
            line.set_ydata([0, 1 - legend_share])


def _label_with_dates(ax: Axes) -> None:
    from matplotlib import dates

    locator = dates.AutoDateLocator(maxticks=8)
    ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))


def _nulls(rows: pd.DataFrame) -> list[float]:
    """Give the values that stand for no effect: those of a column `null`, or else zero."""
    return list(rows["null"].dropna().unique()) if "null" in rows else [0.0]


def _value_limits(rows: pd.DataFrame) -> Limits:
    """Give limits around the finite values, with more room if some are unbounded."""
    values = rows.filter(regex="^estimate$|lower$|upper$").to_numpy(dtype=float)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    span = (high - low) or abs(high) or 1.0
    for null in _nulls(rows):
        if low - 0.5 * span <= null <= high + 0.5 * span:  # a distant one would flatten the picture
            low, high = min(low, null), max(high, null)
    room = span * (0.2 if np.isinf(values).any() else 0.06)
    return low - room, high + room


def _draw_intervals(
    ax: Axes,
    at: np.ndarray,
    rows: pd.DataFrame,
    limits: Limits,
    series: overlay.Series,
    vertical: bool,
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
    for prefix, width in (("", _THIN), ("pointwise_", _THICK)):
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


def _draw_band(ax: Axes, rows: pd.DataFrame, limits: Limits, colour: str, style: str) -> Any:
    points, estimates = rows[["point", "estimate"]].to_numpy(dtype=float).T
    # An infinite limit runs off the axes, past the room for the legend and the density.
    beyond = 2 * (limits[1] - limits[0])
    for prefix in ("", "pointwise_"):
        ends = rows[[prefix + "lower", prefix + "upper"]].to_numpy(dtype=float)
        lower, upper = ends.clip(limits[0] - beyond, limits[1] + beyond).T
        ax.fill_between(points, lower, upper, color=colour, alpha=_BAND_OPACITY, linewidth=0)
    return ax.plot(points, estimates, color=colour, linestyle=style, linewidth=1.6)[0]


def _draw_density(ax: Axes, density: pd.DataFrame, bar_width: float | None) -> None:
    points, heights = density.sort_values("point")[["point", "density"]].to_numpy(dtype=float).T
    heights = 0.9 * _DENSITY_HEIGHT * heights / (np.nanmax(heights) or 1.0)
    style: dict[str, Any] = {"color": "0.85", "linewidth": 0, "zorder": 0, "gid": "density"}
    if bar_width is None:
        ax.fill_between(points, 0, heights, transform=ax.get_xaxis_transform(), **style)
    else:
        ax.bar(points, heights, width=bar_width, transform=ax.get_xaxis_transform(), **style)


def _interval_keys(ax: Axes, alpha: float, bars: bool) -> dict[str, Any]:
    """Give the legend's handles for the two intervals, as bars or as shades, by their names."""
    from matplotlib.lines import Line2D

    first, *others = overlay.drawn(ax)
    colour = "0.25" if others else first.colour
    looks: list[dict[str, Any]] = [{"linewidth": _THICK}, {"linewidth": _THIN}]
    if not bars:  # the inner band lies on the outer one, and is about twice as dark
        looks = [{"linewidth": 7, "alpha": layers * _BAND_OPACITY} for layers in (2, 1)]
    inner, outer = (Line2D([], [], color=colour, solid_capstyle="butt", **look) for look in looks)
    level = format_level(alpha)
    return {f"{level} pointwise": inner, f"{level} simultaneous": outer}
