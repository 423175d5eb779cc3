"""Which rows a table shows, under which names, and in which order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from rieszreg.exceptions import RieszError, suggest
from rieszreg.report.fits import Fit

Names = str | Sequence[str] | None

# The "[T.b]" of "g[T.b]", but not of the product "g[T.b]:h[T.c]".
_LEVEL = r"\[(?!.*\]:).*\]"


def as_list(names: Names, argument: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise RieszError(f"{argument} is {names!r}. Pass a string or a list of strings.")
    return [str(name) for name in names]


def choose_rows(
    fits: Sequence[Fit], labels: Mapping[str, str], keep: Names, drop: Names, order: Names
) -> dict[str, dict[int, int]]:
    """For each line of the table, the row that each fit puts on it, both by position."""
    aliases: dict[str, list[str]] = {}
    for fit in fits:
        for name in fit.estimates.index:
            line = labels.get(name, name)
            aliases.setdefault(line, [line]).append(name)

    kept = list(aliases) if keep is None else _matching(keep, aliases, "keep")
    dropped = _matching(drop, aliases, "drop")
    ordered = dict.fromkeys([*_matching(order, aliases, "order"), *kept])
    lines: dict[str, dict[int, int]] = {
        line: {} for line in ordered if line in kept and line not in dropped
    }
    if not lines:
        raise RieszError(
            f"No row is left after keep={keep!r} and drop={drop!r}. Keep at least one."
        )

    for column, fit in enumerate(fits):
        names = fit.estimates.index
        for row, name in enumerate(names):
            line = labels.get(name, name)
            if line in lines and (first := lines[line].setdefault(column, row)) != row:
                raise RieszError(
                    f"The rows {names[first]!r} and {name!r} of result {column + 1} would share "
                    f"the line {line!r}. Give them different labels."
                )
    return lines


def _matching(patterns: Names, aliases: Mapping[str, list[str]], argument: str) -> list[str]:
    found = []
    for pattern in as_list(patterns, argument):
        lines = [line for line, names in aliases.items() if pattern in names]
        if not lines:
            # Only * is special, since names are full of brackets. A term stands for its levels.
            wildcard = ".*".join(map(re.escape, pattern.split("*")))
            matches = re.compile(f"{wildcard}(?:{_LEVEL})?").fullmatch
            lines = [line for line, names in aliases.items() if any(map(matches, names))]
        if not lines:
            known = [name for names in aliases.values() for name in names]
            raise RieszError(
                f"{argument} names {pattern!r}, which matches no row. {suggest(pattern, known)}"
            )
        found += lines
    return found
