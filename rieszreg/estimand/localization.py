"""The options of a call that confine it to some rows: tilt=, by= and along=."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, show
from rieszreg.data.sample import Sample
from rieszreg.exceptions import SizeError
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import parse_python

MAX_GROUPS = 200


def _labels(expression: Expression, values: Values, levels: pd.Index) -> list[str]:
    """Name each level of a variable, as in "married=1"."""
    columns.check_distinct_labels(levels, repr(expression.label))
    shown = map(show, levels.astype(bool) if values.dtype == bool else levels)
    return [f"{expression.bracketed}={level}" for level in shown]


def _check_count(count: int, name: str, n: float) -> None:
    if count > min(MAX_GROUPS, n / 5):
        remedy = f"Use by=qcut({name}, 5) for quintiles, or along={name} for a curve."
        raise SizeError(
            f"by={name} makes {count:,} groups, past the limit of {MAX_GROUPS} or of one for five "
            f"rows. {'List fewer or coarser variables.' if name.startswith('[') else remedy}"
        )


class Combinations(Expression):
    """The list of by=[a, b]. Its value on a row is the label of the row's combination."""

    def __init__(self, text: str, scope: Scope) -> None:
        super().__init__(text, scope)
        listed = parse_python(text)
        assert isinstance(listed, ast.List)
        self._parts = [Expression(ast.unparse(part), scope) for part in listed.elts]

    def __call__(self, rows: Rows) -> pd.Categorical:
        n = len(rows[self.variables[0]])
        codes = np.zeros(n, np.intp)
        names: list[tuple[str, ...]] = [()]
        for part in self._parts:
            values = part.values(rows, n)
            levels = columns.levels(values)
            _check_count(len(levels), part.label, np.inf)
            labels = _labels(part, values, levels)
            codes, found = pd.factorize(codes * len(levels) + columns.codes(values, levels), True)
            _check_count(len(found), self.label, np.inf)
            names = [(*names[code // len(levels)], labels[code % len(levels)]) for code in found]
        return pd.Categorical.from_codes(codes, [", ".join(name) for name in names], ordered=True)


@dataclass(frozen=True)
class Groups:
    """The levels of by=, with a code for each row."""

    name: str
    levels: pd.Index
    labels: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, expression: Expression, sample: Sample, levels: pd.Index | None = None) -> Groups:
        name = expression.label
        values = sample.column(name)
        levels = columns.levels(values) if levels is None else levels
        _check_count(len(levels), name, sample.n)
        combined = isinstance(expression, Combinations)
        labels = list(levels) if combined else _labels(expression, values, levels)
        return cls(name, levels, labels, columns.codes(values, levels))


@dataclass(frozen=True, eq=False)
class Localization:
    """All estimands of one call share it. Arrays are over the rows of the whole fit.

    Where a functional leaves a variable alone, localizing by it multiplies the scores, and the
    option is held here. Where it does not, the option has become part of the functional.
    """

    given: dict[str, Expression] = field(default_factory=dict)  # each option that is a variable
    tilt: np.ndarray | None = None
    by: Groups | None = None
    apart: Groups | None = None  # those of by=, where each has an estimand for its levels' sake
    along: Expression | None = None
    at: np.ndarray | None = None
    bandwidth: float | None = None
    smoothness: float | None = None  # a bound on the curvature, from band() or plot()
    by_level: bool = False  # whether each arm has absorbed effects of its own

    @property
    def group_labels(self) -> list[str]:
        return [""] if self.by is None else self.by.labels

    def group_codes(self, n: int) -> np.ndarray:
        """Number each row's group. Without by=, all are in group 0."""
        return np.zeros(n, np.intp) if self.by is None else self.by.codes

    def rows_of(self, group: str, n: int) -> np.ndarray:
        """Mark the rows of a group that have a positive tilt."""
        by = self.by
        rows = np.ones(n, bool) if by is None else by.codes == by.labels.index(group)
        return rows if self.tilt is None else rows & (self.tilt > 0)
