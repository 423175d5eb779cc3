"""Rows that are one unit seen several times, though no cluster was declared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

_FEWEST_UNITS = 12
_MOST_UNITS = 0.75  # as a share of the rows
_WITHIN = 0.05  # the share of a target's variance that may lie within units


def hidden_clusters(controls: np.ndarray, targets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each row's unit, where `controls`, over (controls, rows), and the targets repeat together.

    People who share a state's income may share its policy too, and duplicated rows share all.
    Were each copy new evidence, the search would learn every unit by heart. The list is empty,
    or holds the codes of the fewest such units.
    """
    most, counts = _MOST_UNITS * controls.shape[1], [_distinct(x) for x in controls]
    keys = [(x, count, any) for x, count in zip(controls, counts, strict=True)]
    if max(counts, default=0) <= most:
        # Rows alike in every control but only one target may follow a rule, which must be found.
        rows = pd.util.hash_pandas_object(pd.DataFrame(controls.T), index=False).to_numpy()
        keys.insert(0, (rows, _distinct(rows), all))
    varying, found = [target for target in targets if np.ptp(target)], []
    for key, count, enough in keys:
        if _FEWEST_UNITS <= count <= most:
            units = pd.factorize(key)[0]
            if enough(_repeats(target, units) for target in varying):
                found.append(units)
    return sorted(found, key=np.max)[:1]


def _distinct(values: np.ndarray) -> int:
    ordered = np.sort(values)
    return 1 + int(np.count_nonzero(ordered[1:] > ordered[:-1]))


def _repeats(target: np.ndarray, units: np.ndarray) -> bool:
    sizes = np.bincount(units)
    within = target - (np.bincount(units, target) / sizes)[units]
    return bool(within @ within < _WITHIN * (len(units) - len(sizes)) * target.var())
