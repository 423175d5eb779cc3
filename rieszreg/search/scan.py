"""Looking for the next piece of a product: roughly in every variable, then closely in one."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from rieszreg.limits import CHUNK_CELLS, ROUNDING, TINY
from rieszreg.search.fit import Fit
from rieszreg.search.model import SPANNED
from rieszreg.search.space import FEWEST_ROWS, Probes
from rieszreg.search.terms import CONSTANT, Form, Product, ShapedPiece, Variable
from rieszreg.search.thresholds import SHAPES


class Extension(NamedTuple):
    """A product that lacks one piece, in this variable."""

    parent: Product
    variable: Variable


def extensions_in(term: Product) -> list[Extension]:
    """The term without each of its pieces in turn."""
    return [Extension(term.without(i), piece.variable) for i, piece in enumerate(term.pieces)]


def screen(fit: Fit, parents: Sequence[Product]) -> np.ndarray:
    """Over (parents, controls and indexes), about the t² that the best piece could reach.

    Two matrix products score them all, in single precision, since this only ranks them.
    """
    space, model = fit.space, fit.model
    groups = [space.probes]
    if fit.indexes:
        groups.append(Probes.of(np.array([space.values(index) for index in fit.indexes])))
    score = model.score.astype(np.float32)
    noise = ((model.score**2 + model.noise * model.weights) / 2).astype(np.float32)
    values = np.empty((min(max(CHUNK_CELLS // space.n, 16), len(parents)), space.n), np.float32)
    scored, results = np.empty_like(values), []
    for start in range(0, len(parents), len(values)):
        some = parents[start : start + len(values)]
        for own, parent in zip(values, some, strict=False):
            own[:] = space.column(parent)
        # Centred, a parent asks only for what a variable adds to its own main effect.
        values, scored = values[: len(some)], scored[: len(some)]
        centres = values.mean(axis=1)
        centres[[i for i, parent in enumerate(some) if parent == CONSTANT]] = 0
        values -= centres[:, None]
        np.multiply(values, score, out=scored)
        values *= values
        values *= noise
        results.append(np.hstack([each.scores(scored, values) for each in groups]))
    return np.vstack(results) / _design_effects(fit, parents)


def _design_effects(fit: Fit, parents: Sequence[Product]) -> np.ndarray:
    """Chance alone gives a far higher score to variables that are constant within clusters."""
    space, score = fit.space, fit.model.score
    variables = fit.variables
    effects = np.ones((len(parents), len(variables)))
    for kind, cluster in enumerate(space.clusters):
        excess = np.sum((cluster @ score) ** 2) / (score @ score + TINY) - 1
        between = [[space.between(piece.variable)[kind] for piece in p.pieces] for p in parents]
        shares = np.outer([*map(prod, between)], [space.between(v)[kind] for v in variables])
        effects = np.maximum(effects, 1 + excess * shares)
    return effects


def scan(fit: Fit, extension: Extension, without: Sequence[Product] = ()) -> tuple[Product, float]:
    """The extension's best product and its t², were the terms `without` out of the model.

    Shapes are taken as constant within bins, so that one sum by bin scores them all.
    """
    space, model = fit.space, fit.model
    parent, bins = space.column(extension.parent), space.bins(extension.variable)
    by_bin = bins.summer(parent * model.weights)
    cross = (by_bin @ model.storage)[:, : len(model.keys)]
    squares = by_bin @ parent
    moments = bins.summer(model.score) @ parent
    support = bins.support @ (bins.summer(np.abs(np.sign(parent))) @ space.ones)
    solved = cross @ model.inverse
    gram = np.diag(squares) - solved @ cross.T
    if without:
        out = [model.keys.index(term) for term in without]
        slopes = np.linalg.solve(model.inverse[out][:, out], solved[:, out].T).T
        gram += slopes @ solved[:, out].T
        moments += slopes @ model.coefficients[out]
    table = bins.table
    raw, left = (table * table) @ squares, np.vecdot(table @ gram, table)
    usable = (left > 10 * SPANNED * raw) & (support >= FEWEST_ROWS)
    gains = (table @ moments) ** 2 / np.where(usable, left, np.inf) / model.noise
    thresholds = (
        0.5 * (bins.shapes == Form.LINE) if extension.variable.binary else SHAPES[bins.shapes]
    )
    # Of shapes that would add the same, such as a step up and a step down, the smaller wins.
    best = (gains * (1 - 1e-4 * raw / (raw[0] + raw + TINY)) - thresholds).argmax()
    piece = ShapedPiece(
        extension.variable, Form(bins.shapes[best]), bins.knots[best], bins.rates[best]
    )
    return extension.parent.times(piece), float(gains[best])


def sharpened(fit: Fit, product: Product, i: int) -> Product:
    """A term of the model, with the step that is its i-th piece moved to the best single value."""
    space, model, piece = fit.space, fit.model, product.pieces[i]
    height = model.coefficient(product) * space.column(product.without(i))
    height *= 2 if piece.shape == Form.SIGN else 1
    # What each row gains from being on the step's upper side rather than its lower.
    worth = height * (2 * model.score + model.weights * height * (2 * (space.piece(piece) > 0) - 1))
    order = space.order(piece.variable)
    ordered = space.values(piece.variable)[order]
    places = np.flatnonzero(np.diff(ordered) > 1e-7)
    totals = -piece.rate * np.cumsum(worth[order])[places]
    # Rows outside the other pieces leave a stretch of cuts equally good. Take its middle.
    best = places[totals >= totals.max() - ROUNDING * np.ptp(totals)]
    middle = (ordered[best[0]] + ordered[best[-1] + 1]) / 2
    cuts = (ordered[best] + ordered[best + 1]) / 2
    knot = cuts[np.argmin(np.abs(cuts - middle) + 1e-6 * np.abs(cuts))]
    return product.without(i).times(piece._replace(knot=knot))
