"""The partially linear coefficient of a treatment, for any number of instruments of any kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.labels import FIRST_STAGE, OVERIDENTIFICATION, Heading, Label, Section
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.wording import worded
from rieszreg.exceptions import DataError, FormulaError, OverlapError, listing
from rieszreg.functionals.first_stage import MUST_VARY, Combining, FirstStage
from rieszreg.functionals.instruments import read_instruments
from rieszreg.functionals.late import NO_EFFECT_OF_A_RATIO, Instrumented, check_one_treatment
from rieszreg.functionals.partially_linear import TREATMENT, PartiallyLinear
from rieszreg.inference.combinations import FEW_INSTRUMENTS
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.graph import Wanted
from rieszreg.learners.nuisances import Regression, partialling_out
from rieszreg.overlap.amounts import determined_by
from rieszreg.overlap.requirements import Population, Requirement, Varies

INSTRUMENT = columns.internal("instrument")  # the only one, or the combination of several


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

    first_stage: FirstStage = field(default_factory=FirstStage)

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
        name, values = f"treatment {self.design.partialled!r}", study.pilot_rows[TREATMENT]
        yield VariesGivenControls(name, TREATMENT, "Remove the controls that restate it.", values)
        # This search is slow, so many instruments are checked by least squares alone.
        for instrument in self.design.instruments[:FEW_INSTRUMENTS]:
            if instrument.width == 1:
                name = f"instrument {instrument.label!r}"
                values = instrument.matrix()[0][study.pilot_positions]
                yield VariesGivenControls(name, INSTRUMENT, MUST_VARY, values)

    def prepared(
        self, study: Study, sample: Sample, variance: Variance, learning: Learning
    ) -> Self:
        """Put the instrument, or the combination of several, in the study's column."""
        regressions, held_out = [self.nuisances["regression"], self.nuisances["treatment"]], None
        if self._combines:
            wanted: Wanted = {regression: [] for regression in regressions}
            fits = cross_fit([study], wanted, learning.learners, learning.splits(study)[:1])
            held_out = np.array([fits[regression].residuals[0] for regression in regressions])
        index, found = Combining(self, self.design.instruments, study, variance).run(held_out)
        study.overwrite({INSTRUMENT: index})
        return replace(self, first_stage=found)

    def too_few(self, study: Study) -> dict[str, str]:
        return super().too_few(study) | dict(self.first_stage.thin)

    def stage_score(self, fitted: Fitted) -> Score:
        residuals = fitted["representer"].values + fitted["representer"].direct
        return replace(super().stage_score(fitted), denominator=residuals**2)

    def sections(self, pool: Pool) -> Iterator[Section]:
        for section in super().sections(pool):
            yield self._with_dependence(section, pool) if self._combines else section
        coefficients = self.first_stage.coefficients
        if coefficients is not None:
            by_repeat = coefficients.by_repeat.repeat(len(section.estimates.by_repeat), axis=0)
            treatment = self.stage_outcome
            texts = [
                f"effect of {n} on {treatment}" for z in self.design.instruments for n in z.names()
            ]
            labels = [Label(text, text, subtable=FIRST_STAGE, outcome=treatment) for text in texts]
            yield Section(labels, replace(coefficients, by_repeat=by_repeat))

    def _with_dependence(self, section: Section, pool: Pool) -> Section:
        """Add the covariance between units, which no row carries, as that of other samples.

        All outcomes share the part that moves with the treatment's. Each has the rest to itself.
        """
        assert section.denominators is not None
        ratio, stage = section.estimates, section.denominators.estimates
        groups = [self.first_stage.groups[group] for group in pool.group_labels]
        masses = pool.variance.weighted(pool.pooled(self.stage_score).masses)
        mass = np.bincount(pool.places + 1, masses)[1:]
        # Another sample's covariance is multiplied by size / (size − 1).
        roots = np.array([each.dependence for each in groups]) * np.sqrt(1 - 0.5 / len(groups))
        of_outcome, of_treatment = roots.transpose(1, 0, 2) / mass[:, None]
        of_ratio = (of_outcome - ratio.values[:, None] * of_treatment) / stage.values[:, None]
        # Turn each group's two columns, so that the treatment's part lies in the first alone.
        angle = np.arctan2(of_treatment[:, 1], of_treatment[:, 0])
        turns = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        of_ratio, of_treatment = np.einsum("abg,kgb->kga", turns, [of_ratio, of_treatment])
        shared, own = block_diag(*of_ratio * [1, 0]), block_diag(*of_ratio * [0, 1])
        ratio = replace(ratio, outside={id(self.design.instruments): shared, id(self): own})
        stage = replace(stage, outside={id(self.design.instruments): block_diag(*of_treatment)})
        below = replace(section.denominators, estimates=stage)
        return replace(section, estimates=ratio, denominators=below)

    def effective_f(self, pool: Pool) -> Sequence[float]:
        if not self._combines:
            return super().effective_f(pool)
        return [self.first_stage.groups[group].effective_f for group in pool.group_labels]

    def tests(self, pool: Pool, labels: list[Label], inference: Inference) -> dict[str, JointTest]:
        test = self._overidentification()
        return {} if test is None else {OVERIDENTIFICATION: test}

    def _overidentification(self) -> JointTest | None:
        """Add up the statistics of the groups, which have first stages of their own."""
        tested = [each for each in self.first_stage.groups.values() if each.rank > 1]
        statistic = sum(each.overidentification for each in tested)
        if not tested or np.isnan(statistic):
            return None
        df = sum(each.rank - 1 for each in tested)
        hypothesis = f"the instruments of {self.call} agree"
        return JointTest(hypothesis, f"J({df})", statistic, float(chdtrc(df, statistic)), df)

    def facts(self, pool: Pool) -> dict[str, str]:
        count = max((each.rank for each in self.first_stage.groups.values()), default=1)
        facts, test = {"Instruments": f"{count:,}"}, self._overidentification()
        facts |= super().facts(pool)
        return facts if test is None else facts | {"Overid. p-value": f"{test.pvalue:.3f}"}

    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        """Give the residuals of the reduced form, which holds the instrument too."""
        residuals = super().unexplained(fitted, estimate)
        instrument, weights = fitted["representer"].outcome_weights, fitted.study.weights
        slopes = residuals @ (instrument * weights) / (instrument**2 @ weights)
        return residuals - slopes[:, None] * instrument


@worded("Partially linear IV", "IV effect of {d}")
@builtin
def pliv(data: Inputs, d: Any, *instruments: Any, ref: Any = None) -> list[Estimand]:
    """The coefficient is θ in Y = θ·D + g(X) + noise, where the noise is unrelated to the
    instruments at given controls X."""
    name, amount, label = data.amount(d, ref, binary=False)
    if not instruments:
        raise FormulaError(
            f"{data.call} needs an instrument after the treatment, as in pliv({name}, z1, z2). "
            f"Without one, use plr({name})."
        )
    read = read_instruments(data, instruments, name)
    first = read[0].matrix()[0] if read[0].width == 1 else np.arange(data.sample.n) % 2.0
    if not np.ptp(first):
        raise DataError(f"The instrument {read[0].label} is {show(first[0])} in every row used.")
    check_one_treatment(data, name)
    stage, wording = f"effect of {read[0].names()[0]} on {name}", Wording()
    responses: tuple[str, ...] = (OUTCOME, TREATMENT, INSTRUMENT)
    if width_of(read) > 1:
        stage = f"effect of the combined instruments on {name}"
        responses = ()  # the combination is not yet known, but shows in the treatment
        wording = Wording(
            "The combined first stage is the effect of one standard deviation of the instruments' "
            "best combination, which each row or cluster takes from the others.",
            no_curve=(
                "along= needs a single instrument, but {call} has several, whose best combination "
                "may change along the curve. Keep one, or use groups, as in by=qcut({variable}, 4)."
            ),
        )
    design = Design(
        columns={TREATMENT: amount(data.sample.gather([name])), INSTRUMENT: first - first.mean()},
        excluded=(name,),
        partialled=name,
        responses=responses,
        stands_alone=True,
        instruments=tuple(read),
        effects_cancel=True,  # they are taken out of the instruments too
    )
    functional = partialling_out(lambda rows: rows[INSTRUMENT], INSTRUMENT)
    estimand = PartiallyLinearIV(
        nuisances=nuisances_of(functional) | {"treatment": Regression(TREATMENT)},
        denominator=("treatment", "representer"),
        stage_name=stage,
        stage_outcome=name,
        headings=(Heading(label),),
        design=design,
        wording=wording._replace(no_row_effects=NO_EFFECT_OF_A_RATIO),
    )
    return [estimand]
