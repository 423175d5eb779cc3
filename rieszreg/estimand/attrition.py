"""Turning an estimand into one for all rows, where only some have the outcome.

If being seen is as good as random given everything else, the outcome's regression can be learned on
the rows that are seen. Its representer then weights those to stand for all.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from rieszreg.data.columns import Rows
from rieszreg.estimand.contract import Estimand, on_seen
from rieszreg.estimand.queries import with_wording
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


def for_everyone(estimand: Estimand) -> Estimand:
    """Learn from the rows that `outcome.seen` marks, and average over all.

    A regression that leaves out a treatment or a mediator, on which being seen may depend, takes as
    its target the regression that holds them all.
    """
    design, graph, (column, _, seen) = estimand.design, estimand.nuisances, estimand.outcome
    if not seen:
        return estimand
    of_outcome = [n for n in graph.every if isinstance(n, Regression) and n.target == column]
    left_out = tuple(map(Expression.column, design.excluded))
    terms = tuple(dict.fromkeys(t for each in of_outcome for t in (*each.given.terms, *left_out)))
    full = Given(terms)
    short = [each for each in of_outcome if each.given != full]
    if (
        any([design.batch, design.is_local, design.own_axis, design.instruments, design.link])
        or not of_outcome
        or any(each.given.rows for each in graph.every)
        or any(each.link or design.scale for each in short)
    ):
        raise FormulaError(
            f"missing='weight' does not cover {estimand.call} here: it takes no quantile, link, "
            "censored time, cut-off or periods, and no instrument but that of late() without "
            "scale=. Pass missing='drop', which estimates for the rows that have the outcome."
        )
    if design.scale and "reference" not in graph:  # the outcome's own mean must be imputed too
        graph |= {"reference": Representer(replace(graph.functionals[0], form=AS_OBSERVED.form))}
    given = Given(terms, seen)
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
