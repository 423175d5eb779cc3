"""The Dantzig selector on a Gram matrix, by linear programs on a growing working set.

Few constraints bind and few coefficients are nonzero, so HiGHS sees only the rows that have been
violated and the columns that have promised a saving. A column enters with a sign, as a
non-negative variable.
"""

from __future__ import annotations

from itertools import product

import numpy as np

from rieszreg.exceptions import RieszError
from rieszreg.solvers.gram import NOISE, Floats, Indices, Symmetric
from rieszreg.solvers.lasso import LassoProgram

_BATCH = 12  # rows or columns that join the working set; it decides between tied minima
# HiGHS's tolerances are absolute, so the solution and its costs are scaled to this size.
# At a size of one, it fails several times as often on high raw powers.
_MAGNITUDE = 100.0
_TOLERANCE = 1e-9
_OPTIONS: dict[str, bool | float | str] = {
    "output_flag": False,
    "presolve": "off",
    "solver": "simplex",
    "simplex_scale_strategy": 0,
    "small_matrix_value": NOISE,
    "simplex_iteration_limit": 1_000_000,
}
_TOLERANCES = (_TOLERANCE, 1e-7, 1e-5)


class DantzigProgram(LassoProgram):
    """Minimize Σ costs_j |t_j| subject to |Gt − M|_j ≤ bounds_j, starting from the last basis.

    A bound of 0 is an equality. An infinite one excludes the column and drops its constraint.
    """

    def __init__(self, G: Symmetric, M: Floats, costs: Floats) -> None:
        import highspy

        super().__init__(G, M)
        self._costs = costs * self._gram.inverse_scale
        self._rows = self._columns = np.empty(0, dtype=np.intp)
        self._signs = np.empty(0)
        self._optimal = highspy.HighsModelStatus.kOptimal
        self._basic = highspy.HighsBasisStatus.kBasic
        # The program is feasible and bounded, so a failure is numerical: start afresh, and then
        # ask for less.
        simplex = highspy.simplex_constants
        dual, primal = int(simplex.kSimplexStrategyDual), int(simplex.kSimplexStrategyPrimal)
        self._attempts = [(_TOLERANCE, dual), *product(_TOLERANCES, (dual, primal))]
        self._highs = highspy.Highs()
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)

    def solve(self, bounds: Floats, most: float = np.inf) -> Floats:
        """Find the minimizer, shaped like `bounds`. Raise `Unbounded` if no t is feasible.

        `most` limits the lasso from which the program starts.
        """
        gram = self._gram
        # The lasso's optimality conditions are these constraints. So it either proves that they
        # cannot be met, or gives columns that keep every working program feasible.
        feasible = super().solve(bounds, most) / gram.inverse_scale
        bounds = gram.unit_bounds(bounds)
        included, support = bounds < np.inf, feasible.nonzero()[0]
        cost_unit = self._costs[support].max(initial=0.0) / _MAGNITUDE
        if cost_unit == 0:
            return feasible * gram.inverse_scale
        unit = np.linalg.norm(feasible) / _MAGNITUDE
        # Allow whatever rounding the lasso allowed.
        fitted = gram.times(support, feasible[support])
        centre = np.where(bounds == 0, fitted, gram.unit_M)
        lower = np.minimum(centre - bounds, fitted) / unit
        upper = np.maximum(centre + bounds, fitted) / unit
        self._add_rows(np.setdiff1d(support, self._rows))
        self._add_columns(support, np.sign(feasible[support]))

        # Every pass but the last enlarges the working set or shrinks the unit of cost.
        while True:
            costs = self._costs / cost_unit
            values, duals = self._run(lower, upper, costs, included)
            t = np.zeros(len(bounds))
            np.add.at(t, self._columns, self._signs * values)
            support = t.nonzero()[0]
            fitted = gram.times(support, t[support])
            violation = np.maximum(lower - fitted, fitted - upper)
            violation[self._rows] = 0
            multipliers = gram.times(self._rows, duals)
            saving = np.where(included, np.abs(multipliers) - costs, 0.0)
            saving[self._columns[self._signs == np.sign(multipliers[self._columns])]] = 0
            rows, columns = self._largest(violation), self._largest(saving)
            dearest = costs[support].max(initial=0.0)
            if rows.size or columns.size:
                self._add_rows(rows)
                self._add_columns(columns, np.sign(multipliers[columns]))
            elif 0 < dearest < _MAGNITUDE / 100:
                # The columns in use are so cheap that the tolerance could hide a saving.
                cost_unit *= dearest / _MAGNITUDE
            else:
                return self._polish(t, lower, upper) * unit * gram.inverse_scale

    def _polish(self, t: Floats, lower: Floats, upper: Floats) -> Floats:
        """Put t exactly on its vertex, which HiGHS's updated factors only come close to."""
        gram, support = self._gram, t.nonzero()[0]
        rows = self._rows[[status != self._basic for status in self._highs.getBasis().row_status]]
        if not support.size or not rows.size:
            return t
        fitted = gram.times(support, t[support])
        gaps = np.where(upper - fitted < fitted - lower, upper, lower)[rows] - fitted[rows]
        step = np.linalg.lstsq(gram.unit_entries(rows, support), gaps, rcond=NOISE)[0]
        polished = t.copy()
        polished[support] += step
        moved = gram.times(support, polished[support])
        before, after = (np.maximum(lower - x, x - upper).max() for x in (fitted, moved))
        return polished if after <= max(before, _TOLERANCE) else t

    def _largest(self, excess: Floats) -> Indices:
        found = (excess > _TOLERANCE).nonzero()[0]
        return found[np.argsort(-excess[found])[: _BATCH + len(self._rows) // 4]]

    def _add_rows(self, rows: Indices) -> None:
        entries = self._gram.unit_entries(rows, self._columns) * self._signs
        zeros = np.zeros(len(rows))
        self._highs.addRows(len(rows), zeros, zeros, *_compressed(entries))
        self._rows = np.concatenate((self._rows, rows))

    def _add_columns(self, columns: Indices, signs: Floats) -> None:
        new = ~np.isin((columns + 1) * signs, (self._columns + 1) * self._signs)
        columns, signs = columns[new], signs[new]
        entries = self._gram.unit_entries(columns, self._rows) * signs[:, None]
        zeros = np.zeros(len(columns))
        self._highs.addCols(len(columns), zeros, zeros, zeros, *_compressed(entries))
        self._columns = np.concatenate((self._columns, columns))
        self._signs = np.concatenate((self._signs, signs))

    def _run(
        self, lower: Floats, upper: Floats, costs: Floats, included: np.ndarray
    ) -> tuple[Floats, Floats]:
        """The working program's solution and its rows' dual values."""
        highs, columns = self._highs, self._columns
        count, positions = len(columns), np.arange(len(columns), dtype=np.int32)
        highs.changeColsCost(count, positions, costs[columns])
        ceilings = np.where(included[columns], np.inf, 0.0)
        highs.changeColsBounds(count, positions, np.zeros(count), ceilings)
        for position, row in enumerate(self._rows.tolist()):
            highs.changeRowBounds(position, lower[row], upper[row])
        for tolerance, strategy in self._attempts:
            highs.setOptionValue("simplex_strategy", strategy)
            highs.setOptionValue("primal_feasibility_tolerance", tolerance)
            highs.setOptionValue("dual_feasibility_tolerance", tolerance)
            highs.run()
            status = highs.getModelStatus()
            if status == self._optimal:
                break
            highs.clearSolver()
        else:
            raise RieszError(
                f"The Dantzig program did not converge ({highs.modelStatusToString(status)}). "
                "Remove nearly collinear terms, raise the penalty, or use the lasso."
            )
        solution = highs.getSolution()
        values = np.array(solution.col_value)
        values[(values < _TOLERANCE) | ~included[columns]] = 0
        return values, np.array(solution.row_dual)


def _compressed(entries: Floats) -> tuple[int, np.ndarray, np.ndarray, Floats]:
    """A matrix in the compressed-row form that HiGHS reads."""
    rows, columns = (np.abs(entries) > NOISE).nonzero()
    starts = np.searchsorted(rows, np.arange(len(entries)))
    return len(rows), starts.astype(np.int32), columns.astype(np.int32), entries[rows, columns]
