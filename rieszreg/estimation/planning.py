"""Grouping the estimands that can share a dictionary, and preparing a study for each group."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.pilot import draw_pilot
from rieszreg.crossfit.splits import cluster_dummies, cluster_slopes
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.build import build_dictionary
from rieszreg.dictionary.dictionary import Dictionary, Layout
from rieszreg.dictionary.factors import FactorMaker
from rieszreg.estimand import queries
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.inputs import Arms
from rieszreg.estimand.localization import MAX_GROUPS
from rieszreg.estimation.other_samples import read_other_samples
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import Terms
from rieszreg.formula.text import readable
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Functional, Given
from rieszreg.limits import MAX_NUMERIC_ARMS, MIN_DEFAULT_CLUSTERS, MIN_ROWS
from rieszreg.overlap.support import MATERIAL_SHARE
from rieszreg.solvers.effects import FixedEffects, in_fixed_order
from rieszreg.specification.dependence import Sites
from rieszreg.specification.formula import BoundFormula
from rieszreg.specification.levels import is_fixed_by
from rieszreg.specification.specification import WEIGHT, Specification


def sharing_a_study(estimands: Sequence[Estimand]) -> list[list[Estimand]]:
    """Estimands share one unless they have their own rows or fixed effects, or exclude a column."""
    groups: dict[object, list[Estimand]] = {}
    for estimand in estimands:
        design = estimand.design
        call = estimand.localization if design.excluded or design.stands_alone else None
        # A link's slope differs with the outcome.
        weighting = queries.link_of(estimand) and estimand.outcome
        key = design.batch or call, design.arm_effects, weighting, estimand.outcome.seen
        groups.setdefault(key, []).append(estimand)
    return list(groups.values())


def plan_study(
    members: list[Estimand], given: Given, specification: Specification, variance: Variance
) -> Study:
    """Choose the pilot and the dictionary for one stage of the estimands that share them."""
    first, options = members[0], specification.options
    formula, batch = specification.formula.with_controls(given.terms), first.design.batch
    sample = _own_columns(members, specification.sample)
    functionals = [f for estimand in members for f in estimand.nuisances.stages[given]]
    treatments = list(dict.fromkeys(n for e in members for n in e.nuisances.treatments(given)))
    groups, smooth = _joining_the_controls(members, specification.estimands, treatments, sample)
    terms, needs_controls = _terms_without(first, formula), queries.needs_controls(first)
    weight = None if specification.weights is None else WEIGHT

    regressed = [name for estimand in members for name in estimand.nuisances.targets(given)]
    outcomes = list(dict.fromkeys(estimand.outcome.column for estimand in members))
    responses = [n for e in members for n in e.design.responses or e.nuisances.targets(given)]
    reads = [*outcomes, *regressed, *responses, *filter(None, [weight, given.rows])]
    reads += [name for functional in functionals for name in functional.columns]
    names = dict.fromkeys([*reads, *treatments, *groups, *smooth, *formula.variables_of(terms)])
    grouped = [local.by for local in dict.fromkeys(e.localization for e in members)]
    by_codes = [by.codes for by in grouped if by is not None]
    among = None if batch is None else batch.rows
    effects = specification.effects
    finest = None if effects is None else effects.factors[0]
    positions, pilot = draw_pilot(sample, list(names), treatments, by_codes, finest, among)
    formula.check_dot(terms, pilot, len(positions) < sample.n)

    arms = [name for name in treatments if _has_arms(name, functionals, sample, pilot)]
    scales = {n: Expression(t, formula.scope) for f in functionals for n, t in f.scales.items()}
    amounts = [name for name in treatments if name not in arms]
    # A unit's rows mirror each other once its mean is out, so none may train for another.
    panel = None if specification.clusters else specification.panel
    kinds = variance.clusters if panel is None else [specification.codes(panel)]
    clusters = [kinds[i] for i in in_fixed_order(kinds)]
    training = np.flatnonzero(sample.column(given.rows)) if given.rows else None
    layout = Layout(
        terms,
        formula.controls.intercept,
        formula.expressions,
        options.dictionary,
        options.max_columns,
        tuple(arms),
        {name: scales.get(name) or Expression.column(name) for name in amounts},
        tuple(groups),
        tuple(smooth),
        tuple(dict.fromkeys(responses)),
        weight,
        clusters,
        effects,
        training,
        queries.link_of(first),
        needs_controls,
        any(estimand.design.own_slopes for estimand in members),
    )
    maker = FactorMaker(sample, pilot, positions)
    dictionary = build_dictionary(layout, maker, np.array([pilot[name] for name in outcomes]))

    # The user's folds may split the units and blocks that the user did not name.
    unnamed = panel is not None or isinstance(specification.dependence, Sites)
    given_folds = options.has_given_folds and unnamed
    if effects is not None and specification.panel is not None:
        for codes in effects.codes:  # a unit's own trend is a fixed effect, whatever the clusters
            if codes.max() + 1 >= MIN_DEFAULT_CLUSTERS:
                slopes = cluster_slopes(dictionary, pilot, codes[positions])
                dictionary = dictionary.alone(slopes).freeing(slopes)
    whole, strata = [], [*by_codes[::-1], *variance.strata]
    strata += [sample.column(name) for name in filter(None, [first.outcome.seen])]
    for cluster in clusters:
        own, told_apart = cluster[positions], False
        # With no check of overlap, dummies that fix the treatment would take its effect for theirs.
        if needs_controls or not all(is_fixed_by(pilot[n], own) for n in treatments):
            dictionary, told_apart = _freeing_dummies(dictionary, pilot, own, effects)
        if told_apart or given_folds:
            strata.append(cluster)
        else:
            whole.append(cluster)
    reads = list(dict.fromkeys([*dictionary.reads, *reads]))
    rows = None if batch is None else np.arange(sample.n)
    study = Study(dictionary, maker.sample, rows, reads, weight, pilot, positions, whole, strata)
    study.given, study.effects = given, effects
    for estimand in members:
        if estimand.design.other_frames and estimand.outcome.column == outcomes[0]:
            for f in estimand.nuisances.stages[given]:
                study.other_samples[f] = read_other_samples(study, estimand, f, specification)
    return study


def _freeing_dummies(
    dictionary: Dictionary, pilot: Rows, cluster: np.ndarray, effects: FixedEffects | None
) -> tuple[Dictionary, bool]:
    """Lift the penalty from the terms that tell clusters apart, and say whether there are any."""
    terms = cluster_dummies(dictionary, pilot, cluster)
    if effects is not None:
        slopes = cluster_slopes(dictionary, pilot, cluster)
        dictionary, terms = dictionary.alone(slopes), terms + slopes
    return dictionary.freeing(terms), bool(terms)


def _own_columns(members: list[Estimand], sample: Sample) -> Sample:
    first = members[0]
    if first.design.batch is not None:
        whole = sample.gather(estimand.outcome.column for estimand in members)
        outcomes = {name: first.design.batch.outcome(y) for name, y in whole.items()}
        sample = sample.assign(outcomes)
    if sample.n < MIN_ROWS:
        raise DataError(f"Only {sample.n} rows are left; a fit needs {MIN_ROWS}.")
    return sample.assign({name: v for e in members for name, v in e.design.columns.items()})


def _joining_the_controls(
    members: list[Estimand], everyone: Sequence[Estimand], treatments: list[str], sample: Sample
) -> tuple[list[str], list[str]]:
    """Give the columns that options and other calls add: as dummies, and with a spline."""
    groups: list[str] = []
    smooth: list[str] = []
    for estimand in members:
        for key, value in estimand.localization.given.items():
            if key == "tilt" or not set(value.variables).isdisjoint(treatments):
                smooth += value.variables
            elif key == "by":
                groups.append(value.label)
            else:
                smooth.append(value.label)
    if not members[0].design.stands_alone:
        smooth += [name for estimand in everyone for name in queries.treatments(estimand)]
    apart = {*treatments, *members[0].design.excluded}
    follows = partial(_follows, members[0], sample)
    smooth = [name for name in dict.fromkeys(smooth) if name not in apart and not follows(name)]
    return [name for name in dict.fromkeys(groups) if not follows(name)], smooth


def _follows(estimand: Estimand, sample: Sample, name: str) -> bool:
    """Tell whether a column has values of its own in the rows whose outcome is imputed, as the time
    since adoption does. It can sort those rows, but cannot be a control."""
    effects = estimand.design.arm_effects
    if effects is None or len(effects.imputed) != 1:
        return False
    codes, learned = pd.factorize(sample.column(name))[0], np.isin(effects.arm, [*effects.imputed])
    unseen = np.bincount(codes, learned)[codes[~learned]] == 0
    return bool(codes.max() < min(MAX_GROUPS, sample.n / 5) and unseen.mean() > MATERIAL_SHARE)


def _terms_without(estimand: Estimand, formula: BoundFormula) -> Terms:
    """Leave out the excluded columns, so that listing one among the controls changes nothing."""
    terms = {}
    listed = set(estimand.design.excluded).intersection(formula.in_controls)
    for term, kept in formula.controls.terms.items():
        clash = listed and listed.intersection(formula.variables_of([term]))
        if not clash:
            terms[term] = kept
        elif not queries.needs_controls(estimand):
            continue
        elif len(term) > 1 or not re.fullmatch(r"\w+|(C|factor)\(\w+(,.*)?\)", term[0]):
            raise FormulaError(
                f"{estimand.call} cannot hold {min(clash)!r} fixed, so the term "
                f"{readable(':'.join(term))} cannot be a control. Remove it."
            )
    return terms


def _has_arms(name: str, functionals: Sequence[Functional], sample: Sample, pilot: Rows) -> bool:
    """A treatment has arms if it has labels, or few values that functionals only move between."""
    if columns.is_labels(pilot[name]):
        Arms.of(name, sample.column(name), "A functional")
        return True
    if any(name in f.scales for f in functionals) or len(pd.unique(pilot[name])) > MAX_NUMERIC_ARMS:
        return False
    levels = columns.levels(sample.column(name))
    if len(levels) > MAX_NUMERIC_ARMS:
        return False  # an amount that is nearly always zero
    pieces = [piece for f in functionals if name in f.moves for piece in f.form(pilot)]
    values = [piece.changes[name] for piece in pieces if name in piece.changes]
    return all(columns.level_codes(value, levels).min() >= 0 for value in values)
