"""The notes below a table: how its errors were computed, and each result's cautions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from rieszreg.inference.notes import Advice, Joint, VariableName, pieces_of
from rieszreg.report.escape import joined
from rieszreg.report.interop import TableColumn
from rieszreg.report.lines import Line
from rieszreg.report.names import Namer
from rieszreg.report.numbers import format_level


def legend(
    columns: Sequence[TableColumn],
    width: int,
    namer: Namer,
    cutoffs: Sequence[float],
    alpha: float | None,
) -> list[str]:
    """Explain what stands below the estimates, which is an interval if `alpha` is given."""
    kinds: dict[str, list[int]] = {}
    for position, column in enumerate(columns):
        variables = joined(map(namer.expression, column.clusters), " and ")
        kind = joined(filter(None, [column.errors, variables]), " by ")
        kinds.setdefault(kind, []).append(position)
    parts = [
        joined(filter(None, [kind, _places(positions, len(columns), width)]), " in ")
        for kind, positions in kinds.items()
        if kind
    ]
    start, lead = "Standard errors in parentheses", ", " if len(kinds) == 1 else ": "
    if alpha is not None:
        start = f"{format_level(alpha)} confidence intervals in brackets"
        lead = ". Standard errors are "
    first = joined([start, lead if parts else "", joined(parts, "; "), "."])
    levels = [f"{'*' * count} p < {cutoff:g}" for count, cutoff in enumerate(cutoffs, start=1)]
    return [first, ", ".join(levels)] if levels else [first]


def caution_notes(
    columns: Sequence[TableColumn], width: int, lines: list[Line], namer: Namer
) -> list[str]:
    """Give each caution once, in a reader's words, after the columns that it concerns."""
    concerned: dict[str, list[int]] = {}
    for position, column in enumerate(columns):
        names = {call: namer.row(call, column.phrases).label for call in column.phrases}
        for line in lines:
            name = line.rows.get(position, "")
            if any(call in name for call in column.phrases):
                names[name] = namer.row(name, column.phrases).label
        functionals = {call.partition("(")[0] for call in column.phrases}
        shown = {line.rows[position] for line in lines if position in line.rows}
        for caution in column.cautions:
            pieces = [piece for piece in pieces_of(caution) if not isinstance(piece, Advice)]
            if not pieces or not _is_about(caution, shown, list(column.estimates.index)):
                continue
            subject, _, rest = pieces[0].partition(" ")
            if subject in functionals and not isinstance(pieces[0], VariableName):
                pieces[0] = f"The estimator {rest}"
            worded = joined(
                namer.expression(piece)
                if isinstance(piece, VariableName)
                else _reworded(piece, names)
                for piece in pieces
            )
            concerned.setdefault(worded, []).append(position)
    notes = []
    # Those on the whole table come first, and the rest keep the order of the columns.
    for caution in sorted(concerned, key=lambda each: len(set(concerned[each])) < len(columns)):
        positions = concerned[caution]
        places = _places(positions, len(columns), width)
        notes.append(joined(filter(None, [places[:1].upper() + places[1:], caution]), ": "))
    return notes


def _is_about(note: str, shown: set[str], rows: list[str]) -> bool:
    """Tell whether a note concerns the rows that a column shows, of all its `rows`."""
    if isinstance(note, Joint):
        return len(shown) > 1 or len(shown) == len(rows)
    named = {
        row
        for row in rows
        if row in note and re.search(rf"(?<!\w){re.escape(row)}(?![\w\[])", note)
    }
    return not named or not shown.isdisjoint(named)


def _reworded(text: str, names: dict[str, str]) -> str:
    """Put the rows' labels in place of their names, and minus signs in place of hyphens."""
    if not names:
        return text
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", text)
    pieces[::2] = [re.sub(r"(?<=[ (])-(?=\d)", "−", piece) for piece in pieces[::2]]
    pieces[1::2] = [names[piece] for piece in pieces[1::2]]
    return joined(pieces)


def _places(positions: Iterable[int], count: int, width: int) -> str:
    """Name some of a table's `count` results, which fill panels of `width`, or "" for all."""
    own = sorted(set(positions))
    if len(own) == count:
        return ""
    panels = sorted({position // width for position in own})
    shown = [[f"({p % width + 1})" for p in own if p // width == panel] for panel in panels]
    if len(panels) * width == count and all(each == shown[0] for each in shown):
        return _listed(shown[0])
    places = [
        f"panel {ascii_uppercase[panel]}" + (f" {_listed(each)}" if len(each) < width else "")
        for panel, each in zip(panels, shown, strict=True)
    ]
    return _listed(places)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
