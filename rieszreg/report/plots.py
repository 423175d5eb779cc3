"""Curves with their bands, and forest plots."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.exceptions import check_alpha
from rieszreg.report import canvas
from rieszreg.report.canvas import COLOURS, INTERVAL_COLUMNS, LITERAL, Limits
from rieszreg.report.checks import check_frame
from rieszreg.report.numbers import format_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ZERO_LINE: dict[str, Any] = {"color": "0.4", "linewidth": 0.7, "zorder": 1, "gid": "zero"}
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
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw each curve with its pointwise and simultaneous bands, above the data's density.

    `band` has the columns point, estimate, lower, upper, pointwise_lower and pointwise_upper,
    and `curve` to tell several apart. `density` has point and density. With `discrete`, the
    estimates are points with error bars, as are the rows marked in a column `apart`.
    A line breaks where a column `piece` changes. With `dated`, points are days since 1970.
    `alpha` is the level at which `band` was computed.
    """
    check_alpha(alpha)
    check_frame(band, "band", ["point", *INTERVAL_COLUMNS])
    if density is not None:
        check_frame(density, "density", ["point", "density"])
    ax = canvas.new_axes(height=3.8) if ax is None else ax
    limits, shows_zero = canvas.value_limits(band, ax.get_ylim() if ax.has_data() else None)
    limits = canvas.with_shared_values(ax, limits)
    across, upward = canvas.in_view(ax, "x"), canvas.in_view(ax, "y")
    points = np.unique(band["point"].to_numpy(dtype=float))
    discrete = discrete or len(points) == 1
    spacing = float(np.diff(points).min()) if len(points) > 1 else 1.0
    curves = _split_curves(band)

    handles = []
    for number, rows in enumerate(curves.values()):
        colour = COLOURS[number % len(COLOURS)]
        if discrete:
            dodge = 0.5 * spacing * (number - (len(curves) - 1) / 2) / len(curves)
            at = rows["point"].to_numpy(dtype=float) + dodge
            marker = canvas.MARKERS[number % len(canvas.MARKERS)]
            handle = canvas.draw_intervals(
                ax, at, rows, limits, vertical=True, colour=colour, marker=marker
            )
        else:
            style = canvas.LINE_STYLES[number % len(canvas.LINE_STYLES)]
            apart = rows["apart"].to_numpy() if "apart" in rows else np.zeros(len(rows), bool)
            pieces = [p for _, p in rows[~apart].groupby("piece")] if "piece" in rows else []
            for piece in pieces or [rows[~apart]]:
                handle = _draw_band(ax, piece, limits, colour, style)
            if apart.any():
                at = rows["point"].to_numpy(dtype=float)[apart]
                canvas.draw_intervals(ax, at, rows[apart], limits, vertical=True, colour=colour)
        handles.append(handle)

    if shows_zero:
        ax.axhline(0, **_ZERO_LINE)
    if dated:
        from matplotlib import dates

        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(maxticks=8))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif discrete and len(points) <= _MOST_TICKS and spacing >= 0.03 * np.ptp(points):
        ax.set_xticks(points, [f"{point:.6g}".replace("-", "−") for point in points])
    else:
        canvas.group_thousands(ax.xaxis, (points[0], points[-1]))
    any_apart = "apart" in band and band["apart"].any()
    margin = spacing / 2 if discrete else 0.02 * np.ptp(points) * any_apart
    ax.set_xlim(canvas.covering((points[0] - margin, points[-1] + margin), across))
    canvas.group_thousands(ax.yaxis, limits)
    ax.set_xlabel(xlabel, **LITERAL)
    ax.set_ylabel(ylabel, **LITERAL)

    key_colour = COLOURS[0] if len(curves) == 1 else "0.25"
    keys = canvas.bar_keys(key_colour) if discrete else _band_keys(key_colour)
    named = {name: handle for name, handle in zip(curves, handles, strict=True) if name}
    above = canvas.add_legend(ax, [*named.values(), *keys], [*named, *_interval_names(alpha)])
    below = 0.0
    if density is not None:
        _draw_density(ax, density, 0.6 * spacing if discrete else None)
        below = _DENSITY_HEIGHT
    height = (limits[1] - limits[0]) / (1 - above - below)
    ax.set_ylim(canvas.covering((limits[0] - below * height, limits[1] + above * height), upward))
    return ax


def plot_forest(
    rows: pd.DataFrame,
    *,
    xlabel: str = "",
    ylabel: str = "",
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw a point and both intervals for each row, the first on top, labelled by the index."""
    check_alpha(alpha)
    check_frame(rows, "rows", INTERVAL_COLUMNS)
    labels = [textwrap.fill(str(label), 32, break_on_hyphens=False) for label in rows.index]
    row_height = 0.16 * (2 + max(label.count("\n") for label in labels))
    ax = canvas.new_axes(height=1.2 + row_height * len(rows)) if ax is None else ax
    limits, shows_zero = canvas.value_limits(rows, canvas.in_view(ax, "x"))
    positions = np.arange(len(rows), dtype=float)
    canvas.draw_intervals(ax, positions, rows, limits, vertical=False, colour=COLOURS[0])
    ax.set_yticks(positions, labels, **LITERAL)
    ax.tick_params(axis="y", length=0)
    ax.set_xlim(*limits)
    canvas.group_thousands(ax.xaxis, limits)
    ax.set_xlabel(xlabel, **LITERAL)
    ax.set_ylabel(ylabel, **LITERAL)
    keys, names = canvas.bar_keys(COLOURS[0]), _interval_names(alpha)
    if len(rows) == 1:  # the two intervals are one
        keys, names = keys[:1], [f"{format_level(alpha)} confidence interval"]
    above = canvas.add_legend(ax, keys, names)
    ax.set_ylim(len(rows) - 0.5, len(rows) - 0.5 - len(rows) / (1 - above))
    if shows_zero:
        ax.axvline(0, ymax=1 - above, **_ZERO_LINE)
    return ax


def _split_curves(band: pd.DataFrame) -> dict[str, pd.DataFrame]:
    if "curve" not in band.columns:
        return {"": band.sort_values("point")}
    groups = band.groupby("curve", sort=False, observed=True, dropna=False)
    return {str(name): rows.sort_values("point") for name, rows in groups}


def _draw_band(ax: Axes, rows: pd.DataFrame, limits: Limits, colour: str, style: str) -> Any:
    points = rows["point"].to_numpy(dtype=float)
    # An infinite limit runs off the axes, past the room for the legend and the density.
    span = 2 * (limits[1] - limits[0])
    beyond = (limits[0] - span, limits[1] + span)
    for prefix in ("", "pointwise_"):
        lower, upper = (canvas.clipped(rows[prefix + end], beyond) for end in ("lower", "upper"))
        ax.fill_between(points, lower, upper, color=colour, alpha=_BAND_OPACITY, linewidth=0)
    estimates = rows["estimate"].to_numpy(dtype=float)
    return ax.plot(points, estimates, color=colour, linestyle=style, linewidth=1.6)[0]


def _draw_density(ax: Axes, density: pd.DataFrame, bar_width: float | None) -> None:
    points, heights = density.sort_values("point")[["point", "density"]].to_numpy(dtype=float).T
    heights = 0.9 * _DENSITY_HEIGHT * heights / (np.nanmax(heights) or 1.0)
    style: dict[str, Any] = {
        "transform": ax.get_xaxis_transform(),
        "color": "0.85",
        "linewidth": 0,
        "zorder": 0,
        "gid": "density",
    }
    if bar_width is None:
        ax.fill_between(points, 0, heights, **style)
    else:
        ax.bar(points, heights, width=bar_width, **style)


def _band_keys(colour: str) -> list[Any]:
    from matplotlib.patches import Patch

    overlapping = 1 - (1 - _BAND_OPACITY) ** 2
    return [Patch(color=colour, alpha=shade, linewidth=0) for shade in (overlapping, _BAND_OPACITY)]


def _interval_names(alpha: float) -> list[str]:
    return [f"{format_level(alpha)} {kind}" for kind in ("pointwise", "simultaneous")]
