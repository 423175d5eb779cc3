"""A formula whose names are bound to columns and to the caller's variables."""

from __future__ import annotations

import ast
import inspect
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import marker
from rieszreg.estimand import registry
from rieszreg.estimand.censored import Censored, read_outcome
from rieszreg.estimand.localization import Combinations
from rieszreg.estimand.options import VARIABLE_OPTIONS
from rieszreg.estimand.registry import OPTIONS
from rieszreg.exceptions import DataError, FormulaError, RieszWarning, SizeError, listing
from rieszreg.formula.expression import Expression, Scope, shape_of
from rieszreg.formula.parse import Call, Formula
from rieszreg.formula.terms import Controls, Terms, factors_of, parse_controls
from rieszreg.formula.text import identifier, parse_python, readable
from rieszreg.limits import FEW_VALUES

_TAKE_TEXT = ("ref", "control", "scale")
_UNLABELLED = ("ref", "time", "unit", "group", "smoothness")
MAX_OUTCOMES = 200
# Not every name that ends in "id" is one: a bid is an amount.
NAMED_LIKE_ID = re.compile(
    r"(?i:(.*[\W_])?(hh|p|u|case|person|firm|unit|state|county|city|dist|school)?(id|code|fips))"
    r"|.*[a-z](Id|ID)"
)


@dataclass(frozen=True)
class BoundCall:
    """An argument that mentions columns is an `Expression`; any other is its value."""

    label: str
    entry: registry.Entry
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    options: dict[str, Any]
    keyed: tuple[str, ...]  # columns named by a keyword, as in transport(d=1)

    @classmethod
    def of(cls, written: Call, scope: Scope, censored: bool) -> BoundCall:
        call = registry.expand_short_form(written)
        entry = registry.find_entry(call.name, censored)
        registry.check_arguments(entry, call)
        declared = {*inspect.signature(entry.build).parameters, *OPTIONS} - set(_TAKE_TEXT)

        def bind(text: str, may_name_column: bool, may_list: bool = False) -> Any:
            expression = Expression(text, scope)
            if expression.variables:
                return expression
            value = expression({})
            names = value if may_list and isinstance(value, list | tuple) else ()
            if names and all(isinstance(each, str) and each in scope.columns for each in names):
                return Expression(f"[{', '.join(map(identifier, value))}]", scope)
            quoted = may_name_column and isinstance(value, str) and value in scope.columns
            return Expression.column(value) if quoted else value

        is_builtin = entry.written is None
        arguments = tuple(bind(text, is_builtin, is_builtin) for text in call.arguments)
        keywords = {key: bind(text, key in declared) for key, text in call.keywords.items()}
        options = {key: keywords.pop(key) for key in OPTIONS if key in keywords}
        if "by" in options:
            listed = parse_python(call.keywords["by"])
            if isinstance(listed, ast.List):
                options["by"] = [bind(ast.unparse(part), True) for part in listed.elts]
            if isinstance(options["by"], list | tuple):
                options["by"] = _combined(options["by"], scope)
        # A row's brackets name its contrast and place, so its label repeats only the rest.
        unlabelled = {*OPTIONS, *_UNLABELLED} - {"tilt"}
        texts = zip(arguments, call.arguments, strict=True)
        unquoted = (value.text if isinstance(value, Expression) else text for value, text in texts)
        shown = replace(call, arguments=tuple(unquoted))
        label = shown.label(without=tuple(unlabelled & {*declared, "ref"}))
        free = [readable(key) for key in keywords if key not in {*declared, *_TAKE_TEXT}]
        free += ["scale"] * (not isinstance(keywords.get("scale", ""), str))  # transport may set it
        keyed = tuple(name for name in free if name in scope.columns and entry.written is None)
        return cls(label, entry, arguments, keywords, options, keyed)

    @property
    def expressions(self) -> list[Expression]:
        given = [*self.arguments, *self.keywords.values(), *self.options.values()]
        return [item for item in given if isinstance(item, Expression)]

    @property
    def variable_options(self) -> list[Expression]:
        """List the expressions of tilt=, by= and along=."""
        given = [self.options.get(key) for key in VARIABLE_OPTIONS]
        return [item for item in given if isinstance(item, Expression)]

    @property
    def variables(self) -> list[str]:
        return [*self.keyed, *_variables(self.expressions)]


def _variables(parts: Iterable[Expression | BoundCall]) -> list[str]:
    return [name for part in parts for name in part.variables]


def _combined(parts: Sequence[Any], scope: Scope) -> Expression:
    """Bind the variables that by= lists, which may be given by their names."""
    named = [isinstance(part, Expression | str) for part in parts]
    if not parts or not all(named):
        raise FormulaError("by= must list columns or expressions of them, as in by=[a, b > 0].")
    texts = [part.text if isinstance(part, Expression) else identifier(part) for part in parts]
    factors = [_factor(text, scope) for text in texts]
    return factors[0] if len(texts) == 1 else Combinations(f"[{', '.join(texts)}]", scope)


@dataclass(frozen=True)
class BoundFormula:
    """The outcomes, the calls and the controls are expressions that any rows can evaluate."""

    text: str  # as written, on one line
    scope: Scope
    outcomes: tuple[Expression, ...]
    calls: tuple[BoundCall, ...]
    controls: Controls
    expressions: dict[str, Expression]  # for each factor among the controls
    absorbed: tuple[tuple[Expression, ...], ...] = ()  # the third part

    @classmethod
    def of(
        cls, text: str, parsed: Formula, scope: Scope, spare: Sequence[str], limit: int
    ) -> BoundFormula:
        """Bind each part. `.` stands for the `spare` columns that no other part uses."""
        outcomes = _outcomes(parsed.outcomes, scope)
        censored = isinstance(outcomes[0], Censored)
        calls = tuple(BoundCall.of(call, scope, censored) for call in parsed.calls)
        absorbed = tuple(tuple(_factor(t, scope) for t in parts) for parts in parsed.absorbed)
        taken = set(_variables([*outcomes, *calls, *chain(*absorbed)]))
        dot = [identifier(name) for name in spare if name not in taken]
        controls = parse_controls(parsed.controls, dot, limit)
        texts = dict.fromkeys([*factors_of(controls.terms), *sorted(controls.named)])
        expressions = {t: _control(t, scope) for t in texts}
        formula = cls(text, scope, outcomes, calls, controls, expressions, absorbed)
        for outcome in outcomes:
            for part in outcome.parts.values() if isinstance(outcome, Censored) else [outcome]:
                formula._check_outcome_is_apart(part)
        return formula

    def variables_of(self, terms: Iterable[tuple[str, ...]]) -> list[str]:
        """List the columns that some terms of the controls read."""
        return _variables(self.expressions[text] for text in factors_of(terms))

    @property
    def in_controls(self) -> list[str]:
        return self.variables_of(self.controls.terms)

    @property
    def in_calls(self) -> list[str]:
        return _variables(self.calls)

    @property
    def in_outcomes(self) -> list[str]:
        return _variables(self.outcomes)

    @property
    def variables(self) -> list[str]:
        in_effects = _variables(chain(*self.absorbed))
        return [*self.in_outcomes, *self.in_calls, *self.in_controls, *in_effects]

    @property
    def absorbed_parts(self) -> list[list[str]]:
        return [[part.label for part in parts] for parts in self.absorbed]

    def column_of(self, text: str) -> str:
        """Name the column that a factor of the controls is, if it is nothing more."""
        control = self.expressions.get(text)
        return control.label if control is not None and control.plain else ""

    @property
    def plain_controls(self) -> dict[tuple[str, ...], str]:
        """It gives each term that is one column, with that column's name."""
        lone = (term for term in self.controls.terms if len(term) == 1)
        return {term: name for term in lone if (name := self.column_of(term[0]))}

    @property
    def comparisons(self) -> list[tuple[str, object]]:
        """List each column == constant that any part holds."""
        used = [*self.outcomes, *(self.expressions[t] for t in factors_of(self.controls.terms))]
        used += [expression for call in self.calls for expression in call.expressions]
        return [pair for expression in used for pair in expression.compared]

    def with_terms(self, terms: Terms, new: Iterable[Expression] = ()) -> BoundFormula:
        """Replace the controls by terms that may hold these further expressions."""
        added = {expression.text: expression for expression in new}
        controls = replace(self.controls, terms=terms, named=self.controls.named.union(added))
        return replace(self, controls=controls, expressions=self.expressions | added)

    def without(self, names: Sequence[str]) -> BoundFormula:
        """Remove every term of the controls that reads one of these columns, or their gaps."""
        gone, terms = {*names, *map(marker, names)}, self.controls.terms.items()
        return self.with_terms({t: k for t, k in terms if gone.isdisjoint(self.variables_of([t]))})

    def with_controls(self, more: Sequence[Expression]) -> BoundFormula:
        """Add a term for each expression."""
        return self.with_terms(self.controls.terms | {(e.text,): False for e in more}, more)

    def marking_gaps(self, name: str) -> BoundFormula:
        """Add a column's marker as a control. It also takes that column's place in products,
        so that rows with a gap have their own slopes in the other factors."""
        column = Expression.column(marker(name))
        terms = {(column.text,): False} | self.controls.terms
        for term, kept in self.controls.terms.items():
            others = [text for text in term if name not in self.variables_of([(text,)])]
            if len(others) < len(term):
                marked = tuple(sorted([*others, column.text]))
                terms[marked] = kept or terms.get(marked, False)
        return self.with_terms(terms, [column])

    def _check_outcome_is_apart(self, outcome: Expression) -> None:
        """A change score may adjust for its baseline, but the rest must not determine it."""
        own, in_controls = outcome.variables, self.in_controls
        if not own:
            raise FormulaError(
                f"The outcome {outcome.label} is not a column of the data. Put arithmetic in I()."
            )
        if set(own) <= {*in_controls, *self.in_calls}:
            place = "among the controls" if set(own) <= set(in_controls) else "in the functional"
            raise FormulaError(
                f"The outcome {listing(own)} is also {place}. Remove it there: "
                "an effect cannot hold its own outcome fixed."
            )

    def check_dot(self, terms: Terms, pilot: Rows, sampled: bool) -> None:
        """Refuse a row's identifier that `.` takes in: in sorted data it restates the outcome."""
        for name in (readable(t) for t in factors_of(terms) if t not in self.controls.named):
            values = pilot[name]
            labelled = columns.is_labels(values)
            if len(values) <= FEW_VALUES or not (labelled or _is_whole(values[:FEW_VALUES])):
                continue
            levels = columns.levels(values)
            if labelled:
                columns.check_not_numbers_as_text(levels, repr(name))
                numbers_rows = len(levels) > max(FEW_VALUES, len(values) / 2)
            else:
                values = columns.numbers(values)
                packed = not sampled and np.ptp(values) < 2 * len(levels)
                counts_up = packed or bool((np.diff(values) > 0).all())
                numbers_rows = len(levels) == len(values) and counts_up
            advice = (
                f"`.` takes in {name!r}, which looks like an identifier: it has {len(levels):,} "
                f"distinct values. Write `. - {name}` to leave it out, or name it among the "
                "controls to keep it."
            )
            if numbers_rows:
                raise DataError(advice)
            if len(levels) > FEW_VALUES and NAMED_LIKE_ID.fullmatch(name):
                warnings.warn(advice, RieszWarning, stacklevel=2)


def _outcomes(texts: Sequence[str], scope: Scope) -> tuple[Expression, ...]:
    if len(texts) > MAX_OUTCOMES:
        raise SizeError(
            f"The formula has {len(texts):,} outcomes, past the limit of {MAX_OUTCOMES}. "
            "Fit them in families, or put a sum in I()."
        )
    outcomes = tuple(read_outcome(text, scope) for text in texts)
    if len(set(map(type, outcomes))) > 1:
        raise FormulaError("Only some of the outcomes are in Surv(). Fit the others apart.")
    labels = [outcome.label for outcome in outcomes]
    for label in labels:
        if labels.count(label) > 1:
            raise FormulaError(f"The formula lists the outcome {label} twice. Remove one.")
    return outcomes


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and not (values % 1).any()


def _factor(text: str, scope: Scope) -> Expression:
    expression = Expression(text, scope)
    if not expression.variables:
        raise scope.unknown_column(expression.label)
    return expression


def _control(text: str, scope: Scope) -> Expression:
    """A bare name may be the caller's matrix, but never a builtin such as `id` or `type`."""
    expression = Expression(text, scope)
    if text.isidentifier() and not expression.plain and not shape_of(expression({})):
        raise scope.unknown_column(expression.label)
    return expression
