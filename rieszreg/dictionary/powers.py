"""Columns that were stored as powers of others, as by Stata's `gen agesq = age^2`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.matrices import directions

_PROBE_ROWS = 32
_ROUNDING = 1e-4  # Stata stores a generated column in single precision


def stored_powers(rows: Rows, names: Sequence[str]) -> dict[str, str]:
    """Map each column that is a multiple of another's square, cube or fourth power to that one."""
    names = [n for n in names if not columns.is_labels(rows[n]) and rows[n].dtype.kind in "iuf"]
    if len(names) < 2:
        return {}
    step = max(columns.length(rows) // _PROBE_ROWS, 1)
    probe = np.array([rows[name][::step] for name in names], float)
    # Any two dummies that agree on the probe would look like powers of each other.
    varied = np.flatnonzero(np.count_nonzero(np.diff(np.sort(probe)), axis=1) > 1)
    probe = _shrunk(probe[varied])
    stored, power, bases = directions(probe).astype(np.float32), probe, {}
    for degree in (2, 3, 4):  # the highest wins, so that age⁴ belongs to age rather than to age²
        power = power * probe
        cosines = directions(power).astype(np.float32) @ stored.T
        alike = np.flatnonzero(np.abs(cosines, out=cosines) > 1 - 1e-5)
        for a, b in varied[np.array(np.divmod(alike, len(varied))).T]:
            if _is_multiple(_shrunk(rows[names[b]]), _shrunk(rows[names[a]]) ** degree):
                bases[names[b]] = names[a]
    return bases


def _shrunk(values: np.ndarray) -> np.ndarray:
    values = columns.numbers(values)
    return values / np.abs(values).max(axis=-1, keepdims=True)


def _is_multiple(column: np.ndarray, power: np.ndarray) -> bool:
    left = column - power * (column @ power) / (power @ power)
    return bool(np.abs(left).max() <= _ROUNDING * np.ptp(column))
