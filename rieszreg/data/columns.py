"""A column of any dtype, as one of three kinds: numbers, dates or labels."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from rieszreg.exceptions import DataError, listing, suggest
from rieszreg.limits import FEW_VALUES

# A NumPy array of numbers, booleans or dates, or a pandas Categorical.
Values: TypeAlias = Any
Rows: TypeAlias = dict[str, Values]

_CODE = re.compile(r"0\d+|-?\d{16,}")
_WRITTEN_NUMBER = re.compile(r"[^\w<>]*\d[\d\s.,'’/:-]*(e[+-]?\d+)?[^\w+]*", re.IGNORECASE)
_SEPARATED_DIGITS = re.compile(
    r"[^\w<>]*\d+([,'’\s]\d+)+(\.\d+)?\W*|[$€£]\s*[\d.]+|[\d.]+\s*[$€£%]"
)
_MISSING_MARK = re.compile(
    r"#?n/?a|n\.a\.?|nan|null|none|missing|\.[a-z]?|\W+|#.+[!?]", re.IGNORECASE
)
_BAND = re.compile(r"\W*(\d[\d,]*(?:\.\d+)?)\s*[kK%]?\s*(?:-|–|to)\W*(\d[\d,]*(?:\.\d+)?)\D*")
# As R's and pandas' cut write it. With two round brackets, it would be an accountant's -1,234.
_INTERVAL = re.compile(r"\[[^,]+,[^,]+[)\]]|\([^,]+,[^,]+\]")
# Marks a gap among long integers, as NaT does among dates. A round number could be a real one.
_NO_INTEGER = -0x7A3C_91E5_D2B8_4F67
LARGEST = 1e60
# For each exponent of a single-precision number, 10 to the decimal places that it tells apart.
_PLACES = 10.0 ** np.floor((150 - np.arange(256)) * np.log10(2)).clip(0, 22)


def clean(values: Any, name: str) -> Values:
    """Convert one column. Plain NumPy numbers pass through without a copy."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufMm":
        plain = values.to_numpy() if isinstance(values, pd.Series) else np.asarray(values)
        if dtype.kind == "f" and dtype.itemsize not in (4, 8):
            return plain.astype(np.float64)  # pandas cannot index half or long floats
        return plain if dtype.isnative else plain.astype(dtype.newbyteorder())
    if isinstance(values, pd.Categorical):
        return values
    series = pd.Series(values, copy=False)
    if isinstance(dtype, pd.CategoricalDtype):
        if types.is_bool_dtype(dtype.categories.dtype):
            return clean(series.astype("boolean"), name)
        if not isinstance(dtype.categories.dtype, np.dtype):
            # Nullable and Arrow categories become NumPy's, which the checks on labels understand.
            categories = pd.Index(dtype.categories.tolist(), tupleize_cols=False)
            series = series.cat.rename_categories(categories)
        return _readable(series.array, name)
    if isinstance(dtype, pd.PeriodDtype):
        return series.dt.to_timestamp().to_numpy()
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind == "M":
        return clean(pa.array(series).to_pandas(date_as_object=False), name)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return series.dt.tz_localize(None).to_numpy()  # local time, as .dt.hour should give
    if types.is_bool_dtype(dtype) and not series.hasnans:
        return series.to_numpy(bool)
    if dtype.kind in "iu" and (not series.hasnans or _is_long(series.dropna().to_numpy())):
        whole = series.fillna(0).to_numpy().astype(np.int64)  # floats would merge identifiers
        whole[series.isna().to_numpy()] = _NO_INTEGER
        return whole
    if dtype.kind in "biuf":
        single = dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4  # kept for `as_written`
        return series.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    return _from_objects(series, name)


def _is_long(values: np.ndarray) -> bool:
    """Whether some numbers are so large that a float cannot tell them from the next integer."""
    return math.ulp(np.fmax.reduce(np.abs(values.astype(np.float64, copy=False)), initial=0)) > 1


def _from_objects(series: pd.Series, name: str) -> Values:
    try:
        codes, distinct = pd.factorize(series)
    except (TypeError, NotImplementedError):
        raise _unusable(name, series.iloc[0]) from None
    try:
        distinct = pd.Index(distinct, dtype=object, tupleize_cols=False)
    except (UnicodeError, pa.ArrowException):  # Arrow's text is decoded only now
        stored = pa.array(distinct).cast(pa.large_binary()).to_pylist()
        raise _badly_encoded(name, next(b for b in stored if not b.isascii())) from None
    kind = types.infer_dtype(distinct)
    if kind == "complex":
        raise _unusable(name, distinct[0])
    if kind in ("date", "datetime", "datetime64"):
        if any(getattr(time, "tzinfo", None) for time in distinct):
            # Row by row, since one instant in two zones is one distinct value but two clocks.
            clocks = series.map(lambda time: pd.Timestamp(time).tz_localize(None))
            return pd.to_datetime(clocks).to_numpy()
        return _take(pd.to_datetime(distinct), codes)
    if kind in ("timedelta", "timedelta64"):
        return _take(pd.to_timedelta(distinct), codes)
    labels = _readable(pd.Categorical.from_codes(codes, distinct), name)
    numbers = _parsed_numbers(labels.categories)
    if numbers is not None:
        return _take(numbers, labels.codes)
    return labels.reorder_categories(natural_order(labels.categories))


def _unusable(name: str, example: object) -> DataError:
    return DataError(
        f"Column {name!r} holds values such as {example!r}, which are neither real numbers, "
        "dates nor labels. Convert it, or leave it out of the formula."
    )


def _badly_encoded(name: str, example: object) -> DataError:
    return DataError(
        f"Column {name!r} holds badly encoded text, such as {example!a}. Read the file again in "
        "the encoding that it was saved in, such as encoding='latin-1' or 'cp1252'."
    )


def _take(distinct: pd.Index, codes: np.ndarray) -> np.ndarray:
    return pd.api.extensions.take(distinct.to_numpy(), codes, allow_fill=True)


def _readable(labels: pd.Categorical, name: str) -> pd.Categorical:
    """Refuse text that was decoded wrongly, and read empty text as missing, as Stata stores it."""
    text = [label for label in labels.categories if isinstance(label, str)]
    try:
        "".join(text).encode()
    except UnicodeEncodeError as error:
        example = next(label for label in text if error.object[error.start] in label)
        raise _badly_encoded(name, example) from None
    blanks = [label for label in text if not label.strip()]
    return labels.remove_categories(blanks) if blanks else labels


def _parsed_numbers(labels: pd.Index) -> pd.Index | None:
    text = [str(label).strip() for label in labels]
    if any(_CODE.fullmatch(item) for item in text):
        return None  # "01" and "02134" are codes, and so are digits too many for a float
    words = {"true": "1", "false": "0", "nan": ""}
    try:
        return pd.Index(pd.to_numeric([words.get(item.casefold(), item) for item in text]))
    except ValueError:
        return None


def natural_order(labels: Sequence[Any]) -> list[Any]:
    """Sort labels so that "group 2" comes before "group 10"."""

    def key(label: Any) -> tuple[list[Any], str]:
        parts = re.split(r"(\d{1,18})", folded(label))
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(label)

    return sorted(labels, key=key)


def _as_seen(label: object) -> str:
    """A label without the differences that cannot be seen: of spacing, and of encoding."""
    return " ".join(unicodedata.normalize("NFKC", str(label)).split())


def folded(label: object) -> str:
    """Remove the differences that typing brings to a label: also case and a final full stop."""
    text = _as_seen(label).casefold()
    return text.removesuffix(".") or text


def internal(name: str) -> str:
    """Name a column of our own, which no column of the user's can clash with."""
    return "\0" + name


def is_internal(name: str) -> bool:
    return name.startswith("\0")


def may_be_text(dtype: Any) -> bool:
    return dtype.kind not in "biufMm" and not isinstance(dtype, pd.CategoricalDtype)


def is_labels(values: Values) -> bool:
    return isinstance(values, pd.Categorical)


def is_missing(values: Values) -> np.ndarray:
    """Mark the missing values."""
    return values == _NO_INTEGER if values.dtype == np.int64 else pd.isna(values)


def numbers(values: Any, name: str = "the argument") -> np.ndarray:
    """Convert values to float64, with dates as day counts."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if isinstance(values, pd.Series | pd.Categorical) and values.dtype == "category":
        labels = pd.Categorical(values)
        if not types.is_numeric_dtype(labels.categories):
            check_not_numbers_as_text(levels(labels), name)
            raise DataError(
                f"{name} must be numeric, but holds labels such as {listing(labels.categories, 3)}."
                " Recode it as numbers, or compare it with one label, as in I(x == 'yes')."
            )
    array = np.asarray(values)
    if array.dtype.kind == "M":
        array = array - np.datetime64(0, "s")
    if array.dtype.kind == "m":
        return array / np.timedelta64(1, "D")
    return array.astype(np.float64, copy=False)


def as_written(values: Any) -> Any:
    """Widen single precision to the decimals that it stands for, and leave all else alone.

    Widened bit for bit, 2.3 is 2.29999995, which falls on the wrong side of a cut-off at 2.3.
    """
    if not isinstance(values, np.ndarray | np.floating) or values.dtype != np.float32:
        return values
    single = np.asarray(values)
    scale = _PLACES[(single.view(np.uint32) >> 23) & 255]
    decimal = np.rint(single * scale) / scale
    return np.where(decimal.astype(np.float32) == single, decimal, single)[()]


def levels(values: Values) -> pd.Index:
    """List the values that occur, in their natural order."""
    if is_labels(values):
        counts = np.bincount(values.codes[values.codes >= 0], minlength=len(values.categories))
        return values.categories[counts > 0]
    distinct = np.sort(pd.unique(values))
    return pd.Index(distinct.astype(np.int64) if distinct.dtype == bool else distinct)


def is_binary(values: Values) -> bool:
    """Tell whether at most two values occur. The first rows settle it for most amounts."""
    distinct = levels if is_labels(values) else pd.unique
    return len(distinct(values[:100])) <= 2 and len(distinct(values)) <= 2


def codes(values: Values, among: pd.Index) -> np.ndarray:
    """Find each value's position among the levels, or -1."""
    if is_labels(values):
        return np.append(among.get_indexer(values.categories), -1)[values.codes]
    if values.dtype.kind in "biuf" and len(among) == 2 and among.dtype.kind in "iuf":
        first, second = among.to_numpy()
        # Arithmetic is quicker than a look-up: the second gives 1, the first 0 and others -1.
        return 2 * (values == second).astype(np.intp) + (values == first) - 1
    return among.get_indexer(values.astype(np.int64) if values.dtype == bool else values)


def varies_in_its_level(values: Values, codes: np.ndarray) -> np.ndarray:
    """Mark the rows whose level holds more than one value."""
    values = values.codes if is_labels(values) else values
    example = np.empty(codes.max() + 1, values.dtype)
    example[codes] = values
    return (np.bincount(codes, values != example[codes]) > 0)[codes]


def level_codes(value: Any, among: pd.Index) -> np.ndarray:
    """Find positions among the levels, or -1. The shape is (1,) for a scalar, or else (n,)."""
    if np.isscalar(value) and value in among:
        return np.array([among.get_loc(value)])
    return codes(clean(pd.Series(value if np.ndim(value) else [value]), ""), among)


def identifier_codes(values: Values, name: str) -> np.ndarray:
    """Number the distinct identifiers in order of appearance. Case and punctuation count."""
    if values.dtype.kind == "f" and _is_long(values):
        raise DataError(
            f"{name!r} holds identifiers such as {values.max():.0f} as floats, which cannot keep "
            "so many digits apart. Read the file again with dtype_backend='pyarrow', or read "
            "that column as text."
        )
    if is_labels(values):
        values = pd.factorize(values.categories.map(_as_seen))[0][values.codes]
    return pd.factorize(values)[0]


def show(level: object) -> str:
    """Write a level as it should read in a label."""
    if isinstance(level, float | np.floating):
        return f"{as_written(level):.10g}"
    return str(level).strip().removesuffix(" 00:00:00")


def check_magnitude(largest: float, name: str) -> None:
    """Variances take fourth powers, which must neither overflow nor round to zero."""
    if largest and not 1 / LARGEST <= largest <= LARGEST:
        raise DataError(
            f"{name} has values of size {largest:.3g}, too extreme to compute with. Change its "
            f"units, so that they lie between {1 / LARGEST:g} and {LARGEST:g}."
        )


def check_distinct_labels(labels: pd.Index, name: str) -> None:
    """Among a few labels, two that differ only in their typing are nearly always one level.

    Among many, as with firms or generated keys, they are often two, and are left as they are.
    """
    if labels.dtype.kind != "O":
        return
    first: dict[str, object] = {}
    merged = {label: first.setdefault(folded(label), label) for label in labels}
    twins = {label: twin for label, twin in merged.items() if label != twin}
    if twins and len(first) <= FEW_VALUES:
        label, twin = next(iter(twins.items()))
        raise DataError(
            f"{name} has the levels {twin!r} and {label!r}, which differ only by case, spaces or "
            f"typography. If they are one level, merge them with .replace({twins!r}) on the "
            "column. If they are two, give one of them another name."
        )


def check_comparable(values: Values, constant: object, name: str) -> None:
    """Refuse a comparison such as g == 'North' that a slip makes false on every row."""
    if is_labels(values) and constant not in values.categories:
        hint = suggest(str(constant), values.categories)
    elif values.dtype.kind in "biuf" and isinstance(constant, str):
        hint = "The column holds numbers, so leave out the quotes."
    else:
        return
    raise DataError(f"The formula compares {name!r} with {constant!r}, which it never is. {hint}")


def _are_bands(text: list[str]) -> bool:
    """Whether most labels are ranges such as "18-24". Unlike dates, these never overlap."""
    if 2 * sum(bool(_INTERVAL.fullmatch(item)) for item in text) >= len(text):
        return True
    matches = filter(None, map(_BAND.fullmatch, text))
    bands = sorted([float(end.replace(",", "")) for end in match.groups()] for match in matches)
    ends = [end for band in bands for end in band]
    return 2 * len(bands) >= len(text) and all(a <= b for a, b in pairwise(ends))


def check_not_numbers_as_text(labels: pd.Index, name: str) -> None:
    """Refuse text that is a numeric or date column which pandas could not read."""
    if labels.dtype.kind != "O":
        return
    text = [str(label).strip() for label in labels]
    number = _WRITTEN_NUMBER.match if len(text) > FEW_VALUES else _WRITTEN_NUMBER.fullmatch
    others = [item for item in text if not number(item)]  # of many labels, "70 kg" is a number too
    numeric = len(text) - len(others)
    if numeric < len(others) or (numeric == len(others) and len(text) > 2):
        return
    if all(item.isdigit() for item in text) or _are_bands(text):
        return
    separated = [item for item in text if _SEPARATED_DIGITS.fullmatch(item)]
    marks = [item for item in others if _MISSING_MARK.fullmatch(item)]
    if separated or marks or len(text) > FEW_VALUES:
        unreadable = list(np.array(text, object)[pd.isna(pd.to_numeric(text, errors="coerce"))])
        raise DataError(
            f"{name} looks like numbers or dates stored as text: it has {len(text)} distinct "
            f"values, such as {listing(unreadable or text, 3)}. Read the file "
            "with pandas' decimal=, thousands= or na_values=, or convert the column with "
            "pd.to_numeric or pd.to_datetime. If these are categories, wrap the name in C()."
        )


def aligned(values: pd.Series | pd.DataFrame, index: pd.Index, name: str) -> Any:
    """Match a pandas object from outside the frame to the rows by its index."""
    if values.index.equals(index):
        return values
    same_depth = values.index.nlevels == index.nlevels
    if not (same_depth and values.index.is_unique and index.isin(values.index).all()):
        raise DataError(
            f"The index of {name} does not match the data's. Add it to the data as a column, "
            "or pass .to_numpy() if the rows are in the same order."
        )
    return values.reindex(index)


def concatenate(parts: Sequence[Values], name: str) -> Values:
    """Join one column's partitions."""
    if len(parts) == 1:
        return parts[0]
    if not any(map(is_labels, parts)):
        mixed = {part.dtype.kind for part in parts} == {"i", "f"}
        if mixed and {part.dtype.kind for part in parts if _is_long(part)} == {"i"}:
            # Short integers beside a gap were read as floats, which must not spread to long ones.
            return np.concatenate(parts, dtype=np.int64, casting="unsafe")
        return np.concatenate(parts)
    if not all(map(is_labels, parts)):
        raise DataError(
            f"Column {name!r} holds numbers in some partitions and other text in the rest. "
            "Convert it with to_numeric, or make it a category."
        )
    if all(part.dtype == parts[0].dtype for part in parts):
        return types.union_categoricals(parts)
    # A partition with no labels at all has categories of another dtype.
    parts = [part.rename_categories(part.categories.astype(object)) for part in parts]
    joined = types.union_categoricals(parts, ignore_order=True)
    return joined.reorder_categories(natural_order(joined.categories))


def take(rows: Rows, which: Any) -> Rows:
    return {name: values[which] for name, values in rows.items()}


def length(rows: Rows) -> int:
    return len(next(iter(rows.values())))
