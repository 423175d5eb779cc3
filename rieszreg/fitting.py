"""From bound inputs to scored targets: plan each study, cross-fit it, and collect the rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rieszreg.crossfit.folds import combine
from rieszreg.crossfit.selectors import Selector
from rieszreg.exceptions import DataError
from rieszreg.overlap.check import check_overlap
from rieszreg.planning.estimands import Estimand, build_estimand
from rieszreg.planning.intake import Intake, cluster_codes
from rieszreg.planning.options import Options
from rieszreg.planning.splits import automatic_repeats, draw_splits
from rieszreg.planning.studies import plan_study, share_dictionaries
from rieszreg.progress import Progress
from rieszreg.scores import Fitted
from rieszreg.targets import Target, targets_of


def _with_required_clusters(intake: Intake, estimands: list[Estimand]) -> Intake:
    """Rows of one unit are never independent, whatever else the user clusters by."""
    for name in dict.fromkeys(e.cluster for x in estimands for e in x.effects if e.cluster):
        if not intake.clusters:
            intake = replace(intake, clusters=(name,))
            continue
        unit = cluster_codes(intake.sample.column(name), name)
        for label, cluster in zip(intake.clusters, intake.sampling().clusters, strict=True):
            if combine([unit, cluster], len(unit)).max() > unit.max():
                raise DataError(
                    f"cluster={label!r} splits the rows of one {name}. Cluster by {name!r}, or "
                    "by variables that are constant within it."
                )
    return intake


def build_estimands(intake: Intake, options: Options) -> tuple[list[Estimand], Intake]:
    """The intake comes back with the columns and clusters that the functionals added."""
    estimands = []
    for call in intake.calls:
        estimand, intake = build_estimand(
            call, intake, not isinstance(options.regression, Selector)
        )
        estimands.append(estimand)
    return estimands, _with_required_clusters(intake, estimands)


def fit_targets(intake: Intake, options: Options) -> tuple[Intake, list[Target]]:
    estimands, intake = build_estimands(intake, options)
    sampling = intake.sampling()
    groups = share_dictionaries(estimands)
    repeats = 1 if intake.folds else options.repeats
    fitted: dict[int, list[Fitted]] = {}
    progress = Progress(options.progress)
    try:
        for members in groups:
            plan = plan_study(members, estimands, intake, sampling, options)
            check_overlap(plan)
            study = plan.study
            repeats = automatic_repeats(study) if isinstance(repeats, str) else repeats
            progress.scale = 1 / len(groups) / repeats
            traced = [i for i, (estimand, _) in enumerate(members) if estimand.traces_representer]
            splits = draw_splits(study, plan.strata, intake.folds, options, repeats)
            seeds = np.random.SeedSequence(options.seed).generate_state(repeats) // 2
            fits = [
                study.fit(split, options.riesz, options.regression, traced, int(seed), progress)
                for split, seed in zip(splits, seeds, strict=True)
            ]
            study.release()
            for i, (estimand, _) in enumerate(members):
                fitted.setdefault(id(estimand), []).append(Fitted(study, fits, i))
    finally:
        progress.close()
    each = [targets_of(x, fitted[id(x)], intake.sample, sampling) for x in estimands]
    return intake, [target for targets in each for target in targets]
