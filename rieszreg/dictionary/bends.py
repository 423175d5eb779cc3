"""Which controls get spline terms that the formula did not ask for."""

from __future__ import annotations

import numpy as np

from rieszreg.solvers.screening import critical_value, rough_coefficients

BEND_ALL = 12
MOST_BENDS = 20
STRONGEST_CONFOUNDERS = 3


def choose_bends(
    controls: np.ndarray, candidates: np.ndarray, treatments: np.ndarray, outcome: np.ndarray
) -> np.ndarray:
    """Positions within `candidates`, which index the centred rows of `controls`.

    A few controls all bend. Of many, those bend whose square is related to a residual, and those
    that best predict a treatment, since a bend in them biases the most.
    """
    if len(candidates) <= BEND_ALL:
        return np.arange(len(candidates))
    outcome, treatments = outcome - outcome.mean(), treatments - treatments.mean(1, keepdims=True)
    both = np.concatenate([controls, treatments])
    selection = rough_coefficients(controls, treatments)
    residuals = np.concatenate(
        [
            outcome - rough_coefficients(both, outcome[None]) @ both,
            treatments - selection @ controls,
        ]
    )
    linear = controls[candidates]
    spread = np.sqrt(np.einsum("ij,ij->i", linear, linear) / linear.shape[1])
    linear /= spread[:, None]
    squares = linear * linear
    squares -= 1 + linear * np.einsum("ij,ij->i", squares, linear)[:, None] / linear.shape[1]
    noise = np.sqrt((squares * squares) @ (residuals * residuals).T)
    evidence = (np.abs(squares @ residuals.T) / np.where(noise > 0, noise, np.inf)).max(axis=1)
    chosen = np.argsort(-evidence)[:MOST_BENDS]
    chosen = chosen[evidence[chosen] > critical_value(len(candidates))]
    for strength in np.abs(selection[:, candidates]) * spread:
        strongest = np.argsort(-strength)[:STRONGEST_CONFOUNDERS]
        chosen = np.union1d(chosen, strongest[strength[strongest] > 0])
    return np.sort(chosen)
