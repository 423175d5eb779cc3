"""Periods and dates of adoption, read as users write them."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import LARGEST, Values, folded, show
from rieszreg.estimand.inputs import in_order_of_words
from rieszreg.exceptions import DataError, listing

_YEAR_FIRST = re.compile(r"(\d{4})[\W_]*([qmhw]?)(\d{1,2})")
_MONTHS_IN = {"": 1, "m": 1, "q": 3, "h": 6}
# A year alone, a day with its year first, a month before its year, or a month or quarter by name.
_PLAIN_DATE = re.compile(r"\d{4}(\W\d\d?\W\d\d?.*)?|\d\d?\W\d{4}|(?=.*[a-z]).*\d{4}.*")
_QUARTER_FIRST = re.compile(r"(q[1-4])\W*(\d{4})")
_NEVER_WORDS = re.compile(r"0|0\.0|inf|nan|nat|none|never.*")
_ROUNDING = 2 * float(np.finfo(np.float32).eps)
_LATE = LARGEST**2  # past any number in the data, and still so in an expression such as first - 1
NEVER = np.iinfo(np.int32).max  # the position of that date among the periods


def _first_day(label: object) -> pd.Timestamp | None:
    """Read text such as 2019-08, 2019Q3, 2019m8, 2019-20 or Aug 2019. 3/4/2019 is ambiguous."""
    text = _QUARTER_FIRST.sub(r"\2\1", folded(show(label)))
    match = _YEAR_FIRST.fullmatch(text)
    with suppress(ValueError, OverflowError):
        if match:
            year, kind, count = int(match[1]), match[2], int(match[3])
            if kind == "w":
                return pd.Timestamp(year, 1, 1) + pd.Timedelta(weeks=count - 1)
            if not kind and not 1 <= count <= 12 and count == (year + 1) % 100:
                return pd.Timestamp(year, 12, 1)  # a school or fiscal year
            return pd.Timestamp(year, 1 + _MONTHS_IN[kind] * (count - 1), 1)
        if _PLAIN_DATE.fullmatch(text):
            return pd.Timestamp(text).tz_localize(None)
    return None


def _days(labels: pd.Index) -> np.ndarray:
    """Give each label's first day as a number, or NaN."""
    if labels.dtype.kind in "Mm":
        return columns.numbers(labels)
    return columns.numbers(pd.DatetimeIndex([_first_day(label) for label in labels]).to_numpy())


def _is_text(levels: pd.Index) -> bool:
    return levels.dtype.kind not in "biufMm"


def read_periods(values: Values, name: str) -> tuple[pd.Index, np.ndarray]:
    """Give the periods in order, and each row's position among them."""
    periods = columns.levels(values)
    worded = in_order_of_words(periods) if _is_text(periods) else None
    if worded is not None:
        return worded, columns.codes(values, worded)
    if not columns.is_labels(values) or values.ordered:
        return periods, columns.codes(values, periods)
    if not _is_text(periods):
        return periods.sort_values(), columns.codes(values, periods.sort_values())
    days = _days(periods)
    if np.isnan(days).any():
        raise DataError(
            f"The periods of {name!r} ({listing(periods[np.isnan(days)], 4)}) have no order. Use "
            "numbers, dates, text such as 2019-08 or 2019Q3, or an ordered categorical."
        )
    _, first, position = np.unique(days, return_index=True, return_inverse=True)
    return periods[first], position[columns.codes(values, periods)]


def with_never_last(values: Values, periods: pd.Index, name: str) -> Values:
    """Recode the marks for never treated, which are missing, 0 and inf, as one late value."""
    if columns.is_labels(values) and not _is_text(values.categories):
        values = np.asarray(values)
    if columns.is_labels(values):
        labelled = values if "never" in values.categories else values.add_categories("never")
        return labelled.fillna("never")
    if values.dtype.kind == "M":
        return np.where(np.isnat(values), np.datetime64("2262-01-01"), values)
    values = columns.numbers(values)
    never = np.isnan(values) | (values == np.inf)
    has_zero = periods.dtype.kind in "iuf" and periods[0] <= 0 <= periods[-1]
    if has_zero and never.any():
        return np.where(never, _LATE, values)  # so 0 is a date like any other
    if has_zero and periods[0] < 0 and (values == 0).any():
        raise DataError(
            f"{name} = 0 may mean never treated, or treated from the period 0. If it means never, "
            "replace it with np.inf. If it is a period, add a constant to the periods and to "
            f"{name}, so that all are positive."
        )
    return np.where(never | (values == 0), _LATE, values)


def first_treated(values: Values, periods: pd.Index, name: str) -> np.ndarray:
    """Give the position of the first period at or after each date, or else NEVER."""
    dates = columns.levels(values)
    if _is_text(dates):
        never = np.array([bool(_NEVER_WORDS.fullmatch(folded(show(date)))) for date in dates])
    else:
        never = dates > LARGEST if dates.dtype.kind == "f" else np.zeros(len(dates), bool)
    position = np.full(len(dates), len(periods))
    position[~never] = _positions(dates[~never], periods, name)
    return np.where(position < len(periods), position, NEVER)[columns.codes(values, dates)]


def _positions(dates: pd.Index, periods: pd.Index, name: str) -> np.ndarray:
    if _is_text(periods) and dates.isin(periods).all():
        return periods.get_indexer(dates)
    if periods.dtype.kind in "biuf" and dates.dtype.kind != "M":
        own = np.asarray(pd.to_numeric(dates, errors="coerce"), float)
        others = periods.to_numpy(float)
        if (others % 1).any():  # rounding must not put a date such as 2019 + 7/12 past its period
            own = own - min(_ROUNDING * np.abs(others).max(), np.diff(others).min(initial=1) / 10)
    else:
        own, others = _days(dates), _days(periods)
    if np.isnan(own).any() or not (np.diff(others) > 0).all():
        raise DataError(
            f"adoption={name} holds {show(dates[np.isnan(own).argmax()])}, which cannot be placed "
            f"among periods such as {show(periods[0])}. Write both in the same way, and mark the "
            "never treated as missing."
        )
    return np.searchsorted(others, own)
