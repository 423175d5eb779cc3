"""The means of a pool's score, with what fixed effects add to their noise."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.protocols import HasRowEffects
from rieszreg.inference.influence import Estimates
from rieszreg.inference.means import overall_mean
from rieszreg.inference.mixing import Mixing, indicators
from rieszreg.inference.scores import Score, averaged


def mixing_of(pool: Pool) -> Mixing | None:
    """Say how any fixed effects mix the rows' scores."""
    fitted, *others = pool.members
    effects = fitted.study.effects
    if effects is None or others or not isinstance(pool.estimand, HasRowEffects):
        return None
    own = pool.estimand.design.arm_effects
    if own is not None and len(own.imputed) < 2:
        return None  # the rows that it averages over enter by their own outcomes
    overall = overall_mean(pool.score, pool.variance, pool.label().text).values
    residuals = fitted.residuals(overall)
    weight, tilt = fitted["representer"].outcome_weights, pool.estimand.localization.tilt
    if own is None:
        change, response = pool.estimand.unit_change(fitted)
        return Mixing(effects, pool.variance, change, response, weight, residuals, tilt)
    functional = fitted["representer"].functional
    if fitted["regression"].by_arm is not None:  # its slopes leave the levels' effects
        slopes = {n: f.by_arm.without_offsets() for n, f in fitted.fits.items() if f.by_arm}
        residuals = replace(fitted, fits=slopes).residuals(overall)
    rows = fitted.study.sample.gather(functional.columns)
    return own.mixing(functional, rows, pool.variance, weight, residuals)


def averages(pool: Pool) -> Section:
    """Give the reported means of the pool's own score."""
    score, local = pool.score, pool.estimand.localization
    section = pool.means(score)
    if pool.estimand.design.arm_effects is not None:
        return replace(section, estimates=_with_hidden_noise(pool, score, section.estimates))
    mixing = None if local.by is None and local.tilt is None else mixing_of(pool)
    if mixing is None:
        return section
    codes = local.group_codes(pool.variance.n)
    estimates = mixing.estimates(score, indicators(codes), lambda s: pool.means(s).estimates)
    return replace(section, estimates=estimates)


def _with_hidden_noise(pool: Pool, score: Score, estimates: Estimates) -> Estimates:
    """Count the noise in each arm's fixed effects, where clusters do not show it."""
    fitted, effects, variance = pool.members[0], pool.estimand.design.arm_effects, pool.variance
    if effects is None or any(map(effects.nest_with, variance.clusters)):
        return estimates
    representer, influence = fitted["representer"], estimates.line(0)
    alpha = variance.weighted(representer.outcome_weights) / variance.weighted(score.masses).sum()
    weight = fitted.study.weight_of(representer.functional)
    counted = np.ones(variance.n, bool) if weight is None else weight != 0
    residuals = averaged(fitted.residuals(estimates.values))
    hidden = effects.hidden_variance(alpha, residuals, influence, counted)
    # That takes the place of the factor for the degrees of freedom that are absorbed.
    influence *= np.sqrt(variance.residual_share)
    return replace(estimates, parts=[(None, influence[None])], extra_variance=hidden)
