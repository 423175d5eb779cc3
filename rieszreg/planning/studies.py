"""Grouping effects that can share a dictionary, and preparing each group for cross-fitting."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import Study
from rieszreg.crossfit.task import Task
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.build import Layout, build_dictionary
from rieszreg.dictionary.factors import FactorMaker
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import BEND, Terms
from rieszreg.formula.text import identifier, readable
from rieszreg.functionals.effect import Effect
from rieszreg.functionals.inputs import MAX_NUMERIC_ARMS, Arms
from rieszreg.inference.influence import Sampling
from rieszreg.planning import checks
from rieszreg.planning.estimands import Estimand
from rieszreg.planning.intake import OUTCOME, WEIGHT, Intake
from rieszreg.planning.options import Options
from rieszreg.planning.outside import bind_samples
from rieszreg.planning.splits import cluster_dummies

PILOT_ROWS = 20_000
_PILOT_CELLS = 20_000_000
_DENOMINATOR = "\0denominator"

Member = tuple[Estimand, Effect]


@dataclass(frozen=True)
class Plan:
    study: Study
    members: list[Member]
    strata: list[np.ndarray]


def share_dictionaries(estimands: Sequence[Estimand]) -> list[list[Member]]:
    """Effects share one unless they have their own rows, or must leave a variable out."""
    groups: dict[object, list[Member]] = {}
    for estimand in estimands:
        for effect in estimand.effects:
            key = id(effect.subsample) if effect.subsample else effect.per and id(estimand)
            groups.setdefault(key, []).append((estimand, effect))
    return list(groups.values())


def draw_pilot(sample: Sample, names: Sequence[str]) -> tuple[np.ndarray, Rows]:
    """The same rows whatever the seed, and wherever the data live."""
    size = min(max(_PILOT_CELLS // len(names), PILOT_ROWS // 4), PILOT_ROWS)
    positions = np.arange(sample.n) if sample.n <= size else None
    if positions is None:
        positions = np.sort(np.random.default_rng(0).choice(sample.n, size, replace=False))
    return positions, sample.subset(positions).gather(names)


def _own_rows(first: Effect, intake: Intake) -> Sample:
    sample = intake.sample
    if first.per is not None:
        sample = sample.assign({_DENOMINATOR: first.per[1]})
    if (part := first.subsample) is not None:
        outcome = part.outcome(sample.column(OUTCOME))
        sample = sample.subset(part.positions).assign({OUTCOME: outcome, **part.columns})
    return sample


def _terms_without(absorbed: set[str], intake: Intake, label: str) -> Terms:
    """The habit of listing such a variable among the controls changes nothing."""
    terms = {}
    for term, kept in intake.controls.terms.items():
        expressions = [intake.expressions[text.removeprefix(BEND)] for text in term]
        clash = absorbed.intersection(name for e in expressions for name in e.variables)
        if not clash:
            terms[term] = kept
        elif len(term) > 1 or not re.fullmatch(r"\w+|(C|factor)\(\w+(,.*)?\)", term[0]):
            raise FormulaError(
                f"{label} cannot hold {min(clash)!r} fixed, so the term "
                f"{readable(':'.join(term))} cannot be a control. Remove it."
            )
    return terms


def _is_discrete(name: str, effects: Sequence[Effect], sample: Sample, pilot: Rows) -> bool:
    """A treatment has arms if it has labels, or few values that the effects only move between."""
    if columns.is_labels(pilot[name]):
        Arms.of(name, sample.column(name), "A functional")
        return True
    if len(pd.unique(pilot[name])) > MAX_NUMERIC_ARMS:
        return False
    levels = columns.levels(sample.column(name))
    pieces = [piece for effect in effects if name in effect.moves for piece in effect.form(pilot)]
    values = [piece.changes[name] for piece in pieces if name in piece.changes]
    return all(columns.level_codes(value, levels).min() >= 0 for value in values)


def _joining(members: list[Member], treatments: list[str]) -> tuple[list[str], list[str]]:
    """The columns that options add to the controls: as dummies, and with a spline."""
    groups, smooth = [], []
    for key, value in (item for estimand, _ in members for item in estimand.given.items()):
        if key == "tilt" or not set(value.variables).isdisjoint(treatments):
            smooth += [name for name in value.variables if name not in treatments]
        else:
            (groups if key == "by" else smooth).append(value.label)
    return list(dict.fromkeys(groups)), list(dict.fromkeys(smooth))


def _other_treatments(first: Effect, estimands: Sequence[Estimand]) -> list[str]:
    """Where a treatment is partialled out, the other functionals' treatments are its controls."""
    if first.subsample is not None or (first.per and first.moves):
        return []
    others = [
        effect for estimand in estimands for effect in estimand.effects if not effect.subsample
    ]
    names = [
        n for e in others if not (e.per and e.moves) for n in (e.per[:1] if e.per else e.moves)
    ]
    return [name for name in dict.fromkeys(names) if name not in (*first.absorbs, *first.moves)]


def plan_study(
    members: list[Member],
    estimands: Sequence[Estimand],
    intake: Intake,
    sampling: Sampling,
    options: Options,
) -> Plan:
    effects = tuple(effect for _, effect in members)
    first, label = effects[0], members[0][0].label
    sample = _own_rows(first, intake)
    if sample.n < checks.MIN_ROWS:
        where = f" for {first.moves[0]}" if first.subsample else ""
        raise DataError(f"Only {sample.n} rows are left{where}; a fit needs {checks.MIN_ROWS}.")
    treatments = list(dict.fromkeys(name for effect in effects for name in effect.moves))
    groups, smooth = _joining(members, treatments)
    smooth += [name for name in _other_treatments(first, estimands) if name not in treatments]
    terms = _terms_without(set(first.absorbs), intake, label)
    texts = dict.fromkeys(text.removeprefix(BEND) for term in terms for text in term)
    outcomes = (OUTCOME, _DENOMINATOR) if first.per else (OUTCOME,)
    weight = None if intake.weights is None else WEIGHT
    names = [*outcomes, *filter(None, [weight]), *treatments, *groups, *smooth]
    names += [name for effect in effects for name in effect.reads]
    names += [name for text in texts for name in intake.expressions[text].variables]
    positions, pilot = draw_pilot(sample, list(dict.fromkeys(names)))
    for text in texts:
        if text not in intake.controls.named:
            name = readable(text)
            checks.check_not_identifier(name, pilot[name], len(positions) < sample.n)
    arms = [name for name in treatments if _is_discrete(name, effects, sample, pilot)]
    written = {name: text for effect in effects for name, text in effect.scales.items()}
    scales = {
        name: Expression(written.get(name, identifier(name)), intake.scope)
        for name in treatments
        if name not in arms
    }
    layout = Layout(
        terms,
        intake.controls.intercept,
        intake.expressions,
        options.dictionary,
        options.max_columns,
        tuple(arms),
        scales,
        tuple(groups),
        tuple(smooth),
    )
    maker = FactorMaker(sample, pilot, positions)
    dictionary = build_dictionary(layout, maker, pilot[OUTCOME])

    rows = None if first.subsample is None else first.subsample.positions
    whole, strata = [], []
    for cluster in sampling.clusters:
        cluster = cluster if rows is None else pd.factorize(cluster[rows])[0]
        dummies = cluster_dummies(dictionary, pilot, cluster[positions])
        (strata if dummies else whole).append(cluster)
        dictionary = dictionary.freeing(dummies)
    for estimand in {id(estimand): estimand for estimand, _ in members}.values():
        if estimand.by is not None:
            strata.insert(0, estimand.by.codes if rows is None else estimand.by.codes[rows])
    study = Study(
        Task(dictionary, effects, outcomes, weight), maker.sample, rows, pilot, positions, whole
    )
    outside = {}
    for i, (estimand, effect) in enumerate(members):
        checks.check_effect(study, i, estimand.label)
        checks.check_arms(study, i, estimand.by)
        if effect.samples:
            derived = estimand.given.values()
            outside[i] = bind_samples(study, i, derived, intake, options.missing, estimand.label)
    if first.subsample is None:
        checks.check_outcome_has_no_copy(study, intake.outcome.label)
    study.outside = outside
    return Plan(study, members, strata)
