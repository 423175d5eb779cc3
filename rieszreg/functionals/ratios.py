"""Ratios whose denominator is estimated too, and may be near zero."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from rieszreg.functionals.estimand import Estimand, Fitted, Pool
from rieszreg.functionals.labels import Label, Panel, Section
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score

FIRST_STAGE = Panel("First stage", summarized=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Ratio(Estimand):
    """One debiased mean over another. The denominator is reported as the first stage, and
    intervals are Fieller's, which stay valid however weak it is."""

    denominator: tuple[str, str]  # the names of its regression and its representer
    stage_name: str
    stage_outcome: str = ""  # where that is not the formula's outcome

    weak: ClassVar = "denominator"  # what a summary calls the part that may be weak

    def score(self, fitted: Fitted) -> Score:
        return replace(fitted.over(fitted.term(*self.denominator)), instrumented=True)

    def stage_score(self, fitted: Fitted) -> Score:
        representer = fitted[self.denominator[1]]
        weight = fitted.study.weight_of(representer.functional)
        below = None if weight is None else weight[None]
        return Score(fitted.term(*self.denominator), below, representer=representer.outcome_weights)

    def sections(self, pool: Pool) -> Iterator[Section]:
        stage = pool.pooled(self.stage_score)
        for section in super().sections(pool):
            smoother = section.smoother
            estimates = smoother.estimates(stage) if smoother else pool.means(stage).estimates
            labels = [self._stage_label(label) for label in section.labels]
            yield replace(section, denominators=Section(labels, estimates, smoother=smoother))

    def _stage_label(self, label: Label) -> Label:
        tilt = self.localization.given.get("tilt")
        # Outcomes share a first stage, unless each has a bandwidth of its own.
        name = self.prefix + self.stage_name if self.is_local else self.stage_name
        name += "" if tilt is None else f", tilt={tilt.label}"
        return label._replace(
            text=name + label.text.removeprefix(self.call),
            family=name + label.family.removeprefix(self.call),
            panel=FIRST_STAGE,
            outcome=self.stage_outcome,
        )

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        call = self.call.removeprefix(self.prefix)
        yield (
            f"Tests and intervals for {call} are Anderson–Rubin ones, which "
            f"stay valid with a weak {self.weak}. The standard error does not."
        )
        low, high, bounded = inference.fieller(alpha / 2)
        for i in np.flatnonzero(~bounded)[:3]:
            found = "every value" if np.isnan(low[i]) else f"all but {low[i]:.4g} to {high[i]:.4g}"
            yield f"The {self.weak} is too weak to bound {labels[i].text}: the data allow {found}."

    def why_unpredictable(self) -> str:
        return super().why_unpredictable() or (
            f"{self.call} is a ratio, so it has no reliable effect for each row: the {self.weak} "
            'may be too weak at any one. Use by=, or project("x1 + x2"), whose result predicts.'
        )

    def why_unbounded(self) -> str:
        remedy = f"fit ate({self.moves[0]})" if self.moves else "fit the numerator alone"
        return super().why_unbounded() or (
            f"{self.call} is a ratio of two effects, each with a bias of its own. It is zero where "
            f"the reduced form is, so bound that: {remedy}."
        )
