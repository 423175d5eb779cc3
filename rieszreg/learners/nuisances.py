"""The two kinds of function that are learned: a regression, and a functional's representer.

Either may depend on other fits through a `Derived` column, so nuisances form a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.formula.expression import Expression
from rieszreg.solvers.glm import Link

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
# Each nuisance, with the functionals to apply to it.
Wanted = Mapping[Nuisance, list[Functional]]


def parents_of(nuisance: Nuisance) -> list[Nuisance]:
    return [] if nuisance.derived is None else [parent for parent, _ in nuisance.derived.parents]


class Nuisances(Mapping[str, Nuisance]):
    """It maps names to nuisances. A parent that has no name is learned all the same."""

    def __init__(self, **named: Nuisance) -> None:
        self._named = named

    def __getitem__(self, name: str) -> Nuisance:
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __or__(self, more: Mapping[str, Nuisance]) -> Nuisances:
        return Nuisances(**{**self._named, **more})

    @cached_property
    def every(self) -> list[Nuisance]:
        """It lists the estimand's own two nuisances, the other named ones, and their ancestors."""
        own = [self[name] for name in ("representer", "regression") if name in self]
        found = list(dict.fromkeys([*own, *self.values()]))
        for nuisance in found:
            found += [each for each in dict.fromkeys(parents_of(nuisance)) if each not in found]
        return found

    @cached_property
    def stages(self) -> dict[Given, list[Functional]]:
        """It gives the functionals under each conditioning set. The first is the estimand's own."""
        stages: dict[Given, list[Functional]] = {each.given: [] for each in self.every}
        for each in self.every:
            stages[each.given] += [each.functional] if isinstance(each, Representer) else each.at
            for parent, functional in each.derived.parents if each.derived else ():
                stages[parent.given] += [functional] * bool(functional.moves)
        return {given: list(dict.fromkeys(own)) for given, own in stages.items()}

    @property
    def functionals(self) -> list[Functional]:
        return [functional for own in self.stages.values() for functional in own]

    @cached_property
    def moves(self) -> list[str]:
        return list(dict.fromkeys(name for f in self.functionals for name in f.moves))

    def treatments(self, given: Given) -> list[str]:
        """Name the columns that a stage moves, and any of earlier stages that it does not list."""
        earlier = [f for g, own in self.stages.items() if {*g.terms} <= {*given.terms} for f in own]
        listed = {name for term in given.terms for name in term.variables}
        inherited = [name for f in earlier for name in f.moves if name not in listed]
        return list(dict.fromkeys([*(n for f in self.stages[given] for n in f.moves), *inherited]))

    @property
    def is_staged(self) -> bool:
        """It tells whether any fit rests on another, or a representer has rows of its own."""
        on_rows = (isinstance(each, Representer) and each.given.rows for each in self.every)
        return len(self.stages) > 1 or any(map(parents_of, self.every)) or any(on_rows)

    def targets(self, given: Given) -> list[str]:
        """Name the columns that a stage regresses, or that its derived targets go back to."""
        found, own = [], [n for n in self.every if isinstance(n, Regression) and n.given == given]
        for each in own:
            if isinstance(each.target, str):
                found.append(each.target)
            own += [n for n in parents_of(each) if isinstance(n, Regression) and n not in own]
        return list(dict.fromkeys(found))

    def mapped(self, change: Callable[[Nuisance], Nuisance]) -> Nuisances:
        """Change each nuisance, also where it is the parent of another."""

        @cache
        def changed(nuisance: Nuisance) -> Nuisance:
            if nuisance.derived is not None:
                parents = tuple((changed(each), f) for each, f in nuisance.derived.parents)
                derived = replace(nuisance.derived, parents=parents)
                if isinstance(nuisance, Regression):
                    return change(replace(nuisance, target=derived))
                return change(replace(nuisance, derived=derived))
            return change(nuisance)

        return Nuisances(**{name: changed(nuisance) for name, nuisance in self.items()})

    def weighted(self, extra: PerRow, column: str) -> Nuisances:
        """Multiply each outermost functional by a weight that reads one column."""

        def change(each: Nuisance) -> Nuisance:
            if isinstance(each, Regression) or each.derived is not None:
                return each
            return replace(each, functional=each.functional.weighted(extra, column))

        return self.mapped(change)


def wanted_by(graphs: Iterable[Nuisances]) -> Wanted:
    """List each nuisance once. A stage's functionals are applied to its regressions."""
    wanted: dict[Nuisance, list[Functional]] = {}
    for graph in graphs:
        for nuisance in graph.every:
            applied = wanted.setdefault(nuisance, [])
            if isinstance(nuisance, Regression):
                applied += [f for f in graph.stages[nuisance.given] if f not in applied]
    return wanted
