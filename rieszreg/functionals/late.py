"""The local average treatment effect, for an instrument with two levels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import internal, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import Heading, Section
from rieszreg.estimand.queries import with_design
from rieszreg.estimand.ratios import Ratio
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.functionals.discrete import difference
from rieszreg.functionals.instruments import one_at_a_time
from rieszreg.functionals.partially_linear import TREATMENT, per_unit_of_treatment
from rieszreg.inference.notes import Note, VariableName
from rieszreg.inference.scores import Score
from rieszreg.learners.nuisances import Regression
from rieszreg.limits import ROUNDING, TINY

NO_EFFECT_OF_A_RATIO = (
    "{call} is a ratio, so it has no reliable effect for each row: the instrument may be too weak "
    'at any one. Use by=, or project("x1 + x2"), whose result predicts.'
)


def check_one_treatment(data: Inputs, name: str) -> None:
    """Refuse to stand beside a call that instruments another treatment."""
    for other in data.earlier:
        if isinstance(other, Instrumented) and other.stage_outcome != name:
            first = other.stage_outcome
            raise FormulaError(
                f"{other.call} + {data.call} would fit each alone, so an instrument that moves "
                f"both {first!r} and {name!r} would credit one with the other's effect. "
                f"{one_at_a_time(f'{first}, {name}')}"
            )


class Instrumented(Ratio, LinearFunctional):
    """The effect of the instrument on the outcome, over its effect on the treatment."""

    weak = "instrument"

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        return [replace(per_unit_of_treatment(fitted), instrumented=True)]

    def sections(self, pool: Pool) -> Iterator[Section]:
        first, *others = super().sections(pool)
        yield replace(first, facts=self.facts(pool))
        yield from others

    def effective_f(self, pool: Pool) -> Sequence[float]:
        """With one instrument, each group's is the square of its first stage's robust statistic."""
        stage = pool.means(pool.pooled(self.stage_score)).estimates
        variance = pool.variance.spread([stage]).covariance.diagonal()
        return list(stage.values**2 / np.maximum(variance, TINY))

    def facts(self, pool: Pool) -> dict[str, str]:
        """Give what a summary's heading and a side-by-side table say of the first stage."""
        known = [f for f in self.effective_f(pool) if not np.isnan(f)]
        ends = [min(known), max(known)] if known else []
        # With perfect compliance, the first stage's variance is rounding alone.
        shown = dict.fromkeys(f"{f:,.1f}" if f < 1 / ROUNDING else "infinite" for f in ends)
        return {"First-stage F (effective)": " to ".join(shown)} if shown else {}


class AmongCompliers(Instrumented):
    """The compliers' untreated mean is the instrument's effect on Y·(D − 1), per unit of D
    (Abadie, 2002)."""

    def for_outcome(self, sample: Sample) -> Self:
        outcome, derived = self.outcome.column, self.design.columns
        name = internal(f"untreated {outcome}")
        untreated = {name: columns.numbers(sample.column(outcome)) * (derived[TREATMENT] - 1)}
        own = with_design(super().for_outcome(sample), columns=derived | untreated)
        return replace(own, nuisances=own.nuisances | {"untreated": Regression(name)})

    def reference_of(self, fitted: Fitted) -> Score:
        return replace(fitted.score(), numerator=fitted.term("untreated"), outcome=None)


@builtin(
    "LATE",
    "LATE of {d}",
    meaning="This is the effect of {d} on {outcome}, for those whom {z} moves. It is causal if "
    "{z} is as good as random{given}, acts only through {d}, and moves it one way.",
)
def late(
    data: Inputs, d: Any, z: Any, *others: Any, ref: Any = None, scale: Any = None
) -> list[Estimand]:
    """For a binary treatment, the ratio is the effect on compliers."""
    if others:
        several = "pliv" + data.call.removeprefix("late")
        raise FormulaError(
            f"{data.call} takes one instrument. For several, use {several}. To name the untreated "
            "level, write ref=."
        )
    name, amount, label = data.amount(d, ref, binary=False)
    instrument = data.name(z)
    values = data.sample.column(instrument)
    count = len(columns.levels(values))
    if count > 2:
        raise DataError(
            f"{data.call} needs an instrument with two levels, but {instrument!r} has "
            f"{count:,}. Use pliv({name}, {instrument}), which takes any instrument, or write "
            f"a condition, as in late({name}, z > 12)."
        )
    # The ratio is the same whichever level of the instrument comes first.
    off, on = data.arms(z).levels
    if instrument == name:
        raise FormulaError(f"In {data.call} the treatment is its own instrument. Use ate({name}).")
    change = "being true" if values.dtype == bool else f"= {show(on)} vs {show(off)}"
    check_one_treatment(data, name)
    taken = amount(data.sample.gather([name]))
    if scale is not None and not np.isin(taken, (0, 1)).all():
        raise DataError(
            f"{data.call} compares the compliers' means with and without treatment, so {name!r} "
            f"must be 0 or 1. Name the untreated level with ref=, write a condition, as in "
            f"late({name} > 0, ...), or leave out scale=."
        )
    note = Note.of(
        "The first stage is the effect on ",
        VariableName(name),
        " of ",
        VariableName(instrument),
        f" {change}.",
    )
    nuisances = nuisances_of(difference(instrument, on, off))
    estimand = (Instrumented if scale is None else AmongCompliers)(
        nuisances=nuisances | {"treatment": Regression(TREATMENT)},
        denominator=("treatment", "representer"),
        stage_name=f"effect of {instrument} on {name}",
        stage_outcome=name,
        headings=(Heading(label),),
        design=Design(columns={TREATMENT: taken}, excluded=(name,), stands_alone=True),
        wording=Wording(note, no_row_effects=NO_EFFECT_OF_A_RATIO),
    )
    return [on_scale(estimand, scale, data.call)]
