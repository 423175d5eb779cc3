"""Fixed effects taken out of a split's sums, and put back into its fitted functions.

With D their dummies, b̃ = b − D·A is the dictionary less its fixed effects. A nuisance is b̃′t plus
the fixed effects of its target c. That is the outcome for a regression, and m(W, 1) for a
representer, which is zero for any contrast or slope. The sums for b̃ follow from those for b and
from each level's totals of b, so b̃ itself is never formed.

Nothing about a unit is predicted, so folds can keep units whole. An estimator learns the outcome
less the fixed effects of a linear fit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, Fits
from rieszreg.crossfit.passes import SplitFitter
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.data import columns
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense
from rieszreg.exceptions import RieszError, SizeError
from rieszreg.learners.blocks import Block, LinearFunction
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.grams import Grams, SummedCells, Sums
from rieszreg.learners.nuisances import Functional, Nuisance, Regression
from rieszreg.learners.tuning import Loadings
from rieszreg.limits import MAX_VALUES, ROUNDING
from rieszreg.solvers.effects import dummies, numbered_on


@dataclass
class WithinFitter(SplitFitter):
    """It learns the nuisances of a study that has fixed effects.

    A *cell* is the rows of one level in one fold. A level that a fold holds whole is one cell.
    """

    def __post_init__(self) -> None:
        assert self.study.effects is not None
        self.effects = effects = self.study.effects
        pairs = (codes * self.split.count + self.split.fold for codes in effects.factors)
        self.cell_codes = [(np.cumsum(np.bincount(each) > 0) - 1)[each] for each in pairs]
        self.cells = cells = numbered_on(self.cell_codes)  # over (rows, factors)
        count, width = int(cells.max()) + 1, self.study.dictionary.size
        if count * width > MAX_VALUES:
            raise SizeError(
                f"{effects.count:,} fixed effects and {width:,} columns need {count * width:,} "
                f"totals, past the limit of {MAX_VALUES:,}. Move factors from the controls to the "
                "formula's third part, use fewer controls, or pass dictionary='linear'."
            )
        self.level, self.fold = np.empty((2, count), np.intp)  # of each cell
        self.level[cells], self.fold[cells] = effects.levels, self.split.fold[:, None]
        self.on_effects = cache(partial(_on_fixed_effects, self.study))

    def _learn(self) -> Fits:
        fits = self._solve(*self._sums_within(), {})
        for fit in (each for own in fits.values() for each in own.with_companions):
            (function,) = fit.functions
            assert isinstance(function, LinearFunction)
            # Each cell takes the fit that held its fold out.
            fold = self.fold if len(function.coefficients) > 1 else 0
            by_cell = self._offsets(fit.nuisance, function.coefficients)[self.level, fold]
            fit.offsets = by_cell.take(self.cells.T).sum(axis=0, keepdims=True)
            if not self.learners.selector(fit.nuisance):
                self._estimate_net(fit)
        return fits

    def _offsets(self, nuisance: Nuisance, coefficients: np.ndarray) -> np.ndarray:
        """Give what the fixed effects add to each fold's b′t, over (levels, folds)."""
        return self.of_target[nuisance][:, None] - self.of_columns @ coefficients.T

    def _finish(self, fit: CrossFit, ends: list[np.ndarray]) -> None:
        fit.values = fit.values + fit.offsets
        for functional, applied in fit.applied.items():
            applied += self.on_effects(functional) * fit.offsets
        if ends:  # b̃′t is known only where it was held out, so those values give its range
            split, of_target = self.split, self.effects.on_rows(self.of_target[fit.nuisance])
            (values,) = fit.values - of_target
            low, high = np.full(split.count, np.inf), np.full(split.count, -np.inf)
            np.minimum.at(low, split.fold, values)
            np.maximum.at(high, split.fold, values)
            low = np.where(split.train, low, np.inf).min(axis=1)
            high = np.where(split.train, high, -np.inf).max(axis=1)
            fit.values[0] = values.clip(low[split.fold], high[split.fold]) + of_target

    def _target(self, nuisance: Nuisance) -> np.ndarray:
        if isinstance(nuisance, Regression):
            return columns.numbers(self.study.sample.column(nuisance.column))
        return _on_fixed_effects(self.study, nuisance.functional)

    def _sums_within(self) -> tuple[Grams, Sums, dict[Nuisance, np.ndarray]]:
        """Give each fold's G for b̃, the sums for b, and each nuisance's M for b̃."""
        dictionary, nuisances, split = self.study.dictionary, list(self.wanted), self.split
        sums = Sums(dictionary, len(nuisances), split.count)
        totals = np.zeros((len(self.level), dictionary.size))
        summing = partial(_sum_by_cell, dictionary, nuisances, split.count, len(totals))
        for more, reached, own in self._pass(self.study, summing, np.c_[split.fold, self.cells]):
            sums += more
            totals[reached] += own
        grams = sums.grams(dictionary).rows(np.arange(dictionary.size))
        moments = dictionary.select(sums.moments)
        self._take_out(totals, grams, moments)
        within = Grams.plain(SummedCells(grams[:, None]), split.count, dictionary.size)
        return within, sums, dict(zip(nuisances, moments, strict=True))

    def _take_out(self, totals: np.ndarray, grams: np.ndarray, moments: np.ndarray) -> None:
        """Turn each fold's sums for b into those for b̃, in place.

        `totals` is Σ w·b over (cells, dictionary), and `moments` has the nuisances first.
        """
        effects, level, codes = self.effects, self.level, self.cell_codes
        targets = np.array([self._target(each) for each in self.wanted])
        lines = targets if effects.weights is None else targets * effects.weights
        own = np.array([np.concatenate([np.bincount(f, y) for f in codes]) for y in lines]).T
        into_levels = dummies(level[:, None], None, effects.count)
        sizes, squares = np.einsum("kjj->j", grams), np.vecdot(lines, targets)
        self.of_columns = effects.solve(into_levels @ totals, sizes)  # A, over (levels, dictionary)
        of_targets = effects.solve(into_levels @ own, squares)
        self.of_target = dict(zip(self.wanted, of_targets.T, strict=True))
        # Residuals sum to zero in a whole level, so only the factors that folds split need theirs.
        is_whole = bool(codes[0].max() + 1 == effects.finest)
        first = effects.finest * is_whole
        crossed = effects.crossed(self.cells[:, int(is_whole) :] - first, not is_whole)
        left = totals[first:] - crossed @ self.of_columns[first:]
        own_left = own[first:] - crossed @ of_targets[first:]
        # A target that is net of some columns already has moments of rounding alone in them.
        rounding = ROUNDING * np.sqrt(np.outer(squares, sizes))
        # Of a column that the fixed effects span, only rounding is left. A functional that moves
        # it keeps its moment, so that the solver finds that it has no representer.
        cancels = [[isinstance(n, Regression) or n.functional.stratifies] for n in self.wanted]
        vanishes = np.array(cancels) | (self.study.dictionary.pairs[:, 0] == 0)
        for k, (gram, moment) in enumerate(zip(grams, moments.swapaxes(0, 1), strict=True)):
            held = np.flatnonzero(self.fold == k)
            raw, cut = totals[held], held[held >= first] - first
            a, c = self.of_columns[level[held]], of_targets[level[held]]
            whole = len(held) - len(cut)
            if is_whole and len(cut):  # the fold's own levels are all that its other cells meet
                reaching, met = effects.reaching(held[:whole]), level[held[whole:]] - first
                left[cut] -= (reaching @ a[:whole])[met]
                own_left[cut] -= (reaching @ c[:whole])[met]
            removed = raw.T @ a + a[whole:].T @ left[cut]
            gram -= (removed + removed.T) / 2
            moment -= c.T @ raw + own_left[cut].T @ a[whole:]
            spanned = gram.diagonal() <= ROUNDING * sizes
            gram[spanned], gram[:, spanned] = 0.0, 0.0
            moment[(np.abs(moment) <= rounding) | spanned & vanishes] = 0.0

    def _loadings(self, train: np.ndarray) -> Loadings:
        loadings, rows = super()._loadings(train), self.study.pilot_positions
        levels = self.effects.levels[rows].T
        loadings.offsets = lambda nuisance, t: self._offsets(nuisance, t).take(levels, 0).sum(0).T
        for cluster in self.study.clusters:
            # A pilot of whole units holds more of a cluster's pairs of rows than a random one.
            own = cluster[rows]
            held, whole = np.bincount(own)[own] - 1, np.bincount(cluster)[own] - 1
            loadings.coverage = max(loadings.coverage, held.sum() / max(whole.sum(), 1))
        return loadings

    def _estimate_net(self, fit: CrossFit) -> None:
        """Put in the lasso's place an estimator of the outcome less the lasso's fixed effects."""
        from sklearn.base import is_classifier

        study, split = self.study, self.split
        estimator, seed = self.learners.regression, self.learners.seed
        if is_classifier(estimator):
            raise RieszError(
                f"{type(estimator).__name__} is a classifier, but an outcome less its fixed "
                "effects has no classes. Use a regressor."
            )
        assert isinstance(fit.nuisance, Regression)
        net = {fit.nuisance.column: fit.outcome - fit.mean_offsets}
        block = Block(study.dictionary, study.sample.gather(study.reads) | net, study.weight)
        fit.functions = [EstimatorFunction(estimator, block, list(net), split, seed)]
        every = fit.functions[0].by_fold(block, {})
        own = (every - self.effects.within(every))[None, split.fold, np.arange(block.n)]
        fit.offsets = self.effects.on_rows(self.of_target[fit.nuisance]) - own


def _on_a_constant(functional: Functional, rows: columns.Rows) -> np.ndarray:
    coefficients = (piece.coefficient for piece in functional.pieces(rows))
    return sum(coefficients, np.zeros(columns.length(rows)))


def _on_fixed_effects(study: Study, functional: Functional) -> np.ndarray:
    """Give m(W, 1) on each row: what the functional makes of that row's fixed effects."""
    if functional.stratifies:
        return np.zeros(study.sample.n)
    names = functional.columns or study.reads[:1]
    return np.concatenate(list(study.sample.map(partial(_on_a_constant, functional), names)))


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
