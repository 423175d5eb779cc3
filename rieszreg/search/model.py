"""A regression that columns join and leave one at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rieszreg.limits import ROUNDING, TINY
from rieszreg.search.space import FEWEST_ROWS, Space
from rieszreg.solvers.glm import LOGIT, Glm

SPANNED = 1e-5  # a column with less of its square left than this adds nothing but instability
MOST_LEVERAGE = 0.4  # one row's share of what a column adds
_ROOM = 8  # spare columns, so that most additions copy nothing
_SUREST_LOGIT = 6.0  # a Newton step overshoots where a rare event is common in a few rows
_QUIETEST_ARM = 20  # times the pooled precision; with more, a noiseless arm is traced at length


class Trial(NamedTuple):
    """A column, with what is left of it after those in the model."""

    column: np.ndarray
    slopes: np.ndarray
    left: np.ndarray
    square: float
    coefficient: float
    gain: float  # its t², were the noise the same on every row


class Model:
    """Weighted least squares, or a step of a logit, kept as the inverse of its Gram matrix.

    `score` is each row's weight times its residual, so it is orthogonal to every column. Each of
    the dummies in `arms` marks rows that have a variance of their own.
    """

    def __init__(
        self, space: Space, target: np.ndarray, logit: bool, arms: Sequence[np.ndarray] = ()
    ) -> None:
        self.space, self.logit = space, logit
        self._arms, self._precision = np.array(arms), space.ones
        self.keys: list[Hashable] = []
        self.storage = np.zeros((space.n, _ROOM))
        self.inverse, self.coefficients = np.zeros((0, 0)), np.zeros(0)
        self.weights, self.target = space.weights, target
        if logit:
            share = np.average(target, weights=space.weights)
            self._linearize(np.full(space.n, np.log(share / (1 - share))))
        else:
            target = (target - target.mean()) / target.std()
            self.target = self._working = space.absorbed(target[None])[0]
        self.score = self.weights * self._working
        self._measure_noise()
        self.include("constant", space.ones)

    @property
    def columns(self) -> np.ndarray:
        """Rows by columns."""
        return self.storage[:, : len(self.keys)]

    def _linearize(self, logits: np.ndarray) -> None:
        logits = logits.clip(-_SUREST_LOGIT, _SUREST_LOGIT)
        self.weights, _, residuals = Glm(LOGIT, self.target, self.space.weights).linearized(logits)
        self._working = logits + residuals

    def _weigh_arms(self, residuals: np.ndarray) -> None:
        """Unweighted, a quiet arm could not object to a term that belongs only in a noisy one."""
        weights = self.space.weights
        squares = weights * residuals**2
        pooled = squares.mean() + 1e-7
        own = (self._arms @ squares + FEWEST_ROWS * pooled) / (self._arms @ weights + FEWEST_ROWS)
        precision = 1 / (np.maximum(own, pooled / _QUIETEST_ARM) @ self._arms)
        self._precision = precision / np.average(precision, weights=weights)
        self.weights = weights * self._precision

    def _measure_noise(self) -> None:
        if self.logit:
            self.noise = float(self.space.weights @ self.weights / self.weights.sum())
        else:
            spare = max(1 - len(self.keys) / self.space.n, 0.1)
            self.noise = max(float(self.score @ self.score / self.weights.sum() / spare), 1e-7)

    def refit(self) -> None:
        """Renew the weights, and fit again. This also clears the rounding that updates pile up."""
        columns = self.columns
        if self.logit:
            self._linearize(columns @ self.coefficients)
        elif len(self._arms):
            self._weigh_arms(self._working - columns @ self.coefficients)
        rooted = columns * np.sqrt(self.weights)[:, None]
        gram = rooted.T @ rooted
        self.inverse = np.linalg.inv(gram + np.diag(ROUNDING * gram.diagonal()))
        self.coefficients = self.inverse @ ((self.weights * self._working) @ columns)
        self.score = self.weights * (self._working - columns @ self.coefficients)
        self._measure_noise()

    def trial(self, column: np.ndarray) -> Trial:
        weighted = self.weights * column
        slopes = self.inverse @ (weighted @ self.columns)
        left = column - self.columns @ slopes
        square = float(left @ (self.weights * left))
        if square <= SPANNED * (weighted @ column):
            return Trial(column, slopes, left, 0.0, 0.0, 0.0)
        moment = float(left @ self.score)
        return Trial(column, slopes, left, square, moment / square, moment**2 / square / self.noise)

    def evidence(self, trial: Trial) -> float:
        """The least of a column's t² by the usual formula, and by leaving out each row or cluster.
        It is zero if the column rests on one row."""
        if not trial.gain:
            return 0.0
        shares = self.weights * trial.left**2 / trial.square
        if shares.max() > MOST_LEVERAGE:
            return 0.0
        moment = trial.coefficient * trial.square
        errors = trial.left * self.score - moment * shares
        variance = np.sum((errors / (1 - shares)) ** 2)
        for cluster in self.space.clusters:
            rest = np.maximum(1 - cluster @ shares, 1e-6)
            left_out = np.sum((cluster @ errors / rest) ** 2)
            variance = max(variance, left_out, self._shared(cluster, trial))
        return moment**2 / max(variance, trial.square * self.noise)

    def _shared(self, cluster: sparse.csc_array, trial: Trial) -> float:
        """The variance of a column's moment if each cluster has a random effect. A few clusters
        may agree by chance, which their own spread does not show."""
        sizes, totals = cluster @ self.weights + TINY, cluster @ (self.weights * trial.left)
        if (totals**2 / sizes).max() > MOST_LEVERAGE / 2 * trial.square:
            return np.inf
        sums = cluster @ (self.columns * self.weights[:, None])
        unfitted = np.maximum(1 - np.vecdot(sums @ self.inverse, sums) / sizes, 1e-6)
        excess = np.sum((cluster @ self.score) ** 2 / sizes - self.noise * unfitted)
        return self.noise * trial.square + max(excess, 0) / (unfitted @ sizes) * (totals @ totals)

    def add(self, key: Hashable, trial: Trial) -> None:
        k = len(self.keys)
        if k == self.storage.shape[1]:
            self.storage = np.concatenate([self.storage, np.zeros((self.space.n, _ROOM))], axis=1)
        self.storage[:, k] = trial.column
        self.keys.append(key)
        direction = np.append(-trial.slopes, 1.0)
        inverse = np.outer(direction, direction / trial.square)
        inverse[:k, :k] += self.inverse
        self.inverse = inverse
        self.coefficients = np.append(self.coefficients, 0.0) + trial.coefficient * direction
        self.score = self.score - trial.coefficient * self.weights * trial.left
        self._measure_noise()

    def include(self, key: Hashable, column: np.ndarray) -> None:
        """Add a column untested, unless the model spans it."""
        trial = self.trial(column)
        if trial.square:
            self.add(key, trial)

    def remove(self, key: Hashable) -> Trial:
        """Take a column out, and return the trial that would put it back."""
        j, last = self.keys.index(key), len(self.keys) - 1
        square, coefficient = 1 / self.inverse[j, j], self.coefficients[j]
        direction = self.inverse[j] * square
        column, left = self.storage[:, j].copy(), self.columns @ direction
        kept = np.arange(last)
        kept[j : j + 1] = last
        self.storage[:, j] = self.storage[:, last]
        self.keys = [self.keys[i] for i in kept]
        direction = direction[kept]
        self.inverse = self.inverse[kept][:, kept] - np.outer(direction, direction / square)
        self.coefficients = self.coefficients[kept] - coefficient * direction
        self.score = self.score + coefficient * self.weights * left
        gain = coefficient**2 * square / self.noise
        return Trial(column, -direction, left, square, coefficient, gain)

    def without(self, keys: Iterable[Hashable]) -> Model:
        """Copy the model, less these columns."""
        other = copy(self)
        other.keys, other.storage = list(self.keys), self.storage.copy()
        for key in keys:
            other.remove(key)
        return other

    def coefficient(self, key: Hashable) -> float:
        return float(self.coefficients[self.keys.index(key)])

    def joint_loss(self, keys: Sequence[Hashable]) -> float:
        """The χ² of some columns together."""
        own = [self.keys.index(key) for key in keys]
        solved = np.linalg.solve(self.inverse[own][:, own], self.coefficients[own])
        return float(solved @ self.coefficients[own] / self.noise)

    def deviance(self) -> float:
        """Minus twice the log likelihood, up to a constant."""
        if not self.logit:
            variance = self.misfit() / self.space.n + 1e-7
            return float(self.space.weights @ np.log(variance / self._precision))
        logits = (self.columns @ self.coefficients).clip(-_SUREST_LOGIT, _SUREST_LOGIT)
        return 2 * float(self.space.weights @ LOGIT.loss(self.target, logits))

    def misfit(self) -> float:
        """The weighted sum of squared residuals."""
        return float(self.score @ (self.score / np.maximum(self.weights, TINY)))

    def losses(self) -> np.ndarray:
        """Each column's t²."""
        return self.coefficients**2 / self.inverse.diagonal() / self.noise

    def gains(self, columns: np.ndarray) -> np.ndarray:
        """The t² that each of these would have, if it joined alone."""
        weighted = columns * self.weights
        cross, raw = weighted @ self.columns, np.vecdot(weighted, columns)
        left = raw - np.vecdot(cross @ self.inverse, cross)
        left[left <= SPANNED * raw] = np.inf
        return (columns @ self.score) ** 2 / left / self.noise

    def choose(
        self, columns: np.ndarray, least: np.ndarray | float, most: int
    ) -> tuple[list[int], np.ndarray]:
        """Forward selection among these, while t² passes `least`, with the model left as it is.
        Returns the chosen positions and their joint coefficients."""
        weighted = columns * self.weights
        cross, gram = weighted @ self.columns, weighted @ columns.T
        raw = gram.diagonal() + TINY
        gram -= cross @ self.inverse @ cross.T
        moments = columns @ self.score
        left, rest, noise = gram.copy(), moments.copy(), self.noise
        chosen: list[int] = []
        while len(chosen) < min(most, len(columns)):
            squares = left.diagonal()
            gains = rest**2 / np.where(squares > SPANNED * raw, squares, np.inf)
            # Of columns that would add the same, the one with most of itself left wins.
            margins = gains * (1 + 1e-4 * squares / raw) - least * noise
            j = int(margins.argmax())
            if margins[j] <= 0:
                break
            chosen.append(j)
            if not self.logit:
                noise = max(noise - gains[j] / self.space.n, 1e-7)
            slopes = left[j] / left[j, j]
            rest -= slopes * rest[j]
            left -= np.outer(slopes, left[j])
        return chosen, np.linalg.solve(gram[np.ix_(chosen, chosen)], moments[chosen])
