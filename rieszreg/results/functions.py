"""The fitted functions behind a set of targets, under the names that results give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from rieszreg.scores import Fitted
from rieszreg.targets import Target


def named_members(targets: Sequence[Target], shared: bool) -> dict[str, tuple[Target, Fitted]]:
    """Each effect once, or with `shared` each study, whose effects have one regression."""
    found: dict[int, tuple[str, tuple[Target, Fitted]]] = {}
    for target in targets:
        for member in target.members:
            whole = member.study.positions is None
            label = target.place().label if whole else member.effect.moves[0]
            key = id(member.study if shared else member.effect)
            found.setdefault(key, (label, (target, member)))
    return dict(found.values())


def by_row(
    targets: Sequence[Target],
    index: pd.Index,
    values: Callable[[Target, Fitted], np.ndarray],
    shared: bool,
) -> pd.Series | pd.DataFrame:
    """A Series, or a column for each function where there are several."""
    columns = {}
    for label, (target, member) in named_members(targets, shared).items():
        positions = member.study.positions
        columns[label] = np.full(len(index), np.nan)
        columns[label][slice(None) if positions is None else positions] = values(target, member)
    frame = pd.DataFrame(columns, index=index)
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame
