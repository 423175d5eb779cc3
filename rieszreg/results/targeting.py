"""Whether predicted effects mean anything: effects by predicted group, and the targeting curve."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.labels import Label, Section
from rieszreg.estimand.means import mixing_of
from rieszreg.exceptions import DataError, RieszError, suggest
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import Inference, upper_tail
from rieszreg.inference.means import overall_mean
from rieszreg.inference.mixing import hats
from rieszreg.inference.notes import Advice, Note
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import Split
from rieszreg.limits import MIN_ARM, ROUNDING
from rieszreg.report.canvas import Canvas
from rieszreg.report.plots import plot_curves, plot_forest
from rieszreg.report.summary import Summary
from rieszreg.results.assembly import assemble
from rieszreg.results.parameters import Parameters
from rieszreg.results.prediction import RowEffects, choose_one

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STEPS = 20  # of the curve, and no group is finer than a step
SHARES = np.arange(1, STEPS) / STEPS
_KINDS = ("curve", "groups")


class Ranking:
    """Each row and its ties span the shares from `start` to `stop` of their fold, highest first."""

    def __init__(self, priority: np.ndarray, fold: np.ndarray, masses: np.ndarray) -> None:
        """Rank within folds, since each has a model of its own. All arrays are over the rows."""
        self.start = np.zeros(len(fold))
        self.stop = np.ones(len(fold))
        for k in np.flatnonzero(np.bincount(fold, masses)):
            rows = np.flatnonzero(fold == k)
            tie = np.unique(-priority[rows], return_inverse=True)[1]
            ends = np.append(0, np.bincount(tie, masses[rows]).cumsum())
            self.start[rows] = ends[tie] / ends[-1]
            self.stop[rows] = ends[tie + 1] / ends[-1]

    def in_top(self, share: float) -> np.ndarray:
        """Give each row's chance of being in the top share, if ties are broken at random."""
        if share > 1 - ROUNDING:
            return np.ones(len(self.start))
        return np.clip((share - self.start) / np.maximum(self.stop - self.start, ROUNDING), 0, 1)

    def group_effects(self, score: Score, variance: Variance, count: int) -> list[Estimates]:
        """Estimate the mean effect in each of `count` equal groups, from the lowest ranked up."""
        effects = []
        for g in reversed(range(count)):
            members = self.in_top((g + 1) / count) - self.in_top(g / count)
            effects.append(overall_mean(score.times(members), variance, "A predicted group"))
        return effects

    def curve(self, score: Score, variance: Variance) -> list[Estimates]:
        """Estimate TOC(q) = E[effect | top share q] − E[effect] at SHARES, and then its area.

        The contrast's weights sum to zero, so any constant may be taken from the effects. Taking
        the effect at the cut makes the influence allow for the noise in where the cut falls.
        """
        numerator = averaged(score.numerator)
        masses = score.masses
        step = 1 / STEPS

        def mean(terms: np.ndarray, contrast: np.ndarray) -> Estimates:
            alpha = None if score.representer is None else score.representer * contrast
            contrasted = replace(score, numerator=terms, representer=alpha)
            return overall_mean(contrasted, variance, "The targeting curve")

        points, area, area_contrast = [], np.zeros_like(score.numerator), np.zeros(variance.n)
        for share in SHARES:
            near = variance.weighted(self.in_top(share + step) - self.in_top(share - step))
            contrast = self.in_top(share) / share - 1
            terms = contrast * (score.numerator - masses * (near @ numerator) / (near @ masses))
            points.append(mean(terms, contrast))
            area += step * terms
            area_contrast += step * contrast
        return [*points, mean(area, area_contrast)]


def _in_sequence(split: Split) -> tuple[Split, np.ndarray]:
    """Train each fold on earlier ones alone, and mark the rows whose fold has any."""
    earlier = np.tril(split.train)
    ranked = earlier.sum(axis=1) > 0
    return Split(split.fold, np.where(ranked[:, None], earlier, split.train)), ranked[split.fold]


class Targeting(Parameters):
    """It holds the effect in each predicted group, and the area under the targeting curve.

    The curve is TOC(q) = E[effect | the share q with the largest predictions] − E[effect]. The
    summary gives the groups, the area and the test.
    """

    def __init__(self, effects: list[RowEffects], learner: Any, groups: int) -> None:
        effect = effects[0]
        effect.check_is_an_effect("targeting()")
        if len(effects) > 1:
            raise choose_one(effects, "targeting()")
        if not isinstance(groups, Integral) or not 2 <= groups <= STEPS:
            raise RieszError(f"groups={groups!r} must be a whole number from 2 to {STEPS}.")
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
        ranking = Ranking(priority, split.fold, masses)

        def estimate(each: Score) -> list[Estimates]:
            each = each.times(ranked * 1.0)
            return ranking.group_effects(each, variance, groups) + ranking.curve(each, variance)

        if mixing := mixing_of(effect.pool):
            rows = np.flatnonzero(ranked)
            splines = hats((ranking.start + ranking.stop)[rows], rows, variance.n)
            unmixed = mixing.unmixed(effect.pool.score, np.vstack([splines, ~ranked]))
            found = list(map(unmixed.with_noise, estimate(unmixed.score), estimate(unmixed.missed)))
        else:
            found = estimate(effect.pool.score)
        ends = {1: " (lowest)", groups: " (highest)"}
        names = [f"group {g}{ends.get(g, '')}" for g in range(1, groups + 1)]
        labels = [Label(name, effect.name, name, local=True) for name in names]
        labels += [Label(f"top {share:.0%}", local=True) for share in SHARES]
        labels.append(Label("area under the curve", local=True))
        sections = [Section([label], each) for label, each in zip(labels, found, strict=True)]
        assembly = assemble(sections, variance)
        self._curve: Inference = assembly.inference.subset(groups + np.arange(len(SHARES)))

        source = "the regression" if learner is None else type(learner).__name__
        facts = {"Predictions": source, "Rows ranked": f"{ranked.sum():,}"}
        about = effect.described(f"Targeting by the predicted {effect.name}", facts)
        about.notes.append(
            "Each fold is ranked by predictions learned on earlier folds alone. Those learned on "
            "all rows should do at least as well."
        )
        if (ranking.stop - ranking.start).min() == 1:
            advice = Advice(" Try another learner=.")
            about.notes.append(Note.of("The predictions are the same for all rows.", advice))
        super().__init__(*assembly.take(np.r_[:groups, len(labels) - 1]), about)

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

    def _complete(self, summary: Summary) -> None:
        table = summary.panels.pop("")
        summary.panels["Effect by predicted group"] = table[:-1]
        summary.panels["Targeting curve"] = table[-1:]
        summary.notes.append(repr(self.test_constant()))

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
