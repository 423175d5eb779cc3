"""The choices that a fit makes by itself, each with its reason and the way to override it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd


class Choice(NamedTuple):
    topic: str  # a summary prints the value under this name
    value: str
    reason: str
    override: str
    summarized: bool = True


@dataclass(frozen=True)
class Plan:
    choices: tuple[Choice, ...] = ()

    def with_choices(self, choices: Iterable[Choice]) -> Plan:
        """Add choices. A later one replaces an earlier one on the same topic."""
        return Plan(tuple({each.topic: each for each in (*self.choices, *choices)}.values()))

    def get(self, topic: str) -> Choice | None:
        return next((each for each in self.choices if each.topic == topic), None)

    @property
    def facts(self) -> dict[str, str]:
        return {each.topic: each.value for each in self.choices if each.summarized}

    def frame(self) -> pd.DataFrame:
        rows = {each.topic: (each.value, each.reason, each.override) for each in self.choices}
        return pd.DataFrame.from_dict(rows, "index", columns=["choice", "reason", "override"])
