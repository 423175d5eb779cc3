"""Two estimated means compared by their ratio, or by that of their odds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rieszreg.inference.influence import Estimates, corrections_of
from rieszreg.inference.variance import Variance

_CLEAR = 2.0  # standard errors between zero and a divisor that could be negative


class RatioScale(NamedTuple):
    """An effect is floor + (null − floor) × a ratio, so its null stands for a ratio of one."""

    words: str  # beside a row's name in a table
    meaning: str
    null: float = 1.0
    floor: float = 0.0
    of_odds: bool = False

    def rest(self, means: np.ndarray) -> np.ndarray | float:
        return 1 - means if self.of_odds else 1.0

    def height(self, above: np.ndarray, below: np.ndarray) -> np.ndarray:
        """Give the effect that compares two means, less the floor."""
        return (self.null - self.floor) * above / self.rest(above) / below * self.rest(below)

    def of(self, effects: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Put differences on this scale, or give NaN where the reference mean is not positive."""
        below = np.where(references > 0, references, np.nan)
        return self.floor + self.height(below + effects, below)

    @property
    def note(self) -> str:
        return (
            f"{self.meaning} It is tested against {self.null:g}, which is no effect. Its tests and "
            "intervals use the log of the ratio."
        )


_RATIO = "A ratio divides the mean under treatment by the reference mean."
_ODDS = "An odds ratio compares the odds of the two mean outcomes."
_PERCENT = "An effect in percent is 100·(ratio of means − 1)."
SCALES = {
    "ratio": RatioScale("ratio", _RATIO),
    "odds": RatioScale("odds ratio", _ODDS, of_odds=True),
    "percent": RatioScale("percent", _PERCENT, null=0.0, floor=-100.0),
}


def weighted_sum(
    terms: Sequence[tuple[np.ndarray | float, Estimates]], rows: np.ndarray | None = None
) -> Estimates:
    """Add like estimates, each times its slopes, and keep some `rows`. No correction is kept."""
    first = terms[0][1]
    rows = np.arange(len(first.values)) if rows is None else rows
    by_repeat, plain, mixed, outside = [], [], [], dict[int, np.ndarray]()
    for slopes, estimates in terms:
        taking = sparse.diags_array(slopes * np.ones(len(first.values)), format="csr")[rows]
        by_repeat.append(estimates.by_repeat @ taking.T)
        plain += [taking @ part for mix, part in estimates.parts if mix is None]
        mixed += [(taking @ mix, part) for mix, part in estimates.parts if mix is not None]
        for key, influence in estimates.outside.items():
            outside[key] = outside.get(key, 0.0) + taking @ influence
    parts = [(None, reduce(add, plain))] if plain else []
    support = None if first.support is None else first.support[rows]
    return Estimates(reduce(add, by_repeat), parts + mixed, outside, support)


class Mean:
    """One of the two means behind each of k effects.

    Where events are few, its variance counts half an event more, and its centre is at least that
    half. To add it to every centre would raise the smaller arm's mean, and so reject too often.
    """

    def __init__(self, estimates: Estimates, is_bounded: bool) -> None:
        """It `is_bounded` if it is an average of outcomes that are never negative."""
        self.estimates, self.is_bounded = estimates, is_bounded
        whole = np.array([(each.shift, each.variance) for each in corrections_of([estimates])])
        self.shifts, self.added_variance = whole.T * is_bounded / 2
        # An arm without events has a mean of zero, though its estimate can stray below.
        self.values = np.where(self.shifts > 0, estimates.values.clip(0), estimates.values)
        self.centres = np.where(self.shifts > 0, np.maximum(self.values, self.shifts), self.values)

    def why_unusable(self, scale: RatioScale, variance: Variance, is_below: bool) -> dict[int, str]:
        """Say which means have no logarithm, or no odds, that the data can measure."""
        values, shifts = self.values, self.shifts
        spread = variance.spread([replace(self.estimates, corrections=())])
        errors = np.sqrt(spread.covariance.diagonal())
        # An average of positive values exceeds its standard error, unless it is adjustment alone.
        is_noisy_divisor = is_below and not self.is_bounded
        margins = errors * (_CLEAR if is_noisy_divisor else np.where(shifts, 0.0, 1 / _CLEAR))
        reasons = {}
        for i, (value, shift, least) in enumerate(zip(values, shifts, margins, strict=True)):
            shown = f"{value:.3g} (standard error {errors[i]:.2g})"
            if shift > 0 and is_below and value < shift:
                reasons[i] = f"{shown}, with next to no events: too near zero to divide by"
            elif value + max(shift, 0) <= 0:
                reasons[i] = f"{shown}, which is not positive"
            elif value < least:
                use = "to divide by" if is_below else "for a ratio"
                reasons[i] = f"{shown}, too near zero {use}"
            elif scale.of_odds and 1 - value <= max(least, -shift):
                reasons[i] = f"{shown}, too near one to have odds"
        return reasons


def compared(
    scale: RatioScale,
    effects: Estimates,
    above: Mean,
    below: Mean,
    variance: Variance,
    names: Sequence[str],
) -> tuple[Estimates | None, dict[int, str]]:
    """Put effects on a scale. Give those that have a value there, and why each other has none.

    `effects` are the differences of the means, and lend their small-sample corrections.
    """
    reasons = {}
    for mean, whose in ((above, "mean under treatment"), (below, "reference mean")):
        for i, why in mean.why_unusable(scale, variance, mean is below).items():
            reasons[i] = (
                f"{names[i]} compares two means, but the {whose} is {why}. Leave out scale= to "
                "estimate their difference."
            )
    rows = np.setdiff1d(np.arange(len(names)), list(reasons))
    if not len(rows):
        return None, reasons
    with np.errstate(divide="ignore", invalid="ignore"):  # in the rows that are left out
        values = scale.height(above.values, below.values)
        centres = scale.height(above.centres, below.centres)
        up, down = (centres / (mean.centres * scale.rest(mean.centres)) for mean in (above, below))
        added = up**2 * above.added_variance + down**2 * below.added_variance
        hidden = (up**2 + down**2) / 2 * effects.extra_variance
        linear = weighted_sum([(up, above.estimates), (-down, below.estimates)], rows)
    own = corrections_of([effects])
    corrections = [
        replace(own[i], shift=centres[i] - values[i], variance=added[i], bias=up[i] * own[i].bias)
        for i in rows
    ]
    by_repeat = linear.by_repeat - linear.values + values[rows] + scale.floor
    estimates = replace(linear, by_repeat=by_repeat, extra_variance=hidden[rows])
    return replace(estimates, corrections=corrections), reasons
