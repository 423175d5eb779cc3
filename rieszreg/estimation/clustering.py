"""Of the columns that may hold a panel's units, clustering by the one with the largest errors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rieszreg.estimation.pipeline import estimate
from rieszreg.estimation.variation import check_variation
from rieszreg.exceptions import DataError, MarkedClustersError
from rieszreg.functionals.estimand import Estimand, Pool
from rieszreg.functionals.labels import Section
from rieszreg.inference.influence import Sampling, joint_spread
from rieszreg.inference.scores import averaged
from rieszreg.learners.folds import is_nested
from rieszreg.specification.specification import Specification

Fit = tuple[Specification, list[Pool]]
_FAR_MORE = 2.0  # times the variance
_ROUNDING = 1e-9  # in the log of a variance


def estimate_clustered(specification: Specification) -> Fit:
    """Fit, and put first among the specification's candidates the one that is used."""
    try:
        pools = estimate(specification)
    except MarkedClustersError:
        if not specification.candidates:
            raise
        return estimate_clustered(replace(specification, candidates=specification.candidates[1:]))
    candidates = specification.candidates
    if len(candidates) < 2:
        return specification, pools
    sections = _sections(pools)
    refits = any(_learns_from_clusters(m.estimand) for pool in pools for m in pool.members)
    best, largest = (specification, pools), _log_variance(sections, pools[0].sampling)
    for name in candidates[1:]:
        other = replace(specification, candidates=tuple(dict.fromkeys([name, *candidates])))
        sampling = other.sampling([])
        if _only_spreads_the_effect(pools, sampling):
            continue
        if refits and _log_variance(_uncorrected(sections), sampling) <= largest:
            continue
        with suppress(DataError):  # too few of those clusters carry the estimate
            own = estimate(other) if refits else _with_sampling(pools, sampling)
            size = _log_variance(_sections(own), sampling)
            if size > largest + _ROUNDING:
                best, largest = (other, own), size
    return best


def _sections(pools: Sequence[Pool]) -> list[Section]:
    return [section for pool in pools for section in pool.estimand.sections(pool)]


def _uncorrected(sections: Sequence[Section]) -> list[Section]:
    """Drop the corrections, which hold for one kind of cluster alone."""
    return [replace(each, estimates=replace(each.estimates, corrections=())) for each in sections]


def _log_variance(sections: Sequence[Section], sampling: Sampling) -> float:
    """Average over the reported estimates, which must share one covariance."""
    spread = joint_spread([section.estimates for section in sections], sampling)
    reported = [not label.panel for section in sections for label in section.labels]
    return float(np.log(np.fmax(np.diag(spread.covariance)[reported], np.finfo(float).tiny)).mean())


def _only_spreads_the_effect(pools: Sequence[Pool], other: Sampling) -> bool:
    """An effect that varies with the periods would count as noise in clusters of periods. So
    clusters that cut across the units must show far more noise in the residuals alone."""
    (units,), (cluster,) = pools[0].sampling.clusters, other.clusters
    ratios = []
    for member in (member for pool in pools for member in pool.members):
        effects = member.estimand.arm_effects
        if effects is None or is_nested(units, cluster):
            return False
        residuals = effects.crossed.within(averaged(member["regression"].residuals))
        noise = other.weighted(member["representer"].outcome_weights * residuals)
        sizes = [np.sum(np.bincount(codes, noise) ** 2) for codes in (cluster, units)]
        ratios.append(np.subtract(*np.log(np.fmax(sizes, np.finfo(float).tiny))))
    return bool(np.mean(ratios) < np.log(_FAR_MORE))


def _learns_from_clusters(estimand: Estimand) -> bool:
    """These two steps are the only ones before the scores that are shown the clusters."""
    kind = type(estimand)
    return kind.prepared is not Estimand.prepared or kind.own_pools is not Estimand.own_pools


def _with_sampling(pools: list[Pool], sampling: Sampling) -> list[Pool]:
    """Give the same fit with other clusters. The folds do not change, so no nuisance does."""
    members = [member for pool in pools for member in pool.members]
    for study in dict.fromkeys(member.study for member in members):
        check_variation(study, [m.estimand for m in members if m.study is study], sampling)
    return [replace(pool, sampling=sampling) for pool in pools]
