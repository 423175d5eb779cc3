"""patsy's contrasts that single out a level. formulaic's take neither a position nor `omit=`."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse


def _position(level: Any, levels: list[Any]) -> int:
    if level in levels:
        return levels.index(level)
    if isinstance(level, Integral) and -len(levels) <= int(level) < len(levels):
        return int(level) % len(levels)
    raise ValueError(f"there is no level {level!r}")


def _dummies_without(position: int, count: int) -> sparse.csr_array:
    return sparse.eye_array(count, format="csr")[np.arange(count) != position]


@dataclass(frozen=True)
class Treatment:
    """Each level against the reference, which is a level or a position."""

    reference: Any = None

    def columns_by_levels(self, levels: list[Any]) -> sparse.csr_array:
        position = 0 if self.reference is None else _position(self.reference, levels)
        return _dummies_without(position, len(levels))


@dataclass(frozen=True)
class Sum:
    """Each level against the mean of all, with the last left out unless `omit` names another."""

    omit: Any = None

    def columns_by_levels(self, levels: list[Any]) -> sparse.csr_array:
        position = len(levels) - 1 if self.omit is None else _position(self.omit, levels)
        coding = _dummies_without(position, len(levels)).tolil()
        coding[:, position] = -1.0
        return coding.tocsr()
