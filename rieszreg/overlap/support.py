"""Rows that need an arm, and lie where it has none: along a variable, or in a level.

Evidence is minus the log of the chance of such a gap, were arms assigned at random.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rieszreg.limits import ROUNDING

_END_EVIDENCE = 3.0
_LEVEL_EVIDENCE = 7.0
# Stretches between an arm's rows are many, so one counts only if it is long, or holds
# every other row.
_INNER_EVIDENCE, _LONG_SHARE = 25.0, 0.04
_LONG_END = 0.1  # a thinning arm leaves shorter ends of a curve by chance
MATERIAL_SHARE = 0.15  # of the rows; a call is refused if so many lack an arm
NEARLY_ALL = 0.97


@dataclass(frozen=True)
class Need:
    """An arm, and the rows at which an effect asks for the regression in it."""

    label: str
    members: np.ndarray
    asking: np.ndarray


def _surprise(share: float) -> float:
    """Give the evidence from one row that is outside an arm with this share of the rows."""
    return float(-np.log1p(-min(share, 1 - ROUNDING)))


class Stretch(NamedTuple):
    """Values of a variable at which the data do not identify an effect, ends included."""

    low: float
    high: float
    cause: str
    evidence: float = np.inf

    def holds(self, values: np.ndarray) -> np.ndarray:
        return (self.low <= values) & (values <= self.high)


@dataclass(frozen=True)
class Gap:
    lacking: np.ndarray  # over (arms, rows)
    share: float
    evidence: float
    where: str = ""  # completes "... % of the rows lie"
    threshold_in: str = ""  # a control, if the arms lie on either side of one of its values


def _gap(lacking: list[np.ndarray], needs: Sequence[Need], mass: np.ndarray, found: float) -> Gap:
    asked = np.array(lacking) & [need.asking for need in needs]
    return Gap(asked, float(mass @ asked.any(axis=0)), found)


def without_an_arm(
    values: np.ndarray, own: np.ndarray, rows_per_unit: float, for_a_curve: bool = True
) -> Iterator[Stretch]:
    """Yield the stretches beyond an arm's range, and the long gaps within it.

    All `values`, and the arm's `own`, are sorted. A curve's windows reach across short stretches.
    """
    n, edges = len(values), np.concatenate([[-np.inf], own, [np.inf]])
    # An inner stretch that is long enough to count holds one of these evenly spaced values.
    probes = values[:: max(int(min(_LONG_SHARE * n, n - len(own))), 1)]
    places = np.unique(np.concatenate([[0, len(own)], own.searchsorted(probes)]))
    starts = values.searchsorted(edges[places], "right")
    stops = values.searchsorted(edges[places + 1])
    rows = stops - starts
    evidence = rows * _surprise(len(own) / n) / rows_per_unit
    at_end = (places == 0) | (places == len(own))
    found = (evidence >= _INNER_EVIDENCE) & (rows >= _LONG_SHARE * n)
    if for_a_curve:
        found |= at_end & (rows >= _LONG_END * n)
    else:
        # Where an arm thins out, it leaves gaps that its share on the far side makes likely.
        below, above = (
            places / np.maximum(starts, 1),
            (len(own) - places) / np.maximum(n - stops, 1),
        )
        found &= (rows * np.minimum(below, above) >= _LEVEL_EVIDENCE) | (rows >= MATERIAL_SHARE * n)
        found |= (at_end | (rows >= n - len(own))) & (evidence >= _END_EVIDENCE)
    for i in np.flatnonzero(found):
        yield Stretch(values[starts[i]], values[stops[i] - 1], "one arm has no rows", evidence[i])


def along(
    line: np.ndarray,
    ordered: np.ndarray,
    needs: Sequence[Need],
    mass: np.ndarray,
    rows_per_unit: float,
) -> Gap:
    """Find the rows that lack an arm along one variable, which `ordered` holds sorted.

    `mass` sums to one.
    """
    lacking, evidence = np.zeros((len(needs), len(line)), bool), 0.0
    for rows, need in zip(lacking, needs, strict=True):
        own = np.sort(line[need.members])
        for stretch in without_an_arm(ordered, own, rows_per_unit, for_a_curve=False):
            rows |= stretch.holds(line)
            evidence += stretch.evidence
    return _gap(list(lacking), needs, mass, evidence)


def beyond(moved: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark the values that lie below all that are `seen`, and those that lie above."""
    slack = 1e-3 * seen.std()
    return moved < seen.min() - slack, moved > seen.max() + slack


def moved_outside(
    values: np.ndarray, moves: Iterable[np.ndarray], seen: np.ndarray
) -> Iterator[Stretch]:
    """Yield where rows are sent past the range that is `seen`, so that the fit alone answers."""
    for moved in moves:
        for outside in beyond(moved, seen):
            edges = np.flatnonzero(np.diff(outside, prepend=False, append=False)).reshape(-1, 2)
            for start, stop in edges[np.diff(edges)[:, 0] >= _LONG_SHARE * len(values)]:
                yield Stretch(values[start], values[stop - 1], "the move leaves the data")


def in_levels(
    codes: np.ndarray, needs: Sequence[Need], mass: np.ndarray, rows_per_unit: float
) -> Gap:
    """Small levels hold one arm by chance, so they count only if nearly all levels do."""
    sizes = np.bincount(codes)
    empty = [np.bincount(codes, need.members) == 0 for need in needs]
    further_units = np.maximum(sizes / rows_per_unit - 1, 0)
    evidence = [_surprise(need.members.mean()) * further_units for need in needs]

    def counting(least: float) -> Gap:
        counted = [none & (each >= least) for none, each in zip(empty, evidence, strict=True)]
        total = sum(each @ levels for each, levels in zip(evidence, counted, strict=True))
        return _gap([levels[codes] for levels in counted], needs, mass, total)

    every = counting(0.0)
    return every if every.share >= NEARLY_ALL else counting(_LEVEL_EVIDENCE)


def rows_per_cluster(cluster: np.ndarray, arms: np.ndarray) -> float:
    """Count the rows that are worth one independent draw of `arms`, over (arms, rows)."""
    centred = arms - arms.mean(axis=1, keepdims=True)
    return max(1.0, *(np.sum(np.bincount(cluster, c) ** 2) / (c @ c) for c in centred))
