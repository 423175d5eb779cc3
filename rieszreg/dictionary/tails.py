"""A long-tailed control, split into a clipped part and its excess. The outcome plays no part.

The two add up to the control, so nothing is lost. A typo is fitted by the excess alone, and costs
its own row. A tail that matters keeps its slope. Bends and found terms read the clipped part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import Factor
from rieszreg.dictionary.matrices import in_batches

_SHARES = np.array([0.1, 0.3, 0.7, 0.9])
_REACH = 3.5  # which puts a fence 3.9 standard deviations out in a normal control
_MATERIAL = 0.25  # an excess with this share of the variance, times 1/√n, could bias an estimate


@dataclass(frozen=True)
class Tails:
    """A factor's ordinary values run from `low` to `high`. None is more than `peak` beyond them."""

    raw: Factor
    low: float
    high: float
    peak: float

    def clipped(self, rows: Rows) -> np.ndarray:
        return self.raw.evaluate(rows).clip(self.low, self.high)

    def beyond(self, upper: bool, rows: Rows) -> np.ndarray:
        values = self.raw.evaluate(rows)
        return (values > self.high if upper else values < self.low).astype(float)


def _ordinary_range(ordered: np.ndarray) -> tuple[float, float]:
    """Give the farthest values within fences that extend the outer deciles.

    The median's ties are left out, since a control that is mostly zeros has a tail only among the
    other values.
    """
    median = ordered[len(ordered) // 2]
    first, last = ordered.searchsorted(median), ordered.searchsorted(median, "right")
    count = len(ordered) - (last - first)
    if not count:
        return median, median
    ranks = np.round(_SHARES * (count - 1)).astype(int)
    a, b, c, d = ordered[ranks + (last - first) * (ranks >= first)]
    slack = 1e-9 * (d - a)  # so that a value on a fence is inside it in any units
    low = ordered.searchsorted(min(a - _REACH * (b - a) - slack, median))
    high = ordered.searchsorted(max(d + _REACH * (d - c) + slack, median), "right") - 1
    return ordered[low], ordered[high]


def _excess_sizes(ranges: Sequence[tuple[Factor, float, float]], rows: Rows) -> np.ndarray:
    """Give the Euclidean length of each excess, over (factors, the lower and the upper side)."""
    sizes = np.zeros((len(ranges), 2))
    for own, (factor, low, high) in zip(sizes, ranges, strict=True):
        (values,) = factor.evaluate(rows)
        own[0] = np.hypot.reduce(low - values[values < low], initial=0.0)
        own[1] = np.hypot.reduce(values[values > high] - high, initial=0.0)
    return sizes


def find_tails(factors: Sequence[Factor], sample: Sample, pilot: Rows) -> dict[Factor, Tails]:
    """Map the clipped part of each long-tailed factor, which has one column, to its tails."""
    whole, ranges, spreads = sample.n == columns.length(pilot), [], []
    for batch in in_batches(list(factors), columns.length(pilot)):
        values = np.sort(np.concatenate([factor.evaluate(pilot) for factor in batch]))
        for factor, ordered in zip(batch, values, strict=True):
            low, high = _ordinary_range(ordered)
            if low < high and not (whole and low == ordered[0] and high == ordered[-1]):
                ranges.append((factor, low, high))
                spreads.append(
                    np.std((ordered.clip(low, high) - low) / (high - low)) * (high - low)
                )
    if not ranges:
        return {}
    measure, names = partial(_excess_sizes, ranges), [n for f, *_ in ranges for n in f.reads]
    sizes = measure(pilot) if whole else np.hypot.reduce(list(sample.map(measure, names)))
    found = {}
    for (factor, low, high), spread, size in zip(ranges, spreads, sizes, strict=True):
        below, above = size > np.sqrt(_MATERIAL * np.sqrt(sample.n)) * spread
        if below or above:
            tails = Tails(factor, low if below else -np.inf, high if above else np.inf, size.max())
            found[replace(factor, evaluate=tails.clipped)] = tails
    return found


def _term(label: str, source: Term, evaluate: Callable[[Rows], np.ndarray], width: int) -> Term:
    """It has a variable of its own, so that its few rows are not mixed with its source's."""
    reads = tuple(dict.fromkeys(name for factor in source.factors for name in factor.reads))
    return Term((Factor(label, frozenset([label]), reads, evaluate, width, is_tail=True),))


def _excess(raw: Term, clipped: Term, size: float, rows: Rows) -> np.ndarray:
    return (raw.matrix(rows) - clipped.matrix(rows)) / size


def unclipped(term: Term, tails: Mapping[Factor, Tails]) -> Term:
    return Term(tuple(tails[f].raw if f in tails else f for f in term.factors))


def excess_terms(terms: Sequence[Term], tails: Mapping[Factor, Tails]) -> list[Term]:
    """Give what clipping takes from each of these terms, in units that cannot overflow."""
    excesses = []
    for term in terms:
        peaks = [tails[factor].peak for factor in term.factors if factor in tails]
        if peaks and not any(factor.is_bend for factor in term.factors):
            evaluate = partial(_excess, unclipped(term, tails), term, prod(peaks))
            excesses.append(_term(f"tail of {term.label}", term, evaluate, term.width))
    return excesses


def tail_dummies(tails: Mapping[Factor, Tails]) -> list[Term]:
    """Mark each tail's rows, so that several typos of different sizes leave the slope alone."""
    return [
        _term(f"{side} tail of {f.label}", Term((f,)), partial(own.beyond, side == "upper"), 1)
        for f, own in tails.items()
        for side, edge in (("lower", own.low), ("upper", own.high))
        if np.isfinite(edge)
    ]
