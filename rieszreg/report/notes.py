"""The notes below a table: how its errors were computed, and each result's cautions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase

from rieszreg.inference.notes import Advice, Joint, VariableName, pieces_of
from rieszreg.report.escape import joined, listed
from rieszreg.report.layout import TableLayout
from rieszreg.report.names import any_of
from rieszreg.report.numbers import format_level


def errors_note(layout: TableLayout, intervals: bool, alpha: float) -> str:
    """Explain what stands below the estimates."""
    kinds = []
    for column in layout.columns:
        variables = listed(map(layout.namer.expression, column.clusters), " and ")
        kinds.append([listed([column.errors, variables], " by ")])
    places = _places(kinds, layout.width)
    parts = listed((listed([kind, places[kind]], " in ") for kind in places if kind), "; ")
    start, lead = "Standard errors in parentheses", ", " if len(places) == 1 else ": "
    if intervals:
        start = f"{format_level(alpha)} confidence intervals in brackets"
        lead = ". Standard errors are "
    return joined([listed([start, parts], lead), "."])


def caution_notes(layout: TableLayout) -> list[str]:
    """Give each caution once, after the columns that it concerns."""
    places = _places([_cautions(layout, i) for i in range(len(layout.columns))], layout.width)
    # Those on the whole table come first, and the rest keep the order of the columns.
    ordered = sorted(places.items(), key=lambda item: item[1] != "")
    return [listed([place[:1].upper() + place[1:], caution], ": ") for caution, place in ordered]


def _cautions(layout: TableLayout, position: int) -> Iterator[str]:
    """Give the cautions on the rows that a column shows, in a reader's words."""
    column, namer = layout.columns[position], layout.namer
    shown = {row.Index for row in layout.shown(position).values()}
    ours = [name for name in shown if any(call in name for call in column.phrases)]
    labels = {name: namer.row(name, column.phrases).label for name in [*column.phrases, *ours]}
    functionals = {call.partition("(")[0] for call in column.phrases}
    for caution in column.cautions:
        pieces = [piece for piece in pieces_of(caution) if not isinstance(piece, Advice)]
        if not pieces or not _is_about(caution, shown, list(column.estimates.index)):
            continue
        subject, _, rest = pieces[0].partition(" ")
        if subject in functionals and not isinstance(pieces[0], VariableName):
            pieces[0] = f"The estimator {rest}"
        yield joined(
            namer.expression(piece) if isinstance(piece, VariableName) else _reworded(piece, labels)
            for piece in pieces
        )


def _is_about(note: str, shown: set[str], rows: list[str]) -> bool:
    """Tell whether a note concerns the rows that a column shows, of all its `rows`."""
    if isinstance(note, Joint):
        return len(shown) > 1 or len(shown) == len(rows)
    held = [row for row in rows if row in note]
    named = [row for row in held if re.search(rf"(?<!\w){re.escape(row)}(?![\w\[])", note)]
    return not named or not shown.isdisjoint(named)


def _reworded(text: str, labels: dict[str, str]) -> str:
    """Put the rows' labels in place of their names, and minus signs in place of hyphens."""
    if not labels:
        return text
    pieces = re.split(f"({any_of(labels)})", text)
    pieces[::2] = [re.sub(r"(?<=[ (])-(?=\d)", "−", piece) for piece in pieces[::2]]
    pieces[1::2] = [labels[piece] for piece in pieces[1::2]]
    return joined(pieces)


def _places(texts: Sequence[Iterable[str]], width: int) -> dict[str, str]:
    """Given each column's texts, name the columns that share each text, or give "" for all."""
    columns: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for position, own in enumerate(texts):
        panel, number = divmod(position, width)
        for text in dict.fromkeys(own):
            columns[text][f"panel {ascii_uppercase[panel]}"].append(f"({number + 1})")
    places = {}
    for text, panels in columns.items():
        parts = [_enumerated(own) if len(own) < width else "" for own in panels.values()]
        is_alike_in_all = len(panels) * width == len(texts) and len(set(parts)) == 1
        by_panel = [listed(pair, " ") for pair in zip(panels, parts, strict=True)]
        places[text] = parts[0] if is_alike_in_all else _enumerated(by_panel)
    return places


def _enumerated(items: list[str]) -> str:
    return listed([", ".join(items[:-1]), items[-1]], " and ")
