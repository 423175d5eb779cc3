"""The regressors of a best linear projection of the effect."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rieszreg.dictionary.build import Layout, build_dictionary
from rieszreg.dictionary.factors import FactorMaker
from rieszreg.dictionary.matrices import dense
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.formula.terms import BEND, parse_controls
from rieszreg.formula.text import normalize
from rieszreg.inference.means import projection
from rieszreg.planning.intake import OUTCOME, Intake
from rieszreg.targets import Part, Place, Target

MAX_TERMS = 200


def project(
    target: Target, terms: str, intake: Intake, caller: Mapping[str, Any], prefix: str
) -> Part:
    first = target.members[0]
    if first.effect.samples or first.effect.profile:
        raise FormulaError(
            f"{target.estimand.label} has no effect for each row to project. Use by=."
        )
    scope = replace(intake.scope, caller={**intake.scope.caller, **caller})
    text = re.sub(r"^~\s*", "", normalize(terms, scope.columns))
    controls = parse_controls(text, [], MAX_TERMS)
    texts = {text.removeprefix(BEND) for term in controls.terms for text in term}
    expressions = {text: Expression(text, scope) for text in texts}
    variables = sorted({name for e in expressions.values() for name in e.variables})
    held = {name for f in first.study.task.dictionary.factors for name in f.variables}
    for name in variables:
        if name in first.effect.moves:
            raise FormulaError(
                f"{target.estimand.label} moves {name}, so it cannot be projected on it. "
                f"Use along={name} or by= in the formula."
            )
        if name not in held:
            raise FormulaError(
                f"{name!r} is not among the controls, so the scores are not adjusted for it. "
                "Add it to the formula and fit again."
            )
    sample = target.sample
    rows = sample.gather([OUTCOME, *variables])
    layout = Layout(controls.terms, controls.intercept, expressions, "as_written", MAX_TERMS)
    maker = FactorMaker(sample, rows, np.arange(sample.n))
    dictionary = build_dictionary(layout, maker, rows[OUTCOME])
    design = dense(dictionary.static.matrix(rows, sample.n))[dictionary.pairs[:, 1]]
    names = dictionary.names()
    written = [
        ":".join(expressions[t.removeprefix(BEND)].label for t in term) for term in controls.terms
    ]
    rank = {label: i for i, label in enumerate(["Intercept", *written])}
    order = np.argsort(
        [rank.get(re.sub(r"\[[^]]*\]", "", n), len(rank)) for n in names], kind="stable"
    )
    names = [names[i] for i in order]
    estimates = projection(target.score, target.sampling, design[order], names)
    return Part([Place(prefix + name) for name in names], estimates)
