"""Rows of a table that rest on too little to measure their noise.

Each is left out, with a note. A call is refused only where none of its rows is left. A reason is
worded to serve as either: a sentence for the cause, and then the remedy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from rieszreg.exceptions import DataError, FewClusters, OverlapError, first_of
from rieszreg.inference.notes import Advice
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS, MOST_SHOWN

Found = TypeVar("Found")
MERGE = "Merge or drop small groups."


def _count_clusters(rows: np.ndarray, cluster: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(cluster[rows])))


def within(arms: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {arm: own & rows for arm, own in arms.items()} or {"the sample": rows}


def why_too_few(
    arms: Mapping[str, np.ndarray], clusters: Sequence[np.ndarray], group: str, remedy: str
) -> str:
    """Name an arm with too few rows or clusters, if any. `remedy` is the advice for clusters."""
    where = f" in the group {group}" if group else ""
    for arm, rows in arms.items():
        if rows.sum() < MIN_ARM:
            advice = MERGE if group else "Merge levels, or use more data."
            return (
                f"Too few rows in an arm: {arm} has {rows.sum()}{where}, and needs {MIN_ARM}. "
                + advice
            )
        for count in (_count_clusters(rows, cluster) for cluster in clusters):
            if count < MIN_ARM_CLUSTERS:
                return FewClusters(
                    f"Too few clusters in an arm: {arm} occurs in {count}{where}, and needs "
                    f"{MIN_ARM_CLUSTERS}. {remedy}"
                )
    return ""


def for_each_group(
    function: Callable[[str], Found], groups: Iterable[str]
) -> tuple[dict[str, Found], dict[str, str]]:
    """Give the results of the groups that have one, and the others' reasons."""
    found, refusals = {}, {}
    for group in groups:
        try:
            found[group] = function(group)
        except (DataError, OverlapError) as error:
            refusals[group] = error
    if refusals and not found:
        raise next(iter(refusals.values()))
    return found, {group: str(error) for group, error in refusals.items()}


def left_out_note(reasons: Mapping[str, str]) -> str:
    """Name the rows that a table lacks, and give the first one's reason."""
    names = list(reasons)
    listed = first_of(names, MOST_SHOWN)
    lead = "For the first: " if len(names) > 1 else ""
    return Advice(f"There is no estimate for {listed}. {lead}{reasons[names[0]]}")
