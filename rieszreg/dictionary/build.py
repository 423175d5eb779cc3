"""From the terms that a formula lists to the dictionary that is fitted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.dictionary.additions import choose_bends, leftover_precision, stored_powers
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.dictionary import Dictionary, Grid, Layout
from rieszreg.dictionary.factors import Factor, FactorMaker, bend, contrast_coded
from rieszreg.dictionary.learned import learn_terms
from rieszreg.dictionary.matrices import centred, one_hot
from rieszreg.dictionary.tails import Tails, find_tails, tail_terms, unclipped
from rieszreg.exceptions import FormulaError, listing
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import BEND, factors_of, too_many_columns, unbent
from rieszreg.limits import MAX_DENSE_COLUMNS, MIN_ROWS_PER_COLUMN
from rieszreg.search.space import FEWEST_ROWS, is_binary

STYLES = ("auto", "additive", "linear", "as_written")
CONTROL_KNOTS = 5
TREATMENT_KNOTS = 7
GROUP_SLOPES = 300  # columns, over all groups
ROWS_PER_LISTED = 4  # with fewer, least squares on the listed controls costs too much precision
ONE = Term()


class _Builder:
    def __init__(self, layout: Layout, maker: FactorMaker, outcome: np.ndarray) -> None:
        self.layout, self.maker, self.pilot = layout, maker, maker.pilot
        self.outcome = outcome
        self.tidy = layout.style != "as_written"
        self._factors: dict[str, Factor | None] = {}
        self.arms = tuple(maker.make(Expression.column(name), True) for name in layout.arms)
        if self.tidy:
            self._factors |= {Expression.column(arm.label).text: arm for arm in self.arms}
        self._halved = cache(Factor.halved)
        alone = (layout.expressions.get(texts[0]) for texts in layout.terms if len(texts) == 1)
        plain = {e.label for e in alone if e is not None and e.plain} - layout.treatments
        self._power_of = stored_powers(self.pilot, sorted(plain)) if self.tidy else {}
        self.tails: dict[Factor, Tails] = {}
        training = layout.training  # only these rows of the pilot have an outcome
        self.used = slice(None) if training is None else np.isin(maker.positions, training)

    def clip_long_tails(self) -> None:
        """Put each long-tailed control's clipped part in its place, before any bend is made."""
        layout = self.layout
        joined = map(Expression.column, layout.smooth)
        given: dict[str, Expression | None] = dict.fromkeys(map(unbent, factors_of(layout.terms)))
        given |= {expression.text: expression for expression in joined}
        texts = {self.factor(text, expression): text for text, expression in given.items()}
        numeric = {
            f: self._source_of(f)
            for f in texts
            if f and f.levels is None and f.variables.isdisjoint(layout.treatments)
        }
        sources = {factor: source for factor, source in numeric.items() if source is not None}
        self.tails = find_tails(sources, self.maker.sample, self.pilot)
        self._factors |= {texts[tails.raw]: clipped for clipped, tails in self.tails.items()}

    def _source_of(self, factor: Factor) -> Factor | None:
        """Give the one column whose tails are a factor's: its own, or the variable of a basis."""
        if factor.width == 1:
            return factor
        name, *others = factor.reads
        if others or factor.pinned or columns.is_labels(self.pilot[name]):
            return None
        return self.maker.make(Expression.column(name))

    def factor(self, text: str, expression: Expression | None = None) -> Factor | None:
        """The factor for a text, made once. None for the bend of one that cannot bend."""
        if text not in self._factors:
            if text.startswith(BEND):
                straight = self.factor(unbent(text), expression)
                assert straight is not None
                moves = straight.variables & self.layout.treatments
                made = bend(straight, self.pilot, TREATMENT_KNOTS if moves else CONTROL_KNOTS)
            else:
                made = self.maker.make(expression or self.layout.expressions[text])
                self._check(made)
                if made.column in self._power_of:
                    made = replace(made, power_of=self._power_of[made.column])
            self._factors[text] = made
        return self._factors[text]

    def _check(self, factor: Factor) -> None:
        if factor.width > 1:
            self.check_size(factor.width - 1, [Term((factor,))])
        if factor.contrast is not None:
            contrast_coded(factor)
        moved = sorted(factor.variables & self.layout.treatments)
        if factor.pinned and moved:
            raise FormulaError(
                f"The term {factor.label} looks at other rows, so it would be wrong once "
                f"{moved[0]} is changed. Use center(), standardize() or qcut(), which remember "
                "the data's values, or write the constant as a number."
            )

    def term(self, *factors: Factor) -> Term:
        if self.tidy and len(factors) == 1:
            return Term((self._halved(factors[0]),))
        return Term(factors)

    def with_spline(self, expression: Expression) -> list[Term]:
        made = (self.factor(text, expression) for text in (expression.text, BEND + expression.text))
        return [self.term(factor) for factor in made if factor is not None]

    def written(self) -> dict[Term, bool]:
        terms = {}
        for texts, kept in self.layout.terms.items():
            factors = [factor for factor in map(self.factor, texts) if factor is not None]
            if len(factors) == len(texts):
                term = Term(tuple(factors))
                # A slope for each of very many levels confines a far value to its own level.
                terms[unclipped(term, self.tails) if term.is_sparse else term] = kept
        return terms

    def parts(self, term: Term) -> tuple[Term, Term]:
        """A term's moving and static factors."""
        if term.variables.isdisjoint(self.layout.treatments):
            return ONE, self.term(*term.factors)
        moving = [f for f in term.factors if f.variables & self.layout.treatments]
        return self.term(*moving), self.term(*(f for f in term.factors if f not in moving))

    def check_size(self, count: int, terms: list[Term]) -> None:
        if count > self.layout.limit:
            widest = max(terms, key=lambda term: term.width)
            cause = f"its widest term is {widest.label}, with {widest.width:,}"
            raise too_many_columns(count, self.layout.limit, cause)

    def make_bases(self, moving: list[Term], static: list[Term]) -> None:
        whole = self.maker.sample.n == columns.length(self.pilot)
        absorbed = self.layout.effects.names if self.layout.effects else ()
        self.moving = Basis(moving, self.pilot, self.tidy, whole)
        self.static = Basis(static, self.pilot, self.tidy, whole, absorbed)

    def as_written(self) -> Dictionary:
        written = self.written()
        self.check_size(max((term.width - 1 for term in written), default=0), list(written))
        coded = list(_full_rank_terms(list(written), self.layout.intercept))
        terms = [term for _, term in coded]
        self.check_size(sum(term.width for term in terms), terms)
        products = {(ONE, ONE): True} if self.layout.intercept else {}
        for source, term in coded:
            main = len(term.factors) == 1 and term.label in self.layout.treatments
            products[self.parts(term)] = written[source] or main
        if not products:
            raise FormulaError("The dictionary is empty. List its terms after the '|'.")
        self.make_bases([a for a, _ in products], [b for _, b in products])
        grid = Grid(self.moving, self.static)
        for (a, b), free in products.items():
            grid.add(a, b, free)
        listed = [b for a, b in products if b.factors and not a.factors]
        mains = [a for a, b in products if a.factors and not b.factors]
        precision = self.listed_precision(listed, mains)
        dictionary = grid.dictionary(self.arms, terms, "as written")
        return replace(dictionary, written=tuple(listed), listed_precision=precision)

    def listed_precision(self, listed: list[Term], mains: list[Term]) -> float:
        """Give `Dictionary.listed_precision`, from the outcomes on the pilot."""
        layout, positions = self.layout, self.maker.positions[self.used]
        effects = layout.effects
        n = self.maker.sample.n if layout.training is None else len(layout.training)
        rows = n - (0 if effects is None else effects.count)
        needed = ROWS_PER_LISTED * sum(term.width for term in listed)
        few = [cluster[positions] for cluster in layout.clusters if needed > cluster.max() + 1]
        if needed <= rows and (effects is not None or not few):
            return 0.0
        values = [self.static.pilot_values_of(listed), self.moving.pilot_values_of(mains)]
        values = [each[..., self.used] for each in (*values, self.outcome)]
        if effects is not None:
            values = list(map(effects.on(positions).within, values))
        if needed > rows:
            return leftover_precision(*values)
        for cluster in few:  # a control that is constant within them has one row a cluster
            members = one_hot(pd.factorize(cluster)[0], len(np.unique(cluster)))
            controls, *others = (each @ members.T / members.sum(axis=1) for each in values)
            between = np.isclose(controls @ members, values[0], 1e-6, 0).mean(axis=1) > 0.99
            if ROWS_PER_LISTED * between.sum() > members.shape[0]:
                return leftover_precision(controls[between], *others) * n / members.shape[0]
        return 0.0

    def expanded(self) -> Dictionary:
        layout = self.layout
        self.clip_long_tails()
        splines = [[self.term(arm)] for arm in self.arms]
        splines += map(self.with_spline, layout.scales.values())
        mains = [spline[0] for spline in splines]
        groups = [self.term(self.maker.make(Expression.column(n), True)) for n in layout.groups]
        joined = [term for n in layout.smooth for term in self.with_spline(Expression.column(n))]
        written = self.written()
        products = {self.parts(term): kept for term, kept in written.items()}
        products |= {(a, b): True for a in (ONE, *mains) for b in (ONE, *groups)}
        extras = [term for spline in splines for term in spline[1:]]
        extras += [Term(a.factors + b.factors) for a, b in combinations(mains, 2)]
        products = dict.fromkeys([(term, ONE) for term in extras], False) | products
        controls = list(dict.fromkeys([b for _, b in products] + joined))
        listed = [t for t in controls if t.factors and not any(f.is_bend for f in t.factors)]
        if layout.style != "linear":
            controls += _slopes_by_group(groups, controls)
        tails = tail_terms(listed, self.tails)
        self.check_size(
            sum(term.width for term in controls) * (1 + sum(main.width for main in mains))
            + sum(a.width * b.width for a, b in products if a.factors and a not in mains),
            [*controls, *(a for a, _ in products)],
        )
        self.make_bases([a for a, _ in products], controls + tails)
        moving, static = self.moving, self.static
        bent = self.add_bends(mains) if layout.style != "linear" else 0
        precision = self.listed_precision(listed, mains)
        static.add_remainders()
        learned = []
        if layout.style == "auto":
            learned = learn_terms(layout, self.maker, moving, static, splines)
            static.extend([each.term for each in learned])
        grid = Grid(moving, static)
        for main in (ONE, *mains):
            grid.held[moving.positions(main)] = True
        for each in learned:
            grid.place(each.term, each.free, each.beside)
        for term in tails:
            grid.place(term, False, [main for main in mains if self._meets(term, main)])
        for (a, b), free in products.items():
            if free or a.factors:  # every control already stands alone
                grid.add(a, b, free)
        features = [*mains, *(self.term(*term.factors) for term in written), *groups]
        features += [term for term in joined if not term.factors[0].is_bend]
        features = [unclipped(term, self.tails) for term in features]
        text = _describe(layout, static.width - 1, bent)
        surface = next((each for each in learned if each.modified is not None), None)
        return replace(
            grid.dictionary(self.arms, features, text),
            found={each.text: each.variables for each in filter(None, [surface, *learned])},
            far=tuple(factor.label for factor in self.tails),
            written=(*listed, *tails),
            listed_precision=precision,
            stratifying=() if precision or layout.scales else self._stratifying(listed, mains),
            surface=surface and surface.term,
            modified=(surface and surface.modified) or 0.0,
        )

    def _stratifying(self, listed: list[Term], mains: list[Term]) -> tuple[Term, ...]:
        """Give the factors whose levels each get an effect of their own, if the rows allow it."""
        factors = [
            t for t in listed if t.width > 2 and all(f.levels is not None for f in t.factors)
        ]
        if self.layout.own_slopes and self.arms:
            fewest = min(np.bincount(arm.codes(self.pilot)[self.used]).min() for arm in self.arms)
            if MIN_ROWS_PER_COLUMN * sum(t.width for t in listed) <= fewest:
                factors = listed
        count = sum(t.width for t in listed) + sum(
            t.width * m.width for t in factors for m in mains
        )
        room = min(self.maker.sample.n / ROWS_PER_LISTED, MAX_DENSE_COLUMNS / 2)
        return tuple(factors) if count <= room else ()

    def _meets(self, tail: Term, main: Term) -> bool:
        """Tell whether each arm has enough of a tail's rows to show an effect of their own."""
        rows, (factor,) = tail.matrix(self.pilot).any(axis=0), main.factors
        if factor.levels is None:
            return bool(rows.sum() >= 2 * FEWEST_ROWS)
        counts = np.bincount(factor.codes(self.pilot), rows, len(factor.levels))
        return bool(counts.min() >= FEWEST_ROWS)

    def add_bends(self, mains: list[Term]) -> int:
        """Let plain continuous controls bend, and count those that do."""
        static = self.static
        bent = {term.roots for term in static.terms if term.factors[0].is_bend}
        candidates = [
            term
            for term in static.terms
            if term.width == len(term.factors) == 1
            and not (term.has_levels or term.factors[0].is_tail)
            and not (term.roots in bent or static.parents(term))
            and len(static.own_positions(term))
            and not is_binary(term.matrix(self.pilot)[0])
        ]
        if not candidates:
            return 0
        positions = np.concatenate([static.positions(term) for term in candidates]) - 1
        values = [static.pilot_values(slice(1, None)), self.moving.pilot_values_of(mains)]
        values.append(self.outcome)
        if self.layout.training is not None:
            values = [centred(each[..., self.used]) for each in values]
        chosen = choose_bends(values[0], positions, *values[1:])
        bends = [bend(candidates[i].factors[0], self.pilot, CONTROL_KNOTS) for i in chosen]
        terms = [Term((factor,)) for factor in bends if factor is not None]
        static.extend(terms)
        return len(terms)


def _slopes_by_group(groups: list[Term], controls: list[Term]) -> list[Term]:
    """Confounding that cancels over all rows need not cancel within a group, so each group gets
    its own slopes, where those are few enough to fit quickly."""
    plain = [t for t in controls if len(t.factors) == 1 and not t.factors[0].is_bend]
    slopes = [
        Term(group.factors + term.factors)
        for group in groups
        for term in plain
        if term.variables != group.variables
    ]
    return slopes if sum(term.width for term in slopes) <= GROUP_SLOPES else []


def _full_rank_terms(terms: list[Term], intercept: bool) -> Iterator[tuple[Term, Term]]:
    """Yield each written term with its parts as patsy codes them, less what earlier terms span."""
    reduced = cache(contrast_coded)
    spanned: dict[frozenset[Factor], set[frozenset[Factor]]] = defaultdict(set)
    if intercept:
        spanned[frozenset()].add(frozenset())
    for term in sorted(terms, key=lambda term: len(term.factors)):
        discrete = [factor for factor in term.factors if factor.levels is not None]
        seen = spanned[frozenset(term.factors) - set(discrete)]
        # Each part maps its factors to whether they keep every level.
        parts = [
            dict.fromkeys(subset, False)
            for size in range(len(discrete) + 1)
            for subset in combinations(discrete, size)
            if frozenset(subset) not in seen
        ]
        seen.update(frozenset(part) for part in parts)
        while _absorb_one(parts):
            pass
        for part in parts:
            kept = [factor for factor in term.factors if factor.levels is None or factor in part]
            coded = Term(tuple(f if part.get(f, True) else reduced(f) for f in kept))
            if coded.width:
                yield term, coded


def _absorb_one(parts: list[dict[Factor, bool]]) -> bool:
    """Merge a part into one with one more factor, which then keeps every level."""
    for i, short in enumerate(parts):
        for long in parts[i + 1 :]:
            if len(long) == len(short) + 1 and short.items() <= long.items():
                long[next(factor for factor in long if factor not in short)] = True
                del parts[i]
                return True
    return False


def _describe(layout: Layout, controls: int, bent: int) -> str:
    names = [*layout.arms, *(scale.label for scale in layout.scales.values())]
    splines = [f"a spline in {scale.label}" for scale in layout.scales.values()]
    parts = ["a constant", *layout.arms, *splines]
    text = f"It holds {listing(parts, len(parts))}"
    if controls:
        text += f", and {controls:,} column{'s' * (controls > 1)} of the controls"
        text += f", alone and times {listing(names, len(names))}" * bool(names)
    return text + f"; {bent} of the controls may bend" * bool(bent)


def build_dictionary(layout: Layout, maker: FactorMaker, pilot_outcome: np.ndarray) -> Dictionary:
    builder = _Builder(layout, maker, pilot_outcome)
    return builder.expanded() if builder.tidy else builder.as_written()
