"""Instruments net of the controls at once, by least squares from one Gram matrix."""

from __future__ import annotations

from functools import partial

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.dictionary.matrices import dense, times
from rieszreg.learners.blocks import Block
from rieszreg.limits import ROUNDING, ROWS_PER_COLUMN
from rieszreg.solvers.effects import dummies
from rieszreg.solvers.gram import pseudo_inverse
from rieszreg.solvers.lasso import post_lasso


def _sums(block: Block, passed: np.ndarray) -> np.ndarray:
    """Give Σ w·b·(b, values), where a row passes its weight and then its values."""
    weighted = times(block.static, passed[:, 0])
    return np.hstack([dense(weighted @ block.static.T), weighted @ passed[:, 1:]])


def _level_totals(count: int, block: Block, passed: np.ndarray) -> np.ndarray:
    """Give Σ w·b over (levels, columns), where a row passes its weight and then its levels."""
    return dense(dummies(passed[:, 1:].astype(np.int32), passed[:, 0], count) @ block.static.T)


def _fitted(slopes: np.ndarray, block: Block) -> np.ndarray:
    return slopes @ block.static


def net_of_controls(
    study: Study, rows: np.ndarray, weights: np.ndarray, values: np.ndarray, instruments: int
) -> tuple[np.ndarray, int]:
    """Regress some columns on the controls and fixed effects, in some rows.

    `values` is over (columns, those rows). It holds this many instruments, and then any treatment.
    Give the residuals, and the number of coefficients that each column took.
    """
    dictionary, sample, n = study.dictionary, study.sample.subset(rows), len(rows)
    effects = study.effects and study.effects.on(rows).reweighted(weights)
    values = effects.within(values) if effects else values
    sums = study.total(_sums, np.vstack([weights, values]).T, sample)
    gram, moments = np.hsplit(sums / weights.sum(), [len(sums)])
    sizes = gram.diagonal().copy()
    if effects:
        passed = np.column_stack([weights, effects.levels])
        totals = study.total(partial(_level_totals, effects.count), passed, sample)
        removed = totals.T @ effects.solve(totals, sizes * weights.sum()) / weights.sum()
        gram = gram - (removed + removed.T) / 2
        np.fill_diagonal(gram, gram.diagonal().clip(0))  # rounding, where they span a column
    usable = gram.diagonal() > ROUNDING * sizes

    # Take out all the listed controls if they are few, and what a lasso adds. Learned terms were
    # fitted to the outcome and the treatment, and would bring their noise. So they count only
    # where they predict an instrument.
    listed = usable.copy()
    listed[dictionary.static.learned_positions()] = False
    used = listed.copy()
    if ROWS_PER_COLUMN * used.sum() > n:
        used = np.arange(len(gram)) == 0
        used[dictionary.pairs[dictionary.free, 1]] = True
    squares = np.einsum("kn,kn,n->k", values, values, weights) / weights.sum()
    for k in np.flatnonzero(squares):
        among = usable if k < instruments else listed
        if (among & ~used).any():
            used |= post_lasso(gram, moments[:, k], squares[k], n, among) != 0
    used &= usable

    gram = gram[np.ix_(used, used)]
    inverse, slopes = pseudo_inverse(gram), np.zeros(moments.T.shape)
    slopes[:, used] = moments[used].T @ inverse
    fitted = study.by_row(partial(_fitted, slopes), sample=sample)
    fitted = effects.within(fitted) if effects else fitted
    return np.subtract(values, fitted, out=fitted), round(float(np.vdot(inverse, gram)))
