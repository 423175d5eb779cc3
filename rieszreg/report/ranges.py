"""A plot of intervals that have no estimate inside them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report import canvas, overlay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_ranges(
    frames: Mapping[str, pd.DataFrame],
    null: float,
    xlabel: str,
    ylabel: str,
    ax: Axes | None,
    label: str | None,
    color: Any,
) -> Axes:
    """Draw a bar from `lower` to `upper` at each point of each frame's index."""
    ax = canvas.axes(ax, height=3.4)
    ylabel = overlay.shared_label(overlay.drawn(ax), ax.get_ylabel(), ylabel)
    ax.axhline(null, **canvas.GUIDE)
    for name, frame in frames.items():
        series = overlay.next_series(ax, label, color, name)
        bars = ax.vlines(frame.index, frame["lower"], frame["upper"], series.colour, linewidth=3)
        series.movable, series.places = [bars], list(frame.index)
        series.attach(bars)
    points = np.sort(overlay.places(ax))
    spacing = min(np.diff(points), default=1.0)
    overlay.dodge(ax, spacing, vertical=True)
    if len(points) <= 10:
        ax.set_xticks(points, [f"{point:g}" for point in points])
    ax.set_xlim(points[0] - spacing / 2, points[-1] + spacing / 2)
    low, high = ax.dataLim.intervaly
    ax.update_datalim(
        [(points[0], null), (points[0], low + (high - low) / (1 - overlay.add_legend(ax)))]
    )
    ax.autoscale_view(scalex=False)
    return canvas.name_axes(ax, xlabel, ylabel)
