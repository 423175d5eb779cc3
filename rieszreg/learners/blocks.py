"""A dictionary on a block of rows, and the functions that are fitted on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import Matrix, observations, stack
from rieszreg.learners.nuisances import Changes, Functional, Nuisance, Piece, Regression
from rieszreg.limits import PILOT_ROWS, PROBE_ROWS

_BLOCK_CELLS = 1 << 20  # larger blocks leave the processor's cache, and smaller ones cost calls


class Block:
    """A block holds the two bases on n rows. Matrices are over (columns, n), and built once."""

    def __init__(self, dictionary: Dictionary, rows: Rows, weight: str | None = None) -> None:
        self.dictionary, self.rows, self.n = dictionary, rows, columns.length(rows)
        self.weights: np.ndarray | None = None if weight is None else rows[weight]
        self._pieces: dict[Functional, list[Piece]] = {}
        self._drives: dict[Nuisance, np.ndarray] = {}
        self._moved: dict[int, tuple[Changes, np.ndarray]] = {}

    def with_rows(self, rows: Rows) -> Block:
        """Give the same rows with other derived columns, and keep the matrices that are built."""
        block = copy(self)
        block.rows, block._pieces, block._drives = rows, {}, {}
        return block

    @cached_property
    def parts(self) -> list[Matrix]:
        """Give the dense static columns and then any sparse ones, each over (columns, n)."""
        return self.dictionary.static.parts(self.rows, self.n)

    def parts_in(self, order: np.ndarray) -> list[Matrix]:
        """Give the parts with their rows in this order, which is cheapest as they are built."""
        if "parts" in self.__dict__:
            return [observations(part, order) for part in self.parts]
        return self.dictionary.static.parts(self.rows, self.n, order)

    @cached_property
    def static(self) -> Matrix:
        return self.parts[0] if len(self.parts) == 1 else stack(self.parts)

    @cached_property
    def moving(self) -> np.ndarray:
        shape = (self.dictionary.moving.width, self.n)
        return np.broadcast_to(self.dictionary.moved(self.rows, {}), shape)

    @cached_property
    def arms(self) -> np.ndarray:
        return self.dictionary.arm_codes(self.rows)

    def moved(self, changes: Changes) -> np.ndarray:
        """Give the moving columns on counterfactual rows, or on one if all are the same."""
        if not changes:
            return self.moving
        if id(changes) not in self._moved:
            # Holding the changes keeps their id from being used again.
            self._moved[id(changes)] = changes, self.dictionary.moved(self.rows, changes)
        return self._moved[id(changes)][1]

    def pieces(self, functional: Functional) -> list[Piece]:
        if functional not in self._pieces:
            self._pieces[functional] = functional.pieces(self.rows)
        return self._pieces[functional]

    def totals(self, lines: np.ndarray) -> np.ndarray:
        """Sum each line times each static column, over (lines, static)."""
        return np.hstack([lines @ part.T for part in self.parts])

    def apply(self, functional: Functional, f: Callable[[Changes], np.ndarray]) -> np.ndarray:
        """Give the sum of the functional's pieces, where f scores the changed rows."""
        terms = (piece.coefficient * f(piece.changes) for piece in self.pieces(functional))
        return sum(terms, np.zeros(self.n))

    def drive(self, nuisance: Nuisance) -> np.ndarray:
        """Give an array over (moving, rows). Times the static columns, its mean is M."""
        return np.broadcast_to(self.compact_drive(nuisance), self.moving.shape)

    def compact_drive(self, nuisance: Nuisance) -> np.ndarray:
        """Give the drive, on one row if all rows have the same."""
        if nuisance not in self._drives:
            if isinstance(nuisance, Regression):
                drive = self.moving * columns.numbers(self.rows[nuisance.column])
            else:
                drive = np.zeros((len(self.moving), 1))
                for piece in self.pieces(nuisance.functional):
                    drive = drive + piece.coefficient * self.moved(piece.changes)
            self._drives[nuisance] = drive
        return self._drives[nuisance]


def cut_into_blocks(
    dictionary: Dictionary, rows: Rows, weight: str | None
) -> Iterator[tuple[Block, slice]]:
    """Yield blocks with their places, so that memory does not grow with rows × columns."""
    size = PILOT_ROWS
    if not dictionary.static.is_sparse:
        size = min(max(_BLOCK_CELLS // dictionary.static.width, PROBE_ROWS), size)
    for start in range(0, columns.length(rows), size):
        span = slice(start, start + size)
        yield Block(dictionary, columns.take(rows, span), weight), span


class FittedFunction(Protocol):
    """A nuisance as one split learned it: a function for each fold, which can score any rows."""

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        """Give f, which takes changes to the rows and scores each row with its own fold's fit."""

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        """Score the changed rows with every fold's fit, over (folds, rows)."""


@dataclass(frozen=True)
class LinearFunction:
    """The function is b(X)′t, with `coefficients` t over (folds, dictionary)."""

    coefficients: np.ndarray

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        every = block.dictionary.slopes(self.coefficients, *block.parts)
        if len(every) == 1:  # a fit on all rows holds none out
            return partial(_at, block, every[0])
        width = every.shape[1]
        lines = fold.astype(np.intp) * width + np.arange(width)[:, None]
        slopes = every.take(lines * block.n + np.arange(block.n))
        return partial(_at, block, slopes)

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        return block.dictionary.values(self.coefficients, block.moved(changes), *block.parts)


def _at(block: Block, slopes: np.ndarray, changes: Changes) -> np.ndarray:
    """Multiply each row's slopes, over (moving, rows), by its changed moving columns."""
    moving = block.moved(changes)
    return moving[:, 0] @ slopes if moving.shape[1] == 1 else np.einsum("an,an->n", slopes, moving)
