"""Frames as sequences of partitions. In memory or on Dask, a source does one thing: map."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pandas as pd

from rieszreg.data.columns import Rows, Values, clean
from rieszreg.exceptions import DataError

PARTITION_ROWS = 1 << 17
_MANY_COLUMNS = 30
_FEW_CELLS = 1 << 20
_COPIED_CELLS = 1 << 22
_FLOAT = np.dtype(np.float64)


class Source(Protocol):
    names: list[str]
    index: pd.Index | None  # None where the rows are not in memory
    partitions: int

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        """Yield function(clean columns, argument) for each listed partition, in order."""

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> Source:
        """The source with these columns alone, and those spare ones that can be read."""


def check_unique(names: Sequence[str], used: Sequence[str]) -> None:
    counts = Counter(names)
    for name in used:
        if counts[name] > 1:
            raise DataError(
                f"The data have {counts[name]} columns named {name!r}. Rename or drop the "
                "duplicates, as in data.loc[:, ~data.columns.duplicated()]."
            )


class MemorySource:
    """Columns in memory, cut into partitions so that no step copies all of them."""

    def __init__(self, columns: Sequence[tuple[str, Values]], index: pd.Index) -> None:
        self._columns = dict(columns)
        self.names = [name for name, _ in columns]
        self.index: pd.Index | None = index
        self.partitions = max(1, -(-len(index) // PARTITION_ROWS))
        self._shared: list[Values] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_shared": []}

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> MemorySource:
        values: list[Values]
        if frame.shape[1] > _MANY_COLUMNS and frame.size <= _FEW_CELLS:
            # On small, wide data, one copy of the floats is far quicker than a Series for each.
            floats = np.array([dtype == _FLOAT for dtype in frame.dtypes])
            copies = iter(np.ascontiguousarray(frame.iloc[:, floats].to_numpy().T))
            others = (column for _, column in frame.iloc[:, ~floats].items())
            values = [next(copies if is_float else others) for is_float in floats]
        else:
            values = [column for _, column in frame.items()]
        return cls(list(zip(map(str, frame.columns), values, strict=True)), frame.index)

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> MemorySource:
        check_unique(self.names, names)
        columns = {name: _prepared(self._columns[name], name) for name in names}
        for name in spare:
            with suppress(DataError):
                if name not in columns:
                    columns[name] = _prepared(self._columns[name], name)
        # Results read the columns again, and must not follow later edits of the caller's frame.
        if sum(map(len, columns.values())) <= _COPIED_CELLS:
            return MemorySource([(n, values.copy()) for n, values in columns.items()], self.index)
        source = MemorySource(list(columns.items()), self.index)
        # While a Series shares a column, pandas' copy-on-write makes an edit copy it first.
        source._shared = [self._columns[name] for name in columns]
        return source

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        for partition, argument in arguments.items():
            span = slice(partition * PARTITION_ROWS, (partition + 1) * PARTITION_ROWS)
            rows: Rows = {name: clean(self._columns[name][span], name) for name in names}
            yield function(rows, argument)


def _prepared(values: Values, name: str) -> Values:
    """Nullable numbers wait for their partition, as converting them all would copy the data."""
    if isinstance(values, pd.Series):
        nullable = not isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        return values.array if nullable else clean(values, name)
    return values


def open_source(data: object) -> Source:
    """Wrap whatever the user passed as `data`."""
    if isinstance(data, pd.DataFrame):
        return MemorySource.from_frame(data)
    if type(data).__module__.startswith("dask") and hasattr(data, "columns"):
        from rieszreg.data.dask_source import DaskSource

        return DaskSource(data)
    return MemorySource.from_frame(as_pandas(data))


def as_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame(dict(data))
        except ValueError as error:
            raise DataError(
                f"The dict of columns is not a table ({error}). Give each column one value a row."
            ) from None
    import narwhals

    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        raise DataError(
            f"The data must be a pandas, polars, pyarrow or Dask frame, or a dict of columns, "
            f"not {type(data).__name__}. Read a file with pandas first."
        )
    return frame.to_pandas()
