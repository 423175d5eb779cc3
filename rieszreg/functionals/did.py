"""Difference-in-differences, after Callaway and Sant'Anna (2021).

Each cohort and period is an effect on the treated. The overall effect and the event study average
those cells, and weight each by its treated rows. `staggered/` holds the parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import Design, nuisances_of
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.registry import filling
from rieszreg.estimand.scales import on_scale
from rieszreg.estimand.wording import worded
from rieszreg.exceptions import DataError, FormulaError, listing
from rieszreg.formula.expression import Expression
from rieszreg.functionals.staggered import fills, sharing
from rieszreg.functionals.staggered.estimand import WORDING, Staggered, headings_of
from rieszreg.functionals.staggered.periods import first_treated, read_periods
from rieszreg.functionals.staggered.timing import (
    NEVER,
    UNKNOWN,
    Timing,
    cohorts_from_dates,
    cohorts_from_treatment,
)
from rieszreg.inference.notes import Advice, Joint
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS, MIN_ROWS, PILOT_ROWS


def _from_treatment(
    data: Inputs, d: Any, ref: Any, period: np.ndarray, time: str, owner: str | None
) -> np.ndarray:
    name = data.name(d)
    values = data.sample.column(name)
    if not columns.is_labels(values) and not columns.is_binary(values):
        raise DataError(
            f"{data.call} needs {name!r} to have two levels, but it has "
            f"{len(columns.levels(values)):,} values. If it is the first treated period, "
            f"write did(adoption={name}, ...). If it is an amount, write did({name} > 0, ...)."
        )
    arms = data.arms(d)
    level, _, _ = arms.pair(ref, data.call)
    on = indicator(arms.name, level)(data.sample.gather([arms.name])) > 0
    if owner is not None:
        owners = data.sample.column(owner)
        return cohorts_from_treatment(on, period, owners, arms.name, owner, time)
    if period.max() > 1 or not on[period == 0].any():
        raise FormulaError(
            f"{data.call} needs unit= for a panel, or group= for repeated cross-sections. "
            f"With neither, {time!r} must have two periods and {arms.name!r} must mark the "
            "treated group in both."
        )
    return np.where(on, 1, NEVER)


def _from_dates(data: Inputs, adoption: Any, periods: pd.Index, owner: str | None) -> np.ndarray:
    if not isinstance(adoption, Expression):
        raise data.not_a_column(adoption)
    sample, name = data.sample, adoption.label
    dates = adoption.values(sample.gather(adoption.variables), sample.n)
    owners = None if owner is None else sample.column(owner)
    position = first_treated(dates, periods, name)
    return cohorts_from_dates(position, len(periods), owners, name, owner)


def unit_codes(
    data: Inputs, unit: str, time: str, periods: pd.Index, period: np.ndarray
) -> np.ndarray:
    values = data.sample.column(unit)
    ids = pd.factorize(values)[0]
    for row in np.flatnonzero(pd.Index(ids * len(periods) + period).duplicated()):
        raise DataError(
            f"{unit} {show(values[row])} appears twice in {time} {show(periods[period[row]])}. A "
            "panel has one row for each unit and period; for repeated cross-sections, pass "
            "group= in place of unit=."
        )
    return ids


def _changing(data: Inputs, ids: np.ndarray, excluded: set[str]) -> list[str]:
    """Name the controls that vary within a unit. Some units tell, so wide data stay in place."""
    rows = np.flatnonzero(ids % (len(ids) // PILOT_ROWS + 1) == 0)
    names = [name for name in data.controls if name not in excluded]
    values = data.sample.subset(rows).gather(names)
    return [name for name in names if columns.varies_in_its_level(values[name], ids[rows]).any()]


def _cohort_sizes(data: Inputs, owner: str | None, cohort: np.ndarray) -> pd.Series:
    """Count the units or groups of each cohort."""
    ids = cohort if owner is None else pd.factorize(data.sample.column(owner))[0]
    return pd.Series(cohort[np.unique(ids, return_index=True)[1]]).value_counts()


def _are_clusters(sizes: pd.Series) -> bool:
    """Groups are clusters if they are enough for two arms, and are not just the cohorts' names."""
    just_cohorts = NEVER in sizes and sizes.max() == 1
    return sizes.sum() >= 2 * MIN_ARM_CLUSTERS and not just_cohorts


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


def _caveats(timing: Timing, skipped: list[str]) -> Iterator[str]:
    if timing.universal:
        yield Joint("Every period is measured against event time -1, which is zero and has no row.")
    unknown = int((timing.cohort == UNKNOWN).sum())
    if unknown:
        yield f"did leaves out {unknown:,} rows that have no untreated period just before adoption."
    if skipped:
        yield f"did has too few rows to compare for {listing(skipped, 3)}."
    if timing.no_base is not None and timing.no_base.any():
        yield f"{timing.no_base.sum():,} rows lack a control, so they serve as no base period."
    if timing.unit is not None and len(timing.unit) < timing.units * len(timing.periods):
        yield "The panel is unbalanced: each change uses the units seen in both periods."


def _check_options(data: Inputs, given: dict[str, Any]) -> None:
    if (given["d"] is None) == (given["adoption"] is None):
        raise FormulaError(
            f"{data.call} needs one of a treatment, as in did(d, ...), and the date of first "
            "treatment, as in did(adoption=first, ...)."
        )
    if given["time"] is None:
        raise FormulaError(f"{data.call} needs time=, the column of periods.")
    if given["unit"] is not None and given["group"] is not None:
        raise FormulaError(f"{data.call} takes unit= for a panel or group= for cross-sections.")
    if given["ref"] is not None and given["d"] is None:
        raise FormulaError(f"In {data.call}, ref= needs a treatment with two levels. Remove it.")
    if given["control"] not in (None, "never", "not_yet"):
        raise FormulaError(f"control={given['control']!r} must be 'never' or 'not_yet'.")
    if given["base"] not in ("varying", "universal"):
        raise FormulaError(f"base={given['base']!r} must be 'varying' or 'universal'.")


@worded(
    "ATT",
    "ATT of {d}",
    "ATT",
    meaning="This is the average effect of {d} on {outcome}, among the treated. It is causal if "
    "untreated trends are parallel{given}, and nobody reacts before adoption.",
)
@filling(fills.fill)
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
    _check_options(data, locals())
    time = data.name(time)
    owner = None if unit is None and group is None else data.name(unit or group)
    periods, period = read_periods(data.sample.column(time), time)
    if len(periods) < 2:
        raise DataError(f"{time!r} has one period. {data.call} needs one before treatment too.")
    ids = None if unit is None else unit_codes(data, data.name(unit), time, periods, period)
    if adoption is None:
        cohort, name = _from_treatment(data, d, ref, period, time, owner), data.name(d)
        excluded = [name]
    else:
        cohort, name = _from_dates(data, adoption, periods, owner), adoption.label
        excluded = list(adoption.variables)
    sizes = _cohort_sizes(data, owner, cohort)
    if control == "never" and NEVER not in sizes:
        raise DataError(
            f"control='never' needs some that are never treated, but by {name!r} every "
            f"{owner or 'row'} is treated at some time. Use control='not_yet'."
        )
    clustered = group is not None and _are_clusters(sizes)
    enough = MIN_ARM if ids is not None else MIN_ARM_CLUSTERS if clustered else 1
    not_yet = int(sizes.get(NEVER, 0)) < enough if control is None else control == "not_yet"
    no_base = data.sample.held.get(fills.NO_BASE)
    timing = Timing(time, periods, period, cohort, ids, not_yet, base == "universal", no_base)
    usable = {cell: timing.has_rows(timing.parts(cell)) for cell in timing.cells()}
    cells = [cell for cell in usable if usable[cell]]
    if not any(cell.event_time >= 0 for cell in cells):
        raise _nothing_to_compare(data, timing, name, adoption is None)
    headings = {heading: None for cell in cells for heading in headings_of(cell, timing)}
    batch, arms = sharing.typical_comparison(timing, cells)
    estimand = Staggered(
        nuisances=nuisances_of(sharing.effect_on_the_treated(timing, f"arm({name})")),
        headings=tuple(sorted(headings, key=lambda h: -np.inf if h.point is None else h.point)),
        design=Design(
            batch=batch,
            columns={f"arm({name})": arms},
            excluded=tuple(filter(None, (*excluded, time, owner))),
            stands_alone=True,
            cluster=None if unit is None else owner,
            default_cluster=owner if clustered else None,
            untreated=period < cohort,
        ),
        wording=WORDING._replace(note=_method_note(timing, sizes)),
        caveats=list(_caveats(timing, [timing.label(c) for c in usable if not usable[c]])),
        treatment=name,
        timing=timing,
        cells=cells,
        changing=[] if ids is None else _changing(data, ids, {*excluded, time}),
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
