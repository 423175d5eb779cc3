"""How strongly instruments move each treatment, and whether they agree on the effects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import chdtri, fdtrc

from rieszreg.dictionary.matrices import Matrix, lengths
from rieszreg.inference.influence import Estimates, sparse_rows
from rieszreg.inference.variance import Variance
from rieszreg.limits import ROUNDING, TINY
from rieszreg.solvers.gram import pseudo_inverse


@dataclass(frozen=True)
class InstrumentChecks:
    """Arrays are over (variables, rows), net of the controls, and times the weights' roots."""

    columns: np.ndarray
    orthonormal: np.ndarray  # it turns those into uncorrelated instruments of length one
    variance: Variance  # of the whole fit
    rows: np.ndarray  # their positions in it

    @property
    def _absorbed(self) -> int:
        return self.variance.absorbed * len(self.rows) // self.variance.n

    def _covariance(self, residuals: Iterable[np.ndarray]) -> np.ndarray:
        """Give that of the sums of each residual times each instrument."""
        variance, rows, count = self.variance, self.rows, len(self.columns)
        parts: list[Matrix] = [self.columns * each for each in residuals]
        if len(rows) < variance.n and (variance.clusters or variance.strata):
            # Some rows of a design are a domain of it, in which the others count as zeros.
            parts = [sparse_rows([rows] * count, list(part), variance.n) for part in parts]
        elif len(rows) < variance.n:
            variance = replace(variance.of(rows), absorbed=self._absorbed)
        spread = variance.spread([Estimates(np.zeros((1, count)), [(None, p)]) for p in parts])
        covariance = spread.covariance.reshape((len(parts), count) * 2).transpose(0, 2, 1, 3)
        return self.orthonormal @ covariance @ self.orthonormal.T

    def conditional_f(self, treatments: np.ndarray, controls: int) -> np.ndarray:
        """Give each treatment's F for what the instruments explain of it beyond the others.

        It is Montiel Olea and Pflueger's (2013) π′Z′Zπ / tr(Var(π) Z′Z), in the directions that
        the other first stages leave free. With equal variances, that is Sanderson and
        Windmeijer's (2016). It is NaN where no noise is left to measure.
        """
        rows = len(self.rows) - self._absorbed
        spare, found = rows - len(self.orthonormal) - controls, np.full(len(treatments), np.nan)
        slopes = treatments @ self.columns.T @ self.orthonormal.T
        residuals = treatments - slopes @ self.orthonormal @ self.columns
        size = np.maximum(lengths(slopes), TINY)[:, None]
        slopes, residuals = slopes / size, residuals / size
        for j in range(len(treatments) if spare > 0 else 0):
            others = np.arange(len(treatments)) != j
            through = np.linalg.lstsq(slopes[others].T, slopes[j])[0]
            covariance = self._covariance([residuals[j] - through @ residuals[others]])[0, 0]
            taken = np.linalg.qr(slopes[others].T)[0]
            noise = (covariance.trace() - np.vdot(covariance @ taken, taken)) * (rows - 1) / spare
            found[j] = np.sum((slopes[j] - through @ slopes[others]) ** 2) / max(noise, TINY)
        return found

    def overidentification(self, variables: np.ndarray, products: np.ndarray) -> float:
        """Give the least Anderson–Rubin statistic over all combinations of the outcome and the
        treatments, which is Hansen's J with continuous updating.

        `products` are `Combination.products`, which are the covariance if units are independent.
        """
        size, variance = np.maximum(lengths(variables), TINY), self.variance
        variables = variables / size[:, None]
        moments = self.orthonormal @ (self.columns @ variables.T)
        if type(variance) is Variance and len(variance.clusters) < 2:
            units = min(variance.cluster_counts, default=len(self.rows))
            products = self.orthonormal @ products @ self.orthonormal.T
            products *= (units / (units - 1) / np.outer(size, size))[..., None, None]
        else:
            products = self._covariance(variables)
        spread = variables @ variables.T + ROUNDING * np.eye(len(variables))
        # The search starts from LIML's answer, in coordinates that make the statistic round.
        turn = eigh(moments.T @ moments, spread)[1]

        def statistic(steps: np.ndarray) -> tuple[float, np.ndarray]:
            mix = turn @ steps
            half = np.tensordot(mix, products, 1)
            solved = pseudo_inverse(np.tensordot(mix, half, 1), ROUNDING) @ moments @ mix
            slopes = solved @ moments - half @ solved @ solved
            return float(solved @ moments @ mix), 2 * slopes @ turn

        least = float(minimize(statistic, np.eye(len(turn))[0], jac=True, tol=1e-3).fun)
        if not variance.strata:
            return least
        # Strata centre the moments, which makes it Hotelling's T². Put that on the scale of χ².
        df, excess = variance.df, len(moments) - len(variables) + 1
        spare = df - excess + 1
        return min(least, chdtri(excess, fdtrc(excess, spare, least * spare / df / excess)))
