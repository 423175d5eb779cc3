"""Which factors a fit absorbs, and what that does to its controls and its rows."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Values
from rieszreg.estimand.arm_effects import sets_arms
from rieszreg.estimand.checks import ignores_a_constant
from rieszreg.estimand.queries import link_of, takes_fixed_effects
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import BEND, Terms
from rieszreg.learners.folds import combine
from rieszreg.learners.selectors import Selector
from rieszreg.limits import FEW_VALUES, MAX_FACTORED, MIN_DEFAULT_CLUSTERS, PROBE_ROWS, SMALL_LEVEL
from rieszreg.plan import Choice
from rieszreg.specification.dropping import without_separated, without_singletons
from rieszreg.specification.formula import NAMED_LIKE_ID
from rieszreg.specification.levels import Parts, is_fixed_by, level_of, with_crossed
from rieszreg.specification.specification import Specification
from rieszreg.specification.units import repeats_evenly, with_units

_MANY_CELLS = 100  # crossed factors with fewer keep their dummies
_MANY_LEVELS = 200  # beside fixed effects, dummies cost the cube of their number
_SMALL_SHARE = 0.2  # of the rows; with fewer in small levels, the dummies serve
_IDENTIFYING = 0.6  # levels for each row; a panel of two periods has half as many
_MOST_MARKERS = 4  # every pair is tried, and a rare arm has one value of many rare dummies
_MOST_CONTROLS = 50  # to give slopes of their own, and a fifth as many to bend as well
_AS_FACTOR = re.compile(r"(?:C|factor)\((\w+)(?:,(?!.*levels *=).*)?\)")

Term = tuple[str, ...]
Factors = dict[Term, Parts]  # terms among the controls, each with its columns


def absorbing(specification: Specification) -> Specification:
    """Settle the fixed effects: those of the formula's third part, and those among its controls."""
    _check_ids_are_not_numbers(specification)
    if specification.absorbed:
        _check_trends_are_of_factors(specification)
        _check_effects_cancel(specification)
    given = specification.formula.controls.terms
    specification, listed, has_small_levels = _absorbing_controls(specification)
    links = {link_of(estimand) for estimand in specification.estimands}
    if any(links):
        lone = [parts[0] for parts in _factor_terms(specification).values() if len(parts) == 1]
        specification = without_separated(specification, links, lone)
    if not specification.absorbed:
        return specification
    specification = _with_own_slopes(without_singletons(specification), given)
    return with_units(specification, listed, has_small_levels)


def _check_ids_are_not_numbers(specification: Specification) -> None:
    formula, sample = specification.formula, specification.sample
    for name in formula.plain_controls.values():
        is_cluster = name in specification.clusters
        # `.` has its own advice on identifiers, and to name one beside it is to keep it.
        is_suspect = not formula.controls.has_dot and NAMED_LIKE_ID.fullmatch(name)
        if name in specification.absorbed or not (is_cluster or is_suspect):
            continue
        if columns.is_labels(sample.column(name)):
            continue
        # Units whose digits are kept as text are absorbed instead.
        if is_cluster or (name not in sample.source.text and _names_units(specification, name)):
            role = "names the clusters" if is_cluster else "numbers a panel's units"
            raise FormulaError(
                f"{name!r} {role}, but among the controls it would be read as an "
                f"amount. For an effect of each {name}, write C({name}), or move it to a third "
                f"part, as in 'y ~ plr(d) | x | {name}'. For a trend in it, write I({name})."
            )


def _check_trends_are_of_factors(specification: Specification) -> None:
    """Refuse state:year for two absorbed columns of numbers, which would multiply their codes."""
    formula, effects = specification.formula, specification.fixed_effects
    for term in formula.controls.terms:
        names = [name for name in map(formula.column_of, term) if name in effects]
        if len(term) != 2 or len(names) != 2:
            continue
        if not any(map(columns.is_labels, specification.sample.gather(names).values())):
            time, unit = sorted(names, key=lambda name: effects[name].max())
            raise FormulaError(
                f"{unit!r} and {time!r} are fixed effects, but {unit}:{time} would multiply their "
                f"codes. For a trend in each {unit}, write C({unit}):{time}. For an effect of each "
                f"pair, write {unit}^{time} in the third part, and for the product, "
                f"I({unit} * {time})."
            )


def _check_effects_cancel(specification: Specification) -> None:
    """Refuse a formula's third part, unless the fixed effects cancel in θ."""
    for estimand in specification.estimands:
        # The mean that a ratio is taken to has fixed effects of its own, as any arm does.
        functionals = estimand.nuisances.functionals[: 1 if estimand.design.scale else None]
        cancel = (ignores_a_constant(specification.sample, each) for each in functionals)
        if not (estimand.design.effects_cancel or (takes_fixed_effects(estimand) and all(cancel))):
            reason = estimand.wording.without_fixed_effects
            raise FormulaError(f"{estimand.call} takes no fixed effects: {reason}")


def _names_units(specification: Specification, name: str) -> bool:
    """Tell whether whole numbers repeat as a panel's units do, and amounts do not: more evenly
    than by chance, or once in each level of a coarser column."""
    values = specification.sample.column(name)
    if values.dtype.kind not in "if" or (values % 1).any():
        return False
    codes = specification.codes(name)
    sizes = np.bincount(codes)
    if len(sizes) < FEW_VALUES or not 1 / _IDENTIFYING < sizes.mean() < SMALL_LEVEL:
        return False
    if repeats_evenly(sizes):
        return True
    others = [*specification.formula.in_controls, *specification.absorbed]
    periods = (each for each in map(specification.codes, others) if each.max() < 2 * sizes.max())
    return any(is_fixed_by(np.arange(len(codes)), codes, each) for each in periods)


def _factor_terms(specification: Specification) -> Factors:
    """Find the terms that are made of columns of labels, or of columns in C()."""
    formula, sample = specification.formula, specification.sample
    labelled, in_calls = set(), set(formula.in_calls)
    for name, values in sample.head(1).gather(formula.in_controls).items():
        is_text = name in sample.source.text
        if columns.is_labels(values) or (is_text and _names_units(specification, name)):
            labelled.add(name)

    def column_behind(text: str) -> str:
        if wrapped := _AS_FACTOR.fullmatch(text):
            inner = Expression(wrapped[1], formula.scope)
            return inner.label if inner.plain else ""
        return name if (name := formula.column_of(text)) in labelled else ""

    terms = {term: list(map(column_behind, term)) for term in formula.controls.terms}
    return {term: parts for term, parts in terms.items() if all(parts) and not in_calls & {*parts}}


def _check_is_a_factor(name: str, values: Values, count: int, in_c: bool) -> None:
    """Refuse what only looks like one: numbers or dates read as text, and a row's identifier."""
    is_bare = columns.is_labels(values) and not in_c
    if is_bare and not (values.ordered and values.categories.inferred_type == "string"):
        columns.check_not_numbers_as_text(columns.levels(values), repr(name))
    if count > _IDENTIFYING * len(values):
        raise DataError(
            f"The control {name!r} looks like an identifier: it has {count:,} distinct values in "
            f"{len(values):,} rows, and a row that is alone in its level says nothing. Leave it "
            f"out of the controls; after `.`, write `. - {name}`."
        )


def _crowded(specification: Specification, terms: Factors) -> tuple[list[Term], dict[Term, int]]:
    """Find the terms with too many dummies for a penalty to suit.

    Give those whose levels are small, the finest first, and count the levels of the others.
    """
    sample, small, large = specification.sample, {}, {}
    has_penalty = isinstance(specification.options.regression, Selector)
    for term, parts in terms.items():
        sizes = np.bincount(level_of(sample, parts))
        if len(sizes) < (FEW_VALUES if len(term) == 1 else _MANY_CELLS):
            continue
        if len(term) == 1:
            in_c = not specification.formula.column_of(term[0])
            _check_is_a_factor(parts[0], sample.column(parts[0]), len(sizes), in_c)
        in_small_levels = sizes[sizes < SMALL_LEVEL].sum()
        if in_small_levels >= _SMALL_SHARE * sample.n or len(sizes) > MAX_FACTORED:
            small[term] = len(sizes)
        elif has_penalty and 4 * len(sizes) ** 2 >= sample.n:  # it biases by about levels / rows
            large[term] = len(sizes)
    return sorted(small, key=small.__getitem__, reverse=True), large


def _markers(specification: Specification, name: str) -> Factors:
    """Find the few controls with two values that best mark an arm of a binary treatment, as
    `treated` and `post` do: each has one value in that arm, and often the other outside it."""
    sample, plain = specification.sample, specification.formula.plain_controls
    plain = {term: control for term, control in plain.items() if control != name}
    if not plain or not columns.is_binary(sample.column(name)):
        return {}
    arm = specification.codes(name)
    arms = [np.flatnonzero(arm == code) for code in (0, 1)]
    rows = np.sort(np.concatenate([own[:: 1 + 2 * len(own) // PROBE_ROWS] for own in arms]))
    some, differing = sample.subset(rows).gather(plain.values()), {}
    arms = [np.flatnonzero(arm[rows] == code) for code in (0, 1)]
    for term, control in plain.items():
        values = some[control].codes if columns.is_labels(some[control]) else some[control]
        for own in map(values.take, arms):
            if (own == own[0]).all() and len(pd.unique(values)) == 2:
                differing[term] = np.mean(values != own[0])
    best = sorted(differing, key=differing.__getitem__, reverse=True)[:_MOST_MARKERS]
    return {term: [plain[term]] for term in best}


def _two_way(specification: Specification, terms: Factors, absorbed: Collection[Term]) -> Factors:
    """Find the pairs of factors that fix a treatment together, as states and years fix a law.

    Only their sum can be held fixed, so they must not interact. The finest factor comes first.
    """
    sample, head = specification.sample, specification.sample.head(PROBE_ROWS)
    estimands = list(filter(takes_fixed_effects, specification.estimands))
    partialled = [e.design.partialled for e in estimands if e.design.partialled]
    moved = [name for e in estimands for name in e.nuisances.moves if name not in e.design.columns]
    written: Factors = {(name,): [name] for name in specification.absorbed}
    in_head = cache(lambda name: level_of(head, [name]))
    found: Factors = {}
    for name in dict.fromkeys([*partialled, *moved]):
        listed = terms | _markers(specification, name) if name in partialled else terms
        lone = {t: own[0] for t, own in (written | listed).items() if len(t) == 1}
        for pair in combinations([term for term in lone if term not in absorbed], 2):
            a, b = map(lone.__getitem__, pair)
            if listed.keys().isdisjoint(pair):
                continue
            if not is_fixed_by(head.column(name), in_head(a), in_head(b)):
                continue
            values, codes = sample.column(name), [specification.codes(a), specification.codes(b)]
            if not is_fixed_by(values, *codes) or any(is_fixed_by(values, own) for own in codes):
                continue
            # An effect that varies with the controls needs overlap, unless they are a panel's.
            if name in partialled or np.max(codes) + 1 >= MIN_DEFAULT_CLUSTERS:
                found |= {term: listed[term] for term in pair if term in listed}
    return dict(sorted(found.items(), key=lambda item: -level_of(sample, item[1]).max()))


def _absorbing_controls(specification: Specification) -> tuple[Specification, list[Parts], bool]:
    """Absorb the crowded factors among the controls, and with them any other plain factor.

    Those with large levels stay in the dictionary too, so that an effect may vary with them.
    Give also the factors, and whether any has small levels.
    """
    formula, sample = specification.formula, specification.sample
    if specification.options.dictionary == "as_written":
        return specification, [], False
    terms = _factor_terms(specification)
    small, large = _crowded(specification, terms)
    two_way, estimands = _two_way(specification, terms, small), specification.estimands
    terms, small = terms | two_way, [*small, *two_way]
    if not (small or large) or not all(map(takes_fixed_effects, estimands)):
        return specification, [], False
    moved = {name for estimand in estimands for name in estimand.nuisances.moves}
    chosen = dict.fromkeys([*small, *large, *(term for term in terms if len(term) == 1)])
    if moved.intersection(formula.variables_of(chosen)):
        return specification, [], False
    if moved:  # arms have fixed effects of their own, so only their row effects need the dummies
        by_arm = all(sets_arms(f, sample) for e in estimands for f in e.nuisances.functionals)
        large = {term: count for term, count in large.items() if by_arm and count > _MANY_LEVELS}
    # The dictionary centres a factor's products on its dummies, so it needs those beside them.
    others = [set(term) for term in formula.controls.terms if term not in chosen]
    gone = [term for term in (*small, *large) if not any(set(term) < own for own in others)]
    left = {term: kept for term, kept in formula.controls.terms.items() if term not in gone}
    factors = [terms[term] for term in chosen]
    labels = dict.fromkeys(map("^".join, factors))
    specification = replace(
        specification,
        formula=formula.with_terms(left),
        sample=with_crossed(sample, factors),
        absorbed=tuple(dict.fromkeys([*specification.absorbed, *labels])),
    )
    reason = "They have too many levels for a penalty to suit, or they fix the treatment together."
    override = "dictionary='as_written'"
    choice = Choice("Absorbed controls", ", ".join(labels), reason, override, False)
    return specification.choosing(choice), factors, bool(small)


def _sides(effects: dict[str, np.ndarray], treatment: Values) -> list[str]:
    """Name the factors of few levels in each pair that fixes the treatment, if one has two."""
    counts = {name: codes.max() + 1 for name, codes in effects.items()}
    pairs = [pair for pair in combinations(effects, 2) if 2 in map(counts.get, pair)]
    fixing = [(a, b) for a, b in pairs if is_fixed_by(treatment, effects[a], effects[b])]
    return [n for pair in fixing for n in pair if counts[n] < MIN_DEFAULT_CLUSTERS and "^" not in n]


def _with_own_slopes(specification: Specification, given: Terms) -> Specification:
    """In a comparison of two groups or two periods, give the controls a slope in each, so that
    trends may differ with them. The search cannot: shown both, it would rebuild the treatment.

    `given` holds the controls as they were before any was absorbed.
    """
    formula, effects = specification.formula, specification.fixed_effects
    lone = [term[0] for term in given if len(term) == 1 and term[0] in formula.expressions]
    if specification.options.dictionary != "auto" or not 0 < len(lone) <= _MOST_CONTROLS:
        return specification
    if not any(codes.max() == 1 for codes in effects.values()):
        return specification
    sample, treatments = specification.sample, specification.treatments
    terms, added = dict(formula.controls.terms), []
    for treatment in filter(columns.is_binary, treatments.values()):
        sides = _sides(effects, treatment)
        for side in filter(formula.scope.columns.__contains__, sides):
            factor = Expression(f"C({Expression.column(side).text})", formula.scope)
            added.append(factor)
            for text in lone:
                reads = formula.expressions[text].variables
                if not {*treatments, *sides}.isdisjoint(reads):
                    continue
                codes = [pd.factorize(values)[0] for values in sample.gather(reads).values()]
                cell = combine(codes, sample.n)
                if cell.max() >= FEW_VALUES:
                    if any(name in effects for name in reads):
                        continue
                    if 5 * len(lone) <= _MOST_CONTROLS and formula.column_of(text):
                        terms.setdefault(tuple(sorted([factor.text, BEND + text])), False)
                elif is_fixed_by(treatment, cell, effects[side]):
                    continue  # it restates the other factor
                terms.setdefault(tuple(sorted([factor.text, text])), False)
    if not added:
        return specification
    return replace(specification, formula=formula.with_terms(terms, added))
