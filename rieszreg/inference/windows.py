"""The rows of a curve or a jump in the order of v: its mass points, its grid and its windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rieszreg.data.columns import show
from rieszreg.exceptions import DataError, RieszError
from rieszreg.inference.notes import Note, VariableName
from rieszreg.limits import FEW_VALUES, MIN_ROWS, ROUNDING
from rieszreg.overlap.support import Stretch, without_an_arm

FEWEST_VALUES = 5  # that can tell a quadratic from a step, or fit a quartic
_WINDOW_ROWS = 2 * MIN_ROWS + 1  # a point's own row, and enough on each side of it
_GRID_POINTS = (51, 201)
_CORNER_SHARE = 0.01  # zeros and top codes stand apart sooner than round numbers do
_MASS_POINT_RATIO = 5  # of a mass point's rows to those of the values next to it


def check_bandwidth(bandwidth: Any) -> float | None:
    if bandwidth is None:
        return None
    if not isinstance(bandwidth, Real) or not 0 < float(bandwidth) < np.inf:
        raise RieszError(f"bandwidth={bandwidth!r} must be one positive number, a half-width.")
    return float(bandwidth)


def check_smoothness(bound: Any) -> float | None:
    if bound is None:
        return None
    if not isinstance(bound, Real) or not 0 <= float(bound) < np.inf:
        raise RieszError(f"smoothness={bound!r} must be a bound on |θ″|: zero or more.")
    return float(bound)


def as_dates(days: np.ndarray) -> pd.DatetimeIndex:
    return pd.to_datetime(np.rint(days * 86_400_000).astype(np.int64), unit="ms")


def reach(values: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Give the distance from each point that takes in this many of some sorted values, or all."""
    count = min(count, len(values))
    first = (values.searchsorted(points) - count).clip(0, max(len(values) - 2 * count, 0))
    near = values[first[:, None] + np.arange(min(2 * count, len(values)))]
    return np.sort(np.abs(near - points[:, None]), axis=1)[:, count - 1]


def _is_too_small(rows: int, values: int) -> bool:
    return rows < 2 * _WINDOW_ROWS or values < FEWEST_VALUES


def _are_mass_points(values: np.ndarray, counts: np.ndarray, moved: bool) -> np.ndarray:
    """Mark the distinct values that many rows share, or all of a few unless v is `moved`."""
    n, is_corner = counts.sum(), np.isin(values, (values[0], 0, values[-1]))
    # Elsewhere, a value must be as common as those of a discrete column are.
    least = np.where(is_corner, _CORNER_SHARE, 1 / FEW_VALUES) * n
    marked = counts >= np.maximum(least, _WINDOW_ROWS)
    for i in np.flatnonzero(marked):
        around = np.r_[counts[max(i - 3, 0) : i], counts[i + 1 : i + 4]]
        marked[i] = not len(around) or counts[i] >= _MASS_POINT_RATIO * np.median(around)
    few = len(values) <= FEW_VALUES or _is_too_small(counts[~marked].sum(), (~marked).sum())
    return marked | (few and not moved and len(values) < n / 2)


@dataclass(frozen=True)
class Axis:
    """Some rows, sorted by v. A curve's mass points stand apart from the smooth rest."""

    name: str
    rows: np.ndarray  # positions of the smooth rows
    values: np.ndarray
    dated: bool = False  # the values are days since 1970
    resolution: float = 0.0  # values that are no further apart count as one
    mass_points: dict[float, np.ndarray] = field(default_factory=dict)  # the rows of each
    unidentified: tuple[Stretch, ...] = ()
    # Over the rows of the whole fit: each arm that the functional compares, and cluster codes.
    arms: Sequence[np.ndarray] = ()
    clusters: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, name: str, v: np.ndarray, rows: np.ndarray, moved: bool) -> Axis:
        """Sort a curve's rows, and set its mass points apart."""
        if not len(rows):
            raise DataError(
                f"No rows carry weight along {name}. Drop that group, or change tilt= or by=."
            )
        rows = rows[np.argsort(v[rows])]
        axis = cls(name, rows, v[rows], resolution=ROUNDING * np.ptp(v[rows]))
        starts = axis.values.searchsorted(axis.distinct)
        counts = np.diff(starts, append=len(rows))
        marked = _are_mass_points(axis.distinct, counts, moved)
        for i in np.flatnonzero(marked):
            axis.mass_points[float(axis.distinct[i])] = rows[starts[i] : starts[i] + counts[i]]
        smooth = np.repeat(~marked, counts) if marked.any() else slice(None)
        return axis.keeping(smooth)._large_enough()

    def _large_enough(self) -> Axis:
        if len(self.rows) and _is_too_small(len(self.rows), len(self.distinct)):
            raise DataError(
                f"A curve along {self.name} needs at least {2 * _WINDOW_ROWS} rows and "
                f"{FEWEST_VALUES} values, but has {len(self.rows)} and {len(self.distinct)}. "
                "Use by= for a few groups."
            )
        return self

    @cached_property
    def distinct(self) -> np.ndarray:
        return self.values[np.diff(self.values, prepend=-np.inf) > self.resolution]

    @cached_property
    def _by_arm(self) -> list[np.ndarray]:
        return [self.values[arm[self.rows]] for arm in self.arms]

    def quantile(self, shares: ArrayLike) -> np.ndarray:
        return self.values[np.rint(np.multiply(shares, len(self.values) - 1)).astype(int)]

    def keeping(self, places: np.ndarray | slice) -> Axis:
        return replace(self, rows=self.rows[places], values=self.values[places])

    def between(self, low: float, high: float) -> Axis:
        """Give the smooth rows with low ≤ v ≤ high."""
        start, stop = self.values.searchsorted(low), self.values.searchsorted(high, "right")
        return self.keeping(slice(start, stop))

    def mass_point(self, value: float) -> Axis:
        rows = self.mass_points[value]
        return replace(self, rows=rows, values=np.full(len(rows), value))

    def where_arms_meet(self, unit: float) -> Axis:
        """Rows beyond an arm's range only carry the fit's extrapolation into the windows."""
        arms = self._by_arm if len(self.rows) else []
        found = [s for own in arms for s in without_an_arm(self.values, own, unit)]
        if not found:
            return self
        low = max((s.high for s in found if s.low == self.values[0]), default=-np.inf)
        high = min((s.low for s in found if s.high == self.values[-1]), default=np.inf)
        kept = self.between(np.nextafter(low, np.inf), np.nextafter(high, -np.inf))
        if not len(kept.rows):
            raise DataError(f"The arms meet along {self.name} only at mass points. Use by=.")
        return replace(kept, unidentified=tuple(found))._large_enough()

    # Words

    def show(self, point: float) -> str:
        return show(as_dates(np.array([point]))[0] if self.dated else point)

    def span(self, low: float, high: float) -> str:
        ends = (self.show(end if self.dated else float(f"{end:.6g}")) for end in (low, high))
        return Note.of(VariableName(self.name), " from {} to {}".format(*ends))

    def describe(self, stretch: Stretch) -> str:
        return Note.of(f"{stretch.cause} for ", self.span(stretch.low, stretch.high))

    # Points

    def checked(self, points: np.ndarray) -> np.ndarray:
        """Give the points, with any that only rounding keeps from a mass point put on it."""
        seen, points = [*self.mass_points, *self.values[:1], *self.values[-1:]], 1.0 * points
        for value in self.mass_points:
            stored = points.astype(np.float32).astype(float) == value  # in single precision
            points[stored | (np.abs(points - value) <= self.resolution)] = value
        for point in points[~np.isin(points, list(self.mass_points))]:
            for stretch in self.unidentified:
                if stretch.holds(point):
                    raise DataError(
                        f"The curve is not identified at {self.show(point)}: "
                        f"{self.describe(stretch)}. Choose other points with at=."
                    )
            if not min(seen) <= point <= max(seen):
                raise DataError(
                    f"The point {self.show(point)} is outside the data: {self.name} runs from "
                    f"{self.show(min(seen))} to {self.show(max(seen))}. Choose points inside."
                )
            if not len(self.values) or not self.values[0] <= point <= self.values[-1]:
                nearest = min(seen, key=lambda value: abs(value - point))
                raise DataError(
                    f"{self.name} never takes the value {self.show(point)}, and has too few "
                    f"values near it to interpolate. The nearest is {self.show(nearest)}."
                )
        return points

    def grid(self, bandwidth: float) -> np.ndarray:
        """Give points from the 5th to the 95th percentile: observed values, if those are few."""
        low, high = self.quantile([0.05, 0.95])
        points = self.distinct[(self.distinct >= low) & (self.distinct <= high)]
        if not 0 < len(points) <= 2 * _GRID_POINTS[0] or len(self.distinct) >= len(self.rows) / 4:
            count = int(np.clip(2 * (high - low) / bandwidth + 1, *_GRID_POINTS))
            points, step = np.linspace(low, high, count, retstep=True)
            points = points.round() if self.dated and step > 1 else points
            for value in self.mass_points:
                points = points[np.abs(points - value) >= step / 4]
        for stretch in self.unidentified:
            points = points[~stretch.holds(points)]
        if not len(points):
            raise DataError(f"There is no curve: {self.describe(self.unidentified[0])}. Use by=.")
        return points

    # Windows

    def least_width(self, points: np.ndarray) -> np.ndarray:
        """Each window holds enough clusters and rows of each arm, and the values for a quadratic.

        A point beyond the smooth rows is a mass point, and is measured from their end.
        """
        points = points.clip(self.values[0], self.values[-1])
        least = reach(self.values, points, _WINDOW_ROWS)
        least = np.maximum(least, 1.25 * reach(self.distinct, points, FEWEST_VALUES - 1))
        for values in self._by_arm:
            if not len(values):
                raise DataError(
                    f"One arm has no rows along {self.name}, outside its mass points. Use by=."
                )
            least = np.maximum(least, reach(values, points, MIN_ROWS))
        for codes, count in zip(self.clusters, self._cluster_counts, strict=True):
            needed = min(MIN_ROWS, count // 4)
            for i, point in enumerate(points):
                while True:  # only a window's middle half carries much weight
                    middle = self.between(point - least[i] / 2, point + least[i] / 2)
                    if len(np.unique(codes[middle.rows])) >= needed:
                        break
                    least[i] *= 1.25
        return 1.0001 * least

    @cached_property
    def _cluster_counts(self) -> list[int]:
        return [len(pd.unique(codes[self.rows])) for codes in self.clusters]

    def own_window(self, point: float) -> list[float]:
        """Give a width that holds only the rows at a point, if they are enough for a window."""
        width = np.sort(np.abs(self.distinct - point))[1] / 2
        own = self.between(point - ROUNDING * width, point + ROUNDING * width)
        parts = [*map(len, own._by_arm), *own._cluster_counts]
        enough = len(own.rows) >= _WINDOW_ROWS and all(count >= MIN_ROWS for count in parts)
        return [float(width)] if enough and len(own.distinct) == 1 else []
