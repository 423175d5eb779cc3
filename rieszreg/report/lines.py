"""Which rows of which results share a line, and which lines are shown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rieszreg.exceptions import RieszError, suggest
from rieszreg.report.interop import TableColumn
from rieszreg.report.names import Namer, RowName

Strings = str | Sequence[str] | None

# The "[T.b]" of "g[T.b]", but not of the product "g[T.b]:h[T.c]".
_LEVEL = r"\[(?!.*\]:).*\]"


@dataclass
class Line:
    """A line shows at most one row of each result."""

    label: str
    rows: dict[int, str] = field(default_factory=dict)  # the row's name, by the result's position
    aliases: list[str] = field(default_factory=list)  # what keep=, drop= and order= may call it
    estimands: dict[int, str] = field(default_factory=dict)  # where the label does not say them


def lines_of(columns: Sequence[TableColumn], namer: Namer) -> list[Line]:
    """Put rows with one label on one line, in the order in which they first occur."""
    named = [namer.rows(list(column.estimates.index), column.phrases) for column in columns]
    shared = _shared_treatments(named, namer)
    lines: dict[str, Line] = {}
    for position, (column, rows) in enumerate(zip(columns, named, strict=True)):
        for name, row in zip(column.estimates.index, rows, strict=True):
            treatment = row.phrase.treatment if row.phrase else ""
            variable = namer.expression(treatment)
            merged = _comparable(row) and variable in shared
            label = row._replace(head=variable).label if merged else row.label
            line = lines.setdefault(label, Line(label))
            if position in line.rows:
                raise RieszError(
                    f"The rows {line.rows[position]!r} and {name!r} of result {position + 1} would "
                    f"share the line {label!r}. Give them different labels."
                )
            line.rows[position] = name
            line.aliases += filter(None, [name, label, row.label, row.head, treatment, variable])
            if row.phrase and merged:
                line.estimands[position] = row.phrase.estimand
    return list(lines.values())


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
    heads: dict[str, list[set[str]]] = {}
    for position, rows in enumerate(named):
        for row in rows:
            treatment = namer.expression(_comparable(row))
            # Beside its interactions, a coefficient is not the effect either.
            for variable in [treatment] if treatment else row.head.split(" × "):
                heads.setdefault(variable, [set() for _ in named])[position].add(row.head)
    return {
        variable
        for variable, each in heads.items()
        if len(set().union(*each)) > 1 and max(map(len, each)) == 1
    }


def chosen(lines: list[Line], keep: Strings, drop: Strings, order: Strings) -> list[Line]:
    """Apply keep=, drop= and order=."""
    kept = range(len(lines)) if keep is None else _matching(keep, lines, "keep")
    dropped = _matching(drop, lines, "drop")
    ordered = dict.fromkeys([*_matching(order, lines, "order"), *kept])
    left = [lines[i] for i in ordered if i in kept and i not in dropped]
    if not left:
        raise RieszError(
            f"No row is left after keep={keep!r} and drop={drop!r}. Keep at least one."
        )
    return left


def _matching(patterns: Strings, lines: list[Line], argument: str) -> list[int]:
    found = []
    for pattern in as_list(patterns, argument):
        own = [i for i, line in enumerate(lines) if pattern in line.aliases]
        if not own:
            # Only * is special, since names are full of brackets. A term stands for its levels.
            wildcard = ".*".join(map(re.escape, pattern.split("*")))
            matches = re.compile(f"{wildcard}(?:{_LEVEL})?").fullmatch
            own = [i for i, line in enumerate(lines) if any(map(matches, line.aliases))]
        if not own:
            known = dict.fromkeys(name for line in lines for name in line.aliases)
            raise RieszError(
                f"{argument} names {pattern!r}, which matches no row. {suggest(pattern, known)}"
            )
        found += own
    return found


def as_list(names: Strings, argument: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise RieszError(f"{argument} is {names!r}. Pass a string or a list of strings.")
    return [str(name) for name in names]
