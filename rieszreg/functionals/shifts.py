"""Policies that move rows, or that move the whole population."""

from __future__ import annotations

from typing import Any

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import NO_ROW_EFFECTS, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.inference.scales import SCALES
from rieszreg.learners.nuisances import Functional, Piece


@builtin(
    "",
    "Effect of setting {changes}",
    meaning="This is what the change would do to the mean of {outcome}, {whom}. It is causal if "
    "what it changes is as good as random{given}.",
)
def transport(data: Inputs, /, *, scale: Any = None, **changes: Any) -> list[Estimand]:
    """The effect of changing each row is E[γ(changed row) − γ(row)]."""
    if scale is not None and "scale" in data.scope.columns and str(scale) not in SCALES:
        changes, scale = changes | {"scale": scale}, None
    if not changes:
        raise FormulaError(f"{data.call} needs a change, as in transport(d=d + 1).")
    named = {data.keyword_column(key): value for key, value in changes.items()}
    expressions = {name: value for name, value in named.items() if isinstance(value, Expression)}
    for name, value in named.items():
        if name not in expressions and not np.isscalar(value):
            raise FormulaError(f"In {data.call}, set {name} to one value or to an expression.")

    def form(rows: Rows) -> list[Piece]:
        n = columns.length(rows)
        moved = {name: expression.values(rows, n) for name, expression in expressions.items()}
        return [Piece(1.0, named | moved), Piece(-1.0, {})]

    reads = tuple(name for expression in expressions.values() for name in expression.variables)
    estimand = LinearFunctional(nuisances=nuisances_of(Functional(form, tuple(named), reads)))
    return [on_scale(estimand, scale, data.call)]


_SHIFT = Wording(
    without_fixed_effects=(
        "it compares the level of the outcome in other samples, whose rows have no fixed effects "
        "of their own. List the factor among the controls, in C()."
    ),
    no_curve=(
        "along= has no meaning for {call}, whose samples hold different values of {variable}. "
        "Compare them within groups, with by=."
    ),
    no_row_effects=NO_ROW_EFFECTS,
)


@builtin()
def dist_shift(data: Inputs, to: Any, base: Any = None) -> list[Estimand]:
    """The shift is the mean of γ over `to`, less its mean over `base` or over the data."""
    if to is base:
        raise FormulaError(
            f"{data.call} compares a sample with itself. Give base= another, or none."
        )
    functional = Functional.of(Piece(-1.0, {})) if base is None else Functional.of()
    frames = ((1.0, to),) if base is None else ((1.0, to), (-1.0, base))
    return [
        LinearFunctional(
            nuisances=nuisances_of(functional), design=Design(other_frames=frames), wording=_SHIFT
        )
    ]
