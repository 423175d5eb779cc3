"""What is learned on one dictionary, and its view of a block of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import Matrix, stack
from rieszreg.functionals.effect import Effect, Piece

FOLD = "\0fold"
_BLOCK_CELLS = 1 << 20  # a block of this many numbers stays in the processor's cache
_FEWEST_BLOCK_ROWS = 1 << 12
_MOST_BLOCK_ROWS = 1 << 15


@dataclass(frozen=True)
class Task:
    """Problems are numbered: a representer for each effect, then a regression for each outcome."""

    dictionary: Dictionary
    effects: tuple[Effect, ...]
    outcomes: tuple[str, ...]  # the outcome's column, then that of any denominator
    weight: str | None

    @cached_property
    def reads(self) -> list[str]:
        own = [name for effect in self.effects for name in (*effect.moves, *effect.reads)]
        weight = [] if self.weight is None else [self.weight]
        return list(dict.fromkeys([*self.dictionary.reads, *own, *self.outcomes, *weight]))

    @cached_property
    def portable(self) -> Task:
        """The task without the effects' whole columns and frames, which no block needs."""
        effects = (replace(e, per=None, samples=(), subsample=None) for e in self.effects)
        return replace(self, effects=tuple(effects))

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, Block]]:
        for span in block_spans(self.dictionary, columns.length(rows)):
            yield span, Block(self, columns.take(rows, span))


def block_spans(dictionary: Dictionary, n: int) -> list[slice]:
    """Cut rows up, so that memory does not grow with rows × columns."""
    static = dictionary.static
    size = _MOST_BLOCK_ROWS
    if not static.is_sparse:
        size = min(max(_BLOCK_CELLS // static.width, _FEWEST_BLOCK_ROWS), size)
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


class Block:
    """The dictionary's two bases on some rows, observed and counterfactual."""

    def __init__(self, task: Task, rows: Rows) -> None:
        self.task, self.rows, self.n = task, rows, columns.length(rows)
        self.parts = task.dictionary.static.parts(rows, self.n)  # dense, then any sparse columns
        self.moving = np.broadcast_to(
            task.dictionary.moved(rows, {}), (task.dictionary.moving.width, self.n)
        )
        self.weights: np.ndarray | None = None if task.weight is None else rows[task.weight]

    @cached_property
    def static(self) -> Matrix:
        return self.parts[0] if len(self.parts) == 1 else stack(self.parts)

    @cached_property
    def pieces(self) -> list[list[tuple[Piece, np.ndarray]]]:
        """For each effect, its pieces with their moving columns."""
        moved = self.task.dictionary.moved
        return [
            [
                (piece, moved(self.rows, piece.changes) if piece.changes else self.moving)
                for piece in effect.pieces(self.rows)
            ]
            for effect in self.task.effects
        ]

    @cached_property
    def drives(self) -> np.ndarray:
        """Over (problems, moving, rows): times the static columns, its mean is a problem's M."""
        outcomes = [columns.numbers(self.rows[name]) for name in self.task.outcomes]
        drives = np.empty((len(self.pieces) + len(outcomes), *self.moving.shape))
        for drive, pieces in zip(drives, self.pieces, strict=False):
            drive[:] = sum(piece.coefficient * moving for piece, moving in pieces)
        for drive, outcome in zip(drives[len(self.pieces) :], outcomes, strict=True):
            np.multiply(self.moving, outcome, out=drive)
        return drives

    @cached_property
    def arms(self) -> np.ndarray:
        return self.task.dictionary.arm_codes(self.rows)
