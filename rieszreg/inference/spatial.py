"""Errors for maps: Conley's, with a uniform kernel on the sphere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from rieszreg.dictionary.matrices import one_hot
from rieszreg.inference.intervals import correlation_spectrum
from rieszreg.inference.nearby import FEWEST_BLOCKS, Nearby
from rieszreg.inference.variance import Counts
from rieszreg.limits import PILOT_ROWS, PROBE_ROWS, ROUNDING

EARTH_RADIUS = 6371.0  # km
_SPACING = 1.5  # radii between centres, at which a block has the area of a neighbourhood
_TILE, _PAIRS = 32, 192  # places in a tile, and pairs of tiles that are compared at once
_COLLAPSED = 0.5  # of the variance for independent places


def on_sphere(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Give points in km, over (places, 3). Neither the date line nor a pole is special there."""
    up, around = np.radians(latitude), np.radians(longitude)
    ring = np.cos(up)
    return EARTH_RADIUS * np.c_[ring * np.cos(around), ring * np.sin(around), np.sin(up)]


def _chord(km: float) -> float:
    return float(2 * EARTH_RADIUS * np.sin(min(km / EARTH_RADIUS, np.pi) / 2))


def regions(points: np.ndarray, km: float) -> np.ndarray:
    """Give each place to the nearest of some spaced centres. A grid would cut through towns."""
    from scipy.spatial import KDTree

    some = points[np.random.default_rng(0).choice(len(points), min(len(points), PILOT_ROWS), False)]
    centres, left, spacing = some[:0], some, _SPACING * _chord(km)
    while len(left):
        tried = left[: _TILE + 2 * len(centres)]
        crowded = KDTree(tried).query_pairs(spacing, output_type="ndarray")[:, 1]
        new = np.delete(tried, crowded, axis=0)
        left = left[np.isinf(KDTree(new).query(left, distance_upper_bound=spacing)[0])]
        centres = np.vstack([centres, new])
        if not len(left) and len(centres) < min(FEWEST_BLOCKS, len(some)) and spacing > ROUNDING:
            centres, left, spacing = some[:0], some, 0.8 * spacing
    return np.asarray(KDTree(centres).query(points)[1])


def _near_tiles(tiles: np.ndarray, radius: float) -> Iterator[np.ndarray]:
    """Yield pairs of tiles whose boxes are within reach, each once, by descending a binary tree."""
    boxes = [(tiles.min(axis=2), tiles.max(axis=2))]
    while len(boxes[-1][0]) > 1:
        low, high = boxes[-1]
        boxes.append((np.minimum(low[::2], low[1::2]), np.maximum(high[::2], high[1::2])))

    def below(pairs: np.ndarray, level: int) -> Iterator[np.ndarray]:
        if not level:
            yield pairs
            return
        i, j = pairs = (2 * pairs[:, :, None] + [[[0, 0, 1, 1]], [[0, 1, 0, 1]]]).reshape(2, -1)
        low, high = boxes[level - 1]
        gaps = np.maximum(low[i] - high[j], low[j] - high[i]).clip(0)
        pairs = pairs[:, (i <= j) & (np.vecdot(gaps, gaps) <= radius**2)]
        for start in range(0, pairs.shape[1], _PAIRS):
            yield from below(pairs[:, start : start + _PAIRS], level - 1)

    return below(np.zeros((2, 1), int), len(boxes) - 1)


def neighbours_products(points: np.ndarray, totals: np.ndarray, km: float) -> np.ndarray:
    """Give Σ aᵢaⱼ′ over the pairs of places within a distance, which are never stored."""
    from scipy.spatial import KDTree

    n, k, radius = len(points), len(totals), _chord(km)
    count = 1 << ((n - 1) // _TILE).bit_length()
    size = -(-n // count)
    # Copies that carry no value fill the tiles, so that a balanced tree cuts between them.
    order = KDTree(np.resize(points, (count * size, 3)), size, False).indices
    values = totals.T[order % n].reshape(count, size, k)
    values[order.reshape(count, size) >= n] = 0
    own = (points - points.mean(axis=0))[order % n].reshape(count, size, 3)
    # The product of these two is (radius² − distance²)/2.
    slack, ones = radius**2 / 4 - np.vecdot(own, own) / 2, np.ones((count, size))
    left, right = np.dstack([own, slack, ones]), np.dstack([own, ones, slack]).mT.copy()
    half = np.zeros((k, k))
    for i, j in _near_tiles(right[:, :3], radius):
        within = left[i] @ right[j]
        np.greater_equal(within, 0, out=within)
        within[i == j] /= 2
        near = within @ values[j]
        if k > size:  # add up each tile's neighbours first, since the next product is dear
            i, tile = np.unique(i, return_inverse=True)
            near = one_hot(tile, len(i)) @ near.reshape(len(j), -1)
        half += values[i].reshape(-1, k).T @ near.reshape(-1, k)
    return half + half.T


@dataclass(frozen=True, kw_only=True)
class Spatial(Nearby):
    """The sites are distinct places."""

    points: np.ndarray
    km: float
    column: str
    taper: ClassVar[float] = 1.0

    @property
    def name(self) -> str:
        return f"Conley, {self.km:g} km"

    @property
    def legend(self) -> tuple[str, list[str]]:
        return f"Conley ({self.km:g} km)", []

    @property
    def counts(self) -> Counts:
        return {"Places": [(len(self.points), self.column)]}

    @cached_property
    def reach(self) -> float:
        if len(self.points) <= PROBE_ROWS:
            return super().reach
        shares = np.bincount(self.site, self.weights)
        some = np.random.default_rng(0).choice(len(shares), PROBE_ROWS, p=shares / shares.sum())
        pairs = neighbours_products(self.points[some], np.ones((1, PROBE_ROWS)), self.km)[0, 0]
        return float(max((pairs - PROBE_ROWS) / PROBE_ROWS**2, 1 / len(shares)))

    def products(self, totals: np.ndarray) -> np.ndarray:
        return neighbours_products(self.points, totals, self.km)

    def _covariance(self, totals: np.ndarray, left: np.ndarray) -> np.ndarray:
        """A uniform kernel can give a combination of estimates almost no variance, or less than
        none, by chance. Such a combination gets the variance for independent places."""
        covariance = self.products(totals)
        size, roots, vectors = correlation_spectrum(totals @ totals.T)
        roots, vectors = np.sqrt(roots[roots > ROUNDING]), vectors[:, roots > ROUNDING]
        whiten = vectors / roots / size[:, None]
        ratios, turn = np.linalg.eigh(whiten.T @ covariance @ whiten)
        back = size[:, None] * vectors * roots @ turn
        return back * np.where(ratios < _COLLAPSED, 1.0, ratios) @ back.T
