"""Models side by side, as in a paper: in a table, or in a plot of its rows."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import pandas as pd

from rieszreg.exceptions import RieszError, check_alpha, suggest
from rieszreg.report import numbers
from rieszreg.report.canvas import Canvas
from rieszreg.report.escape import joined, listed
from rieszreg.report.interop import FIXED_EFFECTS
from rieszreg.report.layout import Strings, TableLayout, as_list, columns_of, columns_of_panels
from rieszreg.report.names import Namer
from rieszreg.report.notes import caution_notes, errors_note
from rieszreg.report.numbers import Number, format_number
from rieszreg.report.output import Table
from rieszreg.report.plots import plot_forest
from rieszreg.report.tabular import Cell, Span, Tabular

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = list[list[Cell]]

_INTERCEPTS = {"Intercept", "const"}
_LAST_FACTS = ["Observations", "Clusters", "Dictionary size", "Method"]
_BROOM_COLUMNS = ["model", "term", "estimate", "std.error", "p.value", "conf.low", "conf.high"]
_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?(e[+-]\d+)?")


def table(
    results: Any,
    *,
    stars: bool | Sequence[float] = True,
    intervals: bool = False,
    alpha: float = 0.05,
    digits: int | None = None,
    labels: Mapping[str, str] | None = None,
    titles: Strings = None,
    panels: bool = False,
    keep: Strings = None,
    drop: Strings = None,
    order: Strings = None,
    first_stage: bool = True,
    facts: Strings = None,
    extra_rows: Mapping[str, Sequence[object]] | None = None,
    cautions: bool = True,
    notes: Strings = None,
    caption: str | None = None,
    label: str | None = None,
) -> Table:
    """Put results of rieszreg, statsmodels, linearmodels and pyfixest side by side.

    Args:
        results: One result, a list of them, or a dict from title to result. A dict's value may
            be a list or dict of results, whose columns the title then spans.
        stars: True for stars at p < 0.1, 0.05 and 0.01, False for none, or other cutoffs.
        intervals: Show confidence intervals instead of standard errors.
        alpha: The intervals' level is 1 − alpha.
        digits: Decimals for every estimate. By default they suit each one's scale.
        labels: New names for variables, functionals, rows and facts, such as Stata's variable
            labels. Rows given one name share a line.
        titles: A title for each column. The default is its outcome.
        panels: Set each entry of the dict `results` below the last, as a panel.
        keep: The rows to show, in this order, by name or label. `*` matches any text.
        drop: Rows to leave out.
        order: Rows to put first.
        first_stage: Show the first stage of instrumental variables.
        facts: The rows to show below the estimates. The default is all that are known.
        extra_rows: More such rows, each a name and a value for every column.
        cautions: Keep the notes of each result's summary that a reader of the table needs.
        notes: Text to follow the table's own notes.
        caption: The table's title. In LaTeX it makes the table a float.
        label: The key for LaTeX's `\\ref`.

    Returns:
        The table, which prints, and has `as_latex()` and `save()`.

    Examples:
        >>> table([ols, result], labels={"union": "Union member"}).save("main.tex")
    """
    _check_label(label, caption)
    style, namer = _Style(stars, intervals, digits, alpha), Namer(labels)
    columns = (columns_of_panels if panels else columns_of)(results, titles, alpha)
    headings = list(map(str, results)) if panels else [""]
    layout = TableLayout(columns, namer, len(headings))
    layout.choose(keep, drop, order)
    width = layout.width
    known = _chosen_facts(layout, facts)
    # A fact goes in each panel where they differ, as the number of observations may.
    varying = [name for name in known if known[name] != known[name][:width] * len(headings)]

    body: Rows = []
    for number, heading in enumerate(headings):
        own = range(number * width, (number + 1) * width)
        if panels:
            body.append(_heading(joined([f"Panel {ascii_uppercase[number]}: ", heading]), width))
        body += style.rows(layout, own)
        body += _first_stage(layout, own, style) if first_stage else []
        body += [_fact_row(name, known[name][own.start : own.stop], namer) for name in varying]
    footer = [_fact_row(name, known[name][:width], namer) for name in known if name not in varying]
    footer += _extra_rows({} if extra_rows is None else extra_rows, width)
    cells = Tabular(_header(layout), body, ["left"] + ["center"] * width, footer)

    below = [errors_note(layout, intervals, alpha), *style.stars_notes(layout)]
    below += caution_notes(layout) if cautions else []
    below += as_list(notes, "notes")
    return Table(cells, _tidy(layout), below, str(caption or ""), label or "")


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
    layout = TableLayout(columns_of(results, titles, alpha), Namer(labels))
    layout.choose(keep, drop, order)
    outcomes, lines = layout.outcomes, layout.lines
    if keep is None:
        lines = [line for line in lines if _INTERCEPTS.isdisjoint(line.aliases)] or lines
    alike = len(set(outcomes)) == 1
    xlabel = f"Estimate for {outcomes[0]}" if alike and outcomes[0] else "Estimate"
    ax = Canvas(ax).open(height=1.3 + len(lines) * (0.2 + 0.16 * len(outcomes)))
    for i, column in enumerate(layout.columns):
        parts = [str(column.span), column.title or ("" if alike else outcomes[i])]
        title = listed(parts, ", ") or (f"({i + 1})" if len(outcomes) > 1 else None)
        names = [line.rows[i].Index if i in line.rows else None for line in lines]
        rows = column.estimates.reindex(names).set_axis([line.label for line in lines])
        if rows["estimate"].notna().any():
            plot_forest(Canvas(ax, title), rows, xlabel, alpha=alpha)
    return ax


class _Style:
    """How estimates are written."""

    def __init__(self, stars: Any, intervals: bool, digits: int | None, alpha: float) -> None:
        check_alpha(alpha)
        if not pd.api.types.is_bool(intervals):
            remedy = "Pass True or False; alpha sets the level."
            raise RieszError(f"intervals is {intervals!r}. {remedy}")
        whole = isinstance(digits, Integral) and not isinstance(digits, bool)
        if digits is not None and not (whole and 0 <= digits <= 15):
            raise RieszError(f"digits is {digits!r}. Pass a whole number from 0 to 15, or None.")
        if stars is None or pd.api.types.is_bool(stars):
            stars = [0.1, 0.05, 0.01] if stars else []
        cutoffs = list(stars) if isinstance(stars, Iterable) else [stars]
        if not all(isinstance(cutoff, float) and 0 < cutoff < 1 for cutoff in cutoffs):
            raise RieszError(
                f"stars is {stars!r}. Pass True, False, or p-values between 0 and 1 "
                "such as (0.05, 0.01, 0.001)."
            )
        self.cutoffs = sorted(set(cutoffs), reverse=True)
        self.intervals, self.digits, self.alpha = intervals, digits, alpha

    def rows(self, layout: TableLayout, own: range) -> Rows:
        """Format the lines that have an estimate in these columns."""
        rows: Rows = []
        outcomes = [layout.columns[i].outcome for i in own]
        for line in layout.lines:
            found = {i - own.start: line.rows[i] for i in own if i in line.rows}
            rows += self._line(line.label, found, outcomes) if found else []
        return rows

    def _line(self, label: str, found: dict[int, Any], outcomes: list[str]) -> Rows:
        """Give the estimates, and below them what tells how far to trust them."""
        format_error = numbers.format_error if self.digits is None else format_number
        above: list[Cell] = [Number("")] * len(outcomes)
        below: dict[str, list[Cell]] = defaultdict(lambda: [""] * len(outcomes))
        plain = below[""]
        suited: dict[int, int | None] = {}
        for outcome in set(outcomes):  # only estimates for one outcome have the same units
            alike = [i for i in found if outcomes[i] == outcome]
            estimates = [found[i].estimate for i in alike]
            shared = numbers.shared_decimals(estimates, [found[i].se for i in alike])
            suited |= zip(alike, shared, strict=True)
        for i, row in found.items():
            decimals = suited[i] if self.digits is None else self.digits
            stars = 0 if _unbounded(row) else sum(row.pvalue < cutoff for cutoff in self.cutoffs)
            above[i] = Number(format_number(row.estimate, decimals), stars)
            if not self.intervals and not math.isnan(row.se):
                plain[i] = Number(f"({format_error(row.se, decimals)})")
            kind, adjusted = getattr(row, "interval", ""), getattr(row, "adjusted", math.nan)
            if kind or self.intervals:
                name = f"{numbers.format_level(self.alpha)} {kind} interval" if kind else ""
                ends = [format_number(end, decimals) for end in (row.lower, row.upper)]
                below[name][i] = Number(f"[{ends[0]}, {ends[1]}]") if all(ends) else ""
            if not math.isnan(adjusted):
                pvalue: Cell = "<0.001" if adjusted < 0.001 else Number(format_number(adjusted, 3))
                below["Adjusted p-value"][i] = pvalue
        if len(below) > 1 and not any(plain):
            del below[""]
        return [[name, *cells] for name, cells in [(label, above), *below.items()]]

    def stars_notes(self, layout: TableLayout) -> list[str]:
        """Explain the stars, and why an estimate may lack them."""
        levels = [f"{'*' * count} p < {cutoff:g}" for count, cutoff in enumerate(self.cutoffs, 1)]
        notes = [", ".join(levels)]
        if any(_unbounded(row) for line in layout.lines for row in line.rows.values()):
            notes.append("An estimate whose interval is unbounded gets no stars.")
        return notes if levels else []


def _unbounded(row: Any) -> bool:
    return math.isinf(row.lower) or math.isinf(row.upper)


def _tidy(layout: TableLayout) -> pd.DataFrame:
    records = []
    for position in range(len(layout.columns)):
        for name, *values in layout.shown(position).values():
            records.append([position + 1, layout.namer.labels.get(name, name), *values[:5]])
    return pd.DataFrame(records, columns=_BROOM_COLUMNS)


def _heading(title: str, width: int) -> list[Cell]:
    return [Span(title), *[""] * width]


def _header(layout: TableLayout) -> Rows:
    columns, outcomes = layout.columns[: layout.width], layout.common_outcomes
    titles = [column.title for column in columns]
    # Beside titles, one outcome for all is left to the facts.
    if outcomes and not (any(titles) and len(set(outcomes)) == 1):
        titles = [title or outcome for title, outcome in zip(titles, outcomes, strict=True)]
    spans = [column.span for column in columns]
    counts = [f"({i + 1})" for i in range(layout.width)]
    return [["", *row] for row in (spans, counts, titles) if any(row)]


def _first_stage(layout: TableLayout, own: range, style: _Style) -> Rows:
    """Give the first stages under a heading. If it can name one treatment, the rows need not."""
    columns, namer = layout.columns, layout.namer
    treatments = {columns[i].instrumented for i in own if columns[i].first_stage is not None}
    if not treatments:
        return []
    shared = min(treatments) if len(treatments) == 1 else ""

    def shortened(name: str) -> str:
        found = re.fullmatch(rf"effect of (.*) on {re.escape(shared)}(\[.*\])?", name)
        if name in namer.labels:
            return name
        if found and not found[1].startswith("the "):
            return "".join(found.groups(""))
        return name[:1].upper() + name[1:]

    stages = []
    for column in columns:
        rows = column.estimates[:0] if column.first_stage is None else column.first_stage
        rows = rows.rename(shortened)
        stages.append(column._replace(estimates=rows, outcome=column.instrumented))
    title = listed(["First stage", namer.expression(shared)], ": ")
    return [_heading(title, len(own)), *style.rows(TableLayout(stages, namer), own)]


def _facts(layout: TableLayout) -> dict[str, list[str]]:
    """Give every known fact in its usual order, with its value in each column."""
    columns, others = layout.columns, []
    effects: dict[frozenset[str], str] = {}
    for name in (name for column in columns for name in column.facts):
        if name.endswith(FIXED_EFFECTS):
            effects.setdefault(_factors(name), name)  # the first of a^b and b^a names both
        elif name not in _LAST_FACTS:
            others.append(name)
    ordered = ["Outcome", "Estimand", *effects.values(), *others, *_LAST_FACTS]
    known = {name: [column.facts.get(name, "") for column in columns] for name in ordered}
    known["Outcome"] = layout.outcomes
    for i, column in enumerate(columns):
        estimands = [line.estimands[i] for line in layout.lines if i in line.estimands]
        known["Estimand"][i] = joined(dict.fromkeys(estimands), ", ")
        absorbed = [name for name in column.facts if name.endswith(FIXED_EFFECTS)]
        held = set(map(_factors, [*absorbed, *column.dummies]))
        for factors, name in effects.items():
            known[name][i] = "Yes" if factors in held else "No" * column.names_effects
    return known


def _factors(effect: str) -> frozenset[str]:
    return frozenset(part.strip() for part in effect.removesuffix(FIXED_EFFECTS).split("^"))


def _chosen_facts(layout: TableLayout, facts: Strings) -> dict[str, list[str]]:
    known = _facts(layout)
    if facts is None:
        if layout.common_outcomes and not any(column.title for column in layout.columns):
            del known["Outcome"]  # the header names them
        return {name: values for name, values in known.items() if any(values)}
    chosen = []
    for name in as_list(facts, "facts"):
        if name not in known and name != "Fixed effects":
            raise RieszError(f"facts names {name!r}, which no result has. {suggest(name, known)}")
        chosen += [name] if name in known else [n for n in known if n.endswith(FIXED_EFFECTS)]
    return {name: known[name] for name in chosen}


def _fact_row(name: str, values: list[str], namer: Namer) -> list[Cell]:
    label = namer.labels.get(name, name)
    if name.endswith(FIXED_EFFECTS) and name not in namer.labels:
        factors = map(namer.expression, name.removesuffix(FIXED_EFFECTS).split("^"))
        label = joined([joined(factors, " × "), FIXED_EFFECTS])
    return [label, *(Number(value) if _NUMBER.fullmatch(value) else value for value in values)]


def _extra_rows(given: Any, width: int) -> Iterator[list[Cell]]:
    if not isinstance(given, Mapping):
        raise RieszError(f"extra_rows is {given!r}. Pass a dict whose keys are row names.")
    for name, values in given.items():
        cells = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if len(cells) != width:
            remedy = f"Pass a list of {width} values, one for each result."
            raise RieszError(f"extra_rows[{name!r}] is {values!r}. {remedy}")
        yield [str(name), *map(_extra_cell, cells)]


def _extra_cell(value: Any) -> Cell:
    if pd.api.types.is_bool(value):
        return "Yes" if value else "No"
    if isinstance(value, Real):
        return Number(numbers.format_column([float(value)])[0])
    return "" if value is None else str(value)


def _check_label(label: str | None, caption: str | None) -> None:
    if label and not (isinstance(label, str) and re.fullmatch(r"[\w:./+ -]+", label, re.ASCII)):
        raise RieszError(
            f"label is {label!r}, which LaTeX cannot use as a key. "
            "Use letters, digits and : . - _, as in 'tab:main'."
        )
    if label and not caption:
        raise RieszError(
            f"label is {label!r}, but LaTeX numbers only tables with a caption. Add caption=."
        )
