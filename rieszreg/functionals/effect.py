"""What a registry entry returns: m(W, f) as a weighted sum of f at counterfactual rows.

Any linear functional that treats each row alone has that form, so the rest of the package needs
to know nothing else about an estimand.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows

PerRow = Callable[[Rows], np.ndarray]

MIN_ROWS = 10
MIN_ARM = 5


class Piece(NamedTuple):
    """coefficient × f(the row with these columns changed). Each is a scalar or a value a row."""

    coefficient: Any
    changes: Mapping[str, Any]


class Row(NamedTuple):
    """A row of the results. Effects that name the same row are pooled into it."""

    contrast: str = ""
    point: float | None = None  # its place on the effect's `axis`
    panel: str = ""  # rows of a named panel are reported apart from `params`
    group: str = ""


@dataclass(frozen=True)
class Subsample:
    """The rows on which an effect is learned, where these are not all of them."""

    positions: np.ndarray
    outcome: Callable[[np.ndarray], np.ndarray]  # from the whole outcome to one for these rows
    columns: Rows


@dataclass(frozen=True)
class Profile:
    """Marks a functional whose pieces are f at the nodes of one column: their means are a curve."""

    column: str
    nodes: np.ndarray


@dataclass(frozen=True, eq=False)
class Effect:
    """θ = E[weight · m(W, γ) + direct · Y] / E[weight], with m the sum of the pieces."""

    form: Callable[[Rows], list[Piece]]
    moves: tuple[str, ...]  # the columns that the pieces change
    reads: tuple[str, ...] = ()  # other columns that the callables need
    rows: tuple[Row, ...] = (Row(),)
    weight: PerRow | None = None
    direct: PerRow | None = None
    per: tuple[str, np.ndarray] | None = None  # divide by the same functional of this outcome
    samples: tuple[tuple[float, Any], ...] = ()  # add sign × the mean of f over another frame
    profile: Profile | None = None
    subsample: Subsample | None = None
    absorbs: tuple[str, ...] = ()  # columns that must stay out of the dictionary
    scales: Mapping[str, str] = field(default_factory=dict)  # column → expression to expand in
    differential: bool = False
    level: bool = False  # a mean of the outcome, as against a change in it
    axis: str = ""
    cluster: str | None = None  # a column to cluster by, unless the user names a coarser one
    note: str = ""

    def pieces(self, rows: Rows) -> list[Piece]:
        """The pieces, with the weight multiplied in."""
        if self.weight is None:
            return self.form(rows)
        weight = self.weight(rows)
        return [Piece(weight * piece.coefficient, piece.changes) for piece in self.form(rows)]

    def weighted(self, extra: PerRow, reads: str) -> Effect:
        own = self.weight
        weight = extra if own is None else lambda rows: own(rows) * extra(rows)
        return replace(self, weight=weight, reads=(*self.reads, reads))


def fixed(*pieces: Piece) -> Callable[[Rows], list[Piece]]:
    """A form that is the same on every row."""
    return lambda rows: list(pieces)


def indicator(name: str, level: object) -> PerRow:
    among = pd.Index([level])
    return lambda rows: columns.codes(rows[name], among) + 1.0
