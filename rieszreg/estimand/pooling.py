"""Pooling a call's fitted estimands under their headings, and leaving out the thin groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.estimand import curves
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.protocols import CountsRows, OwnPools
from rieszreg.estimand.queries import changes, weighted
from rieszreg.estimand.scales import without_a_ratio
from rieszreg.estimand.thin import for_each_group, why_too_few, within
from rieszreg.exceptions import DataError, refusal
from rieszreg.inference.means import why_unmeasurable
from rieszreg.inference.variance import Variance


def too_few(estimand: Estimand, study: Study) -> dict[str, str]:
    """Give the reason why a group gets no estimate, under its label, which may be empty."""
    if isinstance(estimand, CountsRows):
        return estimand.too_few(study)
    functionals = estimand.nuisances.stages[study.given]
    arms = {arm: rows for f in functionals for arm, rows in study.compared_arms(f).items()}
    return lacking(estimand, study, arms)


def lacking(estimand: Estimand, study: Study, arms: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Give `too_few` for an estimand whose groups each need enough of these sets of rows."""
    by, design = estimand.localization.by, estimand.design
    why = partial(why_too_few, clusters=study.clusters, remedy=estimand.wording.with_few_clusters)
    if study.given.rows:
        arms = within(arms, study.learned_from) if arms else arms
    if by is not None:
        codes = study.own(by.codes)
        members = ((group, codes == code) for code, group in enumerate(by.labels))
        reasons = {group: why(within(arms, rows), group=group) for group, rows in members}
    elif design.own_group:
        counted = np.asarray(study.weight_of(estimand.nuisances.functionals[0])) != 0
        own = within(arms if design.spans_arms else {}, counted)
        if not counted.any() and changes(estimand, estimand.localization.given["by"]):
            return {}  # no data could fill it, which `check` says
        reasons = {"": why(arms, group="") or why(own, group=design.own_group)}
    else:
        reasons = {"": why(arms, group="")}
    return {group: reason for group, reason in reasons.items() if reason}


def is_left_out(estimand: Estimand, study: Study) -> bool:
    return len(too_few(estimand, study)) == len(estimand.localization.group_labels)


def _is_among(name: str, levels: object, rows: Rows) -> np.ndarray:
    return 1.0 * (columns.codes(rows[name], levels) >= 0)


def without_thin_groups(estimand: Estimand, study: Study) -> Estimand:
    """A thin group may lack an arm, and then no weights could balance its rows."""
    by = estimand.localization.by
    if by is None or not (estimand.nuisances.moves and by.name in study.reads):
        return estimand
    thin = {} if estimand.design.other_frames else too_few(estimand, study)
    kept = by.levels[[group not in thin for group in by.labels]]
    return weighted(estimand, partial(_is_among, by.name, kept), by.name) if thin else estimand


def _thin_groups(pool: Pool) -> dict[str, str]:
    """Add to `too_few` the groups that the fit shows to be too thin."""
    local, reasons = pool.estimand.localization, too_few(pool.estimand, pool.members[0].study)
    others = [group for group in local.group_labels if group not in reasons]
    if local.along is not None:
        return (
            reasons | for_each_group(partial(curves.axis_of, pool), others if local.by else [])[1]
        )
    if not others or (local.by is None and pool.heading == Heading()):
        return reasons
    names = [pool.label(group).text for group in local.group_labels]
    found = why_unmeasurable(pool.score, pool.variance, local.group_codes(pool.variance.n), names)
    return {local.group_labels[code]: why for code, why in found.items()} | reasons


def _leaves_the_data(pool: Pool) -> bool:
    """Tell whether the pool is a point of a curve whose move has nowhere to go."""
    estimand, local = pool.estimand, pool.estimand.localization
    along = local.given.get("along")
    if along is None or pool.heading.point is None or estimand.design.stays_in_range or pool.thin:
        return False
    if not changes(estimand, along) or not curves.leaves_the_data(
        pool.members[0]["representer"], along
    ):
        return False
    if local.at is not None:
        raise DataError(
            f"{pool.label().text} is not identified: the move leaves the data. Choose other "
            "points with at=."
        )
    return True


def pooled(fitted: list[Fitted], sample: Sample, variance: Variance) -> list[Pool]:
    """Pool one call's estimands, and keep the headings that have an estimate."""
    first = fitted[0].estimand
    if isinstance(first, OwnPools):
        pools = list(first.pools(fitted[0], sample, variance))
    else:
        members: dict[Heading, list[Fitted]] = defaultdict(list)
        for member in fitted:
            for heading in member.estimand.headings:
                members[heading].append(member)
        pools = [Pool(heading, own, sample, variance) for heading, own in members.items()]
        pools = [replace(pool, thin=_thin_groups(pool)) for pool in pools]
        pools = [replace(pool, thin={**pool.thin, **without_a_ratio(pool)}) for pool in pools]
    kept = [pool for pool in pools if len(pool.groups) and not _leaves_the_data(pool)]
    reasons = {pool.label(g).text: why for pool in pools for g, why in pool.thin.items()}
    if not kept:
        otherwise = f"{first.call} has too few rows at those points. Change at=."
        raise refusal(next(iter(reasons.values()), otherwise))
    return [replace(kept[0], left_out=reasons), *kept[1:]] if reasons else kept
