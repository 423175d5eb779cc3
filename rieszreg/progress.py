"""A progress bar that appears only once a fit turns out to be slow."""

from __future__ import annotations

import sys
import time
from typing import Any

DELAY = 2.0


class Progress:
    """Counts shares of the whole job. "auto" is silent where the output is a file or a pipe."""

    def __init__(self, show: bool | str = False) -> None:
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._wanted = watched if show == "auto" else bool(show)
        self._due = time.monotonic() + (DELAY if show == "auto" else 0)
        self._done = 0.0
        self._bar: Any = None
        self.scale = 1.0  # the share of the job that the current part is

    def advance(self, share: float) -> None:
        self._done = min(self._done + share * self.scale, 1.0)
        if self._bar is None and self._wanted and time.monotonic() >= self._due:
            from tqdm import tqdm

            layout = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
            self._bar = tqdm(
                desc="rieszreg", total=1.0, initial=self._done, bar_format=layout, leave=False
            )
        elif self._bar is not None:
            self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
