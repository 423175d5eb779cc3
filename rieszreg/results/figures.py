"""Drawing the figures that an estimand supplies as plain frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rieszreg.estimand.labels import Binned, Forest
from rieszreg.limits import MOST_SHOWN
from rieszreg.report.plots import plot_binned, plot_forest
from rieszreg.results.description import Description

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(
    figure: Binned | Forest, about: Description, ax: Axes | None, label: str | None, color: Any
) -> Axes:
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
