"""Canonical links, and Newton's method for a generalized linear model on a few columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit, logit

MOST_STEPS = 12
CONVERGED = 1e-4  # the fall in deviance, in rows, that a further step would bring

Elementwise = Callable[[np.ndarray], np.ndarray]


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

    def linearized(self, y: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the weights and the working outcome whose least squares is a Newton step."""
        mean = self.mean(index)
        slope = self.variance(mean)
        return slope, index + (y - mean) / slope

    def newton(
        self, design: np.ndarray, y: np.ndarray, weights: np.ndarray, ridge: float
    ) -> np.ndarray:
        """Minimize the weighted loss plus ridge × |t|² / 2. `design` is columns by rows."""

        def loss(t: np.ndarray) -> float:
            return float(weights @ self.loss(y, t @ design) + ridge * t @ t / 2)

        t = np.zeros(len(design))
        reached = loss(t)
        for _ in range(MOST_STEPS):
            mean = self.mean(t @ design)
            curvature = (design * (weights * self.variance(mean))) @ design.T
            gradient = design @ (weights * (y - mean)) - ridge * t
            step = np.linalg.solve(curvature + ridge * np.eye(len(t)), gradient)
            if gradient @ step < CONVERGED:
                break
            while (trial := loss(t + step)) > reached:
                step /= 2
            t, reached = t + step, trial
        return t


def _bernoulli_variance(p: np.ndarray) -> np.ndarray:
    return p * (1 - p)


LOGIT = Link("logit", logit, expit, _bernoulli_variance, partial(np.logaddexp, 0), 1.0)
LOG = Link("log", np.log, np.exp, np.positive, np.exp, np.inf)
