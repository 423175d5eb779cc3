"""Revising early choices, once later terms have made the residual quieter."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from rieszreg.search.fit import STAY, Fit
from rieszreg.search.scan import extensions_in, scan, sharpened
from rieszreg.search.terms import Product

_LEAST_GAIN = 0.5
_ROUNDING = 1e-3


def reshape(fit: Fit, terms: Sequence[Product]) -> None:
    """Give each term's pieces their best shapes and knots, or drop a piece."""
    for term in terms:
        if term in fit.model.keys and term not in fit.given:
            extensions = extensions_in(term)
            others = [scan(fit, extension, [term])[0] for extension in extensions]
            term = _replace(
                fit, term, others + [extension.parent for extension in extensions], _LEAST_GAIN
            )
            for piece in term.pieces:
                if piece.is_cut and piece in term.pieces:
                    sharper = sharpened(fit, term, term.pieces.index(piece))
                    term = _replace(fit, term, [sharper], -_ROUNDING)  # a tie centres the cut


def _replace(fit: Fit, term: Product, others: Sequence[Product], least: float) -> Product:
    """Put the best of some other terms in a term's place, if it is better by `least`."""
    model = fit.model
    others = [other for other in others if other.pieces and other not in model.keys]
    if not others:
        return term
    thresholds = fit.thresholds()
    best, kept = term, model.remove(term)
    margin = kept.gain - thresholds.of(term, term) + least
    for other in others:
        trial, threshold = fit.trial(other), thresholds.of(other, term)
        if trial.gain - threshold > margin and fit.passes(other, trial, STAY * threshold):
            best, kept, margin = other, trial, trial.gain - threshold + _ROUNDING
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
        return [Product(first.pieces, modifier) for modifier in (None, *fit.modifiers)]
    own, others = extensions_in(first), extensions_in(second)
    shared = [each for each in own if each in others or each.parent == second]
    if not shared:
        return []
    merged, gain = scan(fit, shared[0], [first, second])
    loss = fit.model.joint_loss([first, second])
    return [merged] if 1.1 * gain + fit.thresholds().of(second, second) > loss else []


def _exchange(fit: Fit, pair: Sequence[Product], merged: Product) -> bool:
    """Put a term in the place of two, if it fits as well for the threshold that it saves."""
    if merged in fit.model.keys:
        return False
    thresholds, tried = fit.thresholds(), fit.branch()
    threshold = thresholds.of(merged, pair[0])
    saving = sum(thresholds.of(term, term) for term in pair) - threshold
    for term in pair:
        tried.model.remove(term)
    trial = tried.trial(merged)
    if not tried.passes(merged, trial, threshold):
        return False
    tried.model.add(merged, trial)
    reshape(tried, [merged])
    if tried.model.misfit() > fit.model.misfit() + saving * fit.model.noise:
        return False
    fit.model = tried.model
    return True
