"""A function that is a sum over the dictionary, as the selectors fit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Changes, Functional

_COUNTERFACTUAL_ROOM = 5


@dataclass(frozen=True)
class LinearFunction:
    """The function is b(X)′t, with `coefficients` t over (folds, dictionary)."""

    coefficients: np.ndarray
    outcome_range: tuple[float, float] | None = None  # for a regression
    functionals: tuple[Functional, ...] = ()  # those whose pieces it is asked for

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        every = block.dictionary.slopes(self.coefficients, *block.parts)
        if len(every) == 1:  # a fit on all rows holds none out
            return partial(_at, block, every[0])
        width = every.shape[1]
        lines = fold.astype(np.intp) * width + np.arange(width)[:, None]
        slopes = every.take(lines * block.n + np.arange(block.n))
        if self.outcome_range is not None and block.dictionary.static.tidy:
            # Such a row is predicted as an average one, whose centred columns are all zero.
            wild = self._wild_rows(block, slopes, *self.outcome_range)
            slopes[:, wild] = block.dictionary.slopes_at_centre(self.coefficients)[fold[wild]].T
        return partial(_at, block, slopes)

    def _wild_rows(self, block: Block, slopes: np.ndarray, low: float, high: float) -> np.ndarray:
        """Find the rows that are predicted far outside all outcomes, or further when moved."""
        middle, width = (low + high) / 2, high - low
        wild = np.abs(_at(block, slopes, {}) - middle) > width
        for piece in (piece for f in self.functionals for piece in block.pieces(f)):
            wild |= (
                np.abs(_at(block, slopes, piece.changes) - middle) > _COUNTERFACTUAL_ROOM * width
            )
        return np.flatnonzero(wild)

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        return block.dictionary.values(self.coefficients, block.moved(changes), *block.parts)


def _at(block: Block, slopes: np.ndarray, changes: Changes) -> np.ndarray:
    """Multiply each row's slopes, over (moving, rows), by its changed moving columns."""
    moving = block.moved(changes)
    return moving[:, 0] @ slopes if moving.shape[1] == 1 else np.einsum("an,an->n", slopes, moving)
