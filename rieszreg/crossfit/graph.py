"""The one cross-fitter: it learns any graph of nuisances, each after its parents, on shared splits.

A nested functional is the same problem at each stage (Chernozhukov, Newey, Singh and Syrgkanis,
2022). Representers run forward and regressions backward, and those of a stage share G.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter

import numpy as np

from rieszreg.crossfit.fits import CrossFit, Fits
from rieszreg.crossfit.linked import fit_with_link
from rieszreg.crossfit.passes import Learners, StudyFitter, Versions
from rieszreg.crossfit.progress import Progress
from rieszreg.crossfit.study import Blocks, Study
from rieszreg.crossfit.within import WithinFitter
from rieszreg.data.columns import Rows, internal
from rieszreg.learners.blocks import FittedFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.graph import Wanted, parents_of
from rieszreg.learners.nuisances import Derived, Functional, Nuisance, Regression, Representer


def cross_fit(
    studies: Sequence[Study],
    wanted: Wanted,
    learners: Learners,
    splits: Sequence[Split],
    progress: Progress | None = None,
) -> Fits:
    """Learn each nuisance on the study that has its conditioning set. All have the same rows."""
    return _Graph(studies, wanted, learners, list(splits), progress or Progress()).fit()


@dataclass
class _Graph:
    studies: Sequence[Study]
    wanted: Wanted
    learners: Learners
    splits: list[Split]
    progress: Progress
    _fits: Fits = field(default_factory=dict)
    # Each nested nuisance as one of plain columns, with those columns.
    _plain: dict[Nuisance, tuple[Nuisance, Versions, Rows]] = field(default_factory=dict)

    def fit(self) -> Fits:
        fits, steps = self._fits, []
        known: set[Nuisance] = set()
        while len(known) < len(self.wanted):
            ready = [n for n in self.wanted if n not in known and known.issuperset(parents_of(n))]
            first = next((n for n in ready if isinstance(n, Representer)), ready[0])
            steps.append([each for each in ready if each.given == first.given])
            known.update(steps[-1])
        self.progress.scale /= max(len(steps), 1)
        for step in steps:
            # A regression's noise depends on the weights beside it, so those are solved again.
            if any(isinstance(each, Regression) for each in step):
                step += [n for n in fits if isinstance(n, Representer) and n.given == step[0].given]
            fits |= self._fit_stage(step)
        return fits

    def _fit_stage(self, nuisances: list[Nuisance]) -> Fits:
        given = nuisances[0].given
        source = study = next((s for s in self.studies if s.given == given), self.studies[0])
        plain, versions = {each: each for each in nuisances}, {}
        for each in (each for each in nuisances if each.derived is not None):
            plain[each], versions[plain[each]], columns = self._as_plain(each)
            study = study.with_columns(columns)
        nested = [p.functional for n, p in plain.items() if isinstance(p, Representer) and n != p]
        wanted = {
            plain[n]: [*self.wanted[n], *nested] if isinstance(n, Regression) else []
            for n in nuisances
        }
        linked = {n: f for n, f in wanted.items() if isinstance(n, Regression) and n.link}
        fitting = partial(self._fit_linear, versions=versions)
        others: Wanted = {n: f for n, f in wanted.items() if n not in linked}
        fits: Fits = {}
        for regression, functionals in linked.items():
            assert isinstance(regression, Regression)
            fits |= fit_with_link(study, regression, functionals, others, fitting)
        fits |= fitting(study, {n: f for n, f in others.items() if n not in fits})
        if study is not source:
            study.release()
        for each in nuisances:
            fit = fits[plain[each]]
            for version in (fit, fit.whole or fit):
                version.is_nested = each.derived is not None
            for functional, effective in fit.effective.items():
                effective.is_nested = functional in nested
            if fit.is_nested and isinstance(each, Regression):
                fit.targets = _held_out(study, versions[plain[each]], self.splits)
        return {each: fits[plain[each]] for each in nuisances}

    def _fit_linear(
        self, study: Study, wanted: Wanted, versions: Mapping[Nuisance, Versions]
    ) -> Fits:
        kind = StudyFitter if study.effects is None else WithinFitter
        fitter = kind(study, wanted, self.learners, self.progress, versions)
        return fitter.fit(self.splits) if wanted else {}

    def _as_plain(self, nuisance: Nuisance) -> tuple[Nuisance, Versions, Rows]:
        """Give a nuisance a column for the fit on all rows, and one for each fold's."""
        if nuisance not in self._plain:
            assert nuisance.derived is not None
            columns: Rows = {}

            def version(values: np.ndarray) -> Nuisance:
                name = internal(f"derived {len(self._plain)} {len(columns)}")
                columns[name] = values
                if isinstance(nuisance, Regression):
                    return replace(nuisance, target=name)
                return Representer(
                    nuisance.functional.weighted(itemgetter(name), name), nuisance.given
                )

            (whole,) = self._evaluate(nuisance.derived, None)
            plain, by_fold = version(whole), []
            for repeat, split in enumerate(self.splits):
                lines = self._evaluate(nuisance.derived, repeat)
                by_fold.append(
                    [plain] * split.count if len(lines) == 1 else list(map(version, lines))
                )
            self._plain[nuisance] = plain, by_fold, columns
        return self._plain[nuisance]

    def _evaluate(self, derived: Derived, repeat: int | None) -> np.ndarray:
        """Give a column over (folds, rows), or without `repeat` the one for a fit on all rows."""
        values = [_applied(self._fits[each], f, repeat) for each, f in derived.parents]
        if derived.function is None:
            return sum(values[1:], values[0])
        rows = self.studies[0].sample.gather(derived.reads)
        return np.atleast_2d(derived.function(rows, *values))


def _held_out(study: Study, versions: Versions, splits: list[Split]) -> np.ndarray:
    """Give each row's target from the parents that held it out, over (repeats, rows)."""
    targets = np.empty((len(splits), study.sample.n))
    for line, own, split in zip(targets, versions, splits, strict=True):
        for k, version in enumerate(own):
            assert isinstance(version, Regression)
            np.copyto(line, study.sample.column(version.column), where=split.fold == k)
    return targets


def _by_fold(function: FittedFunction, functional: Functional, blocks: Blocks) -> np.ndarray:
    parts = []
    for block, _ in blocks:
        terms = [
            p.coefficient * function.by_fold(block, p.changes) for p in block.pieces(functional)
        ]
        parts.append(sum(terms[1:], terms[0]))
    return np.hstack(parts)


def _applied(fit: CrossFit, functional: Functional, repeat: int | None) -> np.ndarray:
    """Give m(W, f) for each fold's f, over (folds, rows), or for the f on all rows."""
    if repeat is None:
        if fit.whole is None and fit.splits[0].count > 1:  # held-out values stand in for that fit
            by_fold, fold = _applied(fit, functional, 0), fit.splits[0].fold
            return by_fold[None, fold, np.arange(len(fold))]
        fit, repeat = fit.whole or fit, 0
    study, function = fit.study, fit.functions[min(repeat, len(fit.functions) - 1)]
    parts = study.map(partial(_by_fold, function, functional), np.zeros(study.sample.n, bool))
    values = np.hstack(list(parts))
    return values * study.learned_from if isinstance(fit.nuisance, Representer) else values
