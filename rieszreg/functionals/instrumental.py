"""The partially linear coefficient of an instrumented treatment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.labels import FIRST_STAGE, OVERIDENTIFICATION, Label, Section
from rieszreg.exceptions import OverlapError, listing
from rieszreg.functionals.first_stage import MUST_VARY, Combining, Endogenous, FirstStage
from rieszreg.functionals.late import Instrumented
from rieszreg.functionals.partially_linear import PartiallyLinear
from rieszreg.inference.combinations import FEW_INSTRUMENTS
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.graph import Wanted
from rieszreg.learners.nuisances import Regression
from rieszreg.overlap.amounts import determined_by
from rieszreg.overlap.requirements import Population, Requirement, Varies


@dataclass(frozen=True)
class VariesGivenControls(Varies):
    """The treatment and each instrument must vary at given controls."""

    values: np.ndarray  # on the pilot's rows

    def check(self, population: Population, tilt: np.ndarray, label: str) -> None:
        found = determined_by(population.controls, self.values[population.rows])
        if found is not None:
            raise OverlapError(
                f"{label} is not identified: the {self.name} is a function of {found.name}, up to "
                f"{found.left:.2%} of its variance. {self.remedy}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class PartiallyLinearIV(Instrumented, PartiallyLinear):
    """θ = E[Z̃·Ỹ] / E[Z̃·D̃], where a tilde marks a residual from the controls.

    Z is the instrument, or a combination of several that each unit takes from the others.
    """

    treatments: tuple[Endogenous, ...]  # all of its call
    position: int = 0  # its own among them
    # Under each outcome's column, once it is prepared. A call's treatments share it.
    stages: dict[str, FirstStage] = field(default_factory=dict)

    @property
    def first_stage(self) -> FirstStage:
        return self.stages.get(self.outcome.column, FirstStage())

    @property
    def _combines(self) -> bool:
        return width_of(self.design.instruments) > 1

    def check(self, study: Study) -> None:
        """Unless the dictionary is as written, it stands for any function of the controls."""
        super().check(study)
        controls = {name for factor in study.dictionary.factors for name in factor.variables}
        for instrument in self.design.instruments if study.dictionary.static.tidy else ():
            if instrument.variables <= controls:
                raise OverlapError(
                    f"In {self.call}, the instrument {instrument.label!r} reads only "
                    f"{listing(sorted(instrument.variables))}, which the controls or options hold "
                    f"fixed. {MUST_VARY} For a unit's share times a period's shock, absorb "
                    "the units and periods in the formula's third part instead."
                )

    def requirements(self, study: Study) -> Iterator[Requirement]:
        own = self.treatments[self.position]
        name, values = f"treatment {own.name!r}", study.pilot_rows[own.column]
        yield VariesGivenControls(name, own.column, "Remove the controls that restate it.", values)
        # This search is slow, so many instruments are checked by least squares alone.
        for instrument in self.design.instruments[: 0 if self.position else FEW_INSTRUMENTS]:
            if instrument.width == 1:
                name = f"instrument {instrument.label!r}"
                values = instrument.matrix()[0][study.pilot_positions]
                yield VariesGivenControls(name, own.instrument, MUST_VARY, values)

    def prepared(
        self, study: Study, sample: Sample, variance: Variance, learning: Learning
    ) -> Self:
        """Put the instrument, or each treatment's combination of them, in the study's columns."""
        if self.position:
            return self  # the first treatment does it for all
        regressions = [
            self.nuisances["regression"],
            *(Regression(t.column) for t in self.treatments),
        ]
        held_out = None
        if self._combines:
            wanted: Wanted = {regression: [] for regression in regressions}
            fits = cross_fit([study], wanted, learning.learners, learning.splits(study)[:1])
            held_out = np.array([fits[regression].residuals[0] for regression in regressions])
        combining = Combining(self, self.treatments, study, variance)
        index, self.stages[self.outcome.column] = combining.run(held_out)
        study.overwrite({each.instrument: index[each.position] for each in self.treatments})
        return self

    def too_few(self, study: Study) -> dict[str, str]:
        return super().too_few(study) | dict(self.first_stage.thin)

    def stage_score(self, fitted: Fitted) -> Score:
        residuals = fitted["representer"].values + fitted["representer"].direct
        return replace(super().stage_score(fitted), denominator=residuals**2)

    def sections(self, pool: Pool) -> Iterator[Section]:
        for section in super().sections(pool):
            yield self._with_dependence(section, pool) if self._combines else section
        yield from self.coefficient_sections(len(section.estimates.by_repeat))

    def coefficient_sections(self, repeats: int) -> Iterator[Section]:
        """Yield each instrument's coefficient in the first stage, where they are few."""
        for estimates in self.first_stage.coefficients[self.position :][:1]:
            treatment = self.stage_outcome
            texts = [
                f"effect of {n} on {treatment}" for z in self.design.instruments for n in z.names()
            ]
            labels = [Label(text, text, subtable=FIRST_STAGE, outcome=treatment) for text in texts]
            yield Section(
                labels, replace(estimates, by_repeat=estimates.by_repeat.repeat(repeats, 0))
            )

    def dependence(self, pool: Pool, masses: np.ndarray) -> np.ndarray:
        """Give each group's `Combination.dependence`, over its weighted sum of `masses`."""
        roots = np.array([self.first_stage.groups[group].dependence for group in pool.group_labels])
        totals = np.bincount(pool.places + 1, pool.variance.weighted(masses))[1:]
        return roots / totals[:, None, None, None]

    def dependent(self, estimates: Estimates, roots: np.ndarray) -> Estimates:
        """Add the covariance between units, which no row carries, as that of other samples.

        `roots` has a line for each group. All outcomes share the part that moves with the
        treatments'. Each has the rest to itself.
        """
        roots = roots * np.sqrt(1 - 1 / roots.size)  # another sample's is corrected for its size
        shared = np.arange(roots.shape[1]) < len(self.treatments) ** 2
        parts = {id(self.design.instruments): shared, id(self.first_stage): ~shared}
        return replace(estimates, outside={k: block_diag(*roots * own) for k, own in parts.items()})

    def _with_dependence(self, section: Section, pool: Pool) -> Section:
        assert section.denominators is not None
        ratio, stage = section.estimates, section.denominators.estimates
        roots = self.dependence(pool, pool.pooled(self.stage_score).masses)
        of_outcome, of_treatment = roots[:, 0, 0], roots[:, 0, 1]
        of_ratio = (of_outcome - ratio.values[:, None] * of_treatment) / stage.values[:, None]
        below = replace(section.denominators, estimates=self.dependent(stage, of_treatment))
        return replace(section, estimates=self.dependent(ratio, of_ratio), denominators=below)

    def effective_f(self, pool: Pool) -> Sequence[float]:
        if not self._combines:
            return super().effective_f(pool)
        groups = self.first_stage.groups
        return [groups[group].effective_f[self.position] for group in pool.group_labels]

    def tests(self, pool: Pool, labels: list[Label], inference: Inference) -> dict[str, JointTest]:
        test = self._overidentification()
        return {} if test is None else {OVERIDENTIFICATION: test}

    def _overidentification(self) -> JointTest | None:
        """Add up the statistics of the groups, which have first stages of their own."""
        count = len(self.treatments)
        tested = [each for each in self.first_stage.groups.values() if each.rank > count]
        statistic = sum(each.overidentification for each in tested)
        if not tested or np.isnan(statistic):
            return None
        df = sum(each.rank - count for each in tested)
        hypothesis = f"the instruments of {self.call} agree"
        return JointTest(hypothesis, f"J({df})", statistic, float(chdtrc(df, statistic)), df)

    def facts(self, pool: Pool) -> dict[str, str]:
        count = max((each.rank for each in self.first_stage.groups.values()), default=1)
        facts, test = {"Instruments": f"{count:,}"}, self._overidentification()
        for name, value in super().facts(pool).items():
            facts[f"Conditional F, {self.stage_outcome}" if self.treatments[1:] else name] = value
        if test is not None and self.position == len(self.treatments) - 1:
            facts["Overid. p-value"] = f"{test.pvalue:.3f}"
        return facts

    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        """Give the residuals of the reduced form, which holds the instrument too."""
        residuals = super().unexplained(fitted, estimate)
        instrument, weights = fitted["representer"].outcome_weights, fitted.study.weights
        slopes = residuals @ (instrument * weights) / (instrument**2 @ weights)
        return residuals - slopes[:, None] * instrument
