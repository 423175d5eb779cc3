"""What all comparisons share: one dictionary, the columns chosen from it, and the folds.

These are settled on one comparison that stands for all, of the treated with the rest.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense
from rieszreg.estimand.design import Batch
from rieszreg.estimand.inputs import indicator
from rieszreg.functionals.staggered.timing import NEVER, UNKNOWN, Cell, Timing
from rieszreg.learners.blocks import cut_into_blocks
from rieszreg.learners.folds import Split, combine
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.nuisances import Functional, Nuisance, Piece
from rieszreg.learners.selectors import Lasso, Selector
from rieszreg.limits import MIN_ARM_CLUSTERS, MIN_ROWS_PER_COLUMN

_FEW_COLUMNS = 60


def effect_on_the_treated(timing: Timing, arm: str) -> Functional:
    """The treated rows enter by their own outcomes, so a cohort may be a single unit."""
    *others, treated = timing.arms
    pieces = [Piece(timing.arms[name], {arm: name}) for name in others]
    weight = indicator(arm, treated)
    return replace(Functional.of(*pieces, weight=weight), direct=weight)


def typical_comparison(timing: Timing, cells: list[Cell]) -> tuple[Batch, pd.Categorical]:
    """Give the rows, outcome and arms of the comparison that stands for all.

    In a panel it has one row for each unit. Those never treated take the cohorts' bases in turn.
    """
    adopting = sorted(cell.cohort for cell in cells if cell.event_time >= 0)
    middle, cohort = adopting[len(adopting) // 2], timing.cohort
    treated = cohort <= middle if timing.not_yet else cohort != NEVER
    rows = np.flatnonzero(cohort != UNKNOWN)
    if timing.unit is None:
        code = 2 * treated + (timing.period >= np.where(treated, cohort, middle))
    else:
        code = treated.astype(int)
        turns = np.random.default_rng(0).choice(adopting, timing.units)[timing.unit]
        base = np.where(treated, cohort, turns) - 1
        distance = np.abs(timing.period - base)
        if timing.no_base is not None:
            distance[timing.no_base] += len(timing.periods)
        rows = rows[np.argsort(distance[rows], kind="stable")]
        rows = np.sort(rows[np.unique(timing.unit[rows], return_index=True)[1]])
    return Batch(rows, partial(_trend, timing)), pd.Categorical.from_codes(code, list(timing.arms))


def _trend(timing: Timing, y: np.ndarray) -> np.ndarray:
    """Take out the means of periods and of treated cells. In a panel, give the change to come."""
    on = timing.period >= timing.cohort
    cell = combine([timing.period, np.where(on, timing.cohort + 2, 0)], len(y))
    centred = y - (np.bincount(cell, y) / np.bincount(cell))[cell]
    if timing.unit is None:
        return centred
    trend, total, count = np.zeros(len(y)), np.zeros(timing.units), np.zeros(timing.units)
    for rows in timing.by_period[::-1]:
        units = timing.unit[rows]
        trend[rows] = (total[units] - count[units] * centred[rows]) / np.maximum(count[units], 1)
        total[units] += centred[rows]
        count[units] += 1
    return trend


def narrowed(study: Study, rows: np.ndarray, timing: Timing) -> Study:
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


def unpenalized(dictionary: Dictionary) -> np.ndarray:
    """Mark the static columns that are unpenalized, the constant among them."""
    free = np.arange(dictionary.static.width) == 0
    free[dictionary.pairs[dictionary.free, 1]] = True
    return free


def chosen_columns(
    study: Study, nuisances: Iterable[Nuisance], split: Split, learners: Learners, compared: float
) -> np.ndarray:
    """Give the static columns that every comparison uses. A typical one has `compared` units.

    Few columns all stay. Of many, those stay that the regression or the representer selects.
    """
    dictionary, static = study.dictionary, study.dictionary.static
    room = min(compared / MIN_ROWS_PER_COLUMN, _FEW_COLUMNS)
    if static.width <= room:
        return np.arange(static.width)
    chosen = unpenalized(dictionary)
    written = [i for term in dictionary.written for i in static.positions(term)]
    if len(written) <= room:
        chosen[written] = True
    own = learners.regression if isinstance(learners.regression, Selector) else learners.riesz
    riesz, selector = (Lasso() if each.is_dense else each for each in (learners.riesz, own))
    wanted: dict[Nuisance, list[Functional]] = {nuisance: [] for nuisance in nuisances}
    for fit in cross_fit([study], wanted, Learners(riesz, selector), [split]).values():
        (function,) = fit.functions
        assert isinstance(function, LinearFunction)
        chosen[dictionary.pairs[(function.coefficients != 0).mean(axis=0) > 0.5, 1]] = True
    return np.flatnonzero(chosen)


def _static(dictionary: Dictionary, chosen: np.ndarray, rows: Rows) -> np.ndarray:
    return np.hstack(
        [dense(block.static[chosen]) for block, _ in cut_into_blocks(dictionary, rows, None)]
    )


def evaluated(study: Study, chosen: np.ndarray, timing: Timing) -> tuple[np.ndarray, np.ndarray]:
    """Give the chosen columns over (columns, distinct rows), and each row's place among those.

    A unit's rows count once where its controls never change.
    """
    sample, static = study.sample, study.dictionary.static
    place = np.arange(sample.n)
    if len(chosen) == 1:
        return np.ones((1, 1)), 0 * place
    names = list({name: None for t in static.terms for f in t.factors for name in f.reads})
    if timing.unit is not None:
        first = np.unique(timing.unit, return_index=True)[1]
        # Workers need not be sent columns that are gathered here only to be compared.
        each = (replace(sample, held=dict(sample.held)).column(name) for name in names)
        if len(timing.periods) == 2:
            rows = np.flatnonzero(timing.period == 0)
            place[rows] = np.arange(len(rows))
            sample = sample.subset(rows)
        elif all(_is_constant(values, first[timing.unit]) for values in each):
            place, sample = (
                np.argsort(np.argsort(first))[timing.unit],
                sample.subset(np.sort(first)),
            )
    parts = sample.map(partial(_static, study.dictionary, chosen), names)
    return np.hstack(list(parts)), place


def _is_constant(values: columns.Values, first: np.ndarray) -> bool:
    return bool(np.all(values == values[first]))
