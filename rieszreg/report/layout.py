"""From the results that a user passes to a table's columns, and the lines that run across them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from string import ascii_uppercase
from typing import Any

import pandas as pd

from rieszreg.exceptions import RieszError, suggest
from rieszreg.report.interop import TableColumn, read_columns
from rieszreg.report.names import Namer, RowName
from rieszreg.report.tabular import Span

Strings = str | Sequence[str] | None

# The "[T.b]" of "g[T.b]", but not of the product "g[T.b]:h[T.c]".
_LEVEL = r"\[(?!.*\]:).*\]"


def columns_of(results: Any, titles: Strings, alpha: float) -> list[TableColumn]:
    """Read results, in which a title spans a list, a dict or the outcomes of one result."""
    entries, given = _titled(results), as_list(titles, "titles")
    if len(given) == len(entries):
        entries = [(title, entry) for title, (_, entry) in zip(given, entries, strict=True)]
    columns = []
    positions = count(1)
    for title, entry in entries:
        span = Span(title) if title else ""
        own = []
        for subtitle, result in _titled(entry):
            for column in read_columns(result, next(positions), alpha):
                own.append(column._replace(title=subtitle, span=span))
        is_alone = len(own) == 1 and not own[0].title
        columns += [own[0]._replace(title=title, span="")] if is_alone else own
    if len(given) in (0, len(entries)):
        return columns
    if len(given) != len(columns):
        raise RieszError(
            f"titles has {len(given)} entries for {len(columns)} results: {given!r}. "
            "Give one for each."
        )
    return [column._replace(title=title) for column, title in zip(columns, given, strict=True)]


def columns_of_panels(results: Any, titles: Strings, alpha: float) -> list[TableColumn]:
    """Read each entry of a dict as a panel, and give their columns in turn."""
    if not isinstance(results, Mapping) or not 0 < len(results) <= len(ascii_uppercase):
        raise RieszError(
            f"panels=True needs a dict of 1 to {len(ascii_uppercase)} titles, each with its "
            "results, as in {'Men': [a, b], 'Women': [c, d]}."
        )
    panels = {str(name): columns_of(own, titles, alpha) for name, own in results.items()}
    first = next(iter(panels))
    for name in panels:
        own, expected = ([(c.title, str(c.span)) for c in panels[key]] for key in (name, first))
        if own != expected:
            raise RieszError(
                f"The panel {name!r} has the columns {[title for title, _ in own]!r}, but "
                f"{first!r} has {[title for title, _ in expected]!r}. Give each as many results, "
                "under the same titles."
            )
    return [column for columns in panels.values() for column in columns]


def _titled(results: Any) -> list[tuple[str, Any]]:
    if isinstance(results, Mapping):
        entries = [(str(title), result) for title, result in results.items()]
    elif isinstance(results, Iterable) and not isinstance(results, str | pd.DataFrame):
        entries = [("", result) for result in results]
    else:
        entries = [("", results)]
    if not entries:
        raise RieszError(f"results is empty: {results!r}. Pass at least one fitted result.")
    return entries


@dataclass
class Line:
    """A line shows at most one row of each column's estimates, whose `Index` is its name."""

    label: str
    rows: dict[int, Any] = field(default_factory=dict)  # by the column's position
    aliases: list[str] = field(default_factory=list)  # what keep=, drop= and order= may call it
    estimands: dict[int, str] = field(default_factory=dict)  # where the label does not say them


class TableLayout:
    """Columns fill panels of one `width`. Rows with one label share a line, in order of arrival."""

    def __init__(self, columns: list[TableColumn], namer: Namer, panels: int = 1) -> None:
        self.columns, self.namer = columns, namer
        self.width = len(columns) // panels
        self.outcomes = [namer.expression(column.outcome) for column in columns]
        first = self.outcomes[: self.width]
        self.common_outcomes = first if first * panels == self.outcomes else []  # to every panel
        named = [namer.rows(list(column.estimates.index), column.phrases) for column in columns]
        shared = _shared_treatments(named, namer)
        lines: dict[str, Line] = {}
        for position, column in enumerate(columns):
            for row, name in zip(column.estimates.itertuples(), named[position], strict=True):
                treatment = name.phrase.treatment if name.phrase else ""
                variable = namer.expression(treatment)
                merged = _comparable(name) and variable in shared
                label = name._replace(head=variable).label if merged else name.label
                line = lines.setdefault(label, Line(label))
                if position in line.rows:
                    raise RieszError(
                        f"The rows {line.rows[position].Index!r} and {row.Index!r} of result "
                        f"{position + 1} would share the line {label!r}. "
                        "Give them different labels."
                    )
                line.rows[position] = row
                aliases = [row.Index, label, name.label, name.head, treatment, variable]
                line.aliases += filter(None, aliases)
                if name.phrase and merged:
                    line.estimands[position] = name.phrase.estimand
        self.lines = list(lines.values())

    def shown(self, position: int) -> dict[str, Any]:
        """Give the rows that a column shows, under the labels of their lines."""
        return {line.label: line.rows[position] for line in self.lines if position in line.rows}

    def choose(self, keep: Strings, drop: Strings, order: Strings) -> None:
        """Apply keep=, drop= and order= to the lines."""
        kept = range(len(self.lines)) if keep is None else self._matching(keep, "keep")
        dropped = self._matching(drop, "drop")
        ordered = dict.fromkeys([*self._matching(order, "order"), *kept])
        self.lines = [self.lines[i] for i in ordered if i in kept and i not in dropped]
        if not self.lines:
            raise RieszError(
                f"No row is left after keep={keep!r} and drop={drop!r}. Keep at least one."
            )

    def _matching(self, patterns: Strings, argument: str) -> list[int]:
        found, aliases = [], [line.aliases for line in self.lines]
        for pattern in as_list(patterns, argument):
            own = [i for i, names in enumerate(aliases) if pattern in names]
            if not own:
                # Only * is special, since names are full of brackets. A term stands for its levels.
                wildcard = ".*".join(map(re.escape, pattern.split("*")))
                matches = re.compile(f"{wildcard}(?:{_LEVEL})?").fullmatch
                own = [i for i, names in enumerate(aliases) if any(map(matches, names))]
            if not own:
                hint = suggest(pattern, dict.fromkeys(name for names in aliases for name in names))
                raise RieszError(f"{argument} names {pattern!r}, which matches no row. {hint}")
            found += own
        return found


def _comparable(row: RowName) -> str:
    """Give the treatment of a row whose label adds only the kind of estimand, if any."""
    if row.phrase is None:
        return ""
    given = set(row.phrase.arguments)
    # With no units or groups, d marks a group, whose coefficient in a regression is no effect.
    marks_a_group = "time" in given and given.isdisjoint({"unit", "group"})
    return "" if marks_a_group or given & {"tilt", "cutoff", "scale"} else row.phrase.treatment


def _shared_treatments(named: Sequence[Sequence[RowName]], namer: Namer) -> set[str]:
    """Find each treatment that results estimate in different ways, and none in more than one.

    Its line is named for the treatment, so that an ATE stands beside a coefficient of OLS.
    """
    heads: dict[str, list[set[str]]] = defaultdict(lambda: [set() for _ in named])
    for position, rows in enumerate(named):
        for row in rows:
            treatment = namer.expression(_comparable(row))
            # Beside its interactions, a coefficient is not the effect either.
            for variable in [treatment] if treatment else row.head.split(" × "):
                heads[variable][position].add(row.head)
    single = [variable for variable, each in heads.items() if max(map(len, each)) == 1]
    return {variable for variable in single if len(set.union(*heads[variable])) > 1}


def as_list(names: Strings, argument: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise RieszError(f"{argument} is {names!r}. Pass a string or a list of strings.")
    return [str(name) for name in names]
