"""The variables of a rule: from their values to bins, and from bins back to readable conditions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, show
from rieszreg.data.sample import Sample
from rieszreg.exceptions import DataError, suggest
from rieszreg.inference.trees import BINS


def _roundest(low: float, high: float) -> float:
    """Give the number with the fewest digits from `low` up to, but short of, `high`."""
    if low <= 0 < high:
        return 0.0
    first = -int(np.log10(max(abs(low), abs(high)))) - 1
    for digits in range(first, first + 17):
        nearest = round(low, digits)
        cut = nearest if nearest >= low else round(nearest + 10.0**-digits, digits)
        if cut < high:
            return cut
    return low


class Numbers:
    """A number or a date. Its bin k holds the values above cut k − 1, up to cut k."""

    ordered = True

    def __init__(self, name: str, values: Values) -> None:
        """Cut between the values if they are few, and otherwise at round numbers near quantiles."""
        numbers = columns.numbers(values)
        points = np.unique(numbers)
        if len(points) > BINS:
            shares = np.arange(1, BINS + 1) / BINS
            points = np.unique(np.quantile(numbers, shares, method="inverted_cdf"))
        self.name = name
        self.cuts = np.array([_roundest(low, high) for low, high in pairwise(points.tolist())])
        self.kind = values.dtype.kind

    def codes(self, values: Values) -> np.ndarray:
        return self.cuts.searchsorted(columns.numbers(values))

    def condition(self, allowed: np.ndarray) -> str:
        first, last = np.flatnonzero(allowed)[[0, -1]]
        if last >= len(self.cuts):
            return f"{self.name} > {self._shown(first - 1)}"
        above = f"{self._shown(first - 1)} < " if first else ""
        return f"{above}{self.name} ≤ {self._shown(last)}"

    def _shown(self, cut: int) -> str:
        if self.kind == "M":
            return show(pd.Timestamp(self.cuts[cut], unit="D").round("s"))
        return f"{self.cuts[cut]:.15g}" + (" days" if self.kind == "m" else "")


class Levels:
    """A factor or a dummy, with a bin for each level."""

    def __init__(self, name: str, values: Values) -> None:
        self.name = name
        self.levels = columns.levels(values)
        shown = self.levels.astype(bool) if values.dtype == bool else self.levels
        self.labels = [show(level) for level in shown]
        self.ordered = len(self.levels) <= 2 or getattr(values, "ordered", False)

    def codes(self, values: Values) -> np.ndarray:
        codes = columns.codes(values, self.levels)
        if codes.min() < 0:
            level = show(values[codes.argmin()])
            raise DataError(
                f"{self.name!r} is {level!r}, a level that the fit never saw. "
                f"{suggest(level, self.labels)}"
            )
        return codes

    def condition(self, allowed: np.ndarray) -> str:
        inside = [label for label, kept in zip(self.labels, allowed, strict=False) if kept]
        outside = [label for label in self.labels if label not in inside]
        if len(inside) == 1:
            return f"{self.name} = {inside[0]}"
        if len(outside) == 1:
            return f"{self.name} ≠ {outside[0]}"
        if len(outside) < len(inside):
            return f"{self.name} not in {{{', '.join(outside)}}}"
        return f"{self.name} in {{{', '.join(inside)}}}"


Variable = Numbers | Levels


def _codes(variables: Sequence[Variable], rows: Rows) -> np.ndarray:
    return np.array([each.codes(rows[each.name]).astype(np.uint8) for each in variables])


def binned(sample: Sample, variables: Sequence[Variable]) -> np.ndarray:
    """Give each row's bins, over (variables, rows), at a byte for each."""
    if not variables:
        return np.zeros((0, sample.n), np.uint8)
    parts = sample.map(partial(_codes, variables), [each.name for each in variables])
    return np.hstack(list(parts))
