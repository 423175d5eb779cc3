"""Every cell's fits and scores. Cells that have the same rows in an arm share its G."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.splits import Learning, learner_seeds
from rieszreg.crossfit.study import Study
from rieszreg.dictionary.matrices import dense
from rieszreg.functionals.definition import OUTCOME
from rieszreg.functionals.staggered import sharing
from rieszreg.functionals.staggered.ridge import Ridge
from rieszreg.functionals.staggered.timing import Cell, Part, Timing
from rieszreg.learners.blocks import Block
from rieszreg.learners.estimators import EstimatorFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.selectors import Selector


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
    learning: Learning
    _estimators: dict[Any, list[EstimatorFunction]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return stored | {"_estimators": {}}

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
                    block = self._block(treated.rows)
                    on_treated = np.array([f.by_fold(block, {}).mean(axis=0) for f in fitted])
                rho = ridge.representer(columns @ self._weights[treated.rows])
                alpha = rho @ ridge.columns
                arms.append(ArmFit(part, outcome, held_out, on_treated, alpha, rho, fitted))
            yield CellFit(cell, treated, treated.outcome(self.y), arms)

    def _regression(self, ridge: Ridge, part: Part, y: np.ndarray) -> tuple[np.ndarray, Any]:
        learner = self.learning.regression
        if self.in_sample or isinstance(learner, Selector):
            coefficients = ridge.regression(y)
            folds = self._folds.take(part.rows, axis=1)
            return (coefficients @ ridge.columns).take(
                folds * len(y) + np.arange(len(y))
            ), coefficients
        block, splits = self._block(part.rows), self._on(part.rows)
        block.rows[OUTCOME] = y
        key = part.rows.tobytes(), y.tobytes()
        if key not in self._estimators:
            seeds = learner_seeds(self.learning.seed, len(splits))
            self._estimators[key] = [
                EstimatorFunction(learner, block, OUTCOME, split, seed)
                for split, seed in zip(splits, seeds, strict=True)
            ]
        functions = self._estimators[key]
        held_out = [f.held_out(block, s.fold)({}) for f, s in zip(functions, splits, strict=True)]
        return np.array(held_out), functions

    def _block(self, rows: np.ndarray) -> Block:
        """Give rows to an estimator. It is fitted within one arm, so they all show the same."""
        study = self.study
        whole = study.sample.gather(study.reads)
        arms = {factor.label for factor in study.dictionary.arms}
        taken = {name: v[0 * rows if name in arms else rows] for name, v in whole.items()}
        return Block(study.dictionary, taken, study.weight)
