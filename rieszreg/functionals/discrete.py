"""Functionals of a treatment with a few levels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.data.columns import is_binary, show
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.design import REFERENCE, nuisances_of
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import Heading, Section
from rieszreg.estimand.populations import averaged_over
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.learners.nuisances import Functional, Piece, Representer


def difference(name: str, level: Any, base: Any, among: Any = None) -> Functional:
    """Give f at `level` minus f at `base`, averaged over everyone or over the arm `among`."""
    weight = None if among is None else indicator(name, among)
    return Functional.of(Piece(1.0, {name: level}), Piece(-1.0, {name: base}), weight=weight)


def mean_at(name: str, level: Any, heading: Heading) -> Estimand:
    """Give the mean outcome, had everyone the same level."""
    functional = Functional.of(Piece(1.0, {name: level}))
    return LinearFunctional(
        nuisances=nuisances_of(functional), headings=(heading._replace(level=True),)
    )


class Contrast(LinearFunctional):
    """A difference between two arms."""

    def sections(self, pool: Pool) -> Iterator[Section]:
        """A risk difference lies within ±1, though weights of the wrong sign can take it past."""
        outcome = pool.members[0]["regression"].outcome
        reach = np.ptp(outcome) if is_binary(outcome) and not self.design.scale else np.inf
        for section in super().sections(pool):
            within = section.estimates.by_repeat.clip(-reach, reach)
            yield replace(section, estimates=replace(section.estimates, by_repeat=within))


def _contrasts(data: Inputs, d: Any, ref: Any, among: str, scale: Any) -> list[Estimand]:
    arms = data.arms(d)
    estimands: list[Estimand] = []
    for level, base, label in arms.contrasts(ref):
        arm = {"all": None, "treated": level, "untreated": base}[among]
        contrast = difference(arms.name, level, base, arm)
        nuisances = nuisances_of(contrast)
        if scale is not None and among != "untreated":  # their mean is that of the outcome as it is
            untreated = Functional.of(Piece(1.0, {arms.name: base}), weight=contrast.weight)
            nuisances |= {REFERENCE: Representer(untreated)}
        estimand = Contrast(nuisances=nuisances, headings=(Heading(label),))
        estimands.append(on_scale(estimand, scale, data.call))
    return estimands


@builtin(
    "ATE",
    "ATE of {d}",
    meaning="This is the average effect of {d} on {outcome}, {whom}. It is causal if {d} is as "
    "good as random{given}.",
)
def ate(
    data: Inputs, d: Any, ref: Any = None, *, scale: Any = None, to: Any = None
) -> list[Estimand]:
    """The average effect is E[γ(1, Z) − γ(0, Z)]."""
    return [averaged_over(each, to) for each in _contrasts(data, d, ref, "all", scale)]


@builtin(
    "ATT",
    "ATT of {d}",
    meaning="This is the average effect of {d} on {outcome}, among the treated. It is causal if "
    "{d} is as good as random{given}.",
)
def att(data: Inputs, d: Any, ref: Any = None, *, scale: Any = None) -> list[Estimand]:
    """The effect on the treated is E[γ(1, Z) − γ(0, Z) | D = 1]."""
    return _contrasts(data, d, ref, "treated", scale)


@builtin(
    "ATU",
    "ATU of {d}",
    meaning="This is the average effect that {d} would have on {outcome} among the untreated. It "
    "is causal if {d} is as good as random{given}.",
)
def atu(data: Inputs, d: Any, ref: Any = None, *, scale: Any = None) -> list[Estimand]:
    """The effect on the untreated is E[γ(1, Z) − γ(0, Z) | D = 0]."""
    return _contrasts(data, d, ref, "untreated", scale)


@builtin(
    "",
    "Mean outcome at {d} =",
    meaning="Each row is the mean of {outcome}, had all rows that level of {d}. It is causal if "
    "{d} is as good as random{given}.",
)
def apo(data: Inputs, d: Any) -> list[Estimand]:
    """The average potential outcome at each level k is E[γ(k, Z)]."""
    arms = data.arms(d)
    return [mean_at(arms.name, level, Heading(show(level))) for level in arms.levels]
