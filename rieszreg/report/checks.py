"""Checks on arguments that tables and plots share."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from rieszreg.exceptions import RieszError, listing


def check_frame(frame: pd.DataFrame, name: str, columns: Iterable[str]) -> None:
    if missing := [column for column in columns if column not in frame.columns]:
        raise RieszError(
            f"{name} lacks the columns {listing(missing)}, and has {listing(frame.columns)}. "
            "Add or rename them."
        )
    if frame.empty:
        raise RieszError(f"{name} has no rows, so there is nothing to draw. Pass at least one.")
