"""Letting a call's effects vary with the absorbed levels, on the rows where that is identified."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows, internal
from rieszreg.estimand.arm_effects import ArmEffects, moves_between_arms, staggered_over
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.queries import weighted, with_design
from rieszreg.exceptions import OverlapError, listing
from rieszreg.learners.nuisances import Functional, Piece, Representer
from rieszreg.limits import ROUNDING
from rieszreg.solvers.effects import FixedEffects
from rieszreg.specification.specification import Specification


def stratified(specification: Specification) -> list[list[Estimand]]:
    """Give each arm its own fixed effects, in the calls that ask for it."""
    calls, effects = specification.calls, specification.effects
    if effects is None:
        return calls
    stratifier = _Stratifier(specification, effects)
    return [stratifier.call(call) if call[0].localization.by_level else call for call in calls]


class _Stratifier:
    """A call's copies for several outcomes share their functionals, and so this work."""

    def __init__(self, specification: Specification, pooled: FixedEffects) -> None:
        self._sample, self._pooled = specification.sample, pooled
        panel = specification.panel if specification.candidates or specification.clusters else None
        self._units = None if panel is None else specification.codes(panel)
        self._effects: dict[tuple[str, frozenset[int], str], ArmEffects] = {}
        self._done: dict[tuple[Functional, str], tuple[dict[str, Representer], Rows, str]] = {}

    def call(self, estimands: list[Estimand]) -> list[Estimand]:
        (name,) = estimands[0].nuisances.moves
        values = self._sample.column(name)
        arm = columns.codes(values, columns.levels(values))
        if self._pooled.within(1.0 * arm).var() <= ROUNDING * arm.var():
            return estimands  # the check of variation names the factor that fixes the treatment
        functionals = [functional for e in estimands for functional in e.nuisances.functionals]
        moves = (m for f in functionals for m in moves_between_arms(f, self._rows(f)))
        imputed = frozenset(code for _, asking, code in moves if asking.any())
        # Where a treatment stays on, its effect before adoption would be a trend read backward.
        if 1 in imputed and staggered_over(self._pooled, self._sample, arm):
            imputed -= {1}
        seen = estimands[0].outcome.seen
        key = name, imputed, seen
        if key not in self._effects:
            marked = self._sample.column(seen) != 0 if seen else None
            self._effects[key] = ArmEffects(self._pooled, arm, imputed, marked)
        return [self._estimand(estimand, self._effects[key]) for estimand in estimands]

    def _rows(self, functional: Functional) -> Rows:
        return self._sample.gather(functional.columns)

    def _estimand(self, estimand: Estimand, effects: ArmEffects) -> Estimand:
        given = estimand.nuisances.functionals[0]
        key = given, estimand.outcome.seen
        if key not in self._done:
            self._done[key] = self._representers(estimand, effects)
        representers, derived, where = self._done[key]
        headings = [
            h._replace(group=", ".join(filter(None, [h.group, where]))) for h in estimand.headings
        ]
        nuisances = estimand.nuisances | representers
        return with_design(
            replace(estimand, nuisances=nuisances, headings=tuple(headings)),
            columns=estimand.design.columns | derived,
            arm_effects=effects,
            unstratified=given,
        )

    def _representers(
        self, estimand: Estimand, effects: ArmEffects
    ) -> tuple[dict[str, Representer], Rows, str]:
        """Give the stratified representers, the columns that they read, and whom they are for."""
        functional, where = estimand.nuisances.functionals[0], ""
        rows = self._rows(functional)
        known = internal(f"identified {len(self._done)}")
        asked, arms = functional, "both arms"
        if estimand.headings[0].level:  # the arms' means are compared, so all are for the same rows
            (name,) = functional.moves
            every = (Piece(1.0, {name: level}) for level in columns.levels(rows[name]))
            asked, arms = Functional.of(*every), "every arm"
        designed = effects if effects.seen is None else replace(effects, seen=None)
        derived = {known: designed.identified(asked, rows, self._units).astype(float)}
        moves = list(moves_between_arms(functional, rows))
        counted = np.any([coefficient != 0 for coefficient, *_ in moves], axis=0)
        if not derived[known][counted].all():
            names, (treatment,) = self._pooled.names, functional.moves
            stays_on = any(asking.any() and arm not in effects.imputed for _, asking, arm in moves)
            if not derived[known][counted].any() and not estimand.headings[0].group:
                if stays_on:
                    raise OverlapError(
                        f"{estimand.call} is not identified: {treatment!r} stays on once adopted, "
                        f"so nothing shows what it would do earlier. Use att({treatment}) or did()."
                    )
                raise OverlapError(
                    f"{estimand.call} is not identified: no row that it averages over has both "
                    f"arms of {treatment!r} in its levels of {listing(names)}. Absorb a coarser "
                    f"factor, use att({treatment}) if the treated have untreated counterparts, or "
                    f"use plr({treatment}) if the effect is the same in every level."
                )
            where = f"where {' and '.join(sorted(names))} {'have' if names[1:] else 'has'} {arms}"
            where = "treated rows with untreated counterparts" if stays_on else where
            estimand = weighted(estimand, itemgetter(known), known)
        representers = {}
        for name, each in estimand.nuisances.items():
            if isinstance(each, Representer):
                direct = internal(f"strata {name} {len(self._done)}")
                derived[direct] = effects.weights(each.functional, rows | derived)
                reads = (*each.functional.reads, direct)
                whole = replace(
                    each.functional, direct=itemgetter(direct), reads=reads, stratifies=True
                )
                representers[name] = Representer(whole, each.given)
        return representers, derived, where
