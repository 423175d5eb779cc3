"""A joint test that every effect before adoption is zero."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from rieszreg.functionals.staggered.averages import Averages
from rieszreg.functionals.staggered.timing import NEVER, Cell
from rieszreg.inference.hypotheses import JointTest, sup_test, wald_test
from rieszreg.inference.intervals import Inference
from rieszreg.limits import ROUNDING

# The shift of a Wald statistic, in standard deviations, that turns a level of 5% into about 7%.
_TOLERATED_SHIFT = 0.15


def _shift(averages: Averages, cells: list[Cell]) -> float:
    """Estimating the covariance of q means from n clusters adds q(q + 2)/n to a Wald statistic."""
    timing, variance, local = averages.comparisons.timing, averages.variance, averages.localization
    sizes = Counter(cell.cohort for cell in cells)
    sizes[NEVER] = len({(cell.base, cell.period) for cell in cells})
    weights = variance.weighted(np.ones(variance.n) if local.tilt is None else local.tilt)
    groups = [group for group in local.group_labels if group not in averages.uncompared]
    allowed = np.sqrt(2 * len(cells) * len(groups))
    shift = 0.0
    for group in groups:
        in_group = local.rows_of(group, variance.n)
        for cohort, size in sizes.items():
            rows = in_group & (timing.cohort == cohort)
            count = variance.effective_count(rows, weights[rows])
            shift += size * (size + 2) / max(count, ROUNDING) / allowed
            if shift > _TOLERATED_SHIFT:
                return shift
    return shift


def pretrend_test(
    averages: Averages, cells: list[Cell], event_study: Inference, hypothesis: str
) -> JointTest:
    """Test the `cells` before adoption by Wald's test, where each cohort has clusters enough.

    Otherwise take the largest |t| among the `event_study` before adoption and its mean.
    """
    timing, variance = averages.comparisons.timing, averages.variance
    groups = []
    if _shift(averages, cells) <= _TOLERATED_SHIFT:
        plain = replace(averages, variance=replace(variance, plain=True), scale=None)
        found = plain.of({timing.label(cell): {cell: 1.0} for cell in cells})
        groups = [average.estimates for average in found.values() if average.estimates]
    if not groups:
        count = len(event_study.values)
        # A steady drift shows in the mean long before it shows in any one period.
        rows = np.vstack([np.eye(count), np.full(count, 1 / count)])
        return sup_test(event_study.mapped(rows[: count + (count > 1)]), hypothesis)
    units = min(variance.cluster_counts, default=variance.n)
    covariance = variance.spread(groups).covariance * (1 - 1 / units)
    values = np.concatenate([group.values for group in groups])
    zeros = np.zeros(len(values))
    return wald_test(Inference(values, covariance, zeros + np.inf, zeros, zeros, zeros), hypothesis)
