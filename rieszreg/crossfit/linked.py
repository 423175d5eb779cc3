"""A regression with a link, by iteratively reweighted fits of the linear one.

The weights and the working outcome come from the fit to all rows, so every fold shares G.
A held-out value is then one Newton step away from that fit, taken without its fold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.data.columns import internal, numbers
from rieszreg.dictionary.matrices import dense
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.graph import Wanted
from rieszreg.learners.nuisances import (
    AS_OBSERVED,
    Changes,
    Functional,
    Nuisance,
    Regression,
    Representer,
)
from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.glm import Glm, GlmFit
from rieszreg.solvers.links import Link

_WORKING, _WEIGHT = internal("working outcome"), internal("working weight")
_MOST_STEPS = 6
_SETTLED = 0.1  # the most, in variances of an estimate, that a step's curvature may add to it
_LONGEST_STEP = 2.0  # on the scale of the link, for a row with too little weight to hold it
_STILL_MOVING = 0.05  # a last step in a coefficient, times its treatment's range


@dataclass(frozen=True)
class PartialRegression(Regression):
    """Its index is θ × a treatment, plus a sum over the dictionary. The nuisances beside it are
    learned under its weights."""

    treatment: str = ""
    groups: str = ""  # a column of codes, each of which has its own θ


@dataclass(frozen=True)
class Inverse:
    """A link's inverse, held to the fitted range, since an exponential extrapolates wildly."""

    link: Link
    low: float
    high: float

    def __call__(self, index: np.ndarray) -> np.ndarray:
        return self.link.mean(index.clip(self.low, self.high))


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
    working: CrossFit  # the last Newton step's, whose target leaves out θ × the treatment
    inverse: Inverse
    coefficients: np.ndarray  # each group's θ before that step
    unbounded: np.ndarray  # marks those that are infinite

    def at_pieces(self, functional: Functional) -> np.ndarray:
        return self.inverse(self.working.at_pieces(functional))


def _additive(block: Block) -> np.ndarray:
    return np.vstack([dense(block.moving[1:]), block.parts[0][1:]])


def _additive_index(slopes: np.ndarray, blocks: Blocks) -> np.ndarray:
    return np.hstack([slopes @ _additive(block) for block, _ in blocks])


def _start(study: Study, glm: Glm, linear: np.ndarray) -> GlmFit:
    """Find the controls' part on the pilot, so that few steps need the dictionary on all rows."""
    rows, candidates = study.pilot_positions, _additive(study.pilot)
    if not len(candidates):
        return glm.fit(linear)
    pilot = Glm(glm.link, glm.y[rows], glm.weights[rows], glm.effects and glm.effects.on(rows))
    slopes = pilot.select(linear[:, rows], candidates).slopes[len(linear) :]
    parts = study.map(partial(_additive_index, slopes), np.zeros(study.sample.n, bool))
    return glm.fit(linear, np.hstack(list(parts)))


def _left(fit: CrossFit) -> np.ndarray:
    return (fit.whole or fit).residuals.mean(axis=0)


def fit_with_link(
    study: Study,
    regression: Regression,
    functionals: Sequence[Functional],
    beside: Wanted,
    fit_linear: Callable[[Study, Wanted], dict[Nuisance, CrossFit]],
) -> dict[Nuisance, CrossFit]:
    """Give its fit, and any of those `beside` it that need its weights. `fit_linear` cross-fits
    nuisances that have no link."""
    link, n, counted = regression.link, study.sample.n, study.learned_from
    assert link is not None
    y = numbers(study.sample.column(regression.column)).clip(0, link.highest) * counted
    glm = Glm(link, y, study.weights * counted, study.effects)
    working, treatment = Regression(_WORKING, regression.given), None
    d, groups, linear = np.zeros(1), np.zeros(1, np.intp), np.empty((0, n))
    if isinstance(regression, PartialRegression):
        treatment, d = Regression(regression.treatment), study.sample.column(regression.treatment)
        d = d - d.mean()
        groups = study.sample.column(regression.groups) if regression.groups else groups
        members = groups == np.arange(groups.max() + 1)[:, None]
        linear = np.vstack([members * d, *members[1:]])
    elif any(isinstance(each, Representer) for each in beside):
        beside = {Representer(AS_OBSERVED, regression.given): []}  # it brings a fit on all rows
    else:
        beside = {}
    start = _start(study, glm, linear)
    count = (groups.max() + 1) * (treatment is not None)
    index, theta, change = start.index, start.slopes[:count], np.zeros(count)
    unbounded = np.abs(start.step[:count]) * np.ptp(d) > _STILL_MOVING
    for _ in range(_MOST_STEPS):
        theta = theta + change
        weights, effects, residuals = glm.linearized(index)
        target = index + residuals - (theta[groups] * d if count else 0.0)
        own = study.with_columns({_WEIGHT: np.where(counted, weights, 1.0), _WORKING: target})
        own = replace(own, weight=_WEIGHT, effects=effects)
        asked = list(functionals) if count else []
        fits = fit_linear(own, {working: asked, **beside})
        own.release()
        left, held_out = _left(fits[working]), fits[working].residuals
        if treatment is not None:
            own_d, codes = _left(fits[treatment]), np.broadcast_to(groups, n)
            sizes = np.bincount(codes, weights * own_d**2) + TINY
            change = np.bincount(codes, weights * own_d * left) / sizes * ~unbounded
            left = left - change[groups] * own_d
            held_out = held_out - change[groups] * fits[treatment].residuals
        held_out = index + residuals - held_out
        step = (residuals - left).clip(-_LONGEST_STEP, _LONGEST_STEP)
        index = index + step
        # The step misses each mean by up to half its square, as a share of the link's slope.
        if weights @ step**4 / 4 <= _SETTLED * (weights @ left**2) / n + ROUNDING:
            break
    inverse = Inverse(link, index.min() - _LONGEST_STEP, index.max() + _LONGEST_STEP)
    fit = fits.pop(working)

    def linked(fit: CrossFit, index: np.ndarray) -> LinkedFit:
        functions: list[FittedFunction] = [LinkedFunction(each, inverse) for each in fit.functions]
        parts = {"working": fit, "inverse": inverse, "coefficients": theta, "unbounded": unbounded}
        own = LinkedFit(study, regression, fit.splits, functions, inverse(index), **parts)
        for functional in functionals if treatment is None else ():
            pieces = functional.pieces(study.sample.gather(functional.columns or study.reads[:1]))
            values = own.at_pieces(functional).swapaxes(0, 1)
            terms = (piece.coefficient * at for piece, at in zip(pieces, values, strict=True))
            own.applied[functional] = sum(terms, np.zeros(index.shape))
        return own

    result = linked(fit, held_out)
    if treatment is not None:
        return fits | {regression: result}
    result.whole = fit.whole and linked(fit.whole, fit.whole.values)
    return {regression: result}
