"""strata= and vcov=: reading how the rows depend on each other, and making their `Variance`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values, show
from rieszreg.data.sample import Sample, rows_with
from rieszreg.data.times import as_times, in_steps
from rieszreg.exceptions import DataError, RieszError
from rieszreg.inference import kernels
from rieszreg.inference.notes import Advice, Note
from rieszreg.inference.variance import Stratified, Variance
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import MIN_ARM
from rieszreg.specification.levels import level_of, within
from rieszreg.specification.options import check_count

_SITE, _STRATUM = columns.internal("site"), columns.internal("stratum")
_MOST_HIDDEN = 0.1  # of the variance, by the strata's own means


def _of_kept(values: Values, sample: Sample) -> Values:
    return values if sample.kept is None else values[sample.kept]


def _units_in(stratum: np.ndarray, unit: np.ndarray) -> np.ndarray:
    of_unit = np.empty(unit.max() + 1, int)
    of_unit[unit] = stratum
    return np.bincount(of_unit)


def _between(values: Values, unit: np.ndarray, stratum: np.ndarray) -> float:
    """Give the share of a column's variance within strata that lies between units."""
    line = values.codes if columns.is_labels(values) else np.nan_to_num(columns.numbers(values))
    total = within(line, stratum).var()
    return float(1 - within(line, unit).var() / total) if total else 1.0


def _refuse_rows(bad: np.ndarray, values: Values, name: str, sample: Sample, remedy: str) -> None:
    if bad.any():
        row, more = int(bad.argmax()), int(bad.sum()) - 1
        value = "missing" if columns.is_missing(values)[row] else show(values[row])
        raise DataError(
            f"{name.strip('()')!r} is {value} in row {show(sample.index[row])}"
            + f", and unusable in {more:,} more" * (more > 0)
            + f". {remedy}"
        )


class FittedColumns(NamedTuple):
    """What a fit reads, as far as it bears on the variance."""

    sample: Sample
    factors: Callable[[str], Iterable[np.ndarray]]  # the codes of those that may mark a column
    sides: Iterable[Iterable[Values]]  # the treatments, and then the outcomes
    has_other_samples: bool


class Dependence:
    """Without strata= or vcov=, rows depend on each other only within their clusters."""

    def variance(self, base: Variance, fit: FittedColumns) -> Variance:
        return base

    def splits_a_unit(self, cluster: str, unit: str, call: str) -> DataError:
        """The rows of one unit of an estimand are never independent."""
        return DataError(
            f"cluster={cluster!r} splits the rows of one {unit}. Cluster by {unit!r}, or "
            "by variables that are constant within it."
        )


@dataclass(frozen=True)
class Survey(Dependence):
    """The strata, with each one's sampling units in the whole of the data."""

    column: str
    labels: Values
    sizes: np.ndarray
    clustered: bool

    @classmethod
    def read(
        cls, column: str, clusters: tuple[str, ...], parts: list[str], whole: Sample, sample: Sample
    ) -> tuple[Self, Sample, tuple[str, ...]]:
        """Also nest the clusters, whose columns are `parts`, where their numbers restart."""
        whole.gather([column, *parts])  # in one pass over the partitions
        is_known = rows_with(whole, [column, *parts])
        known, stratum = whole.subset(np.flatnonzero(is_known)), np.zeros(whole.n, int)
        stratum[is_known] = codes = level_of(known, [column])
        sizes = _units_in(codes, level_of(known, [column, *parts])) if parts else np.bincount(codes)
        own = _of_kept(stratum, sample)
        for name in clusters:
            unit = level_of(sample, [name])
            if not is_nested(unit, own):
                clusters = (f"{column.strip('()')}^{name.strip('()')}",)
                sample = sample.assign({clusters[0]: combine([own, unit], sample.n)})
        labels = known.column(column)[np.unique(codes, return_index=True)[1]]
        survey = cls(column.strip("()"), labels, sizes, bool(parts))
        return survey, sample.assign({_STRATUM: own}), clusters

    @staticmethod
    def are_strata(codes: np.ndarray, sample: Sample) -> bool:
        stratum = sample.column(_STRATUM)
        return is_nested(codes, stratum) and is_nested(stratum, codes)

    def _as_clusters(self, base: Variance, fit: FittedColumns) -> Variance | None:
        """Cluster by the strata, if they are small and a factor's effects take their means out.

        The gap between two units then has the same influence in both, and leaves no spread. Of m
        units, the spread misses 1/(m − 1)² of the variance that lies between units.
        """
        sample, factors, sides = fit.sample, fit.factors(self.column), fit.sides
        stratum = pd.factorize(sample.column(_STRATUM))[0]
        (unit,) = base.clusters or (np.arange(base.n),)
        further = _units_in(stratum, unit)[stratum] - 1
        hidden = np.sum(1 / further[further > 0] ** 2) / base.n
        if hidden <= _MOST_HIDDEN or not (
            stratum.any()
            and is_nested(unit, stratum)
            and any(is_nested(codes, stratum) and not is_nested(codes, unit) for codes in factors)
        ):
            return None
        d, y = (max((_between(v, unit, stratum) for v in side), default=1.0) for side in sides)
        between, within = d * y * base.n / (unit.max() + 1), (1 - d) * (1 - y)
        if hidden * between < _MOST_HIDDEN * (between + within):
            return None
        note = (
            f"The strata of {self.column} are small and have effects of their own, which tie their "
            "units together. Errors are therefore clustered by stratum."
        )
        named = ((self.column, self.labels[sample.column(_STRATUM)]),)
        return replace(base, clusters=(stratum,), cluster_columns=named, notes=(note,))

    def variance(self, base: Variance, fit: FittedColumns) -> Variance:
        if whole := self._as_clusters(base, fit):
            return whole
        stratum, present = pd.factorize(fit.sample.column(_STRATUM))
        sizes = self.sizes[present]
        if base.clusters and not self.clustered:  # a panel's units, which were not named
            sizes = _units_in(stratum, base.clusters[0])
            if sizes.max() < 2 or not is_nested(base.clusters[0], stratum):
                note = (
                    f"The clusters by {base.cluster_names[0]} do not divide the strata of "
                    f"{self.column}, so errors take no credit for the strata."
                )
                advice = Advice(" Name the sampling units with cluster=, or pass cluster=False.")
                return replace(base, notes=(Note.of(note, advice),))
        if sizes.max() < 2:
            raise DataError(
                f"Each of the {len(sizes):,} strata of {self.column!r} has one sampling unit, "
                "which leaves no way to measure noise. Check that strata= and cluster= are not "
                "swapped, or merge strata in pairs."
            )
        lone = int(np.sum(sizes == 1))
        note = (
            f"{lone:,} of the {len(sizes):,} strata {'has' if lone == 1 else 'have'} a single "
            "sampling unit, which is measured against the overall mean. That errs on the wide side."
        )
        base = replace(base, strata=(stratum,), notes=(note,) * bool(lone))
        return base.recast(Stratified, sizes=sizes, column=self.column)


class Kernel(ABC):
    """A value of vcov=. Once it is bound, its fields hold the names of columns."""

    @property
    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """It gives the fields that stand for columns."""

    @abstractmethod
    def _sites(self, whole: Sample, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Check the columns, and give the distinct sites in order, with the code of each row's."""

    @abstractmethod
    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        """Group the sites."""

    @abstractmethod
    def variance(self, base: Variance, sites: np.ndarray, **given: Any) -> kernels.Nearby: ...

    @property
    def column(self) -> str:
        return ", ".join(name.strip("()") for name in self.columns.values())

    def read(self, whole: Sample, sample: Sample) -> tuple[Sites, Sample, tuple[str, ...]]:
        """Also give the column of blocks, which stand in for clusters."""
        sites, site = self._sites(whole, sample)
        if len(sites) < MIN_ARM:
            raise DataError(
                f"vcov={self} needs {MIN_ARM} distinct values of {self.column} to measure noise, "
                f"and finds {len(sites)}. Check the data, or use cluster= in its place."
            )
        name, blocks = f"(blocks of {self.column})", self._blocks(sites)
        return Sites(self, sites, blocks), sample.assign({_SITE: site, name: blocks[site]}), (name,)


@dataclass(frozen=True)
class Sites(Dependence):
    """The periods or places of a kernel, with the block of each."""

    kernel: Kernel
    sites: np.ndarray
    blocks: np.ndarray

    def splits_a_unit(self, cluster: str, unit: str, call: str) -> DataError:
        return DataError(
            f"vcov={self.kernel} sets apart the rows of one {unit}, which {call} compares as one "
            f"record. Leave vcov= out: errors are then clustered by {unit!r}, which allows any "
            "serial correlation."
        )

    def variance(self, base: Variance, fit: FittedColumns) -> Variance:
        if fit.has_other_samples:
            note = "vcov= applies to the data alone. The other sample's rows count as independent."
            base = replace(base, notes=(note,))
        site, present = pd.factorize(fit.sample.column(_SITE), sort=True)
        # Numbered by their sites, blocks get the same folds in any order of the rows.
        blocks = pd.factorize(self.blocks[present], sort=True)[0]
        base, sites = replace(base, clusters=(blocks[site],)), self.sites[present]
        variance = self.kernel.variance(base, sites, site=site, column=self.kernel.column)
        if variance.reach > kernels.MOST_REACH:
            raise DataError(
                f"vcov={self.kernel} joins {variance.reach:.0%} of all pairs of rows, which leaves "
                "too few independent ones to measure noise. Shorten its reach, or use more data."
            )
        return variance


@dataclass(frozen=True)
class HAC(Kernel):
    """Errors that allow for serial correlation: Newey–West, or Driscoll–Kraay where a period has
    several rows.

    Args:
        time: A column name or an array, of numbers, dates or periods. The rows may come in any
            order, and periods may be absent.
        lags: The last lag with any weight, in steps of the series. By default the lags are chosen,
            and the variance is corrected for what lies beyond them.

    Examples:
        >>> dml("inflation ~ plr(shock) | x1 + x2", data, vcov=HAC("month"))
    """

    time: Any
    lags: int | None = None

    def __post_init__(self) -> None:
        if self.lags is not None:
            check_count("lags", self.lags, 0, 10**15, ", or None to have it chosen")

    @property
    def columns(self) -> dict[str, Any]:
        return {"time": self.time}

    def _sites(self, whole: Sample, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        values = whole.column(self.time)
        times = as_times(values)
        remedy = (
            "HAC needs a time in each row: a number, a date or a period. Convert text with "
            "pd.to_datetime, and fill in or drop the rows that have none."
        )
        known = np.isfinite(times)
        _refuse_rows(_of_kept(~known, sample), _of_kept(values, sample), self.time, sample, remedy)
        times[~known] = times[known.argmax()]
        # Rows that are dropped still show the step of the series.
        distinct, site = np.unique(times, return_inverse=True)
        site, present = pd.factorize(_of_kept(site, sample), sort=True)
        return in_steps(distinct)[present], site

    def _kernel(self, sites: np.ndarray) -> tuple[np.ndarray, int]:
        """Chosen lags count the periods that occur, and so suit irregular times too."""
        if self.lags is None:
            return np.arange(len(sites), dtype=float), kernels.automatic_lags(len(sites))
        return sites, int(self.lags)

    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        return kernels.stretches(*self._kernel(sites))

    def variance(self, base: Variance, sites: np.ndarray, **given: Any) -> kernels.Nearby:
        times, lags = self._kernel(sites)
        corrected = self.lags is None
        return base.recast(kernels.Serial, **given, times=times, lags=lags, corrected=corrected)


@dataclass(frozen=True)
class Conley(Kernel):
    """Errors that allow any two rows within a distance of each other to covary, at any times.

    Args:
        lat: The latitude in degrees, as a column name or an array.
        lon: The longitude in degrees, from −180 to 180 or from 0 to 360.
        km: The distance along the Earth's surface.

    Examples:
        >>> dml("income ~ ate(road) | x1 + x2", towns, vcov=Conley("lat", "lon", km=100))
    """

    lat: Any
    lon: Any
    km: float

    def __post_init__(self) -> None:
        if isinstance(self.km, bool) or not (isinstance(self.km, Real) and 0 < self.km < np.inf):
            raise RieszError(f"km={self.km!r} must be a positive distance, such as km=100.")

    @property
    def columns(self) -> dict[str, Any]:
        return {"lat": self.lat, "lon": self.lon}

    def _sites(self, whole: Sample, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        degrees = []
        ranges = (self.lat, "latitude", -90, 90), (self.lon, "longitude", -180, 360)
        for name, kind, low, high in ranges:
            values = _of_kept(whole.column(name), sample)
            amounts = np.asarray(pd.to_numeric(np.asarray(values), errors="coerce"), float)
            remedy = (
                f"Conley needs a {kind} in degrees, from {low} to {high}, and takes the latitude "
                "first. Correct or drop such rows."
            )
            _refuse_rows(~((low <= amounts) & (amounts <= high)), values, name, sample, remedy)
            degrees.append(amounts)
        places, site = np.unique(degrees[0] + 1j * (degrees[1] % 360), return_inverse=True)
        return kernels.on_sphere(places.real, places.imag), site

    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        return kernels.regions(sites, float(self.km))

    def variance(self, base: Variance, sites: np.ndarray, **given: Any) -> kernels.Nearby:
        return base.recast(kernels.Spatial, **given, points=sites, km=float(self.km))


def check_options(vcov: Any, strata: Any, clusters: tuple[str, ...]) -> None:
    if vcov is not None and not isinstance(vcov, Kernel):
        raise RieszError(
            f"vcov= takes HAC('month') or Conley('lat', 'lon', km=100), not {vcov!r}. Errors are "
            "robust without it. For clusters, did you mean 'cluster'?"
        )
    if vcov is not None and (clusters or strata is not None):
        raise RieszError(
            f"vcov={type(vcov).__name__}(...) cannot be combined with "
            f"{'cluster' if clusters else 'strata'}=. It already lets the rows of one period or "
            "place covary. Leave one of the two out."
        )
    if strata is not None and len(clusters) > 1:
        raise RieszError(
            "Beside strata=, cluster= takes one variable: the units that were sampled first."
        )
