"""What every simulator returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True, eq=False)
class Simulation:
    """A sample and its truths, for `dml(sim.formula, sim.data, **sim.options)`.

    Attributes:
        data: What a researcher would observe.
        truth: Population values by name: numbers, and curves as vectorised functions.
        formula: A formula for the first entry of `truth`.
        options: Any further arguments that `dml` needs.
        oracle: What a researcher would not observe, such as the true regression and Riesz
            representer, indexed like `data`.
    """

    data: pd.DataFrame = field(repr=False)
    truth: dict[str, Any]
    formula: str
    options: dict[str, Any] = field(default_factory=dict)
    oracle: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
