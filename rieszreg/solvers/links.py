"""Canonical links."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit, logit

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


def _bernoulli_variance(p: np.ndarray) -> np.ndarray:
    return p * (1 - p)


LOGIT = Link("logit", logit, expit, _bernoulli_variance, partial(np.logaddexp, 0), 1.0)
LOG = Link("log", np.log, np.exp, np.positive, np.exp, np.inf)
