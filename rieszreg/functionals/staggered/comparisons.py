"""Every cell's fits and scores, as a batch of problems. Cells with the same rows in an arm share G.

The default learners solve a batch by ridge. Any other is cross-fitted on each problem's rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import Rows, internal
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense
from rieszreg.estimand.contract import Estimand, Fitted
from rieszreg.estimand.design import OUTCOME
from rieszreg.functionals.staggered.panel import Uncached
from rieszreg.functionals.staggered.timing import Cell, Part, Timing
from rieszreg.learners.blocks import LinearFunction, cut_into_blocks
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Functional, Given, Nuisance, Piece, Regression, Representer
from rieszreg.learners.selectors import Lasso, Selector
from rieszreg.limits import MIN_ARM_CLUSTERS, MIN_ROWS_PER_COLUMN, ROUNDING
from rieszreg.solvers.ridge import Ridge

_FEW_COLUMNS = 60  # with more, selecting once costs less than fitting all in every cell
_IN_ARM = internal("in the arm")


class ArmFit(NamedTuple):
    """An arm that is learned from, with its fits."""

    part: Part
    outcome: np.ndarray
    held_out: np.ndarray  # the regression, over (repeats, the arm's rows)
    on_treated: np.ndarray  # and its mean over the folds, over (repeats, treated rows)
    alpha: np.ndarray  # the weights with which the arm's rows stand in for the treated
    rho: np.ndarray
    fitted: Any  # coefficients over (every repeat's folds, columns), or an estimator a repeat


class CellFit(NamedTuple):
    cell: Cell
    treated: Part
    outcome: np.ndarray
    arms: list[ArmFit]

    @property
    def effects(self) -> np.ndarray:
        """Each treated row's outcome less what it would have been, over (repeats, rows)."""
        return self.outcome + sum(arm.part.sign * arm.on_treated for arm in self.arms)


@dataclass(eq=False)
class Comparisons(Uncached):
    """It fits cells when asked, the same way each time, so a result need not store the fits."""

    timing: Timing
    study: Study  # on all rows
    y: np.ndarray
    chosen: np.ndarray  # the static columns in use
    splits: list[Split]  # over all rows; one fold that trains on itself if nothing is learned
    learners: Learners
    _learned: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_learned": {}}

    @property
    def in_sample(self) -> bool:
        return self.splits[0].count == 1

    @cached_property
    def penalized(self) -> np.ndarray:
        """Each arm is fitted alone, and may hold few of the rows that a found term needs."""
        penalized = ~_unpenalized(self.study.dictionary)
        penalized[self.study.dictionary.static.learned_positions()] = True
        return penalized[self.chosen]

    @cached_property
    def scales(self) -> np.ndarray:
        spread = dense(self.study.pilot.static[self.chosen]).std(axis=1)
        self.study.release()
        return np.where(spread > 1e-8, spread, 1.0)

    @cached_property
    def _evaluated(self) -> tuple[np.ndarray, np.ndarray]:
        """The chosen columns over (columns, distinct rows), and each row's place among those."""
        sample, timing, names = self.study.sample, self.timing, _controls(self.study)
        place = np.arange(sample.n)
        if len(self.chosen) == 1:
            self.study.release()
            return np.ones((1, 1)), 0 * place
        if timing.unit is not None:
            earliest = np.empty(timing.units, int)
            for rows in timing.by_period[::-1]:
                earliest[timing.unit[rows]] = rows
            # Workers need not be sent columns that are gathered here only to be compared.
            each = (replace(sample, held=dict(sample.held)).column(name) for name in names)
            own, kept = earliest[timing.unit], np.sort(earliest)
            # One row serves a unit if no other can be a base, or if its controls never change.
            if len(timing.periods) == 2 or all(np.all(values == values[own]) for values in each):
                sample, place = sample.subset(kept), kept.searchsorted(earliest)[timing.unit]
        parts = sample.map(partial(_static, self.study.dictionary, self.chosen), names)
        matrix = np.hstack(list(parts))
        matrix /= self.scales[:, None]
        return matrix, place

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.study.weights

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each repeat starts among the folds of all repeats, and the end."""
        return np.cumsum([0, *(split.count for split in self.splits)])

    @cached_property
    def _folds(self) -> np.ndarray:
        return np.array([split.fold for split in self.splits]) + self.starts[:-1, None]

    @cached_property
    def _averaging(self) -> np.ndarray:
        counts = np.diff(self.starts)
        return np.repeat(np.diag(1 / counts), counts, axis=1)

    def _columns(self, rows: np.ndarray) -> np.ndarray:
        matrix, place = self._evaluated
        return matrix.take(place[rows], axis=1)

    def _on(self, rows: np.ndarray) -> list[Split]:
        """Give the splits of an arm. A fold that holds all its rows is trained on itself."""
        splits = []
        for split in self.splits:
            fold = split.fold[rows]
            empty = split.train @ np.bincount(fold, minlength=split.count) == 0
            splits.append(Split(fold, split.train | empty[:, None]))
        return splits

    def _ridge(self, rows: np.ndarray) -> Ridge:
        training = np.vstack([split.train[:, split.fold] for split in self._on(rows)])
        return Ridge(self._columns(rows), self.penalized, self._weights[rows], training)

    def fit(self, cells: Iterable[Cell]) -> Iterator[CellFit]:
        """Yield the fits in order of base period, since that decides the rows and controls."""
        ridges: dict[bytes, Ridge] = {}
        regressions: dict[bytes, tuple[np.ndarray, Any]] = {}
        last = None
        for cell in sorted(cells):
            *parts, treated = self.timing.parts(cell)
            keys = [part.rows.tobytes() for part in parts]
            ridges = {
                key: ridges.get(key) or self._ridge(p.rows)
                for key, p in zip(keys, parts, strict=True)
            }
            # A panel's outcome changes with the period, whereas a cross-section's rows fix it.
            kept = self.timing.unit is None or last == (cell.base, cell.period)
            regressions = {key: regressions[key] for key in keys if kept and key in regressions}
            last = cell.base, cell.period
            columns, arms = self._columns(treated.rows), []
            for key, part in zip(keys, parts, strict=True):
                ridge, outcome = ridges[key], part.outcome(self.y)
                if key not in regressions:
                    regressions[key] = self._regression(ridge, part, outcome)
                held_out, fitted = regressions[key]
                if isinstance(fitted, np.ndarray):
                    on_treated = self._averaging @ fitted @ columns
                else:
                    block = self._study(treated.rows, {}).whole_block()
                    on_treated = np.array([f.by_fold(block, {}).mean(axis=0) for f in fitted])
                alpha, rho = self._representer(ridge, part, treated, columns)
                arms.append(ArmFit(part, outcome, held_out, on_treated, alpha, rho, fitted))
            yield CellFit(cell, treated, treated.outcome(self.y), arms)

    def _regression(self, ridge: Ridge, part: Part, y: np.ndarray) -> tuple[np.ndarray, Any]:
        learner = self.learners.regression
        if self.in_sample or (isinstance(learner, Selector) and learner.is_dense):
            coefficients = ridge.regression(y)
            folds = self._folds.take(part.rows, axis=1)
            places = folds * len(y) + np.arange(len(y))
            return (coefficients @ ridge.columns).take(places), coefficients
        key = part.rows.tobytes(), y.tobytes()
        if key not in self._learned:
            self._learned[key] = self._cross_fit(Regression(OUTCOME), part.rows, {OUTCOME: y})
        return self._learned[key]

    def _representer(
        self, ridge: Ridge, part: Part, treated: Part, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give an arm's weights, and their coefficients. `columns` are those of the treated."""
        if self.in_sample or self.learners.riesz.is_dense:
            rho = ridge.representer(columns @ self._weights[treated.rows])
            return rho @ ridge.columns, rho
        rows = np.union1d(part.rows, treated.rows)
        in_arm = np.isin(rows, part.rows)
        functional = Functional(lambda rows: [Piece(1 - rows[_IN_ARM], {})], reads=(_IN_ARM,))
        nuisance = Representer(functional, Given(rows=_IN_ARM))
        values, coefficients = self._cross_fit(nuisance, rows, {_IN_ARM: 1.0 * in_arm})
        return values.mean(axis=0)[in_arm], coefficients.mean(axis=0)

    def _cross_fit(self, nuisance: Nuisance, rows: np.ndarray, own: Rows) -> tuple[np.ndarray, Any]:
        """Give held-out values, and what `ArmFit.fitted` holds."""
        study = replace(self._study(rows, own), given=nuisance.given)
        fit = cross_fit([study], {nuisance: []}, self.learners, self._on(rows))[nuisance]
        linear = [each.coefficients for each in fit.functions if isinstance(each, LinearFunction)]
        return fit.values, np.vstack(linear) * self.scales if linear else fit.functions

    def _dictionary(self, arms: int) -> Dictionary:
        """Give this many arms their own coefficients on the chosen columns."""
        pairs = np.array(list(product(range(arms), self.chosen)))
        return replace(self.study.dictionary, pairs=pairs, free=np.tile(~self.penalized, arms))

    def _study(self, rows: np.ndarray, own: Rows) -> Study:
        """Give some rows the chosen columns. A fit is of one arm, so all rows show the same."""
        whole = replace(self.study, dictionary=self._dictionary(1))
        arms = {f.label: whole.sample.column(f.label)[0 * rows] for f in whole.dictionary.arms}
        return whole.on(rows, arms | own)

    def _coefficients(self, by_arm: list[np.ndarray]) -> np.ndarray:
        """Turn each arm's coefficients, over (folds, columns), into those on the dictionary."""
        patterns = self.study.dictionary.patterns
        assert patterns is not None
        grid = np.einsum("am,akc->kmc", np.linalg.pinv(patterns), by_arm) / self.scales
        grid[np.abs(grid) <= ROUNDING * np.abs(grid).max()] = 0
        return grid.reshape(len(grid), -1)

    def member(self, fit: CellFit, estimand: Estimand) -> Fitted:
        """Give a cell as a fitted estimand like any other, which diagnostics and bounds ask for."""
        arms, (functional,) = fit.arms, estimand.nuisances.functionals
        members = [*(arm.part.rows for arm in arms), fit.treated.rows]
        order = np.argsort(np.concatenate(members))

        def joined(*by_arm: np.ndarray) -> np.ndarray:
            return np.concatenate(by_arm, axis=-1)[..., order]

        rows = joined(*members)
        codes = np.repeat(range(len(members)), list(map(len, members)))
        own = {
            functional.moves[0]: pd.Categorical.from_codes(codes[order], list(self.timing.arms)),
            estimand.outcome.column: joined(*(arm.outcome for arm in arms), fit.outcome),
        }
        dictionary = self._dictionary(self.study.dictionary.moving.width)
        study = replace(self.study, dictionary=dictionary).on(rows, own)

        # Nothing is learned from the treated, whose fit is the untreated one plus the mean effect.
        effect = np.average(fit.effects, axis=1, weights=self._weights[fit.treated.rows])
        untreated = fit.outcome - fit.effects
        values = joined(*(arm.held_out for arm in arms), untreated + effect[:, None])
        applied = {functional: joined(*(np.zeros_like(arm.held_out) for arm in arms), -untreated)}
        functions = arms[0].fitted
        if isinstance(functions, np.ndarray):
            treated = -np.sum([arm.part.sign * arm.fitted for arm in arms], axis=0)
            treated[:, 0] += effect.mean()
            every = self._coefficients([*(arm.fitted for arm in arms), treated])
            functions = [LinearFunction(each) for each in np.split(every, self.starts[1:-1])]
        splits = [Split(split.fold[rows], split.train) for split in self.splits]
        nuisance = estimand.nuisances["regression"]
        regression = CrossFit(study, nuisance, splits, functions, values, applied)

        alpha = joined(*(arm.part.sign * arm.alpha for arm in arms), np.zeros(len(fit.outcome)))
        rhos = [arm.part.sign * arm.rho[None] for arm in arms]
        function = LinearFunction(self._coefficients([*rhos, np.zeros_like(rhos[0])]))
        nuisance = estimand.nuisances["representer"]
        representer = CrossFit(study, nuisance, [Split.none(len(rows))], [function], alpha[None])
        return Fitted(estimand, study, {"regression": regression, "representer": representer})


def columns_and_splits(
    estimand: Estimand, timing: Timing, study: Study, learning: Learning, compared: float
) -> tuple[np.ndarray, list[Split]]:
    """Settle what all comparisons share, on a typical one that has `compared` units.

    Few columns all stay. Of many, those stay that the regression or the representer selects.
    """
    dictionary, static, n = study.dictionary, study.dictionary.static, study.sample.n
    by, batch = estimand.localization.by, estimand.design.batch
    if static.width == 1 or (by is not None and _controls(study) == [by.name]):
        # Means need no folds, and so ignore the seed.
        return np.arange(static.width), [Split.none(n)] * learning.repeats
    assert batch is not None
    typical = _narrowed(study, batch.rows, timing)
    drawn = learning.splits(typical)
    owner = np.arange(n) if timing.unit is None else timing.unit
    place = np.zeros(owner.max() + 1, int)
    place[owner[batch.rows]] = np.arange(len(batch.rows))
    splits = [Split(split.fold[place[owner]], split.train) for split in drawn]

    room = min(compared / MIN_ROWS_PER_COLUMN, _FEW_COLUMNS)
    if static.width <= room:
        return np.arange(static.width), splits
    chosen, learners = _unpenalized(dictionary), learning.learners
    written = [i for term in dictionary.written for i in static.positions(term)]
    if len(written) <= room:
        chosen[written] = True
    own = learners.regression if isinstance(learners.regression, Selector) else learners.riesz
    riesz, selector = (Lasso() if each.is_dense else each for each in (learners.riesz, own))
    wanted: dict[Nuisance, list[Functional]] = {each: [] for each in estimand.nuisances.values()}
    for fit in cross_fit([typical], wanted, Learners(riesz, selector), drawn[:1]).values():
        (function,) = fit.functions
        assert isinstance(function, LinearFunction)
        chosen[dictionary.pairs[(function.coefficients != 0).mean(axis=0) > 0.5, 1]] = True
    return np.flatnonzero(chosen), splits


def _narrowed(study: Study, rows: np.ndarray, timing: Timing) -> Study:
    """Keep the rows of the typical comparison, and deal each cohort evenly among the folds."""
    cohort = pd.factorize(timing.cohort[rows])[0]
    clusters = [pd.factorize(cluster[rows])[0] for cluster in study.clusters]
    strata = [cohort, *(codes[rows] for codes in study.strata)]
    if timing.unit is None:
        strata.append(timing.period[rows])
        # A cohort's own base period is learned from, so its only cluster cannot be held out.
        for i, cluster in enumerate(clusters):
            count = pd.Series(cluster).groupby(cohort).transform("nunique").to_numpy()
            split = np.where(count < MIN_ARM_CLUSTERS, -1 - np.arange(len(rows)), cluster)
            clusters[i] = pd.factorize(split)[0]
    positions = np.searchsorted(rows, study.pilot_positions)
    own = {"positions": rows, "pilot_positions": positions, "clusters": clusters, "strata": strata}
    return replace(study, sample=study.sample.subset(rows), **own)  # type: ignore[arg-type]


def _unpenalized(dictionary: Dictionary) -> np.ndarray:
    """Mark the static columns that are unpenalized, the constant among them."""
    free = np.arange(dictionary.static.width) == 0
    free[dictionary.pairs[dictionary.free, 1]] = True
    return free


def _controls(study: Study) -> list[str]:
    factors = (factor for term in study.dictionary.static.terms for factor in term.factors)
    return list(dict.fromkeys(name for factor in factors for name in factor.reads))


def _static(dictionary: Dictionary, chosen: np.ndarray, rows: Rows) -> np.ndarray:
    blocks = cut_into_blocks(dictionary, rows, None)
    return np.hstack([dense(block.static[chosen]) for block, _ in blocks])
