"""Generalized linear models by Newton's method: with fixed effects, or with a ridge penalty."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit

from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.gram import LazyGram, pseudo_inverse
from rieszreg.solvers.lasso import post_lasso

Elementwise = Callable[[np.ndarray], np.ndarray]
NEWTON_STEPS = 60  # only a slope that is infinite takes so many
_MOST_RIDGE_STEPS = 12  # a fit that takes more is all but separated
_ROUGH = 1e-3  # a last step's mean square, as a share of the residuals'
_EXACT = _ROUGH**2  # that of the step after it, since Newton's method squares the error
_CONVERGED = 1e-4  # the fall in deviance, in rows, that a ridge fit's next step would bring
LONGEST_STEP = 2.0  # on the scale of the link, for rows with too little weight to hold it
_REACH = -np.log(ROUNDING)  # of an index from that of the mean, so that no weight vanishes
_STILL_MOVING = 0.02  # a step in a slope, times its column's range
_MOST_VARIANCE = 2.0  # of a level's effect; an expansion in a larger one means nothing
_SELECTIONS = 4  # strong effects hide weaker ones until the weights have been renewed
_SEARCHED_WEIGHT = 0.8  # the quantile at which a search's weights are capped
_FREQUENCIES = 7  # at which a count's characteristic function is read
_PERIOD = 7.0  # in standard deviations of a count


@dataclass(frozen=True)
class Link:
    """`index` takes a mean to the scale on which the fit is linear, and `mean` takes it back."""

    name: str
    index: Elementwise
    mean: Elementwise
    variance: Elementwise  # of a mean; it is also the slope of `mean`
    cumulant: Elementwise  # of an index
    highest: float  # the largest outcome that it takes; the smallest is zero

    def __reduce__(self) -> str:
        return self.name.upper()  # so that a pickled link is the same object again

    def loss(self, y: np.ndarray, index: np.ndarray) -> np.ndarray:
        """Give each row's negative log quasi-likelihood."""
        return self.cumulant(index) - y * index


def _bernoulli_variance(p: np.ndarray) -> np.ndarray:
    return p * (1 - p)


LOGIT = Link("logit", logit, expit, _bernoulli_variance, partial(np.logaddexp, 0), 1.0)
LOG = Link("log", np.log, np.exp, np.positive, np.exp, np.inf)


@dataclass(frozen=True)
class GlmFit:
    """A fit, or a Newton step from one."""

    index: np.ndarray
    slopes: np.ndarray
    unbounded: np.ndarray  # marks the slopes that never settle, and so are infinite


def _newton(
    fit: GlmFit,
    propose: Callable[[GlmFit], tuple[GlmFit, bool]],
    loss: Callable[[np.ndarray, np.ndarray], float],
    steps: int,
    recentred: Elementwise = np.positive,
) -> GlmFit:
    """Take the steps that are proposed, until one is called the last. `loss` takes an index and
    its slopes."""
    for _ in range(steps):
        step, is_last = propose(fit)
        # A step that moves no index by more than one always gains. Halve others until they do.
        share, longest = 1.0, np.abs(step.index).max()
        before = loss(fit.index, fit.slopes) if longest > 1 else np.inf
        while True:
            index, slopes = fit.index + share * step.index, fit.slopes + share * step.slopes
            if not share * longest > 1 or loss(index, slopes) <= before:
                break
            share /= 2
        fit = GlmFit(index if is_last else recentred(index), slopes, step.unbounded)
        if is_last:
            break
    return fit


def ridge_glm(
    link: Link, design: np.ndarray, y: np.ndarray, weights: np.ndarray, ridge: float
) -> np.ndarray:
    """Minimize the weighted loss plus ridge × |t|² / 2, for a `design` over (columns, rows).

    The fit is rough: it starts from zero, and stops before a step that would gain little. Rows
    near a trimming cut-off would change sides under any other rule.
    """
    zero = GlmFit(np.zeros(len(y)), np.zeros(len(design)), np.zeros(len(design), bool))

    def propose(fit: GlmFit) -> tuple[GlmFit, bool]:
        mean = link.mean(fit.index)
        curvature = (design * (weights * link.variance(mean))) @ design.T
        gradient = design @ (weights * (y - mean)) - ridge * fit.slopes
        step = np.linalg.solve(curvature + ridge * np.eye(len(design)), gradient)
        if gradient @ step < _CONVERGED:
            return zero, True
        return GlmFit(step @ design, step, zero.unbounded), False

    def loss(index: np.ndarray, t: np.ndarray) -> float:
        return weights @ link.loss(y, index) + ridge * t @ t / 2

    return _newton(zero, propose, loss, _MOST_RIDGE_STEPS).slopes


@dataclass(frozen=True)
class Glm:
    """Columns are over (columns, rows). Without fixed effects, the model has a constant."""

    link: Link
    y: np.ndarray
    weights: np.ndarray
    effects: FixedEffects | None = None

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
        return weights, effects, residuals

    def recentred(self, index: np.ndarray) -> np.ndarray:
        """Give each level in turn the effect that fits its total, where that has a closed form."""
        factors = self.effects.factors if self.effects else [np.zeros(len(index), np.intp)]
        for codes in factors[::-1] if self.link is LOG else ():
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
            weights, _, lines = self._within(fit.index, used, candidates)
            lines *= np.sqrt(weights)
            (target,), own, others = np.split(lines, [1, 1 + len(used)])
            sizes = np.vecdot(others, others)
            others -= others @ own.T @ pseudo_inverse(own @ own.T) @ own
            least = 1e-6 * sizes + ROUNDING * np.vecdot(candidates, candidates)
            usable = np.vecdot(others, others) > least
            others[~usable] = 0.0
            # As if on a quarter of the rows, since rare events are easily fitted by chance.
            n, sums = len(target), (others @ target, target @ target)
            noise = max(noise, sums[1] / n)
            picked = post_lasso(LazyGram.of(others), sums[0] / n, sums[1] / n, n // 4, usable)
            new = np.flatnonzero(picked)
            if not len(new):
                break
            chosen = np.append(chosen, new)
            # Each column's part in the index has a prior of variance one, against separation.
            ridge = np.append(np.zeros(count), noise * candidates[chosen].var(axis=1))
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
        weights = np.minimum(weights, np.quantile(weights, _SEARCHED_WEIGHT)) / weights.mean()
        working = fit.index + residuals - fit.slopes[: len(columns)] @ columns
        return working, weights, effects and effects.reweighted(weights / weights.mean())

    def _within(self, index: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
        """Give a step's weights with mean one, its residuals, and those stacked on the columns net
        of the fixed effects."""
        weights, effects, residuals = self.linearized(index)
        weights, lines = weights / weights.mean(), np.vstack([residuals, *columns])
        if effects:
            return weights, residuals, effects.within(lines)
        return weights, residuals, lines - (lines @ weights)[:, None] / len(weights)

    def _improve(
        self, columns: np.ndarray, start: GlmFit, ridge: np.ndarray, tolerance: float
    ) -> GlmFit:
        ranges = np.ptp(columns, axis=1) * (not ridge.any())

        def propose(fit: GlmFit) -> tuple[GlmFit, bool]:
            weights, residuals, lines = self._within(fit.index, columns)
            sums = (lines * weights) @ lines.T
            # Of a column that the fixed effects span, only rounding is left.
            varies = sums.diagonal()[1:] > ROUNDING**2 * np.vecdot(columns, columns)
            gram = (sums[1:, 1:] + np.diag(ridge)) * np.outer(varies, varies)
            step = pseudo_inverse(gram) @ (sums[0, 1:] - ridge * fit.slopes)
            change = residuals - lines[0] + step @ lines[1:]
            moving = np.abs(step) * ranges > _STILL_MOVING
            is_small = weights @ change**2 <= tolerance * sums[0, 0] + ROUNDING**2
            return GlmFit(change, step, moving), is_small and not moving.any()

        def loss(index: np.ndarray, slopes: np.ndarray) -> float:
            return self.weights @ self.link.loss(self.y, self._bounded(index))

        return _newton(start, propose, loss, NEWTON_STEPS, self.recentred)


def has_events(y: np.ndarray) -> bool:
    return bool(((y == 0) | (y == 1)).all())


def given_counts(
    y: np.ndarray, index: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each row's conditional chance (Chamberlain, 1980), its slope in the index net of the
    level, and the change in the level's effect that fits its count.

    A count's chances come from its characteristic function, so the work is linear in the rows.
    """
    counts = np.bincount(codes, y)
    varies = (counts > 0) & (counts < np.bincount(codes))
    shift = np.zeros(len(counts))
    for _ in range(NEWTON_STEPS):  # the sums below are precise only near a count's mean
        p = expit(index + shift[codes])
        gaps, variance = (counts - np.bincount(codes, p)) * varies, np.bincount(codes, p * (1 - p))
        if np.abs(gaps).max() < 0.1:
            break
        shift += (gaps / (variance + ROUNDING)).clip(-LONGEST_STEP, LONGEST_STEP)
    spacing = 2 * np.pi / np.maximum(2 * _FREQUENCIES + 1, _PERIOD * np.sqrt(variance))
    joint, total = p / 2, np.full(len(counts), 0.5)
    for k in range(1, _FREQUENCIES + 1):
        event = p * np.exp(1j * k * spacing)[codes]
        either = 1 - p + event
        angle = np.bincount(codes, np.angle(either)) - k * spacing * counts
        wave = np.exp(np.bincount(codes, np.log(np.abs(either))) + 1j * angle)
        joint, total = joint + (wave[codes] * event / either).real, total + wave.real
    chance = np.where(varies[codes], joint / np.maximum(total, ROUNDING)[codes], y).clip(0, 1)
    # A level's outcomes then have nearly the covariance of residuals under these weights.
    slope = chance * (1 - chance) + ROUNDING
    free = 1 - np.bincount(codes, slope**2) / np.bincount(codes, slope) ** 2
    shift += gaps / (variance + 0.1)
    return chance, slope / np.maximum(free, 0.25)[codes], shift[codes]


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
