"""The facts that an estimand states before any fit: its design, and its words in messages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rieszreg.data.columns import Rows, internal
from rieszreg.estimand.arm_effects import ArmEffects
from rieszreg.estimand.instruments import Instrument
from rieszreg.inference.scales import RatioScale
from rieszreg.learners.nuisances import Functional, Nuisances, Regression, Representer

OUTCOME = internal("outcome")
REFERENCE = "reference"  # the representer of the mean that scale= divides by


def outcome_column(position: int) -> str:
    """Name the column that holds one of the formula's outcomes. The first is OUTCOME."""
    return f"{OUTCOME} {position}" if position else OUTCOME


def nuisances_of(functional: Functional) -> Nuisances:
    """Name the two functions that debias the mean of one functional of the outcome."""
    return Nuisances(representer=Representer(functional), regression=Regression(OUTCOME))


class Outcome(NamedTuple):
    column: str = OUTCOME
    label: str = ""  # its name where the formula has several outcomes, and otherwise empty
    seen: str = ""  # a column that marks the rows that have it, if not all do

    @property
    def prefix(self) -> str:
        return self.label and f"{self.label}: "


@dataclass(frozen=True, eq=False)
class Batch:
    """It says that the nuisances stand for many like problems, which `prepared` hands to a learner.

    One typical problem settles the dictionary for all of them.
    """

    rows: np.ndarray  # the positions of the typical problem's rows
    outcome: Callable[[np.ndarray], np.ndarray]  # from the outcome to that problem's, on all rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    """It tells the pipeline how to prepare the data. The defaults suit an average effect."""

    # Columns
    columns: Rows = field(default_factory=dict)  # derived ones, which the nuisances may read
    excluded: tuple[str, ...] = ()  # those that must stay out of the dictionary
    partialled: str = ""  # a treatment that is regressed on the controls, and is not moved
    responses: tuple[str, ...] = ()  # those to shape the dictionary by, if not the regressions'
    instruments: tuple[Instrument, ...] = ()  # those that are not in the dictionary
    stands_alone: bool = False  # whether it ignores the treatments of the formula's other calls
    own_slopes: bool = False  # whether θ turns on each arm's own slope in every listed control

    # Rows
    batch: Batch | None = None
    other_frames: tuple[tuple[float, Any], ...] = ()  # m adds sign × the mean of f over each
    cluster: str | None = None  # a column to cluster by, unless the user names another
    is_panel: bool = False  # whether that column holds units, which no other cluster may split
    untreated: np.ndarray | None = None  # marks those rows, where no column of the data does

    # Fixed effects
    absorbs_controls: bool = True  # whether a crowded factor among the controls may become one
    effects_cancel: bool = False  # whether they cancel in θ, though not in each functional

    # What it is a function of
    own_axis: str = ""  # what it is a curve in without along=: a column it moves, or its own name
    own_options: tuple[str, ...] = ()  # "at" or "bandwidth", where its `sections` read them
    stays_in_range: bool = False  # whether its moves can never leave the data

    # The call's options and fixed effects fill in the rest.
    scale: RatioScale | None = None  # that of a ratio, where its effects are not differences
    own_group: str = ""  # the group of by= to which its weight confines it, if any
    spans_arms: bool = False  # whether it averages over that group's rows in every arm
    arm_effects: ArmEffects | None = None
    unstratified: Functional | None = None  # its functional before those effects were taken out


class Wording(NamedTuple):
    """Its words in summaries and errors. In a refusal, {call} stands for the call."""

    note: str = ""
    title: str = ""  # its name in diagnostics, where no row of the results is its own
    intervals: str = ""  # their name, where the estimate and its standard error do not give them
    # Remedies
    without_overlap: str = (
        "Otherwise change the target: pass trim=0.05 to keep the rows where the arms meet, use "
        "overlap weights with ato(d), or use att(d) or atu(d) if one arm has counterparts "
        "throughout."
    )
    with_few_clusters: str = "Cluster at a finer level."
    without_fixed_effects: str = (
        "it depends on the level of the outcome, which they take out. Use a contrast or a slope, "
        "such as ate(d) or deriv(d), or list the factor among the controls, in C()."
    )
    # Refusals, which are empty where there is nothing to refuse
    no_curve: str = ""  # of along=, whose variable is {variable}
    no_row_effects: str = ""  # of predict(), targeting() and policy()
    no_projection: str = ""  # of project()
    no_bounds: str = ""  # of sensitivity()


NO_ROW_EFFECTS = "{call} has no effect for each row. Compare groups with by=."


def filled(template: str, **fields: object) -> str:
    """Fill a refusal's fields. `str.format` would trip on braces in a user's column name."""
    for name, value in fields.items():
        template = template.replace(f"{{{name}}}", str(value))
    return template
