"""From a specification to fitted estimands: build, plan, check, split, fit and pool."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.passes import Wanted
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.splits import Learning, automatic_repeats, draw_splits, learner_seeds
from rieszreg.crossfit.study import Study
from rieszreg.crossfit.within import fitter_for
from rieszreg.estimation.checks import check_study
from rieszreg.estimation.planning import plan_study, sharing_a_study
from rieszreg.estimation.stratifying import stratified
from rieszreg.estimation.trimming import trimmed
from rieszreg.estimation.variation import check_variation
from rieszreg.exceptions import DataError
from rieszreg.functionals.definition import wanted_by
from rieszreg.functionals.estimand import Estimand, Fitted, Pool
from rieszreg.functionals.labels import Heading
from rieszreg.inference.influence import Sampling
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Nuisance, Regression
from rieszreg.overlap.arms import MATERIAL_SHARE
from rieszreg.overlap.gaps import NEARLY_ALL
from rieszreg.specification.absorbing import without_singletons
from rieszreg.specification.specification import Specification


def estimate(specification: Specification) -> list[Pool]:
    """Cross-fit every estimand of the formula, and pool them under their headings."""
    options = specification.options
    calls = stratified(specification.estimands(), specification)
    estimands = [estimand for call in calls for estimand in call]
    sampling = specification.sampling(estimands)
    fitted: dict[Estimand, Fitted] = {}
    pooled: dict[Estimand, list[Pool]] = {}
    repeats = options.repeats
    from_all_rows = options.fits_all_rows and all(
        e.is_average and not e.subsample for e in estimands
    )
    with closing(Progress(options.progress)) as progress:
        for study, members in checked_studies(specification, estimands, sampling):
            repeats = (
                automatic_repeats(study, from_all_rows) if isinstance(repeats, str) else repeats
            )
            learning = Learning(
                options.folds, repeats, options.seed, options.riesz, options.regression
            )
            for estimand in members:
                pooled[estimand] = estimand.own_pools(
                    study, specification.sample, sampling, learning
                )
            if not pooled[members[0]]:
                progress.scale = len(members) / len(estimands) / repeats
                fitted |= _cross_fit(study, members, sampling, learning, progress)
    pools = []
    for call in calls:
        pools += pooled.get(call[0]) or _pools([fitted[e] for e in call], specification, sampling)
    return pools


def after_trimming(specification: Specification) -> Specification:
    """Keep the rows that trim= asks for. They are chosen on the studies of the whole sample."""
    if not specification.options.trim:
        return specification
    estimands = [estimand for call in specification.estimands() for estimand in call]
    sampling = specification.sampling(estimands)
    studies = checked_studies(specification, estimands, sampling, NEARLY_ALL)
    return without_singletons(trimmed(specification, studies))


def checked_studies(
    specification: Specification,
    estimands: Sequence[Estimand],
    sampling: Sampling,
    material: float = MATERIAL_SHARE,
) -> Iterator[tuple[Study, list[Estimand]]]:
    """Yield each study with its estimands, one at a time, since a pilot's matrices are large."""
    for members in sharing_a_study(estimands):
        study = plan_study(members, estimands, specification, sampling)
        check_variation(study, members, sampling)
        check_study(study, members, specification.outcomes, material)
        yield study, members


def _cross_fit(
    study: Study,
    estimands: Sequence[Estimand],
    sampling: Sampling,
    learning: Learning,
    progress: Progress,
) -> dict[Estimand, Fitted]:
    """Split a study's rows, and learn every nuisance of its estimands on each split."""
    splits = list(draw_splits(study, learning.folds, learning.seed, learning.repeats))
    seeds = learner_seeds(learning.seed, learning.repeats)
    residuals = partial(_residuals, study, learning, splits[0], seeds[0])
    fitted = {e: Fitted(e, study, {}) for e in estimands if e.is_left_out(study)}
    estimands = [estimand for estimand in estimands if estimand not in fitted]
    ready = [estimand.prepared(study, sampling, residuals) for estimand in estimands]
    wanted, effects = wanted_by(ready), estimands[0].arm_effects

    def fit(own: Study, wanted: Wanted, progress: Progress) -> dict[Nuisance, CrossFit]:
        fits = fitter_for(own, wanted, learning.riesz, learning.regression, progress).fit(
            splits, seeds
        )
        own.release()
        return fits

    if effects is None or not effects.leave_room:
        fits = fit(study, wanted, progress)
    else:
        fits = fit(replace(study, effects=effects.crossed), wanted, progress)
        # Those fit many rows exactly, so predictions and residuals come from shared effects.
        regressions: Wanted = {each: [] for each in wanted if isinstance(each, Regression)}
        for nuisance, shared in fit(study, regressions, Progress()).items():
            fits[nuisance], shared.by_arm = shared, fits[nuisance]
    for given, estimand in zip(estimands, ready, strict=True):
        named = {name: fits[nuisance] for name, nuisance in estimand.nuisances.items()}
        fitted[given] = Fitted(estimand, study, named)
    return fitted


def _residuals(
    study: Study, learning: Learning, split: Split, seed: int, regressions: list[Nuisance]
) -> np.ndarray:
    wanted: Wanted = {regression: [] for regression in regressions}
    fitter = fitter_for(study, wanted, learning.riesz, learning.regression, Progress())
    fits = fitter.fit([split], [seed])
    return np.array([fits[regression].residuals[0] for regression in regressions])


def _pools(fitted: list[Fitted], specification: Specification, sampling: Sampling) -> list[Pool]:
    """Pool one call's estimands, and keep the headings that have an estimate."""
    members: dict[Heading, list[Fitted]] = defaultdict(list)
    for member in fitted:
        for heading in member.estimand.headings:
            members[heading].append(member)
    pools = [Pool(heading, own, specification.sample, sampling) for heading, own in members.items()]
    kept = [pool for pool in pools if len(pool.groups)]
    reasons = {pool.label(g).text: why for pool in pools for g, why in pool.thin.items()}
    if not kept:
        otherwise = f"{fitted[0].estimand.call} has too few rows at those points. Change at=."
        raise DataError(next(iter(reasons.values()), otherwise))
    return [replace(kept[0], left_out=reasons), *kept[1:]] if reasons else kept
