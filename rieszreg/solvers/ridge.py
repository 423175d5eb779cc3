"""Ridge on a Gram matrix, and lava: ridge plus a lasso (Chernozhukov, Hansen and Liao, 2017)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs

from rieszreg.limits import ROUNDING, STORED_ERROR
from rieszreg.solvers.gram import Floats, Indices, Symmetric
from rieszreg.solvers.lasso import WorkingLasso

_JITTERS = np.geomspace(ROUNDING, STORED_ERROR, 4)  # as shares of G's diagonal
_PENALTIES = np.geomspace(1e4, 1e-2, 7)  # in rows, on columns of unit variance
_CAUTION = 1.4  # plain generalized cross-validation overfits small samples


class RidgeProgram:
    """Minimize t′Gt − 2M′t + Σ penalties_j t_j², for any M, with t zero outside some columns.

    `block` is G on those `columns`. An infinite penalty excludes a column.
    """

    def __init__(self, block: Floats, columns: Indices, penalties: Floats) -> None:
        diagonal = block.diagonal()
        unused = (penalties[columns] == np.inf) | (diagonal <= 0)
        self._columns, self._used = columns, ~unused
        for jitter in _JITTERS:  # for collinear columns
            own = block.copy()
            own[unused], own[:, unused] = 0.0, 0.0
            np.fill_diagonal(own, np.where(unused, 1, (1 + jitter) * diagonal + penalties[columns]))
            self._factor, failed = dpotrf(own.T, lower=1, clean=0, overwrite_a=1)
            if not failed:
                return
        raise np.linalg.LinAlgError("The Gram matrix is not positive semi-definite.")

    def solve(self, M: Floats) -> Floats:
        t = np.zeros(len(M))
        if len(self._columns):
            t[self._columns] = dpotrs(self._factor, M[self._columns] * self._used, lower=1)[0]
        return t

    def with_lasso(
        self,
        G: Symmetric,
        times: Callable[[Floats], Floats],
        M: Floats,
        bounds: Floats,
        slack: Floats,
    ) -> Floats:
        """Add to t a sparse part s, at the cost 2 Σ bounds_j |s_j| + Σ slack_j s_j².

        That holds each |M − Gt|_j to its bound, or as near to it as the slack makes worthwhile.
        `times` gives Gt, so that only the rows of G for the sparse part are read.
        """

        def net_of_ridge(columns: Indices) -> Floats:
            rows = G[columns]
            left = rows[:, columns] + np.diag(slack[columns])
            if len(self._columns):
                shared = rows[:, self._columns] * self._used
                explained = dtrtrs(self._factor, shared.T, lower=1)[0]
                left -= explained.T @ explained
            return left

        t = self.solve(M)
        gaps = M - times(t)
        lasso = WorkingLasso(net_of_ridge, gaps)  # the ridge part is linear in s
        while not lasso.accepts(gaps, bounds):
            sparse = lasso.solve(bounds)
            used = np.flatnonzero(sparse)
            t = sparse + self.solve(M - sparse[used] @ G[used])
            gaps = M - times(t)
        return t


class Ridge:
    """Ridge fits on one arm's rows, for any number of outcomes and of populations to stand in for.

    It holds G for all the rows and for each fold, so that one more fit costs a product.
    `columns` is over (columns, rows) with the constant first, and `training` over (folds, rows).
    """

    def __init__(
        self, columns: np.ndarray, penalized: np.ndarray, weights: np.ndarray, training: np.ndarray
    ) -> None:
        self.columns, self._weights = columns, weights
        self._training = weights * training
        self._penalty = np.diag(penalized * weights.mean())
        self._count = int(penalized.sum())
        # An unpenalized dummy may have no row here.
        jitter = ROUNDING * weights.sum() * np.eye(len(columns))
        gram = (columns * weights) @ columns.T + jitter
        self._grams = np.array([(columns * own) @ columns.T for own in self._training]) + jitter
        # With V the vectors and μ the roots, (G + λ·penalty)⁻¹ = V diag(1/(1 − μ + λμ)) V′.
        roots, self._vectors = eigh(self._penalty, gram + self._penalty, check_finite=False)
        self._roots = roots.clip(0, 1)
        self._inverses: dict[int, np.ndarray] = {}

    def representer(self, totals: np.ndarray) -> np.ndarray:
        """Give the ρ for which weighting the rows by b′ρ nearly matches these column totals."""
        scaling = 1 + (max(self._count, 1) - 1) * self._roots
        return self._vectors @ (totals @ self._vectors / scaling)

    def regression(self, y: np.ndarray) -> np.ndarray:
        """Give coefficients over (folds, columns), at the penalty that suits this outcome."""
        mean = self._weights @ y / self._weights.sum()
        products = self.columns * (y - mean)
        level = self._level(products @ self._weights, self._weights @ (y - mean) ** 2)
        if level not in self._inverses:
            self._inverses[level] = np.linalg.inv(self._grams + _PENALTIES[level] * self._penalty)
        moments = self._training @ products.T
        coefficients = (self._inverses[level] @ moments[..., None])[..., 0]
        coefficients[:, 0] += mean
        return coefficients

    def _level(self, moments: np.ndarray, total: float) -> int:
        """Choose among the penalties by generalized cross-validation."""
        inverse = 1 / (1 - self._roots + _PENALTIES[:, None] * self._roots)
        shares = (1 - self._roots) * inverse
        error = total - (inverse * (2 - shares)) @ (moments @ self._vectors) ** 2
        freedom = len(self._weights) - _CAUTION * shares.sum(axis=1)
        criterion = np.where(freedom > 0, error / np.maximum(freedom, ROUNDING) ** 2, np.inf)
        return int(criterion.argmin())
