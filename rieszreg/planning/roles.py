"""The part that each variable plays in a study's dictionary."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.exceptions import FormulaError
from rieszreg.formula.terms import BEND, Terms
from rieszreg.formula.text import readable
from rieszreg.functionals.effect import Effect
from rieszreg.functionals.inputs import MAX_NUMERIC_ARMS, Arms
from rieszreg.planning.estimands import Estimand
from rieszreg.planning.intake import Intake


def terms_without(absorbed: set[str], intake: Intake, label: str) -> Terms:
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


def has_arms(name: str, effects: Sequence[Effect], sample: Sample, pilot: Rows) -> bool:
    """A treatment has arms if it has labels, or few values that the effects only move between."""
    if columns.is_labels(pilot[name]):
        Arms.of(name, sample.column(name), "A functional")
        return True
    if len(pd.unique(pilot[name])) > MAX_NUMERIC_ARMS:
        return False
    if len(levels := columns.levels(sample.column(name))) > MAX_NUMERIC_ARMS:
        return False  # an amount that is nearly always zero
    pieces = [piece for effect in effects if name in effect.moves for piece in effect.form(pilot)]
    values = [piece.changes[name] for piece in pieces if name in piece.changes]
    return all(columns.level_codes(value, levels).min() >= 0 for value in values)


def joining(estimands: Sequence[Estimand], treatments: list[str]) -> tuple[list[str], list[str]]:
    """The columns that options add to the controls: as dummies, and with a spline."""
    groups: list[str] = []
    smooth: list[str] = []
    for key, value in (item for estimand in estimands for item in estimand.given.items()):
        if key == "tilt" or not set(value.variables).isdisjoint(treatments):
            smooth += [name for name in value.variables if name not in treatments]
        else:
            (groups if key == "by" else smooth).append(value.label)
    return list(dict.fromkeys(groups)), list(dict.fromkeys(smooth))


def other_treatments(first: Effect, estimands: Sequence[Estimand]) -> list[str]:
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
