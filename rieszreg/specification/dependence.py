"""strata= and vcov=: reading how the rows depend on each other, and making their `Variance`."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values, show
from rieszreg.data.sample import Sample
from rieszreg.exceptions import DataError, RieszError
from rieszreg.inference.nearby import MOST_REACH, Nearby
from rieszreg.inference.serial import Serial, automatic_lags, stretches
from rieszreg.inference.spatial import Spatial, on_sphere, regions
from rieszreg.inference.surveys import Stratified
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import MIN_ARM
from rieszreg.specification.options import check_count

_SITE, _STRATUM = columns.internal("site"), columns.internal("stratum")
_YEAR_FIRST = re.compile(r"\d{4}[-/ ]?[QqMm]\d{1,2}|\d{4}[-/]\d.*")


def _fields(variance: Variance) -> dict[str, Any]:
    return {field.name: getattr(variance, field.name) for field in fields(variance)}


def _of_kept(values: Values, sample: Sample) -> Values:
    return values if sample.kept is None else values[sample.kept]


def _refuse_rows(bad: np.ndarray, values: Values, name: str, sample: Sample, remedy: str) -> None:
    if bad.any():
        row, more = int(bad.argmax()), int(bad.sum()) - 1
        value = "missing" if columns.is_missing(values)[row] else show(values[row])
        raise DataError(
            f"{name.strip('()')!r} is {value} in row {show(sample.index[row])}"
            + f", and unusable in {more:,} more" * (more > 0)
            + f". {remedy}"
        )


@dataclass(frozen=True)
class Survey:
    """The strata, with each one's sampling units in the whole of the data."""

    column: str
    sizes: np.ndarray
    clustered: bool

    @classmethod
    def read(
        cls, column: str, clusters: tuple[str, ...], parts: list[str], whole: Sample, sample: Sample
    ) -> tuple[Self, Sample, tuple[str, ...]]:
        """Also nest the clusters, whose columns are `parts`, where their numbers restart."""
        given = whole.gather([column, *parts])
        known = ~np.any([columns.is_missing(values) for values in given.values()], axis=0)
        codes = [columns.identifier_codes(values[known], name) for name, values in given.items()]
        stratum = np.zeros(whole.n, int)
        stratum[known] = codes[0]
        firsts = np.unique(combine(codes, int(known.sum())), return_index=True)[1]
        sizes = np.bincount(codes[0][firsts] if parts else codes[0])
        own = _of_kept(stratum, sample)
        for name in clusters:
            unit = columns.identifier_codes(sample.column(name), name)
            if not is_nested(unit, own):
                clusters = (f"{column.strip('()')}^{name.strip('()')}",)
                sample = sample.assign({clusters[0]: combine([own, unit], sample.n)})
        survey = cls(column.strip("()"), sizes, bool(parts))
        return survey, sample.assign({_STRATUM: own}), clusters

    def variance(self, base: Variance, sample: Sample) -> Variance:
        stratum, present = pd.factorize(sample.column(_STRATUM))
        sizes = self.sizes[present]
        if base.clusters and not self.clustered:  # a panel's units, which were not named
            if not is_nested(base.clusters[0], stratum):
                note = (
                    f"The clusters by {base.cluster_names[0]} span the strata of {self.column}, "
                    "so errors take no credit for the strata."
                )
                return replace(base, notes=(note,))
            sizes = np.bincount(stratum[np.unique(base.clusters[0], return_index=True)[1]])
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
        given = _fields(replace(base, strata=(stratum,), notes=(note,) * bool(lone)))
        return Stratified(**given, sizes=sizes, column=self.column)


class Kernel(ABC):
    """A value of vcov=. Once it is bound, its fields hold the names of columns."""

    @property
    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """It gives the fields that stand for columns."""

    @abstractmethod
    def _sites(self, whole: Sample, sample: Sample) -> np.ndarray:
        """Check the columns, and give a number for the site of each of the sample's rows."""

    @abstractmethod
    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        """Group the distinct sites, which are sorted."""

    @abstractmethod
    def _variance(self, sites: np.ndarray, **given: Any) -> Nearby: ...

    @property
    def _column(self) -> str:
        return ", ".join(name.strip("()") for name in self.columns.values())

    @property
    def blocks(self) -> str:
        """It names the column of blocks, which stand in for clusters."""
        return f"(blocks of {self._column})"

    def read(self, whole: Sample, sample: Sample) -> Sample:
        values = self._sites(whole, sample)
        sites, site = np.unique(values, return_inverse=True)
        if len(sites) < MIN_ARM:
            raise DataError(
                f"vcov={self} finds {len(sites)} distinct values of {self._column}, and needs "
                f"{MIN_ARM} to measure noise. Check the data, or use cluster= in its place."
            )
        return sample.assign({_SITE: values, self.blocks: self._blocks(sites)[site]})

    def variance(self, base: Variance, sample: Sample) -> Variance:
        sites, site = np.unique(sample.column(_SITE), return_inverse=True)
        # Numbered in this way, blocks get the same folds in any order of the rows.
        blocks = np.unique(sample.column(self.blocks), return_inverse=True)[1]
        given = _fields(replace(base, clusters=(blocks,)))
        variance = self._variance(sites, **given, site=site, column=self._column)
        if variance.reach > MOST_REACH:
            raise DataError(
                f"vcov={self} joins {variance.reach:.0%} of all pairs of rows, which leaves too "
                "few independent ones to measure noise. Give it a shorter reach, or use more data."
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

    def _sites(self, whole: Sample, sample: Sample) -> np.ndarray:
        values = whole.column(self.time)
        times = _as_times(values)
        remedy = (
            "HAC needs a time in each row: a number, a date or a period. Convert text with "
            "pd.to_datetime, and fill in or drop the rows that have none."
        )
        known = np.isfinite(times)
        _refuse_rows(_of_kept(~known, sample), _of_kept(values, sample), self.time, sample, remedy)
        distinct = np.unique(times[known])
        return _steps(distinct)[distinct.searchsorted(_of_kept(times, sample))]

    def _kernel(self, sites: np.ndarray) -> tuple[np.ndarray, int]:
        """Chosen lags count the periods that occur, and so suit irregular times too."""
        if self.lags is None:
            return np.arange(len(sites), dtype=float), automatic_lags(len(sites))
        return sites, int(self.lags)

    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        return stretches(*self._kernel(sites))

    def _variance(self, sites: np.ndarray, **given: Any) -> Nearby:
        times, lags = self._kernel(sites)
        return Serial(**given, times=times, lags=lags, automatic=self.lags is None)


def _as_times(values: Values) -> np.ndarray:
    """Give times as numbers, with NaN where there is none. Dates are in days."""
    if columns.is_labels(values):
        labels = values.categories
        if labels.dtype.kind in "iufMm":
            times = _as_times(labels.to_numpy())
        else:
            times = columns.numbers(pd.DatetimeIndex([_as_date(str(each)) for each in labels]))
            if values.ordered and np.isnan(times).any():
                times = np.arange(len(labels), dtype=float)
        return np.r_[times, np.nan][values.codes]
    times = np.where(columns.is_missing(values), np.nan, columns.numbers(values))
    code, distinct = pd.factorize(times)
    if values.dtype.kind in "iuf" and len(distinct) and np.all(distinct % 1 == 0):
        for form, unit in (("%Y%m", 100), ("%Y%m%d", 10_000)):  # as in 199912 and 19991231
            if 1700 * unit < distinct.min() and distinct.max() < 2200 * unit:
                with suppress(ValueError):
                    dates = pd.to_datetime(distinct.astype(int).astype(str), format=form)
                    return np.r_[columns.numbers(dates), np.nan][code]
    return times


def _as_date(text: str) -> Any:
    """Only text that starts with its year cannot be misread."""
    with suppress(ValueError):
        if _YEAR_FIRST.fullmatch(text := text.strip()):
            return pd.Timestamp(re.sub(r"(?<=^\d{4})[-/ ]?[Mm]", "-", text)).tz_localize(None)
    return pd.NaT


def _steps(times: np.ndarray) -> np.ndarray:
    """Count sorted times in steps of the series, though months differ in length."""
    gaps = np.diff(times)
    if not len(gaps):
        return np.zeros(1)
    step = np.quantile(gaps, 0.1, method="lower")  # a few stray times must not set it
    step = gaps[np.abs(gaps / step - 1) < 0.15].mean()
    if step == 1 and np.all(gaps % 1 == 0) and len(np.unique(times % 7)) == 5 < np.ptp(times) / 7:
        weekday = np.unique(times % 7, return_inverse=True)[1]  # a weekend is no gap
        return 5 * (times // 7) + weekday
    return np.r_[0.0, np.where(gaps > step / 2, np.round(gaps / step), gaps / step).cumsum()]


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

    def _sites(self, whole: Sample, sample: Sample) -> np.ndarray:
        degrees = []
        for name, kind, low, high in (
            (self.lat, "latitude", -90, 90),
            (self.lon, "longitude", -180, 360),
        ):
            values = _of_kept(whole.column(name), sample)
            amounts = np.asarray(pd.to_numeric(np.asarray(values), errors="coerce"), float)
            remedy = (
                f"Conley needs a {kind} in degrees, from {low} to {high}, and takes the latitude "
                "first. Correct or drop such rows."
            )
            _refuse_rows(~((low <= amounts) & (amounts <= high)), values, name, sample, remedy)
            degrees.append(amounts)
        return degrees[0] + 1j * (degrees[1] % 360)  # one number, which sorts quickly

    def _blocks(self, sites: np.ndarray) -> np.ndarray:
        return regions(on_sphere(sites.real, sites.imag), float(self.km))

    def _variance(self, sites: np.ndarray, **given: Any) -> Nearby:
        return Spatial(**given, points=on_sphere(sites.real, sites.imag), km=float(self.km))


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
