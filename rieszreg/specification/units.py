"""Whether the absorbed columns make a panel, and which of them may be its sampled units.

Only values decide, never a column's name or its place in the formula.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import fdtri

from rieszreg.data import columns
from rieszreg.learners.folds import combine, is_nested
from rieszreg.limits import HELD_VALUES, MANY_ROWS, MIN_ARM, MIN_DEFAULT_CLUSTERS, ROUNDING
from rieszreg.plan import Choice
from rieszreg.solvers.effects import FixedEffects, in_fixed_order
from rieszreg.specification.dependence import Survey
from rieszreg.specification.levels import Parts, level_means, within
from rieszreg.specification.specification import Specification

_SHORT = 15  # rows in a level; longer ones of uneven size are taken for blocks, not units
_STRAY = 0.02  # the share of rows, or of the treatment's variance, that may break a pattern
_CHANCE = 1e-3  # the level of an F test
_UNEVEN_NOISE = 1.25  # a margin on its limit: it rejects too often where small cells vary more
# Shares of the treatment's variance. A job code among the controls may well hold the smaller one.
_BETWEEN, _BETWEEN_IF_WRITTEN = 0.25, 0.1
_CLEARLY = 0.1  # a serial correlation; sorted units show a smaller one within each period
CLUSTERED_BY = "Clustered by"


def repeats_evenly(sizes: np.ndarray) -> bool:
    """Tell whether levels are more alike in size than chance would make them.

    A few random levels sometimes pass. Clustering on those costs only precision, whereas a stricter
    test misses slightly unbalanced panels, whose errors are then far too small.
    """
    return bool(sizes.var() < (sizes.mean() - 1) / 2)


def _persistence(values: np.ndarray, level: np.ndarray) -> float:
    """Give a lower limit for the correlation of each value with the next one of its level."""
    order = np.argsort(level, kind="stable")
    left, level = within(values, level)[order], level[order]
    follows = level[1:] == level[:-1]
    if not follows.any() or left @ left <= ROUNDING**2 * (values @ values):
        return -np.inf
    # Taking out a level's mean makes independent values look opposed, by one over their number.
    others = np.maximum(np.bincount(level) - 1, 1)[level[1:]]
    products = left[1:] * (left[:-1] + left[1:] / others)
    return float(products[follows].sum() / (left @ left) - 3 / np.sqrt(follows.sum()))


def _fixes(cell: np.ndarray, treatment: np.ndarray) -> bool:
    """Tell whether nearly every cell has one row, or one value of the treatment."""
    spare, left = len(cell) - cell.max() - 1, within(treatment, cell)
    return bool(spare <= _STRAY * len(cell) or left @ left <= _STRAY * spare * treatment.var())


def _columns_of(specification: Specification, factors: Sequence[Parts]) -> list[str]:
    """List the factors' parts. A combination stands for itself only if its parts are too coarse."""
    names: list[str] = []
    for parts in factors:
        names += parts
        if all(specification.codes(part).max() + 1 < MIN_DEFAULT_CLUSTERS for part in parts):
            names.append("^".join(parts))
    return names


class _Layout:
    """The absorbed columns, the finest first, beside the treatments and the outcomes."""

    def __init__(self, specification: Specification, listed: Sequence[Parts]) -> None:
        self.specification, self.sample = specification, specification.sample
        self.written = _columns_of(specification, specification.formula.absorbed_parts)
        names = list(dict.fromkeys([*self.written, *_columns_of(specification, listed)]))
        codes = list(map(specification.codes, names))
        self.codes = {names[i]: codes[i] for i in in_fixed_order(codes)}
        self.counts = {name: int(own.max()) + 1 for name, own in self.codes.items()}

    @cached_property
    def treatments(self) -> list[np.ndarray]:
        """They are numbers, of which labels count in order of appearance."""
        given = self.specification.treatments.values()
        return [columns.numbers(pd.factorize(v)[0] if columns.is_labels(v) else v) for v in given]

    def _crossed(self, a: str, b: str) -> bool:
        first, second = self.codes[a], self.codes[b]
        return not (is_nested(first, second) or is_nested(second, first))

    def _some_levels(self, name: str) -> np.ndarray:
        """Give the rows of enough whole levels to show a pattern."""
        codes = self.codes[name]
        step = min(len(codes) // MANY_ROWS, self.counts[name] // MIN_DEFAULT_CLUSTERS)
        return np.flatnonzero(codes % max(step, 1) == 0)

    def _noise(self, rows: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
        """Give the outcomes on some rows, less the treatments' slopes and the factors' effects."""
        outcomes = self.specification.outcome_values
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
            values = self.sample.column(other)[rows]
            date = columns.codes(values, columns.levels(values)).astype(np.int64)
            unit = pd.factorize(self.codes[name][rows])[0]
            cells, cell = np.unique(unit * (date.max() + 1) + date, return_inverse=True)
            level = cells // (date.max() + 1)
            each = [_persistence(level_means(line, cell), level) for line in noise]
            found.append(sum(each) / len(each))
        return max(found)

    def _dates(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the codes, on some rows, of each column that could date the rows of a level."""
        yield from (self.codes[other][rows] for other in self.codes if other != name)
        formula, most = self.specification.formula, 2 * np.bincount(self.codes[name]).max()
        apart = {*self.codes, *formula.in_calls}
        controls = [control for control in formula.in_controls if control not in apart]
        first = self.sample.subset(rows[: 4 * most]).gather(controls)
        few = [n for n, values in first.items() if 1 < len(pd.unique(values)) <= most]
        batch = HELD_VALUES // len(rows) + 1
        for start in range(0, len(few), batch):
            for values in self.sample.subset(rows).gather(few[start : start + batch]).values():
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
        if any(within(d, codes).var() < (1 - least) * spare * d.var() for d in self.treatments):
            return True
        if is_written:
            return bool(sizes.mean() < _SHORT or repeats_evenly(sizes))
        # Even levels may be blocks too, but one slope loses little by clustering on those.
        by_level = any(e.localization.by_level for e in self.specification.estimands)
        return repeats_evenly(sizes) and not by_level

    def _has_cells(self, a: str, b: str) -> bool:
        """Tell whether two factors' pairs were sampled or treated as such, as states in each year
        are, and ages in each job are not."""
        rows = self._some_levels(a)
        effects = FixedEffects([self.codes[a], self.codes[b]]).on(rows)
        cell = combine(effects.codes, len(rows))
        between, spare = cell.max() + 2 - effects.count, len(rows) - cell.max() - 1
        if min(between, spare) <= 0:
            return False
        limit = fdtri(between, spare, 1 - _CHANCE) * between / spare
        for left in (effects.within(treatment[rows]) for treatment in self.treatments):
            inside = np.sum(within(left, cell) ** 2)
            if left @ left - inside > _UNEVEN_NOISE * limit * inside:
                return True
        return repeats_evenly(np.bincount(cell))

    def is_panel(self, names: Sequence[str]) -> bool:
        """`names` holds the columns that have enough levels to cluster by."""
        if any(self._is_dated(name) or self._holds_series(name) for name in names):
            return True
        return any(self._crossed(a, b) and self._has_cells(a, b) for a, b in combinations(names, 2))


def with_units(
    specification: Specification, listed: Sequence[Parts], has_small_levels: bool
) -> Specification:
    """Settle the column that folds keep whole, and those by which errors may be clustered.

    `listed` holds the factors that were absorbed from among the controls.
    """
    layout = _Layout(specification, listed)
    many = [name for name, count in layout.counts.items() if count >= MIN_DEFAULT_CLUSTERS]
    # Fewer will do to cluster by, where the outcome is seen to persist in them.
    possible = [name for name, count in layout.counts.items() if count >= MIN_ARM]
    # Strata are all in the sample, and so are no sampled units.
    fixed = isinstance(specification.dependence, Survey) and any(
        Survey.are_strata(layout.codes[name], specification.sample) for name in possible[:1]
    )
    if specification.clusters or fixed or not layout.is_panel(many or possible):
        crowded = many and (has_small_levels or layout.written)
        return _unclustered(specification.choosing(panel=many[0] if crowded else None))
    # Units mostly outnumber periods. Where they do not, the outcome's lasting shocks show it.
    units = many[:1]
    if len(possible) > 1:
        lasting = {name: layout.persistence(name) for name in possible}
        best = max(lasting, key=lasting.__getitem__)
        if lasting[best] > _CLEARLY + max([0.0, *(lasting[name] for name in units)]):
            units = [best]
    candidates = () if specification.unclustered else tuple(dict.fromkeys([*units, *many]))
    specification = specification.choosing(panel=units[0] if units else None, candidates=candidates)
    return specification if candidates else _unclustered(specification)


def _unclustered(specification: Specification) -> Specification:
    """Record why the absorbed factors are no clusters, where a user might expect them to be."""
    is_expected = specification.panel is not None or bool(specification.formula.absorbed)
    if specification.clusters or specification.unclustered or not is_expected:
        return specification
    why = "have too few levels" if specification.panel is None else "do not look like units"
    reason = f"Errors are not clustered, since the absorbed factors {why}."
    return specification.choosing(Choice(CLUSTERED_BY, "nothing", reason, "cluster=", False))
