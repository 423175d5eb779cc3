"""What the controls' values call for, unasked: bends, a penalty, and columns that are powers or
near combinations of others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.matrices import centred, directions, in_batches, lengths
from rieszreg.limits import ROUNDING, STORED_ERROR, TINY
from rieszreg.search.find import FEWEST_SEARCHED
from rieszreg.search.space import FEW_CONTROLS
from rieszreg.solvers.gram import LazyGram, Symmetric
from rieszreg.solvers.lasso import critical_value, post_lasso, rough_coefficients

MOST_BENDS = 20  # for each outcome; more would slow the fit for little gain
STRONGEST_CONFOUNDERS = 3  # for each treatment
_LITTLE_LEFT = 0.2  # as a share of a column's variance
_CORRELATED = 0.65  # a sum of two columns, with little left, is about so correlated with each
_ROUNDS = 4  # of a lasso, whose penalty must fall far to reach a small remainder
_UNDERSMOOTHING = 10
_MOST_EXACT = 2 / 3  # controls for each row, at which a slight penalty can be left out
_PROBE_ROWS = 32  # on which every pair of columns is compared
_LEFTOVER = (0.01, 0.95)  # the least and most of a residual's variance that is taken for signal


def choose_bends(
    controls: np.ndarray, candidates: np.ndarray, treatments: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """Choose positions within `candidates`, which index the centred `controls`, (columns, n).

    A few controls all bend. Of many, or on few rows, those bend whose square is related to a
    residual, and those that best predict a treatment, since a bend in them biases the most.
    """
    if len(candidates) <= FEW_CONTROLS and controls.shape[1] >= FEWEST_SEARCHED:
        return np.arange(len(candidates))
    outcomes, treatments = centred(np.atleast_2d(outcomes)), centred(treatments)
    both = np.concatenate([controls, treatments])
    selection = rough_coefficients(controls, treatments)
    unexplained = outcomes - rough_coefficients(both, outcomes) @ both
    residuals = np.concatenate([unexplained, treatments - selection @ controls])
    spread = lengths(controls)[candidates] / np.sqrt(controls.shape[1])
    batches = in_batches(candidates, controls.shape[1])
    evidence = np.concatenate([_evidence_of_bend(controls[each], residuals) for each in batches])
    chosen = np.argsort(-evidence)[: MOST_BENDS * len(outcomes)]
    chosen = chosen[evidence[chosen] > critical_value(len(candidates))]
    for strength in np.abs(selection[:, candidates]) * spread:
        strongest = np.argsort(-strength)[:STRONGEST_CONFOUNDERS]
        chosen = np.union1d(chosen, strongest[strength[strongest] > 0])
    return np.sort(chosen)


def _evidence_of_bend(linear: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Give the largest robust t-statistic of each centred column's square, over the residuals."""
    n = linear.shape[1]
    linear = linear * (np.sqrt(n) / lengths(linear))[:, None]
    squares = linear * linear
    squares -= 1 + linear * np.vecdot(squares, linear)[:, None] / n
    noise = np.sqrt((squares * squares) @ (residuals * residuals).T)
    return (np.abs(squares @ residuals.T) / np.where(noise > 0, noise, np.inf)).max(axis=1)


def leftover_precision(controls: np.ndarray, treatments: np.ndarray, outcomes: np.ndarray) -> float:
    """Give the ridge penalty, in rows, with which to balance standardized controls. It is small
    where many still matter a little once those that stand out are fitted.

    Arrays are columns by rows. Of several outcomes, the one with the most signal decides.
    """
    n, arms = outcomes.shape[-1], centred(treatments)
    values = centred(np.vstack([controls, outcomes]))
    values -= values @ np.linalg.pinv(arms) @ arms
    controls, outcomes = np.split(directions(values) * np.sqrt(n), [len(controls)])
    gram, usable, share = LazyGram.of(controls), lengths(controls) > 0, _LEFTOVER[0]
    for y in outcomes[outcomes.any(axis=1)] if usable.any() else ():
        # As if on a quarter of the rows, which doubles the threshold: noise must not be selected.
        residuals = y - post_lasso(gram, controls @ y / n, 1.0, n // 4, usable) @ controls
        squares = np.sum((controls @ residuals) ** 2) / max(residuals @ residuals, TINY)
        share = max(share, (squares - usable.sum()) / n)
    count = max(usable.sum(), 1)
    # The penalty that predicts best takes imbalances to cancel, and under confounding they add up.
    # So it is divided, and by more the plainer the signal is.
    evidence = share**2 * n**2 / (2 * count)
    precision = count * (1 / min(share, _LEFTOVER[1]) - 1) / _UNDERSMOOTHING / (1 + evidence)
    return 0.0 if precision < 1 and count < _MOST_EXACT * n else precision


def near_dependences(values: np.ndarray, candidates: np.ndarray) -> dict[int, np.ndarray]:
    """Map each candidate that is nearly a combination of other columns to their positions.

    What is left of this year's earnings, given last year's, may be the confounder. A lasso would
    need large coefficients of opposite signs to reach it, and never selects them.
    `values` holds centred columns by rows, and is scaled in place. `candidates` are positions
    among them.
    """
    width, n = values.shape
    size = lengths(values)
    values *= (np.sqrt(n) / np.where(size > 0, size, np.inf))[:, None]
    gram: Symmetric
    if width < 0.8 * n:
        full = values @ values.T / n
        gram, suspect = full, _shares_left(full) * n / (n - width) < 1.5 * _LITTLE_LEFT
    else:  # on so few rows, every column is a combination of the others
        gram, suspect = LazyGram.of(values), _closest_correlations(values) > _CORRELATED
    found, suspects = {}, candidates[suspect[candidates]]
    for column, moments in zip(suspects, gram[suspects], strict=True):
        slopes = post_lasso(gram, moments, 1.0, n, np.arange(width) != column, _ROUNDS)
        if ROUNDING < 1 - slopes @ moments < _LITTLE_LEFT:
            found[column] = np.flatnonzero(slopes)
    return found


def _shares_left(correlations: np.ndarray) -> np.ndarray:
    """Give the share of each column's variance that the others leave unexplained."""
    # The inverse of a Cholesky factor gives the inverse's diagonal at a quarter of the cost.
    ridged = correlations.T + ROUNDING * np.eye(len(correlations), order="F")
    factor = dpotrf(ridged, lower=1, overwrite_a=1)[0]
    return 1 / lengths(dtrtri(factor, lower=1, overwrite_c=1)[0].T) ** 2


def _closest_correlations(standardized: np.ndarray) -> np.ndarray:
    """Give the size of each column's largest correlation with another, in single precision."""
    rough = standardized.astype(np.float32)
    products = rough @ rough.T
    np.fill_diagonal(products, 0.0)
    return np.abs(products, out=products).max(axis=1) / standardized.shape[1]


def stored_powers(rows: Rows, names: Sequence[str]) -> dict[str, str]:
    """Map each column that is a multiple of another's square, cube or fourth power to that one."""
    names = [n for n in names if not columns.is_labels(rows[n]) and rows[n].dtype.kind in "iuf"]
    if len(names) < 2:
        return {}
    step = max(columns.length(rows) // _PROBE_ROWS, 1)
    probe = np.array([rows[name][::step] for name in names], float)
    # Any two dummies that agree on the probe would look like powers of each other.
    varied = np.flatnonzero(np.count_nonzero(np.diff(np.sort(probe)), axis=1) > 1)
    probe = _shrunk(probe[varied])
    stored, power, bases = directions(probe).astype(np.float32), probe, {}
    for degree in (2, 3, 4):  # the highest wins, so that age⁴ belongs to age rather than to age²
        power = power * probe
        cosines = directions(power).astype(np.float32) @ stored.T
        alike = np.flatnonzero(np.abs(cosines, out=cosines) > 1 - 1e-5)
        for a, b in varied[np.array(np.divmod(alike, len(varied))).T]:
            column, made = _shrunk(rows[names[b]]), _shrunk(rows[names[a]]) ** degree
            left = column - made * (column @ made) / (made @ made)
            if np.abs(left).max() <= STORED_ERROR * np.ptp(column):
                bases[names[b]] = names[a]
    return bases


def _shrunk(values: np.ndarray) -> np.ndarray:
    values = columns.numbers(values)
    return values / np.abs(values).max(axis=-1, keepdims=True)
