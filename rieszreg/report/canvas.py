"""Axes that several results may share, each with its own look, place and entry in the legend."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rieszreg.exceptions import RieszError
from rieszreg.limits import MOST_SHOWN

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.4", "linewidth": 0.7, "zorder": 1}
# Text properties under which "$5 to $10" is not mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# Okabe and Ito's colours, which colour-blind readers can tell apart; shapes serve in grey print.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = ["o", "s", "^", "D", "v"]
_LINE_STYLES = ["-", "--", "-.", ":"]
_LEGEND: dict[str, Any] = {"fontsize": "small", "edgecolor": "none", "borderaxespad": 0.2}


@dataclass
class Series:
    """This is one curve or set of points. Its handle carries it, so cleared axes forget it."""

    name: str
    colour: Any
    marker: str
    line_style: str
    movable: list[Any] = field(default_factory=list)  # artists that make way for other series
    places: list[Any] = field(default_factory=list)  # its points, or the names of its rows

    def attach(self, handle: Any) -> None:
        handle.rieszreg_series = self
        if self.name:
            handle.set_label(self.name)


class Canvas:
    """This holds the `ax=`, `label=` and `color=` with which one result is drawn."""

    def __init__(self, ax: Axes | None = None, label: str | None = None, color: Any = None) -> None:
        self.given, self.label, self.color = ax, label, color

    def on(self, ax: Axes | None) -> Canvas:
        """Give the same label and colour on other axes."""
        return Canvas(ax, self.label, self.color)

    def open(self, height: float = 3.8) -> Axes:
        """Begin to draw on the user's axes, or else on a new figure of this height in inches."""
        self.ax = self.given or new_axes(1, 1, height)[0]
        self.alone = not self.drawn()
        return self.ax

    def drawn(self) -> dict[Any, Series]:
        """Give the series that the axes hold, under their handles."""
        handles = (each for each in self.ax.get_children() if hasattr(each, "rieszreg_series"))
        return {handle: handle.rieszreg_series for handle in handles}

    def next_series(self, name: str = "") -> Series:
        """Give the next look. `name` tells the series from others of the same result."""
        from matplotlib.colors import is_color_like

        color, count = self.color, len(self.drawn())
        if color is not None and not is_color_like(color):
            raise RieszError(f"color is {color!r}. Pass one colour, such as 'black' or '#0072B2'.")
        return Series(
            ", ".join(str(part) for part in (self.label, name) if part not in (None, "")),
            _COLOURS[count % len(_COLOURS)] if color is None else color,
            _MARKERS[count % len(_MARKERS)],
            _LINE_STYLES[count % len(_LINE_STYLES)],
        )

    def places(self, more: Iterable[Any] = ()) -> list[Any]:
        """List the points or rows of every series, and then any `more` that are new."""
        held = [place for series in self.drawn().values() for place in series.places]
        return list(dict.fromkeys([*held, *more]))

    def dodge(self, spacing: float, vertical: bool) -> None:
        """Set series side by side about their points. Their data keep the true values."""
        from matplotlib.transforms import Affine2D

        moving = [series for series in self.drawn().values() if series.movable]
        step = spacing / (len(moving) + 2)  # an empty place on each side sets the points apart
        for number, series in enumerate(moving):
            shift = step * (number - (len(moving) - 1) / 2)
            moved = Affine2D().translate(*((shift, 0) if vertical else (0, shift)))
            for artist in series.movable:
                artist.set_transform(moved + self.ax.transData)

    def add_legend(self, keys: Mapping[str, Any] | None = None) -> float:
        """List the user's own artists, the named series and the `keys` inside the top of the axes.

        Vertical guides end below the legend. Return the share of the axes' height that it takes.
        """
        ax, drawn = self.ax, self.drawn()
        known = zip(*ax.get_legend_handles_labels(), strict=True)
        entries = [(handle, name) for handle, name in known if handle not in drawn]
        entries += [(handle, series.name) for handle, series in drawn.items() if series.name]
        entries += [(handle, name) for name, handle in (keys or {}).items()]
        if not entries:
            return 0.0
        handles, names = zip(*entries, strict=True)
        for ncols in range(len(names), 0, -1):
            # The names are set afterwards, since matplotlib may skip one that begins with "_".
            legend = ax.legend(
                handles, ["."] * len(names), loc="upper left", ncols=ncols, **_LEGEND
            )
            for text, name in zip(legend.get_texts(), names, strict=True):
                text.set(text=name, **LITERAL)
            extent = legend.get_window_extent()
            if extent.width <= ax.bbox.width:
                break
        share = min(0.5, extent.height / ax.bbox.height)
        for line in ax.lines:
            vertical = line.get_transform() is ax.get_xaxis_transform()
            if vertical and line.get_gid() in ("zero", "onset", "threshold"):
                line.set_ydata([0, 1 - share])
        return share

    def add_legend_above(self, keys: Mapping[str, Any] | None = None) -> None:
        """Add the legend, and extend the view so that it covers no data."""
        data = self.ax.dataLim
        top = data.ymin + data.height / (1 - self.add_legend(keys))
        self.ax.update_datalim([(data.xmin, top)])
        self.ax.autoscale_view()

    def label_rows(self, names: Sequence[object], legend_share: float) -> None:
        """Name the rows at y = 0, 1, ... from the top down, below the room for a legend."""
        self.ax.set_yticks(range(len(names)), list(map(row_label, names)), **LITERAL)
        self.ax.tick_params(axis="y", length=0)
        count = max(len(names), 1)
        self.ax.set_ylim(count - 0.5, count - 0.5 - count / (1 - legend_share))

    def label_dates(self) -> None:
        """Show the horizontal axis, which holds days since 1970, as dates."""
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        locator = AutoDateLocator(maxticks=8)
        self.ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))

    def shared_label(self, old: str, new: str, general: str = "Estimate") -> str:
        """Label the axis of the estimates, which must not name one result's quantity for all."""
        return new if self.alone or old in ("", new) else general

    def name_axes(self, xlabel: str, ylabel: str) -> Axes:
        """Label both axes of a finished plot, and write 20,000 with its comma, but not a year."""
        from matplotlib.ticker import ScalarFormatter

        for axis, label in ((self.ax.xaxis, xlabel), (self.ax.yaxis, ylabel)):
            axis.set_label_text(label, **LITERAL)
            plain = isinstance(axis.get_major_formatter(), ScalarFormatter)
            if plain and 10_000 <= max(map(abs, axis.get_view_interval())) < 1e10:
                axis.set_major_formatter(lambda value, _: f"{value:z,.10g}".replace("-", "−"))
        return self.ax


def new_axes(count: int, across: int, height: float, width: float = 6.0) -> list[Axes]:
    """Give the axes of a new figure, row by row. Its size is in inches."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    for position in range(1, count + 1):
        ax = figure.add_subplot(math.ceil(count / across), across, position)
        ax.spines[["top", "right"]].set_visible(False)
    return figure.axes


def panels(ax: Axes | None, names: Sequence[str], height: float) -> list[Axes] | None:
    """Give axes for each name: new ones, or those that an earlier call made beside `ax`.

    Give None where they must share: on the user's own axes, or if they are too many.
    """
    keys = [f"panel {name}" for name in names]
    if ax is not None:
        made = {each.get_gid(): each for each in ax.figure.axes}
        return [made[key] for key in keys] if set(keys) <= set(made) else None
    if not 1 < len(keys) <= MOST_SHOWN:
        return None
    across = 1 if len(keys) <= 3 else 2
    axes = new_axes(len(keys), across, height * math.ceil(len(keys) / across), 1 + 5 * across)
    for each, key in zip(axes, keys, strict=True):
        each.set_gid(key)
    return axes


def row_label(name: object) -> str:
    """Break a long name into lines."""
    return textwrap.fill(str(name), 32, break_on_hyphens=False)
