"""Frames as sequences of partitions. In memory or on Dask, a source does one thing: map."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from statistics import multimode
from typing import Any, Protocol

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_list_like

from rieszreg.data.columns import Rows, Values, check_unique, clean, index_names, may_be_text
from rieszreg.data.threads import in_order
from rieszreg.exceptions import DataError

PARTITION_ROWS = 1 << 17
_MANY_COLUMNS = 30
_FEW_CELLS = 1 << 20
_COPIED_CELLS = 1 << 22
_FLOAT = np.dtype(np.float64)
_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


class Source(Protocol):
    names: list[str]
    index_names: list[str]  # those of the names that are levels of the frame's index
    index: pd.Index | None  # None where the rows are not in memory
    partitions: int
    text: frozenset[str]  # once restricted, the names that were stored as text, even if digits

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        """Yield function(clean columns, argument) for each listed partition, in order."""

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> Source:
        """Keep only these columns, and those spare ones that can be read."""


class MemorySource:
    """Columns in memory are cut into partitions so that no step copies all of them."""

    text: frozenset[str] = frozenset()

    def __init__(
        self, columns: Sequence[tuple[str, Any]], index: pd.Index, levels: bool = True
    ) -> None:
        self._columns = {str(name): values for name, values in columns}
        self.index_names = index_names(index.names, list(self._columns)) if levels else []
        self.names = [str(name) for name, _ in columns] + self.index_names
        self.index: Any = index
        self.partitions = max(1, math.ceil(len(index) / PARTITION_ROWS))
        self._shared: list[Values] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_shared": []}

    def _raw(self, name: str) -> Values:
        if name in self.index_names:
            return pd.Series(self.index.get_level_values(name))
        return self._columns[name]

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> MemorySource:
        check_unique(self.names, names)
        raw, columns = {}, {}
        for name in dict.fromkeys([*names, *spare]):
            try:
                raw[name] = self._raw(name)
                columns[name] = _prepared(raw[name], name)
            except DataError:
                if name in names:
                    raise
        text = frozenset(name for name in columns if may_be_text(raw[name].dtype))
        # Results read the columns again, and must not follow later edits of the caller's frame.
        if not _COPY_ON_WRITE or len(columns) * len(self.index) <= _COPIED_CELLS:
            columns = {name: values.copy() for name, values in columns.items()}
            raw = {}
        source = MemorySource(list(columns.items()), self.index, levels=False)
        source.text = text
        # While a Series shares a column, pandas' copy-on-write makes an edit copy it first.
        source._shared = list(raw.values())
        return source

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        def on_partition(partition: int) -> Any:
            span = slice(partition * PARTITION_ROWS, (partition + 1) * PARTITION_ROWS)
            rows: Rows = {name: clean(self._columns[name][span], name) for name in names}
            return function(rows, arguments[partition])

        return in_order(on_partition, list(arguments))


class _ForeignSource(MemorySource):
    """Columns from outside pandas. Only those that a fit picks are converted."""

    def _raw(self, name: str) -> Values:
        if name in self.index_names:
            return super()._raw(name)
        return as_series(self._columns[name], name, self.index)


class _LazySource(MemorySource):
    """A query, of which only the columns that a fit picks are computed."""

    def __init__(self, frame: nw.LazyFrame) -> None:
        rows = pd.RangeIndex(frame.select(nw.len()).collect().item())
        super().__init__([(name, None) for name in frame.collect_schema()], rows)
        self._frame = frame

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> MemorySource:
        frame = self._frame.select(*dict.fromkeys([*names, *spare])).collect()
        return _from_eager(frame).restricted(names, spare)


def _prepared(values: Values, name: str) -> Values:
    """Nullable numbers wait for their partition, as converting them all would copy the data."""
    if isinstance(values, pd.Series):
        nullable = not isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        return values.array if nullable else clean(values, name)
    return values


def as_series(values: Any, name: str, index: pd.Index | None = None) -> pd.Series:
    """Convert a column from any library to pandas. Integers stay exact where some are missing."""
    try:
        if isinstance(values, pa.Array):
            values = pa.chunked_array([values])
        column = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(column, nw.Series) and not isinstance(values, pd.Series):
            if column.dtype in (nw.Int128, nw.UInt128):
                column = column.cast(nw.String)
            if column.dtype.is_integer() and column.null_count():
                return pd.Series(pd.arrays.ArrowExtensionArray(column.to_arrow()), index)
            return pd.Series(column.to_native().to_pandas().array, index, copy=False)
        if isinstance(values, list | tuple) and infer_dtype(values) in ("integer", "integer-na"):
            values = pd.array(values)
        return pd.Series(values, index, copy=True)
    except Exception as error:
        raise DataError(
            f"{name!r} cannot be read as a column ({error}). Give it one value a row, as numbers, "
            "dates or text."
        ) from error


def _from_pandas(frame: pd.DataFrame) -> MemorySource:
    dtypes = frame.dtypes.tolist() if frame.shape[1] > _MANY_COLUMNS else []
    numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    if not numeric or 2 * dtypes.count(_FLOAT) <= frame.shape[1] or frame.size > _FEW_CELLS:
        return MemorySource(list(frame.items()), frame.index)
    # On small, wide data, one copy of the floats is far quicker than a Series for each.
    floats = frame.to_numpy(_FLOAT).T
    values = [floats[j] if each == _FLOAT else frame.iloc[:, j] for j, each in enumerate(dtypes)]
    return MemorySource(list(zip(frame.columns.tolist(), values, strict=True)), frame.index)


def _from_dict(data: Mapping[Any, Any]) -> MemorySource:
    """Entries with labels are joined on them. Otherwise there are as many rows as most have."""
    labelled = {key: item for key, item in data.items() if isinstance(item, pd.Series | dict)}
    lengths = [
        len(item) for item in data.values() if is_list_like(item) and isinstance(item, Sized)
    ]
    index = pd.RangeIndex(max(multimode(lengths), default=0))
    if labelled:
        try:
            index = pd.DataFrame(labelled, copy=False).index
        except ValueError as error:
            raise DataError(
                f"The dict's Series cannot be joined ({error}). Give them all the same index."
            ) from None
    return _ForeignSource(list(data.items()), index)


def _from_arrow(table: pa.Table) -> MemorySource:
    """A table that pandas wrote may keep its index among the columns."""
    levels = (table.schema.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in table.column_names if name in levels]
    index = table.select(stored).to_pandas().index if stored else pd.RangeIndex(len(table))
    columns = zip(table.column_names, table.columns, strict=True)
    return _ForeignSource([pair for pair in columns if pair[0] not in stored], index)


def _from_eager(frame: nw.DataFrame) -> MemorySource:
    columns = [(name, frame[name].to_native()) for name in frame.columns]
    return _ForeignSource(columns, pd.RangeIndex(len(frame)))


def open_source(data: Any) -> Source:
    """Wrap whatever the user passed as `data`."""
    if isinstance(data, pd.DataFrame):
        return _from_pandas(data)
    if isinstance(data, Mapping):
        return _from_dict(data)
    if isinstance(data, pa.Table):
        return _from_arrow(data)
    if type(data).__module__.startswith("dask") and hasattr(data, "columns"):
        from rieszreg.data.dask_source import DaskSource

        return DaskSource(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return _LazySource(frame)
    if isinstance(frame, nw.DataFrame):
        return _from_eager(frame)
    raise DataError(
        f"The data must be a pandas, polars, pyarrow or Dask frame, or a dict of columns, "
        f"not {type(data).__name__}. Read a file with pandas first."
    )
