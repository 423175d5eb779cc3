"""Spline bases that continue as straight lines beyond their boundary knots."""

import numpy as np

from rieszreg.limits import ROUNDING


def spread_knots(x: np.ndarray, count: int) -> np.ndarray:
    """Place up to `count` knots at quantiles, which ties and mass points cannot merge."""
    probabilities = np.linspace(0.05, 0.95, count)
    ordered = np.sort(x)
    knots = _quantiles(ordered, probabilities)
    if np.diff(knots).min() > 1e-6 * (knots[-1] - knots[0]):
        return knots
    distinct = ordered[np.append(True, np.diff(ordered) > ROUNDING * (ordered[-1] - ordered[0]))]
    return distinct if len(distinct) <= count else _quantiles(distinct, probabilities)


def _quantiles(ordered: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.interp(probabilities * (len(ordered) - 1), np.arange(len(ordered)), ordered)


class NaturalSpline:
    """Each column of `values` gives a natural cubic spline, which takes them at the knots."""

    def __init__(self, knots: np.ndarray, values: np.ndarray) -> None:
        self.start, self.width = knots[0], knots[-1] - knots[0]
        self.knots = (knots - self.start) / self.width
        self.weights = np.linalg.solve(self._truncated_powers(self.knots).T, values).T

    def _truncated_powers(self, u: np.ndarray) -> np.ndarray:
        knots = self.knots[:-1, None]
        within = np.minimum(u, 1.0)
        # This is the inner loop of a large fit, where fresh temporaries cost more than arithmetic.
        powers = np.empty((len(self.knots), len(u)))
        cubes = within - knots
        np.maximum(cubes, 0.0, out=cubes)
        line = np.add(cubes, 3 * (u - within), out=powers[1:])
        cubes *= cubes
        cubes *= line
        cubes /= 1 - knots
        powers[0], powers[1] = 1.0, u
        np.subtract(cubes[:-1], cubes[-1], out=powers[2:])
        return powers

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Evaluate the splines, as an array of functions by points."""
        return self.weights @ self._truncated_powers((x - self.start) / self.width)


def b_splines(x: np.ndarray, knots: np.ndarray, degree: int) -> np.ndarray:
    """Evaluate B-splines, as points by functions. The knots hold each boundary once."""
    from scipy.interpolate import BSpline

    padded = np.pad(knots, degree, mode="edge")
    spline = BSpline(padded, np.eye(len(padded) - degree - 1), degree)
    within = np.clip(x, knots[0], knots[-1])
    basis = spline(within)
    beyond = x != within
    if degree and beyond.any():
        basis[beyond] += (x - within)[beyond, None] * spline(within[beyond], nu=1)
    return basis
