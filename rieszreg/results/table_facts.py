"""What a table says of a fit beyond its summary: words for its calls, and a baseline."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rieszreg.data import columns
from rieszreg.estimand.censored import Censored
from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.design import OUTCOME
from rieszreg.estimand.inputs import Arms
from rieszreg.estimand.wording import Phrase, phrase
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.report.numbers import decimals_for, format_number
from rieszreg.specification.formula import BoundCall
from rieszreg.specification.specification import Specification

UNTREATED_MEAN = "Untreated mean"


def phrase_of(call: BoundCall) -> Phrase | None:
    """Word a call of a built-in functional."""
    if call.entry.written is not None:
        return None
    bound = inspect.signature(call.entry.build).bind(None, *call.arguments, **call.keywords)
    bound.apply_defaults()
    texts = {key: _text(value) for key, value in (bound.arguments | call.options).items()}
    return phrase(call.label.partition("(")[0], {key: text for key, text in texts.items() if text})


def _text(value: Any) -> str:
    """Write an argument, or nothing where it is not a variable or a constant."""
    if isinstance(value, Expression):
        return value.label
    if isinstance(value, Mapping):
        texts = {key: _text(each) for key, each in value.items()}
        return ", ".join(map(" = ".join, texts.items())) if all(texts.values()) else ""
    return columns.show(value) if np.isscalar(value) else ""


def untreated_mean(
    specification: Specification, phrases: Iterable[Phrase | None], members: list[Fitted]
) -> dict[str, str]:
    """Give the outcome's mean on the untreated rows, where a fit has one outcome and such rows."""
    if len(specification.outcomes) > 1 or any(m.estimand.design.is_local for m in members):
        return {}
    if isinstance(specification.formula.outcomes[0], Censored):
        return {}
    rows = members[0].estimand.design.untreated
    if rows is None:
        rows = _reference_arm(specification, phrases, members)
    if rows is None:
        return {}
    for seen in filter(None, [members[0].estimand.outcome.seen]):
        rows = rows * specification.sample.column(seen)
    weights, outcome = specification.weight_values, specification.sample.column(OUTCOME)
    mean = float(np.average(outcome, weights=rows if weights is None else rows * weights))
    return {UNTREATED_MEAN: format_number(mean, decimals_for(mean))}


def _reference_arm(
    specification: Specification, phrases: Iterable[Phrase | None], members: list[Fitted]
) -> np.ndarray | None:
    arms = {
        (each.treatment, each.arguments.get("ref")) for each in phrases if each and each.treatment
    }
    if len(arms) != 1:
        return None
    ((name, ref),) = arms
    if name not in specification.formula.scope.columns:
        return None
    values = specification.sample.column(name)
    compared = any(name in member.study.arm_codes for member in members)
    if not compared and not columns.is_binary(values):
        return None
    with suppress(DataError):  # levels with no order have no untreated one
        found = Arms.of(name, values, "")
        return columns.codes(values, found.levels) == found.levels.get_loc(found.reference(ref))
    return None


def dummies_of(members: list[Fitted], phrases: Iterable[Phrase | None]) -> list[str]:
    """Name the factors that a fit holds fixed by dummies, or by taking differences."""
    studies = dict.fromkeys(member.study for member in members)
    factors = [f for study in studies for f in study.dictionary.factors if f.levels is not None]
    names = [min(factor.variables) for factor in factors if len(factor.variables) == 1]
    for each in filter(None, phrases):
        names += [each.arguments[key] for key in ("unit", "time") if key in each.arguments]
    return names
