"""What the plots share: axes, literal text, legends and labelled rows."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart; shapes serve in grey print.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["o", "s", "^", "D", "v"]
GUIDE: dict[str, Any] = {"color": "0.4", "linewidth": 0.7, "zorder": 1}
# Text properties under which "$5 to $10" is not mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_PANELS = 12
_LEGEND: dict[str, Any] = {"fontsize": "small", "edgecolor": "none", "borderaxespad": 0.2}


def axes(ax: Axes | None, height: float) -> Axes:
    """Give the user's axes, or else those of a new figure of this height in inches."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(6.0, height), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(ax: Axes | None, names: Sequence[str], height: float) -> list[Axes] | None:
    """Give axes for each name: new ones, or those that an earlier call made beside `ax`.

    Give None where they must share: on the user's own axes, or if they are too many.
    """
    keys = [f"panel {name}" for name in names]
    if ax is not None:
        made = {each.get_gid(): each for each in ax.figure.axes}
        return [made[key] for key in keys] if set(keys) <= set(made) else None
    if not 1 < len(names) <= _MOST_PANELS:
        return None
    from matplotlib import pyplot

    across = 1 if len(names) <= 3 else 2
    down = -(-len(names) // across)
    figure = pyplot.figure(figsize=(1 + 5 * across, height * down), layout="constrained")
    for position, key in enumerate(keys, 1):
        figure.add_subplot(down, across, position, gid=key).spines[["top", "right"]].set_visible(
            False
        )
    return figure.axes


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> float:
    """Put a legend inside the top of the axes, and return the share of their height it takes."""
    for columns in range(len(labels), 0, -1):
        # The labels are set afterwards, since matplotlib may skip one that begins with "_".
        legend = ax.legend(handles, ["."] * len(labels), loc="upper left", ncols=columns, **_LEGEND)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **LITERAL)
        extent = legend.get_window_extent()
        if extent.width <= ax.bbox.width:
            break
    return min(0.5, extent.height / ax.bbox.height)


def row_labels(names: Iterable[object]) -> list[str]:
    """Break long names into lines."""
    return [textwrap.fill(str(name), 32, break_on_hyphens=False) for name in names]


def label_rows(ax: Axes, labels: Sequence[str], legend_share: float) -> None:
    """Name the rows at y = 0, 1, ... from the top down, below the room for a legend."""
    ax.set_yticks(range(len(labels)), labels, **LITERAL)
    ax.tick_params(axis="y", length=0)
    count = max(len(labels), 1)
    ax.set_ylim(count - 0.5, count - 0.5 - count / (1 - legend_share))


def name_axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Label both axes of a finished plot, and write 20,000 with its comma, but not a year."""
    from matplotlib.ticker import ScalarFormatter

    for axis, label in ((ax.xaxis, xlabel), (ax.yaxis, ylabel)):
        axis.set_label_text(label, **LITERAL)
        plain = isinstance(axis.get_major_formatter(), ScalarFormatter)
        if plain and 10_000 <= max(map(abs, axis.get_view_interval())) < 1e10:
            axis.set_major_formatter(lambda value, _: f"{value:z,.10g}".replace("-", "−"))
    return ax
