"""Ridge fits on one arm's rows, for any number of outcomes and of populations to stand in for."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh

from rieszreg.limits import ROUNDING

_PENALTIES = np.geomspace(1e4, 1e-2, 7)  # in rows, on columns of unit variance
_CAUTION = 1.4  # plain generalized cross-validation overfits small samples


class Ridge:
    """It holds G for all the rows and for each fold, so that one more fit costs a product.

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
        return int(
            np.where(freedom > 0, error / np.maximum(freedom, ROUNDING) ** 2, np.inf).argmin()
        )
