"""Linear algebra on blocks of a Gram matrix that may be singular.

Blocks are scaled to a unit diagonal, so no tolerance depends on the units of a column.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dposv, dpotrf, dpotrs, dpstrf, dtrtrs

from rieszreg.limits import ROUNDING

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# The relative error in G and M, which are differences of sums. The high powers of a control leave
# true pivots and gradients that ROUNDING would take for zero.
NOISE = 1e-12
FEW_COLUMNS = 400  # up to here, it costs less to work on all of G than to read it bit by bit


class Symmetric(Protocol):
    """All that a solver reads of G. An array will do, and so will rows formed on demand."""

    def diagonal(self) -> Floats: ...

    def __getitem__(self, rows: Indices, /) -> Floats: ...


@dataclass(frozen=True)
class LazyGram:
    """A large G, of which a lasso reads only a few rows. Each is formed once, on demand."""

    diagonals: Floats  # of all the matrices whose rows are formed together
    form: Callable[[Indices], Floats]  # gives an array over (those matrices, rows, columns)
    formed: Floats
    place: Indices  # of each row in `formed`, or −1
    own: int  # which of the matrices this is

    @classmethod
    def together(cls, diagonals: Floats, form: Callable[[Indices], Floats]) -> list[LazyGram]:
        count, size = diagonals.shape
        # Memory is taken only as the array fills.
        formed, place = np.empty((count, size, size)), np.full(size, -1)
        return [cls(diagonals, form, formed, place, own) for own in range(count)]

    @classmethod
    def of(cls, columns: Floats) -> LazyGram:
        """Stand for the mean products of some columns, which are over (columns, rows)."""
        n = columns.shape[1]
        diagonal = np.vecdot(columns, columns) / n
        return cls.together(diagonal[None], lambda rows: columns[rows] @ columns.T / n)[0]

    def diagonal(self) -> Floats:
        return self.diagonals[self.own]

    def __getitem__(self, rows: Indices) -> Floats:
        missing = rows[self.place[rows] < 0]
        if len(missing):
            missing, first = np.unique(missing), self.place.max() + 1
            self.formed[:, first : first + len(missing)] = self.form(missing)
            self.place[missing] = first + np.arange(len(missing))
        return self.formed[self.own].take(self.place[rows], axis=0)


class Unbounded(Exception):
    """The lasso has no minimum, and so the Dantzig program has no feasible point.

    The proof is `direction`: a vector v with Gv ≈ 0 and M·v > Σ bounds_j |v_j|. Its nonzero
    entries mark one collinear set of columns.
    """

    def __init__(self, direction: Floats) -> None:
        super().__init__(direction)
        self.direction = direction

    def __str__(self) -> str:
        columns = np.flatnonzero(self.direction).tolist()
        return f"M is not collinear in the way that columns {columns} of G are."


def rank_tolerance(count: int) -> float:
    """The largest pivot that counts as zero. It gathers noise from each of `count` columns."""
    return NOISE * (count + 10)


class Gram:
    """G and M in the caller's units, and what it takes to put them on a unit diagonal."""

    def __init__(self, G: Symmetric, M: Floats) -> None:
        # G is symmetric, so read it along whichever axis is contiguous.
        self.G = G.T if isinstance(G, np.ndarray) and G.flags.f_contiguous else G
        self.M = np.asarray(M, dtype=float)
        diagonal = G.diagonal()
        is_zero = diagonal <= 0
        self.zero_columns = is_zero.nonzero()[0]
        self.inverse_scale = np.where(is_zero, 1.0, diagonal) ** -0.5
        self.unit_M = self.M * self.inverse_scale

    def unit_bounds(self, bounds: Floats) -> Floats:
        """Put the bounds on the unit scale, with zero columns excluded."""
        scaled = bounds * self.inverse_scale
        for j in self.zero_columns:
            if abs(self.unit_M[j]) > scaled[j]:
                direction = np.zeros_like(self.M)
                direction[j] = np.sign(self.M[j])
                raise Unbounded(direction)
            scaled[j] = np.inf
        return scaled

    def unit_entries(self, rows: Indices, columns: Indices) -> Floats:
        entries = self.G[rows].take(columns, axis=1)
        entries *= self.inverse_scale[columns]
        entries *= self.inverse_scale[rows, None]
        return entries

    def times(self, columns: Indices, values: Floats) -> Floats:
        """Compute Gt on the unit scale, for the t that holds `values` on `columns`."""
        return (values * self.inverse_scale[columns]) @ self.G[columns] * self.inverse_scale

    def size(self, bounds: Floats) -> float:
        """Give the largest entry of M in play, against which slopes are judged."""
        return np.abs(self.unit_M[bounds < np.inf]).max(initial=0.0)

    def check_bounded(self, columns: Indices, null: Floats, bounds: Floats) -> None:
        """Raise `Unbounded` if the objective falls for ever along a column of `null`."""
        ray = self._ray(columns, null, bounds)
        if ray is None:
            return
        # Rounding smears a null vector over every column. Find the fewest that still prove it.
        vector, residual = ray
        for cutoff in (1e-3, 1e-5, 1e-7, 1e-9):
            few = columns[np.abs(vector) > cutoff]
            ray = self._ray(few, Factorization(self, few).null, bounds)
            if ray is not None and ray[1] <= 100 * max(residual, NOISE):
                columns, vector = few, ray[0]
                break
        direction = np.zeros_like(self.M)
        direction[columns] = vector * self.inverse_scale[columns]
        raise Unbounded(direction)

    def _ray(self, columns: Indices, null: Floats, bounds: Floats) -> tuple[Floats, float] | None:
        """A null vector v of endless descent, with largest entry 1, and the size of Gv."""
        if not null.size:
            return None
        pull, lengths, size = self.unit_M[columns] @ null, np.abs(null), self.size(bounds)
        slopes, largest = np.abs(pull) - bounds[columns] @ lengths, lengths.max(axis=0)
        # Columns that differ by ε leave ε² in G but ε in M, which is no sign of trouble. So a slope
        # must be well above the root of its curvature, and above that of zero.
        falling = (slopes > ROUNDING**0.5 * size * largest).nonzero()[0]
        if not falling.size:
            return None
        vectors = null[:, falling]
        curvatures = (vectors * (self.unit_entries(columns, columns) @ vectors)).sum(axis=0)
        falling = falling[slopes[falling] > 10 * size * np.abs(curvatures) ** 0.5]
        if not falling.size:
            return None
        # Dividing by the whole length favours a short list of columns to blame.
        best = falling[(slopes[falling] / lengths[:, falling].sum(axis=0)).argmax()]
        vector = null[:, best] * np.sign(pull[best]) / largest[best]
        return vector, np.abs(self.times(columns, vector)).max()


class Factorization:
    """A factorization of G on some columns, on the unit scale.

    `null` spans its null space: each vector writes one redundant column in terms of the rest.
    `within` is the factorization of a set that holds all these columns, if one is at hand.
    """

    def __init__(
        self, gram: Gram, columns: Indices, ridge: float = 0.0, within: Factorization | None = None
    ) -> None:
        self.columns, self.ridge = columns, ridge
        self.rows = gram.G[columns]
        self.inverse_scale = gram.inverse_scale[columns]
        self.null = np.empty((len(columns), 0))
        self._independent: Indices | None = None
        if len(columns):
            self._factor, failed = dpotrf(self._matrix(), lower=1, clean=0, overwrite_a=1)
            # Dropping columns cannot lower the least eigenvalue.
            is_safe = within is not None and within._independent is None
            if failed or (not is_safe and self._is_nearly_singular()):
                self._factor_with_pivoting()

    def _is_nearly_singular(self) -> bool:
        # Unpivoted pivots can all look sound, but a null direction blows up a generic solve.
        probe = dpotrs(self._factor, np.cos(self.columns), lower=1)[0]
        return probe.dot(probe) > 1 / NOISE

    def _matrix(self) -> Floats:
        matrix = self.rows.take(self.columns, axis=1)
        matrix *= self.inverse_scale
        matrix *= self.inverse_scale[:, None]
        if self.ridge:
            matrix[np.diag_indices_from(matrix)] += self.ridge
        return matrix.T  # LAPACK's order, which saves a copy

    def _factor_with_pivoting(self) -> None:
        count = len(self.columns)
        tolerance = rank_tolerance(count)
        factor, order, rank, _ = dpstrf(self._matrix(), tol=tolerance, lower=1, overwrite_a=1)
        self._independent, redundant = order[:rank] - 1, order[rank:] - 1
        self._factor = np.asfortranarray(factor[:rank, :rank])
        if rank < count:
            weights, _ = dtrtrs(self._factor, factor[rank:, :rank].T, lower=1, trans=1)
            self.null = np.zeros((count, count - rank), order="F")
            self.null[self._independent] = -weights
            self.null[redundant, np.arange(count - rank)] = 1.0
            self._null_inverse = dposv(self.null.T @ self.null, self.null.T)[1]

    def onto_range(self, vector: Floats) -> Floats:
        """Remove the part of a vector that lies in the null space."""
        if not self.null.size:
            return vector
        return vector - self.null @ (self._null_inverse @ vector)

    def solve(self, right: Floats) -> Floats:
        """Find the shortest t that minimizes |Gt − right| on these columns."""
        if not right.size:
            return right
        if self._independent is None:
            return dpotrs(self._factor, right, lower=1)[0]
        solution = np.zeros_like(right)
        reachable = self.onto_range(right)[self._independent]
        solution[self._independent] = dpotrs(self._factor, reachable, lower=1)[0]
        return self.onto_range(solution)


def pseudo_inverse(gram: np.ndarray, tolerance: float = ROUNDING) -> np.ndarray:
    """Rank is judged on a unit diagonal, so that it does not depend on the columns' units."""
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    unit = np.linalg.pinv(gram / size / size[:, None], tolerance, hermitian=True)
    return unit / size / size[:, None]
