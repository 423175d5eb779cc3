"""The dense part of the default regression: ridge on what the lasso leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rieszreg.learners.training import Training
from rieszreg.limits import MAX_DENSE_COLUMNS
from rieszreg.solvers.lava import RidgeProgram

_NOISE_RATIOS = (3.0, 0.5, 0.05)
# A product may rest on a few small values in one arm, and is then read at large ones in the other.
_SELECTED_ROWS = 4.0
_PLAIN_GAIN = 4.0  # standard errors; a chance gain would put noise into each row's effect


class DensePart(NamedTuple):
    """It says which columns join a lasso's. A ratio is the noise over what a kind explains."""

    selected: float = 0.0  # the ridge penalty, in rows, on the added columns that it selected
    listed: float = np.inf
    added: float = np.inf
    surface: bool = False

    def programs(self, training: Training, sparse: np.ndarray) -> Iterator[RidgeProgram]:
        """Yield each fold's program, with little or no penalty on the columns of `sparse`."""
        dictionary, precision = training.dictionary, np.full(sparse.shape, np.inf)
        for kind, ratio in (dictionary.listed, self.listed), (dictionary.added, self.added):
            if ratio < np.inf:
                precision[:, kind] = ratio * kind.sum() * training.ridge_scale[:, kind].mean(axis=0)
        if self.surface:
            precision[:, dictionary.on_surface] = training.surface_precision[dictionary.on_surface]
        precision[training.spanned | training.one_armed] = np.inf
        used = (sparse != 0) | training.free
        precision[used] = (self.selected * dictionary.added * training.ridge_scale)[used]
        columns = np.flatnonzero((precision < np.inf).any(axis=0))
        blocks, penalties = training.grams.block(columns), precision / training.count[:, None]
        for block, own in zip(blocks, penalties, strict=True):
            yield RidgeProgram(block, columns, own)

    def refit(self, training: Training, by_fold: np.ndarray, sparse: np.ndarray) -> np.ndarray:
        """Add this part to a lasso's coefficients, over (folds, dictionary)."""
        if self == DensePart():
            return sparse
        each = zip(self.programs(training, sparse), training.means(by_fold), strict=True)
        return np.array([program.solve(moments) for program, moments in each])


def choose_dense_part(
    training: Training, by_fold: np.ndarray, sparse: np.ndarray
) -> tuple[DensePart, np.ndarray]:
    """Give the dense part with the least held-out loss, and the folds' fits with it."""
    dictionary, unselected = training.dictionary, (sparse == 0).any(axis=0) & ~training.free
    best = DensePart(_SELECTED_ROWS)
    fits = best.refit(training, by_fold, sparse)
    losses = training.grams.losses(fits, by_fold)

    def improves(errors: float = 0.0, **change: Any) -> bool:
        """Take a change if the folds' mean gain is over this many standard errors."""
        nonlocal best, fits, losses
        part = best._replace(**change)
        trial = part.refit(training, by_fold, sparse)
        gains = losses - training.grams.losses(trial, by_fold)
        if gains.mean() <= errors * gains.std() / np.sqrt(max(len(gains) - 1, 1)):
            return False
        best, fits, losses = part, trial, losses - gains
        return True

    def follow(kind: str, errors: float) -> None:
        for ratio in _NOISE_RATIOS:
            if not improves(errors, **{kind: ratio}):
                return

    if (unselected & dictionary.listed).any() and dictionary.listed.sum() <= MAX_DENSE_COLUMNS:
        follow("listed", 0.0)
        # Any ridge erases a small difference between controls, which least squares would find.
        if not dictionary.listed_precision:
            improves(listed=0.0)
    has_room = np.count_nonzero(~dictionary.on_surface) <= MAX_DENSE_COLUMNS
    if (unselected & dictionary.added).any() and has_room:
        follow("added", _PLAIN_GAIN)
    if dictionary.on_surface.any():
        improves(surface=True)
    return best, fits
