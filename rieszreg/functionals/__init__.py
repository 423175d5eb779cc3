"""The registry of functionals. An entry describes m(W, f) and knows nothing of solvers."""

from rieszreg.functionals import continuous, did, discrete, ratios  # noqa: F401  (they register)
from rieszreg.functionals.custom import register

__all__ = ["register"]
