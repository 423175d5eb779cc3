"""The notes on a whole fit: what it estimates, and which rows it lacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from rieszreg.data import columns
from rieszreg.estimand.attrition import can_be_bounded, can_be_weighted
from rieszreg.estimand.censored import Censored
from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.design import filled
from rieszreg.estimand.protocols import HasNotes
from rieszreg.estimand.registry import Phrase
from rieszreg.exceptions import RieszError, first_of
from rieszreg.formula.expression import Expression
from rieszreg.inference.intervals import upper_tail
from rieszreg.inference.means import group_means
from rieszreg.inference.notes import Advice, Note, VariableName, separated
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.limits import MAX_NUMERIC_ARMS, MOST_NAMED, MOST_NOTES, TINY
from rieszreg.results.least_squares import LEVEL
from rieszreg.specification.formula import BoundCall
from rieszreg.specification.specification import Specification
from rieszreg.specification.units import CLUSTERED_BY


def notes_on(
    specification: Specification, members: Sequence[Fitted], variance: Variance
) -> list[str]:
    """Give what each estimand says of itself, and then the notes on the rows and the errors."""
    options, notes = specification.options, list[str]()
    for member in members:
        notes.append(member.estimand.wording.note)
        if isinstance(member.estimand, HasNotes):
            notes += member.estimand.notes(member)
    notes = list(dict.fromkeys(filter(None, notes)))
    notes += lacking_outcomes(specification) + _rows_lost(specification, members)
    notes += variance.notes
    notes += _attrition(specification, members)[:MOST_NOTES]
    if gappy := [VariableName(name) for name in specification.sample.fills]:
        more = len(gappy) - MOST_NAMED
        named = Note.of(separated(gappy[:MOST_NAMED], ", "), f" and {more} more" * (more > 0))
        caveat = " Where a control is missing, the estimate is not adjusted for it."
        notes.append(Note.of("Gaps in ", named, " are filled, and marked by dummies." + caveat))
    if options.trim:
        lost = specification.dropped["trimmed"]
        notes.append(
            f"Trimming changes the target to the rows whose cross-fitted propensity score for each "
            f"arm is at least {options.trim:g}. That leaves out {lost:,} rows "
            f"({lost / (lost + variance.n):.1%}). Standard errors take the rows kept as given."
        )
    clustering = specification.plan.get(CLUSTERED_BY)
    if clustering and not variance.clusters:
        advice = Advice(" If rows were sampled or treated in groups, name those with cluster=.")
        notes.append(Note.of(clustering.reason, advice))
    if len(members[0].studies[0].clusters) < len(variance.clusters) and not options.has_given_folds:
        notes.append(
            "The controls hold cluster dummies, so folds split rows inside those clusters."
        )
    return notes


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


def meanings(specification: Specification, phrases: Mapping[str, Phrase | None]) -> list[str]:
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


def _can_be_weighted(specification: Specification, members: Sequence[Fitted]) -> bool:
    return all(can_be_weighted(member.estimand, bool(specification.absorbed)) for member in members)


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
    if lacks_outcome and _can_be_weighted(specification, members):
        remedy += " Pass missing='weight' to count those that lack the outcome."
    return [Advice(f"Missing values cost {lost / sample.total:.0%} of the rows: {counts}.{remedy}")]


def _attrition(specification: Specification, members: Sequence[Fitted]) -> list[str]:
    """Say what weighting assumes, or else where the arms lose their outcomes at different rates."""
    sample, notes = specification.sample, list[str]()
    for label, seen in specification.seen.items():
        count = sample.n - np.count_nonzero(sample.column(seen))
        assumed = (
            f" is missing in {count:,} rows, which the others are weighted to stand for. That "
            "assumes that being seen is as good as random, given the formula's other variables."
        )
        notes.append(Note.of(VariableName(label), assumed))
    if specification.everyone is not None and not specification.seen:
        with suppress(RieszError):  # the dropped rows may hold values that no fit would take
            notes += _uneven_rates(specification.everyone(), members)
    return notes


def _uneven_rates(everyone: Specification, members: Sequence[Fitted]) -> Iterator[str]:
    variance, sample, names = everyone.variance([]), everyone.sample, dict[str, None]()
    for estimand in (member.estimand for member in members):
        own = [*estimand.nuisances.moves, estimand.design.partialled]
        if not estimand.design.batch:
            names |= dict.fromkeys(n for n in own if n and n not in estimand.design.columns)
    for name, values in sample.gather(names).items():
        levels = columns.levels(values)
        if len(levels) > MAX_NUMERIC_ARMS and not columns.is_labels(values):
            continue
        arms = [f"{name} = {columns.show(level)}" for level in levels]
        for label, seen in everyone.seen.items():
            score = Score(1.0 - sample.column(seen)[None], None)
            rates = group_means(score, variance, columns.codes(values, levels), arms)
            spread, ends = variance.spread([rates]).covariance, np.argsort(rates.values)[[0, -1]]
            noise = np.sqrt(max([-1, 1] @ spread[np.ix_(ends, ends)] @ [-1, 1], TINY))
            tail = upper_tail(np.ptp(rates.values) / noise, np.array(variance.df))
            if tail * len(arms) * (len(arms) - 1) < LEVEL:  # two tails for each pair of arms
                shown = " and ".join(f"{rates.values[k]:.1%} where {arms[k]}" for k in ends)
                yield Note.of(
                    VariableName(label),
                    f" is missing at different rates: {shown}. The rest may not be comparable.",
                    Advice(_remedies(everyone, members)),
                )


def _remedies(specification: Specification, members: Sequence[Fitted]) -> str:
    """Name only those that the fit's estimands take."""
    remedies = " Pass missing='weight'." * _can_be_weighted(specification, members)
    bounded = (can_be_bounded(member.estimand, member.study.sample) for member in members)
    return remedies + " See attrition_bounds()." * (not specification.options.trim and all(bounded))
