"""The facts and notes that a summary prints around its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from rieszreg.data.missing import count_filled_rows
from rieszreg.estimand.censored import Censored
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.design import filled
from rieszreg.estimand.labels import Section
from rieszreg.estimand.protocols import HasNotes
from rieszreg.estimand.wording import Phrase
from rieszreg.exceptions import first_of
from rieszreg.formula.expression import Expression
from rieszreg.inference.notes import Advice, Note, VariableName, separated
from rieszreg.limits import MOST_NAMED
from rieszreg.plan import Choice, Plan
from rieszreg.results.attrition_notes import attrition_notes, takes_weighting
from rieszreg.results.table_facts import UNTREATED_MEAN, dummies_of, phrase_of, untreated_mean
from rieszreg.specification.formula import BoundCall
from rieszreg.specification.specification import Specification
from rieszreg.specification.units import CLUSTERED_BY

_LONGEST_FORMULA = 300
_FILLED = "Kept, lacking a control"
_EVENT = "Outcome is 1 for"


@dataclass(frozen=True)
class Description:
    """What a summary says about the fit behind some estimates."""

    title: str
    formula: str
    outcome: str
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
        table_facts.pop(UNTREATED_MEAN, None)
        return replace(self, outcome=outcome, facts=facts, table_facts=table_facts, outcomes=[])


def _span(values: Sequence[float], form: str) -> str:
    low, high = format(min(values), form), format(max(values), form)
    return low if low == high else f"{low} to {high}"


def _size(members: Sequence[Fitted]) -> str:
    """Give the dictionaries' size, or nothing where none holds a control or a spline."""
    each = [study.dictionary for member in members for study in member.studies]
    is_empty = all(d.static.width == 1 and len(d.arms) == len(d.moving.terms) for d in each)
    return "" if is_empty else _span([dictionary.size for dictionary in each], ",")


def _whom(call: BoundCall, specification: Specification) -> str:
    """Say which rows a call averages over."""
    words = {"by": "in each group of", "along": "at each value of", "tilt": "weighted by"}
    own = {key: call.options.get(key) for key in words}
    parts = [f"{words[key]} {e.label}" for key, e in own.items() if isinstance(e, Expression)]
    if call.keywords.get("to") is not None:
        parts.insert(0, "over the other sample")
    elif not parts:
        parts = ["over the rows kept" if specification.options.trim else "over all rows"]
    return ", ".join(parts)


def _meanings(specification: Specification, phrases: Mapping[str, Phrase | None]) -> list[str]:
    """Say what each call estimates, for whom, and on what assumption."""
    held = ["the controls"] * bool(specification.formula.controls.terms)
    held += ["the fixed effects"] * bool(specification.absorbed)
    first, *others = specification.outcomes.values()
    if isinstance(specification.formula.outcomes[0], Censored):
        first = "survival"
    fields = {"outcome": "each outcome" if others else first}
    fields["given"] = f", given {' and '.join(held)}" if held else ""
    fields["d"] = "the treatment"
    said = (
        filled(words.meaning, whom=_whom(call, specification), **fields | dict(words.arguments))
        for call in specification.formula.calls
        if (words := phrases[call.label])
    )
    return [Advice(text) for text in dict.fromkeys(said) if text]


def _rows_lost(specification: Specification, members: Sequence[Fitted]) -> list[str]:
    """Name the columns whose gaps cost more than a tenth of the rows, with the remedy."""
    sample, lost = specification.sample, specification.dropped["missing"]
    if 10 * lost <= sample.total:
        return []
    formula = specification.formula
    kept = [n for e in formula.outcomes for n in e.variables if e.label in specification.seen]
    worst = sorted(set(sample.gaps) - {*sample.fills, *kept}, key=lambda n: (-sample.gaps[n], n))
    counts = first_of([f"{name} ({sample.gaps[name]:,})" for name in worst], MOST_NAMED)
    remedy = " The estimate is for the rows that are left."
    if not set(worst).isdisjoint(formula.variables_of(formula.controls.terms)):
        remedy += " Pass missing='indicator' to keep those that lack only controls."
    lacks_outcome = any(name in worst for each in formula.outcomes for name in each.variables)
    if lacks_outcome and takes_weighting(specification, members):
        remedy += " Pass missing='weight' to count those that lack the outcome."
    return [Advice(f"Missing values cost {lost / sample.total:.0%} of the rows: {counts}.{remedy}")]


def plan_of(specification: Specification, pools: list[Pool]) -> Plan:
    """Add the studies' choices to those that were made for the whole fit."""
    members = [member for pool in pools for member in pool.described]
    studies = list(dict.fromkeys(study for member in members for study in member.studies))
    choices = [choice for study in studies for choice in study.choices]
    if size := _size(members):
        layout = ". ".join(dict.fromkeys(study.dictionary.description for study in studies))
        choices.append(
            Choice("Dictionary", f"{size} columns", f"{layout}.", "dictionary='as_written'")
        )
    far = list(dict.fromkeys(name for study in studies for name in study.dictionary.far))
    if far:
        reason = "A few far values, or a code such as −9999, could otherwise decide the slope."
        choices.append(
            Choice(
                "Far values fitted apart",
                first_of(far, MOST_NAMED),
                reason,
                "dictionary='as_written'",
            )
        )
    found = [names for study in studies for names in study.dictionary.found.values()]
    widest = [own for own in dict.fromkeys(found) if not any(own < other for other in found)]
    reason = "The search found that they predict the outcome or the treatment in this way."
    for topic, together in (("Acting together", True), ("Steps or bends in", False)):
        sets = [first_of(sorted(own), MOST_NAMED) for own in widest if (len(own) > 1) == together]
        if sets:
            choices.append(
                Choice(topic, first_of(sets, MOST_NAMED, "; "), reason, "dictionary='additive'")
            )
    return specification.plan.with_choices([*choices, *pools[0].variance.words.choices])


def describe(specification: Specification, pools: list[Pool], plan: Plan) -> Description:
    """Collect the facts of a fit, with what each estimand adds to them."""
    options, variance, dropped = specification.options, pools[0].variance, specification.dropped
    members = list(
        {member.estimand: member for pool in pools for member in pool.described}.values()
    )
    studies = list(dict.fromkeys(study for member in members for study in member.studies))
    splits = members[0]["regression"].splits
    formula, outcome = specification.formula.text, ", ".join(specification.outcomes.values())
    if len(formula) > _LONGEST_FORMULA:
        formula = formula[:_LONGEST_FORMULA] + "..."
    facts = {
        "Formula": formula,
        "Dep. variable": outcome,
        "No. observations": f"{variance.n:,}",
        **{f"Dropped, {reason}": f"{count:,}" for reason, count in dropped.items() if count},
        "Method": options.method,
        "Folds": str(splits[0].count if options.has_given_folds else options.folds),
        "Repeats": str(len(splits)),
        "Covariance": variance.words.name,
    }
    phrases = {call.label: phrase_of(call) for call in specification.formula.calls}
    table_facts = untreated_mean(specification, phrases.values(), members)
    labels = list(specification.outcomes.values())
    for label in filter(specification.events.get, labels):
        name = _EVENT if len(labels) == 1 else f"{label} is 1 for"
        table_facts[name] = facts[name] = specification.events[label]
    for topic, pairs in variance.words.counts.items():
        facts[topic] = ", ".join(f"{count:,}" + f" ({of})" * bool(of) for count, of in pairs)
        table_facts[topic] = " and ".join(f"{count:,}" for count, _ in pairs)
    effects = specification.fixed_effects
    if effects:
        counted = (f"{name} ({codes.max() + 1:,})" for name, codes in effects.items())
        facts["Fixed effects"] = ", ".join(counted)
        table_facts |= {f"{name} fixed effects": "Yes" for name in effects}
    if specification.weights is not None:
        facts["Weights"] = specification.weights.strip("()")
    facts |= plan.facts
    if size := _size(members):
        table_facts["Dictionary size"] = size
    table_facts["Method"] = f"DML ({options.method})"
    notes = _meanings(specification, phrases)
    notes += dict.fromkeys(note for m in members for note in _notes(m))
    notes += lacking_outcomes(specification) + _rows_lost(specification, members)
    notes += variance.notes
    notes += attrition_notes(specification, members)
    if specification.sample.fills:
        table_facts[_FILLED] = facts[_FILLED] = f"{count_filled_rows(specification.sample):,}"
        gappy = [VariableName(name) for name in specification.sample.fills]
        more = len(gappy) - MOST_NAMED
        notes.append(
            Note.of(
                "Gaps in ",
                separated(gappy[:MOST_NAMED], ", "),
                f" and {more} more" * (more > 0),
                " are filled, and marked by dummies. "
                "Where a control is missing, the estimate is not adjusted for it.",
            )
        )
    if options.trim:
        lost = dropped["trimmed"]
        table_facts["Trimmed at"] = facts["Trimmed at"] = f"{options.trim:g}"
        notes.append(
            f"Trimming changes the target to the rows whose cross-fitted propensity score for each "
            f"arm is at least {options.trim:g}. That leaves out {lost:,} rows "
            f"({lost / (lost + variance.n):.1%}). Standard errors take the rows kept as given."
        )
    clustering = plan.get(CLUSTERED_BY)
    if clustering and not variance.clusters:
        advice = Advice(" If rows were sampled or treated in groups, name those with cluster=.")
        notes.append(Note.of(clustering.reason, advice))
    if len(studies[0].clusters) < len(variance.clusters) and not options.has_given_folds:
        notes.append(
            "The controls hold cluster dummies, so folds split rows inside those clusters."
        )
    title, index = "Debiased machine learning", specification.sample.index
    dummies = dummies_of(members, phrases.values())
    several = labels if len(labels) > 1 else []
    return Description(
        title,
        formula,
        outcome,
        index,
        facts,
        table_facts,
        notes,
        phrases,
        variance.words.legend,
        variance.words.columns,
        dummies,
        several,
    )


def _notes(member: Fitted) -> list[str]:
    estimand = member.estimand
    own = estimand.notes(member) if isinstance(estimand, HasNotes) else ()
    return list(filter(None, [estimand.wording.note, *own]))


def lacking_outcomes(specification: Specification) -> list[str]:
    outcomes, gaps = specification.formula.outcomes, specification.sample.gaps
    names = dict.fromkeys(name for outcome in outcomes for name in outcome.variables)
    counts = [
        Note.of(VariableName(name), f" on {gaps[name]:,} rows") for name in names if name in gaps
    ]
    if len(outcomes) == 1 or not counts or specification.seen:
        return []
    return [
        Note.of(
            "Outcomes are missing: ",
            separated(counts, ", "),
            ". Every estimate uses the rows that have all of them.",
            Advice(" Fit an outcome alone, or pass missing='weight', to use all of its own rows."),
        )
    ]


def bandwidth_fact(sections: Sequence[Section]) -> dict[str, str]:
    widths = [h for s in sections if s.smoother for h in s.smoother.bandwidths if h > 0]
    return {"Bandwidth": _span(widths, ".3g")} if widths else {}


def curve_notes(sections: Sequence[Section]) -> list[str]:
    notes: list[str] = []
    for smoother in (section.smoother for section in sections if section.smoother):
        axis, biases = smoother.axis, smoother.biases
        notes += [
            Note.of("The curve skips a stretch: ", axis.describe(s), ".") for s in axis.unidentified
        ]
        if biases is not None and biases.any():
            rough = smoother.points[biases > 0]
            notes.append(
                Note.of(
                    "The curve may jump or turn sharply, so tests and intervals allow for a bias "
                    f"of up to {biases.max():.3g} at some points, with ",
                    axis.span(rough.min(), rough.max()),
                    ".",
                )
            )
        if axis.mass_points:
            which = Note.of(
                f"Each {'mass point' if len(axis.rows) else 'value'} of ", VariableName(axis.name)
            )
            notes.append(Note.of(which, " is estimated from its own rows, with no smoothing."))
    return list(dict.fromkeys(notes))
