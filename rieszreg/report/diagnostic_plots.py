"""Plots of balance, the representer, influence, fit and selection."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report import canvas
from rieszreg.report.canvas import COLOURS, LITERAL, MARKERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 20
_USUAL_TOLERANCE = 0.1  # of imbalance, in standard deviations
_GUIDE: dict[str, Any] = {"color": "0.4", "linewidth": 0.7, "zorder": 1}


def new_grid(title: str) -> tuple[Figure, list[Axes]]:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    figure.suptitle(f"Diagnostics for {title}", **LITERAL)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(axes.flat)


def _dots(table: pd.DataFrame, xlabel: str, ax: Axes | None) -> Axes:
    """A line for each row, the first on top, with a marker for each column."""
    ax = canvas.new_axes(height=1.4 + 0.22 * len(table)) if ax is None else ax
    positions, count = np.arange(len(table)), max(len(table), 1)
    handles = [
        ax.plot(values, positions, MARKERS[i], color=COLOURS[i], fillstyle=fill, zorder=3)[0]
        for i, ((_, values), fill) in enumerate(zip(table.items(), ("full", "none"), strict=False))
    ]
    ax.set_yticks(positions, _labels(table.index), fontsize="small", **LITERAL)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="y", color="0.92")
    ax.set_xlabel(xlabel, **LITERAL)
    above = canvas.add_legend(ax, handles, list(table.columns)) if len(handles) > 1 else 0.0
    ax.set_ylim(count - 0.5, count - 0.5 - count / (1 - above))
    ax.axvline(0, ymax=1 - above, **_GUIDE)
    return ax


def _labels(names: Iterable[object]) -> list[str]:
    return [textwrap.fill(str(name), 32, break_on_hyphens=False) for name in names]


def plot_balance(balance: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The least balanced controls, before and after weighting."""
    worst = np.argsort(-balance.abs().max(axis=1).to_numpy(), kind="stable")[:_MOST_ROWS]
    table = balance.iloc[worst][["after", "before"]].add_suffix(" weighting")
    ax = _dots(table, "Standardized imbalance", ax)
    ax.axvspan(-_USUAL_TOLERANCE, _USUAL_TOLERANCE, color="0.94", zorder=0)
    return ax


def plot_influence(changes: pd.Series, ax: Axes | None = None) -> Axes:
    ax = _dots(changes.to_frame(), "Change without the row, in standard errors", ax)
    ax.set_ylabel("Row")
    return ax


def plot_terms(terms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """How often the fits of each function select the penalized terms."""
    chosen = terms.loc[terms["penalized"], "selected"]
    shares = chosen.groupby(level=[0, 1]).max().unstack(0, fill_value=0.0)
    order = np.argsort(-shares.sum(axis=1).to_numpy(), kind="stable")[:_MOST_ROWS]
    named = f" for the {shares.columns[0]}" if shares.shape[1] == 1 else ""
    return _dots(shares.iloc[order], f"Share of fits that select the term{named}", ax)


def plot_riesz(by_arm: Mapping[str, np.ndarray], ax: Axes | None = None) -> Axes:
    ax = canvas.new_axes(height=3.4) if ax is None else ax
    edges = np.histogram_bin_edges(np.concatenate(list(by_arm.values())), 50)
    counts = [np.histogram(values, edges)[0] for values in by_arm.values()]
    drawn = canvas.in_view(ax, "y")
    handles = [
        ax.stairs(heights, edges, fill=True, alpha=0.6, color=COLOURS[i % len(COLOURS)])
        for i, heights in enumerate(counts)
    ]
    above = canvas.add_legend(ax, handles, list(by_arm)) if len(by_arm) > 1 else 0.0
    ax.set_ylim(canvas.covering((0, 1.05 * np.max(counts) / (1 - above)), drawn))
    ax.set(xlabel="Out-of-fold representer α", ylabel="Rows")
    return ax


def plot_calibration(bins: pd.DataFrame, outcome: str, ax: Axes | None = None) -> Axes:
    """Binned means of the outcome against its regression, which should lie on the diagonal."""
    ax = canvas.new_axes(height=3.8) if ax is None else ax
    ends = (bins.min(axis=None), bins.max(axis=None))
    ax.plot(ends, ends, **_GUIDE)
    ax.plot(bins["fitted"], bins["observed"], "o", color=COLOURS[0])
    for axis in (ax.xaxis, ax.yaxis):
        canvas.group_thousands(axis, ends)
    ax.set_xlabel("Out-of-fold regression, in bins")
    ax.set_ylabel(f"Mean of {outcome}", **LITERAL)
    return ax
