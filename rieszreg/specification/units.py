"""Whether the absorbed columns make a panel, and which of them may be its sampled units.

Only values decide, never a column's name or its place in the formula.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import fdtri

from rieszreg.data import columns
from rieszreg.data.columns import Values
from rieszreg.formula.expression import Expression
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import MANY_ROWS, MIN_DEFAULT_CLUSTERS
from rieszreg.plan import Choice
from rieszreg.solvers.effects import FixedEffects, in_fixed_order
from rieszreg.specification.dependence import Survey
from rieszreg.specification.specification import Specification

_FEWEST_UNITS = 5  # to cluster by, where the outcome is seen to persist in them
_SHORT = 15  # rows in a level; clustering by shorter ones costs little
_MOST_DATES = 20  # controls to try as the time
_STRAY = 0.02  # the share of rows, or of the treatment's variance, that may break a pattern
_CHANCE, _UNEVEN_NOISE = 1e-3, 1.25  # the level of an F test, and a margin on its limit
_BETWEEN, _BETWEEN_IF_WRITTEN = 0.25, 0.1  # shares of the treatment's variance
_CLEARLY = 0.1  # a serial correlation, beyond three standard errors
CLUSTERED_BY = "Clustered by"


def repeats_evenly(sizes: np.ndarray) -> bool:
    """Tell whether levels are more alike in size than chance would make them."""
    return bool(sizes.var() < (sizes.mean() - 1) / 2)


def _amounts(values: Values) -> np.ndarray:
    """Give numbers for any column. Labels count in order of appearance."""
    if columns.is_labels(values):
        return pd.factorize(values.codes)[0].astype(float)
    return columns.numbers(values)


def _net(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return values - (np.bincount(codes, values) / np.bincount(codes))[codes]


def _persistence(values: np.ndarray, level: np.ndarray) -> float:
    """Give a lower limit for the correlation of each value with the next one of its level."""
    order = np.argsort(level, kind="stable")
    left, level = _net(values, level)[order], level[order]
    follows = level[1:] == level[:-1]
    if not follows.any() or left @ left <= 1e-20 * (values @ values):
        return -np.inf
    # Taking out a level's mean makes independent values look opposed, by one over their number.
    others = np.maximum(np.bincount(level) - 1, 1)[level[1:]]
    products = left[1:] * (left[:-1] + left[1:] / others)
    return float(products[follows].sum() / (left @ left) - 3 / np.sqrt(follows.sum()))


def _fixes(cell: np.ndarray, treatment: np.ndarray) -> bool:
    """Tell whether nearly every cell has one row, or one value of the treatment."""
    spare, left = len(cell) - cell.max() - 1, _net(treatment, cell)
    return bool(spare <= _STRAY * len(cell) or left @ left <= _STRAY * spare * treatment.var())


@dataclass(frozen=True)
class _Layout:
    """The absorbed columns, the finest first, beside the treatments and the outcomes."""

    specification: Specification
    codes: dict[str, np.ndarray]
    written: frozenset[str]  # those of the formula's third part

    def count(self, name: str) -> int:
        return int(self.codes[name].max()) + 1

    @cached_property
    def treatments(self) -> list[np.ndarray]:
        return list(map(_amounts, self.specification.treatments().values()))

    def _crossed(self, a: str, b: str) -> bool:
        first, second = self.codes[a], self.codes[b]
        return not (is_nested(first, second) or is_nested(second, first))

    def _some_levels(self, name: str) -> np.ndarray:
        """Give the rows of enough whole levels to show a pattern."""
        codes = self.codes[name]
        step = min(len(codes) // MANY_ROWS, self.count(name) // MIN_DEFAULT_CLUSTERS)
        return np.flatnonzero(codes % max(step, 1) == 0)

    def _noise(self, rows: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
        """Give the outcomes on some rows, less the treatments' slopes and the factors' effects."""
        specification = self.specification
        outcomes = list(specification.sample.gather(specification.outcomes).values())
        values = np.array([line[rows] for line in (*outcomes, *self.treatments)], float)
        values -= values.mean(axis=1, keepdims=True)
        y, d = np.split(FixedEffects(factors).on(rows).within(values), [len(outcomes)])
        return y - np.linalg.lstsq(d.T, y.T, rcond=None)[0].T @ d if len(d) else y

    def persistence(self, name: str) -> float:
        """Tell how far shocks to the outcomes last in a level, along any other column's values."""
        rows, found = self._some_levels(name), [-np.inf]
        others = [other for other in self.codes if self._crossed(name, other)]
        for other in others:
            noise = self._noise(rows, [self.codes[name], self.codes[other]])
            values = self.specification.sample.column(other)[rows]
            date = columns.codes(values, columns.levels(values)).astype(np.int64)
            unit = pd.factorize(self.codes[name][rows])[0]
            cells, cell = np.unique(unit * (date.max() + 1) + date, return_inverse=True)
            means = [np.bincount(cell, line) / np.bincount(cell) for line in noise]
            each = [_persistence(line, cells // (date.max() + 1)) for line in means]
            found.append(sum(each) / len(each))
        return max(found)

    def _dates(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the codes, on some rows, of each column that could date the rows of a level."""
        formula, sample = self.specification.formula, self.specification.sample
        yield from (self.codes[other][rows] for other in self.codes if other != name)
        most = 2 * np.bincount(self.codes[name]).max()
        controls = [n for n in formula.variables_of(formula.controls.terms) if n not in self.codes]
        in_calls = {n for call in formula.calls for n in call.variables}
        first = sample.subset(rows[: 4 * most]).gather(n for n in controls if n not in in_calls)
        few = [n for n, values in first.items() if 1 < len(pd.unique(values)) <= most]
        for start in range(0, len(few), _MOST_DATES):
            for values in sample.subset(rows).gather(few[start : start + _MOST_DATES]).values():
                codes = pd.factorize(values)[0]
                if codes.max() < most:
                    yield codes

    def _is_dated(self, name: str) -> bool:
        """Tell whether a level and a date fix the treatment, as a state and a year fix a law."""
        rows = self._some_levels(name)
        unit = pd.factorize(self.codes[name][rows])[0]
        return any(
            _fixes(combine([unit, date], len(rows)), treatment[rows])
            for date in self._dates(name, rows)
            for treatment in self.treatments
        )

    def _holds_series(self, name: str) -> bool:
        """Tell whether a factor with no dates beside it holds units, and not ages or blocks.

        Clusters matter where a treatment lasts in its unit, and much of it then lies between units.
        """
        codes, is_written = self.codes[name], name in self.written
        sizes, least = np.bincount(codes), _BETWEEN_IF_WRITTEN if is_written else _BETWEEN
        spare = (len(codes) - len(sizes)) / (len(codes) - 1)
        if any(_net(d, codes).var() < (1 - least) * spare * d.var() for d in self.treatments):
            return True
        if is_written:
            return bool(sizes.mean() < _SHORT or repeats_evenly(sizes))
        # Even levels may be blocks too, but one slope loses little by clustering on those.
        calls = self.specification.estimands() if repeats_evenly(sizes) else []
        return bool(calls) and not any(e.localization.by_level for call in calls for e in call)

    def _has_cells(self, a: str, b: str) -> bool:
        """Tell whether two factors' pairs were sampled or treated as such, as states in each year
        are, and ages in each job are not."""
        rows = self._some_levels(a)
        effects = FixedEffects([self.codes[a], self.codes[b]]).on(rows)
        cell = combine(effects.codes, len(rows))
        between, within = cell.max() + 2 - effects.count, len(rows) - cell.max() - 1
        if min(between, within) <= 0:
            return False
        limit = fdtri(between, within, 1 - _CHANCE) * between / within
        for left in (effects.within(treatment[rows]) for treatment in self.treatments):
            inside = np.sum(_net(left, cell) ** 2)
            if left @ left - inside > _UNEVEN_NOISE * limit * inside:
                return True
        return repeats_evenly(np.bincount(cell))

    def is_panel(self, names: Sequence[str]) -> bool:
        """`names` holds the columns that have enough levels to cluster by."""
        if any(self._is_dated(name) or self._holds_series(name) for name in names):
            return True
        return any(self._crossed(a, b) and self._has_cells(a, b) for a, b in combinations(names, 2))


def label_of(parts: Sequence[Expression]) -> str:
    return "^".join(part.label for part in parts)


def _columns_of(specification: Specification, factors: Sequence[Sequence[Expression]]) -> list[str]:
    """List the factors' parts. A combination stands for itself only if its parts are too coarse."""
    names: list[str] = []
    for parts in factors:
        names += [part.label for part in parts]
        if all(specification.codes(p.label).max() + 1 < MIN_DEFAULT_CLUSTERS for p in parts):
            names.append(label_of(parts))
    return list(dict.fromkeys(names))


def with_units(
    specification: Specification, listed: Sequence[Sequence[Expression]], has_small_levels: bool
) -> Specification:
    """Settle the column that folds keep whole, and those by which errors may be clustered.

    `listed` holds the factors that were absorbed from among the controls.
    """
    written = _columns_of(specification, specification.formula.absorbed)
    names = list(dict.fromkeys([*written, *_columns_of(specification, listed)]))
    crowded = has_small_levels or bool(written)
    codes = list(map(specification.codes, names))
    ordered = {names[i]: codes[i] for i in in_fixed_order(codes)}
    layout = _Layout(specification, ordered, frozenset(written))
    many = [name for name in ordered if layout.count(name) >= MIN_DEFAULT_CLUSTERS]
    possible = [name for name in ordered if layout.count(name) >= _FEWEST_UNITS]
    # Strata are all in the sample, and so are no sampled units.
    fixed = isinstance(specification.dependence, Survey) and any(
        Survey.are_strata(ordered[name], specification.sample) for name in possible[:1]
    )
    if specification.clusters or fixed or not layout.is_panel(many or possible):
        return _unclustered(replace(specification, panel=many[0] if many and crowded else None))
    # Units mostly outnumber periods. Where they do not, the outcome's lasting shocks show it.
    units = many[:1]
    if len(possible) > 1:
        lasting = {name: layout.persistence(name) for name in possible}
        best = max(lasting, key=lasting.__getitem__)
        if lasting[best] > _CLEARLY + max([0.0, *(lasting[name] for name in units)]):
            units = [best]
    candidates = () if specification.unclustered else tuple(dict.fromkeys([*units, *many]))
    specification = replace(specification, panel=units[0] if units else None, candidates=candidates)
    return specification if candidates else _unclustered(specification)


def _unclustered(specification: Specification) -> Specification:
    """Record why the absorbed factors are no clusters, where a user might expect them to be."""
    is_expected = specification.panel is not None or bool(specification.formula.absorbed)
    if specification.clusters or specification.unclustered or not is_expected:
        return specification
    why = "have too few levels" if specification.panel is None else "do not look like units"
    reason = f"Errors are not clustered, since the absorbed factors {why}."
    return specification.choosing(Choice(CLUSTERED_BY, "nothing", reason, "cluster=", False))
