"""Ratios whose denominator is estimated too, and may be near zero."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from rieszreg.estimand.average import Average
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.labels import FIRST_STAGE, Label, Section
from rieszreg.estimand.queries import has_own_bandwidth
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score


@dataclass(frozen=True, eq=False, kw_only=True)
class Ratio(Average):
    """One debiased mean over another. The denominator is reported as the first stage, and
    intervals are Fieller's, which stay valid however weak it is."""

    denominator: tuple[str, str]  # the names of its regression and its representer
    stage_name: str
    stage_outcome: str = ""  # where that is not the formula's outcome

    weak: ClassVar = "denominator"  # what a summary calls the part that may be weak

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        return [replace(fitted.over(fitted.term(*self.denominator)), instrumented=True)]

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
        name = self.outcome.prefix + self.stage_name if has_own_bandwidth(self) else self.stage_name
        name += "" if tilt is None else f", tilt={tilt.label}"
        return label._replace(
            text=name + label.text.removeprefix(self.call),
            family=name + label.family.removeprefix(self.call),
            subtable=FIRST_STAGE,
            outcome=self.stage_outcome,
        )

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        call = self.call.removeprefix(self.outcome.prefix)
        yield (
            f"Tests and intervals for {call} are Anderson–Rubin ones, which "
            f"stay valid with a weak {self.weak}. The standard error does not."
        )
        low, high, bounded = inference.fieller(alpha / 2)
        for i in np.flatnonzero(~bounded)[:3]:
            found = "every value" if np.isnan(low[i]) else f"all but {low[i]:.4g} to {high[i]:.4g}"
            yield f"The {self.weak} is too weak to bound {labels[i].text}: the data allow {found}."
