"""G and M, summed by fold. Sums add up over blocks and partitions, and a training set's are
those of its folds."""

from __future__ import annotations

from itertools import accumulate, groupby, pairwise

import numpy as np

from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import Matrix, stack, times
from rieszreg.learners.blocks import Block
from rieszreg.learners.grams import FoldGrams, KeptCells, SummedCells
from rieszreg.learners.nuisances import Nuisance
from rieszreg.limits import ROWS_PER_COLUMN

Tile = tuple[int, int, int, int]  # its fold, arm, first row and first column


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
        self.keeps_rows = n < ROWS_PER_COLUMN * self.width and not dictionary.static.is_sparse
        self.kept: list[tuple[int, int, np.ndarray]] = []  # a fold, an arm and some of its rows
        self.tiles: dict[Tile, Matrix] = {}
        self.moments = np.zeros((folds, nuisances, dictionary.moving.width, width))
        self.weight, self.count = np.zeros(folds), np.zeros(folds)

    def __iadd__(self, other: Sums) -> Sums:
        for tile, sums in other.tiles.items():
            self._add_tile(tile, sums)
        self.kept += other.kept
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
        for k, moments in enumerate(self.moments):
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
                    self.kept.append((k, arm, own[0]))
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
        for fold, arm, rows in self.kept:
            earlier = matrices[fold][arm]
            matrices[fold][arm] = np.hstack([earlier, rows]) if earlier.size else rows
        return KeptCells(matrices)

    def grams(self, dictionary: Dictionary) -> FoldGrams:
        """Give each fold's Σ w·b·b′, with its rows still to be formed."""
        cells = self._kept() if self.keeps_rows else self._summed()
        if self.patterns is None:
            return FoldGrams.plain(cells, dictionary.size)
        return FoldGrams(cells, self.patterns, dictionary.pairs, self.width)

    def fold_grams(self, dictionary: Dictionary) -> np.ndarray:
        """Give Σ w·b·b′ in full, over (folds, dictionary, dictionary)."""
        return self.grams(dictionary).in_full(len(self.count))

    def fold_moments(self, dictionary: Dictionary) -> np.ndarray:
        """Give each nuisance's Σ w·m(W, b) or Σ w·Y·b, over (nuisances, folds, dictionary)."""
        return dictionary.select(self.moments).transpose(1, 0, 2)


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
