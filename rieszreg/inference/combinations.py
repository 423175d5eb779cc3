"""Choosing one combination of several instruments, and measuring what they say together.

Matrices are over (instruments, rows), with each row times the root of its weight. A unit is a
cluster, or a row where there are none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.optimize import minimize_scalar

from rieszreg.dictionary.matrices import lengths, one_hot, pseudo_inverse
from rieszreg.learners.folds import combine
from rieszreg.limits import CHUNK_CELLS, ROUNDING, TINY
from rieszreg.solvers.screening import critical_value

FEW_INSTRUMENTS = 10  # up to this many are combined by least squares alone
_LEAST_SHARE = 0.1  # of its least squares weight, that any instrument keeps


@dataclass(frozen=True)
class Grouping:
    """It is one way to sum rows into units. Two ways of clustering add, less their overlap."""

    sign: float
    codes: np.ndarray | None  # None leaves each row alone

    @classmethod
    def every(cls, clusters: Sequence[np.ndarray]) -> list[Grouping]:
        ways = [cls(1.0, pd.factorize(cluster)[0]) for cluster in clusters]
        if len(clusters) == 2:
            ways.append(cls(-1.0, combine(clusters, len(clusters[0]))))
        return ways or [cls(1.0, None)]

    def totals(self, matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Sum matrix × values within units, over (instruments, units)."""
        if self.codes is None:
            return matrix * values
        return matrix @ one_hot(self.codes, self.codes.max() + 1).multiply(values).T


class Combination:
    """It learns each unit's combination of the instruments from the other units.

    `instruments` are net of the controls, and are overwritten. `treatment` is net of them by least
    squares too, and `held_out` holds the out-of-fold residuals of the outcome and the treatment.
    Fixed effects, which take `absorbed` degrees of freedom, leave those residuals too small.
    """

    def __init__(
        self,
        instruments: np.ndarray,
        treatment: np.ndarray,
        held_out: np.ndarray,
        clusters: Sequence[np.ndarray],
        absorbed: float = 0.0,
    ) -> None:
        self._ways, self._n = Grouping.every(clusters), len(treatment)
        self._absorbed, self._inflation = absorbed, np.sqrt(self._n / (self._n - absorbed))
        self._treatment, self._held_out = treatment, held_out * self._inflation
        self._units = min((len(np.unique(cluster)) for cluster in clusters), default=self._n)
        size = lengths(instruments)
        roots, vectors = np.linalg.eigh(instruments @ instruments.T / size / size[:, None])
        roots, vectors = roots[roots > ROUNDING], vectors[:, roots > ROUNDING]
        self.rank = len(roots)
        # The symmetric root keeps each uncorrelated column close to one instrument. The ridge
        # matters only where there are nearly as many instruments as rows.
        damped = roots + (len(size) / self._n) ** 4
        self._whitening = (vectors / np.sqrt(damped)) @ vectors.T / size
        self._orthonormal = (vectors * np.sqrt(damped / roots)).T
        self._columns = instruments
        for span in self._chunks():
            instruments[:, span] = self._whitening @ instruments[:, span]
        self._moments = self._columns @ treatment
        # For each way of grouping: the units' parts in the moments of the treatment.
        self._parts = [way.totals(self._columns, self._held_out[1]) for way in self._ways]
        self._noise = max(np.vdot(part, part) for part in self._parts) / len(size)

    def _chunks(self) -> list[slice]:
        step = max(CHUNK_CELLS // len(self._columns), 256)
        return [slice(start, start + step) for start in range(0, self._n, step)]

    def _shrinkage(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the share of least squares that all keep, and the garrote's cut, for each column."""
        threshold = critical_value(len(moments)) ** 2 * self._noise
        squares = np.maximum(moments * moments, TINY)
        ordinary = np.minimum(squares, threshold).sum(axis=0)
        share = 1 - (self.rank - FEW_INSTRUMENTS) * self._noise / ordinary
        return share.clip(_LEAST_SHARE, 1), threshold / np.maximum(squares, threshold)

    def _weights(self, moments: np.ndarray) -> np.ndarray:
        """Shrink many instruments' weights as James and Stein do, sparing those that stand out."""
        if self.rank <= FEW_INSTRUMENTS:
            return moments
        share, cut = self._shrinkage(moments)
        return moments * (1 - (1 - share) * cut)

    @property
    def _left_out(self) -> float:
        """A unit keeps 1/K of its own part, as it does in the IV estimate with one instrument."""
        return 1 - 1 / self.rank

    @property
    def coefficients(self) -> np.ndarray:
        """They give the combination that all rows choose, on the instruments as they came."""
        return self._weights(self._moments) @ self._whitening

    def index(self) -> np.ndarray:
        """Give each row's value of the combination that the other units choose."""
        index = np.empty(self._n)
        for span in self._chunks():
            own = sum(
                way.sign * part[:, span if way.codes is None else way.codes[span]]
                for way, part in zip(self._ways, self._parts, strict=True)
            )
            weights = self._weights(self._moments[:, None] - self._left_out * self._inflation * own)
            index[span] = np.einsum("kn,kn->n", weights, self._columns[:, span])
        return index

    @cached_property
    def _fitted(self) -> np.ndarray:
        return (self._orthonormal @ self._moments) @ self._orthonormal @ self._columns

    def own_shares(self) -> list[float]:
        """Give, for each way of clustering, the share of the fit that no other cluster informs."""
        whole = self._columns @ self._fitted
        ways = [way for way in self._ways[:2] if way.codes is not None]
        parts = (way.totals(self._columns, self._fitted) for way in ways)
        return [float(np.vdot(part, part) / (whole @ whole)) for part in parts]

    @cached_property
    def _products(self) -> tuple[np.ndarray, np.ndarray]:
        """With y and d for a unit's moments, they are Σ yy′, Σ yd′ and Σ dd′ over the units, and
        the 2 × 2 sum of the products of d′Jy and d′Jd. J is the weights' slope in the moments."""
        crossed, own = np.zeros((3, len(self._columns), len(self._columns))), np.zeros((2, 2))
        for way, d in zip(self._ways, self._parts, strict=True):
            y = way.totals(self._columns, self._held_out[0])
            crossed += way.sign * np.array([y @ y.T, y @ d.T, d @ d.T])
            each = np.array([np.einsum("k,kg,kg->g", self._slopes, d, part) for part in (y, d)])
            own += way.sign * each @ each.T
        return crossed, own

    @cached_property
    def _slopes(self) -> np.ndarray:
        share, cut = self._shrinkage(self._moments)
        return np.where(cut < 1, 1 + (1 - share) * cut, share)

    def dependence(self) -> np.ndarray:
        """Give a root L of what the covariance of Σ index·(outcome, treatment) gains, as LL′.

        Unit g's treatment enters unit h's index, and h's enters g's, so their scores covary.
        The sum over all such pairs is that of Chao, Swanson, Hausman, Newey and Woutersen (2012).
        """
        crossed, own = self._products
        sloped = self._slopes[:, None] * crossed[1:]
        pairs = self._left_out * (np.einsum("aij,bji->ab", sloped, sloped) - own)
        size = np.sqrt(np.maximum(np.abs(pairs.diagonal()), TINY))
        roots, vectors = np.linalg.eigh(pairs / size / size[:, None])
        return size[:, None] * vectors * np.sqrt(np.maximum(roots, 0))

    def effective_f(self, controls: int) -> float:
        """Give Montiel Olea and Pflueger's (2013) π′Z′Zπ / tr(Var(π) Z′Z), or NaN for no noise."""
        spare = self._n - self.rank - controls - self._absorbed
        if spare <= 0:
            return np.nan
        noise, residuals = [], self._treatment - self._fitted
        for way in self._ways:
            parts = way.totals(self._columns, residuals)
            covariance = self._orthonormal @ (parts @ parts.T)
            noise.append(way.sign * np.vdot(covariance, self._orthonormal))
        factor = self._units / max(self._units - 1, 1) * (self._n - 1) / spare
        return float(self._fitted @ self._fitted / max(sum(noise), *noise, TINY) / factor)

    def overidentification(self) -> float:
        """Give the least Anderson–Rubin statistic over all effects, which is Hansen's J with
        continuous updating. It is NaN where the units are too few to measure its covariance."""
        if self._units < 2 * self.rank:
            return np.nan
        size = np.maximum(lengths(self._held_out), TINY)
        residuals = self._held_out / size[:, None]
        moments = self._orthonormal @ (self._columns @ residuals.T) / self._inflation
        yy, yd, dd = self._orthonormal @ self._products[0] @ self._orthonormal.T
        yy, yd, dd = yy / size[0] ** 2, (yd + yd.T) / size.prod(), dd / size[1] ** 2

        def statistic(angle: float) -> float:
            a, b = np.cos(angle), np.sin(angle)
            gap = moments @ [a, b]
            return float(gap @ pseudo_inverse(a * a * yy + a * b * yd + b * b * dd, ROUNDING) @ gap)

        spread = residuals @ residuals.T + ROUNDING * np.eye(2)
        a, b = scipy.linalg.eigh(moments.T @ moments, spread)[1][:, 0]  # as LIML chooses
        start = np.arctan2(b, a)
        return float(minimize_scalar(statistic, (start, start + 0.01), tol=1e-4).fun)
