"""Local estimates with fixed effects, whose residuals mix the rows of a level.

A residual holds a share of every other row in its level. So where the effect differs among those
rows, a local mean of the scores is drawn toward the others' effects, and its noise is understated.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rieszreg.dictionary.matrices import lengths
from rieszreg.exceptions import SizeError
from rieszreg.inference.influence import Estimates
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import FEWEST_VALUES
from rieszreg.limits import FEW_VALUES, MAX_VALUES, ROUNDING, TINY
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.gram import pseudo_inverse


def _check_size(columns: int, n: int) -> None:
    if columns * n > MAX_VALUES:
        raise SizeError(
            f"With fixed effects, {columns:,} groups or knots on {n:,} rows are past the limit of "
            f"{MAX_VALUES:,} for their product. Use fewer groups, or fit each on its own rows."
        )


def indicators(codes: np.ndarray) -> np.ndarray:
    count = int(codes.max()) + 1
    _check_size(count, len(codes))
    return 1.0 * (codes == np.arange(count)[:, None])


def hats(values: np.ndarray, rows: np.ndarray, n: int) -> np.ndarray:
    """Give linear splines at the quantiles of some rows' values, and zero on the other rows."""
    count = int(np.clip(len(rows) ** (1 / 3), FEWEST_VALUES, FEW_VALUES))
    knots = np.unique(values)
    if len(knots) > FEW_VALUES:
        knots = np.unique(np.quantile(values, np.linspace(0, 1, count), method="nearest"))
    _check_size(len(knots), n)
    basis = np.zeros((len(knots), n))
    basis[:, rows] = [np.interp(values, knots, unit) for unit in np.eye(len(knots))]
    return basis


@dataclass(frozen=True)
class Unmixed:
    """A score that has been given what it missed of an effect h, which was fitted on a basis."""

    score: Score
    missed: Score  # for each column of the basis, which stands in for a repeat
    inverse: np.ndarray  # times `moments`, it is the rows' influence on the slopes of h
    moments: np.ndarray

    def with_noise(self, estimates: Estimates, moved: Estimates) -> Estimates:
        """Add the noise of h to estimates from `score`, given the same estimates from `missed`."""
        noise = moved.by_repeat.T @ self.inverse, self.moments
        return replace(estimates, parts=[*estimates.parts, noise])


@dataclass(frozen=True)
class Mixing:
    """Were the effect larger by h on a row, its outcome would be larger by h × `change`.

    Its score should then gain h × `response`. What it does gain is its `weight` times the residual
    of h × `change` from the fixed effects. Arrays are over the rows.
    """

    effects: FixedEffects
    variance: Variance
    change: np.ndarray
    response: np.ndarray
    weight: np.ndarray
    residuals: np.ndarray  # over (repeats, rows)
    tilt: np.ndarray | None
    # What the scores gain from changes of the outcome, if not that.
    gain: Callable[[np.ndarray], np.ndarray] | None = None

    def estimates(
        self, score: Score, basis: np.ndarray, estimate: Callable[[Score], Estimates]
    ) -> Estimates:
        """Apply `estimate`, which must be linear in the numerator, to the unmixed score."""
        unmixed = self.unmixed(score, basis)
        return unmixed.with_noise(estimate(unmixed.score), estimate(unmixed.missed))

    def unmixed(self, score: Score, basis: np.ndarray) -> Unmixed:
        """Fit h to the residuals on a basis over (columns, rows), and give the scores what they
        miss of it."""
        if self.tilt is not None:
            basis = np.vstack([basis, basis * self.tilt])
        # The regression has taken out what depends on the basis alone.
        trend = pseudo_inverse(basis @ basis.T) @ (basis @ self.change) @ basis
        change = self.change - trend
        changes = self.effects.within(basis * change)
        instruments = self.variance.weighted(self.effects.within(basis * self.weight))
        sizes = np.outer(lengths(changes), lengths(instruments)).clip(TINY)
        inverse = np.linalg.pinv(instruments @ changes.T / sizes.T, ROUNDING) / sizes
        slopes = self.residuals @ instruments.T @ inverse.T
        instruments *= averaged(self.residuals) - averaged(slopes) @ changes
        gained = changes * self.weight if self.gain is None else self.gain(basis * change)
        missed = basis * self.response - gained
        del changes, gained
        if self.tilt is not None:
            missed *= self.tilt
        whole = replace(score, numerator=score.numerator + slopes @ missed)
        below = None if score.denominator is None else score.masses[None]
        lacking = Score(missed, below, instrumented=score.instrumented)
        return Unmixed(whole, lacking, inverse, instruments)
