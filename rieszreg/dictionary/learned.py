"""The search's view of a dictionary, and the terms that it finds as factors like any other."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, show
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.dictionary import Layout
from rieszreg.dictionary.factors import Factor, FactorMaker, reads_of
from rieszreg.dictionary.matrices import dense
from rieszreg.formula.expression import Expression
from rieszreg.limits import MIN_DEFAULT_CLUSTERS, PILOT_UNITS
from rieszreg.search.find import find_terms
from rieszreg.search.space import FEWEST_ROWS, Space, hidden_clusters
from rieszreg.search.surfaces import Surface
from rieszreg.search.terms import Modifier, Name, Product, product_label
from rieszreg.solvers.effects import FixedEffects
from rieszreg.solvers.glm import Glm

_ROWS_PER_ROOT = 120  # the search reads this multiple of √n rows
_MOST_CELLS = 6_000_000  # or fewer rows, where the controls are many
_MOST_ARMS = 8  # past this, a treatment's arms are not searched one by one
_SHAPES = 3  # how many of a continuous treatment's columns, from the smoothest, may vary


class Learned(NamedTuple):
    term: Term
    free: bool
    beside: list[Term]  # the functions of the treatment that it is multiplied by
    text: str  # its label, with the treatment if the search found the two together
    variables: frozenset[str]  # those of the text
    modified: float | None = None  # for a surface, `Dictionary.modified`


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
    """For each dense column after the constant, the position of its one source, or −1."""
    owners = np.full(static.dense_width, -1)
    for position, (factor, level) in enumerate(sources):
        for term in static.terms_in(factor.variables):
            own = static.positions(term)
            has_each_level = level is not None and len(own) == factor.width > 2
            owners[own[level] if has_each_level else own] = position
    return owners[1:]


def _draw(maker: FactorMaker, layout: Layout, width: int) -> np.ndarray:
    """Choose the rows to search: the pilot, and more on large data. A term that m rows cannot show
    biases an estimate by about 25/m, and its standard error is about 1/√n, so m grows as √n."""
    n, rng = maker.sample.n, np.random.default_rng(0)
    size = max(min(_ROWS_PER_ROOT * np.sqrt(n), _MOST_CELLS / width), len(maker.positions))
    if layout.training is not None:
        count = len(layout.training)
        return layout.training[rng.random(count) < size / count]
    share = (size - len(maker.positions)) / max(n - len(maker.positions), 1)
    if share <= 0:
        return maker.positions
    units = None if layout.effects is None else layout.effects.factors[0]
    if units is not None and units.max() * share >= PILOT_UNITS:
        chosen = (rng.random(units.max() + 1) < share)[units]  # a lone row has no within part
    else:
        chosen = rng.random(n, np.float32) < share
    chosen[maker.positions] = True
    return np.flatnonzero(chosen)


def _is_spread(values: np.ndarray) -> bool:
    """Whether a column varies on enough of these rows to have a coefficient of its own there."""
    if len(values) < 2 * FEWEST_ROWS:
        return False
    squares = (values - np.median(values)) ** 2
    return bool(squares.sum() > FEWEST_ROWS / 2 * squares.max())


class _Treatments:
    """The treatments on the searched rows: as targets, and as what may modify a term."""

    def __init__(
        self, layout: Layout, moving: Basis, splines: list[list[Term]], rows: Rows
    ) -> None:
        self.columns = dense(moving.matrix(rows, columns.length(rows)))
        self.targets: list[np.ndarray] = []
        self.modifiers: dict[Modifier, Term] = {}  # each with the term that it is a part of
        # The rows in each arm of each treatment. A continuous one has no arms.
        self._arms: dict[Term, list[np.ndarray]] = {main: [] for main, *_ in splines}
        for main, *bends in splines:
            if main.label in layout.arms:
                codes = main.factors[0].codes(rows)
                self._arms[main] = arms = [codes == code for code in pd.unique(codes)]
                if len(arms) > _MOST_ARMS:
                    continue
                dummies = [arm.astype(float) for arm in arms]
                self.targets += dummies[:1] if len(dummies) == 2 else dummies
                self.modifiers |= {Modifier(dummy, True, is_arm=True): main for dummy in dummies}
            else:
                self.targets.append(main.matrix(rows)[0])
                own = [(term, j) for term in (main, *bends) for j in moving.positions(term)]
                for term, j in own[:_SHAPES]:
                    values = self.columns[j] / (self.columns[j].std() or 1)
                    self.modifiers[Modifier(values, term is main)] = term

    def beside(self, values: np.ndarray) -> list[Term]:
        """The treatments that a found column is multiplied by. An arm in which it barely varies
        would give it a coefficient that rests on a few rows."""
        return [t for t, arms in self._arms.items() if all(_is_spread(values[a]) for a in arms)]


def _term(found: Product | Surface, label: str, width: int, sources: list[_Source]) -> Term:
    used = {position: sources[position] for position in found.positions}

    def evaluate(rows: Rows) -> np.ndarray:
        return np.atleast_2d(found.evaluate(lambda position: used[position].read(rows)))

    parts = Term(tuple(source.factor for source in used.values()))
    reads = reads_of(parts.factors)
    return Term((Factor(label, parts.variables, reads, evaluate, width, choices=found.choices),))


def learn_terms(
    layout: Layout, maker: FactorMaker, moving: Basis, static: Basis, splines: list[list[Term]]
) -> list[Learned]:
    """Search the controls of `static`. `splines` holds each treatment's term, and then any bend.

    What predicts an outcome is left unpenalized, so that the regression keeps it and the
    representer balances it exactly.
    """
    # With their dummies, the search would trace each unit's path in time, and so the treatment.
    units = trending_units(static, layout.effects)
    sources = [each for each in _sources(static, maker) if units.isdisjoint(each.factor.variables)]
    if not sources:
        return []
    positions = _draw(maker, layout, len(sources) + static.dense_width)
    n, rows = len(positions), maker.pilot
    if not np.array_equal(positions, maker.positions):
        names = [*reads_of(static.factors + moving.factors), *layout.outcomes, layout.weight]
        rows = maker.sample.subset(positions).gather(filter(None, names))
    weights = None if layout.weight is None else rows[layout.weight]
    effects = layout.effects and layout.effects.on(positions)
    controls = np.array([source.read(rows) for source in sources])
    known = (static.pilot_values() if rows is maker.pilot else static.dense_part(rows, n))[1:]
    treatments = _Treatments(layout, moving, splines, rows)
    outcomes = [columns.numbers(rows[name]) for name in layout.outcomes]
    clusters = [pd.factorize(cluster[positions])[0] for cluster in layout.clusters]
    clusters = clusters or hidden_clusters(controls, [*outcomes, *treatments.targets])
    if layout.link is not None:  # the search sees a Newton step from the known columns' fit
        glm = Glm(layout.link, outcomes[0], np.ones(n) if weights is None else weights, effects)
        outcomes[0], weights, effects = glm.to_search(np.array(outcomes[1:]), known)
    families = pd.factorize(np.array([source.factor.label for source in sources]))[0].tolist()
    absorb = None if effects is None else effects.within
    space = Space(controls, families, known, _owners(static, sources), weights, clusters, absorb)
    targets = treatments.targets if layout.confounded else []
    fixed, modifiers = treatments.columns[1:], treatments.modifiers
    found, surface = find_terms(space, outcomes, targets, fixed, list(modifiers), maker.sample.n)
    titles = [source.name(rows) for source in sources]
    seen: Counter[str] = Counter()
    learned = []
    for each in found:
        label = product_label(each.product, titles, controls.__getitem__)
        seen[label] += 1
        label += "′" * (seen[label] - 1)  # rounding may give two terms one name
        term = _term(each.product, label, 1, sources)
        own = [modifiers[modifier] for modifier in each.modifiers]
        text, variables = label, term.variables
        if own:
            text, variables = f"{own[0].label} × {label}", variables | own[0].variables
        beside = treatments.beside(space.column(each.product)) + own
        learned.append(Learned(term, each.in_outcome, beside, text, variables))
    if surface is not None:
        listed = dict.fromkeys(titles[j].text for j in surface.positions)
        label = f"surface({', '.join(listed)})"
        shape = replace(surface, modifiers={})  # their values would go to every worker
        term = _term(shape, label, len(surface.degrees), sources)
        beside = [modifiers[modifier] for modifier in surface.modifiers]
        modified = max(surface.modifiers.values(), default=0.0)
        learned.append(Learned(term, False, beside, label, term.variables, modified))
    return learned
