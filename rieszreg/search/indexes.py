"""Weighted sums of controls, for targets that bend along a direction that is no one control."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from rieszreg.limits import ROWS_PER_COLUMN, TINY
from rieszreg.search.fit import Fit, shortlist
from rieszreg.search.steps import Extension, Grower, reshape
from rieszreg.search.terms import CONSTANT, ControlIndex, Form, Product, Scale, ShapedPiece

_MOST_BENDS, _MOST_TURNS = 3, 4  # in a row; each later round turns the index again
_LEAST_GAIN = 3.0  # in t², that a turn must bring


def first_index(fit: Fit, position: int, bowed: bool) -> ControlIndex | None:
    """The linear fit to what the model leaves. A bowed one has squares too, so that it can be a
    distance. There is none if it is nearly one control, or if it is bowed only in name."""
    weights = _best_weights(fit, fit.space.ones, [], bowed)
    squares: dict[int, float] = defaultdict(float)
    for part, weight in weights.items():
        if not bowed or part.shape == Form.SQUARE:
            squares[part.variable.position] += weight**2
    total = sum(weight**2 for weight in weights.values())
    own = sum(squares.values())
    if own <= total / 20 or max(squares.values()) >= 0.95 * own:
        return None
    spread = fit.space.total(weights).std()
    return _index(fit, {part: weight / spread for part, weight in weights.items()}, position)


def _best_weights(
    fit: Fit, slope: np.ndarray, used: Collection[ShapedPiece], bowed: bool
) -> dict[ShapedPiece, float]:
    """A sparse regression of the residual on slope × each control, free for those in use."""
    space, model = fit.space, fit.model
    parts = [ShapedPiece(control) for control in space.controls]
    rough = (space.z @ (slope * model.score)) ** 2
    if bowed:
        parts += [ShapedPiece(control, Form.SQUARE) for control in space.controls]
        bows = space.probes.values[1] @ (slope * model.score).astype(np.float32)
        rough = np.append(rough, bows**2)
    rough /= slope**2 @ model.weights * model.noise + TINY
    threshold = 1 + np.log(len(parts))
    listed = list(dict.fromkeys([*used, *(parts[j] for j in shortlist(rough, threshold / 2))]))
    if not listed:
        return {}
    least = np.where(np.arange(len(listed)) < len(used), 0.5, threshold)
    columns = space.absorbed(np.array([space.piece(part) for part in listed]) * slope)
    chosen, coefficients = model.choose(columns, least, space.n // ROWS_PER_COLUMN)
    return {listed[j]: weight for j, weight in zip(chosen, coefficients, strict=True)}


def _index(fit: Fit, weights: dict[ShapedPiece, float], position: int) -> ControlIndex:
    # The size of the weights is fitted too, so the sum is not standardized.
    scale = Scale.of(fit.space.total(weights))._replace(centre=0.0, spread=1.0)
    return ControlIndex(position, scale, weights)


def bend_indexes(fit: Fit, indexes: list[ControlIndex]) -> bool:
    """Add shapes in these indexes, alone or times a modifier, and tell whether any stayed."""
    fit.indexes = list(indexes)
    for _ in range(_MOST_BENDS):
        before, roots = fit.terms, fit.modified(CONSTANT)
        Grower(fit).admit([Extension(root, index) for root in roots for index in fit.indexes])
        new = [term for term in fit.terms if term not in before]
        if not new:
            break
        tidy(fit, new)
    return any(term.variables.intersection(fit.indexes) for term in fit.found)


def tidy(fit: Fit, terms: list[Product]) -> None:
    """Refit the shapes of these terms and the weights of their indexes, and drop the needless."""
    fit.model.refit()
    fit.prune()
    reshape(fit, [term for term in terms if not term.is_plain])
    for i, index in enumerate(fit.indexes):
        if any(index in term.variables for term in terms):
            for _ in range(_MOST_TURNS):
                if not _turn(fit, i):
                    break
    fit.add_known()
    fit.prune()


def _turn(fit: Fit, i: int) -> bool:
    """Move the i-th index's weights by a step of Gauss and Newton, and tell whether that helped."""
    space, model, index = fit.space, fit.model, fit.indexes[i]
    terms = [term for term in fit.terms if index in term.variables]
    if all(term.is_plain for term in terms):
        return False
    z, slope = space.values(index), np.zeros(space.n)
    for term in terms:
        for piece in term.pieces:
            if piece.variable is index:
                rise = (piece.at(z + 0.1) - piece.at(z - 0.1)) / 0.2
                slope += model.coefficient(term) * rise * space.column(term.without(piece))
    step = _best_weights(fit, slope, index.weights, index.is_bowed)
    for share in (1.0, 0.4) if step else ():
        weights = dict(index.weights)
        for part, change in step.items():
            weights[part] = weights.get(part, 0.0) + share * change
        new = _index(fit, weights, index.position)
        tried = model.without(terms)
        for term in terms:
            pieces = (p._replace(variable=new) if p.variable is index else p for p in term.pieces)
            moved = Product(tuple(pieces), term.modifier)
            tried.include(moved, fit.column(moved))
        if tried.misfit() < model.misfit() - _LEAST_GAIN * model.noise:
            fit.model, fit.indexes[i] = tried, new
            return True
    return False
