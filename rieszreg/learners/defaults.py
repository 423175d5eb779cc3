"""The default learners, each of which has a dense part, by ridge, and a sparse one, by the lasso.

The regression adds ridge on what its lasso leaves out. The representer is the weights of least
variance that balance the dictionary in the sample.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rieszreg.learners.nuisances import Nuisance
from rieszreg.learners.selectors import Lasso, Selector
from rieszreg.learners.training import Programs, Training
from rieszreg.learners.tuning import Loadings, fit_folds
from rieszreg.limits import MAX_DENSE_COLUMNS, ROUNDING
from rieszreg.solvers.lasso import critical_value
from rieszreg.solvers.ridge import RidgeProgram

_NOISE_RATIOS = (3.0, 0.5, 0.05)
# A product may rest on a few small values in one arm, and is then read at large ones in the other.
_SELECTED_ROWS = 4.0
_PLAIN_GAIN = 4.0  # standard errors; a chance gain would put noise into each row's effect
# The penalty that predicts best takes imbalances to cancel, and under confounding they add up. So
# a surface's is divided by about the number of its columns.
_UNDERSMOOTHING = 300
_ADDED_SIGNAL = 0.03  # what the regression may miss in all the added columns, over the noise
_SLACK = 0.05  # lets a cap give way where only huge weights would meet it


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


class Balancer:
    """It fits any representer on `training`, whose one fold is the whole sample.

    A representer never sees the outcome, so it need not be held out (Hirshberg and Wager, 2021). A
    column's imbalance is M − Gt. The dense part of t charges for its square, and the sparse part
    caps it.
    """

    def __init__(self, training: Training, loadings: Loadings) -> None:
        self._training, self._loadings = training, loadings
        self._fits: dict[Nuisance, tuple[np.ndarray, np.ndarray]] = {}  # each t, and M − Gt
        dictionary, n = training.dictionary, training.count[0]
        self._variance = variance = training.ridge_scale[0]
        self._usable = usable = ~(training.spanned[0] | training.one_armed[0] | training.free)
        listed, surface = dictionary.listed & usable, dictionary.on_surface & usable
        added = dictionary.added & usable
        self._penalties = penalties = np.where(training.free, 0.0, np.inf)
        for kind, precision in [
            (surface, training.surface_precision / _UNDERSMOOTHING),
            (listed, variance * dictionary.listed_precision),
            (added, variance * added.sum() / _ADDED_SIGNAL),
        ]:
            if np.count_nonzero(kind | (penalties < np.inf)) <= MAX_DENSE_COLUMNS:
                penalties[kind] = precision[kind] / n
        self._ridge = self._program(penalties)
        # A surface's column is weak if its prior outweighs the data.
        self._weak = dictionary.on_surface & (training.diagonal[0] * n < training.surface_precision)

    def _program(self, penalties: np.ndarray) -> RidgeProgram:
        columns = np.flatnonzero(penalties < np.inf)
        return RidgeProgram(self._training.grams.block(columns)[0], columns, penalties)

    @cached_property
    def _without_weak(self) -> RidgeProgram:
        return self._program(np.where(self._weak, np.inf, self._penalties))

    @cached_property
    def _with_listed(self) -> Training:
        """What is balanced exactly costs a regression nothing to keep. Where much of it matters,
        products with the treatment would otherwise be selected in its place."""
        dictionary = self._training.dictionary
        if dictionary.listed_precision:
            return self._training
        freed = replace(dictionary, free=dictionary.free | dictionary.listed & self._usable)
        return replace(self._training, dictionary=freed)

    def fit(self, nuisance: Nuisance, by_fold: np.ndarray) -> np.ndarray:
        """Give coefficients over (1, dictionary), from each fold's sum for M."""
        training = self._training
        (moments,) = training.means(by_fold)
        if np.abs(moments).max() > ROUNDING * np.abs(by_fold).max() / training.count[0]:
            # This raises if no weights can balance the unpenalized columns.
            Programs(Lasso(), training, by_fold).least_squares(training.free)
        # Even the true representer leaves imbalances of this size, by chance.
        level = critical_value(self._usable.sum()) / np.sqrt(training.count[0])
        (noise,) = self._loadings.relative(nuisance, self._ridge.solve(moments)[None])
        bounds = level * np.sqrt(self._variance) * np.maximum(noise, noise[0])
        bounds[~self._usable | training.dictionary.on_surface] = np.inf
        times, slack = training.grams.times, _SLACK * self._variance
        t = self._ridge.with_lasso(training.G[0], times, moments, bounds, slack)
        self._fits[nuisance] = t, moments - times(t)
        return t[None]

    def regress(
        self,
        selector: Selector,
        part: DensePart,
        regression: Nuisance,
        by_fold: np.ndarray,
        of_folds: np.ndarray,
    ) -> tuple[np.ndarray, RidgeProgram]:
        """Fit a regression on the same rows, and give the program that is its slope in M."""
        training = self._with_listed if part.listed < 1 else self._training
        if selector.penalty == "cv":  # its penalty needs held-out rows
            sparse = of_folds.mean(axis=0, keepdims=True)
        else:
            sparse = fit_folds(selector, regression, training, by_fold, lambda: self._loadings)
        (program,) = part.programs(training, sparse)
        (moments,) = training.means(by_fold)
        return sparse if part == DensePart() else program.solve(moments)[None], program

    def effective(self, representer: Nuisance, regression: RidgeProgram) -> np.ndarray | None:
        """Give the whole weight on each outcome, as coefficients, if the regression adds to it.

        The regression corrects the imbalance that is left in its columns, and brings their noise.
        A surface ends where more columns would add as much noise as they remove bias. So the noise
        of its weak columns counts twice, once for the bias of those beyond.
        """
        if representer not in self._fits:
            return None
        t, gaps = self._fits[representer]
        times, added = self._training.grams.times, regression.solve(gaps)
        if self._weak.any():
            # Other columns cancel much of their part, and the rest is orthogonal to those.
            own = self._weak * t - self._without_weak.solve(times(self._weak * t))
            return (t + (np.sqrt(2) - 1) * own + added)[None]
        return None if added @ gaps <= ROUNDING * t @ times(t) else (t + added)[None]
