"""Bounded orthonormal functions of each control, from the smoothest up, and their products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from rieszreg.search.terms import Control

MOST_DEGREE = 24
_RANK = 0.4  # its share in a control's place
_KNOTS = 65
_PROBE = 256  # quantiles, on which the waves are made orthonormal
_DAMPING = 1e-3  # shrinks a wave that a control has too few values for
_BATCH_CELLS = 1 << 16


@dataclass(frozen=True)
class Waves:
    """They are cosines of a control's place, which lies between its rank and its value.

    Ranks alone would crowd a bell-shaped control's tails, and values alone a skewed one's bulk.
    """

    controls: tuple[Control, ...]
    maps: tuple[tuple[np.ndarray, np.ndarray], ...]  # points on each control's map to its place
    rotations: np.ndarray  # from cosines to waves, over (controls, degrees, degrees)
    most_degrees: np.ndarray

    @classmethod
    def of(cls, controls: Sequence[Control], z: np.ndarray) -> Waves:
        """`z` holds the controls' values, over (controls, rows)."""
        ordered, maps, places = np.sort(z), [], []
        knots, probes = _symmetric(z.shape[1], _KNOTS), _symmetric(z.shape[1], _PROBE)
        for values in ordered:
            points = np.unique(values[knots])
            if len(points) < 3:  # a dummy, or a control that is nearly always the same
                points = np.unique(np.append(points, values[[0, -1]]))
            ranks = values.searchsorted(points) + values.searchsorted(points, "right")
            both = [(x - x[0]) / (x[-1] - x[0] or 1) for x in (points, ranks)]
            maps.append((points, np.pi * np.average(both, axis=0, weights=[1 - _RANK, _RANK])))
            places.append(np.interp(values[probes], *maps[-1]))
        cosines = chebvander(np.cos(places), MOST_DEGREE)
        gram = cosines.swapaxes(1, 2) @ cosines / len(probes)
        damping = np.diag([0.0, *[_DAMPING] * MOST_DEGREE])
        rotations = np.linalg.inv(np.linalg.cholesky(gram + damping))
        sizes = np.vecdot(rotations @ gram, rotations)[:, 1:]
        return cls(
            tuple(controls), tuple(maps), rotations, (sizes > 0.8).cumprod(axis=1).sum(axis=1)
        )

    def subset(self, kept: np.ndarray) -> Waves:
        controls, maps = tuple(compress(self.controls, kept)), tuple(compress(self.maps, kept))
        return Waves(controls, maps, self.rotations[kept], self.most_degrees[kept])

    def at(self, z: np.ndarray, top: int) -> np.ndarray:
        """Give the waves over (controls, degrees from 0 to `top`, rows), in the precision of z."""
        places = np.array(
            [np.interp(x, *own) for x, own in zip(z, self.maps, strict=True)], z.dtype
        )
        cosines = chebvander(np.cos(places), top).swapaxes(1, 2)
        return self.rotations[:, : top + 1, : top + 1].astype(z.dtype) @ cosines


def _symmetric(n: int, count: int) -> np.ndarray:
    """Spread ranks evenly, and alike from both ends, so that a scale's direction is moot."""
    lower = ((np.arange(count // 2) + 0.5) * n / count).astype(int)
    return np.append(lower, n - 1 - lower[::-1])


def products(table: np.ndarray, degrees: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the products of waves with these degrees, a few at a time, with their places."""
    _, depth, n = table.shape
    flat, orders = table.reshape(-1, n), np.count_nonzero(degrees, axis=1)
    used = np.argsort(degrees == 0, axis=1, kind="stable")[:, : orders.max()]
    lines = used * depth + np.take_along_axis(degrees, used, axis=1)
    step = max(_BATCH_CELLS // n, 1)
    for start in range(0, len(degrees), step):
        span = slice(start, start + step)
        batch = flat[lines[span, 0]]
        for factor in range(1, orders[span].max()):
            batch *= flat[lines[span, factor]]
        yield span, batch
