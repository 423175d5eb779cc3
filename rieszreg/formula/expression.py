"""A piece of Python in a formula, evaluated on any rows."""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.exceptions import DataError, FormulaError, RieszError, suggest
from rieszreg.formula import transforms
from rieszreg.formula.text import excerpt, identifier, parse_python, readable, too_long
from rieszreg.formula.transforms import TRANSFORMS, Categories, check_call, is_stateful

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
_ON_MISSING = ("isna", "isnull", "isnan", "notna", "notnull", "fillna", "nan_to_num")
_EXACT = "_exact_"  # before a column's name, it keeps integers from becoming floats
_MAKE_LAGS_FIRST = (
    "Make a lag, a lead or a difference a column first, as with data.groupby(id)[name].shift(), "
    "so that the rows which lack one are dropped."
)
# The advice on an undefined value comes from the first pattern that the term holds.
_REMEDIES = {
    r"\.(diff|shift|pct_change|rolling)\(": _MAKE_LAGS_FIRST,
    r"\b(log|ln|log2|log10)\(": (
        "A log needs positive values: drop such rows, or use a transform such as log1p or asinh."
    ),
    r"\bcut\(": "The breaks must cover every value: widen them, or add include_lowest=True.",
    "": "Drop such rows, or change the term so that it has a finite value on each.",
}


@dataclass(frozen=True)
class Scope:
    """A scope holds everything that the names in a formula can mean."""

    columns: Collection[str]
    context: Mapping[str, Any] = field(default_factory=dict)
    caller: Mapping[str, Any] = field(default_factory=dict)

    def lookup(self, name: str, called: bool) -> Any:
        """Find a name, first in `context=`. Only a function that the caller wrote hides a transform
        that is called: a variable named `scale`, or `from math import log`, does not."""
        if name in self.context and (callable(self.context[name]) or not called):
            return self.context[name]
        own = self.caller.get(name)
        written = inspect.isfunction(own) and own.__module__ == self.caller.get("__name__")
        if name in self.caller and (written or not called or name not in TRANSFORMS):
            return own
        if name in TRANSFORMS:
            return TRANSFORMS[name]
        if hasattr(builtins, name):
            return getattr(builtins, name)
        if called and name in ("lag", "lead", "diff"):
            raise FormulaError(f"A formula has no {name}(). {_MAKE_LAGS_FIRST}")
        if called:
            known = [*TRANSFORMS, "flex", "keep"]
            raise FormulaError(
                f"The formula calls {name}(), which is not defined. {suggest(name, known)} "
                "Pass a function of your own through context=."
            )
        raise self.unknown_column(readable(name))

    def unknown_column(self, name: str) -> FormulaError:
        hint = suggest(name, self.columns)
        if len(self.columns) == 1 or any(str(c).startswith("Unnamed: ") for c in self.columns):
            hint += " The file may have been read with the wrong sep= or header=."
        return FormulaError(f"There is no column {name!r} in the data. {hint}")


def _as_arithmetic(value: Any) -> Any:
    """NumPy adds booleans as `or`; formulas add them as numbers."""
    return value * 1.0 if getattr(value, "dtype", None) == np.bool_ else value


def _as_base(value: Any) -> Any:
    """A power of a date is that of its day count."""
    dated = getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m")
    return pd.Series(columns.numbers(value)) if dated else _as_arithmetic(value)


def _as_condition(value: Any) -> Any:
    if not np.isin(np.asarray(value), (0, 1)).all():
        raise FormulaError("&, | and ! need conditions, as in I(x > 0 & z > 0), or 0/1 columns.")
    return np.not_equal(value, 0) if np.ndim(value) else np.bool_(value)


def _comparable(value: Any) -> Any:
    """A comparison would read an undefined value as false."""
    value = columns.as_written(value)  # as from data.grade.max(), beside a widened column
    if np.ndim(value) and np.any(pd.isna(value)):
        raise DataError(
            "a side of the comparison is undefined on some rows, as 0/0 or a first lag is. Make "
            "that side a column first, with data.assign(...), so that those rows are dropped."
        )
    return value


def _join(connective: Any, *values: Any) -> Any:
    return reduce(connective, map(_as_condition, values))


def _none_of(value: Any) -> Any:
    return ~_as_condition(value)


def _is_in(value: Any, among: Any) -> Any:
    if np.ndim(value) == 0:
        return value in among
    value = pd.Series(_comparable(value))
    among = [among] if np.isscalar(among) else list(among)
    among = list(map(columns.as_written, among))
    return value.isin(pd.to_datetime(among) if value.dtype.kind == "M" else among)


class _Binder(ast.NodeTransformer):
    """Point each name at a column or an object, and give each stateful call its own state."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.variables: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.local: set[str] = set()
        self.compared: list[tuple[str, object]] = []

    def compile(self, text: str) -> Any:
        tree = parse_python(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.arg):
                self.local.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.local.add(node.id)
        try:
            bound = ast.fix_missing_locations(ast.Expression(self.visit(tree)))
            return compile(bound, "<formula>", "eval")
        except (RecursionError, SyntaxError):
            raise too_long(text) from None

    def bind(self, value: Any) -> ast.Name:
        name = f"_object_{len(self.objects)}"
        self.objects[name] = columns.as_written(value)
        return ast.Name(name, ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id in self.local:
            return node
        if readable(node.id) in self.scope.columns:
            self.variables[node.id] = readable(node.id)
            return node
        return self.bind(self.scope.lookup(node.id, called=False))

    def column_of(self, node: ast.expr) -> str | None:
        return self.variables.get(node.id) if isinstance(node, ast.Name) else None

    def object_of(self, node: ast.expr) -> Any:
        return self.objects.get(node.id) if isinstance(node, ast.Name) else None

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _ON_MISSING:
            raise FormulaError(
                f"{node.attr}() would find nothing: rows with missing values are dropped before "
                "the formula is evaluated. Make that column first, with data.assign(...)."
            )
        self.generic_visit(node)
        owner = self.object_of(node.value)
        if inspect.ismodule(owner) and hasattr(owner, node.attr):
            return self.bind(getattr(owner, node.attr))  # so that a call of np.log is checked
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        pairs = list(map(self.comparison, sides, node.ops, node.comparators))
        return pairs[0] if len(pairs) == 1 else self.call(partial(_join, operator.and_), *pairs)

    def comparison(self, left: ast.expr, sign: ast.cmpop, right: ast.expr) -> ast.expr:
        if isinstance(sign, ast.In | ast.NotIn):
            is_c = self.object_of(getattr(right, "func", right)) is TRANSFORMS["c"]
            for item in getattr(right, "args" if is_c else "elts", [right]):
                self.note_comparison(left, item)
            found = self.call(_is_in, left, right)
            return found if isinstance(sign, ast.In) else self.call(_none_of, found)
        if isinstance(sign, ast.Eq | ast.NotEq):
            self.note_comparison(left, right)
            self.note_comparison(right, left)
        return ast.Compare(self.call(_comparable, left), [sign], [self.call(_comparable, right)])

    def note_comparison(self, column: ast.expr, constant: ast.expr) -> None:
        name = self.column_of(column)
        if name and isinstance(constant, ast.Constant):
            self.compared.append((name, constant.value))

    def visit_Call(self, node: ast.Call) -> ast.Call:
        written = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        if isinstance(node.func, ast.Name) and written not in self.local:
            node.func = self.bind(self.scope.lookup(written, called=True))
        else:
            node.func = self.visit(node.func)
        function = self.object_of(node.func)
        check_call(function, written, len(node.args), [k.arg for k in node.keywords if k.arg])
        if is_stateful(function):
            node.func = self.bind(partial(function, _state={}))
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        if function in (max, min, sum) and node.args[1:] and any(map(self.column_of, node.args)):
            raise FormulaError(
                f"{written}() does not work row by row. Write pmax(a, b), pmin(a, b) or I(a + b)."
            )
        name = self.column_of(node.args[0]) if node.args else None
        if name and function in (transforms.categories, transforms.factor):
            key = _EXACT + identifier(name)
            node.args[0], self.variables[key] = ast.Name(key, ast.Load()), name
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        if isinstance(node.op, _ARITHMETIC):
            convert = _as_base if isinstance(node.op, ast.Pow) else _as_arithmetic
            node.left = self.call(convert, node.left)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not | ast.Invert):
            return self.call(_none_of, node.operand)
        node.operand = self.call(_as_arithmetic, node.operand)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.Call:
        self.generic_visit(node)
        connective = operator.and_ if isinstance(node.op, ast.And) else operator.or_
        return self.call(partial(_join, connective), *node.values)

    def call(self, function: Any, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self.bind(function), list(arguments), [])


class Expression:
    """An expression is formula text bound to a scope. `variables` lists the columns it reads."""

    def __init__(self, text: str, scope: Scope) -> None:
        self.text = text
        self.label = readable(text)
        self.plain = text.isidentifier() and self.label in scope.columns
        self.variables: tuple[str, ...] = (self.label,)
        self.outside_objects: Sequence[Any] = ()  # what its other names stand for
        self.compared: Sequence[tuple[str, object]] = ()  # each column == constant
        if not self.plain:
            binder = _Binder(scope)
            self._code = binder.compile(text)
            self._variables, self._objects = binder.variables, binder.objects
            self.variables = tuple(dict.fromkeys(binder.variables.values()))
            self.outside_objects, self.compared = list(binder.objects.values()), binder.compared

    def __repr__(self) -> str:
        return self.label

    @classmethod
    def column(cls, name: str) -> Expression:
        return cls(identifier(name), Scope([name]))

    @property
    def bracketed(self) -> str:
        """Give the label as it can stand before an equals sign, as in (educ > 12)=True."""
        loose = ast.BinOp | ast.BoolOp | ast.Compare | ast.UnaryOp | ast.IfExp
        return f"({self.label})" if isinstance(parse_python(self.text), loose) else self.label

    def __call__(self, rows: Rows) -> Any:
        if self.plain:
            return rows[self.label]
        names = {
            key: pd.Series(rows[name]) if key.startswith(_EXACT) else as_series(rows[name])
            for key, name in self._variables.items()
        }
        try:
            with np.errstate(all="ignore"):
                return eval(self._code, self._objects | names)
        except RieszError as error:
            raise type(error)(f"In {self.label}: {error}") from None
        except Exception as error:
            for name in self.variables:
                if columns.is_labels(rows[name]):
                    columns.check_not_numbers_as_text(columns.levels(rows[name]), repr(name))
            raise FormulaError(
                f"Cannot evaluate {excerpt(self.text)} ({type(error).__name__}: {error}). "
                "Check its arguments, and that the columns in any arithmetic are numeric."
            ) from error

    def values(self, rows: Rows, n: int, as_labels: bool = False) -> Values:
        """Evaluate the expression on n rows, and give one clean value a row.

        With `as_labels`, C(x) gives labels even where x holds numbers.
        """
        value = self(rows)
        if self.plain:
            return value
        if isinstance(value, Categories):
            value = pd.Categorical(value.values) if as_labels else value.values
        if shape_of(value) != (n,):
            raise FormulaError(f"{excerpt(self.text)} must give one value for each row.")
        values = columns.clean(pd.Series(value), self.label)
        defined = values.codes >= 0 if columns.is_labels(values) else np.isfinite(values)
        self.check_defined(defined, rows)
        return values

    def numbers(self, rows: Rows, n: int) -> np.ndarray:
        return columns.numbers(self.values(rows, n), repr(self.label))

    def check_defined(self, defined: np.ndarray, rows: Rows) -> None:
        if defined.all():
            return
        row = int(np.argmin(defined))
        where = ", ".join(f"{name} = {columns.show(rows[name][row])}" for name in self.variables)
        where = f" where {where}" if where else ""
        remedy = next(text for cause, text in _REMEDIES.items() if re.search(cause, self.text))
        raise DataError(f"{self.label} is undefined or infinite{where}. {remedy}")


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Give the shape of any value, or None for a ragged list."""
    try:
        return np.shape(value)
    except ValueError:
        return None


def as_series(values: Values) -> pd.Series:
    """Integers become floats, since int8 and even int64 overflow in powers without a word."""
    if values.dtype.kind in "iuf":
        values = columns.as_written(values).astype(np.float64)
    return pd.Series(values, copy=False)
