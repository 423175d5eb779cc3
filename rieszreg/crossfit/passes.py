"""A study's fits on one split, which take a pass over the rows to sum them and one to score."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, Fits
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.study import Blocks, Study, side_by_side
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.learners.blocks import Block, FittedFunction, LinearFunction
from rieszreg.learners.defaults import Balancer, DensePart, choose_dense_part
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.grams import Grams, Sums
from rieszreg.learners.nuisances import Functional, Nuisance, Regression, Representer, Wanted
from rieszreg.learners.selectors import Balancing, Lasso, Selector
from rieszreg.learners.training import Training
from rieszreg.learners.tuning import Loadings, fit_folds
from rieszreg.limits import ROUNDING

_PHASE = 1 / 3  # summing, solving and scoring each take about this share of a split's time


class Learners(NamedTuple):
    riesz: Selector
    regression: Any  # a selector, or a scikit-learn estimator
    seed: int = 0

    def selector(self, nuisance: Nuisance) -> Selector | None:
        """Give the selector that learns a nuisance, or None where an estimator does."""
        learner = self.riesz if isinstance(nuisance, Representer) else self.regression
        return learner if isinstance(learner, Selector) else None


@dataclass
class SplitFitter:
    """It learns a study's nuisances on one split. All that the selectors fit share each fold's G.

    A balancing representer is fitted on all rows, and each linear regression gets such a fit too.
    """

    study: Study
    wanted: Wanted
    learners: Learners
    split: Split
    # For each fold, a nested nuisance whose columns come from fits that held that fold out.
    versions: Mapping[Nuisance, Sequence[Nuisance]]
    dense_parts: dict[Nuisance, DensePart]  # the first split chooses them for all
    progress: Progress

    def fit(self) -> Fits:
        fits = self._learn()
        every = [each for fit in fits.values() for each in fit.with_companions]
        functions: Sequence[FittedFunction] = [fit.functions[0] for fit in every]
        study, functions = _without_unused_columns(self.study, functions)
        scorers = []
        for fit, function in zip(every, functions, strict=True):
            functionals, traced = self.wanted[fit.nuisance], self._traced(fit)
            train = self.split.train if self._is_clipped(fit) else None
            scorers.append(partial(_score, function, functionals, traced, train))
        scored = side_by_side(self._pass(study, partial(_score_all, scorers), self.split.fold))
        for fit, (values, applied, traces, ends) in zip(every, scored, strict=True):
            fit.values = values
            fit.applied = dict(zip(self.wanted[fit.nuisance], applied, strict=True))
            fit.traces = dict(zip(self._traced(fit), traces, strict=True))
            self._finish(fit, ends)
            if isinstance(fit.nuisance, Representer) and study.given.rows:
                fit.values *= study.learned_from
        return fits

    def _traced(self, fit: CrossFit) -> list[Functional]:
        return [f for f in self.wanted[fit.nuisance] if f.traced and fit.splits[0] is self.split]

    def _is_clipped(self, fit: CrossFit) -> bool:
        """Heavy-tailed columns would let one held-out row of a representer decide the estimate."""
        is_held_out = isinstance(fit.nuisance, Representer) and fit.splits[0] is self.split
        return is_held_out and self.learners.riesz.penalty != "paper"

    def _finish(self, fit: CrossFit, ends: list[np.ndarray]) -> None:
        """Clip a fit to its range on each fold's training rows, if it was scored with one."""
        if ends:
            low, high = np.fmin.reduce(ends[0], axis=1), np.fmax.reduce(ends[1], axis=1)
            np.clip(fit.values, low[self.split.fold], high[self.split.fold], out=fit.values)

    def _pass(self, study: Study, function: Any, passed: np.ndarray) -> Iterator[Any]:
        for part in study.map(function, passed):
            self.progress.advance(_PHASE / study.sample.partitions)
            yield part

    def _learn(self) -> Fits:
        """Give each nuisance's fit, with its rows still to be scored."""
        selected = [each for each in self.wanted if self.learners.selector(each)]
        fits = self._select(selected) if selected else {}
        for each in (each for each in self.wanted if each not in fits):
            study, split = self.study.for_training(self.split)
            versions = self.versions.get(each, [each])
            targets = [version.column for version in versions if isinstance(version, Regression)]
            estimator, seed = self.learners.regression, self.learners.seed
            function = EstimatorFunction(estimator, study.whole_block(), targets, split, seed)
            fits[each] = CrossFit(self.study, each, [self.split], [function], np.empty(0))
            self.progress.advance(_PHASE / len(self.wanted))
        return fits

    def _sums(self, nuisances: list[Nuisance]) -> Sums:
        """Sum G, and each nuisance's M, within each fold."""
        study, split = self.study.for_training(self.split)
        summing = partial(_sum, study.dictionary, nuisances, split.count, study.sample.n)
        return reduce(iadd, self._pass(study, summing, split.fold))

    def _select(self, selected: list[Nuisance]) -> Fits:
        study, split, dictionary = self.study, self.split, self.study.dictionary
        versions = {each: self.versions[each] for each in selected if each in self.versions}
        summed = list(dict.fromkeys([*selected, *(v for own in versions.values() for v in own)]))
        sums = self._sums(summed)
        moments = dict(zip(summed, dictionary.select(sums.moments), strict=True))
        representers = [each for each in summed if isinstance(each, Representer)]
        if study.given.rows and representers:  # a functional averages over the other rows too
            totals = study.total(partial(_moments, representers, split.count), split.fold)
            moments.update(zip(representers, dictionary.select(totals), strict=True))
        for each in (each for each in representers if each.functional in study.other_samples):
            own = study.weight_of(each.functional)
            mass = np.bincount(split.fold, study.weights * (1.0 if own is None else own))
            added = mass[:, None] * dictionary.select(study.other_totals(each.functional))
            moments[each] += added
            # A group's own dummy cancels, and the solver would take what rounding leaves for a gap.
            moments[each][np.abs(moments[each]) <= ROUNDING * np.abs(added)] = 0.0
        by_fit = {each: np.array([moments[v] for v in own]) for each, own in versions.items()}
        moments = {each: moments[each] for each in selected}
        return self._solve(sums.grams(dictionary), sums, moments, by_fit)

    def _solve(
        self,
        grams: Grams,
        sums: Sums,
        moments: Mapping[Nuisance, np.ndarray],
        by_fit: Mapping[Nuisance, np.ndarray],
    ) -> Fits:
        """Fit each nuisance from its sums for M, over (folds, dictionary).

        `by_fit` has those of the nested nuisances, which differ with the fold that is held out.
        """
        study, learners, whole = self.study, self.learners, Split.none(self.study.sample.n)

        def training_on(train: np.ndarray) -> Training:
            mix = train / (train @ sums.weight)[:, None]
            return Training(study.dictionary, replace(grams, mix=mix), train @ sums.count)

        def linear(nuisance: Nuisance, coefficients: np.ndarray, split: Split = whole) -> CrossFit:
            return CrossFit(study, nuisance, [split], [LinearFunction(coefficients)], np.empty(0))

        fits: Fits = {}
        balancer = None
        representers = [each for each in moments if isinstance(each, Representer)]
        if representers and isinstance(learners.riesz, Balancing):
            every = np.ones((1, self.split.count), bool)
            balancer = Balancer(training_on(every), self._loadings(every))
            for each in representers:
                fits[each] = linear(each, balancer.fit(each, moments[each]))
                self.progress.advance(_PHASE / len(self.wanted))

        training = training_on(self.split.train)
        loadings = cache(partial(self._loadings, self.split.train))
        for nuisance in [each for each in moments if each not in fits]:
            selector = learners.selector(nuisance) or Lasso()
            by_fold = by_fit.get(nuisance, moments[nuisance])
            t = fit_folds(selector, nuisance, training, by_fold, loadings)
            if nuisance in self.dense_parts:
                t = self.dense_parts[nuisance].refit(training, by_fold, t)
            elif selector.is_dense:
                self.dense_parts[nuisance], t = choose_dense_part(training, by_fold, t)
            fits[nuisance] = fit = linear(nuisance, t, self.split)
            if balancer and learners.selector(nuisance):
                part = self.dense_parts.get(nuisance, DensePart())
                t, program = balancer.regress(selector, part, nuisance, moments[nuisance], t)
                fit.whole = linear(nuisance, t)
                for each in (Representer(f, nuisance.given) for f in self.wanted[nuisance]):
                    if (effective := balancer.effective(each, program)) is not None:
                        fit.effective[each.functional] = linear(each, effective)
            self.progress.advance(_PHASE / len(self.wanted))
        return fits

    def _loadings(self, train: np.ndarray) -> Loadings:
        study, rows = self.study, self.study.pilot_positions
        clusters = [pd.factorize(cluster[rows])[0] for cluster in study.clusters]
        training = train[:, self.split.fold[rows]] & study.learned_from[rows]
        return Loadings(study.pilot, training, clusters, len(rows) / study.sample.n)


def _sum(
    dictionary: Dictionary, nuisances: list[Nuisance], folds: int, n: int, blocks: Blocks
) -> Sums:
    sums = Sums(dictionary, len(nuisances), folds, n)
    for block, fold in blocks:
        sums.add(block, fold, nuisances)
    return sums


def _moments(
    nuisances: list[Representer], folds: int, block: Block, fold: np.ndarray
) -> np.ndarray:
    """Give each nuisance's sum for M, over (nuisances, folds, moving, static)."""
    members = fold == np.arange(folds)[:, None]
    weights = members if block.weights is None else members * block.weights
    return np.array([[block.totals(block.drive(n) * own) for own in weights] for n in nuisances])


def _without_unused_columns(
    study: Study, functions: Sequence[FittedFunction]
) -> tuple[Study, Sequence[FittedFunction]]:
    """Spare a pass the columns that no lasso selected. The pilot's are already built."""
    linear = [f.coefficients for f in functions if isinstance(f, LinearFunction)]
    if study.fits_in_pilot or len(linear) < len(functions):
        return study, functions
    dictionary, left = study.dictionary.narrowed(np.count_nonzero(np.vstack(linear), axis=0) > 0)
    return replace(study, dictionary=dictionary), [LinearFunction(t[:, left]) for t in linear]


def _score(
    function: FittedFunction,
    functionals: list[Functional],
    traced: list[Functional],
    train: np.ndarray | None,
    block: Block,
    fold: np.ndarray,
) -> list[Any]:
    """Give the held-out values, each functional of them, and the pieces of the traced ones.

    With `train`, also give the least and greatest value of each fold's fit on its training rows.
    """
    if train is not None:
        every = function.by_fold(block, {})
        values = every[None, fold, np.arange(block.n)]
        every += np.where(train, 0.0, np.nan).take(fold, axis=1)
        ends = [end.reduce(every, axis=1, keepdims=True) for end in (np.fmin, np.fmax)]
        return [values, [], [], ends]
    f = function.held_out(block, fold)
    observed, applied, traces = f({}), [], []
    for functional in functionals:
        pieces = block.pieces(functional)
        at_pieces = [f(piece.changes) if piece.changes else observed for piece in pieces]
        terms = (piece.coefficient * own for piece, own in zip(pieces, at_pieces, strict=True))
        applied.append(sum(terms, np.zeros((1, block.n))))
        if functional in traced:
            traces.append(np.array([at_pieces]))
    return [observed[None], applied, traces, []]


def _score_all(scorers: Sequence[Callable[..., list[Any]]], blocks: Blocks) -> list[Any]:
    return side_by_side([score(block, fold) for score in scorers] for block, fold in blocks)
