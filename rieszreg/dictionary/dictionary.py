"""b(X) as products of two small bases: one that functionals move, and one that they leave alone.

Since m(W, t·s) = m(W, t)·s for a static column s, counterfactual rows never touch the wide part.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.factors import Factor, reads_of
from rieszreg.dictionary.matrices import Matrix, dense, stack, times
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import Terms
from rieszreg.limits import MAX_ARMS
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.glm import Link

MAX_PATTERNS = 2 * MAX_ARMS


@dataclass(frozen=True)
class Layout:
    """A layout states what a dictionary must hold, and how its rows are weighted and related."""

    terms: Terms
    intercept: bool
    expressions: Mapping[str, Expression]  # for each factor's text
    style: str
    limit: int
    arms: tuple[str, ...] = ()  # discrete treatments
    scales: Mapping[str, Expression] = field(default_factory=dict)  # continuous treatments
    groups: tuple[str, ...] = ()  # columns whose dummies join, unpenalized
    smooth: tuple[str, ...] = ()  # columns that join with a spline
    outcomes: tuple[str, ...] = ()
    weight: str | None = None
    clusters: Sequence[np.ndarray] = ()
    effects: FixedEffects | None = None
    training: np.ndarray | None = None  # the positions of the rows that train the fits, if not all
    link: Link | None = None  # of the first outcome, whose index is linear in the others
    confounded: bool = True  # whether the controls must account for the treatments too
    own_slopes: bool = False  # whether each arm needs its own slope in every listed control

    @cached_property
    def treatments(self) -> frozenset[str]:
        return frozenset([*self.arms, *self.scales])


class Segment(NamedTuple):
    """A segment is one moving column times some static ones."""

    moving: int
    static: slice | np.ndarray
    span: slice  # its place in the dictionary


@dataclass(frozen=True)
class Dictionary:
    """Column j of b(X) is moving column `pairs[j, 0]` times static column `pairs[j, 1]`."""

    moving: Basis
    static: Basis
    pairs: np.ndarray  # each column's (moving, static) positions, sorted
    free: np.ndarray  # the unpenalized columns
    arms: tuple[Factor, ...]  # the discrete treatments
    features: tuple[Term, ...]  # the terms that another learner is given
    description: str
    found: Mapping[str, frozenset[str]] = field(default_factory=dict)  # each term's variables
    far: tuple[str, ...] = ()  # the controls whose far values are fitted apart
    written: tuple[Term, ...] = ()  # the static terms that the formula lists
    # The ridge penalty that balances them, in rows. It is zero where least squares has rows enough.
    listed_precision: float = 0.0
    stratifying: tuple[Term, ...] = ()  # factors whose products with the arms count as listed
    surface: Term | None = None
    modified: float = 0.0  # the variance of an effect over the surface, as a share of its own

    @property
    def size(self) -> int:
        return len(self.pairs)

    @property
    def intercept(self) -> np.ndarray:
        return self.pairs.sum(axis=1) == 0

    def _holding(self, terms: Iterable[Term]) -> np.ndarray:
        """Mark the columns whose static part is in one of these terms."""
        marked = np.zeros(self.static.width, bool)
        for term in terms:
            marked[self.static.positions(term)] = True
        return marked[self.pairs[:, 1]]

    @cached_property
    def listed(self) -> np.ndarray:
        """It marks the formula's own terms, but for products of a control and a treatment."""
        moving, static = self.pairs.T
        listed = self._holding(self.written) & (moving == 0) | self._holding(self.stratifying)
        return listed | (static == 0) & (not self.moving.tidy)

    @cached_property
    def on_surface(self) -> np.ndarray:
        own = np.arange(0) if self.surface is None else self.static.own_positions(self.surface)
        return np.isin(self.pairs[:, 1], own)

    @cached_property
    def added(self) -> np.ndarray:
        """It marks the other penalized columns: bends, found terms and treatment products."""
        return ~(self.free | self.listed | self.on_surface)

    @cached_property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(self.moving.factors + self.static.factors))

    @cached_property
    def reads(self) -> list[str]:
        return list(reads_of(self.factors))

    @cached_property
    def moving_reads(self) -> list[str]:
        return sorted(reads_of(self.moving.factors))

    @cached_property
    def segments(self) -> list[Segment]:
        segments = []
        for moving in np.unique(self.pairs[:, 0]):
            start, stop = np.searchsorted(self.pairs[:, 0], [moving, moving + 1])
            static = self.pairs[start:stop, 1]
            leading = static[-1] == len(static) - 1
            chosen = slice(len(static)) if leading else static
            segments.append(Segment(moving, chosen, slice(start, stop)))
        return segments

    @cached_property
    def patterns(self) -> np.ndarray | None:
        """Give the moving columns over (moving, combinations of arms), if the arms decide them."""
        levels = {f.label: f.levels for f in self.arms if f.levels is not None}
        shape = [len(level) for level in levels.values()]
        count = prod(shape)
        if not self.arms or count > MAX_PATTERNS or not set(self.moving_reads) <= set(levels):
            return None
        grid = np.unravel_index(np.arange(count), shape)
        rows = {n: columns.clean(levels[n], n)[at] for n, at in zip(levels, grid, strict=True)}
        return dense(self.moving.matrix(rows, count))

    def arm_codes(self, rows: Rows) -> np.ndarray:
        """Number each row's combination of arms, in the order of `patterns`."""
        code = np.zeros(columns.length(rows), np.intp)
        for factor in self.arms:
            assert factor.levels is not None
            code = code * len(factor.levels) + factor.codes(rows)
        return code

    def freeing(self, terms: list[Term]) -> Dictionary:
        """Copy the dictionary, with these static terms unpenalized."""
        return replace(self, free=self.free | (self._holding(terms) & (self.pairs[:, 0] == 0)))

    def alone(self, terms: list[Term]) -> Dictionary:
        """Copy the dictionary, without these static terms' products with a treatment."""
        kept = ~self._holding(terms) | (self.pairs[:, 0] == 0)
        return replace(self, pairs=self.pairs[kept], free=self.free[kept])

    def narrowed(self, used: np.ndarray) -> tuple[Dictionary, np.ndarray]:
        """Copy the dictionary without the dense static columns that no used column holds.

        The second result marks the columns that are left.
        """
        moving, static = self.pairs.T
        needed = np.arange(self.static.width) >= self.static.dense_width
        needed[0] = needed[static[used]] = True
        left = needed[static]
        pairs = np.column_stack([moving, np.cumsum(needed)[static] - 1])[left]
        basis = self.static.narrowed(needed[: self.static.dense_width])
        return replace(self, static=basis, pairs=pairs, free=self.free[left]), left

    def names(self) -> list[str]:
        moving, static = self.moving.names(), self.static.names()
        return [
            ":".join(name for name in (moving[a], static[j]) if name != "1") or "Intercept"
            for a, j in self.pairs
        ]

    def moved(self, rows: Rows, changes: Mapping[str, Any]) -> np.ndarray:
        """Give the moving columns on changed rows: (moving, n), or (moving, 1) if all agree."""
        names = self.moving_reads
        n = 1 if all(np.isscalar(changes.get(name)) for name in names) else columns.length(rows)
        try:
            return dense(self.moving.matrix(counterfactual(rows, changes, names, n), n))
        except DataError as error:
            raise DataError(f"On counterfactual rows: {error}") if changes else error from None

    def product(self, moving: np.ndarray, static: Matrix) -> Matrix:
        """Multiply the two bases into b(X), over (dictionary, rows)."""
        if self.moving.width == 1 and self.size == self.static.width:
            return static
        return stack([times(static[part.static], moving[part.moving]) for part in self.segments])

    def select(self, grid: np.ndarray) -> np.ndarray:
        """Reduce an array over (..., moving, static) to one over (..., dictionary)."""
        return grid[..., self.pairs[:, 0], self.pairs[:, 1]]

    def slopes(self, coefficients: np.ndarray, static: Matrix, rest: Matrix = None) -> np.ndarray:
        """Give each row's coefficients on the moving columns, over (..., moving, rows).

        The static columns come whole, or as the two parts of `Basis.parts`.
        """
        return _times_static(self.grid(coefficients), static, rest)

    def values(
        self, coefficients: np.ndarray, moving: np.ndarray, static: Matrix, rest: Matrix = None
    ) -> np.ndarray:
        """Give b(X)′t over (folds, rows), for coefficients t over (folds, dictionary)."""
        grid = self.grid(coefficients)
        # Of many arms, most have only a level, which needs no product with the static columns.
        varies = grid[:, :, 1:].any(axis=(0, 2))
        slopes = _times_static(grid[:, varies], static, rest)
        values = np.einsum("kan,an->kn", slopes, moving[varies])
        level = grid[:, :, 0].any(axis=0) & ~varies
        if level.any():
            values += grid[:, level, 0] @ moving[level]
        return values

    def grid(self, coefficients: np.ndarray) -> np.ndarray:
        """Spread an array over (..., dictionary) over (..., moving, static)."""
        grid = np.zeros((*coefficients.shape[:-1], self.moving.width, self.static.width))
        grid[..., self.pairs[:, 0], self.pairs[:, 1]] = coefficients
        return grid


class Grid:
    """Which products of a moving and a static column a dictionary holds, and which are free."""

    def __init__(self, moving: Basis, static: Basis) -> None:
        self.moving, self.static = moving, static
        self.held = np.zeros((moving.width, static.width), bool)
        self.free = np.zeros_like(self.held)

    def add(self, a: Term, b: Term, free: bool) -> None:
        """Columns have lost their lower-order parts, so a product needs those parts beside it."""
        rows, cols = (
            np.concatenate([basis.positions(t) for t in (term, *basis.parents(term))])
            for basis, term in ((self.moving, a), (self.static, b))
        )
        self.held[np.ix_(rows, cols)] = True
        self.free[np.ix_(rows, cols)] |= free
        if self.moving.tidy:
            self.held[rows, 0] = True
            self.free[rows, 0] |= free
            self.free[0, cols] |= free

    def place(self, term: Term, free: bool, beside: list[Term]) -> None:
        """Hold a static term alone, and in products with just these moving ones."""
        columns = self.static.positions(term)
        self.held[1:, self.static.own_positions(term)] = False  # a repeat leaves its original alone
        self.free[0, columns] |= free
        for other in beside:
            self.held[np.ix_(self.moving.positions(other), columns)] = True

    def dictionary(self, arms: tuple[Factor, ...], features: list[Term], text: str) -> Dictionary:
        self.moving.forget_pilot()
        self.static.forget_pilot()
        pairs, free = np.argwhere(self.held), self.free[self.held]
        unique = tuple(dict.fromkeys(features))
        return Dictionary(self.moving, self.static, pairs, free, arms, unique, text)


def _times_static(grid: np.ndarray, static: Matrix, rest: Matrix) -> np.ndarray:
    width, n = static.shape
    flat = grid.reshape(-1, grid.shape[-1])
    slopes = flat[:, :width] @ static
    if rest is not None:
        slopes += flat[:, width:] @ rest
    return slopes.reshape(*grid.shape[:-1], n)


def counterfactual(rows: Rows, changes: Mapping[str, Any], names: list[str], n: int) -> Rows:
    return {
        name: _like(rows[name], changes[name], n) if name in changes else rows[name]
        for name in names
    }


def _like(observed: Values, value: Any, n: int) -> Values:
    """A changed column, in the kind of the observed one, so that it is coded the same way."""
    if np.ndim(value) == 0:
        if columns.is_labels(observed):
            known = value in observed.categories
            one = pd.Categorical([value], dtype=observed.dtype if known else None)
        elif isinstance(value, str):
            one = columns.clean(pd.Series([value]), "")
        else:
            one = np.array([value])
        value = one.repeat(n)
    if columns.is_labels(observed) and not columns.is_labels(value):
        return pd.Categorical(value)
    if observed.dtype == np.bool_ and np.isin(value, (0, 1)).all():
        return value.astype(bool)
    return value
