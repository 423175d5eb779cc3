"""A treatment or instrument written as an expression becomes a column, named by its label."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rieszreg.estimand.registry import COLUMN_PARAMETERS
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.terms import Terms, unbent
from rieszreg.formula.text import identifier, parse_python
from rieszreg.functionals.instruments import one_at_a_time
from rieszreg.functionals.staggered.estimand import ONE_DOSE_AT_A_TIME
from rieszreg.specification.formula import BoundCall, BoundFormula

_ROLES = {"d": "treatment", "treatment": "treatment", "z": "instrument"}


def _key(node: ast.AST) -> str:
    """Give one key to an expression, however it is spaced, and with or without I()."""
    match node:
        case ast.Call(func=ast.Name(id="I"), args=[inner], keywords=[]):
            return ast.dump(inner)
    return ast.dump(node)


def _knowing(scope: Scope, derived: Mapping[str, Expression]) -> Scope:
    return replace(scope, columns=dict.fromkeys([*scope.columns, *derived]))


class _Substitution(ast.NodeTransformer):
    """Write controls and options in the derived columns, so that they move or drop with them."""

    def __init__(
        self, derived: Mapping[str, Expression], scope: Scope, timed: bool, listed: set[str]
    ) -> None:
        self._scope, self._timed = scope, timed
        self._labels = {_key(parse_python(e.text)): label for label, e in derived.items()}
        # Treatments in a list never move, and may be products with a control, as in [d, d * x].
        alone = {label: e for label, e in derived.items() if label not in listed}
        self._sources = {name: label for label, e in alone.items() for name in e.variables}

    def visit(self, node: ast.AST) -> ast.AST:
        label = self._labels.get(_key(node))
        if label is None:
            return self.generic_visit(node)
        return ast.Name(identifier(label), ast.Load())

    def __call__(self, expression: Any, role: str) -> Any:
        if not isinstance(expression, Expression):
            return expression
        if self._sources.keys().isdisjoint(expression.variables):
            return expression
        text = ast.unparse(self.visit(parse_python(expression.text)))
        written = type(expression)(text, self._scope)
        left = [name for name in written.variables if name in self._sources]
        if left:
            label, advice = self._sources[left[0]], ""
            if self._timed:
                advice = f" {ONE_DOSE_AT_A_TIME}"
            elif "<" in label or ">" in label:
                advice = f" For the effect at a threshold, use rd({left[0]}, cutoff=...)."
            raise FormulaError(
                f"{role}{expression.label} holds {left[0]!r} fixed, but {label} is computed from "
                f"{left[0]!r}, and cannot change without it. Remove it. If {label} does vary at "
                f"a given {left[0]!r}, make it a column first, with data.assign(...).{advice}"
            )
        return written


def _check_is_one_variable(call: BoundCall, role: str, value: Expression, scope: Scope) -> None:
    """Refuse [a, b], and a + b, which lists two variables everywhere else in a formula."""
    match parse_python(value.text):
        case ast.BinOp(left, ast.Add(), right):
            parts, cause = [left, right], f"+ lists several. For their sum, write I({value.label})"
        case ast.List(parts) | ast.Tuple(parts):
            cause = f"{value.label} is a list"
        case _:
            return
    listed = [Expression(ast.unparse(part), scope) for part in parts]
    if all(each.variables for each in listed):
        advice = "Calls can be joined, as in ate(a) + ate(b)."
        if {"z", "instruments"} & set(inspect.signature(call.entry.build).parameters):
            advice = "For several instruments, use pliv(d, z1, z2)."
            if role == "treatment":
                advice = one_at_a_time(", ".join(each.label for each in listed))
        raise FormulaError(f"{call.label} takes one {role}, but {cause}. {advice}")


def _as_columns(call: BoundCall, derived: dict[str, Expression], scope: Scope) -> BoundCall:
    """The call with a column for each expression that must be one, which joins `derived`."""
    if call.entry.written is not None:
        return call

    def column(parameter: str, value: Any) -> Any:
        if not isinstance(value, Expression) or value.plain:
            return value
        node = parse_python(value.text)
        may_list = parameter == "d" and "instruments" in parameters
        if may_list and isinstance(node, ast.List | ast.Tuple):
            parts = [Expression(ast.unparse(part), _knowing(scope, derived)) for part in node.elts]
            texts = [(column("d", part) if part.variables else part).text for part in parts]
            return Expression(f"[{', '.join(texts)}]", _knowing(scope, derived))
        key = _key(node)
        first = next((e for e in derived.values() if _key(parse_python(e.text)) == key), value)
        if parameter not in COLUMN_PARAMETERS and first.label not in derived:
            return value
        if parameter in _ROLES:
            _check_is_one_variable(call, _ROLES[parameter], value, scope)
        derived[first.label] = first
        return Expression.column(first.label)

    parameters = list(inspect.signature(call.entry.build).parameters)[1:]
    arguments = (*map(column, parameters, call.arguments), *call.arguments[len(parameters) :])
    keywords = {key: column(key, v) if key in parameters else v for key, v in call.keywords.items()}
    return replace(call, arguments=arguments, keywords=keywords)


def with_derived_columns(formula: BoundFormula) -> tuple[BoundFormula, list[Expression]]:
    """Rewrite the formula in the new columns, and give the expressions that make them."""
    derived: dict[str, Expression] = {}
    calls = [_as_columns(call, derived, formula.scope) for call in formula.calls]
    if not derived:
        return replace(formula, calls=tuple(calls)), []
    # A deriv in the same expression must move the new column too, wherever it stands.
    calls = [_as_columns(call, derived, formula.scope) for call in calls]
    scope = _knowing(formula.scope, derived)
    lists = [e for call in calls for e in call.expressions if e.text[0] == "["]
    listed = {name for each in lists for name in each.variables}
    rewrite = _Substitution(derived, scope, any("time" in call.keywords for call in calls), listed)
    for i, call in enumerate(calls):
        options = {key: rewrite(value, f"{key}=") for key, value in call.options.items()}
        calls[i] = replace(call, options=options)
    added: list[Expression] = []

    def factor(text: str) -> str:
        old = formula.expressions[unbent(text)]
        new = rewrite(old, "The control ")
        if new is old:
            return text
        added.append(new)
        return text.removesuffix(unbent(text)) + new.text

    terms: Terms = {}
    for written, kept in formula.controls.terms.items():
        term = tuple(sorted(set(map(factor, written))))
        terms[term] = kept or terms.get(term, False)
    rewritten = replace(formula.with_terms(terms, added), scope=scope, calls=tuple(calls))
    return rewritten, list(derived.values())
