"""What the plots share: axes, literal text, limits and two-level error bars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Limits = tuple[float, float]

INTERVAL_COLUMNS = ["estimate", "lower", "upper", "pointwise_lower", "pointwise_upper"]
# Okabe and Ito's colours, which colour-blind readers can tell apart; shapes serve in grey print.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINE_STYLES = ["-", "--", "-.", ":"]
MARKERS = ["o", "s", "^", "D", "v"]
THIN, THICK = 1.0, 3.0
_LEGEND_POINTS = 8.5
# Text properties under which "$5 to $10" is not mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# The values on each axes, without the room for a legend, which would grow with every panel.
_VALUES: WeakKeyDictionary[Axes, Limits] = WeakKeyDictionary()


def new_axes(height: float) -> Axes:
    from matplotlib import pyplot

    _, ax = pyplot.subplots(figsize=(6.0, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _sharing(ax: Axes, axis: str) -> list[Axes]:
    shared = ax.get_shared_x_axes() if axis == "x" else ax.get_shared_y_axes()
    return [other for other in shared.get_siblings(ax) if other.has_data()]


def in_view(ax: Axes, axis: str) -> Limits | None:
    """The limits of "x" or "y", if anything is drawn on these axes or on any that share it."""
    if not _sharing(ax, axis):
        return None
    return ax.get_xlim() if axis == "x" else ax.get_ylim()


def covering(limits: Limits, drawn: Limits | None) -> Limits:
    return limits if drawn is None else (min(*limits, *drawn), max(*limits, *drawn))


def with_shared_values(ax: Axes, limits: Limits) -> Limits:
    """Limits that also hold the curves on every axes with the same y, recorded for the next."""
    for other in _sharing(ax, "y"):
        limits = covering(limits, _VALUES.get(other))
    _VALUES[ax] = limits
    return limits


def value_limits(rows: pd.DataFrame, drawn: Limits | None) -> tuple[Limits, bool]:
    """Limits around the finite values and any already `drawn`, and whether they take in zero."""
    values = rows[INTERVAL_COLUMNS].to_numpy(dtype=float)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    span = (high - low) or abs(high) or 1.0
    # A distant zero would flatten the picture.
    shows_zero = bool(low - 0.5 * span <= 0 <= high + 0.5 * span)
    if shows_zero:
        low, high = min(low, 0.0), max(high, 0.0)
    low -= span * (0.2 if np.isneginf(values).any() else 0.06)
    high += span * (0.2 if np.isposinf(values).any() else 0.06)
    return covering((low, high), drawn), shows_zero


def draw_intervals(
    ax: Axes,
    positions: np.ndarray,
    rows: pd.DataFrame,
    limits: Limits,
    *,
    vertical: bool,
    colour: str,
    marker: str = "o",
) -> Any:
    """Points with a thick pointwise and a thin simultaneous bar. Arrows mark infinite limits."""

    def plot(where: np.ndarray, values: np.ndarray, **style: Any) -> Any:
        xy = (where, values) if vertical else (values, where)
        return ax.plot(*xy, linestyle="none", color=colour, **style)[0]

    bars = ax.vlines if vertical else ax.hlines
    for prefix, width in (("", THIN), ("pointwise_", THICK)):
        lower, upper = (clipped(rows[prefix + end], limits) for end in ("lower", "upper"))
        bars(positions, lower, upper, color=colour, linewidth=width)
    for end, edge, arrow in zip(
        ("lower", "upper"), limits, "v^" if vertical else "<>", strict=True
    ):
        unbounded = positions[np.isinf(rows[end].to_numpy(dtype=float))]
        if unbounded.size:
            plot(unbounded, np.full(unbounded.size, edge), marker=arrow, clip_on=False)
    estimates = rows["estimate"].to_numpy(dtype=float)
    return plot(positions, estimates, marker=marker, markerfacecolor="white", zorder=3)


def clipped(values: pd.Series, limits: Limits) -> np.ndarray:
    """Infinite values moved to the edge; matplotlib would leave them out."""
    return np.clip(values.to_numpy(dtype=float), *limits)


def bar_keys(colour: str) -> list[Any]:
    """Legend handles for the pointwise and the simultaneous bar."""
    from matplotlib.lines import Line2D

    return [Line2D([], [], color=colour, linewidth=width) for width in (THICK, THIN)]


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> float:
    """A legend inside the top of the axes, and the share of their height that it takes."""
    width, height = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    entry_width = _LEGEND_POINTS * (0.55 * max(map(len, labels)) + 4)
    rows = math.ceil(len(labels) / max(1, width // entry_width))
    # The labels are set afterwards, since matplotlib may skip one that begins with "_".
    legend = ax.legend(
        handles,
        ["."] * len(labels),
        loc="upper left",
        ncols=math.ceil(len(labels) / rows),
        fontsize=_LEGEND_POINTS,
        edgecolor="none",
        framealpha=1,
        borderaxespad=0.2,
        columnspacing=1.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL)
    return min(0.5, _LEGEND_POINTS * (1.5 * rows + 0.5) / height)


def group_thousands(axis: Any, limits: Limits) -> None:
    if 10_000 <= max(map(abs, limits)) < 1e10:
        axis.set_major_formatter(lambda value, _: f"{value:z,.10g}".replace("-", "−"))
