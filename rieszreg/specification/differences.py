"""The controls of a comparison of two groups, or of two periods, whose effects are absorbed."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import BEND, Terms
from rieszreg.learners.folds import combine
from rieszreg.limits import FEW_VALUES, MIN_DEFAULT_CLUSTERS
from rieszreg.specification.specification import Specification

_MOST_CONTROLS = 50  # to multiply, and a fifth as many to bend as well


def _fix(treatment: Values, *factors: np.ndarray) -> bool:
    return not columns.varies_in_its_level(treatment, combine(factors, len(treatment))).any()


def _sides(specification: Specification, treatment: Values) -> list[str]:
    """Name the factors of few levels in each pair that fixes the treatment, if one has two."""
    effects = specification.fixed_effects
    counts = {name: codes.max() + 1 for name, codes in effects.items()}
    pairs = [pair for pair in combinations(effects, 2) if 2 in map(counts.get, pair)]
    fixing = [pair for pair in pairs if _fix(treatment, *(effects[name] for name in pair))]
    return [n for pair in fixing for n in pair if counts[n] < MIN_DEFAULT_CLUSTERS and "^" not in n]


def with_own_slopes(specification: Specification, given: Terms) -> Specification:
    """Give the controls a slope in each group and in each period, so that trends may differ with
    them. The search cannot do so: shown both factors, it would rebuild the treatment.

    `given` holds the controls as they were before any was absorbed.
    """
    formula, sample = specification.formula, specification.sample
    lone = [term[0] for term in given if len(term) == 1 and term[0] in formula.expressions]
    if specification.options.dictionary != "auto" or not 0 < len(lone) <= _MOST_CONTROLS:
        return specification
    if not any(codes.max() == 1 for codes in specification.fixed_effects.values()):
        return specification
    treatments = specification.treatments()
    terms, expressions = dict(formula.controls.terms), dict(formula.expressions)
    for treatment in filter(columns.is_binary, treatments.values()):
        sides = _sides(specification, treatment)
        for side in filter(formula.scope.columns.__contains__, sides):
            factor = Expression(f"C({Expression.column(side).text})", formula.scope)
            expressions[factor.text] = factor
            for text in lone:
                reads = expressions[text].variables
                if not {*treatments, *sides}.isdisjoint(reads):
                    continue
                codes = [pd.factorize(values)[0] for values in sample.gather(reads).values()]
                cell = combine(codes, sample.n)
                if cell.max() >= FEW_VALUES:
                    if any(name in specification.absorbed for name in reads):
                        continue
                    if 5 * len(lone) <= _MOST_CONTROLS and expressions[text].plain:
                        terms.setdefault(tuple(sorted([factor.text, BEND + text])), False)
                elif _fix(treatment, cell, specification.fixed_effects[side]):
                    continue  # it restates the other factor
                terms.setdefault(tuple(sorted([factor.text, text])), False)
    added = expressions.keys() - formula.expressions.keys()
    controls = replace(formula.controls, terms=terms, named=formula.controls.named | added)
    formula = replace(formula, controls=controls, expressions=expressions)
    return replace(specification, formula=formula)
