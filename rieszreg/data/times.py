"""A column of times, in whatever form, as positions in a series."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values

_YEAR_FIRST = re.compile(r"\d{4}[-/ ]?[QqMm]\d{1,2}|\d{4}[-/]\d.*")
_IN_A_YEAR = (2, 4, 12, 52, 53)  # halves, quarters, months and weeks
_WEEKEND = [2, 3]  # of the days since 1970, which began on a Thursday


def as_times(values: Values) -> np.ndarray:
    """Give times as numbers, with NaN where there is none. Dates are in days."""
    if columns.is_labels(values):
        labels = values.categories
        if labels.dtype.kind in "iufMm":
            times = as_times(labels.to_numpy())
        else:
            times = columns.numbers(pd.DatetimeIndex([_as_date(str(each)) for each in labels]))
            if np.isnan(times).all():
                times = np.asarray(pd.to_numeric(labels, errors="coerce"), float)
            if values.ordered and np.isnan(times).any():
                times = np.arange(len(labels), dtype=float)
        return np.r_[times, np.nan][values.codes]
    times = np.where(columns.is_missing(values), np.nan, columns.numbers(values))
    if values.dtype.kind not in "iuf" or np.isnan(times).all():
        return times
    if not np.any(np.abs(times / 10_000 - 1950) > 250):  # as in 19991231
        code, distinct = pd.factorize(times)
        with suppress(ValueError):
            dates = pd.to_datetime([f"{each:.10g}" for each in distinct], format="%Y%m%d")
            return np.r_[columns.numbers(dates), np.nan][code]
    return _decoded(times)


def _decoded(times: np.ndarray) -> np.ndarray:
    """Count the periods of codes such as 19994, 1999.4, 199912 and 1999.12, and keep the rest."""
    low, high = np.nanmin(times), np.nanmax(times)
    for scale, base in ((1, 10), (10, 10), (1, 100), (100, 100)):
        if 1700 <= low * scale / base <= high * scale / base <= 2200:
            year, part = np.divmod(np.round(times * scale), base)
            counts = [count for count in _IN_A_YEAR if np.nanmax(part) <= count < base]
            is_whole = np.nanmax(np.abs(year * base + part - times * scale)) < 0.02  # as float32
            if counts and is_whole and np.nanmin(part) >= 1:
                return np.asarray(year * counts[0] + part)
    return times


def _as_date(text: str) -> Any:
    """Only text that starts with its year cannot be misread."""
    with suppress(ValueError):
        if _YEAR_FIRST.fullmatch(text := text.strip()):
            if "Q" in text.upper():
                return pd.Period(text, "Q").to_timestamp()
            return pd.Timestamp(re.sub(r"(?<=^\d{4})[-/ ]?[Mm]", "-", text)).tz_localize(None)
    return pd.NaT


def in_steps(times: np.ndarray) -> np.ndarray:
    """Count sorted times in steps of the series, though months differ in length."""
    gaps = np.diff(times)
    if not len(gaps):
        return np.zeros(1)
    step = np.quantile(gaps, 0.1, method="lower")  # a few stray times must not set it
    step = gaps[np.abs(gaps / step - 1) < 0.15].mean()
    if step == 1 and np.ptp(times) > 35 and np.all(gaps == np.round(gaps)):
        week, day = np.divmod(np.floor(times).astype(np.int64), 7)
        occurs = np.bincount(day, minlength=7) > 0
        if occurs.sum() == 5 and not occurs[_WEEKEND].any():  # which is then no gap
            return 5.0 * week + occurs.cumsum()[day]
    return np.r_[0.0, np.where(gaps > step / 2, np.round(gaps / step), gaps / step).cumsum()]
