"""An estimand by least squares: its own score, with unpenalized nuisances fitted on all rows.

That is the coefficient of the treatment for a contrast or a slope, and two-stage least squares
where there is an instrument.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rieszreg.crossfit.fits import CrossFit, debiased
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.partialling import net_of_controls
from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import REFERENCE
from rieszreg.estimand.inputs import indicator
from rieszreg.estimand.instruments import Instrument, width_of
from rieszreg.estimand.queries import is_average, unstratified
from rieszreg.estimand.textbook_design import GROUP, TILT, TextbookDesign
from rieszreg.exceptions import SizeError
from rieszreg.inference.scores import averaged
from rieszreg.learners.folds import Split
from rieszreg.learners.graph import Wanted, wanted_by
from rieszreg.learners.nuisances import (
    Functional,
    Nuisance,
    Regression,
    Representer,
    partialling_out,
)
from rieszreg.learners.selectors import Lasso
from rieszreg.limits import HELD_VALUES, MAX_VALUES, ROUNDING
from rieszreg.solvers.gram import pseudo_inverse

_NET_OUTCOME = internal("outcome less the effects")
# Past these, least squares may take longer than the fit did.
_CHEAP_SOLVING = 4e9  # columns³, over all nuisances
_FEW_GROUPS = 5


class TextbookEstimates(NamedTuple):
    """Arrays have the groups of by= first. Without it, there is one."""

    values: np.ndarray
    influence: np.ndarray  # over (groups, rows)
    outside: dict[int, np.ndarray]  # the same, for the rows of other samples
    representers: list[CrossFit]  # none, unless `regressions` has some
    inverse: np.ndarray  # turns the sums of the groups' functionals into the estimates
    regressions: list[CrossFit]  # the original fit's: the outcome's, then any excluded treatment's
    instrumented: bool
    references: np.ndarray | None = None  # for scale=, the means that the values are added to


def has_textbook_estimate(pool: Pool) -> bool:
    """An average over the fit's own rows has one. Curves and comparisons of subsamples do not."""
    estimand = pool.estimand
    if estimand.design.link:  # least squares is on another scale
        return False
    return (
        is_average(estimand)
        and not (
            estimand.design.batch
            or estimand.headings[1:]  # it is no single coefficient
            or estimand.nuisances.is_staged
            or pool.members[1:]
        )
    )


@dataclass(frozen=True)
class Textbook:
    """The fitted estimands of one call, which share a study and so one regression."""

    members: Sequence[Fitted]

    @cached_property
    def design(self) -> TextbookDesign:
        moves = dict.fromkeys(
            name for member in self.members for name in member.estimand.nuisances.moves
        )
        first = self.members[0]
        return TextbookDesign(first.study, list(moves), first.estimand.localization)

    @property
    def _instruments(self) -> Sequence[Instrument]:
        return self.members[0].estimand.design.instruments

    @property
    def is_cheap(self) -> bool:
        """A lasso never factors all columns, nor has a function for each group."""
        design, n = self.design, self.design.source.sample.n
        nuisances = {each for member in self.members for each in member.estimand.nuisances.values()}
        width = design.width + design.groups * width_of(self._instruments)
        if (len(nuisances) + design.groups - 1) * width**3 > _CHEAP_SOLVING:
            return False
        lines = design.groups * (1 + sum(term.width for term in design.moving))
        dictionary = design.source.dictionary
        room = _FEW_GROUPS * dictionary.moving.width + dictionary.static.dense_width
        return lines * n <= HELD_VALUES or (design.groups <= _FEW_GROUPS and lines <= room)

    def estimates(self) -> Iterator[TextbookEstimates]:
        """Yield each member's. Raise a `RieszError` where least squares has no answer."""
        if self._instruments and len(self.members[0].estimand.design.excluded) > 1:
            yield from self._joint_estimates()
            return
        study, estimands = self._by_group()
        fits = _unpenalized(study, wanted_by(each.nuisances for own in estimands for each in own))
        for member, own in zip(self.members, estimands, strict=True):
            groups = [Fitted(e, study, {k: fits[n] for k, n in e.nuisances.items()}) for e in own]
            yield _solved(member, groups)

    def _study(self) -> Study:
        design = self.design
        cells = design.source.sample.n * design.groups * max(width_of(self._instruments), 1)
        if design.groups > 1 and cells > MAX_VALUES:
            raise SizeError(f"Least squares by group needs {cells:,} values. Merge groups.")
        return design.study()

    def _by_group(self) -> tuple[Study, list[list[Estimand]]]:
        """Give each member an estimand for each group. The groups share the controls' slopes, so
        one's estimate puts weight on the others' rows, and needs a representer of its own."""
        design, local = self.design, self.design.localization
        study, functionals = self._study(), {}
        estimands = [unstratified(member.estimand) for member in self.members]
        for each in dict.fromkeys(f for own in estimands for f in own.nuisances.functionals):
            # Partialling out fits one slope, whose mean is the same under any tilt.
            tilts = local.tilt is not None and each.direct is None
            tilted = each.weighted(itemgetter(TILT), TILT) if tilts else each
            confined = (_within(tilted, group) for group in range(design.groups))
            functionals[each] = [tilted] if local.by is None else list(confined)
        if self._instruments:
            lines = self._first_stages(study, self._treatments(self.members[:1]))
            stages = {internal(f"first stage {g}"): line for g, line in enumerate(lines)}
            study = study.with_columns(stages)
            own = [partialling_out(itemgetter(name), name) for name in stages]
            functionals = dict.fromkeys(functionals, own)

        def in_group(estimand: Estimand, group: int) -> Estimand:
            nuisances = {
                name: Representer(functionals[each.functional][group])
                for name, each in estimand.nuisances.items()
                if isinstance(each, Representer)
            }
            return replace(estimand, nuisances=estimand.nuisances | nuisances)

        return study, [[in_group(own, g) for g in range(design.groups)] for own in estimands]

    def _in_each_group(self, values: np.ndarray) -> np.ndarray:
        """Repeat the lines for each group, with zeros in the others' rows."""
        n = values.shape[1]
        inside = self.design.localization.group_codes(n) == np.arange(self.design.groups)[:, None]
        return (inside[:, None] * values).reshape(-1, n)

    def _treatments(self, members: Sequence[Fitted]) -> np.ndarray:
        return self._in_each_group(np.array([member["treatment"].outcome for member in members]))

    def _joint_estimates(self) -> Iterator[TextbookEstimates]:
        """Instrument every treatment in every group at once."""
        study, count = self._study(), len(self.members)
        treatments, outcome = self._treatments(self.members), self.members[0]["regression"].outcome
        raw = np.vstack([self._first_stages(study, treatments), treatments, outcome])
        raw -= raw.mean(axis=1, keepdims=True)
        net, _ = net_of_controls(study, np.arange(study.sample.n), study.weights, raw, len(raw))
        stages, treatments = np.split(net[:-1], 2)
        weighted = stages * study.weights
        inverse = pseudo_inverse(weighted @ stages.T, ROUNDING)
        values = inverse @ weighted @ net[-1]
        influence = inverse @ weighted * (net[-1] - values @ treatments)
        for k in range(count):
            yield TextbookEstimates(
                values[k::count], influence[k::count], {}, [], inverse, [], True
            )

    def _first_stages(self, study: Study, treatments: np.ndarray) -> np.ndarray:
        """Give the instruments' part in the regression of each line."""
        n, weights = study.sample.n, study.weights
        raw = np.vstack([instrument.matrix() for instrument in self._instruments])
        raw -= raw.mean(axis=1, keepdims=True)
        raw = self._in_each_group(raw)
        net, _ = net_of_controls(study, np.arange(n), weights, raw, len(raw))
        varies = net**2 @ weights > ROUNDING * (raw**2 @ weights)
        raw, net = raw[varies], net[varies]
        weighted = net * weights
        return treatments @ weighted.T @ pseudo_inverse(weighted @ net.T, ROUNDING) @ raw


def _within(functional: Functional, group: int) -> Functional:
    inside, direct = indicator(GROUP, group), functional.direct
    confined = functional.weighted(inside, GROUP)
    if direct is None:
        return confined
    return replace(confined, direct=lambda rows: direct(rows) * inside(rows))


def _unpenalized(study: Study, wanted: Wanted) -> dict[Nuisance, CrossFit]:
    return cross_fit([study], wanted, Learners(Lasso(0), Lasso(0)), [Split.none(study.sample.n)])


def _solved(member: Fitted, groups: list[Fitted]) -> TextbookEstimates:
    """Solve the groups' scores for their estimates."""
    scores, weights = [each.score() for each in groups], groups[0].study.weights
    numerators = np.array([averaged(score.numerator) for score in scores])
    masses = np.array([score.masses for score in scores])
    if len(groups) > 1 and "treatment" in member.fits:
        inverse = np.linalg.inv(_responses(groups))
        values = inverse @ (numerators @ weights)
        centred = _net_scores(groups, values)
    else:
        inverse = np.diag(1 / (masses @ weights))
        values = inverse @ (numerators @ weights)
        centred = numerators - values[:, None] * masses
    influence = inverse @ (centred * weights)
    outside = {key: np.array([s.outside[key] for s in scores]) for key in scores[0].outside}
    # Of an estimand with other nuisances, only its score knows how they enter.
    is_usual = member.fits.keys() - {"treatment", REFERENCE} == {"regression", "representer"}
    regressions = [member[n] for n in ("regression", "treatment") if is_usual and n in member.fits]
    representers = [each["representer"] for each in groups if is_usual]
    estimates = TextbookEstimates(
        values, influence, outside, representers, inverse, regressions, scores[0].instrumented
    )
    if member.estimand.design.scale and isinstance(member.estimand, LinearFunctional):
        below = [averaged(member.estimand.reference_of(each).numerator) for each in groups]
        return estimates._replace(references=inverse @ (np.array(below) @ weights))
    return estimates


def _responses(groups: list[Fitted]) -> np.ndarray:
    """Give what each group's weights make of each group's excluded treatment."""
    study = groups[0].study
    codes, treatment = study.sample.column(GROUP), study.weights * groups[0]["treatment"].outcome
    lines = (treatment * each["representer"].outcome_weights for each in groups)
    return np.array([np.bincount(codes, line, len(groups)) for line in lines])


def _net_scores(groups: list[Fitted], effects: np.ndarray) -> np.ndarray:
    """Give each group's score for the outcome less every group's effect of the treatment."""
    first, study, regression = groups[0], groups[0].study, Regression(_NET_OUTCOME)
    by_row = effects[study.sample.column(GROUP)]
    net = {_NET_OUTCOME: first["regression"].outcome - by_row * first["treatment"].outcome}
    representers = [each["representer"] for each in groups]
    wanted: Wanted = {regression: [each.functional for each in representers]}
    fit = _unpenalized(study.with_columns(net), wanted)[regression]
    return np.array([averaged(debiased(fit, each)) for each in representers])
