"""A long-tailed control, split into a clipped part and its excess. The outcome plays no part.

The two add up to the control, so nothing is lost. A typo is fitted by the excess alone, and costs
its own row. A tail that matters keeps its slope. Bends and found terms read the clipped part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import YES_OR_NO, Factor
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
        (values,) = self.raw.evaluate(rows)
        return values > self.high if upper else values < self.low


class _Range(NamedTuple):
    """Arrays hold the lower and the upper side."""

    factor: Factor
    fences: np.ndarray
    edges: np.ndarray  # the farthest values within the fences
    spread: float  # of the clipped values

    @classmethod
    def of(cls, factor: Factor, ordered: np.ndarray) -> _Range:
        """Put fences beyond the outer deciles. The median's ties are left out of those, since a
        control that is mostly zeros has a tail only among its other values."""
        median = ordered[len(ordered) // 2]
        first, last = ordered.searchsorted(median), ordered.searchsorted(median, "right")
        ranks = np.round(_SHARES * (len(ordered) - 1 - (last - first))).astype(int)
        a, b, c, d = ordered.take(ranks + (last - first) * (ranks >= first), mode="clip")
        slack = 1e-9 * (d - a)  # so that a value on a fence is inside it in any units
        low = min(a - _REACH * (b - a) - slack, median)
        high = max(d + _REACH * (d - c) + slack, median)
        edges = ordered[[ordered.searchsorted(low), ordered.searchsorted(high, "right") - 1]]
        width = edges[1] - edges[0]
        spread = width and width * np.std(ordered.clip(*edges) / width)
        return cls(factor, np.array([low, high]), edges, spread)


def _widened(own: _Range, side: int, values: np.ndarray, allowance: float) -> float:
    """Move an edge out past the nearest values, while their excess is too short to matter."""
    sign = 2 * side - 1
    beyond, counts = np.unique(
        sign * values[sign * values > sign * own.fences[side]], return_counts=True
    )
    lengths = np.hypot.accumulate((beyond - sign * own.edges[side]) * np.sqrt(counts))
    passed = beyond[lengths < allowance]
    return sign * passed[-1] if len(passed) else own.edges[side]


def _excess_sizes(ranges: Sequence[_Range], rows: Rows) -> np.ndarray:
    """Give the Euclidean length of each excess, over (factors, the lower and the upper side)."""
    sizes = np.zeros((len(ranges), 2))
    for own, (factor, fences, edges, _) in zip(sizes, ranges, strict=True):
        (values,) = factor.evaluate(rows)
        for side, beyond in enumerate([values < fences[0], values > fences[1]]):
            own[side] = np.hypot.reduce(values[beyond] - edges[side], initial=0.0)
    return sizes


def find_tails(factors: Sequence[Factor], sample: Sample, pilot: Rows) -> dict[Factor, Tails]:
    """Map the clipped part of each long-tailed factor, which has one column, to its tails."""
    ranges = []
    for batch in in_batches(list(factors), columns.length(pilot)):
        values = np.sort(np.concatenate([factor.evaluate(pilot) for factor in batch]))
        ranges += [each for each in map(_Range.of, batch, values) if each.spread]
    if not ranges:
        return {}
    measure, names = partial(_excess_sizes, ranges), [n for r in ranges for n in r.factor.reads]
    whole = sample.n == columns.length(pilot)
    sizes = measure(pilot) if whole else np.hypot.reduce(list(sample.map(measure, names)))
    found = {}
    for own, size in zip(ranges, sizes, strict=True):
        least = np.sqrt(_MATERIAL * np.sqrt(sample.n)) * own.spread
        if size.max() > least:
            (values,) = own.factor.evaluate(pilot)
            allowance = least * np.sqrt(len(values) / sample.n)
            edges = [_widened(own, side, values, allowance) for side in (0, 1)]
            low, high = np.where(size > least, edges, [-np.inf, np.inf])
            tails = Tails(own.factor, low, high, size.max())
            found[replace(own.factor, evaluate=tails.clipped)] = tails
    return found


def _factor(label: str, source: Term, evaluate: Callable[[Rows], np.ndarray], width: int) -> Factor:
    """It has a variable of its own, so that its few rows are not mixed with its source's."""
    reads = tuple(dict.fromkeys(name for factor in source.factors for name in factor.reads))
    return Factor(label, frozenset([label]), reads, evaluate, width, is_tail=True)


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
            excesses.append(Term((_factor(f"tail of {term.label}", term, evaluate, term.width),)))
    return excesses


def tail_dummies(tails: Mapping[Factor, Tails]) -> list[Term]:
    """Mark each tail's rows, so that several typos of different sizes leave the slope alone."""
    dummies = []
    for factor, own in tails.items():
        for side, edge in (("lower", own.low), ("upper", own.high)):
            if np.isfinite(edge):
                beyond = partial(own.beyond, side == "upper")
                marker = _factor(f"{side} tail of {factor.label}", Term((factor,)), beyond, 2)
                dummies.append(Term((replace(marker, levels=YES_OR_NO),)))
    return dummies
