"""The one cross-fitter: it learns any graph of nuisances, each after its parents, on shared splits.

A nested functional is the same problem at each stage (Chernozhukov, Newey, Singh and Syrgkanis,
2022). Representers run forward and regressions backward, and those of a stage share G.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from rieszreg.crossfit.fits import CrossFit, Fits
from rieszreg.crossfit.linked import fit_with_link
from rieszreg.crossfit.passes import Learners, SplitFitter
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.study import Study
from rieszreg.crossfit.within import WithinFitter
from rieszreg.data.columns import Rows, internal
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.defaults import DensePart
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import (
    Derived,
    Functional,
    Nuisance,
    Regression,
    Representer,
    Wanted,
    parents_of,
)
from rieszreg.learners.selectors import Balancing


def cross_fit(
    studies: Sequence[Study],
    wanted: Wanted,
    learners: Learners,
    splits: Sequence[Split],
    progress: Progress | None = None,
) -> Fits:
    """Learn each nuisance on the study that has its conditioning set. All have the same rows."""
    steps, progress = [], progress or Progress()
    known: set[Nuisance] = set()
    while len(known) < len(wanted):
        ready = [n for n in wanted if n not in known and known.issuperset(parents_of(n))]
        first = next((n for n in ready if isinstance(n, Representer)), ready[0])
        steps.append([each for each in ready if each.given == first.given])
        known.update(steps[-1])
    progress.scale /= max(len(steps), 1)
    graph = _Graph(learners, splits, progress)
    for step in steps:
        given = step[0].given
        # A regression's noise depends on the weights beside it, so those are solved again.
        if any(isinstance(each, Regression) for each in step):
            step += [n for n in graph.fits if isinstance(n, Representer) and n.given == given]
        study = next((each for each in studies if each.given == given), studies[0])
        graph.fit_stage(study, {each: wanted[each] for each in step})
    return graph.fits


class _Graph:
    """It holds the fits so far. A nested nuisance is learned as a plain one of derived columns."""

    def __init__(self, learners: Learners, splits: Sequence[Split], progress: Progress) -> None:
        self.learners, self.splits, self.progress = learners, splits, progress
        self.fits: Fits = {}
        self._plain: dict[Nuisance, tuple[Nuisance, Rows]] = {}
        self._versions: list[dict[Nuisance, list[Nuisance]]] = [{} for _ in splits]

    def fit_stage(self, source: Study, asked: Wanted) -> None:
        study, plain = source, {each: each for each in asked}
        for each in (each for each in asked if each.derived is not None):
            plain[each], columns = self._as_plain(each, source)
            study = study.with_columns(columns)
        nested = [p.functional for n, p in plain.items() if isinstance(p, Representer) and n != p]
        wanted = {
            plain[n]: [*asked[n], *nested] if isinstance(n, Regression) else [] for n in asked
        }
        linked = [each for each in wanted if isinstance(each, Regression) and each.link]
        others = {n: functionals for n, functionals in wanted.items() if n not in linked}
        fits: Fits = {}
        for each in linked:
            fits |= fit_with_link(study, each, wanted[each], others, self._fit_linear)
        fits |= self._fit_linear(study, {n: f for n, f in others.items() if n not in fits})
        if study is not source:
            study.release()
        for each in asked:
            self.fits[each] = fit = fits[plain[each]]
            fit.is_nested = (fit.whole or fit).is_nested = each.derived is not None
            for functional, effective in fit.effective.items():
                effective.is_nested = functional in nested
            if fit.is_nested and isinstance(each, Regression):
                fit.targets = self._targets(study, plain[each])

    def _fit_linear(self, study: Study, wanted: Wanted) -> Fits:
        """Cross-fit nuisances that have no link, on each split."""
        kind = SplitFitter if study.effects is None else WithinFitter
        # Estimators get seeds below 2³¹, so that any library takes them.
        seeds = np.random.SeedSequence(self.learners.seed).generate_state(len(self.splits)) // 2
        runs: dict[Nuisance, list[CrossFit]] = {each: [] for each in wanted}
        dense_parts: dict[Nuisance, DensePart] = {}
        for split, versions, seed in zip(self.splits, self._versions, seeds, strict=True):
            if not wanted:
                break
            learners = self.learners._replace(seed=int(seed))
            fitter = kind(study, wanted, learners, split, versions, dense_parts, self.progress)
            for nuisance, fit in fitter.fit().items():
                runs[nuisance].append(fit)
            if isinstance(learners.riesz, Balancing):  # it uses all rows, so once is enough
                wanted = {n: f for n, f in wanted.items() if isinstance(n, Regression)}
        return {each: CrossFit.joined(runs.pop(each)) for each in list(runs)}

    def _as_plain(self, nuisance: Nuisance, study: Study) -> tuple[Nuisance, Rows]:
        """Give a nuisance a column for the fit on all rows, and one for each fold's."""
        if nuisance not in self._plain:
            assert nuisance.derived is not None
            columns: Rows = {}

            def version(values: np.ndarray) -> Nuisance:
                name = internal(f"derived {len(self._plain)} {len(columns)}")
                columns[name] = values
                if isinstance(nuisance, Regression):
                    return replace(nuisance, target=name)
                weighted = nuisance.functional.weighted(itemgetter(name), name)
                return Representer(weighted, nuisance.given)

            plain = version(*self._evaluate(nuisance.derived, study, None))
            for repeat, split in enumerate(self.splits):
                lines = self._evaluate(nuisance.derived, study, repeat)
                own = [plain] * split.count if len(lines) == 1 else list(map(version, lines))
                self._versions[repeat][plain] = own
            self._plain[nuisance] = plain, columns
        return self._plain[nuisance]

    def _evaluate(self, derived: Derived, study: Study, repeat: int | None) -> np.ndarray:
        """Give a column over (folds, rows), or without `repeat` the one for a fit on all rows."""
        values = [_applied(self.fits[each], f, repeat) for each, f in derived.parents]
        if derived.function is None:
            return sum(values[1:], values[0])
        return np.atleast_2d(derived.function(study.sample.gather(derived.reads), *values))

    def _targets(self, study: Study, plain: Nuisance) -> np.ndarray:
        """Give each row's target from the parents that held it out, over (repeats, rows)."""
        targets = np.empty((len(self.splits), study.sample.n))
        for line, versions, split in zip(targets, self._versions, self.splits, strict=True):
            for k, version in enumerate(versions[plain]):
                assert isinstance(version, Regression)
                np.copyto(line, study.sample.column(version.column), where=split.fold == k)
        return targets


def _by_fold(function: FittedFunction, functional: Functional, block: Block) -> np.ndarray:
    return block.apply(functional, partial(function.by_fold, block))


def _applied(fit: CrossFit, functional: Functional, repeat: int | None) -> np.ndarray:
    """Give m(W, f) for each fold's f, over (folds, rows), or for the f on all rows."""
    if repeat is None:
        if fit.whole is None and fit.splits[0].count > 1:  # held-out values stand in for that fit
            by_fold, fold = _applied(fit, functional, 0), fit.splits[0].fold
            return by_fold[None, fold, np.arange(len(fold))]
        fit, repeat = fit.whole or fit, 0
    function = fit.functions[min(repeat, len(fit.functions) - 1)]
    values = fit.study.by_row(partial(_by_fold, function, functional))
    return values * fit.study.learned_from if isinstance(fit.nuisance, Representer) else values
