"""Errors for time series: Newey and West's, which on a panel are Driscoll and Kraay's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rieszreg.inference.nearby import FEWEST_BLOCKS, Nearby
from rieszreg.inference.variance import Counts
from rieszreg.limits import TINY
from rieszreg.plan import Choice


def automatic_lags(periods: int) -> int:
    """Long windows, with critical values to match, cover better than the usual short ones."""
    return round(periods**0.5) - 1


def stretches(times: np.ndarray, lags: int) -> np.ndarray:
    """Cut sorted times into blocks as long as the kernel, or shorter if those would be too few."""
    blocks = np.r_[0, np.cumsum(np.diff(np.floor((times - times[0]) / (lags + 1))) > 0)]
    if blocks[-1] + 1 >= FEWEST_BLOCKS:
        return blocks
    return np.arange(len(times)) * min(FEWEST_BLOCKS, len(times)) // len(times)


@dataclass(frozen=True, kw_only=True)
class Serial(Nearby):
    """The sites are periods, and the kernel is Bartlett's. Chosen lags are `corrected`."""

    times: np.ndarray  # of the sites, in order and in steps of one lag
    lags: int
    column: str
    taper: ClassVar[float] = 1.5

    @property
    def name(self) -> str:
        kind = "Newey–West" if self.n == len(self.times) else "Driscoll–Kraay"
        return kind + ", corrected" * self.corrected

    @property
    def legend(self) -> tuple[str, list[str]]:
        return self.name, []

    @property
    def counts(self) -> Counts:
        empty = round(self.times[-1] - self.times[0]) + 1 - len(self.times)
        where = self.column + f"; {empty:,} more are empty" * (empty > 0)
        return {"Periods": [(len(self.times), where)], "Lags": [(self.lags, "")]}

    @property
    def choices(self) -> list[Choice]:
        reason = "The window spans the square root of the number of periods."
        return [Choice("Lags", f"{self.lags:,}", reason, "HAC(lags=)")] * self.corrected

    def products(self, totals: np.ndarray) -> np.ndarray:
        """Average the square of a moving sum, which changes only as a period enters or leaves."""
        events = np.r_[self.times, self.times + self.lags + 1]
        order = np.argsort(events, kind="stable")
        lasting = np.diff(events[order]) / (self.lags + 1)
        changes = np.flatnonzero(lasting)
        entered = np.cumsum(order < len(self.times))[changes]
        left, scale = changes + 1 - entered, np.sqrt(lasting[changes])
        sums, running = np.empty((len(totals), len(changes))), np.zeros(len(self.times) + 1)
        for line, own in zip(totals, sums, strict=True):
            line.cumsum(out=running[1:])
            np.multiply(running[entered] - running[left], scale, out=own)
        return sums @ sums.T

    def _covariance(self, totals: np.ndarray, left: np.ndarray) -> np.ndarray:
        if not self.corrected:
            return self.products(totals)
        scale = np.sqrt(self._share_seen(totals) * left)
        return self.products(totals) / scale / scale[:, None]

    def _share_seen(self, totals: np.ndarray) -> np.ndarray:
        """Give the share of each long-run variance that the kernel sees, were the line an AR(1)."""
        window = self.lags + 1
        rho = np.vecdot(totals[:, 1:], totals[:, :-1]) / (np.vecdot(totals, totals) + TINY)
        rho = np.clip(rho + (1 + 3 * rho) / totals.shape[1], 0, 1 - 1 / window)  # Kendall's bias
        return 1 - 2 * rho * (1 - rho**window) / (window * (1 - rho**2))
