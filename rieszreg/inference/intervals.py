"""A table of estimates with their covariance, and the intervals and tests that follow from it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from rieszreg.exceptions import check_alpha
from rieszreg.inference.systems import Restrictions, System, on_tangent
from rieszreg.limits import TINY

DRAWS = 10_000
_EVERYTHING = np.array([[-np.inf], [np.inf]])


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
    system: System | None = None  # the denominators' noise in full, which `mapped` does not keep
    null: np.ndarray | None = None  # the values that stand for no effect, if not zeros
    # Tests and intervals are of log|θ − floor|, in the rows where it is not NaN.
    floor: np.ndarray | None = None
    joint_df: float = np.inf  # of the covariance as a whole, if joint tests are to use them up

    @property
    def nulls(self) -> np.ndarray:
        return np.zeros(len(self.values)) if self.null is None else self.null

    @property
    def heights(self) -> np.ndarray:
        """It gives the centres less their floors, or NaN."""
        return self.centres - (np.nan if self.floor is None else self.floor)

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
        if self.system is not None:
            part = replace(part, system=self.system.subset(rows))
        part = replace(part, joint_df=self.joint_df)
        optional = {name: getattr(self, name) for name in ("bias", "null", "floor")}
        return replace(part, **{k: v[rows] for k, v in optional.items() if v is not None})

    def mapped(self, jacobian: np.ndarray, values: np.ndarray | None = None) -> Inference:
        """Give linear combinations, or by the delta method the functions with these values.

        A function of one ratio alone keeps that ratio's denominator. A linear combination keeps
        the log scale if all its rows have one, with the same sign.
        """
        df = np.where(jacobian != 0, self.df, np.inf).min(axis=1)
        null, floor = None, None
        if values is None:
            values, null = jacobian @ self.values, jacobian @ self.nulls
            if self.floor is not None:
                signs = np.sign(jacobian * np.nan_to_num(self.heights))
                alike = np.abs(signs.sum(axis=1)) == np.count_nonzero(jacobian, axis=1)
                floor = np.where(alike, jacobian @ np.nan_to_num(self.floor), np.nan)
        covariance = jacobian @ self.covariance @ jacobian.T
        alone = jacobian * (np.count_nonzero(jacobian, axis=1) == 1)[:, None]
        noisy = (alone != 0) @ self.denominator_variance, alone @ self.denominator_covariance
        mapped = Inference(
            values, covariance, df, jacobian @ self.shift, *noisy, null=null, floor=floor
        )
        mapped = replace(mapped, joint_df=self.joint_df)
        return mapped if self.bias is None else replace(mapped, bias=np.abs(jacobian) @ self.bias)

    def logged(self) -> Inference:
        """Give the logarithms of the rows that are on that scale, to compare them there."""
        if self.floor is None:
            return self
        is_plain, heights = np.isnan(self.floor), self.heights
        slopes = np.diag(np.where(is_plain, 1.0, 1 / heights))
        logs = self.mapped(slopes, np.where(is_plain, self.centres, np.log(np.abs(heights))))
        return replace(logs, shift=np.zeros(len(heights)))

    def restricted(self, matrix: np.ndarray) -> Restrictions:
        system = self.system or System.of(np.zeros((2, 0), int), self.covariance)
        return Restrictions(system, matrix, self.centres, self.heights)

    def _coupled(self) -> dict[int, Restrictions]:
        """Give the test of each row that is solved together with others, under its position."""
        rows = np.flatnonzero(self.system.coupled).tolist() if self.system else []
        return {i: self.restricted(np.arange(len(self.values)) == i) for i in rows}

    def _spread_at(self, error: np.ndarray) -> np.ndarray:
        """Give the standard errors that hold if the centres exceed the truth by `error`."""
        added = error * (2 * self.denominator_covariance + error * self.denominator_variance)
        return np.sqrt(np.maximum(np.diag(self.covariance) + added, 0))

    @property
    def departures(self) -> np.ndarray:
        """They are the centres less the nulls, which the log scale measures by `on_tangent`."""
        gaps = self.centres - self.nulls
        return gaps if self.floor is None else on_tangent(gaps, self.heights)[0]

    def _from_tangent(self, limits: np.ndarray) -> np.ndarray:
        """Bend limits that were found as if no row were on the log scale."""
        if self.floor is None:
            return limits
        with np.errstate(over="ignore"):
            bent = self.floor + self.heights * np.exp((limits - self.centres) / self.heights)
        return np.where(np.isnan(self.floor), limits, bent)

    @property
    def statistics(self) -> np.ndarray:
        """They test the nulls. Anderson and Rubin's allows a ratio's denominator to be weak."""
        gaps = self.departures
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = np.where(gaps == 0, 0.0, gaps / self._spread_at(gaps))
        for i, restriction in self._coupled().items():
            statistics[i] = restriction.signed_root(self.nulls[i])
        return statistics

    @property
    def pvalues(self) -> np.ndarray:
        if self.bias is not None:
            return self._chance_of(self.departures, self.bias)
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
        lower, upper = self._from_tangent(np.where(bounded, self.centres + reach, _EVERYTHING))
        return lower, upper

    def limits(self, alpha: float, joint: bool = False) -> tuple[np.ndarray, np.ndarray]:
        check_alpha(alpha)
        tail = joint_tail(self.covariance, alpha) if joint else alpha / 2
        if self.bias is not None:
            lower, upper = self._bias_aware_limits(2 * tail, self.bias)
        else:
            low, high, bounded = self.fieller(tail)
            lower, upper = np.where(bounded, [low, high], self._from_tangent(_EVERYTHING))
        for i, restriction in self._coupled().items():
            lower[i], upper[i] = restriction.limits(critical_values(tail, self.df)[i])
        # Pseudo-events must not lift an interval off an estimate that is all but on its floor.
        lower = np.where(self.heights > 0, np.minimum(lower, self.values), lower)
        return lower, np.where(self.heights < 0, np.maximum(upper, self.values), upper)

    def fieller(self, tail: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the ends of the set that the test accepts, and whether it lies between them. If not,
        it lies outside them, or is the whole line where they are NaN."""
        square = critical_values(tail, self.df) ** 2
        a = 1 - square * self.denominator_variance
        b = square * self.denominator_covariance
        with np.errstate(divide="ignore", invalid="ignore"):
            root = np.sqrt(b * b + a * square * np.diag(self.covariance))
            ends = self._from_tangent(self.centres + np.array([-b - root, -b + root]) / a)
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
            lower = lower if self.floor is None else np.fmax(lower, self.floor)
            # A bias pushes the error into one tail, so one interval needs less than all of it.
            total = bias if self.bias is None else bias + self.bias
            near_lower, near_upper = self._bias_aware_limits(alpha, total)
        limits = {"lower": lower, "upper": upper}
        pointwise = {"pointwise_lower": near_lower, "pointwise_upper": near_upper}
        return {"estimate": self.values, "se": self.se} | limits | pointwise
