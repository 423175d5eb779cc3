"""The contour plot of a sensitivity analysis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from rieszreg.report import canvas
from rieszreg.report.canvas import COLOURS, LITERAL, MARKERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDEST = 0.95  # a bound is infinite at cf_d = 1


def plot_contours(
    bound: Callable[[np.ndarray, np.ndarray], np.ndarray],
    null: float,
    marks: Mapping[str, tuple[float, float]],
    title: str,
    ax: Axes | None = None,
) -> Axes:
    """Draw `bound(cf_d, cf_y)`, with a heavy line where it is `null`, and named points."""
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    ax = canvas.new_axes(height=4.6) if ax is None else ax
    across, upward = canvas.in_view(ax, "x"), canvas.in_view(ax, "y")
    points = np.minimum(list(marks.values()), _WIDEST)
    ends = np.clip(1.5 * points.max(axis=0), 0.02, _WIDEST)
    # Contours bend sharply near the axes, so the grid is finer there.
    cf_d, cf_y = np.meshgrid(*(end * np.linspace(0, 1, 80) ** 2 for end in ends))
    values = bound(cf_d, cf_y)
    handles, names = [], list(marks)
    for i, point in enumerate(points):
        colour = COLOURS[(i + 2 * bool(i)) % len(COLOURS)]
        style = {"marker": MARKERS[i % len(MARKERS)], "color": colour, "linestyle": "none"}
        handles += ax.plot(*point, zorder=4, clip_on=False, **style)  # type: ignore[arg-type]
    reached = values.min() < null < values.max()
    if np.ptp(values) > 0:
        levels = np.asarray(MaxNLocator(9).tick_values(values.min(), values.max()))
        if reached:  # the heavy line would strike through the label of a level at the null
            levels = levels[np.abs(levels - null) > (levels[1] - levels[0]) / 3]
        lines = ax.contour(
            cf_d, cf_y, values, levels, colors="0.55", linewidths=0.7, linestyles="-"
        )
        ax.clabel(lines, fmt=lambda value: f"{value:z,.6g}".replace("-", "−"), fontsize=8)
    if reached:
        ax.contour(cf_d, cf_y, values, [null], colors=COLOURS[1], linewidths=2, linestyles="-")
        handles.append(Line2D([], [], color=COLOURS[1], linewidth=2))
        names.append(f"reaches {null:g}")
    above = canvas.add_legend(ax, handles, names)
    ax.set_xlim(canvas.covering((0, ends[0]), across))
    ax.set_ylim(canvas.covering((0, ends[1] / (1 - above)), upward))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("cf_d: share of the representer's variance", **LITERAL)
    ax.set_ylabel("cf_y: share of the outcome's residual variance", **LITERAL)
    ax.set_title(title, loc="left", fontsize="medium", **LITERAL)
    return ax
