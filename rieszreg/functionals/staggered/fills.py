"""The missing values that have a meaning for `did`, filled in before any row is dropped."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, is_missing
from rieszreg.data.sample import Sample
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.formula.text import identifier, parse_python
from rieszreg.functionals.staggered.periods import read_periods, with_never_last

# This column marks the rows that lack a control which changes over time, and so can be no base.
NO_BASE = columns.internal("no base")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def _values(expression: Expression, sample: Sample) -> Values:
    return expression.values(sample.gather(expression.variables), sample.n)


def fill(sample: Sample, arguments: Mapping[str, Any], gappy_controls: list[str]) -> Rows:
    """Give new values for the dates of adoption, and for a panel's controls that have gaps."""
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
        filled[NO_BASE] = np.zeros(sample.n, bool)
        for name in gappy_controls:
            values = sample.column(name)
            filled[name], varies = _from_the_unit(values, rows, ids)
            filled[NO_BASE] |= varies & is_missing(values)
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
    if not rows.any():
        return False
    chosen = columns.take(sample.gather(d.variables), rows)
    return bool(np.any(np.asarray(d(chosen)) == 1))
