"""A best linear projection of the effect: its regressors, and its predictions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.basis import Basis
from rieszreg.dictionary.build import build_dictionary
from rieszreg.dictionary.dictionary import Layout
from rieszreg.dictionary.factors import FactorMaker
from rieszreg.dictionary.matrices import dense
from rieszreg.estimand.contract import Pool
from rieszreg.estimand.design import OUTCOME, filled
from rieszreg.estimand.labels import Label, Section
from rieszreg.estimand.localization import MAX_GROUPS
from rieszreg.estimand.means import mixing_of
from rieszreg.exceptions import FormulaError, check_alpha
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.terms import factors_of, parse_controls, unbent
from rieszreg.formula.text import normalize
from rieszreg.inference.intervals import Inference, critical_values
from rieszreg.inference.means import projection
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.new_rows import Reader, check_replayable, on_every_row
from rieszreg.results.parameters import Parameters
from rieszreg.results.prediction import averages_among

_ROW = columns.internal("row")


def _check(pool: Pool) -> None:
    estimand = pool.estimand
    design = estimand.design
    if design.own_options or design.own_axis or design.other_frames:
        raise FormulaError(f"{estimand.call} has no effect for each row to project. Use by=.")
    if design.scale:
        raise FormulaError(filled(estimand.wording.no_row_effects, call=estimand.call))
    if estimand.wording.no_projection:
        raise FormulaError(filled(estimand.wording.no_projection, call=estimand.call))


def _check_variables(pool: Pool, variables: list[str]) -> None:
    estimand, study = pool.estimand, pool.members[0].study
    held = {name for f in study.dictionary.factors for name in f.variables}
    for name in variables:
        if name in estimand.nuisances.moves:
            raise FormulaError(
                f"{estimand.call} moves {name}, so it cannot be projected on it. "
                f"Use along={name} or by= in the formula."
            )
        if name in pool.sample.fills:
            raise FormulaError(
                f"{name!r} has gaps, so the effect cannot be projected on it. Drop those rows and "
                "fit again."
            )
        if name not in held:
            raise FormulaError(
                f"{name!r} is not among the controls, so the scores are not adjusted for it. "
                "Add it to the formula and fit again."
            )


class Regressors:
    """They are some terms of the controls, with the `estimates` of a pool's score on them."""

    def __init__(self, pool: Pool, terms: str, scope: Scope) -> None:
        _check(pool)
        text = re.sub(r"^~\s*", "", normalize(terms, scope.columns))
        controls = parse_controls(text, [], MAX_GROUPS)  # by= projects on as many dummies
        expressions = {text: Expression(text, scope) for text in factors_of(controls.terms)}
        variables = sorted({name for e in expressions.values() for name in e.variables})
        _check_variables(pool, variables)
        sample = pool.sample
        rows = sample.gather([OUTCOME, *variables])
        layout = Layout(controls.terms, controls.intercept, expressions, "as_written", MAX_GROUPS)
        maker = FactorMaker(sample, rows, np.arange(sample.n))
        dictionary = build_dictionary(layout, maker, rows[OUTCOME])
        matrix = dense(dictionary.static.matrix(rows, sample.n))[dictionary.pairs[:, 1]]
        names = dictionary.names()
        written = [":".join(expressions[unbent(t)].label for t in term) for term in controls.terms]
        rank = {label: i for i, label in enumerate(["Intercept", *written])}
        places = [rank.get(re.sub(r"\[[^]]*\]", "", name), len(rank)) for name in names]
        order = np.argsort(places, kind="stable")
        self.names = [names[i] for i in order]
        self.dictionary = dictionary
        self.order = order
        self.data = maker.sample
        solve = partial(projection, variance=pool.variance, design=matrix[order], names=self.names)
        if mixing := mixing_of(pool):
            self.estimates = mixing.estimates(pool.score, matrix, solve)
        else:
            self.estimates = solve(pool.score)

    def predict(self, inference: Inference, frame: Any, alpha: float) -> pd.DataFrame:
        sample, reads = self.data, self.dictionary.reads
        if frame is not None:
            check_replayable(self.dictionary.factors)
            sample = Reader(self.data, {}, self.dictionary.factors).open(frame, reads)
        chosen = self.dictionary.pairs[self.order, 1]
        line = partial(_on_the_line, self.dictionary.static, chosen, inference)
        counted = sample.assign({_ROW: np.zeros(sample.n, bool)})  # an intercept reads no column
        estimate, centre, se = np.hstack(list(counted.map(line, [_ROW, *reads])))
        reach = critical_values(alpha / 2, inference.df.min()) * se
        limits = {"lower": centre - reach, "upper": centre + reach}
        table = pd.DataFrame({"estimate": estimate, "se": se} | limits)
        return table.set_axis(sample.index) if frame is None else on_every_row(sample, table)


def _on_the_line(basis: Basis, chosen: np.ndarray, inference: Inference, rows: Rows) -> np.ndarray:
    """Give x′β, the centre of its interval and its standard error, over (3, rows)."""
    x = dense(basis.matrix(rows, columns.length(rows)))[chosen]
    variance = np.einsum("kn,kn->n", inference.covariance @ x, x)
    return np.array([inference.values @ x, inference.centres @ x, np.sqrt(variance.clip(0))])


class Projection(Parameters):
    """It holds the coefficients β of a best linear projection, which can predict."""

    def __init__(self, fit: AssembledFit, terms: str, caller: Mapping[str, Any]) -> None:
        pools = averages_among(fit.pools)
        scope = fit.specification.formula.scope
        scope = replace(scope, caller={**scope.caller, **caller})
        self._regressors = {name: Regressors(pool, terms, scope) for name, pool in pools.items()}
        sections = []
        for name, own in self._regressors.items():
            prefix = f"{name}: " if len(pools) > 1 else ""
            sections.append(Section([Label(prefix + term) for term in own.names], own.estimates))
        table = fit.table(assemble(sections, fit.assembly.variance), None)
        calls = ", ".join(dict.fromkeys(pool.estimand.call for pool in pools.values()))
        about = replace(table._description, title=f"Best linear projection of {calls}")
        super().__init__(table._labels, table._inference, table._scores, about)

    def predict(self, frame: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """Give x′β on each row of a frame, or of the data, with `se`, `lower` and `upper`.

        The intervals are pointwise, and cover the projection. That is the mean effect at x only
        where the effect is linear in the terms. Several effects add a level to the columns.

        Args:
            frame: New rows. By default, those of the fit.
            alpha: One minus the confidence level.

        Returns:
            A frame with a row for each row.

        Examples:
            >>> result.project("age").predict({"age": [30, 50]})
        """
        check_alpha(alpha)
        tables, start = {}, 0
        for name, regressors in self._regressors.items():
            own = self._inference.subset(start + np.arange(len(regressors.order)))
            tables[name] = regressors.predict(own, frame, alpha)
            start += len(regressors.order)
        return pd.concat(tables, axis=1) if len(tables) > 1 else tables[name]
