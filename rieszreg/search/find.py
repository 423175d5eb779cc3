"""One search for each treatment and outcome, and the terms that they find between them.

A control is clipped at the range of its middle 98%, widened by that range on each side, since a
product would magnify a typo. The outcome's search weights each arm by its precision, so that a
quiet arm can object to a term that belongs only in a noisy one. No row may hold much of what a term
adds to the others, or its held-out prediction would be extreme. No column is a boosted or kernel
prediction: that has seen the held-out outcomes, and cannot be cross-fitted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rieszreg.limits import MOST_ADDED, ROWS_PER_COLUMN
from rieszreg.search.fit import Fit
from rieszreg.search.indexes import bend_indexes, first_index, tidy
from rieszreg.search.model import MOST_LEVERAGE, Model
from rieszreg.search.space import Space, is_binary
from rieszreg.search.steps import Grower, merge
from rieszreg.search.surfaces import Surface, best_surface
from rieszreg.search.terms import ControlIndex, Form, Modifier, Product

FEWEST_SEARCHED = 100  # rows
_ROUNDS = 24  # of a search, which could otherwise exchange terms without end
_SHORT_ROUNDS = 2  # of a treatment's search, beside a surface
_MANY_FOUND, _SMOOTH_COLUMNS = 6, 700  # terms, and the widest surface that ends their search
_FEW_OUTCOMES = 2  # with more, building on each other's terms would cost their number squared


@dataclass
class Found:
    """A function of the controls, with the part that it plays."""

    product: Product
    in_outcome: bool = False  # whether it predicts an outcome whatever the treatment
    modifiers: list[Modifier] = field(default_factory=list)  # those whose coefficients it changes


def find_terms(
    space: Space,
    outcomes: Sequence[np.ndarray],
    treatments: Sequence[np.ndarray],
    fixed: np.ndarray,
    modifiers: Sequence[Modifier],
    total_rows: int,
) -> tuple[list[Found], Surface | None]:
    """The products of controls that predict an outcome or a treatment, beyond the known columns.
    Each target's strongest come first.

    The outcomes' regressions always hold the `fixed` columns, which are functions of the
    treatments, and their terms may hold one of the `modifiers`. The space is drawn from
    `total_rows`.
    """
    if space.n < FEWEST_SEARCHED or not space.controls:
        return [], None
    fits = [Fit(space, y, False, fixed, modifiers) for y in outcomes if np.ptp(y)]
    count = len(fits)
    fits += [_treatment_fit(space, d) for d in treatments if np.ptp(d)]
    after = len(space.controls)
    straight = [first_index(fit, after + 1 + i, bowed=False) for i, fit in enumerate(fits)]
    found: dict[Product, Found] = {}
    surface = None
    for i, fit in enumerate(fits):
        indexes = [straight[i], first_index(fit, after, bowed=True)]
        if i < count:  # an outcome that bends along a treatment's index is confounded the most
            indexes += straight[count:]
        fit.given, fit.borrows = list(found), i < count and count > _FEW_OUTCOMES
        # A surface is balanced whatever predicts a treatment, whose plainest terms will then do.
        rounds = _ROUNDS if surface is None else _SHORT_ROUNDS
        search = _Search(rounds, total_rows, may_end_early=i < count)
        fit = fits[i] = search.best(fit, [index for index in indexes if index is not None])
        if i == count - 1:
            ready = search.ended.get(fit) if count == 1 else None
            surface = ready or best_surface(fits[:count], total_rows)
        for term in sorted(fit.found, key=lambda term: -fit.model.joint_loss([term])):
            entry = found.setdefault(Product(term.pieces), Found(Product(term.pieces)))
            if term.modifier is not None:
                entry.modifiers.append(term.modifier)
            elif i < count:
                entry.in_outcome = True
    return _steady(space, list(found.values())), surface


def _treatment_fit(space: Space, treatment: np.ndarray) -> Fit:
    """Two values get a logit. A straight line would leave an S, for needless terms to fit."""
    if space.absorb is None and is_binary(treatment):
        return Fit(space, (treatment == treatment.max()) * 1.0, logit=True)
    return Fit(space, treatment)


def _may_trace_a_surface(terms: Sequence[Product]) -> bool:
    """Tell whether they are many, and a fair part have fitted shapes. Products of lines and
    squares show a polynomial, whose other terms a surface would stand in for badly."""
    powers = sum(all(piece.shape <= Form.SQUARE for piece in term.pieces) for term in terms)
    return len(terms) >= _MANY_FOUND and len(terms) - powers >= powers / 2


@dataclass
class _Search:
    """One target's search. When an outcome's terms may trace a surface, it asks once whether one of
    moderate size holds all that is left. More terms would then only follow it hill by hill."""

    rounds: int
    total_rows: int
    may_end_early: bool
    ended: dict[Fit, Surface] = field(default_factory=dict)

    def best(self, fit: Fit, indexes: list[ControlIndex]) -> Fit:
        """A bent index can mimic a product, and many products a bent index. Whichever came first
        would keep the other out, so each has a start of its own, and the shorter account wins."""
        fit.add_known(crossed=False)
        if fit.borrows and fit.given:
            fit.borrow()
        bent = fit.branch()
        fit.add_known()
        start = fit.length()
        self._run(fit)
        if bend_indexes(bent, indexes) and start - bent.length() > (start - fit.length()) / 2:
            self._run(bent)
            return min(fit, bent, key=Fit.length)
        if fit.found and bend_indexes(fit, bent.indexes):
            self._run(fit)
        return fit

    def _run(self, fit: Fit) -> None:
        """Grow until a wide round changes nothing. Rounds that only extend terms are quicker."""
        grower, widely, noise = Grower(fit), True, fit.model.noise
        for turn in range(self.rounds):
            if self.may_end_early and _may_trace_a_surface(fit.found):
                self.may_end_early = False
                surface = best_surface([fit], self.total_rows)
                if surface is not None and surface.wanted <= _SMOOTH_COLUMNS:
                    self.ended[fit] = surface
            if fit in self.ended:
                return
            before = set(fit.terms)
            grower.grow(widely)
            new = [term for term in fit.terms if term not in before]
            if new:
                # Reshaping every term is slow, so most rounds leave the older ones as they are.
                tidy(fit, fit.found if turn % 4 == 3 else new)
            if set(fit.terms) - before:
                widely = False
            elif widely or (not fit.found and fit.model.noise > 0.7 * noise):
                return
            else:
                tidy(fit, fit.found)
                merge(fit)
                widely = True


def _steady(space: Space, found: list[Found]) -> list[Found]:
    """Leave out each column that differs from the earlier ones on only a row or two, and any past
    a limit. Each search checked its own, but beside known columns that a lasso may not keep."""
    model, kept = Model(space, np.arange(space.n, dtype=float), logit=False), []
    for each in found:
        trial = model.trial(space.column(each.product))
        if 0 < (model.weights * trial.left**2).max() <= MOST_LEVERAGE * trial.square:
            model.add(each.product, trial)
            kept.append(each)
    return kept[: min(MOST_ADDED, space.n // ROWS_PER_COLUMN)]
