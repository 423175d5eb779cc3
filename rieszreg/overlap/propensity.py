"""Rough models of a treatment on the controls. Matrices are columns by rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from rieszreg.crossfit.study import Study
from rieszreg.dictionary.matrices import Matrix, centred, dense, observations
from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.glm import LOGIT, ridge_glm
from rieszreg.solvers.lasso import rough_coefficients

MOST_COLUMNS, ROUGH_ROWS = 200, 3_000  # on which a rough model is selected
_RIDGE = 0.01  # on standardized columns: it only keeps a separated fit finite


def relatedness(
    static: Matrix, targets: np.ndarray, squares: Matrix = None
) -> tuple[np.ndarray, np.ndarray]:
    """Give squared correlations with each column and with its spread, over (targets, columns).

    A caller with many targets can keep the columns' `squares`.
    """
    squares = static * static if squares is None else squares
    standard = centred(targets) / targets.shape[1]
    standard /= np.maximum(targets.std(axis=1, keepdims=True), TINY)
    probes = np.vstack([standard, np.full(targets.shape[1], 1 / targets.shape[1])]).T
    first, second = (static @ probes).T, (squares @ probes).T
    variance = second[-1] - first[-1] ** 2
    variance = np.where(variance > ROUNDING * second[-1], variance, np.inf)
    spread = (second[:-1] - 2 * first[-1] * first[:-1]) / variance
    return first[:-1] ** 2 / variance, spread**2 / 2


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Find the positions of the largest positive values, largest first."""
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]


def some_rows(n: int, most: int) -> np.ndarray:
    """Pick rows in an order that is fixed, but unrelated to that of the data."""
    return np.random.default_rng(0).permutation(n)[:most]


@dataclass(frozen=True)
class Index:
    """An index is intercept + slopes′x, for a few static columns x."""

    columns: np.ndarray
    slopes: np.ndarray
    intercept: float = 0.0

    @classmethod
    def select(cls, static: Matrix, arm: np.ndarray, related: np.ndarray) -> Index:
        """Fit the post-lasso of an arm's dummy, on the columns most `related` to it."""
        candidates = largest(related, MOST_COLUMNS)
        if len(arm) > ROUGH_ROWS:
            # Equal numbers from both sides, so that a rare arm is not lost.
            sides = (np.flatnonzero(arm), np.flatnonzero(~arm))
            rows = np.concatenate([s[some_rows(len(s), ROUGH_ROWS // 2)] for s in sides])
            static, arm = observations(static, np.sort(rows)), arm[np.sort(rows)]
        chosen = dense(static[candidates])
        chosen -= chosen.mean(axis=1, keepdims=True)  # `centred` would copy them again
        (slopes,) = rough_coefficients(chosen, (arm - arm.mean())[None])
        return cls(candidates[slopes != 0], slopes[slopes != 0])

    def __call__(self, static: Matrix) -> np.ndarray:
        return self.intercept + self.slopes @ static[self.columns]

    def logistic(self, static: Matrix, arm: np.ndarray, weights: np.ndarray | None = None) -> Index:
        """Fit the log odds of the arm, on the same columns."""
        values = dense(static[self.columns])
        centre, size = values.mean(axis=1), np.maximum(values.std(axis=1), TINY)
        design = np.vstack([np.ones(len(arm)), (values - centre[:, None]) / size[:, None]])
        mass = np.ones(len(arm)) if weights is None else weights
        t = ridge_glm(LOGIT, design, arm, mass, _RIDGE)
        slopes = t[1:] / size
        return replace(self, slopes=slopes, intercept=float(t[0] - slopes @ centre))


def odds_against(study: Study, arm: np.ndarray) -> np.ndarray:
    """Give each row's odds of being outside an arm, from a post-lasso logit on the pilot."""
    pilot, own = study.pilot, arm[study.pilot_positions]
    (related,), _ = relatedness(pilot.static, own[None].astype(float))
    index = Index.select(pilot.static, own, related).logistic(pilot.static, own, pilot.weights)
    log_odds = study.by_row(lambda block: index(block.static))
    study.release()
    return expit(-log_odds) / np.maximum(expit(log_odds), ROUNDING)
