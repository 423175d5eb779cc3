"""The controls on the pilot rows, as the overlap checks look at them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property

import numpy as np
from scipy import sparse

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import numbers, take
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.learned import trending_units
from rieszreg.dictionary.matrices import observations
from rieszreg.exceptions import listing
from rieszreg.learners.folds import combine
from rieszreg.overlap.propensity import largest

_SUSPECTS = 3  # of each kind; a search along one costs a sort of the rows


class PilotControls:
    """The static columns are over (columns, n), on the n pilot rows at `positions`."""

    def __init__(self, study: Study, positions: np.ndarray) -> None:
        self.rows, self.static, self.n = study.pilot_rows, study.pilot.static, len(positions)
        if self.n < study.pilot.n:
            self.rows = take(self.rows, positions)
            self.static = observations(self.static, positions)
        self._basis = study.dictionary.static
        self.terms = self._basis.terms
        self._trending = trending_units(self._basis, study.effects)

    def without_trends(self) -> PilotControls:
        """Copy the controls, with zeros for the units' own lines. Those belong to the fixed
        effects: a law that stays in force always parts the arms along a unit's time."""
        if not self._trending:
            return self
        others, kept = copy(self), np.ones(self._basis.width)
        for term in self.terms:
            kept[self._basis.positions(term)] = self._trending.isdisjoint(term.variables)
        others.static = sparse.diags_array(kept, format="csc") @ self.static
        return others

    @cached_property
    def _straight(self) -> np.ndarray:
        """Each column's own position; for an added spline, that of the control that it bends."""
        basis = self._basis
        straight = np.arange(basis.width)
        for term in basis.terms:
            if term.factors[0].is_bend and basis.parents(term):
                for column in basis.positions(basis.parents(term)[0])[:1]:
                    straight[basis.positions(term)] = column
        return straight

    @cached_property
    def choices(self) -> np.ndarray:
        """For each column, how many numbers the search fitted to these rows to make it."""
        choices = np.zeros(self._basis.width, int)
        for term in self.terms:
            if term.is_learned:
                choices[self._basis.positions(term)] = term.factors[0].choices
        return choices

    def describe(self, column: int) -> str:
        name = self.name(column)
        return f"the term {name!r}" if self.choices[column] else f"the control {name!r}"

    def suspects(self, by_mean: Iterable, by_spread: Iterable) -> list[int]:
        """Find the few controls and found terms most related to any target, in either way."""
        found = []
        for related in (*by_mean, *by_spread):
            for kind in (self.choices == 0, self.choices > 0):
                ranked = dict.fromkeys(self._straight[largest(related * kind, 20)])
                found += list(ranked)[:_SUSPECTS]
        return list(dict.fromkeys(found))

    def levels(self) -> Iterator[tuple[Term, np.ndarray]]:
        """Yield each term made of factors alone, with every row's cell."""
        for term in self.terms:
            if term.has_levels and all(factor.levels is not None for factor in term.factors):
                yield term, combine([factor.codes(self.rows) for factor in term.factors], self.n)

    def stored(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each lone factor's columns by name, as they were stored."""
        for term in self.terms:
            factor = term.factors[0]
            if len(term.factors) > 1 or factor.is_bend or term.is_sparse or term.is_learned:
                continue
            if factor.column is not None:
                yield factor.label, numbers(self.rows[factor.column])
            else:
                yield from zip(factor.names(), factor.matrix(self.rows), strict=True)

    def name(self, column: int) -> str:
        """Within a group, its own slope on a control is that control."""
        for term in self.terms:
            if len(term.factors) > 1 and column in self._basis.positions(term):
                varying = [
                    f for f in term.factors if f.levels is None or np.ptp(f.codes(self.rows))
                ]
                if 0 < len(varying) < len(term.factors):
                    return ":".join(factor.label for factor in varying)
        return self._basis.names()[column]

    def combination(self, columns: np.ndarray, sizes: np.ndarray) -> str:
        """Describe an index, naming the controls with the largest terms first."""
        terms = {i: term for term in self._basis.terms for i in self._basis.positions(term)}
        ranked = [terms[i] for i in columns[np.argsort(-sizes)] if i in terms]
        names = dict.fromkeys(name for term in ranked for name in sorted(term.variables))
        return f"an index of the controls {listing(names, 4)}"
