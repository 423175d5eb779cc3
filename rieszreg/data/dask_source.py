"""A Dask DataFrame as a source. Work runs on the active client, or on the local scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from rieszreg.data.columns import clean
from rieszreg.exceptions import DataError

# Partitions go out in waves, so that neither the graph nor the pending sums grow with the data.
WAVE = 16


def _run(frame: pd.DataFrame, task: tuple[Callable[..., Any], Any]) -> Any:
    function, argument = task
    return function({str(name): clean(values, name) for name, values in frame.items()}, argument)


class DaskSource:
    index: pd.Index | None = None

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._labels = {str(label): label for label in frame.columns}
        self.names = [str(label) for label in frame.columns]
        self.partitions = len(frame.to_delayed())

    def restricted(self, names: Sequence[str], spare: Sequence[str] = ()) -> DaskSource:
        return self

    def map(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Mapping[int, Any]
    ) -> Iterator[Any]:
        import dask

        parts = self._frame[[self._labels[name] for name in names]].to_delayed()
        if len(parts) != self.partitions:
            raise DataError("partitions changed")
        pending = list(arguments.items())
        for start in range(0, len(pending), WAVE):
            tasks = [
                dask.delayed(_run)(parts[i], dask.delayed((function, argument), traverse=False))
                for i, argument in pending[start : start + WAVE]
            ]
            yield from dask.compute(*tasks)
