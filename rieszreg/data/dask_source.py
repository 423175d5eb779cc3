"""A Dask DataFrame as a source. Work runs on the active client, or on the local scheduler."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import dask
import pandas as pd
from dask.base import get_scheduler
from dask.core import literal
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.data.sample import Source
from rieszreg.exceptions import DataError, RieszError
from rieszreg.limits import PROBE_ROWS

# Partitions go out in waves, so that neither the graph nor the pending sums grow with the data.
_WAVE_PER_THREAD = 4

Fingerprints = dict[str, tuple[int, int]]


class DaskSource(Source):
    """Nothing is cached, so each `map` reads the columns that it needs again."""

    def __init__(self, frame: Any, labelled: Collection[str] = (), levels: bool = True) -> None:
        super().__init__(frame.columns, [frame.index.name] if levels else [])
        self._frame, self.partitions = frame, len(_delayed(frame))
        self._columns = {str(label): label for label in frame.columns}
        self._labelled = frozenset(labelled)  # text that stays text, even where it is all digits
        self._seen: dict[int, Fingerprints] = {}

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> DaskSource:
        """Whether text means numbers or labels is decided here, once for all partitions."""
        if set(names) & set(self.index_names):
            return DaskSource(self._frame.reset_index(), levels=False).restricted(names, spare)
        chosen = [name for name in self._unambiguous(names, spare) if name in self._columns]
        dtypes = dict(zip(map(str, self._frame.columns), self._frame.dtypes, strict=True))
        text = [name for name in chosen if columns.may_be_text(dtypes[name])]
        everywhere = dict.fromkeys(range(self.partitions), frozenset(names))
        kinds = list(map_partitions(_kinds, self._partitions(text), everywhere)) if text else []
        usable = [name for name in chosen if not any(name in unusable for _, unusable in kinds)]
        labelled = [name for found, _ in kinds for name in found]
        frame = self._frame[[self._columns[name] for name in usable]]
        source = DaskSource(frame, labelled, levels=False)
        source.text = frozenset(text)
        return source

    def _partitions(self, names: Sequence[str]) -> list[Any]:
        labels = [self._columns[name] for name in names]
        partitions = _delayed(self._frame[labels])
        if len(partitions) == self.partitions:
            return partitions
        # Partitions that are cut by their size in bytes must be read whole to stay the same.
        return [partition[labels] for partition in _delayed(self._frame)]

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        if not names:
            yield from (function({}, argument) for argument in arguments.values())
            return
        run = partial(_on_clean_rows, function, self._labelled)
        expecting = {i: (self._seen.get(i, {}), own) for i, own in arguments.items()}
        results = map_partitions(run, self._partitions(names), expecting)
        for partition, (fingerprints, result) in zip(arguments, results, strict=True):
            self._seen.setdefault(partition, {}).update(fingerprints)
            yield result


def _delayed(frame: Any) -> list[Any]:
    """Simplifying makes Parquet read only the frame's columns. Full optimization would also merge
    files, the more of them the fewer the columns, and so move rows between partitions."""
    return frame.simplify().to_delayed(optimize_graph=False)


def _kinds(frame: pd.DataFrame, required: Collection[str]) -> tuple[set[str], set[str]]:
    """The columns that hold labels in this partition, and those that cannot be read."""
    labelled, unusable = set(), set()
    for label, values in frame.items():
        name = str(label)
        try:
            if columns.is_labels(columns.clean(values, name)):
                labelled.add(name)
        except DataError:
            if name in required:
                raise
            unusable.add(name)
    return labelled, unusable


def _as_labels(values: pd.Series, name: str) -> Values:
    codes, distinct = pd.factorize(values)
    labels = pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))
    labels = labels.reorder_categories(columns.natural_order(labels.categories))
    return columns.clean(pd.Series(labels), name)


def _fingerprint(values: Values) -> tuple[int, int]:
    """The number of rows, and a checksum of evenly spaced ones that depends on their order."""
    stored = values.codes if columns.is_labels(values) else values
    return len(values), zlib.crc32(stored[:: len(values) // PROBE_ROWS + 1].tobytes())


def _on_clean_rows(
    function: Callable[..., Any],
    labelled: Collection[str],
    frame: pd.DataFrame,
    argument: tuple[Fingerprints, Any],
) -> tuple[Fingerprints, Any]:
    """Folds and scores are matched to rows by position, so every reading must give the same."""
    expected, own = argument
    rows: Rows = {}
    found: Fingerprints = {}
    for label, values in frame.items():
        name = str(label)
        rows[name] = _as_labels(values, name) if name in labelled else columns.clean(values, name)
        found[name] = _fingerprint(rows[name])
        if expected.get(name, found[name]) != found[name]:
            raise DataError(
                f"The Dask frame changes each time it is computed: {name!r} came back with other "
                "rows. A merge, a shuffle or a random column can do that. Save the frame with "
                ".to_parquet() and read it back, or .persist() it."
            )
    return found, function(rows, own)


def map_partitions(
    function: Callable[..., Any], partitions: Sequence[Any], arguments: Mapping[int, Any]
) -> Iterator[Any]:
    """Yield function(partition, argument) for each listed partition, in order."""
    client: Any = getattr(get_scheduler(), "__self__", None)
    pack: Callable[[Any], Any]
    if hasattr(client, "nthreads"):
        threads, pack = sum(client.nthreads().values()), partial(_on_cluster, client)
    else:  # Dask does not search a literal for tasks and keys
        threads, pack = dask.config.get("num_workers", None) or CPU_COUNT, literal
    shared, pending = pack(function), list(arguments.items())
    size = _WAVE_PER_THREAD * max(threads, 2)
    call = dask.delayed(_call, pure=False)
    for start in range(0, len(pending), size):
        wave = pending[start : start + size]
        yield from dask.compute(*(call(shared, partitions[i], pack(own)) for i, own in wave))


def _on_cluster(client: Any, value: Any) -> list[Any]:
    """Send a value ahead of the graph, in parcels that are small enough for the scheduler.

    Scattered data would be lost with its worker, but the scheduler can run a parcel's task again.
    """
    try:
        packed = cloudpickle.dumps(value)
    except Exception as error:
        raise RieszError(
            "The formula or a functional uses an object that cannot be sent to Dask's workers "
            f"({error}). Compute that term as a column of the frame first."
        ) from error
    size = parse_bytes(dask.config.get("distributed.admin.large-graph-warning-threshold")) // 2
    parcels = (packed[start : start + size] for start in range(0, len(packed), size))
    return [client.submit(bytes, parcel, pure=False) for parcel in parcels]


def _unpacked(packed: literal | list[bytes]) -> Any:
    return packed() if isinstance(packed, literal) else cloudpickle.loads(b"".join(packed))


def _call(function: Any, partition: Any, argument: Any) -> Any:
    return _unpacked(function)(partition, _unpacked(argument))
