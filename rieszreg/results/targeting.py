"""Whether predicted effects mean anything: effects by predicted group, and the targeting curve."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.labels import Label, Section
from rieszreg.estimand.means import mixing_of
from rieszreg.exceptions import DataError, RieszError, suggest
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference, upper_tail
from rieszreg.inference.notes import Advice, Note
from rieszreg.inference.scores import averaged
from rieszreg.inference.targeting import SHARES, Ranking, ranked_effects
from rieszreg.learners.folds import Split
from rieszreg.limits import MIN_ARM
from rieszreg.report.canvas import Canvas
from rieszreg.report.plots import plot_curves, plot_forest
from rieszreg.report.summary import Summary
from rieszreg.results.assembly import assemble
from rieszreg.results.description import Description
from rieszreg.results.parameters import Parameters
from rieszreg.results.prediction import RowEffects

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_GROUPS = 20
AREA = "area under the curve"
_KINDS = ("curve", "groups")


def _in_sequence(split: Split) -> tuple[Split, np.ndarray]:
    """Train each fold on earlier ones alone, and mark the rows whose fold has any."""
    earlier = np.tril(split.train)
    ranked = earlier.sum(axis=1) > 0
    return Split(split.fold, np.where(ranked[:, None], earlier, split.train)), ranked[split.fold]


class Targeting(Parameters):
    """It holds the effect in each predicted group, and the area under the targeting curve.

    The curve is TOC(q) = E[effect | the share q with the largest predictions] − E[effect].
    """

    def __init__(self, effect: RowEffects, about: Description, learner: Any, groups: int) -> None:
        if not isinstance(groups, Integral) or not 2 <= groups <= MAX_GROUPS:
            raise RieszError(f"groups={groups!r} must be a whole number from 2 to {MAX_GROUPS}.")
        split, ranked = _in_sequence(effect.split)
        variance, score = effect.pool.variance, effect.pool.score.times(ranked * 1.0)
        masses = variance.weighted(score.masses).clip(0)
        fewest = min(np.count_nonzero(ranked & rows) for rows in [masses > 0, *effect.pool.arms])
        if fewest < MIN_ARM * groups:
            raise DataError(
                f"{groups} groups need {MIN_ARM * groups} rows to rank in each arm, but "
                f"{effect.name} leaves {fewest}. Pass fewer groups, or add rows."
            )
        # Rounding error must not rank rows whose predictions are equal.
        unit = 1e-7 * averaged(score.numerator).std()
        priority = np.round(effect.priorities(learner, split) / (unit or 1.0))
        ranking = Ranking.of(priority, split.fold, masses)

        ends = {1: " (lowest)", groups: " (highest)"}
        names = [f"group {g}{ends.get(g, '')}" for g in range(1, groups + 1)]
        labels = [Label(name, effect.name, name, local=True) for name in names]
        labels += [Label(f"top {share:.0%}", local=True) for share in SHARES]
        labels.append(Label(AREA, local=True))
        mixing = mixing_of(effect.pool)
        estimates = ranked_effects(effect.pool.score, variance, ranking, ranked, groups, mixing)
        sections = [Section([label], each) for label, each in zip(labels, estimates, strict=True)]
        assembly = assemble(sections, variance)
        self._curve: Inference = assembly.inference.subset(groups + np.arange(len(SHARES)))

        source = "the regression" if learner is None else type(learner).__name__
        facts = {"Predictions": source, "Rows ranked": f"{ranked.sum():,}"}
        notes = [
            *effect.population,
            "Each fold is ranked by predictions learned on earlier folds alone. Those learned on "
            "all rows should do at least as well.",
        ]
        if (ranking.stop - ranking.start).min() == 1:
            notes.append(
                Note.of(
                    "The predictions are the same for all rows.", Advice(" Try another learner=.")
                )
            )
        title = f"Targeting by the predicted {effect.name}"
        about = replace(about, title=title, facts=about.facts | facts, notes=notes)
        rows = np.append(np.arange(groups), len(labels) - 1)
        shown, scores = [labels[i] for i in rows], partial(assembly.scores, rows)
        super().__init__(shown, assembly.inference.subset(rows), scores, about)

    def band(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the curve at the shares 0.05 to 0.95, with simultaneous and pointwise limits.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A frame with a row for each share.

        Examples:
            >>> result.targeting().band()
        """
        return pd.DataFrame({"point": SHARES} | self._curve.band(alpha))

    def test_constant(self) -> JointTest:
        """Test that the effect is constant, against a positive area. The test is one-sided."""
        statistic, df = self._inference.statistics[-1], self._inference.df[-1]
        pvalue = float(upper_tail(statistic, df)) if self._inference.values[-1] else 1.0
        return JointTest("the effect is constant", "one-sided t", float(statistic), pvalue)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Give the groups, the area and the test, with `as_text()`, `as_latex()` and the like.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A `Summary`, which prints as text, HTML, LaTeX or Markdown.
        """
        table = self._inference.table(self._names, alpha)
        panels = {"Effect by predicted group": table[:-1], "Targeting curve": table[-1:]}
        return self._summary(panels, {}, [repr(self.test_constant())], alpha)

    def plot(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        kind: str = "curve",
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """Draw the targeting curve with both bands, or with `kind="groups"` the groups' effects.

        Args:
            alpha: One minus the confidence level.
            ax: Axes to draw on. By default, new ones.
            kind: "curve" or "groups".
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The matplotlib axes.

        Examples:
            >>> result.targeting().plot(kind="groups")
        """
        if kind not in _KINDS:
            raise RieszError(f"kind={kind!r} names no plot. {suggest(str(kind), _KINDS)}")
        if kind == "groups":
            groups = self._inference.subset(np.arange(len(self._labels) - 1))
            rows = pd.DataFrame(groups.band(alpha), self._names[:-1])
            xlabel = self._quantity(self._labels[:-1])
            return plot_forest(Canvas(ax, label, color), rows, xlabel, "Predicted effect", alpha)
        band = self.band(alpha)
        band.loc[len(band)] = dict.fromkeys(band, 0.0) | {"point": 1.0}
        xlabel = "Share of rows, from the largest predicted effect down"
        ylabel = f"Effect on {self._description.measured}, less the average"
        return plot_curves(Canvas(ax, label, color), band, xlabel, ylabel, alpha=alpha)
