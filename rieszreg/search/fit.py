"""One target's model, whose columns are the dictionary's own and the terms found so far."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from rieszreg.search.model import Model, Trial
from rieszreg.search.space import FEWEST_ROWS, Space
from rieszreg.search.terms import ControlIndex, Modifier, Product, Variable
from rieszreg.search.thresholds import Thresholds, known_threshold

_SHORTLIST = 64
STAY = (
    0.8  # the share of its threshold that keeps a term in, so that it cannot come and go for ever
)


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
        logit: bool,
        fixed: np.ndarray,
        modifiers: Sequence[Modifier],
    ) -> None:
        self.space, self.modifiers = space, modifiers
        # Fixed effects are taken out under the sampling weights, so those must stay as they are.
        arms = [m.values for m in modifiers if m.is_arm and space.absorb is None]
        self.model = Model(space, target, logit, arms)
        for i, column in enumerate(space.absorbed(fixed)):
            trial = self.model.trial(column)
            if trial.square:
                self.model.add(f"fixed {i}", trial)
        self.known_threshold = known_threshold(len(space.known))
        self.indexes: list[ControlIndex] = []
        self.given: list[Product] = []  # found for another target, and so as good as known
        self.borrows = False  # whether it tries the given terms only once, at the start

    def branch(self) -> Fit:
        other = copy(self)
        other.model, other.indexes = self.model.copy(), list(self.indexes)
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

    def thresholds(self) -> Thresholds:
        owners = self.space.owners[[known.position for known in self.known]]
        active = owners[owners >= 0].tolist()
        sizes = len(self.space.controls), len(self.modifiers)
        return Thresholds(self.terms, active, self.given, *sizes, self.known_threshold)

    def column(self, product: Product) -> np.ndarray:
        return self.space.absorbed(self.space.column(product)[None])[0]

    def trial(self, product: Product) -> Trial:
        return self.model.trial(self.column(product))

    def passes(self, product: Product, trial: Trial, threshold: float) -> bool:
        if trial.gain <= threshold or self.model.evidence(trial) <= threshold:
            return False
        return bool(np.count_nonzero(self.space.column(product)) >= FEWEST_ROWS)

    def force(self, terms: Sequence[Product]) -> list[Product]:
        """Add the terms that the model does not span, and return them."""
        added = []
        for term in terms:
            trial = self.trial(term)
            if trial.square:
                self.model.add(term, trial)
                added.append(term)
        return added

    def borrow(self) -> None:
        """Add the given terms that help. Outcomes that share them then need no search."""
        if not (self.borrows and self.given):
            return
        threshold = self.thresholds().of(self.given[0])
        columns = np.array([self.column(term) for term in self.given])
        for j in self.model.choose(columns, threshold, self.space.n // 10)[0]:
            trial = self.model.trial(columns[j])
            if self.passes(self.given[j], trial, threshold):
                self.model.add(self.given[j], trial)

    def add_known(self, crossed: bool = True) -> None:
        """Add the dictionary's own columns that help, with or without their products with the
        treatment, a shortlist at a time."""
        space, model = self.space, self.model
        while len(space.known) and len(model.keys) < space.n // 5:
            listed = self._promising_known([m for m in self.modifiers if crossed and m.crossed])
            if not listed:
                return
            columns = space.known[[known.position for known in listed]]
            for column, known in zip(columns, listed, strict=True):
                if known.modifier is not None:
                    column *= known.modifier.values
            columns, count = space.absorbed(columns), len(model.keys)
            for j in model.choose(columns, self.known_threshold, space.n // 5 - count)[0]:
                trial = model.trial(columns[j])
                evidence = model.evidence(trial) if space.clusters else np.inf
                if trial.square and evidence > self.known_threshold:
                    model.add(listed[j], trial)
            if len(model.keys) == count:
                return
            model.refit()

    def _promising_known(self, modifiers: list[Modifier]) -> list[Known]:
        space, model = self.space, self.model
        crossed = [None, *modifiers]
        values = np.array([space.ones if each is None else each.values for each in crossed])
        rough = ((values * model.score) @ space.known.T) ** 2 / space.known_squares
        rough /= model.noise * (values**2 @ model.weights / space.n)[:, None]
        places = (
            divmod(j, len(space.known)) for j in shortlist(rough.ravel(), self.known_threshold)
        )
        return [Known(int(position), crossed[i]) for i, position in places]

    def _column_thresholds(self) -> np.ndarray:
        thresholds = self.thresholds()
        each: dict[Hashable, float] = dict.fromkeys(self.known, self.known_threshold)
        each |= {term: thresholds.of(term, term) for term in self.terms}
        return np.array([each.get(key, 0.0) for key in self.model.keys])

    def prune(self) -> None:
        """Drop the columns that later ones have made needless, the weakest first."""
        while True:
            margins = self.model.losses() - STAY * self._column_thresholds()
            if margins.min() >= 0:
                return
            self.model.remove(self.model.keys[int(margins.argmin())])

    def length(self) -> float:
        """Deviance plus thresholds. Of two fits, the one with less is the better account."""
        used = {piece.variable for term in self.terms for piece in term.pieces}
        weights = sum(len(index.parts) for index in self.indexes if index in used)
        return (
            self.model.deviance() + self._column_thresholds().sum() + self.known_threshold * weights
        )
