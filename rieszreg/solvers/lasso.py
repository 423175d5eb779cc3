"""The lasso on a Gram matrix, by an active-set method.

A *face* is a set of active columns with a sign for each penalized one. The objective is quadratic
on a face, so one factorization minimizes it. Each round adds the columns whose gradient is past
its bound, then drops columns until the minimum has the signs that were assumed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import ndtri

from rieszreg.exceptions import RieszError
from rieszreg.limits import ROUNDING, STORED_ERROR
from rieszreg.solvers.gram import (
    FEW_COLUMNS,
    NOISE,
    Factorization,
    Floats,
    Gram,
    Indices,
    LazyGram,
    Symmetric,
    Unbounded,
    rank_tolerance,
)

# A round adds this many columns more than are active, so the active set can double.
BATCH = 30


class TooDense(Exception):
    """The search has reached more penalized columns than the caller would accept."""


class LassoProgram:
    """Minimize t′Gt − 2M′t + 2 Σ bounds_j |t_j|, each time starting from the last solution.

    A bound of 0 leaves a column unpenalized, and an infinite one excludes it. Among several
    minima, the result is the shortest once G is scaled to a unit diagonal.
    """

    def __init__(self, G: Symmetric, M: Floats, start: Floats | None = None) -> None:
        self._gram = Gram(G, M)
        self._last = np.zeros(len(M)) if start is None else start / self._gram.inverse_scale
        self._block: Factorization | None = None
        self._ridge = 0.0

    def solve(self, bounds: Floats, most: float = np.inf) -> Floats:
        """Find the minimizer, shaped like `bounds`. Raise `Unbounded` if there is none.

        Raise `TooDense` as soon as more than `most` penalized columns are active.
        """
        gram = self._gram
        bounds = gram.unit_bounds(bounds)
        t = self._search(bounds, most)
        self._last = self._search_with_ridge(bounds) if t is None else t
        return self._last * gram.inverse_scale

    def refit(self, support: np.ndarray) -> Floats:
        """Give the shortest least squares on these columns, or raise `Unbounded` if there is none.

        On the last solution's columns, it factors nothing.
        """
        gram = self._gram
        bounds = gram.unit_bounds(np.where(support, 0.0, np.inf))
        block, t = self._factor((bounds == 0).nonzero()[0]), np.zeros(len(bounds))
        gram.check_bounded(block.columns, block.null, bounds)
        t[block.columns] = block.solve(gram.unit_M[block.columns]) * block.inverse_scale
        return t

    def _search(self, bounds: Floats, most: float = np.inf) -> Floats | None:
        """The minimizer on the unit scale, or None if the search stalls."""
        gram = self._gram
        active = (np.logical_or(self._last, bounds == 0) & (bounds < np.inf)).nonzero()[0]
        signs = np.sign(self._last * (bounds > 0))
        t, objective = self._last, np.inf
        visited = set()
        for _ in range(100 + 10 * len(t)):
            block, values, objective = self._descend(active, signs, t, bounds, objective)
            active = block.columns
            if len(active) > most and np.count_nonzero(bounds[active]) > most:
                raise TooDense
            t = np.zeros(len(t))
            t[active] = values
            fitted = (values * block.inverse_scale).dot(block.rows)
            gradient = (gram.M - fitted) * gram.inverse_scale
            excess = np.abs(gradient) - bounds
            excess[active] = -np.inf
            worst, noise = excess[excess.argmax()], NOISE * values.dot(values) ** 0.5
            if worst <= noise:
                break
            # The objective falls in every round, so only rounding can lead back to a face.
            face = active.tobytes(), signs[active].tobytes()
            if face in visited:
                return None
            visited.add(face)
            entering, room = (excess > noise).nonzero()[0], BATCH + len(active)
            if len(entering) > room:
                entering = entering[excess[entering].argpartition(-room)[-room:]]
            signs[entering] = np.sign(gradient[entering])
            active = np.concatenate((active, entering))
            active.sort()
        else:
            return None
        if block.null.size or worst >= -noise:
            tied = (excess >= -noise).nonzero()[0]
            signs[tied] = np.sign(gradient[tied])
            t = self._shortest_minimum(np.union1d(active, tied), signs, t, bounds)
        return t

    def _search_with_ridge(self, bounds: Floats) -> Floats:
        """Search again where columns that are almost collinear have caused a stall.

        Such columns count as collinear on some faces and not on others. A ridge as small as the
        noise in G makes every face strictly convex, so they all agree.
        """
        gram = self._gram
        self._ridge = ridge = 2 * rank_tolerance(len(bounds))
        try:
            t = self._search(bounds)
        finally:
            self._ridge = 0.0
        if t is not None:
            # The ridge leaves a gradient, which may be as large as the error in stored columns.
            if ridge * np.abs(t).max() <= STORED_ERROR * gram.size(bounds):
                return t
            support = t.nonzero()[0]
            gram.check_bounded(support, t[support, None], bounds)
        raise RieszError(
            "The lasso did not converge. Check the dictionary for values that are not finite and "
            "for nearly collinear terms, such as high raw powers, or raise the penalty."
        )

    def _factor(self, columns: Indices, within: Factorization | None = None) -> Factorization:
        last = self._block
        if last and last.ridge == self._ridge and last.columns.tobytes() == columns.tobytes():
            return last
        self._block = Factorization(self._gram, columns, self._ridge, within)
        return self._block

    def _descend(
        self, active: Indices, signs: Floats, t: Floats, bounds: Floats, objective: float
    ) -> tuple[Factorization, Floats, float]:
        """A minimum, on part of the face, that has the right signs and improves on t.

        Dropping every wrong sign at once nearly always works. Where it does not, walking from t
        and dropping only the first column to reach zero cannot fail.
        """
        for cautious in (False, True):
            columns, point, larger = active, t[active], None
            while True:
                block = larger = self._factor(columns, larger)
                sign = signs[columns]
                right = self._gram.unit_M[columns] - bounds[columns] * sign
                if block.null.size:
                    keep, point = self._slide(block, sign, point, right, bounds)
                    if not keep.all():
                        columns, point = columns[keep], point[keep]
                        continue
                target = block.solve(right)
                wrong = target * sign < 0
                if not np.count_nonzero(wrong):
                    break
                if cautious:
                    reach = np.full(len(point), np.inf)
                    reach[wrong] = np.maximum(point[wrong] / (point - target)[wrong], 0)
                    point = point + reach.min() * (target - point)
                    wrong = reach == reach.min()
                keep = ~wrong
                columns, point = columns[keep], point[keep]
            reached = -target.dot(right)
            if columns is active or reached < objective * (1 + NOISE):
                break
        return block, target, reached

    def _slide(
        self, block: Factorization, sign: Floats, point: Floats, right: Floats, bounds: Floats
    ) -> tuple[np.ndarray, Floats]:
        """Go downhill along null directions, each until a column reaches zero and is dropped.

        Returns which columns remain, and the new point. These are simplex pivots on the null
        basis, so they need no further factorization.
        """
        gram, columns = self._gram, block.columns
        gram.check_bounded(columns, block.null, bounds)
        keep, point, null = np.ones(len(point), dtype=bool), point.copy(), block.null.copy("F")
        noise = NOISE * (np.linalg.norm(point) + np.linalg.norm(right))
        penalties, slopes = bounds[columns], right @ null
        while np.abs(slopes).max() > noise:
            k = np.abs(slopes).argmax()
            slope = slopes[k]
            vector = null[:, k] * np.sign(slope)
            slopes[k] = 0
            length = np.abs(vector).max()
            shrinking = (vector * sign < -ROUNDING * length).nonzero()[0]
            if 4 * penalties[shrinking] @ np.abs(vector[shrinking]) < abs(slope):
                # Crossing zero would not stop the fall, so it is endless or it is rounding.
                gram.check_bounded(columns, vector[:, None], bounds)
                continue
            if abs(slope) <= noise * length:
                continue
            reach = np.maximum(-point[shrinking] / vector[shrinking], 0)
            # Of the columns that reach zero first, the largest entry is the stablest pivot.
            first = shrinking[reach == reach.min()]
            leaving = first[np.abs(vector[first]).argmax()]
            point += reach.min() * vector
            keep[leaving] = False
            null[:, k] = 0
            affected = (np.abs(null[leaving]) > NOISE).nonzero()[0]
            multiples = null[leaving, affected] / vector[leaving]
            null[:, affected] -= np.outer(multiples, vector).T
            null[leaving] = 0
            slopes[affected] = right @ null[:, affected]
        return keep, point

    def _shortest_minimum(
        self, columns: Indices, signs: Floats, t: Floats, bounds: Floats
    ) -> Floats:
        """Break ties between minima, so that neither column order nor the start matters."""
        block, sign = self._factor(columns), signs[columns]
        values = t[columns]
        dust = 10 * NOISE * np.linalg.norm(values)
        if block.null.size and dust:
            values = block.onto_range(values)
            if (values * sign).min() < -dust:
                from scipy.optimize import nnls

                # The shortest null step that restores the signs, by Lawson and Hanson's
                # reduction of a least-distance program to non-negative least squares.
                basis, length = np.linalg.qr(block.null)[0], np.linalg.norm(t)
                system = np.vstack((basis.T * sign, -(values * sign + dust / 2) / length))
                goal = np.zeros(len(system))
                goal[-1] = 1
                residual = system @ nnls(system, goal, maxiter=30 * len(sign))[0] - goal
                values = values - length * basis @ residual[:-1] / min(residual[-1], -NOISE)
                if (values * sign).min() < -2 * dust:
                    return t
        shortest = np.zeros(len(t))
        shortest[columns] = np.where((sign != 0) & (values * sign <= dust), 0.0, values)
        return shortest


class WorkingLasso:
    """The lasso on a growing working set, for a G that is wide beside the rows of the data.

    A whole row of G then costs a pass over the data, and few of its entries matter. So G is formed
    only among the columns that have passed their bounds, by `block`. The caller shows M − Gt to
    `accepts`, so that one pass can check several programs.
    """

    def __init__(self, block: Callable[[Indices], Floats], M: Floats) -> None:
        self._block, self._M = block, M
        self._columns, self._held = np.empty(0, np.intp), np.zeros(len(M), bool)
        self._program = LassoProgram(np.empty((0, 0)), np.empty(0))
        self._last = self._gaps = np.zeros(len(M))

    def solve(self, bounds: Floats, most: float = np.inf) -> Floats:
        """Minimize over the working set. This is the whole minimum if `accepts` says so."""
        free = np.flatnonzero((bounds == 0) & ~self._held)
        entering = np.flatnonzero(self._outside(bounds) & (bounds > 0))
        order = np.argsort(bounds[entering] / self._gaps[entering])
        room = BATCH + np.count_nonzero(self._last)
        self._admit(np.append(free, entering[order[:room]]))
        self._last = self._spread(partial(self._program.solve, most=most), bounds)
        return self._last

    def refit(self, support: np.ndarray) -> Floats:
        self._admit(np.flatnonzero(support & ~self._held))
        return self._spread(self._program.refit, support)

    def accepts(self, gaps: Floats, bounds: Floats) -> bool:
        """Tell from M − Gt whether the last solution is that of the whole problem."""
        self._gaps = np.abs(gaps)
        return not self._outside(bounds).any()

    def _outside(self, bounds: Floats) -> np.ndarray:
        """Ties count, so that they are broken as in the whole problem."""
        return (self._gaps > (1 - ROUNDING) * bounds) & ~self._held

    def _admit(self, new: Indices) -> None:
        if len(new):
            self._columns = columns = np.append(self._columns, new)
            self._held[new] = True
            self._program = LassoProgram(
                self._block(columns), self._M[columns], self._last[columns]
            )

    def _spread(self, solver: Callable[[np.ndarray], Floats], given: np.ndarray) -> Floats:
        whole = np.zeros(len(given))
        try:
            if len(self._columns):
                whole[self._columns] = solver(given[self._columns])
        except Unbounded as proof:
            whole[self._columns] = proof.direction
            raise Unbounded(whole) from None
        return whole


def critical_value(columns: int) -> float:
    """The largest of this many standard normals passes it about one time in ten."""
    return float(-ndtri(0.05 / max(columns, 1)))


def post_lasso(
    gram: Symmetric, moments: np.ndarray, total: float, n: int, usable: np.ndarray, rounds: int = 2
) -> np.ndarray:
    """Fit least squares on what a lasso selects, for a target whose mean square is `total`.

    It is quick and in-sample, for choices that need only a rough fit. Each round sets the
    penalty by the noise that the last one left.
    """
    bounds = 0.5 * critical_value(len(moments)) * np.sqrt(gram.diagonal() / n)
    program, noise = LassoProgram(gram, moments), total
    for _ in range(rounds):
        support = program.solve(np.where(usable, bounds * np.sqrt(noise), np.inf)) != 0
        coefficients = program.refit(support)
        noise = max(total - coefficients @ moments, 0.01**rounds * total)
    return coefficients


def rough_coefficients(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress each row of `targets` on the rows of `columns`. All must be centred."""
    width, n = columns.shape
    gram = LazyGram.of(columns) if width > FEW_COLUMNS else columns @ columns.T / n
    every = np.ones(width, bool)
    coefficients = np.zeros((len(targets), width))
    for k, target in enumerate(targets):
        if width and target.any():
            coefficients[k] = post_lasso(gram, columns @ target / n, target @ target / n, n, every)
    return coefficients
