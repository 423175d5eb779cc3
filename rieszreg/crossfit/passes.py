"""One study's fits. Each split takes a pass over the rows to sum them, and one to score them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.learners.balancing import Balancer
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.dense import DensePart, choose_dense_part
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.grams import FoldGrams
from rieszreg.learners.graph import Wanted
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.loadings import Loadings
from rieszreg.learners.nuisances import Functional, Nuisance, Regression, Representer
from rieszreg.learners.selectors import Balancing, Lasso, Selector
from rieszreg.learners.sums import Sums
from rieszreg.learners.training import Training
from rieszreg.learners.tuning import fit_folds
from rieszreg.limits import ROUNDING

_PASS, _SOLVING = 0.35, 0.3  # rough shares of a split's time: two passes, and the learners

# For each repeat and fold, a nuisance whose columns come from fits that held that fold out.
Versions = Sequence[Sequence[Nuisance]]


class Learners(NamedTuple):
    riesz: Selector
    regression: Any  # a selector, or a scikit-learn estimator
    seed: int = 0

    def seeds(self, repeats: int) -> list[int]:
        """Give each repeat a seed for its estimators, below 2³¹ so that any library takes it."""
        return (np.random.SeedSequence(self.seed).generate_state(repeats) // 2).tolist()


class Key(NamedTuple):
    """It names a nuisance's fit: on each fold's training rows, or on the whole sample."""

    nuisance: Nuisance
    whole: bool = False
    beside: Nuisance | None = None  # see `CrossFit.effective`


Functions = dict[Key, FittedFunction]
Learned = tuple[Key, FittedFunction, list[Functional]]
# Arrays with rows last. A key holds positions, since other processes get copies of the nuisances.
Scored = dict[tuple[Any, ...], np.ndarray]


def _side_by_side(parts: Iterable[Scored]) -> Scored:
    first, *rest = parts
    if not rest:
        return first
    return {key: np.concatenate([part[key] for part in (first, *rest)], axis=-1) for key in first}


def _score(learned: list[Learned], train: np.ndarray, block: Block, fold: np.ndarray) -> Scored:
    scored: Scored = {}
    for i, (key, function, functionals) in enumerate(learned):
        if isinstance(key.nuisance, Representer) and not key.whole:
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
            if functional.traced and not key.whole:
                scored["traces", i, j] = np.array(values)
    return scored


def _score_blocks(learned: list[Learned], train: np.ndarray, blocks: Blocks) -> Scored:
    return _side_by_side(_score(learned, train, block, fold) for block, fold in blocks)


def _without_unused_columns(study: Study, functions: Functions) -> tuple[Study, Functions]:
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


def _moments(nuisances: list[Nuisance], folds: int, blocks: Blocks) -> np.ndarray:
    """Give each nuisance's sum for M, over (nuisances, folds, moving, static)."""
    total = np.zeros(())
    for block, fold in blocks:
        members = (fold == np.arange(folds)[:, None]) * (
            1.0 if block.weights is None else block.weights
        )
        total = total + [
            [
                np.hstack([block.drive(each) * own @ part.T for part in block.parts])
                for own in members
            ]
            for each in nuisances
        ]
    return total


def column_totals(blocks: Blocks) -> np.ndarray:
    """Give Σ passed × moving × static, over (moving, static)."""
    totals = [np.hstack([b.moving * passed @ part.T for part in b.parts]) for b, passed in blocks]
    return np.sum(totals, axis=0)


@dataclass
class StudyFitter:
    """It learns a study's nuisances. All that the selectors fit share each fold's G."""

    study: Study
    wanted: Wanted
    learners: Learners
    progress: Progress
    versions: Mapping[Nuisance, Versions] = field(default_factory=dict)
    _dense_parts: dict[Nuisance, DensePart] = field(default_factory=dict)

    def fit(self, splits: list[Split]) -> dict[Nuisance, CrossFit]:
        """Cross-fit every nuisance on each split.

        A balancing representer is fitted once, on all rows, from the first split's sums. Each
        linear regression then gets such a fit too.
        """
        fitter, seeds = self, self.learners.seeds(len(splits))
        runs: dict[Key, list[tuple[FittedFunction, Scored]]] = {}
        for repeat, split in enumerate(splits):
            functions, scored = fitter._learn(split, repeat, seeds[repeat])
            for i, (key, function) in enumerate(functions.items()):
                own = {(at[0], *at[2:]): scored.pop(at) for at in list(scored) if at[1] == i}
                runs.setdefault(key, []).append((function, own))
            if fitter._balances:
                left: Wanted = {n: f for n, f in self.wanted.items() if isinstance(n, Regression)}
                fitter = replace(self, wanted=left)
        whole = [Split.none(self.study.sample.n)]
        fits = {key: self._joined(key, whole if key.whole else splits, runs[key]) for key in runs}
        for key, fit in fits.items():
            if key.beside is not None:
                fits[Key(key.beside)].effective[fit.functional] = fit
            elif not key.whole:
                fit.whole = fits.get(Key(key.nuisance, True))
        return {each: fits.get(Key(each)) or fits[Key(each, True)] for each in self.wanted}

    def _joined(
        self, key: Key, splits: list[Split], runs: list[tuple[FittedFunction, Scored]]
    ) -> CrossFit:
        functions, scored = zip(*runs, strict=True)

        def by_repeat(*at: Any) -> np.ndarray:
            arrays = [each.pop(at) for each in scored]
            return arrays[0][None] if len(arrays) == 1 else np.array(arrays)

        fit = CrossFit(self.study, key.nuisance, splits, list(functions), by_repeat("values"))
        if isinstance(key.nuisance, Representer) and self.study.given.rows:
            fit.values *= self.study.learned_from
        for j, functional in enumerate(self.wanted[key.nuisance]):
            fit.applied[functional] = by_repeat("applied", j)
            if ("traces", j) in scored[0]:
                fit.traces[functional] = by_repeat("traces", j)
        if ("offsets",) in scored[0]:
            fit.offsets = by_repeat("offsets")
        return fit

    @property
    def _balances(self) -> bool:
        has_representer = any(isinstance(each, Representer) for each in self.wanted)
        return has_representer and isinstance(self.learners.riesz, Balancing)

    def _learn(self, split: Split, repeat: int, seed: int) -> tuple[Functions, Scored]:
        functions = self._select(split, repeat) | self._estimate(split, repeat, seed)
        return functions, self._clipped(split, functions, self._held_out(split, functions))

    def _selector(self, nuisance: Nuisance) -> Selector | None:
        """Give the selector that learns a nuisance, or None where an estimator does."""
        learner = (
            self.learners.riesz if isinstance(nuisance, Representer) else self.learners.regression
        )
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

    def _sums(self, split: Split, nuisances: list[Nuisance]) -> Sums:
        """Sum G, and each nuisance's M, within each fold."""
        study, split = self.study.for_training(split)
        summing = partial(_sum, study.dictionary, nuisances, split.count, study.sample.n)
        return reduce(iadd, replace(self, study=study)._pass(summing, split.fold))

    def _select(self, split: Split, repeat: int) -> Functions:
        if not self._selected:
            return {}
        versions = (
            v for n in self._selected if n in self.versions for v in self.versions[n][repeat]
        )
        study, summed = self.study, list(dict.fromkeys([*self._selected, *versions]))
        sums = self._sums(split, summed)
        moments = dict(zip(summed, sums.fold_moments(study.dictionary), strict=True))
        asked: list[Nuisance] = [each for each in summed if isinstance(each, Representer)]
        if study.given.rows and asked:  # a functional averages over the other rows too
            totals = reduce(iadd, self._pass(partial(_moments, asked, split.count), split.fold))
            moments.update(zip(asked, study.dictionary.select(totals), strict=True))
        for functional, mean in self._other_means.items():
            representer = Representer(functional, study.given)
            if representer not in moments:
                continue
            own = study.weight_of(functional)
            mass = np.bincount(split.fold, study.weights * (1.0 if own is None else own))
            total, added = moments[representer], mass[:, None] * mean
            total += added
            # A group's own dummy cancels, and the solver would take what rounding leaves for a gap.
            total[np.abs(total) <= ROUNDING * np.abs(added)] = 0.0
        grams = sums.grams(study.dictionary)
        by_fit = {
            n: np.array([moments[v] for v in own[repeat]])
            for n, own in self.versions.items()
            if n in moments
        }
        moments = {each: moments[each] for each in self._selected}
        fits = self._solve(split, grams, sums, moments, by_fit, self._loadings)
        return {key: LinearFunction(coefficients) for key, coefficients in fits.items()}

    def _solve(
        self,
        split: Split,
        grams: FoldGrams,
        sums: Sums,
        moments: Mapping[Nuisance, np.ndarray],
        by_fit: Mapping[Nuisance, np.ndarray],
        loadings_for: Callable[[Split], Loadings],
    ) -> dict[Key, np.ndarray]:
        """Give each fit's coefficients over (folds, dictionary), from each fold's sums.

        `by_fit` has those of the nested nuisances, which differ with the fold that is held out.
        """
        dictionary, fits = self.study.dictionary, {}
        training = Training(dictionary, grams, sums, split)
        loadings = cache(partial(loadings_for, split))
        balancer = None
        if self._balances:
            whole = split.whole()
            balancer = Balancer(Training(dictionary, grams, sums, whole), loadings_for(whole))
            for representer in [n for n in moments if isinstance(n, Representer)]:
                fits[Key(representer, True)] = balancer.fit(representer, moments[representer])
                self._solved()
        for each in [n for n in moments if Key(n, True) not in fits]:
            selector, by_fold = self._selector(each) or Lasso(), by_fit.get(each, moments[each])
            fit = fit_folds(selector, each, training, by_fold, loadings)
            if selector.is_dense and each not in self._dense_parts:
                self._dense_parts[each], fit = choose_dense_part(training, by_fold, fit)
            elif selector.is_dense:
                fit = self._dense_parts[each].refit(training, by_fold, fit)
            fits[Key(each)] = fit
            if balancer is not None and self._selector(each):
                part = self._dense_parts.get(each, DensePart())
                fits[Key(each, True)], program = balancer.regress(
                    selector, part, each, moments[each], fit
                )
                for representer in (Representer(f, each.given) for f in self.wanted[each]):
                    effective = balancer.effective(representer, program)
                    if effective is not None:
                        fits[Key(representer, True, each)] = effective
            self._solved()
        return fits

    def _estimate(self, split: Split, repeat: int, seed: int) -> Functions:
        (study, split), estimator = self.study.for_training(split), self.learners.regression
        functions: Functions = {}
        for each in self.wanted:
            if isinstance(each, Regression) and not self._selector(each):
                block = study.whole_block()
                own = self.versions[each][repeat] if each in self.versions else [each] * split.count
                targets = [version.column for version in own if isinstance(version, Regression)]
                functions[Key(each)] = EstimatorFunction(estimator, block, targets, split, seed)
                self._solved()
        return functions

    def _held_out(self, split: Split, functions: Functions) -> Scored:
        study, functions = _without_unused_columns(self.study, functions)
        learned = [
            (key, function, self.wanted[key.nuisance]) for key, function in functions.items()
        ]
        scoring = partial(_score_blocks, learned, split.train)
        return _side_by_side(replace(self, study=study)._pass(scoring, split.fold))

    def _is_clipped(self, key: Key) -> bool:
        """Heavy-tailed columns would let one held-out row of a representer decide the estimate."""
        is_held_out = isinstance(key.nuisance, Representer) and not key.whole
        return is_held_out and self.learners.riesz.penalty != "paper"

    def _clipped(self, split: Split, functions: Functions, scored: Scored) -> Scored:
        for i, key in enumerate(functions):
            if self._is_clipped(key):
                low = np.fmin.reduce(scored["lowest", i], axis=1)[split.fold]
                high = np.fmax.reduce(scored["highest", i], axis=1)[split.fold]
                np.clip(scored["values", i], low, high, out=scored["values", i])
        return scored

    def _loadings(self, split: Split) -> Loadings:
        study, rows = self.study, self.study.pilot_positions
        clusters = [pd.factorize(cluster[rows])[0] for cluster in study.clusters]
        training = split.train[:, split.fold[rows]] & study.learned_from[rows]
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
        totals += other.sign * sum(study.map(column_totals, other.shares, other.sample))
    return totals
