"""What summaries and tables say of a fit: its facts, its choices and the words for its calls."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.sample import count_filled_rows
from rieszreg.estimand.censored import Censored
from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.design import OUTCOME
from rieszreg.estimand.inputs import Arms
from rieszreg.estimand.labels import Section
from rieszreg.estimand.queries import has_own_bandwidth
from rieszreg.estimand.registry import Phrase, phrase
from rieszreg.exceptions import DataError, first_of
from rieszreg.formula.expression import Expression
from rieszreg.inference.variance import Variance
from rieszreg.limits import MOST_NAMED
from rieszreg.plan import Choice, Plan
from rieszreg.report.numbers import decimals_for, format_number
from rieszreg.results.notes import meanings, notes_on
from rieszreg.specification.formula import BoundCall
from rieszreg.specification.specification import Specification

_LONGEST_FORMULA = 300
_EVENT, _UNTREATED_MEAN = "Outcome is 1 for", "Untreated mean"


@dataclass(frozen=True)
class Description:
    """What a summary says about the fit behind some estimates."""

    title: str
    index: pd.Index
    facts: dict[str, str]
    table_facts: dict[str, str]
    notes: list[str]
    phrases: dict[str, Phrase | None]  # for each call
    errors: str  # their kind, if they are more than robust
    clusters: list[str]
    dummies: list[str]
    outcomes: list[str]  # where there are several, which then head the rows' names

    @property
    def outcome(self) -> str:
        return self.facts["Dep. variable"]

    @property
    def measured(self) -> str:
        """It gives the outcome for an axis, on which the sign of an effect must be readable."""
        return f"{self.outcome} = {self.facts[_EVENT]}" if _EVENT in self.facts else self.outcome

    def with_facts_of(self, sections: Sequence[Section]) -> Description:
        """Add what the sections say of themselves. An empty fact is one that does not apply."""
        names = dict.fromkeys(name for section in sections for name in section.facts)
        each = {name: [s.facts[name] for s in sections if name in s.facts] for name in names}
        own = {n: "; ".join(v) if len(set(v)) > 1 else v[0] for n, v in each.items()}
        merged = (self.facts | own, self.table_facts | own)
        facts, table_facts = ({name: text for name, text in m.items() if text} for m in merged)
        described = replace(self, facts=facts, table_facts=table_facts)
        errors = table_facts.pop("Covariance", None)  # a table says that in its first note
        return described if errors is None else replace(described, errors=errors, clusters=[])

    def of_outcome(self, outcome: str) -> Description:
        """Describe the same fit for rows that have another dependent variable."""
        facts, table_facts = self.facts | {"Dep. variable": outcome}, dict(self.table_facts)
        facts.pop(_EVENT, None)
        table_facts.pop(_EVENT, None)
        table_facts.pop(_UNTREATED_MEAN, None)
        return replace(self, facts=facts, table_facts=table_facts, outcomes=[])


def value_range(values: Sequence[float], form: str) -> str:
    low, high = format(min(values), form), format(max(values), form)
    return low if low == high else f"{low} to {high}"


def _size(members: Sequence[Fitted]) -> str:
    """Give the dictionaries' size, or nothing where none holds a control or a spline."""
    each = [study.dictionary for member in members for study in member.studies]
    is_empty = all(d.static.width == 1 and len(d.arms) == len(d.moving.terms) for d in each)
    return "" if is_empty else value_range([dictionary.size for dictionary in each], ",")


def plan_of(specification: Specification, members: Sequence[Fitted], variance: Variance) -> Plan:
    """Add the studies' choices to those that were made for the whole fit."""
    studies = list(dict.fromkeys(study for member in members for study in member.studies))
    choices = [choice for study in studies for choice in study.choices]
    as_written = "dictionary='as_written'"
    additive = "dictionary='additive'"
    if size := _size(members):
        layout = ". ".join(dict.fromkeys(study.dictionary.description for study in studies))
        choices.append(Choice("Dictionary", f"{size} columns", f"{layout}.", as_written))
    far = list(dict.fromkeys(name for study in studies for name in study.dictionary.far))
    if names := first_of(far, MOST_NAMED):
        reason = "A few far values, or a code such as −9999, could otherwise decide the slope."
        choices.append(Choice("Far values fitted apart", names, reason, as_written))
    found = [own for study in studies for own in study.dictionary.found.values()]
    widest = [own for own in dict.fromkeys(found) if not any(own < other for other in found)]
    reason = "The search found that they predict the outcome or the treatment in this way."
    for topic, together in (("Acting together", True), ("Steps or bends in", False)):
        sets = [first_of(sorted(own), MOST_NAMED) for own in widest if (len(own) > 1) == together]
        if sets:
            choices.append(Choice(topic, first_of(sets, MOST_NAMED, "; "), reason, additive))
    return specification.plan.with_choices([*choices, *variance.words.choices])


def describe(
    specification: Specification, members: Sequence[Fitted], variance: Variance, plan: Plan
) -> Description:
    """Collect the facts of a fit, with what each estimand adds to them."""
    options = specification.options
    sample = specification.sample
    dropped = specification.dropped
    formula = specification.formula.text
    outcomes = list(specification.outcomes.values())
    splits = members[0]["regression"].splits
    facts = {
        "Formula": formula[:_LONGEST_FORMULA] + "..." * (len(formula) > _LONGEST_FORMULA),
        "Dep. variable": ", ".join(outcomes),
        "No. observations": f"{variance.n:,}",
        **{f"Dropped, {reason}": f"{count:,}" for reason, count in dropped.items() if count},
        "Method": options.method,
        "Folds": str(splits[0].count if options.has_given_folds else options.folds),
        "Repeats": str(len(splits)),
        "Covariance": variance.words.name,
    }
    phrases = {call.label: _phrase_of(call) for call in specification.formula.calls}
    worded = list(filter(None, phrases.values()))
    table_facts = _untreated_mean(specification, members, worded)
    for label in filter(specification.events.get, outcomes):
        name = _EVENT if len(outcomes) == 1 else f"{label} is 1 for"
        table_facts[name] = facts[name] = specification.events[label]
    for topic, pairs in variance.words.counts.items():
        facts[topic] = ", ".join(f"{count:,}" + f" ({of})" * bool(of) for count, of in pairs)
        table_facts[topic] = " and ".join(f"{count:,}" for count, _ in pairs)
    if effects := specification.fixed_effects:
        counted = (f"{name} ({codes.max() + 1:,})" for name, codes in effects.items())
        facts["Fixed effects"] = ", ".join(counted)
        table_facts |= {f"{name} fixed effects": "Yes" for name in effects}
    if specification.weights is not None:
        facts["Weights"] = specification.weights.strip("()")
    facts |= plan.facts
    table_facts |= {"Dictionary size": _size(members), "Method": f"DML ({options.method})"}
    if sample.fills:
        name = "Kept, lacking a control"
        table_facts[name] = facts[name] = f"{count_filled_rows(sample):,}"
    if options.trim:
        table_facts["Trimmed at"] = facts["Trimmed at"] = f"{options.trim:g}"
    notes = meanings(specification, phrases) + notes_on(specification, members, variance)
    return Description(
        "Debiased machine learning",
        sample.index,
        facts,
        table_facts,
        notes,
        phrases,
        errors=variance.words.legend,
        clusters=variance.words.columns,
        dummies=_dummies(members, worded),
        outcomes=outcomes if len(outcomes) > 1 else [],
    )


def _phrase_of(call: BoundCall) -> Phrase | None:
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


def _untreated_mean(
    specification: Specification, members: Sequence[Fitted], phrases: list[Phrase]
) -> dict[str, str]:
    """Give the outcome's mean on the untreated rows, where a fit has one outcome and such rows."""
    first, *others = specification.formula.outcomes
    if others or isinstance(first, Censored) or any(has_own_bandwidth(m.estimand) for m in members):
        return {}
    sample, estimand = specification.sample, members[0].estimand
    rows = estimand.design.untreated
    arms = {(each.treatment, each.arguments.get("ref")) for each in phrases if each.treatment}
    if rows is None and len(arms) == 1:
        rows = _reference_arm(specification, members, *arms.pop())
    if rows is None:
        return {}
    if estimand.outcome.seen:
        rows = rows * sample.column(estimand.outcome.seen)
    weights = specification.weight_values
    outcome = sample.column(OUTCOME)
    mean = float(np.average(outcome, weights=rows if weights is None else rows * weights))
    return {_UNTREATED_MEAN: format_number(mean, decimals_for(mean))}


def _reference_arm(
    specification: Specification, members: Sequence[Fitted], name: str, ref: str | None
) -> np.ndarray | None:
    if name not in specification.formula.scope.columns:
        return None
    values = specification.sample.column(name)
    if any(name in member.study.arm_codes for member in members) or columns.is_binary(values):
        with suppress(DataError):  # levels with no order have no untreated one
            arms = Arms.of(name, values, "")
            return columns.codes(values, arms.levels) == arms.levels.get_loc(arms.reference(ref))
    return None


def _dummies(members: Sequence[Fitted], phrases: list[Phrase]) -> list[str]:
    """Name the factors that a fit holds fixed by dummies, or by taking differences."""
    studies = dict.fromkeys(member.study for member in members)
    factors = [f for study in studies for f in study.dictionary.factors if f.levels is not None]
    names = [min(factor.variables) for factor in factors if len(factor.variables) == 1]
    for each in phrases:
        names += [each.arguments[key] for key in ("unit", "time") if key in each.arguments]
    return names
