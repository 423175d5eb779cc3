"""Checking a study before it is fitted: each estimand's own checks, and those of the controls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.dictionary.matrices import dense, observations
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.localization import Localization
from rieszreg.estimand.pooling import too_few
from rieszreg.exceptions import DataError
from rieszreg.limits import ROWS_FOR_A_RULE
from rieszreg.overlap.requirements import ArmsMeet, Population
from rieszreg.overlap.support import Need

_NOBODY_IS_SEEN = "No weights can stand in for those rows. Leave them out, or pass missing='drop'."


def check_study(
    study: Study, estimands: Sequence[Estimand], outcomes: Mapping[str, str], material: float
) -> None:
    """`material` is the least share of rows without a needed arm that is refused."""
    # What holds for one outcome's estimands holds for their copies.
    estimands = [
        estimand for estimand in estimands if estimand.outcome.column == estimands[0].outcome.column
    ]
    thin = {estimand: too_few(estimand, study) for estimand in estimands}
    left = [e for e in estimands if len(thin[e]) < len(e.localization.group_labels)]
    for estimand in estimands:
        if not any(other.localization is estimand.localization for other in left):
            estimand.check(study)  # a mistake in the call is the likelier cause
            raise DataError(next(iter(thin[estimand].values())))
    estimands = left
    for estimand in estimands:
        estimand.check(study)
    if study.dictionary.static.width == 1:
        return
    if study.positions is None:
        for column in filter(study.pilot_rows.__contains__, outcomes):
            _check_outcome_has_no_copy(study, column, outcomes[column])
    everyone = Population(study, np.arange(study.pilot.n), material)
    for estimand in estimands:
        local, requirements = estimand.localization, list(estimand.requirements(study))
        if study.given.rows and study.given.rows == estimand.outcome.seen:
            requirements += _outcomes_reach(study, estimand)
        tilt = np.ones(study.pilot.n)
        if local.tilt is not None:
            tilt = study.own(local.tilt)[study.pilot_positions]
        if local.by is not None:
            reported = np.array([group not in thin[estimand] for group in local.by.labels])
            tilt = tilt * reported[study.own(local.by.codes)[study.pilot_positions]]
        for requirement in requirements:
            requirement.check(everyone, tilt, estimand.call)
        for where, rows in _reported_parts(study, local, tilt > 0):
            if len(rows) >= ROWS_FOR_A_RULE:
                population = Population(study, rows, material)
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


def _reported_parts(
    study: Study, local: Localization, counted: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the pilot rows of each part that is reported alone, and so needs its own overlap."""
    if local.by is not None:
        codes = study.own(local.by.codes)[study.pilot_positions]
        for code, label in enumerate(local.by.labels):
            yield f"in the group {label}", np.flatnonzero(counted & (codes == code))
    elif not counted.all():
        yield "where its tilt is positive", np.flatnonzero(counted)


def _check_outcome_has_no_copy(study: Study, column: str, outcome: str) -> None:
    """Refuse a control that rises and falls with the outcome, as wage does with log wage."""
    pilot = study.pilot
    y = pilot.rows[column]
    static = study.dictionary.static
    found = static.learned_positions()
    suspects = np.setdiff1d(np.arange(static.width), found).astype(int)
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
            f"The control {study.dictionary.static.names()[suspects[0]]!r} is the outcome "
            f"{outcome!r} in other units. Leave it out of the controls."
        )
