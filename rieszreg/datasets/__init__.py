"""Real data that need no network, and simulations whose truths are known."""

from rieszreg.datasets.real import load_401k
from rieszreg.datasets.simulators import (
    Simulation,
    simulate_binary,
    simulate_continuous,
    simulate_instrument,
    simulate_panel,
    simulate_partially_linear,
)

__all__ = [
    "Simulation",
    "load_401k",
    "simulate_binary",
    "simulate_continuous",
    "simulate_instrument",
    "simulate_panel",
    "simulate_partially_linear",
]
