"""Checking a study before it is fitted: its estimands, its controls and its treatments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.dictionary.matrices import dense, observations
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.pooling import too_few
from rieszreg.estimand.queries import needs_controls
from rieszreg.exceptions import ClustersError, DataError, OverlapError, listing, refusal
from rieszreg.inference.variance import Variance
from rieszreg.limits import MIN_ARM_CLUSTERS, ROUNDING, ROWS_FOR_A_RULE
from rieszreg.overlap.requirements import ArmsMeet, Population
from rieszreg.overlap.support import Need
from rieszreg.specification.levels import is_fixed_by

_NOBODY_IS_SEEN = "No weights can stand in for those rows. Leave them out, or pass missing='drop'."


def check_study(
    study: Study, estimands: Sequence[Estimand], outcomes: Mapping[str, str], material: float
) -> None:
    """`material` is the least share of rows without a needed arm that is refused."""
    # What holds for one outcome's estimands holds for their copies.
    estimands = [e for e in estimands if e.outcome.column == estimands[0].outcome.column]
    thin = {estimand: too_few(estimand, study) for estimand in estimands}
    left = [e for e in estimands if len(thin[e]) < len(e.localization.group_labels)]
    for estimand in estimands:
        if not any(other.localization is estimand.localization for other in left):
            estimand.check(study)  # a mistake in the call is the likelier cause
            raise refusal(next(iter(thin[estimand].values())))
    for estimand in left:
        estimand.check(study)
    if study.dictionary.static.width == 1:
        return
    if study.positions is None:
        for column in filter(study.pilot_rows.__contains__, outcomes):
            _check_outcome_has_no_copy(study, column, outcomes[column])
    everyone = Population(study, np.arange(study.pilot.n), material)
    for estimand in left:
        _check_overlap(everyone, estimand, thin[estimand])


def _check_overlap(everyone: Population, estimand: Estimand, thin: Collection[str]) -> None:
    """Each part of the rows that is reported alone needs its own overlap too."""
    study, local = everyone.study, estimand.localization
    requirements, pilot = list(estimand.requirements(study)), study.pilot_positions
    if study.given.rows and study.given.rows == estimand.outcome.seen:
        requirements += _outcomes_reach(study, estimand)
    tilt = np.ones(len(pilot)) if local.tilt is None else study.own(local.tilt)[pilot]
    parts = {} if tilt.all() else {"where its tilt is positive": tilt > 0}
    if local.by is not None:
        codes, labels = study.own(local.by.codes)[pilot], local.by.labels
        tilt = tilt * np.array([group not in thin for group in labels])[codes]
        parts = {f"in the group {g}": (tilt > 0) & (codes == i) for i, g in enumerate(labels)}
    for requirement in requirements:
        requirement.check(everyone, tilt, estimand.call)
    for where, rows in parts.items():
        if rows.sum() >= ROWS_FOR_A_RULE:
            population = Population(study, np.flatnonzero(rows), everyone.material)
            for requirement in requirements:
                requirement.check(population, tilt, f"{estimand.call} {where}")


def _outcomes_reach(study: Study, estimand: Estimand) -> Iterator[ArmsMeet]:
    """Require rows that have the outcome, in each arm and wherever the estimand averages."""
    seen, remedy = study.learned_from[study.pilot_positions], _NOBODY_IS_SEEN
    for functional in estimand.nuisances.stages[study.given]:
        meet = ArmsMeet.of(study, functional, "")
        needs = [Need(f"{n.label} and an outcome", n.members & seen, n.asking) for n in meet.needs]
        needs = needs or [Need("an outcome", seen, np.ones(len(seen), bool))]
        yield replace(meet, needs=needs, if_a_control=remedy, if_decided=remedy)


def _check_outcome_has_no_copy(study: Study, column: str, outcome: str) -> None:
    """Refuse a control that rises and falls with the outcome, as wage does with log wage."""
    pilot, static, y = study.pilot, study.dictionary.static, study.pilot.rows[column]
    suspects = np.setdiff1d(np.arange(static.width), static.learned_positions()).astype(int)
    tails = [term.matrix(pilot.rows) for term in static.terms if term.factors[0].is_tail]
    unused = ~study.learned_from[study.pilot_positions]
    ordinary = np.flatnonzero(~np.vstack([unused, *tails]).any(axis=0))
    for rows in (ordinary[:30], ordinary):
        order = rows[np.argsort(y[rows])]
        steps = np.sign(np.diff(dense(observations(pilot.static, order)[suspects]), axis=1))
        expected = np.sign(np.diff(y[order]))
        agreement = np.abs(steps @ expected)
        ordered = (agreement == np.abs(steps).sum(axis=1)) & (agreement >= 0.95 * expected.sum())
        suspects = suspects[ordered]
        if not len(suspects):
            return
    if expected.any():
        raise DataError(
            f"The control {static.names()[suspects[0]]!r} is the outcome "
            f"{outcome!r} in other units. Leave it out of the controls."
        )


def check_variation(study: Study, estimands: Sequence[Estimand], variance: Variance) -> None:
    """Check each column that an estimand moves or partials out."""
    if study.positions is not None or (study.effects is None and not variance.clusters):
        return
    calls = {
        (name, e.localization): e
        for e in estimands
        for name in (*e.nuisances.moves, *e.design.excluded)
        if needs_controls(e)
    }
    for (name, local), estimand in calls.items():
        values, by, call = study.sample.column(name), local.by, estimand.call
        if study.effects is not None:
            _check_is_not_determined(study, name, call)
            parts = {"": np.ones(variance.n, bool)}
            if by is not None:
                thin = too_few(estimand, study)
                kept = [(i, group) for i, group in enumerate(by.labels) if group not in thin]
                parts |= {f" in the group {group}": by.codes == i for i, group in kept}
            for factor, codes in zip(study.effects.names, study.effects.codes, strict=True):
                varies = columns.varies_in_its_level(values, codes)
                for where, rows in parts.items():
                    what = f"{name!r} varies within a level of {factor}"
                    _check_count(varies & rows, variance, call + where, what)
        if name not in study.arm_codes and columns.is_binary(values):
            for arm in columns.levels(values):
                _check_count(values == arm, variance, call, f"{name} = {columns.show(arm)}")


def _check_is_not_determined(study: Study, name: str, call: str) -> None:
    values, effects = study.sample.column(name), study.effects
    assert effects is not None
    if name in study.arm_codes:
        lines = study.arm_codes[name] == np.unique(study.arm_codes[name])[1:, None]
    else:
        lines = (values.codes if columns.is_labels(values) else columns.numbers(values))[None]
    lines = lines - lines.mean(axis=1, keepdims=True)
    if (effects.within(lines).var(axis=1) <= ROUNDING * lines.var(axis=1)).any():
        pairs = zip(effects.names, effects.codes, strict=True)
        alone = [factor for factor, codes in pairs if is_fixed_by(values, codes)]
        raise OverlapError(
            f"{call} is not identified: {name!r} is a function of the fixed effects "
            f"{listing(alone[:1] or effects.names)}, so it cannot change while they stay fixed. "
            "Drop that factor, or use a coarser one within which the treatment varies."
        )


def _check_count(rows: np.ndarray, variance: Variance, label: str, what: str) -> None:
    if not rows.any():
        raise OverlapError(
            f"{label} is not identified: there is no row where {what}. Merge or drop those rows."
        )
    for count, name in zip(variance.counts_among(rows), variance.cluster_names, strict=True):
        if count < MIN_ARM_CLUSTERS:
            raise ClustersError(
                f"Too few clusters for {label}: {what} in only {count} of the clusters by "
                f"{name}, and inference needs {MIN_ARM_CLUSTERS}. So few clusters cannot show how "
                "noisy the estimate is. Use data with more such clusters. For one or two treated "
                "units in a panel, use a synthetic control: synth(d, time=, unit=)."
            )
