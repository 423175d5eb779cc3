"""Fixed effects taken out of a split's sums, and put back into its fitted functions.

With D their dummies, b̃ = b − D·A is the dictionary less its fixed effects. A nuisance is b̃′t plus
the fixed effects of its target c. That is the outcome for a regression, and m(W, 1) for a
representer, which is zero for any contrast or slope. The sums for b̃ follow from those for b and
from each level's totals of b, so b̃ itself is never formed.

Nothing about a unit is predicted, so folds can keep units whole. An estimator learns the outcome
less the fixed effects of a linear fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.passes import Functions, Scored, StudyFitter
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense
from rieszreg.exceptions import RieszError, SizeError
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.grams import FoldGrams, SummedCells
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.loadings import Loadings
from rieszreg.learners.nuisances import Functional, Nuisance, Regression
from rieszreg.learners.sums import Sums
from rieszreg.limits import MAX_VALUES, ROUNDING
from rieszreg.solvers.effects import FixedEffects, dummies, numbered_on


def _on_a_constant(functional: Functional, rows: Rows) -> np.ndarray:
    total = np.zeros(columns.length(rows))
    for piece in functional.pieces(rows):
        total += piece.coefficient
    return total


def _on_fixed_effects(study: Study, functional: Functional) -> np.ndarray:
    """Give m(W, 1) on each row: what the functional makes of that row's fixed effects."""
    if functional.stratifies:
        return np.zeros(study.sample.n)
    names = functional.columns or study.reads[:1]
    return np.concatenate(list(study.sample.map(partial(_on_a_constant, functional), names)))


def _target(study: Study, nuisance: Nuisance) -> np.ndarray:
    if isinstance(nuisance, Regression):
        return columns.numbers(study.sample.column(nuisance.column))
    return _on_fixed_effects(study, nuisance.functional)


@dataclass(frozen=True)
class Cells:
    """A cell is the rows of one level in one fold. A level that a fold holds whole is one cell."""

    codes: list[np.ndarray]  # for each factor
    of_rows: np.ndarray  # the same, numbered in one run over (rows, factors)
    level: np.ndarray
    fold: np.ndarray

    @classmethod
    def of(cls, effects: FixedEffects, split: Split, width: int) -> Cells:
        pairs = (codes * split.count + split.fold for codes in effects.factors)
        codes = [(np.cumsum(np.bincount(each) > 0) - 1)[each] for each in pairs]
        cells = numbered_on(codes)
        count = int(cells.max()) + 1
        if count * width > MAX_VALUES:
            raise SizeError(
                f"{effects.count:,} fixed effects and {width:,} columns need {count * width:,} "
                f"totals, past the limit of {MAX_VALUES:,}. Move factors from the controls to the "
                "formula's third part, use fewer controls, or pass dictionary='linear'."
            )
        level, fold = np.empty(count, np.intp), np.empty(count, np.intp)
        level[cells], fold[cells] = effects.levels, split.fold[:, None]
        return cls(codes, cells, level, fold)


def _sum_by_cell(
    dictionary: Dictionary, nuisances: list[Nuisance], folds: int, count: int, blocks: Blocks
) -> tuple[Sums, np.ndarray | slice, np.ndarray]:
    """Give the sums for b, the cells that these rows reach, and Σ w·b in each of those.

    Each row comes with its fold, and then its cells.
    """
    sums, totals = Sums(dictionary, len(nuisances), folds), np.zeros((count, dictionary.size))
    reached = np.zeros(count, bool)
    for block, passed in blocks:
        own, cells = pd.factorize(passed[:, 1:].ravel())
        values = dictionary.product(block.moving, block.static)
        sums.add(block, passed[:, 0].astype(np.int16), nuisances)
        members = dummies(own.reshape(block.n, -1), block.weights, len(cells))
        totals[cells] += dense(members @ values.T)
        reached[cells] = True
    which = slice(None) if reached.all() else np.flatnonzero(reached)
    return sums, which, totals[which]


class Within:
    """It holds one split's fixed effects of the dictionary, and of each nuisance's target."""

    def __init__(self, study: Study, nuisances: Sequence[Nuisance], split: Split) -> None:
        assert study.effects is not None
        self.study, self.effects, self.nuisances = study, study.effects, list(nuisances)
        self.cells = Cells.of(self.effects, split, study.dictionary.size)

    def take_out(self, totals: np.ndarray, grams: np.ndarray, moments: np.ndarray) -> None:
        """Turn each fold's sums for b into those for b̃, in place.

        `totals` is Σ w·b over (cells, dictionary), and `moments` has the nuisances first.
        """
        effects, cells = self.effects, self.cells
        targets = np.array([_target(self.study, each) for each in self.nuisances])
        lines = targets if effects.weights is None else targets * effects.weights
        own = np.array([np.concatenate([np.bincount(f, y) for f in cells.codes]) for y in lines]).T
        into_levels = dummies(cells.level[:, None], None, effects.count)
        self.of_columns = effects.solve(into_levels @ totals)
        self.of_targets = effects.solve(into_levels @ own)
        # Residuals sum to zero in a whole level, so only the factors that folds split need theirs.
        is_whole = bool(cells.codes[0].max() + 1 == effects.finest)
        first = effects.finest * is_whole
        crossed = effects.crossed(cells.of_rows[:, int(is_whole) :] - first, not is_whole)
        left = totals[first:] - crossed @ self.of_columns[first:]
        own_left = own[first:] - crossed @ self.of_targets[first:]
        sizes = np.einsum("kjj->j", grams)
        # A target that is net of some columns already has moments of rounding alone in them.
        rounding = ROUNDING * np.sqrt(np.outer(np.einsum("kn,kn->k", lines, targets), sizes))
        dictionary = self.study.dictionary
        cancels = np.array(
            [[isinstance(n, Regression) or n.functional.stratifies] for n in self.nuisances]
        )
        for k, gram in enumerate(grams):
            held = np.flatnonzero(cells.fold == k)
            raw, cut = totals[held], held[held >= first] - first
            a, c = self.of_columns[cells.level[held]], self.of_targets[cells.level[held]]
            whole = len(held) - len(cut)
            if is_whole:  # the fold's own levels are all that its other cells meet
                reaching, met = effects.reaching(held[:whole]), cells.level[held[whole:]] - first
                left[cut] -= (reaching @ a[:whole])[met]
                own_left[cut] -= (reaching @ c[:whole])[met]
            removed = raw.T @ a + a[whole:].T @ left[cut]
            gram -= (removed + removed.T) / 2
            moments[:, k] -= c.T @ raw + own_left[cut].T @ a[whole:]
            moments[:, k][np.abs(moments[:, k]) <= rounding] = 0.0
            # Of a column that the fixed effects span, only rounding is left. A functional that
            # moves it keeps its moment, so that the solver finds that it has no representer.
            spanned = gram.diagonal() <= ROUNDING * sizes
            gram[spanned], gram[:, spanned] = 0.0, 0.0
            moments[:, k][spanned & (cancels | (dictionary.pairs[:, 0] == 0))] = 0.0

    def of_target(self, nuisance: Nuisance) -> np.ndarray:
        """Give the fixed effects of a nuisance's target, on each row."""
        return self.effects.on_rows(self.of_targets[:, self.nuisances.index(nuisance)])

    def of_fit(self, coefficients: np.ndarray) -> np.ndarray:
        """Give the fixed effects of b′t on each row, with the t that its fold held out."""
        cells = self.cells
        fold = cells.fold if len(coefficients) > 1 else 0
        by_cell = (self.of_columns @ coefficients.T)[cells.level, fold]
        return np.sum([by_cell[factor] for factor in cells.of_rows.T], axis=0)

    def on_pilot(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give what the fixed effects add to every fold's b′t, over (folds, pilot rows)."""
        by_level = self.of_targets[:, [self.nuisances.index(nuisance)]]
        by_level = by_level - self.of_columns @ coefficients.T
        return by_level[self.effects.levels[self.study.pilot_positions]].sum(axis=1).T


class WithinFitter(StudyFitter):
    """It learns the nuisances of a study that has fixed effects."""

    def _learn(self, split: Split, repeat: int, seed: int) -> tuple[Functions, Scored]:
        within = Within(self.study, list(self.wanted), split)
        grams, sums, moments = self._problems(split, within)
        by_nuisance = dict(zip(self.wanted, moments, strict=True))
        loadings_for = partial(self._loadings_within, within)
        functions: Functions = {}
        of_fits = []
        for key, coefficients in self._solve(
            split, grams, sums, by_nuisance, {}, loadings_for
        ).items():
            functions[key], of_fit = LinearFunction(coefficients), within.of_fit(coefficients)
            if isinstance(key.nuisance, Regression) and not self._selector(key.nuisance):
                offsets = within.of_target(key.nuisance) - of_fit
                functions[key], of_fit = self._estimate_net(key.nuisance, offsets, split, seed)
            of_fits.append(of_fit)
        scored = self._held_out(split, functions)
        on_effects = cache(partial(_on_fixed_effects, self.study))
        for i, (key, of_fit) in enumerate(zip(functions, of_fits, strict=True)):
            values, of_target = scored["values", i] - of_fit, within.of_target(key.nuisance)
            if self._is_clipped(key):
                values = _within_training_range(values, split)
            scored["values", i], scored["offsets", i] = values + of_target, of_target - of_fit
            for j, functional in enumerate(self.wanted[key.nuisance]):
                scored["applied", i, j] += on_effects(functional) * scored["offsets", i]
        return functions, scored

    def _problems(self, split: Split, within: Within) -> tuple[FoldGrams, Sums, np.ndarray]:
        """Give each fold's G for b̃, its sums, and M over (nuisances, folds, dictionary)."""
        dictionary, nuisances, cells = self.study.dictionary, within.nuisances, within.cells
        sums = Sums(dictionary, len(nuisances), split.count)
        totals = np.zeros((len(cells.level), dictionary.size))
        summing = partial(_sum_by_cell, dictionary, nuisances, split.count, len(totals))
        for more, reached, own in self._pass(summing, np.column_stack([split.fold, cells.of_rows])):
            sums += more
            totals[reached] += own
        grams, moments = sums.fold_grams(dictionary), sums.fold_moments(dictionary)
        within.take_out(totals, grams, moments)
        return FoldGrams.plain(SummedCells(grams[:, None]), dictionary.size), sums, moments

    def _loadings_within(self, within: Within, split: Split) -> Loadings:
        loadings, rows = self._loadings(split), self.study.pilot_positions
        loadings.offsets = within.on_pilot
        for cluster in self.study.clusters:
            # A pilot of whole units holds more of a cluster's pairs of rows than a random one.
            own = cluster[rows]
            held, whole = np.bincount(own)[own] - 1, np.bincount(cluster)[own] - 1
            loadings.coverage = max(loadings.coverage, held.sum() / max(whole.sum(), 1))
        return loadings

    def _estimate_net(
        self, regression: Regression, offsets: np.ndarray, split: Split, seed: int
    ) -> tuple[FittedFunction, np.ndarray]:
        """Fit an estimator to the outcome less the lasso's fixed effects, and give its own."""
        from sklearn.base import is_classifier

        if is_classifier(self.learners.regression):
            raise RieszError(
                f"{type(self.learners.regression).__name__} is a classifier, but an outcome less "
                "its fixed effects has no classes. Use a regressor."
            )
        study, rows = self.study, self.study.sample.gather(self.study.reads)
        assert study.effects is not None
        net = {regression.column: _target(study, regression) - offsets}
        block = Block(study.dictionary, rows | net, study.weight)
        function = EstimatorFunction(
            self.learners.regression, block, [regression.column], split, seed
        )
        every = function.by_fold(block, {})
        return function, (every - study.effects.within(every))[split.fold, np.arange(block.n)]


def _within_training_range(values: np.ndarray, split: Split) -> np.ndarray:
    """Clip held-out values to those on each fold's training rows, so that none decides alone."""
    low, high = np.full(split.count, np.inf), np.full(split.count, -np.inf)
    np.minimum.at(low, split.fold, values)
    np.maximum.at(high, split.fold, values)
    low = np.where(split.train, low, np.inf).min(axis=1)
    high = np.where(split.train, high, -np.inf).max(axis=1)
    return values.clip(low[split.fold], high[split.fold])
