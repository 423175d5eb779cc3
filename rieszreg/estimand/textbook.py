"""An estimand by least squares: its own score, with unpenalized nuisances fitted on all rows.

That is the coefficient of the treatment for a contrast or a slope, and two-stage least squares
where there is an instrument.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, Fits, debiased
from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.partialling import net_of_controls
from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.dictionary import Dictionary, Grid
from rieszreg.dictionary.factors import Factor
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import REFERENCE
from rieszreg.estimand.inputs import indicator
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.queries import is_average, link_of, unstratified
from rieszreg.exceptions import SizeError
from rieszreg.inference.scores import averaged
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import (
    Functional,
    Regression,
    Representer,
    Wanted,
    partialling_out,
    wanted_by,
)
from rieszreg.learners.selectors import Lasso
from rieszreg.limits import HELD_VALUES, MAX_VALUES, ROUNDING
from rieszreg.solvers.gram import pseudo_inverse

_GROUP = internal("textbook group")
_TILT = internal("textbook tilt")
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
    if link_of(estimand) or estimand.headings[1:]:  # it is on another scale, or no one number
        return False
    is_staged = estimand.design.batch or estimand.nuisances.is_staged
    return is_average(estimand) and not is_staged and not pool.members[1:]


class Textbook:
    """The regression that the estimands of one call share: their terms as written, unpenalized.

    With by=, each group has its own level and effect.
    """

    def __init__(self, members: Sequence[Fitted]) -> None:
        self._members = members
        self._source = members[0].study
        first = members[0].estimand
        self._local = first.localization
        self._instruments = first.design.instruments
        self._groups = len(self._local.group_labels)
        self._by = self._local.by or self._local.apart
        self._moves = dict.fromkeys(name for m in members for name in m.estimand.nuisances.moves)
        dictionary = self._source.dictionary
        # With a column for each arm, d:x would hold x itself.
        dummies = {
            arm: arm.coded(np.eye(2)[1:], ("1",))
            for arm in dictionary.arms
            if arm.levels is not None and list(arm.levels) == [0, 1]
        }
        self._moving, self._controls = list[Term](), list[Term]()
        for term in dictionary.features:
            # A written product is kept whole, since its parts would bring lower-order terms along.
            if not term.variables.isdisjoint(self._moves):
                self._moving.append(Term(tuple(dummies.get(f, f) for f in term.factors)))
            elif self._by is None or term.label != self._by.name:
                self._controls.append(term)
        # The treatments themselves come before what was written of them.
        alone = ([t for t in self._moving if t.variables == {name}] for name in self._moves)
        self._mains = [terms[0] for terms in alone if terms]

    @property
    def is_cheap(self) -> bool:
        """A lasso never factors all columns, nor has a function for each group."""
        groups = self._groups
        dictionary = self._source.dictionary
        n = self._source.sample.n
        nuisances = {each for m in self._members for each in m.estimand.nuisances.values()}
        width = sum(term.width for term in (*self._moving, *self._controls))
        width += groups * (1 + sum(t.width for t in self._mains) + width_of(self._instruments))
        if (len(nuisances) + groups - 1) * width**3 > _CHEAP_SOLVING:
            return False
        lines = groups * (1 + sum(term.width for term in self._moving))
        room = _FEW_GROUPS * dictionary.moving.width + dictionary.static.dense_width
        return lines * n <= HELD_VALUES or (groups <= _FEW_GROUPS and lines <= room)

    def estimates(self) -> Iterator[TextbookEstimates]:
        """Yield each member's. Raise a `RieszError` where least squares has no answer."""
        if self._instruments and len(self._members[0].estimand.design.excluded) > 1:
            yield from self._joint_estimates()
            return
        study, estimands = self._by_group()
        fits = _unpenalized(study, wanted_by(each.nuisances for own in estimands for each in own))
        for member, own in zip(self._members, estimands, strict=True):
            groups = [Fitted(e, study, {k: fits[n] for k, n in e.nuisances.items()}) for e in own]
            yield _solved(member, groups)

    def _study(self) -> Study:
        """Give the fit's rows, weights and fixed effects, with the dictionary as written."""
        n, tilt = self._source.sample.n, self._local.tilt
        cells = n * self._groups * max(width_of(self._instruments), 1)
        if self._groups > 1 and cells > MAX_VALUES:
            raise SizeError(f"Least squares by group needs {cells:,} values. Merge groups.")
        own = {} if self._by is None else {_GROUP: self._by.codes}
        study = self._source.with_columns(own if tilt is None else own | {_TILT: tilt})
        dictionary, effects = self._dictionary(study), study.effects
        count = dictionary.size + (0 if effects is None else effects.count - len(effects.codes))
        if count > n:
            raise SizeError(f"Least squares has {count:,} columns on {n:,} rows. Use fewer terms.")
        return replace(study, dictionary=dictionary)

    def _dictionary(self, study: Study) -> Dictionary:
        groups = []
        if self._by is not None:
            levels = pd.RangeIndex(len(self._by.labels))
            name = frozenset([_GROUP])
            factor = Factor(_GROUP, name, (_GROUP,), itemgetter(_GROUP), len(levels), levels=levels)
            groups.append(Term((factor,)))
        # Tidy columns are better conditioned, and beside a constant they have the same span.
        has_constant = bool(study.dictionary.intercept.any())
        absorbed = study.effects.names if study.effects else ()
        moving, static = (
            Basis(terms, study.pilot_rows, has_constant, study.fits_in_pilot, absorbed)
            for terms in (self._moving, self._controls + groups)
        )
        grid = Grid(moving, static)
        grid.held[0], grid.held[:, 0], grid.held[0, 0] = True, True, has_constant
        for group in groups:
            for main in self._mains:
                grid.add(main, group, free=True)
        grid.free = grid.held
        arms = tuple(arm for arm in study.dictionary.arms if arm.label in self._moves)
        return grid.dictionary(arms, [*self._moving, *self._controls, *groups], "as written")

    def _by_group(self) -> tuple[Study, list[list[Estimand]]]:
        """Give each member an estimand for each group. The groups share the controls' slopes, so
        one's estimate puts weight on the others' rows, and needs a representer of its own."""
        study = self._study()
        estimands = [unstratified(m.estimand) for m in self._members]
        stages = {}
        if self._instruments:
            lines = self._first_stages(study, self._treatments(self._members[:1]))
            stages = {internal(f"first stage {g}"): line for g, line in enumerate(lines)}
            study = study.with_columns(stages)
        partialled = [partialling_out(itemgetter(name), name) for name in stages]

        @cache  # equal functionals must stay one, to share a fit
        def representer(functional: Functional, group: int) -> Representer:
            if partialled:
                return Representer(partialled[group])
            # Partialling out fits one slope, whose mean is the same under any tilt.
            if self._local.tilt is not None and functional.direct is None:
                functional = functional.weighted(itemgetter(_TILT), _TILT)
            return Representer(functional if self._local.by is None else _within(functional, group))

        def in_group(estimand: Estimand, group: int) -> Estimand:
            nuisances = {
                name: representer(each.functional, group)
                for name, each in estimand.nuisances.items()
                if isinstance(each, Representer)
            }
            return replace(estimand, nuisances=estimand.nuisances | nuisances)

        return study, [[in_group(own, g) for g in range(self._groups)] for own in estimands]

    def _in_each_group(self, values: np.ndarray) -> np.ndarray:
        """Repeat the lines for each group, with zeros in the others' rows."""
        n = values.shape[1]
        inside = self._local.group_codes(n) == np.arange(self._groups)[:, None]
        return (inside[:, None] * values).reshape(-1, n)

    def _treatments(self, members: Sequence[Fitted]) -> np.ndarray:
        return self._in_each_group(np.array([member["treatment"].outcome for member in members]))

    def _joint_estimates(self) -> Iterator[TextbookEstimates]:
        """Instrument every treatment in every group at once."""
        study, count = self._study(), len(self._members)
        treatments = self._treatments(self._members)
        outcome = self._members[0]["regression"].outcome
        raw = np.vstack([self._first_stages(study, treatments), treatments, outcome])
        raw -= raw.mean(axis=1, keepdims=True)
        net, _ = net_of_controls(study, np.arange(study.sample.n), study.weights, raw, len(raw))
        stages, treatments = np.split(net[:-1], 2)
        weighted = stages * study.weights
        inverse = pseudo_inverse(weighted @ stages.T)
        values = inverse @ weighted @ net[-1]
        influence = inverse @ weighted * (net[-1] - values @ treatments)
        for k in range(count):
            own = slice(k, None, count)
            yield TextbookEstimates(values[own], influence[own], {}, [], inverse, [], True)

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
        return treatments @ weighted.T @ pseudo_inverse(weighted @ net.T) @ raw


def _within(functional: Functional, group: int) -> Functional:
    inside, direct = indicator(_GROUP, group), functional.direct
    confined = functional.weighted(inside, _GROUP)
    if direct is None:
        return confined
    return replace(confined, direct=lambda rows: direct(rows) * inside(rows))


def _unpenalized(study: Study, wanted: Wanted) -> Fits:
    return cross_fit([study], wanted, Learners(Lasso(0), Lasso(0)), [Split.none(study.sample.n)])


def _solved(member: Fitted, groups: list[Fitted]) -> TextbookEstimates:
    """Solve the groups' scores for their estimates."""
    scores, weights = [each.score() for each in groups], groups[0].study.weights
    numerators = np.array([averaged(score.numerator) for score in scores])
    masses = np.array([score.masses for score in scores])
    if len(groups) > 1 and "treatment" in member.fits:
        # What each group's weights make of each group's excluded treatment.
        codes = groups[0].study.sample.column(_GROUP)
        treatment = groups[0]["treatment"].outcome
        lines = (weights * treatment * each["representer"].outcome_weights for each in groups)
        inverse = np.linalg.inv([np.bincount(codes, line, len(groups)) for line in lines])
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


def _net_scores(groups: list[Fitted], effects: np.ndarray) -> np.ndarray:
    """Give each group's score for the outcome less every group's effect of the treatment."""
    first, study, regression = groups[0], groups[0].study, Regression(_NET_OUTCOME)
    by_row = effects[study.sample.column(_GROUP)]
    net = {_NET_OUTCOME: first["regression"].outcome - by_row * first["treatment"].outcome}
    representers = [each["representer"] for each in groups]
    wanted: Wanted = {regression: [each.functional for each in representers]}
    fit = _unpenalized(study.with_columns(net), wanted)[regression]
    return np.array([averaged(debiased(fit, each)) for each in representers])
