"""The call `pliv`, for one treatment or several, and any number of instruments of any kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import Rows, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.labels import FIRST_STAGE, OVERIDENTIFICATION, Heading, Label, Section
from rieszreg.estimand.queries import with_design
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import DataError, FormulaError, OverlapError, listing
from rieszreg.functionals.first_stage import MUST_VARY, Endogenous, FirstStage, first_stage
from rieszreg.functionals.instruments import read_instruments, read_treatments
from rieszreg.functionals.late import NO_EFFECT_OF_A_RATIO, Instrumented, check_one_treatment
from rieszreg.functionals.partially_linear import TREATMENT, PartiallyLinear
from rieszreg.inference.combinations import FEW_INSTRUMENTS
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import bessel
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score, Solved, inverted
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Regression, Wanted, partialling_out
from rieszreg.overlap.amounts import determined_by
from rieszreg.overlap.requirements import Population, Requirement, Varies

_ONE = Wording(no_row_effects=NO_EFFECT_OF_A_RATIO)
_COMBINED = _ONE._replace(
    note=(
        "The combined first stage is the effect of one standard deviation of the instruments' "
        "best combination, which each row or cluster takes from the others."
    ),
    no_curve=(
        "along= needs a single instrument, but {call} has several, whose best combination "
        "may change along the curve. Keep one, or use groups, as in by=qcut({variable}, 4)."
    ),
)
_CONSTANT = "{call} solves for its treatments' effects together, as constants. Use by= for groups."
_JOINT = _COMBINED._replace(
    note=(
        "Each combined first stage is the effect of one standard deviation of the instruments' "
        "combination that moves no other treatment. Its F is conditional on the others too."
    ),
    no_row_effects=_CONSTANT,
    no_projection=_CONSTANT,
    no_bounds="{call} has several treatments, and the bounds allow one. Bound plr(z) for each z.",
)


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

    treatments: Sequence[Endogenous]  # all of its call
    position: int  # its own among them
    stages: dict[str, FirstStage]  # under each outcome's column. A call's treatments share it

    @property
    def first_stage(self) -> FirstStage:
        return self.stages.get(self.outcome.column, FirstStage({}, {}, {}))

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
        held_out = None
        if self._combines:
            treatments = [Regression(each.column) for each in self.treatments]
            wanted: Wanted = {each: [] for each in [self.nuisances["regression"], *treatments]}
            fits = cross_fit([study], wanted, learning.learners, learning.splits(study)[:1])
            held_out = np.array([fits[regression].residuals[0] for regression in wanted])
        index, found = first_stage(self, self.treatments, study, variance, held_out)
        self.stages[self.outcome.column] = found
        study.overwrite({each.instrument: index[each.position] for each in self.treatments})
        return self

    def too_few(self, study: Study) -> dict[str, str]:
        return super().too_few(study) | self.first_stage.thin

    def stage_score(self, fitted: Fitted) -> Score:
        residuals = fitted["representer"].values + fitted["representer"].direct
        return replace(super().stage_score(fitted), denominator=residuals**2)

    def sections(self, pool: Pool) -> Iterator[Section]:
        if not self._combines:
            yield from super().sections(pool)
            return
        section = self._section(pool)
        yield section
        # Each instrument's coefficient in the first stage follows, where they are few.
        for found in (each for each in self.first_stage.groups.values() if each.coefficients):
            estimates, treatment = found.coefficients[self.position], self.stage_outcome
            names = (name for z in self.design.instruments for name in z.names())
            texts = (f"effect of {name} on {treatment}" for name in names)
            labels = [Label(text, text, subtable=FIRST_STAGE, outcome=treatment) for text in texts]
            by_repeat = estimates.by_repeat.repeat(len(section.estimates.by_repeat), 0)
            yield Section(labels, replace(estimates, by_repeat=by_repeat))

    def _section(self, pool: Pool) -> Section:
        """Give the ratio and its first stage, where each unit's instrument comes from others."""
        (section,) = super().sections(pool)
        stage = section.denominators
        assert stage is not None
        roots = self._dependence(pool, pool.pooled(self.stage_score).masses)
        below = roots[:, 0, 1]
        above = roots[:, 0, 0] - section.estimates.values[:, None] * below
        above /= stage.estimates.values[:, None]
        return replace(self._dependent(section, above), denominators=self._dependent(stage, below))

    def _dependence(self, pool: Pool, masses: np.ndarray) -> np.ndarray:
        """Give each group's `Combination.dependence`, over its weighted sum of `masses`."""
        roots = np.array([self.first_stage.groups[group].dependence for group in pool.group_labels])
        totals = np.bincount(pool.places + 1, pool.variance.weighted(masses))[1:]
        return roots / totals[:, None, None, None]

    def _dependent(self, section: Section, roots: np.ndarray) -> Section:
        """Add the covariance between units, which no row carries, as that of other samples.

        `roots` has a line for each group. All outcomes share the part that moves with the
        treatments'. Each has the rest to itself.
        """
        roots = roots / np.sqrt(bessel(roots.size))  # another sample's is corrected for its size
        shared = np.arange(roots.shape[1]) < len(self.treatments) ** 2
        parts = {id(self.design.instruments): shared, id(self.first_stage): ~shared}
        outside = {key: block_diag(*roots * own) for key, own in parts.items()}
        return replace(section, estimates=replace(section.estimates, outside=outside))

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


class JointIV(PartiallyLinearIV):
    """One of several treatments, whose coefficients solve one system. Its instrument is the
    combination that moves no other one.

    The nuisances "treatment k" and "representer k" are those of the k-th treatment.
    """

    def too_few(self, study: Study) -> dict[str, str]:
        """A group that is too thin for one treatment has no estimate for any."""
        reasons = dict(self.first_stage.thin)
        for each in self.treatments:
            own = study.with_columns({TREATMENT: self.design.columns[each.column]})
            reasons |= PartiallyLinearIV.too_few(with_design(self, partialled=each.name), own)
        return reasons

    def _system(self, fitted: Fitted) -> tuple[Solved, np.ndarray, np.ndarray]:
        """Give the solution, its equations' instruments, and their mean products in each group."""
        systems, local, count = self.first_stage.systems, self.localization, len(self.treatments)
        if fitted.estimator not in systems:
            variables = ["regression", *(f"treatment {k}" for k in range(count))]
            representers = [f"representer {j}" for j in range(count)]
            terms = np.array([[fitted.term(v, each) for v in variables] for each in representers])
            weights = fitted.study.weights * (1.0 if local.tilt is None else local.tilt)
            solved = Solved.of(terms, weights, local.group_codes(len(weights)))
            instruments = np.array([fitted[each].outcome_weights for each in representers])
            gram = []
            for code, inverse in enumerate(solved.inverse):
                rows = solved.group == code
                own = instruments[:, rows] = inverse @ instruments[:, rows]
                gram.append(own * weights[rows] @ own.T / (weights[rows].sum() or 1.0))
            systems[fitted.estimator] = solved, instruments, np.array(gram)
        return systems[fitted.estimator]

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        solved, instruments, _ = self._system(fitted)
        j = self.position
        score = replace(solved.score(j), outcome=fitted["regression"].outcome, instrumented=True)
        # This puts it on the scale of its own representer, and leaves the ratio as it is.
        own = solved.inverse[solved.group, j, j]
        return [replace(score, representer=instruments[j]).times(1 / np.where(own, own, np.inf))]

    def _stage(self, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give its instrument's size in each group, and the mix of treatments that is its own less
        what the others explain of it in two-stage least squares."""
        own = gram[:, self.position, self.position]
        size = np.sqrt(np.where(own > 0, own, np.inf))
        return size, gram[:, self.position] / size[:, None] ** 3

    def stage_score(self, fitted: Fitted) -> Score:
        """Its instrument is scaled to a variance of one."""
        solved, instruments, gram = self._system(fitted)
        size, mix = self._stage(gram)
        instrument = instruments[self.position] / size[solved.group]
        return Score(
            solved.times(self.position, mix), instrument[None] ** 2, representer=instrument
        )

    def _slope(self, fitted: Fitted, k: int) -> Score:
        """Give the noise in one slope: its instrument times the k-th first stage's error."""
        solved, instruments, gram = self._system(fitted)
        j = self.position
        slopes = np.array([inverted(each)[k] for each in gram])
        explained = instruments[j] * np.einsum("nl,ln->n", slopes[solved.group], instruments)
        return Score(solved.terms[j, 1 + k] - explained, None, representer=instruments[j])

    def _section(self, pool: Pool) -> Section:
        solved, _, gram = self._system(pool.members[0])
        groups = pool.groups
        # What the dependence between units adds to its equation, for each variable.
        tilt = self.localization.tilt
        roots = self._dependence(pool, np.ones(pool.variance.n) if tilt is None else tilt)
        roots = np.einsum("gl,glkr->kgr", solved.inverse[groups, self.position], roots)
        slopes = {}
        for _, k, heading in self.treatments:
            texts = tuple(replace(pool, heading=heading).label(g).text for g in pool.group_labels)
            slope = pool.means(pool.pooled(partial(self._slope, k=k)))
            slopes[texts] = self._dependent(slope, roots[1 + k]).estimates
        above = roots[0] - np.einsum("gk,kgr->gr", solved.theta[groups], roots[1:])
        below = np.einsum("gk,kgr->gr", self._stage(gram)[1][groups], roots[1:])
        section, stage = pool.means(pool.score), pool.means(pool.pooled(self.stage_score))
        stage = Section([self._stage_label(label) for label in stage.labels], stage.estimates)
        section = replace(section, facts=self.facts(pool), slopes=slopes)
        return replace(self._dependent(section, above), denominators=self._dependent(stage, below))

    def _stage_label(self, label: Label) -> Label:
        """The stage's name has the treatment's, which the brackets need not repeat."""
        own = f"{self.call}[{self.headings[0].contrast}"
        text = self.call + label.text.removeprefix(own).replace(", ", "[", 1).removeprefix("]")
        return super()._stage_label(label._replace(text=text, family=self.call))

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        yield next(super().cautions(labels, inference, alpha))
        if np.isinf(inference.limits(alpha)).any():
            yield (
                "The instruments are too weak to tell the treatments apart, so no interval has "
                "ends: a huge effect of the one with the least F could offset any of the others."
            )


@builtin(
    "Partially linear IV",
    "IV effect of {d}",
    meaning="This is the slope of {outcome} in the treatment, taken to be the same for all rows. "
    "It is causal if the instruments are as good as random{given}, and act only through "
    "the treatment.",
)
def pliv(data: Inputs, d: Any, *instruments: Any, ref: Any = None) -> list[Estimand]:
    """The coefficients are θ in Y = θ′D + g(X) + noise, where the noise is unrelated to the
    instruments at given controls X. D is one treatment, or a list."""
    amounts = read_treatments(data, d, ref)
    names = [name for name, _, _ in amounts]
    if not instruments:
        plain = " + ".join(f"plr({name})" for name in names)
        raise FormulaError(
            f"{data.call} needs an instrument after the treatment, as in pliv({d.label}, z1, z2). "
            f"Without one, use {plain}."
        )
    read = read_instruments(data, instruments, names)
    first = read[0].matrix()[0] if read[0].width == 1 else np.arange(data.sample.n) % 2.0
    if not np.ptp(first):
        raise DataError(f"The instrument {read[0].label} is {show(first[0])} in every row used.")
    check_one_treatment(data, names[0])
    is_joint = len(names) > 1
    treatments, values, own = [], Rows(), []
    for k, (name, amount, label) in enumerate(amounts):
        parts = [name, label] if is_joint else [label]
        each = Endogenous(name, k, Heading(", ".join(filter(None, parts))))
        treatments.append(each)
        values[each.column] = amount(data.sample.gather([name]))
        values[each.instrument] = first - first.mean()
        functional = partialling_out(itemgetter(each.instrument), each.instrument)
        own.append(nuisances_of(functional) | {"treatment": Regression(each.column)})
    combines = width_of(read) > 1
    design = Design(
        columns=values,
        excluded=tuple(names),
        # A combination is not yet known, but shows in the treatment.
        responses=() if combines else (OUTCOME, *values),
        stands_alone=True,
        instruments=tuple(read),
        effects_cancel=True,  # they are taken out of the instruments too
    )
    mover = "the combined instruments" if combines else read[0].names()[0]
    denominator, stages = ("treatment", "representer"), dict[str, FirstStage]()
    every = {f"{kind} {k}": each[kind] for k, each in enumerate(own) for kind in denominator}
    wording = _COMBINED if combines else _ONE
    return [
        (JointIV if is_joint else PartiallyLinearIV)(
            nuisances=own[k] | every if is_joint else own[k],
            headings=(heading,),
            design=replace(design, partialled=name),
            wording=_JOINT if is_joint else wording,
            denominator=denominator,
            stage_name=f"effect of {mover} on {name}",
            stage_outcome=name,
            treatments=treatments,
            position=k,
            stages=stages,
        )
        for name, k, heading in treatments
    ]
