"""Frames as sequences of partitions. In memory or on Dask, a source does one thing: map."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from statistics import multimode
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_list_like

from rieszreg.data.columns import Rows, Values, clean, may_be_text
from rieszreg.data.sample import Source
from rieszreg.data.threads import in_order
from rieszreg.exceptions import DataError
from rieszreg.limits import PROBE_ROWS

PARTITION_ROWS = 1 << 17
_COPIED_CELLS = 1 << 22  # larger data are shared with the caller's frame, to save memory
_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


class MemorySource(Source):
    """Columns in memory are cut into partitions so that no step copies all of them.

    `read` gives the columns that a fit picks, so no other is computed or converted. They are
    `foreign` unless they come from a pandas frame.
    """

    index: pd.Index

    def __init__(
        self, labels: Iterable[Any], index: pd.Index, read: Callable[..., Rows], foreign: bool
    ) -> None:
        super().__init__(labels, index.names)
        self.index, self._read, self._foreign = index, read, foreign
        self.partitions = max(1, math.ceil(len(index) / PARTITION_ROWS))
        self._shared: list[Values] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_shared": []}

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> MemorySource:
        chosen, columns = self._unambiguous(names, spare), {}
        raw = self._read([name for name in chosen if name not in self.index_names])
        # Results read the columns again, and must not follow later edits of the caller's frame.
        copies = not _COPY_ON_WRITE or len(chosen) * len(self.index) <= _COPIED_CELLS
        for name in chosen:
            try:
                if name in self.index_names:
                    raw[name] = pd.Series(self.index.get_level_values(name))
                elif self._foreign:
                    raw[name] = as_series(raw[name], name, self.index)
                columns[name] = _prepared(raw[name], name, copies)
            except DataError:
                if name in names:
                    raise
        source = MemorySource(columns, self.index, partial(_picked, columns), foreign=False)
        source.names, source.index_names = list(columns), []  # picked levels are columns now
        source.text = frozenset(name for name in columns if may_be_text(raw[name].dtype))
        # While a Series shares a column, pandas' copy-on-write makes an edit copy it first.
        source._shared = [] if copies else list(raw.values())
        return source

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        def on_partition(partition: int) -> Any:
            span = slice(partition * PARTITION_ROWS, (partition + 1) * PARTITION_ROWS)
            rows = {name: clean(values[span], name) for name, values in self._read(names).items()}
            return function(rows, arguments[partition])

        return in_order(on_partition, list(arguments))


def _prepared(values: Values, name: str, copies: bool) -> Values:
    """Nullable numbers wait for their partition, as converting them all would copy the data."""
    if not isinstance(values, pd.Series):
        return values
    nullable = not isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
    values = values.array if nullable else clean(values, name)
    return values.copy() if copies else values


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


def _picked(columns: Mapping[Any, Any], names: Sequence[str]) -> Rows:
    return {name: columns[name] for name in names}


def _from_pandas(frame: pd.DataFrame, names: Sequence[str]) -> Rows:
    """On small data, one copy of the floats is far quicker than a Series for each."""
    position = {str(label): j for j, label in enumerate(frame.columns.tolist())}
    floats: Rows = {}
    if len(frame) <= PROBE_ROWS and len(names) * len(frame) <= _COPIED_CELLS:
        dtypes = frame.dtypes.tolist()
        plain = [name for name in names if dtypes[position[name]] == np.float64]
        block = frame.take([position[name] for name in plain], axis=1).to_numpy(float)
        floats = dict(zip(plain, block.T.copy(), strict=True))
    return floats | {name: frame.iloc[:, position[name]] for name in names if name not in floats}


def _from_narwhals(frame: nw.DataFrame | nw.LazyFrame, names: Sequence[str]) -> Rows:
    eager = frame.select(names).collect() if isinstance(frame, nw.LazyFrame) else frame
    return {name: eager[name].to_native() for name in names}


def _from_columns(columns: Sequence[tuple[Any, Any]], index: pd.Index) -> MemorySource:
    read = partial(_picked, {str(label): values for label, values in columns})
    return MemorySource([label for label, _ in columns], index, read, foreign=True)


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
    return _from_columns(list(data.items()), index)


def _from_arrow(table: pa.Table) -> MemorySource:
    """A table that pandas wrote may keep its index among the columns."""
    levels = (table.schema.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in table.column_names if name in levels]
    index = table.select(stored).to_pandas().index if stored else pd.RangeIndex(len(table))
    columns = zip(table.column_names, table.columns, strict=True)
    return _from_columns([pair for pair in columns if pair[0] not in stored], index)


def open_source(data: Any) -> Source:
    """Wrap whatever the user passed as `data`."""
    if isinstance(data, pd.DataFrame):
        return MemorySource(data.columns, data.index, partial(_from_pandas, data), foreign=False)
    if isinstance(data, Mapping):
        return _from_dict(data)
    if isinstance(data, pa.Table):
        return _from_arrow(data)
    if type(data).__module__.startswith("dask") and hasattr(data, "columns"):
        from rieszreg.data.dask_source import DaskSource

        return DaskSource(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame):
        n = frame.select(nw.len()).collect().item() if hasattr(frame, "collect") else len(frame)
        read = partial(_from_narwhals, frame)
        return MemorySource(frame.collect_schema(), pd.RangeIndex(n), read, foreign=True)
    raise DataError(
        f"The data must be a pandas, polars, pyarrow or Dask frame, or a dict of columns, "
        f"not {type(data).__name__}. Read a file with pandas first."
    )
