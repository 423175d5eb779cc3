"""Combining several instruments for each treatment, with their strength and their agreement."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement, product

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, eigh
from scipy.optimize import minimize
from scipy.special import chdtri, fdtrc

from rieszreg.dictionary.matrices import Matrix, lengths, one_hot
from rieszreg.inference.influence import Estimates, bessel, sparse_rows
from rieszreg.inference.variance import Variance, correlation_spectrum
from rieszreg.learners.folds import combine
from rieszreg.limits import CHUNK_CELLS, ROUNDING, TINY
from rieszreg.solvers.gram import pseudo_inverse
from rieszreg.solvers.lasso import critical_value

FEW_INSTRUMENTS = 10  # up to this many are combined by least squares alone
_LEAST_SHARE = 0.1  # of its least squares weight, that any instrument keeps


class Combination:
    """It learns each unit's combination of the instruments from the other units.

    Matrices are over (variables, some `rows` of the fit), times the roots of their weights.
    `instruments` are net of the controls, and are overwritten. `treatments` are net of them by
    least squares too, and `held_out` holds the out-of-fold residuals of the outcome and of those.
    """

    def __init__(
        self,
        instruments: np.ndarray,
        treatments: np.ndarray,
        held_out: np.ndarray,
        variance: Variance,
        rows: np.ndarray,
    ) -> None:
        self._treatments, self._variance, self._rows = treatments, variance, rows
        n = len(rows)

        # Each way to sum rows has a sign: two ways of clustering add, less their overlap.
        clusters = [pd.factorize(cluster[rows])[0] for cluster in variance.clusters]
        self._ways = [(1, codes) for codes in clusters or [None]]
        if len(clusters) == 2:
            self._ways.append((-1, combine(clusters, n)))

        # Fixed effects leave the residuals too small.
        self._absorbed = variance.absorbed * n // variance.n
        self._inflation = 1 / np.sqrt(1 - variance.absorbed / variance.n)
        self._held_out = held_out * self._inflation

        size, roots, vectors = correlation_spectrum(instruments @ instruments.T)
        roots, vectors = roots[roots > ROUNDING], vectors[:, roots > ROUNDING]
        self.rank = len(roots)
        # The symmetric root keeps each uncorrelated column close to one instrument. The ridge
        # matters only where there are nearly as many instruments as rows.
        damped = roots + (len(size) / n) ** 4
        self._whitening = (vectors / np.sqrt(damped)) @ vectors.T / size
        self._orthonormal = (vectors * np.sqrt(damped / roots)).T  # from the overwritten ones
        self._columns = instruments
        step = max(CHUNK_CELLS // len(size), 256)
        self._spans = [slice(start, start + step) for start in range(0, n, step)]
        for span in self._spans:
            instruments[:, span] = self._whitening @ instruments[:, span]
        self._moments = treatments @ self._columns.T
        # With p treatments and K instruments, a unit keeps p/K of its own part: all of it in the
        # IV estimate with as many of each.
        self._left_out = 1 - len(treatments) / self.rank

    def _totals(self, codes: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        """Sum instrument × values within units, over (instruments, units)."""
        if codes is None:
            return self._columns * values
        return self._columns @ one_hot(codes, codes.max() + 1).multiply(values).T

    @cached_property
    def _parts(self) -> list[tuple[int, np.ndarray | None, list[np.ndarray]]]:
        """They give each way with its units' parts in the moments of each held-out variable."""
        return [(*way, [self._totals(way[1], v) for v in self._held_out]) for way in self._ways]

    @cached_property
    def _noise(self) -> np.ndarray:
        squares = [[np.vdot(part, part) for part in parts[1:]] for _, _, parts in self._parts]
        return np.max(squares, axis=0) / len(self._columns)

    def _shrinkage(self, moments: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """Give the share of least squares that all keep, and the garrote's cut, for each column."""
        threshold = critical_value(len(moments)) ** 2 * noise
        squares = np.maximum(moments * moments, TINY)
        ordinary = np.minimum(squares, threshold).sum(axis=0)
        share = 1 - (self.rank - FEW_INSTRUMENTS) * noise / ordinary
        return share.clip(_LEAST_SHARE, 1), threshold / np.maximum(squares, threshold)

    def _weights(self, moments: np.ndarray, noise: float) -> np.ndarray:
        """Shrink many instruments' weights as James and Stein do, sparing those that stand out."""
        if self.rank <= FEW_INSTRUMENTS:
            return moments
        share, cut = self._shrinkage(moments, noise)
        return moments * (1 - (1 - share) * cut)

    @property
    def coefficients(self) -> np.ndarray:
        """They give the combinations that all rows choose, on the instruments as they came."""
        return np.array(list(map(self._weights, self._moments, self._noise))) @ self._whitening

    def index(self) -> np.ndarray:
        """Give each row's value of the combinations that the other units choose."""
        index = np.empty(self._treatments.shape)
        for (j, moments), span in product(enumerate(self._moments), self._spans):
            own = sum(
                sign * parts[1 + j][:, span if codes is None else codes[span]]
                for sign, codes, parts in self._parts
            )
            others = moments[:, None] - self._left_out * self._inflation * own
            weights = self._weights(others, self._noise[j])
            index[j, span] = np.einsum("kn,kn->n", weights, self._columns[:, span])
        return index

    def own_shares(self) -> list[float]:
        """Give, for each way of clustering, the largest share of a treatment's fit that no other
        cluster informs."""
        fits = self._moments @ self._orthonormal.T @ self._orthonormal @ self._columns
        sizes = lengths(fits @ self._columns.T) ** 2
        shares = []
        for _, codes in self._ways[: len(self._variance.clusters)]:
            shares.append(np.max([np.sum(self._totals(codes, fit) ** 2) for fit in fits] / sizes))
        return shares

    @cached_property
    def _products(self) -> np.ndarray:
        """They sum the products of each unit's own parts, over (variable, variable, K, K)."""
        products = np.zeros((len(self._held_out),) * 2 + (len(self._columns),) * 2)
        for a, b in combinations_with_replacement(range(len(products)), 2):
            for sign, _, parts in self._parts:
                products[a, b] += sign * (parts[a] @ parts[b].T)
            products[b, a] = products[a, b].T
        return products

    def _pairs(self) -> np.ndarray:
        """Sum over pairs of units, over (index, variable, index, variable).

        With d and e for a unit's moments of a treatment and of any variable, and J for the weights'
        slope in the moments, one unit's e′Jd on another is multiplied by the other's on it.
        """
        shrinkage = map(self._shrinkage, self._moments, self._noise)
        slopes = [np.where(cut < 1, 1 + (1 - share) * cut, share) for share, cut in shrinkage]
        crossed = np.einsum("ja,ejab->jeab", slopes, self._products[:, 1:])
        pairs = np.einsum("jfab,leba->jelf", crossed, crossed)
        for sign, _, parts in self._parts:
            treatments = zip(slopes, parts[1:], strict=True)
            own = np.array([np.einsum("k,kg,kg->g", *d, e) for d in treatments for e in parts])
            pairs -= sign * (own @ own.T).reshape(pairs.shape)
        return pairs

    def dependence(self) -> np.ndarray:
        """Give a root L of what the covariance of Σ index·variable gains, as LL′. It is over
        (index, the outcome and each treatment, columns). The treatments' lie in the first columns.

        Unit g's treatment enters unit h's index, and h's enters g's, so their scores covary.
        The sum over all such pairs is that of Chao, Swanson, Hausman, Newey and Woutersen (2012).
        """
        count, treatments = len(self._moments), self._held_out[1:]
        # Negative parts are dropped in coordinates where the treatments are uncorrelated.
        mix = np.transpose(np.linalg.qr(treatments.T, mode="r"))
        mix = np.kron(mix, block_diag(1, mix))
        pairs = self._left_out * self._pairs().reshape(mix.shape)
        pairs = np.linalg.solve(mix, np.linalg.solve(mix, pairs).T)
        size = np.sqrt(np.abs(pairs.diagonal()).reshape(count, -1).mean(axis=0).clip(TINY))
        size = np.tile(size, count)
        roots, vectors = np.linalg.eigh(pairs / size / size[:, None])
        root = size[:, None] * vectors * np.sqrt(np.maximum(roots, 0))
        root = root.reshape(count, count + 1, -1)
        # The treatments' symmetric root is unique, and so is alike for every outcome.
        left, _, right = np.linalg.svd(root[:, 1:].reshape(count**2, -1))
        root = root @ right.T @ block_diag(left.T, np.eye(count))
        return (mix @ root.reshape(mix.shape)).reshape(root.shape)

    # Checks

    def _covariance(self, residuals: Iterable[np.ndarray]) -> np.ndarray:
        """Give that of the sums of each residual times each instrument."""
        variance, rows, count = self._variance, self._rows, len(self._columns)
        parts: list[Matrix] = [self._columns * each for each in residuals]
        if len(rows) < variance.n and (variance.clusters or variance.strata):
            # Some rows of a design are a domain of it, in which the others count as zeros.
            parts = [sparse_rows([rows] * count, list(part), variance.n) for part in parts]
        elif len(rows) < variance.n:
            variance = replace(variance.of(rows), absorbed=self._absorbed)
        spread = variance.spread([Estimates(np.zeros((1, count)), [(None, p)]) for p in parts])
        covariance = spread.covariance.reshape((len(parts), count) * 2).transpose(0, 2, 1, 3)
        return self._orthonormal @ covariance @ self._orthonormal.T

    def conditional_f(self, controls: int) -> np.ndarray:
        """Give each treatment's F for what the instruments explain of it beyond the others.

        It is Montiel Olea and Pflueger's (2013) π′Z′Zπ / tr(Var(π) Z′Z), in the directions that
        the other first stages leave free. With equal variances, that is Sanderson and
        Windmeijer's (2016). It is NaN where no noise is left to measure.
        """
        treatments, rows = self._treatments, len(self._rows) - self._absorbed
        spare, found = rows - self.rank - controls, np.full(len(treatments), np.nan)
        slopes = self._moments @ self._orthonormal.T
        residuals = treatments - slopes @ self._orthonormal @ self._columns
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

    def overidentification(self) -> float:
        """Give the least Anderson–Rubin statistic over all combinations of the outcome and the
        treatments, which is Hansen's J with continuous updating. It is NaN with too few units."""
        variance, excess = self._variance, self.rank - len(self._treatments)
        units = min(*variance.counts_among(self._rows), len(self._rows), variance.df + 1)
        if excess < 1 or self.rank > units / 2:
            return np.nan
        size = np.maximum(lengths(self._held_out), TINY)
        variables = self._held_out / size[:, None]
        moments = self._orthonormal @ (self._columns @ variables.T)
        if type(variance) is Variance and len(variance.clusters) < 2:  # units are independent
            factor = bessel(variance.units if variance.clusters else len(self._rows))
            products = self._orthonormal @ self._products @ self._orthonormal.T
            products *= (factor * self._inflation**2 / np.outer(size, size))[..., None, None]
        else:
            products = self._covariance(variables)
        spread = variables @ variables.T + ROUNDING * np.eye(len(variables))
        # The search starts from LIML's answer, in coordinates that make the statistic round.
        turn = eigh(moments.T @ moments, spread)[1]

        def statistic(steps: np.ndarray) -> tuple[float, np.ndarray]:
            mix = turn @ steps
            half = np.tensordot(mix, products, 1)
            solved = pseudo_inverse(np.tensordot(mix, half, 1)) @ moments @ mix
            slopes = solved @ moments - half @ solved @ solved
            return float(solved @ moments @ mix), 2 * slopes @ turn

        least = float(minimize(statistic, np.eye(len(turn))[0], jac=True, tol=1e-3).fun)
        if not variance.strata:
            return least
        # Strata centre the moments, which makes it Hotelling's T². Put that on the scale of χ².
        spare = variance.df - excess + 1
        pvalue = fdtrc(excess, spare, least * spare / variance.df / excess)
        return min(least, chdtri(excess, pvalue))
