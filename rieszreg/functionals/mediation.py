"""Natural direct and indirect effects, with no model of the mediators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rieszreg.crossfit.study import Study
from rieszreg.estimand.average import Average
from rieszreg.estimand.contract import Estimand, Fitted
from rieszreg.estimand.design import OUTCOME, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import FormulaError
from rieszreg.functionals.discrete import difference
from rieszreg.inference.scores import Score
from rieszreg.learners.nuisances import Derived, Functional, Given, Piece, Regression, Representer
from rieszreg.overlap.requirements import ArmsMeet, Requirement

_WORDING = Wording(
    "The direct effect holds the mediators at their untreated values, and the indirect effect is "
    "the rest. Both assume that nothing unobserved, and nothing that the treatment changes, "
    "confounds the mediators and the outcome.",
    without_fixed_effects="its fits are nested. List the factor among the controls, in C().",
)
_PARTS_THE_ARMS = (
    "Leave out any mediator that tells the arms apart: its effect cannot be told from the "
    "treatment's."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mediation(Average):
    """The direct effect is E[ E[γ(1, M, X) − γ(0, M, X) | D = 0, X] ]."""

    on_untreated: Functional  # the contrast, on the rows whose mediators it is taken at

    def requirements(self, study: Study) -> Iterator[Requirement]:
        if study.given.terms:
            # A mediator is meant to part the arms, so it is enough that most rows meet.
            meet = ArmsMeet.of(study, self.on_untreated, "")
            yield replace(meet, material=0.5, if_a_control=_PARTS_THE_ARMS)
        else:
            yield ArmsMeet.of(study, self.nuisances.functionals[0], self.wording.without_overlap)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        total = fitted.over(None)
        direct = fitted.term("outer", "outer weights") + fitted.term("inner", "inner weights")
        weights = fitted["inner weights"].outcome_weights
        return [
            total,
            replace(total, numerator=direct, representer=weights),
            Score(total.numerator - direct, None),
        ]


@builtin(
    "",
    "Effect of {d}",
    meaning="The rows split the average effect of {d} on {outcome}. They are causal if {d} is as "
    "good as random{given}.",
)
def mediate(data: Inputs, d: Any, *mediators: Any, ref: Any = None) -> list[Estimand]:
    """The total effect is the natural direct effect, plus the indirect one of the mediators."""
    arms, given = data.arms(d), Given(data.later_controls(mediators, "mediator", data.name(d)))
    if not mediators:
        raise FormulaError(f"{data.call} needs a mediator, as in mediate({arms.name}, m).")
    estimands: list[Estimand] = []
    for level, base, label in arms.contrasts(ref):
        contrast = difference(arms.name, level, base)
        inner = Regression(OUTCOME, given)
        outer_weights = Representer(Functional.of(Piece(1.0, {arms.name: base})))
        nuisances = nuisances_of(contrast) | {
            "inner": inner,
            "outer": Regression(Derived.of(inner, contrast)),
            "outer weights": outer_weights,
            "inner weights": Representer(contrast, given, Derived.of(outer_weights)),
        }
        parts = (", ".join(filter(None, [label, part])) for part in ("total", "direct", "indirect"))
        estimand = Mediation(
            nuisances=nuisances,
            headings=tuple(map(Heading, parts)),
            design=Design(stands_alone=True),
            wording=_WORDING,
            on_untreated=difference(arms.name, level, base, among=base),
        )
        estimands.append(estimand)
    return estimands
