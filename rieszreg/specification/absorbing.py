"""Which factors a fit absorbs, and the rows that this leaves."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from rieszreg.data import columns
from rieszreg.data.sample import Sample
from rieszreg.estimand.arm_effects import sets_arms
from rieszreg.estimand.checks import ignores_a_constant
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.queries import takes_fixed_effects
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.learners.folds import combine
from rieszreg.learners.selectors import Selector
from rieszreg.limits import FEW_VALUES, MIN_DEFAULT_CLUSTERS, MIN_ROWS, SMALL_LEVEL
from rieszreg.plan import Choice
from rieszreg.specification.differences import with_own_slopes
from rieszreg.specification.formula import NAMED_LIKE_ID
from rieszreg.specification.separation import without_separated
from rieszreg.specification.specification import Specification
from rieszreg.specification.units import label_of, repeats_evenly, with_units

_MANY_CELLS = 100  # of crossed factors
_MOST_DUMMIES = 2_000
_MANY_LEVELS = 200  # beside fixed effects, dummies cost the cube of their number
_SMALL_SHARE = 0.2  # of the rows
_IDENTIFYING = 0.6  # levels for each row; a panel of two periods has half as many
_FIRST_LOOK = 1_000  # rows
_ROWS_OF_AN_ARM = 200
_MOST_MARKERS = 4
_AS_FACTOR = re.compile(r"(?:C|factor)\((\w+)(?:,(?!.*levels *=).*)?\)")

Term = tuple[str, ...]


def with_factors(
    sample: Sample, factors: Sequence[Sequence[Expression]]
) -> tuple[Sample, tuple[str, ...]]:
    """Give each factor a column, with a level for each combination of its parts, and name it."""
    for parts in factors:
        label = label_of(parts)
        values = {p.label: p.values(sample.gather(p.variables), sample.n) for p in parts}
        sample = sample.assign({p.label: values[p.label] for p in parts if not p.plain})
        if len(parts) > 1:
            codes = [columns.identifier_codes(each, label) for each in values.values()]
            sample = sample.assign({label: combine(codes, sample.n)})
    return sample, tuple(dict.fromkeys(map(label_of, factors)))


def without_singletons(specification: Specification) -> Specification:
    """Drop the rows that are alone in a level, until none is. Their own effects fit them."""
    factors = specification.fixed_effects
    kept = np.arange(specification.sample.n)
    codes = list(factors.values())
    while codes:
        alone = np.any([(np.bincount(each) == 1)[each] for each in codes], axis=0)
        if not alone.any():
            break
        kept, codes = kept[~alone], [each[~alone] for each in codes]
    if len(kept) == specification.sample.n:
        return specification
    if len(kept) < MIN_ROWS:
        name = max(factors, key=lambda name: factors[name].max())
        raise DataError(
            f"The fixed effects leave {len(kept)} of {specification.sample.n:,} rows to compare: "
            f"{name!r} has {factors[name].max() + 1:,} levels, and a row that is alone in its "
            "level says nothing. Absorb a coarser factor, or list a continuous variable among the "
            "controls."
        )
    left = specification.keeping(kept, "singletons")
    reason = "Each is alone in a level of a fixed effect, which fits it exactly."
    count = f"{left.dropped['singletons']:,}"
    return left.choosing(Choice("Dropped, singletons", count, reason, "a coarser fixed effect"))


def _numbers_units(specification: Specification, name: str) -> bool:
    """Tell whether a column of numbers repeats as units do. One of digits as text is absorbed."""
    formula, sample = specification.formula, specification.sample
    others = [*formula.variables_of(formula.controls.terms), *specification.absorbed]
    return name not in sample.source.text and _names_units(sample, name, others)


def _check_ids_are_not_numbers(specification: Specification) -> None:
    formula, sample = specification.formula, specification.sample
    for term in formula.controls.terms:
        control = formula.expressions.get(term[0])
        if len(term) > 1 or control is None or not control.plain:
            continue
        name = control.label
        is_cluster = name in specification.clusters
        # `.` has its own advice on identifiers, and to name one beside it is to keep it.
        is_suspect = not formula.controls.has_dot and NAMED_LIKE_ID.fullmatch(name)
        if name in specification.absorbed or not (is_cluster or is_suspect):
            continue
        if columns.is_labels(sample.column(name)):
            continue
        if is_cluster or _numbers_units(specification, name):
            role = "names the clusters" if is_cluster else "numbers a panel's units"
            raise FormulaError(
                f"{name!r} {role}, but among the controls it would be read as an "
                f"amount. For an effect of each {name}, write C({name}), or move it to a third "
                f"part, as in 'y ~ plr(d) | x | {name}'. For a trend in it, write I({name})."
            )


def _check_trends_are_of_factors(specification: Specification) -> None:
    """Refuse state:year for two absorbed columns of numbers, which would multiply their codes."""
    formula, sample = specification.formula, specification.sample
    for term in formula.controls.terms:
        parts = [formula.expressions.get(text) for text in term]
        names = [part.label for part in parts if part is not None and part.plain]
        if len(term) != 2 or len(set(names).intersection(specification.absorbed)) != 2:
            continue
        if not any(columns.is_labels(sample.column(name)) for name in names):
            time, unit = sorted(names, key=lambda name: specification.codes(name).max())
            raise FormulaError(
                f"{unit!r} and {time!r} are fixed effects, but {unit}:{time} would multiply their "
                f"codes. For a trend in each {unit}, write C({unit}):{time}. For an effect of each "
                f"pair, write {unit}^{time} in the third part, and for the product, "
                f"I({unit} * {time})."
            )


def _names_units(sample: Sample, name: str, others: Sequence[str]) -> bool:
    """Tell whether digits kept as text repeat as a panel's units do, and amounts do not: more
    evenly than by chance, or once in each level of a coarser column."""
    values = sample.column(name)
    if values.dtype.kind not in "if" or (values % 1).any():
        return False
    codes = columns.identifier_codes(values, name)
    sizes = np.bincount(codes)
    if len(sizes) < FEW_VALUES or not 1 / _IDENTIFYING < sizes.mean() < SMALL_LEVEL:
        return False
    if repeats_evenly(sizes):
        return True
    periods = (columns.identifier_codes(sample.column(other), other) for other in others)
    few = (each for each in periods if each.max() < 2 * sizes.max())
    return any(combine([codes, each], sample.n).max() + 1 == sample.n for each in few)


def _factor_terms(specification: Specification) -> dict[Term, list[Expression]]:
    """Find the terms that are made of columns of labels, or of columns in C()."""
    formula, sample, found = specification.formula, specification.sample, {}
    in_calls = {name for call in formula.calls for name in call.variables}

    def column_behind(text: str) -> Expression | None:
        wrapped = _AS_FACTOR.fullmatch(text)
        column = Expression(wrapped[1], formula.scope) if wrapped else formula.expressions.get(text)
        if column is None or not column.plain or column.label in in_calls:
            return None
        return column if wrapped or column.label in labelled else None

    read = formula.variables_of(formula.controls.terms)
    first_row = sample.subset(np.arange(1)).gather(read)
    labelled = [name for name in read if columns.is_labels(first_row[name])]
    digits = [name for name in read if name in sample.source.text and name not in labelled]
    others = [*read, *specification.absorbed]
    labelled += [name for name in digits if _names_units(sample, name, others)]
    for term in formula.controls.terms:
        parts = [part for part in map(column_behind, term) if part is not None]
        if len(parts) == len(term):
            found[term] = parts
    return found


def _level_sizes(sample: Sample, parts: list[Expression]) -> np.ndarray:
    codes = [columns.identifier_codes(sample.column(part.label), part.label) for part in parts]
    return np.bincount(codes[0] if len(codes) == 1 else combine(codes, sample.n))


def _check_is_a_factor(sample: Sample, column: Expression, count: int, in_c: bool) -> None:
    """Refuse what only looks like one: numbers or dates read as text, and a row's identifier."""
    name = column.label
    values = sample.column(name)
    if (
        not in_c
        and columns.is_labels(values)
        and not (values.ordered and values.categories.inferred_type == "string")
    ):
        columns.check_not_numbers_as_text(columns.levels(values), repr(name))
    if count > _IDENTIFYING * sample.n:
        raise DataError(
            f"The control {name!r} looks like an identifier: it has {count:,} distinct values in "
            f"{sample.n:,} rows, and a row that is alone in its level says nothing. Leave it out "
            f"of the controls; after `.`, write `. - {name}`."
        )


def _crowded(
    specification: Specification, terms: dict[Term, list[Expression]]
) -> tuple[list[Term], list[Term]]:
    """Find the terms with too many dummies for a penalty to suit.

    Give those whose levels are small, the finest first, and then those whose levels are large.
    """
    sample, small, large = specification.sample, {}, []
    for term, parts in terms.items():
        sizes = _level_sizes(sample, parts)
        if len(sizes) < (FEW_VALUES if len(term) == 1 else _MANY_CELLS):
            continue
        if len(term) == 1:
            _check_is_a_factor(sample, parts[0], len(sizes), in_c=parts[0].text not in term)
        in_small_levels = sizes[sizes < SMALL_LEVEL].sum()
        if in_small_levels >= _SMALL_SHARE * sample.n or len(sizes) > _MOST_DUMMIES:
            small[term] = len(sizes)
        elif 4 * len(sizes) ** 2 >= sample.n:  # shrinking them biases by about levels / rows
            large.append(term)
    has_penalty = isinstance(specification.options.regression, Selector)
    return sorted(small, key=small.__getitem__, reverse=True), large if has_penalty else []


def _determine(sample: Sample, factors: Sequence[Expression], name: str) -> bool:
    """Tell whether a column has one value for each combination of the factors' levels."""
    rows = sample.gather([name, *(factor.label for factor in factors)])
    codes = [columns.identifier_codes(rows[factor.label], factor.label) for factor in factors]
    return not columns.varies_in_its_level(rows[name], combine(codes, sample.n)).any()


def _markers(specification: Specification, name: str) -> dict[Term, list[Expression]]:
    """Find the few controls with two values that best mark an arm of a binary treatment, as
    `treated` and `post` do: each has one value in that arm, and often the other outside it."""
    formula, sample = specification.formula, specification.sample
    lone = {t: formula.expressions.get(t[0]) for t in formula.controls.terms if len(t) == 1}
    plain = {t: e for t, e in lone.items() if e is not None and e.plain and e.label != name}
    treatment = sample.column(name)
    if not plain or not columns.is_binary(treatment):
        return {}
    arm = columns.identifier_codes(treatment, name)
    arms = [np.flatnonzero(arm == code) for code in (0, 1)]
    rows = np.sort(np.concatenate([own[:: 1 + len(own) // _ROWS_OF_AN_ARM] for own in arms]))
    some = sample.subset(rows).gather(control.label for control in plain.values())
    differing = {}
    for term, control in plain.items():
        values = np.asarray(some[control.label])
        for own in (values[arm[rows] == code] for code in (0, 1)):
            if (own == own[0]).all() and len(columns.levels(some[control.label])) == 2:
                differing[term] = np.mean(values != own[0])
    best = sorted(differing, key=differing.__getitem__, reverse=True)[:_MOST_MARKERS]
    return {term: [plain[term]] for term in best}


def _two_way(
    specification: Specification, terms: dict[Term, list[Expression]], absorbed: Sequence[Term]
) -> dict[Term, list[Expression]]:
    """Find the pairs of factors that fix a treatment together, as states and years fix a law.

    Only their sum can be held fixed, so they must not interact. The finest factor comes first.
    """
    sample = specification.sample
    found: dict[Term, list[Expression]] = {}
    estimands = [e for call in specification.estimands() for e in call if takes_fixed_effects(e)]
    partialled = [e.design.partialled for e in estimands if e.design.partialled]
    moved = [name for e in estimands for name in e.nuisances.moves if name not in e.design.columns]
    head = sample.subset(np.arange(min(sample.n, _FIRST_LOOK)))
    written = {(name,): [Expression.column(name)] for name in specification.absorbed}
    for name in dict.fromkeys([*partialled, *moved]):
        listed = terms | _markers(specification, name) if name in partialled else terms
        known = written | listed
        for pair in combinations([t for t in known if len(t) == 1 and t not in absorbed], 2):
            factors = [known[term][0] for term in pair]
            if listed.keys().isdisjoint(pair) or not _determine(head, factors, name):
                continue
            alone = (_determine(sample, [factor], name) for factor in factors)
            if _determine(sample, factors, name) and not any(alone):
                levels = max(len(_level_sizes(sample, [factor])) for factor in factors)
                # An effect that varies with the controls needs overlap, unless they are a panel's.
                if name in partialled or levels >= MIN_DEFAULT_CLUSTERS:
                    found |= {term: listed[term] for term in pair if term in listed}
    return dict(sorted(found.items(), key=lambda item: -len(_level_sizes(sample, item[1]))))


def _absorbing_controls(
    specification: Specification,
) -> tuple[Specification, list[list[Expression]], bool]:
    """Absorb the crowded factors among the controls, and with them any other plain factor.

    Those with large levels stay in the dictionary too, so that an effect may vary with them.
    Give also the factors, and whether any has small levels.
    """
    formula = specification.formula
    if specification.options.dictionary == "as_written":
        return specification, [], False
    terms = _factor_terms(specification)
    small, large = _crowded(specification, terms)
    two_way = _two_way(specification, terms, small)
    terms, small = terms | two_way, [*small, *two_way]
    if not small and not large:
        return specification, [], False
    estimands = [estimand for call in specification.estimands() for estimand in call]
    moved = {name for estimand in estimands for name in estimand.nuisances.moves}
    chosen = dict.fromkeys([*small, *large, *(term for term in terms if len(term) == 1)])
    if not all(takes_fixed_effects(estimand) for estimand in estimands) or moved.intersection(
        formula.variables_of(chosen)
    ):
        return specification, [], False
    sample, labels = with_factors(specification.sample, [terms[term] for term in chosen])
    # The dictionary centres a factor's products on its dummies, so it needs those beside them.
    others = [set(term) for term in formula.controls.terms if term not in chosen]
    if moved:  # arms have fixed effects of their own, so only their row effects need the dummies
        by_arm = all(sets_arms(f, sample) for e in estimands for f in e.nuisances.functionals)
        large = [t for t in large if by_arm and len(_level_sizes(sample, terms[t])) > _MANY_LEVELS]
    gone = [t for t in small + large if not any(set(t) < o for o in others)]
    left = {term: kept for term, kept in formula.controls.terms.items() if term not in gone}
    specification = replace(
        specification,
        formula=replace(formula, controls=replace(formula.controls, terms=left)),
        sample=sample,
        absorbed=tuple(dict.fromkeys([*specification.absorbed, *labels])),
    )
    reason = "They have too many levels for a penalty to suit, or they fix the treatment together."
    choice = Choice(
        "Absorbed controls", ", ".join(labels), reason, "dictionary='as_written'", False
    )
    return specification.choosing(choice), [terms[term] for term in chosen], bool(small)


def _check_takes_fixed_effects(estimand: Estimand, sample: Sample) -> None:
    """Refuse a formula's third part, unless the fixed effects cancel in θ."""
    if estimand.design.effects_cancel:
        return
    # The mean that a ratio is taken to has fixed effects of its own, as any arm does.
    functionals = estimand.nuisances.functionals[: 1 if estimand.design.scale else None]
    cancel = (ignores_a_constant(sample, each) for each in functionals)
    if not takes_fixed_effects(estimand) or not all(cancel):
        reason = estimand.wording.without_fixed_effects
        raise FormulaError(f"{estimand.call} takes no fixed effects: {reason}")


def absorbing(specification: Specification) -> Specification:
    """Settle the fixed effects: those of the formula's third part, and those among its controls."""
    _check_ids_are_not_numbers(specification)
    if specification.absorbed:
        _check_trends_are_of_factors(specification)
        for call in specification.estimands():
            for estimand in call:
                _check_takes_fixed_effects(estimand, specification.sample)
    given = specification.formula.controls.terms
    specification, listed, has_small_levels = _absorbing_controls(specification)
    links = {estimand.design.link for call in specification.estimands() for estimand in call}
    if any(links):
        lone = (parts for parts in _factor_terms(specification).values() if len(parts) == 1)
        specification = without_separated(specification, links, [own.label for (own,) in lone])
    if not specification.absorbed:
        return specification
    specification = with_own_slopes(without_singletons(specification), given)
    return with_units(specification, listed, has_small_levels)
