"""One cell as a fitted estimand like any other, which diagnostics and bounds ask for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.estimand.contract import Estimand, Fitted
from rieszreg.functionals.staggered.comparisons import CellFit, Comparisons
from rieszreg.learners.folds import Split
from rieszreg.learners.linear import LinearFunction
from rieszreg.limits import ROUNDING


def _dictionary(comparisons: Comparisons) -> Dictionary:
    """Give every arm its own coefficients on the chosen columns."""
    whole, chosen = comparisons.study.dictionary, comparisons.chosen
    pairs = np.array(
        [(moving, static) for moving in range(whole.moving.width) for static in chosen]
    )
    return replace(whole, pairs=pairs, free=np.tile(~comparisons.penalized, whole.moving.width))


def _coefficients(comparisons: Comparisons, by_arm: list[np.ndarray]) -> np.ndarray:
    """Turn each arm's coefficients, over (folds, columns), into those on the dictionary."""
    patterns = comparisons.study.dictionary.patterns
    assert patterns is not None
    grid = np.einsum("am,akc->kmc", np.linalg.pinv(patterns), by_arm) / comparisons.scales
    grid[np.abs(grid) <= ROUNDING * np.abs(grid).max()] = 0
    return grid.reshape(len(grid), -1)


def member(comparisons: Comparisons, fit: CellFit, estimand: Estimand) -> Fitted:
    """Gather a cell's arms into one study, with a cross-fit for each of its two nuisances."""
    whole, (functional,) = comparisons.study, estimand.nuisances.functionals
    (arm,) = functional.moves
    parts = [*(each.part for each in fit.arms), fit.treated]
    order = np.argsort(np.concatenate([part.rows for part in parts]))

    def joined(arms: list[np.ndarray], treated: np.ndarray) -> np.ndarray:
        return np.concatenate([*arms, treated], axis=-1)[..., order]

    rows = joined([each.part.rows for each in fit.arms], fit.treated.rows)
    codes = np.repeat(np.arange(len(parts)), [len(part.rows) for part in parts])[order]
    own = {
        arm: pd.Categorical.from_codes(codes, list(comparisons.timing.arms)),
        estimand.outcome.column: joined([each.outcome for each in fit.arms], fit.outcome),
    }
    study = replace(whole, dictionary=_dictionary(comparisons)).on(rows, own)

    # Nothing is learned from the treated, whose fit is the untreated one plus the mean effect.
    effect = np.average(fit.effects, axis=1, weights=whole.weights[fit.treated.rows])
    untreated = fit.outcome - fit.effects
    values = joined([each.held_out for each in fit.arms], untreated + effect[:, None])
    applied = joined([np.zeros_like(each.held_out) for each in fit.arms], -untreated)
    functions = fit.arms[0].fitted
    if isinstance(functions, np.ndarray):
        treated = -np.sum([each.part.sign * each.fitted for each in fit.arms], axis=0)
        treated[:, 0] += effect.mean()
        every = _coefficients(comparisons, [*(each.fitted for each in fit.arms), treated])
        functions = [LinearFunction(each) for each in np.split(every, comparisons.starts[1:-1])]
    splits = [Split(split.fold[rows], split.train) for split in comparisons.splits]
    regression = CrossFit(
        study, estimand.nuisances["regression"], splits, functions, values, {functional: applied}
    )

    alpha = joined([each.part.sign * each.alpha for each in fit.arms], np.zeros(len(fit.outcome)))
    rhos = [each.part.sign * each.rho[None] for each in fit.arms]
    function = LinearFunction(_coefficients(comparisons, [*rhos, np.zeros_like(rhos[0])]))
    nuisance = estimand.nuisances["representer"]
    representer = CrossFit(study, nuisance, [Split.none(len(rows))], [function], alpha[None])
    return Fitted(estimand, study, {"regression": regression, "representer": representer})
