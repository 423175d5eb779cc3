"""Models side by side, as in a paper: in a table, or in a plot of its rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

import pandas as pd

from rieszreg.exceptions import RieszError, check_alpha, suggest
from rieszreg.report import numbers
from rieszreg.report.canvas import Canvas
from rieszreg.report.escape import joined
from rieszreg.report.interop import FIXED_EFFECTS, TableColumn
from rieszreg.report.layout import Arrangement, layout_of, panels_of
from rieszreg.report.lines import Line, Strings, as_list, chosen, lines_of
from rieszreg.report.names import Namer
from rieszreg.report.notes import caution_notes, legend
from rieszreg.report.numbers import Number, format_number
from rieszreg.report.output import Table
from rieszreg.report.plots import plot_forest
from rieszreg.report.tabular import Cell, Span, Tabular

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = list[list[Cell]]

_INTERCEPTS = {"Intercept", "const"}
_FIRST_FACTS = ["Outcome", "Estimand"]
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
    check_alpha(alpha)
    _check_format(intervals, digits, caption, label)
    style, namer = _Style(_star_cutoffs(stars), intervals, digits, alpha), Namer(labels)
    layouts = panels_of(results, titles, panels, alpha)
    columns = [column for layout in layouts.values() for column in layout.columns]
    width = len(columns) // len(layouts)
    lines = chosen(lines_of(columns, namer), keep, drop, order)
    header, headed = _header(list(layouts.values()), namer)
    known = _facts(columns, lines, namer)
    shown_facts = _shown_facts(known, facts, headed)
    # A fact goes in each panel where they differ, as the number of observations may.
    varying = [n for n in shown_facts if known[n] != known[n][:width] * len(layouts)]

    body: Rows = []
    for number, title in enumerate(layouts):
        own = range(number * width, (number + 1) * width)
        if panels:
            body.append(_heading(joined([f"Panel {ascii_uppercase[number]}: ", title]), width))
        body += style.rows(lines, columns, own)
        body += _first_stage(columns, own, style, namer) if first_stage else []
        body += [_fact_row(name, known[name][own.start : own.stop], namer) for name in varying]
    footer = [_fact_row(n, known[n][:width], namer) for n in shown_facts if n not in varying]
    footer += [_extra_row(*item, width) for item in _as_dict(extra_rows, "extra_rows").items()]

    own_notes = legend(columns, width, namer, style.cutoffs, alpha if intervals else None)
    if style.cutoffs and any(_unbounded(entry) for _, _, entry in _entries(lines, columns)):
        own_notes.append("An estimate whose interval is unbounded gets no stars.")
    own_notes += caution_notes(columns, width, lines, namer) if cautions else []
    return Table(
        Tabular(header, body, ["left"] + ["center"] * width, footer),
        _tidy(lines, columns, namer),
        [*own_notes, *as_list(notes, "notes")],
        str(caption or ""),
        label or "",
    )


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
    ax = Canvas(ax).open(height=1.3 + len(lines) * (0.2 + 0.16 * len(layout.columns)))
    for i, column in enumerate(layout.columns):
        parts = [str(layout.spans[i]), layout.titles[i] or ("" if alike else outcomes[i])]
        title = ", ".join(filter(None, parts)) or (f"({i + 1})" if len(outcomes) > 1 else None)
        rows = column.estimates.reindex([line.rows.get(i) for line in lines])
        rows.index = [line.label for line in lines]
        if rows["estimate"].notna().any():
            plot_forest(Canvas(ax, title), rows, xlabel, alpha=alpha)
    return ax


@dataclass(frozen=True)
class _Style:
    """How estimates are written."""

    cutoffs: list[float]
    intervals: bool
    digits: int | None
    alpha: float

    def rows(self, lines: list[Line], columns: Sequence[TableColumn], own: range) -> Rows:
        """Format the lines that have an estimate in these columns."""
        rows: Rows = []
        for line in lines:
            found = {i: columns[i].estimates.loc[line.rows[i]] for i in own if i in line.rows}
            if found:
                entries = pd.DataFrame(list(found.values()), index=list(found)).reindex(own)
                entries = entries.reset_index(drop=True)
                rows += self._line(
                    line.label, entries.assign(outcome=[columns[i].outcome for i in own])
                )
        return rows

    def _line(self, label: str, entries: pd.DataFrame) -> Rows:
        """Give the estimates, and below them what tells how far to trust them."""
        suited: dict[int, int | None] = {}
        for _, alike in entries.groupby("outcome"):  # only these have the same units
            shared = numbers.shared_decimals(alike["estimate"].tolist(), alike["se"].tolist())
            suited |= zip(alike.index, shared, strict=True)
        format_error = numbers.format_error if self.digits is None else format_number
        above: list[Cell] = []
        below: list[Cell] = []
        further: dict[str, list[Cell]] = {}
        for i, entry in entries.iterrows():
            decimals = suited[i] if self.digits is None else self.digits
            stars = 0 if _unbounded(entry) else sum(int(entry.pvalue < c) for c in self.cutoffs)
            above.append(Number(format_number(entry.estimate, decimals), stars))
            ends = [format_number(end, decimals) for end in (entry.lower, entry.upper)]
            limits = Number(f"[{ends[0]}, {ends[1]}]") if all(ends) else ""
            error = "" if math.isnan(entry.se) else Number(f"({format_error(entry.se, decimals)})")
            below.append(limits if self.intervals else error)
            kind, adjusted = entry.get("interval"), entry.get("adjusted", math.nan)
            if isinstance(kind, str) and kind:
                name = f"{numbers.format_level(self.alpha)} {kind} interval"
                further.setdefault(name, [""] * len(entries))[i] = limits
                below[-1] = "" if self.intervals else error
            if not math.isnan(adjusted):
                cells = further.setdefault("Adjusted p-value", [""] * len(entries))
                cells[i] = "<0.001" if adjusted < 0.001 else Number(format_number(adjusted, 3))
        rows: Rows = [[label, *above]]
        rows += [["", *below]] if any(below) or not further else []
        return rows + [[name, *cells] for name, cells in further.items()]


def _unbounded(entry: pd.Series) -> bool:
    return math.isinf(entry.lower) or math.isinf(entry.upper)


def _entries(
    lines: list[Line], columns: Sequence[TableColumn]
) -> list[tuple[int, Line, pd.Series]]:
    """List each estimate that is shown, with its column and line, by column."""
    return [
        (i, line, column.estimates.loc[line.rows[i]])
        for i, column in enumerate(columns)
        for line in lines
        if i in line.rows
    ]


def _tidy(lines: list[Line], columns: Sequence[TableColumn], namer: Namer) -> pd.DataFrame:
    records = [
        (i + 1, namer.labels.get(line.rows[i], line.rows[i]), *entry.iloc[:5])
        for i, line, entry in _entries(lines, columns)
    ]
    return pd.DataFrame(records, columns=_BROOM_COLUMNS)


def _heading(title: str, width: int) -> list[Cell]:
    return [Span(title), *[""] * width]


def _header(layouts: list[Arrangement], namer: Namer) -> tuple[Rows, bool]:
    """Give the header's rows, and tell whether they name the outcomes."""
    first = layouts[0]
    width = len(first.columns)
    outcomes = [[namer.expression(c.outcome) for c in layout.columns] for layout in layouts]
    alike = all(each == outcomes[0] for each in outcomes)
    # Beside titles, one outcome for all is left to the facts.
    heads = alike and not (any(first.titles) and len(set(outcomes[0])) == 1)
    defaults = outcomes[0] if heads else [""] * width
    titles = [title or default for title, default in zip(first.titles, defaults, strict=True)]
    rows: list[Sequence[Cell]] = [first.spans, [f"({i + 1})" for i in range(width)], titles]
    return [["", *row] for row in rows if any(row)], alike and not any(first.titles)


def _first_stage(columns: Sequence[TableColumn], own: range, style: _Style, namer: Namer) -> Rows:
    """Give the first stages under a heading. If it can name one treatment, the rows need not."""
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
        stages.append(
            column._replace(estimates=rows.rename(shortened), outcome=column.instrumented)
        )
    title = joined(filter(None, ["First stage", namer.expression(shared)]), ": ")
    return [_heading(title, len(own)), *style.rows(lines_of(stages, namer), stages, own)]


def _facts(columns: Sequence[TableColumn], lines: list[Line], namer: Namer) -> dict[str, list[str]]:
    """Give every known fact in its usual order, with its value in each column."""
    spelling: dict[object, str] = {}  # the first of a^b and b^a names both
    for name in (name for column in columns for name in column.facts):
        spelling.setdefault(_factors(name) if name.endswith(FIXED_EFFECTS) else name, name)
    names = list(spelling.values())
    effects = [name for name in names if name.endswith(FIXED_EFFECTS)]
    others = [name for name in names if name not in _LAST_FACTS]
    ordered = [*_FIRST_FACTS, *effects, *others, *_LAST_FACTS]
    known = {name: [column.facts.get(name, "") for column in columns] for name in ordered}
    for i, column in enumerate(columns):
        known["Outcome"][i] = namer.expression(column.outcome)
        estimands = dict.fromkeys(line.estimands[i] for line in lines if i in line.estimands)
        known["Estimand"][i] = joined(estimands, ", ")
        absorbed = [name for name in column.facts if name.endswith(FIXED_EFFECTS)]
        held = set(map(_factors, [*absorbed, *column.dummies]))
        for name in effects:
            known[name][i] = "Yes" if _factors(name) in held else "No" * column.names_effects
    return known


def _factors(effect: str) -> frozenset[str]:
    return frozenset(part.strip() for part in effect.removesuffix(FIXED_EFFECTS).split("^"))


def _shown_facts(known: dict[str, list[str]], facts: Strings, headed: bool) -> list[str]:
    if facts is None:
        return [name for name in known if any(known[name]) and not (headed and name == "Outcome")]
    shown = []
    for name in as_list(facts, "facts"):
        if name not in known and name != "Fixed effects":
            raise RieszError(f"facts names {name!r}, which no result has. {suggest(name, known)}")
        shown += [name] if name in known else [n for n in known if n.endswith(FIXED_EFFECTS)]
    return shown


def _fact_row(name: str, values: list[str], namer: Namer) -> list[Cell]:
    label = namer.labels.get(name, name)
    if name.endswith(FIXED_EFFECTS) and name not in namer.labels:
        factors = map(namer.expression, name.removesuffix(FIXED_EFFECTS).split("^"))
        label = joined([joined(factors, " × "), FIXED_EFFECTS])
    return [label, *(Number(value) if _NUMBER.fullmatch(value) else value for value in values)]


def _extra_row(name: str, values: Any, n_columns: int) -> list[Cell]:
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
        return Number(numbers.format_column([float(value)])[0])
    return "" if value is None else str(value)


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
