"""The stretches of a variable in which an arm has no rows, or which a move takes past the data.

Evidence is minus the log of the chance of such a gap, were arms assigned at random.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from rieszreg.limits import ROUNDING

_END_EVIDENCE = 3.0  # any arm stops a few rows short of each end
LEVEL_EVIDENCE = 7.0  # a chance of about one in a thousand
# Stretches between an arm's rows are many, so one counts only if it is long, or holds
# every other row.
_INNER_EVIDENCE, _LONG_SHARE = 25.0, 0.04
_LONG_END = 0.1  # a thinning arm leaves shorter ends of a curve by chance
MATERIAL_SHARE = 0.15  # of the rows; a call is refused if so many lack an arm
NEARLY_ALL = 0.97


class Need(NamedTuple):
    """An arm, and the rows at which an effect asks for the regression in it."""

    label: str
    members: np.ndarray
    asking: np.ndarray


def surprise(share: float) -> float:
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


def without_an_arm(
    values: np.ndarray, own: np.ndarray, unit: float, for_a_curve: bool = True
) -> Iterator[Stretch]:
    """Yield the stretches beyond an arm's range, and the long gaps within it.

    All `values`, and the arm's `own`, are sorted, and `unit` is their `rows_per_unit`. A curve's
    windows reach across short stretches.
    """
    n, edges = len(values), np.concatenate([[-np.inf], own, [np.inf]])
    # An inner stretch that is long enough to count holds one of these evenly spaced values.
    probes = values[:: max(int(min(_LONG_SHARE * n, n - len(own))), 1)]
    places = np.unique(np.concatenate([[0, len(own)], own.searchsorted(probes)]))
    starts = values.searchsorted(edges[places], "right")
    stops = values.searchsorted(edges[places + 1])
    rows = stops - starts
    evidence = rows * surprise(len(own) / n) / unit
    at_end = (places == 0) | (places == len(own))
    found = (evidence >= _INNER_EVIDENCE) & (rows >= _LONG_SHARE * n)
    if for_a_curve:
        found |= at_end & (rows >= _LONG_END * n)
    else:
        # Where an arm thins out, it leaves gaps that its share on the far side makes likely.
        below = places / np.maximum(starts, 1)
        above = (len(own) - places) / np.maximum(n - stops, 1)
        found &= (rows * np.minimum(below, above) >= LEVEL_EVIDENCE) | (rows >= MATERIAL_SHARE * n)
        found |= (at_end | (rows >= n - len(own))) & (evidence >= _END_EVIDENCE)
    for i in np.flatnonzero(found):
        yield Stretch(values[starts[i]], values[stops[i] - 1], "one arm has no rows", evidence[i])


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


def rows_per_unit(clusters: Iterable[np.ndarray], arms: Iterable[np.ndarray]) -> float:
    """Count the rows that are worth one independent draw of an arm, in the worst case."""
    most = 1.0
    for cluster, arm in product(clusters, arms):
        centred = arm - arm.mean()
        most = max(most, np.sum(np.bincount(cluster, centred) ** 2) / (centred @ centred))
    return most
