"""A table of estimates with their covariance, and the intervals and tests that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from rieszreg.exceptions import check_alpha
from rieszreg.inference.systems import Restrictions, System, on_tangent
from rieszreg.inference.variance import correlation_spectrum
from rieszreg.limits import TINY

DRAWS = 10_000
_EVERYTHING = np.array([[-np.inf], [np.inf]])
ByRow: TypeAlias = Any  # an array with an entry for each estimate, or one number for all


def upper_tail(statistic: np.ndarray, df: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df), ndtr(-statistic), stdtr(np.minimum(df, 1e9), -statistic))


def critical_values(tail: np.ndarray | float, df: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df), -ndtri(tail), -stdtrit(np.minimum(df, 1e9), tail))


def bisect(is_short: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Bracket between 0 and 1 the point past which each entry of `is_short` is false."""
    low, high = np.zeros(()), np.ones(())
    for _ in range(45):
        middle = (low + high) / 2
        short = is_short(middle)
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return low, high


def drawn_statistics(covariance: np.ndarray) -> np.ndarray:
    """Draw |z| over (DRAWS, k) for estimates with this covariance. The draws never change."""
    size, roots, vectors = correlation_spectrum(covariance)
    # The symmetric root is unique, so rounding cannot flip it and move the result.
    root = (vectors * np.sqrt(np.maximum(roots, 0))) @ vectors.T
    return np.abs(np.random.default_rng(0).standard_normal((DRAWS, len(size))) @ root)


def joint_tail(covariance: np.ndarray, alpha: float) -> float:
    """Give the tail probability at which every interval covers at once (sup-t)."""
    if len(covariance) == 1:
        return alpha / 2
    bonferroni = alpha / 2 / len(covariance)
    if alpha * DRAWS < 20:
        return bonferroni
    tail = ndtr(-np.quantile(drawn_statistics(covariance).max(axis=1), 1 - alpha))
    return float(np.clip(tail, bonferroni, alpha / 2))


@dataclass(frozen=True)
class Inference:
    """It holds k estimates with their k × k covariance. Every other array has k entries.

    A ratio's noisy denominator is divided by its own size. Other rows have zeros in its place.
    """

    values: np.ndarray
    covariance: np.ndarray
    df: ByRow = np.inf
    shift: ByRow = 0.0  # from the values to the centres of tests and intervals
    denominator_variance: ByRow = 0.0
    denominator_covariance: ByRow = 0.0  # with the estimate
    bias: ByRow = 0.0  # the largest that tests and intervals allow for
    nulls: ByRow = 0.0  # the values that stand for no effect
    floor: ByRow = np.nan  # unless it is NaN, tests and intervals are of log|θ − floor|
    system: System | None = None  # the denominators' noise in full, which `mapped` does not keep
    joint_df: float = np.inf  # of the covariance as a whole, if joint tests are to use them up
    combined: Mapping[int, Restrictions] | None = None  # the tests of rows that combine ratios

    def __post_init__(self) -> None:
        for name, value in self._by_row().items():
            object.__setattr__(self, name, np.full(len(self.values), value, float))

    def _by_row(self) -> dict[str, Any]:
        return {
            each.name: getattr(self, each.name) for each in fields(self) if each.type == "ByRow"
        }

    @property
    def centres(self) -> np.ndarray:
        return self.values + self.shift

    @property
    def heights(self) -> np.ndarray:
        return self.centres - self.floor

    @property
    def se(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    def subset(self, rows: np.ndarray) -> Inference:
        own = {name: value[rows] for name, value in self._by_row().items()}
        own |= {"system": self.system and self.system.subset(rows), "joint_df": self.joint_df}
        return Inference(self.values[rows], self.covariance[np.ix_(rows, rows)], **own)

    def mapped(self, jacobian: np.ndarray, values: np.ndarray | None = None) -> Inference:
        """Give linear combinations, or by the delta method the functions with these values.

        A function of one ratio alone keeps that ratio's denominator. A linear combination keeps
        the log scale if all its rows have one, with the same sign.
        """
        terms, is_linear = np.count_nonzero(jacobian, axis=1), values is None
        alone = jacobian * (terms == 1)[:, None]
        signs = np.sign(jacobian * np.nan_to_num(self.heights))
        is_logged = is_linear & (np.abs(signs.sum(axis=1)) == np.maximum(terms, 1))
        return Inference(
            jacobian @ self.values if values is None else values,
            jacobian @ self.covariance @ jacobian.T,
            df=np.where(jacobian != 0, self.df, np.inf).min(axis=1),
            shift=jacobian @ self.shift,
            denominator_variance=(alone != 0) @ self.denominator_variance,
            denominator_covariance=alone @ self.denominator_covariance,
            bias=np.abs(jacobian) @ self.bias,
            nulls=jacobian @ self.nulls if is_linear else 0.0,
            floor=np.where(is_logged, jacobian @ np.nan_to_num(self.floor), np.nan),
            joint_df=self.joint_df,
        )

    def logged(self) -> Inference:
        """Give the logarithms of the rows that are on that scale, to compare them there."""
        is_plain, heights = np.isnan(self.floor), self.heights
        if is_plain.all():
            return self
        slopes = np.diag(np.where(is_plain, 1.0, 1 / heights))
        logs = self.mapped(slopes, np.where(is_plain, self.centres, np.log(np.abs(heights))))
        return replace(logs, shift=0.0)

    def contrasts(self, matrix: np.ndarray, target: np.ndarray) -> Inference:
        """Give Rθ, whose rows are each tested against q in a way that allows weak denominators."""
        tests = {i: test for i, row in enumerate(matrix) if (test := self.restricted(row))}
        return replace(self.mapped(matrix), nulls=target, combined=tests)

    def restricted(self, matrix: np.ndarray) -> Restrictions | None:
        """Give the Anderson–Rubin test of Rθ, unless it has a closed form. It has none for rows
        that are solved together, or for several with a noisy denominator or a log scale."""
        named, system = np.atleast_2d(matrix).any(axis=0), self.system
        if named.sum() < 2:
            is_searched = system and system.coupled[named].any()
        else:
            is_noisy = system and self.denominator_variance[named].any()
            is_searched = is_noisy or np.isfinite(self.floor[named]).any()
        if not is_searched or self.bias.any():  # the closed form allows for a bias, and this not
            return None
        system = system or System.of(np.zeros((2, 0), int), self.covariance)
        return Restrictions(system, matrix, self.centres, self.heights)

    def _searched(self) -> Mapping[int, Restrictions]:
        """Give the test of each row that has no closed form, under its position."""
        rows = np.flatnonzero(self.system.coupled).tolist() if self.system else []
        tests = {i: self.restricted(np.arange(len(self.values)) == i) for i in rows}
        return self.combined or {i: test for i, test in tests.items() if test}

    def _spread_at(self, error: np.ndarray) -> np.ndarray:
        """Give the standard errors that hold if the centres exceed the truth by `error`."""
        added = error * (2 * self.denominator_covariance + error * self.denominator_variance)
        return np.sqrt(np.maximum(np.diag(self.covariance) + added, 0))

    @property
    def departures(self) -> np.ndarray:
        """They are the centres less the nulls, which the log scale measures by `on_tangent`."""
        return on_tangent(self.centres - self.nulls, self.heights)[0]

    def _from_tangent(self, limits: np.ndarray) -> np.ndarray:
        """Bend limits that were found as if no row were on the log scale."""
        with np.errstate(over="ignore"):
            bent = self.floor + self.heights * np.exp((limits - self.centres) / self.heights)
        return np.where(np.isnan(self.floor), limits, bent)

    @property
    def statistics(self) -> np.ndarray:
        """They test the nulls. Anderson and Rubin's allows a ratio's denominator to be weak."""
        gaps = self.departures
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = np.where(gaps == 0, 0.0, gaps / self._spread_at(gaps))
        for i, restriction in self._searched().items():
            statistics[i] = restriction.signed_root(self.nulls[i])
        return statistics

    @property
    def pvalues(self) -> np.ndarray:
        if self.bias.any():
            return self._chance_of(self.departures, self.bias)
        return 2 * upper_tail(np.abs(self.statistics), self.df)

    @property
    def adjusted_pvalues(self) -> np.ndarray:
        """They are Romano and Wolf's: each row is set against the largest |z| of itself and the
        less significant rows. None lies above Holm's or below the row's own."""
        pvalues = self.pvalues
        order = np.argsort(-pvalues, kind="stable")
        own = pvalues[order]
        largest = np.maximum.accumulate(drawn_statistics(self.covariance)[:, order], axis=1)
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
        low, high = bisect(lambda s: self._chance_of(-outward * s / (1 - s), bias) > alpha)
        reach = outward * low / (1 - low)
        bounded = (high < 1).all(axis=0) | (outward[1] == 0)
        lower, upper = self._from_tangent(np.where(bounded, self.centres + reach, _EVERYTHING))
        return lower, upper

    def limits(self, alpha: float, joint: bool = False) -> tuple[np.ndarray, np.ndarray]:
        check_alpha(alpha)
        tail = joint_tail(self.covariance, alpha) if joint else alpha / 2
        if self.bias.any():
            lower, upper = self._bias_aware_limits(2 * tail, self.bias)
        else:
            low, high, bounded = self.fieller(tail)
            lower, upper = np.where(bounded, [low, high], self._from_tangent(_EVERYTHING))
        # Pseudo-events must not lift an interval off an estimate that is all but on its floor.
        lower = np.where(self.heights > 0, np.minimum(lower, self.values), lower)
        upper = np.where(self.heights < 0, np.maximum(upper, self.values), upper)
        for i, restriction in self._searched().items():
            lower[i], upper[i] = restriction.limits(critical_values(tail, self.df)[i])
        return lower, upper

    def conf_int(self, alpha: float = 0.05, joint: bool = False) -> np.ndarray:
        return np.column_stack(self.limits(alpha, joint))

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
            lower, upper = np.fmax(lower - bias, self.floor), upper + bias
            # A bias pushes the error into one tail, so one interval needs less than all of it.
            near_lower, near_upper = self._bias_aware_limits(alpha, bias + self.bias)
        limits = {"lower": lower, "upper": upper}
        pointwise = {"pointwise_lower": near_lower, "pointwise_upper": near_upper}
        return {"estimate": self.values, "se": self.se} | limits | pointwise
