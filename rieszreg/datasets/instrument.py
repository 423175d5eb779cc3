"""A binary instrument for a binary treatment that people choose themselves."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from rieszreg.datasets.ingredients import (
    Seed,
    coefficients,
    draw_controls,
    formula_for,
    inverse_propensity,
    normal_density,
    observed_frame,
)
from rieszreg.datasets.simulation import Simulation
from rieszreg.exceptions import RieszError


def simulate_instrument(
    n: int = 2000, p: int = 10, *, strength: float = 0.5, one_sided: bool = False, seed: Seed = 0
) -> Simulation:
    """Draw an instrument that is valid given the controls, and a treatment that is confounded.

    People take the treatment if their reluctance x1 + u is below a threshold, which the
    instrument raises. With b sparse and of unit length, and x, the unobserved u and the noise
    independent standard normals:

        P(z = 1) = logistic(0.6·b′x)
        y = d·(1 − reluctance/2) + 2·b′x − u + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        strength: The share of compliers, which is the first stage. At the default n, 0.5 is
            strong, 0.05 is weak and 0.01 is next to useless.
        one_sided: Whether nobody is treated without the instrument. If false, a quarter of those
            who do not comply always take the treatment.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `z`, `x1`, ...; truths `late` and `first_stage`. The oracle has the
            instrument's `propensity` and `representer`, the `regression` of y and the
            `treatment_mean` of d on z and x, each row's `effect`, and who is a `complier`.
    """
    if not 0 < strength <= 1:
        raise RieszError(f"strength is the share of compliers, in (0, 1], but is {strength!r}.")
    rng = np.random.default_rng(seed)
    controls = draw_controls(rng, n, p)
    confounder, noise = rng.standard_normal((2, n))
    index, x1 = controls @ coefficients(p), controls[:, 0]
    chance = expit(0.6 * index)
    z = rng.binomial(1, chance)

    always_takers = 0.0 if one_sided else (1 - strength) / 4
    quantiles = ndtri([always_takers, always_takers + strength])
    thresholds = np.sqrt(2) * quantiles  # by value of z; reluctance has variance 2
    reluctance = x1 + confounder
    d = (reluctance < thresholds[z]).astype(int)
    gain = 1 - reluctance / 2
    y = d * gain + 2 * index - confounder + noise

    # Both of these are means of a truncated normal.
    complier_reluctance = -np.sqrt(2) * np.diff(normal_density(quantiles))[0] / strength
    room = thresholds[z] - x1
    mean_gain = (1 - x1 / 2) * ndtr(room) + normal_density(room) / 2
    oracle = {
        "propensity": chance,
        "regression": mean_gain + 2 * index,
        "treatment_mean": ndtr(room),
        "representer": inverse_propensity(z, chance),
        "effect": gain,
        "complier": (thresholds[0] <= reluctance) & (reluctance < thresholds[1]),
    }
    return Simulation(
        data=observed_frame(controls, y=y, d=d, z=z),
        truth={"late": float(1 - complier_reluctance / 2), "first_stage": float(strength)},
        formula=formula_for("late(d, z)", p),
        oracle=pd.DataFrame(oracle),
    )
