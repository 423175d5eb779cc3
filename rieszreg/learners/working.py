"""A fold's lasso on a growing working set, for dictionaries that are wide beside the rows.

A whole row of G then costs a pass over the data, and few of its entries matter. So G is formed
only among the columns near their bounds, and one pass checks all others for every fold at once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from rieszreg.learners.grams import TrainingGram
from rieszreg.solvers import LassoProgram, Unbounded

_NEAR = 0.9  # a column that is this close to its bound is likely to reach it
_AT = 1 - 1e-6  # ties count, so that they are broken as in the whole problem
_BATCH = 100  # the set grows by at most this many columns more than are selected


class WorkingLasso:
    """It takes and gives arrays over (dictionary,). `slack` is M − Gt at the last solution."""

    def __init__(self, gram: TrainingGram, moments: np.ndarray) -> None:
        self._source, self._moments = gram, moments
        self._columns, self._held = np.empty(0, np.intp), np.zeros(len(moments), bool)
        self._roots: list[np.ndarray] = []  # one matrix for each time that the set grew
        self._gram = np.empty((0, 0))
        self._program = LassoProgram(self._gram, np.empty(0))
        self._last = np.zeros(len(moments))
        self.slack = np.zeros(len(moments))

    def solve(self, bounds: np.ndarray, most: float = np.inf) -> np.ndarray:
        """Minimize over the working set. This is the whole minimum if `is_optimal` says so."""
        if not (self.is_optimal(bounds) and self._held[bounds == 0].all()):
            near = np.flatnonzero(self._outside(bounds, _NEAR) & (bounds > 0))
            order = np.argsort(bounds[near] / np.abs(self.slack[near]))
            free = np.flatnonzero((bounds == 0) & ~self._held)
            self._admit(np.append(free, near[order[: _BATCH + np.count_nonzero(self._last)]]))
        self._last = self._spread(partial(self._program.solve, most=most), bounds)
        return self._last

    def refit(self, support: np.ndarray) -> np.ndarray:
        self._admit(np.flatnonzero(support & ~self._held))
        return self._spread(self._program.refit, support)

    def is_optimal(self, bounds: np.ndarray) -> bool:
        return not self._outside(bounds, _AT).any()

    def _outside(self, bounds: np.ndarray, share: float) -> np.ndarray:
        return (np.abs(self.slack) > share * bounds) & ~self._held

    def _admit(self, columns: np.ndarray) -> None:
        if len(columns):
            new, count = self._source.roots(columns), len(self._columns)
            self._roots.append(new)
            border = np.hstack([new @ roots.T for roots in self._roots])
            gram = np.empty((count + len(columns),) * 2)
            gram[:count, :count], gram[count:], gram[:, count:] = self._gram, border, border.T
            self._gram = gram
            self._columns, self._held[columns] = np.append(self._columns, columns), True
            moments, start = self._moments[self._columns], self._last[self._columns]
            self._program = LassoProgram(gram, moments, start)

    def _spread(self, solver: Callable[[np.ndarray], np.ndarray], given: np.ndarray) -> np.ndarray:
        whole = np.zeros(len(given))
        try:
            if len(self._columns):
                whole[self._columns] = solver(given[self._columns])
        except Unbounded as proof:
            whole[self._columns] = proof.direction
            raise Unbounded(whole) from None
        return whole
