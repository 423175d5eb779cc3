"""How the variance of a coefficient falls with the degrees of its waves, by marginal likelihood."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rieszreg.limits import ROUNDING

MOST_ORDER = 4  # controls in one product
_SHARED = 3 + MOST_ORDER  # slopes that belong to no one control
_ROUGHNESS = slice(1, 3)
_STEPS = 25


def _roughness(degrees: np.ndarray) -> np.ndarray:
    """Give two measures. A kink's spectrum falls with the first, and a hill's with the second."""
    return np.array([np.log(np.maximum(degrees, 1)), (np.maximum(degrees, 1) ** 2 - 1) / 100])


def _design(degrees: np.ndarray) -> np.ndarray:
    present = degrees > 0
    orders = present.sum(axis=1) == np.arange(1, MOST_ORDER + 1)[:, None]
    roughness = _roughness(np.arange(degrees.max() + 1.0)).take(degrees, axis=1).sum(axis=2)
    return np.vstack([np.ones(len(degrees)), roughness, orders, present.T])


@dataclass(frozen=True)
class Spectrum:
    """A log variance is a constant, two slopes in roughness, a level for the number of controls in
    the product, and one for each of those controls. Fits are drawn toward `prior`."""

    slopes: np.ndarray
    prior: np.ndarray

    @classmethod
    def neutral(cls, ranks: np.ndarray) -> Spectrum:
        """Favour smooth products of few controls, and controls with higher ranks."""
        prior = np.r_[0.0, -2.0, 0.0, -1.5 * np.arange(MOST_ORDER), 1.5 * (ranks - ranks.max())]
        return cls(prior, prior)

    def variances(self, degrees: np.ndarray) -> np.ndarray:
        return np.exp(self.slopes @ _design(degrees))

    def likeliest(self, most_degrees: np.ndarray, count: int) -> np.ndarray:
        """List the products with the largest variances, as degrees over (products, controls)."""
        levels = np.r_[np.inf, self.slopes[_SHARED - MOST_ORDER : _SHARED], -np.inf]
        by_control = self.slopes[_SHARED:]
        degrees = np.zeros((1, len(most_degrees)), np.int8)
        totals, orders = np.zeros(1), np.zeros(1, int)
        for j in np.argsort(-by_control, kind="stable"):
            own = np.arange(most_degrees[j] + 1)
            added = (by_control[j] + self.slopes[_ROUGHNESS] @ _roughness(own)) * (own > 0)
            grown, larger = totals[:, None] + added, orders[:, None] + (own > 0)
            scores = (grown + levels[larger]).ravel()
            # Ties stay or go together, so that the order of the controls does not matter.
            cut = (
                np.partition(scores, -count)[-count] + ROUNDING if len(scores) > count else -np.inf
            )
            parent, degree = np.divmod(np.flatnonzero(scores > cut), len(own))
            degrees, totals, orders = degrees[parent], grown[parent, degree], larger[parent, degree]
            degrees[:, j] = degree
        return degrees[1:]

    def fitted(
        self, degrees: np.ndarray, estimates: np.ndarray, noise: np.ndarray
    ) -> tuple[Spectrum, float]:
        """Fit to coefficients estimated with these variances. Also give the gain in log likelihood
        over pure noise, less the prior's charge."""
        design, squares = _design(degrees), estimates**2 / noise
        precision = np.r_[1e-6, 0.5, 0.1, np.full(len(design) - 3, 0.25)]

        def gain(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            ratios = np.exp(np.minimum(slopes @ design - np.log(noise), 30))
            fit = np.sum(squares * ratios / (1 + ratios) - np.log1p(ratios))
            return (fit - precision @ (slopes - self.prior) ** 2) / 2, ratios

        slopes = self.slopes.copy()
        total = max(np.sum(squares - 1), np.sqrt(len(squares)))
        slopes[0] += np.log(total / gain(slopes)[1].sum())
        reached, ratios = gain(slopes)
        for _ in range(_STEPS):
            shares = ratios / (1 + ratios)
            gradient = design @ (shares * (squares / (1 + ratios) - 1)) / 2
            gradient -= precision * (slopes - self.prior)
            weighted = design * shares
            damping = precision + 0.1
            # Variances may not rise with roughness, so a slope at zero that would rise is held.
            damping[_ROUGHNESS] += 1e12 * ((slopes >= 0) & (gradient > 0))[_ROUGHNESS]
            step = np.linalg.solve(weighted @ weighted.T / 2 + np.diag(damping), gradient)
            for size in (1, 0.3, 0.1, 0.02):
                trial = slopes + size * step
                trial[_ROUGHNESS] = np.minimum(trial[_ROUGHNESS], 0)
                value, new = gain(trial)
                if value > reached:
                    break
            if value < reached + 0.005:
                break
            slopes, reached, ratios = trial, value, new
        return Spectrum(slopes, self.prior), reached
