"""Averages of scores: overall, by group, and projected on chosen variables."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rieszreg.exceptions import DataError
from rieszreg.inference.influence import Estimates, sparse_rows
from rieszreg.inference.leverage import Corrector
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.limits import ROUNDING


def _centred(score: Score, fit: np.ndarray | float) -> np.ndarray:
    """With an estimated denominator, the score is centred by denominator × θ, not by θ."""
    return score.numerator - (fit if score.denominator is None else score.denominator * fit)


def _check_mass(totals: np.ndarray, sizes: np.ndarray | float, labels: list[str]) -> None:
    empty = np.abs(totals) <= ROUNDING * sizes
    if empty.any():
        raise DataError(
            f"{labels[empty.argmax()]} is a ratio whose denominator is zero: no rows carry weight, "
            "or an instrument does not move the treatment. Merge or drop those rows."
        )


def _members(group: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(group.astype(np.int16), kind="stable")
    return np.split(order, np.searchsorted(group[order], np.arange(count)))[1:]


def why_unmeasurable(
    score: Score, variance: Variance, group: np.ndarray, labels: list[str]
) -> dict[int, str]:
    """Give the reason why `group_means` would refuse a group, under its code."""
    masses, weights = variance.weighted(score.masses), variance.weighted(np.ones(variance.n))
    corrector, reasons = Corrector(replace(score, outcome=None), variance), {}
    for code, rows in enumerate(_members(group, len(labels))):
        try:
            _check_mass(masses[rows].sum(keepdims=True), np.abs(masses[rows]).sum(), [labels[code]])
            corrector.leverage(labels[code], rows, weights[rows])
        except DataError as error:
            reasons[code] = str(error)
    return reasons


def overall_mean(score: Score, variance: Variance, label: str) -> Estimates:
    masses = variance.weighted(score.masses)
    total = masses.sum()
    _check_mass(np.array([total]), np.abs(masses).sum(), [label])
    estimate = variance.weighted(averaged(score.numerator)).sum() / total
    influence = variance.weighted(_centred(score, estimate)) / total
    outside = {key: values[None] for key, values in score.outside.items()}
    by_repeat = estimate + influence.sum(axis=1, keepdims=True)
    weights = variance.weighted(np.full(variance.n, 1 / total))
    corrections = [Corrector(score, variance)(label, slice(None), weights)]
    parts = [(None, averaged(influence)[None])]
    return Estimates(by_repeat, parts, outside, corrections=corrections)


def group_means(
    score: Score, variance: Variance, group: np.ndarray, labels: list[str]
) -> Estimates:
    """`group` numbers the rows' groups, in the order of `labels`; -1 leaves a row out."""

    def by_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(group + 1, values, len(labels) + 1)[1:]

    masses = variance.weighted(score.masses)
    totals = by_group(masses)
    _check_mass(totals, by_group(np.abs(masses)), labels)
    estimates = by_group(variance.weighted(averaged(score.numerator))) / totals
    influence = variance.weighted(_centred(score, estimates[group])) / totals[group]
    by_repeat = estimates + np.array([by_group(values) for values in influence])
    members = _members(group, len(labels))
    mean = averaged(influence)
    part = sparse_rows(members, [mean[rows] for rows in members], len(mean))
    correct, weights = Corrector(score, variance), variance.weighted(1 / totals[group])
    corrections = [
        correct(label, rows, weights[rows]) for label, rows in zip(labels, members, strict=True)
    ]
    support = np.diff(part.indptr)
    return Estimates(by_repeat, [(None, part)], support=support, corrections=corrections)


def projection(score: Score, variance: Variance, design: np.ndarray, names: list[str]) -> Estimates:
    """Solve Σ w·x·(numerator − denominator·x′β) = 0. `design` is columns by rows."""
    size = np.sqrt(np.mean(design * design, axis=1))
    size = np.where(size > 0, size, 1.0)[:, None]
    basis, triangle = np.linalg.qr((design / size).T)
    spanned = np.abs(np.diag(triangle)) < ROUNDING * np.sqrt(variance.n)
    if spanned.any():
        raise DataError(f"{names[spanned.argmax()]} is collinear with earlier terms. Remove it.")
    masses = variance.weighted(score.masses)
    gram = (basis.T * masses) @ basis
    if np.linalg.cond(gram) > 1e12:
        raise DataError("The terms are collinear on the rows that carry weight. Use fewer terms.")
    weights = np.linalg.solve(gram, variance.weighted(basis.T))
    rotated = weights @ averaged(score.numerator)
    # As in HC3, a row's residual is taken from the fit without it.
    leverage = np.einsum("kn,nk->n", np.linalg.solve(gram, basis.T * masses), basis)
    residuals = _centred(score, basis @ rotated)
    mix = np.linalg.inv(triangle) / size
    by_repeat = (rotated + residuals @ weights.T) @ mix.T
    correct, corrections = Corrector(score, variance, by_row=False), []
    for name, combination in zip(names, mix, strict=True):
        line = combination @ weights
        # A coefficient's own leverage is the square of its regressor, net of the others.
        partial = line**2 if variance.weights is None else line**2 / variance.weights
        corrections.append(correct(name, slice(None), line, partial))
    part = weights * averaged(residuals) / (1 - leverage.clip(0, 0.9))
    return Estimates(by_repeat, [(mix, part)], corrections=corrections)
