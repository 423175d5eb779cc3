"""Real data that need no network, and simulations whose truths are known."""

from rieszreg.datasets.binary import simulate_binary
from rieszreg.datasets.continuous import simulate_continuous
from rieszreg.datasets.instrument import simulate_instrument
from rieszreg.datasets.panel import simulate_panel
from rieszreg.datasets.partially_linear import simulate_partially_linear
from rieszreg.datasets.real import load_401k
from rieszreg.datasets.simulation import Simulation

__all__ = [
    "Simulation",
    "load_401k",
    "simulate_binary",
    "simulate_continuous",
    "simulate_instrument",
    "simulate_panel",
    "simulate_partially_linear",
]
