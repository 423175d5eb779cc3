"""Plots of balance, the representer, influence, fit and selection."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report import canvas, overlay
from rieszreg.report.canvas import GUIDE, LITERAL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 20
_USUAL_TOLERANCE = 0.1  # of imbalance, in standard deviations


def new_grid(title: str) -> tuple[Figure, list[Axes]]:
    """Make a figure with four panels."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    figure.suptitle(f"Diagnostics for {title}", **LITERAL)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(axes.flat)


def _dots(
    table: pd.DataFrame,
    xlabel: str,
    ax: Axes | None,
    label: str | None,
    color: Any,
    ylabel: str = "",
) -> Axes:
    """Draw a line for each row, the first on top, with a marker for each of up to two columns."""
    ax = canvas.axes(ax, height=1.4 + 0.22 * len(table))
    names = overlay.places(ax, table.index)
    at = [names.index(name) for name in table.index]
    for name, fill in zip(table, ("full", "none"), strict=False):
        series = overlay.next_series(ax, label, color, name if table.shape[1] > 1 else "")
        series.places = names
        series.attach(*ax.plot(table[name], at, series.marker, c=series.colour, fillstyle=fill))
    above = overlay.add_legend(ax)
    canvas.label_rows(ax, canvas.row_labels(names), above)
    ax.tick_params(axis="y", labelsize="small")
    ax.grid(axis="y", color="0.92")
    ax.axvline(0, ymax=1 - above, **GUIDE)
    return canvas.name_axes(ax, xlabel, ylabel)


def plot_balance(
    balance: pd.DataFrame, ax: Axes | None = None, label: str | None = None, color: Any = None
) -> Axes:
    """Draw the least balanced controls, before and after weighting."""
    worst = np.argsort(-balance.abs().max(axis=1).to_numpy(), kind="stable")[:_MOST_ROWS]
    table = balance.iloc[worst][["after", "before"]].add_suffix(" weighting")
    ax = _dots(table, "Standardized imbalance", ax, label, color)
    ax.axvspan(-_USUAL_TOLERANCE, _USUAL_TOLERANCE, color="0.94", zorder=0)
    return ax


def plot_influence(
    changes: pd.Series, ax: Axes | None = None, label: str | None = None, color: Any = None
) -> Axes:
    """Draw how far the estimate moves without each of these rows."""
    return _dots(
        changes.to_frame(), "Change without the row, in standard errors", ax, label, color, "Row"
    )


def plot_terms(
    terms: pd.DataFrame, ax: Axes | None = None, label: str | None = None, color: Any = None
) -> Axes:
    """Draw how often the fits of each function select the penalized terms."""
    chosen = terms.loc[terms["penalized"], "selected"]
    shares = chosen.groupby(level=[0, 1]).max().unstack(0, fill_value=0.0)
    order = np.argsort(-shares.sum(axis=1).to_numpy(), kind="stable")[:_MOST_ROWS]
    named = f" for the {shares.columns[0]}" if shares.shape[1] == 1 else ""
    return _dots(shares.iloc[order], f"Share of fits that select the term{named}", ax, label, color)


def plot_riesz(
    by_arm: Mapping[str, np.ndarray],
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw a histogram of the representer for each arm."""
    ax = canvas.axes(ax, height=3.4)
    edges = np.histogram_bin_edges(np.concatenate(list(by_arm.values())), 50)
    for arm, values in by_arm.items():
        series = overlay.next_series(ax, label, color, arm if len(by_arm) > 1 else "")
        # Arms that share one colour are told apart by their shade.
        shade = 0.3 if color is not None and len(overlay.drawn(ax)) % 2 else 0.6
        counts = np.histogram(values, edges)
        series.attach(ax.stairs(*counts, fill=True, alpha=shade, color=series.colour))
    above = overlay.add_legend(ax)
    ax.update_datalim([(edges[0], ax.dataLim.ymax / (1 - above))])
    return canvas.name_axes(ax, "Representer α", "Rows")


def plot_calibration(
    bins: pd.DataFrame,
    outcome: str,
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
) -> Axes:
    """Draw binned means of the outcome against its regression. They should lie on the diagonal."""
    ax = canvas.axes(ax, height=3.8)
    ends = (bins.min(axis=None), bins.max(axis=None))
    ax.plot(ends, ends, **GUIDE)
    series = overlay.next_series(ax, label, color)
    series.attach(*ax.plot(bins["fitted"], bins["observed"], series.marker, color=series.colour))
    overlay.add_legend(ax)
    return canvas.name_axes(ax, "Out-of-fold regression, in bins", f"Mean of {outcome}")
