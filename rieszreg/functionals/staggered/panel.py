"""The units, periods and dates of adoption that `did` and `synth` read."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, is_missing, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import Heading
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.text import identifier, parse_python
from rieszreg.functionals.staggered.periods import (
    NEVER,
    first_treated,
    read_periods,
    with_never_last,
)

_INCOMPLETE = columns.internal("incomplete")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Uncached:
    """A dataclass that is pickled without its cached properties, which are large."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


class Panel(NamedTuple):
    """Arrays are over the rows. Periods and cohorts are positions among the `periods`."""

    treatment: str
    time: str
    owner: str | None  # the column of units or groups
    reads: tuple[str, ...]  # the columns behind those three
    periods: pd.Index
    period: np.ndarray
    ids: np.ndarray  # of the units or groups, or without either of the cohorts
    cohort: np.ndarray  # the period in which that is first treated, or NEVER
    incomplete: np.ndarray | None  # marks those that lack a control which changes over time


def event_heading(since: int) -> Heading:
    return Heading(f"event time {since}", point=float(since), axis="periods since adoption")


def read_panel(
    data: Inputs, d: Any, adoption: Any, ref: Any, time: Any, unit: Any, group: Any
) -> Panel:
    """Read a treatment that stays on, from its dummy or from the date of its adoption."""
    call, sample = data.call, data.sample
    function = call.partition("(")[0]
    if (d is None) == (adoption is None):
        raise FormulaError(
            f"{call} needs one of a treatment, as in {function}(d, ...), and the date of first "
            f"treatment, as in {function}(adoption=first, ...)."
        )
    if time is None:
        raise FormulaError(f"{call} needs time=, the column of periods.")
    if unit is not None and group is not None:
        raise FormulaError(f"{call} takes unit= for a panel or group= for cross-sections.")
    if ref is not None and d is None:
        raise FormulaError(f"In {call}, ref= needs a treatment with two levels. Remove it.")
    time = data.name(time)
    owner = None if unit is None and group is None else data.name(unit or group)
    periods, period = read_periods(sample.column(time), time)
    if len(periods) < 2:
        raise DataError(f"{time!r} has one period. {call} needs one before treatment too.")
    if d is not None:
        name = data.name(d)
        reads, dates = [name], _treated_periods(data, d, ref, period, time, owner)
    elif isinstance(adoption, Expression):
        name, reads = adoption.label, list(adoption.variables)
        dates = first_treated(_values(adoption, sample), periods, name)
    else:
        raise data.not_a_column(adoption)

    ids, owners = pd.factorize(dates if owner is None else sample.column(owner))
    if unit is not None:
        for row in np.flatnonzero(pd.Index(ids * len(periods) + period).duplicated()):
            raise DataError(
                f"{owner} {show(owners[ids[row]])} appears twice in {time} "
                f"{show(periods[period[row]])}. A panel has one row for each unit and period; for "
                "repeated cross-sections, pass group= in place of unit=."
            )
    first = np.full(len(owners), NEVER)
    np.minimum.at(first, ids, dates)  # one row may speak for its unit
    cohort = first[ids]
    differs = (dates != NEVER) & (dates != cohort)
    if d is None and differs.any():
        raise DataError(
            f"adoption={name} has more than one date for {owner} "
            f"{show(owners[ids[differs][0]])}. Give each the date of its first treatment."
        )
    ends = (dates == NEVER) & (period >= cohort)
    if d is not None and ends.any():
        raise DataError(
            f"{name!r} is both on and off, or switches off again, for {owner} "
            f"{show(owners[ids[ends].min()])}. It must be 0 until adoption and 1 from then on, "
            f"as data.groupby({owner!r})[{name!r}].cummax() is on rows sorted by time. For a "
            f"treatment that ends, use 'y ~ att({name}) | x | {owner} + {time}', which learns the "
            "untreated outcome from the untreated rows."
        )
    every = tuple(filter(None, [*reads, time, owner]))
    incomplete = sample.held.get(_INCOMPLETE)
    return Panel(name, time, owner, every, periods, period, ids, cohort, incomplete)


def _treated_periods(
    data: Inputs, d: Any, ref: Any, period: np.ndarray, time: str, owner: str | None
) -> np.ndarray:
    """Give a period in which each row's unit or group is treated, or NEVER for an untreated row."""
    name, function = data.name(d), data.call.partition("(")[0]
    values = data.sample.column(name)
    if not columns.is_labels(values) and not columns.is_binary(values):
        raise DataError(
            f"{data.call} needs {name!r} to have two levels, but it has "
            f"{len(columns.levels(values)):,} values. If it is the first treated period, write "
            f"{function}(adoption={name}, ...). If it is an amount, write {function}({name} > 0, "
            "...)."
        )
    level, _, _ = data.arms(d).pair(ref, data.call)
    on = indicator(name, level)({name: values}) > 0
    if owner is None and (period.max() > 1 or not on[period == 0].any()):
        raise FormulaError(
            f"{data.call} needs unit= for a panel, or group= for repeated cross-sections. "
            f"With neither, {time!r} must have two periods and {name!r} must mark the "
            "treated group in both."
        )
    return np.where(on, 1 if owner is None else period, NEVER)


def _values(expression: Expression, sample: Sample) -> Values:
    return expression.values(sample.gather(expression.variables), sample.n)


def fill(sample: Sample, arguments: Mapping[str, Any], gappy_controls: list[str]) -> Rows:
    """Fill in the dates of adoption and the gaps in a panel's controls, before rows are dropped."""
    given = {key: value for key, value in arguments.items() if isinstance(value, Expression)}
    if "time" not in given:
        return {}
    time, unit = given["time"], given.get("unit")
    keys = sample.gather([*time.variables, *(unit.variables if unit else ())])
    rows = np.flatnonzero(~np.any([is_missing(values) for values in keys.values()], axis=0))
    if not len(rows):
        return {}
    placed = sample.subset(rows)
    periods = read_periods(_values(time, placed), time.label)[0]
    if "d" in given:
        _check_compared_dates(given["d"], time, placed, periods)
    filled = {}
    for name in given["adoption"].variables if "adoption" in given else ():
        filled[name] = with_never_last(sample.column(name), periods, name)
    if unit is not None and gappy_controls:
        ids = pd.factorize(_values(unit, placed))[0]
        filled[_INCOMPLETE] = np.zeros(sample.n, bool)
        for name in gappy_controls:
            values = sample.column(name)
            filled[name], varies = _from_the_unit(values, rows, ids)
            filled[_INCOMPLETE] |= varies & is_missing(values)
    return filled


def _from_the_unit(values: Values, rows: np.ndarray, ids: np.ndarray) -> tuple[Values, bool]:
    """Fill each gap from another of its unit's rows, and tell whether any unit's records differ."""
    known = ~is_missing(values)[rows]
    record = np.full(ids.max() + 1, -1)
    record[ids[known]] = rows[known]
    record = record[ids]
    source = np.arange(len(values))
    source[rows] = np.where(known | (record < 0), rows, record)
    return values[source], bool(np.any(values[rows[known]] != values[record[known]]))


def _check_compared_dates(
    d: Expression, time: Expression, sample: Sample, periods: pd.Index
) -> None:
    """Refuse a treatment such as year >= first, where a code for never would lose those units."""
    for node in ast.walk(parse_python(d.text)):
        if not (isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS)):
            continue
        words = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        compared = [name for name in d.variables if identifier(name) in words]
        if set(time.variables).isdisjoint(compared):
            continue
        for name in sorted(set(compared) - set(time.variables)):
            values = sample.column(name)
            numeric = not columns.is_labels(values) and values.dtype.kind in "iuf"
            if is_missing(values).any() or (numeric and np.isinf(values).any()):
                problem = "is missing or infinite in some rows, which would be lost"
            elif numeric and 0 not in periods[1:] and _is_on(d, sample, values == 0):
                problem = "is 0 in some rows, which would count as always treated"
            else:
                continue
            raise DataError(
                f"In {d.label}, {name!r} {problem}. Write did(adoption={name}, ...), which reads "
                "0, missing and inf as never treated."
            )


def _is_on(d: Expression, sample: Sample, rows: np.ndarray) -> bool:
    chosen = columns.take(sample.gather(d.variables), rows)
    return bool(rows.any() and np.any(np.asarray(d(chosen)) == 1))
