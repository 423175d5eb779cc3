"""A continuous treatment with a curved response."""

from __future__ import annotations

import numpy as np
import pandas as pd

from rieszreg.datasets.ingredients import (
    Seed,
    coefficients,
    draw_controls,
    formula_for,
    observed_frame,
)
from rieszreg.datasets.simulation import Simulation


def simulate_continuous(
    n: int = 1000, p: int = 10, *, selection: float = 0.6, shift: float = 0.5, seed: Seed = 0
) -> Simulation:
    """Draw a continuous treatment whose slope varies with its level and with the first control.

    With b sparse and of unit length, and x, v and the noise independent standard normals:

        d = selection·b′x + v
        y = d + cos(d) + d·x1/2 + 2·b′x + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        selection: How strongly the controls move the treatment.
        shift: The policy whose effect is `truth["transport"]`: `transport(d=d + shift)`.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; truths `deriv` and `transport`, and the curves `dose`, for
            `dose(d)`, and `slope`, for `deriv(d, along=d)`. The oracle has `treatment_mean`,
            `regression`, the `representer` of `deriv` and the `transport_representer`.
    """
    rng = np.random.default_rng(seed)
    controls = draw_controls(rng, n, p)
    surprise, noise = rng.standard_normal((2, n))
    loadings = coefficients(p)
    index = controls @ loadings
    d = selection * index + surprise
    regression = _dose(d) + d * controls[:, 0] / 2 + 2 * index

    variance = 1 + selection**2
    x1_per_dose = selection * loadings[0] / variance  # E[x1 | d] is this times d

    def slope(level: np.ndarray) -> np.ndarray:
        return 1 - np.sin(level) + x1_per_dose * np.asarray(level) / 2

    # d is a centred normal: E sin(d) = 0 and E cos(d) = exp(−variance/2).
    transport = float(shift + (np.cos(shift) - 1) * np.exp(-variance / 2))
    oracle = {
        "treatment_mean": selection * index,
        "regression": regression,
        "representer": surprise,
        "transport_representer": np.expm1(shift * surprise - shift**2 / 2),
    }
    return Simulation(
        data=observed_frame(controls, y=regression + noise, d=d),
        truth={"deriv": 1.0, "transport": transport, "dose": _dose, "slope": slope},
        formula=formula_for("deriv(d)", p),
        oracle=pd.DataFrame(oracle),
    )


def _dose(level: np.ndarray) -> np.ndarray:
    return level + np.cos(level)
