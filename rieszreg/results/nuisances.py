"""What a fit's nuisances give by themselves: values on each row, and simpler estimators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, plug_in, weighting
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.design import filled
from rieszreg.estimand.queries import is_average
from rieszreg.estimand.scales import point_estimates
from rieszreg.exceptions import RieszError
from rieszreg.inference.scores import averaged
from rieszreg.results.fit import AssembledFit
from rieszreg.results.nuisance_checks import named_members
from rieszreg.results.ranges import in_range


def by_row(
    fit: AssembledFit, values: Callable[[Pool, Fitted], np.ndarray], shared: bool
) -> pd.Series | pd.DataFrame:
    """Give a Series over the rows, or a column for each function where there are several."""
    columns, index = {}, fit.description.index
    for name, (pool, member) in named_members(fit.pools, shared).items():
        positions = member.study.positions
        columns[name] = np.full(len(index), np.nan)
        columns[name][slice(None) if positions is None else positions] = values(pool, member)
    frame = pd.DataFrame(columns, index=index)
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


def fitted_values(fit: AssembledFit) -> pd.Series | pd.DataFrame:
    """Give γ̂. Fixed effects are known only on the rows that have the outcome."""

    def of(_: Pool, member: Fitted) -> np.ndarray:
        regression = in_range(member, fit.specification.options.learners)
        values, seen = averaged(regression.values), member.estimand.outcome.seen
        if not seen or regression.offsets is None:
            return values
        return np.where(regression.study.learned_from, values, np.nan)

    return by_row(fit, of, shared=True)


def residuals(fit: AssembledFit) -> pd.Series | pd.DataFrame:
    """Give Y − γ̂, which is NaN where the outcome is missing."""

    def of(_: Pool, member: Fitted) -> np.ndarray:
        regression = in_range(member, fit.specification.options.learners)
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

    def column(estimator: Callable[[CrossFit, CrossFit], np.ndarray]) -> np.ndarray:
        members = ([replace(m, estimator=estimator) for m in pool.members] for pool in pools)
        others = (
            Pool(p.heading, own, p.sample, p.variance, thin=p.thin)
            for p, own in zip(pools, members, strict=True)
        )
        return np.concatenate([point_estimates(pool) for pool in others])

    columns = {
        "least_squares": fit.least_squares.values(fit.main._names),
        "plug_in": column(plug_in),
        "weighting": column(weighting),
    }
    return pd.DataFrame(columns | {"doubly_robust": fit.main.params, "se": fit.main.bse})
