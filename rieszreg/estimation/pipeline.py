"""From a specification to fitted estimands: build, plan, check, split, fit and pool."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from rieszreg.crossfit.fits import Fits
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.splits import Learning, automatic_repeats
from rieszreg.crossfit.study import Study
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.pooling import is_left_out, pooled, without_thin_groups
from rieszreg.estimand.protocols import Prepares
from rieszreg.estimand.queries import is_average
from rieszreg.estimation.checks import check_study, check_variation
from rieszreg.estimation.planning import plan_study, sharing_a_study
from rieszreg.estimation.stratifying import stratified
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Regression, Wanted, wanted_by
from rieszreg.overlap.support import MATERIAL_SHARE
from rieszreg.specification.specification import Specification


def estimate(specification: Specification) -> list[Pool]:
    """Cross-fit every estimand of the formula, and pool them under their headings."""
    options, sample = specification.options, specification.sample
    calls = stratified(specification)
    estimands = [estimand for call in calls for estimand in call]
    variance = specification.variance(estimands)
    fitted: dict[Estimand, Fitted] = {}
    repeats = options.repeats
    averages = all(is_average(e) and not e.design.batch for e in estimands)
    with closing(Progress(options.progress)) as progress:
        for studies, members in checked_studies(specification, estimands, variance):
            if isinstance(repeats, str):
                choice = automatic_repeats(studies[0], averages and options.fits_all_rows)
                studies[0].choices += (choice,)
                repeats = int(choice.value)
            learning = Learning(options.folds, repeats, options.learners)
            progress.scale = len(members) / len(estimands) / repeats
            ready = {e: _prepared(e, studies[0], sample, variance, learning) for e in members}
            fits = _cross_fit(studies, [e for e in ready.values() if e], learning, progress)
            for given, estimand in ready.items():
                named = estimand.nuisances.items() if estimand and fits else ()
                own = {name: fits[nuisance] for name, nuisance in named}
                fitted[given] = Fitted(estimand or given, studies[0], own)
    return [pool for call in calls for pool in pooled([fitted[e] for e in call], sample, variance)]


def checked_studies(
    specification: Specification,
    estimands: Sequence[Estimand],
    variance: Variance,
    material: float = MATERIAL_SHARE,
) -> Iterator[tuple[list[Study], list[Estimand]]]:
    """Yield estimands with a study for each of their stages. They come a group at a time, since a
    pilot's matrices are large."""
    for members in sharing_a_study(estimands):
        studies = []
        for given in dict.fromkeys(given for e in members for given in e.nuisances.stages):
            own = [estimand for estimand in members if given in estimand.nuisances.stages]
            studies.append(plan_study(own, given, specification, variance))
            check_variation(studies[-1], own, variance)
            check_study(studies[-1], own, specification.outcomes, material)
        yield studies, members


def _prepared(
    estimand: Estimand, study: Study, sample: Sample, variance: Variance, learning: Learning
) -> Estimand | None:
    """Give the estimand to fit, or None where no group has enough rows."""
    if is_left_out(estimand, study):
        return None
    if isinstance(estimand, Prepares):
        return estimand.prepared(study, sample, variance, learning)
    return without_thin_groups(estimand, study)


def _cross_fit(
    studies: list[Study], estimands: Sequence[Estimand], learning: Learning, progress: Progress
) -> Fits:
    """Split the rows, and learn every nuisance on each split. A batch has its own learner."""
    if estimands[0].design.batch:
        return {}
    splits, effects = learning.splits(studies[0]), estimands[0].design.arm_effects
    wanted, seen = wanted_by(e.nuisances for e in estimands), estimands[0].outcome.seen
    studies = [
        replace(s, effects=s.effects.learned_on(s.learned_from)) if s.effects and seen else s
        for s in studies
    ]

    def fit(own: list[Study], wanted: Wanted, progress: Progress | None) -> Fits:
        fits = cross_fit(own, wanted, learning.learners, splits, progress)
        for study in own:
            study.release()
        return fits

    if effects is None or not effects.leave_room:
        return fit(studies, wanted, progress)
    fits = fit([replace(studies[0], effects=effects.crossed)], wanted, progress)
    # Those fit many rows exactly, so predictions and residuals come from shared effects.
    regressions: Wanted = {each: [] for each in wanted if isinstance(each, Regression)}
    for nuisance, shared in fit(studies, regressions, None).items():
        fits[nuisance], shared.by_arm = shared, fits[nuisance]
    return fits
