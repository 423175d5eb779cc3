"""A progress bar that appears only once a fit turns out to be slow."""

from __future__ import annotations

import sys
import threading
from typing import Any

from rieszreg.limits import ROUNDING

DELAY = 2.0
_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"


def _is_watched() -> bool:
    """Tell whether messages go to a terminal or a notebook, and not to a file or a pipe."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or getattr(sys.stderr, "isatty", bool)()


class Progress:
    """Counts shares of the whole job. With "auto", a timer shows the bar, even in a long step."""

    def __init__(self, show: bool | str = False) -> None:
        self.scale = 1.0  # the share of the job that the current part is
        self._done = 0.0
        self._bar: Any = None
        self._timer: threading.Timer | None = None
        if show == "auto" and _is_watched():
            self._timer = threading.Timer(DELAY, self._show)
            self._timer.daemon = True
            self._timer.start()
        elif show and show != "auto":
            self._show()

    def _show(self) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc="rieszreg", total=1, initial=self._done, bar_format=_LAYOUT, leave=False
        )

    def advance(self, share: float) -> None:
        self._done = min(self._done + share * self.scale + ROUNDING, 1.0)
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()  # it may be drawing the bar just now
        if self._bar is not None:
            self._bar.close()
