"""G and M, summed by fold. Sums add up over blocks and partitions, and a training set's are those
of its folds. Of a large G, only the rows that a solver asks for are ever formed.

A *cell* is the rows of one fold and one arm. Within it the moving columns are constant, so G is
a mixture of the cells' Grams of the static columns, which are far smaller.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, compress, groupby, pairwise

import numpy as np

from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import Matrix, in_batches, stack, times
from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Nuisance
from rieszreg.limits import ROUNDING, ROWS_PER_COLUMN
from rieszreg.solvers.gram import FEW_COLUMNS, LazyGram, Symmetric

Tile = tuple[int, int, int, int]  # its fold, arm, first row and first column


def _used(slopes: np.ndarray) -> np.ndarray | slice:
    """Give the columns with any slope, or all if copying so many costs more than reading all."""
    used = np.flatnonzero(slopes.any(axis=(0, 1)))
    return slice(None) if 4 * len(used) > slopes.shape[2] else used


@dataclass(frozen=True)
class SummedCells:
    """It holds each cell's Gram, over (folds, arms, columns, columns)."""

    grams: np.ndarray

    @cached_property
    def diagonal(self) -> np.ndarray:
        return np.einsum("kajj->kaj", self.grams)

    def entries(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self.grams[:, :, first, second]

    def rows(self, columns: np.ndarray) -> np.ndarray:
        return self.grams.take(columns, axis=2)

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
        used = _used(slopes)
        fitted = slopes[:, :, None, used] @ self.grams[:, :, used]
        return np.sum(fitted[:, :, 0] * slopes, axis=(1, 2))


@dataclass(frozen=True)
class KeptCells:
    """It holds each cell's own matrix Z over (columns, rows), and answers as if it held ZZ′."""

    matrices: list[list[np.ndarray]]  # by fold and arm

    @cached_property
    def diagonal(self) -> np.ndarray:
        return np.array([[np.vecdot(z, z) for z in fold] for fold in self.matrices])

    def entries(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.array([[np.vecdot(z[first], z[second]) for z in fold] for fold in self.matrices])

    def rows(self, columns: np.ndarray) -> np.ndarray:
        return np.array([[z[columns] @ z.T for z in fold] for fold in self.matrices])

    def root(self, columns: np.ndarray, sizes: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Give B such that BB′ is a mix of the folds' Grams of some scaled columns."""
        parts = []
        for by_arm, share in zip(self.matrices, np.sqrt(shares), strict=True):
            if share:
                parts += [z[columns] * (share * sizes[:, a, None]) for a, z in enumerate(by_arm)]
        return np.hstack(parts)

    def block(self, columns: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        total = np.empty((len(self.matrices), len(columns), len(columns)))
        for shares, out in zip(np.eye(len(total)), total, strict=True):
            root = self.root(columns, sizes, shares)
            np.matmul(root, root.T, out=out)
        return total

    def times(self, slopes: np.ndarray, mix: np.ndarray) -> np.ndarray:
        used, totals = _used(slopes), np.zeros_like(slopes)
        for by_arm, shares in zip(self.matrices, mix.T, strict=True):
            for arm, z in enumerate(by_arm):
                fitted = slopes[:, arm, used] @ z[used] * shares[:, None]
                totals[:, arm] += (z @ fitted.T).T
        return totals

    def pooled(self, arms: np.ndarray) -> KeptCells:
        return KeptCells(
            [[*compress(f, ~arms), np.hstack(list(compress(f, arms)))] for f in self.matrices]
        )

    def squares(self, slopes: np.ndarray) -> np.ndarray:
        used, total = _used(slopes), np.zeros(len(slopes))
        for k, (fold, by_arm) in enumerate(zip(self.matrices, slopes[:, :, used], strict=True)):
            for z, own in zip(fold, by_arm, strict=True):
                fitted = own @ z[used]
                total[k] += fitted @ fitted
        return total


@dataclass(frozen=True)
class Grams:
    """Fit k's G is Σ mix[k, j] × fold j's Σ w·b·b′. Column j of b is the row `pairs[j, 0]` of
    `patterns`, which is over (moving, arms), times the cells' column `pairs[j, 1]`."""

    cells: SummedCells | KeptCells
    patterns: np.ndarray
    pairs: np.ndarray
    width: int  # the cells' columns
    mix: np.ndarray
    _block: list[np.ndarray] = field(default_factory=list)  # the last, which all mixes share

    @classmethod
    def plain(cls, cells: SummedCells | KeptCells, folds: int, size: int) -> Grams:
        """Take cells that have one arm, and whose columns are those of b itself."""
        return cls(cells, np.ones((1, 1)), np.argwhere(np.ones((1, size))), size, np.eye(folds))

    @cached_property
    def _places(self) -> np.ndarray:
        return self.pairs[:, 0] * self.width + self.pairs[:, 1]

    @cached_property
    def _whole(self) -> np.ndarray | None:
        is_small = len(self.patterns) * self.width <= FEW_COLUMNS
        return self.rows(np.arange(len(self.pairs))) if is_small else None

    @property
    def has_roots(self) -> bool:
        """It tells whether G is known through the rows of the data."""
        return isinstance(self.cells, KeptCells)

    @cached_property
    def diagonal(self) -> np.ndarray:
        return self.entries(np.arange(len(self.pairs)), np.arange(len(self.pairs)))

    def for_solvers(self) -> Sequence[Symmetric]:
        """Give each fit's G."""
        if self._whole is not None:
            return list(self._whole)
        if self.has_roots:  # a product for one fit then does most of the work for all
            return LazyGram.together(self.diagonal, self.rows)
        alone = ([k] for k in range(len(self.mix)))
        return [LazyGram.together(self.diagonal[k], partial(self.rows, fits=k))[0] for k in alone]

    def rows(self, columns: np.ndarray, fits: list[int] | slice = slice(None)) -> np.ndarray:
        """Give these rows of G, over (fits, rows, dictionary)."""
        mix, size = self.mix[fits], len(self.patterns) * self.width
        result = np.empty((len(mix), len(columns), len(self.pairs)))
        for batch in in_batches(range(len(columns)), size):
            span = slice(batch.start, batch.stop)
            moving, static = self.pairs[columns[span]].T
            distinct, place = np.unique(static, return_inverse=True)
            own = self.cells.rows(distinct)
            products = self.patterns[moving, None] * self.patterns
            for shares, out in zip(mix, result, strict=True):  # one at a time, to stay in the cache
                mixed = (shares @ own.reshape(len(own), -1)).reshape(own.shape[1:])
                flat = (products @ mixed.swapaxes(0, 1)[place]).reshape(len(batch), size)
                out[span] = flat if size == len(self.pairs) else flat.take(self._places, axis=1)
        return result

    def entries(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Give G at these pairs of columns, over (fits, pairs)."""
        if self._whole is not None:
            return self._whole[:, first, second]
        moving, static = self.pairs.T
        if np.array_equal(static[first], static[second]):
            entries = self.cells.diagonal[:, :, static[first]]
        else:
            entries = self.cells.entries(static[first], static[second])
        products = self.patterns[moving[first]] * self.patterns[moving[second]]
        return self.mix @ np.einsum("ja,kaj->kj", products, entries)

    def block(self, columns: np.ndarray) -> np.ndarray:
        """Give G on some sorted columns, over (fits, columns, columns)."""
        if self._whole is not None:
            return self._whole.take(columns, axis=1).take(columns, axis=2)
        if not self._block or not np.isin(columns, self._block[0]).all():
            moving, static = self.pairs[columns].T
            self._block[:] = columns, self.cells.block(static, self.patterns[moving])
        held, grams = self._block
        if len(columns) == len(held):
            return np.tensordot(self.mix, grams, 1)
        places = held.searchsorted(columns)
        if len(self.mix) == 1 and 2 * len(columns) > len(held):
            return np.tensordot(self.mix, grams, 1).take(places, axis=1).take(places, axis=2)
        return np.tensordot(self.mix, grams.take(places, axis=1).take(places, axis=2), 1)

    def growing_block(self, fit: int) -> Callable[[np.ndarray], np.ndarray]:
        """Give a function for G on a list of columns that only grows, from the rows of the data."""
        roots: list[np.ndarray] = []  # G is BB′, and B gains a part each time
        last = np.empty((0, 0))

        def block(columns: np.ndarray) -> np.ndarray:
            nonlocal last
            assert isinstance(self.cells, KeptCells)
            count, G = len(last), np.empty((len(columns), len(columns)))
            moving, static = self.pairs[columns[count:]].T
            roots.append(self.cells.root(static, self.patterns[moving], self.mix[fit]))
            border = np.hstack([roots[-1] @ each.T for each in roots])
            G[:count, :count], G[count:], G[:, count:] = last, border, border.T
            last = G
            return G

        return block

    def times(self, coefficients: np.ndarray, fits: list[int] | slice = slice(None)) -> np.ndarray:
        """Give Gt for each of these fits and its own t, in one pass. A lone t may be a vector."""
        slopes = self.patterns.T @ self._grid(np.atleast_2d(coefficients))
        totals = self.patterns @ self.cells.times(slopes, self.mix[fits])
        return totals.reshape(*coefficients.shape[:-1], -1)[..., self._places]

    def losses(self, coefficients: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Give each held-out fold's t′Gt − 2M′t, from sums as `Training.means` takes them."""
        moments = moments if moments.ndim == 2 else np.einsum("kkp->kp", moments)
        squares = self.cells.squares(self.patterns.T @ self._grid(coefficients))
        return squares - 2 * np.vecdot(coefficients, moments)

    def _grid(self, values: np.ndarray) -> np.ndarray:
        """Spread an array over (folds, dictionary) over (folds, moving, the cells' columns)."""
        grid = np.zeros((len(values), len(self.patterns) * self.width))
        grid[:, self._places] = values
        return grid.reshape(len(values), -1, self.width)

    def unvisited(self, moments: np.ndarray) -> np.ndarray:
        """Mark the arms that have no part in M, which is over (folds, dictionary).

        None is marked unless the moving columns are a constant and then a dummy for each arm.
        """
        arms, low = self.patterns.shape[1], self.patterns[1:].min(axis=1, keepdims=True)
        if not np.array_equal(self.patterns[1:] > low, np.eye(arms)):
            return np.zeros(arms, bool)
        grid, held = self._grid(moments), self._grid(np.ones((1, len(self.pairs))))
        own = np.abs(grid[:, 1:] - low * grid[:, :1]) * held[:, 1:]  # as if they were not centred
        return (own <= ROUNDING * np.abs(grid).max(axis=1, keepdims=True)).all(axis=(0, 2))

    def pooling(self, arms: np.ndarray) -> tuple[Grams, np.ndarray]:
        """Make the marked arms one, without their dummies. Also mark the columns that remain."""
        moving = np.append(True, ~arms)
        kept = moving[self.pairs[:, 0]]
        pairs = self.pairs[kept]
        pairs[:, 0] = np.cumsum(moving)[pairs[:, 0]] - 1
        patterns = self.patterns[moving][:, [*np.flatnonzero(~arms), arms.argmax()]]
        return Grams(self.cells.pooled(arms), patterns, pairs, self.width, self.mix), kept


class Sums:
    """Grams are kept in tiles on or below the diagonal, so that sparse columns stay sparse.

    A factor with 2,000 levels then has 2,000 non-zero sums, not four million, to add up and send.
    Where all `n` rows are few beside the columns, they are kept instead of their Grams.
    """

    def __init__(
        self, dictionary: Dictionary, nuisances: int, folds: int, n: float = np.inf
    ) -> None:
        # Where the arms decide the moving columns, the Grams are each arm's, of the static columns
        # alone. Otherwise, or if those would be larger, they are those of the whole dictionary.
        patterns, width = dictionary.patterns, dictionary.static.width
        if patterns is not None and patterns.shape[1] * width**2 > 2 * dictionary.size**2:
            patterns = None
        self.patterns = patterns
        self.arms: int = 1 if patterns is None else patterns.shape[1]
        self.width = dictionary.size if patterns is None else width
        columns = self.width * (1 if patterns is None else len(patterns))
        is_wide = columns > FEW_COLUMNS and n < ROWS_PER_COLUMN * self.width
        self.keeps_rows = is_wide and not dictionary.static.is_sparse
        self.tiles: dict[Tile, Matrix] = {}  # each holds a sum, or a list of rows that are kept
        # Σ w·m(W, b) or Σ w·Y·b
        self.moments = np.zeros((nuisances, folds, dictionary.moving.width, width))
        self.weight, self.count = np.zeros(folds), np.zeros(folds)

    def __iadd__(self, other: Sums) -> Sums:
        for tile, sums in other.tiles.items():
            self._add_tile(tile, sums)
        self.moments += other.moments
        self.weight += other.weight
        self.count += other.count
        return self

    def _add_tile(self, tile: Tile, sums: Matrix) -> None:
        self.tiles[tile] = self.tiles[tile] + sums if tile in self.tiles else sums

    def add(self, block: Block, fold: np.ndarray, nuisances: list[Nuisance]) -> None:
        """Add each row of the block to the sums of its fold."""
        dictionary = block.dictionary
        folds, arms = len(self.count), self.arms
        cell = fold if self.patterns is None else (fold * arms + block.arms).astype(np.int16)
        order = np.argsort(cell, kind="stable")
        ends = np.searchsorted(cell[order], np.arange(folds * arms + 1))
        parts = block.parts_in(order)
        drives = [block.compact_drive(each) for each in nuisances]
        # A drive that is the same on all rows, as an arm's is, needs only the columns' totals.
        varying = [i for i, drive in enumerate(drives) if drive.shape[1] > 1]
        lines = np.vstack([np.ones(block.n), *(drives[i].take(order, axis=1) for i in varying)])
        levels = np.array([drive[:, :1] for drive in drives])
        levels[varying] = 0.0
        if block.weights is not None:
            root = np.sqrt(block.weights[order])
            parts, lines = [times(part, root) for part in parts], lines * root
        for k, moments in enumerate(self.moments.swapaxes(0, 1)):
            span = slice(ends[k * arms], ends[(k + 1) * arms])
            totals = np.hstack([lines[:, span] @ part[:, span].T for part in parts])
            moments += levels * totals[0]
            moments[varying] += totals[1:].reshape(-1, *moments.shape[1:])
        if self.patterns is None:
            parts = _products(dictionary, block.moving.take(order, axis=1), parts)
        starts = [0, *accumulate(part.shape[0] for part in parts)]
        for index, (first, last) in enumerate(pairwise(ends)):
            if first < last:
                k, arm = divmod(index, arms)
                own = [part[:, first:last] for part in parts]
                if self.keeps_rows:
                    self._add_tile((k, arm, 0, 0), own)
                    continue
                for i, lower in enumerate(own):
                    for j, upper in enumerate(own[: i + 1]):
                        self._add_tile((k, arm, starts[i], starts[j]), lower @ upper.T)
        self.weight += np.bincount(fold, block.weights, folds)
        self.count += np.bincount(fold, minlength=folds)

    def _summed(self) -> SummedCells:
        grams = np.zeros((len(self.count), self.arms, self.width, self.width))
        for (fold, arm, row, column), sums in self.tiles.items():
            below, above = grams[fold, arm, row:, column:], grams[fold, arm].T[row:, column:]
            for corner in [below] if row == column else [below, above]:
                if isinstance(sums, np.ndarray):
                    corner[: len(sums), : sums.shape[1]] = sums
                else:
                    entries = sums.tocoo()
                    corner[entries.row, entries.col] = entries.data
        return SummedCells(grams)

    def _kept(self) -> KeptCells:
        matrices = [[np.empty((self.width, 0))] * self.arms for _ in self.count]
        for (fold, arm, *_), rows in self.tiles.items():
            matrices[fold][arm] = rows[0] if len(rows) == 1 else np.hstack(rows)
        return KeptCells(matrices)

    def grams(self, dictionary: Dictionary) -> Grams:
        """Give each fold's Σ w·b·b′, with its rows still to be formed."""
        cells, folds = self._kept() if self.keeps_rows else self._summed(), len(self.count)
        if self.patterns is None:
            return Grams.plain(cells, folds, dictionary.size)
        return Grams(cells, self.patterns, dictionary.pairs, self.width, np.eye(folds))


def _products(dictionary: Dictionary, moving: np.ndarray, parts: list[Matrix]) -> list[Matrix]:
    """Give b(X) itself, as runs of dense and of sparse columns."""
    if len(parts) == 1:
        return [dictionary.product(moving, parts[0])]
    width, products = len(parts[0]), []
    for segment in dictionary.segments:
        chosen = dictionary.pairs[segment.span, 1]
        by_part = chosen[chosen < width], chosen[chosen >= width] - width
        for part, own in zip(parts, by_part, strict=True):
            if len(own):
                used = part if len(own) == part.shape[0] else part[own]
                products.append(times(used, moving[segment.moving]))
    runs = [list(run) for _, run in groupby(products, type)]
    return [run[0] if len(run) == 1 else stack(run) for run in runs]
