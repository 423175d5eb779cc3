"""Models side by side, as in a paper."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import pandas as pd

from rieszreg.exceptions import RieszError, check_alpha, suggest
from rieszreg.report.fits import Fit, read_fit
from rieszreg.report.grid import Cell, Grid, Row
from rieszreg.report.numbers import (
    Number,
    format_column,
    format_error,
    format_level,
    format_number,
    shared_decimals,
)
from rieszreg.report.output import Table
from rieszreg.report.selection import Names, as_list, choose_rows

__all__ = ["Table", "table"]

_USUAL_FACTS = ["Outcome", "Observations", "Clusters", "Dictionary size", "Method"]
_BROOM_COLUMNS = ["model", "term", "estimate", "std.error", "p.value", "conf.low", "conf.high"]


def table(
    results: Any,
    *,
    stars: bool | Sequence[float] = True,
    intervals: bool = False,
    alpha: float = 0.05,
    digits: int | None = None,
    labels: Mapping[str, str] | None = None,
    titles: Names = None,
    keep: Names = None,
    drop: Names = None,
    order: Names = None,
    facts: Names = None,
    extra_rows: Mapping[str, Sequence[object]] | None = None,
    notes: Names = None,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Put results of rieszreg, statsmodels and linearmodels side by side.

    Args:
        results: One result, a list of them, or a dict from column title to result.
        stars: True for stars at p < 0.1, 0.05 and 0.01, False for none, or other cutoffs.
        intervals: Show confidence intervals instead of standard errors.
        alpha: The intervals' level is 1 − alpha.
        digits: Decimals for every estimate. By default they suit each one's scale.
        labels: New names for rows, outcomes and facts. Rows given one name share a line.
        titles: A title for each column. The default is its outcome.
        keep: The rows to show, in this order, by name or label. `*` matches any text.
        drop: Rows to leave out.
        order: Rows to put first.
        facts: The rows to show below the estimates. The default is all that are known.
        extra_rows: More such rows, each a name and a value for every column.
        notes: Text to follow the note on standard errors and stars.
        caption: The table's title. In LaTeX it makes the table a float.
        label: The key for LaTeX's `\\ref`.
    """
    check_alpha(alpha)
    _check_format(intervals, digits, caption, label)
    cutoffs = _star_cutoffs(stars)
    names = {str(old): str(new) for old, new in _as_dict(labels, "labels").items()}
    models, given_titles = _models_and_titles(results, titles)
    fits = [read_fit(model, position, alpha) for position, model in enumerate(models, start=1)]
    outcomes = [names.get(fit.outcome, fit.outcome) for fit in fits]
    numbers = [f"({position})" for position in range(1, len(fits) + 1)]
    header = [["", *numbers], ["", *(given_titles or outcomes)]]

    body: list[Row] = []
    records: list[tuple[Any, ...]] = []
    for line, rows in choose_rows(fits, names, keep, drop, order).items():
        entries = {column: fits[column].estimates.iloc[row] for column, row in rows.items()}
        body += _estimate_rows(line, entries, len(fits), cutoffs, intervals, digits)
        records += [(column + 1, line, *entry) for column, entry in entries.items()]

    footer = _fact_rows(fits, outcomes, bool(given_titles), facts, names)
    footer += [_extra_row(*item, len(fits)) for item in _as_dict(extra_rows, "extra_rows").items()]
    return Table(
        Grid(header, body, ["left"] + ["center"] * len(fits), footer),
        pd.DataFrame(sorted(records, key=lambda record: record[0]), columns=_BROOM_COLUMNS),
        [*_legend(cutoffs, intervals, alpha), *as_list(notes, "notes")],
        str(caption or ""),
        label or "",
    )


def _estimate_rows(
    line: str,
    entries: Mapping[int, pd.Series],
    n_columns: int,
    cutoffs: Sequence[float],
    intervals: bool,
    digits: int | None,
) -> list[Row]:
    """A line's estimates, and their standard errors or intervals below."""
    suited = shared_decimals(
        [entry["estimate"] for entry in entries.values()],
        [entry["se"] for entry in entries.values()],
    )
    above: list[Cell] = [""] * n_columns
    below: list[Cell] = [""] * n_columns
    for (column, entry), own in zip(entries.items(), suited, strict=True):
        decimals = own if digits is None else digits
        estimate, se, pvalue, lower, upper = entry.tolist()
        if math.isnan(estimate):
            continue
        above[column] = Number(format_number(estimate, decimals), sum(pvalue < c for c in cutoffs))
        if intervals and not (math.isnan(lower) or math.isnan(upper)):
            limits = ", ".join(format_number(limit, decimals) for limit in (lower, upper))
            below[column] = Number(f"[{limits}]")
        elif not intervals and not math.isnan(se):
            formatter = format_error if digits is None else format_number
            below[column] = Number(f"({formatter(se, decimals)})")
    return [[line, *above], ["", *below]]


def _fact_rows(
    fits: Sequence[Fit], outcomes: list[str], titled: bool, facts: Names, labels: Mapping[str, str]
) -> list[Row]:
    columns = [{"Outcome": name, **fit.facts} for fit, name in zip(fits, outcomes, strict=True)]
    known = list(dict.fromkeys([*_USUAL_FACTS, *(name for column in columns for name in column)]))
    if facts is None:
        # Without titles, the outcomes already head the columns.
        candidates = known if titled else known[1:]
        shown = [name for name in candidates if any(column.get(name) for column in columns)]
    else:
        shown = as_list(facts, "facts")
    for name in shown:
        if name not in known:
            raise RieszError(f"facts names {name!r}, which no result has. {suggest(name, known)}")
    return [
        [labels.get(name, name), *(column.get(name, "") for column in columns)] for name in shown
    ]


def _extra_row(name: str, values: Any, n_columns: int) -> Row:
    cells = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if len(cells) != n_columns:
        raise RieszError(
            f"extra_rows[{name!r}] is {values!r}. Pass a list of {n_columns} values, "
            "one for each result."
        )
    return [str(name), *map(_extra_cell, cells)]


def _extra_cell(value: Any) -> Cell:
    if pd.api.types.is_bool(value):
        return "Yes" if value else "No"
    if isinstance(value, Real):
        return Number(format_column([float(value)])[0])
    return "" if value is None else str(value)


def _legend(cutoffs: Sequence[float], intervals: bool, alpha: float) -> list[str]:
    legend = (
        f"{format_level(alpha)} confidence intervals in brackets."
        if intervals
        else "Standard errors in parentheses."
    )
    levels = [f"{'*' * count} p < {cutoff:g}" for count, cutoff in enumerate(cutoffs, start=1)]
    return [legend, ", ".join(levels)] if levels else [legend]


def _models_and_titles(results: Any, titles: Names) -> tuple[list[Any], list[str]]:
    given = as_list(titles, "titles")
    if isinstance(results, Mapping):
        models = list(results.values())
        given = given or [str(title) for title in results]
    elif isinstance(results, Iterable) and not isinstance(results, str | pd.DataFrame):
        models = list(results)
    else:
        models = [results]
    if not models:
        raise RieszError(f"results is empty: {results!r}. Pass at least one fitted result.")
    if given and len(given) != len(models):
        raise RieszError(
            f"titles has {len(given)} entries for {len(models)} results: {given!r}. "
            "Give one for each."
        )
    return models, given


def _star_cutoffs(stars: Any) -> list[float]:
    if stars is None or pd.api.types.is_bool(stars):
        return [0.1, 0.05, 0.01] if stars else []
    cutoffs = list(stars) if isinstance(stars, Iterable) else [stars]
    if not all(isinstance(cutoff, float) and 0 < cutoff < 1 for cutoff in cutoffs):
        raise RieszError(
            f"stars is {stars!r}. Pass True, False, or p-values between 0 and 1 "
            "such as (0.05, 0.01, 0.001)."
        )
    return sorted(set(cutoffs), reverse=True)


def _as_dict(mapping: Any, argument: str) -> Mapping[Any, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise RieszError(f"{argument} is {mapping!r}. Pass a dict whose keys are row names.")
    return mapping or {}


def _check_format(intervals: Any, digits: Any, caption: str | None, label: str | None) -> None:
    if not pd.api.types.is_bool(intervals):
        raise RieszError(f"intervals is {intervals!r}. Pass True or False; alpha sets the level.")
    whole = isinstance(digits, Integral) and not isinstance(digits, bool)
    if digits is not None and not (whole and 0 <= digits <= 15):
        raise RieszError(f"digits is {digits!r}. Pass a whole number from 0 to 15, or None.")
    if label and not (isinstance(label, str) and re.fullmatch(r"[\w:./+ -]+", label, re.ASCII)):
        raise RieszError(
            f"label is {label!r}, which LaTeX cannot use as a key. "
            "Use letters, digits and : . - _, as in 'tab:main'."
        )
    if label and not caption:
        raise RieszError(
            f"label is {label!r}, but LaTeX numbers only tables with a caption. Add caption=."
        )
