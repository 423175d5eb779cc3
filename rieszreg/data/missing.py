"""Keeping rows that lack a value: a gap gets an ordinary value, and a column marks it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.data.sample import Sample, Source
from rieszreg.exceptions import DataError
from rieszreg.limits import MANY_ROWS


def marker(name: str) -> str:
    """Name the column that is one where this column has a gap."""
    return f"missing({name})"


class FilledSource(Source):
    """It fills the gaps of another source as each partition is read, and adds their markers."""

    def __init__(self, source: Source, fills: Mapping[str, Any]) -> None:
        self._source = source
        self._fills = {name: fills[name] for name in source.names if name in fills}
        self.names = [*source.names, *map(marker, self._fills)]
        self.index_names, self.index = source.index_names, source.index
        self.partitions, self.text = source.partitions, source.text

    def _stored(self, names: Sequence[str]) -> list[str]:
        marked = {marker(name): name for name in self._fills}
        return list(dict.fromkeys(marked.get(name, name) for name in names))

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        on_filled = partial(_on_filled, function, self._fills, names)
        return self._source.map(on_filled, self._stored(names), arguments)

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> FilledSource:
        return FilledSource(self._source.restricted(self._stored(names), spare), self._fills)


def _filled(name: str, values: Values, fill: Any) -> Rows:
    gaps = columns.is_missing(values)
    if isinstance(fill, str) and not columns.is_labels(values):
        values = pd.Categorical(values)  # a few new rows may show no text
    if gaps.all() and not columns.is_labels(values):
        values = np.full(len(gaps), fill)
    elif gaps.any():
        unseen = columns.is_labels(values) and fill not in values.categories
        values = values.add_categories([fill]) if unseen else values.copy()
        values[gaps] = fill
    return {name: values, marker(name): gaps.astype(np.int8)}


def _on_filled(
    function: Callable[..., Any],
    fills: Mapping[str, Any],
    names: Sequence[str],
    rows: Rows,
    argument: Any,
) -> Any:
    for name in fills.keys() & rows.keys():
        rows = rows | _filled(name, rows[name], fills[name])
    return function({name: rows[name] for name in names}, argument)


def _gap_counts(rows: Rows) -> list[int]:
    return [int(columns.is_missing(values).sum()) for values in rows.values()]


def _marked_count(rows: Rows) -> int:
    return int(np.any(list(rows.values()), axis=0).sum())


def count_filled_rows(sample: Sample) -> int:
    return sum(sample.map(_marked_count, map(marker, sample.fills)))


def _ordinary(values: Values) -> Any:
    """Give the commonest label or the median. Transforms are defined there, since it occurs."""
    seen = values[~columns.is_missing(values)]
    if columns.is_labels(seen):
        return seen.categories[np.bincount(seen.codes).argmax()]
    return np.sort(seen)[len(seen) // 2]


def rows_with(sample: Sample, names: Iterable[str]) -> np.ndarray:
    """Mark the rows that have a value in each of these columns."""
    gappy = sample.gather(name for name in names if name in sample.gaps)
    return ~np.any([np.zeros(sample.n, bool), *map(columns.is_missing, gappy.values())], axis=0)


def on_all_rows(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Spread the values of the rows that are seen. The others get an ordinary one."""
    if seen.all():
        return values
    spread = np.full(len(seen), _ordinary(values))
    spread[seen] = values
    return spread


def with_gaps_filled(sample: Sample, names: Iterable[str]) -> Sample:
    """Fill these columns where they have gaps."""
    names = [name for name in dict.fromkeys(names) if name in sample.gaps]
    if not names:
        return sample
    counts = np.sum(list(sample.map(_gap_counts, names)), axis=0)
    probed = sample.subset(np.arange(0, sample.n, sample.n // MANY_ROWS + 1)).gather(names)
    fills = {}
    for name, count in zip(names, counts, strict=True):
        if count == sample.n:
            raise DataError(f"The control {name!r} is missing in every row used. Leave it out.")
        if count:
            unseen = columns.is_missing(probed[name]).all()
            fills[name] = _ordinary(sample.column(name) if unseen else probed[name])
    held = {name: v for name, v in sample.held.items() if name not in fills}
    filled = replace(sample, source=FilledSource(sample.source, fills), held=held, fills=fills)
    for name in sample.derived.intersection(fills):
        filled = filled.assign(_filled(name, sample.held[name], fills[name]))
    return filled
