"""The functions that every formula knows.

A transform with a `_state` argument learns its knots or centre on the first rows that it sees and
reuses them afterwards. That is formulaic's convention, so its transforms work here too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data.columns import numbers, show
from rieszreg.exceptions import SizeError
from rieszreg.formula.contrasts import Sum, Treatment
from rieszreg.formula.splines import NaturalSpline, b_splines

State = dict[str, Any]
MAX_WIDTH = 1_000
MAX_DEGREE = 30


@dataclass(frozen=True)
class Categories:
    """What C(x) gives: values to be coded by level."""

    values: Any
    contrast: Any = None
    levels: Sequence[Any] | None = None


def stateful(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__is_stateful_transform__ = True  # type: ignore[attr-defined]
    return function


def _check_size(size: Any, name: str, limit: int = MAX_WIDTH) -> None:
    """A transform allocates its columns before the dictionary can count them."""
    if isinstance(size, Real) and not size <= limit:
        raise SizeError(f"{name} is {size:,}, past the limit of {limit:,}. Use a smaller number.")


def identity(x: Any) -> Any:
    return x


def categories(x: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Categories:
    return Categories(x, contrast, levels)


def log(x: Any, base: float | None = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


@stateful
def standardize(
    x: Any, center: bool = True, rescale: bool = True, ddof: int = 0, *, _state: State
) -> np.ndarray:
    x = numbers(x)
    if not _state:
        spread = x.std(axis=0, ddof=ddof) if rescale else 1.0
        _state.update(mean=x.mean(axis=0) * center, spread=np.where(spread > 0, spread, 1.0))
    return (x - _state["mean"]) / _state["spread"]


@stateful
def center(x: Any, *, _state: State) -> np.ndarray:
    return standardize(x, rescale=False, _state=_state)


@stateful
def scale(x: Any, center: bool = True, scale: bool = True, *, _state: State) -> np.ndarray:
    return standardize(x, center, scale, ddof=1, _state=_state)


def _knots(x: np.ndarray, inner: Any, count: int, low: Any = None, high: Any = None) -> np.ndarray:
    _check_size(count if inner is None else np.size(inner), "the number of knots")
    if count < 0:
        raise ValueError("df is too small for this degree")
    if inner is None:
        inner = np.quantile(x, np.linspace(0, 1, count + 2)[1:-1])
    ends = [x.min() if low is None else low, x.max() if high is None else high]
    knots = np.unique(np.append(np.clip(inner, *ends), ends))
    return knots if len(knots) > 1 else np.append(knots, knots + 1)


@stateful
def bs(
    x: Any,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    *,
    _state: State,
) -> np.ndarray:
    """patsy's B-splines, with three inner knots by default and straight tails."""
    x = numbers(x)
    if not _state:
        _check_size(degree, "the degree", MAX_DEGREE)
        count = 3 if df is None else df - degree - include_intercept
        _state["knots"] = _knots(x, knots, count, lower_bound, upper_bound)
    return b_splines(x, _state["knots"], degree)[:, 0 if include_intercept else 1 :]


@stateful
def ns(x: Any, df: int = 4, knots: Sequence[float] | None = None, *, _state: State) -> np.ndarray:
    """Natural splines with R's knots, and so R's span. The columns run from smooth to wiggly, so
    that the lasso's choice does not depend on the direction of the scale."""
    x = numbers(x)
    if not _state:
        placed = _knots(x, knots, df - 1)
        angles = np.outer(np.linspace(0, np.pi, len(placed)), np.arange(1, len(placed)))
        _state["spline"] = NaturalSpline(placed, 1 - np.cos(angles))
    return _state["spline"](x).T


def _from_formulaic(name: str, x: Any, state: State, **options: Any) -> np.ndarray:
    from formulaic.transforms import TRANSFORMS

    made = TRANSFORMS[name](numbers(x), _state=state, **options)
    return np.column_stack(list(made.values())) if isinstance(made, dict) else np.array(made)


def _cubic_spline(name: str) -> Callable[..., np.ndarray]:
    @stateful
    def spline(
        x: Any, df: int | None = None, knots: Any = None, *, _state: State, **options: Any
    ) -> np.ndarray:
        _check_size(df if knots is None else np.size(knots), "the number of knots")
        df = 5 if df is None and knots is None else df
        return _from_formulaic(name, x, _state, df=df, knots=knots, **options)

    return spline


@stateful
def poly(x: Any, degree: int = 1, raw: bool = False, *, _state: State) -> np.ndarray:
    _check_size(degree, "the degree", MAX_DEGREE)
    if not _state and not raw and len(np.unique(x)) <= degree:
        raise ValueError("the degree must be less than the number of distinct values")
    return _from_formulaic("poly", x, _state, degree=degree, raw=raw)


def cut(x: Any, bins: Any, *args: Any, **options: Any) -> Any:
    _check_size(bins, "the number of groups")
    return pd.cut(x, bins, *args, **options)


def te(*bases: Any) -> np.ndarray:
    """Every product of one column from each basis."""
    columns = [numbers(basis).reshape(len(basis), -1) for basis in bases]
    _check_size(prod(column.shape[1] for column in columns), "the number of products")
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), columns)


@stateful
def qcut(x: Any, q: Any, labels: Sequence[Any] | None = None, *, _state: State) -> pd.Categorical:
    """Quantile groups. Tied cut points merge their groups."""
    x = numbers(x)
    if not _state:
        _check_size(q, "the number of groups")
        shares = np.linspace(0, 1, q + 1) if np.ndim(q) == 0 else q
        _state["edges"] = np.unique(np.quantile(x, shares))
    edges = _state["edges"]
    codes = np.searchsorted(edges[1:-1], x)
    return pd.Categorical.from_codes(codes, labels or _intervals(edges), ordered=True)


def _intervals(edges: np.ndarray) -> list[str]:
    for digits in range(3, 11):
        ends = [show(float(f"{edge:.{digits}g}")) for edge in edges]
        if len(set(ends)) == len(ends) and np.allclose(
            np.diff(np.array(ends, float)), np.diff(edges), rtol=0.05, atol=0
        ):
            break
    return [f"{low} to {high}" for low, high in zip(ends, ends[1:] or ends, strict=False)]


TRANSFORMS: dict[str, Any] = {
    "np": np,
    "pd": pd,
    "I": identity,
    "C": categories,
    "factor": categories,
    "Treatment": Treatment,
    "Sum": Sum,
    "c": lambda *values: list(values),
    "TRUE": True,
    "FALSE": False,
    "log": log,
    "ln": np.log,
    "exp10": lambda x: 10.0**x,
    "asinh": np.arcsinh,
    "ifelse": np.where,
    "pmin": np.minimum,
    "pmax": np.maximum,
    "cr": _cubic_spline("cr"),
    "cc": _cubic_spline("cc"),
    **{f.__name__: f for f in (standardize, center, scale, bs, ns, poly, te, cut, qcut)},
    **{
        name: getattr(np, name)
        for name in ("log2", "log10", "log1p", "exp", "exp2", "sqrt", "sin", "cos", "floor")
    },
}
_FORMULAICS_CONTRASTS = ("Helmert", "Diff", "Poly", "contr")


def find_transform(name: str) -> Any:
    if name in _FORMULAICS_CONTRASTS:
        from formulaic.transforms import TRANSFORMS as FORMULAIC

        return FORMULAIC[name]
    return TRANSFORMS.get(name)
