"""Keeping the rows where every compared arm is likely enough, by a cross-fitted propensity."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from rieszreg.crossfit.folds import Split
from rieszreg.crossfit.study import Study
from rieszreg.crossfit.task import FOLD, Task
from rieszreg.data.columns import Rows
from rieszreg.dictionary.matrices import observations
from rieszreg.exceptions import OverlapError, RieszError
from rieszreg.fitting import build_estimands
from rieszreg.functionals.effect import MIN_ROWS
from rieszreg.overlap.check import check_overlap
from rieszreg.overlap.gaps import NEARLY_ALL
from rieszreg.overlap.propensity import Index, relatedness
from rieszreg.planning.intake import Intake
from rieszreg.planning.options import Options
from rieszreg.planning.splits import draw_splits
from rieszreg.planning.studies import plan_study, share_dictionaries


def _held_out_odds(task: Task, by_fold: list[Index], rows: Rows) -> np.ndarray:
    parts = []
    for span, block in task.blocks(rows):
        odds = np.array([index(block.static) for index in by_fold])
        parts.append(odds[rows[FOLD][span], np.arange(block.n)])
    return np.concatenate(parts)


def propensity(study: Study, split: Split, arm: np.ndarray) -> np.ndarray:
    """Each row's chance of the arm, from a post-lasso logit fitted outside its fold."""
    pilot, positions = study.pilot, study.pilot_positions
    by_fold = []
    for training in split.train[:, split.fold[positions]]:
        static, own = observations(pilot.static, np.flatnonzero(training)), arm[positions][training]
        (related,), _ = relatedness(static, own[None].astype(float))
        weights = None if pilot.weights is None else pilot.weights[training]
        by_fold.append(Index.select(static, own, related).logistic(static, own, weights))
    scoring = partial(_held_out_odds, study.task.portable, by_fold)
    parts = study.sample.assign({FOLD: split.fold}).map(scoring, [*study.task.reads, FOLD])
    return expit(np.concatenate(list(parts)))


def least_variance_cutoff(chances: np.ndarray) -> float:
    """The cut-off with the smallest variance under constant noise, which for k rows kept is
    Σ Σ 1/chance over k² (Crump, Hotz, Imbens and Mitnik)."""
    lowest = chances.min(axis=0)
    order = np.argsort(-lowest)
    costs = np.cumsum((1 / np.maximum(chances, 1e-12)).sum(axis=0)[order])
    best = np.argmin(costs / np.arange(1, len(order) + 1) ** 2)
    return float(np.floor(1000 * lowest[order[best]]) / 1000)


def _arms_and_chances(intake: Intake, options: Options) -> tuple[dict[str, np.ndarray], np.ndarray]:
    estimands, intake = build_estimands(intake, options)
    arms: dict[str, np.ndarray] = {}
    chances: list[np.ndarray] = []
    for members in share_dictionaries(estimands):
        if members[0][1].subsample is not None:
            raise RieszError(
                f"trim= has no meaning for {members[0][0].label}, whose comparisons each have a "
                "propensity score of their own. Drop the units without counterparts beforehand."
            )
        plan = plan_study(members, estimands, intake, intake.sampling(), options)
        check_overlap(plan, NEARLY_ALL)
        study = plan.study
        (split,) = draw_splits(study, plan.strata, intake.folds, options, 1)
        for label, arm in (a for i in range(len(members)) for a in study.compared_arms(i).items()):
            if label not in arms:
                complement = bool(arms) and (arm ^ list(arms.values())[-1]).all()
                chances.append(1 - chances[-1] if complement else propensity(study, split, arm))
                arms[label] = arm
    if not arms:
        raise RieszError(
            f"trim= has no meaning for {estimands[0].label}, which does not move rows between the "
            "arms of a discrete treatment. Leave it out; tilt= can restrict an average."
        )
    return arms, np.array(chances)


def trimmed(intake: Intake, options: Options) -> tuple[Intake, Options]:
    """The rows that are left, and the options with the cut-off that was used."""
    arms, chances = _arms_and_chances(intake, options)
    cutoff = least_variance_cutoff(chances) if options.trim is True else float(options.trim or 0)
    kept = chances.min(axis=0) >= cutoff
    for label, arm in arms.items():
        if (count := np.count_nonzero(arm & kept)) < min(MIN_ROWS, arm.sum()):
            raise OverlapError(
                f"trim={cutoff:g} keeps {kept.sum():,} of {len(kept):,} rows, only {count} with "
                f"{label}. Use a lower cut-off, or trim=True to have one chosen."
            )
    return intake.subset(np.flatnonzero(kept), "trimmed"), replace(options, trim=cutoff or None)
