"""The results of a fit, as users see them. The modules beside this one do the work."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from rieszreg.data.threads import blas_threads
from rieszreg.estimand.contract import Pool
from rieszreg.estimand.queries import has_own_bandwidth
from rieszreg.inference.hypotheses import JointTest
from rieszreg.report.interop import TableColumn
from rieszreg.report.summary import Summary
from rieszreg.results import curves, nuisances, reporting
from rieszreg.results.attrition_bounds import AttritionBounds, lee_bounds
from rieszreg.results.designs import DesignResults
from rieszreg.results.diagnostics import Diagnostics
from rieszreg.results.fit import AssembledFit
from rieszreg.results.policy import Policy
from rieszreg.results.prediction import RowEffects, predict
from rieszreg.results.projection import Projection
from rieszreg.results.sensitivity import Benchmarks, Scenario, Sensitivity
from rieszreg.results.targeting import Targeting
from rieszreg.specification.specification import Specification

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def callers_names() -> Mapping[str, Any]:
    """Give the variables where the user's code called the package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in ("rieszreg.api", __name__):
        frame = frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals)


class Results(DesignResults):
    """It holds the debiased estimates, with the cross-fitted functions behind them."""

    def __init__(self, specification: Specification, pools: list[Pool]) -> None:
        self._fit = AssembledFit(specification, pools)
        self._pools = pools
        main = self._fit.main
        super().__init__(main._labels, main._inference, main._scores, main._description)

    @property
    def plan(self) -> pd.DataFrame:
        """This lists each `choice` that the fit made itself, with its `reason` and `override`."""
        return self._fit.plan.with_choices(nuisances.link_choices(self._fit)).frame()

    @property
    def by_outcome(self) -> dict[str, Results]:
        """This dict holds each outcome's own results, under its name. Nothing is refitted."""
        outcomes = enumerate(self._fit.description.outcomes)
        each = {name: Results(*self._fit.of_outcome(i)) for i, name in outcomes}
        return each or {self.outcome: self}

    @property
    def riesz(self) -> pd.Series | pd.DataFrame:
        """This is α̂ on each row, with a column for each functional if several."""
        return nuisances.by_row(self._fit, lambda pool, each: pool.representer(each), shared=False)

    @property
    def fittedvalues(self) -> pd.Series | pd.DataFrame:
        """This is the out-of-fold regression γ̂ on each row, in the outcome's range."""
        return nuisances.fitted_values(self._fit)

    @property
    def resid(self) -> pd.Series | pd.DataFrame:
        """This is Y − γ̂ on each row: the outcome less `fittedvalues`."""
        return nuisances.residuals(self._fit)

    def estimators(self) -> pd.DataFrame:
        """Give the least-squares, plug-in, weighting and doubly robust estimates.

        `least_squares` is the textbook estimate on the controls as written, with the fit's weights
        and fixed effects: the treatment's coefficient, two-stage least squares where there is an
        instrument, or else the functional of that regression. With by=, the treatment is
        interacted with the groups. It is NaN for `did`, and where least squares has no answer.

        `se` belongs to the doubly robust estimate. The plug-in and weighting ones have none, as
        each carries the bias of one regularized fit.

        Returns:
            A frame with a row for each estimate, and a column for each estimator.

        Examples:
            >>> result.estimators()["least_squares"]
        """
        return nuisances.estimators(self._fit)

    @blas_threads(1)
    def diagnostics(self) -> Diagnostics:
        """Measure balance, the spread of α̂, influential rows, held-out fit and selected terms.

        For `rd`, test the density and each control for a jump, and vary the bandwidth.

        Returns:
            The checks, which print and plot.

        Examples:
            >>> result.diagnostics().balance
        """
        return Diagnostics(self._fit)

    @blas_threads(1)
    def sensitivity(
        self,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        rho: float = 1.0,
        *,
        benchmark: Benchmarks = None,
        alpha: float = 0.05,
        null: float = 0.0,
        refine: bool = True,
    ) -> Sensitivity:
        """Bound each average's bias from a confounder by |ρ|·√(cf_y·cf_d / (1 − cf_d))·√(σ²ν²).

        Args:
            cf_y: The share of the outcome's residual variance that the confounder explains.
            cf_d: The share of the representer's variance that it accounts for.
            rho: The correlation of the two errors that it causes. 1 is the worst case.
            benchmark: Controls to refit without, one at a time. An inner list goes out together.
            alpha: One minus the level of each one-sided confidence limit.
            null: The value that the robustness value is measured against.
            refine: Let α̂ bend in a second stage. Without it the bounds tend to be too tight.

        Returns:
            The bounds, robustness values and benchmarks.

        Examples:
            >>> result.sensitivity(cf_y=0.04, benchmark="income").bounds
        """
        return Sensitivity(self._fit, Scenario(cf_y, cf_d, rho, alpha, null), benchmark, refine)

    @blas_threads(1)
    def attrition_bounds(self) -> AttritionBounds:
        """Give Lee's (2009) bounds on the effect for those who have an outcome in either arm.

        They assume only that the treatment moves everyone's chance of being seen the same way.

        Returns:
            A row for the lower bound and one for the upper, with `effect_interval()`.

        Examples:
            >>> dml("wage ~ ate(trained) | age + educ", data).attrition_bounds().summary()
        """
        return lee_bounds(self._fit)

    def project(self, terms: str) -> Projection:
        """Project the effect on some controls by least squares, such as `"age + educ"`.

        Args:
            terms: The right-hand side of a formula, in the controls.

        Returns:
            The coefficients, which can also `predict`.

        Examples:
            >>> result.project("age + educ").summary()
        """
        return Projection(self._fit, terms, callers_names())

    @blas_threads(1)
    def predict(self, frame: Any = None, *, learner: Any = None) -> pd.Series | pd.DataFrame:
        """Estimate each row's effect, given its controls. Several effects get a column each.

        Args:
            frame: New rows, which need only the controls. A row that lacks a value gets NaN.
                Without it, the fit's own rows are predicted out of fold.
            learner: A scikit-learn regressor to fit to the scores, in place of the regression.

        Returns:
            A Series over the rows, or a frame for several effects.

        Examples:
            >>> result.predict(data.head())
        """
        return predict(RowEffects.among(self._fit, None), frame, learner)

    @blas_threads(1)
    def targeting(
        self, *, learner: Any = None, groups: int = 4, effect: str | None = None
    ) -> Targeting:
        """Check, out of fold, whether rows with larger predictions have larger effects.

        Args:
            learner: As for `predict`.
            groups: The number of equal groups by predicted effect, from 2 to 20.
            effect: The label or the outcome of the effect to check, where there are several.

        Returns:
            The effect in each predicted group, and the targeting curve.

        Examples:
            >>> result.targeting(groups=5).plot()
        """
        return Targeting(RowEffects.among(self._fit, effect), learner, groups)

    @blas_threads(1)
    def policy(
        self,
        cost: float | Mapping[Any, float] = 0,
        depth: int = 2,
        *,
        using: str | Sequence[str] | None = None,
        effect: str | None = None,
    ) -> Policy:
        """Learn a tree that says whom to treat, and estimate its gain out of fold.

        Args:
            cost: The cost of treating a row, in the outcome's units, or a dict of it by arm.
            depth: The most conditions that may decide a row, from 1 to 4.
            using: The controls that the rule may use. By default, all.
            effect: The label, call or outcome of the effect to act on, where there are several.

        Returns:
            The rule, with its gains.

        Examples:
            >>> result.policy(cost=8, using=["age", "income"]).rule
        """
        return Policy(RowEffects.among(self._fit, effect), cost, depth, using)

    def band(
        self,
        alpha: float = 0.05,
        *,
        bandwidth: float | None = None,
        smoothness: float | None = None,
    ) -> pd.DataFrame:
        """Give simultaneous (`lower`, `upper`) and pointwise limits at each point or group.

        Args:
            alpha: One minus the level.
            bandwidth: The half-width of the windows, in place of the data-driven one.
            smoothness: A bound M on |θ″|. The band then allows for the worst bias of such a curve.

        Returns:
            A frame with a row for each point or group.

        Examples:
            >>> dml("y ~ ate(d, along=age) | x", data).band()
        """
        return curves.band(self._fit, alpha, bandwidth, smoothness)

    def test_zero(self) -> JointTest:
        """Test that the curve is zero at every point, by the largest |t|.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> dml("y ~ ate(d, along=age) | x", data).test_zero()
        """
        return curves.test_zero(self._fit)

    def test_constant(self) -> JointTest:
        """Test that each curve is flat, by the largest |t| of a point less the curve's mean.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> dml("y ~ ate(d, along=age) | x", data).test_constant()
        """
        return curves.test_constant(self._fit)

    def plot(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        bandwidth: float | None = None,
        smoothness: float | None = None,
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """Draw a curve with both bands and the data's density, or else a forest plot.

        For one `rd`, draw binned means and the line on each side. On axes that hold another
        result, it is drawn beside that one, with `label` in the legend. Up to 12 outcomes get a
        panel each, of which the first is returned.

        Args:
            alpha: One minus the confidence level.
            ax: Axes to draw on. By default, new ones.
            bandwidth: As for `band`.
            smoothness: As for `band`.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The matplotlib axes.

        Examples:
            >>> second.plot(ax=first.plot(label="Men"), label="Women")
        """
        rows = len(self.params) / len(self._fit.specification.outcomes)
        binned = any(has_own_bandwidth(pool.estimand) for pool in self._pools)
        height = 3.0 if binned or len(self._fit.on_curve) else 1.2 + 0.32 * rows
        drawn = [
            curves.plot(fit, alpha, panel, bandwidth, smoothness, label, color)
            for fit, panel in self._in_panels(ax, height)
        ]
        return drawn[0]

    def _table_columns(self, alpha: float) -> list[TableColumn]:
        if self._fit.description.outcomes:
            return reporting.outcome_columns(self._fit, alpha)
        return [reporting.table_column(self._fit, alpha)]

    def _complete(self, summary: Summary) -> None:
        reporting.complete(summary, self._fit)
