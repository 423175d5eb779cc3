"""Effects that vary with the levels of absorbed factors: each arm has fixed effects of its own.

The representer of those fixed effects is known in closed form. With one factor it is the stratified
estimator's weights, and for the treated it imputes from the untreated rows alone (Borusyak, Jaravel
and Spiess, 2024). It enters as a direct weight on the outcome, and what is left to learn is the
part that balances the controls.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.exceptions import OverlapError, listing
from rieszreg.inference.mixing import Mixing
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import is_nested
from rieszreg.learners.nuisances import Functional
from rieszreg.limits import MAX_NUMERIC_ARMS, ROUNDING, TINY
from rieszreg.solvers.effects import FixedEffects

_FEWEST_SPARE = 0.25  # of the degrees of freedom, that the arms' own effects must leave the slopes


def staggered_over(
    effects: FixedEffects | None, sample: Sample, treatment: np.ndarray
) -> tuple[str, str] | None:
    """Name two fixed effects as a unit and a time, if units switch on for good at several dates."""
    treated = treatment == treatment.max()
    if effects is None or not (treated | (treatment == treatment.min())).all():
        return None
    for unit, time in permutations(effects.names, 2):
        codes, values = effects.codes[effects.names.index(unit)], sample.column(time)
        date = columns.codes(values, columns.levels(values))
        first = np.full(codes.max() + 1, len(date))
        np.minimum.at(first, codes[treated], date[treated])
        switches = (np.bincount(codes, ~treated) > 0) & (first < len(date))
        if (treated == (date >= first[codes])).all() and len(np.unique(first[switches])) > 1:
            return unit, time
    return None


def sets_arms(functional: Functional, sample: Sample) -> bool:
    """Tell whether all that a functional changes is to put rows in an arm of one treatment."""
    if len(functional.moves) != 1 or functional.direct:
        return False
    (name,) = functional.moves
    pieces = functional.form(sample.head(2).gather(functional.columns))
    arms = [piece.changes[name] for piece in pieces if piece.changes]
    if not all(map(np.isscalar, arms)):
        return False
    values = sample.column(name)
    levels = columns.levels(values)
    is_discrete = columns.is_labels(values) or len(levels) <= MAX_NUMERIC_ARMS
    return is_discrete and all(columns.level_codes(arm, levels).min() >= 0 for arm in arms)


def moves_between_arms(
    functional: Functional, rows: Rows
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield each piece's coefficients, the rows that it takes from other arms, and its arm."""
    (name,) = functional.moves
    levels = columns.levels(rows[name])
    own = columns.codes(rows[name], levels)
    for coefficient, changes in replace(functional, stratifies=False).pieces(rows):
        if not changes:  # each row stays in its own arm
            for arm in range(len(levels)):
                yield coefficient * (own == arm), np.zeros(len(own), bool), arm
            continue
        (arm,) = np.ravel(columns.level_codes(changes[name], levels))
        yield coefficient * np.ones(len(own)), (coefficient != 0) & (own != arm), int(arm)


def _nest(a: np.ndarray, b: np.ndarray) -> bool:
    return is_nested(a, b) or is_nested(b, a)


@dataclass(eq=False)
class ArmEffects:
    """The `imputed` arms, whose outcome is asked for on other arms' rows, have their own fixed
    effects. In the rest, each row has an effect to itself, and so teaches the fits nothing.

    If only the `seen` rows have the outcome, those teach the effects, and every arm has them."""

    pooled: FixedEffects
    arm: np.ndarray
    imputed: Collection[int]
    seen: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._is_imputed = np.isin(self.arm, list(self.imputed)) if self.seen is None else self.seen
        self._has_outcome = np.ones(len(self.arm), bool) if self.seen is None else self.seen
        self._shared = self.pooled.learned_on(self._has_outcome)
        self._arms, n = int(self.arm.max()) + 1, len(self.arm)
        each = []
        for i, codes in enumerate(self.pooled.factors):
            alone = -1 - np.arange(n) if i == 0 else -1
            each.append((codes, *pd.factorize(np.where(self._is_imputed, self._key(codes), alone))))
        each.sort(key=lambda factor: -len(factor[2]))  # as `FixedEffects` numbers them
        self._keys = [(codes, pd.Index(keys)) for codes, _, keys in each]
        self.crossed = FixedEffects([own for _, own, _ in each], self.pooled.weights)

    def _key(self, codes: np.ndarray, arm: int | None = None) -> np.ndarray:
        return codes.astype(np.int64) * self._arms + (self.arm if arm is None else arm)

    def _levels_in(self, arm: int) -> np.ndarray:
        """Give each row's levels were it in an arm, over (rows, factors), with -1 for none."""
        levels, start = np.empty_like(self.crossed.levels), 0
        for column, (codes, keys) in zip(levels.T, self._keys, strict=True):
            found = keys.get_indexer(self._key(codes, arm))
            column[:], start = np.where(found < 0, -1, start + found), start + len(keys)
        own = (self.arm == arm) & self._has_outcome
        return np.where(own[:, None], self.crossed.levels, levels)

    def _fit(self, values: np.ndarray) -> np.ndarray:
        weighted = values if self.crossed.weights is None else values * self.crossed.weights
        totals = self._totals(self.crossed.levels, weighted)
        return self.crossed.solve(totals[:, None], weighted @ values)[:, 0]

    def _totals(self, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
        used = values != 0
        count = self.crossed.count
        return np.sum([np.bincount(own[used], values[used], count) for own in levels.T], axis=0)

    def identified(
        self, functional: Functional, rows: Rows, units: np.ndarray | None
    ) -> np.ndarray:
        """Mark the rows whose outcome is known in each arm that the functional asks of them.

        With several factors the levels must be linked too, which random effects will show.
        A period needs two of any `units` in the arm, since one would be fitted exactly.
        """
        truth = self.pooled.on_rows(np.random.default_rng(0).standard_normal(self.pooled.count))
        fitted, known = self._fit(truth), np.ones(len(truth), bool)
        for coefficient, moved, arm in moves_between_arms(functional, rows):
            levels, asking = self._levels_in(arm), moved | ((coefficient != 0) & ~self._has_outcome)
            comes_back = (fitted[levels].sum(axis=1) - truth) ** 2 < ROUNDING
            known &= ~asking | ((levels >= 0).all(axis=1) & comes_back)
            if units is None or not asking.any():
                continue
            for codes in self.pooled.codes:
                if not _nest(codes, units):
                    own = codes[self.arm == arm]
                    several = columns.varies_in_its_level(units[self.arm == arm], own)
                    known &= ~asking | np.isin(codes, own[several])
        return known

    def _moves(
        self, functional: Functional, rows: Rows
    ) -> tuple[list[tuple[np.ndarray, int]], np.ndarray | None]:
        """Give each piece's coefficients on the levels' effects, with its arm.

        Where a level has lost an arm's outcomes, the other levels stand for it. Then give also
        how much more each row counts in the functional than in those coefficients.
        """
        moves = [(c, arm) for c, _, arm in moves_between_arms(functional, rows)]
        known = None if self.seen is None else self.identified(functional, rows, None)
        if known is None or known.all():
            return moves, None
        mass = np.max([np.abs(c) for c, _ in moves], axis=0)
        whole, kept = (np.average(m, weights=self.pooled.weights) for m in (mass, mass * known))
        if not kept:
            raise OverlapError(
                f"No level of {listing(self.pooled.names)} has an outcome in each arm, among the "
                "rows averaged over. Absorb a coarser factor, or merge the groups of by=."
            )
        scale = known * whole / kept
        return [(c * scale, arm) for c, arm in moves], mass * (1 - scale) / whole

    def weights(self, functional: Functional, rows: Rows) -> np.ndarray:
        """Give the representer of a functional on these fixed effects."""
        weights = 1.0 if self.pooled.weights is None else self.pooled.weights
        moves, _ = self._moves(functional, rows)
        totals = np.sum([self._totals(self._levels_in(arm), c * weights) for c, arm in moves], 0)
        return self.crossed.on_rows(self.crossed.solve(totals[:, None])[:, 0])

    def rearranged(self, functional: Functional, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Give m(W, f) − direct × f, for the fixed effects f of values over (repeats, rows).

        Its sum is zero. In a score, it puts a level's effect in place of the level's mean.
        """
        assert functional.direct is not None
        fits = np.array([self._fit(line) for line in values])
        own = fits[:, self.crossed.levels].sum(axis=2)
        return self._on_levels(functional, rows, fits) - functional.direct(rows) * own

    def _on_levels(self, functional: Functional, rows: Rows, fits: np.ndarray) -> np.ndarray:
        """Give m(W, f) over (lines, rows), for fixed effects f over (lines, levels)."""
        moves, more = self._moves(functional, rows)
        values = np.sum([c * fits[:, self._levels_in(arm)].sum(axis=2) for c, arm in moves], axis=0)
        if more is None:
            return values
        return values + np.outer(np.average(values, axis=1, weights=self.pooled.weights), more)

    def mixing(
        self,
        functional: Functional,
        rows: Rows,
        variance: Variance,
        weight: np.ndarray,
        residuals: np.ndarray,
    ) -> Mixing:
        """Say how these effects mix the rows' scores, each of which holds its level's effect."""
        response, _, arm = next(moves_between_arms(functional, rows))

        def gain(changes: np.ndarray) -> np.ndarray:
            fits = np.array([self._fit(line) for line in changes])
            return self._on_levels(functional, rows, fits) + weight * self.crossed.within(changes)

        change, left = 1.0 * (self.arm == arm), self._shared.within(residuals)
        return Mixing(self.pooled, variance, change, response, weight, left, None, gain)

    @property
    def leave_room(self) -> bool:
        """It tells whether the controls' slopes can be learned beside these effects. If not, as in
        matched pairs, they are learned beside those that the arms share."""
        n = len(self.arm)
        return n - self.crossed.count >= _FEWEST_SPARE * (n - self._shared.count)

    def nest_with(self, cluster: np.ndarray) -> bool:
        return _nest(self.pooled.factors[0], cluster)

    @cached_property
    def _leverage(self) -> np.ndarray:
        weights = np.ones(len(self.arm)) if self.pooled.weights is None else self.pooled.weights
        return np.max([weights / np.bincount(f, weights)[f] for f in self.crossed.factors], axis=0)

    def arm_score(
        self, arm: np.ndarray, alpha: np.ndarray, weight: np.ndarray, variance: Variance
    ) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Give the function from fitted values and outcomes to the score of one arm's mean, as a
        numerator and a denominator whose rows show all of its noise. `alpha` has every arm's.

        An arm's mean in a level takes a share of each row's noise, which is put back. Where it
        takes all, the level is one observation, held by the row that weighs most.
        """
        levels, level = self._levels_in(int(self.arm[arm][0])), self.pooled.factors[0]
        h, holder, n = self._leverage * self._is_imputed, np.arange(len(arm)), len(arm)
        own, weights = arm * alpha, variance.weighted(np.ones(n))
        if any(map(self.nest_with, variance.clusters)):
            size = 1.0
        else:
            size = np.sqrt(variance.residual_share)  # the variance undoes it
            shown = np.minimum(h, 1 / np.maximum(np.bincount(level, weight != 0), 1)[level])
            own = own * np.sqrt((1 - shown) / np.maximum(1 - h, ROUNDING))
            is_whole = np.bincount(level, (h > 1 - ROUNDING) & (np.abs(alpha) > ROUNDING)) > 0
            heaviest = pd.Series(np.abs(alpha)).groupby(level).idxmax().to_numpy()
            holder = np.where(is_whole[level], heaviest[level], holder)

        def held(values: np.ndarray) -> np.ndarray:
            return np.bincount(holder, weights * values, n) / weights

        def score(fitted: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            fitted = fitted + self._fit(arm * (outcome - fitted))[levels].sum(axis=1)
            return size * held(weight * fitted + own * (outcome - fitted)), mass

        mass = held(weight)
        return score

    def hidden_variance(
        self, alpha: np.ndarray, residuals: np.ndarray, influence: np.ndarray, counted: np.ndarray
    ) -> float:
        """Give the noise of a sum of alpha × outcome that independent rows' `influence` omits.

        An arm's mean in a level takes a share of each row's noise. The level's `counted` rows then
        each show a little of it, as if it were their own.
        """
        level, h = self.pooled.factors[0], self._leverage
        shown = 1 / np.maximum(np.bincount(level, counted), 1)[level]
        noise = (alpha * self.crossed.within(residuals)) ** 2 / np.maximum(1 - h, ROUNDING)
        # A row alone in its arm has no residual, so it takes its share of its level's departure.
        share = alpha**2 / np.maximum(np.bincount(level, alpha**2), TINY)[level]
        noise = np.where(h > 1 - ROUNDING, share * np.bincount(level, influence)[level] ** 2, noise)
        return float(np.maximum(h - shown, 0)[self._is_imputed] @ noise[self._is_imputed])
