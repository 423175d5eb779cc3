"""A regression with a link, by iteratively reweighted fits of the linear one.

The weights and the working outcome come from the fit to all rows, so every fold shares G.
A held-out value is then one Newton step away from that fit, taken without its fold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rieszreg.crossfit.fits import CrossFit, Fits
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal, numbers
from rieszreg.dictionary.matrices import dense
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.nuisances import (
    AS_OBSERVED,
    Changes,
    Functional,
    Nuisance,
    Regression,
    Representer,
    Wanted,
)
from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.glm import LONGEST_STEP, NEWTON_STEPS, Elementwise, Glm, GlmFit

_WORKING, _WEIGHT = internal("working outcome"), internal("working weight")
_SETTLED = 0.1  # the most, in variances of an estimate, that a step's curvature may add to it


@dataclass(frozen=True)
class PartialRegression(Regression):
    """Its index is θ × a treatment, plus a sum over the dictionary. The nuisances beside it are
    learned under its weights."""

    treatment: str = ""
    groups: str = ""  # a column of codes, each of which has its own θ


@dataclass(frozen=True)
class Inverse:
    """It takes an index to a mean, within limits, since an exponential extrapolates wildly."""

    mean: Elementwise
    low: float
    high: float

    def __call__(self, index: np.ndarray) -> np.ndarray:
        return self.mean(index.clip(self.low, self.high))


@dataclass(frozen=True)
class LinkedFunction:
    index: FittedFunction
    inverse: Inverse

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        index = self.index.held_out(block, fold)
        return lambda changes: self.inverse(index(changes))

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        return self.inverse(self.index.by_fold(block, changes))


@dataclass(eq=False, kw_only=True)
class LinkedFit(CrossFit):
    working: CrossFit  # the last Newton step's, whose target leaves out θ × any treatment
    inverse: Inverse
    coefficients: np.ndarray = field(default_factory=lambda: np.zeros(0))  # each θ before the step
    unbounded: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # those infinite

    @classmethod
    def of(cls, study: Study, nuisance: Nuisance, working: CrossFit, inverse: Inverse) -> LinkedFit:
        functions: list[FittedFunction] = [LinkedFunction(f, inverse) for f in working.functions]
        values = inverse(working.values)
        return cls(
            study, nuisance, working.splits, functions, values, working=working, inverse=inverse
        )

    def at_pieces(self, functional: Functional) -> np.ndarray:
        return self.inverse(self.working.at_pieces(functional))

    def apply(self, functionals: Sequence[Functional]) -> None:
        for functional in functionals:
            rows = self.study.sample.gather(functional.columns or self.study.reads[:1])
            pieces, at_pieces = functional.pieces(rows), self.at_pieces(functional).swapaxes(0, 1)
            terms = (p.coefficient * own for p, own in zip(pieces, at_pieces, strict=True))
            self.applied[functional] = sum(terms, np.zeros(self.values.shape))


def _additive(block: Block) -> np.ndarray:
    return np.vstack([dense(block.moving[1:]), block.parts[0][1:]])


def _additive_index(slopes: np.ndarray, block: Block) -> np.ndarray:
    return slopes @ _additive(block)


def _start(study: Study, glm: Glm, linear: np.ndarray) -> GlmFit:
    """Find the controls' part on the pilot, so that few steps need the dictionary on all rows."""
    rows, candidates = study.pilot_positions, _additive(study.pilot)
    if not len(candidates):
        return glm.fit(linear)
    pilot = Glm(glm.link, glm.y[rows], glm.weights[rows], glm.effects and glm.effects.on(rows))
    slopes = pilot.select(linear[:, rows], candidates).slopes[len(linear) :]
    return glm.fit(linear, study.by_row(partial(_additive_index, slopes)))


def _left(fit: CrossFit) -> np.ndarray:
    return (fit.whole or fit).residuals.mean(axis=0)


class _Reweighting:
    """It holds the index on all rows, and each group's θ, which is zero without a treatment."""

    def __init__(self, study: Study, regression: Regression) -> None:
        self.study, self.regression, link = study, regression, regression.link
        assert link is not None
        y, weights = numbers(study.sample.column(regression.column)), study.weights
        if study.given.rows:
            y, weights = y * study.learned_from, weights * study.learned_from
        if not 0 <= y.min() <= y.max() <= link.highest:  # as another fit's values may be
            y = y.clip(0, link.highest)
        self.glm = Glm(link, y, weights, study.effects)
        self.treatment, self.d, self.groups = None, np.zeros(1), np.zeros(1, np.intp)
        linear = np.empty((0, len(y)))
        if isinstance(regression, PartialRegression):
            d = study.sample.column(regression.treatment)
            self.treatment, self.d = Regression(regression.treatment), d - d.mean()
            if regression.groups:
                self.groups = study.sample.column(regression.groups)
            members = self.groups == np.arange(self.groups.max() + 1)[:, None]
            linear = np.vstack([members * self.d, *members[1:]])
        start, count = _start(study, self.glm, linear), self.groups.max() + 1
        self.index, self.unbounded = start.index, start.unbounded[:count]
        self.theta = start.slopes[:count] if self.treatment else np.zeros(1)

    def working_study(self) -> Study:
        """Give the study in which a step is a linear regression."""
        weights, effects, target = self.glm.linearized(self.index)
        target += self.index - self.theta[self.groups] * self.d
        weights = np.where(self.study.learned_from, weights / weights.mean(), 1.0)
        own = self.study.with_columns({_WEIGHT: weights, _WORKING: target})
        return replace(own, weight=_WEIGHT, effects=effects)

    def step(self, fits: Fits, is_last: bool) -> Fits | None:
        """Move the index by the working study's fits, and give the final ones if it has settled."""
        fit = fits.pop(Regression(_WORKING, self.regression.given))
        change = np.zeros(1)
        fit.study.release()
        weights, left = fit.study.weights * self.study.learned_from, _left(fit)
        target, held_out = fit.outcome + self.theta[self.groups] * self.d, fit.residuals
        if self.treatment:
            own, codes = _left(fits[self.treatment]), np.broadcast_to(self.groups, len(left))
            sizes = np.bincount(codes, weights * own**2) + TINY
            change = np.bincount(codes, weights * own * left) / sizes * ~self.unbounded
            left -= change[self.groups] * own
            held_out -= change[self.groups] * fits[self.treatment].residuals
        # Steps that do not predict better would only chase a few events toward separation.
        helps = np.mean(held_out**2 @ weights) < weights @ (target - self.index) ** 2
        step = (target - left - self.index).clip(-LONGEST_STEP, LONGEST_STEP)
        self.index += step
        # The step misses each mean by up to half its square, as a share of the link's slope.
        missed = weights @ np.square(step * step) / 4
        allowed = _SETTLED * (weights @ left**2) / weights.sum() + ROUNDING
        if helps and missed > allowed and not is_last:
            self.theta = self.theta + change
            return None
        low, high = self.index.min() - LONGEST_STEP, self.index.max() + LONGEST_STEP
        inverse = Inverse(self.glm.link.mean, low, high)
        linked = LinkedFit.of(self.study, self.regression, fit, inverse)
        if self.treatment:
            linked.values = inverse(target - held_out)
            linked.coefficients, linked.unbounded = self.theta, self.unbounded
            return fits | {self.regression: linked}
        linked.whole = fit.whole and LinkedFit.of(self.study, self.regression, fit.whole, inverse)
        return {self.regression: linked}


def fit_with_link(
    study: Study,
    regression: Regression,
    functionals: list[Functional],
    beside: Wanted,
    fit_linear: Callable[[Study, Wanted], Fits],
) -> Fits:
    """Give its fit, and any of those `beside` it that need its weights. `fit_linear` cross-fits
    nuisances that have no link."""
    model, working = _Reweighting(study, regression), Regression(_WORKING, regression.given)
    wanted: dict[Nuisance, list[Functional]] = {working: []}
    if model.treatment:
        wanted = {working: functionals, **beside}
    elif any(isinstance(each, Representer) for each in beside):
        wanted[Representer(AS_OBSERVED, regression.given)] = []  # it brings a fit on all rows
    fits, steps = None, 0
    while fits is None:
        steps += 1
        fits = model.step(fit_linear(model.working_study(), wanted), steps == NEWTON_STEPS)
    for each in () if model.treatment else fits[regression].with_companions:
        assert isinstance(each, LinkedFit)
        each.apply(functionals)
    return fits
