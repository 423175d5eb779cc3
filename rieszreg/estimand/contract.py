"""What every estimand gives, and what it is given. The three classes refer to each other."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rieszreg.crossfit.fits import CrossFit, debiased
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import numbers
from rieszreg.data.sample import Sample
from rieszreg.estimand import checks
from rieszreg.estimand.design import OUTCOME, Design, Outcome, Wording
from rieszreg.estimand.labels import Heading, Label, Section
from rieszreg.estimand.localization import Localization
from rieszreg.formula.expression import Expression
from rieszreg.inference.means import group_means, overall_mean
from rieszreg.inference.scores import Score, added_up
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Nuisance, Nuisances, Regression
from rieszreg.overlap.requirements import ArmsMeet, Requirement, Varies


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimand(ABC):
    """It is a vector of parameters, one under each heading. Most estimands extend `Average`.

    The pipeline calls the methods in the order below. `protocols.py` has what is optional.
    """

    nuisances: Nuisances
    headings: tuple[Heading, ...] = (Heading(),)
    design: Design = field(default_factory=Design)
    wording: Wording = field(default_factory=Wording)
    call: str = ""  # the pipeline fills in this and the rest
    outcome: Outcome = field(default_factory=Outcome)
    localization: Localization = field(default_factory=Localization)

    def for_outcome(self, sample: Sample) -> Self:
        """Turn from OUTCOME, for which it was built, to its own. The representers are shared."""
        column = self.outcome.column

        def turned(nuisance: Nuisance) -> Nuisance:
            if isinstance(nuisance, Regression) and nuisance.target == OUTCOME:
                return replace(nuisance, target=column)
            return nuisance

        responses = tuple(column if name == OUTCOME else name for name in self.design.responses)
        design = replace(self.design, responses=responses)
        return replace(self, nuisances=self.nuisances.mapped(turned), design=design)

    def check(self, study: Study) -> None:
        """Refuse what would give a number that means nothing. Each stage has a study."""
        for functional in self.nuisances.stages[study.given]:
            if not self.design.stays_in_range:
                checks.check_moves_within_range(study, functional, self.call)
            checks.check_functional(study, functional, self.call, self.headings[0].group)
            checks.check_moves_are_held(study, functional, self.call)

    def requirements(self, study: Study) -> Iterator[Requirement]:
        """Yield what must hold in each reported population for the data to identify θ."""
        functionals = self.nuisances.stages[study.given]
        for functional in functionals:
            yield ArmsMeet.of(study, functional, self.wording.without_overlap)
        for name in dict.fromkeys(name for f in functionals for name in f.moves):
            if name not in study.arm_codes:
                yield Varies(name, name, "write")

    @abstractmethod
    def moments(self, fitted: Fitted) -> Sequence[Score]:
        """Combine the fitted nuisances into a score for each heading, or one that serves all."""

    @abstractmethod
    def sections(self, pool: Pool) -> Iterator[Section]:
        """Yield the estimates under one heading, with their labels."""


def on_seen(name: str) -> str:
    """Name the stage that stands behind a nuisance whose outcome is imputed."""
    return f"{name}, on the rows seen"


@dataclass(frozen=True)
class Fitted:
    """An estimand with its cross-fitted nuisances, which it gives by name."""

    estimand: Estimand
    study: Study  # that of its first stage
    fits: Mapping[str, CrossFit]
    estimator: Callable[[CrossFit, CrossFit], np.ndarray] = debiased

    def __getitem__(self, name: str) -> CrossFit:
        return self.fits[name]

    @property
    def studies(self) -> list[Study]:
        """It gives the study of each stage."""
        return list(
            (
                {f.study.given: f.study for f in self.fits.values()}
                | {self.study.given: self.study}
            ).values()
        )

    def term(self, regression: str = "regression", representer: str = "representer") -> np.ndarray:
        """Give rows whose mean estimates a representer's functional of a regression.

        Balancing weights undo the error of a regression on the same rows, but not that of each
        fold's. So held-out rows give the noise, and each group is centred on the fit to all rows.
        A nested representer's term is its correction alone, so the terms of all stages add up.
        """
        rows = self._own_term(regression, representer)
        if on_seen(regression) in self.fits:
            rows = rows + self._own_term(on_seen(regression), on_seen(representer))
        return rows

    def _own_term(self, regression: str, representer: str) -> np.ndarray:
        held_out, alpha = self[regression].by_arm or self[regression], self[representer]
        rows = self.estimator(held_out, held_out.effective.get(alpha.functional, alpha))
        effects, functional = self.estimand.design.arm_effects, alpha.functional
        if effects is not None:
            left = held_out.without_offsets().residuals
            rows = rows + effects.rearranged(
                functional, self.study.sample.gather(functional.columns), left
            )
        if held_out.whole is None:
            return rows
        study, local = self.study, self.estimand.localization
        weights = study.weights if local.tilt is None else study.weights * study.own(local.tilt)
        gaps = (self.estimator(held_out.whole, alpha) - rows) * weights
        if local.by is None:
            return rows + gaps.sum(axis=1, keepdims=True) / weights.sum()
        codes = study.own(local.by.codes)
        totals, masses = [np.bincount(codes, gap) for gap in gaps], np.bincount(codes, weights)
        return rows + (totals / np.where(masses, masses, np.inf))[:, codes]

    def over(self, denominator: np.ndarray | None) -> Score:
        """Give the score whose numerator is the term of the regression and the representer."""
        outcome, weights = self["regression"].outcome, self["representer"].outcome_weights
        outside = self["regression"].outside(self["representer"].functional)
        return Score(self.term(), denominator, outside, outcome, weights)

    def residuals(self, estimate: np.ndarray) -> np.ndarray:
        """Give Y − γ̂, less θ̂ times the residuals of any treatment that γ leaves out."""
        residuals = self["regression"].residuals
        if "treatment" not in self.fits:
            return residuals
        return residuals - estimate * self["treatment"].residuals

    def score(self, heading: Heading | None = None) -> Score:
        """Give the score under a heading, or the first."""
        headings = self.estimand.headings
        scores = self._moments if len(headings) > 1 else self.estimand.moments(self)
        return scores[headings.index(heading) if heading and len(scores) > 1 else 0]

    @cached_property
    def _moments(self) -> Sequence[Score]:
        return self.estimand.moments(self)

    @property
    def arms(self) -> dict[str, np.ndarray]:
        """It gives the study's rows in each arm that the estimand compares."""
        functionals = self.estimand.nuisances.stages[self.study.given]
        return {k: rows for f in functionals for k, rows in self.study.compared_arms(f).items()}


@dataclass(frozen=True)
class Pool:
    """The fitted estimands under one heading. Their numerators add up, as do their denominators.

    Arrays are over the rows of the whole fit.
    """

    heading: Heading
    members: Sequence[Fitted]
    sample: Sample
    variance: Variance
    thin: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # why a group has no row
    # A call's first pool gives the reason for each row that the call lacks, under its name.
    left_out: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def estimand(self) -> Estimand:
        """The first member's estimand speaks for all."""
        return self.members[0].estimand

    @property
    def described(self) -> Sequence[Fitted]:
        """These are the members that a summary speaks of."""
        return self.members

    def without_prefix(self, done: dict[object, Any]) -> Pool:
        """Drop the outcome's name from the labels. `done` holds what other pools have renamed."""
        for member in self.members:
            done.setdefault(member.estimand, replace(member, estimand=unprefixed(member.estimand)))
        return replace(self, members=[done[member.estimand] for member in self.members])

    @property
    def group_labels(self) -> list[str]:
        """It names the groups that have an estimate."""
        labels = self.estimand.localization.group_labels
        return [labels[code] for code in self.groups]

    @property
    def places(self) -> np.ndarray:
        """It gives the position of each row's group among those, or else -1."""
        local = self.estimand.localization
        position = np.full(len(local.group_labels), -1)
        position[self.groups] = np.arange(len(self.groups))
        return position[local.group_codes(self.variance.n)]

    @property
    def groups(self) -> np.ndarray:
        """It gives the codes of the groups that have an estimate. Without by=, the one is 0."""
        labels = self.estimand.localization.group_labels
        return np.flatnonzero([group not in self.thin for group in labels])

    @property
    def score(self) -> Score:
        return self.pooled(lambda member: member.score(self.heading))

    def pooled(self, scoring: Callable[[Fitted], Score]) -> Score:
        """Add up a score of each member, and multiply by any tilt."""
        scores = [scoring(member) for member in self.members]
        total, n = scores[0], self.variance.n
        if len(scores) > 1 or self.members[0].study.positions is not None:
            every = np.arange(n)
            total = added_up(scores, [member.study.own(every) for member in self.members], n)
        tilt = self.estimand.localization.tilt
        return total if tilt is None else total.times(tilt)

    def means(self, score: Score) -> Section:
        """Average a pooled score, overall or within each reported group."""
        by = self.estimand.localization.by
        if by is None:
            return Section([self.label()], overall_mean(score, self.variance, self.label().text))
        labels = [self.label(group) for group in self.group_labels]
        texts = [label.text for label in labels]
        return Section(labels, group_means(score, self.variance, self.places, texts))

    def scale(self, member: Fitted) -> tuple[np.ndarray, float]:
        """Give the tilt on a member's rows, and the mean weight that its score is divided by."""
        tilt, study = self.estimand.localization.tilt, member.study
        tilt = np.ones(study.sample.n) if tilt is None else study.own(tilt)
        return tilt, float(
            np.average(tilt * member.score(self.heading).masses, weights=study.weights)
        )

    def representer(self, member: Fitted) -> np.ndarray:
        """Give α̂ on a member's rows, scaled so that the mean of α̂·Y estimates its θ."""
        tilt, mass = self.scale(member)
        return member["representer"].outcome_weights * tilt / mass

    def _text(self, *details: str) -> str:
        inner = ", ".join(filter(None, details))
        return self.estimand.call + (f"[{inner}]" if inner else "")

    def label(self, group: str = "") -> Label:
        heading = self.heading
        groups = ", ".join(filter(None, [heading.group, group]))
        on_axis = heading.point is not None
        return Label(
            self._text(heading.contrast, groups),
            self._text("" if on_axis and not heading.group else heading.contrast),
            group if on_axis else groups,
            heading.point,
            heading.axis,
            heading.subtable,
            heading.level,
            local=bool(groups),
        )

    def point_label(self, group: str, point: float, shown: str, axis: str = "") -> Label:
        """Label one point of a curve, which runs along `axis` or else along its variable."""
        label = self.label(group)
        if axis:
            text = self._text(self.heading.contrast, label.group, f"{axis}={shown}")
            return label._replace(text=text, point=point, axis=axis)
        text = self._text(self.heading.contrast, label.group, f"{self.along.bracketed}={shown}")
        return label._replace(
            text=text, point=point, axis=self.along.label, local=True, dated=self.is_dated
        )

    @property
    def along(self) -> Expression:
        assert self.estimand.localization.along is not None
        return self.estimand.localization.along

    @property
    def v(self) -> np.ndarray:
        return numbers(self.sample.column(self.along.label))

    @property
    def is_dated(self) -> bool:
        return self.sample.column(self.along.label).dtype.kind == "M"

    @cached_property
    def arms(self) -> list[np.ndarray]:
        """It gives the rows of each arm that is compared, over all members."""
        n = self.variance.n
        each = [[m.study.spread(rows, n) for rows in m.arms.values()] for m in self.members]
        return [np.any(arm, axis=0) for arm in zip(*each, strict=True)]

    def rows_of(self, group: str) -> np.ndarray:
        """Mark the rows of a group that count in any member."""
        n = self.variance.n
        used = [m.study.spread(np.ones(m.study.sample.n, bool), n) for m in self.members]
        return self.estimand.localization.rows_of(group, n) & np.any(used, axis=0)


def unprefixed(estimand: Estimand) -> Estimand:
    """Drop the outcome's name from an estimand's label."""
    call = estimand.call.removeprefix(estimand.outcome.prefix)
    return replace(estimand, call=call, outcome=estimand.outcome._replace(label=""))
