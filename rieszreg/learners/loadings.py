"""Penalty loadings: how noisy each column's moment is. They need rows, so they use the pilot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rieszreg.data.columns import numbers
from rieszreg.dictionary.matrices import Matrix, dense, observations, one_hot, times
from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Nuisance, Regression
from rieszreg.limits import TINY

_PROBE_ROWS = 200
_FEW_VALUES = 15
_MOST_INITIAL = 2


class _Arm(NamedTuple):
    rows: np.ndarray
    static: Matrix
    squares: Matrix


def _arms(pilot: Block) -> Iterator[_Arm]:
    """Part the pilot by arm, where the arms decide the moving columns. Two are not worth it."""
    patterns = pilot.dictionary.patterns
    if patterns is not None and len(patterns) > 2:
        for arm in range(patterns.shape[1]):
            rows = np.flatnonzero(pilot.arms == arm)
            static = observations(pilot.static, rows)
            yield _Arm(rows, static, static * static)


class Loadings:
    """Loadings are over (folds, dictionary). Each fold uses its training rows of the pilot."""

    def __init__(
        self, pilot: Block, training: np.ndarray, clusters: Sequence[np.ndarray], coverage: float
    ) -> None:
        self.pilot, self.dictionary = pilot, pilot.dictionary
        self.clusters, self.coverage = clusters, coverage
        # What any fixed effects add to a nuisance's fits, over (folds, rows).
        self.offsets: Callable[[Nuisance, np.ndarray], np.ndarray] | None = None
        self.count = np.maximum(training.sum(axis=1), 1)[:, None]
        weights = training * (1.0 if pilot.weights is None else pilot.weights)
        self.weights = weights * self.count / np.maximum(weights.sum(axis=1)[:, None], TINY)
        self._arms = list(_arms(pilot))
        self._patterns = self.dictionary.patterns if self._arms else None
        self.sizes = self._weighted_squares(self.weights)

    @cached_property
    def squares(self) -> Matrix:
        return self.pilot.static * self.pilot.static

    def _weighted_squares(self, per_row: np.ndarray) -> np.ndarray:
        """Σ per_row × b² over (folds, dictionary), from an array over (folds, rows)."""
        if self._patterns is None:
            return self._sum_of_squares(self.pilot.moving * np.sqrt(per_row)[:, None])
        sums = np.stack([per_row[:, arm.rows] @ arm.squares.T for arm in self._arms], axis=1)
        return self.dictionary.select(self._patterns**2 @ sums)

    def _sum_of_squares(self, factors: np.ndarray) -> np.ndarray:
        """Σ (factor × static column)² over (folds, dictionary), from (folds, moving, rows)."""
        sums = (factors * factors).reshape(-1, self.pilot.n) @ self.squares.T
        return self.dictionary.select(sums.reshape(*factors.shape[:2], -1))

    def _fitted(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        if self._patterns is None:
            fitted = self.dictionary.values(coefficients, self.pilot.moving, *self.pilot.parts)
        else:
            slopes = self._patterns.T @ self.dictionary.grid(coefficients)
            fitted = np.empty_like(self.weights)
            for arm, own in zip(self._arms, slopes.swapaxes(0, 1), strict=True):
                fitted[:, arm.rows] = own @ arm.static
        return fitted if self.offsets is None else fitted + self.offsets(nuisance, coefficients)

    def _noise(self, nuisance: Nuisance, fitted: np.ndarray) -> np.ndarray:
        """Σ (b × fitted − m(b))² with squared weights, over (folds, dictionary)."""
        if isinstance(nuisance, Regression):
            residuals = fitted - numbers(self.pilot.rows[nuisance.column])
            return self._weighted_squares((self.weights * residuals) ** 2)
        return self._sum_of_squares(self._errors(nuisance, fitted))

    def _errors(self, nuisance: Nuisance, fitted: np.ndarray) -> np.ndarray:
        errors = self.pilot.moving * fitted[:, None] - self.pilot.drive(nuisance)
        errors *= self.weights[:, None]
        return errors

    def absolute(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give the root mean square of b·(b′t) − m(b), as the paper has it."""
        return np.sqrt(self._noise(nuisance, self._fitted(nuisance, coefficients)) / self.count)

    def relative(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Divide the absolute loadings by the size of b, with clusters summed before squaring."""
        fitted = self._fitted(nuisance, coefficients)
        noise = alone = self._noise(nuisance, fitted)
        if self.clusters:
            errors = self._errors(nuisance, fitted)
            for cluster in self.clusters:
                # A pilot holds only a share of each cluster's pairs of rows.
                shared = (self._clustered(errors, cluster) - alone) / self.coverage
                noise = np.maximum(noise, alone + shared)
        unseen = self.sizes <= 0
        typical = noise[:, :1] / np.maximum(self.sizes[:, :1], TINY)
        return np.sqrt(np.where(unseen, typical, noise / np.where(unseen, 1.0, self.sizes)))

    def initial(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give relative loadings while the residuals still hold the signal.

        A long-tailed column would pass its own effect off as noise, and never be selected. So a
        column with many values gets at most a multiple of the constant's loading.
        """
        loadings = self.relative(nuisance, coefficients)
        capped = self._has_many_values
        loadings[:, capped] = np.minimum(loadings[:, capped], _MOST_INITIAL * loadings[:, :1])
        return loadings

    @cached_property
    def _has_many_values(self) -> np.ndarray:
        step = max(self.pilot.n // _PROBE_ROWS, 1)
        probe = np.sort(self.pilot.parts[0][:, ::step])
        many = np.flatnonzero(np.count_nonzero(np.diff(probe), axis=1) > _FEW_VALUES)
        return np.isin(self.dictionary.pairs[:, 1], many)

    def _clustered(self, errors: np.ndarray, cluster: np.ndarray) -> np.ndarray:
        members, by_row = one_hot(cluster, cluster.max() + 1), self.pilot.static.T
        by_row = np.ascontiguousarray(by_row) if isinstance(by_row, np.ndarray) else by_row
        result = np.empty((len(errors), self.dictionary.size))
        for part in self.dictionary.segments:
            chosen = by_row[:, part.static]
            for fold, error in enumerate(errors[:, part.moving]):
                totals = times(members, error) @ chosen
                result[fold, part.span] = dense((totals * totals).sum(axis=0))
        return result
