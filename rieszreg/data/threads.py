"""Sharing the cores between BLAS and the partitions in memory.

NumPy and SciPy each bring a BLAS, whose idle threads spin. A fit's many small products alternate
between the two, and are several times slower unless both have one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from threading import Lock
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

MOST_THREADS = 8  # each holds a partition's temporary arrays

_lock = Lock()
_limits: list[int] = []  # those in force, from any thread
_users_own: list[int] = []  # each library's threads before the first of them


@cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def allowed_threads() -> int:
    """Give as many as the user lets BLAS have, so that the usual settings hold."""
    with _lock:
        counts = _users_own if _limits else [library.num_threads for library in _libraries()]
        return min(counts, default=1)


def _apply_limits() -> None:
    # OpenBLAS heeds only the thread that first set a limit, and a fit may end on any other.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, own in zip(_libraries(), _users_own, strict=True):
        if own > 1:
            library.set_num_threads(_limits[-1] if _limits else own)
    OpenBLASController.clear_controlling_thread()


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS. The limit is the whole process's, so the last to leave restores the user's."""
    with _lock:
        if not _limits:
            _users_own[:] = [library.num_threads for library in _libraries()]
        _limits.append(count)
        _apply_limits()
    try:
        yield
    finally:
        with _lock:
            del _limits[len(_limits) - 1 - _limits[::-1].index(count)]
            _apply_limits()


def in_order(function: Callable[[int], Any], partitions: Sequence[int]) -> Iterator[Any]:
    """Yield function(partition) for each. Only one result for each thread is held at a time.

    NumPy releases the interpreter's lock, so threads work on several partitions at once.
    """
    allowed = allowed_threads()
    count = max(min(allowed, len(partitions), MOST_THREADS), 1)
    with ThreadPoolExecutor(count) as pool:
        for start in range(0, len(partitions), count):
            first, *others = partitions[start : start + count]
            # The limit is lifted before each yield, since the caller may never come back.
            with blas_threads(allowed // (1 + len(others))):
                jobs = [pool.submit(copy_context().run, function, each) for each in others]
                results = [function(first), *(job.result() for job in jobs)]
            yield from results
