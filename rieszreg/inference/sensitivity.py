"""Omitted-variable bounds, after Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rieszreg.inference.intervals import bisect, critical_values
from rieszreg.limits import TINY


def strength(cf_y: np.ndarray | float, cf_d: np.ndarray | float, rho: float) -> np.ndarray:
    """Give the largest bias, in units of the scale √(σ²ν²)."""
    return abs(rho) * np.sqrt(cf_y * cf_d / (1 - np.asarray(cf_d)))


@dataclass(frozen=True)
class Exposure:
    """It holds k estimates, the scale of the bias that a confounder can give each, and their noise.

    An instrumented θ̂ is bounded by the θ̂ + δ at which such a bias could explain the reduced form
    of Y − (θ̂ + δ)·D (Cinelli and Hazlett, 2025). Other estimates have a first stage of exactly 1.
    """

    estimate: np.ndarray
    sigma2: np.ndarray
    scale: np.ndarray
    noise: np.ndarray  # over (3, 3, k): the estimate, the scale, and the first stage over its size
    df: np.ndarray
    stage: np.ndarray
    drift: np.ndarray  # over (2, k): the coefficients of δ and δ² in σ²

    @property
    def nu2(self) -> np.ndarray:
        return (self.scale * self.stage) ** 2 / np.maximum(self.sigma2, TINY)

    def sigma2_at(self, step: np.ndarray) -> np.ndarray:
        return np.maximum(self.sigma2 + step * (self.drift[0] + step * self.drift[1]), 0)

    def _reach(self, step: np.ndarray, shift: np.ndarray, alpha: float | None) -> np.ndarray:
        """Give how far from θ̂ the bias and the noise reach, if the truth is θ̂ + step."""
        shift = shift * np.sqrt(self.sigma2_at(step) / np.maximum(self.sigma2, TINY))
        if alpha is None:
            return np.abs(shift) * self.scale
        mix = np.array(np.broadcast_arrays(1.0, shift, -step))
        variance = np.einsum("a...k,abk,b...k->...k", mix, self.noise, mix)
        margin = critical_values(alpha, self.df) * np.sqrt(np.maximum(variance, 0))
        return np.abs(shift) * self.scale + margin

    def limit(self, side: np.ndarray | float, size: np.ndarray, alpha: float | None) -> np.ndarray:
        """Give the bound below (side −1) or above (+1), or with `alpha` its one-sided limit."""
        shift = side * size
        near = self._reach(np.zeros_like(self.scale), shift, alpha)
        if not self.noise[2, 2].any():
            return self.estimate + side * near

        def is_short(share: np.ndarray) -> np.ndarray:
            step = near * share / (1 - share)
            return np.abs(step) < np.abs(self._reach(side * step, shift, alpha))

        # Find a step that equals its own reach. There is none if the bias could explain the
        # first stage.
        low, high = bisect(is_short)
        step = near * low / (1 - low)
        return self.estimate + side * np.where((high < 1) & np.isfinite(near), step, np.inf)

    def side_of(self, null: float) -> np.ndarray:
        return np.where(self.estimate > null, -1.0, 1.0)

    def robustness(self, rho: float, null: float, alpha: float | None) -> np.ndarray:
        """Give the least cf_y = cf_d at which the bound, or its limit, reaches the null."""
        side = self.side_of(null)

        def is_short(share: np.ndarray) -> np.ndarray:
            return ~(side * (self.limit(side, strength(share, share, rho), alpha) - null) >= 0)

        return bisect(is_short)[0]


def gains(full: Exposure, short: Exposure) -> dict[str, np.ndarray]:
    """Tell how strong a confounder the controls are that `short` lacks."""
    in_outcome = np.maximum(short.sigma2_at(full.estimate - short.estimate) - full.sigma2, 0)
    in_representer = np.maximum(full.nu2 - short.nu2, 0)
    change, reach = short.estimate - full.estimate, np.sqrt(in_outcome * in_representer)
    return {
        "cf_y": np.minimum(in_outcome / np.maximum(full.sigma2, TINY), 1),
        "cf_d": np.minimum(in_representer / np.maximum(short.nu2, TINY), 1),
        "rho": np.clip(change * short.stage / np.where(reach > 0, reach, np.nan), -1, 1),
        "change": change,
    }
