"""The rows that are searched, with each variable in the forms that the search looks at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rieszreg.limits import ROUNDING, TINY
from rieszreg.search.terms import Control, Form, Product, Scale, ShapedPiece, Variable, shaped

FEWEST_ROWS = 12  # on which a term is not zero
_LOWER_CUTS = np.append([0.004, 0.01, 0.02], np.arange(1, 14) / 27)
BINS = 2 * len(_LOWER_CUTS) + 1
_GROWTH_RATES = np.array([-1.1, -0.8, -0.55, -0.3, 0.3, 0.55, 0.8, 1.1])
_BUMP_RATES = np.array([0.7, 1.3, 2.2, 3.6])


@dataclass(frozen=True)
class Bins:
    """A variable cut at quantiles, with every shape's value in every bin."""

    _matrix: sparse.csc_array  # bins by rows
    means: np.ndarray
    ranks: np.ndarray  # of each bin's middle, from −1 to 1
    table: np.ndarray  # shapes by bins
    shapes: np.ndarray
    knots: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, z: np.ndarray, binary: bool) -> Bins:
        edges = _edges(np.sort(z))
        codes = np.zeros(len(z), np.int8)
        for edge in edges:
            codes += z > edge
        counts = np.bincount(codes)
        means, ranks = np.bincount(codes, z) / counts, (2 * counts.cumsum() - counts) / len(z) - 1
        both = np.array([-1.0, 1.0])
        origin, one = np.zeros(1), np.ones(1)
        grids = {Form.LINE: (origin, one), Form.STEP: (edges, both)}
        if not binary:
            grids[Form.SQUARE] = origin, one
            grids[Form.GROWTH] = origin, _GROWTH_RATES
            grids[Form.SIGN] = edges, one
            grids[Form.HINGE] = means, both
            inner = means[1:-1]
            # Every other centre, counted from both ends, so that a scale's direction is moot.
            place = np.arange(len(inner))
            grids[Form.BUMP] = inner[np.minimum(place, place[::-1]) % 2 == 0], _BUMP_RATES
        parts = []
        for shape, (knots, rates) in grids.items():
            knots, rates = knots.repeat(len(rates)), np.tile(rates, len(knots))
            values = shaped(shape, means[None], knots[:, None], rates[:, None])
            parts.append((values, np.full(len(knots), shape), knots, rates))
        matrix = sparse.csc_array((z, codes, np.arange(len(z) + 1, dtype=np.int32)))
        return cls(
            matrix, means, ranks, *(np.concatenate(each) for each in zip(*parts, strict=True))
        )

    @cached_property
    def support(self) -> np.ndarray:
        return (np.abs(self.table) > 0.01).astype(float)

    def summer(self, weights: np.ndarray) -> sparse.csc_array:
        """The matrix that takes weighted sums by bin. It holds until the next call."""
        self._matrix.data = weights  # making a new one would cost more than using it
        return self._matrix


def _edges(ordered: np.ndarray) -> np.ndarray:
    """Cuts halfway between neighbouring values, which are the same for z and for −z."""
    n = len(ordered)
    places = np.flatnonzero(np.diff(ordered) > 1e-7) + 1
    if len(places) >= BINS:
        lower = np.ceil(_LOWER_CUTS * n)
        below = _nearest(places, lower)
        above = n - _nearest(n - places[::-1], lower)
        places = np.union1d(below, above)
    return (ordered[places - 1] + ordered[places]) / 2


def _nearest(places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    after = places.searchsorted(wanted).clip(1, len(places) - 1)
    closer = wanted - places[after - 1] < places[after] - wanted
    return places[after - closer]


class Probes(NamedTuple):
    """Three orthonormal functions of each variable: straight, bowed and S-shaped. Any shape that
    matters is related to one of them. Those that a variable has too few values for are zero."""

    values: np.ndarray  # over (3, variables, rows)
    squares: np.ndarray  # one for a variable's three, which halves the work

    @classmethod
    def of(cls, z: np.ndarray) -> Probes:
        values = np.empty((3, *z.shape), np.float32)
        values[0] = z
        values[2] = values[0] / np.sqrt(1 + values[0] ** 2)
        values[1] = values[2] ** 2
        for i, own in enumerate(values):
            own -= own.mean(axis=1, keepdims=True)
            for earlier in values[:i]:
                own -= earlier * (np.vecdot(own, earlier) / z.shape[1])[:, None]
            size = np.sqrt(np.vecdot(own, own) / z.shape[1])
            own /= np.where(size > 1e-3, size, np.inf)[:, None]
        squares = np.einsum("pvn,pvn->vn", values, values)
        squares /= np.maximum(squares.mean(axis=1, keepdims=True), 1)
        return cls(values, squares)

    def scores(self, moments: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """From each row's part in some moments and in their variances, an array over (moments,
        variables): the straight probe's t², or the χ² of all three less its mean."""
        sums = moments @ self.values.reshape(-1, moments.shape[1]).T
        each = sums.reshape(len(sums), 3, -1) ** 2 / (variances @ self.squares.T + 1e-20)[:, None]
        return np.maximum(each[:, 0], each.sum(axis=1) - 3)


class Space:
    """Matrices are columns by rows.

    Args:
        controls: The variables to search in, with a dummy for each level of a factor.
        families: For each control, a number that the dummies of one factor share.
        known: Columns that the dictionary holds already, which need not be found.
        owners: For each known column, the position of the control that it is made from, or −1.
        weights: Sampling weights.
        clusters: For each kind of cluster, each row's code.
        absorb: Takes fixed effects out of a matrix, by weighted least squares.
    """

    def __init__(
        self,
        controls: np.ndarray,
        families: Sequence[int],
        known: np.ndarray,
        owners: np.ndarray,
        weights: np.ndarray | None = None,
        clusters: Sequence[np.ndarray] = (),
        absorb: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.n = controls.shape[1]
        self.ones = np.ones(self.n)
        self.weights = self.ones if weights is None else weights / weights.mean()
        self.absorb, self.owners = absorb, owners
        starts = np.arange(self.n + 1)
        # Each takes sums by cluster.
        self.clusters = [sparse.csc_array((self.ones, codes, starts)) for codes in clusters]
        self.known, within = known, self.absorbed(known)
        self.known_squares = np.vecdot(within, within) + ROUNDING * np.vecdot(known, known) + TINY
        self.controls = [
            Control(i, Scale.of(x), is_binary(x), families[i]) for i, x in enumerate(controls)
        ]
        self.z = np.empty(controls.shape)
        for control in self.controls:
            self.z[control.position] = control.scale(controls[control.position])
        self._values: dict[Variable, np.ndarray] = dict(zip(self.controls, self.z, strict=True))
        self._bins: dict[Variable, Bins] = {}
        self._between: dict[Variable, list[float]] = {}
        self._orders: dict[Variable, np.ndarray] = {}
        self._pieces: dict[ShapedPiece, np.ndarray] = {}

    def absorbed(self, columns: np.ndarray) -> np.ndarray:
        """Take out any fixed effects. Of a column that they span, rounding error would be left."""
        if self.absorb is None or not len(columns):
            return columns
        within = self.absorb(columns)
        return (
            within * (np.vecdot(within, within) > ROUNDING * np.vecdot(columns, columns))[:, None]
        )

    @cached_property
    def probes(self) -> Probes:
        return Probes.of(self.z)

    def values(self, variable: Variable) -> np.ndarray:
        if variable not in self._values:
            assert not isinstance(variable, Control)
            parts = np.array([self.piece(part) for part in variable.parts])
            self._values[variable] = variable.scale(variable.weights @ parts)
        return self._values[variable]

    def bins(self, variable: Variable) -> Bins:
        if variable not in self._bins:
            self._bins[variable] = Bins.of(self.values(variable), variable.binary)
        return self._bins[variable]

    def between(self, variable: Variable) -> list[float]:
        """For each kind of cluster, the share of a variable's variance that lies between them."""
        if variable not in self._between:
            z = self.values(variable)
            sums = [np.sum((each @ z) ** 2 / (each @ self.ones)) for each in self.clusters]
            self._between[variable] = [total / (z @ z) for total in sums]
        return self._between[variable]

    def order(self, variable: Variable) -> np.ndarray:
        if variable not in self._orders:
            self._orders[variable] = np.argsort(self.values(variable))
        return self._orders[variable]

    def piece(self, piece: ShapedPiece) -> np.ndarray:
        if piece not in self._pieces:
            if len(self._pieces) * self.n > 2_000_000:
                self._pieces.clear()
            self._pieces[piece] = piece.at(self.values(piece.variable))
        return self._pieces[piece]

    def column(self, product: Product) -> np.ndarray:
        """A product's values, which must not be changed in place."""
        parts = [self.piece(piece) for piece in product.pieces]
        if product.modifier is not None:
            parts.append(product.modifier.values)
        values = parts[0] if parts else self.ones
        for part in parts[1:]:
            values = values * part
        return values


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == values.min()) | (values == values.max())).all())
