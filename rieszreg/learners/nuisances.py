"""The two kinds of function that are learned: a regression, and a functional's representer.

Either may depend on other fits through a `Derived` column, so nuisances form a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.formula.expression import Expression
from rieszreg.solvers.links import Link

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
    outside: tuple[Piece, ...] = ()  # what to average over any other frames, if not f itself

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


AS_OBSERVED = Functional.of(Piece(1.0, {}))


def partialling_out(amount: PerRow, column: str) -> Functional:
    """Give amount × (Y − f), whose representer is minus the amount's mean at given controls."""
    return Functional(lambda rows: [Piece(-amount(rows), {})], reads=(column,), direct=amount)


class Given(NamedTuple):
    """What a nuisance conditions on. Those that agree in it share a dictionary."""

    terms: tuple[Expression, ...] = ()  # controls beyond the formula's
    rows: str = ""  # a column that marks the rows to learn from, if not all


CONTROLS = Given()


@dataclass(frozen=True)
class Derived:
    """A column computed from other fits: `function(rows, *values)`, or else their sum.

    Each value is a functional of one parent. For the fit that holds a fold out, the parents are
    those that held out the same fold.
    """

    parents: tuple[tuple[Nuisance, Functional], ...]
    function: Callable[..., np.ndarray] | None = None
    reads: tuple[str, ...] = ()  # the columns that the function needs

    @classmethod
    def of(cls, parent: Nuisance, functional: Functional = AS_OBSERVED) -> Derived:
        return cls(((parent, functional),))


@dataclass(frozen=True)
class Regression:
    """γ(x) = E[target | X = x]. Equal nuisances of one study are learned once."""

    target: str | Derived
    given: Given = CONTROLS
    link: Link | None = None  # γ is its inverse of a sum over the dictionary
    at: tuple[Functional, ...] = ()  # to apply to it, beyond those of the representers beside it

    @property
    def derived(self) -> Derived | None:
        return self.target if isinstance(self.target, Derived) else None

    @property
    def column(self) -> str:
        assert isinstance(self.target, str)
        return self.target


@dataclass(frozen=True)
class Representer:
    """The α with E[m(W, f)] = E[α(X) f(X)] for every f. It serves every outcome.

    In a nested estimand, m is multiplied by `derived`, the representer of the stage before.
    With `given.rows`, m is averaged over all rows, and α is zero outside the marked ones.
    """

    functional: Functional
    given: Given = CONTROLS
    derived: Derived | None = None


Nuisance = Regression | Representer
