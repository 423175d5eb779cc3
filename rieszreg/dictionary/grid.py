"""Which products of a moving and a static column a dictionary holds, and leaves unpenalized."""

from __future__ import annotations

import numpy as np

from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.factors import Factor


class Grid:
    def __init__(self, moving: Basis, static: Basis) -> None:
        self.moving, self.static = moving, static
        self.held = np.zeros((moving.width, static.width), bool)
        self.free = np.zeros_like(self.held)

    def add(self, a: Term, b: Term, free: bool) -> None:
        """Columns have lost their lower-order parts, so a product needs those parts beside it."""
        rows, cols = (
            np.concatenate([basis.positions(t) for t in (term, *basis.parents(term))])
            for basis, term in ((self.moving, a), (self.static, b))
        )
        self.held[np.ix_(rows, cols)] = True
        self.free[np.ix_(rows, cols)] |= free
        if self.moving.tidy:
            self.held[rows, 0] = True
            self.free[rows, 0] |= free
            self.free[0, cols] |= free

    def place(self, term: Term, free: bool, beside: list[Term]) -> None:
        """Hold a static term alone, and in products with just these moving ones."""
        columns = self.static.positions(term)
        self.held[1:, self.static.own_positions(term)] = False  # a repeat leaves its original alone
        self.free[0, columns] |= free
        for other in beside:
            self.held[np.ix_(self.moving.positions(other), columns)] = True

    def dictionary(self, arms: tuple[Factor, ...], features: list[Term], text: str) -> Dictionary:
        self.moving.forget_pilot()
        self.static.forget_pilot()
        pairs, free = np.argwhere(self.held), self.free[self.held]
        unique = tuple(dict.fromkeys(features))
        return Dictionary(self.moving, self.static, pairs, free, arms, unique, text)
