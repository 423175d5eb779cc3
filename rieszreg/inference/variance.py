"""How the rows were drawn: which of them a fold keeps together, and how their influence adds up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtridf, stdtrit

from rieszreg.data.columns import Values, show
from rieszreg.inference.influence import Estimates, Spread, by_cluster, by_row, corrections_of
from rieszreg.learners.folds import combine
from rieszreg.limits import FEW_DF, PLENTY_OF_DF, ROUNDING
from rieszreg.plan import Choice

Counts = dict[str, list[tuple[int, str]]]  # what a summary counts: how many, and in which column


@dataclass(frozen=True)
class Variance:
    """The rows are independent, or clustered in one way or two. Weights have mean one.

    Another kind of dependence overrides `of_rows`, `df` and the words that describe it.
    """

    n: int
    weights: np.ndarray | None = None
    clusters: tuple[np.ndarray, ...] = ()
    index: pd.Index | None = None  # the rows' labels
    cluster_columns: tuple[tuple[str, Values], ...] = ()  # each one's name, and its values by row
    plain: bool = False  # the textbook HC1 or CRV1 covariance, with no `Correction`
    absorbed: int = 0  # the degrees of freedom that fixed effects take
    strata: tuple[np.ndarray, ...] = ()  # the codes of any, which folds spread evenly
    notes: tuple[str, ...] = ()

    @property
    def blocks(self) -> tuple[np.ndarray, ...]:
        """It gives codes for the rows that a fold keeps together, and the search counts once."""
        return self.clusters

    @property
    def name(self) -> str:
        return "clustered" if self.clusters else "robust"

    @property
    def legend(self) -> tuple[str, list[str]]:
        """It gives a table's words for errors that are more than robust, and their columns."""
        return "clustered" * bool(self.clusters), self.cluster_names

    @property
    def counts(self) -> Counts:
        pairs = list(zip(self.cluster_counts, self.cluster_names, strict=True))
        return {"Clusters": pairs} if pairs else {}

    @property
    def choices(self) -> list[Choice]:
        return []

    @property
    def df(self) -> float:
        return min(self.cluster_counts) - 1.0 if self.clusters else np.inf

    @property
    def joint_df(self) -> float:
        """It gives the degrees of freedom that a joint test's restrictions use up. By convention,
        those of plain clusters are not."""
        return np.inf if type(self) is Variance else self.df

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        """Add up the rows' influence on all the estimates."""
        if not self.clusters:
            return by_row(groups, self.n)
        ways = [by_cluster(groups, cluster, way) for way, cluster in enumerate(self.clusters)]
        if len(ways) == 1:
            return ways[0]
        both = by_cluster(groups, combine(self.clusters, self.n), way=2)
        covariance = ways[0].covariance + ways[1].covariance - both.covariance
        floor = np.maximum(np.diag(ways[0].covariance), np.diag(ways[1].covariance))
        df = np.minimum(ways[0].effective_df, ways[1].effective_df)
        concentration = np.maximum(ways[0].concentration, ways[1].concentration)
        return Spread(made_positive(covariance, both.covariance, floor), df, concentration)

    def spread(self, groups: Sequence[Estimates]) -> Spread:
        """Give the noise of the data, of any other samples, and of the choice of split."""
        spread = self.of_rows(groups)
        covariance = spread.covariance * (self.n - 1) / max(self.n - 1 - self.absorbed, 1)
        covariance += np.diag([c.variance for c in corrections_of(groups)])
        covariance += np.diag(
            np.hstack([g.extra_variance * np.ones(len(g.values)) for g in groups])
        )
        sizes = {key: part.shape[1] for group in groups for key, part in group.outside.items()}
        for key, size in sizes.items():
            parts = [g.outside.get(key, np.zeros((g.by_repeat.shape[1], size))) for g in groups]
            influence = np.concatenate(parts)
            covariance = covariance + influence @ influence.T * size / (size - 1)
        by_repeat = np.hstack([group.by_repeat for group in groups])
        deviations = by_repeat - by_repeat.mean(axis=0)
        return replace(spread, covariance=covariance + deviations.T @ deviations / len(by_repeat))

    def reference_df(
        self, groups: Sequence[Estimates], spread: Spread, local: np.ndarray
    ) -> np.ndarray:
        """Give degrees of freedom for a t reference: the fewer of the design's and the scores' own.

        `local` marks the estimates that use part of the rows.
        """
        corrections = corrections_of(groups)
        design = np.array([correction.df for correction in corrections])
        # Rare events make the scores look heavy-tailed, which pseudo-events already allow for.
        settled = [correction.variance > 0 or correction.df_is_final for correction in corrections]
        own = np.where(settled, design, spread.effective_df)
        own = np.where(local | (own < min(FEW_DF, self.df / 3)), own, np.inf)
        if not self.clusters:
            design[design >= (FEW_DF if self.weights is None else PLENTY_OF_DF)] = np.inf
        return np.minimum(own, design).clip(None, self.df)

    # The rows and their clusters

    @cached_property
    def cluster_counts(self) -> list[int]:
        return [int(cluster.max()) + 1 for cluster in self.clusters]

    @property
    def cluster_names(self) -> list[str]:
        return [name.strip("()") for name, _ in self.cluster_columns]

    def counts_among(self, rows: np.ndarray) -> list[int]:
        """Count the clusters of each way that hold any of these rows."""
        return [int(np.count_nonzero(np.bincount(cluster[rows]))) for cluster in self.clusters]

    def effective_count(self, rows: np.ndarray, weights: np.ndarray) -> float:
        """Give Kish's number of equal clusters, or else of equal rows, that would be as precise."""
        each: list[np.ndarray] = [np.bincount(cluster[rows], weights) for cluster in self.clusters]
        return min(float(w.sum() ** 2 / (w @ w or 1.0)) for w in each or [weights])

    def label(self, row: int, way: int | None = None) -> str:
        """Give a row, or its cluster of the given way, as the user knows it."""
        if way is None:
            return f"row {row if self.index is None else self.index[[row]].tolist()[0]}"
        return f"the cluster {self.cluster_names[way]} = {show(self.cluster_columns[way][1][row])}"

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else values * self.weights

    def of(self, rows: np.ndarray) -> Self:
        """Keep some rows. Weights are not rescaled, nor clusters renumbered."""
        return replace(
            self,
            n=len(rows),
            weights=None if self.weights is None else self.weights[rows],
            clusters=tuple(cluster[rows] for cluster in self.clusters),
            strata=tuple(stratum[rows] for stratum in self.strata),
            index=None if self.index is None else self.index[rows],
            cluster_columns=tuple((name, values[rows]) for name, values in self.cluster_columns),
        )


def covering_df(df: np.ndarray | float, mean: np.ndarray | float) -> np.ndarray:
    """Lower degrees of freedom so that a 95% interval covers, though the variance has this mean
    as a share of the truth."""
    return np.minimum(stdtridf(0.975, stdtrit(df, 0.975) / np.sqrt(mean)), df)


def made_positive(covariance: np.ndarray, scale: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Drop any negative eigenvalues, in the units of another covariance, and then raise each
    variance to its floor."""
    size = np.sqrt(np.diag(scale))
    size = np.where(size > 0, size, 1.0)
    roots, vectors = np.linalg.eigh(covariance / size / size[:, None])
    if roots.min() >= -ROUNDING:
        return covariance
    covariance = (vectors * np.maximum(roots, 0)) @ vectors.T * size * size[:, None]
    return covariance + np.diag(np.maximum(floor - np.diag(covariance), 0))
