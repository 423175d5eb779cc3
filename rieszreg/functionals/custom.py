"""Users' own functionals: plain functions of a frame and f, traced into pieces."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.registry import OPTIONS, REGISTRY, SHORT_FORMS, Entry
from rieszreg.exceptions import DataError, FormulaError, RieszError, suggest
from rieszreg.formula.expression import Expression, as_series
from rieszreg.learners.nuisances import Functional, Piece
from rieszreg.limits import PROBE_ROWS

Function = TypeVar("Function", bound=Callable[..., Any])
MAX_CALLS = 100


def register(function: Function) -> Function:
    """Make a function available in formulas, under its own name.

    The function takes a data frame, then `f`, which maps a frame to one value a row, then the
    arguments written in the formula. Bare column names arrive as strings and count as treatments.
    It returns one value a row, must be linear in `f`, and must treat each row alone.

    Args:
        function: It takes a frame, a function `f` of a frame, and any arguments of the call.

    Returns:
        The same function.

    Examples:
        >>> @register
        ... def cap(data, f, column, limit):
        ...     return f(data.assign(**{column: data[column].clip(upper=limit)})) - f(data)
    """
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise FormulaError(f"Cannot register {function!r}: write it as a function with `def`.")
    if name in SHORT_FORMS or (name in REGISTRY and REGISTRY[name].written is None):
        raise FormulaError(f"{name!r} is a built-in functional. Give yours another name.")
    taken = set(inspect.signature(function).parameters).intersection(OPTIONS)
    if taken:
        raise FormulaError(
            f"{name} has a parameter {min(taken)!r}, but every functional takes that as an option. "
            "Give the parameter another name."
        )

    def build(data: Inputs, /, *arguments: Any, **keywords: Any) -> list[Estimand]:
        functional = _Tracer(function, arguments, keywords, data.call).functional(data)
        return [LinearFunctional(nuisances=nuisances_of(functional))]

    REGISTRY[name] = Entry(build, written=function)
    return function


def _same(a: pd.Series, b: pd.Series) -> bool:
    return a.equals(b) or bool(((a.to_numpy() == b.to_numpy()) | (a.isna() & b.isna())).all())


@dataclass(frozen=True)
class _Tracer:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    call: str

    def refusal(self, reason: str) -> FormulaError:
        return FormulaError(f"The method does not cover {self.call}: {reason}.")

    def run(self, rows: Rows, answer: Callable[[int], Any]) -> tuple[np.ndarray, list[Any]]:
        """Run the function with an f whose k-th call returns answer(k). Also give f's frames."""
        # A pass over the data may carry a matrix of its own beside the columns.
        frame = pd.DataFrame({name: as_series(v) for name, v in rows.items() if v.ndim == 1})
        seen: list[Any] = []

        def f(other: Any) -> np.ndarray:
            if not isinstance(other, pd.DataFrame) or not other.index.equals(frame.index):
                raise self.refusal(
                    "it mixes rows, as f gets other rows than the data's. Change columns with "
                    "data.assign(...); for another sample, use dist_shift"
                )
            if len(seen) == MAX_CALLS:
                raise self.refusal(f"it calls f more than {MAX_CALLS} times. Use fewer points")
            seen.append(other.copy())  # the function may go on to change it in place
            return np.zeros(len(frame)) + answer(len(seen) - 1)

        def passed(argument: Any) -> Any:
            if not isinstance(argument, Expression):
                return argument
            return argument.label if argument.plain else argument(rows)

        keywords = {key: passed(value) for key, value in self.keywords.items()}
        try:
            with np.errstate(all="ignore"):
                value = self.function(frame.copy(), f, *map(passed, self.arguments), **keywords)
                value = np.asarray(value, dtype=float)
        except RieszError:
            raise
        except Exception as error:
            raise FormulaError(
                f"{self.call} failed ({type(error).__name__}: {error}). It should take (data, f, "
                "...) and return one number a row."
            ) from error
        if value.shape != (len(frame),):
            raise self.refusal("it must return one value a row, and leave the averaging to dml")
        return value, [self.changes(frame, other) for other in seen]

    def changes(self, frame: pd.DataFrame, other: pd.DataFrame) -> Rows:
        unknown = other.columns.difference(frame.columns)
        if len(unknown):
            raise FormulaError(
                f"{self.call} gives f the column {unknown[0]!r}, which the data lack, so f would "
                f"ignore it. {suggest(str(unknown[0]), frame.columns)}"
            )
        return {
            name: columns.clean(other[name], name)
            for name in other.columns
            if not _same(frame[name], other[name])
        }

    def form(self, rows: Rows) -> list[Piece]:
        offset, changes = self.run(rows, lambda call: 0.0)
        pieces = []
        for k, changed in enumerate(changes):
            coefficient = self.run(rows, partial(operator.eq, k))[0]  # f is 1 in call k alone
            if not np.isfinite(coefficient).all():
                raise DataError(
                    f"{self.call} gives missing or infinite values: it is not linear in f, or it "
                    "reads a column with missing values. Name that column as an argument."
                )
            pieces.append(Piece(coefficient, changed))
        if offset.any():
            raise self.refusal("it is not linear in f, as it is not zero where f is zero")
        return pieces

    def functional(self, data: Inputs) -> Functional:
        given = [*self.arguments, *self.keywords.values()]
        expressions = [item for item in given if isinstance(item, Expression)]
        named = [name for item in expressions for name in item.variables]
        reads = tuple(dict.fromkeys([*data.sample.source.names, *named]))
        rng = np.random.default_rng(0)
        n = min(data.sample.n, PROBE_ROWS)
        probe = np.sort(rng.choice(data.sample.n, n, replace=False))
        rows = data.sample.subset(probe).gather(reads)
        pieces = self.form(rows)
        if not pieces:
            raise self.refusal("it never calls f")
        answers = 10 * rng.standard_normal((len(pieces), n))
        terms = np.array([p.coefficient * a for p, a in zip(pieces, answers, strict=True)])
        value, _ = self.run(rows, lambda call: answers[call % len(answers)])
        if not np.allclose(value, terms.sum(axis=0), rtol=0, atol=1e-8 * np.abs(terms).max()):
            raise self.refusal(
                "it is not linear in f, or it mixes rows. Each row's value must be a sum of "
                "multiples of f at that row; for a ratio, use .transform() on the results"
            )
        bare = [item.label for item in expressions if item.plain]
        moves = tuple(dict.fromkeys([*bare, *(name for p in pieces for name in p.changes)]))
        return Functional(self.form, moves, reads)
