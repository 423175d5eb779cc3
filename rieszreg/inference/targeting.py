"""What scores say of a ranking of the rows, and of a rule that assigns them actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rieszreg.inference.influence import Estimates
from rieszreg.inference.means import overall_mean
from rieszreg.inference.mixing import Mixing, Unmixed, hats
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.trees import reward_of
from rieszreg.inference.variance import Variance
from rieszreg.limits import ROUNDING

STEP = 0.05
SHARES = np.arange(1, 20) / 20


@dataclass(frozen=True)
class Ranking:
    """Each row and its ties span the shares from `start` to `stop` of their fold, highest first."""

    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, priority: np.ndarray, fold: np.ndarray, masses: np.ndarray) -> Ranking:
        """Rank within folds, since each has a model of its own. All arrays are over the rows."""
        start, stop = np.zeros(len(fold)), np.ones(len(fold))
        for k in np.flatnonzero(np.bincount(fold, masses)):
            rows = np.flatnonzero(fold == k)
            tie = np.unique(-priority[rows], return_inverse=True)[1]
            ends = np.append(0, np.bincount(tie, masses[rows]).cumsum())
            start[rows], stop[rows] = ends[tie] / ends[-1], ends[tie + 1] / ends[-1]
        return cls(start, stop)

    def in_top(self, share: float) -> np.ndarray:
        """Give each row's chance of being in the top share, if ties are broken at random."""
        if share > 1 - ROUNDING:
            return np.ones(len(self.start))
        return np.clip((share - self.start) / np.maximum(self.stop - self.start, ROUNDING), 0, 1)


def group_effects(
    score: Score, variance: Variance, ranking: Ranking, count: int
) -> list[Estimates]:
    """Estimate the mean effect in each of `count` equal groups, from the lowest ranked up."""
    members = (
        ranking.in_top((g + 1) / count) - ranking.in_top(g / count) for g in reversed(range(count))
    )
    return [overall_mean(score.times(each), variance, "A predicted group") for each in members]


def targeting_curve(score: Score, variance: Variance, ranking: Ranking) -> list[Estimates]:
    """Estimate TOC(q) = E[effect | top share q] − E[effect] at each of SHARES, and then its area.

    The contrast's weights sum to zero, so any constant may be taken from the effects. Taking the
    effect at the cut makes the influence allow for the noise in where the cut falls.
    """
    numerator, masses = averaged(score.numerator), score.masses

    def mean(terms: np.ndarray, contrast: np.ndarray) -> Estimates:
        alpha = None if score.representer is None else score.representer * contrast
        contrasted = replace(score, numerator=terms, representer=alpha)
        return overall_mean(contrasted, variance, "The targeting curve")

    points, area, area_contrast = [], np.zeros_like(score.numerator), np.zeros(variance.n)
    for share in SHARES:
        near = variance.weighted(ranking.in_top(share + STEP) - ranking.in_top(share - STEP))
        contrast = ranking.in_top(share) / share - 1
        terms = contrast * (score.numerator - masses * (near @ numerator) / (near @ masses))
        points.append(mean(terms, contrast))
        area += STEP * terms
        area_contrast += STEP * contrast
    return [*points, mean(area, area_contrast)]


def ranked_effects(
    score: Score,
    variance: Variance,
    ranking: Ranking,
    ranked: np.ndarray,
    count: int,
    mixing: Mixing | None,
) -> list[Estimates]:
    """Estimate `count` groups' effects and then the targeting curve, on the `ranked` rows."""

    def estimate(each: Score) -> list[Estimates]:
        each = each.times(ranked * 1.0)
        groups = group_effects(each, variance, ranking, count)
        return groups + targeting_curve(each, variance, ranking)

    if mixing is None:
        return estimate(score)
    rows = np.flatnonzero(ranked)
    places = (ranking.start + ranking.stop)[rows]
    unmixed = mixing.unmixed(score, np.vstack([hats(places, rows, variance.n), ~ranked]))
    return list(map(unmixed.with_noise, estimate(unmixed.score), estimate(unmixed.missed)))


def rule_gains(
    scores: Sequence[Score],
    variance: Variance,
    final: np.ndarray,
    by_fold: np.ndarray,
    held_out: np.ndarray,
    unmixed: Mapping[int, Unmixed],
) -> list[Estimates]:
    """Estimate a rule's gain over giving every row one action, for each action in turn.

    `scores` has each action's net effect, which with fixed effects gives way to its `unmixed` one.
    `final` holds the rule's action on each row, and `by_fold`, over (folds, rows), those of the
    rules learned without each fold. A row is valued at its `held_out` action, from the rule that
    never saw it. The variance of those rules' disagreement with the final one is added twice: once
    since they gain more or less than it does, and once since each was learned on the others' rows,
    which makes the folds covary.
    """
    scores = [unmixed[a].score if a in unmixed else score for a, score in enumerate(scores)]
    rewards = np.array([score.numerator for score in scores])
    alphas = np.array([score.representer for score in scores])
    mean = partial(overall_mean, variance=variance, label="The rule's gain")

    def gain(actions: np.ndarray, others: np.ndarray) -> Estimates:
        terms = reward_of(rewards, actions) - reward_of(rewards, others)
        alpha = reward_of(alphas, actions) - reward_of(alphas, others)
        estimates = mean(replace(scores[0], numerator=terms, representer=alpha))
        for action, each in unmixed.items():
            missed = each.missed.numerator * (1.0 * (actions == action) - (others == action))
            estimates = each.with_noise(estimates, mean(replace(each.missed, numerator=missed)))
        return estimates

    noise = np.mean([variance.spread([gain(final, each)]).covariance for each in by_fold])
    uniform = (np.full(variance.n, action) for action in range(len(scores)))
    return [replace(gain(held_out, others), extra_variance=2 * float(noise)) for others in uniform]
