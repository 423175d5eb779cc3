"""What the data must show to identify an estimand, checked on a population of pilot rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import level_codes, numbers, show
from rieszreg.exceptions import OverlapError
from rieszreg.learners.nuisances import Functional
from rieszreg.overlap.amounts import determined_by
from rieszreg.overlap.arms import ArmSearch, Gap, Needs
from rieszreg.overlap.controls import PilotControls
from rieszreg.overlap.support import NEARLY_ALL, Need


class Population:
    """Some of the pilot's rows. Estimands that share it share the searches in it too.

    `material` is the least share of rows without a needed arm that is refused.
    """

    def __init__(self, study: Study, rows: np.ndarray, material: float) -> None:
        self.study, self.rows, self.material = study, rows, material
        self.controls = controls = PilotControls(study, rows)
        self.cause_of = cache(lambda name: determined_by(controls, numbers(controls.rows[name])))

    @cached_property
    def search(self) -> ArmSearch:
        positions = self.study.pilot_positions[self.rows]
        clusters = [cluster[positions] for cluster in self.study.clusters]
        return ArmSearch(self.controls.without_trends(), clusters)


@dataclass(frozen=True)
class ArmsMeet:
    """Each row that asks for an arm must have counterparts in it. Arrays are over pilot rows."""

    needs: list[Need]
    mass: np.ndarray | None  # each row's weight in the average, if they differ
    remedy: str
    material: float | None = None  # in place of the population's own
    if_decided: str = ""  # the remedy where a control decides the arm, if not the usual ones
    if_a_control: str = "Drop that control if it restates the treatment or follows from it."

    @classmethod
    def of(cls, study: Study, functional: Functional, remedy: str) -> ArmsMeet:
        """Require each arm that the functional's pieces move rows to."""
        pieces, n = study.pilot.pieces(functional), study.pilot.n
        needs = []
        for factor in study.dictionary.arms:
            name, levels = factor.label, factor.levels
            assert levels is not None
            asking = np.zeros((len(levels), n), bool)
            for piece in (piece for piece in pieces if name in piece.changes):
                moved_to = level_codes(piece.changes[name], levels)
                asking[moved_to, np.arange(n)] |= piece.coefficient != 0
            codes = study.arm_codes[name][study.pilot_positions]
            for code in np.flatnonzero(asking.any(axis=1)):
                needs.append(Need(f"{name} = {show(levels[code])}", codes == code, asking[code]))
        mass = study.pilot.weights
        if functional.weight is not None:
            mass = functional.weight(study.pilot_rows) * (1.0 if mass is None else mass)
        return cls(needs, mass, remedy)

    def check(self, population: Population, tilt: np.ndarray, label: str) -> None:
        rows = population.rows
        needs = [Need(need.label, need.members[rows], need.asking[rows]) for need in self.needs]
        needs = [need for need in needs if 0 < need.members.sum() < len(rows)]
        if not needs:
            return
        mass = (tilt if self.mass is None else tilt * self.mass)[rows]
        material = self.material or population.material
        found = list(population.search.findings(Needs(needs, mass / (mass.sum() or 1)), material))
        if found:
            widest = max(gap.share for gap in found)
            plainest = next(gap for gap in found if gap.share >= 0.9 * widest)
            raise self._error(label, needs, plainest)

    def _error(self, label: str, needs: list[Need], gap: Gap) -> OverlapError:
        remedy = self.remedy
        absent = [need.label for need, rows in zip(needs, gap.lacking, strict=True) if rows.any()]
        if gap.share >= NEARLY_ALL:
            remedy = (
                "If it does decide the treatment, the arms never meet, and neither trim= nor "
                "overlap weights, ato(d), can compare them. Where a group and a period decide it, "
                "use did(), or absorb both, as in 'y ~ plr(d) | x | group + period'."
            )
        remedy = f"{self.if_a_control} {remedy}".strip()
        if gap.threshold_in:
            remedy = (
                "The treatment is a threshold rule in that control, so the arms never meet. Use "
                f"rd({gap.threshold_in}, cutoff=...) for the effect at the threshold. Drop that "
                "control only if it follows from the treatment."
            )
        if self.if_decided and (gap.threshold_in or gap.share >= NEARLY_ALL):
            remedy = self.if_decided
        return OverlapError(
            f"{label} is not identified: {gap.share:.0%} of the rows that it averages over lie "
            f"{gap.where} where no row has {', or none has '.join(absent)}. {remedy}"
        )


@dataclass(frozen=True)
class Varies:
    """A continuous treatment, whose values are in `column`, must vary at given controls."""

    name: str
    column: str
    remedy: str  # completes "... it as a term"
    everywhere: bool = field(default=True, kw_only=True)  # or some rows are enough

    def check(self, population: Population, tilt: np.ndarray, label: str) -> None:
        name, amount = self.name, numbers(population.controls.rows[self.column])
        if not np.ptp(amount) and len(amount) < population.study.pilot.n:
            raise OverlapError(
                f"{label} is not identified: {name!r} never varies in its rows. Merge or drop "
                "those rows."
            )
        found = population.cause_of(self.column)
        if found is not None and (found.everywhere or self.everywhere):
            where = "all rows" if found.everywhere else "the rows where that is not zero"
            raise OverlapError(
                f"{label} is not identified: {name!r} is a function of {found.name} in "
                f"{where}, up to {found.left:.2%} of its variance, so it cannot change while "
                "the controls stay fixed. Drop that control. If it is computed from "
                f"{name}, {self.remedy} it as a term, such as I({name}**2), which moves with it."
            )


Requirement = ArmsMeet | Varies
