"""Turning an estimand into one for all rows, where only some have the outcome.

If being seen is as good as random given everything else, the outcome's regression can be learned on
the rows that are seen. Its representer then weights those to stand for all.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, on_seen
from rieszreg.estimand.design import REFERENCE
from rieszreg.estimand.queries import is_average, link_of, with_wording
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.learners.nuisances import (
    AS_OBSERVED,
    Derived,
    Functional,
    Given,
    Nuisance,
    Regression,
    Representer,
)

_NO_BOUNDS = (
    "{call} also assumes that outcomes are missing at random, which these bounds leave out. Use "
    "attrition_bounds(), or fit with missing='drop'."
)
_IN_C = "missing='weight' needs the factor among the controls, in C()."


def _whole_weight(functional: Functional, rows: Rows, alpha: np.ndarray) -> np.ndarray:
    return alpha if functional.direct is None else alpha + functional.direct(rows)


def _regressions(estimand: Estimand) -> list[Regression]:
    every, column = estimand.nuisances.every, estimand.outcome.column
    return [each for each in every if isinstance(each, Regression) and each.target == column]


def _conditioning(estimand: Estimand) -> tuple[Given, list[Regression]]:
    """Give all that being seen may depend on, and the outcome's regressions that hold less."""
    own, left_out = _regressions(estimand), tuple(map(Expression.column, estimand.design.excluded))
    full = Given(tuple(dict.fromkeys(t for each in own for t in (*each.given.terms, *left_out))))
    return full, [each for each in own if each.given != full]


def can_be_weighted(estimand: Estimand, absorbs: bool = False) -> bool:
    """Beside fixed effects, no regression may rest on another."""
    design = estimand.design
    if absorbs and (_conditioning(estimand)[1] or estimand.nuisances.is_staged):
        return False
    return bool(_regressions(estimand)) and not (
        any([design.batch, design.own_options, design.instruments, link_of(estimand)])
        or any(each.given.rows for each in estimand.nuisances.every)
        or any(each.link or design.scale for each in _conditioning(estimand)[1])
    )


def can_be_bounded(estimand: Estimand, sample: Sample) -> bool:
    """Lee's bounds are on a difference between two arms' means."""
    if len(estimand.nuisances.every) != 2 or not is_average(estimand):
        return False
    if estimand.design.other_frames or estimand.headings[0].point is not None:
        return False
    (functional,) = estimand.nuisances.functionals
    pieces = functional.form(sample.gather(functional.columns))
    is_set = all(p.changes and all(map(np.isscalar, p.changes.values())) for p in pieces)
    return is_set and [p.coefficient for p in pieces if np.isscalar(p.coefficient)] == [1, -1]


def for_everyone(estimand: Estimand) -> Estimand:
    """Learn from the rows that `outcome.seen` marks, and average over all.

    A regression that leaves out a treatment or a mediator, on which being seen may depend, takes as
    its target the regression that holds them all.
    """
    design, graph, (column, _, seen) = estimand.design, estimand.nuisances, estimand.outcome
    if not seen:
        return estimand
    if not can_be_weighted(estimand):
        raise FormulaError(
            f"missing='weight' does not cover {estimand.call} here: it takes no quantile, link, "
            "censored time, cut-off or periods, and no instrument but that of late() without "
            "scale=. Pass missing='drop', which estimates for the rows that have the outcome."
        )
    full, short = _conditioning(estimand)
    if design.scale and REFERENCE not in graph:  # the outcome's own mean must be imputed too
        graph |= {REFERENCE: Representer(replace(graph.functionals[0], form=AS_OBSERVED.form))}
    given = Given(full.terms, seen)
    inner = Regression(column, given)

    def change(each: Nuisance) -> Nuisance:
        if each in short:
            return replace(each, target=Derived.of(inner))
        return replace(each, given=given) if each.given == full else each

    graph, added = graph.mapped(change), dict[str, Nuisance]()
    # Listing them as moved gives them the dictionary of treatments, with their products.
    observed = replace(AS_OBSERVED, moves=design.excluded, reads=tuple(design.columns))
    for name, each in estimand.nuisances.items():
        if each in short:
            added[on_seen(name)] = inner
        elif isinstance(each, Representer) and any(each.given == own.given for own in short):
            weight = partial(_whole_weight, each.functional)
            before = Derived(((graph[name], AS_OBSERVED),), weight, tuple(each.functional.columns))
            added[on_seen(name)] = Representer(observed, given, before)
    return with_wording(
        replace(estimand, nuisances=graph | added, design=replace(design, own_slopes=True)),
        no_bounds=_NO_BOUNDS,
        without_fixed_effects=_IN_C if short else estimand.wording.without_fixed_effects,
    )
