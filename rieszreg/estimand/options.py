"""Applying a call's tilt=, by=, along=, at= and bandwidth= to its estimands."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.estimand.arm_effects import sets_arms
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import filled
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.localization import Groups, Localization
from rieszreg.estimand.queries import (
    changes,
    is_smoothed_along_its_axis,
    takes_fixed_effects,
    weighted,
    with_design,
)
from rieszreg.exceptions import DataError, FormulaError, span
from rieszreg.formula.expression import Expression
from rieszreg.inference.windows import check_bandwidth
from rieszreg.limits import FEW_VALUES, MAX_COUNT

VARIABLE_OPTIONS = ("tilt", "by", "along")
_IS_A_CURVE = (
    "{option}={variable} has no meaning for {call}, which is a curve in {axis} already. Use by= or "
    "tilt= with a control, or choose its points with at=."
)


def _accepted(estimand: Estimand, given: dict[str, Expression]) -> dict[str, Expression]:
    """Refuse a tilt=, by= or along= that has no meaning, and return those that apply."""
    design, call = estimand.design, estimand.call
    later = [
        name for stage in estimand.nuisances.stages for t in stage.terms for name in t.variables
    ]
    for key, value in given.items():
        is_moved = not set(estimand.nuisances.moves).isdisjoint(value.variables)
        reason, axis = estimand.wording.no_curve, design.own_axis
        if (key == "along" and (reason or axis)) or (axis and is_moved):
            fields = {"call": call, "option": key, "variable": value.label}
            raise FormulaError(filled(reason or _IS_A_CURVE, **fields, axis=axis))
        # Each stage would need a representer of its own for the variable that it moves.
        moved = estimand.nuisances.moves if estimand.nuisances.is_staged else []
        clash = set(value.variables).intersection([*design.excluded, *later, *moved])
        if clash:
            raise FormulaError(
                f"{key}={value.label} has no meaning for {call}, which cannot hold "
                f"{min(clash)!r} fixed. Use a variable that is set before treatment."
            )
    if is_smoothed_along_its_axis(estimand):
        return given | {"along": Expression.column(design.own_axis)}
    return given


def _points(at: Any, call: str) -> np.ndarray:
    try:
        points = np.ravel(at)
        points = points.astype("datetime64[ns]") if points.dtype.kind in "UO" else points
        points = pd.unique(columns.numbers(points))
    except (TypeError, ValueError):
        points = np.empty(0)
    if not 0 < len(points) <= MAX_COUNT or not np.isfinite(points).all():
        raise FormulaError(f"at= in {call} must list 1 to {MAX_COUNT:,} numbers, as in at=[0, 1].")
    return points


def _keeping(estimands: list[Estimand], wanted: Callable[[Heading], bool]) -> list[Estimand]:
    narrowed = [replace(e, headings=tuple(filter(wanted, e.headings))) for e in estimands]
    return [estimand for estimand in narrowed if estimand.headings]


def _choose_headings(estimands: list[Estimand], local: Localization) -> list[Estimand]:
    """Where headings lie on an axis already, at= drops the other points, and along= drops all."""
    call, at = estimands[0].call, local.at
    points = {h.point: h.axis for e in estimands for h in e.headings if h.point is not None}
    unread = {"at", "bandwidth"}.difference(estimands[0].design.own_options)
    if "along" in local.given:
        estimands = _keeping(estimands, lambda h: h.point is None and h.subtable is None)
        if not estimands:
            raise FormulaError(f"{call} is a curve already, so along= has no meaning.")
    elif at is not None and points:
        absent, axis = np.setdiff1d(at, list(points)), min(points.values())
        if len(absent):
            raise DataError(f"{call} has no estimate at {axis} = {show(absent[0])}.")
        estimands = _keeping(estimands, lambda h: h.point is None or h.point in at)
    elif any(getattr(local, name) is not None for name in unread):
        raise FormulaError(f"at= and bandwidth= in {call} need a curve. Add along=v.")
    return estimands


def _for_each_group(
    estimands: list[Estimand], groups: Groups, as_points: bool, moved: bool = True
) -> list[Estimand]:
    """Give each group an estimand of its own, and so a representer of its own."""
    within = []
    for estimand in estimands:
        for level, label in zip(groups.levels, groups.labels, strict=True):
            headings = [heading._replace(group=label) for heading in estimand.headings]
            if as_points:
                headings = [h._replace(point=float(level), axis=groups.name) for h in headings]
            own = weighted(estimand, indicator(groups.name, level), groups.name)
            if not as_points:
                spans = not (moved or estimand.nuisances.functionals[0].weight)
                own = with_design(own, own_group=label, spans_arms=spans)
            within.append(replace(own, headings=tuple(headings)))
    return within


def _tilt_values(name: str, sample: Sample) -> np.ndarray:
    values = columns.numbers(sample.column(name), f"tilt={name}")
    if values.min() < 0 or not values.any():
        raise DataError(
            f"tilt={name} runs from {span(values.min(), values.max())}, but a weight "
            "must be positive or zero, and not zero everywhere. For a slope, use .project()."
        )
    return values


def _few_moved_values(
    first: Estimand, along: Expression, at: np.ndarray | None, sample: Sample
) -> Groups | None:
    """Give the values of a curve's variable as groups, if they are few and are moved."""
    values = sample.column(along.label)
    if columns.is_labels(values) and values.categories.dtype.kind not in "iuf":
        columns.check_not_numbers_as_text(columns.levels(values), repr(along.label))
        raise DataError(f"along={along.label} holds labels, not numbers. Use by={along.label}.")
    if not changes(first, along):
        return None
    if len(pd.unique(values)) <= FEW_VALUES:
        absent = np.empty(0) if at is None else np.setdiff1d(at, columns.levels(values))
        if len(absent):
            raise DataError(f"{along.label} never takes the value {show(absent[0])} of at=.")
        return Groups.of(along, sample, None if at is None else pd.Index(at))
    if len(first.nuisances.every) > 2 or any(
        functional.weight for functional in first.nuisances.functionals
    ):
        raise FormulaError(
            f"{first.call} moves {along.label}, so it cannot also be a ratio, or be weighted or "
            "grouped by it. Use along= alone."
        )
    return None


def _sets_arms(estimand: Estimand, sample: Sample) -> bool:
    functionals = estimand.nuisances.functionals
    is_single = len(functionals) == 1 or estimand.design.scale is not None
    is_usual = is_single and "representer" in estimand.nuisances
    return is_usual and takes_fixed_effects(estimand) and sets_arms(functionals[0], sample)


def localize(estimands: list[Estimand], options: Mapping[str, Any], data: Inputs) -> list[Estimand]:
    """Give a call's estimands their label and options. A variable's values are a column."""
    sample = data.sample
    by_level = data.absorbs and all(_sets_arms(estimand, sample) for estimand in estimands)
    estimands = [replace(e, call=data.call) for e in estimands]
    first = estimands[0]
    given = {key: options[key] for key in VARIABLE_OPTIONS if key in options}
    for value in given.values():
        if not isinstance(value, Expression):
            raise data.not_a_column(value)
    given = _accepted(first, given)
    at = _points(options["at"], data.call) if "at" in options else None
    local = Localization(
        given, at=at, bandwidth=check_bandwidth(options.get("bandwidth")), by_level=by_level
    )
    estimands = _choose_headings(estimands, local)
    if "tilt" in given:
        name = given["tilt"].label
        tilt = _tilt_values(name, sample)
        if by_level or changes(first, given["tilt"]):
            estimands = [
                weighted(e, lambda rows: columns.numbers(rows[name]), name) for e in estimands
            ]
        else:
            local = replace(local, tilt=tilt)
    if "by" in given:
        groups = Groups.of(given["by"], sample)
        # A group borrows its levels' effects from the others' rows, so it needs weights of its own.
        if by_level or changes(first, given["by"]):
            moved = changes(first, given["by"])
            estimands = _for_each_group(estimands, groups, as_points=False, moved=moved)
            local = local if moved else replace(local, apart=groups)
        else:
            local = replace(local, by=groups)
    if "along" in given:
        points = _few_moved_values(estimands[0], given["along"], at, sample)
        if points is None:
            local = replace(local, along=given["along"])
        else:
            estimands = _for_each_group(estimands, points, as_points=True)
    return [replace(estimand, localization=local) for estimand in estimands]
