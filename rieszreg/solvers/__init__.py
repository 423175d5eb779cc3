"""Solvers that take a Gram matrix G, a vector M and a bound per column, and nothing else."""
