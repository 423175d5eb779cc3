"""Ridge on a Gram matrix, and lava: ridge plus a lasso (Chernozhukov, Hansen and Liao, 2017)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs

from rieszreg.solvers.gram import Floats, Indices, Symmetric
from rieszreg.solvers.lasso import LassoProgram

_JITTERS = (1e-10, 1e-8, 1e-6, 1e-4)  # as shares of G's diagonal, for collinear columns
_BATCH = 100  # the working set grows by at most this many columns more than it holds


class RidgeProgram:
    """Minimize t′Gt − 2M′t + Σ penalties_j t_j², for any M, with t zero outside some columns.

    `block` is G on those `columns`. An infinite penalty excludes a column.
    """

    def __init__(self, block: Floats, columns: Indices, penalties: Floats) -> None:
        diagonal = block.diagonal()
        unused = (penalties[columns] == np.inf) | (diagonal <= 0)
        self._columns, self._used = columns, ~unused
        for jitter in _JITTERS:
            own = block.copy()
            own[unused], own[:, unused] = 0.0, 0.0
            np.fill_diagonal(own, np.where(unused, 1, (1 + jitter) * diagonal + penalties[columns]))
            self._factor, failed = dpotrf(own.T, lower=1, clean=0, overwrite_a=1)
            if not failed:
                return
        raise np.linalg.LinAlgError("The Gram matrix is not positive semi-definite.")

    def solve(self, M: Floats) -> Floats:
        t = np.zeros(len(M))
        if len(self._columns):
            t[self._columns] = dpotrs(self._factor, M[self._columns] * self._used, lower=1)[0]
        return t

    def with_lasso(
        self,
        G: Symmetric,
        times: Callable[[Floats], Floats],
        M: Floats,
        bounds: Floats,
        slack: Floats,
    ) -> Floats:
        """Add to t a sparse part s, at the cost 2 Σ bounds_j |s_j| + Σ slack_j s_j².

        That holds each |M − Gt|_j to its bound, or as near to it as the slack makes worthwhile.
        `times` gives Gt, so that only the rows of G for the sparse part are read.
        """
        t = self.solve(M)
        gaps = first_gaps = M - times(t)
        working = np.empty(0, np.intp)
        while True:
            over = np.setdiff1d(np.flatnonzero(np.abs(gaps) > bounds), working)
            if not len(over):
                return t
            worst = np.argsort(bounds[over] / np.abs(gaps[over]))[: _BATCH + len(working)]
            working = np.append(working, over[worst])
            rows = G[working]
            left = rows[:, working] + np.diag(slack[working])
            if len(self._columns):
                explained = dtrtrs(self._factor, (rows[:, self._columns] * self._used).T, lower=1)[
                    0
                ]
                left -= explained.T @ explained
            sparse = LassoProgram(left, first_gaps[working]).solve(bounds[working])
            t = self.solve(M - sparse @ rows)
            t[working] += sparse
            gaps = M - times(t)
