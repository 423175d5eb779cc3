"""One search for each treatment and outcome, and the terms that they find between them.

A control is clipped at the range of its middle 98%, widened by that range on each side, since a
product would magnify a typo. The outcome's search weights each arm by its precision, so that a
quiet arm can object to a term that belongs only in a noisy one. No row may hold much of what a term
adds to the others, or its held-out prediction would be extreme. No column is a boosted or kernel
prediction: that has seen the held-out outcomes, and cannot be cross-fitted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rieszreg.limits import ROWS_PER_COLUMN
from rieszreg.search.fit import Fit
from rieszreg.search.growing import Grower
from rieszreg.search.indexes import first_index, turn_indexes
from rieszreg.search.model import MOST_LEVERAGE, Model
from rieszreg.search.reshaping import merge, reshape
from rieszreg.search.space import FEWEST_ROWS, Space, is_binary
from rieszreg.search.surfaces import Surface, best_surface
from rieszreg.search.terms import ControlIndex, Modifier, Product

FEWEST_SEARCHED = 100
_MOST_FOUND = 200
_ROUNDS, _SHORT_ROUNDS = 24, 2
_MANY_FOUND = 6
_SMOOTH_COLUMNS = 700
_FEW_OUTCOMES = 2  # with more, building on each other's terms would cost their number squared
_INDEX_ROUNDS = 3


@dataclass
class Found:
    """A function of the controls, with the part that it plays."""

    product: Product
    in_outcome: bool = False  # whether it predicts an outcome whatever the treatment
    modifiers: list[Modifier] = field(default_factory=list)  # those whose coefficients it changes


@dataclass
class _Shortcut:
    """It asks once, when an outcome's terms have grown many, whether a surface of moderate size
    holds all that is left. More terms would then only trace it hill by hill."""

    total_rows: int
    pending: bool
    fit: Fit | None = None  # the one that it ended
    surface: Surface | None = None

    def ends(self, fit: Fit) -> bool:
        if self.pending and len(fit.found) >= _MANY_FOUND:
            self.pending, surface = False, best_surface([fit], self.total_rows)
            if surface is not None and surface.wanted <= _SMOOTH_COLUMNS:
                self.fit, self.surface = fit, surface
        return self.fit is fit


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
        shortcut = _Shortcut(total_rows, pending=i < count)
        # A surface is balanced whatever predicts a treatment, whose plainest terms will then do.
        run = partial(_run, shortcut, _ROUNDS if surface is None else _SHORT_ROUNDS)
        fit = _search(fit, [index for index in indexes if index is not None], run)
        fits[i], ready = fit, shortcut.surface if count == 1 and shortcut.fit is fit else None
        if i == count - 1:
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
    nothing = np.empty((0, space.n))
    if space.absorb is None and is_binary(treatment):
        return Fit(space, (treatment == treatment.max()) * 1.0, True, nothing, [])
    return Fit(space, treatment, False, nothing, [])


def _search(fit: Fit, indexes: list[ControlIndex], run: Callable[[Fit], None]) -> Fit:
    """A bent index can mimic a product, and many products a bent index. Whichever came first
    would keep the other out, so each has a start of its own, and the shorter account wins."""
    fit.add_known(crossed=False)
    fit.borrow()
    bent = fit.branch()
    fit.add_known()
    start = fit.length()
    run(fit)
    if _bend(bent, indexes) and start - bent.length() > (start - fit.length()) / 2:
        run(bent)
        return min(fit, bent, key=Fit.length)
    if fit.found and _bend(fit, bent.indexes):
        run(fit)
    return fit


def _bend(fit: Fit, indexes: list[ControlIndex]) -> bool:
    """Add shapes in these indexes, and tell whether any stayed."""
    fit.indexes = list(indexes)
    for _ in range(_INDEX_ROUNDS):
        before = fit.terms
        Grower(fit).bend_indexes()
        new = [term for term in fit.terms if term not in before]
        if not new:
            break
        _tidy(fit, new)
    return any(piece.variable in fit.indexes for term in fit.found for piece in term.pieces)


def _run(shortcut: _Shortcut, rounds: int, fit: Fit) -> None:
    """Grow until a wide round changes nothing. Rounds that only extend terms are quicker."""
    grower, widely, noise = Grower(fit), True, fit.model.noise
    for turn in range(rounds):
        if shortcut.ends(fit):
            return
        before = set(fit.terms)
        grower.grow(widely)
        new = [term for term in fit.terms if term not in before]
        if new:
            # Reshaping every term is slow, so most rounds leave the older ones as they are.
            _tidy(fit, fit.found if turn % 4 == 3 else new)
        if set(fit.terms) - before:
            widely = False
        elif widely or (not fit.found and fit.model.noise > 0.7 * noise):
            return
        else:
            _tidy(fit, fit.found)
            merge(fit)
            widely = True


def _tidy(fit: Fit, terms: list[Product]) -> None:
    fit.model.refit()
    fit.prune()
    reshape(fit, [term for term in terms if not term.is_plain])
    turn_indexes(fit, terms)
    fit.add_known()
    fit.prune()


def _steady(space: Space, found: list[Found]) -> list[Found]:
    """Leave out each column that differs from the earlier ones on only a row or two, and any past
    a limit. Each search checked its own, but beside known columns that a lasso may not keep."""
    model = Model(space, np.arange(space.n, dtype=float), logit=False)

    def joins(column: np.ndarray) -> bool:
        trial = model.trial(column)
        leverage = (model.weights * trial.left**2).max()
        if not 0 < leverage <= MOST_LEVERAGE * trial.square:
            return False
        model.add(len(model.keys), trial)
        return True

    found = [each for each in found if joins(space.column(each.product))]
    return found[: min(_MOST_FOUND, space.n // ROWS_PER_COLUMN)]


def is_spread(values: np.ndarray) -> bool:
    """Whether a column varies on enough of these rows to have a coefficient of its own there."""
    if len(values) < 2 * FEWEST_ROWS:
        return False
    squares = (values - np.median(values)) ** 2
    return bool(squares.sum() > FEWEST_ROWS / 2 * squares.max())
