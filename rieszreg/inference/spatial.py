"""Errors for maps: Conley's, with a uniform kernel on the sphere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from rieszreg.inference.intervals import correlation_spectrum
from rieszreg.inference.nearby import FEWEST_BLOCKS, Nearby
from rieszreg.inference.variance import Counts
from rieszreg.limits import CHUNK_CELLS, ROUNDING

EARTH_RADIUS = 6371.0  # km
_SPACING = 1.5  # radii between centres, at which a block has the area of a neighbourhood
_TILE = 128  # places whose neighbours are found together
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

    spacing, order = _SPACING * _chord(km), np.random.default_rng(0).permutation(len(points))
    centres, left, batch = points[:0], points[order], _TILE
    while len(left):
        tried = left[:batch]
        crowded = KDTree(tried).query_pairs(spacing, output_type="ndarray")[:, 1]
        new = np.delete(tried, crowded, axis=0)
        left = left[np.isinf(KDTree(new).query(left, distance_upper_bound=spacing)[0])]
        centres, batch = np.vstack([centres, new]), _TILE + 2 * (len(centres) + len(new))
        if not len(left) and len(centres) < min(FEWEST_BLOCKS, len(points)) and spacing > ROUNDING:
            centres, left, spacing = points[:0], points[order], spacing * 0.8
    return np.asarray(KDTree(centres).query(points)[1])


def _tiles(points: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
    """Halve the places across their longest extent, until each part is small."""
    if len(places) <= _TILE:
        yield places
        return
    own, half = points[places], len(places) // 2
    order = np.argpartition(own[:, np.ptp(own.T.copy(), axis=1).argmax()], half)
    for part in (order[:half], order[half:]):
        yield from _tiles(points, places[part])


@dataclass(frozen=True, kw_only=True)
class Spatial(Nearby):
    """The sites are distinct places. Their pairs are found a tile at a time, and never stored."""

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
    def _tiling(self) -> tuple[np.ndarray, np.ndarray]:
        """It gives the places in the order of their tiles, and where each tile ends."""
        tiles = list(_tiles(self.points, np.arange(len(self.points))))
        return np.concatenate(tiles), np.cumsum([0, *map(len, tiles)])

    def products(self, totals: np.ndarray) -> np.ndarray:
        from scipy.spatial import KDTree
        from scipy.spatial.distance import cdist

        (order, ends), radius = self._tiling, _chord(self.km)
        points, values = self.points[order], totals.T[order]
        tree, half = KDTree(points, _TILE, False, balanced_tree=False), np.zeros((len(totals),) * 2)
        for start, stop in pairwise(ends):
            tile = points[start:stop]
            middle = tile.mean(axis=0)
            around = np.array(tree.query_ball_point(middle, radius + cdist([middle], tile).max()))
            later = np.r_[start:stop, around[around >= stop]]  # each pair is met once
            for near in np.array_split(later, len(later) * _TILE // CHUNK_CELLS + 1):
                within = cdist(tile, points[near], "sqeuclidean") <= radius**2
                others = values[near] * np.where(near < stop, 0.5, 1.0)[:, None]
                half += values[start:stop].T @ (within.astype(float) @ others)
        return half + half.T

    def _covariance(self, totals: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """A uniform kernel can give a combination of estimates almost no variance, or less than
        none, by chance. Such a combination gets the variance for independent places."""
        covariance = self.products(totals)
        size, roots, vectors = correlation_spectrum(totals @ totals.T)
        roots, vectors = np.sqrt(roots[roots > ROUNDING]), vectors[:, roots > ROUNDING]
        whiten = vectors / roots / size[:, None]
        ratios, turn = np.linalg.eigh(whiten.T @ covariance @ whiten)
        back = size[:, None] * vectors * roots @ turn
        return back * np.where(ratios < _COLLAPSED, 1.0, ratios) @ back.T
