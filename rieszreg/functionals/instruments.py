"""Reading the instruments of a call from its arguments."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from rieszreg.data.columns import show
from rieszreg.dictionary.factors import Factor, FactorMaker
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.instruments import Instrument, width_of
from rieszreg.exceptions import DataError, FormulaError, SizeError
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import parse_python
from rieszreg.limits import MAX_VALUES

MAX_INSTRUMENTS = 2_000


def one_at_a_time(treatments: str) -> str:
    """Advise one who has several treatments to instrument."""
    return (
        f"A joint fit, pliv([{treatments}], ...), is not available yet, so use two-stage least "
        "squares for it. If each instrument moves only its own treatment, give each treatment a "
        "formula of its own."
    )


def _operands(
    expression: Expression, operator: type[ast.operator], scope: Scope
) -> list[Expression]:
    """Cut a sum or a product into its parts, if each of them reads a column."""
    node, parts = None if expression.plain else parse_python(expression.text), []
    while isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        parts.append(node.right)
        node = node.left
    if node is None or not parts:
        return [expression]
    operands = [Expression(ast.unparse(part), scope) for part in [node, *reversed(parts)]]
    return operands if all(each.variables for each in operands) else [expression]


def read_instruments(data: Inputs, given: Sequence[Any], treatment: str) -> list[Instrument]:
    """Read each argument. As among the controls, + parts terms, and * multiplies their columns."""
    for argument in given:
        if not isinstance(argument, Expression):
            raise data.not_a_column(argument)
        if treatment in argument.variables:
            raise FormulaError(
                f"In {data.call} the treatment is its own instrument. Use plr({treatment})."
            )
    rows = data.sample.gather(name for argument in given for name in argument.variables)
    maker = FactorMaker(data.sample, rows, np.arange(data.sample.n))

    def factor(expression: Expression) -> Factor:
        made = maker.make(expression)
        if made.column is not None:
            data.numbers(made.column)
        elif made.levels is not None and made.width == 1:
            raise DataError(
                f"The instrument {made.label} has one level, {show(made.levels[0])}, in the rows "
                "used. Check the column, and the rows lost to missing values."
            )
        return made

    addends = [each for argument in given for each in _operands(argument, ast.Add, data.scope)]
    terms = [_operands(addend, ast.Mult, data.scope) for addend in addends]
    distinct = {tuple(part.label for part in term): term for term in terms}
    instruments = [Instrument(tuple(map(factor, term)), maker.pilot) for term in distinct.values()]
    _check_size(instruments, data)
    _check_dot(instruments, data)
    return instruments


def _check_dot(instruments: list[Instrument], data: Inputs) -> None:
    """`.` leaves out both columns of z * x, though x is usually meant as a control."""
    if data.beside_dot is None:
        return
    settled = data.beside_dot.union(*(z.variables for z in instruments if len(z.variables) == 1))
    for instrument in instruments:
        if not instrument.variables <= settled:
            name = min(instrument.variables - settled)
            raise FormulaError(
                f"{name!r} is part of the instrument {instrument.label}, so it is unclear whether "
                f"`.` should take it in. Write `. + {name}` to control for it, or `. - {name}`."
            )


def _check_size(instruments: list[Instrument], data: Inputs) -> None:
    count, n = width_of(instruments), data.sample.n
    if count > MAX_INSTRUMENTS or (count > 1 and count * n > MAX_VALUES):
        widest = max(instruments, key=lambda instrument: instrument.width)
        raise SizeError(
            f"{data.call} has {count:,} instruments on {n:,} rows, past the limit of "
            f"{MAX_INSTRUMENTS:,} instruments or {MAX_VALUES:,} values: {widest.label} gives "
            f"{widest.width:,}. Merge rare levels, or use one instrument, such as each judge's "
            "mean treatment in their other cases."
        )
