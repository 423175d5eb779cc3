"""A binary treatment, chosen on the controls."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit

from rieszreg.datasets.ingredients import (
    Seed,
    Sparsity,
    coefficients,
    draw_controls,
    formula_for,
    inverse_propensity,
    normal_grid,
    observed_frame,
)
from rieszreg.datasets.simulation import Simulation

Curve = Callable[[np.ndarray], np.ndarray]


def linear_effect(x1: np.ndarray) -> np.ndarray:
    return 1 + 0.5 * x1


def simulate_binary(
    n: int = 1000,
    p: int = 10,
    *,
    outcome: Sparsity = "sparse",
    propensity: Sparsity = "sparse",
    selection: float = 0.8,
    hidden: float = 0.0,
    effect: Curve = linear_effect,
    seed: Seed = 0,
) -> Simulation:
    """Draw a binary treatment whose effect varies with the first control.

    With b and c of unit length, and x, u and the noise independent standard normals:

        P(d = 1) = logistic(selection·c′x + hidden·u)
        y = d·effect(x1) + 2·b′x + hidden·u + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        outcome: Whether b loads on four controls ("sparse") or on all ("dense").
        propensity: The same for c.
        selection: 0 is an experiment; from about 1.5, overlap is weak.
        hidden: Strength of the confounder u, which the data omit. Unless it is 0, no estimate
            from the data alone is right.
        effect: The effect as a vectorised function of x1; by default 1 + x1/2.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; truths `ate`, `att`, `atu` and the curve `cate` in x1.
            The oracle has `propensity`, `regression` and the `representer` of `ate`, all given
            x and u, each row's `effect`, and u as `confounder`.
    """
    rng = np.random.default_rng(seed)
    controls = draw_controls(rng, n, p)
    confounder, noise = rng.standard_normal((2, n))
    slopes = selection * coefficients(p, propensity)
    chance = expit(controls @ slopes + hidden * confounder)
    d = rng.binomial(1, chance)

    def cate(x1: np.ndarray) -> np.ndarray:
        x1 = np.asarray(x1, dtype=float)
        return effect(x1) + np.zeros_like(x1)  # a constant effect may come back as one number

    gain = cate(controls[:, 0])
    regression = d * gain + 2 * controls @ coefficients(p, outcome) + hidden * confounder
    oracle = {
        "propensity": chance,
        "regression": regression,
        "representer": inverse_propensity(d, chance),
        "effect": gain,
        "confounder": confounder,
    }
    return Simulation(
        data=observed_frame(controls, y=regression + noise, d=d),
        truth={**_average_effects(cate, slopes, hidden), "cate": cate},
        formula=formula_for("ate(d)", p),
        oracle=pd.DataFrame(oracle),
    )


def _average_effects(cate: Curve, slopes: np.ndarray, hidden: float) -> dict[str, float]:
    # Given x1, the rest of the logit is a single normal, so two dimensions suffice.
    x1, x1_weights = normal_grid(2001)
    rest, rest_weights = normal_grid(65)
    rest_scale = np.hypot(np.linalg.norm(slopes[1:]), hidden)
    treated_share = expit(slopes[0] * x1[:, None] + rest_scale * rest) @ rest_weights
    populations = {"ate": 1, "att": treated_share, "atu": 1 - treated_share}
    return {
        name: float(np.average(cate(x1), weights=x1_weights * share))
        for name, share in populations.items()
    }
