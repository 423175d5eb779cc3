"""Weighted sums of controls, for targets that bend along a direction that is no one control."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rieszreg.limits import ROWS_PER_COLUMN, TINY
from rieszreg.search.fit import Fit, shortlist
from rieszreg.search.terms import ControlIndex, Form, Product, Scale, ShapedPiece, Variable

_STEPS = 4
_LEAST_GAIN = 3.0


def first_index(fit: Fit, position: int, bowed: bool) -> ControlIndex | None:
    """The linear fit to what the model leaves. A bowed one has squares too, so that it can be a
    distance. There is none if it is nearly one control, or if it is bowed only in name."""
    weights = _best_weights(fit, fit.space.ones, [], bowed)
    squares: dict[Variable, float] = defaultdict(float)
    for part, weight in weights.items():
        if not bowed or part.shape == Form.SQUARE:
            squares[part.variable] += weight**2
    total = sum(weight**2 for weight in weights.values())
    own = sum(squares.values())
    if own <= total / 20 or max(squares.values()) >= 0.95 * own:
        return None
    spread = np.std(sum(weight * fit.space.piece(part) for part, weight in weights.items()))
    return _index(fit, {part: weight / spread for part, weight in weights.items()}, position)


def _best_weights(
    fit: Fit, slope: np.ndarray, used: Sequence[ShapedPiece], bowed: bool
) -> dict[ShapedPiece, float]:
    """A sparse regression of the residual on slope × each control, free for those in use."""
    space, model = fit.space, fit.model
    parts = [ShapedPiece(control) for control in space.controls]
    rough = (space.z @ (slope * model.score)) ** 2
    if bowed:
        parts += [ShapedPiece(control, Form.SQUARE) for control in space.controls]
        rough = np.append(
            rough, (space.probes.values[1] @ (slope * model.score).astype(np.float32)) ** 2
        )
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
    total = np.asarray(sum(weight * fit.space.piece(part) for part, weight in weights.items()))
    # The size of the weights is fitted too, so the sum is not standardized.
    scale = Scale.of(total)._replace(centre=0.0, spread=1.0)
    return ControlIndex(position, scale, tuple(weights), np.array(list(weights.values())))


def turn_indexes(fit: Fit, terms: list[Product]) -> None:
    """Refit the weights of each index that these terms use, by steps of Gauss and Newton."""
    used = {piece.variable for term in terms for piece in term.pieces}
    for i, index in enumerate(fit.indexes):
        for _ in range(_STEPS if index in used else 0):
            turned = _turn(fit, fit.indexes[i])
            if turned is None:
                break
            fit.indexes[i] = turned


def _turn(fit: Fit, index: ControlIndex) -> ControlIndex | None:
    space, model = fit.space, fit.model
    terms = [term for term in fit.terms if any(piece.variable is index for piece in term.pieces)]
    if all(term.is_plain for term in terms):
        return None
    z, slope = space.values(index), np.zeros(space.n)
    for term in terms:
        for i, piece in enumerate(term.pieces):
            if piece.variable is index:
                rise = (piece.at(z + 0.1) - piece.at(z - 0.1)) / 0.2
                slope += model.coefficient(term) * rise * space.column(term.without(i))
    step = _best_weights(fit, slope, index.parts, index.is_bowed)
    for share in (1.0, 0.4) if step else ():
        weights = dict(zip(index.parts, index.weights, strict=True))
        for part, change in step.items():
            weights[part] = weights.get(part, 0.0) + share * change
        turned = _index(fit, weights, index.position)
        tried = fit.branch()
        for term in terms:
            tried.model.remove(term)
        tried.force([_with_index(term, index, turned) for term in terms])
        if tried.model.misfit() < model.misfit() - _LEAST_GAIN * model.noise:
            fit.model = tried.model
            return turned
    return None


def _with_index(term: Product, old: ControlIndex, new: ControlIndex) -> Product:
    pieces = (p._replace(variable=new) if p.variable is old else p for p in term.pieces)
    return Product(tuple(pieces), term.modifier)
