"""The default representer: the weights of least variance that balance the dictionary in the sample.

It never sees the outcome, so it need not be held out (Hirshberg and Wager, 2021). A column's
imbalance is M − Gt. The dense part of t charges for its square, and the sparse part caps it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from rieszreg.learners.dense import DensePart
from rieszreg.learners.nuisances import Nuisance
from rieszreg.learners.selectors import Lasso, Selector
from rieszreg.learners.training import Programs, Training
from rieszreg.learners.tuning import Loadings, fit_folds
from rieszreg.limits import MAX_DENSE_COLUMNS, ROUNDING
from rieszreg.solvers.lava import RidgeProgram
from rieszreg.solvers.screening import critical_value

# The penalty that predicts best takes imbalances to cancel, and under confounding they add up. So
# a surface's is divided by about the number of its columns.
_UNDERSMOOTHING = 300
_ADDED_SIGNAL = 0.03  # what the regression may miss in all the added columns, over the noise
_SLACK = 0.05  # lets a cap give way where only huge weights would meet it


class Balancer:
    """It fits any representer on `training`, whose one fold is the whole sample."""

    def __init__(self, training: Training, loadings: Loadings) -> None:
        self._training, self._loadings = training, loadings
        self._variance = training.ridge_scale[0]
        self._usable = ~(training.spanned[0] | training.one_armed[0] | training.free)
        self._fits: dict[Nuisance, tuple[np.ndarray, np.ndarray]] = {}  # each t, and M − Gt

    @cached_property
    def _penalties(self) -> np.ndarray:
        training, variance, usable = self._training, self._variance, self._usable
        dictionary, n = training.dictionary, training.count[0]
        listed, surface = dictionary.listed & usable, dictionary.on_surface & usable
        added = dictionary.added & usable
        penalties = np.where(training.free, 0.0, np.inf)
        for kind, precision in [
            (surface, training.surface_precision / _UNDERSMOOTHING),
            (listed, variance * dictionary.listed_precision),
            (added, variance * added.sum() / _ADDED_SIGNAL),
        ]:
            if np.count_nonzero(kind | (penalties < np.inf)) <= MAX_DENSE_COLUMNS:
                penalties[kind] = precision[kind] / n
        return penalties

    def _program(self, penalties: np.ndarray) -> RidgeProgram:
        columns = np.flatnonzero(penalties < np.inf)
        return RidgeProgram(self._training.grams.block(columns)[0], columns, penalties)

    @cached_property
    def _ridge(self) -> RidgeProgram:
        return self._program(self._penalties)

    @cached_property
    def _weak(self) -> np.ndarray:
        """It marks a surface's columns whose prior outweighs the data."""
        training = self._training
        is_weak = training.diagonal[0] * training.count[0] < training.surface_precision
        return training.dictionary.on_surface & is_weak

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
