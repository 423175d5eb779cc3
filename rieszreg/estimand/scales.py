"""scale=, which reports an effect as a ratio of the two means that it is the difference of.

An estimand that has a `reference` passes through `on_scale`, and `Average` does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.estimand import curves
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.curves import Localized, Unmoved
from rieszreg.estimand.labels import Section
from rieszreg.estimand.means import averages
from rieszreg.estimand.protocols import ComparesMeans
from rieszreg.estimand.queries import with_design, with_wording
from rieszreg.estimand.thin import left_out_note
from rieszreg.exceptions import DataError, FormulaError, listing, span
from rieszreg.inference.influence import Estimates
from rieszreg.inference.scales import SCALES, Mean, RatioScale, compared, weighted_sum
from rieszreg.inference.scores import Score, averaged

ONLY_FOR_DIFFERENCES = (
    "{call} is a ratio of two means, and this needs their difference. Fit it without scale=."
)


def on_scale(estimand: Estimand, scale: Any, call: str) -> Estimand:
    """Give an estimand the scale that a call names. With None, it stays a difference."""
    if scale is None:
        return estimand
    if not isinstance(scale, str) or scale not in SCALES:
        raise FormulaError(
            f"scale= in {call} must be one of {listing(SCALES)}, in quotes. Leave it out for a "
            "difference."
        )
    refusals = dict.fromkeys(("no_row_effects", "no_bounds"), ONLY_FOR_DIFFERENCES)
    return with_design(with_wording(estimand, **refusals), scale=SCALES[scale])


def check_outcome(scale: RatioScale | None, outcome: np.ndarray | None, call: str) -> None:
    if scale and scale.of_odds and outcome is not None and (outcome.min() < 0 or outcome.max() > 1):
        raise DataError(
            f"{call} needs an outcome from 0 to 1, but it runs from "
            f"{span(outcome.min(), outcome.max())}. Use scale='ratio', or recode the outcome."
        )


def _reference(pool: Pool) -> Score:
    estimand = pool.estimand
    assert isinstance(estimand, ComparesMeans)
    return estimand.reference(pool)


def point_estimates(pool: Pool) -> np.ndarray:
    """Give the pool's means on its scale, if it has one, with no check or correction."""
    effects, scale = pool.means(pool.score).estimates.values, pool.estimand.design.scale
    if scale is None:
        return effects
    return scale.of(effects, pool.means(_reference(pool)).estimates.values)


def _compared(
    pool: Pool, effects: Estimates, estimate: Callable[[Score], Estimates], names: Sequence[str]
) -> tuple[Estimates | None, dict[int, str]]:
    """`estimate` takes the mean of a score in the way that gave the `effects`."""
    scale, effect, reference = pool.estimand.design.scale, pool.score, _reference(pool)
    assert scale is not None
    check_outcome(scale, effect.outcome, pool.estimand.call)
    is_bounded = reference.outcome is not None and reference.outcome.min() >= 0
    below = estimate(reference)
    above = weighted_sum([(1.0, effects), (1.0, below)])
    if is_bounded and any(each.variance for each in effects.corrections):  # events are few
        assert effect.representer is not None
        treated = replace(reference, representer=effect.representer + reference.representer)
        above = replace(above, corrections=estimate(treated).corrections)
    means = Mean(above, is_bounded), Mean(below, is_bounded)
    return compared(scale, effects, *means, pool.variance, names)


def _averages(pool: Pool) -> tuple[Section, Estimates | None, dict[int, str]]:
    section = averages(pool)
    names = [label.text for label in section.labels]
    return section, *_compared(pool, section.estimates, lambda s: pool.means(s).estimates, names)


def without_a_ratio(pool: Pool) -> dict[str, str]:
    """Give the reason why a group has no value on the pool's scale, under its label."""
    estimand = pool.estimand
    if estimand.design.scale is None or estimand.localization.along or not len(pool.groups):
        return {}
    return {pool.group_labels[i]: why for i, why in _averages(pool)[2].items()}


def _about_the_ratio(pool: Pool, score: Score, group: str) -> Localized:
    """Windows must suit the ratio's bends. This score is flat where the ratio is."""
    curve = curves.localized(pool, score, group)
    if not isinstance(curve, Unmoved):
        return curve
    reference, rows = _reference(pool).numerator, pool.variance.weighted(1.0 * pool.rows_of(group))
    effect, level = averaged(score.numerator) @ rows, averaged(reference) @ rows
    share = effect / level if level else 0.0
    return Unmoved(replace(score, numerator=score.numerator - share * reference))


def _curves(pool: Pool) -> Iterator[Section]:
    """Divide two smoothed means. Points that nobody asked for are left out where that fails."""
    windows = curves.sections(pool.estimand, pool, _about_the_ratio)
    for group, section in zip(pool.group_labels, windows, strict=True):
        smoother, names = section.smoother, [label.text for label in section.labels]
        assert smoother is not None
        effects = curves.localized(pool, pool.score, group).estimates(smoother)
        estimates, reasons = _compared(pool, effects, smoother.estimates, names)
        if estimates is None or (reasons and pool.estimand.localization.at is not None):
            raise DataError(next(iter(reasons.values())))
        kept = np.setdiff1d(np.arange(len(names)), list(reasons))
        notes = [left_out_note({names[i]: reasons[i] for i in sorted(reasons)})] if reasons else []
        labels, smoother = [section.labels[i] for i in kept], smoother.at(kept)
        yield replace(section, labels=labels, estimates=estimates, smoother=smoother, notes=notes)


def sections(pool: Pool) -> Iterator[Section]:
    """Yield a pool's effects on its scale."""
    scale = pool.estimand.design.scale
    if pool.estimand.localization.along:
        yield from (replace(section, scale=scale) for section in _curves(pool))
        return
    section, estimates, reasons = _averages(pool)
    if estimates is None or reasons:
        raise DataError(next(iter(reasons.values())))
    yield replace(section, estimates=estimates, scale=scale)
