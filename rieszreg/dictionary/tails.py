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
from rieszreg.dictionary.factors import YES_OR_NO, Factor, reads_of
from rieszreg.dictionary.matrices import in_batches
from rieszreg.limits import MOST_ADDED, ROUNDING

_SHARES = np.array([0.1, 0.3, 0.7, 0.9])
_REACH = 3.5  # which puts a fence 3.9 standard deviations out in a normal control
_FEW_ROWS = 300  # a tail with more is no accident, unless it swamps the other rows
_MATERIAL = 0.25  # an excess with this share of the variance, times 1/√n, could bias an estimate


@dataclass(frozen=True)
class Tails:
    """The ordinary values of `source` run from `low` to `high`, and none is `peak` beyond them."""

    raw: Factor
    source: Factor  # the factor itself, or the variable of one with several columns
    low: float
    high: float
    peak: float

    def clipped(self, rows: Rows) -> np.ndarray:
        values = self.source.evaluate(rows).clip(self.low, self.high)
        if self.source is self.raw:
            return values
        return self.raw.evaluate(rows | {self.source.label: values[0]})

    def beyond(self, upper: bool, rows: Rows) -> np.ndarray:
        (values,) = self.source.evaluate(rows)
        return values > self.high if upper else values < self.low


class _Range(NamedTuple):
    """Arrays hold the lower and the upper side."""

    factor: Factor
    fences: np.ndarray
    edges: np.ndarray  # the farthest values within the fences
    spread: float  # of the clipped values


def _ranges(factors: Sequence[Factor], pilot: Rows, whole: bool) -> dict[int, _Range]:
    """Put fences beyond the outer deciles. The median's ties are left out of those, since a
    control that is mostly zeros has a tail only among its other values.

    Give, by position, the factors that may have a tail: all, unless the pilot is the `whole`.
    """
    ordered = np.concatenate([factor.evaluate(pilot) for factor in factors])
    ordered.sort()
    n, lines = ordered.shape[1], np.arange(len(factors))[:, None]
    median = ordered[:, [n // 2]]
    first, ties = ((marks.sum(axis=1)[:, None]) for marks in (ordered < median, ordered == median))
    ranks = np.round(_SHARES * (n - 1 - ties)).astype(int)
    a, b, c, d = ordered[lines, (ranks + ties * (ranks >= first)).clip(0, n - 1)].T
    slack = ROUNDING * (d - a)  # so that a value on a fence is inside it in any units
    low = np.minimum(a - _REACH * (b - a) - slack, median[:, 0])
    high = np.maximum(d + _REACH * (d - c) + slack, median[:, 0])
    found = {}
    for i in np.flatnonzero((ordered[:, 0] < low) | (ordered[:, -1] > high) | (not whole)).tolist():
        own = ordered[i]
        edges = own[[own.searchsorted(low[i]), own.searchsorted(high[i], "right") - 1]]
        if width := edges[1] - edges[0]:
            spread = width * np.std(own.clip(*edges) / width)
            found[i] = _Range(factors[i], np.array([low[i], high[i]]), edges, spread)
    return found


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
    """Give each excess's Euclidean length and its root of a count, over (2, factors, sides)."""
    sizes = np.zeros((2, len(ranges), 2))
    for i, (factor, fences, edges, _) in enumerate(ranges):
        (values,) = factor.evaluate(rows)
        for side, beyond in enumerate([values < fences[0], values > fences[1]]):
            excess = values[beyond] - edges[side]
            sizes[:, i, side] = np.hypot.reduce(excess, initial=0.0), np.sqrt(len(excess))
    return sizes


def find_tails(
    sources: Mapping[Factor, Factor], sample: Sample, pilot: Rows
) -> dict[Factor, Tails]:
    """Map the clipped part of each long-tailed factor to its tails. Each comes with its source."""
    whole = sample.n == columns.length(pilot)
    ranges: dict[Factor, _Range] = {}
    for batch in in_batches(list(sources), columns.length(pilot)):
        own_ranges = _ranges([sources[factor] for factor in batch], pilot, whole)
        ranges |= {batch[i]: own for i, own in own_ranges.items()}
    if not ranges:
        return {}
    measure = partial(_excess_sizes, list(ranges.values()))
    parts = [measure(pilot)] if whole else list(sample.map(measure, reads_of(ranges)))
    sizes, roots = np.hypot.reduce(parts)
    relative = sizes / np.array([[own.spread] for own in ranges.values()])
    least = np.sqrt(_MATERIAL * np.sqrt(sample.n))
    split = (relative > least) & ((roots**2 <= _FEW_ROWS) | (relative > np.sqrt(sample.n)))
    worst = np.argsort(-(relative * split).max(axis=1), kind="stable")[:MOST_ADDED]
    factors, found = list(ranges), {}
    for i in np.sort(worst[split[worst].any(axis=1)]):
        own = ranges[factors[i]]
        (values,) = own.factor.evaluate(pilot)
        allowance = least * own.spread * np.sqrt(len(values) / sample.n)
        edges = [_widened(own, side, values, allowance) for side in (0, 1)]
        low, high = np.where(split[i], edges, [-np.inf, np.inf])
        found[factors[i]] = Tails(factors[i], own.factor, low, high, sizes[i].max())
    # The square of an ordinary control has a long tail, but no row of it is out of place.
    bases = {factor.column for factor in found}
    kept = [own for f, own in found.items() if f.power_of is None or f.power_of in bases]
    return {replace(own.raw, evaluate=own.clipped): own for own in kept}


def _factor(label: str, source: Term, evaluate: Callable[[Rows], np.ndarray], width: int) -> Factor:
    """It has a variable of its own, so that its few rows are not mixed with its source's."""
    return Factor(
        label, frozenset([label]), reads_of(source.factors), evaluate, width, is_tail=True
    )


def _excess(raw: Term, clipped: Term, size: float, rows: Rows) -> np.ndarray:
    return (raw.matrix(rows) - clipped.matrix(rows)) / size


def unclipped(term: Term, tails: Mapping[Factor, Tails]) -> Term:
    if tails.keys().isdisjoint(term.factors):
        return term
    return Term(tuple(tails[f].raw if f in tails else f for f in term.factors))


def tail_terms(terms: Sequence[Term], tails: Mapping[Factor, Tails]) -> list[Term]:
    """Give what clipping takes from each of these terms, in units that cannot overflow. Then mark
    each tail's rows, so that several typos of different sizes leave the slope alone."""
    made = []
    for term in terms:
        peaks = [tails[factor].peak for factor in term.factors if factor in tails]
        if peaks:
            evaluate = partial(_excess, unclipped(term, tails), term, prod(peaks))
            made.append(_factor(f"tail of {term.label}", term, evaluate, term.width))
    for factor, own in tails.items():
        for side, edge in (("lower", own.low), ("upper", own.high)):
            if np.isfinite(edge):
                beyond = partial(own.beyond, side == "upper")
                marker = _factor(f"{side} tail of {own.source.label}", Term((factor,)), beyond, 2)
                made.append(replace(marker, levels=YES_OR_NO).halved())
    return [Term((factor,)) for factor in made]
