"""The coefficient of a treatment that is partialled out, and the overlap-weighted effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rieszreg.crossfit.linked import LinkedFit, PartialRegression
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.arm_effects import staggered_over
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import Heading, Section
from rieszreg.estimand.pooling import lacking
from rieszreg.estimand.queries import with_design, with_wording
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import DataError, FormulaError, RieszError
from rieszreg.inference.notes import Advice, Note, VariableName
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional, Regression, partialling_out
from rieszreg.limits import DOMINANT
from rieszreg.overlap.requirements import ArmsMeet, Requirement, Varies
from rieszreg.overlap.support import NEARLY_ALL, Need
from rieszreg.search.model import MOST_LEVERAGE
from rieszreg.solvers.glm import LOG, LOGIT

TREATMENT, _GROUP = columns.internal("treatment"), columns.internal("slope's group")
_LINKS = {
    "log": (LOG, "With the log link, a unit more multiplies the outcome's mean by exp(coef)."),
    "logit": (LOGIT, "With the logit link, a unit more multiplies the odds by exp(coef)."),
}


def per_unit_of_treatment(fitted: Fitted) -> Score:
    """Divide a functional of the outcome by the same functional of the excluded treatment."""
    denominator = fitted.term("treatment")
    size = fitted["treatment"].outcome.std() * fitted["representer"].values.std()
    if np.abs(denominator).mean() <= 1e-7 * size:  # only rounding is left to divide by
        raise DataError(
            f"The controls determine {fitted.estimand.design.excluded[0]!r} exactly, so no "
            "variation is left to give its effect. Remove the controls that restate it."
        )
    return fitted.over(denominator)


class PartiallyLinear(LinearFunctional):
    """E[D·(Y − γ(Z))] over the same for D. The representer is −E[D | Z], so the score is the
    product of the two residuals.

    E[D | Z] is learned twice on purpose. As the representer it is tuned to balance the controls. As
    a regression it is fitted as Y is, so that its error cancels θ times the same error in γ. With
    one fit for both, a strong effect can move the estimate by more than a standard error.
    """

    def too_few(self, study: Study) -> dict[str, str]:
        """A group's slope rests on the rows in which its treatment can be told from the rest."""
        if self.localization.by is None:
            return lacking(self, study, {})
        name, values, needed = self.design.partialled, study.sample.column(TREATMENT), {}
        if columns.is_binary(values):
            needed = {f"{name} = {show(x)}": values == x for x in np.unique(values)}
        if study.effects is not None:
            for factor, codes in zip(study.effects.names, study.effects.codes, strict=True):
                varies = columns.varies_in_its_level(values, codes)
                needed[f"variation in {name} within {factor}"] = varies
        return lacking(self, study, needed)

    def requirements(self, study: Study) -> Iterator[Requirement]:
        name, values = self.design.partialled, study.pilot_rows[TREATMENT]
        levels = np.unique(values)
        if len(levels) == 2:
            # Partialling out weights rows by their overlap, so any overlap will do.
            asking = np.ones(len(values), bool)
            needs = [Need(f"{name} = {show(x)}", values == x, asking) for x in levels]
            yield ArmsMeet(needs, study.pilot.weights, self.wording.without_overlap, NEARLY_ALL)
        yield Varies(name, TREATMENT, f"use deriv({name}) and write", everywhere=False)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        return [per_unit_of_treatment(fitted)]

    def row_effect(self) -> Functional:
        name = self.design.partialled
        raise RieszError(
            f"{self.call} fits one slope for all rows, so its regression has no effect for each "
            f"row. Fit ate({name}) or deriv({name}), or pass learner= to predict() or targeting()."
        )

    def unit_change(self, fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        treatment = fitted["treatment"]
        residuals = averaged(treatment.residuals)
        return residuals + treatment.mean_offsets, residuals * fitted["representer"].outcome_weights

    def notes(self, fitted: Fitted) -> Iterator[str]:
        name, study = self.design.partialled, fitted.study
        found = staggered_over(study.effects, study.sample, fitted["treatment"].outcome)
        if found and not self.design.stands_alone:  # an instrument makes other comparisons
            yield Note.of(
                "Units adopt ",
                VariableName(name),
                " at different dates. Two-way fixed effects then compare later adopters with "
                "earlier ones, which misleads if the effect changes over time or between cohorts.",
                Advice(f" did({name}, time={found[1]}, unit={found[0]}) allows for that."),
            )

    def second_moments(self, fitted: Fitted, refine: bool) -> np.ndarray:
        squares, treatment = fitted["representer"].outcome_weights ** 2, fitted["treatment"]
        if treatment.whole is None or self.design.stands_alone:
            return squares
        # Residuals in the sample are too small, and their variance divides.
        return squares * np.mean(squares) / np.mean(treatment.residuals**2)

    def unadjusted_loss(self, fitted: Fitted, tilt: np.ndarray, mass: float, loss: float) -> float:
        weights, amount = fitted.study.weights, np.asarray(fitted["representer"].direct)
        centred = amount - np.average(amount, weights=weights * tilt)
        variance = np.average(tilt * centred**2, weights=weights)
        return -float(np.average((tilt * centred) ** 2, weights=weights) / variance**2)


class Linked(PartiallyLinear):
    """The score is (D − m(Z))·(Y − μ), where m weights the rows by the link's slope.

    That is the linear score of a Newton step, so θ is the fit's own plus that step.
    """

    def for_outcome(self, sample: Sample) -> Self:
        own, by = super().for_outcome(sample), self.localization.by
        regression = own.nuisances["regression"]
        assert isinstance(regression, PartialRegression)
        regression = replace(regression, treatment=TREATMENT, groups=_GROUP if by else "")
        own = replace(own, nuisances=own.nuisances | {"regression": regression})
        return with_design(own, columns=own.design.columns | {_GROUP: by.codes}) if by else own

    def check(self, study: Study) -> None:
        if self.localization.tilt is not None:
            raise FormulaError(f"{self.call} has one coefficient, so it takes weights=, not tilt=.")
        if largest := self._largest_row(study, DOMINANT):
            raise DataError(
                f"{largest} The other rows count for too little to give a coefficient. Correct or "
                "drop that row, or leave link= out and take the outcome's log."
            )
        super().check(study)

    def notes(self, fitted: Fitted) -> Iterator[str]:
        yield from super().notes(fitted)
        if largest := self._largest_row(fitted.study, MOST_LEVERAGE):
            yield f"{largest} Check its values."

    def _largest_row(self, study: Study, share: float) -> str:
        """Name a row above this share of the total, which is its leverage on the constant.

        The fit bends to it, so its residual need not show it.
        """
        y = study.sample.column(self.outcome.column)
        parts = study.weights * y / (study.weights @ y)
        row = parts.argmax()
        if parts[row] <= share:
            return ""
        return (
            f"{self.call} weights rows by their size, and row "
            f"{show(study.sample.index[row])}, whose outcome is {y[row]:,g}, holds "
            f"{parts[row]:.0%} of the total."
        )

    def _step(self, fitted: Fitted) -> tuple[LinkedFit, Fitted]:
        """Give the fit, and the linear problem whose answer is the step from it."""
        fit = fitted["regression"]
        assert isinstance(fit, LinkedFit)
        fits = {**fitted.fits, "regression": fit.working}
        linear = PartiallyLinear(**vars(self))
        return fit, Fitted(linear, fit.working.study, fits, fitted.estimator)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        (fit, step), local = self._step(fitted), self.localization
        for group in np.array(local.group_labels)[fit.unbounded]:
            if group not in self.too_few(fitted.study):
                name, where = self.design.partialled, group and f" in the group {group}"
                raise DataError(
                    f"{self.call} is infinite{where}: some values of {name!r} decide the outcome, "
                    f"as in an arm that has no events. Use plr({name}) for a difference instead."
                )
        score, slope = step.score(), step.study.weights / fitted.study.weights
        assert score.denominator is not None and score.representer is not None
        theta = fit.coefficients[local.group_codes(len(slope))]
        numerator = (score.numerator + theta * score.denominator) * slope
        alpha = score.representer * np.sqrt(slope)  # on an outcome with one variance in all rows
        return [Score(numerator, score.denominator * slope, representer=alpha)]

    def sections(self, pool: Pool) -> Iterator[Section]:
        fit, step = self._step(pool.members[0])
        if self.localization.by is None or step.study.effects is None:
            yield pool.means(pool.score)
            return
        # Fixed effects mix the groups' rows under the step's weights.
        variance = replace(pool.variance, weights=step.study.weights)
        (section,) = step.estimand.sections(replace(pool, members=[step], variance=variance))
        values = section.estimates.by_repeat + fit.coefficients[pool.groups]
        yield replace(section, estimates=replace(section.estimates, by_repeat=values))


def _partial_out(data: Inputs, d: Any, ref: Any, binary: bool) -> PartiallyLinear:
    name, amount, label = data.amount(d, ref, binary)
    values = amount(data.sample.gather([name]))
    mean = float(np.mean(values))

    def centred(rows: Rows) -> np.ndarray:
        return amount(rows) - mean

    functional = partialling_out(centred, name)
    return PartiallyLinear(
        nuisances=nuisances_of(functional) | {"treatment": Regression(TREATMENT)},
        headings=(Heading(label),),
        design=Design(columns={TREATMENT: values}, excluded=(name,), partialled=name),
    )


@builtin(
    "Partially linear",
    "Effect of {d} ({link} link)",
    "Effect of {d}",
    meaning="This is the slope of {outcome} in {d}, and leans toward the rows in which {d} varies"
    " most. It is causal if {d} is as good as random{given}.",
)
def plr(data: Inputs, d: Any, ref: Any = None, *, link: Any = None) -> list[Estimand]:
    """The partially linear coefficient is θ in link(E[Y | D, Z]) = θ·D + g(Z)."""
    linear = _partial_out(data, d, ref, binary=False)
    if link is None or link == "identity":
        return [linear]
    if not isinstance(link, str) or link not in _LINKS:
        raise FormulaError(
            f"In {data.call}, link= must be 'log' for a Poisson model, 'logit' or 'identity', "
            "in quotes."
        )
    own, note = _LINKS[link]
    wording = Wording(
        note,
        no_curve="{call} has one coefficient, and no curve in {variable}. Compare groups with by=.",
        no_bounds="{call} has a link, and these bounds hold for linear functionals. Fit ate().",
    )
    nuisances = linear.nuisances | {"regression": PartialRegression(OUTCOME, link=own)}
    return [
        Linked(nuisances=nuisances, headings=linear.headings, design=linear.design, wording=wording)
    ]


@builtin(
    "Overlap ATE",
    "Overlap ATE of {d}",
    meaning="This is the effect of {d} on {outcome}, for rows that could be in either arm. It is "
    "causal if {d} is as good as random{given}.",
)
def ato(data: Inputs, d: Any, ref: Any = None) -> list[Estimand]:
    """For a binary treatment, the partially linear coefficient is the overlap-weighted effect."""
    note = (
        "ato averages the effect with overlap weights e(1 − e), where e is the propensity score. "
        "It describes those who could be in either arm, not the whole population."
    )
    return [with_wording(_partial_out(data, d, ref, binary=True), note=note)]
