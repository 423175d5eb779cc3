"""The regression behind fitted values and predictions, which stay in the outcome's range.

Estimates do not need it, since the representer corrects the linear fit. So it is made on demand.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.linked import Inverse, LinkedFit
from rieszreg.crossfit.passes import Learners
from rieszreg.data.threads import blas_threads
from rieszreg.estimand.contract import Fitted
from rieszreg.learners.nuisances import Regression
from rieszreg.learners.selectors import Lava
from rieszreg.plan import Choice
from rieszreg.solvers.links import LOG, LOGIT, Link


def _link_for(member: Fitted, learners: Learners) -> Link | None:
    """Give the link to try, where the default learner has regressed the outcome itself."""
    fit, design = member["regression"], member.estimand.design
    if design.batch or design.is_local or design.own_axis or design.link or fit.is_nested:
        return None
    if fit.nuisance != Regression(member.estimand.outcome.column, fit.study.given):
        return None
    y = fit.outcome[fit.study.learned_from]
    if not isinstance(learners.regression, Lava) or y.min() < 0:
        return None
    return LOGIT if y.max() <= 1 else LOG


def _loss(fit: CrossFit) -> float:
    return float(np.mean(fit.residuals**2 @ (fit.study.weights * fit.study.learned_from)))


@blas_threads(1)
def in_range(member: Fitted, learners: Learners) -> CrossFit:
    """Give the regression with a link or the linear one, clipped: whichever predicts better."""
    fit, link = member["regression"], _link_for(member, learners)
    if link is not None and fit.in_range is None:
        assert isinstance(fit.nuisance, Regression)
        study, nuisance = fit.study, replace(fit.nuisance, link=link)
        clipped = LinkedFit.of(study, fit.nuisance, fit, Inverse(np.positive, 0, link.highest))
        linked = cross_fit([study], {nuisance: []}, learners, fit.splits)[nuisance]
        study.release()
        fit.in_range = min(clipped, linked, key=_loss)
    return fit.in_range or fit


def link_choices(members: Iterable[Fitted], learners: Learners) -> list[Choice]:
    """Record the link of each outcome that has a range."""
    choices, reason = [], "Its held-out loss is the lower. Estimates use the linear regression."
    for member in (member for member in members if _link_for(member, learners)):
        nuisance = in_range(member, learners).nuisance
        assert isinstance(nuisance, Regression)
        topic = f"{member.estimand.outcome.prefix}Link of fitted values"
        name = nuisance.link.name if nuisance.link else "none, clipped to the range"
        choices.append(Choice(topic, name, reason, "regression=Lasso()", False))
    return choices
