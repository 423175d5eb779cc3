"""What a fit's nuisances give by themselves: values on each row, and simpler estimators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, plug_in, weighting
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.linked import Inverse, LinkedFit
from rieszreg.data.threads import blas_threads
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.design import filled
from rieszreg.estimand.queries import is_average, link_of
from rieszreg.estimand.scales import point_estimates
from rieszreg.exceptions import RieszError
from rieszreg.inference.scores import averaged
from rieszreg.learners.nuisances import Regression
from rieszreg.learners.selectors import Lava
from rieszreg.plan import Choice
from rieszreg.results.fit import AssembledFit
from rieszreg.solvers.glm import LOG, LOGIT


@blas_threads(1)
def in_range(fit: AssembledFit, member: Fitted) -> CrossFit | None:
    """Give the regression with a link or the linear one, clipped: whichever predicts better.

    Estimates do not need it, since the representer corrects the linear fit, so it is made on
    demand. There is one only where the default learner has regressed an outcome that has a range.
    """
    linear, design = member["regression"], member.estimand.design
    study = linear.study
    learners = fit.specification.options.learners
    plain = Regression(member.estimand.outcome.column, study.given)
    if design.batch or design.own_options or link_of(member.estimand) or linear.is_nested:
        return None
    if linear.nuisance != plain or not isinstance(learners.regression, Lava):
        return None
    y = linear.outcome[study.learned_from]
    if linear.in_range is None and y.min() >= 0:
        link = LOGIT if y.max() <= 1 else LOG
        clipped = LinkedFit.of(study, plain, linear, Inverse(np.positive, 0, link.highest))
        nuisance = replace(plain, link=link)
        weights = study.weights * study.learned_from
        linked = cross_fit([study], {nuisance: []}, learners, linear.splits)[nuisance]
        study.release()
        linear.in_range = min(clipped, linked, key=lambda f: np.mean(f.residuals**2 @ weights))
    return linear.in_range


def link_choices(fit: AssembledFit) -> list[Choice]:
    """Record the link of each outcome that has a range."""
    choices, reason = [], "Its held-out loss is the lower. Estimates use the linear regression."
    for member in fit.members:
        if regression := in_range(fit, member):
            assert isinstance(regression.nuisance, Regression)
            link = regression.nuisance.link
            prefix = member.estimand.outcome.prefix
            topic = f"{prefix}Link of fitted values"
            name = link.name if link else "none, clipped to the range"
            choices.append(Choice(topic, name, reason, "regression=Lasso()", False))
    return choices


def named_members(fit: AssembledFit, shared: bool) -> dict[str, tuple[Pool, Fitted]]:
    """Name each estimand once, or with `shared` each regression."""
    found: dict[object, tuple[str, tuple[Pool, Fitted]]] = {}
    for pool in fit.pools:
        for member in pool.members:
            estimand, name = member.estimand, pool.label().text
            if estimand.wording.title:
                name = estimand.outcome.prefix + estimand.wording.title
            key = member["regression"] if shared else member.estimand
            found.setdefault(key, (name, (pool, member)))
    return dict(found.values())


def by_row(
    fit: AssembledFit, values: Callable[[Pool, Fitted], np.ndarray], shared: bool
) -> pd.Series | pd.DataFrame:
    """Give a Series over the rows, or a column for each function where there are several."""
    columns, index = {}, fit.description.index
    for name, (pool, member) in named_members(fit, shared).items():
        positions = member.study.positions
        columns[name] = np.full(len(index), np.nan)
        columns[name][slice(None) if positions is None else positions] = values(pool, member)
    frame = pd.DataFrame(columns, index=index)
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


def fitted_values(fit: AssembledFit) -> pd.Series | pd.DataFrame:
    """Give γ̂. Fixed effects are known only on the rows that have the outcome."""

    def of(_: Pool, member: Fitted) -> np.ndarray:
        regression = in_range(fit, member) or member["regression"]
        values, seen = averaged(regression.values), member.estimand.outcome.seen
        if not seen or regression.offsets is None:
            return values
        return np.where(regression.study.learned_from, values, np.nan)

    return by_row(fit, of, shared=True)


def residuals(fit: AssembledFit) -> pd.Series | pd.DataFrame:
    """Give Y − γ̂, which is NaN where the outcome is missing."""

    def of(_: Pool, member: Fitted) -> np.ndarray:
        regression = in_range(fit, member) or member["regression"]
        outcome = member.estimand.outcome
        if not outcome.seen:
            return averaged(regression.residuals)
        y, rows = member.study.sample.gather([outcome.column, outcome.seen]).values()
        return np.where(rows, y - averaged(regression.values), np.nan)

    return by_row(fit, of, shared=True)


def estimators(fit: AssembledFit) -> pd.DataFrame:
    estimands = [pool.estimand for pool in fit.pools]
    if not all(is_average(estimand) for estimand in estimands):
        raise RieszError("estimators() compares averages. Fit one, with no curve or cut-off.")
    for estimand in (each for each in estimands if each.design.scale and each.design.batch):
        raise RieszError(filled(estimand.wording.no_row_effects, call=estimand.call))
    pools = [pool for pool in fit.pools if not pool.heading.subtable]
    table = pd.DataFrame({"least_squares": fit.least_squares.values()}, fit.main._names)
    for name, estimator in (("plug_in", plug_in), ("weighting", weighting)):
        values = []
        for pool in pools:
            members = [replace(member, estimator=estimator) for member in pool.members]
            other = Pool(pool.heading, members, pool.sample, pool.variance, thin=pool.thin)
            values.append(point_estimates(other))
        table[name] = np.concatenate(values)
    return table.assign(doubly_robust=fit.main.params, se=fit.main.bse)
