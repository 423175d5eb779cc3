"""A list of terms as a matrix: a constant first, then each term's columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import combinations, product

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.additions import near_dependences
from rieszreg.dictionary.factors import Factor
from rieszreg.dictionary.matrices import Matrix, lengths, observations, one_hot, stack, times
from rieszreg.limits import ROUNDING
from rieszreg.solvers.gram import pseudo_inverse

SPARSE_WIDTH = 64  # a factor with more levels has sparse columns


class Term:
    """A term is a product of factors. With none, it is the constant.

    `roots` holds its variables, with a stored power such as `agesq` counted as its base.
    """

    def __init__(self, factors: tuple[Factor, ...] = ()) -> None:
        # These are read many times for each control, so they are worked out once.
        self.factors, self.width = factors, 1
        self.variables: frozenset[str] = frozenset()
        self.roots: frozenset[str] = frozenset()
        self.has_levels = self.is_learned = self.is_sparse = False
        for factor in factors:
            self.width *= factor.width
            self.variables |= factor.variables
            self.roots |= {factor.power_of} if factor.power_of else factor.variables
            self.has_levels |= factor.levels is not None
            self.is_learned |= bool(factor.choices)
            self.is_sparse |= factor.levels is not None and factor.width > SPARSE_WIDTH

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.factors == other.factors

    def __hash__(self) -> int:
        return hash(self.factors)

    @property
    def label(self) -> str:
        return ":".join([factor.label for factor in self.factors])

    def order(self) -> tuple[object, ...]:
        """Lower-order terms sort first, whatever the order in which they were written."""
        written = sum([factor.label not in self.roots for factor in self.factors])
        bends, label = sum([factor.is_bend for factor in self.factors]), self.label
        return len(self.roots), len(self.factors), bends, written, len(label), label

    def names(self) -> list[str]:
        return [":".join(parts) for parts in product(*(f.names() for f in self.factors))]

    def matrix(self, rows: Rows) -> np.ndarray:
        matrices = [factor.matrix(rows) for factor in self.factors]
        return reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[1]), matrices)

    def sparse_matrix(self, rows: Rows) -> Matrix:
        widest = max((f for f in self.factors if f.levels is not None), key=lambda f: f.width)
        assert widest.levels is not None
        dummies = one_hot(widest.codes(rows), len(widest.levels))
        if widest.coding is not None:
            dummies = widest.coding @ dummies
        others = Term(tuple(factor for factor in self.factors if factor is not widest))
        if not others.factors:
            return dummies
        matrix = stack([times(dummies, other) for other in others.matrix(rows)])
        order = np.arange(self.width).reshape([f.width for f in (*others.factors, widest)])
        return matrix[np.moveaxis(order, -1, self.factors.index(widest)).ravel()]


def _centred(factor: Factor, pilot: Rows) -> Factor:
    centre = factor.matrix(pilot).mean(axis=1, keepdims=True)
    return replace(factor, evaluate=lambda rows: factor.evaluate(rows) - centre)


@dataclass
class _Placed:
    """Where a term's columns are, and how they are centred and cleared of lower-order terms."""

    term: Term  # as it is evaluated
    span: slice
    parents: list[Term] = field(default_factory=list)
    centre: np.ndarray | float = 0.0
    against: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    slopes: np.ndarray | None = None
    rotation: np.ndarray | None = None


class Basis:
    """With `tidy`, columns are centred, lose their lower-order parts, and are not repeated.

    A lasso depends on how columns are coded: standardized year and year² are nearly one column.
    `absorbed` names the fixed effects, with a^b for a pair.
    """

    def __init__(
        self,
        terms: Iterable[Term],
        pilot: Rows,
        tidy: bool,
        whole: bool,
        absorbed: Collection[str] = (),
    ) -> None:
        self._pilot, self.tidy, self._whole = pilot, tidy, whole
        self._absorbed = absorbed
        self._placed: dict[Term, _Placed] = {}
        self._by_variable: dict[str, list[Term]] = defaultdict(list)
        self._values = np.ones((1, columns.length(pilot)))
        self._useful = np.ones(1, bool)
        ordered = sorted(dict.fromkeys(term for term in terms if term.factors), key=Term.order)
        self._sparse = [term for term in ordered if term.is_sparse]
        self._sparse_evaluated = [self._as_evaluated(term) for term in self._sparse]
        self.is_sparse = bool(self._sparse)
        self.extend([term for term in ordered if not term.is_sparse])

    def _as_evaluated(self, term: Term) -> Term:
        """A county's dummy times the year is nearly the dummy itself, unless the year is centred.
        That keeps the span only beside the lower-order terms, or the absorbed county."""
        numeric = [factor for factor in term.factors if factor.levels is None]
        if not (numeric and term.has_levels):
            return term
        levels = {name for f in term.factors if f not in numeric for name in f.variables}
        spanned = len(numeric) == 1 and any(levels <= {a, *a.split("^")} for a in self._absorbed)
        if self.tidy and term.is_sparse and not spanned:
            held = {frozenset(other.factors) for other in self._sparse}
            removed = (part for i in range(len(numeric)) for part in combinations(numeric, i + 1))
            spanned = all(frozenset(term.factors).difference(part) in held for part in removed)
        if not spanned:
            return term
        return Term(tuple(_centred(f, self._pilot) if f in numeric else f for f in term.factors))

    def add_remainders(self) -> None:
        """Where other columns nearly determine one, add what they leave of it."""
        live = np.flatnonzero(self._live)[1:]
        single = {
            placed.span.start: term
            for term, placed in self._placed.items()
            if term.width == 1 and not term.factors[0].is_tail
        }
        candidates = np.flatnonzero(np.isin(live, list(single)))
        if len(live) < 2 or not len(candidates):
            return
        against = {}
        for column, others in near_dependences(self._values[live], candidates).items():
            source = single[live[column]]
            first, *rest = source.factors
            term = Term((replace(first, label=f"remainder of {first.label}"), *rest))
            against[term] = np.union1d(live[others], self._placed[source].against)
        if against:
            self.extend(list(against), against)

    def extend(self, terms: list[Term], against: Mapping[Term, np.ndarray] | None = None) -> None:
        """Add terms, cleared of the columns in `against`, or else of their lower-order parts."""
        first, more = len(self._values), sum(term.width for term in terms)
        self._values = np.concatenate([self._values, np.empty((more, self._values.shape[1]))])
        self._useful = np.append(self._useful, np.ones(more, bool))
        new, spans, stop = self._values[first:], [], 0
        with np.errstate(over="ignore", invalid="ignore"):
            for term in terms:
                start, stop = stop, stop + term.width
                placed = _Placed(self._as_evaluated(term), slice(first + start, first + stop))
                self._placed[term] = placed
                new[start:stop] = placed.term.matrix(self._pilot)
                spans.append(slice(start, stop))
        largest = np.maximum(new.max(axis=1), -new.min(axis=1))
        largest = np.maximum.reduceat(largest, [span.start for span in spans])
        for term, value in zip(terms, largest.tolist(), strict=True):
            columns.check_magnitude(value, term.label)
        if self.tidy:
            centres = new.mean(axis=1, keepdims=True)
            new -= centres
            size = lengths(new)
            flat = size <= 1e-14 * np.sqrt(new.shape[1]) * np.abs(centres[:, 0])
            self._useful[first:] = ~flat
            if not self._whole:  # a dummy that is constant on the pilot may vary in the other rows
                self._useful[first:] |= (centres[:, 0] == 0) | (centres[:, 0] == 1)
            for term, own in zip(terms, spans, strict=True):
                placed = self._placed[term]
                placed.centre = centres[own]
                if against is not None:
                    placed.against = against[term]
                elif not term.is_learned:  # the search chose those to stand alone
                    self._find_parents(term)
                if len(placed.against) or term.width > 1:
                    self._clear(placed, size[own], flat[own])
        self._original = self._originals()
        self._live = self._useful & (self._original == np.arange(first + more))
        self._position = np.cumsum(self._live) - 1
        self.dense_width = int(self._live.sum())

    def _find_parents(self, term: Term) -> None:
        placed = self._placed[term]
        earlier = dict.fromkeys(t for name in sorted(term.roots) for t in self._by_variable[name])
        placed.parents = [t for t in earlier if t.roots <= term.roots]
        for name in term.roots:
            self._by_variable[name].append(term)
        if placed.parents:
            against = np.r_[tuple(self._placed[parent].span for parent in placed.parents)]
            placed.against = against[self._useful[against]]

    def _clear(self, placed: _Placed, size: np.ndarray, flat: np.ndarray) -> None:
        """Take from a term's centred columns what its parents and its earlier columns explain."""
        term, block = placed.term, self._values[placed.span]
        if len(placed.against):
            lower = self._values[placed.against]
            placed.slopes = block @ lower.T @ pseudo_inverse(lower @ lower.T)
            block -= placed.slopes @ lower
        if term.width > 1 and not (term.has_levels or term.is_learned):
            placed.rotation = _gram_schmidt(block, size)
        if placed.slopes is not None or placed.rotation is not None:
            self._useful[placed.span] &= flat | (lengths(block) > ROUNDING * size)

    def _originals(self) -> np.ndarray:
        """Give the first column of which each is a multiple, found by their random projections."""
        values, original = self._values, np.arange(len(self._values))
        if not self.tidy:
            return original
        size = lengths(values)
        candidates = np.flatnonzero(self._useful & (size > 0))
        probe = np.random.default_rng(0).standard_normal(values.shape[1])
        key = np.abs(values @ probe)[candidates] / size[candidates]
        order = np.argsort(key)
        for i in np.flatnonzero(np.diff(key[order]) < 1e-7):
            a, b = original[candidates[order[i : i + 2]]]
            if abs(values[a] @ values[b]) > (1 - 1e-12) * size[a] * size[b]:
                original[original == max(a, b)] = min(a, b)
        return original

    def narrowed(self, kept: np.ndarray) -> Basis:
        """Copy the basis with just the marked dense columns, for `matrix` to evaluate no others."""
        narrow = copy(self)
        narrow.dense_width = int(kept.sum())
        narrow._placed = dict(self._placed)
        narrow._live = self._live.copy()
        narrow._live[self._live] = kept
        needed = narrow._live.copy()
        for term, placed in reversed(self._placed.items()):
            if needed[placed.span].any():
                needed[placed.against] = True
            else:
                del narrow._placed[term]
        return narrow

    def forget_pilot(self) -> None:
        del self._pilot, self._values

    def pilot_values(self, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Give the dense columns at these positions, over (columns, pilot rows)."""
        return self._values[np.flatnonzero(self._live)[positions]]

    def pilot_values_of(self, terms: Iterable[Term]) -> np.ndarray:
        """Give the columns of those terms that are dense, over (columns, pilot rows)."""
        positions = {j for term in terms if not term.is_sparse for j in self.positions(term)}
        return self.pilot_values(np.array(sorted(positions), int))

    @property
    def width(self) -> int:
        return self.dense_width + sum(term.width for term in self._sparse)

    @property
    def terms(self) -> list[Term]:
        return [*self._placed, *self._sparse]

    @property
    def factors(self) -> list[Factor]:
        return [factor for term in self.terms for factor in term.factors]

    def terms_in(self, variables: frozenset[str]) -> list[Term]:
        """The dense terms of one factor that are made from just these variables."""
        terms = self._by_variable.get(min(variables), [])
        return [term for term in terms if len(term.factors) == 1 and term.variables == variables]

    def parents(self, term: Term) -> list[Term]:
        return self._placed[term].parents if term in self._placed else []

    def learned_positions(self) -> list[int]:
        """List the columns of the terms that the search found."""
        return [j for term in self.terms if term.is_learned for j in self.positions(term)]

    def positions(self, term: Term) -> np.ndarray:
        """Find the columns that stand for a term. For a repeated column, that is its original."""
        if not term.factors:
            return np.zeros(1, int)
        if term.is_sparse:
            before = self._sparse[: self._sparse.index(term)]
            return self.dense_width + sum(t.width for t in before) + np.arange(term.width)
        own = self._original[self._placed[term].span]
        return self._position[own[self._live[own]]]

    def own_positions(self, term: Term) -> np.ndarray:
        """Find a dense term's columns that repeat no earlier one."""
        span = self._placed[term].span
        return self._position[span][self._live[span]]

    def names(self) -> list[str]:
        dense = ["1", *(name for term in self._placed for name in term.names())]
        live = [name for name, kept in zip(dense, self._live, strict=True) if kept]
        return live + [name for term in self._sparse for name in term.names()]

    def matrix(self, rows: Rows, n: int) -> Matrix:
        """Evaluate the basis on n rows, over (width, n)."""
        parts = self.parts(rows, n)
        return stack(parts) if self._sparse else parts[0]

    def parts(self, rows: Rows, n: int, order: np.ndarray | None = None) -> list[Matrix]:
        """Give the dense columns and then any sparse ones, each over (columns, n).

        `order` puts the rows in another order.
        """
        values = self.dense_part(rows, n, order)
        if not self._sparse:
            return [values]
        rest = stack([term.sparse_matrix(rows) for term in self._sparse_evaluated])
        return [values, rest if order is None else observations(rest, order)]

    def dense_part(self, rows: Rows, n: int, order: np.ndarray | None = None) -> np.ndarray:
        values = np.empty((len(self._live), n))
        values[0] = 1.0
        for placed in self._placed.values():
            block, raw = values[placed.span], placed.term.matrix(rows)
            if order is None:
                np.subtract(raw, placed.centre, out=block)
            else:  # the default mode would write through a buffer
                (raw - placed.centre).take(order, axis=1, out=block, mode="wrap")
            if placed.slopes is not None:
                block -= placed.slopes @ values[placed.against]
            if placed.rotation is not None:
                block[:] = placed.rotation @ block
        return values[self._live] if self.dense_width < len(values) else values


def _gram_schmidt(block: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Make the rows of `block` orthogonal in place, and return the matrix that does so."""
    rotation = np.eye(len(block))
    for i, row in enumerate(block[:-1]):
        square = row @ row
        if square > (ROUNDING * size[i]) ** 2:
            slopes = (block[i + 1 :] @ row / square)[:, None]
            block[i + 1 :] -= slopes * row
            rotation[i + 1 :] -= slopes * rotation[i]
    return rotation
