"""The variance of a stratified sample, in which only the spread within strata is noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rieszreg.inference.influence import Estimates, Spread, by_cluster, by_row, totals_by
from rieszreg.inference.variance import Counts, Variance


@dataclass(frozen=True, kw_only=True)
class Stratified(Variance):
    """Units, which are the clusters or else the rows, are drawn with replacement in each stratum.

    A unit with no row in an estimate counts with an influence of zero.
    """

    sizes: np.ndarray  # each stratum's units, with those that have no row left
    column: str

    @property
    def name(self) -> str:
        return "stratified, clustered" if self.clusters else "stratified"

    @property
    def df(self) -> float:
        return float(np.sum(self.sizes - 1))

    @property
    def legend(self) -> tuple[str, list[str]]:
        return "stratified" + " and clustered" * bool(self.clusters), self.cluster_names

    @property
    def counts(self) -> Counts:
        return super().counts | {"Strata": [(len(self.sizes), self.column)]}

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        (stratum,), sizes = self.strata, self.sizes
        means = totals_by(groups, stratum) / np.where(sizes > 1, sizes, np.inf)
        for cluster in self.clusters:
            stratum = np.empty(cluster.max() + 1, int)
            stratum[cluster] = self.strata[0]
        factors = sizes / np.maximum(sizes - 1, 1)  # in place of the one for all the units
        scale = np.sqrt(factors * (1 - 1 / len(stratum)))[stratum]

        def centred(span: slice, influence: np.ndarray) -> np.ndarray:
            return (influence - means[:, stratum[span]]) * scale[span]

        if self.clusters:
            spread = by_cluster(groups, self.clusters[0], 0, centred)
        else:
            spread = by_row(groups, self.n, centred)
        absent = (sizes - np.bincount(stratum)) * factors
        covariance = spread.covariance + (means * absent) @ means.T
        # The two units of a stratum mirror each other, and so count once.
        df = np.maximum(spread.effective_df * self.df / (sizes.sum() - 1), 1.0)
        return replace(spread, covariance=covariance, effective_df=df)
