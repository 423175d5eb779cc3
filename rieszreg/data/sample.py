"""The rows that a fit uses, wherever they live. Those with gaps are dropped or filled in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.exceptions import DataError
from rieszreg.limits import MANY_ROWS, MOST_NAMED


class Source(ABC):
    """Its names are those of a frame's columns, and of any index levels that stand in for one."""

    partitions: int
    index: pd.Index | None = None  # None where the rows are not in memory
    text: frozenset[str] = frozenset()  # once restricted, the names stored as text, even if digits

    def __init__(self, labels: Iterable[Any], levels: Sequence[Any] = ()) -> None:
        stored = list(map(str, labels))
        named = [level for level in levels if isinstance(level, str) and level not in stored]
        self.index_names = [level for level in named if named.count(level) == 1]
        self.names = stored + self.index_names

    @abstractmethod
    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        """Yield function(clean columns, argument) for each listed partition, in order."""

    @abstractmethod
    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> Source:
        """Keep only these columns, and those spare ones that can be read."""

    def _unambiguous(self, names: Sequence[str], spare: Sequence[str]) -> list[str]:
        counts = Counter(self.names)
        for name in names:
            if counts[name] > 1:
                raise DataError(
                    f"The data have {counts[name]} columns named {name!r}. Rename or drop the "
                    "duplicates, as in data.loc[:, ~data.columns.duplicated()]."
                )
        return [name for name in dict.fromkeys([*names, *spare]) if counts[name] == 1]


def marker(name: str) -> str:
    """Name the column that is one where this column has a gap."""
    return f"missing({name})"


@dataclass(frozen=True)
class Sample:
    """A sample holds some of a source's rows, with columns derived from them.

    Wide work goes to the partitions through `map`. Only single columns are gathered.
    """

    source: Source
    bounds: np.ndarray  # where each partition starts among the source's rows, and the end
    kept: np.ndarray | None = None  # sorted positions among the source's rows; None for all
    held: Rows = field(default_factory=dict)  # whole columns, derived or already gathered
    derived: frozenset[str] = frozenset()
    # Derived columns that equal a stored one, which workers read in place of being sent them.
    copies: Mapping[str, str] = field(default_factory=dict)
    gaps: Mapping[str, int] = field(default_factory=dict)  # how many values each column lacked
    fills: Mapping[str, Any] = field(default_factory=dict)  # the value that stands in for a gap

    @property
    def n(self) -> int:
        return self.total if self.kept is None else len(self.kept)

    @property
    def total(self) -> int:
        return int(self.bounds[-1])

    @property
    def index(self) -> pd.Index:
        index = pd.RangeIndex(self.total) if self.source.index is None else self.source.index
        return index if self.kept is None else index[self.kept]

    @property
    def _starts(self) -> np.ndarray:
        """Where each partition starts among the kept rows, and the end."""
        return self.bounds if self.kept is None else np.searchsorted(self.kept, self.bounds)

    @property
    def partitions(self) -> int:
        """Count the partitions that hold any row."""
        return int(np.count_nonzero(np.diff(self._starts)))

    def assign(self, new: Mapping[str, Values]) -> Sample:
        copies = {name: stored for name, stored in self.copies.items() if name not in new}
        if self.source.index is None:
            stored = [name for name in self.held if name not in self.derived]
            copies |= {a: b for a in new for b in stored if _same_numbers(new[a], self.held[b])}
        derived = self.derived | set(new)
        return replace(self, held={**self.held, **new}, derived=derived, copies=copies)

    def subset(self, positions: np.ndarray) -> Sample:
        if len(positions) == self.n:
            return self
        kept = positions if self.kept is None else self.kept[positions]
        return replace(self, kept=kept, held=columns.take(self.held, positions))

    def head(self, count: int) -> Sample:
        return self.subset(np.arange(min(self.n, count)))

    def map(self, function: Callable[[Rows], Any], names: Iterable[str]) -> Iterator[Any]:
        """Yield function(rows) for each partition that has any."""
        names = list(dict.fromkeys(names))
        starts = self._starts
        copies = {name: self.copies[name] for name in names if name in self.copies}
        extra = {n: self.held[n] for n in names if n in self.derived and n not in copies}
        arguments = {}
        for i in np.flatnonzero(np.diff(starts)).tolist():
            span = slice(starts[i], starts[i + 1])
            arguments[i] = (self._kept_bits(i, span), columns.take(extra, span))
        plain = [name for name in names if name not in self.derived]
        on_kept = partial(_on_kept, function, plain, copies, self.fills)
        return self.source.map(on_kept, self.stored([*plain, *copies.values()]), arguments)

    def stored(self, names: Iterable[str]) -> list[str]:
        """Name the columns to read for these. A marker is made from the column that it marks."""
        marked = {marker(name): name for name in self.fills}
        return list(dict.fromkeys(marked.get(name, name) for name in names))

    def _kept_bits(self, partition: int, span: slice) -> np.ndarray | None:
        """A bit for each of a partition's rows, or None if all are kept."""
        start, stop = self.bounds[partition : partition + 2]
        if self.kept is None or span.stop - span.start == stop - start:
            return None
        mask = np.zeros(stop - start, bool)
        mask[self.kept[span] - start] = True
        return np.packbits(mask)

    def gather(self, names: Iterable[str]) -> Rows:
        """Bring whole columns into memory."""
        names = list(dict.fromkeys(names))
        wanted = [name for name in names if name not in self.held]
        if wanted:
            parts = list(self.map(dict, wanted))
            for name in wanted:
                self.held[name] = columns.concatenate([part[name] for part in parts], name)
        return {name: self.held[name] for name in names}

    def column(self, name: str) -> Values:
        return self.gather([name])[name]


def _same_numbers(derived: Values, stored: Values) -> bool:
    if stored.dtype.kind not in "biuf" or derived.dtype != np.float64:
        return False
    return np.array_equal(derived[:100], stored[:100]) and np.array_equal(derived, stored)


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


def _on_kept(
    function: Callable[[Rows], Any],
    plain: Sequence[str],
    copies: Mapping[str, str],
    fills: Mapping[str, Any],
    rows: Rows,
    argument: tuple[np.ndarray | None, Rows],
) -> Any:
    bits, extra = argument
    for name in fills.keys() & rows.keys():
        rows = rows | _filled(name, rows[name], fills[name])
    if bits is not None:
        rows = columns.take(rows, np.flatnonzero(np.unpackbits(bits).view(bool)))
    copied = {name: columns.numbers(rows[stored]) for name, stored in copies.items()}
    return function({name: rows[name] for name in plain} | copied | extra)


def _survey(
    rows: Rows, optional: Collection[str] | None = None
) -> tuple[int, np.ndarray, Counter[str]]:
    """Count the rows, find the positions of incomplete ones, and count each column's gaps."""
    incomplete = np.zeros(columns.length(rows), bool)
    gaps: Counter[str] = Counter()
    for name, values in rows.items():
        if values.dtype.kind == "f" and np.isfinite(values).all():
            continue
        if optional is not None and values.dtype.kind == "f" and np.isinf(values).any():
            raise DataError(
                f"Column {name!r} holds infinite values. Drop those rows, or mark "
                "them as missing with .replace([np.inf, -np.inf], np.nan)."
            )
        missing = columns.is_missing(values)
        if missing.any():
            gaps[name] = int(missing.sum())
            incomplete |= missing & (optional is not None and name not in optional)
    return len(incomplete), np.flatnonzero(incomplete), gaps


def _surveyed(
    source: Source, names: Sequence[str], outside: Rows, optional: Collection[str] | None
) -> tuple[Sample, np.ndarray]:
    """Give all rows, and mark the complete ones. If `optional` is None, any value will do."""
    surveys = list(source.map(_survey, names, dict.fromkeys(range(source.partitions), optional)))
    bounds = np.cumsum([0] + [length for length, _, _ in surveys])
    starts, total = list(bounds[:-1]), int(bounds[-1])
    for name, values in outside.items():
        if len(values) != total:
            raise DataError(
                f"{name} has {len(values):,} values, but the data have {total:,} rows. "
                "Give one value a row, or the name of a column."
            )
        surveys.append(_survey({name: values}, optional))
        starts.append(0)
    complete, counts = np.ones(total, bool), Counter[str]()
    for start, (_, incomplete, gaps) in zip(starts, surveys, strict=True):
        complete[start + incomplete] = False
        counts.update(gaps)
    return Sample(source, bounds, gaps=counts).assign(outside), complete


def every_row(source: Source, names: Sequence[str], outside: Rows) -> Sample:
    """Drop no row, whatever its values."""
    return _surveyed(source, names, outside, None)[0]


def complete_rows(
    source: Source,
    names: Sequence[str],
    outside: Rows,
    missing: str,
    optional: Collection[str] = (),
) -> Sample:
    """Drop, once and for all, the rows that lack a value in a column that is not optional."""
    sample, complete = _surveyed(source, names, outside, optional)
    worst = Counter(sample.gaps).most_common(MOST_NAMED)
    tally = ", ".join(f"{name!r} lacks {count:,}" for name, count in worst)
    if worst and missing == "raise":
        raise DataError(f"Values are missing: {tally}. Fill them in, or pass missing='drop'.")
    if not complete.any():
        cause = f"of {sample.n:,} values, {tally}" if sample.n else "the data are empty"
        raise DataError(
            f"No rows are left: {cause}. Leave such columns out, or check how the data were read."
        )
    return sample.subset(np.flatnonzero(complete)) if worst else sample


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
    """Give the gaps in these columns an ordinary value, and a column that marks them."""
    names = [name for name in dict.fromkeys(names) if name in sample.gaps]
    if not names:
        return sample
    counts = sum((gaps for *_, gaps in sample.map(_survey, names)), Counter[str]())
    probed = sample.subset(np.arange(0, sample.n, sample.n // MANY_ROWS + 1)).gather(names)
    fills = {}
    for name in filter(counts.get, names):
        if counts[name] == sample.n:
            raise DataError(f"The control {name!r} is missing in every row used. Leave it out.")
        unseen = columns.is_missing(probed[name]).all()
        fills[name] = _ordinary(sample.column(name) if unseen else probed[name])
    held = {name: v for name, v in sample.held.items() if name not in fills}
    filled = replace(sample, held=held, fills=fills)
    for name in sample.derived.intersection(fills):
        filled = filled.assign(_filled(name, sample.held[name], fills[name]))
    return filled
