"""How the rows were drawn: which of them a fold keeps together, and how their influence adds up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
from scipy.special import stdtridf, stdtrit

from rieszreg.data.columns import Values, show
from rieszreg.inference.influence import (
    Estimates,
    Spread,
    Way,
    bessel,
    corrections_of,
    spread_over,
    totals_by,
)
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import DOMINANT, FEW_DF, PLENTY_OF_DF, ROUNDING
from rieszreg.plan import Choice

_FEW_IN_A_LEVEL = 8  # clusters
Kind = TypeVar("Kind", bound="Variance")


class VarianceWords(NamedTuple):
    name: str  # in a summary
    legend: str  # under a table, for errors that are more than robust
    columns: list[str]  # which that legend names
    counts: dict[str, list[tuple[int, str]]]  # what a summary counts: how many, in which column
    choices: Sequence[Choice] = ()


@dataclass(frozen=True)
class Variance:
    """The rows are independent, or clustered in one way or two. Weights have mean one.

    Another kind of dependence overrides `of_rows`, `df` and `words`.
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

    def recast(self, kind: type[Kind], **changes: Any) -> Kind:
        """Give the same rows another kind of dependence."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)} | changes)

    def absorbing(self, effects: Iterable[np.ndarray]) -> Self:
        """Count as fixest does: a constant, and the other levels of factors that span clusters."""
        taken = []
        for codes in effects:
            levels = 0 if self.nests(codes) else int(codes.max())
            # A level of a few whole clusters, such as a pair of schools, uses up one of them.
            held = [c.max() + 1 for c in self.clusters if levels and is_nested(c, codes)]
            few = [count for count in held if count <= _FEW_IN_A_LEVEL * (levels + 1)]
            taken.append(levels * self.n // min(few, default=self.n))
        return replace(self, absorbed=int(1 + sum(taken))) if taken else self

    @property
    def residual_share(self) -> float:
        """It gives the share of the degrees of freedom that fixed effects leave."""
        return max(self.n - 1 - self.absorbed, 1) / (self.n - 1)

    @property
    def words(self) -> VarianceWords:
        if not self.clusters:
            return VarianceWords("robust", "", [], {})
        counts = {"Clusters": list(zip(self.cluster_counts, self.cluster_names, strict=True))}
        return VarianceWords("clustered", "clustered", self.cluster_names, counts)

    @property
    def df(self) -> float:
        return self.units - 1.0 if self.clusters else np.inf

    @property
    def joint_df(self) -> float:
        """It gives the degrees of freedom that a joint test's restrictions use up. By convention,
        those of plain clusters are not."""
        return np.inf if type(self) is Variance else self.df

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        """Add up the rows' influence on all the estimates."""
        spreads = [spread_over(groups, self.codes(way), way) for way in self.ways]
        if len(spreads) == 1:
            return spreads[0]
        one, other = spreads
        both = spread_over(groups, combine(self.clusters, self.n), way=2).covariance
        covariance = one.covariance + other.covariance - both
        size, roots, vectors = correlation_spectrum(covariance, np.diag(both))
        if roots.min() < -ROUNDING:  # drop what is negative, but show no less than either way does
            covariance = (vectors * np.maximum(roots, 0)) @ vectors.T * size * size[:, None]
            floor = np.maximum(np.diag(one.covariance), np.diag(other.covariance))
            covariance += np.diag(np.maximum(floor - np.diag(covariance), 0))
        df = np.minimum(one.effective_df, other.effective_df)
        return Spread(covariance, df, np.maximum(one.concentration, other.concentration))

    def spread(self, groups: Sequence[Estimates]) -> Spread:
        """Give the noise of the data, of any other samples, and of the choice of split."""
        spread = self.of_rows(groups)
        unseen = np.hstack([group.extra_variance * np.ones(len(group.values)) for group in groups])
        unseen += [correction.variance for correction in corrections_of(groups)]
        covariance = spread.covariance / self.residual_share + np.diag(unseen)
        sizes = {key: part.shape[1] for group in groups for key, part in group.outside.items()}
        for key, size in sizes.items():
            parts = [g.outside.get(key, np.zeros((g.by_repeat.shape[1], size))) for g in groups]
            influence = np.concatenate(parts)
            covariance += influence @ influence.T * bessel(size)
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

    # The units, which are the clusters of one way or else the rows

    @property
    def ways(self) -> list[Way]:
        return [*range(len(self.clusters))] or [None]

    @property
    def units(self) -> int:
        """It counts them, in the way that has the fewest."""
        return min(self.cluster_counts, default=self.n)

    @cached_property
    def cluster_counts(self) -> list[int]:
        return [int(cluster.max()) + 1 for cluster in self.clusters]

    @property
    def cluster_names(self) -> list[str]:
        return [name.strip("()") for name, _ in self.cluster_columns]

    def codes(self, way: Way) -> np.ndarray | None:
        return None if way is None else self.clusters[way]

    def totals(self, values: np.ndarray, rows: np.ndarray | slice, way: Way) -> np.ndarray:
        """Add up the values of some rows within each unit."""
        return values if way is None else np.bincount(self.clusters[way][rows], values)

    def nests(self, codes: np.ndarray) -> bool:
        """Tell whether each level lies within a cluster, which then shows its effect's noise."""
        return any(is_nested(codes, cluster) for cluster in self.clusters)

    def counts_among(self, rows: np.ndarray) -> list[int]:
        """Count the clusters of each way that hold any of these rows."""
        return [int(np.count_nonzero(np.bincount(cluster[rows]))) for cluster in self.clusters]

    def effective_count(self, rows: np.ndarray | slice, weights: np.ndarray) -> float:
        """Give Kish's number of equal units that would be as precise."""
        each = (self.totals(weights, rows, way) for way in self.ways)
        return min(float(w.sum() ** 2 / (w @ w or 1.0)) for w in each)

    def dominant(
        self, values: np.ndarray, rows: np.ndarray | slice, way: Way, count: int
    ) -> tuple[str, float] | None:
        """Give the largest unit's label and share, if `count` units hold nearly all the values."""
        sizes = np.abs(self.totals(values, rows, way))
        unit, most = sizes.argmax(), DOMINANT * sizes.sum()
        if not (count * sizes[unit] > most and np.sort(sizes)[-count:].sum() > most):
            return None
        row = np.arange(self.n)[rows][unit] if way is None else np.argmax(self.codes(way) == unit)
        return self.label(row, way), sizes[unit] / sizes.sum()

    def label(self, row: int | np.integer, way: Way = None) -> str:
        """Give a row, or its cluster of the given way, as the user knows it."""
        if way is None:
            return f"row {row if self.index is None else self.index[[row]].tolist()[0]}"
        return f"the cluster {self.cluster_names[way]} = {show(self.cluster_columns[way][1][row])}"

    @property
    def row_weights(self) -> np.ndarray:
        return np.broadcast_to(1.0, self.n) if self.weights is None else self.weights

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


@dataclass(frozen=True, kw_only=True)
class Stratified(Variance):
    """Units are drawn with replacement in each stratum, so only their spread within it is noise.

    A unit with no row in an estimate counts with an influence of zero.
    """

    sizes: np.ndarray  # each stratum's units, with those that have no row left
    column: str

    @property
    def words(self) -> VarianceWords:
        _, clustered, columns, counts, _ = super().words
        kinds = ["stratified", clustered] if clustered else ["stratified"]
        counts["Strata"] = [(len(self.sizes), self.column)]
        return VarianceWords(", ".join(kinds), " and ".join(kinds), columns, counts)

    @property
    def df(self) -> float:
        return float(np.sum(self.sizes - 1))

    def of_rows(self, groups: Sequence[Estimates]) -> Spread:
        (stratum,), (way,), sizes = self.strata, self.ways, self.sizes
        means = totals_by(groups, stratum) / np.where(sizes > 1, sizes, np.inf)
        for cluster in self.clusters:
            stratum = np.empty(self.units, int)
            stratum[cluster] = self.strata[0]
        scale = np.sqrt(bessel(sizes) / bessel(self.units))[stratum]  # each stratum has its own

        def centred(span: slice, influence: np.ndarray) -> np.ndarray:
            return (influence - means[:, stratum[span]]) * scale[span]

        spread = spread_over(groups, self.codes(way), way, centred)
        absent = (sizes - np.bincount(stratum)) * bessel(sizes)
        # The two units of a stratum mirror each other, and so count once.
        df = np.maximum(spread.effective_df * self.df / (sizes.sum() - 1), 1.0)
        return Spread(spread.covariance + (means * absent) @ means.T, df, spread.concentration)


def covering_df(df: np.ndarray | float, mean: np.ndarray | float) -> np.ndarray:
    """Lower degrees of freedom so that a 95% interval covers, though the variance has this mean
    as a share of the truth."""
    return np.minimum(stdtridf(0.975, stdtrit(df, 0.975) / np.sqrt(mean)), df)


def correlation_spectrum(
    covariance: np.ndarray, variances: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the standard errors (one for zero), and the eigenpairs of the covariance in those units.
    They come from its diagonal, unless other variances are given."""
    size = np.sqrt(np.diag(covariance) if variances is None else variances)
    size = np.where(size > 0, size, 1.0)
    return size, *np.linalg.eigh(covariance / size / size[:, None])
