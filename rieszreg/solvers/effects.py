"""Weighted least squares on the dummies of some factors, without ever forming them densely."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, cmp_to_key
from itertools import accumulate, product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.exceptions import DataError
from rieszreg.limits import ROUNDING
from rieszreg.solvers.gram import FEW_COLUMNS

_DENSE = 4  # entries for each row, up to which a table of two factors is dense
_MOST_STEPS = 20_000  # of conjugate gradients, which are slow where levels form a chain


def in_fixed_order(factors: Sequence[np.ndarray]) -> list[int]:
    """Order some sets of codes by their values alone, with the finest first."""

    def precedes(i: int, j: int) -> int:
        a, b = factors[i], factors[j]
        row = (a != b).argmax()
        return int(b.max() - a.max()) or int(a[row] - b[row])

    return sorted(range(len(factors)), key=cmp_to_key(precedes))


def numbered_on(codes: Sequence[np.ndarray]) -> np.ndarray:
    """Number several factors' levels in one run. The result is over (rows, factors)."""
    starts = accumulate((int(each.max()) + 1 for each in codes), initial=0)
    levels = np.empty((len(codes[0]), len(codes)), np.intp, order="F")
    for column, each, start in zip(levels.T, codes, starts, strict=False):
        np.add(each, start, out=column)
    return levels


def dummies(levels: np.ndarray, weights: np.ndarray | None, count: int) -> sparse.csc_array:
    """Give D′W over (levels, rows), from each row's levels over (rows, factors)."""
    n, factors = levels.shape
    values = np.ones(levels.size) if weights is None else np.repeat(weights, factors)
    starts = np.arange(n + 1) * factors
    return sparse.csc_array((values, levels.ravel(), starts), shape=(count, n))


@dataclass(eq=False)
class FixedEffects:
    """D holds a dummy for each level of each factor, and W the rows' weights.

    The factor with the most levels has a diagonal D′WD, so it is eliminated exactly. That leaves
    the Schur complement, a system in the other factors' levels alone.
    """

    codes: Sequence[np.ndarray]  # for each factor, its levels numbered from zero with no gaps
    weights: np.ndarray | None = None
    names: Sequence[str] = ()

    def __getstate__(self) -> dict[str, object]:
        return {"codes": self.codes, "weights": self.weights, "names": self.names}

    def release(self) -> None:
        """Free the matrices, which are built again when they are needed."""
        self.__dict__ = self.__getstate__()

    def on(self, rows: np.ndarray) -> FixedEffects:
        """Give the fixed effects of some of the rows, taken alone."""
        codes = [pd.factorize(each[rows])[0] for each in self.codes]
        return FixedEffects(codes, None if self.weights is None else self.weights[rows], self.names)

    def learned_on(self, marked: np.ndarray) -> FixedEffects:
        """Give each unmarked row an effect to itself, so that it teaches a fit nothing."""
        if marked.all():
            return self
        alone = (-1 - np.arange(len(marked)) if c is self.factors[0] else -1 for c in self.codes)
        codes = (np.where(marked, *pair) for pair in zip(self.codes, alone, strict=True))
        return FixedEffects([pd.factorize(each)[0] for each in codes], self.weights, self.names)

    def reweighted(self, weights: np.ndarray) -> FixedEffects:
        """Give the same levels under other weights, without numbering them again."""
        other = FixedEffects(self.codes, weights, self.names)
        other.factors, other.levels = self.factors, self.levels
        return other

    @cached_property
    def factors(self) -> list[np.ndarray]:
        """The codes in the order in which levels are numbered: the finest factor comes first."""
        return [self.codes[i] for i in in_fixed_order(self.codes)]

    @cached_property
    def levels(self) -> np.ndarray:
        return numbered_on(self.factors)

    @cached_property
    def count(self) -> int:
        return int(self.levels[:, -1].max()) + 1

    @cached_property
    def finest(self) -> int:
        """The number of levels of the finest factor."""
        return int(self.factors[0].max()) + 1

    def crossed(self, cells: np.ndarray, with_finest: bool = True) -> Any:
        """Give the weight that other dummies share with each level, over (cells, levels).

        It is dense where the rows fill much of it, as a panel's do. Otherwise it has an entry for
        each row, which is quicker to make and to use once.
        """
        levels = self.levels if with_finest else self.levels[:, 1:] - self.finest
        count, width = int(cells.max(initial=-1)) + 1, int(levels.max(initial=-1)) + 1
        if count * width <= _DENSE * len(cells):
            shared = np.zeros(count * width)
            for cell, level in product(cells.T, levels.T):
                shared += np.bincount(cell * width + level, self.weights, len(shared))
            return shared.reshape(count, width)
        members, factors = dummies(cells, self.weights, count).tocsr(), levels.shape[1]
        values, columns = np.repeat(members.data, factors), levels[members.indices].ravel()
        entries = values, columns, members.indptr.astype(np.intp) * factors
        return sparse.csr_array(entries, shape=(count, width))

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, Any, Any]:
        """D′WD is kept as its diagonal, and the other factors' columns above and below."""
        mass = np.concatenate([np.bincount(codes, self.weights) for codes in self.factors])
        others = self.crossed(self.levels[:, 1:] - self.finest)
        if sparse.issparse(others):
            others.sum_duplicates()
        return mass[:, None], others[:, : self.finest].T, others[:, self.finest :]

    def reaching(self, levels: np.ndarray) -> Any:
        """Give the weight that some of the finest levels share with the other factors' levels,
        over (those others, `levels`)."""
        return self._blocks[1][levels].T

    @cached_property
    def _inverse(self) -> np.ndarray:
        """Rank is judged against the levels' weights, since a nested factor leaves nothing."""
        mass, shared, own = self._blocks
        first, rest = np.split(mass, [self.finest])
        schur = (own - shared.T @ (shared * (1 / first))) @ np.eye(len(rest))
        roots, vectors = np.linalg.eigh(schur / np.sqrt(rest * rest.T))
        vectors = vectors[:, roots > ROUNDING] / np.sqrt(rest)
        return vectors / roots[roots > ROUNDING] @ vectors.T

    def solve(self, totals: np.ndarray, squares: np.ndarray | float = 0.0) -> np.ndarray:
        """Give effects A with D′WD·A = totals. Both are over (levels, columns).

        A residual's totals are only rounding, which no effects can fit. Each column's weighted sum
        of `squares` tells such totals from small ones.
        """
        mass, shared, own = self._blocks
        finest, effects = self.finest, totals / mass
        if own.shape[0]:
            right = totals[finest:] - shared.T @ effects[:finest]
            if own.shape[0] <= FEW_COLUMNS:
                effects[finest:] = self._inverse @ right
            else:
                size = np.einsum("lc,lc->c", totals, effects) + ROUNDING * squares
                effects[finest:] = self._iterate(right, size)
            carried = shared @ effects[finest:]
            carried /= mass[:finest]
            effects[:finest] -= carried
        return effects

    def _iterate(self, right: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Run conjugate gradients on all columns at once, until each is solved beside its size."""
        mass, shared, own = self._blocks
        first, rest = np.split(mass, [self.finest])
        solution, left, direction = np.zeros_like(right), right.copy(), right / rest
        error = np.einsum("lc,lc->c", left, direction)
        for _ in range(_MOST_STEPS):
            unsolved = error > ROUNDING**2 * size
            if not unsolved.any():
                return solution
            image = own @ direction - shared.T @ (shared @ direction / first)
            step = error / np.where(unsolved, np.einsum("lc,lc->c", direction, image), np.inf)
            solution += step * direction
            left -= step * image
            previous, error = error, np.einsum("lc,lc->c", left, left / rest)
            direction = left / rest + error / np.where(unsolved, previous, np.inf) * direction
        raise DataError(
            f"The fixed effects could not be told apart in {_MOST_STEPS:,} steps, since very few "
            "rows link their levels. Absorb their combination, as in a^b, or drop one of them."
        )

    def on_rows(self, effects: np.ndarray) -> np.ndarray:
        """Sum each row's effects, from one for each level."""
        total = effects.take(self.levels[:, 0])
        for levels in self.levels.T[1:]:
            total += effects.take(levels)
        return total

    def within(self, values: np.ndarray) -> np.ndarray:
        """Give the residuals of values over (..., rows)."""
        lines = np.array(values, float, order="C").reshape(-1, values.shape[-1])
        totals, squares = np.empty((len(lines), self.count)), np.empty(len(lines))
        for k, (line, total) in enumerate(zip(lines, totals, strict=True)):
            weighted = line if self.weights is None else line * self.weights
            np.concatenate([np.bincount(codes, weighted) for codes in self.factors], out=total)
            squares[k] = weighted @ line
        for line, effects in zip(lines, self.solve(totals.T, squares).T, strict=True):
            line -= self.on_rows(effects)
        return lines.reshape(values.shape)
