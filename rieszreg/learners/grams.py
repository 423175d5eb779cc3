"""Each fold's G, of which only the rows that a solver asks for are ever formed.

A *cell* is the rows of one fold and one arm. Within it the moving columns are constant, so G is
a mixture of the cells' Grams of the static columns, which are far smaller.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np

from rieszreg.dictionary.matrices import in_batches
from rieszreg.limits import CHUNK_CELLS, ROUNDING

_FEW_COLUMNS = 300  # up to here, all rows at once cost less than several requests


@dataclass(frozen=True)
class SummedCells:
    """It holds each cell's Gram, over (folds, arms, columns, columns)."""

    grams: np.ndarray

    def diagonal(self) -> np.ndarray:
        return np.einsum("kajj->kaj", self.grams)

    def entries(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self.grams[:, :, first, second]

    def rows(self, columns: np.ndarray) -> np.ndarray:
        return self.grams.take(columns, axis=2)

    def whole(self) -> np.ndarray:
        return self.grams

    def block(self, columns: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Give each fold's Gram of some columns, which `sizes` scales over (columns, arms)."""
        total = np.zeros((len(self.grams), len(columns), len(columns)))
        for arm, size in enumerate(sizes.T):
            total += self.grams[:, arm, columns].take(columns, axis=2) * np.outer(size, size)
        return total

    def times(self, slopes: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """Give Σ mix[k, j] × fold j's Grams times slopes[k], over (k, arms, columns)."""
        return np.einsum("kj,jack->kac", mix, self.grams @ slopes.transpose(1, 2, 0))

    @cached_property
    def _total(self) -> np.ndarray:
        return self.grams.sum(axis=1, keepdims=True)

    def pooled(self, arms: np.ndarray) -> SummedCells:
        """Join the marked arms into one, which comes last."""
        rest = self.grams[:, ~arms]
        return SummedCells(np.hstack([rest, self._total - rest.sum(axis=1, keepdims=True)]))

    def squares(self, slopes: np.ndarray) -> np.ndarray:
        """Give Σ u′Su over each fold's cells, for slopes u over (folds, arms, columns)."""
        used = np.flatnonzero(slopes.any(axis=(0, 1)))
        if 4 * len(used) > slopes.shape[2]:  # copying so many rows costs more than reading all
            return np.sum((slopes[:, :, None] @ self.grams)[:, :, 0] * slopes, axis=(1, 2))
        return np.sum((slopes[:, :, None, used] @ self.rows(used))[:, :, 0] * slopes, axis=(1, 2))


@dataclass(frozen=True)
class KeptCells:
    """It holds each cell's own matrix Z over (columns, rows), and answers as if it held ZZ′."""

    matrices: list[list[np.ndarray]]  # by fold and arm

    def diagonal(self) -> np.ndarray:
        return np.array([[np.vecdot(z, z) for z in fold] for fold in self.matrices])

    def entries(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.array([[np.vecdot(z[first], z[second]) for z in fold] for fold in self.matrices])

    def rows(self, columns: np.ndarray) -> np.ndarray:
        return np.array([[z[columns] @ z.T for z in fold] for fold in self.matrices])

    def whole(self) -> np.ndarray:
        folds, arms, width = len(self.matrices), len(self.matrices[0]), len(self.matrices[0][0])
        grams = np.empty((folds, arms, width, width))
        for fold, arm in np.ndindex(folds, arms):
            z = self.matrices[fold][arm]
            np.matmul(z, z.T, out=grams[fold, arm])
        return grams

    def block(self, columns: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        total = np.empty((len(self.matrices), len(columns), len(columns)))
        for fold, out in zip(self.matrices, total, strict=True):
            roots = np.hstack([z[columns] * sizes[:, arm, None] for arm, z in enumerate(fold)])
            np.matmul(roots, roots.T, out=out)
        return total

    def times(self, slopes: np.ndarray, mix: np.ndarray) -> np.ndarray:
        used, totals = np.flatnonzero(slopes.any(axis=(0, 1))), np.zeros_like(slopes)
        chosen = slice(None) if 2 * len(used) > slopes.shape[2] else used
        for fold, by_arm in enumerate(self.matrices):
            for arm, z in enumerate(by_arm):
                totals[:, arm] += (
                    z @ (slopes[:, arm, chosen] @ z[chosen] * mix[:, fold, None]).T
                ).T
        return totals

    def pooled(self, arms: np.ndarray) -> KeptCells:
        return KeptCells(
            [[*compress(f, ~arms), np.hstack(list(compress(f, arms)))] for f in self.matrices]
        )

    def squares(self, slopes: np.ndarray) -> np.ndarray:
        used, total = np.flatnonzero(slopes.any(axis=(0, 1))), np.zeros(len(slopes))
        for k, (fold, by_arm) in enumerate(zip(self.matrices, slopes[:, :, used], strict=True)):
            for z, own in zip(fold, by_arm, strict=True):
                fitted = own @ z[used]
                total[k] += fitted @ fitted
        return total


@dataclass(frozen=True)
class FoldGrams:
    """It stands for Σ w·b·b′ in each fold. Column j of b is the row `pairs[j, 0]` of `patterns`,
    which is over (moving, arms), times the cells' column `pairs[j, 1]`."""

    cells: SummedCells | KeptCells
    patterns: np.ndarray
    pairs: np.ndarray
    width: int  # the cells' columns
    _blocks: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    @classmethod
    def plain(cls, cells: SummedCells | KeptCells, size: int) -> FoldGrams:
        """Take cells that have one arm, and whose columns are those of b itself."""
        return cls(cells, np.ones((1, 1)), np.argwhere(np.ones((1, size))), size)

    def unvisited(self, moments: np.ndarray) -> np.ndarray:
        """Mark the arms that have no part in M, which is over (folds, dictionary).

        None is marked unless the moving columns are a constant and then a dummy for each arm.
        """
        arms, low = self.patterns.shape[1], self.patterns[1:].min(axis=1, keepdims=True)
        if not np.array_equal(self.patterns[1:] > low, np.eye(arms)):
            return np.zeros(arms, bool)
        grid, held = self.grid(moments), self.grid(np.ones((1, len(self.pairs))))
        own = np.abs(grid[:, 1:] - low * grid[:, :1]) * held[:, 1:]  # as if they were not centred
        return (own <= ROUNDING * np.abs(grid).max(axis=1, keepdims=True)).all(axis=(0, 2))

    def pooling(self, arms: np.ndarray) -> tuple[FoldGrams, np.ndarray]:
        """Make the marked arms one, without their dummies. Also mark the columns that remain."""
        moving = np.append(True, ~arms)
        kept = moving[self.pairs[:, 0]]
        pairs = self.pairs[kept]
        pairs[:, 0] = np.cumsum(moving)[pairs[:, 0]] - 1
        patterns = self.patterns[moving][:, [*np.flatnonzero(~arms), arms.argmax()]]
        return FoldGrams(self.cells.pooled(arms), patterns, pairs, self.width), kept

    def grid(self, values: np.ndarray) -> np.ndarray:
        """Spread an array over (folds, dictionary) over (folds, moving, the cells' columns)."""
        shape = len(values), len(self.patterns), self.width
        if len(self.pairs) == shape[1] * shape[2]:
            return values.reshape(shape)
        grid = np.zeros((shape[0], shape[1] * shape[2]))
        grid[:, self.places] = values
        return grid.reshape(shape)

    def rows(self, columns: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """Give these rows of Σ mix[k, j] × fold j's Gram, over (k, rows, dictionary)."""
        moving, static = self.pairs[columns].T
        distinct, place = np.unique(static, return_inverse=True)
        own = self.cells.rows(distinct)
        mixed = (mix @ own.reshape(len(own), -1)).reshape(len(mix), *own.shape[1:])
        grid = self.patterns[moving, None] * self.patterns @ mixed.swapaxes(1, 2)[:, place]
        flat = grid.reshape(len(mix), len(columns), -1)
        return flat if flat.shape[2] == len(self.pairs) else flat.take(self.places, axis=2)

    def block(self, columns: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """Give Σ mix[k, j] × fold j's Gram on some sorted columns, over (k, columns, columns).

        The last block that was formed is kept, since several fits ask for parts of one.
        """
        if not self._blocks or not np.isin(columns, self._blocks[0][0]).all():
            moving, static = self.pairs[columns].T
            self._blocks[:] = [(columns, self.cells.block(static, self.patterns[moving]))]
        held, grams = self._blocks[0]
        if len(columns) == len(held):
            return np.tensordot(mix, grams, 1)
        places = held.searchsorted(columns)
        if len(mix) == 1 and 2 * len(columns) > len(held):
            grams, mix = np.tensordot(mix, grams, 1), np.ones((1, 1))
        return np.tensordot(mix, grams.take(places, axis=1).take(places, axis=2), 1)

    @cached_property
    def places(self) -> np.ndarray:
        return self.pairs[:, 0] * self.width + self.pairs[:, 1]

    def all_rows(self, mix: np.ndarray) -> np.ndarray:
        """Give what `rows` would for every column, by a way that suits a small dictionary."""
        own, moving = self.cells.whole(), len(self.patterns)
        products = (self.patterns[:, None] * self.patterns)[:, None]
        grid = np.empty((len(mix), moving, self.width, moving, self.width))
        for shares, out in zip(mix, grid, strict=True):  # one at a time, to stay in the cache
            mixed = (shares @ own.reshape(len(own), -1)).reshape(own.shape[1:])
            np.matmul(products, mixed.swapaxes(0, 1), out=out)
        flat = grid.reshape(len(mix), -1, moving * self.width)
        if flat.shape[2] == len(self.pairs):
            return flat
        return flat.take(self.places, axis=1).take(self.places, axis=2)

    def batches(self, columns: np.ndarray) -> list[np.ndarray]:
        """Cut a request for rows into parts whose temporary arrays are small."""
        return in_batches(columns, len(self.patterns) * self.width, CHUNK_CELLS)

    def in_full(self, folds: int) -> np.ndarray:
        size = len(self.pairs)
        result = np.empty((folds, size, size))
        for batch in self.batches(np.arange(size)):
            result[:, batch] = self.rows(batch, np.eye(folds))
        return result

    def loss(self, coefficients: np.ndarray, moments: np.ndarray) -> float:
        return float(self.losses(coefficients, moments).sum())

    def losses(self, coefficients: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Give each fold's t′Gt − 2M′t, from sums as `Training.means` takes them."""
        moments = moments if moments.ndim == 2 else np.einsum("kkp->kp", moments)
        squares = self.cells.squares(self.patterns.T @ self.grid(coefficients))
        return squares - 2 * np.vecdot(coefficients, moments)


class TrainingGrams:
    """It forms a row of a fold's training G when that is first needed, and keeps it."""

    def __init__(self, held_out: FoldGrams, averaging: np.ndarray) -> None:
        self.held_out, self.averaging = held_out, averaging
        self._block = np.empty(0, np.intp), np.empty((len(averaging), 0, 0))
        folds, size = len(averaging), len(held_out.pairs)
        self._whole = len(held_out.patterns) * held_out.width <= _FEW_COLUMNS
        if self._whole:
            self._rows = held_out.all_rows(averaging)
            self.diagonal = np.einsum("kjj->kj", self._rows).copy()
            return
        self._rows = np.empty((folds, size, size))  # memory is taken only as it fills
        self._place, self._count = np.full((folds, size), -1), np.zeros(folds, int)
        self._diagonals = held_out.cells.diagonal()
        self.diagonal = self.between(np.arange(size), np.arange(size))

    def between(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Give the entries for these pairs of columns, over (folds, pairs)."""
        if self._whole:
            return self._rows[:, first, second]
        patterns, (moving, static) = self.held_out.patterns, self.held_out.pairs.T
        if np.array_equal(static[first], static[second]):
            entries = self._diagonals[:, :, static[first]]
        else:
            entries = self.held_out.cells.entries(static[first], static[second])
        mix = patterns[moving[first]] * patterns[moving[second]]
        return self.averaging @ np.einsum("ja,kaj->kj", mix, entries)

    def rows(self, fold: int, columns: np.ndarray) -> np.ndarray:
        if self._whole:
            return self._rows[fold].take(columns, axis=0)
        place = self._place[fold]
        missing = columns[place[columns] < 0]
        if len(missing):
            self._form(fold, np.unique(missing))
        return self._rows[fold].take(place[columns], axis=0)

    @property
    def has_roots(self) -> bool:
        """Tell whether G is large, and known through the rows of the data."""
        return not self._whole and isinstance(self.held_out.cells, KeptCells)

    def _cells(self) -> Iterator[tuple[int, int, np.ndarray]]:
        assert isinstance(self.held_out.cells, KeptCells)
        for fold, by_arm in enumerate(self.held_out.cells.matrices):
            for arm, z in enumerate(by_arm):
                yield fold, arm, z

    def roots(self, fold: int, columns: np.ndarray) -> np.ndarray:
        """Give B over (columns, training rows), such that BB′ is G on these columns."""
        moving, static = self.held_out.pairs[columns].T
        sizes = np.sqrt(self.averaging[fold])[:, None, None] * self.held_out.patterns[moving]
        parts = [
            z[static] * sizes[k, :, a, None] for k, a, z in self._cells() if self.averaging[fold, k]
        ]
        return np.concatenate(parts, axis=1)

    def times(self, folds: list[int], coefficients: np.ndarray) -> np.ndarray:
        """Give Gt for each of these folds and its own t, in one pass over the rows."""
        patterns = self.held_out.patterns
        slopes = patterns.T @ self.held_out.grid(coefficients)
        totals = self.held_out.cells.times(slopes, self.averaging[folds])
        return (patterns @ totals).reshape(len(folds), -1)[:, self.held_out.places]

    def block(self, columns: np.ndarray) -> np.ndarray:
        """Give every fold's G on some sorted columns, over (folds, columns, columns).

        It must not be changed, since it serves again where only the penalties differ.
        """
        if not np.array_equal(columns, self._block[0]):
            if self._whole:
                grams = self._rows.take(columns, axis=1).take(columns, axis=2)
            else:
                grams = self.held_out.block(columns, self.averaging)
            self._block = columns, grams
        return self._block[1]

    def _form(self, fold: int, columns: np.ndarray) -> None:
        # From kept rows, a product for one fold has done most of the work for the others.
        folds = slice(None) if self.has_roots else slice(fold, fold + 1)
        for batch in self.held_out.batches(columns):
            first, last = self._count[fold], self._count[fold] + len(batch)
            self._rows[folds, first:last] = self.held_out.rows(batch, self.averaging[folds])
            self._place[folds, batch], self._count[folds] = np.arange(first, last), last


@dataclass(frozen=True)
class TrainingGram:
    """One fold's G, as a solver reads it."""

    grams: TrainingGrams
    fold: int

    def diagonal(self) -> np.ndarray:
        return self.grams.diagonal[self.fold]

    def roots(self, columns: np.ndarray) -> np.ndarray:
        return self.grams.roots(self.fold, columns)

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return self.grams.times([self.fold], coefficients[None])[0]

    def __getitem__(self, columns: np.ndarray) -> np.ndarray:
        return self.grams.rows(self.fold, columns)
