"""Solvers that take a Gram matrix G, a vector M and a bound per column, and nothing else."""

from rieszreg.solvers.dantzig import DantzigProgram
from rieszreg.solvers.gram import Unbounded, least_squares
from rieszreg.solvers.lasso import LassoProgram, TooDense

__all__ = ["DantzigProgram", "LassoProgram", "TooDense", "Unbounded", "least_squares"]
