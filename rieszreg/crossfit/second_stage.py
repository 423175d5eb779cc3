"""The held-out representer at every point where its functional looks, which gives m(W, α̂).

Balancing weights overstate ν² = Eα², so α̂ is here a cross-fitted lasso. The mean of 2m(W, α̂) −
α̂² falls short of ν² by the squared error of α̂, which makes bounds too tight. A second Riesz
regression within each arm, on α̂ and the odds against that arm, restores the tail that a linear α̂
misses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.passes import Learners
from rieszreg.data.columns import level_codes
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Changes
from rieszreg.learners.selectors import Lasso
from rieszreg.limits import ROUNDING

_REACH = 6.0  # standard deviations of α̂, past which the second stage stops bending

Transform = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of α̂ and the arm


class Points(NamedTuple):
    coefficient: Any
    values: np.ndarray
    arm: np.ndarray


def arm_codes(representer: CrossFit, changes: Changes) -> np.ndarray:
    """Number each changed row's combination of the arms that the functional moves."""
    study = representer.study
    code = np.zeros(study.sample.n, np.int32)
    for factor in study.dictionary.arms:
        name, levels = factor.label, factor.levels
        if name in representer.functional.moves and levels is not None:
            own = level_codes(changes[name], levels) if name in changes else study.arm_codes[name]
            code = code * len(levels) + own
    return code


def cross_fitted(representer: CrossFit, splits: list[Split]) -> CrossFit:
    """Give a representer that is held out, from which to estimate E[α²].

    Balancing weights are larger than α by what it takes to undo the sample's chance imbalances.
    """
    if representer.splits[0].count > 1 or splits[0].count == 1:
        return representer
    if representer.held_out is None:
        nuisance = representer.nuisance
        fits = cross_fit([representer.study], {nuisance: []}, Learners(Lasso(), Lasso()), splits)
        representer.held_out = fits[nuisance]
    return representer.held_out


class SecondStage:
    """It applies the functional to functions of α̂, which is averaged over repeats."""

    def __init__(self, representer: CrossFit) -> None:
        study, functional = representer.study, representer.functional
        at_pieces = representer.at_pieces(functional).mean(axis=0)
        study.release()
        rows = study.sample.gather(functional.columns)
        self.pieces = [
            Points(piece.coefficient, values, arm_codes(representer, piece.changes))
            for piece, values in zip(functional.pieces(rows), at_pieces, strict=True)
        ]
        others = study.other_samples.get(functional, [])
        self.outside: list[Points] = []  # each row takes their mean `outside_weight` times
        for other, values in zip(others, representer.on_other_samples(functional), strict=True):
            arm = np.full(other.sample.n, arm_codes(representer, other.changes)[0])
            self.outside.append(Points(other.sign * other.shares, values.mean(axis=(0, 1)), arm))
        own = study.weight_of(functional)
        self.observed = Points(1.0, representer.values.mean(axis=0), arm_codes(representer, {}))
        self.outside_weight, self.weights = 1.0 if own is None else own, study.weights

    def functional(self, f: Transform) -> np.ndarray:
        """Give m(W, f) on each row."""
        total = np.zeros_like(f(self.observed.values, self.observed.arm))
        for coefficient, values, arm in self.pieces:
            total += coefficient * f(values, arm)
        for share, values, arm in self.outside:
            total += (f(values, arm) @ share)[..., None] * self.outside_weight
        return total

    def clipped(self, values: np.ndarray, arm: np.ndarray) -> np.ndarray:
        """Give α̂ as the estimate uses it, within its range on the data."""
        return values.clip(self.observed.values.min(), self.observed.values.max())

    def second_moments(self, f: Transform) -> np.ndarray:
        """Give 2m(W, f) − f², whose mean is E[α²] less the squared error of f."""
        return 2 * self.functional(f) - f(self.observed.values, self.observed.arm) ** 2

    def refined(self, odds_against: Callable[[np.ndarray], np.ndarray]) -> Transform:
        """Fit a Riesz regression within each arm, on α̂ and the odds against that arm.

        An inverse propensity is one plus those odds, and a lasso cuts its tail short. Without arms,
        the square of α̂ takes their place. This stage has three coefficients an arm, and is not
        cross-fitted: that lets one held-out row decide it.
        """
        stages, codes = [], np.unique(self.observed.arm)
        for code in codes:
            members = self.observed.arm == code
            has_odds = len(codes) > 1 and not self.outside
            basis = self._basis(code, odds_against(members) if has_odds else None)
            design = basis(self.observed.values, self.observed.arm)
            gram = (design * self.weights) @ design.T
            moments = self.functional(basis) @ self.weights
            stages.append((np.linalg.lstsq(gram, moments, rcond=ROUNDING)[0], basis))
        return lambda values, arm: np.sum([t @ basis(values, arm) for t, basis in stages], axis=0)

    def _basis(self, code: int, odds: np.ndarray | None) -> Transform:
        seen = self.observed.values[self.observed.arm == code]
        asked = np.concatenate([seen, *(p.values[p.arm == code] for p in self.pieces)])
        centre = asked.mean()
        size = max(asked.std(), 1e-3 * abs(centre)) or 1.0
        low = min((seen.min() - centre) / size, -_REACH)
        high = max((seen.max() - centre) / size, _REACH)
        if odds is not None:  # beyond the arm's own rows, nothing shows how high the odds go
            odds = odds.clip(max=odds[self.observed.arm == code].max())

        def basis(values: np.ndarray, arm: np.ndarray) -> np.ndarray:
            u = (values - centre) / size
            tail = u.clip(-_REACH, _REACH) ** 2 if odds is None else odds
            columns = [np.ones(len(u)), u.clip(low, high), tail]
            return np.array(columns) * (arm == code)

        return basis
