"""Averages of scores: overall, by group, and projected on chosen variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rieszreg.exceptions import ClustersError, DataError, FewClusters
from rieszreg.inference.corrections import Corrector, left_by
from rieszreg.inference.influence import Correction, Estimates, sparse_rows
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.limits import ROUNDING


def _centred(score: Score, fit: np.ndarray | float, rows: np.ndarray | slice) -> np.ndarray:
    """With an estimated denominator, the score is centred by denominator × θ, not by θ."""
    centre = fit if score.denominator is None else score.denominator[:, rows] * fit
    return score.numerator[:, rows] - centre


def _total(masses: np.ndarray, label: str) -> float:
    total = masses.sum()
    if abs(total) <= ROUNDING * np.abs(masses).sum():
        raise DataError(
            f"{label} is a ratio whose denominator is zero: no rows carry weight, "
            "or an instrument does not move the treatment. Merge or drop those rows."
        )
    return total


def _members(group: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(group.astype(np.int16), kind="stable")
    return np.split(order, np.searchsorted(group[order], np.arange(count)))[1:]


def why_unmeasurable(
    score: Score, variance: Variance, group: np.ndarray, labels: list[str]
) -> dict[int, str]:
    """Give the reason why `group_means` would refuse a group, under its code."""
    masses, weights = variance.weighted(score.masses), variance.row_weights
    corrector, reasons = Corrector(replace(score, outcome=None), variance), {}
    for code, rows in enumerate(_members(group, len(labels))):
        try:
            _total(masses[rows], labels[code])
            corrector.leverage(labels[code], rows, weights[rows])
        except DataError as error:
            reasons[code] = FewClusters(error) if isinstance(error, ClustersError) else str(error)
    return reasons


def _means(
    score: Score, variance: Variance, members: Sequence[np.ndarray | slice], labels: list[str]
) -> Iterator[tuple[np.ndarray, np.ndarray, Correction]]:
    """Yield the mean of each set of rows by repeat, their influence on it, and its correction."""
    masses, weights = variance.weighted(score.masses), variance.row_weights
    numerator = variance.weighted(averaged(score.numerator))
    correct = Corrector(score, variance)
    for label, rows in zip(labels, members, strict=True):
        total = _total(masses[rows], label)
        estimate = numerator[rows].sum() / total
        shares = weights[rows] / total
        influence = _centred(score, estimate, rows) * shares
        yield estimate + influence.sum(axis=1), averaged(influence), correct(label, rows, shares)


def overall_mean(score: Score, variance: Variance, label: str) -> Estimates:
    ((by_repeat, line, correction),) = _means(score, variance, [slice(None)], [label])
    outside = {key: values[None] for key, values in score.outside.items()}
    return Estimates(by_repeat[:, None], [(None, line[None])], outside, corrections=[correction])


def group_means(
    score: Score, variance: Variance, group: np.ndarray, labels: list[str]
) -> Estimates:
    """`group` numbers the rows' groups, in the order of `labels`; -1 leaves a row out."""
    members = _members(group, len(labels))
    means, lines, found = zip(*_means(score, variance, members, labels), strict=True)
    part = sparse_rows(members, lines, variance.n)
    support = np.diff(part.indptr)
    return Estimates(np.column_stack(means), [(None, part)], support=support, corrections=found)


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
    residuals = _centred(score, basis @ rotated, slice(None))
    mix = np.linalg.inv(triangle) / size
    by_repeat = (rotated + residuals @ weights.T) @ mix.T
    correct, corrections = Corrector(score, variance, by_row=False), []
    for name, combination in zip(names, mix, strict=True):
        line = combination @ weights
        # A coefficient's own leverage is the square of its regressor, net of the others.
        corrections.append(correct(name, slice(None), line, line**2 / variance.row_weights))
    part = weights * averaged(residuals) / left_by(leverage)
    return Estimates(by_repeat, [(mix, part)], corrections=corrections)
