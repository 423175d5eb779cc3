"""An instrument that is not in the dictionary, and the columns that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import Factor
from rieszreg.inference.combinations import FEW_INSTRUMENTS


class Instrument:
    """It is the product of some factors, of which those with levels give a dummy for each."""

    def __init__(self, factors: tuple[Factor, ...], rows: Rows) -> None:
        self._term, self._rows = Term(factors), rows
        first, *others = factors
        # A few levels are compared with the first. Many are shrunk, and so are treated alike.
        is_few = not others and first.levels is not None and first.width <= FEW_INSTRUMENTS
        self._skipped = int(is_few)
        self.width = self._term.width - self._skipped
        self.variables = self._term.variables
        self.label = " * ".join(factor.label for factor in factors)

    def names(self) -> list[str]:
        names = [" * ".join(each) for each in product(*(f.names() for f in self._term.factors))]
        is_dummy = self.width == 1 and names[-1] in (f"{self.label}[1]", f"{self.label}[True]")
        return [self.label] if is_dummy else names[self._skipped :]

    def matrix(self) -> np.ndarray:
        """Give the columns, over (width, rows)."""
        return self._term.matrix(self._rows)[self._skipped :]


def width_of(instruments: Sequence[Instrument]) -> int:
    return sum(instrument.width for instrument in instruments)
