"""Every cell's fits and scores, as a batch of problems. Cells with the same rows in an arm share G.

The default learners solve a batch by ridge. Any other is cross-fitted on each problem's rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import Rows, internal
from rieszreg.dictionary.matrices import dense
from rieszreg.estimand.design import OUTCOME
from rieszreg.functionals.staggered import sharing
from rieszreg.functionals.staggered.timing import Cell, Part, Timing
from rieszreg.learners.folds import Split
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.nuisances import Functional, Given, Nuisance, Piece, Regression, Representer
from rieszreg.learners.ridge import Ridge
from rieszreg.learners.selectors import Selector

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
class Comparisons:
    """It fits cells when asked, the same way each time, so a result need not store the fits."""

    timing: Timing
    study: Study  # on all rows
    y: np.ndarray
    chosen: np.ndarray  # the static columns in use
    splits: list[Split]  # over all rows; one fold that trains on itself if nothing is learned
    learners: Learners
    _learned: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return stored | {"_learned": {}}

    @property
    def in_sample(self) -> bool:
        return self.splits[0].count == 1

    @cached_property
    def penalized(self) -> np.ndarray:
        """Each arm is fitted alone, and may hold few of the rows that a found term needs."""
        penalized = ~sharing.unpenalized(self.study.dictionary)
        penalized[self.study.dictionary.static.learned_positions()] = True
        return penalized[self.chosen]

    @cached_property
    def scales(self) -> np.ndarray:
        spread = dense(self.study.pilot.static[self.chosen]).std(axis=1)
        self.study.release()
        return np.where(spread > 1e-8, spread, 1.0)

    @cached_property
    def _evaluated(self) -> tuple[np.ndarray, np.ndarray]:
        matrix, place = sharing.evaluated(self.study, self.chosen, self.timing)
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

    def _study(self, rows: np.ndarray, own: Rows) -> Study:
        """Give some rows the chosen columns. A fit is of one arm, so all rows show the same."""
        whole, pairs = self.study, np.column_stack([0 * self.chosen, self.chosen])
        dictionary = replace(whole.dictionary, pairs=pairs, free=~self.penalized)
        arms = {arm.label: whole.sample.column(arm.label)[0 * rows] for arm in dictionary.arms}
        return replace(whole, dictionary=dictionary).on(rows, arms | own)
