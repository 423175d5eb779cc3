"""The debiased distribution function of the outcome under one arm, at every value at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from rieszreg.inference.quantiles import Distribution
from rieszreg.inference.scores import Score, averaged
from rieszreg.limits import PILOT_ROWS, ROUNDING
from rieszreg.overlap.propensity import Index, some_rows

_KNOT_SHARES = np.r_[0.03, np.linspace(0.1, 0.9, 9), 0.97]


@dataclass(frozen=True)
class ArmDistribution:
    """F(t) = E[weight·γₜ + α·(1{Y ≤ t} − γₜ)] / E[weight], for γₜ = P(Y ≤ t | the arm, Z).

    A linear fit of 1{Y ≤ t} misses the S that every chance follows. So at each of some knots, γₜ
    is a logit in two held-out fits: of the outcome's rank, and of the nearest of a few thresholds.
    Between knots it is interpolated. Arrays have the rows last.
    """

    y: np.ndarray
    rows: np.ndarray  # the positions of the arm's own rows
    alpha: np.ndarray  # over (repeats, rows), and zero outside the arm
    weight: np.ndarray
    sampling_weights: np.ndarray
    thresholds: Sequence[float]
    fits: np.ndarray  # under this arm: the rank from the top, and then each threshold
    # Beside fixed effects: see `ArmEffects.arm_score`.
    by_level: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self.y[self.rows])

    def _share(self, values: np.ndarray) -> np.ndarray:
        return self._sorted.searchsorted(values, side="right") / len(self.rows)

    @cached_property
    def _knots(self) -> np.ndarray:
        knots = np.unique(np.quantile(self._sorted, _KNOT_SHARES, method="inverted_cdf"))
        return knots[knots < self._sorted[-1]]

    @cached_property
    def _logits(self) -> list[Index]:
        rows = self.rows[some_rows(len(self.rows), PILOT_ROWS)]
        fits, weights, logits = self.fits[:, rows], self.sampling_weights[rows], []
        for knot in self._knots:
            apart = np.abs(self._share(np.array(self.thresholds)) - self._share(knot))
            used = np.array([0, *(1 + np.argsort(apart, kind="stable")[:1])])
            used = used[fits[used].std(axis=1) > ROUNDING]
            while True:
                logit = Index(used, np.empty(0)).logistic(fits, self.y[rows] <= knot, weights)
                if (logit.slopes > 0).all():
                    break
                # A held-out fit is low where its own fold is high, which a logit must not learn.
                used = used[logit.slopes > 0]
            logits.append(logit)
        return logits

    def _place(self, values: np.ndarray) -> np.ndarray:
        """Number values along the knots, which lie between an end at 0 and an end past them."""
        shares = np.r_[0, self._share(self._knots), 1]
        return np.interp(self._share(values), shares, np.arange(len(shares)))

    def _chance(self, place: int) -> np.ndarray | float:
        """Give γₜ on every row, at a knot or an end."""
        if 0 < place <= len(self._knots):
            return expit(self._logits[place - 1](self.fits))
        return float(place > 0)

    def distribution(self, shares: np.ndarray) -> Distribution:
        """Estimate F at each of the arm's values, among rows that count by these shares."""
        alpha = averaged(self.alpha) * shares
        rows = self.rows[shares[self.rows] > 0]
        values, codes = np.unique(self.y[rows], return_inverse=True)
        rest = self.weight * shares - alpha
        at_knots = [np.sum(rest * self._chance(place)) for place in range(len(self._knots) + 2)]
        totals = np.cumsum(np.bincount(codes, alpha[rows]))
        totals += np.interp(self._place(values), np.arange(len(at_knots)), at_knots)
        # Sorting makes it rise, and never takes it further from a function that does.
        chances = np.sort(totals / (self.weight @ shares)).clip(0, 1)
        return Distribution(values, chances, len(rows))

    def score(self, points: np.ndarray, group: np.ndarray) -> Score:
        """Give the score of F at a point for each group. `group` numbers each row's."""
        places, chance = self._place(points), np.zeros(len(group))
        for place in np.union1d(np.floor(places), np.ceil(places)):
            chance += np.maximum(1 - np.abs(places - place), 0)[group] * self._chance(int(place))
        below = (self.y <= points[group]).astype(float)
        if self.by_level is None:
            numerator, mass = self.weight * chance + self.alpha * (below - chance), self.weight
        else:
            line, mass = self.by_level(chance, below)
            numerator = np.broadcast_to(line, self.alpha.shape)
        return Score(numerator, mass[None], outcome=below, representer=averaged(self.alpha))
