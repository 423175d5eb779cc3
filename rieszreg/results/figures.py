"""Drawing the figures that an estimand supplies as plain frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rieszreg.estimand.labels import Bars, Binned, Forest, Paths
from rieszreg.limits import MOST_SHOWN
from rieszreg.report.paths import plot_bars, plot_paths, stacked
from rieszreg.report.plots import plot_binned, plot_forest
from rieszreg.results.description import Description

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(
    figure: Binned | Forest | Paths | Bars,
    about: Description,
    ax: Axes | None,
    label: str | None,
    color: Any,
) -> Axes:
    if isinstance(figure, Bars):
        return plot_bars(figure.values.head(MOST_SHOWN), figure.xlabel, ax, color)
    if isinstance(figure, Paths):
        panels = [figure, *figure.below]
        axes = stacked(len(panels)) if ax is None else [ax]
        for (lines, onset, ylabel, placebos, _), own in zip(panels, axes, strict=False):
            ylabel = ylabel.format(outcome=about.measured)
            plot_paths(
                lines, placebos, onset=onset, ylabel=ylabel, ax=own, label=label, color=color
            )
        return axes[0]
    if isinstance(figure, Forest):
        return plot_forest(
            figure.rows.head(MOST_SHOWN), xlabel=figure.xlabel, ax=ax, label=label, color=color
        )
    return plot_binned(
        figure.means,
        figure.lines,
        threshold=figure.threshold,
        xlabel=figure.xlabel,
        ylabel=(figure.ylabel or about.measured) + figure.detail,
        dated=figure.dated,
        ax=ax,
        label=label,
        color=color,
    )
