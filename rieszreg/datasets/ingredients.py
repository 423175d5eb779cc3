"""Parts that the simulators share: controls, coefficients and integrals over the normal."""

from __future__ import annotations

from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd

from rieszreg.exceptions import RieszError, suggest

Seed = int | np.random.Generator
Sparsity = Literal["sparse", "dense"]

SPARSE_TERMS = 4


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, Integral) or value < least:
        raise RieszError(f"{name} must be a whole number, at least {least}, but is {value!r}.")


def draw_controls(rng: np.random.Generator, n: int, p: int) -> np.ndarray:
    """Independent standard normals, so that every index of unit length is one too."""
    check_count("n", n)
    check_count("p", p)
    return rng.standard_normal((n, p))


def coefficients(p: int, sparsity: Sparsity = "sparse") -> np.ndarray:
    """A vector of unit length: the first few entries alone, or all of them, fading slowly."""
    position = np.arange(p)
    shapes = {"sparse": np.maximum(SPARSE_TERMS - position, 0), "dense": (position + 1) ** -0.5}
    if sparsity not in shapes:
        raise RieszError(f"Unknown sparsity {sparsity!r}. {suggest(str(sparsity), shapes)}")
    return shapes[sparsity] / np.linalg.norm(shapes[sparsity])


def control_names(p: int) -> list[str]:
    return [f"x{j}" for j in range(1, p + 1)]


def formula_for(functional: str, p: int) -> str:
    return f"y ~ {functional} | {' + '.join(control_names(p))}"


def observed_frame(controls: np.ndarray, **leading: np.ndarray) -> pd.DataFrame:
    names = control_names(controls.shape[1])
    return pd.DataFrame(leading | dict(zip(names, controls.T, strict=True)))


def inverse_propensity(treated: np.ndarray, propensity: np.ndarray) -> np.ndarray:
    """The representer of an average effect: the signed Horvitz–Thompson weight."""
    return 1 / np.where(treated, propensity, propensity - 1)


def normal_density(value: np.ndarray) -> np.ndarray:
    return np.exp(-(value**2) / 2) / np.sqrt(2 * np.pi)


def normal_grid(points: int = 201) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for means over a standard normal.

    An even grid reaches rounding error on smooth functions, and unlike Gauss–Hermite nodes it
    stays accurate on kinks and steep logits.
    """
    nodes = np.linspace(-8, 8, points)
    density = normal_density(nodes)
    return nodes, density / density.sum()
