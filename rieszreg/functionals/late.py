"""The local average treatment effect, for an instrument with two levels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.functionals.definition import Definition, nuisances_of
from rieszreg.functionals.discrete import difference
from rieszreg.functionals.estimand import Estimand, Fitted, Pool
from rieszreg.functionals.inputs import Inputs
from rieszreg.functionals.instruments import one_at_a_time
from rieszreg.functionals.labels import Heading, Section
from rieszreg.functionals.partially_linear import TREATMENT, per_unit_of_treatment
from rieszreg.functionals.ratios import Ratio
from rieszreg.functionals.registry import builtin
from rieszreg.inference.influence import joint_spread
from rieszreg.inference.notes import Note, VariableName
from rieszreg.inference.scores import Score
from rieszreg.learners.nuisances import Regression

_HUGE_F = 1_000_000


class Instrumented(Ratio):
    """The effect of the instrument on the outcome, over its effect on the treatment."""

    stands_alone = True
    weak = "instrument"

    def check_beside(self, other: Definition) -> None:
        if isinstance(other, Instrumented) and other.excluded != self.excluded:
            first, second = other.excluded[0], self.excluded[0]
            raise FormulaError(
                f"{other.call} + {self.call} would fit each alone, so an instrument that moves "
                f"both {first!r} and {second!r} would credit one with the other's effect. "
                f"{one_at_a_time(f'{first}, {second}')}"
            )

    def score(self, fitted: Fitted) -> Score:
        return replace(per_unit_of_treatment(fitted), instrumented=True)

    def sections(self, pool: Pool) -> Iterator[Section]:
        first, *others = super().sections(pool)
        yield replace(first, facts=self.facts(pool))
        yield from others

    def effective_f(self, pool: Pool) -> Sequence[float]:
        """With one instrument, each group's is the square of its first stage's robust statistic."""
        stage = pool.means(pool.pooled(self.stage_score)).estimates
        variance = joint_spread([stage], pool.sampling).covariance.diagonal()
        return list(stage.values**2 / np.maximum(variance, 1e-300))

    def facts(self, pool: Pool) -> dict[str, str]:
        """Give what a summary's heading and a side-by-side table say of the first stage."""
        known = [f for f in self.effective_f(pool) if not np.isnan(f)]
        ends = [min(known), max(known)] if known else []
        shown = dict.fromkeys(f"{f:,.1f}" if f < _HUGE_F else f"over {_HUGE_F:,}" for f in ends)
        return {"First-stage F (effective)": " to ".join(shown)} if shown else {}

    def why_unbounded(self) -> str:
        return Estimand.why_unbounded(self)


@builtin
def late(data: Inputs, d: Any, z: Any, *others: Any, ref: Any = None) -> list[Estimand]:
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
    nuisances = nuisances_of(difference(instrument, on, off))
    estimand = Instrumented(
        nuisances=nuisances | {"treatment": Regression(TREATMENT)},
        denominator=("treatment", "representer"),
        stage_name=f"effect of {instrument} on {name}",
        stage_outcome=name,
        headings=(Heading(label),),
        columns={TREATMENT: amount(data.sample.gather([name]))},
        excluded=(name,),
        note=Note.of(
            "The first stage is the effect on ",
            VariableName(name),
            " of ",
            VariableName(instrument),
            f" {change}.",
        ),
    )
    return [estimand]
