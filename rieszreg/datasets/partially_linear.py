"""A treatment with one constant effect, beside controls that bend."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import expit

from rieszreg.datasets.ingredients import (
    Seed,
    coefficients,
    draw_controls,
    formula_for,
    normal_grid,
    observed_frame,
)
from rieszreg.datasets.simulation import Simulation


def simulate_partially_linear(
    n: int = 1000,
    p: int = 10,
    *,
    effect: float = 1.0,
    selection: float = 0.8,
    binary: bool = False,
    seed: Seed = 0,
) -> Simulation:
    """Draw from the partially linear model.

    With b sparse and of unit length, and x, v and the noise independent standard normals:

        d = selection·b′x + v,   or   P(d = 1) = logistic(selection·b′x)
        y = effect·d + 2·b′x + cos(x1) + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        effect: The coefficient on d.
        selection: How strongly the controls move the treatment.
        binary: Whether d is 0 or 1.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; the truth `plr`. The oracle has `treatment_mean`, the
            `regression` of y on d and x, and the `representer`: d's residual over its variance.
    """
    rng = np.random.default_rng(seed)
    controls = draw_controls(rng, n, p)
    index = controls @ coefficients(p)
    if binary:
        treatment_mean = expit(selection * index)
        d = rng.binomial(1, treatment_mean)
        nodes, weights = normal_grid()
        residual_variance = weights @ (expit(selection * nodes) * expit(-selection * nodes))
    else:
        treatment_mean = selection * index
        d = treatment_mean + rng.standard_normal(n)
        residual_variance = 1.0
    regression = effect * d + 2 * index + np.cos(controls[:, 0])
    oracle = {
        "treatment_mean": treatment_mean,
        "regression": regression,
        "representer": (d - treatment_mean) / residual_variance,
    }
    return Simulation(
        data=observed_frame(controls, y=regression + rng.standard_normal(n), d=d),
        truth={"plr": float(effect)},
        formula=formula_for("plr(d)", p),
        oracle=pd.DataFrame(oracle),
    )
