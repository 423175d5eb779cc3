"""Notes that speak to the analyst in a summary, and to a paper's reader under a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class VariableName(str):
    """A variable's name in a note, which a table relabels."""


class Advice(str):
    """What only the analyst needs, such as what to do next. A table leaves it out."""


class Joint(str):
    """A note on several rows together, which a table of one row leaves out."""


class Note(str):
    """A note's whole text, which remembers its pieces."""

    pieces: Sequence[str]

    @classmethod
    def of(cls, *pieces: str) -> Note:
        note = cls("".join(pieces))
        note.pieces = [each for piece in pieces for each in pieces_of(piece)]
        return note


def pieces_of(note: str) -> Sequence[str]:
    return note.pieces if isinstance(note, Note) else [note]


def separated(parts: Iterable[str], separator: str) -> Note:
    """Join some notes or names, as `str.join` does."""
    return Note.of(*[piece for part in parts for piece in (separator, part)][1:])
