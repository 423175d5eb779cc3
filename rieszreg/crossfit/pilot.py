"""The pilot: rows that fit in memory, from which knots, scales and penalty loadings are learned.

A random draw can miss what is rare, so a few more rows join it to show what it would hide.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.learners.folds import combine
from rieszreg.limits import HELD_VALUES, MAX_NUMERIC_ARMS, MIN_ARM, PILOT_ROWS, PILOT_UNITS

_MOST_SEARCHES = 4  # for rows that the pilot hides; each costs a pass over the data


class _Line(NamedTuple):
    """On the pilot, column = intercept + slope × other. A constant has no slope."""

    column: str
    other: str
    intercept: float
    slope: float
    tolerance: float


def draw_pilot(
    sample: Sample,
    names: Sequence[str],
    treatments: Sequence[str],
    groups: Sequence[np.ndarray],
    units: np.ndarray | None = None,
    among: np.ndarray | None = None,
) -> tuple[np.ndarray, Rows]:
    """Give the pilot's positions and rows, which depend on neither the seed nor the storage.

    It holds `units` whole where it has room for many, so that it shows what varies within them.
    With `among`, it is drawn from those rows alone.
    """
    if among is not None:
        drawn, pilot = draw_pilot(
            sample.subset(among), names, treatments, [g[among] for g in groups]
        )
        return among[drawn], pilot
    size = min(max(HELD_VALUES // len(names), PILOT_ROWS // 4), PILOT_ROWS)
    if sample.n <= size:
        return np.arange(sample.n), sample.gather(names)
    positions = np.sort(np.random.default_rng(0).choice(sample.n, size, replace=False))
    if units is not None and units.max() * size >= PILOT_UNITS * sample.n:
        chosen = np.random.default_rng(0).random(units.max() + 1) < size / sample.n
        if size / 2 <= np.count_nonzero(chosen[units]) <= 2 * size:
            positions = np.flatnonzero(chosen[units])
    arms = [_arm_codes(sample.column(name), positions) for name in treatments]
    discrete = [codes for codes in arms if codes is not None]
    for cells in [[codes, *discrete] for codes in groups] or [discrete]:
        positions = _with_rare_cells(positions, cells)
    pilot = sample.subset(positions).gather(names)
    # One row may end several constants at once, and so leave them copies of each other.
    for _ in range(_MOST_SEARCHES):
        more = _exceptions(sample, _lines(pilot))
        if not len(more):
            break
        positions = np.union1d(positions, more)
        pilot = sample.subset(positions).gather(names)
    return positions, pilot


def _arm_codes(values: columns.Values, positions: np.ndarray) -> np.ndarray | None:
    """Give codes for a treatment with few values. Those that the pilot lacks share one."""
    if columns.is_labels(values):
        return values.codes
    seen = columns.levels(values[positions])
    return columns.codes(values, seen) + 1 if len(seen) <= MAX_NUMERIC_ARMS else None


def _with_rare_cells(positions: np.ndarray, codes: list[np.ndarray]) -> np.ndarray:
    """Add rows until each combination of the codes has a few, or all of its own."""
    if not codes:
        return positions
    cell = codes[0] if len(codes) == 1 else combine(codes, len(codes[0]))
    lacking = MIN_ARM - np.bincount(cell[positions], minlength=int(cell.max()) + 1)
    short = (lacking > 0)[cell]
    short[positions] = False
    rows = np.random.default_rng(0).permutation(np.flatnonzero(short))
    rows = rows[np.argsort(cell[rows], kind="stable")]
    rank = np.arange(len(rows)) - np.searchsorted(cell[rows], cell[rows])
    return np.union1d(positions, rows[rank < lacking[cell[rows]]])


def _lines(pilot: Rows) -> list[_Line]:
    """Give the constant columns and the copies, which a dictionary would drop."""
    lines, keys = [], []
    probe = np.random.default_rng(0).standard_normal(columns.length(pilot))
    for name, stored in pilot.items():
        if columns.is_labels(stored):
            continue
        values = columns.numbers(stored)
        spread = np.ptp(values)
        if not spread:
            lines.append(_Line(name, name, values[0], 0.0, 0.0))
        elif not columns.is_internal(name):
            keys.append((abs((values - values[0]) @ probe) / spread, name))
    for (a, first), (b, second) in pairwise(sorted(keys)):
        if b - a < 1e-4:
            x, y = columns.numbers(pilot[first]), columns.numbers(pilot[second])
            low, high = x.argmin(), x.argmax()
            slope = (y[high] - y[low]) / (x[high] - x[low])
            line = _Line(second, first, y[low] - slope * x[low], slope, 1e-3 * np.ptp(y))
            if not _off(line, pilot).any():
                lines.append(line)
    return lines


def _off(line: _Line, rows: Rows) -> np.ndarray:
    expected = line.intercept + line.slope * columns.numbers(rows[line.other])
    return np.abs(columns.numbers(rows[line.column]) - expected) > line.tolerance


def _first_off(lines: list[_Line], rows: Rows) -> tuple[int, list[np.ndarray]]:
    return columns.length(rows), [np.flatnonzero(_off(line, rows))[:1].copy() for line in lines]


def _exceptions(sample: Sample, lines: list[_Line]) -> np.ndarray:
    """For each line that does not hold in all rows, the first row that is off it."""
    if not lines:
        return np.empty(0, int)
    found: dict[int, int] = {}
    names, start = [name for line in lines for name in (line.column, line.other)], 0
    for count, firsts in sample.map(partial(_first_off, lines), names):
        found = {i: start + first[0] for i, first in enumerate(firsts) if len(first)} | found
        start += count
    return np.array(list(found.values()), int)
