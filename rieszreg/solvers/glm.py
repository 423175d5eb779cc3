"""A generalized linear model with fixed effects, by iteratively reweighted least squares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.conditional import given_counts, has_events
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.gram import pseudo_inverse
from rieszreg.solvers.links import LOG, Link
from rieszreg.solvers.screening import RowsOnDemand, post_lasso

_MOST_STEPS = 60
_EXACT, _ROUGH = 1e-6, 1e-3  # a step's mean square, as a share of the residuals'
_REACH = 25.0  # how far an index may lie from that of the mean, so that no weight vanishes
_STILL_MOVING = 0.02  # a step in a slope, times its column's range
_MOST_VARIANCE = 2.0  # of a level's effect; an expansion in a larger one means nothing
_SELECTIONS = 4
_SEARCHED_WEIGHT = 0.8  # the quantile at which a search's weights are capped
_PRIOR = 1.0  # the variance of a selected column's part in the index, lest it separate the outcome


@dataclass(frozen=True)
class GlmFit:
    index: np.ndarray
    slopes: np.ndarray
    unbounded: np.ndarray  # marks the slopes that never settle, and so are infinite


@dataclass(frozen=True)
class Glm:
    """Columns are over (columns, rows). Without fixed effects, the model has a constant."""

    link: Link
    y: np.ndarray
    weights: np.ndarray
    effects: FixedEffects | None

    @cached_property
    def _levels(self) -> FixedEffects:
        return self.effects or FixedEffects([np.zeros(len(self.y), np.intp)])

    @cached_property
    def _centre(self) -> float:
        mean = np.average(self.y, weights=self.weights)
        return float(self.link.index(np.clip(mean, TINY**0.1, self.link.highest - ROUNDING)))

    def _bounded(self, index: np.ndarray) -> np.ndarray:
        return index.clip(self._centre - _REACH, _REACH + self._centre * (self.link is LOG))

    def linearized(self, index: np.ndarray) -> tuple[np.ndarray, FixedEffects | None, np.ndarray]:
        """Give a Newton step's weights, the fixed effects under those, and what it regresses.

        The noise in each level's effect biases a logit's slopes, though not a Poisson model's. So
        a logit conditions on the finest levels' counts of events, and takes off the first-order
        bias from the other factors (Cox and Reid, 1987).
        """
        mean, shift = self.link.mean(self._bounded(index)), np.zeros(1)
        slope = self.link.variance(mean)
        noisy = list(self.effects.factors) if self.effects and self.link is not LOG else []
        if noisy and has_events(self.y):
            mean, slope, shift = given_counts(self.y, index, noisy.pop(0))
        residuals, weights = (self.y - mean) / slope + shift, self.weights * slope
        effects = self.effects and self.effects.reweighted(weights / weights.mean())
        for codes in noisy:
            assert effects is not None
            squares = np.bincount(codes, (self.weights * (self.y - mean)) ** 2)
            variance = np.minimum(squares / np.bincount(codes, weights) ** 2, _MOST_VARIANCE)
            residuals += effects.within(variance[codes] * (0.5 - mean))
        return weights / weights.mean(), effects, residuals

    def recentred(self, index: np.ndarray) -> np.ndarray:
        """Give each level in turn the effect that fits its total, where that has a closed form."""
        for codes in self._levels.factors[::-1] if self.link is LOG else ():
            fitted = np.bincount(codes, self.weights * np.exp(self._bounded(index)))
            ratios = np.bincount(codes, self.weights * self.y) / fitted
            index = index + np.log(np.maximum(ratios, ROUNDING))[codes]
        return index

    def fit(self, columns: np.ndarray, offset: np.ndarray | float = 0.0) -> GlmFit:
        """Maximize the quasi-likelihood, with an offset in the index."""
        zeros = np.zeros(len(columns))
        index = self.recentred(np.full(len(self.y), self._centre) + offset - np.mean(offset))
        return self._improve(columns, GlmFit(index, zeros, zeros > 0), zeros, _EXACT)

    def select(self, columns: np.ndarray, candidates: np.ndarray) -> GlmFit:
        """Fit roughly, adding what a lasso picks among candidates. Their slopes come last."""
        fit, count, chosen, noise = self.fit(columns), len(columns), np.arange(0), 0.0
        for _ in range(_SELECTIONS if len(candidates) else 0):
            used = np.vstack([columns, candidates[chosen]])
            weights, effects, residuals = self.linearized(fit.index)
            lines = self._within(weights, effects, np.vstack([residuals, used, candidates]))
            lines *= np.sqrt(weights)
            (target,), own, others = np.split(lines, [1, 1 + len(used)])
            sizes = np.vecdot(others, others)
            others -= others @ own.T @ pseudo_inverse(own @ own.T, ROUNDING) @ own
            least = 1e-6 * sizes + ROUNDING * np.vecdot(candidates, candidates)
            usable = np.vecdot(others, others) > least
            others[~usable] = 0.0
            # As if on a quarter of the rows, since rare events are easily fitted by chance.
            n, sums = len(target), (others @ target, target @ target)
            noise = max(noise, sums[1] / n)
            picked = post_lasso(RowsOnDemand(others), sums[0] / n, sums[1] / n, n // 4, usable)
            new = np.flatnonzero(picked)
            if not len(new):
                break
            chosen = np.append(chosen, new)
            ridge = np.append(np.zeros(count), noise / _PRIOR * candidates[chosen].var(axis=1))
            fit = replace(fit, slopes=np.append(fit.slopes, np.zeros(len(new))))
            fit = self._improve(np.vstack([columns, candidates[chosen]]), fit, ridge, _ROUGH)
        slopes = np.zeros(count + len(candidates))
        slopes[np.append(np.arange(count), count + chosen)] = fit.slopes
        return replace(fit, slopes=slopes)

    def to_search(
        self, columns: np.ndarray, candidates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, FixedEffects | None]:
        """Give a rough fit's working outcome net of the columns, with its weights and effects.

        The weights are capped, since a search distrusts any term that rests on a few rows.
        """
        fit = self.select(columns, candidates)
        weights, effects, residuals = self.linearized(fit.index)
        weights = np.minimum(weights, np.quantile(weights, _SEARCHED_WEIGHT))
        working = fit.index + residuals - fit.slopes[: len(columns)] @ columns
        return working, weights, effects and effects.reweighted(weights / weights.mean())

    def _within(
        self, weights: np.ndarray, effects: FixedEffects | None, lines: np.ndarray
    ) -> np.ndarray:
        return (
            effects.within(lines) if effects else lines - (lines @ weights)[:, None] / len(weights)
        )

    def _improve(
        self, columns: np.ndarray, fit: GlmFit, ridge: np.ndarray, tolerance: float
    ) -> GlmFit:
        index, slopes, ranges = fit.index, fit.slopes, np.ptp(columns, axis=1) * (not ridge.any())
        for _ in range(_MOST_STEPS):
            weights, effects, residuals = self.linearized(index)
            lines = self._within(weights, effects, np.vstack([residuals, columns]))
            sums = (lines * weights) @ lines.T
            # Of a column that the fixed effects span, only rounding is left.
            varies = sums.diagonal()[1:] > ROUNDING**2 * np.vecdot(columns, columns)
            gram = (sums[1:, 1:] + np.diag(ridge)) * np.outer(varies, varies)
            step = pseudo_inverse(gram, ROUNDING) @ (sums[0, 1:] - ridge * slopes)
            change = residuals - lines[0] + step @ lines[1:]
            del lines
            share = self._share(index, change)
            index, slopes = index + share * change, slopes + share * step
            moving = np.abs(step) * ranges > _STILL_MOVING
            if weights @ change**2 <= tolerance * sums[0, 0] + ROUNDING**2 and not moving.any():
                break
            index = self.recentred(index)
        return GlmFit(index, slopes, moving)

    def _share(self, index: np.ndarray, change: np.ndarray) -> float:
        """Halve a long step until the loss falls."""
        share, longest = 1.0, np.abs(change).max()
        if longest > 1:
            before = self.weights @ self.link.loss(self.y, self._bounded(index))
            while share * longest > 1:
                trial = self._bounded(index + share * change)
                if self.weights @ self.link.loss(self.y, trial) <= before:
                    break
                share /= 2
        return share


def separated(link: Link, y: np.ndarray, factors: list[np.ndarray]) -> np.ndarray:
    """Mark the rows that the effects of one factor or two can fit exactly, by becoming infinite.

    Take a row's index as one level's effect less another's. An outcome above zero bounds that
    from below, and one short of the highest from above. It is finite if a cycle of bounds holds it.
    """
    above, below, found = y > 0, y < link.highest, np.zeros(len(y), bool)
    if (above & below).all():
        return found
    for a, b in combinations(factors if factors[1:] else [*factors, np.zeros(len(y), int)], 2):
        b = b + (a.max() + 1)
        ends = np.append(a[above], b[below]), np.append(b[above], a[below])
        graph = sparse.csr_array((np.ones(len(ends[0]), bool), ends), (b.max() + 1,) * 2)
        component = connected_components(graph, connection="strong")[1]
        found |= component[a] != component[b]
    return found
