"""Paths in time among their placebos, and bars."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report import canvas, overlay
from rieszreg.report.canvas import GUIDE

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def stacked(count: int) -> list[Axes]:
    """Give the axes of a new figure, one above another."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(6.0, 1 + 2.8 * count), layout="constrained")
    for ax in figure.subplots(count, squeeze=False).flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure.axes


def plot_paths(
    lines: pd.DataFrame,
    placebos: pd.DataFrame | None,
    *,
    onset: int,
    ylabel: str,
    ax: Axes,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw each column against the index, with a mark just before the row `onset`."""
    from matplotlib.ticker import MaxNLocator

    index = lines.index
    at = np.asarray(index if index.dtype.kind in "iufM" else index.astype(str))
    keys = {}
    if placebos is not None:
        keys["placebos"] = ax.plot(at, placebos, c="0.8", lw=0.6, zorder=0, gid="placebo")[0]
        ax.axhline(0, gid="zero", **GUIDE)
    for name, values in lines.items():
        series = overlay.next_series(ax, label, color, str(name))
        series.attach(*ax.plot(at, values, c=series.colour, ls=series.line_style, lw=1.8))
    before, after = ax.convert_xunits(at[onset - 1 : onset + 1])
    keys["adoption"] = ax.axvline((before + after) / 2, ls=":", gid="onset", **GUIDE)
    if index.dtype.kind not in "fM":
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    above = overlay.add_legend(ax, keys)
    keys["adoption"].set_ydata([0, 1 - above])
    ax.update_datalim([(after, ax.dataLim.ymin + ax.dataLim.height / (1 - above))])
    ax.autoscale_view()
    return canvas.name_axes(ax, str(index.name), ylabel)


def plot_bars(values: pd.Series, xlabel: str, ax: Axes | None, color: Any) -> Axes:
    """Draw a bar for each value, the first on top."""
    ax = canvas.axes(ax, height=1.2 + 0.25 * len(values))
    ax.barh(range(len(values)), values, color=overlay.next_series(ax, None, color).colour)
    canvas.label_rows(ax, canvas.row_labels(values.index), 0.0)
    return canvas.name_axes(ax, xlabel, "")
