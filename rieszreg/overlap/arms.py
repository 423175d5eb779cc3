"""Whether the arms of a discrete treatment meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rieszreg.data.columns import show
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.matrices import dense
from rieszreg.exceptions import listing
from rieszreg.overlap import support
from rieszreg.overlap.controls import PilotControls
from rieszreg.overlap.propensity import Index, relatedness
from rieszreg.overlap.support import Gap, Need

# Share × evidence must pass this. Under ordinary selection an arm is thin in the tails, so a
# small gap needs far more evidence than would rule out random assignment.
DECISIVE = 12.0
_MANY_SWITCHES = 8
_FEW_VALUES = 3  # too few for a line on each side of a threshold


def _implied_clusters(values: np.ndarray, arm: np.ndarray) -> Iterator[np.ndarray]:
    """Rows that share a control's value and their arm, in no order along it, were assigned as
    a group, whether or not the user says so."""
    for line in values:
        if len(set(line[:200].tolist())) < len(line[:200]):
            codes = np.unique(line, return_inverse=True)[1]
            shares = np.bincount(codes, arm) / np.bincount(codes)
            if not (shares % 1).any() and np.count_nonzero(np.diff(shares)) >= _MANY_SWITCHES:
                yield codes


class SharedWork:
    """What the searches in one population have in common. Many arms make many comparisons."""

    def __init__(self, controls: PilotControls) -> None:
        self.controls, self._squares = controls, controls.static * controls.static
        self._ordered: dict[int, np.ndarray] = {}
        self._models: dict[bytes, tuple[np.ndarray, np.ndarray, Index]] = {}

    def ordered(self, column: int) -> np.ndarray:
        if column not in self._ordered:
            self._ordered[column] = np.sort(dense(self.controls.static[[column]])[0])
        return self._ordered[column]

    def model(self, arm: np.ndarray) -> tuple[np.ndarray, np.ndarray, Index]:
        """Give the arm's relatedness to each column, by mean and by spread, and its index."""
        key, static = arm.tobytes(), self.controls.static
        if key not in self._models:
            (by_mean,), (by_spread,) = relatedness(static, arm[None].astype(float), self._squares)
            self._models[key] = by_mean, by_spread, Index.select(static, arm, by_mean)
        return self._models[key]


class ArmSearch:
    """It looks where arms are likeliest to part: in levels, a few columns and fitted indexes."""

    def __init__(self, shared: SharedWork, arms: np.ndarray, clusters: list[np.ndarray]) -> None:
        self._shared, self._controls = shared, shared.controls
        # Of two arms, each is the other's complement.
        self._arms = arms = arms[:1] if len(arms) == 2 and (arms[0] ^ arms[1]).all() else arms
        by_mean, by_spread, self._indexes = zip(*map(shared.model, arms), strict=True)
        self._columns = self._controls.suspects(np.array(by_mean), np.array(by_spread))
        self._declared = self._rows_per_unit(clusters)
        implied = self._rows_per_unit(list(_implied_clusters(self._values, arms[0])))
        self._unit = max(self._declared, implied)

    @property
    def _values(self) -> np.ndarray:
        return dense(self._controls.static[self._columns])

    def _rows_per_unit(self, clusters: list[np.ndarray]) -> float:
        return max((support.rows_per_cluster(c, self._arms) for c in clusters), default=1.0)

    def findings(self, needs: Sequence[Need], mass: np.ndarray, least: float) -> Iterator[Gap]:
        """Yield the gaps over at least the share `least`, the plainest causes first."""

        def counts(gap: Gap, fitted: int = 0) -> bool:
            # What was fitted to these rows pays for the ways to choose its columns, and for the
            # ways in which those can cut the rows.
            ways = (controls.static.shape[0], controls.n / self._unit) if fitted else ()
            allowance = sum(fitted * (1 + np.log(max(count / fitted, 1))) for count in ways)
            return gap.share >= least and gap.share * (gap.evidence - allowance) >= DECISIVE

        def along(index: Index) -> Gap:
            line = index(controls.static)
            return support.along(line, np.sort(line), needs, mass, self._unit)

        controls = self._controls
        for term, codes in controls.levels():
            gap = support.in_levels(codes, needs, mass, self._declared)
            if counts(gap):
                yield replace(gap, where=self._in_levels(term, gap))
        for column, line in zip(self._columns, self._values, strict=True):
            # However few the clusters, nothing compares arms whose ranges do not touch.
            apart = self._unit > 1 and _apart(line, needs)
            gap = support.along(
                line, self._shared.ordered(column), needs, mass, 1.0 if apart else self._unit
            )
            if counts(gap, controls.choices[column]):
                is_score = not controls.choices[column] and len(np.unique(line)) > _FEW_VALUES
                name = controls.name(column) if is_score and _apart(line, needs) else ""
                where = f"at values of {controls.describe(column)}"
                yield replace(gap, where=where, threshold_in=name)
        for index, arm in zip(self._indexes, self._arms, strict=True):
            size = len(index.columns)
            if size < 2:
                continue
            gap = along(index)
            if 0.5 < gap.share < 1:
                # Least squares blurs a sharp boundary, which a logit finds.
                index = index.logistic(controls.static, arm)
                gap = along(index)
            if counts(gap, size + controls.choices[index.columns].sum()):
                sizes = np.abs(index.slopes) * dense(controls.static[index.columns]).std(axis=1)
                phrase = controls.combination(index.columns, sizes)
                yield replace(gap, where=f"at values of {phrase}")

    def _in_levels(self, term: Term, gap: Gap) -> str:
        rows = gap.lacking.any(axis=0)
        each = [factor.evaluate(self._controls.rows)[rows] for factor in term.factors]
        cells = dict.fromkeys(zip(*each, strict=True))
        names = (":".join(map(show, cell)) for cell in cells)
        return f"in levels of the control {term.label!r} ({listing(names, 4)})"


def _apart(line: np.ndarray, needs: Sequence[Need]) -> bool:
    sides = ((line[need.members], line[~need.members]) for need in needs)
    return any(own.min() > rest.max() or own.max() < rest.min() for own, rest in sides)
