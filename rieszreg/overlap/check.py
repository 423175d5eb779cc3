"""Refuse an effect that the data do not identify."""

from __future__ import annotations

from functools import cache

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
    """Each pilot row's share of the population that the effect describes."""
    mass = np.ones(study.pilot.n) if study.pilot.weights is None else study.pilot.weights
    if effect.weight is not None:
        mass = mass * effect.weight(study.pilot_rows)
    if estimand.tilt is not None:
        mass = mass * numbers(study.sample.column(estimand.tilt.label))[study.pilot_positions]
    return mass / (mass.sum() or 1.0)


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


def check_overlap(plan: Plan, material: float = MATERIAL_SHARE) -> None:
    """`material` is the least share of rows without a needed arm that is refused."""
    study = plan.study
    if study.task.dictionary.static.width == 1:
        return
    controls = Controls(study)
    clusters = [cluster[study.pilot_positions] for cluster in study.clusters]
    discrete = {factor.label for factor in study.task.dictionary.arms}
    searches: dict[tuple[str, ...], ArmSearch] = {}

    def check_arms(estimand: Estimand, effect: Effect, needs: list[Need], least: float) -> None:
        if (key := tuple(need.label for need in needs)) not in searches:
            searches[key] = ArmSearch(controls, np.array([n.members for n in needs]), clusters)
        if found := list(searches[key].findings(needs, _mass(study, estimand, effect), least)):
            widest = max(finding.gap.share for finding in found)
            plainest = next(finding for finding in found if finding.gap.share >= 0.9 * widest)
            raise _arms_error(estimand.label, effect, needs, plainest)

    @cache
    def fixed_by(column: str) -> tuple[str, float] | None:
        return determined_by(controls, numbers(study.pilot_rows[column]))

    for estimand, effect in plan.members:
        if needs := needed_arms(study, effect):
            check_arms(estimand, effect, needs, material)
        amounts = {name: name for name in effect.moves if name not in discrete}
        if effect.per and not effect.moves:
            name, column = effect.per[0], study.task.outcomes[1]
            values = numbers(study.pilot_rows[column])
            if len(levels := np.unique(values)) == 2:
                # Partialling out weights rows by their overlap, so any overlap will do.
                everyone = np.ones(len(values), bool)
                needs = [Need(f"{name} = {show(x)}", values == x, everyone) for x in levels]
                check_arms(estimand, effect, needs, NEARLY_ALL)
            amounts[name] = column
        for name, column in amounts.items():
            if (found := fixed_by(column)) is not None:
                raise OverlapError(
                    f"{estimand.label} is not identified: {name!r} is a function of {found[0]} in "
                    f"all rows, up to {found[1]:.2%} of its variance, so it cannot change while "
                    "the controls stay fixed. Drop that control. If it is computed from "
                    f"{name}, write it as a term, such as I({name}**2), which moves with it."
                )
