"""Each fold's training problem: its Gram matrix, and the columns that it can learn from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpstrf, dtrtrs

from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.exceptions import OverlapError, listing
from rieszreg.learners.grams import Grams
from rieszreg.learners.selectors import Dantzig, Selector
from rieszreg.limits import ROUNDING
from rieszreg.solvers.dantzig import DantzigProgram
from rieszreg.solvers.gram import Symmetric, Unbounded
from rieszreg.solvers.lasso import LassoProgram, WorkingLasso

_MOST_RAISED = 3  # a column that plainly matters must still be selected
_MOST_EXCLUSIONS = 30  # in one fold; each costs a proof, and so many show a lack of overlap
_MANY_ARMS = 4  # with fewer, a contrast leaves no two arms to pool


@dataclass
class Training:
    """Arrays have folds first. `scale` is each column's spread, given the unpenalized ones."""

    dictionary: Dictionary
    grams: Grams
    count: np.ndarray  # of training rows

    def __post_init__(self) -> None:
        self.free = free = self.dictionary.free
        self.G, self.diagonal = self.grams.for_solvers(), self.grams.diagonal
        products, twins = _products_and_twins(self.dictionary)
        variance, covariance = self.diagonal * ~free, self.grams.entries(twins, products)
        place = np.cumsum(~free) - 1
        for k, G in enumerate(self.G):
            explained = _on_free_columns(G, free)
            variance[k, ~free] -= np.einsum("uj,uj->j", explained, explained)
            pair = explained[:, place[twins]], explained[:, place[products]]
            covariance[k] -= np.einsum("uj,uj->j", *pair)
        self.spanned = ~free & (variance <= ROUNDING * self.diagonal)
        self.scale = np.sqrt(np.where(self.spanned, 0.0, variance))
        # A column whose spread lies in a held-out row would be almost free, and explode there.
        self.floored_scale = np.clip(self.scale.mean(axis=0), self.scale, _MOST_RAISED * self.scale)
        # A product d·z is a multiple of z where, for example, a rare dummy has no treated row.
        both = self.scale[:, twins] * self.scale[:, products]
        self.one_armed = np.zeros_like(self.spanned)
        self.one_armed[:, products] = (both > 0) & (np.abs(covariance) >= (1 - ROUNDING) * both)

    def means(self, by_fold: np.ndarray) -> np.ndarray:
        """Give each fit's M, from sums over (folds, dictionary), or from such sums for each fit."""
        mix = self.grams.mix
        return mix @ by_fold if by_fold.ndim == 2 else np.einsum("kj,kjp->kp", mix, by_fold)

    def for_arms_in(self, moments: np.ndarray) -> tuple[Training, np.ndarray | slice]:
        """Give a smaller problem for this M, and its columns' places in the dictionary.

        A representer is zero in every arm that its functional never visits. Those arms need no
        columns of their own, so a contrast costs the same however many arms there are.
        """
        # A dictionary as written may lack the products that let a fit vanish in those arms.
        if self.grams.patterns.shape[1] < _MANY_ARMS or not self.dictionary.moving.tidy:
            return self, slice(None)
        unvisited = self.grams.unvisited(moments.reshape(-1, moments.shape[-1]))
        if np.count_nonzero(unvisited) < 2:
            return self, slice(None)
        grams, kept = self.grams.pooling(unvisited)
        narrow = replace(self.dictionary, pairs=self.dictionary.pairs[kept], free=self.free[kept])
        return Training(narrow, grams, self.count), kept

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


def _products_and_twins(dictionary: Dictionary) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each product d·z and of its z, where both are penalized."""
    moving, static = dictionary.pairs.T
    alone = np.flatnonzero((moving == 0) & ~dictionary.free)
    twin = np.full(dictionary.static.width, -1)
    twin[static[alone]] = alone
    products = np.flatnonzero((moving > 0) & (twin[static] >= 0) & ~dictionary.free)
    return products, twin[static[products]]


def _on_free_columns(gram: Symmetric, free: np.ndarray) -> np.ndarray:
    """Each penalized column's coordinates in an orthonormal basis of the unpenalized ones."""
    spanning = np.flatnonzero(free & (gram.diagonal() > 0))
    if not len(spanning) or free.all():
        return np.zeros((0, np.count_nonzero(~free)))
    size = np.sqrt(gram.diagonal()[spanning])
    rows = gram[spanning] / size[:, None]
    # Pivoting leaves out the columns that others span, such as one dummy of a factor.
    factor, order, rank, _ = dpstrf(rows[:, spanning] / size, tol=ROUNDING, lower=1)
    return dtrtrs(factor[:rank, :rank], rows[:, ~free][order[:rank] - 1], lower=1)[0]


class Programs:
    """It solves for one nuisance on each fold's training rows. Arrays are over (folds, dictionary).

    Where a program has no solution, an adaptive penalty gives up the column to blame. A penalty
    that the user fixed raises instead.
    """

    def __init__(self, selector: Selector, training: Training, by_fold: np.ndarray) -> None:
        self.training, self.moments = training, training.means(by_fold)
        published = selector.penalty == "paper"
        self._adaptive = isinstance(selector.penalty, str) and not published
        self.excluded = training.spanned & (not published)
        self.excluded |= training.one_armed & self._adaptive
        self.excluded |= training.dictionary.on_surface & selector.is_dense
        self._exclusions = [0] * len(self.moments)
        self._each: list[Any] = []
        for k, (G, M) in enumerate(zip(training.G, self.moments, strict=True)):
            if isinstance(selector, Dantzig):
                costs = np.ones(len(M)) if published else training.scale[k]
                self._each.append(DantzigProgram(G, M, costs))
            elif training.grams.has_roots:
                self._each.append(WorkingLasso(training.grams.growing_block(k), M))
            else:
                self._each.append(LassoProgram(G, M))

    def solve(
        self, bounds: np.ndarray, folds: Sequence[int] = (), most: float = np.inf
    ) -> np.ndarray:
        """Solve these folds' programs, or all. One pass checks the solutions on working sets."""
        each, solutions = self._each, np.zeros_like(bounds)
        pending = list(folds or range(len(each)))
        while pending:
            for k in pending:
                solutions[k] = self._retry(k, partial(each[k].solve, most=most), bounds[k], np.inf)
            if not isinstance(each[0], WorkingLasso):
                break
            gaps = self.moments[pending] - self.training.grams.times(solutions[pending], pending)
            limits = np.where(self.excluded, np.inf, bounds)
            checked = zip(pending, gaps, strict=True)
            pending = [k for k, own in checked if not each[k].accepts(own, limits[k])]
        return solutions

    def preview(self, bounds: np.ndarray, most: float) -> np.ndarray:
        """Give the lasso's solutions, from which Dantzig programs start."""
        lassos = (partial(LassoProgram.solve, program, most=most) for program in self._each)
        return np.array(
            [self._retry(k, lasso, bounds[k], np.inf) for k, lasso in enumerate(lassos)]
        )

    def refit(self, fold: int, support: np.ndarray) -> np.ndarray:
        return self._retry(fold, self._each[fold].refit, support, False)

    def least_squares(self, support: np.ndarray) -> np.ndarray:
        """Refit every fold on the same columns."""
        return np.array([self.refit(k, support) for k in range(len(self._each))])

    def _retry(self, fold: int, solver: Callable, given: np.ndarray, left_out: float) -> np.ndarray:
        while True:
            try:
                return solver(np.where(self.excluded[fold], left_out, given))
            except Unbounded as proof:
                self._exclude(fold, proof.direction)

    def _exclude(self, fold: int, direction: np.ndarray) -> None:
        blame = np.abs(direction) * self.training.scale[fold]
        if not self._adaptive or not blame.any() or self._exclusions[fold] == _MOST_EXCLUSIONS:
            names = np.array(self.training.dictionary.names())[direction != 0]
            raise OverlapError(
                f"The columns {listing(names)} are collinear in a training fold, but the "
                "functional tells them apart, so it has no representer there. A level may lack "
                "one arm, or a control may restate the treatment. Merge or drop such terms, "
                "remove keep(), or use the default penalty."
            )
        products = blame * (self.training.dictionary.pairs[:, 0] > 0)
        self.excluded[fold, (products if products.any() else blame).argmax()] = True
        self._exclusions[fold] += 1
