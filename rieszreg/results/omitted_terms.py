"""Which of the dictionary's terms part least squares from the debiased estimate.

As in Gelbach's decomposition, a column's part is its imbalance under the least-squares weights,
times its coefficient in the fuller regression.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.passes import other_totals
from rieszreg.crossfit.study import Blocks
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.estimand.textbook import TextbookEstimates
from rieszreg.inference.scores import averaged
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.nuisances import Functional, Representer

_MOST_VARIABLES = 4
_TAIL = re.compile("^(lower |upper )?tail of ")


def parts_of_gap(textbook: TextbookEstimates, group: int, effects: np.ndarray) -> dict[str, float]:
    """Give what leaving out each term adds to a group's estimate, under the term's plain name.

    `effects` is the debiased estimate in each row's group. Without coefficients, there are none.
    """
    coefficients = [t for t in map(_coefficients, textbook.regressions) if t is not None]
    if not coefficients:
        return {}
    # With an excluded treatment, what matters is the outcome less θ times that treatment.
    multiples = [np.ones(len(effects)), -effects][: len(coefficients)]
    parts = np.sum(_imbalances(textbook, group, np.array(multiples)) * coefficients, axis=0)
    dictionary = textbook.regressions[0].study.dictionary
    moving, static = _terms_by_column(dictionary.moving), _terms_by_column(dictionary.static)
    moves = textbook.representers[group].functional.moves
    named: dict[str, float] = defaultdict(float)
    for (a, j), part in zip(dictionary.pairs[parts != 0], parts[parts != 0], strict=True):
        if a or j:
            named[plain_name(moving[a], static[j], moves)] += float(part)
    return dict(named)


def _coefficients(regression: CrossFit) -> np.ndarray | None:
    linear = [each for each in regression.functions if isinstance(each, LinearFunction)]
    return np.mean([each.coefficients.mean(axis=0) for each in linear], axis=0) if linear else None


def _imbalances(textbook: TextbookEstimates, group: int, multiples: np.ndarray) -> np.ndarray:
    """Give Σ w·multiple·(α·b − m(W, b)) in the estimate's units, over (multiples, dictionary)."""
    pairs = zip(textbook.inverse[group], textbook.representers, strict=True)
    mixed = [(share, each) for share, each in pairs if share]
    dictionary = textbook.regressions[0].study.dictionary
    study = replace(textbook.representers[0].study, dictionary=dictionary)
    alpha = np.sum([share * averaged(each.values) for share, each in mixed], axis=0)
    functionals = [(share, each.functional) for share, each in mixed]
    passed = np.column_stack([alpha, (multiples * study.weights).T])
    totals = np.sum(list(study.map(partial(_totals, functionals), passed)), axis=0)
    for share, functional in functionals:
        own = study.weight_of(functional)
        masses = multiples @ (study.weights if own is None else study.weights * own)
        totals -= share * masses[:, None, None] * other_totals(study, functional)
    return dictionary.select(totals)


def _totals(functionals: list[tuple[float, Functional]], blocks: Blocks) -> np.ndarray:
    """Sum over (multiples, moving, static), where a row passes its α and then its multiples."""
    total = np.zeros(())
    for block, passed in blocks:
        alpha, *multiples = passed.T
        left = block.moving * alpha
        for share, functional in functionals:
            left -= share * block.drive(Representer(functional))
        sums = [np.hstack([left * each @ part.T for part in block.parts]) for each in multiples]
        total = total + sums
    return total


def _terms_by_column(basis: Basis) -> list[Term]:
    terms = [Term()] * basis.width
    for term in reversed(basis.terms):  # a column that is repeated belongs to its first term
        for position in basis.positions(term):
            terms[position] = term
    return terms


def plain_name(moving: Term, static: Term, moves: Collection[str]) -> str:
    """Name the product of two terms by its variables, so that like terms share a name."""
    variables = {_TAIL.sub("", name) for name in moving.roots | static.roots}
    modifiers = variables.difference(moves)
    if modifiers and not moving.variables.isdisjoint(moves):
        return f"the effect varying with {_joined(modifiers)}"
    if len(variables) > 1:
        return f"{_joined(variables)} acting together"
    return f"the {'tail of' if _TAIL.match(static.label) else 'bend in'} {_joined(variables)}"


def _joined(variables: Iterable[str]) -> str:
    names = sorted(variables)
    if len(names) > _MOST_VARIABLES:
        names[_MOST_VARIABLES - 1 :] = [f"{len(names) - _MOST_VARIABLES + 1} others"]
    return " × ".join(names)
