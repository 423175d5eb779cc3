"""Each fold's training problem: its Gram matrix, and the columns that it can learn from."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg.lapack import dpstrf, dtrtrs

from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.exceptions import OverlapError, listing
from rieszreg.learners.folds import Split
from rieszreg.learners.grams import FoldGrams, TrainingGram, TrainingGrams
from rieszreg.learners.selectors import Lasso, Selector
from rieszreg.learners.sums import Sums
from rieszreg.learners.working import WorkingLasso
from rieszreg.limits import ROUNDING
from rieszreg.solvers import DantzigProgram, LassoProgram, Unbounded

_MOST_RAISED = 3  # a column that plainly matters must still be selected
_MOST_EXCLUSIONS = 30
_MANY_ARMS = 4


class Training:
    """Arrays have folds first. `scale` is each column's spread, given the unpenalized ones."""

    def __init__(self, dictionary: Dictionary, grams: FoldGrams, sums: Sums, split: Split) -> None:
        self.averaging = split.train / (split.train @ sums.weight)[:, None]
        self.count = split.train @ sums.count
        self._set_up(dictionary, grams)

    def means(self, by_fold: np.ndarray) -> np.ndarray:
        """Give each fit's M, from sums over (folds, dictionary), or from such sums for each fit."""
        if by_fold.ndim == 2:
            return self.averaging @ by_fold
        return np.einsum("kj,kjp->kp", self.averaging, by_fold)

    def for_arms_in(self, moments: np.ndarray) -> tuple[Training, np.ndarray | slice]:
        """Give a smaller problem for this M, and its columns' places in the dictionary.

        A representer is zero in every arm that its functional never visits. Those arms need no
        columns of their own, so a contrast costs the same however many arms there are.
        """
        # A dictionary as written may lack the products that let a fit vanish in those arms.
        if self.held_out.patterns.shape[1] < _MANY_ARMS or not self.dictionary.moving.tidy:
            return self, slice(None)
        unvisited = self.held_out.unvisited(moments.reshape(-1, moments.shape[-1]))
        if np.count_nonzero(unvisited) < 2:
            return self, slice(None)
        grams, kept = self.held_out.pooling(unvisited)
        pairs, narrow = self.dictionary.pairs[kept], copy(self)
        narrow._set_up(replace(self.dictionary, pairs=pairs, free=self.free[kept]), grams)
        return narrow, kept

    def freeing(self, columns: np.ndarray) -> Training:
        """Give the same problem, with the marked columns unpenalized."""
        freed = copy(self)
        freed._set_up(replace(self.dictionary, free=self.free | columns), self.held_out)
        return freed

    @property
    def ridge_scale(self) -> np.ndarray:
        """It gives each column's variance, with no allowance for the unpenalized ones if it is
        centred: what little they leave of it may rest on one row."""
        return self.diagonal if self.dictionary.static.tidy else self.scale**2

    @cached_property
    def surface_precision(self) -> np.ndarray:
        """It gives the ridge penalty, in rows, with which a surface's columns predict best."""
        moving, static = self.dictionary.pairs.T
        variance = np.ones(self.dictionary.moving.width)
        variance[moving[static == 0]] = self.diagonal.mean(axis=0)[static == 0]
        return np.where(moving > 0, variance[moving] / (self.dictionary.modified or 1.0), 1.0)

    def _set_up(self, dictionary: Dictionary, grams: FoldGrams) -> None:
        self.dictionary, self.free, self.held_out = dictionary, dictionary.free, grams
        self.all_grams = grams_of_folds = TrainingGrams(grams, self.averaging)
        self.grams = [TrainingGram(grams_of_folds, k) for k in range(len(self.count))]
        self.diagonal = grams_of_folds.diagonal
        products, twins = _products_and_twins(dictionary)
        self.variance = np.zeros_like(self.diagonal)
        covariance = grams_of_folds.between(twins, products)
        place = np.cumsum(~self.free) - 1
        for k, gram in enumerate(self.grams):
            explained = _on_free_columns(gram, self.free)
            squares = np.einsum("uj,uj->j", explained, explained)
            self.variance[k, ~self.free] = self.diagonal[k, ~self.free] - squares
            pair = explained[:, place[twins]], explained[:, place[products]]
            covariance[k] -= np.einsum("uj,uj->j", *pair)
        self.spanned = ~self.free & (self.variance <= ROUNDING * self.diagonal)
        self.scale = np.sqrt(np.where(self.free | self.spanned, 0.0, self.variance))
        # A column whose spread lies in a held-out row would be almost free, and explode there.
        self.floored_scale = np.clip(self.scale.mean(axis=0), self.scale, _MOST_RAISED * self.scale)
        # A product d·z is a multiple of z where, for example, a rare dummy has no treated row.
        both = self.scale[:, twins] * self.scale[:, products]
        self.one_armed = np.zeros_like(self.spanned)
        self.one_armed[:, products] = (both > 0) & (np.abs(covariance) >= (1 - ROUNDING) * both)


def _products_and_twins(dictionary: Dictionary) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each product d·z and of its z, where both are penalized."""
    moving, static = dictionary.pairs.T
    alone = np.flatnonzero((moving == 0) & ~dictionary.free)
    twin = np.full(dictionary.static.width, -1)
    twin[static[alone]] = alone
    products = np.flatnonzero((moving > 0) & (twin[static] >= 0) & ~dictionary.free)
    return products, twin[static[products]]


def _on_free_columns(gram: TrainingGram, free: np.ndarray) -> np.ndarray:
    """Each penalized column's coordinates in an orthonormal basis of the unpenalized ones."""
    spanning = np.flatnonzero(free & (gram.diagonal() > 0))
    if not len(spanning) or free.all():
        return np.zeros((0, np.count_nonzero(~free)))
    size = np.sqrt(gram.diagonal()[spanning])
    rows = gram[spanning] / size[:, None]
    # Pivoting leaves out the columns that others span, such as one dummy of a factor.
    factor, order, rank, _ = dpstrf(rows[:, spanning] / size, tol=ROUNDING, lower=1)
    return dtrtrs(factor[:rank, :rank], rows[:, ~free][order[:rank] - 1], lower=1)[0]


class FoldProblem:
    """It solves for one nuisance on one fold's training rows, with bounds over (dictionary,).

    Where the program has no solution, an adaptive penalty gives up the column to blame. A penalty
    that the user fixed raises instead.
    """

    def __init__(
        self, selector: Selector, training: Training, fold: int, moments: np.ndarray
    ) -> None:
        self.training, self.moments, self.gram = training, moments, training.grams[fold]
        self.scale = training.scale[fold]
        published = selector.penalty == "paper"
        self.adaptive = isinstance(selector.penalty, str) and not published
        self.excluded = training.spanned[fold] & (not published)
        if self.adaptive:
            self.excluded = self.excluded | training.one_armed[fold]
        if selector.is_dense:
            self.excluded = self.excluded | training.dictionary.on_surface
        self._exclusions = 0
        costs = np.ones_like(self.scale) if published else self.scale
        self._program: LassoProgram | DantzigProgram | WorkingLasso
        if isinstance(selector, Lasso) and self.gram.grams.has_roots:
            self._program = WorkingLasso(self.gram, moments)
        else:
            self._program = selector.program(self.gram, moments, costs)
        self.has_preview = isinstance(self._program, DantzigProgram)
        self.needs_review = isinstance(self._program, WorkingLasso)

    def solve(self, bounds: np.ndarray, most: float = np.inf) -> np.ndarray:
        solver = partial(self._program.solve, most=most)
        return self._retry(solver, partial(self._excluding, bounds))

    def review(self, fitted: np.ndarray, bounds: np.ndarray) -> bool:
        """Tell from Gt whether the solution on a working set is that of the whole problem."""
        assert isinstance(self._program, WorkingLasso)
        self._program.slack = self.moments - fitted
        return self._program.is_optimal(self._excluding(bounds))

    def preview(self, bounds: np.ndarray, most: float) -> np.ndarray:
        """Give the lasso's solution, from which a Dantzig program starts."""
        assert isinstance(self._program, DantzigProgram)
        solver = partial(self._program.lasso.solve, most=most)
        return self._retry(solver, partial(self._excluding, bounds))

    def refit(self, support: np.ndarray) -> np.ndarray:
        return self._retry(self._program.refit, lambda: support & ~self.excluded)

    def _excluding(self, bounds: np.ndarray) -> np.ndarray:
        return np.where(self.excluded, np.inf, bounds)

    def _retry(
        self, solver: Callable[[np.ndarray], np.ndarray], given: Callable[[], np.ndarray]
    ) -> np.ndarray:
        while True:
            try:
                return solver(given())
            except Unbounded as proof:
                self._exclude(proof.direction)

    def _exclude(self, direction: np.ndarray) -> None:
        blame = np.abs(direction) * self.scale
        if not self.adaptive or not blame.any() or self._exclusions == _MOST_EXCLUSIONS:
            names = np.array(self.training.dictionary.names())[direction != 0]
            raise OverlapError(
                f"The columns {listing(names)} are collinear in a training fold, but the "
                "functional tells them apart, so it has no representer there. A level may lack "
                "one arm, or a control may restate the treatment. Merge or drop such terms, "
                "remove keep(), or use the default penalty."
            )
        products = blame * (self.training.dictionary.pairs[:, 0] > 0)
        self.excluded[(products if products.any() else blame).argmax()] = True
        self._exclusions += 1
