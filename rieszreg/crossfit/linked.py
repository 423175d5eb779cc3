"""A regression with a link, by iteratively reweighted fits of the linear one.

The weights and the working outcome come from the mean of the folds' fits, so every fold shares G.
A held-out value is then one Newton step away from the fit to all rows, taken without its fold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal, numbers
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.graph import Wanted
from rieszreg.learners.nuisances import Changes, Functional, Nuisance, Regression
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.links import MOST_STEPS, Link

_WORKING, _WEIGHT = internal("working outcome"), internal("working weight")
_SETTLED = 1e-3  # the change in the mean loss, as a share of the outcome's mean
_LONGEST_STEP = 3.0  # on the scale of the link; it keeps a separated row's weight from vanishing


@dataclass(frozen=True)
class LinkedFunction:
    """The function is the inverse link of another."""

    index: FittedFunction
    link: Link

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        index = self.index.held_out(block, fold)
        return lambda changes: self.link.mean(index(changes))

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        return self.link.mean(self.index.by_fold(block, changes))


def reweighted(study: Study, slope: np.ndarray) -> Study:
    """Copy a study, with its weights multiplied by a link's slope."""
    weights = study.weights * slope
    weights /= weights.mean()
    effects = study.effects and FixedEffects(study.effects.codes, weights, study.effects.names)
    return replace(study.with_columns({_WEIGHT: weights}), weight=_WEIGHT, effects=effects)


def fit_with_link(
    study: Study,
    regression: Regression,
    functionals: Sequence[Functional],
    splits: list[Split],
    fit_linear: Callable[[Study, Wanted], dict[Nuisance, CrossFit]],
) -> CrossFit:
    """`fit_linear` cross-fits regressions that have no link."""
    link, y = regression.link, numbers(study.sample.column(regression.column))
    assert link is not None
    weights, working = study.weights * study.learned_from, Regression(_WORKING, regression.given)
    mean = np.average(y, weights=weights)
    index, loss = link.index((y + mean) / 2), np.inf
    for _ in range(MOST_STEPS):
        slope, target = link.linearized(y, index)
        own = reweighted(study, slope).with_columns({_WORKING: target})
        fit = fit_linear(own, {working: []})[working]
        index += (fit.in_sample() - index).clip(-_LONGEST_STEP, _LONGEST_STEP)
        before, loss = loss, np.average(link.loss(y, index), weights=weights)
        if abs(before - loss) < _SETTLED * mean:
            break
    own.release()
    functions: list[FittedFunction] = [LinkedFunction(each, link) for each in fit.functions]
    linked = CrossFit(study, regression, splits, functions, link.mean(fit.values), index=fit)
    for functional in functionals:
        pieces = functional.pieces(study.sample.gather(functional.columns or study.reads[:1]))
        values = linked.at_pieces(functional).swapaxes(0, 1)
        terms = (piece.coefficient * at for piece, at in zip(pieces, values, strict=True))
        linked.applied[functional] = sum(terms, np.zeros(fit.values.shape))
    return linked
