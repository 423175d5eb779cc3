"""Running a function on Dask partitions, a few at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT

from rieszreg.exceptions import RieszError

# Partitions go out in waves, so that neither the graph nor the pending sums grow with the data.
_WAVE_PER_THREAD = 4
_PARCEL_BYTES = 1 << 22


def map_partitions(
    function: Callable[..., Any], partitions: Sequence[Any], arguments: Mapping[int, Any]
) -> Iterator[Any]:
    """Yield function(partition, argument) for each listed partition, in order."""
    client: Any = getattr(get_scheduler(), "__self__", None)
    pack: Callable[[Any], Any]
    if hasattr(client, "nthreads"):
        threads, pack = sum(client.nthreads().values()), partial(_on_cluster, client)
    else:
        threads, pack = dask.config.get("num_workers", None) or CPU_COUNT, _Opaque
    shared, pending = pack(function), list(arguments.items())
    size = _WAVE_PER_THREAD * max(threads, 2)
    call = dask.delayed(_call, pure=False)
    for start in range(0, len(pending), size):
        wave = pending[start : start + size]
        yield from dask.compute(*(call(shared, partitions[i], pack(own)) for i, own in wave))


class _Opaque:
    """Keeps Dask from searching a value for tasks and keys."""

    def __init__(self, value: Any) -> None:
        self.value = value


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
    starts = range(0, len(packed), _PARCEL_BYTES)
    return [client.submit(bytes, packed[i : i + _PARCEL_BYTES], pure=False) for i in starts]


def _unpacked(packed: _Opaque | list[bytes]) -> Any:
    return packed.value if isinstance(packed, _Opaque) else cloudpickle.loads(b"".join(packed))


def _call(function: Any, partition: Any, argument: Any) -> Any:
    return _unpacked(function)(partition, _unpacked(argument))
