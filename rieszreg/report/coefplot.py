"""Estimates of several models in one figure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rieszreg.exceptions import check_alpha
from rieszreg.report import canvas
from rieszreg.report.layout import layout_of
from rieszreg.report.lines import Strings, chosen, lines_of
from rieszreg.report.names import Namer
from rieszreg.report.plots import plot_forest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INTERCEPTS = {"Intercept", "const"}


def coefplot(
    results: Any,
    *,
    alpha: float = 0.05,
    labels: Mapping[str, str] | None = None,
    titles: Strings = None,
    keep: Strings = None,
    drop: Strings = None,
    order: Strings = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the estimates and intervals that `table` would show, with a colour for each result.

    The arguments are those of `table`. An intercept is drawn only if `keep` names it.

    Args:
        results: As for `table`.
        alpha: One minus the confidence level.
        labels: As for `table`.
        titles: As for `table`.
        keep: As for `table`.
        drop: As for `table`.
        order: As for `table`.
        ax: Axes to draw on. By default, new ones.

    Returns:
        The matplotlib axes.

    Examples:
        >>> coefplot({"OLS": ols, "Debiased": result}, keep="union")
    """
    check_alpha(alpha)
    layout, namer = layout_of(results, titles, alpha), Namer(labels)
    lines = chosen(lines_of(layout.columns, namer), keep, drop, order)
    if keep is None:
        lines = [line for line in lines if _INTERCEPTS.isdisjoint(line.aliases)] or lines
    outcomes = [namer.expression(column.outcome) for column in layout.columns]
    alike = len(set(outcomes)) == 1
    xlabel = f"Estimate for {outcomes[0]}" if alike and outcomes[0] else "Estimate"
    ax = canvas.axes(ax, height=1.3 + len(lines) * (0.2 + 0.16 * len(layout.columns)))
    for i, column in enumerate(layout.columns):
        parts = [str(layout.spans[i]), layout.titles[i] or ("" if alike else outcomes[i])]
        title = ", ".join(filter(None, parts)) or (f"({i + 1})" if len(outcomes) > 1 else None)
        rows = column.estimates.reindex([line.rows.get(i) for line in lines])
        rows.index = [line.label for line in lines]
        if rows["estimate"].notna().any():
            plot_forest(rows, xlabel=xlabel, alpha=alpha, ax=ax, label=title)
    return ax
