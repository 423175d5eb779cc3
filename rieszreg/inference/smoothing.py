"""A curve as local quadratics of the scores on v, and the rule for their bandwidths.

The bandwidth is the smaller of a rule of thumb from a quartic pilot, 1.719·[s²·range / Σθ″²]^(1/5),
and the width that holds a share 0.68·n^(−1/5) of the rows on each side. The second guards against
features that a quartic misses, and narrows the windows where a skewed v is dense.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rieszreg.inference.corrections import Corrector
from rieszreg.inference.influence import Estimates, sparse_rows
from rieszreg.inference.polynomials import LocalPolynomial, PilotPolynomial, Window, epanechnikov
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis
from rieszreg.limits import TINY


@dataclass(frozen=True)
class Bandwidths:
    """A local-linear rule of thumb, used with a local quadratic, so that bias is of lower order."""

    axis: Axis
    width: float
    share: float | None = None  # of the rows, on each side of a point

    @classmethod
    def choose(
        cls, axis: Axis, score: Score, slope_noise: float = 0.0, steps: Collection[float] = ()
    ) -> Bandwidths:
        """`slope_noise` is positive for a curve that differentiates its kernel. Its variance then
        falls as 1/nh³, and its windows are wider. The pilot may jump at `steps`."""
        low, high = axis.quantile([0.025, 0.975])
        inner, n = axis.between(low, high) if low < high else axis, len(axis.rows)
        every = len(inner.rows) // 200_000 + 1
        pilot = PilotPolynomial(inner.keeping(slice(None, None, every)), score, 4, None, steps)
        mass, span = pilot.masses.mean(), np.ptp(inner.values) / pilot.unit
        noise = np.mean(averaged(pilot.residuals) ** 2) / max(mass**2, TINY)
        products = pilot.terms[:3] @ pilot.terms[:3].T * len(inner.rows) / len(pilot.rows)
        bends = pilot.bend.T @ products @ pilot.bend  # Σθ″², as a form in the coefficients
        curvature = max(pilot.coefficients @ bends @ pilot.coefficients, 1e-100 * noise, TINY)
        for_level = 1.719 * (span * noise / curvature) ** (1 / 5)
        # A slope's scores are so noisy that much of the fitted curvature is noise too.
        genuine = max(curvature - np.vdot(bends, pilot.inverse) * noise * mass, curvature / 4)
        for_slope = 1.963 * (span * slope_noise / pilot.unit**2 / genuine) ** (1 / 7)
        # Both are the rule 2.34·sd(v)·n^(−rate) as a share of the rows: for an even v, and for a
        # slope, whose noise hides more bias, at the centre of a normal one.
        share = min(0.93 * n ** (-1 / 7), 0.5) if slope_noise else 0.68 * n ** (-1 / 5)
        return cls(axis, max(for_level, for_slope) * pilot.unit, share)

    def at(self, points: np.ndarray) -> np.ndarray:
        """A quartic misses sharp features, so a window is also capped to a share of the rows."""
        if self.share is None:
            return np.full(len(points), self.width)
        rank = np.searchsorted(self.axis.values, points) / len(self.axis.values)
        low, high = np.maximum(rank - self.share, 0.005), np.minimum(rank + self.share, 0.995)
        cap = (self.axis.quantile(high) - self.axis.quantile(low)) / (high - low) * self.share
        return np.minimum(self.width, cap)

    def widened(self, points: np.ndarray) -> np.ndarray:
        return np.maximum(self.at(points), self.axis.least_width(points))


@dataclass(frozen=True)
class Smoother:
    """A local fit at each point. A bandwidth of zero marks a mass point."""

    axis: Axis
    points: np.ndarray
    bandwidths: np.ndarray
    biases: np.ndarray  # that the curve's roughness can bring at each point
    variance: Variance

    @property
    def segments(self) -> np.ndarray:
        """It numbers the points, alike where a line may join them. -1 stands alone."""
        skips = np.searchsorted(sorted(s.low for s in self.axis.unidentified), self.points)
        return np.where(self.bandwidths == 0, -1, skips)

    def at(self, kept: np.ndarray) -> Smoother:
        """Keep the points in these positions."""
        points, bandwidths, biases = self.points[kept], self.bandwidths[kept], self.biases[kept]
        return replace(self, points=points, bandwidths=bandwidths, biases=biases)

    def windows(self, score: Score) -> Iterator[Window]:
        weights = self.variance.weights
        for point, width in zip(self.points, self.bandwidths, strict=True):
            axis, width = (self.axis, width) if width else (self.axis.mass_point(point), np.inf)
            yield LocalPolynomial(axis, score, point, width, 2, epanechnikov, weights).window()

    def estimates(self, score: Score) -> Estimates:
        correct, found = Corrector(score, self.variance, by_row=False), []
        for point, w in zip(self.points, self.windows(score), strict=True):
            label = f"The curve at {self.axis.name} = {self.axis.show(point)}"
            found.append((w.rows, w.influence, w.by_repeat, correct(label, w.rows, w.weights)))
        rows, influence, by_repeat, corrections = zip(*found, strict=True)
        part = sparse_rows(rows, influence, self.variance.n)
        starts = self.axis.values.searchsorted(self.points - self.bandwidths)
        return Estimates(
            np.array(by_repeat).T,
            [(None, part)],
            support=np.diff(part.indptr),
            starts=np.where(self.bandwidths == 0, -1, starts),
            corrections=corrections,
        )

    def allowing_for_bias(self, curve: Estimates) -> Estimates:
        """The biases are the curve's own, and not those of another score, such as a first stage."""
        pairs = zip(curve.corrections, self.biases, strict=True)
        return replace(curve, corrections=[replace(each, bias=bias) for each, bias in pairs])

    def worst_bias(self, score: Score) -> np.ndarray:
        """Give the largest bias at each point among curves with |θ″| ≤ 1."""
        masses, windows = score.masses, self.windows(score)
        return np.array([w.worst_bias(masses[w.rows]) for w in windows])
