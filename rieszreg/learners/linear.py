"""A function that is a sum over the dictionary, as the selectors fit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Changes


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
