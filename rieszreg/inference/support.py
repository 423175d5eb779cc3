"""Stretches of v in which the data do not identify a curve."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_LEAST_SHARE = 0.04  # a shorter stretch is left to the windows, which reach across it
_LONG_END = 0.1  # a thinning arm leaves shorter ends by chance
_EVIDENCE = 25.0  # minus the log of the chance of such a stretch, were arms random


class Stretch(NamedTuple):
    low: float
    high: float
    cause: str


def without_an_arm(values: np.ndarray, own: np.ndarray, rows_per_unit: float) -> Iterator[Stretch]:
    """Beyond an arm's range, or in a long gap within it. All values, and its own, are sorted."""
    edges = np.r_[-np.inf, own, np.inf]
    starts, stops = values.searchsorted(edges[:-1], "right"), values.searchsorted(edges[1:])
    surprise = -np.log1p(-min(len(own) / len(values), 1 - 1e-9)) / rows_per_unit
    for i in np.flatnonzero(stops - starts >= _LEAST_SHARE * len(values)):
        rows = stops[i] - starts[i]
        if rows * surprise >= _EVIDENCE or (i in (0, len(own)) and rows >= _LONG_END * len(values)):
            yield Stretch(values[starts[i]], values[stops[i] - 1], "one arm has no rows")


def beyond(moved: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which values lie below all that are `seen`, and which above."""
    slack = 1e-3 * seen.std()
    return moved < seen.min() - slack, moved > seen.max() + slack


def moved_outside(
    values: np.ndarray, moves: Iterable[np.ndarray], seen: np.ndarray
) -> Iterator[Stretch]:
    """Where rows are sent past the range of v that is `seen`, so that the fit alone answers."""
    for moved in moves:
        for outside in beyond(moved, seen):
            edges = np.flatnonzero(np.diff(outside, prepend=False, append=False)).reshape(-1, 2)
            for start, stop in edges[np.diff(edges)[:, 0] >= _LEAST_SHARE * len(values)]:
                yield Stretch(values[start], values[stop - 1], "the move leaves the data")
