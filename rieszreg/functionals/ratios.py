"""Functionals of the outcome, divided by the same functional of the treatment."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.functionals.discrete import contrast
from rieszreg.functionals.effect import Effect, PerRow, Piece, Row, indicator
from rieszreg.functionals.inputs import Inputs
from rieszreg.functionals.registry import builtin


def _amount(data: Inputs, d: Any, ref: Any, binary: bool) -> tuple[str, PerRow, str]:
    """The treatment's name, its value as a number, and the label of its contrast."""
    name = data.name(d)
    values = data.sample.column(name)
    if binary or columns.is_labels(values) or len(columns.levels(values)) <= 2:
        level, _, label = data.arms(d).pair(ref, data.call)
        if binary or ref is not None or columns.is_labels(values):
            return name, indicator(name, level), label
    elif ref is not None:
        raise FormulaError(f"In {data.call}, ref= needs a treatment with two levels. Remove it.")
    return name, lambda rows: columns.numbers(rows[name]), ""


@builtin
def late(data: Inputs, d: Any, z: Any, ref: Any = None) -> list[Effect]:
    name, amount, label = _amount(data, d, ref, binary=False)
    if (count := len(columns.levels(data.sample.column(data.name(z))))) > 2:
        raise DataError(
            f"{data.call} needs an instrument with two levels, but {data.name(z)!r} has "
            f"{count:,}. Keep two of them, or split it at a threshold, as in "
            f"late({name}, {data.name(z)} > value)."
        )
    instrument = data.arms(z)
    if instrument.name == name:
        raise FormulaError(f"In {data.call} the treatment is its own instrument. Use ate({name}).")
    # The ratio is the same whichever level of the instrument comes first.
    off, on = instrument.levels
    is_condition = data.sample.column(instrument.name).dtype == bool
    change = "being true" if is_condition else f"= {show(on)} vs {show(off)}"
    note = f"The first stage is the effect on {name} of {instrument.name} {change}."
    per = (name, amount(data.sample.gather([name])))
    return [replace(contrast(instrument.name, on, off, label), per=per, absorbs=(name,), note=note)]


def _partial_out(data: Inputs, d: Any, ref: Any, binary: bool) -> Effect:
    """E[d·(Y − γ(Z))] over the same for d. The representer is −E[d | Z], so the score is the
    product of the two residuals."""
    name, amount, label = _amount(data, d, ref, binary)
    values = amount(data.sample.gather([name]))
    mean = float(np.mean(values))

    def centred(rows: columns.Rows) -> np.ndarray:
        return amount(rows) - mean

    return Effect(
        lambda rows: [Piece(-centred(rows), {})],
        moves=(),
        reads=(name,),
        rows=(Row(label),),
        direct=centred,
        per=(name, values),
        absorbs=(name,),
    )


@builtin
def plr(data: Inputs, d: Any, ref: Any = None) -> list[Effect]:
    return [_partial_out(data, d, ref, binary=False)]


@builtin
def ato(data: Inputs, d: Any, ref: Any = None) -> list[Effect]:
    note = (
        "ato averages the effect with overlap weights e(1 − e), where e is the propensity score. "
        "It describes those who could be in either arm, not the whole population."
    )
    return [replace(_partial_out(data, d, ref, binary=True), note=note)]
