"""Choosing the bounds λ·D. A representer and a regression are the same problem here.

"cv": Dⱼ is the column's standard deviation, and one λ for all folds falls until the held-out loss
has failed to improve twice. "plugin": λ = 0.5 Φ⁻¹(1 − 0.1/2p)/√n, and Dⱼ is the root mean square of
the column times the residual, by cluster where there are clusters. Least squares is refitted on
what is selected. "paper": the same λ, Dⱼ with 0.2 added, a tenth of the bound on the intercept, and
no rescaling, clipping or refit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from rieszreg.exceptions import OverlapError
from rieszreg.learners.loadings import Loadings
from rieszreg.learners.nuisances import Nuisance, Representer
from rieszreg.learners.selectors import Selector
from rieszreg.learners.training import FoldProblem, Training
from rieszreg.limits import ROUNDING
from rieszreg.solvers import TooDense
from rieszreg.solvers.screening import critical_value

PATH_RATIO = 0.7
PATH_STEPS = 22
SMOOTH_SUPPORT = 20  # with more columns selected, no single one can make the loss jump
DEAR_SUPPORT = 50  # with more, the next step may cost more than all before it
PLUGIN_ROUNDS = 3
PAPER_ROUNDS = 10
# A product with a treatment that is selected by chance extrapolates one arm into the other.
_PRODUCT_PENALTY = 1.5


def fit_folds(
    selector: Selector,
    nuisance: Nuisance,
    training: Training,
    held_out: np.ndarray,
    loadings: Callable[[], Loadings],
) -> np.ndarray:
    """Fit coefficients over (folds, dictionary). `held_out` is each fold's own sum for M."""
    automatic = "cv" if isinstance(nuisance, Representer) else "plugin"
    penalty = automatic if selector.penalty == "auto" else selector.penalty
    if penalty == "cv":
        coefficients = np.zeros(held_out.shape[-2:])
        narrow, kept = training.for_arms_in(held_out)
        # With more columns than rows, a representer has no minimum at a small λ. One step can
        # lead there from a few dozen columns, and the proof of it is slow.
        rows = training.count.min()
        is_wide = isinstance(nuisance, Representer) and narrow.dictionary.size > rows
        most = max(rows / 2, DEAR_SUPPORT) if is_wide else np.inf
        coefficients[:, kept] = _cross_validated(selector, narrow, held_out[..., kept], most)
        return coefficients
    folds = _problems(selector, training, held_out)
    size = training.dictionary.size - selector.is_dense * training.dictionary.on_surface.sum()
    level = 0.5 * critical_value(size) / np.sqrt(training.count)[:, None]
    if selector.is_dense:
        level = level * np.where(training.dictionary.pairs[:, 0] > 0, _PRODUCT_PENALTY, 1.0)
    if penalty == "plugin":
        return _plug_in(folds, training, level, loadings(), nuisance)
    if penalty == "paper":
        return _published(folds, training, level, loadings(), nuisance)
    return _solve(folds, float(penalty) * training.scale)


def _problems(selector: Selector, training: Training, held_out: np.ndarray) -> list[FoldProblem]:
    moments = training.means(held_out)
    return [FoldProblem(selector, training, k, moment) for k, moment in enumerate(moments)]


def _solve(folds: list[FoldProblem], bounds: np.ndarray, most: float = np.inf) -> np.ndarray:
    """Solve these folds' problems, each with its own row of bounds."""
    solutions, pending = np.zeros_like(bounds), list(range(len(folds)))
    while pending:
        solutions[pending] = [folds[k].solve(bounds[k], most) for k in pending]
        if not folds[0].needs_review:
            break
        fitted = folds[0].gram.grams.times(
            [folds[k].gram.fold for k in pending], solutions[pending]
        )
        pending = [
            k for k, own in zip(pending, fitted, strict=True) if not folds[k].review(own, bounds[k])
        ]
    return solutions


def _cross_validated(
    selector: Selector, training: Training, held_out: np.ndarray, most: float
) -> np.ndarray:
    """Lower one λ for all folds until the held-out loss t′Gt − 2M′t has clearly turned up, or a
    fold would select more than `most` columns."""
    folds = _problems(selector, training, held_out)
    loss = partial(training.held_out.loss, moments=held_out)
    best = np.array([fold.refit(training.free) for fold in folds])
    if (np.abs(held_out.sum(axis=-2)) <= ROUNDING * np.abs(held_out).sum(axis=-2)).all():
        return best  # as for a residual: what one fold shows, the others cancel
    least, rises, free = loss(best), 0, np.flatnonzero(training.free)
    slack = np.array([f.moments - t[free] @ f.gram[free] for f, t in zip(folds, best, strict=True)])
    usable = (training.scale > 0) & ~np.array([fold.excluded for fold in folds])
    level = np.max(np.abs(slack[usable]) / training.floored_scale[usable], initial=0.0)
    previous = best
    for _ in range(PATH_STEPS):
        level *= PATH_RATIO
        if level == 0 or rises == 2:
            break
        bounds = level * training.floored_scale
        try:
            if folds[0].has_preview:
                lasso = np.array([f.preview(b, most) for f, b in zip(folds, bounds, strict=True)])
                if _selected(lasso, training) > DEAR_SUPPORT and loss(lasso) > least:
                    break
            coefficients = _solve(folds, bounds, most)
        except (OverlapError, TooDense):
            break
        value, selected = loss(coefficients), _selected(coefficients, training)
        if value < least:
            best, least, rises = coefficients, value, 0
        else:
            rises += 1
        if rises and selected > SMOOTH_SUPPORT:
            break
        if (
            selected > DEAR_SUPPORT
            and loss(coefficients + 1e-3 * (coefficients - previous)) > value
        ):
            break  # the step has gained, but has already passed the lowest point on its line
        previous = coefficients
    return best


def _selected(coefficients: np.ndarray, training: Training) -> float:
    """Count the penalized columns that an average fold uses."""
    return np.count_nonzero(coefficients[:, ~training.free]) / len(coefficients)


def _plug_in(
    folds: list[FoldProblem],
    training: Training,
    level: np.ndarray,
    noise: Loadings,
    nuisance: Nuisance,
) -> np.ndarray:
    """Select, refit least squares, and renew the loadings from the new residuals."""
    coefficients = np.array([fold.refit(training.free) for fold in folds])
    floor, moving = None, list(range(len(folds)))
    for turn in range(PLUGIN_ROUNDS):
        loadings = (noise.relative if turn else noise.initial)(nuisance, coefficients)
        floor = 1e-6 * loadings.max() if floor is None else floor  # an exact fit has no noise
        bounds = level * training.floored_scale * np.maximum(loadings, floor)
        changed = []
        for k, solution in zip(
            moving, _solve([folds[k] for k in moving], bounds[moving]), strict=True
        ):
            support = (solution != 0) | training.free
            if (support != ((coefficients[k] != 0) | training.free)).any():
                coefficients[k] = folds[k].refit(support)
                changed.append(k)
        if not changed:
            break
        if turn:  # a fold that kept its columns would get the same loadings again
            moving = changed
    return coefficients


def _published(
    folds: list[FoldProblem],
    training: Training,
    level: np.ndarray,
    noise: Loadings,
    nuisance: Nuisance,
) -> np.ndarray:
    """The rule of Chernozhukov, Newey and Singh (2022)."""
    intercept = training.dictionary.intercept
    relief = np.where(intercept, 0.1, 1.0)
    coefficients = np.array([fold.refit(intercept) for fold in folds])
    moving = np.ones(len(folds), bool)
    for _ in range(PAPER_ROUNDS):
        bounds = level * relief * (0.2 + noise.absolute(nuisance, coefficients))
        chosen = np.flatnonzero(moving)
        for k, solution in zip(
            chosen, _solve([folds[k] for k in chosen], bounds[chosen]), strict=True
        ):
            moving[k] = np.linalg.norm(solution - coefficients[k]) >= 1e-6
            coefficients[k] = solution
    return coefficients
