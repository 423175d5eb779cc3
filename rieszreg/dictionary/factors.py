"""One factor of a term: an expression, with the levels or knots learned from the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, show
from rieszreg.data.sample import Sample
from rieszreg.dictionary.matrices import Matrix, dense
from rieszreg.exceptions import DataError, FormulaError, RieszError, listing
from rieszreg.formula.contrasts import code
from rieszreg.formula.expression import Expression, shape_of
from rieszreg.formula.splines import NaturalSpline, spread_knots
from rieszreg.formula.transforms import Categories
from rieszreg.limits import ROUNDING

YES_OR_NO = pd.Index([0, 1])
_PART_ROWS = 200  # each part copies every column, for every expression


@dataclass(frozen=True, eq=False)
class Factor:
    label: str
    variables: frozenset[str]
    reads: tuple[str, ...]
    # Gives an array of columns by rows, or a value a row where there are levels.
    evaluate: Callable[[Rows], Any]
    width: int
    column: str | None = None  # set where the factor is that column as it stands
    levels: pd.Index | None = None
    contrast: Any = None
    coding: Matrix | None = None  # columns by levels; None keeps every level
    coded_names: tuple[str, ...] = ()
    is_bend: bool = False
    is_tail: bool = False  # what clipping takes from a long-tailed control, or its rows' dummy
    power_of: str | None = None  # the column of which this one is a stored power
    pinned: bool = False  # computed once on all rows, since it looks at other rows
    choices: int = 0  # for what the search found, about how many numbers it fitted to make it

    def codes(self, rows: Rows) -> np.ndarray:
        assert self.levels is not None
        values = self.evaluate(rows)
        codes = columns.codes(values, self.levels)
        if codes.min() < 0:
            raise DataError(
                f"{self.label} is asked for the level {show(values[codes.argmin()])!r}, which the "
                f"data do not have. Use one of {listing(map(show, self.levels))}."
            )
        return codes

    def matrix(self, rows: Rows) -> np.ndarray:
        if self.levels is None:
            return self.evaluate(rows)
        coding = np.eye(self.width) if self.coding is None else dense(self.coding)
        return coding.take(self.codes(rows), axis=1)

    def names(self) -> list[str]:
        if self.levels is not None:
            return [f"{self.label}[{show(x)}]" for x in self.coded_names or self.levels]
        if self.width == 1:
            return [self.label]
        return [f"{self.label}[{i}]" for i in range(self.width)]

    def coded(self, coding: Matrix, names: tuple[str, ...]) -> Factor:
        return replace(self, coding=coding, coded_names=names, width=coding.shape[0])

    def halved(self) -> Factor:
        """Alone, a factor with two levels needs one column."""
        if self.levels is None or self.width != 2:
            return self
        return self.coded(np.eye(2)[1:], tuple(self.levels[1:]))


def contrast_coded(factor: Factor) -> Factor:
    """Code the factor by its own contrasts, or else against its first level."""
    assert factor.levels is not None
    levels = list(factor.levels)
    try:
        matrix, names = code(factor.contrast, levels)
    except Exception as error:
        raise FormulaError(
            f"The contrasts of {factor.label} do not fit its levels ({error}). The levels are "
            f"{listing(map(show, levels))}."
        ) from None
    return factor.coded(sparse.csr_array(matrix), tuple(names))


def reads_of(factors: Iterable[Factor]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for factor in factors for name in factor.reads))


def _is_discrete(value: Any) -> bool:
    """Categories are discrete even where their labels are numbers, as state codes are."""
    if isinstance(value, Categories):
        return True
    if len(shape_of(value) or ()) != 1:
        return False
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    return isinstance(dtype, pd.CategoricalDtype) or dtype.kind in "OUSb"


def _values(expression: Expression, rows: Rows) -> Values:
    return expression.values(rows, columns.length(rows))


def _numeric(expression: Expression, rows: Rows) -> np.ndarray:
    if expression.plain:
        return columns.numbers(rows[expression.label], repr(expression.label))[None]
    return _as_matrix(expression, expression(rows), rows, columns.length(rows))


def _as_matrix(expression: Expression, value: Any, rows: Rows, n: int) -> np.ndarray:
    try:
        matrix = columns.numbers(value, expression.label)
    except (TypeError, ValueError):
        matrix = np.empty(())
    if matrix.ndim not in (1, 2) or len(matrix) != n or not matrix.size:
        raise FormulaError(
            f"The term {expression.label} is not a column of the data, and does not give a value "
            "for each row. Check its name, or add it to the data."
        )
    matrix = matrix.reshape(n, -1).T
    expression.check_defined(np.isfinite(matrix).all(axis=0), rows)
    return matrix


def treats_rows_alone(evaluate: Callable[[Rows], Any], rows: Rows, reads: Iterable[str]) -> bool:
    """Test whether parts of the rows give the same values as they do within the whole.

    Any large part has both arms of a treatment, and so the same d.min() and d.max(). So the rows at
    either end of the result, and of each column in `reads`, are also tried alone.
    """
    n = columns.length(rows)
    whole = evaluate(rows)
    parts = [np.arange(n - 1, -1, -2)[:_PART_ROWS]]
    for values in (whole, *(rows[name] for name in reads)):
        ranks = np.ravel(values.codes if columns.is_labels(values) else values)
        ends = (ranks.min(), ranks.max())
        parts += [np.flatnonzero(ranks == end)[:_PART_ROWS] % n for end in ends]
    for part in {part.tobytes(): part for part in parts if len(part)}.values():
        try:
            found = np.asarray(evaluate(columns.take(rows, part)))
        except RieszError:
            return False
        expected = np.asarray(whole[..., part] if isinstance(whole, np.ndarray) else whole[part])
        if found.shape != expected.shape:
            return False
        if found.dtype.kind == expected.dtype.kind == "f":
            tolerance = ROUNDING * whole.max() - ROUNDING * whole.min()
            if not np.allclose(found, expected, rtol=1e-12, atol=tolerance):
                return False
        elif not (found == expected).all():
            return False
    return True


def is_rowwise(expression: Expression, sample: Sample) -> bool:
    """Tell whether an expression's value on a row depends on no other row."""
    rows = sample.gather(expression.variables)
    return treats_rows_alone(partial(_values, expression), rows, rows)


def _stacked(names: tuple[str, ...], rows: Rows) -> np.ndarray:
    return np.array([rows[name] for name in names])


@dataclass
class FactorMaker:
    """Learns factors from the pilot rows, and their levels from all rows."""

    sample: Sample
    pilot: Rows
    positions: np.ndarray

    def make(self, expression: Expression, discrete: bool = False) -> Factor:
        label, reads = expression.label, expression.variables
        if not reads:
            return self._pin(expression)
        value = expression(self.pilot)
        discrete = discrete or (columns.is_labels if expression.plain else _is_discrete)(value)
        evaluate: Callable[[Rows], Any] = partial(_values if discrete else _numeric, expression)
        if expression.plain and not discrete:
            return Factor(label, frozenset(reads), reads, evaluate, 1, label)
        if not expression.plain and not treats_rows_alone(evaluate, self.pilot, reads):
            return self._pin(expression)
        if discrete:
            return self._with_levels(Factor(label, frozenset(reads), reads, evaluate, 0), value)
        return Factor(label, frozenset(reads), reads, evaluate, len(evaluate(self.pilot)))

    def _pin(self, expression: Expression) -> Factor:
        """Compute a factor once on whole columns, and carry it along as derived columns."""
        sample, label = self.sample, expression.label
        rows = sample.gather(expression.variables)
        value = expression(rows)
        if any(isinstance(x, pd.Series | pd.DataFrame) for x in expression.outside_objects):
            if not expression.text.isidentifier():
                raise FormulaError(
                    f"The term {label} takes its rows from outside the data, so they would not "
                    "follow dropped or counterfactual rows. Write a column's bare name, after "
                    "adding it to the data if need be."
                )
            index = sample.source.index
            value = value if index is None else columns.aligned(value, index, label)
        if not rows and sample.kept is not None and (shape_of(value) or ())[:1] == (sample.total,):
            value = np.asarray(value)[sample.kept]
        discrete = _is_discrete(value) and bool(rows)
        if discrete:
            made = [expression.values(rows, sample.n)]
        else:
            made = list(_as_matrix(expression, value, rows, sample.n))
        derived = {columns.internal(f"{label} {i}"): values for i, values in enumerate(made)}
        self.sample = sample.assign(derived)
        self.pilot |= columns.take(derived, self.positions)
        reads = tuple(derived)
        evaluate = itemgetter(reads[0]) if discrete else partial(_stacked, reads)
        variables = frozenset(expression.variables or [label])
        factor = Factor(label, variables, reads, evaluate, len(made), pinned=True)
        return self._with_levels(factor, value) if discrete else factor

    def _with_levels(self, factor: Factor, value: Any) -> Factor:
        if getattr(value, "dtype", None) == np.bool_:
            return replace(factor, levels=YES_OR_NO, width=2)
        if all(name in self.sample.held for name in factor.reads):
            parts = [factor.evaluate(self.sample.gather(factor.reads))]
        else:
            parts = [*self.sample.map(lambda rows: pd.unique(factor.evaluate(rows)), factor.reads)]
        levels = columns.levels(columns.concatenate(parts, factor.label))
        columns.check_distinct_labels(levels, repr(factor.label))
        if isinstance(value, Categories):
            return replace(factor, levels=levels, width=len(levels), contrast=value.contrast)
        # read_stata orders any labelled column, even an income with one code for "refused".
        ordered = getattr(getattr(value, "dtype", None), "ordered", False)
        if not ordered or any(isinstance(level, Real) for level in levels):
            columns.check_not_numbers_as_text(levels, repr(factor.label))
        return replace(factor, levels=levels, width=len(levels))


def bend(factor: Factor, pilot: Rows, knot_count: int) -> Factor | None:
    """Make the non-linear part of a natural spline in a factor with more than two values.

    The columns run from smooth to wiggly and only change sign when the factor does, so that the
    lasso's choice does not depend on the direction of a scale.
    """
    if factor.levels is not None or factor.width != 1:
        return None
    knots = spread_knots(factor.evaluate(pilot)[0], knot_count)
    if len(knots) < 3:
        return None
    values = np.linspace(-1, 1, len(knots))[:, None] ** np.arange(2, len(knots))
    spline = NaturalSpline(knots, values)
    return replace(
        factor,
        label=f"spline({factor.label})",
        evaluate=lambda rows: spline(factor.evaluate(rows)[0]),
        width=len(knots) - 2,
        column=None,
        is_bend=True,
    )
