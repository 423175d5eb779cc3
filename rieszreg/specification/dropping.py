"""Dropping the rows that factors fit exactly: singletons, and those that a link separates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rieszreg.data import columns
from rieszreg.exceptions import DataError, span
from rieszreg.limits import MIN_ARM, MIN_ROWS, PROBE_ROWS, ROWS_PER_COLUMN
from rieszreg.plan import Choice
from rieszreg.solvers.glm import LOG, LOGIT, Link, has_events, separated
from rieszreg.specification.specification import Specification


def without_singletons(specification: Specification) -> Specification:
    """Drop the rows that are alone in a level, until none is. Their own effects fit them."""
    factors, n = specification.fixed_effects, specification.sample.n
    kept, codes = np.arange(n), list(factors.values())
    while (alone := np.any([(np.bincount(each) == 1)[each] for each in codes], axis=0)).any():
        kept, codes = kept[~alone], [each[~alone] for each in codes]
    if len(kept) == n:
        return specification
    if len(kept) < MIN_ROWS:
        name = max(factors, key=lambda name: factors[name].max())
        raise DataError(
            f"The fixed effects leave {len(kept)} of {n:,} rows to compare: {name!r} has "
            f"{factors[name].max() + 1:,} levels, and a row that is alone in its level says "
            "nothing. Absorb a coarser factor, or list a continuous variable among the controls."
        )
    left = specification.keeping(kept, "singletons")
    reason = "Each is alone in a level of a fixed effect, which fits it exactly."
    count = f"{left.dropped['singletons']:,}"
    return left.choosing(Choice("Dropped, singletons", count, reason, "a coarser fixed effect"))


def _check_outcomes(specification: Specification, link: Link) -> None:
    for column, label in specification.outcomes.items():
        y = specification.sample.column(column)
        if y.min() < 0 or y.max() > link.highest:
            wanted = "that is not negative" if link is LOG else "from 0 to 1"
            raise DataError(
                f"link={link.name!r} needs an outcome {wanted}, but {label!r} runs from "
                f"{span(y.min(), y.max())}. Recode it, or leave link= out."
            )
        count, kind = min((np.sum(y > 0), "above 0"), (np.sum(y < link.highest), "below 1"))
        if count < MIN_ARM:
            raise DataError(
                f"{label!r} is {kind} in only {count} of the rows, and link={link.name!r} needs "
                f"{MIN_ARM} to measure its noise. Leave link= out, for a difference."
            )


def _check_levels_suit_a_logit(specification: Specification) -> None:
    """The finest factor is conditioned out exactly, if the outcomes are zeros and ones."""
    effects = specification.fixed_effects
    finest_first = sorted(effects, key=lambda name: -effects[name].max())
    for name in finest_first[all(map(has_events, specification.outcome_values)) :]:
        size = specification.sample.n / (effects[name].max() + 1)
        if size < ROWS_PER_COLUMN:  # a correction would leave a bias
            raise DataError(
                f"link='logit' cannot absorb {name!r}, with {size:.1f} rows a level. Levels of "
                f"under {ROWS_PER_COLUMN} rows inflate the coefficient, unless only one factor "
                "has them and the outcome is 0 or 1. Use link='log', or a coarser factor."
            )


def _dummies(specification: Specification) -> list[str]:
    """Name the plain controls that have two values."""
    formula, sample = specification.formula, specification.sample
    in_calls = set(formula.in_calls)
    names = [name for name in formula.plain_controls.values() if name not in in_calls]
    first = sample.head(PROBE_ROWS).gather(names)
    few = [name for name in names if columns.is_binary(first[name])]
    return [name for name in few if columns.is_binary(sample.column(name))]


def _rows_to_keep(specification: Specification, link: Link, factors: Sequence[str]) -> np.ndarray:
    """Dropping rows may separate others. With several outcomes, all must be separated."""
    absorbed = list(specification.fixed_effects.values())
    # A logit's dummies stay: to drop a small level for its outcomes would bias the coefficient.
    controls = [*factors, *_dummies(specification)] if link is LOG else []
    sets = [absorbed] * bool(absorbed) + [[specification.codes(name)] for name in controls]
    kept = np.arange(specification.sample.n)
    while sets and len(kept):
        gone = np.ones(len(kept), bool)
        for y in specification.outcome_values:
            gone &= np.any([separated(link, y[kept], [c[kept] for c in own]) for own in sets], 0)
        kept = kept[~gone]
        if not gone.any() or (len(absorbed) <= 2 and not controls):
            break
    return kept


def _dropping(specification: Specification, link: Link, kept: np.ndarray) -> Specification:
    n = specification.sample.n
    if len(kept) < MIN_ROWS:
        raise DataError(
            f"The factors fit the outcome exactly in {n - len(kept):,} of {n:,} rows, which "
            f"leaves nothing for link={link.name!r} to compare. Use coarser factors."
        )
    if len(kept) == n:
        return specification
    left, effects = specification.keeping(kept, "separated"), specification.fixed_effects
    lost = {name: effects[name].max() - left.fixed_effects[name].max() for name in effects}
    levels = ", ".join(f"{count:,} of {name}" for name, count in lost.items() if count)
    reason = "An infinite effect fits them exactly, as in a level whose outcomes are all 0."
    counts = {"Dropped, separated": f"{n - len(kept):,}", "Separated levels": levels}
    choices = (Choice(*each, reason, "a coarser factor") for each in counts.items() if each[1])
    return left.choosing(*choices)


def without_separated(
    specification: Specification, links: set[Link | None], factors: Sequence[str]
) -> Specification:
    """Drop the separated rows, if all calls have one link. `factors` are among the controls."""
    for each in filter(None, links):
        _check_outcomes(specification, each)
    link, *others = links
    if link is not None and not others:
        specification = _dropping(specification, link, _rows_to_keep(specification, link, factors))
    if LOGIT in links:
        _check_levels_suit_a_logit(specification)
    return specification
