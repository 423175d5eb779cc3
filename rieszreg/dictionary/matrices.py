"""Operations on matrices of columns by rows, which may be dense or sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from rieszreg.limits import CHUNK_CELLS

Matrix: TypeAlias = Any  # an ndarray, or a sparse CSC array where a factor has many levels


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def times(matrix: Matrix, per_row: np.ndarray) -> Matrix:
    """Multiply each observation by its own number."""
    if isinstance(matrix, np.ndarray):
        return matrix * per_row
    matrix = matrix.tocsc()
    per_entry = np.repeat(np.broadcast_to(per_row, matrix.shape[1]), np.diff(matrix.indptr))
    data = matrix.data * per_entry
    return sparse.csc_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def stack(parts: Sequence[Matrix]) -> Matrix:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    if all(getattr(part, "format", None) == "csc" for part in parts):
        return sparse.vstack(parts, format="csc")  # no transposes, which are slow on many rows
    return sparse.vstack([sparse.csr_array(part) for part in parts], format="csr").tocsc()


def observations(matrix: Matrix, positions: np.ndarray) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix.take(positions, axis=1)
    return matrix[:, positions]


def in_batches(columns: Any, n: int) -> list[Any]:
    """Cut a list of columns of n rows into parts that stay in the processor's cache."""
    step = max(CHUNK_CELLS // n, 1)
    return [columns[start : start + step] for start in range(0, len(columns), step)]


def one_hot(codes: np.ndarray, size: int) -> sparse.csc_array:
    n = len(codes)
    return sparse.csc_array((np.ones(n), codes, np.arange(n + 1)), shape=(size, n))


def centred(matrix: Matrix) -> np.ndarray:
    """Subtract each column's mean. The result is dense."""
    values = dense(matrix)
    return values - values.mean(axis=1, keepdims=True)


def lengths(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", values, values))


def directions(values: np.ndarray) -> np.ndarray:
    """Centre each column and scale it to length one. A constant column becomes zero."""
    values = centred(values)
    size = lengths(values)[:, None]
    return values / np.where(size > 0, size, np.inf)
