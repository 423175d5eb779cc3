"""One target's model, whose columns are the dictionary's own and the terms found so far, and the
t² that a term must reach to join it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from copy import copy
from math import log
from typing import NamedTuple

import numpy as np

from rieszreg.search.model import Model, Trial
from rieszreg.search.space import FEWEST_ROWS, Space
from rieszreg.search.terms import CONSTANT, ControlIndex, Modifier, Product, ShapedPiece, Variable

_SHORTLIST = 64  # columns; a close look costs their number squared
_ENTRY = 7.0  # the t² that any first term needs, beyond that for its pieces
_INDEX = 4.0  # the t² that fitting an index's weights can add by chance
STAY = 0.8  # the share of its threshold that keeps a term in, so that it cannot come and go
# What choosing a shape's knot and rate can add to t² by chance, in the order of `Form`.
_SHAPES = np.array([0.0, 2.0, 4.0, 5.0, 6.5, 7.5, 7.0])
_BINARY_SHAPES = 0.5 * (_SHAPES == 0)  # a dummy reads better than a centred one


def shape_thresholds(variable: Variable) -> np.ndarray:
    return _BINARY_SHAPES if variable.binary else _SHAPES


def shortlist(rough: np.ndarray, threshold: float) -> np.ndarray:
    """The columns worth a close look. `rough` is their t² with no allowance for the model's other
    columns, which can only raise it."""
    best = np.argsort(-rough)[:_SHORTLIST]
    return best[rough[best] > threshold / 3]


class Known(NamedTuple):
    """One of the dictionary's columns."""

    position: int
    modifier: Modifier | None


class Fit:
    """`fixed` columns are always in the model. A term may hold one of the `modifiers`.

    The model's keys are a `Known`, a `Product`, or the name of a fixed column.
    """

    def __init__(
        self,
        space: Space,
        target: np.ndarray,
        logit: bool = False,
        fixed: np.ndarray | None = None,
        modifiers: Sequence[Modifier] = (),
    ) -> None:
        self.space, self.modifiers = space, modifiers
        # Fixed effects are taken out under the sampling weights, so those must stay as they are.
        arms = [m.values for m in modifiers if m.is_arm and space.absorb is None]
        self.model = Model(space, target, logit, arms)
        for i, column in enumerate(() if fixed is None else space.absorbed(fixed)):
            self.model.include(f"fixed {i}", column)
        # It is low, since the dictionary holds these columns anyway and a mistake is harmless.
        self.known_threshold = 2 + log(len(space.known) + 1)
        self.indexes: list[ControlIndex] = []
        self.given: list[Product] = []  # found for another target, and so as good as known
        self.borrows = False  # whether it tries the given terms only once, at the start

    def branch(self, without: Sequence[Product] = ()) -> Fit:
        other = copy(self)
        other.model, other.indexes = self.model.without(without), list(self.indexes)
        return other

    @property
    def terms(self) -> list[Product]:
        return [key for key in self.model.keys if isinstance(key, Product)]

    @property
    def found(self) -> list[Product]:
        """The terms that a dictionary would not hold anyway."""
        return [term for term in self.terms if not term.is_plain]

    @property
    def variables(self) -> list[Variable]:
        return [*self.space.controls, *self.indexes]

    @property
    def known(self) -> list[Known]:
        return [key for key in self.model.keys if isinstance(key, Known)]

    def modified(self, term: Product) -> list[Product]:
        """A term's pieces alone, and times each modifier."""
        return [Product(term.pieces, modifier) for modifier in (None, *self.modifiers)]

    def column(self, product: Product) -> np.ndarray:
        return self.space.absorbed(self.space.column(product)[None])[0]

    def trial(self, product: Product) -> Trial:
        return self.model.trial(self.column(product))

    def passes(self, product: Product, trial: Trial, threshold: float) -> bool:
        if trial.gain <= threshold or self.model.evidence(trial) <= threshold:
            return False
        return bool(np.count_nonzero(self.space.column(product)) >= FEWEST_ROWS)

    def borrow(self) -> None:
        """Add the given terms that help. Outcomes that share them then need no search."""
        threshold = Thresholds(self).least
        columns = np.array([self.column(term) for term in self.given])
        for j in self.model.choose(columns, threshold, self.space.n // 10)[0]:
            trial = self.model.trial(columns[j])
            if self.passes(self.given[j], trial, threshold):
                self.model.add(self.given[j], trial)

    def add_known(self, crossed: bool = True) -> None:
        """Add the dictionary's own columns that help, with or without their products with the
        treatment, a shortlist at a time."""
        space, model, threshold = self.space, self.model, self.known_threshold
        modifiers = [None, *(m for m in self.modifiers if crossed and m.crossed)]
        values = np.array([space.ones if each is None else each.values for each in modifiers])
        while (room := space.n // 5 - len(model.keys)) > 0:
            rough = ((values * model.score) @ space.known.T) ** 2 / space.known_squares
            rough /= model.noise * (values**2 @ model.weights / space.n)[:, None]
            kinds, positions = np.divmod(shortlist(rough.ravel(), threshold), len(space.known))
            columns = space.known[positions]
            for column, kind in zip(columns, kinds, strict=True):
                column *= values[kind]
            columns = space.absorbed(columns)
            count = len(model.keys)
            for j in model.choose(columns, threshold, room)[0]:
                trial = model.trial(columns[j])
                if trial.square and (not space.clusters or model.evidence(trial) > threshold):
                    model.add(Known(int(positions[j]), modifiers[kinds[j]]), trial)
            if len(model.keys) == count:
                return
            model.refit()

    def _column_thresholds(self) -> np.ndarray:
        thresholds = Thresholds(self)
        each: dict[Hashable, float] = dict.fromkeys(self.known, self.known_threshold)
        each |= {term: thresholds.of(term, term) for term in self.terms}
        return np.array([each.get(key, 0.0) for key in self.model.keys])

    def prune(self) -> None:
        """Drop the columns that later ones have made needless, the weakest first."""
        while True:
            margins = self.model.losses() - STAY * self._column_thresholds()
            if margins.min() >= 0:
                return
            self.model.remove(self.model.keys[margins.argmin()])

    def length(self) -> float:
        """Deviance plus thresholds. Of two fits, the one with less is the better account."""
        used = {variable for term in self.terms for variable in term.variables}
        weights = sum(len(index.weights) for index in self.indexes if index in used)
        thresholds = self._column_thresholds().sum()
        return self.model.deviance() + thresholds + self.known_threshold * weights


class Thresholds:
    """A term's threshold is about twice the log of the number of terms as simple as it.

    The variables and pieces that a fit uses are fewer than all, so theirs are lower. As in control
    of the false discovery rate, that number is divided by the number found: data with many true
    terms are likely to have one more.
    """

    def __init__(self, fit: Fit) -> None:
        self._given = fit.given
        self.least = fit.known_threshold + 2
        self._pieces = Counter(piece for term in fit.terms for piece in term.pieces)
        self.active = Counter(piece.variable.position for piece in self._pieces.elements())
        owners = fit.space.owners[[known.position for known in fit.known]]
        self.active.update(owners[owners >= 0].tolist())
        self.count = len(fit.found)
        self._new = 2 * log(len(fit.space.controls) + 1)
        self._old = min(2 * log(2 * len(self.active) + 2), self._new)
        self._reused = 2 * log(len(self._pieces) + 3)
        self._modifier = 2 * log(len(fit.modifiers) + 1)

    def variable(self, position: int, own: int = 0) -> float:
        return self._old if self.active[position] > own else self._new

    def of(self, term: Product, replaced: Product = CONSTANT) -> float:
        """`replaced` is a term of the model that is not to count, as when it is the one tested."""
        if term.is_plain or term in self._given:
            return self.least
        return max(self.stem(term, replaced), self.least)

    def stem(self, term: Product, replaced: Product = CONSTANT) -> float:
        """The threshold of a term as a part of a longer one."""
        total = _ENTRY - 2 * log(1 + self.count - (not replaced.is_plain))
        if term.modifier is not None:
            total += self._modifier
        return total + sum(self._piece(piece, replaced) for piece in term.pieces)

    def _piece(self, piece: ShapedPiece, replaced: Product) -> float:
        variable = piece.variable
        own = sum(other.variable is variable for other in replaced.pieces)
        threshold = self.variable(variable.position, own) + shape_thresholds(variable)[piece.shape]
        if self._pieces[piece] > replaced.pieces.count(piece):
            threshold = min(threshold, self._reused)
        return threshold + _INDEX * isinstance(variable, ControlIndex)
