"""Keeping the rows where every compared arm is likely enough, by a cross-fitted propensity."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.dictionary.matrices import observations
from rieszreg.estimand.pooling import is_left_out
from rieszreg.estimand.queries import needs_controls
from rieszreg.estimation.pipeline import checked_studies
from rieszreg.exceptions import OverlapError, RieszError
from rieszreg.learners.blocks import Block
from rieszreg.learners.folds import Split
from rieszreg.limits import MIN_ROWS, ROUNDING
from rieszreg.overlap.propensity import Index, relatedness
from rieszreg.overlap.support import NEARLY_ALL
from rieszreg.plan import Choice
from rieszreg.specification.dropping import without_singletons
from rieszreg.specification.specification import Specification


def _held_out_odds(by_fold: list[Index], block: Block, fold: np.ndarray) -> np.ndarray:
    return np.array([index(block.static) for index in by_fold])[fold, np.arange(block.n)]


def propensity(study: Study, split: Split, arm: np.ndarray) -> np.ndarray:
    """Give each row's chance of the arm, from a post-lasso logit fitted outside its fold."""
    pilot, positions = study.pilot, study.pilot_positions
    by_fold = []
    for training in split.train[:, split.fold[positions]]:
        static, own = observations(pilot.static, np.flatnonzero(training)), arm[positions][training]
        (related,), _ = relatedness(static, own[None].astype(float))
        weights = None if pilot.weights is None else pilot.weights[training]
        by_fold.append(Index.select(static, own, related).logistic(static, own, weights))
    return expit(study.by_row(partial(_held_out_odds, by_fold), split.fold))


def least_variance_cutoff(chances: np.ndarray) -> float:
    """Give the cut-off with the smallest variance under constant noise, which for k rows kept is
    Σ Σ 1/chance over k² (Crump, Hotz, Imbens and Mitnik)."""
    lowest = chances.min(axis=0)
    order = np.argsort(-lowest)
    costs = np.cumsum((1 / np.maximum(chances, ROUNDING)).sum(axis=0)[order])
    best = np.argmin(costs / np.arange(1, len(order) + 1) ** 2)
    return float(np.floor(1000 * lowest[order[best]]) / 1000)


def trimmed(specification: Specification) -> Specification:
    """Keep the rows that trim= asks for. They are chosen on the studies of the whole sample."""
    options, every = specification.options, specification.estimands
    if not options.trim:
        return specification
    arms: dict[str, np.ndarray] = {}
    by_arm: list[np.ndarray] = []
    checked = checked_studies(specification, every, specification.variance(every), NEARLY_ALL)
    for (study, *_), estimands in checked:
        if study.positions is not None:
            raise RieszError(
                f"trim= has no meaning for {estimands[0].call}, whose comparisons each have a "
                "propensity score of their own. Drop the units without counterparts beforehand."
            )
        (split,) = Learning(options.folds, 1, options.learners).splits(study)
        kept = [e for e in estimands if needs_controls(e) and not is_left_out(e, study)]
        for functional in (f for e in kept for f in e.nuisances.stages[study.given]):
            for label, arm in study.compared_arms(functional).items():
                if label not in arms:
                    complement = bool(arms) and (arm ^ list(arms.values())[-1]).all()
                    by_arm.append(1 - by_arm[-1] if complement else propensity(study, split, arm))
                    arms[label] = arm
    if not arms:
        raise RieszError(
            f"trim= has no meaning for {specification.formula.calls[0].label}, which does not move "
            "rows between the arms of a discrete treatment. Leave it out; tilt= can restrict an "
            "average."
        )
    chances = np.array(by_arm)
    cutoff = least_variance_cutoff(chances) if options.trim is True else float(options.trim)
    kept = chances.min(axis=0) >= cutoff
    for label, arm in arms.items():
        count = np.count_nonzero(arm & kept)
        if count < min(MIN_ROWS, arm.sum()):
            raise OverlapError(
                f"trim={cutoff:g} keeps {kept.sum():,} of {len(kept):,} rows, only {count} with "
                f"{label}. Use a lower cut-off, or trim=True to have one chosen."
            )
    remaining = specification.keeping(np.flatnonzero(kept), "trimmed")
    if options.trim is True and cutoff:
        reason = "It gives the least variance, where the noise is constant."
        remaining = remaining.choosing(Choice("Trimmed at", f"{cutoff:g}", reason, "trim=0.05"))
    return without_singletons(replace(remaining, options=replace(options, trim=cutoff or None)))
