"""Choosing the bounds λ·D. A representer and a regression are the same problem here.

"cv": Dⱼ is the column's standard deviation, and one λ for all folds falls until the held-out loss
has failed to improve twice. "plugin": λ = 0.5 Φ⁻¹(1 − 0.1/2p)/√n, and Dⱼ is the root mean square of
the column times the residual, by cluster where there are clusters. Least squares is refitted on
what is selected. "paper": the same λ, Dⱼ with 0.2 added, a tenth of the bound on the intercept, and
no rescaling, clipping or refit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from rieszreg.data.columns import numbers
from rieszreg.dictionary.matrices import Matrix, dense, observations, one_hot
from rieszreg.exceptions import OverlapError
from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Nuisance, Regression, Representer
from rieszreg.learners.selectors import Dantzig, Selector
from rieszreg.learners.training import Programs, Training
from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.lasso import TooDense, critical_value

PATH_RATIO = 0.7  # of each λ to the last
PATH_STEPS = 22  # by then the fit is all but least squares
SMOOTH_SUPPORT = 20  # with more columns selected, no single one can make the loss jump
DEAR_SUPPORT = 50  # with more, the next step may cost more than all before it
PLUGIN_ROUNDS = 3
PAPER_ROUNDS = 10
# A product with a treatment that is selected by chance extrapolates one arm into the other.
_PRODUCT_PENALTY = 1.5
_PROBE_ROWS, _FEW_VALUES = 200, 15  # a column with more values in so many rows has many
_MOST_INITIAL = 2  # its first loading, over the constant's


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
        coefficients[:, kept] = _cross_validated(selector, nuisance, narrow, held_out[..., kept])
        return coefficients
    programs = Programs(selector, training, held_out)
    size = training.dictionary.size - selector.is_dense * training.dictionary.on_surface.sum()
    level = 0.5 * critical_value(size) / np.sqrt(training.count)[:, None]
    if selector.is_dense:
        level = level * np.where(training.dictionary.pairs[:, 0] > 0, _PRODUCT_PENALTY, 1.0)
    if penalty == "plugin":
        return _plug_in(programs, level, loadings(), nuisance)
    if penalty == "paper":
        return _published(programs, level, loadings(), nuisance)
    return programs.solve(float(penalty) * training.scale)


def _cross_validated(
    selector: Selector, nuisance: Nuisance, training: Training, held_out: np.ndarray
) -> np.ndarray:
    """Lower one λ for all folds until the held-out loss t′Gt − 2M′t has clearly turned up."""

    def loss(coefficients: np.ndarray) -> float:
        return training.grams.losses(coefficients, held_out).sum()

    programs, rows = Programs(selector, training, held_out), training.count.min()
    best = previous = programs.least_squares(training.free)
    if (np.abs(held_out.sum(axis=-2)) <= ROUNDING * np.abs(held_out).sum(axis=-2)).all():
        return best  # as for a residual: what one fold shows, the others cancel
    # With more columns than rows, a representer has no minimum at a small λ. One step can lead
    # there from a few dozen columns, and the proof of it is slow.
    is_wide = isinstance(nuisance, Representer) and training.dictionary.size > rows
    most = max(rows / 2, DEAR_SUPPORT) if is_wide else np.inf
    least, rises = loss(best), 0
    free = np.flatnonzero(training.free)
    gaps = programs.moments - [t[free] @ G[free] for t, G in zip(best, training.G, strict=True)]
    usable = (training.scale > 0) & ~programs.excluded
    level = np.max(np.abs(gaps[usable]) / training.floored_scale[usable], initial=0.0)
    for _ in range(PATH_STEPS if level else 0):
        level *= PATH_RATIO
        bounds = level * training.floored_scale
        try:
            if isinstance(selector, Dantzig):
                lasso = programs.preview(bounds, most)
                if _selected(lasso, training) > DEAR_SUPPORT and loss(lasso) > least:
                    break
            t = programs.solve(bounds, most=most)
        except (OverlapError, TooDense):
            break
        value, selected = loss(t), _selected(t, training)
        if value < least:
            best, least, rises = t, value, 0
        else:
            rises += 1
        if rises == 2 or (rises and selected > SMOOTH_SUPPORT):
            break
        if selected > DEAR_SUPPORT and loss(t + 1e-3 * (t - previous)) > value:
            break  # the step has gained, but has already passed the lowest point on its line
        previous = t
    return best


def _selected(coefficients: np.ndarray, training: Training) -> float:
    """Count the penalized columns that an average fold uses."""
    return np.count_nonzero(coefficients[:, ~training.free]) / len(coefficients)


def _plug_in(
    programs: Programs, level: np.ndarray, noise: Loadings, nuisance: Nuisance
) -> np.ndarray:
    """Select, refit least squares, and renew the loadings from the new residuals."""
    training, free = programs.training, programs.training.free
    coefficients = programs.least_squares(free)
    moving = list(range(len(coefficients)))
    loadings = noise.initial(nuisance, coefficients)
    floor = 1e-6 * loadings.max()  # an exact fit has no noise
    for turn in range(PLUGIN_ROUNDS):
        if turn:
            loadings = noise.relative(nuisance, coefficients)
        bounds = level * training.floored_scale * np.maximum(loadings, floor)
        support = (programs.solve(bounds, moving) != 0) | free
        changed = [k for k in moving if (support[k] != ((coefficients[k] != 0) | free)).any()]
        if not changed:
            break
        coefficients[changed] = [programs.refit(k, support[k]) for k in changed]
        if turn:  # a fold that kept its columns would get the same loadings again
            moving = changed
    return coefficients


def _published(
    programs: Programs, level: np.ndarray, noise: Loadings, nuisance: Nuisance
) -> np.ndarray:
    """The rule of Chernozhukov, Newey and Singh (2022)."""
    intercept = programs.training.dictionary.intercept
    relief = np.where(intercept, 0.1, 1.0)
    coefficients = programs.least_squares(intercept)
    moving = list(range(len(coefficients)))
    for _ in range(PAPER_ROUNDS):
        bounds = level * relief * (0.2 + noise.absolute(nuisance, coefficients))
        solutions = programs.solve(bounds, moving)
        steps = np.linalg.norm(solutions - coefficients, axis=1)
        coefficients[moving] = solutions[moving]
        if not (moving := [k for k in moving if steps[k] >= 1e-6]):
            break
    return coefficients


class Loadings:
    """They say how noisy each column's moment is, over (folds, dictionary).

    That takes rows, so each fold uses its training rows of the pilot.
    """

    def __init__(
        self, pilot: Block, training: np.ndarray, clusters: Sequence[np.ndarray], coverage: float
    ) -> None:
        self.pilot, self.dictionary = pilot, pilot.dictionary
        self.clusters = [one_hot(codes, codes.max() + 1) for codes in clusters]
        self.coverage = coverage
        # What any fixed effects add to a nuisance's fits, over (folds, rows).
        self.offsets: Callable[[Nuisance, np.ndarray], np.ndarray] | None = None
        self.count = np.maximum(training.sum(axis=1), 1)[:, None]
        weights = training * (1.0 if pilot.weights is None else pilot.weights)
        self.weights = weights * self.count / np.maximum(weights.sum(axis=1)[:, None], TINY)
        # Each arm's rows, columns and squares. For two arms, it does not pay to part them.
        self._arms: list[tuple[np.ndarray, Matrix, Matrix]] = []
        patterns = self.dictionary.patterns
        self._patterns = patterns if patterns is not None and len(patterns) > 2 else None
        for arm in range(0 if self._patterns is None else self._patterns.shape[1]):
            rows = np.flatnonzero(pilot.arms == arm)
            static = observations(pilot.static, rows)
            self._arms.append((rows, static, static * static))
        self.sizes = self._weighted_squares(self.weights)

    @cached_property
    def squares(self) -> Matrix:
        return self.pilot.static * self.pilot.static

    def _weighted_squares(self, per_row: np.ndarray) -> np.ndarray:
        """Σ per_row × b² over (folds, dictionary), from an array over (folds, rows)."""
        if self._patterns is None:
            return self._sum_of_squares(self.pilot.moving * np.sqrt(per_row)[:, None])
        sums = np.stack([per_row[:, rows] @ squares.T for rows, _, squares in self._arms], axis=1)
        return self.dictionary.select(self._patterns**2 @ sums)

    def _sum_of_squares(self, factors: np.ndarray) -> np.ndarray:
        """Σ (factor × static column)² over (folds, dictionary), from (folds, moving, rows)."""
        sums = (factors * factors).reshape(-1, self.pilot.n) @ self.squares.T
        return self.dictionary.select(sums.reshape(*factors.shape[:2], -1))

    def _fitted(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        if self._patterns is None:
            fitted = self.dictionary.values(coefficients, self.pilot.moving, *self.pilot.parts)
        else:
            slopes = self._patterns.T @ self.dictionary.grid(coefficients)
            fitted = np.empty_like(self.weights)
            for (rows, static, _), own in zip(self._arms, slopes.swapaxes(0, 1), strict=True):
                fitted[:, rows] = own @ static
        return fitted if self.offsets is None else fitted + self.offsets(nuisance, coefficients)

    def _noise(self, nuisance: Nuisance, fitted: np.ndarray) -> np.ndarray:
        """Σ (b × fitted − m(b))² with squared weights, over (folds, dictionary)."""
        if isinstance(nuisance, Regression):
            residuals = fitted - numbers(self.pilot.rows[nuisance.column])
            return self._weighted_squares((self.weights * residuals) ** 2)
        return self._sum_of_squares(self._errors(nuisance, fitted))

    def _errors(self, nuisance: Nuisance, fitted: np.ndarray) -> np.ndarray:
        errors = self.pilot.moving * fitted[:, None] - self.pilot.drive(nuisance)
        errors *= self.weights[:, None]
        return errors

    def absolute(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give the root mean square of b·(b′t) − m(b), as the paper has it."""
        return np.sqrt(self._noise(nuisance, self._fitted(nuisance, coefficients)) / self.count)

    def relative(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Divide the absolute loadings by the size of b, with clusters summed before squaring."""
        fitted = self._fitted(nuisance, coefficients)
        noise = alone = self._noise(nuisance, fitted)
        if self.clusters:
            errors = self._errors(nuisance, fitted)
            for members in self.clusters:
                # A pilot holds only a share of each cluster's pairs of rows.
                shared = (self._clustered(errors, members) - alone) / self.coverage
                noise = np.maximum(noise, alone + shared)
        unseen = self.sizes <= 0
        typical = noise[:, :1] / np.maximum(self.sizes[:, :1], TINY)
        return np.sqrt(np.where(unseen, typical, noise / np.where(unseen, 1.0, self.sizes)))

    def initial(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give relative loadings while the residuals still hold the signal.

        A long-tailed column would pass its own effect off as noise, and never be selected. So a
        column with many values gets at most a multiple of the constant's loading.
        """
        loadings = self.relative(nuisance, coefficients)
        capped = self._has_many_values
        loadings[:, capped] = np.minimum(loadings[:, capped], _MOST_INITIAL * loadings[:, :1])
        return loadings

    @cached_property
    def _has_many_values(self) -> np.ndarray:
        step = max(self.pilot.n // _PROBE_ROWS, 1)
        probe = np.sort(self.pilot.parts[0][:, ::step])
        many = np.flatnonzero(np.count_nonzero(np.diff(probe), axis=1) > _FEW_VALUES)
        return np.isin(self.dictionary.pairs[:, 1], many)

    def _clustered(self, errors: np.ndarray, members: Matrix) -> np.ndarray:
        by_row = self.pilot.static.T
        by_row = np.ascontiguousarray(by_row) if isinstance(by_row, np.ndarray) else by_row
        result = np.empty((len(errors), self.dictionary.size))
        for part in self.dictionary.segments:
            chosen = by_row[:, part.static]
            for fold, error in enumerate(errors[:, part.moving]):
                members.data[:] = error  # each row has one entry
                totals = members @ chosen
                result[fold, part.span] = dense((totals * totals).sum(axis=0))
        return result
