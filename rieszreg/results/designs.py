"""The tables, tests and curves that only some designs have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand import labels
from rieszreg.estimand.labels import DISTRIBUTIONS, SURVIVAL, Subtable
from rieszreg.estimand.protocols import HasTables
from rieszreg.exceptions import RieszError
from rieszreg.inference.hypotheses import JointTest
from rieszreg.report.canvas import Canvas, panels
from rieszreg.report.plots import plot_curves
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.parameters import Parameters
from rieszreg.results.trend_bounds import TrendBounds, trend_bounds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What each kind of curve shows, and the fit that has it.
_KINDS = {
    DISTRIBUTIONS: ("Share at or below", "qte(d) or qtt(d)"),
    SURVIVAL: ("Share surviving", "'Surv(time, event) ~ ate(d)'"),
}


class DesignResults(Parameters):
    """These are the members of `Results` for instruments, panels, quantiles and durations."""

    _fit: AssembledFit

    @property
    def first_stage(self) -> Parameters:
        """For `late`, `pliv` and a fuzzy `rd`: the instruments' or cut-off's effect on d."""
        if not len(self._fit.assembly.subtable(labels.FIRST_STAGE)):
            raise RieszError(
                "These results have no first stage, which only late, pliv or a fuzzy rd gives."
            )
        return self._fit.table(self._fit.assembly, labels.FIRST_STAGE)

    def test_overidentification(self) -> JointTest:
        """Test that the instruments of `pliv` all point to one effect, by Hansen's J.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> dml("y ~ pliv(d, z1, z2) | x", data).test_overidentification()
        """
        tests = self._fit.tests(labels.OVERIDENTIFICATION)
        if len(tests) > 1:
            raise RieszError("These results have several such tests, which summary() prints.")
        if not tests:
            raise RieszError(
                "There is no overidentifying restriction to test. That needs pliv(d, z1, z2, ...) "
                "with several instruments, and twice as many rows or clusters as instruments."
            )
        return tests[0]

    @property
    def group_time(self) -> Parameters:
        """For `did` with more than two periods: the effect for each cohort and period."""
        return self._fit.further(labels.GROUP_TIME)

    @property
    def by_cohort(self) -> Parameters:
        """For `did`: each cohort's effect after adoption, and their mean weighted by size."""
        return self._fit.further(labels.BY_COHORT)

    @property
    def by_period(self) -> Parameters:
        """For `did`: the effect on those treated in each period, and the mean of those rows."""
        return self._fit.further(labels.BY_PERIOD)

    @property
    def by_event_time(self) -> Parameters:
        """For `did`: the effect at each time from adoption on, and the mean of those rows."""
        return self._fit.further(labels.BY_EVENT_TIME)

    def test_pretrends(self) -> JointTest:
        """For `did`: test that every effect before adoption is zero.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> dml("y ~ did(d, time=year, unit=state) | 1", data).test_pretrends()
        """
        tests = self._fit.tests(labels.PRETRENDS)
        outcomes = self._fit.description.outcomes
        if len(tests) > 1 and outcomes:
            raise RieszError(
                "These results have a test of pre-trends for each outcome, which summary() prints. "
                f"For one, call by_outcome[{outcomes[0]!r}].test_pretrends()."
            )
        if len(tests) != 1:
            raise RieszError(
                f"test_pretrends() needs one did() with an estimate before adoption, and these "
                f"results have {len(tests)}. Add earlier periods, or fit each alone."
            )
        return tests[0]

    def trend_bounds(
        self, multiples: Any = (0.5, 1, 2), at: Any = 0, alpha: float = 0.05
    ) -> TrendBounds:
        """For `did`: give intervals that hold if trends are not quite parallel.

        Args:
            multiples: Bounds on each period's departure from parallel after adoption, as multiples
                of the largest before it.
            at: The event time of the effect, or a list of them for their mean.
            alpha: One minus the level.

        Returns:
            A frame with `lower` and `upper` for each multiple. It has `breakdown` and `plot()`.

        Examples:
            >>> result.trend_bounds([0.5, 1, 2], at=0).breakdown
        """
        return trend_bounds(self._fit, multiples, at, alpha)

    def distribution(self, alpha: float = 0.05) -> pd.DataFrame:
        """For `qte` and `qtt`: give each arm's P(Y ≤ point), with limits as in `band()`.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A frame with a row for each arm and point.

        Examples:
            >>> dml("y ~ qte(d) | x", data).distribution()
        """
        return _arm_curves(self._fit, DISTRIBUTIONS, alpha)

    def plot_distribution(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """For `qte` and `qtt`: draw each arm's distribution function with both bands.

        Args:
            alpha: One minus the confidence level.
            ax: Axes to draw on. By default, new ones.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The matplotlib axes.

        Examples:
            >>> dml("y ~ qte(d) | x", data).plot_distribution()
        """
        return self._plot_arms(DISTRIBUTIONS, alpha, ax, label, color)

    def survival(self, alpha: float = 0.05) -> pd.DataFrame:
        """For `Surv(time, event)`: give each arm's P(T > point), with limits as in `band()`.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A frame with a row for each arm and time.

        Examples:
            >>> dml("Surv(t, died) ~ ate(d) | x", data).survival()
        """
        return _arm_curves(self._fit, SURVIVAL, alpha)

    def plot_survival(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """For `Surv(time, event)`: draw each arm's survival curve with both bands.

        Args:
            alpha: One minus the confidence level.
            ax: Axes to draw on. By default, new ones.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The matplotlib axes.

        Examples:
            >>> dml("Surv(t, died) ~ ate(d) | x", data).plot_survival()
        """
        return self._plot_arms(SURVIVAL, alpha, ax, label, color)

    def _plot_arms(
        self, kind: Subtable, alpha: float, ax: Axes | None, label: str | None, color: Any
    ) -> Axes:
        drawn = []
        for fit, panel in self._in_panels(ax, height=3.0):
            band = _arm_curves(fit, kind, alpha)
            canvas = Canvas(panel, label, color)
            xlabel = fit.pools[0].heading.axis or fit.main._description.measured
            few = band["point"].nunique() < 12
            own = plot_curves(canvas, band, xlabel, _KINDS[kind][0], discrete=few, alpha=alpha)
            own.set_yticks(np.linspace(0, 1, 5))
            if not few:
                own.locator_params("x", nbins=5)
            drawn.append(own)
        return drawn[0]

    def _in_panels(self, ax: Axes | None, height: float) -> list[tuple[AssembledFit, Axes | None]]:
        """Pair each outcome with axes of its own, since their units differ."""
        made = panels(ax, list(self._fit.specification.outcomes.values()), height)
        if made is None:
            return [(self._fit, ax)]
        return [(AssembledFit(*self._fit.of_outcome(i)), panel) for i, panel in enumerate(made)]


def _arm_curves(fit: AssembledFit, kind: Subtable, alpha: float) -> pd.DataFrame:
    """Give each curve's points, with limits that are simultaneous over all curves."""
    sections = {}
    for pool in fit.pools:
        if not isinstance(pool.estimand, HasTables):
            continue
        for section in pool.estimand.table(pool, kind)[0]:
            # Several contrasts share their reference arm, which is listed once.
            first, tilt = section.labels[0], pool.estimand.localization.given.get("tilt")
            name = first.family + ("" if tilt is None else f", tilt={tilt.label}")
            sections[name, first.group, pool.heading.point] = section
    if not sections:
        raise RieszError(f"These results hold no {kind.title.lower()}. Fit {_KINDS[kind][1]}.")
    assembly = assemble(list(sections.values()), fit.assembly.variance)
    band = pd.DataFrame(assembly.inference.band(alpha)).clip(0, 1)
    curves = [
        ", ".join(filter(None, [name, label.group]))
        for (name, *_), section in sections.items()
        for label in section.labels
    ]
    band.insert(0, "point", [label.point for label in assembly.labels])
    order = np.argsort(pd.factorize(np.array(curves))[0], kind="stable")
    return band.assign(curve=curves).iloc[order].reset_index(drop=True)
