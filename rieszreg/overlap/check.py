"""Refuse an effect that the data do not identify."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import level_codes, numbers, show
from rieszreg.exceptions import OverlapError
from rieszreg.functionals.effect import Effect
from rieszreg.overlap.amounts import determined_by
from rieszreg.overlap.arms import MATERIAL_SHARE, ArmSearch, Finding
from rieszreg.overlap.controls import Controls
from rieszreg.overlap.gaps import NEARLY_ALL, Need
from rieszreg.planning.estimands import Estimand
from rieszreg.planning.studies import Plan

_FEWEST_ROWS = 20  # of a group, for any rule to be told from chance


def needed_arms(study: Study, effect: Effect) -> list[Need]:
    """Each arm that the effect's pieces move pilot rows to."""
    pieces, n = effect.pieces(study.pilot_rows), len(study.pilot_positions)
    needs = []
    for factor in study.task.dictionary.arms:
        name, levels = factor.label, factor.levels
        assert levels is not None
        asking = np.zeros((len(levels), n), bool)
        for piece in (piece for piece in pieces if name in piece.changes):
            asking[level_codes(piece.changes[name], levels), np.arange(n)] |= piece.coefficient != 0
        codes = study.arm_codes[name][study.pilot_positions]
        needs += [
            Need(f"{name} = {show(level)}", codes == code, asking[code])
            for code, level in enumerate(levels)
            if asking[code].any() and 0 < np.count_nonzero(codes == code) < n
        ]
    return needs


def _mass(study: Study, estimand: Estimand, effect: Effect) -> np.ndarray:
    """Each pilot row's weight in the population that the effect describes."""
    mass = np.ones(study.pilot.n) if study.pilot.weights is None else study.pilot.weights
    if effect.weight is not None:
        mass = mass * effect.weight(study.pilot_rows)
    if estimand.tilt is not None:
        mass = mass * numbers(study.sample.column(estimand.tilt.label))[study.pilot_positions]
    return mass


def _arms_error(label: str, effect: Effect, needs: list[Need], finding: Finding) -> OverlapError:
    gap = finding.gap
    absent = [need.label for need, rows in zip(needs, gap.lacking, strict=True) if rows.any()]
    cause = (
        f"{label} is not identified: {gap.share:.0%} of the rows that it averages over lie "
        f"{finding.where} where no row has {', or none has '.join(absent)}."
    )
    drop = "Drop that control if it restates the treatment or follows from it"
    if gap.share >= NEARLY_ALL:
        remedy = (
            f"{drop}. If it does decide the treatment, the arms never meet, and neither trim= nor "
            "overlap weights, ato(d), can compare them."
        )
    elif effect.subsample is not None:
        remedy = f"{drop}, or keep only the units that have counterparts in the other arm."
    else:
        remedy = (
            f"{drop}. Otherwise change the target: pass trim=0.05 to keep the rows where the arms "
            "meet, use overlap weights with ato(d), or use att(d) or atu(d) if one arm has "
            "counterparts throughout."
        )
    return OverlapError(f"{cause} {remedy}")


def _populations(study: Study, estimand: Estimand) -> Iterator[tuple[str, np.ndarray]]:
    """All pilot rows, then each part that is reported alone, and so needs its own comparisons."""
    positions = study.pilot_positions
    yield "", np.arange(len(positions))
    counted = np.ones(len(positions), bool)
    if estimand.tilt is not None:
        counted = numbers(study.sample.column(estimand.tilt.label))[positions] > 0
    if (by := estimand.by) is not None:
        codes = by.codes[positions if study.positions is None else study.positions[positions]]
        for code, label in enumerate(by.labels):
            yield f" in the group {label}", np.flatnonzero(counted & (codes == code))
    elif not counted.all():
        yield " where its tilt is positive", np.flatnonzero(counted)


class _Population:
    """The checks on some of the pilot rows."""

    def __init__(self, study: Study, controls: Controls, rows: np.ndarray) -> None:
        self._study, self._controls, self._rows = study, controls.within(rows), rows
        self._searches: dict[tuple[str, ...], ArmSearch] = {}
        self._fixed: dict[str, tuple[str, float] | None] = {}

    def check_arms(
        self, label: str, effect: Effect, needs: list[Need], mass: np.ndarray, least: float
    ) -> None:
        study, rows = self._study, self._rows
        needs = [Need(need.label, need.members[rows], need.asking[rows]) for need in needs]
        if not (needs := [need for need in needs if 0 < need.members.sum() < len(rows)]):
            return
        if (key := tuple(need.label for need in needs)) not in self._searches:
            clusters = [cluster[study.pilot_positions[rows]] for cluster in study.clusters]
            arms = np.array([need.members for need in needs])
            self._searches[key] = ArmSearch(self._controls, arms, clusters)
        mass = mass[rows] / (mass[rows].sum() or 1.0)
        if found := list(self._searches[key].findings(needs, mass, least)):
            widest = max(finding.gap.share for finding in found)
            plainest = next(finding for finding in found if finding.gap.share >= 0.9 * widest)
            raise _arms_error(label, effect, needs, plainest)

    def check_amount(self, label: str, effect: Effect, name: str, column: str) -> None:
        amount = numbers(self._controls.rows[column])
        if not np.ptp(amount) and len(amount) < self._study.pilot.n:
            raise OverlapError(
                f"{label} is not identified: {name!r} never varies in its rows. Merge or drop "
                "those rows."
            )
        if column not in self._fixed:
            self._fixed[column] = determined_by(self._controls, amount)
        if (found := self._fixed[column]) is not None:
            # A functional that leaves its treatment out of the regression takes no term in it.
            remedy = f"use deriv({name}) and write" if name in effect.absorbs else "write"
            raise OverlapError(
                f"{label} is not identified: {name!r} is a function of {found[0]} in "
                f"all rows, up to {found[1]:.2%} of its variance, so it cannot change while "
                "the controls stay fixed. Drop that control. If it is computed from "
                f"{name}, {remedy} it as a term, such as I({name}**2), which moves with it."
            )


def check_overlap(plan: Plan, material: float = MATERIAL_SHARE) -> None:
    """`material` is the least share of rows without a needed arm that is refused."""
    study = plan.study
    if study.task.dictionary.static.width == 1:
        return
    controls = Controls(study)
    everyone = _Population(study, controls, np.arange(controls.n))
    discrete = {factor.label for factor in study.task.dictionary.arms}
    for estimand, effect in plan.members:
        comparisons = [(needed_arms(study, effect), material)]
        amounts = {name: name for name in effect.moves if name not in discrete}
        if effect.per and not effect.moves:
            name, column = effect.per[0], study.task.outcomes[1]
            values = numbers(study.pilot_rows[column])
            if len(levels := np.unique(values)) == 2:
                # Partialling out weights rows by their overlap, so any overlap will do.
                asking = np.ones(len(values), bool)
                needs = [Need(f"{name} = {show(x)}", values == x, asking) for x in levels]
                comparisons.append((needs, NEARLY_ALL))
            amounts[name] = column
        mass = _mass(study, estimand, effect)
        for where, rows in _populations(study, estimand):
            if where and len(rows) < _FEWEST_ROWS:
                continue
            population = _Population(study, controls, rows) if where else everyone
            for needs, least in comparisons:
                population.check_arms(estimand.label + where, effect, needs, mass, least)
            for name, column in amounts.items():
                population.check_amount(estimand.label + where, effect, name, column)
