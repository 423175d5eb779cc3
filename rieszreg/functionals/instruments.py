"""Reading the treatments and instruments of a call from its arguments."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from rieszreg.data.columns import is_labels, show
from rieszreg.dictionary.factors import Factor, FactorMaker
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.instruments import Instrument, width_of
from rieszreg.exceptions import DataError, FormulaError, SizeError, listing
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import parse_python
from rieszreg.learners.nuisances import PerRow
from rieszreg.limits import MAX_FACTORED, MAX_TREATMENTS, MAX_VALUES


def one_at_a_time(treatments: str) -> str:
    """Advise one who has several treatments to instrument."""
    return f"For a joint fit, list them in one call, as in pliv([{treatments}], z1, z2, ...)."


def _listed(given: Any, scope: Scope) -> list[Any]:
    if isinstance(given, Expression) and isinstance(node := parse_python(given.text), ast.List):
        return [Expression(ast.unparse(part), scope) for part in node.elts]
    return [given]


def read_treatments(data: Inputs, given: Any, ref: Any) -> list[tuple[str, PerRow, str]]:
    """Give `Inputs.amount` of a column, or of each in a list. `ref` is for those with labels."""
    listed = _listed(given, data.scope)
    names = [data.name(each) for each in listed]
    for name in (name for name in names if names.count(name) > 1):
        raise FormulaError(f"{data.call} lists the treatment {name!r} twice. Remove one.")
    if len(names) > MAX_TREATMENTS:
        raise SizeError(
            f"{data.call} has {len(names)} treatments, past the limit of {MAX_TREATMENTS}. For an "
            "effect in each group, use one treatment and by=."
        )
    labelled = [name for name in names if is_labels(data.sample.column(name))] or names
    refs = (ref if name in labelled else None for name in names)
    return [data.amount(each, own, binary=False) for each, own in zip(listed, refs, strict=True)]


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


def read_instruments(data: Inputs, given: Sequence[Any], treatments: list[str]) -> list[Instrument]:
    """Read each argument. As among the controls, + parts terms, and * multiplies their columns."""
    given = [each for argument in given for each in _listed(argument, data.scope)]
    for argument in given:
        if not isinstance(argument, Expression) or not argument.variables:
            raise data.not_a_column(argument)
        for treatment in (name for name in treatments if name in argument.variables):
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
    _check_size(instruments, treatments, data)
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


def _check_size(instruments: list[Instrument], treatments: list[str], data: Inputs) -> None:
    count, n = width_of(instruments), data.sample.n
    if count < len(treatments):
        raise FormulaError(
            f"{data.call} has {len(treatments)} treatments but {count} instrument"
            f"{'s' * (count > 1)} ({listing(z.label for z in instruments)}), and needs one for "
            "each. Add instruments, or move a treatment that needs none to the controls."
        )
    if count > MAX_FACTORED or (count > 1 and count * n * len(treatments) > MAX_VALUES):
        widest = max(instruments, key=lambda instrument: instrument.width)
        raise SizeError(
            f"{data.call} has {count:,} instruments on {n:,} rows, past the limit of "
            f"{MAX_FACTORED:,} instruments or {MAX_VALUES // len(treatments):,} values: "
            f"{widest.label} gives {widest.width:,}. Merge rare levels, or use one instrument, "
            "such as each judge's mean treatment in their other cases."
        )
