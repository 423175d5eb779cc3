"""Each row's estimated effect: from the fitted regression, or from a learner of the scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.graph import cross_fit
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.estimand.checks import ignores_a_constant
from rieszreg.estimand.contract import Pool
from rieszreg.estimand.design import NO_ROW_EFFECTS, filled
from rieszreg.estimand.protocols import HasRowEffects
from rieszreg.exceptions import RieszError, listing, suggest
from rieszreg.inference.scores import averaged
from rieszreg.learners.blocks import Block, FittedFunction, cut_into_blocks
from rieszreg.learners.estimators import EstimatorFunction, is_estimator
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import AS_OBSERVED, Functional, Piece
from rieszreg.results.description import Description
from rieszreg.results.fit import AssembledFit
from rieszreg.results.new_rows import Reader, check_replayable, on_every_row
from rieszreg.results.nuisances import in_range

_TARGET, _MASS = columns.internal("score"), columns.internal("mass")


def averages_among(pools: Sequence[Pool]) -> dict[str, Pool]:
    """Name the pools whose score is one average's. by= and along= leave that score alone."""
    averages = [pool for pool in pools if pool.heading.point is None and not pool.heading.subtable]
    if not averages:
        raise RieszError("These results are a curve, which has no effect for each row.")
    return {pool.label().text: pool for pool in averages}


class RowEffects:
    """It gives the effect on each row that lies behind one average."""

    def __init__(self, pool: Pool, fit: AssembledFit) -> None:
        self.pool, self.fit = pool, fit
        self.name = pool.label().text
        self.estimand = estimand = pool.estimand
        if estimand.wording.no_row_effects or not isinstance(estimand, HasRowEffects):
            reason = estimand.wording.no_row_effects or NO_ROW_EFFECTS
            raise RieszError(filled(reason, call=estimand.call))
        self.study = pool.members[0].study
        self.split = pool.members[0]["regression"].splits[0]  # any further learning follows it

    @classmethod
    def among(cls, fit: AssembledFit, name: str | None) -> list[RowEffects]:
        """Take every average, or those with this label, call or outcome."""
        named = averages_among(fit.pools)
        chosen = [
            pool
            for text, pool in named.items()
            if name in (None, text, pool.estimand.call)
            or f"{name}: " == pool.estimand.outcome.prefix
        ]
        if not chosen:
            hint = suggest(str(name), named)
            raise RieszError(f"effect={name!r} is not in these results. {hint}")
        return [cls(pool, fit) for pool in chosen]

    @cached_property
    def functional(self) -> Functional:
        """An estimand with one slope for all rows refuses this, but can still take a learner."""
        assert isinstance(self.estimand, HasRowEffects)
        return self.estimand.row_effect()

    @property
    def regression(self) -> CrossFit:
        """With fixed effects it stays linear, since under a link they would not cancel."""
        member = self.pool.members[0]
        ranged = None if self.study.effects else in_range(self.fit, member)
        return ranged or member["regression"]

    @property
    def reader(self) -> Reader:
        study = self.study
        calls = self.fit.specification.formula.calls
        options = [expression for call in calls for expression in call.variable_options]
        return Reader(study.sample, study.pilot_rows, study.dictionary.factors, options)

    def check_is_an_effect(self, method: str) -> None:
        if self.pool.heading.level:
            raise RieszError(
                f"{self.name} is a mean of the outcome, but {method} needs an effect. "
                f"Fit ate({self.estimand.nuisances.moves[0]})."
            )

    def described(self, title: str, facts: dict[str, str]) -> Description:
        """Describe an analysis of this effect. A note says so if the rows do not count alike."""
        about = self.fit.description
        outcome = self.estimand.outcome.label
        notes = []
        about = about.of_outcome(outcome) if outcome else about
        if self.pool.score.denominator is not None:
            notes.append(f"Means and shares weight the rows as {self.estimand.call} does.")
        return replace(about, title=title, facts=about.facts | facts, notes=notes)

    def _typical(self) -> Rows:
        """One row that holds a middling value of each treatment."""
        typical = {}
        for name in self.estimand.nuisances.moves:
            values = self.study.pilot_rows[name]
            typical[name] = values[np.argsort(values)[[len(values) // 2]]]
        return typical

    def out_of_fold(self, learner: Any) -> pd.Series:
        """Predict each of the fit's rows with the functions that were learned without its fold."""
        if learner is not None:
            return pd.Series(self.priorities(learner, self.split), self.pool.sample.index)
        values = self.regression.at_pieces(self.functional).mean(axis=0)
        self.study.release()
        pieces = self.functional.form(self.study.sample.gather(self.functional.columns))
        effects = sum(p.coefficient * v for p, v in zip(pieces, values, strict=True))
        return pd.Series(effects, self.pool.sample.index)

    def priorities(self, learner: Any, split: Split) -> np.ndarray:
        """Learn afresh on a split, and predict each held-out row from its controls alone."""
        if learner is not None:
            function, block = self._learn(learner, split)
            return function.held_out(block, split.fold)({})
        form = partial(_starting_at, self._typical(), self.functional)
        functional = replace(self.functional, form=form)
        options = self.fit.specification.options
        nuisance = self.regression.nuisance
        fit = cross_fit([self.study], {nuisance: [functional]}, options.learners, [split])[nuisance]
        self.study.release()
        return fit.applied[functional][0]

    def on_frame(self, frame: Any, learner: Any) -> pd.Series:
        """Predict new rows with the mean of every fold's function."""
        study = self.study
        check_replayable(study.dictionary.factors)
        if study.effects is not None and not ignores_a_constant(study.sample, self.functional):
            raise RieszError(
                f"{self.name} depends on the fixed effects, which are not kept for new rows. Call "
                "predict() with no frame, or fit a contrast such as ate(d)."
            )
        functional = self.functional if learner is None else AS_OBSERVED
        sample, reads = self._read(frame, functional)
        if learner is None:
            dictionary = study.dictionary
            functions = self.regression.functions
        else:
            function, block = self._learn(learner, self.split)
            dictionary, functions = block.dictionary, [function]
        predicting = partial(_mean_over_folds, functions, functional, dictionary)
        return on_every_row(sample, pd.Series(np.concatenate(list(sample.map(predicting, reads)))))

    def _read(self, frame: Any, functional: Functional) -> tuple[Sample, list[str]]:
        """Read the columns that a functional needs, and fill in any treatment that it ignores."""
        pieces, typical = functional.form(self.study.pilot_rows), self._typical()
        for name in functional.moves:
            if not all(np.isscalar(piece.changes.get(name)) for piece in pieces):
                del typical[name]
        calls = self.fit.specification.formula.calls
        named = {name for call in calls for name in call.variables}
        named |= {expression.label for call in calls for expression in call.variable_options}
        # A user's own functional is offered every column, and may use few of them.
        reads = [*self.study.dictionary.reads, *functional.moves]
        reads += [name for name in functional.reads if name in named]
        sample = self.reader.open(frame, [n for n in reads if n not in typical], functional.reads)
        sample = sample.assign({name: value.repeat(sample.n) for name, value in typical.items()})
        return sample, reads + [name for name in functional.reads if name in sample.source.names]

    def _learn(self, learner: Any, split: Split) -> tuple[FittedFunction, Block]:
        """Regress numerator / denominator on the controls, with the denominator as a weight."""
        study, score = self.study, self.pool.score
        if not is_estimator(learner):
            raise RieszError(
                f"learner={learner!r} is not an estimator. Pass a scikit-learn regressor, such as "
                "RandomForestRegressor(min_samples_leaf=50)."
            )
        if study.sample.source.index is None:
            raise RieszError(
                "learner= needs all rows in memory, so it cannot follow a fit on a Dask frame. "
                "Leave it out, or fit on frame.compute()."
            )
        moves = set(self.estimand.nuisances.moves)
        controls = tuple(term for term in study.dictionary.features if not term.variables & moves)
        dictionary = replace(study.dictionary, features=controls)
        rows = study.sample.gather(study.reads)
        counted = np.flatnonzero(score.masses > 0)
        masses = self.pool.variance.weighted(score.masses)[counted]
        targets = averaged(score.numerator)[counted] / score.masses[counted]
        own = columns.take(rows, counted) | {_TARGET: targets, _MASS: masses / masses.mean()}
        block = Block(dictionary, own, _MASS if np.ptp(masses) else None)
        split = Split(split.fold[counted], split.train)
        seed = self.fit.specification.options.seed
        return EstimatorFunction(learner, block, [_TARGET], split, seed), Block(dictionary, rows)


def _starting_at(typical: Rows, functional: Functional, rows: Rows) -> list[Piece]:
    """Give the functional's pieces as if every row had the typical treatment."""
    start = {name: value.repeat(columns.length(rows)) for name, value in typical.items()}
    return [Piece(p.coefficient, start | dict(p.changes)) for p in functional.form(rows | start)]


def _mean_over_folds(
    functions: list[FittedFunction], functional: Functional, dictionary: Dictionary, rows: Rows
) -> np.ndarray:
    total = np.zeros(columns.length(rows))
    for block, span in cut_into_blocks(dictionary, rows, None):
        for piece in block.pieces(functional):
            values = [function.by_fold(block, piece.changes).mean(axis=0) for function in functions]
            total[span] += piece.coefficient * np.mean(values, axis=0)
    return total


def predict(effects: list[RowEffects], frame: Any, learner: Any) -> pd.Series | pd.DataFrame:
    """Give a Series over the rows, or a column for each effect where there are several."""
    predicted = {}
    for effect in effects:
        own = effect.out_of_fold(learner) if frame is None else effect.on_frame(frame, learner)
        predicted[effect.name] = own.to_numpy()
    table = pd.DataFrame(predicted, own.index)
    return table.iloc[:, 0] if len(effects) == 1 else table


def choose_one(effects: list[RowEffects], method: str) -> RieszError:
    names = [effect.name for effect in effects]
    return RieszError(
        f"These results hold several effects ({listing(names)}), and {method} needs one. "
        f"Name it, as in effect={names[0]!r}."
    )
