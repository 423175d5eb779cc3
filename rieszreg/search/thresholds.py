"""The t² that a term must reach: about twice the log of the number of terms as simple as it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from math import log

import numpy as np

from rieszreg.search.terms import CONSTANT, ControlIndex, Form, Product, ShapedPiece

ENTRY = 7.0
# What choosing a shape's knot and rate can add to t² by chance, in the order of `Form`.
SHAPES = np.array([0.0, 2.0, 4.0, 5.0, 6.5, 7.5, 7.0])
INDEX = 4.0
FDR = 2.0


def known_threshold(count: int) -> float:
    """For one of `count` columns that the dictionary holds anyway, where a mistake is harmless."""
    return 2 + log(count + 1)


class Thresholds:
    """Thresholds given a model's terms. The variables and pieces that those use are fewer than all,
    so theirs are lower. Every threshold falls as terms are found, as in control of the
    false discovery
    rate: data with many true terms are likely to have one more."""

    def __init__(
        self,
        terms: Collection[Product],
        active: Iterable[int],
        given: Collection[Product],
        variables: int,
        modifiers: int,
        known: float,
    ) -> None:
        self._given, self._known = given, known
        self._pieces = Counter(piece for term in terms for piece in term.pieces)
        self.active = Counter(piece.variable.position for piece in self._pieces.elements())
        self.active.update(active)
        self.count = sum(not term.is_plain for term in terms)
        self._new = 2 * log(variables + 1)
        self._old = min(2 * log(2 * len(self.active) + 2), self._new)
        self._reused = 2 * log(len(self._pieces) + 3)
        self._modifier = 2 * log(modifiers + 1)

    def variable(self, position: int, own: int = 0) -> float:
        return self._old if self.active[position] > own else self._new

    def of(self, term: Product, replaced: Product = CONSTANT) -> float:
        """`replaced` is a term of the model that is not to count, as when it is the one tested."""
        if term.is_plain or term in self._given:
            return self._known + 2
        return max(self.stem(term, replaced), self._known + 2)

    def stem(self, term: Product, replaced: Product = CONSTANT) -> float:
        """The threshold of a term as a part of a longer one."""
        total = ENTRY - FDR * log(1 + self.count - (not replaced.is_plain))
        if term.modifier is not None:
            total += self._modifier
        return total + sum(self._piece(piece, replaced) for piece in term.pieces)

    def _piece(self, piece: ShapedPiece, replaced: Product) -> float:
        variable = piece.variable
        own = sum(other.variable is variable for other in replaced.pieces)
        threshold = self.variable(variable.position, own)
        if variable.binary:
            threshold += 0.5 * (piece.shape == Form.LINE)  # a dummy reads better than a centred one
        else:
            threshold += SHAPES[piece.shape]
        if self._pieces[piece] > replaced.pieces.count(piece):
            threshold = min(threshold, self._reused)
        return threshold + INDEX * isinstance(variable, ControlIndex)
