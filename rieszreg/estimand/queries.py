"""What follows from an estimand's fields, and the copies of it that the pipeline makes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import REFERENCE
from rieszreg.formula.expression import Expression
from rieszreg.learners.nuisances import PerRow, Regression, Representer
from rieszreg.solvers.glm import Link

Kind = TypeVar("Kind", bound=Estimand)


def is_average(estimand: Estimand) -> bool:
    """Tell whether its rows are means of a score, not points of a curve or a limit."""
    return not (estimand.localization.along or estimand.design.own_options)


def has_own_bandwidth(estimand: Estimand) -> bool:
    return "bandwidth" in estimand.design.own_options


def is_smoothed_along_its_axis(estimand: Estimand) -> bool:
    """Tell whether its own axis is a column, which then stands for along=."""
    return bool(estimand.design.own_axis) and not estimand.design.own_options


def needs_controls(estimand: Estimand) -> bool:
    """Tell whether θ is identified through the controls. If not, they only add precision."""
    design, every = estimand.design, estimand.nuisances.every
    return bool(design.partialled or design.batch) or any(isinstance(n, Representer) for n in every)


def link_of(estimand: Estimand) -> Link | None:
    """Give any link on whose scale the outcome's mean is linear in a partialled treatment."""
    regression = estimand.nuisances["regression"] if estimand.design.partialled else None
    return regression.link if isinstance(regression, Regression) else None


def treatments(estimand: Estimand) -> list[str]:
    """Give the columns that the formula's other calls hold fixed."""
    design = estimand.design
    if design.stands_alone:
        return []
    return [design.partialled] if design.partialled else estimand.nuisances.moves


def takes_fixed_effects(estimand: Estimand) -> bool:
    """Tell whether m looks only at the fit's own rows, whose fixed effects are known."""
    design, nuisances = estimand.design, estimand.nuisances
    is_nested = any(each.derived for each in nuisances.every)
    is_staged = is_nested if estimand.outcome.seen else nuisances.is_staged
    if design.batch or design.other_frames or is_staged:
        return False
    return design.absorbs_controls


def changes(estimand: Estimand, variable: Expression) -> bool:
    """Tell whether localizing by a variable needs representers of its own."""
    is_moved = not set(estimand.nuisances.moves).isdisjoint(variable.variables)
    return bool(estimand.design.other_frames) or (is_moved and not estimand.design.own_axis)


def with_design(estimand: Kind, **fields: Any) -> Kind:
    return replace(estimand, design=replace(estimand.design, **fields))


def with_wording(estimand: Kind, **fields: str) -> Kind:
    return replace(estimand, wording=estimand.wording._replace(**fields))


def weighted(estimand: Kind, extra: PerRow, column: str) -> Kind:
    """Multiply its functionals by a weight that reads one column."""
    return replace(estimand, nuisances=estimand.nuisances.weighted(extra, column))


def unstratified(estimand: Kind) -> Kind:
    """Give the estimand for a regression whose arms share their fixed effects."""
    functional = estimand.design.unstratified
    if functional is None:
        return estimand
    given = estimand.nuisances["representer"].given
    nuisances = estimand.nuisances | {"representer": Representer(functional, given)}
    if isinstance(reference := nuisances.get(REFERENCE), Representer):
        nuisances |= {
            REFERENCE: Representer(replace(functional, form=reference.functional.form), given)
        }
    return with_design(replace(estimand, nuisances=nuisances), arm_effects=None, unstratified=None)


def smoothed(estimand: Kind, bandwidth: float | None, smoothness: float | None) -> Kind:
    """Give the estimand to report with another bandwidth, or under a bound on the curvature."""
    local = estimand.localization
    if bandwidth is None and smoothness is None:
        return estimand
    own = replace(local, bandwidth=bandwidth or local.bandwidth, smoothness=smoothness)
    return replace(estimand, localization=own)
