"""Estimates with each row's influence on them, and their covariance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from scipy import sparse

from rieszreg.dictionary.matrices import Matrix, dense, one_hot
from rieszreg.limits import CHUNK_CELLS, MANY_ROWS, PLENTY_OF_DF, ROUNDING, TINY

_SPARSE_COST = 1000  # of a term in a sparse product, beside one in a dense product
_OUTLIER = 4.0  # in root mean squares

Way = int | None  # a way of clustering, or None where each row is a unit
Centring = Callable[[slice, np.ndarray], np.ndarray]  # of the influence of a span of units


@dataclass(frozen=True)
class Correction:
    """What one estimate's plain covariance lacks in a small effective sample."""

    # Under each way: sorted units, and the jackknife's factor for each.
    factors: dict[Way, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    df: float = np.inf
    shift: float = 0.0  # of the centre of tests and intervals, by pseudo-events
    variance: float = 0.0  # that the pseudo-events add
    bias: float = 0.0  # the largest that tests and intervals must allow for
    df_is_final: bool = False  # the rows hold too little of the noise to lower `df`


@dataclass(frozen=True)
class Estimates:
    """k estimates. Their influence, k × n, is a sum of mix @ part, and is never built whole.

    An influence is on the scale of a sum: a variance is the sum of its squares.
    """

    by_repeat: np.ndarray  # over (repeats, k)
    parts: Sequence[tuple[np.ndarray | None, Matrix]]  # (mix, part); no mix is the identity
    outside: dict[int, np.ndarray] = field(default_factory=dict)  # k × rows of another sample
    support: np.ndarray | None = None  # how many rows each estimate rests on, if not all
    # Where each line of the first part begins as a run in one ordering of the rows, or else -1.
    starts: np.ndarray | None = None
    corrections: Sequence[Correction] = ()  # one for each estimate, or none
    extra_variance: np.ndarray | float = 0.0  # of each estimate, which no row carries

    @property
    def values(self) -> np.ndarray:
        return self.by_repeat.mean(axis=0)

    def influence(self, rows: slice) -> np.ndarray:
        """Give the influence of some rows, over (k, rows)."""
        taken = [(mix, dense(part[:, rows])) for mix, part in self.parts]
        first, *rest = (part if mix is None else mix @ part for mix, part in taken)
        return sum(rest, first)

    def line(self, j: int) -> np.ndarray:
        """Give the influence of every row on the j-th estimate."""
        lines = (dense(part[[j]])[0] if mix is None else mix[j] @ part for mix, part in self.parts)
        return np.sum(list(lines), axis=0)

    def compact(self) -> Estimates:
        """Store as sparse any part that is mostly zeros, as that of one event time is."""
        parts = list(self.parts)
        for i, (mix, part) in enumerate(parts):
            if not sparse.issparse(part) and 4 * np.count_nonzero(part) < part.size:
                parts[i] = mix, sparse.csr_array(part)
        return replace(self, parts=parts)

    @property
    def is_sparse(self) -> bool:
        (mix, part), *others = self.parts
        return mix is None and not others and sparse.issparse(part)


def bessel(count: Any) -> Any:
    """Give G / (G − 1), by which the squares of G units about their own mean fall short."""
    return count / np.where(count > 1, count - 1, 1)


def sparse_rows(rows: Sequence[np.ndarray], values: Sequence[np.ndarray], n: int) -> Matrix:
    """Give a matrix with values[j] at the positions rows[j] of its j-th line."""
    ends = np.cumsum([0, *map(len, rows)])
    entries = (np.concatenate(values), np.concatenate(rows), ends)
    return sparse.csr_array(entries, shape=(len(rows), n))


@dataclass(frozen=True)
class Spread:
    covariance: np.ndarray
    effective_df: np.ndarray  # 2(Σa²)²/Σa⁴: small where a few rows or clusters hold the variance
    concentration: np.ndarray  # Σa⁴/(Σa²)², the sum of their squared shares of the variance


def corrections_of(groups: Sequence[Estimates]) -> list[Correction]:
    return [c for group in groups for c in group.corrections or [Correction()] * len(group.values)]


def _joined(groups: Sequence[Estimates]) -> list[Estimates]:
    """Join the influence of neighbouring sparse groups, since each use of one reads every row."""
    joined = []
    for is_sparse, neighbours in groupby(groups, lambda group: group.is_sparse):
        run = list(neighbours)
        parts = [group.parts[0][1] for group in run]
        # Curves hold each row many times over, so a copy would cost more than it saves.
        if is_sparse and len(run) > 1 and all(part.nnz <= part.shape[1] for part in parts):
            part = sparse.vstack([sparse.csr_array(each) for each in parts], format="csr")
            run = [Estimates(np.hstack([g.by_repeat for g in run]), [(None, part)])]
        joined += run
    return joined


def influence_chunks(groups: Sequence[Estimates], n: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield spans of the n rows, each with its influence over (every estimate, rows)."""
    by_row = [
        Estimates(g.by_repeat, [(m, p.tocsc() if sparse.issparse(p) else p) for m, p in g.parts])
        for g in _joined(groups)
    ]
    size = max(CHUNK_CELLS // sum(g.by_repeat.shape[1] for g in groups), 1024)
    for start in range(0, n, size):
        span = slice(start, start + size)
        yield span, np.concatenate([group.influence(span) for group in by_row])


def _chunks(
    groups: Sequence[Estimates], added: Matrix, centred: Centring | None = None
) -> Iterator[Matrix]:
    """Yield the corrected influence of some units at a time, or of all if it is sparse enough."""
    k, units = added.shape
    if len(groups) == 1 and groups[0].is_sparse and centred is None:
        part = sparse.csr_array(groups[0].parts[0][1])
        uses = np.bincount(part.indices).astype(float)
        if _SPARSE_COST * (uses @ (uses - 1)) < k * k * units:
            yield part + part * added if added.nnz else part
            return
    factors = added.tocsc() if added.nnz else None
    for span, chunk in influence_chunks(groups, units):
        chunk = chunk if centred is None else centred(span, chunk)
        yield chunk if factors is None else chunk + chunk * dense(factors[:, span])


def _powers(chunk: Matrix, ceiling: np.ndarray | None = None) -> np.ndarray:
    """Give each line's Σa² and Σa⁴, with every a² capped at the line's ceiling."""
    if sparse.issparse(chunk):
        lines = np.split(chunk.data[None], chunk.indptr[1:-1], axis=1)
        ceilings = [None] * len(lines) if ceiling is None else list(ceiling[:, None])
        return np.hstack([_powers(line, top) for line, top in zip(lines, ceilings, strict=True)])
    squares = chunk * chunk
    if ceiling is not None:
        np.minimum(squares, ceiling[:, None], out=squares)
    return np.array([squares.sum(axis=1), np.einsum("ij,ij->i", squares, squares)])


def _effective_df(powers: np.ndarray) -> np.ndarray:
    second, fourth = powers
    return 2 * second**2 / np.where(fourth > 0, fourth, 1.0)


def _window_products(part: Matrix, starts: np.ndarray) -> np.ndarray:
    """Give `part @ part.T` for a curve, whose windows covary only where they overlap."""
    lines = np.split(part.data, part.indptr[1:-1])
    stops = np.where(starts < 0, starts, starts + np.diff(part.indptr))
    low, high = np.maximum.outer(starts, starts), np.minimum.outer(stops, stops)
    covariance = np.zeros(low.shape)
    for i, j in np.argwhere(np.tril(low < high)):
        a, b = (lines[k][low[i, j] - starts[k] : high[i, j] - starts[k]] for k in (i, j))
        covariance[i, j] = covariance[j, i] = a @ b
    for i in np.flatnonzero(starts < 0):
        covariance[i] = covariance[:, i] = part @ dense(part[[i]])[0]
    return covariance


def _summed(groups: Sequence[Estimates], codes: np.ndarray) -> list[Estimates]:
    """Add up the influence of the rows that share a code."""
    membership, joined = one_hot(codes, int(codes.max()) + 1).T, _joined(groups)
    totals: dict[int, Matrix] = {}  # many estimates may share a part
    for key, part in {id(part): part for group in joined for _, part in group.parts}.items():
        if sparse.issparse(part):
            totals[key] = part @ membership
        else:
            totals[key] = np.array([np.bincount(codes, line) for line in part])
    return [Estimates(g.by_repeat, [(mix, totals[id(p)]) for mix, p in g.parts]) for g in joined]


def totals_by(groups: Sequence[Estimates], codes: np.ndarray) -> np.ndarray:
    """Give that sum over (every estimate, codes)."""
    first, *rest = (group.influence(slice(None)) for group in _summed(groups, codes))
    return np.vstack([first, *rest]) if rest else first


def _added_factors(groups: Sequence[Estimates], way: Way, units: int) -> Matrix:
    """Give the jackknife's factors less one, over (estimates, units). They replace `bessel`."""
    own = [each.factors.get(way, (np.arange(0), np.ones(0))) for each in corrections_of(groups)]
    root = np.sqrt(bessel(units))
    return sparse_rows([where for where, _ in own], [factor / root - 1 for _, factor in own], units)


def spread_over(
    groups: Sequence[Estimates], codes: np.ndarray | None, way: Way, centred: Centring | None = None
) -> Spread:
    """Give the spread of the estimates if units are independent. Without codes, they are rows."""
    by_unit = _joined(groups) if codes is None else _summed(groups, codes)
    first = by_unit[0]
    part = first.parts[0][1]
    added = _added_factors(groups, way, part.shape[1])
    k, units = added.shape
    is_plain = len(by_unit) == 1 and first.is_sparse and not (added.nnz or centred)
    starts = first.starts if is_plain and units > MANY_ROWS else None

    def chunks() -> Iterable[Matrix]:
        return _chunks(by_unit, added, centred) if starts is None else [part]

    def capped(ceiling: np.ndarray) -> np.ndarray:
        return np.sum([_powers(chunk, ceiling) for chunk in chunks()], axis=0)

    covariance, powers = np.zeros((k, k)), np.zeros((2, k))
    for chunk in chunks():
        covariance += dense(chunk @ chunk.T) if starts is None else _window_products(chunk, starts)
        powers += _powers(chunk)

    df = _effective_df(powers)
    concentration = 2 / np.where(df > 0, df, np.inf)
    if df.min() < PLENTY_OF_DF:
        if codes is None:
            each = [g.support if g.support is not None else [units] * len(g.values) for g in groups]
            support = np.concatenate(each)
        else:  # a unit counts if its influence is more than rounding error
            least = np.maximum(ROUNDING**2 * powers[0], TINY)
            support = np.round(capped(least)[0] / least)
        # An outlier inflates the standard error along with the estimate, so it needs no heavier
        # tails as well. Capping it leaves the count of rows that the design rests on.
        df = _effective_df(capped(_OUTLIER**2 * powers[0] / np.maximum(support, 1))).clip(2)
    return Spread(covariance * bessel(units), df, concentration)
