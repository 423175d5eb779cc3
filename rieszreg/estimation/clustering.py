"""Of the columns that may hold a panel's units, clustering by the one with the largest errors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.protocols import OwnPools, Prepares
from rieszreg.estimation.checks import check_variation
from rieszreg.estimation.pipeline import estimate
from rieszreg.exceptions import ClustersError, DataError, MarkedClustersError
from rieszreg.inference.scores import averaged
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import is_nested
from rieszreg.limits import ROUNDING
from rieszreg.plan import Choice
from rieszreg.specification.dependence import Sites
from rieszreg.specification.specification import Specification
from rieszreg.specification.units import CLUSTERED_BY

Fit = tuple[Specification, list[Pool]]
_FAR_MORE = 2.0  # times the variance


def estimate_clustered(specification: Specification) -> Fit:
    """Fit, and record in the plan which of the candidates is used."""
    try:
        specification, pools = _with_largest_errors(specification)
    except ClustersError as error:
        if isinstance(specification.dependence, Sites):
            raise type(error)(
                f"{error} Here the clusters are the blocks of neighbouring rows that vcov= makes. "
                "A smaller lags= or km= makes them finer."
            ) from None
        raise
    used, tried = pools[0].variance.cluster_names, specification.candidates[1:]
    if used and not specification.clusters:
        reason = "Its levels are units, whose rows share their shocks."
        choice = Choice(CLUSTERED_BY, used[0], reason, "cluster=, or cluster=False", False)
        specification = specification.choosing(choice)
    if tried:
        reason = "They give no larger errors."
        choice = Choice("Also tried as clusters", ", ".join(tried), reason, "cluster=")
        specification = specification.choosing(choice)
    return specification, pools


def _with_largest_errors(specification: Specification) -> Fit:
    """Put first among the specification's candidates the one that is used."""
    try:
        pools = estimate(specification)
    except MarkedClustersError:
        if not specification.candidates:
            raise
        return _with_largest_errors(specification.choosing(candidates=specification.candidates[1:]))
    candidates = specification.candidates
    if len(candidates) < 2:
        return specification, pools
    sections = _sections(pools)
    # No other step before the scores is shown the clusters.
    refits = any(isinstance(pool.estimand, Prepares | OwnPools) for pool in pools)
    # The corrections hold for one kind of cluster alone.
    bare = [replace(each, estimates=replace(each.estimates, corrections=())) for each in sections]
    best, largest = (specification, pools), _log_variance(sections, pools[0].variance)
    for name in candidates[1:]:
        other = specification.choosing(candidates=tuple(dict.fromkeys([name, *candidates])))
        variance = other.variance([])
        if _only_spreads_the_effect(pools, variance):
            continue
        if refits and _log_variance(bare, variance) <= largest:
            continue
        with suppress(DataError):  # too few of those clusters carry the estimate
            own = estimate(other) if refits else _with_variance(pools, variance)
            size = _log_variance(_sections(own), variance)
            if size > largest + ROUNDING:
                best, largest = (other, own), size
    return best


def _sections(pools: Sequence[Pool]) -> list[Section]:
    return [section for pool in pools for section in pool.estimand.sections(pool)]


def _log_variance(sections: Sequence[Section], variance: Variance) -> float:
    """Average over the reported estimates, which must share one covariance."""
    spread = variance.spread([section.estimates for section in sections])
    reported = [not label.subtable for section in sections for label in section.labels]
    return float(np.log(np.fmax(np.diag(spread.covariance)[reported], np.finfo(float).tiny)).mean())


def _only_spreads_the_effect(pools: Sequence[Pool], other: Variance) -> bool:
    """An effect that varies with the periods would count as noise in clusters of periods. So
    clusters that cut across the units must show far more noise in the residuals alone."""
    (units,), (cluster,) = pools[0].variance.clusters, other.clusters
    ratios = []
    for member in (member for pool in pools for member in pool.members):
        effects = member.estimand.design.arm_effects
        if effects is None or is_nested(units, cluster):
            return False
        residuals = effects.crossed.within(averaged(member["regression"].residuals))
        noise = other.weighted(member["representer"].outcome_weights * residuals)
        sizes = [np.sum(np.bincount(codes, noise) ** 2) for codes in (cluster, units)]
        ratios.append(np.subtract(*np.log(np.fmax(sizes, np.finfo(float).tiny))))
    return bool(np.mean(ratios) < np.log(_FAR_MORE))


def _with_variance(pools: list[Pool], variance: Variance) -> list[Pool]:
    """Give the same fit with other clusters. The folds do not change, so no nuisance does."""
    members = [member for pool in pools for member in pool.members]
    for study in dict.fromkeys(member.study for member in members):
        check_variation(study, [m.estimand for m in members if m.study is study], variance)
    return [replace(pool, variance=variance) for pool in pools]
