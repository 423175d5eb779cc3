"""The steps of a stepwise search: grow a term by a piece, reshape one, or merge two.

Each looks for the best piece to put in a product: roughly in every variable, then closely in one.
Reshaping and merging revise early choices, once later terms have made the residual quieter.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from rieszreg.limits import CHUNK_CELLS, MOST_ADDED, ROUNDING, ROWS_FOR_A_RULE, TINY
from rieszreg.search.fit import STAY, Fit, Thresholds, shape_thresholds
from rieszreg.search.model import SPANNED
from rieszreg.search.space import FEW_CONTROLS, FEWEST_ROWS, Probes
from rieszreg.search.terms import CONSTANT, MOST_PIECES, Form, Product, ShapedPiece, Variable

_EXTENSIONS = 16  # that a round scans closely
# A rough look sees only a part of what the best shapes would reach, so it needs only this share.
_SCREENING_SHARE = 0.6
_STRAIGHT = 100  # controls that serve as parents; all of very many would cost their square
_PAIRED = 10  # those that also serve in pairs
_LEAST_GAIN = 0.5  # in t², for a term to change its shape
_TIE = 1e-3  # in t²; rounding must not choose between terms that add the same


class Extension(NamedTuple):
    """A product that lacks one piece, in this variable."""

    parent: Product
    variable: Variable


def _extensions_in(term: Product) -> list[Extension]:
    return [Extension(term.without(piece), piece.variable) for piece in term.pieces]


def _screen(fit: Fit, parents: Sequence[Product]) -> np.ndarray:
    """Over (parents, controls and indexes), about the t² that the best piece could reach.

    Two matrix products score them all, in single precision, since this only ranks them.
    """
    space, model, variables = fit.space, fit.model, fit.variables
    groups = [space.probes]
    if fit.indexes:
        groups.append(Probes(np.array([space.values(index) for index in fit.indexes])))
    score = model.score.astype(np.float32)
    noise = ((model.score**2 + model.noise * model.weights) / 2).astype(np.float32)

    def scores(some: Sequence[Product]) -> np.ndarray:
        values = np.empty((len(some), space.n), np.float32)
        for own, parent in zip(values, some, strict=True):
            own[:] = space.column(parent)
        # Centred, a parent asks only for what a variable adds to its own main effect.
        values -= values.mean(axis=1, keepdims=True)
        values[[parent == CONSTANT for parent in some]] = 1
        moments = values * score
        values *= values
        values *= noise
        return np.hstack([each.scores(moments, values) for each in groups])

    step = max(CHUNK_CELLS // space.n, 16)
    results = [scores(parents[start : start + step]) for start in range(0, len(parents), step)]
    # Chance alone gives a far higher score to variables that are constant within clusters.
    design_effects = np.ones((len(parents), len(variables)))
    for kind, cluster in enumerate(space.clusters):
        excess = np.sum((cluster @ model.score) ** 2) / (model.score @ model.score + TINY) - 1
        between = [prod(space.between(p.variable)[kind] for p in each.pieces) for each in parents]
        shares = np.outer(between, [space.between(variable)[kind] for variable in variables])
        design_effects = np.maximum(design_effects, 1 + excess * shares)
    return np.vstack(results) / design_effects


def _scan(fit: Fit, extension: Extension, without: Sequence[Product] = ()) -> tuple[Product, float]:
    """The extension's best product and its t², were the terms `without` out of the model.

    Shapes are taken as constant within bins, so that one sum by bin scores them all.
    """
    space, model, variable = fit.space, fit.model, extension.variable
    parent, bins = space.column(extension.parent), space.bins(variable)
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
    thresholds = shape_thresholds(variable)[bins.shapes]
    # Of shapes that would add the same, such as a step up and a step down, the smaller wins.
    best = (gains * (1 - 1e-4 * raw / (raw[0] + raw + TINY)) - thresholds).argmax()
    piece = ShapedPiece(variable, Form(bins.shapes[best]), bins.knots[best], bins.rates[best])
    return extension.parent.times(piece), float(gains[best])


class _Candidate(NamedTuple):
    term: Product
    gain: float
    extension: Extension | None = None


class Grower:
    """Remembers the extensions that led nowhere, and returns to one only if its score has risen."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._failed: dict[Extension, float] = {}

    def grow(self, widely: bool) -> None:
        """Extend the model's terms by a piece. With `widely`, start new terms too."""
        fit = self.fit
        relatives = _relatives(fit)
        parents = [*fit.modified(CONSTANT), *relatives, *(_new_parents(fit) if widely else [])]
        parents = [p for p in dict.fromkeys(parents) if len(p.pieces) < MOST_PIECES]
        extensions = self._promising(parents) + (_hidden(fit) if widely else [])
        others = [term for term in relatives if term.pieces and term not in fit.model.keys]
        self.admit(extensions, others)

    def _promising(self, parents: list[Product]) -> list[Extension]:
        """The extensions with the best rough scores, and only one for each set of variables."""
        variables, thresholds = self.fit.variables, Thresholds(self.fit)
        scores = _screen(self.fit, parents)
        stems = np.array([thresholds.stem(parent) for parent in parents])
        added = [thresholds.variable(variable.position) for variable in variables]
        margins = scores - _SCREENING_SHARE * (stems[:, None] + added)
        hopeful = np.flatnonzero(margins > 0)
        chosen: dict[object, Extension] = {}
        for flat in hopeful[np.argsort(-margins.ravel()[hopeful])]:
            i, j = divmod(flat, len(variables))
            parent, variable = extension = Extension(parents[i], variables[j])
            positions = sorted([variable.position, *(p.variable.position for p in parent.pieces)])
            key = parent.modifier, *positions
            fresh = key not in chosen and scores[i, j] > 1.4 * self._failed.get(extension, 0.0)
            if fresh and parent.admits(variable):
                chosen[key], self._failed[extension] = extension, scores[i, j]
                if len(chosen) == _EXTENSIONS:
                    break
        return list(chosen.values())

    def admit(self, extensions: Sequence[Extension], others: Sequence[Product] = ()) -> None:
        """Add those that pass their thresholds, of each extension's best term and some others."""
        fit, thresholds = self.fit, Thresholds(self.fit)
        candidates = [_Candidate(*_scan(fit, each), each) for each in dict.fromkeys(extensions)]
        if others:
            gains = fit.model.gains(np.array([fit.column(term) for term in others]))
            candidates += map(_Candidate, others, gains)

        def merit(candidate: _Candidate) -> float:
            # Of terms that would add the same, the smaller wins.
            column = fit.column(candidate.term)
            return candidate.gain * (1 - 1e-4 * np.mean(column**2)) - thresholds.of(candidate.term)

        hopeful = [c for c in candidates if c.gain > _SCREENING_SHARE * thresholds.of(c.term)]
        strongest = 0.0
        for term, gain, extension in sorted(hopeful, key=merit, reverse=True):
            if thresholds.count >= min(MOST_ADDED, fit.space.n // ROWS_FOR_A_RULE):
                return
            trial = fit.trial(term)
            # What is left after a far stronger term may be only that term's rough edge.
            waits = strongest > 0 and trial.gain < max(gain / 2, strongest / 10 / fit.model.noise)
            if not waits and extension is not None:
                term = _polished(fit, thresholds, term, trial.gain, extension)
                trial = fit.trial(term)
            joins = not waits and fit.passes(term, trial, thresholds.of(term))
            if joins:
                strongest = max(strongest, trial.gain * fit.model.noise)
                fit.model.add(term, trial)
                thresholds = Thresholds(fit)
            if extension is not None and (waits or joins):
                self._failed.pop(extension, None)


def _relatives(fit: Fit) -> list[Product]:
    """The model's terms, each with a piece left out, and each with another modifier."""
    terms = fit.terms
    shorter = [term.without(piece) for term in terms for piece in term.pieces]
    modified = [each for term in terms for each in fit.modified(term)]
    given = [] if fit.borrows else fit.given
    return list(dict.fromkeys([*terms, *shorter, *modified, *given]))


def _new_parents(fit: Fit) -> list[Product]:
    """Propose parents apart from the terms so far, so that a product needs no main effects.
    Controls are ranked by how much the squared residual varies with them."""
    space, model = fit.space, fit.model
    active = Thresholds(fit).active
    squares = (model.score**2 - model.noise * model.weights).astype(np.float32)
    tells = np.sum((space.probes.values @ squares) ** 2, axis=0)
    ranked = sorted(space.controls, key=lambda control: -tells[control.position])
    half = _PAIRED // 2  # the other places among those paired go to the model's own controls
    ranked[half:] = sorted(ranked[half:], key=lambda control: not active[control.position])
    variables: list[Variable] = [*fit.indexes, *ranked[:_STRAIGHT]]
    lines = [ShapedPiece(variable) for variable in variables]
    bows = [ShapedPiece(v, Form.SQUARE) for v in variables[:FEW_CONTROLS] if not v.binary]
    parents = [Product((piece,)) for piece in lines + bows]
    few = parents[: min(len(lines), _PAIRED)]
    for first, second in combinations(few, 2):
        if first.admits(second.pieces[0].variable):
            parents.append(first.times(second.pieces[0]))
    return parents + [each for term in few for each in fit.modified(term)]


def _hidden(fit: Fit) -> list[Extension]:
    """Where the model has a rough shape already, what it misses is too fine for the screen."""
    space = fit.space
    owned = [(known.modifier, space.owners[known.position]) for known in fit.known]
    extensions = [Extension(Product((), m), space.controls[j]) for m, j in owned if j >= 0]
    extensions = [each for each in dict.fromkeys(extensions) if not each.variable.binary]
    own = [each for term in fit.terms for each in _extensions_in(term)]
    return extensions[: 2 * _EXTENSIONS] + own


def _polished(
    fit: Fit, thresholds: Thresholds, term: Product, gain: float, extension: Extension
) -> Product:
    """Reshape each piece of a candidate in turn, since its parent was chosen without the last."""
    pieces = list(extension.parent.pieces)
    for _ in range(2):
        before = term
        for piece in pieces:
            if piece in term.pieces:
                other, more = _scan(fit, Extension(term.without(piece), piece.variable))
                if more - thresholds.of(other) > gain - thresholds.of(term):
                    term, gain = other, more
        if term == before:
            break
        pieces = sorted(term.pieces, key=lambda piece: piece.variable is not extension.variable)
    return term


def reshape(fit: Fit, terms: Sequence[Product]) -> None:
    """Give each term's pieces their best shapes and knots, or drop a piece."""
    for term in terms:
        if term in fit.model.keys and term not in fit.given:
            extensions = _extensions_in(term)
            others = [_scan(fit, extension, [term])[0] for extension in extensions]
            others += [extension.parent for extension in extensions]
            term = _replace(fit, term, others, _LEAST_GAIN)
            for piece in term.pieces:
                if piece.is_cut and piece in term.pieces:  # a tie centres the cut
                    term = _replace(fit, term, [_sharpened(fit, term, piece)], -_TIE)


def _sharpened(fit: Fit, term: Product, piece: ShapedPiece) -> Product:
    """A term of the model, with one of its steps moved to the best single value."""
    space, model = fit.space, fit.model
    height = model.coefficient(term) * space.column(term.without(piece))
    height *= 2 if piece.shape == Form.SIGN else 1
    # What each row gains from being on the step's upper side rather than its lower.
    worth = height * (2 * model.score + model.weights * height * (2 * (space.piece(piece) > 0) - 1))
    order = space.bins(piece.variable).order
    ordered = space.values(piece.variable)[order]
    places = np.flatnonzero(np.diff(ordered) > 1e-7)
    totals = -piece.rate * np.cumsum(worth[order])[places]
    # Rows outside the other pieces leave a stretch of cuts equally good. Take its middle.
    best = places[totals >= totals.max() - ROUNDING * np.ptp(totals)]
    middle = (ordered[best[0]] + ordered[best[-1] + 1]) / 2
    cuts = (ordered[best] + ordered[best + 1]) / 2
    knot = cuts[np.argmin(np.abs(cuts - middle) + 1e-6 * np.abs(cuts))]
    return term.without(piece).times(piece._replace(knot=knot))


def _replace(fit: Fit, term: Product, others: Sequence[Product], least: float) -> Product:
    """Put the best of some other terms in a term's place, if it is better by `least`."""
    model = fit.model
    others = [other for other in others if other.pieces and other not in model.keys]
    if not others:
        return term
    thresholds = Thresholds(fit)
    best, kept = term, model.remove(term)
    margin = kept.gain - thresholds.of(term, term) + least
    for other in others:
        trial, threshold = fit.trial(other), thresholds.of(other, term)
        if trial.gain - threshold > margin and fit.passes(other, trial, STAY * threshold):
            best, kept, margin = other, trial, trial.gain - threshold + _TIE
    model.add(best, kept)
    return best


def merge(fit: Fit) -> None:
    """Put one term in the place of two that differ in a piece or in their modifiers."""
    for pair in combinations(fit.terms, 2):
        shorter, longer = sorted(pair, key=lambda term: len(term.pieces))
        if all(term in fit.model.keys and term not in fit.given for term in pair):
            for merged in _mergers(fit, longer, shorter):
                if _exchange(fit, pair, merged):
                    break


def _mergers(fit: Fit, first: Product, second: Product) -> list[Product]:
    if first.is_plain:
        return []
    if first.pieces == second.pieces:
        return fit.modified(first)
    own, others = _extensions_in(first), _extensions_in(second)
    shared = [each for each in own if each in others or each.parent == second]
    if not shared:
        return []
    merged, gain = _scan(fit, shared[0], [first, second])
    loss = fit.model.joint_loss([first, second])
    return [merged] if 1.1 * gain + Thresholds(fit).of(second, second) > loss else []


def _exchange(fit: Fit, pair: Sequence[Product], merged: Product) -> bool:
    """Put a term in the place of two, if it fits as well for the threshold that it saves."""
    if merged in fit.model.keys:
        return False
    thresholds, tried = Thresholds(fit), fit.branch(without=pair)
    threshold = thresholds.of(merged, pair[0])
    saving = sum(thresholds.of(term, term) for term in pair) - threshold
    trial = tried.trial(merged)
    if not tried.passes(merged, trial, threshold):
        return False
    tried.model.add(merged, trial)
    reshape(tried, [merged])
    if tried.model.misfit() > fit.model.misfit() + saving * fit.model.noise:
        return False
    fit.model = tried.model
    return True
