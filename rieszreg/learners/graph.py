"""An estimand's nuisances under their names, and what follows from the graph that they form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property

from rieszreg.learners.nuisances import (
    Derived,
    Functional,
    Given,
    Nuisance,
    PerRow,
    Regression,
    Representer,
)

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
                nuisance = _deriving(nuisance, replace(nuisance.derived, parents=parents))
            return change(nuisance)

        return Nuisances(**{name: changed(nuisance) for name, nuisance in self.items()})

    def weighted(self, extra: PerRow, column: str) -> Nuisances:
        """Multiply each outermost functional by a weight that reads one column."""

        def change(each: Nuisance) -> Nuisance:
            if isinstance(each, Regression) or each.derived is not None:
                return each
            return replace(each, functional=each.functional.weighted(extra, column))

        return self.mapped(change)


def _deriving(nuisance: Nuisance, derived: Derived) -> Nuisance:
    if isinstance(nuisance, Regression):
        return replace(nuisance, target=derived)
    return replace(nuisance, derived=derived)


def wanted_by(graphs: Iterable[Nuisances]) -> Wanted:
    """List each nuisance once. A stage's functionals are applied to its regressions."""
    wanted: dict[Nuisance, list[Functional]] = {}
    for graph in graphs:
        for nuisance in graph.every:
            applied = wanted.setdefault(nuisance, [])
            if isinstance(nuisance, Regression):
                applied += [f for f in graph.stages[nuisance.given] if f not in applied]
    return wanted
