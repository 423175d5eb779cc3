"""The gap between two groups, split as Kitagawa, Oaxaca and Blinder do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.estimand.average import Average
from rieszreg.estimand.contract import Estimand, Fitted
from rieszreg.estimand.design import Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import DataError
from rieszreg.functionals.discrete import difference
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional, Piece, Representer
from rieszreg.limits import MAX_NUMERIC_ARMS, TINY
from rieszreg.overlap.requirements import ArmsMeet, Requirement

_WORDING = Wording(
    "The explained part is what the reference group's regression makes of the groups' different "
    "controls, and the unexplained part is the rest. Neither is a claim about causes.",
    without_overlap="Or keep the rows where the groups meet, as trim=0.05 does.",
    without_fixed_effects="they would explain part of the gap. List the factor in C() instead.",
    no_curve="{call} has no curve along {variable}. Compare ranges of it, with by=.",
)
_PARTS_THE_GROUPS = "Drop or coarsen that control, or take the other group as ref=."


class Decomposition(Average):
    """The unexplained part is E[Y − γ(0, X) | G = 1]. Every score is over that group's rows."""

    def requirements(self, study: Study) -> Iterator[Requirement]:
        meet = ArmsMeet.of(study, self.nuisances.functionals[0], self.wording.without_overlap)
        decided = "Drop that control, which tells the groups apart."
        yield replace(meet, if_a_control=_PARTS_THE_GROUPS, if_decided=decided)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        study, local = fitted.study, self.localization
        own, other = (study.weight_of(fitted[name].functional) for name in ("own", "base"))
        assert own is not None and other is not None
        weights = study.weights * (1.0 if local.tilt is None else local.tilt)
        codes = local.group_codes(study.sample.n)

        def per_reference_row(values: np.ndarray) -> np.ndarray:
            sizes = np.bincount(codes, weights * other)
            return (np.bincount(codes, weights * values) / np.maximum(sizes, TINY))[codes]

        reference = fitted.term(representer="base")
        mean, odds = per_reference_row(averaged(reference)), per_reference_row(own)
        total = fitted.term(representer="own") - own * mean - odds * (reference - other * mean)
        alpha = fitted["own"].outcome_weights - odds * fitted["base"].outcome_weights
        unexplained = fitted.over(own[None])
        return [
            replace(unexplained, numerator=total, representer=alpha),
            Score(total - unexplained.numerator, own[None]),
            unexplained,
        ]


@builtin(
    "", "Gap by {group}", meaning="The rows split the difference in mean {outcome} by {group}."
)
def gap(data: Inputs, group: Any, ref: Any = None) -> list[Estimand]:
    """The total is a group's mean outcome less the reference group's."""
    name = data.name(group)
    values = data.sample.column(name)
    if not columns.is_labels(values) and len(columns.levels(values)) > MAX_NUMERIC_ARMS:
        raise DataError(
            f"{data.call} compares a few groups, but {name!r} has {len(columns.levels(values)):,} "
            f"values. Write a condition, as in gap({name} > {show(np.median(values))})."
        )
    groups, estimands = data.arms(group), list[Estimand]()
    for level, base, label in groups.contrasts(ref):
        means = {
            key: Representer(Functional.of(Piece(1.0, {name: each}), weight=indicator(name, each)))
            for key, each in (("own", level), ("base", base))
        }
        parts = (", ".join(filter(None, [label, p])) for p in ("total", "explained", "unexplained"))
        estimand = Decomposition(
            nuisances=nuisances_of(difference(name, level, base, among=level)) | means,
            headings=tuple(map(Heading, parts)),
            design=Design(stands_alone=True, own_slopes=True, absorbs_controls=False),
            wording=_WORDING,
        )
        estimands.append(estimand)
    return estimands
