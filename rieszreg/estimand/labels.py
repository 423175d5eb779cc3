"""What each estimate is, and the runs of estimates from which a table of results is made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from rieszreg.inference.influence import Estimates
from rieszreg.inference.quantiles import QuantileGap
from rieszreg.inference.scales import RatioScale
from rieszreg.inference.scores import Score
from rieszreg.inference.smoothing import Smoother


class Subtable(NamedTuple):
    """A table of estimates that is reported apart from `params`."""

    title: str
    summarized: bool = False  # whether a summary prints it


class Heading(NamedTuple):
    """Where an estimand is reported. Those of one call that share a heading are pooled."""

    contrast: str = ""
    group: str = ""
    point: float | None = None  # its place on the axis
    axis: str = ""
    subtable: Subtable | None = None
    level: bool = False  # a mean of the outcome, as against an effect on it


class Label(NamedTuple):
    """What one estimate is."""

    text: str
    family: str = ""  # the call and its contrast
    group: str = ""
    point: float | None = None
    axis: str = ""
    subtable: Subtable | None = None
    level: bool = False
    local: bool = False  # estimated from part of the rows
    dated: bool = False  # the point is in days since 1970
    outcome: str = ""  # its dependent variable, where that is not the formula's


@dataclass(frozen=True)
class Section:
    """Estimates that come from one score, such as an average, some groups or a curve."""

    labels: list[Label]
    estimates: Estimates
    denominators: Section | None = None  # one for each estimate, where they may be near zero
    smoother: Smoother | None = None
    score: Score | None = None  # the one that was smoothed
    facts: dict[str, str] = field(default_factory=dict)  # for the summary, and for tables
    notes: Sequence[str] = ()  # on the rows that it lacks
    scale: RatioScale | None = None  # where the estimates are ratios
    gaps: Sequence[QuantileGap] = ()  # one for each estimate, where they are between quantiles
    # In a system with a noisy A, each estimate's entry of Â⁻¹A, under the rows that it multiplies.
    slopes: dict[tuple[str, ...], Estimates] = field(default_factory=dict)


class Binned(NamedTuple):
    """A figure of binned means with fitted lines, on both sides of a threshold."""

    means: pd.DataFrame  # group, point and mean
    lines: pd.DataFrame  # group, and the ends of a line: start, stop, first and last
    threshold: float
    xlabel: str
    ylabel: str  # empty for the outcome
    detail: str = ""  # it follows the ylabel
    dated: bool = False


class Marks(NamedTuple):
    """What a plot adds to a curve in time."""

    onset: str = ""  # what happens between the points −1 and 0
    reference: float | None = None  # any point at which the estimate is zero by construction


class Forest(NamedTuple):
    """A figure with an interval for each row, from the columns estimate, lower and upper."""

    rows: pd.DataFrame
    xlabel: str


class Paths(NamedTuple):
    """A figure with a line for each column, against the index."""

    lines: pd.DataFrame
    onset: int  # the position of the first treated row
    ylabel: str  # {outcome} stands for the outcome
    placebos: pd.DataFrame | None = None  # drawn behind the lines
    below: Sequence[Paths] = ()  # further panels, unless the user gives the axes


class Bars(NamedTuple):
    values: pd.Series
    xlabel: str


class Diagnosis(NamedTuple):
    """One of an estimand's own diagnostics."""

    name: str
    title: str
    table: pd.DataFrame
    figure: Binned | Forest | Paths | Bars
    note: str = ""


# The tables and tests that `Results` has a member for.
FIRST_STAGE = Subtable("First stage", summarized=True)
DISTRIBUTIONS = Subtable("Distributions")
SURVIVAL = Subtable("Survival curves")
GROUP_TIME = Subtable("Group-time effects")
BY_COHORT = Subtable("Effects by cohort")
BY_PERIOD = Subtable("Effects by period")
BY_EVENT_TIME = Subtable("Effects by event time")
DRIFTS = Subtable("Bounds for trends")  # the event study, with one-period changes before adoption
PRETRENDS, OVERIDENTIFICATION = "pre-trends", "overidentification"
