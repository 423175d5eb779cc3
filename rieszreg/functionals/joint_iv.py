"""Several treatments that share their instruments, and whose coefficients solve one system."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.labels import Heading, Label, Section
from rieszreg.estimand.queries import with_design
from rieszreg.functionals.instrumental import PartiallyLinearIV
from rieszreg.functionals.partially_linear import TREATMENT
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score, averaged


class Solved(NamedTuple):
    """The moments of each group, times the inverse of that group's mean first stage."""

    # Over (equations, the outcome and each treatment, repeats, rows)
    terms: np.ndarray
    instruments: np.ndarray  # over (equations, rows)
    # These have the groups first.
    inverse: np.ndarray
    effects: np.ndarray
    gram: np.ndarray  # the instruments' mean products


@dataclass(frozen=True, eq=False, kw_only=True)
class JointIV(PartiallyLinearIV):
    """One treatment's coefficient. Its instrument is the combination that moves no other one.

    The nuisances "treatment k" and "representer k" are those of the k-th treatment.
    """

    every_heading: tuple[Heading, ...]
    solved: dict[object, Solved] = field(default_factory=dict)  # the treatments share it

    def too_few(self, study: Study) -> dict[str, str]:
        """A group that is too thin for one treatment has no estimate for any."""
        reasons = dict(self.first_stage.thin)
        for each in self.treatments:
            own = study.with_columns({TREATMENT: self.design.columns[each.column]})
            reasons |= PartiallyLinearIV.too_few(with_design(self, partialled=each.name), own)
        return reasons

    def _solve(self, fitted: Fitted) -> Solved:
        key = self.outcome.column, fitted.estimator
        if key not in self.solved:
            self.solved[key] = _solved(fitted, len(self.treatments))
        return self.solved[key]

    def _net_of_others(self, fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        """Give the rows of its equation for the outcome and the treatment, each less what the other
        treatments explain of it in two-stage least squares."""
        solved, j = self._solve(fitted), self.position
        codes = self.localization.group_codes(fitted.study.sample.n)
        own = solved.gram[:, j, j, None]
        mix = solved.gram[:, j] / np.where(own > 0, own, np.inf)
        outcome = solved.effects[:, j, None] * mix - solved.effects
        treatments = solved.terms[j, 1:]
        above, below = (np.einsum("nk,krn->rn", each[codes], treatments) for each in (outcome, mix))
        return solved.terms[j, 0] + above, below

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        solved, j = self._solve(fitted), self.position
        outcome, weights = fitted["regression"].outcome, solved.instruments[j]
        score = Score(*self._net_of_others(fitted), {}, outcome, weights, instrumented=True)
        # This puts it on the scale of its own representer, and leaves the ratio as it is.
        own = solved.inverse[self.localization.group_codes(len(outcome)), j, j]
        return [score.times(1 / np.where(own, own, np.inf))]

    def stage_score(self, fitted: Fitted) -> Score:
        """Its instrument is scaled to a variance of one."""
        solved, j = self._solve(fitted), self.position
        size = np.sqrt(solved.gram[self.localization.group_codes(fitted.study.sample.n), j, j])
        size = np.where(size > 0, size, 1.0)
        instrument, products = solved.instruments[j] / size, self._net_of_others(fitted)[1] / size
        return Score(products, instrument[None] ** 2, representer=instrument)

    def sections(self, pool: Pool) -> Iterator[Section]:
        solved, j = self._solve(pool.members[0]), self.position
        section, stage = pool.means(pool.score), pool.means(pool.pooled(self.stage_score))
        # What the dependence between units adds to its equation, for each variable.
        tilt = self.localization.tilt
        roots = self.dependence(pool, np.ones(pool.variance.n) if tilt is None else tilt)
        roots = np.einsum("gl,glkr->kgr", solved.inverse[pool.groups, j], roots)
        own = roots[0] - np.einsum("gk,kgr->gr", solved.effects[pool.groups], roots[1:])
        gram = solved.gram[pool.groups, j]
        below = np.einsum("gk,kgr->gr", gram / gram[:, j, None] ** 1.5, roots[1:])
        slopes = {}
        for k, heading in enumerate(self.every_heading):
            texts = tuple(replace(pool, heading=heading).label(g).text for g in pool.group_labels)
            estimates = pool.means(pool.pooled(partial(self._slope, k=k))).estimates
            slopes[texts] = self.dependent(estimates, roots[1 + k])
        labels = [self._stage_label(label) for label in section.labels]
        yield Section(
            section.labels,
            self.dependent(section.estimates, own),
            Section(labels, self.dependent(stage.estimates, below)),
            facts=self.facts(pool),
            slopes=slopes,
        )
        yield from self.coefficient_sections(len(section.estimates.by_repeat))

    def _slope(self, fitted: Fitted, k: int) -> Score:
        """Give the noise in one slope: its instrument times the k-th first stage's error."""
        solved, j = self._solve(fitted), self.position
        codes = self.localization.group_codes(fitted.study.sample.n)
        explained = np.einsum("nl,ln->n", _inverted(solved.gram)[codes, k], solved.instruments)
        instrument = solved.instruments[j]
        return Score(solved.terms[j, 1 + k] - instrument * explained, None, representer=instrument)

    def _stage_label(self, label: Label) -> Label:
        """The stage's name has the treatment's, which the brackets need not repeat."""
        own = f"{self.call}[{self.headings[0].contrast}"
        text = self.call + label.text.removeprefix(own).replace(", ", "[", 1).removeprefix("]")
        return super()._stage_label(label._replace(text=text, family=self.call))

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        yield next(super().cautions(labels, inference, alpha))
        if np.isinf(inference.limits(alpha)).any():
            yield (
                "The instruments are too weak to tell the treatments apart, so no interval has "
                "ends: a huge effect of the one with the least F could offset any of the others."
            )


def _inverted(matrices: np.ndarray) -> np.ndarray:
    """Invert each, whatever the units of its columns. A group that is left out has zeros."""
    size = np.sqrt(np.abs(np.einsum("gkk->gk", matrices)))
    size = np.where(size > 0, size, np.inf)
    scale = size[:, None] * size[:, :, None]
    return np.linalg.pinv(matrices / scale) / scale


def _solved(fitted: Fitted, count: int) -> Solved:
    local, study = fitted.estimand.localization, fitted.study
    variables = ["regression", *(f"treatment {k}" for k in range(count))]
    representers = [f"representer {j}" for j in range(count)]
    terms = np.array([[fitted.term(v, each) for v in variables] for each in representers])
    instruments = np.array([fitted[each].outcome_weights for each in representers])
    weights = study.weights if local.tilt is None else study.weights * local.tilt
    found = []
    for group in local.group_labels:
        rows = local.rows_of(group, study.sample.n) if local.by else slice(None)
        shares = weights[rows] / (weights[rows].sum() or 1.0)
        means = averaged(np.moveaxis(terms[..., rows] @ shares, 2, 0))
        inverse = _inverted(means[None, :, 1:])[0]
        terms[..., rows] = np.tensordot(inverse, terms[..., rows], 1)
        own = instruments[:, rows] = inverse @ instruments[:, rows]
        found.append((inverse, inverse @ means[:, 0], own * shares @ own.T))
    return Solved(terms, instruments, *map(np.array, zip(*found, strict=True)))
