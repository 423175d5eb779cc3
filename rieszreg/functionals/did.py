"""Difference-in-differences, after Callaway and Sant'Anna (2021).

Each cohort and period is an effect on the treated. The overall effect and the event study average
those cells, and weight each by its treated rows. `staggered/` holds the parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import Design, nuisances_of
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.exceptions import DataError, FormulaError, listing
from rieszreg.functionals.staggered.estimand import WORDING, Staggered, by_event_time
from rieszreg.functionals.staggered.panel import Panel, fill, read_panel
from rieszreg.functionals.staggered.periods import NEVER
from rieszreg.functionals.staggered.timing import Timing
from rieszreg.inference.notes import Advice, Joint
from rieszreg.learners.nuisances import Functional, Piece
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS, MIN_ROWS, PILOT_ROWS


def _effect_on_the_treated(timing: Timing, arm: str) -> Functional:
    """The treated rows enter by their own outcomes, so a cohort may be a single unit."""
    *others, treated = timing.arms
    pieces = [Piece(timing.arms[name], {arm: name}) for name in others]
    weight = indicator(arm, treated)
    return replace(Functional.of(*pieces, weight=weight), direct=weight)


def _changing(data: Inputs, panel: Panel) -> list[str]:
    """Name the controls that vary within a unit. Some units tell, so wide data stay in place."""
    rows = np.flatnonzero(panel.ids % (len(panel.ids) // PILOT_ROWS + 1) == 0)
    names = [name for name in data.controls if name not in panel.reads]
    ids = panel.ids[rows]
    values = data.sample.subset(rows).gather(names)
    return [name for name in names if columns.varies_in_its_level(values[name], ids).any()]


def _method_note(timing: Timing, sizes: pd.Series) -> Advice:
    others = "not yet" if timing.not_yet else "never"
    said = [f"did compares each cohort with those {others} treated."]
    if timing.no_base is not None and not timing.no_base.any():
        said.append(
            "A control that has one value for each unit counts in all of the unit's periods."
        )
    if timing.unit is not None and (sizes[timing.cohorts] < MIN_ARM).any():
        said.append(
            f"Effects on fewer than {MIN_ARM} units count in averages, but get no row alone."
        )
    return Advice(" ".join(said))


def _caveats(timing: Timing, universal: bool, skipped: list[str]) -> Iterator[str]:
    if universal:
        yield Joint("Every period is measured against event time -1, which is zero and has no row.")
    if unknown := np.count_nonzero(timing.cohort == 0):
        yield f"did leaves out {unknown:,} rows that have no untreated period just before adoption."
    if skipped:
        yield f"did has too few rows to compare for {listing(skipped, 3)}."
    if timing.no_base is not None and timing.no_base.any():
        yield f"{timing.no_base.sum():,} rows lack a control, so they serve as no base period."
    if timing.unit is not None and len(timing.unit) < timing.units * len(timing.periods):
        yield "The panel is unbalanced: each change uses the units seen in both periods."


@builtin(
    "ATT",
    "ATT of {d}",
    "ATT",
    meaning="This is the average effect of {d} on {outcome}, among the treated. It is causal if "
    "untreated trends are parallel{given}, and nobody reacts before adoption.",
    fill=fill,
)
def did(
    data: Inputs,
    d: Any = None,
    time: Any = None,
    unit: Any = None,
    group: Any = None,
    control: Any = None,
    ref: Any = None,
    adoption: Any = None,
    base: Any = "varying",
    scale: Any = None,
) -> list[Estimand]:
    """The effect on the treated, where untreated trends are parallel given the controls."""
    if control not in (None, "never", "not_yet"):
        raise FormulaError(f"control={control!r} must be 'never' or 'not_yet'.")
    if base not in ("varying", "universal"):
        raise FormulaError(f"base={base!r} must be 'varying' or 'universal'.")
    panel = read_panel(data, d, adoption, ref, time, unit, group)
    universal = base == "universal"
    name, owner, period, cohort = panel.treatment, panel.owner, panel.period, panel.cohort
    if d is not None:  # a dummy dates an adoption only if the period before it is on record
        is_dated = np.bincount(panel.ids, (period == cohort - 1) | (cohort == NEVER)) > 0
        cohort = cohort * is_dated[panel.ids]
    sizes = pd.Series(cohort[np.unique(panel.ids, return_index=True)[1]]).value_counts()
    if control == "never" and NEVER not in sizes:
        raise DataError(
            f"control='never' needs some that are never treated, but by {name!r} every "
            f"{owner or 'row'} is treated at some time. Use control='not_yet'."
        )
    # Groups are clusters if they are enough for two arms, and are not just the cohorts' names.
    just_cohorts = NEVER in sizes and sizes.max() == 1
    clustered = group is not None and sizes.sum() >= 2 * MIN_ARM_CLUSTERS and not just_cohorts
    enough = MIN_ARM if unit is not None else MIN_ARM_CLUSTERS if clustered else 1
    not_yet = int(sizes.get(NEVER, 0)) < enough if control is None else control == "not_yet"
    ids = None if unit is None else panel.ids
    timing = Timing(panel.time, panel.periods, period, cohort, ids, not_yet, panel.incomplete)
    usable = {cell: timing.has_rows(cell) for cell in timing.cells(universal)}
    cells = [cell for cell in usable if usable[cell]]
    if not any(cell.event_time >= 0 for cell in cells):
        raise _nothing_to_compare(data, timing, name, adoption is None)
    skipped = [timing.label(cell) for cell in usable if not usable[cell]]
    event_study = by_event_time(cells) if len(panel.periods) > 2 else {}
    batch, arms = timing.typical_comparison(cells)
    estimand = Staggered(
        nuisances=nuisances_of(_effect_on_the_treated(timing, f"arm({name})")),
        headings=(Heading(), *event_study),
        design=Design(
            batch=batch,
            columns={f"arm({name})": arms},
            excluded=panel.reads,
            stands_alone=True,
            cluster=owner if clustered or unit is not None else None,
            is_panel=unit is not None,
            untreated=period < cohort,
        ),
        wording=WORDING._replace(note=_method_note(timing, sizes)),
        caveats=list(_caveats(timing, universal, skipped)),
        treatment=name,
        timing=timing,
        cells=cells,
        universal=universal,
        changing=[] if unit is None else _changing(data, panel),
    )
    return [on_scale(estimand, scale, data.call)]


def _nothing_to_compare(data: Inputs, timing: Timing, name: str, is_dummy: bool) -> DataError:
    if timing.cohorts:
        return DataError(
            f"Too few rows in an arm: {data.call} needs treated rows in the period before adoption "
            f"and in a later one, with {MIN_ARM} untreated units or clusters to compare them with "
            f"and {MIN_ROWS} rows in all. Add untreated units, or check {name!r} and the "
            "missing values of that earlier period."
        )
    remedy = f"{name!r} must hold the first treated period, after {timing.shown[0]} and up to "
    remedy += f"{timing.shown[-1]}."
    if is_dummy:
        remedy = (
            f"{name!r} must be 1 only while a unit is treated: for a group dummy, multiply it by "
            "the dummy for the later periods."
        )
    return DataError(
        f"{data.call} finds no treated rows with an untreated period before them. {remedy}"
    )
