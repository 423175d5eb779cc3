"""The rows that are searched, with each variable in the forms that the search looks at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.limits import ROUNDING, TINY, WITHIN_SHARE
from rieszreg.search.terms import Control, Form, Product, Scale, ShapedPiece, Variable, shaped

FEWEST_ROWS = 12  # or units, on which a term can rest
FEW_CONTROLS = 12  # so many can each be tried with a curve, with no sign that they need one
_MOST_UNITS = 0.75  # as a share of the rows; with more, too few repeat to show a unit
_LOWER_CUTS = np.append([0.004, 0.01, 0.02], np.arange(1, 14) / 27)
_GROWTH_RATES = np.array([-1.1, -0.8, -0.55, -0.3, 0.3, 0.55, 0.8, 1.1])
_BUMP_RATES = np.array([0.7, 1.3, 2.2, 3.6])


class Bins:
    """A variable cut at quantiles. `table` holds every shape's values, over (shapes, bins)."""

    def __init__(self, z: np.ndarray, binary: bool) -> None:
        self._z = z
        edges = _edges(np.sort(z))
        codes = np.zeros(len(z), np.int8)
        for edge in edges:
            codes += z > edge
        self._matrix = sparse.csc_array((z, codes, np.arange(len(z) + 1, dtype=np.int32)))
        means = np.bincount(codes, z) / np.bincount(codes)
        origin, one, both = np.zeros(1), np.ones(1), np.array([-1.0, 1.0])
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
        self.table, self.shapes, self.knots, self.rates = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.support = (np.abs(self.table) > 0.01).astype(float)

    @cached_property
    def order(self) -> np.ndarray:
        return np.argsort(self._z)

    def summer(self, weights: np.ndarray) -> sparse.csc_array:
        """The matrix that takes weighted sums by bin. It holds until the next call."""
        self._matrix.data = weights  # making a new one would cost more than using it
        return self._matrix


def _edges(ordered: np.ndarray) -> np.ndarray:
    """Cuts halfway between neighbouring values, which are the same for z and for −z."""
    n = len(ordered)
    places = np.flatnonzero(np.diff(ordered) > 1e-7) + 1
    if len(places) > 2 * len(_LOWER_CUTS):
        lower = np.ceil(_LOWER_CUTS * n)
        below = _nearest(places, lower)
        above = n - _nearest(n - places[::-1], lower)
        places = np.union1d(below, above)
    return (ordered[places - 1] + ordered[places]) / 2


def _nearest(places: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    after = places.searchsorted(wanted).clip(1, len(places) - 1)
    closer = wanted - places[after - 1] < places[after] - wanted
    return places[after - closer]


class Probes:
    """Three orthonormal functions of each variable: straight, bowed and S-shaped. Any shape that
    matters is related to one of them. Those that a variable has too few values for are zero."""

    def __init__(self, z: np.ndarray) -> None:
        self.values = values = np.empty((3, *z.shape), np.float32)
        values[0] = z
        values[2] = values[0] / np.sqrt(1 + values[0] ** 2)
        values[1] = values[2] ** 2
        for i, own in enumerate(values):
            own -= own.mean(axis=1, keepdims=True)
            for earlier in values[:i]:
                own -= earlier * (np.vecdot(own, earlier) / z.shape[1])[:, None]
            size = np.sqrt(np.vecdot(own, own) / z.shape[1])
            own /= np.where(size > 1e-3, size, np.inf)[:, None]
        # One square stands for a variable's three, which halves the work.
        self.squares = np.einsum("pvn,pvn->vn", values, values)
        self.squares /= np.maximum(self.squares.mean(axis=1, keepdims=True), 1)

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
        self._pieces: dict[ShapedPiece, np.ndarray] = {}

    def absorbed(self, columns: np.ndarray) -> np.ndarray:
        """Take out any fixed effects. Of a column that they span, rounding error would be left."""
        if self.absorb is None or not len(columns):
            return columns
        within = self.absorb(columns)
        varies = np.vecdot(within, within) > ROUNDING * np.vecdot(columns, columns)
        return within * varies[:, None]

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.z)

    def values(self, variable: Variable) -> np.ndarray:
        if variable not in self._values:
            assert not isinstance(variable, Control)
            self._values[variable] = variable.scale(self.total(variable.weights))
        return self._values[variable]

    def total(self, weights: dict[ShapedPiece, float]) -> np.ndarray:
        return np.dot(list(weights.values()), [self.piece(part) for part in weights])

    def bins(self, variable: Variable) -> Bins:
        if variable not in self._bins:
            self._bins[variable] = Bins(self.values(variable), variable.binary)
        return self._bins[variable]

    def between(self, variable: Variable) -> list[float]:
        """For each kind of cluster, the share of a variable's variance that lies between them."""
        if variable not in self._between:
            z = self.values(variable)
            sums = [np.sum((each @ z) ** 2 / (each @ self.ones)) for each in self.clusters]
            self._between[variable] = [total / (z @ z) for total in sums]
        return self._between[variable]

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
        return reduce(np.multiply, parts) if parts else self.ones


def is_binary(values: np.ndarray) -> bool:
    """Test for at most two distinct values. The first few usually settle it."""
    if len(set(values[:8])) > 2:
        return False
    return bool(((values == values.min()) | (values == values.max())).all())


def hidden_clusters(controls: np.ndarray, targets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each row's unit, where `controls`, over (controls, rows), and the targets repeat together.

    People who share a state's income may share its policy too, and duplicated rows share all.
    Were each copy new evidence, the search would learn every unit by heart. The list is empty,
    or holds the codes of the fewest such units.
    """
    most = _MOST_UNITS * controls.shape[1]
    keys = [(x, len(np.unique(x)), any) for x in controls]
    if all(count <= most for _, count, _ in keys):
        # Rows alike in every control but only one target may follow a rule, which must be found.
        rows = pd.util.hash_pandas_object(pd.DataFrame(controls.T), index=False).to_numpy()
        keys.insert(0, (rows, len(pd.unique(rows)), all))
    varying, found = [target for target in targets if np.ptp(target)], []
    for key, count, enough in keys:
        if FEWEST_ROWS <= count <= most:
            units = pd.factorize(key)[0]
            if enough(_repeats(target, units) for target in varying):
                found.append(units)
    return sorted(found, key=np.max)[:1]


def _repeats(target: np.ndarray, units: np.ndarray) -> bool:
    sizes = np.bincount(units)
    within = target - (np.bincount(units, target) / sizes)[units]
    return bool(within @ within < WITHIN_SHARE * (len(units) - len(sizes)) * target.var())
