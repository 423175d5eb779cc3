"""The out-of-fold representer at every point where its functional looks, which gives m(W, α̂)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.evaluation import values_by_fold
from rieszreg.crossfit.study import SHARE
from rieszreg.data.columns import level_codes
from rieszreg.progress import Progress
from rieszreg.scores import Fitted, averaged

_REACH = 6.0  # standard deviations of α̂, past which the second stage stops bending

Transform = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of α̂ and the arm


class Points(NamedTuple):
    coefficient: Any
    values: np.ndarray
    arm: np.ndarray


def _arm_codes(fitted: Fitted, changes: Any) -> np.ndarray:
    study = fitted.study
    code = np.zeros(study.sample.n, np.int32)
    for factor in study.task.dictionary.arms:
        name, levels = factor.label, factor.levels
        if name in fitted.effect.moves and levels is not None:
            own = level_codes(changes[name], levels) if name in changes else study.arm_codes[name]
            code = code * len(levels) + own
    return code


@dataclass(frozen=True)
class Representer:
    """α̂, averaged over repeats."""

    observed: Points
    pieces: list[Points]
    outside: list[Points]  # other samples, whose mean each row takes `outside_weight` times
    outside_weight: np.ndarray | float
    weights: np.ndarray

    @classmethod
    def of(cls, fitted: Fitted) -> Representer:
        """Runs the scoring pass again, since a fit keeps α̂ only at the observed rows."""
        study, effect, e = fitted.study, fitted.effect, fitted.index
        at_pieces = sum(
            study.evaluate(r.split, {e: r.coefficients[e]}, {e: {e: True}}, Progress())[
                e, "pieces", e
            ]
            for r in fitted.repeats
        )
        study.release()
        rows = study.sample.gather([*effect.moves, *effect.reads] or study.task.outcomes)
        pieces = [
            Points(
                piece.coefficient, total / len(fitted.repeats), _arm_codes(fitted, piece.changes)
            )
            for piece, total in zip(effect.pieces(rows), np.asarray(at_pieces), strict=True)
        ]
        dictionary, outside = study.task.dictionary, []
        mean = np.mean([r.coefficients[e] for r in fitted.repeats], axis=(0, 1))[None]
        for other in study.outside.get(e, []):
            parts = other.sample.map(partial(values_by_fold, dictionary, mean), dictionary.reads)
            (values,) = np.hstack(list(parts))
            share = other.sign * other.sample.column(SHARE)
            outside.append(Points(share, values, np.zeros(len(values), np.int32)))
        own, name = study.effect_weight(e), study.task.weight
        weights = np.ones(study.sample.n) if name is None else study.sample.column(name)
        observed = Points(1.0, averaged(fitted.riesz()), _arm_codes(fitted, {}))
        return cls(observed, pieces, outside, 1.0 if own is None else own, weights)

    def functional(self, f: Transform) -> np.ndarray:
        """m(W, f) on each row."""
        total = np.zeros_like(f(*self.observed[1:]))
        for coefficient, values, arm in self.pieces:
            total += coefficient * f(values, arm)
        for share, values, arm in self.outside:
            total += (f(values, arm) @ share)[..., None] * self.outside_weight
        return total

    def clipped(self, values: np.ndarray, arm: np.ndarray) -> np.ndarray:
        """α̂ as the estimate uses it, within its range on the data."""
        return values.clip(self.observed.values.min(), self.observed.values.max())

    def second_moments(self, f: Transform) -> np.ndarray:
        """2m(W, f) − f², whose mean is E[α²] less the squared error of f."""
        return 2 * self.functional(f) - f(*self.observed[1:]) ** 2

    def refined(self) -> Transform:
        """A Riesz regression on a quadratic in α̂, within each arm.

        An inverse propensity is convex, and a lasso cuts its tail short. This stage has three
        coefficients an arm, and is not cross-fitted: that lets one held-out row decide it.
        """
        stages = []
        for code in np.unique(self.observed.arm):
            basis = self._quadratic(code)
            design = basis(*self.observed[1:])
            gram, moments = (
                (design * self.weights) @ design.T,
                self.functional(basis) @ self.weights,
            )
            stages.append((np.linalg.lstsq(gram, moments, rcond=1e-10)[0], basis))
        return lambda values, arm: np.sum([t @ basis(values, arm) for t, basis in stages], axis=0)

    def _quadratic(self, code: int) -> Transform:
        seen = self.observed.values[self.observed.arm == code]
        asked = np.concatenate([seen, *(p.values[p.arm == code] for p in self.pieces)])
        centre = asked.mean()
        size = max(asked.std(), 1e-3 * abs(centre)) or 1.0
        low = min((seen.min() - centre) / size, -_REACH)
        high = max((seen.max() - centre) / size, _REACH)

        def basis(values: np.ndarray, arm: np.ndarray) -> np.ndarray:
            u = (values - centre) / size
            columns = [np.ones(len(u)), u.clip(low, high), u.clip(-_REACH, _REACH) ** 2]
            return np.array(columns) * (arm == code)

        return basis
