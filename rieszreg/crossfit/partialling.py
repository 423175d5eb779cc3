"""Instruments net of the controls at once, by least squares from one Gram matrix."""

from __future__ import annotations

from functools import partial, reduce
from operator import iadd

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import Blocks, Study
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense, times
from rieszreg.limits import ROUNDING, ROWS_PER_COLUMN
from rieszreg.solvers.effects import FixedEffects, dummies
from rieszreg.solvers.gram import pseudo_inverse
from rieszreg.solvers.screening import post_lasso


def _sums(blocks: Blocks) -> np.ndarray:
    """Give Σ w·b·(b, values), where a row passes its weight and then its values."""
    total = np.zeros(())
    for block, passed in blocks:
        weighted = times(block.static, passed[:, 0])
        total = total + np.hstack([dense(weighted @ block.static.T), weighted @ passed[:, 1:]])
    return total


def _level_totals(count: int, blocks: Blocks) -> np.ndarray:
    """Give Σ w·b over (levels, columns), where a row passes its weight and then its levels."""
    total = np.zeros(())
    for block, passed in blocks:
        members = dummies(passed[:, 1:].astype(np.int32), passed[:, 0], count)
        total = total + dense(members @ block.static.T)
    return total


def _fitted(slopes: np.ndarray, blocks: Blocks) -> np.ndarray:
    return np.hstack([slopes @ block.static for block, _ in blocks])


def _chosen(
    dictionary: Dictionary,
    gram: np.ndarray,
    moments: np.ndarray,
    squares: np.ndarray,
    usable: np.ndarray,
    n: int,
    instruments: int,
) -> np.ndarray:
    """Mark the controls to take out: all the listed ones if they are few, and what a lasso adds.

    Learned terms were fitted to the outcome and the treatment, and would bring their noise. So
    they count only where they predict an instrument.
    """
    static, listed = dictionary.static, usable.copy()
    listed[static.learned_positions()] = False
    used = listed.copy()
    if ROWS_PER_COLUMN * used.sum() > n:
        used = np.arange(len(gram)) == 0
        used[dictionary.pairs[dictionary.free, 1]] = True
    for k in np.flatnonzero(squares):
        among = usable if k < instruments else listed
        if (among & ~used).any():
            used |= post_lasso(gram, moments[:, k], squares[k], n, among) != 0
    return used & usable


def net_of_controls(
    study: Study, rows: np.ndarray, weights: np.ndarray, values: np.ndarray, instruments: int
) -> tuple[np.ndarray, int]:
    """Regress some columns on the controls and fixed effects, in some rows.

    `values` is over (columns, those rows). It holds this many instruments, and then any treatment.
    Give the residuals, and the number of coefficients that each column took.
    """
    sample, n = study.sample.subset(rows), len(rows)
    effects = None
    if study.effects is not None:
        codes = [pd.factorize(factor[rows])[0] for factor in study.effects.codes]
        effects = FixedEffects(codes, weights)
        values = effects.within(values)
    sums = reduce(iadd, study.map_other(sample, _sums, np.vstack([weights, values]).T))
    gram, moments = np.hsplit(sums / weights.sum(), [len(sums)])
    sizes = gram.diagonal().copy()
    if effects is not None:
        passed = np.column_stack([weights, effects.levels])
        totals = reduce(
            iadd, study.map_other(sample, partial(_level_totals, effects.count), passed)
        )
        removed = totals.T @ effects.solve(totals) / weights.sum()
        gram = gram - (removed + removed.T) / 2
        np.fill_diagonal(gram, gram.diagonal().clip(0))  # rounding, where they span a column
    squares = np.einsum("kn,kn,n->k", values, values, weights) / weights.sum()
    usable = gram.diagonal() > ROUNDING * sizes
    used = _chosen(study.dictionary, gram, moments, squares, usable, n, instruments)
    gram = gram[np.ix_(used, used)]
    inverse, slopes = pseudo_inverse(gram, ROUNDING), np.zeros(moments.T.shape)
    slopes[:, used] = moments[used].T @ inverse
    residuals = np.hstack(
        list(study.map_other(sample, partial(_fitted, slopes), np.zeros(n, bool)))
    )
    if effects is not None:
        residuals = effects.within(residuals)
    np.subtract(values, residuals, out=residuals)
    return residuals, round(float(np.vdot(inverse, gram)))
