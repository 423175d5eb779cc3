"""Whether the arms of a discrete treatment meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rieszreg.data.columns import show
from rieszreg.dictionary.matrices import dense
from rieszreg.exceptions import listing
from rieszreg.limits import MIN_ARM_CLUSTERS
from rieszreg.overlap.controls import PilotControls
from rieszreg.overlap.propensity import Index, relatedness
from rieszreg.overlap.support import (
    LEVEL_EVIDENCE,
    NEARLY_ALL,
    Need,
    rows_per_unit,
    surprise,
    without_an_arm,
)

# Share × evidence must pass this. Under ordinary selection an arm is thin in the tails, so a
# small gap needs far more evidence than would rule out random assignment.
DECISIVE = 12.0


class Gap(NamedTuple):
    """The rows that need an arm, and lie where it has none."""

    lacking: np.ndarray  # over (arms, rows)
    share: float
    evidence: float
    where: str = ""  # completes "... % of the rows lie"
    threshold_in: str = ""  # a control, if the arms lie on either side of one of its values


class Needs(NamedTuple):
    """The arms that an effect asks for, with each row's share of its average."""

    each: Sequence[Need]
    mass: np.ndarray

    def _gap(self, lacking: ArrayLike, evidence: float) -> Gap:
        asked = np.logical_and(lacking, [need.asking for need in self.each])
        return Gap(asked, float(self.mass @ asked.any(axis=0)), evidence)

    def along(self, line: np.ndarray, ordered: np.ndarray, unit: float) -> Gap:
        """Find the gap along one variable, which `ordered` holds sorted."""
        lacking, evidence = np.zeros((len(self.each), len(line)), bool), 0.0
        for rows, need in zip(lacking, self.each, strict=True):
            own = np.sort(line[need.members])
            for stretch in without_an_arm(ordered, own, unit, for_a_curve=False):
                rows |= stretch.holds(line)
                evidence += stretch.evidence
        return self._gap(lacking, evidence)

    def in_levels(self, codes: np.ndarray, unit: float) -> Gap:
        """Small levels hold one arm by chance, so they count only if nearly all levels do."""
        empty = np.array([np.bincount(codes, need.members) == 0 for need in self.each])
        further_units = np.maximum(np.bincount(codes) / unit - 1, 0)
        evidence = np.outer([surprise(need.members.mean()) for need in self.each], further_units)
        every = self._gap(empty[:, codes], evidence[empty].sum())
        if every.share >= NEARLY_ALL:
            return every
        empty &= evidence >= LEVEL_EVIDENCE
        return self._gap(empty[:, codes], evidence[empty].sum())

    def are_apart(self, line: np.ndarray) -> bool:
        sides = ((line[need.members], line[~need.members]) for need in self.each)
        return any(own.min() > rest.max() or own.max() < rest.min() for own, rest in sides)


def _implied_clusters(values: np.ndarray, arm: np.ndarray) -> Iterator[np.ndarray]:
    """Rows that share a control's value and their arm, in no order along it, were assigned as
    a group, whether or not the user says so."""
    for line in values:
        if len(set(line[:200].tolist())) < len(line[:200]):
            codes = np.unique(line, return_inverse=True)[1]
            shares = np.bincount(codes, arm) / np.bincount(codes)
            runs_of_each_arm = (1 + np.count_nonzero(np.diff(shares))) // 2
            if not (shares % 1).any() and runs_of_each_arm > MIN_ARM_CLUSTERS:
                yield codes


class ArmSearch:
    """It looks where arms are likeliest to part: in levels, a few columns and fitted indexes.

    Many arms make many comparisons in one population, so it keeps what those have in common.
    """

    def __init__(self, controls: PilotControls, clusters: list[np.ndarray]) -> None:
        self._controls, self._clusters = controls, clusters
        self._squares = controls.static * controls.static
        self._ordered = cache(lambda column: np.sort(dense(controls.static[[column]])[0]))
        self._models: dict[bytes, tuple[np.ndarray, np.ndarray, Index]] = {}
        self._implied: dict[bytes, float] = {}

    def _model(self, arm: np.ndarray) -> tuple[np.ndarray, np.ndarray, Index]:
        """Give the arm's relatedness to each column, by mean and by spread, and its index."""
        key, static = arm.tobytes(), self._controls.static
        if key not in self._models:
            (by_mean,), (by_spread,) = relatedness(static, arm[None].astype(float), self._squares)
            self._models[key] = by_mean, by_spread, Index.select(static, arm, by_mean)
        return self._models[key]

    def findings(self, needs: Needs, least: float) -> Iterator[Gap]:
        """Yield the gaps over at least the share `least`, the plainest causes first."""
        controls, static = self._controls, self._controls.static
        arms = np.array([need.members for need in needs.each])
        if len(arms) == 2 and (arms[0] ^ arms[1]).all():
            arms = arms[:1]  # each is the other's complement
        by_mean, by_spread, indexes = zip(*map(self._model, arms), strict=True)
        columns = controls.suspects(by_mean, by_spread)
        lines, key = dense(static[columns]), arms.tobytes()
        if key not in self._implied:
            self._implied[key] = rows_per_unit(_implied_clusters(lines, arms[0]), arms)
        declared = rows_per_unit(self._clusters, arms)
        unit = max(declared, self._implied[key])

        def counts(gap: Gap, fitted: int = 0) -> bool:
            # What was fitted to these rows pays for the ways to choose its columns, and for the
            # ways in which those can cut the rows.
            ways = (static.shape[0], controls.n / unit) if fitted else ()
            allowance = sum(fitted * (1 + np.log(max(count / fitted, 1))) for count in ways)
            return gap.share >= least and gap.share * (gap.evidence - allowance) >= DECISIVE

        def along(line: np.ndarray) -> Gap:
            return needs.along(line, np.sort(line), unit)

        for term, codes in controls.levels():
            gap = needs.in_levels(codes, declared)
            if counts(gap):
                each = [f.evaluate(controls.rows)[gap.lacking.any(axis=0)] for f in term.factors]
                cells = (":".join(map(show, c)) for c in dict.fromkeys(zip(*each, strict=True)))
                where = f"in levels of the control {term.label!r} ({listing(cells, 4)})"
                yield gap._replace(where=where)
        for column, line in zip(columns, lines, strict=True):
            # However few the clusters, nothing compares arms whose ranges do not touch.
            apart = unit > 1 and needs.are_apart(line)
            gap = needs.along(line, self._ordered(column), 1.0 if apart else unit)
            if counts(gap, controls.choices[column]):
                is_score = not controls.choices[column] and needs.are_apart(line)
                has_slopes = all(np.ptp(line[side]) for side in (arms[0], ~arms[0]))
                name = controls.name(column) if is_score and has_slopes else ""
                where = f"at values of {controls.describe(column)}"
                yield gap._replace(where=where, threshold_in=name)
        for index, arm in zip(indexes, arms, strict=True):
            if len(index.columns) < 2:
                continue
            gap = along(index(static))
            if 0.5 < gap.share < 1:  # least squares blurs a sharp boundary, which a logit finds
                index = index.logistic(static, arm)
                gap = along(index(static))
            if counts(gap, np.sum(1 + controls.choices[index.columns])):
                sizes = np.abs(index.slopes) * dense(static[index.columns]).std(axis=1)
                phrase = controls.combination(index.columns, sizes)
                yield gap._replace(where=f"at values of {phrase}")
