"""The functions that every formula knows.

A transform with a `_state` argument learns its knots or centre on the first rows that it sees and
reuses them afterwards. That is formulaic's convention, so its transforms work here too.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import numbers, show
from rieszreg.exceptions import DataError, FormulaError, SizeError, listing
from rieszreg.formula.contrasts import CONTRASTS, Coding
from rieszreg.formula.splines import NaturalSpline, b_splines
from rieszreg.limits import MAX_COUNT

State = dict[str, Any]
MAX_DEGREE = 30  # B-splines of a far higher degree overlap too much to be fitted well


@dataclass(frozen=True)
class Categories:
    """C(x) gives these values, which are to be coded by level."""

    values: Any
    contrast: Any = None


def is_stateful(function: Any) -> bool:
    """Say whether a function takes `_state`, as ours declare and formulaic's are marked to."""
    declared = "_state" in getattr(function, "__annotations__", {})
    return declared or getattr(function, "__is_stateful_transform__", False)


def check_call(function: Any, name: str, count: int, keywords: list[str]) -> None:
    """Refuse arguments that a transform does not take, and those that NumPy would write into."""
    if isinstance(function, np.ufunc):
        if count > function.nin or {"out", "where"} & set(keywords):
            takes = "one argument" if function.nin == 1 else f"{function.nin} arguments"
            raise FormulaError(f"{name}() takes only {takes} in a formula. Remove the others.")
    elif str(getattr(function, "__module__", "")).startswith(("rieszreg.", "numpy")):
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            return  # it is written in C, or is no function
        try:
            given = signature.bind_partial(*range(count), **dict.fromkeys(keywords))
            if "out" in given.arguments:
                raise TypeError("it would overwrite the argument out")
        except TypeError as error:
            takes = ", ".join(p for p in signature.parameters if p not in ("_state", "out"))
            raise FormulaError(f"In {name}(): {error}. It takes {takes or 'nothing'}.") from None


def _check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if np.ndim(flag) or flag not in (True, False):
            raise FormulaError(f"{name}= must be True or False, not {flag!r:.40}.")


def _check_size(size: Any, name: str, limit: int = MAX_COUNT) -> None:
    """A transform allocates its columns before the dictionary can count them."""
    if isinstance(size, Real) and not size <= limit:
        raise SizeError(f"{name} is {size:,}, past the limit of {limit:,}. Use a smaller number.")


def combine(*values: Any) -> list[Any]:
    return [item for value in values for item in np.ravel(value).tolist()]


def categories(x: Any, contrast: Any = None, levels: Sequence[Any] | None = None) -> Categories:
    if levels is None:
        return Categories(x, contrast)
    if np.ndim(levels) != 1 or not pd.Index(levels).is_unique:
        raise FormulaError("levels= must be a list with no repeats, as in [1, 2, 3].")
    x, among = np.asarray(x), pd.Series(levels)
    if x.dtype.kind in "biuf":  # True and "1" both name the number 1
        x, among = 1 * x, 1 * pd.to_numeric(among)
    codes = pd.Index(among).get_indexer(x)
    if (codes < 0).any():
        raise DataError(f"levels= omits {listing(map(show, pd.unique(x[codes < 0])))}. Add them.")
    return Categories(pd.Categorical.from_codes(codes, among, ordered=True), contrast)


def factor(x: Any, levels: Any = None, labels: Any = None, *, _state: State) -> Categories:
    """Make categories as R's factor does. Levels that share a label are merged."""
    if labels is None:
        return categories(x, levels=levels)
    if not _state:
        found = columns.levels(columns.clean(pd.Series(x), "x"))
        _state["levels"] = found if levels is None else levels
    values = categories(x, levels=_state["levels"]).values
    if np.shape(labels) != values.categories.shape:
        raise FormulaError(f"labels= needs one for each level: {listing(values.categories)}.")
    merged, distinct = pd.factorize(pd.Index(labels))
    return Categories(pd.Categorical.from_codes(merged[values.codes], distinct, ordered=True))


def ifelse(test: Any, yes: Any, no: Any) -> np.ndarray:
    return np.where(numbers(test, "the condition"), yes, no)


def log(x: Any, base: float | None = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def standardize(
    x: Any, center: bool = True, rescale: bool = True, ddof: int = 0, *, _state: State
) -> np.ndarray:
    """Standardize as patsy does: by the standard deviation, whether or not x is centred."""
    x = numbers(x)
    if not _state:
        _check_flags(center=center, rescale=rescale)
        spread = x.std(axis=0, ddof=ddof) if rescale else 1.0
        _state.update(mean=x.mean(axis=0) * center, spread=np.where(spread > 0, spread, 1.0))
    return (x - _state["mean"]) / _state["spread"]


def center(x: Any, *, _state: State) -> np.ndarray:
    return standardize(x, rescale=False, _state=_state)


def scale(x: Any, center: Any = True, scale: Any = True, *, _state: State) -> np.ndarray:
    """Scale as R does: each option is a number or a flag, and the spread is about the centre."""
    x = numbers(x)
    if not _state:
        if isinstance(center, bool | np.bool_):
            center = x.mean(axis=0) * center
        if isinstance(scale, bool | np.bool_):
            spread = np.sqrt(((x - center) ** 2).sum(axis=0) / (len(x) - 1)) * scale
            scale = np.where(spread > 0, spread, 1.0)
        if max(np.size(center), np.size(scale)) > x[0].size:
            raise FormulaError("center= and scale= each take a number, or True or False.")
        _state.update(center=center, scale=scale)
    return (x - _state["center"]) / _state["scale"]


def _knots(x: np.ndarray, inner: Any, count: Any, low: Any = None, high: Any = None) -> np.ndarray:
    """The boundaries, around the `inner` knots or else `count` of them, three by default."""
    if inner is not None and count not in (None, np.size(inner)):
        raise FormulaError("df= does not match the number of knots=. Give only one of them.")
    count = 3 if count is None else count
    _check_size(count if inner is None else np.size(inner), "the number of knots")
    if count < 0:
        raise ValueError("df is too small for this degree")
    ends = [x.min() if low is None else low, x.max() if high is None else high]
    if ends[0] > ends[1]:
        raise ValueError("the lower bound is above the upper one")
    if inner is None:
        within = x[(ends[0] <= x) & (x <= ends[1])]
        inner = np.quantile(within, np.linspace(0, 1, count + 2)[1:-1])
    knots = np.unique(np.append(np.clip(inner, *ends), ends))
    return knots if len(knots) > 1 else np.append(knots, knots + 1)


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
    """Give patsy's B-splines, with three inner knots by default and straight tails."""
    x = numbers(x)
    if not _state:
        _check_size(degree, "the degree", MAX_DEGREE)
        _check_flags(include_intercept=include_intercept)
        count = None if df is None else df - degree - include_intercept
        _state["knots"] = _knots(x, knots, count, lower_bound, upper_bound)
    return b_splines(x, _state["knots"], degree)[:, 0 if include_intercept else 1 :]


def ns(x: Any, df: int | None = None, knots: Any = None, *, _state: State) -> np.ndarray:
    """Give natural splines with R's knots, and so R's span. The columns run from smooth to wiggly,
    so that the lasso's choice does not depend on the direction of the scale."""
    x = numbers(x)
    if not _state:
        placed = _knots(x, knots, None if df is None else df - 1)
        angles = np.outer(np.linspace(0, np.pi, len(placed)), np.arange(1, len(placed)))
        _state["spline"] = NaturalSpline(placed, 1 - np.cos(angles))
    return _state["spline"](x).T


def _from_formulaic(name: str, x: Any, state: State, **options: Any) -> np.ndarray:
    from formulaic.transforms import TRANSFORMS

    made = TRANSFORMS[name](numbers(x), _state=state, **options)
    return np.column_stack(list(made.values())) if isinstance(made, dict) else np.array(made)


def _cubic_spline(name: str) -> Callable[..., np.ndarray]:
    def spline(
        x: Any,
        df: int | None = None,
        knots: Any = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        constraints: Any = None,
        *,
        _state: State,
    ) -> np.ndarray:
        _check_size(df if knots is None else np.size(knots), "the number of knots")
        df = 5 if df is None and knots is None else df
        options = {"lower_bound": lower_bound, "upper_bound": upper_bound, "knots": knots}
        return _from_formulaic(name, x, _state, df=df, constraints=constraints, **options)

    return spline


def poly(x: Any, degree: int = 1, raw: bool = False, *, _state: State) -> np.ndarray:
    _check_size(degree, "the degree", MAX_DEGREE)
    _check_flags(raw=raw)
    if not _state and not raw and len(np.unique(x)) <= degree:
        raise ValueError("the degree must be less than the number of distinct values")
    return _from_formulaic("poly", x, _state, degree=degree, raw=raw)


def cut(
    x: Any,
    breaks: Any = None,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    *,
    bins: Any = None,
    precision: int = 3,
) -> Any:
    """Group values as R's cut does. `bins` is pandas' name for the breaks."""
    if (breaks is None) == (bins is None):
        raise FormulaError("cut() needs one list of breaks, or a number of groups.")
    breaks = bins if breaks is None else breaks
    _check_size(breaks, "the number of groups")
    _check_flags(include_lowest=include_lowest, right=right)
    if isinstance(breaks, list | tuple | range | np.ndarray):
        breaks = sorted(breaks)
        if include_lowest and not right:  # R then closes the highest group
            x = np.where(x == breaks[-1], breaks[-2], x)
    groups = pd.cut(x, breaks, right, labels, precision=precision, include_lowest=include_lowest)
    return groups + 1 if labels is False else groups


def te(*bases: Any) -> np.ndarray:
    """Form every product of one column from each basis, as a matrix of rows by products."""
    matrices = [numbers(basis).reshape(len(basis), -1) for basis in bases]
    _check_size(prod(matrix.shape[1] for matrix in matrices), "the number of products")
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), matrices)


def qcut(x: Any, q: Any, labels: Any = None, *, _state: State) -> Any:
    """Group values by their quantiles. Tied cut points merge their groups."""
    x = numbers(x)
    if not _state:
        _check_size(q, "the number of groups")
        shares = np.linspace(0, 1, q + 1) if np.ndim(q) == 0 else q
        if len(shares) < 2 or (min(shares), max(shares)) != (0, 1):
            raise FormulaError("qcut() needs a number of groups, or shares that run from 0 to 1.")
        _state["edges"] = np.unique(np.quantile(x, shares))
    edges = _state["edges"]
    codes = np.searchsorted(edges[1:-1], x)
    if labels is False:
        return codes
    intervals = _intervals(edges)
    if labels is not None and np.shape(labels) != (len(intervals),):
        raise FormulaError(f"labels= needs one for each group: {listing(intervals)}.")
    return pd.Categorical.from_codes(codes, intervals if labels is None else labels, ordered=True)


def _intervals(edges: np.ndarray) -> list[str]:
    for digits in range(3, 11):
        ends = [show(float(f"{edge:.{digits}g}")) for edge in edges]
        widths = np.diff(np.array(ends, float))
        if np.allclose(widths, np.diff(edges), rtol=0.05, atol=0):
            break
    return [f"{low} to {high}" for low, high in zip(ends, ends[1:] or ends, strict=False)]


_CONTRASTS_IN_R = ("Treatment", "Sum", "Helmert", "Poly")
_FROM_NUMPY = ("log2", "log10", "log1p", "exp", "exp2", "sqrt", "sin", "cos", "floor")
TRANSFORMS: dict[str, Any] = {
    "np": np,
    "pd": pd,
    "I": lambda x: x,
    "C": categories,
    "contr": SimpleNamespace(**{name.lower(): Coding(name) for name in _CONTRASTS_IN_R}),
    "c": combine,
    "Inf": np.inf,
    "TRUE": True,
    "FALSE": False,
    "ln": np.log,
    "exp10": lambda x: 10.0**x,
    "asinh": np.arcsinh,
    "round": lambda x, digits=0: np.round(x, digits),
    "pmin": lambda *values: reduce(np.minimum, values),
    "pmax": lambda *values: reduce(np.maximum, values),
    "cr": _cubic_spline("cr"),
    "cc": _cubic_spline("cc"),
    **CONTRASTS,
    **{f.__name__: f for f in (log, ifelse, factor, cut, qcut)},
    **{f.__name__: f for f in (standardize, center, scale, bs, ns, poly, te)},
    **{name: getattr(np, name) for name in _FROM_NUMPY},
}
