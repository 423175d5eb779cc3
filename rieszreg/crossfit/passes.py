"""Cross-fitting. Each split takes one pass over the rows to sum them, and one to score them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from operator import iadd
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.loadings import Loadings
from rieszreg.learners.nuisances import Functional, Nuisance, Regression, Representer
from rieszreg.learners.selectors import Selector
from rieszreg.learners.sums import Sums
from rieszreg.learners.training import Training
from rieszreg.learners.tuning import fit_folds

_PASS, _SOLVING = 0.35, 0.3  # rough shares of a split's time: two passes, and the learners

# Each nuisance, with the functionals to apply to it.
Wanted = Mapping[Nuisance, Sequence[Functional]]
Learned = tuple[Nuisance, FittedFunction, Sequence[Functional]]
# Arrays with rows last. A key holds positions, since other processes get copies of the nuisances.
Scored = dict[tuple[Any, ...], np.ndarray]


def _side_by_side(parts: Iterable[Scored]) -> Scored:
    first, *rest = parts
    if not rest:
        return first
    return {key: np.concatenate([part[key] for part in (first, *rest)], axis=-1) for key in first}


def _score(learned: list[Learned], train: np.ndarray, block: Block, fold: np.ndarray) -> Scored:
    scored: Scored = {}
    for i, (nuisance, function, functionals) in enumerate(learned):
        if isinstance(nuisance, Representer):
            every = function.by_fold(block, {})
            scored["values", i] = every[fold, np.arange(block.n)]
            every += np.where(train, 0.0, np.nan).take(fold, axis=1)  # keeps the training rows
            scored["lowest", i] = np.fmin.reduce(every, axis=1, keepdims=True)
            scored["highest", i] = np.fmax.reduce(every, axis=1, keepdims=True)
            continue
        f = function.held_out(block, fold)
        scored["values", i] = observed = f({})
        for j, functional in enumerate(functionals):
            pieces = block.pieces(functional)
            values = [f(piece.changes) if piece.changes else observed for piece in pieces]
            terms = (piece.coefficient * value for piece, value in zip(pieces, values, strict=True))
            scored["applied", i, j] = sum(terms, np.zeros(block.n))
            if functional.traced:
                scored["traces", i, j] = np.array(values)
    return scored


def _score_blocks(learned: list[Learned], train: np.ndarray, blocks: Blocks) -> Scored:
    return _side_by_side(_score(learned, train, block, fold) for block, fold in blocks)


def _without_unused_columns(
    study: Study, functions: dict[Nuisance, FittedFunction]
) -> tuple[Study, dict[Nuisance, FittedFunction]]:
    """Spare a pass the columns that no lasso selected. The pilot's are already built."""
    linear = {key: f for key, f in functions.items() if isinstance(f, LinearFunction)}
    if study.fits_in_pilot or not linear or len(linear) < len(functions):
        return study, functions
    used = np.any([f.coefficients.any(axis=0) for f in linear.values()], axis=0)
    dictionary, left = study.dictionary.narrowed(used)
    narrow = {key: replace(f, coefficients=f.coefficients[:, left]) for key, f in linear.items()}
    return replace(study, dictionary=dictionary), dict(narrow)


def _sum(
    dictionary: Dictionary, nuisances: list[Nuisance], folds: int, n: int, blocks: Blocks
) -> Sums:
    sums = Sums(dictionary, len(nuisances), folds, n)
    for block, fold in blocks:
        sums.add(block, fold, nuisances)
    return sums


def column_totals(blocks: Blocks) -> np.ndarray:
    """Give Σ passed × moving × static, over (moving, static)."""
    totals = [np.hstack([b.moving * passed @ part.T for part in b.parts]) for b, passed in blocks]
    return np.sum(totals, axis=0)


@dataclass
class CrossFitter:
    """It learns a study's nuisances. All that the selectors fit share each fold's G."""

    study: Study
    wanted: Wanted
    riesz: Selector
    regression: Any  # a selector, or a scikit-learn estimator
    progress: Progress

    def fit(self, splits: Iterable[Split], seeds: Iterable[int]) -> dict[Nuisance, CrossFit]:
        """Cross-fit every nuisance on each split."""
        drawn = list(splits)
        functions, scored = [], []
        for split, seed in zip(drawn, seeds, strict=True):
            learned, held_out = self._learn(split, seed)
            functions.append(learned)
            scored.append(held_out)

        def by_repeat(*key: Any) -> np.ndarray:
            arrays = [each.pop(key) for each in scored]
            return arrays[0][None] if len(arrays) == 1 else np.array(arrays)

        fits = {}
        for i, (nuisance, functionals) in enumerate(self.wanted.items()):
            own = [each[nuisance] for each in functions]
            applied = {f: by_repeat("applied", i, j) for j, f in enumerate(functionals)}
            traces = {f: by_repeat("traces", i, j) for j, f in enumerate(functionals) if f.traced}
            values = by_repeat("values", i)
            fits[nuisance] = CrossFit(self.study, nuisance, drawn, own, values, applied, traces)
            if ("offsets", i) in scored[0]:
                fits[nuisance].offsets = by_repeat("offsets", i)
        return fits

    def _learn(self, split: Split, seed: int) -> tuple[dict[Nuisance, FittedFunction], Scored]:
        functions = self._select(split) | self._estimate(split, seed)
        return functions, self._clipped(split, self._held_out(split, functions))

    def _selector(self, nuisance: Nuisance) -> Selector | None:
        """Give the selector that learns a nuisance, or None where an estimator does."""
        learner = self.riesz if isinstance(nuisance, Representer) else self.regression
        return learner if isinstance(learner, Selector) else None

    @property
    def _selected(self) -> list[Nuisance]:
        return [nuisance for nuisance in self.wanted if self._selector(nuisance)]

    def _solved(self) -> None:
        self.progress.advance(_SOLVING / len(self.wanted))

    def _pass(self, function: Any, passed: np.ndarray) -> Iterator[Any]:
        for part in self.study.map(function, passed):
            self.progress.advance(_PASS / self.study.sample.partitions)
            yield part

    def sums(self, split: Split) -> Sums:
        """Sum G, and the M of each nuisance that a selector learns, within each fold."""
        study, split = self.study.for_training(split)
        summing = partial(_sum, study.dictionary, self._selected, split.count, study.sample.n)
        return reduce(iadd, replace(self, study=study)._pass(summing, split.fold))

    def _select(self, split: Split) -> dict[Nuisance, FittedFunction]:
        if not self._selected:
            return {}
        study, sums = self.study, self.sums(split)
        training = Training(study.dictionary, sums.grams(study.dictionary), sums, split)
        moments = dict(zip(self._selected, sums.fold_moments(study.dictionary), strict=True))
        del sums
        for functional, mean in self._other_means.items():
            own = study.weight_of(functional)
            mass = np.bincount(split.fold, study.weights * (1.0 if own is None else own))
            total, added = moments[Representer(functional)], mass[:, None] * mean
            total += added
            # A group's own dummy cancels, and the solver would take what rounding leaves for a gap.
            total[np.abs(total) <= 1e-10 * np.abs(added)] = 0.0
        loadings = cache(partial(self._loadings, split))
        functions: dict[Nuisance, FittedFunction] = {}
        for nuisance, held_out in moments.items():
            if isinstance(nuisance, Representer):
                coefficients = fit_folds(self.riesz, nuisance, training, held_out, loadings)
                functions[nuisance] = LinearFunction(coefficients)
            else:
                coefficients = fit_folds(self.regression, nuisance, training, held_out, loadings)
                y, functionals = study.sample.column(nuisance.outcome), tuple(self.wanted[nuisance])
                outcome_range = float(y.min()), float(y.max())
                functions[nuisance] = LinearFunction(coefficients, outcome_range, functionals)
            self._solved()
        return functions

    def _estimate(self, split: Split, seed: int) -> dict[Nuisance, FittedFunction]:
        (study, split), estimator = self.study.for_training(split), self.regression
        functions: dict[Nuisance, FittedFunction] = {}
        for each in self.wanted:
            if isinstance(each, Regression) and not self._selector(each):
                block = Block(study.dictionary, study.sample.gather(study.reads), study.weight)
                functions[each] = EstimatorFunction(estimator, block, each.outcome, split, seed)
                self._solved()
        return functions

    def _held_out(self, split: Split, functions: dict[Nuisance, FittedFunction]) -> Scored:
        study, functions = _without_unused_columns(self.study, functions)
        learned = [(each, functions[each], applied) for each, applied in self.wanted.items()]
        scoring = partial(_score_blocks, learned, split.train)
        return _side_by_side(replace(self, study=study)._pass(scoring, split.fold))

    def _clipped(self, split: Split, scored: Scored) -> Scored:
        for i, nuisance in enumerate(self.wanted):
            if isinstance(nuisance, Representer) and self.riesz.penalty != "paper":
                # Heavy-tailed columns would otherwise let one held-out row decide the estimate.
                low = np.fmin.reduce(scored["lowest", i], axis=1)[split.fold]
                high = np.fmax.reduce(scored["highest", i], axis=1)[split.fold]
                np.clip(scored["values", i], low, high, out=scored["values", i])
        return scored

    def _loadings(self, split: Split) -> Loadings:
        study, rows = self.study, self.study.pilot_positions
        clusters = [pd.factorize(cluster[rows])[0] for cluster in study.clusters]
        training = split.train[:, split.fold[rows]]
        return Loadings(study.pilot, training, clusters, len(rows) / study.sample.n)

    @cached_property
    def _other_means(self) -> dict[Functional, np.ndarray]:
        """It gives what each functional's other samples add to its M."""
        study = self.study
        return {f: study.dictionary.select(other_totals(study, f)) for f in study.other_samples}


def other_totals(study: Study, functional: Functional) -> np.ndarray:
    """Give the signed means of moving × static over the other samples, over (moving, static)."""
    totals = np.zeros((study.dictionary.moving.width, study.dictionary.static.width))
    for other in study.other_samples.get(functional, []):
        totals += other.sign * sum(study.map_other(other.sample, column_totals, other.shares))
    return totals
