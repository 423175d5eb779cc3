"""Each call's effects, with the options that localize them: tilt=, by= and along=."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.exceptions import DataError, FormulaError, RieszError, SizeError, span
from rieszreg.formula.expression import Expression
from rieszreg.functionals.effect import Effect, Row, indicator
from rieszreg.functionals.inputs import Inputs
from rieszreg.inference.windows import FEW_VALUES
from rieszreg.planning.calls import BoundCall
from rieszreg.planning.derived import with_values
from rieszreg.planning.intake import WEIGHT, Intake

MAX_GROUPS = 200
MAX_POINTS = 1_000
_VARIABLE_OPTIONS: tuple[str, ...] = ("tilt", "by", "along")


@dataclass(frozen=True)
class Groups:
    name: str
    shown: str  # the name as it stands in a label
    levels: pd.Index
    codes: np.ndarray
    boolean: bool = False

    @property
    def labels(self) -> list[str]:
        return [f"{self.shown}={show(bool(x) if self.boolean else x)}" for x in self.levels]


@dataclass(frozen=True)
class Estimand:
    """One call. An option's values are the sample's column under the expression's label.

    Where the functional leaves a variable alone, localizing by it multiplies the scores, and the
    option stays here. Where it does not, the option has become part of the effects, each of
    which then learns a representer of its own.
    """

    label: str
    effects: list[Effect]
    given: dict[str, Expression]  # every option that is a variable, as written
    tilt: Expression | None = None
    by: Groups | None = None
    along: Expression | None = None
    at: np.ndarray | None = None
    bandwidth: float | None = None

    def moves(self, variable: Expression | None) -> bool:
        moved = {name for effect in self.effects for name in effect.moves}
        return variable is not None and not moved.isdisjoint(variable.variables)

    @property
    def traces_representer(self) -> bool:
        return self.moves(self.along) and self.effects[0].profile is None


def check_bandwidth(bandwidth: Any) -> float | None:
    if bandwidth is not None and not (
        isinstance(bandwidth, Real) and 0 < float(bandwidth) < np.inf
    ):
        raise RieszError(f"bandwidth={bandwidth!r} must be a positive number, in the units of v.")
    return None if bandwidth is None else float(bandwidth)


def _points(at: Any, label: str) -> np.ndarray:
    try:
        points = np.ravel(at)
        points = points.astype("datetime64[ns]") if points.dtype.kind in "UO" else points
        points = pd.unique(columns.numbers(points))
    except (TypeError, ValueError):
        points = np.empty(0)
    if not 0 < len(points) <= MAX_POINTS or not np.isfinite(points).all():
        raise FormulaError(
            f"at= in {label} must list 1 to {MAX_POINTS:,} numbers, as in at=[0, 1]."
        )
    return points


def _groups(expression: Expression, sample: Sample) -> Groups:
    name = expression.label
    values = sample.column(name)
    levels = columns.levels(values)
    columns.check_distinct_labels(levels, repr(name))
    if len(levels) > min(MAX_GROUPS, sample.n / 5):
        raise SizeError(
            f"by={name} makes {len(levels):,} groups, past the limit of {MAX_GROUPS} or of one for "
            f"five rows. Use by=qcut({name}, 5) for quintiles, or along={name} for a curve."
        )
    codes = columns.codes(values, levels)
    return Groups(name, expression.bracketed, levels, codes, values.dtype == bool)


def _for_each_group(effects: list[Effect], groups: Groups, as_points: bool) -> list[Effect]:
    def within(effect: Effect, level: Any, label: str) -> Effect:
        rows = tuple(
            row._replace(group=label, point=float(level) if as_points else row.point)
            for row in effect.rows
        )
        weighted = effect.weighted(indicator(groups.name, level), groups.name)
        return replace(weighted, rows=rows, axis=groups.name if as_points else effect.axis)

    pairs = list(zip(groups.levels, groups.labels, strict=True))
    return [within(effect, level, label) for effect in effects for level, label in pairs]


def _with_tilt(estimand: Estimand, sample: Sample) -> Estimand:
    tilt = estimand.given["tilt"]
    name = tilt.label
    values = columns.numbers(sample.column(name), f"tilt={name}")
    if values.min() < 0 or not values.any():
        raise DataError(
            f"tilt={name} runs from {span(values.min(), values.max())}, but a weight "
            "must be positive or zero, and not zero everywhere. For a slope, use .project()."
        )
    if not (estimand.moves(tilt) or estimand.effects[0].samples):
        return replace(estimand, tilt=tilt)
    effects = [e.weighted(lambda rows: columns.numbers(rows[name]), name) for e in estimand.effects]
    return replace(estimand, effects=effects)


def _with_groups(estimand: Estimand, sample: Sample) -> Estimand:
    by = estimand.given["by"]
    groups = _groups(by, sample)
    if not (estimand.moves(by) or estimand.effects[0].samples):
        return replace(estimand, by=groups)
    return replace(estimand, effects=_for_each_group(estimand.effects, groups, as_points=False))


def _with_curve(estimand: Estimand, sample: Sample) -> Estimand:
    along, first = estimand.given["along"], estimand.effects[0]
    if first.samples:
        raise FormulaError(
            f"along= has no meaning for {estimand.label}, whose samples hold different values of "
            f"{along.label}. Compare them within groups, with by=."
        )
    values = sample.column(along.label)
    if columns.is_labels(values) and values.categories.dtype.kind not in "iuf":
        columns.check_not_numbers_as_text(columns.levels(values), repr(along.label))
        raise DataError(f"along={along.label} holds labels, not numbers. Use by={along.label}.")
    moved = estimand.moves(along) and first.profile is None
    if moved and len(pd.unique(values)) <= FEW_VALUES:
        groups = _groups(along, sample)
        if estimand.at is not None:
            if len(absent := np.setdiff1d(estimand.at, groups.levels)):
                raise DataError(f"{along.label} never takes the value {show(absent[0])} of at=.")
            groups = replace(groups, levels=pd.Index(estimand.at))
        return replace(estimand, effects=_for_each_group(estimand.effects, groups, as_points=True))
    if moved and (first.per or first.weight):
        raise FormulaError(
            f"{estimand.label} moves {along.label}, so it cannot also be weighted or grouped by "
            "it. Use along= alone."
        )
    return replace(estimand, along=along)


def _variables(call: BoundCall, inputs: Inputs, effects: list[Effect]) -> dict[str, Expression]:
    given = {key: call.options[key] for key in _VARIABLE_OPTIONS if key in call.options}
    for key, value in given.items():
        if not isinstance(value, Expression):
            inputs.name(value)
        if absorbed := set(value.variables) & set(effects[0].absorbs):
            raise FormulaError(
                f"{key}={value.label} has no meaning for {call.label}, which cannot hold "
                f"{absorbed.pop()!r} fixed. Use a variable that is set before treatment."
            )
    if (profile := effects[0].profile) is not None:
        for key, value in given.items():
            if key == "along" or profile.column in value.variables:
                raise FormulaError(
                    f"{key}={value.label} has no meaning for {call.label}, which is a curve in "
                    f"{profile.column} already. Use by= or tilt= with another variable, or at=."
                )
        given["along"] = Expression.column(profile.column)
    return given


def _at_levels(effects: list[Effect], at: np.ndarray, label: str) -> list[Effect]:
    """Keep the rows at chosen points, of a functional whose rows lie on an axis already."""
    points = {row.point for effect in effects for row in effect.rows}
    if absent := [point for point in at if point not in points]:
        raise DataError(f"{label} has no estimate at {effects[0].axis} = {show(absent[0])}.")
    chosen = [replace(e, rows=tuple(row for row in e.rows if row.point in at)) for e in effects]
    return [effect for effect in chosen if effect.rows]


def build_estimand(call: BoundCall, intake: Intake, rough: bool) -> tuple[Estimand, Intake]:
    """The call's estimand, and the intake with any columns that its options derive."""
    sample = intake.sample
    weights = None if intake.weights is None else sample.column(WEIGHT)
    inputs = Inputs(sample, intake.scope, weights, call.label, rough)
    effects = call.entry.build(inputs, *call.arguments, **call.keywords)
    if set(intake.outcome.variables) <= set(effects[0].moves):
        raise FormulaError(
            f"{call.label} changes the outcome {intake.outcome.label}, which is no argument of the "
            "regression. Change a treatment or a control."
        )
    given = _variables(call, inputs, effects)
    sample = with_values(sample, given.values())
    at = _points(call.options["at"], call.label) if "at" in call.options else None
    bandwidth = check_bandwidth(call.options.get("bandwidth"))
    if "along" not in given:
        if at is not None and effects[0].axis:
            effects = _at_levels(effects, at, call.label)
        elif at is not None or bandwidth is not None:
            raise FormulaError(f"at= and bandwidth= in {call.label} need a curve. Add along=v.")
    elif effects[0].axis:
        effects = [replace(e, rows=tuple(r for r in e.rows if r == Row())) for e in effects]
        effects = [effect for effect in effects if effect.rows]
        if not effects:
            raise FormulaError(f"{call.label} is a curve already, so along= has no meaning.")
    estimand = Estimand(call.label, effects, given, at=at, bandwidth=bandwidth)
    for key, step in (("tilt", _with_tilt), ("by", _with_groups), ("along", _with_curve)):
        if key in given:
            estimand = step(estimand, sample)
    return estimand, replace(intake, sample=sample)
