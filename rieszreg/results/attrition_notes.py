"""What a summary says of the rows that lack an outcome."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from rieszreg.data import columns
from rieszreg.estimand.attrition import can_be_bounded, can_be_weighted
from rieszreg.estimand.contract import Fitted
from rieszreg.exceptions import RieszError
from rieszreg.inference.intervals import upper_tail
from rieszreg.inference.means import group_means
from rieszreg.inference.notes import Advice, Note, VariableName
from rieszreg.inference.scores import Score
from rieszreg.limits import MAX_NUMERIC_ARMS, MOST_NOTES, TINY
from rieszreg.results.least_squares import LEVEL
from rieszreg.specification.specification import Specification


def attrition_notes(specification: Specification, members: Sequence[Fitted]) -> list[str]:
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
    return notes[:MOST_NOTES]


def takes_weighting(specification: Specification, members: Sequence[Fitted]) -> bool:
    """Tell whether missing="weight" would serve every estimand of a fit."""
    return all(can_be_weighted(member.estimand, bool(specification.absorbed)) for member in members)


def _remedies(specification: Specification, members: Sequence[Fitted]) -> str:
    """Name only those that the fit's estimands take."""
    weighs = takes_weighting(specification, members)
    bounds = not specification.options.trim and all(
        can_be_bounded(member.estimand, member.study.sample) for member in members
    )
    return " Pass missing='weight'." * weighs + " See attrition_bounds()." * bounds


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
