"""Ridge on a Gram matrix, and lava: ridge plus a lasso (Chernozhukov, Hansen and Liao, 2017)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from rieszreg.solvers.gram import FEW_COLUMNS, Floats, Indices, LazyGram, Symmetric
from rieszreg.solvers.lasso import LassoProgram

_JITTERS = (1e-10, 1e-8, 1e-6, 1e-4)  # as shares of G's diagonal, for collinear columns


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
        """Give t for one M, or for each row of several."""
        t = np.zeros(M.shape)
        if len(self._columns):
            right = M[..., self._columns] * self._used
            t[..., self._columns] = dpotrs(self._factor, right.T, lower=1)[0].T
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

        def net_of_ridge(rows: Indices) -> Floats:
            left = G[rows] - times(self.solve(G[rows]))
            left[np.arange(len(rows)), rows] += slack[rows]
            return left

        t = self.solve(M)
        gaps = M - times(t)
        over = np.flatnonzero(np.abs(gaps) > bounds)
        if not len(over):
            return t
        # The ridge part is linear in s, which leaves a plain lasso. Its diagonal is only a scale.
        net = LazyGram(G.diagonal() + slack, net_of_ridge)
        net.form(over[np.argsort(bounds[over] / np.abs(gaps[over]))[:FEW_COLUMNS]])
        sparse = LassoProgram(net, gaps).solve(bounds)
        used = np.flatnonzero(sparse)
        return sparse + self.solve(M - sparse[used] @ G[used])
