"""What a registry entry may ask about the data: columns, their arms and their spread."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values, folded, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand
from rieszreg.exceptions import DataError, FormulaError, listing, suggest
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import parse_python, readable
from rieszreg.learners.nuisances import PerRow
from rieszreg.limits import MAX_ARMS, MAX_NUMERIC_ARMS

_RESOLUTION = 1e-7  # a range, as a share of the values; in less, rounding spoils a standard error
_OFF_AND_ON = [("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1")]
_OFF_AND_ON += [("before", "after"), ("pre", "post")]
_UNTREATED = re.compile(
    r"(control|comparison|placebo|(un|no[nt]?)[ _-]?treat(ed|ment))([ _]group)?"
)


@dataclass(frozen=True)
class Inputs:
    sample: Sample
    scope: Scope
    weights: np.ndarray | None
    call: str
    rough: bool  # whether the regression may be a step function, as a forest is
    controls: tuple[str, ...] = ()  # the columns that the formula's controls read
    beside_dot: frozenset[str] | None = None  # if they hold `.`, the columns that they also name
    absorbs: bool = False  # whether the fit has fixed effects
    earlier: tuple[Estimand, ...] = ()  # one for each call before this one

    def name(self, argument: Any) -> str:
        """Give the column that an argument names."""
        if isinstance(argument, Expression) and argument.plain:
            return argument.label
        raise self.not_a_column(argument)

    def keyword_column(self, key: str) -> str:
        """Give the column that a keyword names, as in transport(d=1)."""
        if readable(key) not in self.scope.columns:
            raise self.scope.unknown_column(readable(key))
        return readable(key)

    def not_a_column(self, argument: Any) -> FormulaError:
        if isinstance(argument, str):
            return self.scope.unknown_column(argument)
        given = argument.label if isinstance(argument, Expression) else type(argument).__name__
        return FormulaError(
            f"{self.call} needs the name of a column, not {given}. "
            "Add it to the data first, with data.assign(...)."
        )

    def later_controls(
        self, arguments: Iterable[Any], role: str, *treatments: str
    ) -> tuple[Expression, ...]:
        """Read variables that are measured after a treatment, and so join the controls of a later
        stage. `role` is their name in an error."""
        found: dict[str, Expression] = {}
        for argument in arguments:
            if not isinstance(argument, Expression):
                raise self.not_a_column(argument)
            if isinstance(getattr(parse_python(argument.text), "op", None), ast.Add):
                raise FormulaError(
                    f"In {self.call}, put commas between variables. For their sum as one {role}, "
                    f"write I({argument.label})."
                )
            for name in set(argument.variables).intersection(treatments):
                raise FormulaError(f"In {self.call}, {name!r} is a treatment, and so no {role}.")
            if set(argument.variables) <= set(self.controls):
                raise FormulaError(
                    f"The {role} {argument.label} of {self.call} is also among the controls, which "
                    "come before any treatment. Remove it there."
                )
            found[argument.text] = argument
        return tuple(found.values())

    def numbers(self, name: str) -> np.ndarray:
        values = columns.numbers(self.sample.column(name), repr(name))
        low, high = values.min(), values.max()
        if low == high:
            raise _one_level(name, values[0])
        size = max(high, -low)
        columns.check_magnitude(size, repr(name))
        if high - low < _RESOLUTION * size:
            raise DataError(
                f"{name!r} varies by only {show(high - low)} around {show(low)}, so a small change "
                "in it is lost to rounding. Subtract its mean first."
            )
        return values

    def arms(self, argument: Any) -> Arms:
        name = self.name(argument)
        return Arms.of(name, self.sample.column(name), self.call)

    def amount(self, argument: Any, ref: Any, binary: bool) -> tuple[str, PerRow, str]:
        """Give a treatment's name, its value as a number, and the label of its contrast."""
        name = self.name(argument)
        values = self.sample.column(name)
        if binary or columns.is_labels(values) or columns.is_binary(values):
            level, _, label = self.arms(argument).pair(ref, self.call)
            if binary or ref is not None or columns.is_labels(values):
                return name, indicator(name, level), label
        elif ref is not None:
            raise FormulaError(
                f"In {self.call}, ref= needs a treatment with two levels. Remove it.{_stray(ref)}"
            )
        return name, lambda rows: columns.numbers(rows[name]), ""


def _stray(ref: Any) -> str:
    """Explain a column that was taken for ref=, as the second one is in ate(a, b)."""
    if not isinstance(ref, Expression):
        return ""
    return (
        f" An extra argument is read as ref=. For groups, write by={ref.label}; a control goes "
        "after the '|', and another treatment in a call of its own, as in ate(a) + ate(b)."
    )


def indicator(name: str, level: object) -> PerRow:
    among = pd.Index([level])
    return lambda rows: columns.codes(rows[name], among) + 1.0


def in_order_of_words(levels: pd.Index) -> pd.Index | None:
    """Order labels that say which comes first: no and yes, pre and post, a control and others."""
    by_word = {folded(level): level for level in levels}
    for words in _OFF_AND_ON:
        if set(words) == set(by_word) and len(levels) == 2:
            return pd.Index([by_word[word] for word in words])
    untreated = [level for level in levels if _UNTREATED.fullmatch(folded(level))]
    if len(untreated) == 1:
        return pd.Index([*untreated, *levels.drop(untreated)])
    return None


def _one_level(name: str, level: object) -> DataError:
    return DataError(
        f"{name!r} has one level, {show(level)}, in the rows used, so there is nothing to compare. "
        "Check the column, and the rows lost to missing values."
    )


@dataclass(frozen=True)
class Arms:
    """The levels of a discrete treatment."""

    name: str
    levels: pd.Index
    ordered: bool  # whether the first level is known to be the untreated one

    @classmethod
    def of(cls, name: str, values: Values, call: str) -> Arms:
        levels = columns.levels(values)
        labelled = columns.is_labels(values)
        columns.check_distinct_labels(levels, f"The treatment {name!r}")
        if len(levels) == 1:
            raise _one_level(name, levels[0])
        if labelled and not values.ordered:
            columns.check_not_numbers_as_text(levels, repr(name))
        if labelled and len(levels) > MAX_ARMS:
            raise DataError(
                f"{call} compares at most {MAX_ARMS} levels, but {name!r} has {len(levels):,}. "
                "Merge levels, or keep only the rows of those to compare."
            )
        if not labelled and len(levels) > MAX_NUMERIC_ARMS:
            raise DataError(
                f"{call} needs a treatment with a few levels, but {name!r} is continuous, with "
                f"{len(levels):,} distinct values. Use deriv({name}), transport(...) or "
                f"dose({name}), or write C({name}) if it holds at most {MAX_ARMS} categories."
            )
        if not labelled:
            return cls(name, levels, ordered=True)
        # Words outrank an order: surveys code 1 = yes and 2 = no, and read_stata keeps that order.
        worded = in_order_of_words(levels)
        if worded is not None:
            return cls(name, worded, ordered=True)
        if not values.ordered and levels.dtype.kind in "biuf":
            return cls(name, levels.sort_values(), ordered=True)
        return cls(name, levels, ordered=bool(values.ordered))

    def reference(self, ref: Any) -> Any:
        if ref is None:
            if self.ordered:
                return self.levels[0]
            raise DataError(
                f"The levels of {self.name!r} ({listing(self.levels)}) have no order, so the "
                f"reference is unknown. Name it, as in ref={show(self.levels[0])!r}."
            )
        wanted = folded(ref.label if isinstance(ref, Expression) else show(ref))
        for level in sorted(self.levels, key=lambda level: show(level) != show(ref)):  # exact first
            if folded(show(level)) == wanted or (np.isscalar(ref) and level == ref):
                return level
        hint = suggest(wanted, map(show, self.levels))
        raise DataError(f"ref={wanted!r} is not a level of {self.name!r}. {hint}{_stray(ref)}")

    def contrasts(self, ref: Any) -> list[tuple[Any, Any, str]]:
        """Give (level, reference, label) for each other level. "1 vs 0" alone needs no label."""
        base = self.reference(ref)
        others = [level for level in self.levels if level != base]
        if others == [1] and base == 0:
            return [(others[0], base, "")]
        return [(level, base, f"{show(level)} vs {show(base)}") for level in others]

    def pair(self, ref: Any, call: str) -> tuple[Any, Any, str]:
        if len(self.levels) > 2:
            raise DataError(
                f"{call} needs {self.name!r} to have two levels, but it has "
                f"{listing(map(show, self.levels))}. Keep two of them, or merge some."
            )
        return self.contrasts(ref)[0]
