"""Estimates with each row's influence on them, and their covariance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.dictionary.matrices import Matrix, dense, one_hot

_CHUNK_CELLS = 1 << 19
_MANY_ROWS = 50_000
_PLENTY_OF_DF = 300
_OUTLIER = 4.0  # in root mean squares


@dataclass(frozen=True)
class Sampling:
    """How the rows were drawn. Weights have mean one."""

    n: int
    weights: np.ndarray | None = None
    clusters: tuple[np.ndarray, ...] = ()

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else values * self.weights

    @property
    def cluster_counts(self) -> list[int]:
        return [int(cluster.max()) + 1 for cluster in self.clusters]

    @property
    def df(self) -> float:
        return min(self.cluster_counts) - 1.0 if self.clusters else np.inf


@dataclass(frozen=True)
class Estimates:
    """k estimates. Their influence, k × n, is a sum of mix @ part, and is never built whole.

    An influence is on the scale of a sum: a variance is the sum of its squares.
    """

    by_repeat: np.ndarray  # over (repeats, k)
    parts: Sequence[tuple[np.ndarray | None, Matrix]]  # (mix, part); no mix is the identity
    outside: dict[int, np.ndarray] = field(default_factory=dict)  # k × rows of another sample
    support: np.ndarray | None = None  # how many rows each estimate rests on, if not all
    # Where each line of the first part begins, if all are runs of one ordering of the rows.
    starts: np.ndarray | None = None

    @property
    def values(self) -> np.ndarray:
        return self.by_repeat.mean(axis=0)

    def influence(self, rows: slice) -> np.ndarray:
        return self._mixed(dense(part[:, rows]) for _, part in self.parts)

    def cluster_totals(self, membership: Matrix) -> np.ndarray:
        return self._mixed(dense(part @ membership) for _, part in self.parts)

    def _mixed(self, matrices: Iterator[np.ndarray]) -> np.ndarray:
        mixes = (mix for mix, _ in self.parts)
        first, *rest = (
            m if mix is None else mix @ m for mix, m in zip(mixes, matrices, strict=True)
        )
        return sum(rest, first)


def sparse_rows(rows: Sequence[np.ndarray], values: Sequence[np.ndarray], n: int) -> Matrix:
    """A matrix with values[j] at the positions rows[j] of its j-th line."""
    ends = np.cumsum([0, *map(len, rows)])
    entries = (np.concatenate(values), np.concatenate(rows), ends)
    return sparse.csr_array(entries, shape=(len(rows), n))


@dataclass(frozen=True)
class Spread:
    covariance: np.ndarray
    effective_df: np.ndarray  # 2(Σa²)²/Σa⁴: small where a few rows or clusters hold the variance


def _chunks(groups: Sequence[Estimates], n: int) -> Iterator[np.ndarray]:
    by_row = [
        Estimates(g.by_repeat, [(m, p.tocsc() if sparse.issparse(p) else p) for m, p in g.parts])
        for g in groups
    ]
    size = max(_CHUNK_CELLS // sum(g.by_repeat.shape[1] for g in groups), 1024)
    for start in range(0, n, size):
        yield np.concatenate([group.influence(slice(start, start + size)) for group in by_row])


def _effective_df(squares: Iterable[np.ndarray]) -> np.ndarray:
    second, fourth = np.sum([[s.sum(axis=1), np.einsum("ij,ij->i", s, s)] for s in squares], axis=0)
    return np.maximum(2 * second**2 / np.where(fourth > 0, fourth, 1.0), 2.0)


def _moments(chunks: Callable[[], Iterable[np.ndarray]], units: int, support: np.ndarray) -> Spread:
    covariance = np.zeros((len(support), len(support)))
    fourth = np.zeros(len(support))
    for chunk in chunks():
        covariance += chunk @ chunk.T
        squares = chunk * chunk
        fourth += np.einsum("ij,ij->i", squares, squares)
    variance = np.diag(covariance)
    df = 2 * variance**2 / np.where(fourth > 0, fourth, 1.0)
    if df.min() < _PLENTY_OF_DF:
        # An outlier inflates the standard error along with the estimate, so it needs no heavier
        # tails as well. Capping it leaves the count of rows that the design rests on.
        ceiling = _OUTLIER**2 * (variance / np.maximum(support, 1))[:, None]
        df = _effective_df(np.minimum(chunk * chunk, ceiling) for chunk in chunks())
    return Spread(covariance * units / max(units - 1, 1), df)


def _from_windows(part: Matrix, starts: np.ndarray) -> Spread:
    """`_moments` for a curve on many rows: two windows covary only where they overlap."""
    lines = np.split(part.data, part.indptr[1:-1])
    stops, n = starts + np.diff(part.indptr), part.shape[1]
    low, high = np.maximum.outer(starts, starts), np.minimum.outer(stops, stops)
    covariance = np.zeros(low.shape)
    for i, j in np.argwhere(np.tril(low < high)):
        a, b = (lines[k][low[i, j] - starts[k] : high[i, j] - starts[k]] for k in (i, j))
        covariance[i, j] = covariance[j, i] = a @ b
    df = np.hstack([_effective_df([line[None] ** 2]) for line in lines])
    return Spread(covariance * n / (n - 1), df)


def _clustered(groups: Sequence[Estimates], cluster: np.ndarray) -> Spread:
    count = int(cluster.max()) + 1
    membership = one_hot(cluster, count).T
    totals = np.concatenate([group.cluster_totals(membership) for group in groups])
    return _moments(lambda: [totals], count, np.count_nonzero(totals, axis=1))


def _from_sampling(groups: Sequence[Estimates], sampling: Sampling) -> Spread:
    if not sampling.clusters:
        n, (curve, *others) = sampling.n, groups
        if n > _MANY_ROWS and not others and curve.starts is not None and len(curve.parts) == 1:
            spread = _from_windows(curve.parts[0][1], curve.starts)
            if spread.effective_df.min() >= _PLENTY_OF_DF:
                return spread
        support = [np.full(len(g.values), n) if g.support is None else g.support for g in groups]
        return _moments(lambda: _chunks(groups, n), n, np.concatenate(support))
    ways = [_clustered(groups, cluster) for cluster in sampling.clusters]
    if len(ways) == 1:
        return ways[0]
    first, second = sampling.clusters
    both = _clustered(groups, pd.factorize(first * (second.max() + 1) + second)[0])
    covariance = ways[0].covariance + ways[1].covariance - both.covariance
    size = np.sqrt(np.diag(both.covariance))
    size = np.where(size > 0, size, 1.0)
    roots, vectors = np.linalg.eigh(covariance / size / size[:, None])
    if roots.min() < -1e-10:
        # The two-way sum need not be positive. No variance is let fall below a one-way one.
        covariance = (vectors * np.maximum(roots, 0)) @ vectors.T * size * size[:, None]
        floor = np.maximum(np.diag(ways[0].covariance), np.diag(ways[1].covariance))
        covariance += np.diag(np.maximum(floor - np.diag(covariance), 0))
    return Spread(covariance, np.minimum(ways[0].effective_df, ways[1].effective_df))


def joint_spread(groups: Sequence[Estimates], sampling: Sampling) -> Spread:
    """The noise of the data, of any other samples, and of the choice of split."""
    spread = _from_sampling(groups, sampling)
    covariance = spread.covariance
    sizes = {key: part.shape[1] for group in groups for key, part in group.outside.items()}
    for key, size in sizes.items():
        parts = [g.outside.get(key, np.zeros((g.by_repeat.shape[1], size))) for g in groups]
        influence = np.concatenate(parts)
        covariance = covariance + influence @ influence.T * size / (size - 1)
    by_repeat = np.hstack([group.by_repeat for group in groups])
    deviations = by_repeat - by_repeat.mean(axis=0)
    return Spread(covariance + deviations.T @ deviations / len(by_repeat), spread.effective_df)
