"""Wild values of a control: typos, and codes such as 999999 that stand for a missing answer.

A value is wild if a wide gap parts it from the rest, and no response follows it out there. The
responses are the outcomes and the treatments. They do follow a long tail that matters, which is
therefore left as it is. Past a narrow gap, a value is wild only if a response turns back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.matrices import in_batches

_GAP, _WIDE_GAP = 1.2, 3  # ratios of two successive distances from the median
_FAR = 3.5  # standard deviations
_NEIGHBOURS = 10
_MOST_WILD = 0.1  # as a share of the rows
_EXAMPLES = 200
_DECISIVE = 9  # a gain in squared error, in units of the residual variance


class _Range(NamedTuple):
    centre: float
    reach: float

    def distance(self, values: Any) -> np.ndarray:
        offsets = columns.numbers(values) - self.centre
        return np.abs(offsets, out=offsets)

    def beyond(self, values: Any) -> np.ndarray:
        return self.distance(values) > self.reach


@dataclass(frozen=True, eq=False)
class Mend:
    """Values of a column that lie outside a range are read as one ordinary value."""

    name: str
    ordinary: _Range
    stand_in: float
    responses: Sequence[str]
    examples: np.ndarray  # some wild values, stacked on their rows' responses

    def suits(self, transform: Callable[[Rows], Any], pilot: Rows) -> bool:
        """Test whether the values are wild once transformed. Responses may follow a log."""
        ordinary = _table(pilot, [self.name, *self.responses], ~self.is_wild(pilot))
        suspects = self.examples.copy()
        for table in (ordinary, suspects):
            table[0] = transform({self.name: table[0]})
        return _stand_in(ordinary, suspects) is not None

    def is_wild(self, rows: Rows) -> np.ndarray:
        return self.ordinary.beyond(rows[self.name])

    def dummy(self, rows: Rows) -> np.ndarray:
        return self.is_wild(rows)[None].astype(float)


def mended(rows: Rows, mends: Iterable[Mend]) -> Rows:
    return rows | {m.name: np.where(m.is_wild(rows), m.stand_in, rows[m.name]) for m in mends}


def on_mended(evaluate: Callable[[Rows], Any], mends: Sequence[Mend], rows: Rows) -> Any:
    return evaluate(mended(rows, mends))


def find_mends(
    sample: Sample, pilot: Rows, controls: Iterable[str], responses: Sequence[str]
) -> dict[str, Mend]:
    """Make a mend for each control that has a wild value in any row of the sample."""
    responses = [name for name in responses if not columns.is_labels(pilot[name])]
    numeric = [n for n in controls if not columns.is_labels(pilot[n])]
    numeric = [n for n in numeric if pilot[n].dtype.kind in "iuf"]
    whole = sample.n == columns.length(pilot)
    bulks = {}
    for names in in_batches(numeric, columns.length(pilot)):
        measured = _bulks(np.array([pilot[name] for name in names], float))
        for name, centre, reach, farthest in zip(names, *measured, strict=True):
            if reach > 0 and (farthest > reach or not whole):
                bulks[name] = _Range(centre, reach)
    search = partial(_far_rows, bulks, responses)
    if bulks and not whole:
        parts = list(sample.map(search, [*bulks, *responses]))
    else:
        parts = [search(pilot)]
    mends = {}
    for name, bulk in bulks.items():
        found = [part[name] for part in parts if name in part]
        if found:
            mend = _judge(name, responses, bulk, pilot, np.hstack(found))
            if mend is not None:
                mends[name] = mend
    return mends


def _bulks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For values over (controls, rows), give each control's median, how far from it the values
    go before their first wide gap, and how far they go in all."""
    n = values.shape[1]
    ordered = np.sort(values)
    centres = ordered[:, (n - 1) // 2] / 2 + ordered[:, n // 2] / 2
    # In a column that is nearly all zeros, it is the other values that say what is ordinary.
    off_centre = np.count_nonzero(ordered != centres[:, None], axis=1)
    most = np.minimum(_MOST_WILD * n, off_centre / 3).astype(int)
    count = most.max() + 1
    ends = np.hstack([ordered[:, :count], ordered[:, -count:]])
    tails = np.sort(np.abs(ends - centres[:, None]))[:, -count:]
    inner, outer, farthest = tails[:, :-1], tails[:, 1:], tails[:, -1]
    gaps = (outer / _GAP > inner) & (np.arange(count - 1, 0, -1) <= most[:, None])
    return centres, np.minimum(inner.min(axis=1, where=gaps, initial=np.inf), farthest), farthest


def _table(rows: Rows, names: Sequence[str], chosen: np.ndarray) -> np.ndarray:
    return np.array([columns.numbers(rows[name][chosen]) for name in names])


def _far_rows(
    bulks: Mapping[str, _Range], responses: Sequence[str], rows: Rows
) -> dict[str, np.ndarray]:
    """For each control, its values beyond the bulk, stacked on those rows' responses."""
    far = {name: bulk.beyond(rows[name]).nonzero()[0] for name, bulk in bulks.items()}
    return {name: _table(rows, [name, *responses], far[name]) for name in far if len(far[name])}


def _judge(
    name: str, responses: Sequence[str], bulk: _Range, pilot: Rows, far: np.ndarray
) -> Mend | None:
    """Go outwards gap by gap, until the responses stop following the control."""
    far = far[:, np.argsort(bulk.distance(far[0]), kind="stable")]
    distances = np.append(bulk.reach, bulk.distance(far[0]))
    starts = np.flatnonzero(distances[1:] / _GAP > distances[:-1])
    if not len(starts):
        return None
    near = _table(pilot, [name, *responses], (~bulk.beyond(pilot[name])).nonzero()[0])
    for start, stop in pairwise([*starts, far.shape[1]]):
        band = far[:, start:stop]
        narrow = distances[start + 1] / _WIDE_GAP <= distances[start]
        stand_in = _stand_in(np.hstack([near, far[:, :start]]), band, narrow)
        if stand_in is not None:
            ordinary = _Range(bulk.centre, np.sqrt(_GAP) * distances[start])
            return Mend(name, ordinary, stand_in, responses, band[:, :_EXAMPLES].copy())
    return None


@np.errstate(all="ignore")  # a wild value may overflow, and then it fits nothing
def _stand_in(ordinary: np.ndarray, suspects: np.ndarray, narrow: bool = False) -> float | None:
    """The ordinary value that best suits the suspects' responses, or None if their own suit more.

    Both arrays hold the control and then the responses, by rows. Each response is fitted by a line
    in the control on the ordinary rows.
    """
    n = ordinary.shape[1]
    mean = ordinary.sum(axis=1, keepdims=True) / n
    known = ordinary - mean
    spread = np.sqrt(np.vecdot(known, known) / n)[:, None]
    spread[spread == 0] = 1.0
    known /= spread
    doubted = (suspects - mean) / spread
    slopes = known[1:] @ known[0] / n
    noise = np.maximum(1 - slopes**2, 1e-12)
    if narrow and not _turns_back(known, doubted, slopes, noise):
        return None
    expected = (slopes / noise) @ doubted[1:].mean(axis=1) / (1 + (slopes / noise) @ slopes)
    nearest = np.abs(known[0] - expected).argmin()
    own = ((doubted[1:] - slopes[:, None] * doubted[0]) ** 2).sum(axis=1)
    replaced = ((doubted[1:] - slopes[:, None] * known[0, nearest]) ** 2).sum(axis=1)
    return None if (replaced - own > _DECISIVE * noise).any() else float(ordinary[0, nearest])


def _turns_back(
    known: np.ndarray, doubted: np.ndarray, slopes: np.ndarray, noise: np.ndarray
) -> bool:
    """Test whether a related response is plainly less far out than on the outermost rows.

    Missing the line is not enough, since a curve that flattens out does so too.
    """
    far = np.abs(doubted[0]).min()
    related = (slopes * far) ** 2 > _DECISIVE * noise
    if not (far > _FAR and related.any()):
        return False
    last = known[:, np.argsort(np.abs(known[0]))[-_NEIGHBOURS:]]
    edge, beyond = (np.sign(np.outer(slopes, part[0])) * part[1:] for part in (last, doubted))
    least = np.minimum(edge.min(axis=1), np.median(edge, axis=1) - np.sqrt(_DECISIVE * noise))
    return bool((related & (beyond.mean(axis=1) < least)).any())
