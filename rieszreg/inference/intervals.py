"""A table of estimates with their covariance, and the intervals and tests that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from rieszreg.exceptions import check_alpha
from rieszreg.limits import TINY

DRAWS = 10_000


def upper_tail(statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df), ndtr(-statistic), stdtr(np.minimum(df, 1e9), -statistic))


def critical_values(tail: np.ndarray | float, df: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df), -ndtri(tail), -stdtrit(np.minimum(df, 1e9), tail))


def correlation_spectrum(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the standard errors (one for zero), and the eigenpairs of the correlation matrix."""
    size = np.sqrt(np.diag(covariance))
    size = np.where(size > 0, size, 1.0)
    return size, *np.linalg.eigh(covariance / size / size[:, None])


def _statistics(covariance: np.ndarray) -> np.ndarray:
    """Draw |z| over (DRAWS, k) for estimates with this covariance. The draws never change."""
    size, roots, vectors = correlation_spectrum(covariance)
    # The symmetric root is unique, so rounding cannot flip it and move the result.
    root = (vectors * np.sqrt(np.maximum(roots, 0))) @ vectors.T
    return np.abs(np.random.default_rng(0).standard_normal((DRAWS, len(size))) @ root)


def largest_statistics(covariance: np.ndarray) -> np.ndarray:
    return _statistics(covariance).max(axis=1)


def joint_tail(covariance: np.ndarray, alpha: float) -> float:
    """Give the tail probability at which every interval covers at once (sup-t)."""
    if len(covariance) == 1:
        return alpha / 2
    bonferroni = alpha / 2 / len(covariance)
    if alpha * DRAWS < 20:
        return bonferroni
    tail = ndtr(-np.quantile(largest_statistics(covariance), 1 - alpha))
    return float(np.clip(tail, bonferroni, alpha / 2))


@dataclass(frozen=True)
class Inference:
    """It holds k estimates with their k × k covariance. Every other array has k entries.

    A ratio's noisy denominator is divided by its own size. Other rows have zeros in its place.
    """

    values: np.ndarray
    covariance: np.ndarray
    df: np.ndarray
    shift: np.ndarray  # from the values to the centres of tests and intervals
    denominator_variance: np.ndarray
    denominator_covariance: np.ndarray  # with the estimate
    bias: np.ndarray | None = None  # the largest that tests and intervals allow for, if any
    # Those two in full, over (2, k, k), with the denominators last. `mapped` does not keep them.
    denominators: np.ndarray | None = None

    @property
    def centres(self) -> np.ndarray:
        return self.values + self.shift

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    def subset(self, rows: np.ndarray) -> Inference:
        covariance = self.covariance[np.ix_(rows, rows)]
        noisy = self.denominator_variance[rows], self.denominator_covariance[rows]
        part = Inference(self.values[rows], covariance, self.df[rows], self.shift[rows], *noisy)
        if self.denominators is not None:
            part = replace(part, denominators=self.denominators[:, rows][:, :, rows])
        return part if self.bias is None else replace(part, bias=self.bias[rows])

    def mapped(self, jacobian: np.ndarray, values: np.ndarray | None = None) -> Inference:
        """Give linear combinations, or by the delta method the functions with these values.

        A function of one ratio alone keeps that ratio's denominator.
        """
        df = np.where(jacobian != 0, self.df, np.inf).min(axis=1)
        values = jacobian @ self.values if values is None else values
        covariance = jacobian @ self.covariance @ jacobian.T
        alone = jacobian * (np.count_nonzero(jacobian, axis=1) == 1)[:, None]
        noisy = (alone != 0) @ self.denominator_variance, alone @ self.denominator_covariance
        mapped = Inference(values, covariance, df, jacobian @ self.shift, *noisy)
        return mapped if self.bias is None else replace(mapped, bias=np.abs(jacobian) @ self.bias)

    def _spread_at(self, error: np.ndarray) -> np.ndarray:
        """Give the standard errors that hold if the centres exceed the truth by `error`."""
        added = error * (2 * self.denominator_covariance + error * self.denominator_variance)
        return np.sqrt(np.maximum(np.diag(self.covariance) + added, 0))

    @property
    def statistics(self) -> np.ndarray:
        """They test θ = 0. A ratio's is Anderson and Rubin's, which allows a weak denominator."""
        centres = self.centres
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(centres == 0, 0.0, centres / self._spread_at(centres))

    @property
    def pvalues(self) -> np.ndarray:
        if self.bias is not None:
            return self._chance_of(self.centres, self.bias)
        return 2 * upper_tail(np.abs(self.statistics), self.df)

    @property
    def adjusted_pvalues(self) -> np.ndarray:
        """They are Romano and Wolf's: each row is set against the largest |z| of itself and the
        less significant rows. None lies above Holm's or below the row's own."""
        pvalues = self.pvalues
        order = np.argsort(-pvalues, kind="stable")
        own = pvalues[order]
        largest = np.maximum.accumulate(_statistics(self.covariance)[:, order], axis=1)
        exceeded = ((largest >= -ndtri(own / 2)).sum(axis=0) + 1) / (DRAWS + 1)
        steps = np.clip(exceeded, own, own * np.arange(1, len(own) + 1))
        return np.maximum.accumulate(steps[::-1])[::-1][np.argsort(order)]

    def _chance_of(self, error: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Give the chance that a centre with this bias lies so far from the truth, or further."""
        se, size = np.maximum(self._spread_at(error), TINY), np.abs(error)
        return upper_tail((size - bias) / se, self.df) + upper_tail((size + bias) / se, self.df)

    def _bias_aware_limits(self, alpha: float, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bisect for the values whose p-value is alpha (Armstrong and Kolesár, 2020)."""
        outward = np.array([[-1.0], [1.0]]) * (self.se + bias)
        low, high = np.zeros(outward.shape), np.ones(outward.shape)
        for _ in range(45):
            middle = (low + high) / 2
            reach = outward * middle / (1 - middle)
            accepted = self._chance_of(-reach, bias) > alpha
            low, high = np.where(accepted, middle, low), np.where(accepted, high, middle)
        bounded = (high < 1).all(axis=0) | (outward[1] == 0)
        lower, upper = np.where(bounded, self.centres + reach, [[-np.inf], [np.inf]])
        return lower, upper

    def limits(self, alpha: float, joint: bool = False) -> tuple[np.ndarray, np.ndarray]:
        check_alpha(alpha)
        tail = joint_tail(self.covariance, alpha) if joint else alpha / 2
        if self.bias is not None:
            return self._bias_aware_limits(2 * tail, self.bias)
        low, high, bounded = self.fieller(tail)
        return np.where(bounded, low, -np.inf), np.where(bounded, high, np.inf)

    def fieller(self, tail: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the ends of the set that the test accepts, and whether it lies between them. If not,
        it lies outside them, or is the whole line where they are NaN."""
        square = critical_values(tail, self.df) ** 2
        a = 1 - square * self.denominator_variance
        b = square * self.denominator_covariance
        with np.errstate(divide="ignore", invalid="ignore"):
            root = np.sqrt(b * b + a * square * np.diag(self.covariance))
            ends = self.centres + np.array([-b - root, -b + root]) / a
        return ends.min(axis=0), ends.max(axis=0), a > 0

    def table(self, labels: list[str], alpha: float) -> pd.DataFrame:
        lower, upper = self.limits(alpha)
        columns = {"estimate": self.values, "se": self.se, "statistic": self.statistics}
        columns |= {"pvalue": self.pvalues, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index=labels)

    def band(self, alpha: float, bias: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Give simultaneous and pointwise limits, each widened for a bias up to `bias`."""
        lower, upper = self.limits(alpha, joint=True)
        near_lower, near_upper = self.limits(alpha)
        if bias is not None:
            lower, upper = lower - bias, upper + bias
            # A bias pushes the error into one tail, so one interval needs less than all of it.
            total = bias if self.bias is None else bias + self.bias
            near_lower, near_upper = self._bias_aware_limits(alpha, total)
        limits = {"lower": lower, "upper": upper}
        pointwise = {"pointwise_lower": near_lower, "pointwise_upper": near_upper}
        return {"estimate": self.values, "se": self.se} | limits | pointwise
