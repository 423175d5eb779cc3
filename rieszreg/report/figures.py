"""Plots without intervals: diagnostics, sensitivity, and the figures that estimands supply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.labels import Bars, Binned, Forest, Paths
from rieszreg.limits import MOST_SHOWN
from rieszreg.report.canvas import GUIDE, LITERAL, Canvas, new_axes
from rieszreg.report.plots import plot_forest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_USUAL_TOLERANCE = 0.1  # of imbalance, in standard deviations


def draw(canvas: Canvas, figure: Binned | Forest | Paths | Bars, outcome: str) -> Axes:
    """Draw a figure that an estimand supplies."""
    if isinstance(figure, Binned):
        return _plot_binned(canvas, figure, outcome)
    if isinstance(figure, Forest):
        return plot_forest(canvas, figure.rows.head(MOST_SHOWN), figure.xlabel)
    if isinstance(figure, Bars):
        return _plot_bars(canvas, figure.values.head(MOST_SHOWN), figure.xlabel)
    panels = [figure, *figure.below]
    axes = [canvas.given] if canvas.given else new_axes(len(panels), 1, 1 + 2.8 * len(panels))
    for ax, panel in zip(axes, panels, strict=False):
        _plot_paths(canvas.on(ax), panel, outcome)
    return axes[0]


def _plot_binned(canvas: Canvas, figure: Binned, outcome: str) -> Axes:
    """Draw binned means and fitted lines, with a colour for each group."""
    ax = canvas.open()
    groups = figure.means.groupby("group", sort=False)
    for name, rows in groups:
        series = canvas.next_series(str(name) if len(groups) > 1 else "")
        look: dict[str, Any] = {"c": series.colour, "markersize": 4, "alpha": 0.6, "gid": "means"}
        series.attach(*ax.plot(rows["point"], rows["mean"], series.marker, **look))
        for line in figure.lines[figure.lines["group"] == name].itertuples():
            ends = [line.start, line.stop], [line.first, line.last]
            ax.plot(*ends, c=series.colour, lw=1.8, gid="fit")
    ax.axvline(figure.threshold, gid="threshold", **GUIDE)
    canvas.add_legend_above()
    if figure.dated:
        canvas.label_dates()
    ylabel = (figure.ylabel or outcome) + figure.detail
    return canvas.name_axes(figure.xlabel, canvas.shared_label(ax.get_ylabel(), ylabel, "Mean"))


def _plot_bars(canvas: Canvas, values: pd.Series, xlabel: str) -> Axes:
    """Draw a bar for each value, the first on top."""
    ax = canvas.open(height=1.2 + 0.25 * len(values))
    ax.barh(range(len(values)), values, color=canvas.next_series().colour)
    canvas.label_rows(values.index, 0.0)
    return canvas.name_axes(xlabel, "")


def _plot_paths(canvas: Canvas, figure: Paths, outcome: str) -> None:
    """Draw each column against the index, with a mark just before the first treated row."""
    from matplotlib.ticker import MaxNLocator

    ax, index = canvas.open(), figure.lines.index
    at = np.asarray(index if index.dtype.kind in "iufM" else index.astype(str))
    keys = {}
    if figure.placebos is not None:
        keys["placebos"] = ax.plot(at, figure.placebos, c="0.8", lw=0.6, zorder=0, gid="placebo")[0]
        ax.axhline(0, gid="zero", **GUIDE)
    for name, values in figure.lines.items():
        series = canvas.next_series(str(name))
        series.attach(*ax.plot(at, values, c=series.colour, ls=series.line_style, lw=1.8))
    before, after = ax.convert_xunits(at[figure.onset - 1 : figure.onset + 1])
    keys["adoption"] = ax.axvline((before + after) / 2, ls=":", gid="onset", **GUIDE)
    if index.dtype.kind not in "fM":
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    canvas.add_legend_above(keys)
    canvas.name_axes(str(index.name), figure.ylabel.format(outcome=outcome))


def new_grid(title: str) -> tuple[Figure, list[Axes]]:
    """Make a figure with four panels."""
    axes = new_axes(4, 2, height=7.5, width=10)
    figure: Any = axes[0].figure
    figure.suptitle(f"Diagnostics for {title}", **LITERAL)
    return figure, axes


def _plot_dots(canvas: Canvas, table: pd.DataFrame, xlabel: str, ylabel: str = "") -> Axes:
    """Draw a line for each row, the first on top, with a marker for each of up to two columns."""
    ax = canvas.open(height=1.4 + 0.22 * len(table))
    names = canvas.places(table.index)
    at = [names.index(name) for name in table.index]
    for name, fill in zip(table, ("full", "none"), strict=False):
        series = canvas.next_series(name if table.shape[1] > 1 else "")
        series.places = names
        series.attach(*ax.plot(table[name], at, series.marker, c=series.colour, fillstyle=fill))
    ax.axvline(0, gid="zero", **GUIDE)
    canvas.label_rows(names, canvas.add_legend())
    ax.tick_params(axis="y", labelsize="small")
    ax.grid(axis="y", color="0.92")
    return canvas.name_axes(xlabel, ylabel)


def plot_balance(canvas: Canvas, balance: pd.DataFrame) -> Axes:
    """Draw the least balanced controls, before and after weighting."""
    worst = np.argsort(-balance.abs().max(axis=1).to_numpy(), kind="stable")[:MOST_SHOWN]
    table = balance.iloc[worst][["after", "before"]].add_suffix(" weighting")
    ax = _plot_dots(canvas, table, "Standardized imbalance")
    ax.axvspan(-_USUAL_TOLERANCE, _USUAL_TOLERANCE, color="0.94", zorder=0)
    return ax


def plot_influence(canvas: Canvas, changes: pd.Series) -> Axes:
    """Draw how far the estimate moves without each of these rows."""
    xlabel = "Change without the row, in standard errors"
    return _plot_dots(canvas, changes.to_frame(), xlabel, "Row")


def plot_terms(canvas: Canvas, terms: pd.DataFrame) -> Axes:
    """Draw how often the fits of each function select the penalized terms."""
    chosen = terms.loc[terms["penalized"], "selected"]
    shares = chosen.groupby(level=[0, 1]).max().unstack(0, fill_value=0.0)
    order = np.argsort(-shares.sum(axis=1).to_numpy(), kind="stable")[:MOST_SHOWN]
    named = f" for the {shares.columns[0]}" if shares.shape[1] == 1 else ""
    return _plot_dots(canvas, shares.iloc[order], f"Share of fits that select the term{named}")


def plot_riesz(canvas: Canvas, by_arm: Mapping[str, np.ndarray]) -> Axes:
    """Draw a histogram of the representer for each arm."""
    ax = canvas.open(height=3.4)
    edges = np.histogram_bin_edges(np.concatenate(list(by_arm.values())), 50)
    for arm, values in by_arm.items():
        series = canvas.next_series(arm if len(by_arm) > 1 else "")
        # Arms that share one colour are told apart by their shade.
        shade = 0.3 if canvas.color is not None and len(canvas.drawn()) % 2 else 0.6
        counts = np.histogram(values, edges)
        series.attach(ax.stairs(*counts, fill=True, alpha=shade, color=series.colour))
    canvas.add_legend_above()
    return canvas.name_axes("Representer α", "Rows")


def plot_calibration(canvas: Canvas, bins: pd.DataFrame, outcome: str) -> Axes:
    """Draw binned means of the outcome against its regression. They should lie on the diagonal."""
    ax = canvas.open()
    ends = (bins.min(axis=None), bins.max(axis=None))
    ax.plot(ends, ends, **GUIDE)
    series = canvas.next_series()
    series.attach(*ax.plot(bins["fitted"], bins["observed"], series.marker, color=series.colour))
    canvas.add_legend()
    return canvas.name_axes("Out-of-fold regression, in bins", f"Mean of {outcome}")


def plot_contours(
    canvas: Canvas,
    bound: Callable[[np.ndarray, np.ndarray], np.ndarray],
    null: float,
    marks: Mapping[str, tuple[float, float]],
    title: str,
) -> Axes:
    """Draw `bound(cf_d, cf_y)`, with a heavy line where it is `null`, and named points."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    ax = canvas.open(height=4.6)
    points = np.array(list(marks.values()))
    ends = np.clip(1.5 * points.max(axis=0), 0.02, 1)
    # Contours bend sharply near the axes, so the grid is finer there. It stops short of its
    # end, since a bound is infinite at cf_d = 1.
    steps = np.linspace(0, 1, 80, endpoint=False) ** 2
    cf_d, cf_y = np.meshgrid(ends[0] * steps, ends[1] * steps)
    values = np.ma.masked_invalid(bound(cf_d, cf_y))
    contour = partial(ax.contour, cf_d, cf_y, values, linestyles="-")  # negative levels too
    for name, point in zip(marks, points, strict=True):
        series = canvas.next_series(name)
        series.attach(*ax.plot(*point, series.marker, c=series.colour, zorder=4, clip_on=False))
    reached = values.count() and values.min() < null < values.max()
    if canvas.alone and values.count() and values.min() < values.max():
        levels = np.asarray(MaxNLocator(9).tick_values(values.min(), values.max()))
        if reached:  # the heavy line would strike through the label of a level at the null
            levels = levels[np.abs(levels - null) > (levels[1] - levels[0]) / 3]
        lines = contour(levels, colors="0.55", linewidths=0.7)
        ax.clabel(lines, fmt=lambda value: f"{value:z,.6g}".replace("-", "−"), fontsize=8)
    if reached:
        series = canvas.next_series(f"reaches {null:g}")
        contour([null], colors=[series.colour], linewidths=2)
        series.attach(*ax.plot([], [], color=series.colour, linewidth=2))
    ax.update_datalim([(0, 0), (ends[0], ends[1] / (1 - canvas.add_legend()))])
    ax.margins(0)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.set_title(title, loc="left", fontsize="medium", **LITERAL)
    xlabel = "cf_d: share of the representer's variance"
    return canvas.name_axes(xlabel, "cf_y: share of the outcome's residual variance")
