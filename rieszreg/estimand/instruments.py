"""An instrument that is not in the dictionary, and the columns that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import Factor
from rieszreg.inference.combinations import FEW_INSTRUMENTS


@dataclass(frozen=True)
class Instrument:
    """It is the product of some factors, of which those with levels give a dummy for each."""

    factors: tuple[Factor, ...]
    rows: Rows

    @property
    def label(self) -> str:
        return " * ".join(factor.label for factor in self.factors)

    @property
    def variables(self) -> set[str]:
        return {name for factor in self.factors for name in factor.variables}

    @property
    def _skipped(self) -> int:
        """A few levels are compared with the first. Many are shrunk, and so are treated alike."""
        first, *others = self.factors
        return int(not others and first.levels is not None and first.width <= FEW_INSTRUMENTS)

    @property
    def width(self) -> int:
        return Term(self.factors).width - self._skipped

    def names(self) -> list[str]:
        names = self.factors[0].names()
        for factor in self.factors[1:]:
            names = [f"{a} * {b}" for a in names for b in factor.names()]
        is_dummy = self.width == 1 and names[-1] in (f"{self.label}[1]", f"{self.label}[True]")
        return [self.label] if is_dummy else names[self._skipped :]

    def matrix(self) -> np.ndarray:
        """Give the columns, over (width, rows)."""
        return Term(self.factors).matrix(self.rows)[self._skipped :]


def width_of(instruments: Sequence[Instrument]) -> int:
    return sum(instrument.width for instrument in instruments)
