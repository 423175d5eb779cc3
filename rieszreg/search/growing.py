"""One round of the search: propose terms, and add those that pass their threshold."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from rieszreg.limits import ROWS_FOR_A_RULE
from rieszreg.search.fit import Fit
from rieszreg.search.scan import Extension, extensions_in, scan, screen
from rieszreg.search.terms import Form, Product, ShapedPiece, Variable
from rieszreg.search.thresholds import Thresholds

MOST_PIECES = 4
MOST_TERMS = 60
_EXTENSIONS = 16
# A rough look sees only a part of what the best shapes would reach, so it needs only this share.
_SCREENING_SHARE = 0.6
_STRAIGHT, _BOWED, _PAIRED = 100, 12, 10  # how many controls serve as parents in each way


class _Candidate(NamedTuple):
    term: Product
    gain: float
    extension: Extension | None


class Grower:
    """Remembers the extensions that led nowhere, and returns to one only if its score has risen."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._failed: dict[Extension, float] = {}

    def grow(self, widely: bool) -> None:
        """Extend the model's terms by a piece. With `widely`, start new terms too."""
        fit, thresholds = self.fit, self.fit.thresholds()
        relatives = _relatives(fit)
        parents = [*_roots(fit), *relatives, *(_new_parents(fit, thresholds) if widely else [])]
        parents = [p for p in dict.fromkeys(parents) if len(p.pieces) < MOST_PIECES]
        extensions = self._promising(parents, thresholds) + (_hidden(fit) if widely else [])
        candidates = [_Candidate(*scan(fit, each), each) for each in dict.fromkeys(extensions)]
        others = [term for term in relatives if term.pieces and term not in fit.model.keys]
        if others:
            gains = fit.model.gains(np.array([fit.column(term) for term in others]))
            candidates += [_Candidate(*each, None) for each in zip(others, gains, strict=True)]
        self._admit(candidates)

    def bend_indexes(self) -> None:
        """Add only shapes in an index, alone or times a modifier."""
        extensions = [
            Extension(root, index) for root in _roots(self.fit) for index in self.fit.indexes
        ]
        self._admit([_Candidate(*scan(self.fit, each), each) for each in extensions])

    def _promising(self, parents: list[Product], thresholds: Thresholds) -> list[Extension]:
        """The extensions with the best rough scores, and only one for each set of variables."""
        variables = self.fit.variables
        scores = screen(self.fit, parents)
        stems = np.array([thresholds.stem(parent) for parent in parents])
        margins = scores - _SCREENING_SHARE * (
            stems[:, None] + [thresholds.variable(v.position) for v in variables]
        )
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

    def _admit(self, candidates: list[_Candidate]) -> None:
        fit, thresholds = self.fit, self.fit.thresholds()

        def merit(candidate: _Candidate) -> float:
            # Of terms that would add the same, the smaller wins.
            column = fit.column(candidate.term)
            return candidate.gain * (1 - 1e-4 * np.mean(column**2)) - thresholds.of(candidate.term)

        hopeful = [c for c in candidates if c.gain > _SCREENING_SHARE * thresholds.of(c.term)]
        strongest = 0.0
        for term, gain, extension in sorted(hopeful, key=merit, reverse=True):
            if thresholds.count >= min(MOST_TERMS, fit.space.n // ROWS_FOR_A_RULE):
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
                thresholds = fit.thresholds()
            if extension is not None and (waits or joins):
                self._failed.pop(extension, None)


def _roots(fit: Fit) -> list[Product]:
    return [Product((), modifier) for modifier in (None, *fit.modifiers)]


def _relatives(fit: Fit) -> list[Product]:
    """The model's terms, each with a piece left out, and each with another modifier."""
    terms = fit.terms
    shorter = [term.without(i) for term in terms for i in range(len(term.pieces))]
    modified = [Product(term.pieces, root.modifier) for term in terms for root in _roots(fit)]
    given = [] if fit.borrows else fit.given
    return list(dict.fromkeys([*terms, *shorter, *modified, *given]))


def _new_parents(fit: Fit, thresholds: Thresholds) -> list[Product]:
    """Propose parents apart from the terms so far, so that a product needs no main effects.
    Controls are ranked by how much the squared residual varies with them."""
    space, model = fit.space, fit.model
    squares = (model.score**2 - model.noise * model.weights).astype(np.float32)
    tells = np.sum((space.probes.values @ squares) ** 2, axis=0)
    ranked = sorted(space.controls, key=lambda control: -tells[control.position])
    ranked[_PAIRED // 2 :] = sorted(
        ranked[_PAIRED // 2 :], key=lambda c: not thresholds.active[c.position]
    )
    variables: list[Variable] = [*fit.indexes, *ranked[:_STRAIGHT]]
    straight = [Product((ShapedPiece(variable),)) for variable in variables]
    bowed = [Product((ShapedPiece(v, Form.SQUARE),)) for v in variables[:_BOWED] if not v.binary]
    few = straight[:_PAIRED]
    pairs = [
        a.times(b.pieces[0]) for a, b in combinations(few, 2) if a.admits(b.pieces[0].variable)
    ]
    modified = [Product(term.pieces, root.modifier) for term in few for root in _roots(fit)]
    return [*straight, *bowed, *pairs, *modified]


def _hidden(fit: Fit) -> list[Extension]:
    """Where the model has a rough shape already, what it misses is too fine for the screen."""
    space = fit.space
    owned = [(known.modifier, space.owners[known.position]) for known in fit.known]
    extensions = [Extension(Product((), m), space.controls[j]) for m, j in owned if j >= 0]
    extensions = [each for each in dict.fromkeys(extensions) if not each.variable.binary]
    del extensions[2 * _EXTENSIONS :]
    for term in fit.terms:
        extensions += extensions_in(term)
    return extensions


def _polished(
    fit: Fit, thresholds: Thresholds, term: Product, gain: float, extension: Extension
) -> Product:
    """Reshape each piece of a candidate in turn, since its parent was chosen without the last."""
    pieces = list(extension.parent.pieces)
    for _ in range(2):
        before = term
        for piece in pieces:
            if piece in term.pieces:
                other, more = scan(
                    fit, Extension(term.without(term.pieces.index(piece)), piece.variable)
                )
                if more - thresholds.of(other) > gain - thresholds.of(term):
                    term, gain = other, more
        if term == before:
            break
        pieces = sorted(term.pieces, key=lambda piece: piece.variable is not extension.variable)
    return term
