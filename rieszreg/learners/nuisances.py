"""The two kinds of function that are learned: a regression, and a functional's representer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rieszreg.data.columns import Rows

Changes = Mapping[str, Any]
PerRow = Callable[[Rows], np.ndarray]


class Piece(NamedTuple):
    """coefficient × f(the row with these columns changed). Each is a scalar or a value a row."""

    coefficient: Any
    changes: Changes


@dataclass(frozen=True, eq=False)
class Functional:
    """m(W, f) = weight × the sum of the pieces + direct × Y.

    Any linear functional that treats each row alone has this form.
    """

    form: Callable[[Rows], list[Piece]]
    moves: tuple[str, ...] = ()  # the columns that the pieces change
    reads: tuple[str, ...] = ()  # other columns that the callables need
    weight: PerRow | None = None
    direct: PerRow | None = None
    scales: Mapping[str, str] = field(default_factory=dict)  # column → expression to expand in
    traced: bool = False  # whether to keep the regression at each piece while it is scored
    # If so, `direct` is m's representer on the fixed effects, and multiplies Y − f. They cancel.
    stratifies: bool = False

    @classmethod
    def of(cls, *pieces: Piece, weight: PerRow | None = None) -> Functional:
        """Make a functional whose pieces are the same on every row."""
        moves = dict.fromkeys(name for piece in pieces for name in piece.changes)
        return cls(lambda rows: list(pieces), tuple(moves), weight=weight)

    @property
    def columns(self) -> list[str]:
        return [*self.moves, *self.reads]

    def pieces(self, rows: Rows) -> list[Piece]:
        """Give the pieces on these rows, with the weight multiplied in."""
        pieces = self.form(rows)
        if self.weight is not None:
            weight = self.weight(rows)
            pieces = [Piece(weight * piece.coefficient, piece.changes) for piece in pieces]
        if self.stratifies and self.direct is not None:
            return [*pieces, Piece(-self.direct(rows), {})]
        return pieces

    def weighted(self, extra: PerRow, column: str) -> Functional:
        """Multiply the weight by `extra`, which reads `column`."""
        own = self.weight
        weight = extra if own is None else lambda rows: own(rows) * extra(rows)
        return replace(self, weight=weight, reads=(*self.reads, column))


@dataclass(frozen=True)
class Regression:
    """γ(x) = E[outcome | X = x]. Equal nuisances of one study are learned once."""

    outcome: str


@dataclass(frozen=True)
class Representer:
    """The α with E[m(W, f)] = E[α(X) f(X)] for every f. It serves every outcome."""

    functional: Functional


Nuisance = Regression | Representer
