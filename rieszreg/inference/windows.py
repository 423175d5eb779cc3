"""Where a curve is estimated, and from which rows: its grid, bandwidths and mass points.

The bandwidth is the smaller of a rule of thumb from a quartic pilot, 1.719·[s²·range / Σθ″²]^(1/5),
and the width that holds a share 0.68·n^(−1/5) of the rows on each side. The second guards against
features that a quartic misses, and narrows the windows where a skewed v is dense.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data.columns import show
from rieszreg.exceptions import DataError, RieszError
from rieszreg.inference.notes import Note, VariableName
from rieszreg.limits import FEW_VALUES, ROUNDING, TINY
from rieszreg.overlap.support import Stretch, without_an_arm

NEIGHBOURS = 21
GRID_POINTS = (51, 201)
_MASS_POINT_SHARE = 0.05
_CORNER_SHARE = 0.01  # zeros and top codes stand apart sooner than round numbers do
_MASS_POINT_RATIO = 5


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


def _within(values: np.ndarray, low: float, high: float) -> slice:
    return slice(values.searchsorted(low), values.searchsorted(high, "right"))


@dataclass(frozen=True)
class Axis:
    """The rows of one curve, sorted by v. Mass points stand apart from the smooth rest."""

    name: str
    rows: np.ndarray  # positions of the smooth rows
    values: np.ndarray
    mass_points: dict[float, np.ndarray]  # a value, and the positions of its rows
    distinct: np.ndarray
    by_arm: list[np.ndarray]  # the smooth values in each arm that the functional compares
    dated: bool = False  # the values are days since 1970
    unidentified: tuple[Stretch, ...] = ()
    clusters: tuple[np.ndarray, ...] = ()  # codes, over the rows of the whole fit

    def _large_enough(self) -> Axis:
        if len(self.rows) and (len(self.rows) < 2 * NEIGHBOURS or len(self.distinct) < 5):
            raise DataError(
                f"A curve along {self.name} needs at least {2 * NEIGHBOURS} rows and 5 values, but "
                f"has {len(self.rows)} and {len(self.distinct)}. Use by= for a few groups."
            )
        return self

    @classmethod
    def of(
        cls, name: str, v: np.ndarray, rows: np.ndarray, arms: list[np.ndarray], moved: bool
    ) -> Axis:
        """A mass point is a value that many rows share, or any of a few unless v is `moved`."""
        if not len(rows):
            raise DataError(
                f"No rows carry weight along {name}. Drop that group, or change tilt= or by=."
            )
        rows = rows[np.argsort(v[rows])]
        values = v[rows]
        starts = np.flatnonzero(np.append(True, np.diff(values) > ROUNDING * np.ptp(values)))
        counts = np.diff(starts, append=len(values))
        is_mass_point = counts >= max(_CORNER_SHARE * len(rows), NEIGHBOURS)
        corner = np.isin(values[starts[is_mass_point]], (values[0], 0, values[-1]))
        is_mass_point[is_mass_point] = corner | (
            counts[is_mass_point] >= _MASS_POINT_SHARE * len(rows)
        )
        for i in np.flatnonzero(is_mass_point):
            around = np.r_[counts[max(i - 3, 0) : i], counts[i + 1 : i + 4]]
            is_mass_point[i] = not len(around) or counts[i] >= _MASS_POINT_RATIO * np.median(around)
        few = (~is_mass_point).sum() < 5 or counts[~is_mass_point].sum() < 2 * NEIGHBOURS
        if not moved and len(starts) < len(rows) / 2 and (len(starts) <= FEW_VALUES or few):
            is_mass_point[:] = True
        mass_points = {
            float(values[start]): rows[start : start + count]
            for start, count in zip(starts[is_mass_point], counts[is_mass_point], strict=True)
        }
        distinct = values[starts[~is_mass_point]]
        if mass_points:
            smooth = np.repeat(~is_mass_point, counts)
            rows, values = rows[smooth], values[smooth]
        by_arm = [values[arm[rows]] for arm in arms]
        return cls(name, rows, values, mass_points, distinct, by_arm)._large_enough()

    def between(self, low: float, high: float) -> Axis:
        """Give the smooth rows with low ≤ v ≤ high."""
        within = partial(_within, low=low, high=high)
        return replace(
            self,
            rows=self.rows[within(self.values)],
            values=self.values[within(self.values)],
            distinct=self.distinct[within(self.distinct)],
            by_arm=[own[within(own)] for own in self.by_arm],
        )

    def where_arms_meet(self, rows_per_unit: float) -> Axis:
        """Rows beyond an arm's range only carry the fit's extrapolation into the windows."""
        if not len(self.rows):
            return self
        found = [s for own in self.by_arm for s in without_an_arm(self.values, own, rows_per_unit)]
        if not found:
            return self
        low = max((s.high for s in found if s.low == self.values[0]), default=-np.inf)
        high = min((s.low for s in found if s.high == self.values[-1]), default=np.inf)
        kept = self.between(np.nextafter(low, np.inf), np.nextafter(high, -np.inf))
        if not len(kept.rows):
            raise DataError(f"The arms meet along {self.name} only at mass points. Use by=.")
        return replace(kept, unidentified=tuple(found))._large_enough()

    def show(self, point: float) -> str:
        return show(as_dates(np.array([point]))[0] if self.dated else point)

    def span(self, low: float, high: float) -> str:
        ends = (self.show(end if self.dated else float(f"{end:.6g}")) for end in (low, high))
        return Note.of(VariableName(self.name), " from {} to {}".format(*ends))

    def describe(self, stretch: Stretch) -> str:
        return Note.of(f"{stretch.cause} for ", self.span(stretch.low, stretch.high))

    def _stretch_at(self, point: float) -> Stretch | None:
        return next((s for s in self.unidentified if s.low <= point <= s.high), None)

    def quantile(self, shares: np.ndarray) -> np.ndarray:
        return self.values[np.rint(shares * (len(self.values) - 1)).astype(int)]

    def checked(self, points: np.ndarray) -> np.ndarray:
        """Give the points, with any that only rounding keeps from a mass point put on it."""
        seen, points = (
            [*self.mass_points, *self.values[:1], *self.values[-1:]],
            points.astype(float),
        )
        for mass_point in self.mass_points:
            stored = points.astype(np.float32).astype(float) == mass_point  # in single precision
            points[stored | (np.abs(points - mass_point) <= ROUNDING * np.ptp(seen))] = mass_point
        for point in points:
            if point in self.mass_points:
                continue
            stretch = self._stretch_at(point)
            if stretch:
                raise DataError(
                    f"The curve is not identified at {self.show(point)}: {self.describe(stretch)}. "
                    "Choose other points with at=."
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
        points = self._even_grid(bandwidth)
        points = points[[self._stretch_at(point) is None for point in points]]
        if not len(points):
            raise DataError(f"There is no curve: {self.describe(self.unidentified[0])}. Use by=.")
        return points

    def _even_grid(self, bandwidth: float) -> np.ndarray:
        low, high = self.quantile(np.array([0.05, 0.95]))
        observed = self.distinct[(self.distinct >= low) & (self.distinct <= high)]
        if 0 < len(observed) <= 2 * GRID_POINTS[0] and len(self.distinct) < len(self.values) / 4:
            return observed
        count = int(np.clip(2 * (high - low) / bandwidth + 1, *GRID_POINTS))
        points, step = np.linspace(low, high, count, retstep=True)
        if self.dated and step > 1:
            points = points.round()
        beside_mass_point = np.abs(points[:, None] - np.array(list(self.mass_points))) < step / 4
        return points[~beside_mass_point.any(axis=1)]

    def widened(self, points: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """Each window holds enough clusters and rows of each arm, and the values for a quadratic.

        A point beyond the smooth rows is a mass point, and is measured from their end.
        """
        return np.maximum(bandwidths, self._least_width(points.clip(*self.values[[0, -1]])))

    def own_window(self, point: float) -> list[float]:
        """Give a width that holds only the rows at a point, if they are enough for a window."""
        width = np.sort(np.abs(self.distinct - point))[1] / 2
        own = self.between(point - ROUNDING * width, point + ROUNDING * width)
        enough = [len(own.rows) >= NEIGHBOURS, *(len(a) >= NEIGHBOURS // 2 for a in own.by_arm)]
        enough += [len(pd.unique(codes[own.rows])) >= NEIGHBOURS // 2 for codes in self.clusters]
        return [float(width)] if all(enough) and len(own.distinct) == 1 else []

    def _least_width(self, points: np.ndarray) -> np.ndarray:
        def reach(values: np.ndarray, count: int) -> np.ndarray:
            count = min(count, len(values))
            first = np.searchsorted(values, points) - count
            first = first.clip(0, max(len(values) - 2 * count, 0))
            near = values[np.minimum(first[:, None] + np.arange(2 * count), len(values) - 1)]
            return np.sort(np.abs(near - points[:, None]), axis=1)[:, count - 1]

        least = np.maximum(reach(self.values, NEIGHBOURS), 1.25 * reach(self.distinct, 4))
        for values in self.by_arm:
            if not len(values):
                raise DataError(
                    f"One arm has no rows along {self.name}, outside its mass points. Use by=."
                )
            least = np.maximum(least, reach(values, NEIGHBOURS // 2))
        for cluster in self.clusters:
            codes = cluster[self.rows]
            needed = min(NEIGHBOURS // 2, len(pd.unique(codes)) // 4)
            for i, point in enumerate(points):
                while True:  # only a window's middle half carries much weight
                    middle = _within(self.values, point - least[i] / 2, point + least[i] / 2)
                    if len(np.unique(codes[middle])) >= needed:
                        break
                    least[i] *= 1.25
        return 1.0001 * least


@dataclass(frozen=True)
class Bandwidths:
    """A local-linear rule of thumb, used with a local quadratic, so that bias is of lower order."""

    axis: Axis
    width: float
    share: float | None  # of the rows, on each side of a point

    @classmethod
    def choose(
        cls,
        axis: Axis,
        numerator: np.ndarray,
        denominator: np.ndarray | None,
        slope_noise: float,
        steps: Iterable[float] = (),
    ) -> Bandwidths:
        """`slope_noise` is positive for a curve that differentiates its kernel. Its variance then
        falls as 1/nh³, and its windows are wider. The pilot may jump at `steps`."""
        n = len(axis.values)
        low, high = axis.quantile(np.array([0.025, 0.975]))
        if low == high:
            low, high = axis.values[0], axis.values[-1]
        start, stop = np.searchsorted(axis.values, low), np.searchsorted(axis.values, high, "right")
        inner = slice(start, stop, (stop - start) // 200_000 + 1)
        u = (2 * axis.values[inner] - low - high) / (high - low)
        jumps = [axis.values[inner] > step for step in steps]
        powers = np.vstack([np.vander(u, 5, increasing=True).T, *jumps])
        top = numerator[axis.rows[inner]]
        below = 1.0 if denominator is None else denominator[axis.rows[inner]]
        inverse = np.linalg.pinv((powers * below) @ powers.T)
        quartic = inverse @ (powers @ top)
        errors = top - below * (quartic @ powers)
        noise = np.mean(errors**2) / max(np.mean(below) ** 2, TINY)
        bends = (powers[:3] @ powers[:3].T) * np.outer([2, 6, 12], [2, 6, 12])
        bends *= (stop - start) / len(u)
        curvature = max(quartic[2:5] @ bends @ quartic[2:5], 1e-100 * noise, TINY)  # Σ θ″²
        # A slope's scores are so noisy that much of the fitted curvature is noise too.
        spurious = np.vdot(bends, inverse[2:5, 2:5]) * noise * np.mean(below)
        half = (high - low) / 2
        for_level = 1.719 * (2 * noise / curvature) ** (1 / 5)
        genuine = max(curvature - spurious, curvature / 4)
        for_slope = 1.963 * (2 * slope_noise / half**2 / genuine) ** (1 / 7)
        # Both are the rule 2.34·sd(v)·n^(−rate) as a share of the rows: for an even v, and for a
        # slope, whose noise hides more bias, at the centre of a normal one.
        share = min(0.93 * n ** (-1 / 7), 0.5) if slope_noise else 0.68 * n ** (-1 / 5)
        return cls(axis, max(for_level, for_slope) * half, share)

    def at(self, points: np.ndarray) -> np.ndarray:
        """A quartic misses sharp features, so a window is also capped to a share of the rows."""
        if self.share is None:
            return np.full(len(points), self.width)
        rank = np.searchsorted(self.axis.values, points) / len(self.axis.values)
        low, high = np.maximum(rank - self.share, 0.005), np.minimum(rank + self.share, 0.995)
        cap = (self.axis.quantile(high) - self.axis.quantile(low)) / (high - low) * self.share
        return np.minimum(self.width, cap)

    def typical(self) -> float:
        middle = self.axis.quantile(np.array([0.25, 0.5, 0.75]))
        return float(self.axis.widened(middle, self.at(middle)).min())
