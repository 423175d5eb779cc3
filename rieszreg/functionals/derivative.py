"""The average derivative of the regression, in one variable or in a direction."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, show
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Fitted
from rieszreg.estimand.design import Design, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.text import readable
from rieszreg.inference.notes import Advice, Note, VariableName
from rieszreg.learners.nuisances import Functional, Piece
from rieszreg.limits import FEW_VALUES, MIN_ROWS, PILOT_ROWS
from rieszreg.search.space import is_binary


class Derivative(LinearFunctional):
    """It is the mean of a central difference."""

    def check(self, study: Study) -> None:
        for factor in study.dictionary.factors:
            both = factor.variables & set(self.nuisances.moves)
            if factor.levels is not None and both:
                raise FormulaError(
                    f"The term {factor.label} is a step in {min(both)}, so {self.call} does not "
                    "exist. Remove the term, or use transport(...) for a finite change."
                )
        super().check(study)

    def notes(self, fitted: Fitted) -> Iterator[str]:
        """Point out a coarse treatment, which has no slope in the usual sense."""
        for name in self.nuisances.moves:
            values = columns.numbers(fitted.study.sample.column(name))
            levels, counts = np.unique(values[:: len(values) // PILOT_ROWS + 1], return_counts=True)
            share, causes, few = counts.max() / counts.sum(), [], _few_values(values)
            outcome = "its derivative can be very noisy"
            if few is not None:
                causes.append(f"takes only {len(few)} values")
                outcome = "each row's slope is taken between the values next to its own"
            if share >= 1 / FEW_VALUES and counts.max() >= MIN_ROWS:
                causes.append(f"is {show(levels[counts.argmax()])} in {share:.0%} of rows")
            if causes:
                scale = readable(self.nuisances.functionals[0].scales.get(name, name))
                yield Note.of(
                    VariableName(name),
                    f" {' and '.join(causes)}, so {outcome}.",
                    Advice(
                        f" Consider plr({scale}) for one slope, or "
                        f"transport({name}={name} + step) for a step of your choice."
                    ),
                )


def _few_values(values: np.ndarray) -> np.ndarray | None:
    """List the values of a variable that repeats a few."""
    if len(np.unique(values[:1000])) > FEW_VALUES:
        return None
    levels = np.unique(values)
    return levels if len(levels) <= min(FEW_VALUES, len(values) / 2) else None


def _partial(data: Inputs, scale: Expression, speed: float) -> Callable[[Rows], list[Piece]]:
    """Give speed × the derivative of f in `scale`, which is a column or a function of one."""
    (name,) = scale.variables
    values = data.numbers(name)
    if is_binary(values):
        raise DataError(f"{name!r} has two values, so it has no derivative. Use ate({name}).")
    positive, levels = bool(values.min() > 0), _few_values(values)

    def on_scale(x: np.ndarray) -> np.ndarray:
        return scale.numbers({name: x}, len(x))

    # It is half the width of a central difference. A step function needs a wide one.
    step = on_scale(values).std() * (0.5 * len(values) ** -0.25 if data.rough else 1e-5)

    def around(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if levels is not None:  # a spline's slope at a value would rest on its shape between them
            below, above = levels.searchsorted(x) - 1, levels.searchsorted(x, "right")
            return levels[below.clip(0, len(levels) - 2)], levels[above.clip(1, len(levels) - 1)]
        shift: Any = step
        if not scale.plain:
            nudge = 1e-6 * np.where(x == 0, step, np.abs(x))
            with np.errstate(all="ignore"):
                shift = step * nudge / np.abs(on_scale(x + nudge) - on_scale(x))
            check_not_flat(shift)
        if positive:
            shift = np.minimum(shift, x / 2)  # stay inside the domain of any log
        return x - shift, x + shift

    def check_not_flat(per_unit: np.ndarray) -> None:
        if not np.isfinite(per_unit).all():
            raise DataError(
                f"{scale.label} is flat in places, so there is no derivative in it. "
                f"Use a strictly monotone function of {name}, such as log({name})."
            )

    def form(rows: Rows) -> list[Piece]:
        low, high = around(columns.numbers(rows[name]))
        with np.errstate(all="ignore"):
            slope = speed / (on_scale(high) - on_scale(low))
        check_not_flat(slope)
        return [Piece(slope, {name: high}), Piece(-slope, {name: low})]

    return form


@builtin(
    "Average slope",
    "Average slope in {variable}",
    meaning="This is the slope of {outcome} in {variable}, averaged {whom}. It is causal if "
    "{variable} is as good as random{given}.",
)
def deriv(data: Inputs, variable: Any = None, /, **direction: Any) -> list[Estimand]:
    """The average derivative is E[∂γ/∂x], for a column x or a function of one."""
    if (variable is None) == (not direction):
        raise FormulaError(
            f"{data.call} needs one variable or a direction: write deriv(p), deriv(log(p)) or "
            "deriv(x1=1, x2=-0.5)."
        )
    if not all(isinstance(x, Real) and np.isfinite(float(x)) for x in direction.values()):
        raise FormulaError(f"The direction in {data.call} must be numbers, as in deriv(x1=1).")
    speeds = [(Expression.column(data.keyword_column(key)), x) for key, x in direction.items()]
    if variable is not None:
        if not isinstance(variable, Expression) or len(variable.variables) != 1:
            raise data.not_a_column(variable)
        speeds = [(variable, 1.0)]
    forms = [_partial(data, scale, speed) for scale, speed in speeds]
    scales = {name: scale.text for scale, _ in speeds for name in scale.variables}

    def pieces(rows: Rows) -> list[Piece]:
        return [piece for form in forms for piece in form(rows)]

    total = Functional(pieces, tuple(scales), scales=scales)
    return [Derivative(nuisances=nuisances_of(total), design=Design(stays_in_range=True))]
