"""Choosing a combination of several instruments for each treatment.

Matrices are over (instruments, rows), with each row times the root of its weight. A unit is a
cluster, or a row where there are none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, product

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from rieszreg.dictionary.matrices import lengths, one_hot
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

    `instruments` are net of the controls, and are overwritten. `treatments` are net of them by
    least squares too, and `held_out` holds the out-of-fold residuals of the outcome and of those.
    Fixed effects, which take `absorbed` degrees of freedom, leave those residuals too small.
    """

    def __init__(
        self,
        instruments: np.ndarray,
        treatments: np.ndarray,
        held_out: np.ndarray,
        clusters: Sequence[np.ndarray],
        absorbed: float = 0.0,
    ) -> None:
        self._ways, self._n = Grouping.every(clusters), instruments.shape[1]
        self._inflation = np.sqrt(self._n / (self._n - absorbed))
        self._held_out = held_out * self._inflation
        size = lengths(instruments)
        roots, vectors = np.linalg.eigh(instruments @ instruments.T / size / size[:, None])
        roots, vectors = roots[roots > ROUNDING], vectors[:, roots > ROUNDING]
        self.rank = len(roots)
        # The symmetric root keeps each uncorrelated column close to one instrument. The ridge
        # matters only where there are nearly as many instruments as rows.
        damped = roots + (len(size) / self._n) ** 4
        self._whitening = (vectors / np.sqrt(damped)) @ vectors.T / size
        self.orthonormal = (vectors * np.sqrt(damped / roots)).T  # from the overwritten ones
        self._columns = instruments
        for span in self._chunks():
            instruments[:, span] = self._whitening @ instruments[:, span]
        self._moments = treatments @ self._columns.T

    @cached_property
    def _parts(self) -> list[list[np.ndarray]]:
        """They are the units' parts in the moments, for each treatment and way of grouping."""
        return [[way.totals(self._columns, d) for way in self._ways] for d in self._held_out[1:]]

    @cached_property
    def _noise(self) -> list[float]:
        return [max(np.vdot(p, p) for p in parts) / len(self._columns) for parts in self._parts]

    def _chunks(self) -> list[slice]:
        step = max(CHUNK_CELLS // len(self._columns), 256)
        return [slice(start, start + step) for start in range(0, self._n, step)]

    def _shrinkage(self, moments: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """Give the share of least squares that all keep, and the garrote's cut, for each column."""
        threshold = critical_value(len(moments)) ** 2 * noise
        squares = np.maximum(moments * moments, TINY)
        ordinary = np.minimum(squares, threshold).sum(axis=0)
        share = 1 - (self.rank - FEW_INSTRUMENTS) * noise / ordinary
        return share.clip(_LEAST_SHARE, 1), threshold / np.maximum(squares, threshold)

    def _weights(self, moments: np.ndarray, noise: float) -> np.ndarray:
        """Shrink many instruments' weights as James and Stein do, sparing those that stand out."""
        if self.rank <= FEW_INSTRUMENTS:
            return moments
        share, cut = self._shrinkage(moments, noise)
        return moments * (1 - (1 - share) * cut)

    @property
    def _left_out(self) -> float:
        """With p treatments and K instruments, a unit keeps p/K of its own part: all of it in the
        IV estimate with as many of each."""
        return 1 - len(self._moments) / self.rank

    @property
    def coefficients(self) -> np.ndarray:
        """They give the combinations that all rows choose, on the instruments as they came."""
        return np.array(list(map(self._weights, self._moments, self._noise))) @ self._whitening

    def index(self) -> np.ndarray:
        """Give each row's value of the combinations that the other units choose."""
        index = np.empty((len(self._moments), self._n))
        for (j, moments), span in product(enumerate(self._moments), self._chunks()):
            own = sum(
                way.sign * part[:, span if way.codes is None else way.codes[span]]
                for way, part in zip(self._ways, self._parts[j], strict=True)
            )
            others = moments[:, None] - self._left_out * self._inflation * own
            weights = self._weights(others, self._noise[j])
            index[j, span] = np.einsum("kn,kn->n", weights, self._columns[:, span])
        return index

    def own_shares(self) -> list[float]:
        """Give, for each way of clustering, the largest share of a treatment's fit that no other
        cluster informs."""
        fits = self._moments @ self.orthonormal.T @ self.orthonormal @ self._columns

        def share(way: Grouping, fit: np.ndarray) -> float:
            return np.sum(way.totals(self._columns, fit) ** 2) / np.sum((self._columns @ fit) ** 2)

        ways = [way for way in self._ways[:2] if way.codes is not None]
        return [max(share(way, fit) for fit in fits) for way in ways]

    @cached_property
    def _every_part(self) -> list[tuple[np.ndarray, ...]]:
        """They are the units' parts of the outcome and each treatment, for each way of grouping."""
        outcome = (way.totals(self._columns, self._held_out[0]) for way in self._ways)
        return list(zip(outcome, *self._parts, strict=True))

    @cached_property
    def products(self) -> np.ndarray:
        """They sum the products of each unit's own parts, over (variable, variable, K, K)."""
        products = np.zeros((len(self._held_out),) * 2 + (len(self._columns),) * 2)
        for a, b in combinations_with_replacement(range(len(products)), 2):
            for way, parts in zip(self._ways, self._every_part, strict=True):
                products[a, b] += way.sign * (parts[a] @ parts[b].T)
            products[b, a] = products[a, b].T
        return products

    def _pairs(self) -> np.ndarray:
        """Sum over pairs of units, over (index, variable, index, variable).

        With d and e for a unit's moments of a treatment and of any variable, and J for the weights'
        slope in the moments, one unit's e′Jd on another is multiplied by the other's on it.
        """
        shrinkage = map(self._shrinkage, self._moments, self._noise)
        slopes = [np.where(cut < 1, 1 + (1 - share) * cut, share) for share, cut in shrinkage]
        crossed = np.einsum("ja,ejab->jeab", slopes, self.products[:, 1:])
        pairs = np.einsum("jfab,leba->jelf", crossed, crossed)
        for way, parts in zip(self._ways, self._every_part, strict=True):
            treatments = zip(slopes, parts[1:], strict=True)
            own = np.array([np.einsum("k,kg,kg->g", *d, e) for d in treatments for e in parts])
            pairs -= way.sign * (own @ own.T).reshape(pairs.shape)
        return pairs

    def dependence(self) -> np.ndarray:
        """Give a root L of what the covariance of Σ index·variable gains, as LL′. It is over
        (index, the outcome and each treatment, columns). The treatments' lie in the first columns.

        Unit g's treatment enters unit h's index, and h's enters g's, so their scores covary.
        The sum over all such pairs is that of Chao, Swanson, Hausman, Newey and Woutersen (2012).
        """
        count, treatments = len(self._moments), self._held_out[1:]
        # Negative parts are dropped in coordinates where the treatments are uncorrelated.
        mix = np.transpose(np.linalg.qr(treatments.T, mode="r"))
        mix = np.kron(mix, block_diag(1, mix))
        pairs = self._left_out * self._pairs().reshape(mix.shape)
        pairs = np.linalg.solve(mix, np.linalg.solve(mix, pairs).T)
        size = np.sqrt(np.abs(pairs.diagonal()).reshape(count, -1).mean(axis=0).clip(TINY))
        size = np.tile(size, count)
        roots, vectors = np.linalg.eigh(pairs / size / size[:, None])
        root = (size[:, None] * vectors * np.sqrt(np.maximum(roots, 0))).reshape(
            count, count + 1, -1
        )
        # The treatments' symmetric root is unique, and so is alike for every outcome.
        left, _, right = np.linalg.svd(root[:, 1:].reshape(count**2, -1))
        root = root @ right.T @ block_diag(left.T, np.eye(count))
        return (mix @ root.reshape(mix.shape)).reshape(root.shape)
