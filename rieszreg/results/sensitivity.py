"""What an unobserved confounder of a given strength could do to the estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import filled
from rieszreg.estimand.means import averages
from rieszreg.estimand.protocols import HasSensitivity
from rieszreg.estimation.pipeline import estimate
from rieszreg.exceptions import RieszError, check_alpha, suggest
from rieszreg.inference.influence import Estimates
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.sensitivity import Exposure, gains, strength
from rieszreg.report.canvas import Canvas
from rieszreg.report.figures import plot_contours
from rieszreg.report.numbers import format_level
from rieszreg.report.summary import Summarized, Summary
from rieszreg.results.fit import AssembledFit
from rieszreg.specification.specification import Specification

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Benchmarks = str | Sequence[str | Sequence[str]] | None


@dataclass(frozen=True)
class Scenario:
    cf_y: float
    cf_d: float
    rho: float
    alpha: float
    null: float

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        _check("cf_y", self.cf_y, 0, 1, "a share from 0 to 1, such as 0.03 for 3%")
        _check("cf_d", self.cf_d, 0, 1 - 1e-12, "a share from 0 to below 1, such as 0.03 for 3%")
        _check("rho", self.rho, -1, 1, "a correlation, from −1 to 1")
        _check("null", self.null, -1e300, 1e300, "a finite number")


def _check(name: str, value: Any, low: float, high: float, meaning: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise RieszError(f"{name}={value!r} must be {meaning}.")


class Sensitivity(Summarized):
    """It holds omitted-variable bounds, with a row for each estimate.

    Attributes:
        bounds: The estimate, its bounds `lower` and `upper`, and their one-sided confidence
            limits `ci_lower` and `ci_upper`.
        robustness_value: The least cf_y = cf_d at which a bound reaches the null.
        robustness_value_ci: The same for its confidence limit.
        sigma2: The variance that the regression leaves.
        nu2: The second moment of the representer.
        benchmarks: The strength of each named control, and the bounds under a confounder like it.
    """

    def __init__(
        self, fit: AssembledFit, scenario: Scenario, benchmark: Benchmarks, refine: bool
    ) -> None:
        pools, shorter = _bounded_pools(fit.pools), {}
        for entry in [] if benchmark is None else _listed(benchmark):
            names = [str(name) for name in _listed(entry)]
            shorter[" + ".join(names)] = _without(names, fit.specification)
        labels = [label.text for pool in pools for label in pool.means(pool.score).labels]
        df = fit.main.df[labels].to_numpy()
        exposed = _exposure(pools, df, refine)
        self._labels = labels
        self._exposed = exposed
        self._scenario = scenario
        reasons = dict.fromkeys(_why_unbounded(pool.estimand) for pool in fit.pools)
        self._notes = [f"Left out: {why}" for why in reasons if why]
        if any(pool.score.instrumented for pool in pools):
            self._notes.append(
                "With instruments, the confounder is one of the instrument and the outcome, and "
                "acts on the reduced form. A bound is infinite where it could explain the first "
                "stage."
            )
        if any(len(pool.members) > 1 for pool in pools):
            self._notes.append(
                "A pooled row allows the same confounding in each comparison that it pools."
            )
        size, alpha = strength(scenario.cf_y, scenario.cf_d, scenario.rho), scenario.alpha
        self.bounds = pd.DataFrame({"estimate": exposed.estimate}, labels)
        for prefix, level in (("", None), ("ci_", alpha)):
            self.bounds[prefix + "lower"] = exposed.limit(-1, size, level)
            self.bounds[prefix + "upper"] = exposed.limit(1, size, level)
        rho, null = scenario.rho, scenario.null
        self.robustness_value = pd.Series(exposed.robustness(rho, null, None), labels)
        self.robustness_value_ci = pd.Series(exposed.robustness(rho, null, alpha), labels)
        self.sigma2, self.nu2 = pd.Series(exposed.sigma2, labels), pd.Series(exposed.nu2, labels)
        each = {name: self._benchmark(short, refine) for name, short in shorter.items()}
        self.benchmarks = pd.concat(each, names=["without", None]) if each else pd.DataFrame()

    def _benchmark(self, shorter: Specification, refine: bool) -> pd.DataFrame:
        short = _exposure(_bounded_pools(estimate(shorter)), self._exposed.df, refine)
        found = gains(self._exposed, short)
        with np.errstate(divide="ignore", invalid="ignore"):
            size = strength(found["cf_y"], found["cf_d"], self._scenario.rho)
        found["lower"], found["upper"] = (self._exposed.limit(s, size, None) for s in (-1, 1))
        return pd.DataFrame(found, self._labels)

    def summary(self) -> Summary:
        """Give the bounds, robustness values and benchmarks, as text, HTML, LaTeX or Markdown."""
        given = self._scenario
        facts = {name: f"{getattr(given, name):g}" for name in ("cf_y", "cf_d", "rho", "null")}
        names = {"lower": "bound lower", "upper": "bound upper"}
        robustness = {"RV (%)": self.robustness_value, "RV of limit (%)": self.robustness_value_ci}
        scales = {"sigma2": self.sigma2, "nu2": self.nu2}
        limits = {"ci_lower": "limit lower", "ci_upper": "limit upper"}
        panels = {
            "": self.bounds.rename(columns=names | limits),
            "Robustness values": pd.DataFrame(robustness).mul(100).assign(**scales),
        }
        notes = [
            "The bounds allow a confounder that explains the share cf_y of the outcome's residual "
            "variance, and cf_d of the representer's. Each limit is a one-sided "
            f"{format_level(given.alpha)} confidence limit for its bound.",
            "RV is the least cf_y = cf_d at which a bound, or its limit, reaches the null.",
        ]
        if len(self.benchmarks):
            shown = self.benchmarks.droplevel(1) if len(self._labels) == 1 else self.benchmarks
            panels["Benchmarks"] = shown.rename(columns=names)
            notes.append(
                "A benchmark refits without a control, which moves the estimate by 'change'. Its "
                "bounds are for a confounder with the same cf_y and cf_d."
            )
        decimals = dict.fromkeys(robustness, 2) | {"cf_y": 4, "cf_d": 4, "rho": 3}
        title = "Sensitivity to an unobserved confounder"
        return Summary(title, facts, panels, notes + self._notes, decimals=decimals)

    def plot(
        self,
        row: str | None = None,
        *,
        limit: bool = False,
        ax: Axes | None = None,
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """Draw contours of the bound nearer the null, or with `limit` of its confidence limit.

        Args:
            row: The label of an estimate. The default is the first.
            limit: Draw the confidence limit in place of the bound.
            ax: Axes to draw on. Over another result's contours, only the heavy line is added.
            label: Its name in the legend.
            color: The colour of the heavy line and the points.

        Returns:
            The matplotlib axes.

        Examples:
            >>> result.sensitivity().plot(limit=True)
        """
        row = self._labels[0] if row is None else row
        if row not in self._labels:
            raise RieszError(f"No estimate is labelled {row!r}. {suggest(str(row), self._labels)}")
        i, given = self._labels.index(row), self._scenario
        side, alpha = self._exposed.side_of(given.null), given.alpha if limit else None
        value = (self.robustness_value_ci if limit else self.robustness_value).iloc[i]
        marks = {"scenario": (given.cf_d, given.cf_y), "robustness value": (value, value)}
        if len(self.benchmarks):
            for name, found in self.benchmarks.xs(row, level=1).iterrows():
                marks[f"like {name}"] = (found["cf_d"], found["cf_y"])

        def bound(cf_d: np.ndarray, cf_y: np.ndarray) -> np.ndarray:
            size = strength(cf_y, cf_d, given.rho)[..., None]
            return self._exposed.limit(side, size, alpha)[..., i]

        kind = f"{format_level(given.alpha)} confidence limit" if limit else "bound"
        title = f"{'Lower' if side[i] < 0 else 'Upper'} {kind} for {row}"
        return plot_contours(Canvas(ax, label, color), bound, given.null, marks, title)


def _without(names: Sequence[str], specification: Specification) -> Specification:
    """Remove every term that holds one of these controls."""
    formula = specification.formula
    in_calls = {name: call.label for call in formula.calls for name in call.variables}
    known = {*formula.variables_of(formula.controls.terms), *specification.absorbed} - set(in_calls)
    for name in names:
        if name in in_calls:
            raise RieszError(
                f"{name!r} is part of {in_calls[name]}, so no refit can leave it out. "
                "Benchmark against a control."
            )
        if name not in known:
            raise RieszError(f"{name!r} is not a control. {suggest(str(name), sorted(known))}")
    # The shorter fit keeps the clusters, and so the folds.
    absorbed = tuple(name for name in specification.absorbed if name not in names)
    return replace(specification, formula=formula.without(names), absorbed=absorbed)


def _listed(value: Any) -> list[Any]:
    return list(value) if pd.api.types.is_list_like(value) else [value]


def _why_unbounded(estimand: Estimand) -> str:
    """Give the reason why omitted-variable bounds do not apply, if they do not."""
    reason = estimand.wording.no_bounds
    if not reason and estimand.localization.along is not None:
        reason = (
            "{call} is a curve, whose value at a point has no representer of finite variance, so "
            "its bound is infinite. Fit the average, or groups with by=."
        )
    elif not reason and not isinstance(estimand, HasSensitivity):
        reason = (
            "{call} is no single linear functional of a regression, as a ratio or a nested mean is "
            "not. Bound each of its parts, such as ate(d), in a call of its own."
        )
    return filled(reason, call=estimand.call)


def _bounded_pools(pools: Sequence[Pool]) -> list[Pool]:
    chosen = [p for p in pools if not p.heading.subtable and not _why_unbounded(p.estimand)]
    if not chosen:
        raise RieszError(f"sensitivity() has nothing to bound: {_why_unbounded(pools[0].estimand)}")
    return chosen


def _rows_of_scale(member: Fitted, tilt: np.ndarray, moments: np.ndarray) -> list[np.ndarray]:
    """Give the squared residuals with their `drift`, over (3, the study's rows), and rows that sum
    to √(Σ squares × Σ moments) in each group and have its noise, over (repeats, rows)."""
    study = member.study
    estimand = member.estimand
    by = member.estimand.localization.by
    assert isinstance(estimand, HasSensitivity)
    group = np.zeros(study.sample.n, np.intp) if by is None else study.own(by.codes)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values * study.weights)[group]

    score = member.score().times(tilt)
    mass = total(score.masses)
    estimate = total(averaged(score.numerator)) / np.where(mass != 0, mass, np.inf)
    residuals = estimand.unexplained(member, estimate) * (tilt > 0)
    squares, drift = residuals**2, np.zeros((2, study.sample.n))
    if score.instrumented:
        slope = estimand.unexplained(member, estimate + 1) * (tilt > 0) - residuals
        drift = np.array([averaged(2 * residuals * slope), averaged(slope**2)])
    moments, plain = moments * tilt**2, (member["representer"].outcome_weights * tilt) ** 2
    moments = np.where(total(moments) > 0, moments, plain)
    first, second = total(averaged(squares)), total(moments)
    root = np.sqrt(first * np.maximum(second, 0))
    rows = (second * squares + first * moments) / np.where(root > 0, 2 * root, np.inf)
    return [np.vstack([averaged(squares), drift]), rows]


def _exposure(pools: Sequence[Pool], df: np.ndarray, refine: bool) -> Exposure:
    """A pool's bias is at most the sum of its members', so their scales add up."""
    moments: dict[Estimand, np.ndarray] = {}
    estimates, scales, stages, sigma2 = [], [], [], []
    for pool in pools:
        score, n = pool.score, pool.variance.n
        scale, noise, count = np.zeros_like(score.numerator), np.zeros((3, n)), np.zeros(n)
        for member in pool.members:
            estimand, study, tilt = member.estimand, member.study, pool.scale(member)[0]
            if isinstance(estimand, HasSensitivity) and estimand not in moments:
                moments[estimand] = estimand.second_moments(member, refine)
            squares, rows = _rows_of_scale(member, tilt, moments[estimand])
            own = slice(None) if study.positions is None else study.positions
            scale[:, own] += rows
            noise[:, own] += squares
            count[own] += tilt > 0
        section, below = averages(pool), score.denominator
        group = pool.estimand.localization.group_codes(n)
        weighted = pool.variance.weighted
        stage = Estimates(
            np.ones_like(section.estimates.by_repeat),
            [(None, sparse.csr_array((len(section.labels), n)))],
        )
        if score.instrumented:
            section = next(pool.estimand.sections(pool))
            assert section.denominators is not None
            # The noise of the first stage enters on its own, and so not through the scale.
            mass, size = (np.bincount(group, weighted(each)) for each in (score.masses, np.ones(n)))
            stage = section.denominators.estimates
            below = (mass / size)[None, group]
        estimates.append(section.estimates.compact())
        stages.append(stage)
        scales.append(pool.means(Score(scale, below)).estimates.compact())
        totals = np.array([np.bincount(group, weighted(each)) for each in (*noise, count)])
        sigma2.append(totals[:-1, pool.groups] / totals[-1, pool.groups])
    every, k = estimates + scales + stages, len(df)
    estimate, size, first = np.concatenate([each.values for each in every]).reshape(3, k)
    covariance = pools[0].variance.spread(every).covariance.reshape(3, k, 3, k)
    signs = np.array([np.ones(k), np.sign(size), 1 / first])
    covariance = np.einsum("akbk,ak,bk->abk", covariance, signs, signs)
    variance, *drift = np.hstack(sigma2)
    return Exposure(estimate, variance, np.abs(size), covariance, df, first, np.array(drift))
