"""Averages of cells. Their scores are added up by unit, and never held for every cell."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.estimand.localization import Localization
from rieszreg.estimand.thin import MERGE
from rieszreg.exceptions import FewClusters
from rieszreg.functionals.staggered.comparisons import CellFit, Comparisons
from rieszreg.functionals.staggered.periods import NEVER
from rieszreg.functionals.staggered.timing import Cell
from rieszreg.inference.hypotheses import JointTest, sup_test, wald_test
from rieszreg.inference.influence import Estimates, bessel
from rieszreg.inference.intervals import Inference
from rieszreg.inference.means import group_means, overall_mean, why_unmeasurable
from rieszreg.inference.scales import Mean, RatioScale, compared, weighted_sum
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import combine
from rieszreg.limits import HELD_VALUES, MIN_ARM, MIN_ARM_CLUSTERS, ROUNDING

# The shift of a Wald statistic, in standard deviations, that turns a level of 5% into about 7%.
_TOLERATED_SHIFT = 0.15

# The cells of one average. Each counts by its treated rows, times this number.
Shares = Mapping[Cell, float]


class CellAverage(NamedTuple):
    name: str
    estimates: Estimates | None  # in the groups of by= that have enough treated rows
    thin: dict[str, str]  # why each other group has none


class _Total(NamedTuple):
    """The score of one average, to which its cells are added."""

    score: Score
    reach: np.ndarray | None  # the records that it is over, in order, if not all
    levels: np.ndarray | None  # on a scale, the numerator of the treated's mean outcome


@dataclass(eq=False)
class Averages:
    """A *record* holds the rows of a unit that agree in weight, tilt and group."""

    comparisons: Comparisons
    localization: Localization
    variance: Variance
    uncompared: Mapping[str, str]  # why a group lacks a comparison
    remedy: str  # for too few clusters
    scale: RatioScale | None = None

    @cached_property
    def _record(self) -> np.ndarray:
        unit, local, n = self.comparisons.timing.unit, self.localization, self.variance.n
        if unit is None:
            return np.arange(n)
        varying = [self.variance.weights, local.tilt, local.by and local.by.codes]
        return combine([unit, *(pd.factorize(v)[0] for v in varying if v is not None)], n)

    @cached_property
    def _heads(self) -> np.ndarray:
        """The first row of each record, which carries its influence."""
        return np.unique(self._record, return_index=True)[1]

    @cached_property
    def _records(self) -> Variance:
        return self.variance.of(self._heads)

    def _reach(self, cells: Shares) -> np.ndarray | None:
        """Give the records that these cells can touch, or None for all.

        A cross-section's are the rows of the cells' periods, which are few of a long series.
        """
        timing = self.comparisons.timing
        periods = {period for cell in cells for period in (cell.base, cell.period)}
        if timing.unit is not None or 2 * len(periods) > len(timing.periods):
            return None
        return np.sort(np.concatenate([timing.by_period[t] for t in periods]), kind="stable")

    def of(self, wanted: Mapping[str, Shares]) -> Iterator[CellAverage]:
        """Estimate each named average, in the groups where it rests on enough treated rows."""
        repeats, names = len(self.comparisons.splits), deque(wanted)
        while names:
            totals, takers, held = {}, defaultdict(list), 0
            while names and 2 * held < HELD_VALUES:  # their estimates need room too
                name = names.popleft()
                reach = self._reach(wanted[name])
                n = self._records.n if reach is None else len(reach)
                outcome = np.zeros(n) if len(wanted[name]) == 1 else None
                zeros = np.zeros((repeats, n)), np.zeros((1, n))
                score = Score(*zeros, outcome=outcome, representer=np.zeros(n))
                totals[name] = _Total(score, reach, np.zeros((1, n)) if self.scale else None)
                held += (repeats + 2) * n
                for cell, share in wanted[name].items():
                    takers[cell].append((totals[name], share))
            for fit in self.comparisons.fit(takers):
                self._add(fit, takers[fit.cell])
            yield from (self._mean(name, total) for name, total in totals.items())

    def _add(self, fit: CellFit, takers: list[tuple[_Total, float]]) -> None:
        terms = [(fit.treated, fit.outcome, fit.effects, 1.0)]
        for arm in fit.arms:
            alpha = arm.part.sign * arm.alpha
            residuals = (arm.outcome - arm.held_out) * self._inflation(arm.part.rows)
            # A cluster's two periods cancel, so the later one stands for it in the corrections.
            cancels = self.variance.clusters and arm.part.arm.endswith("before")
            terms.append((arm.part, arm.outcome, alpha * residuals, 0.0 if cancels else alpha))
        for part, outcome, numerator, representer in terms:
            own = self._record[part.rows]
            for (score, reach, levels), share in takers:
                records = own if reach is None else reach.searchsorted(own)
                assert score.denominator is not None and score.representer is not None
                for total, values in zip(score.numerator, numerator, strict=True):
                    total[records] += share * values
                score.representer[records] += share * representer
                if part is fit.treated:
                    score.denominator[0, records] += share
                    if levels is not None:
                        levels[0, records] += share * part.level(self.comparisons.y)
                if score.outcome is not None:
                    score.outcome[records] = outcome

    def _inflation(self, rows: np.ndarray) -> float:
        """Residuals from an arm's own mean are too small by one degree of freedom."""
        if self.variance.plain or not self.comparisons.in_sample:
            return 1.0
        count = self.variance.effective_count(rows, self.variance.row_weights[rows])
        return float(np.sqrt(bessel(count))) if count > 1.5 else 1.0

    def _mean(self, name: str, total: _Total) -> CellAverage:
        (score, reach, levels), local = total, self.localization
        records, heads = self._records, self._heads
        if reach is not None:
            records, heads = records.of(reach), heads[reach]
        if local.tilt is not None:
            score = score.times(local.tilt[heads])
            levels = None if levels is None else levels * local.tilt[heads]
        codes = np.zeros(records.n, int) if local.by is None else local.by.codes[heads]
        treated, labels = np.flatnonzero(records.weighted(score.masses)), local.group_labels
        names = [f"{name}, {group}" if group else name for group in labels]
        thin = {labels[i]: why for i, why in why_unmeasurable(score, records, codes, names).items()}
        for code, group in enumerate(labels):
            own = treated[codes[treated] == code]
            if group in self.uncompared:
                thin[group] = self.uncompared[group]
            elif len(own) < MIN_ARM or any(c < MIN_ARM_CLUSTERS for c in records.counts_among(own)):
                thin[group] = FewClusters(
                    f"Too few clusters or rows: {names[code]} averages over too few treated rows, "
                    f"and needs {MIN_ARM} in {MIN_ARM_CLUSTERS} clusters. "
                    + (MERGE if group else self.remedy)
                )
        groups = np.flatnonzero([group not in thin for group in labels])
        if not len(groups):
            return CellAverage(name, None, thin)
        codes = np.where(np.isin(codes, groups), np.searchsorted(groups, codes), -1)
        names = [names[code] for code in groups]

        def means(score: Score) -> Estimates:
            if local.by is None:
                return overall_mean(score, records, name)
            return group_means(score, records, codes, names)

        estimates = means(score)
        if self.scale is not None and levels is not None:
            above = means(Score(levels, score.denominator))
            below = weighted_sum([(1.0, above), (-1.0, estimates)])
            both = Mean(above, is_bounded=False), Mean(below, is_bounded=False)
            ratios, lacking = compared(self.scale, estimates, *both, records, names)
            thin |= {labels[groups[i]]: why for i, why in lacking.items()}
            if ratios is None:
                return CellAverage(name, None, thin)
            estimates = ratios
        part = sparse.csr_array(estimates.parts[0][1])
        entries = part.data, heads[part.indices], part.indptr
        on_rows = sparse.csr_array(entries, shape=(part.shape[0], self.variance.n))
        corrections = estimates.corrections
        if not records.clusters:  # their units are then records, and must become rows
            corrections = [
                replace(c, factors={way: (heads[u], f) for way, (u, f) in c.factors.items()})
                for c in corrections
            ]
        estimates = replace(estimates, parts=[(None, on_rows)], corrections=corrections)
        return CellAverage(name, estimates, thin)

    def _suits_wald(self, cells: list[Cell]) -> bool:
        """Estimating the covariance of q means from n clusters adds q(q + 2)/n to the statistic."""
        timing, variance, local = self.comparisons.timing, self.variance, self.localization
        sizes = Counter(cell.cohort for cell in cells)
        sizes[NEVER] = len({(cell.base, cell.period) for cell in cells})
        weights = variance.row_weights if local.tilt is None else variance.weighted(local.tilt)
        groups = [group for group in local.group_labels if group not in self.uncompared]
        allowed = _TOLERATED_SHIFT * np.sqrt(2 * len(cells) * len(groups))
        for group in groups:
            in_group = local.rows_of(group, variance.n)
            for cohort, size in sizes.items():
                rows = in_group & (timing.cohort == cohort)
                count = variance.effective_count(rows, weights[rows])
                allowed -= size * (size + 2) / max(count, ROUNDING)
                if allowed < 0:
                    return False
        return True

    def pretrend_test(
        self, cells: list[Cell], event_study: Inference, hypothesis: str
    ) -> JointTest:
        """Test the `cells` before adoption by Wald's test, where each cohort has clusters enough.

        Otherwise take the largest |t| among the `event_study` before adoption and its mean.
        """
        timing, variance, groups = self.comparisons.timing, self.variance, []
        if self._suits_wald(cells):
            plain = replace(self, variance=replace(variance, plain=True), scale=None)
            found = plain.of({timing.label(cell): {cell: 1.0} for cell in cells})
            groups = [average.estimates for average in found if average.estimates]
        if not groups:
            count = len(event_study.values)
            # A steady drift shows in the mean long before it shows in any one period.
            rows = np.vstack([np.eye(count), np.full(count, 1 / count)])
            return sup_test(event_study.mapped(rows[: count + (count > 1)]), hypothesis)
        covariance = variance.spread(groups).covariance / bessel(variance.units)
        values = np.concatenate([group.values for group in groups])
        return wald_test(Inference(values, covariance), hypothesis)
