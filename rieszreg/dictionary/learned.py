"""The search's view of a dictionary, and the terms that it finds as factors like any other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, show
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.factors import Factor, FactorMaker
from rieszreg.dictionary.matrices import dense
from rieszreg.formula.expression import Expression
from rieszreg.limits import MIN_DEFAULT_CLUSTERS, PILOT_UNITS
from rieszreg.search.copies import hidden_clusters
from rieszreg.search.find import find_terms, is_spread
from rieszreg.search.labels import Name, product_label, surface_label
from rieszreg.search.space import Space
from rieszreg.search.surfaces import Surface
from rieszreg.search.terms import Modifier, Product
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.glm import Glm
from rieszreg.solvers.links import Link

_ROWS_PER_ROOT = 120
_MOST_CELLS = 6_000_000
_MOST_ARMS = 8  # past this, a treatment's arms are not searched one by one
_SHAPES = 3  # how many of a continuous treatment's columns, from the smoothest, may vary


class Targets(NamedTuple):
    """What the controls may predict."""

    outcomes: Sequence[str]
    arms: Sequence[Term]
    splines: Sequence[Sequence[Term]]  # each continuous treatment, and then its bend
    confounded: bool = True  # if not, what predicts a treatment is of no use


class RowStructure(NamedTuple):
    """How the sample's rows are weighted and related."""

    weight: str | None = None
    clusters: Sequence[np.ndarray] = ()
    effects: FixedEffects | None = None
    training: np.ndarray | None = None  # the positions of the rows that train the fits, if not all
    link: Link | None = None  # of the first outcome, whose index is linear in the others


class Learned(NamedTuple):
    term: Term
    free: bool
    beside: list[Term]  # the functions of the treatment that it is multiplied by
    text: str  # its label, with the treatment if the search found the two together
    modified: float | None = None  # for a surface, `Surface.modified`
    treatment: frozenset[str] = frozenset()  # if the search found the two together

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(self.term.roots | self.treatment)


class _Source(NamedTuple):
    """One of the search's controls: a numeric factor, or the dummy for one level."""

    factor: Factor
    level: int | None = None

    def read(self, rows: Rows) -> np.ndarray:
        if self.level is None:
            return self.factor.evaluate(rows)[0]
        return (self.factor.codes(rows) == self.level).astype(float)

    def name(self, rows: Rows) -> Name:
        text, levels = self.factor.label, self.factor.levels
        if levels is None:
            return Name(text, dated=text in rows and rows[text].dtype.kind == "M")
        if text.startswith(("C(", "factor(")) and len(self.factor.variables) == 1:
            (variable,) = self.factor.variables
            text = variable if text.partition("(")[2].startswith(variable) else text
        own = show(levels[self.level])
        other = f"= {show(levels[0])}" if len(levels) == 2 else f"≠ {own}"
        return Name(text, (f"{text} {other}", f"{text} = {own}"))


def _sources(static: Basis, maker: FactorMaker) -> list[_Source]:
    """Each control once, however many functions of it the formula lists."""
    every = [f for t in static.terms if not t.is_sparse for f in t.factors if not f.is_tail]
    factors: dict[object, Factor] = {}
    for factor in every:
        factors.setdefault(factor.evaluate, factor)
    plain = {factor.column for factor in every if factor.column}
    for factor in every:
        # A basis such as bs(x) stands for x itself.
        if factor.levels is None and factor.width > 1 and not (factor.is_bend or factor.pinned):
            for name in sorted(factor.variables - plain):
                factors[name] = maker.make(Expression.column(name))
                plain.add(name)
    sources = []
    for factor in factors.values():
        if factor.levels is None:
            repeats = not factor.column and len(factor.variables) == 1 and factor.variables <= plain
            if factor.width == 1 and not (factor.is_bend or factor.power_of or repeats):
                sources.append(_Source(factor))
        elif len(factor.levels) == 2:
            sources.append(_Source(factor, 1))
        else:  # in order of appearance, so that the levels' names do not matter
            sources += [_Source(factor, int(code)) for code in pd.unique(factor.codes(maker.pilot))]
    return [source for source in sources if np.ptp(source.read(maker.pilot))]


def trending_units(static: Basis, effects: FixedEffects | None) -> set[str]:
    """Name the absorbed factors whose levels each have a slope, as in C(state):year. One with few
    levels that the dictionary also holds alone is an ordinary control."""
    products = (term for term in static.terms if len(term.factors) > 1)
    factors = (f for term in products for f in term.factors if f.levels is not None)
    alone = {term.variables for term in static.terms if len(term.factors) == 1}
    own = (f for f in factors if f.width >= MIN_DEFAULT_CLUSTERS or f.variables not in alone)
    names = {name for factor in own for name in factor.variables}
    return set() if effects is None else names.intersection(effects.names)


def _owners(static: Basis, sources: list[_Source]) -> np.ndarray:
    """For each dense column, the position of the one source that it is made from, or −1."""
    owners = np.full(static.dense_width, -1)
    for position, (factor, level) in enumerate(sources):
        for term in static.terms_in(factor.variables):
            own = static.positions(term)
            has_each_level = level is not None and len(own) == factor.width > 2
            owners[own[level] if has_each_level else own] = position
    return owners


def _draw(maker: FactorMaker, structure: RowStructure, width: int) -> np.ndarray:
    """Choose the rows to search: the pilot, and more on large data. A term that m rows cannot show
    biases an estimate by about 25/m, and its standard error is about 1/√n, so m grows as √n."""
    n, rng = maker.sample.n, np.random.default_rng(0)
    size = max(min(_ROWS_PER_ROOT * np.sqrt(n), _MOST_CELLS / width), len(maker.positions))
    if structure.training is not None:
        count = len(structure.training)
        return structure.training[rng.random(count) < size / count]
    share = (size - len(maker.positions)) / max(n - len(maker.positions), 1)
    if share <= 0:
        return maker.positions
    units = None if structure.effects is None else structure.effects.factors[0]
    if units is not None and units.max() * share >= PILOT_UNITS:
        chosen = (rng.random(units.max() + 1) < share)[units]  # a lone row has no within part
    else:
        chosen = rng.random(n, np.float32) < share
    chosen[maker.positions] = True
    return np.flatnonzero(chosen)


class _Treatments:
    """The treatments on the searched rows: as targets, and as what may modify a term."""

    def __init__(self, moving: Basis, targets: Targets, rows: Rows) -> None:
        self.columns = dense(moving.matrix(rows, columns.length(rows)))
        self.targets: list[np.ndarray] = []
        self.modifiers: dict[Modifier, Term] = {}  # each with the term that it is a part of
        self._slopes = [spline[0] for spline in targets.splines]
        self._members: dict[Term, list[np.ndarray]] = {}
        for arm in targets.arms:
            codes = arm.factors[0].codes(rows)
            self._members[arm] = members = [codes == code for code in pd.unique(codes)]
            if len(members) <= _MOST_ARMS:
                dummies = [member.astype(float) for member in members]
                self.targets += dummies[:1] if len(dummies) == 2 else dummies
                self.modifiers |= {Modifier(dummy, True, is_arm=True): arm for dummy in dummies}
        for spline in targets.splines:
            self.targets.append(spline[0].matrix(rows)[0])
            own = [(term, position) for term in spline for position in moving.positions(term)]
            for term, position in own[:_SHAPES]:
                values = self.columns[position] / (self.columns[position].std() or 1)
                self.modifiers[Modifier(values, term is spline[0])] = term

    def beside(self, values: np.ndarray, modifiers: list[Modifier]) -> list[Term]:
        """What a found column is multiplied by. An arm in which it barely varies would give it a
        coefficient that rests on a few rows."""
        arms = [
            arm
            for arm, members in self._members.items()
            if all(is_spread(values[member]) for member in members)
        ]
        return [*arms, *self._slopes, *(self.modifiers[each] for each in modifiers)]


def _evaluate(found: Product | Surface, sources: dict[int, _Source], rows: Rows) -> np.ndarray:
    return np.atleast_2d(found.evaluate(lambda position: sources[position].read(rows)))


def _term(found: Product | Surface, label: str, width: int, sources: list[_Source]) -> Term:
    used = {position: sources[position] for position in found.positions}
    variables = frozenset(name for source in used.values() for name in source.factor.variables)
    reads = tuple(dict.fromkeys(name for source in used.values() for name in source.factor.reads))
    evaluate = partial(_evaluate, found, used)
    return Term((Factor(label, variables, reads, evaluate, width, choices=found.choices),))


def learn_terms(
    static: Basis,
    moving: Basis,
    targets: Targets,
    maker: FactorMaker,
    structure: RowStructure,
) -> list[Learned]:
    """Search the controls of `static`. What predicts an outcome is left unpenalized, so that the
    regression keeps it and the representer balances it exactly."""
    # With their dummies, the search would trace each unit's path in time, and so the treatment.
    units = trending_units(static, structure.effects)
    sources = [each for each in _sources(static, maker) if units.isdisjoint(each.factor.variables)]
    if not sources:
        return []
    factors = [f for term in (*static.terms, *moving.terms) for f in term.factors]
    names = [name for factor in factors for name in factor.reads]
    names += [*targets.outcomes, *filter(None, [structure.weight])]
    positions = _draw(maker, structure, len(sources) + static.dense_width)
    n, rows = len(positions), maker.pilot
    if not np.array_equal(positions, maker.positions):
        rows = maker.sample.subset(positions).gather(names)
    weights = None if structure.weight is None else rows[structure.weight]
    effects = structure.effects and structure.effects.on(positions)
    controls = np.array([source.read(rows) for source in sources])
    known = static.pilot_values() if rows is maker.pilot else static.dense_part(rows, n)
    treatments = _Treatments(moving, targets, rows)
    outcomes = [columns.numbers(rows[name]) for name in targets.outcomes]
    clusters = [pd.factorize(cluster[positions])[0] for cluster in structure.clusters]
    clusters = clusters or hidden_clusters(controls, [*outcomes, *treatments.targets])
    if structure.link is not None:  # the search sees a Newton step from the known columns' fit
        glm = Glm(structure.link, outcomes[0], np.ones(n) if weights is None else weights, effects)
        outcomes[0], weights, effects = glm.to_search(np.array(outcomes[1:]), known[1:])
    space = Space(
        controls,
        pd.factorize(np.array([source.factor.label for source in sources]))[0].tolist(),
        known[1:],
        _owners(static, sources)[1:],
        weights,
        clusters,
        None if effects is None else effects.within,
    )
    found, surface = find_terms(
        space,
        outcomes,
        treatments.targets if targets.confounded else [],
        treatments.columns[1:],
        list(treatments.modifiers),
        maker.sample.n,
    )
    titles = [source.name(rows) for source in sources]
    seen: Counter[str] = Counter()
    learned = []
    for each in found:
        product, modifiers = each.product, each.modifiers
        label = product_label(product, titles, controls.__getitem__)
        seen[label] += 1
        label += "′" * (seen[label] - 1)  # rounding may give two terms one name
        beside = treatments.beside(space.column(product), modifiers)
        text = f"{treatments.modifiers[modifiers[0]].label} × {label}" if modifiers else label
        moved = frozenset(treatments.modifiers[modifiers[0]].variables if modifiers else ())
        term = _term(product, label, 1, sources)
        learned.append(Learned(term, each.in_outcome, beside, text, treatment=moved))
    if surface is not None:
        shape = replace(surface, modifiers=())  # their values would go to every worker
        term = _term(shape, surface_label(surface, titles), len(surface.degrees), sources)
        beside = [treatments.modifiers[modifier] for modifier in surface.modifiers]
        learned.append(Learned(term, False, beside, term.label, surface.modified))
    return learned
