"""What errors for time series and for maps share: a kernel, and blocks of about its reach."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from rieszreg.inference.influence import Estimates, Spread, by_cluster, corrections_of, totals_by
from rieszreg.inference.variance import Variance, covering_df

FEWEST_BLOCKS = 10  # for folds, where the sites are as many
MOST_REACH = 0.5  # of all pairs of rows


def _left(reach: np.ndarray) -> np.ndarray:
    """Fitting a constant and a treatment that varies slowly each takes `reach` of the variance."""
    return (1 - reach) ** 2


@dataclass(frozen=True, kw_only=True)
class Nearby(Variance, ABC):
    """Rows covary if their sites, which are periods or places, are near each other.

    The clusters are blocks of sites. They serve folds, the search, bandwidths and checks, so that
    code which knows only of clusters never takes these rows to be independent.
    """

    site: np.ndarray  # of each row
    corrected: bool = False  # whether the covariance makes up for its bias, or else the df do
    taper: ClassVar[float]  # Σk/Σk² of the kernel k, by which its degrees of freedom are more

    @abstractmethod
    def products(self, totals: np.ndarray) -> np.ndarray:
        """Give Σᵢⱼ k(i, j)·aᵢaⱼ′ for totals a over (estimates, sites)."""

    @abstractmethod
    def _covariance(self, totals: np.ndarray, left: np.ndarray) -> np.ndarray:
        """Give the covariance of estimates whose residuals keep these shares of their noise."""

    @cached_property
    def reach(self) -> float:
        """It gives the kernel's mean over all pairs of rows."""
        shares = np.bincount(self.site, self.weights)[None]
        return float(self.products(shares / shares.sum())[0, 0])

    @property
    def df(self) -> float:
        return self.taper / self.reach - 1

    def _reaches(self, groups: Sequence[Estimates]) -> np.ndarray:
        """Give each estimate's `reach`, which grows as it rests on fewer of the blocks."""
        whole = self.effective_count(np.arange(self.n), self.weighted(np.ones(self.n)))
        own = np.array([correction.df + 1 for correction in corrections_of(groups)])
        return np.minimum(self.reach * np.maximum(whole / own, 1), MOST_REACH)

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        totals = totals_by(groups, self.site)
        sites = totals.shape[1]
        covariance = self._covariance(totals, _left(self._reaches(groups))) * sites / (sites - 1)
        return replace(by_cluster(groups, self.clusters[0], 0), covariance=covariance)

    def reference_df(
        self, groups: Sequence[Estimates], spread: Spread, local: np.ndarray
    ) -> np.ndarray:
        reach = self._reaches(groups)
        return covering_df(self.taper / reach - 1, 1.0 if self.corrected else _left(reach))

    def label(self, row: int, way: int | None = None) -> str:
        return "the block around " * (way is not None) + super().label(row)

    def of(self, rows: np.ndarray) -> Self:
        return replace(super().of(rows), site=self.site[rows])
