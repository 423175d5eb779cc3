"""Errors for time series and for maps, in which rows covary within the reach of a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from rieszreg.dictionary.matrices import in_batches, one_hot
from rieszreg.inference.influence import Estimates, Spread, Way, bessel, corrections_of, totals_by
from rieszreg.inference.variance import Variance, VarianceWords, correlation_spectrum, covering_df
from rieszreg.limits import (
    MIN_DEFAULT_CLUSTERS,
    PILOT_ROWS,
    PROBE_ROWS,
    ROUNDING,
    TINY,
)
from rieszreg.plan import Choice

MOST_REACH = 0.5  # of all pairs of rows
EARTH_RADIUS = 6371.0  # km
_SPACING = 1.5  # radii between centres, at which a block has the area of a neighbourhood
_TILE = 32  # places that are compared with as many others at once
_COLLAPSED = 0.5  # of the variance for independent places


def _left(reach: np.ndarray) -> np.ndarray:
    """Fitting a constant and a treatment that varies slowly each takes `reach` of the variance."""
    return (1 - reach) ** 2


@dataclass(frozen=True, kw_only=True)
class Nearby(Variance, ABC):
    """Rows covary if their sites, which are periods or places, are near each other.

    The clusters are blocks of sites. They serve folds, the search, bandwidths and checks, so that
    code which knows only of clusters never takes these rows to be independent.
    """

    site: np.ndarray  # of each row
    column: str
    corrected: bool = False  # whether the covariance makes up for its bias, or else the df do
    taper: ClassVar[float]  # Σk/Σk² of the kernel k, by which its degrees of freedom are more

    @abstractmethod
    def products(self, totals: np.ndarray) -> np.ndarray:
        """Give Σᵢⱼ k(i, j)·aᵢaⱼ′ for totals a over (estimates, sites)."""

    @abstractmethod
    def _covariance(self, totals: np.ndarray, left: np.ndarray) -> np.ndarray:
        """Give the covariance of estimates whose residuals keep these shares of their noise."""

    @cached_property
    def reach(self) -> float:
        """It gives the kernel's mean over all pairs of rows."""
        shares = np.bincount(self.site, self.weights)[None]
        return float(self.products(shares / shares.sum())[0, 0])

    @property
    def df(self) -> float:
        return self.taper / self.reach - 1

    def _reaches(self, groups: Sequence[Estimates]) -> np.ndarray:
        """Give each estimate's `reach`, which grows as it rests on fewer of the blocks."""
        whole = self.effective_count(slice(None), self.row_weights)
        own = np.array([correction.df + 1 for correction in corrections_of(groups)])
        return np.minimum(self.reach * np.maximum(whole / own, 1), MOST_REACH)

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        totals = totals_by(groups, self.site)
        covariance = self._covariance(totals, _left(self._reaches(groups)))
        return replace(super().of_rows(groups), covariance=covariance * bessel(totals.shape[1]))

    def reference_df(
        self, groups: Sequence[Estimates], spread: Spread, local: np.ndarray
    ) -> np.ndarray:
        reach = self._reaches(groups)
        return covering_df(self.taper / reach - 1, 1.0 if self.corrected else _left(reach))

    def label(self, row: int | np.integer, way: Way = None) -> str:
        return "the block around " * (way is not None) + super().label(row)

    def of(self, rows: np.ndarray) -> Self:
        return replace(super().of(rows), site=self.site[rows])


def automatic_lags(periods: int) -> int:
    """Long windows, with critical values to match, cover better than the usual short ones."""
    return round(periods**0.5) - 1


def stretches(times: np.ndarray, lags: int) -> np.ndarray:
    """Cut sorted times into blocks as long as the kernel, or shorter if those would be too few."""
    blocks = np.r_[0, np.cumsum(np.diff(np.floor((times - times[0]) / (lags + 1))) > 0)]
    if blocks[-1] + 1 >= MIN_DEFAULT_CLUSTERS:
        return blocks
    return np.arange(len(times)) * min(MIN_DEFAULT_CLUSTERS, len(times)) // len(times)


@dataclass(frozen=True, kw_only=True)
class Serial(Nearby):
    """Newey and West's errors, which on a panel are Driscoll and Kraay's. The sites are periods,
    and the kernel is Bartlett's. Chosen lags are `corrected`."""

    times: np.ndarray  # of the sites, in order and in steps of one lag
    lags: int
    taper: ClassVar[float] = 1.5

    @property
    def words(self) -> VarianceWords:
        periods = len(self.times)
        name = "Newey–West" if self.n == periods else "Driscoll–Kraay"
        name += ", corrected" * self.corrected
        empty = round(self.times[-1] - self.times[0]) + 1 - periods
        where = self.column + f"; {empty:,} more are empty" * (empty > 0)
        counts = {"Periods": [(periods, where)], "Lags": [(self.lags, "")]}
        reason = "The window spans the square root of the number of periods."
        choice = Choice("Lags", f"{self.lags:,}", reason, "HAC(lags=)")
        return VarianceWords(name, name, [], counts, [choice] * self.corrected)

    def products(self, totals: np.ndarray) -> np.ndarray:
        """Average the square of a moving sum, which changes only as a period enters or leaves."""
        events = np.r_[self.times, self.times + self.lags + 1]
        order = np.argsort(events, kind="stable")
        lasting = np.diff(events[order]) / (self.lags + 1)
        changes = np.flatnonzero(lasting)
        entered = np.cumsum(order < len(self.times))[changes]
        left, scale = changes + 1 - entered, np.sqrt(lasting[changes])
        sums, running = np.empty((len(totals), len(changes))), np.zeros(len(self.times) + 1)
        for line, own in zip(totals, sums, strict=True):
            line.cumsum(out=running[1:])
            np.multiply(running[entered] - running[left], scale, out=own)
        return sums @ sums.T

    def _covariance(self, totals: np.ndarray, left: np.ndarray) -> np.ndarray:
        if not self.corrected:
            return self.products(totals)
        window = self.lags + 1
        rho = np.vecdot(totals[:, 1:], totals[:, :-1]) / (np.vecdot(totals, totals) + TINY)
        rho = np.clip(rho + (1 + 3 * rho) / totals.shape[1], 0, 1 - 1 / window)  # Kendall's bias
        # The kernel sees this share of each long-run variance, if the line is an AR(1).
        seen = 1 - 2 * rho * (1 - rho**window) / (window * (1 - rho**2))
        scale = np.sqrt(seen * left)
        return self.products(totals) / scale / scale[:, None]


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
        are_too_few = len(centres) < min(MIN_DEFAULT_CLUSTERS, len(some))
        if not len(left) and are_too_few and spacing > ROUNDING:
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
        for batch in in_batches(pairs.T, _TILE**2):
            yield from below(batch.T, level - 1)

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
    """Conley's errors. The sites are distinct places, and the kernel is uniform on the sphere."""

    points: np.ndarray
    km: float
    taper: ClassVar[float] = 1.0

    @property
    def words(self) -> VarianceWords:
        counts = {"Places": [(len(self.points), self.column)]}
        return VarianceWords(f"Conley, {self.km:g} km", f"Conley ({self.km:g} km)", [], counts)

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
