"""From an estimand's fitted nuisances to its estimates. The three classes refer to each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit, debiased
from rieszreg.crossfit.second_stage import SecondStage, cross_fitted
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, numbers
from rieszreg.data.sample import Sample
from rieszreg.exceptions import DataError
from rieszreg.formula.expression import Expression
from rieszreg.functionals import curves
from rieszreg.functionals.definition import Definition
from rieszreg.functionals.labels import Binned, Diagnosis, Heading, Label, Panel, Section
from rieszreg.functionals.thin import for_each_group
from rieszreg.inference.curves import Localized, Unmoved
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import Estimates, Sampling
from rieszreg.inference.intervals import Inference
from rieszreg.inference.means import group_means, overall_mean, why_unmeasurable
from rieszreg.inference.mixing import Mixing, indicators
from rieszreg.inference.scores import Score, added_up, averaged
from rieszreg.inference.windows import Axis
from rieszreg.learners.nuisances import Functional, Nuisance
from rieszreg.overlap.gaps import rows_per_cluster
from rieszreg.overlap.propensity import odds_against


def _is_among(name: str, levels: pd.Index, rows: Rows) -> np.ndarray:
    return 1.0 * (columns.codes(rows[name], levels) >= 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimand(Definition):
    """θ = E[m(W, γ)] / E[weight]. Any other kind of estimand overrides what differs.

    The pipeline learns the `nuisances`, and calls the methods in the order below.
    """

    title: str = ""  # its name in diagnostics, where no row of the results is its own
    note: str = ""

    has_row_effects: ClassVar = True  # whether a row's score estimates an effect for that row
    onset: ClassVar = ""  # what happens between the points −1 and 0 of its axis, for a figure
    is_density_ratio: ClassVar = False  # whether α redraws the treatment, and so is positive

    # Fitting

    def own_pools(
        self, study: Study, sample: Sample, sampling: Sampling, learning: Learning
    ) -> list[Pool]:
        """Fit and pool many like problems at once. With none, the pipeline cross-fits it."""
        return []

    def prepared(
        self, study: Study, sampling: Sampling, residuals: Callable[[list[Nuisance]], np.ndarray]
    ) -> Self:
        """Learn any column that the nuisances depend on, and overwrite it in the study.

        `residuals` cross-fits some regressions once, and gives an array over (regressions, rows).
        """
        by = self.localization.by
        if by is None or not (self.moves and by.name in study.reads) or self.other_frames:
            return self
        thin = self.too_few(study)
        if not thin:
            return self
        # A thin group may lack an arm, and then no weights could balance its rows.
        kept = by.levels[[group not in thin for group in by.labels]]
        return self.weighted(partial(_is_among, by.name, kept), by.name)

    # From scores to estimates

    def score(self, fitted: Fitted) -> Score:
        """Combine the fitted nuisances, on the study's rows."""
        weight = fitted.study.weight_of(fitted["representer"].functional)
        return fitted.over(None if weight is None else weight[None])

    def thin_groups(self, pool: Pool) -> dict[str, str]:
        """Add to `too_few` the groups that the fit shows to be too thin."""
        local, reasons = self.localization, self.too_few(pool.members[0].study)
        others = [group for group in local.group_labels if group not in reasons]
        if local.along is not None:
            return reasons | for_each_group(partial(self.axis, pool), others if local.by else [])[1]
        if not others or (local.by is None and pool.heading == Heading()):
            return reasons
        names = [pool.label(group).text for group in local.group_labels]
        found = why_unmeasurable(
            pool.score, pool.sampling, local.group_codes(pool.sampling.n), names
        )
        return {local.group_labels[code]: why for code, why in found.items()} | reasons

    def sections(self, pool: Pool) -> Iterator[Section]:
        """Yield the estimates under one heading: means of the score, or a curve for each group."""
        local = self.localization
        if local.along is None:
            yield pool.averages()
            return
        score, width = pool.score, local.bandwidth
        for group in pool.group_labels:
            axis, curve = self.axis(pool, group), self.curve(pool, score, group)
            smoother = curves.place_windows(axis, curve, pool.arms, local.at, width, pool.sampling)
            points = zip(smoother.points, curves.point_labels(axis, smoother.points), strict=True)
            labels = [pool.point_label(group, float(point), shown) for point, shown in points]
            yield Section(labels, curve.estimates(smoother), smoother=smoother, score=curve.score)

    def axis(self, pool: Pool, group: str) -> Axis:
        """Sort a group's rows along the curve's variable, as far as the arms meet there."""
        along, arms = pool.along, pool.arms
        varying = np.array([arm for arm in arms if not arm.all()])
        clusters = pool.sampling.clusters if len(varying) else ()
        unit = max((rows_per_cluster(cluster, varying) for cluster in clusters), default=1.0)
        name = along.label + (f" in {group}" if group else "")
        axis = Axis.of(name, pool.v, np.flatnonzero(pool.rows_of(group)), arms, self.changes(along))
        axis = replace(axis, dated=pool.is_dated, clusters=tuple(pool.sampling.clusters))
        return axis.where_arms_meet(unit)

    def curve(self, pool: Pool, score: Score, group: str) -> Localized:
        if not self.changes(pool.along):
            by = self.localization.by
            return Unmoved(score, pool.mixing(), None if by is None else by.codes)
        fitted, tilt = pool.members[0], self.localization.tilt
        nuisances = fitted["regression"], fitted["representer"]
        return curves.moved_curve(*nuisances, score, pool.along, 1.0 if tilt is None else tilt)

    def distributions(self, pool: Pool) -> Iterator[Section]:
        """Yield each arm's distribution function of the outcome, if it estimates these."""
        yield from ()

    def unit_change(self, fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        """Give a change of the outcome that raises each row's effect, and by how much it does."""
        representer = fitted["representer"]
        functional, offsets = representer.functional, representer.mean_offsets
        pieces = functional.pieces(fitted.study.sample.gather(functional.columns))
        values = averaged(representer.at_pieces(functional)) - offsets
        terms = [piece.coefficient * at for piece, at in zip(pieces, values, strict=True)]
        return averaged(representer.values) - offsets, np.sum(terms, axis=0)

    # The summary

    def notes(self, fitted: Fitted) -> Iterator[str]:
        if self.note:
            yield self.note

    @property
    def untreated(self) -> np.ndarray | None:
        """It marks the untreated rows, where no column of the data need do so."""
        return None

    def overidentification(self) -> JointTest | None:
        """Test the restrictions that are not needed to identify θ, if there are any."""
        return None

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        """Yield what a reader must know before trusting these rows' intervals."""
        yield from ()

    @property
    def intervals(self) -> str:
        """It names the intervals, where the estimate and its standard error do not give them."""
        return ""

    @property
    def reference(self) -> float | None:
        """It gives any point of its axis at which the estimate is zero by construction."""
        return None

    def figure(self, pool: Pool) -> Binned | None:
        """Give a figure to draw in place of the estimates' intervals."""
        return None

    # Each row's effect

    def why_unpredictable(self) -> str:
        """Give the reason why no effect can be predicted for a row, if none can."""
        if self.has_row_effects:
            return ""
        return f"{self.call} has no effect for each row. Compare groups with by=."

    def row_effect(self) -> Functional:
        """Give the m for which m(W, γ) is the row's own effect, whatever its weight in θ."""
        return replace(self.pooled().functionals[0], weight=None)

    # Sensitivity and diagnostics

    def diagnoses(self, pool: Pool, tabulate: Callable[[Section], pd.DataFrame]) -> list[Diagnosis]:
        """Give any checks to report in place of those of the regression and the representer."""
        return []

    def representer(self, pool: Pool, member: Fitted) -> np.ndarray:
        """Give α̂ on a member's rows, scaled so that the mean of α̂·Y estimates its θ."""
        tilt, mass = pool.scale(member)
        return member["representer"].outcome_weights * tilt / mass

    def why_unbounded(self) -> str:
        """Give the reason why omitted-variable bounds do not apply, if they do not."""
        if self.localization.along is None:
            return ""
        return (
            f"{self.call} is a curve, whose value at a point has no representer of finite "
            "variance, so its bound is infinite. Fit the average, or groups with by=."
        )

    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        """Give the residuals whose variance is σ². `estimate` is θ̂ in each row's group."""
        return fitted.residuals(estimate)

    def second_moments(self, fitted: Fitted, refine: bool) -> np.ndarray:
        """Give a debiased estimate of α² on each row."""
        if self.arm_effects is not None:
            return fitted["representer"].outcome_weights ** 2
        stage = SecondStage(cross_fitted(fitted["representer"], fitted["regression"].splits))
        if fitted.study.effects is not None:
            # A bent or clipped α̂ would leave the functions in which the fixed effects add.
            return stage.second_moments(lambda values, arm: values)
        odds = partial(odds_against, fitted.study)
        moments = stage.second_moments(stage.refined(odds) if refine else stage.clipped)
        # Rows that enter by their own outcome lie in an arm that the pieces do not reach.
        return moments + fitted["representer"].direct ** 2

    def unadjusted_loss(self, fitted: Fitted, tilt: np.ndarray, mass: float, loss: float) -> float:
        """Put the Riesz `loss` of a fit without controls on the scale of the reported α̂."""
        direct = tilt * fitted["representer"].direct
        return float(loss - np.average(direct**2, weights=fitted.study.weights)) / mass**2


@dataclass(frozen=True)
class Fitted:
    """An estimand with its cross-fitted nuisances, which it gives by name."""

    estimand: Estimand
    study: Study
    fits: Mapping[str, CrossFit]
    estimator: Callable[[CrossFit, CrossFit], np.ndarray] = debiased

    def __getitem__(self, name: str) -> CrossFit:
        return self.fits[name]

    def term(self, regression: str = "regression", representer: str = "representer") -> np.ndarray:
        """Give rows whose mean estimates a representer's functional of a regression.

        Balancing weights undo the error of a regression on the same rows, but not that of each
        fold's. So held-out rows give the noise, and each group is centred on the fit to all rows.
        """
        held_out, alpha = self[regression].by_arm or self[regression], self[representer]
        rows = self.estimator(held_out, held_out.effective.get(alpha.functional, alpha))
        effects, functional = self.estimand.arm_effects, alpha.functional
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
        return Score(self.term(), denominator, outcome=outcome, representer=weights)

    def residuals(self, estimate: np.ndarray) -> np.ndarray:
        """Give Y − γ̂, less θ̂ times the residuals of any treatment that γ leaves out."""
        residuals = self["regression"].residuals
        if "treatment" not in self.fits:
            return residuals
        return residuals - estimate * self["treatment"].residuals

    def score(self) -> Score:
        return self.estimand.score(self)

    @property
    def arms(self) -> dict[str, np.ndarray]:
        """It gives the study's rows in each arm that the estimand compares."""
        each = map(self.study.compared_arms, self.estimand.functionals)
        return {label: rows for arms in each for label, rows in arms.items()}


@dataclass(frozen=True)
class Pool:
    """The fitted estimands under one heading. Their numerators add up, as do their denominators.

    Arrays are over the rows of the whole fit.
    """

    heading: Heading
    members: Sequence[Fitted]
    sample: Sample
    sampling: Sampling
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
            done.setdefault(member.estimand, replace(member, estimand=member.estimand.unprefixed()))
        return replace(self, members=[done[member.estimand] for member in self.members])

    def further(self, panel: Panel) -> tuple[list[Section], dict[Label, list[Label]]]:
        """Give its call's table that is made only on demand, and any plain means of its rows."""
        return [], {}

    def test_pretrends(self, labels: list[Label], inference: Inference) -> JointTest | None:
        """Test that its call's rows show no effect before treatment, if any come before it."""
        return None

    @cached_property
    def thin(self) -> dict[str, str]:
        return self.estimand.thin_groups(self)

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
        return position[local.group_codes(self.sampling.n)]

    @cached_property
    def groups(self) -> np.ndarray:
        """It gives the codes of the groups that have an estimate. Without by=, the one is 0."""
        estimand, local = self.estimand, self.estimand.localization
        along = local.given.get("along")
        every = np.flatnonzero([group not in self.thin for group in local.group_labels])
        if along is None or self.heading.point is None or estimand.stays_in_range or self.thin:
            return every
        representer = self.members[0]["representer"]
        if not estimand.changes(along) or not curves.leaves_the_data(representer, along):
            return every
        if local.at is not None:
            raise DataError(
                f"{self.label().text} is not identified: the move leaves the data. Choose other "
                "points with at=."
            )
        return np.arange(0)

    @property
    def score(self) -> Score:
        return self.pooled(Fitted.score)

    def pooled(self, scoring: Callable[[Fitted], Score]) -> Score:
        """Add up a score of each member, and multiply by any tilt."""
        scores = [scoring(member) for member in self.members]
        total, n = scores[0], self.sampling.n
        if len(scores) > 1 or self.members[0].study.positions is not None:
            every = np.arange(n)
            total = added_up(scores, [member.study.own(every) for member in self.members], n)
        tilt = self.estimand.localization.tilt
        return total if tilt is None else total.times(tilt)

    def mixing(self) -> Mixing | None:
        """Say how any fixed effects mix the rows' scores."""
        fitted, *others = self.members
        effects = fitted.study.effects
        if effects is None or others or "representer" not in fitted.fits:
            return None
        own = self.estimand.arm_effects
        if own is not None and len(own.imputed) < 2:
            return None  # the rows that it averages over enter by their own outcomes
        overall = overall_mean(self.score, self.sampling, self.label().text).values
        residuals = fitted.residuals(overall)
        weight, tilt = fitted["representer"].outcome_weights, self.estimand.localization.tilt
        if own is None:
            change, response = self.estimand.unit_change(fitted)
            return Mixing(effects, self.sampling, change, response, weight, residuals, tilt)
        functional = fitted["representer"].functional
        if (
            fitted["regression"].by_arm is not None
        ):  # what its slopes leave holds the levels' effects
            slopes = {n: f.by_arm.without_offsets() for n, f in fitted.fits.items() if f.by_arm}
            residuals = replace(fitted, fits=slopes).residuals(overall)
        rows = fitted.study.sample.gather(functional.columns)
        return own.mixing(functional, rows, self.sampling, weight, residuals)

    def averages(self) -> Section:
        """Give the reported means of the pool's own score."""
        score, local = self.score, self.estimand.localization
        mixing = None if local.by is None and local.tilt is None else self.mixing()
        section = self.means(score)
        if self.estimand.arm_effects is not None:
            return replace(section, estimates=self._with_hidden_noise(score, section.estimates))
        if mixing is None:
            return section
        codes = local.group_codes(self.sampling.n)
        estimates = mixing.estimates(score, indicators(codes), lambda s: self.means(s).estimates)
        return replace(section, estimates=estimates)

    def _with_hidden_noise(self, score: Score, estimates: Estimates) -> Estimates:
        """Count the noise in each arm's fixed effects, where clusters do not show it."""
        fitted, effects, sampling = self.members[0], self.estimand.arm_effects, self.sampling
        if effects is None or any(map(effects.nest_with, sampling.clusters)):
            return estimates
        representer, influence = fitted["representer"], estimates.line(0)
        alpha = (
            sampling.weighted(representer.outcome_weights) / sampling.weighted(score.masses).sum()
        )
        weight = fitted.study.weight_of(representer.functional)
        counted = np.ones(sampling.n, bool) if weight is None else weight != 0
        residuals = averaged(fitted.residuals(estimates.values))
        hidden = effects.hidden_variance(alpha, residuals, influence, counted)
        # That takes the place of the factor for the degrees of freedom that are absorbed.
        influence *= np.sqrt(max(sampling.n - 1 - sampling.absorbed, 1) / (sampling.n - 1))
        return replace(estimates, parts=[(None, influence[None])], doubt=hidden)

    def means(self, score: Score) -> Section:
        """Average a pooled score, overall or within each reported group."""
        by = self.estimand.localization.by
        if by is None:
            return Section([self.label()], overall_mean(score, self.sampling, self.label().text))
        labels = [self.label(group) for group in self.group_labels]
        texts = [label.text for label in labels]
        return Section(labels, group_means(score, self.sampling, self.places, texts))

    def scale(self, member: Fitted) -> tuple[np.ndarray, float]:
        """Give the tilt on a member's rows, and the mean weight that its score is divided by."""
        tilt, study = self.estimand.localization.tilt, member.study
        tilt = np.ones(study.sample.n) if tilt is None else study.own(tilt)
        return tilt, float(np.average(tilt * member.score().masses, weights=study.weights))

    def representer(self, member: Fitted) -> np.ndarray:
        return member.estimand.representer(self, member)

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
            heading.panel,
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
        n = self.sampling.n
        each = [[m.study.spread(rows, n) for rows in m.arms.values()] for m in self.members]
        return [np.any(arm, axis=0) for arm in zip(*each, strict=True)]

    def rows_of(self, group: str) -> np.ndarray:
        """Mark the rows of a group that count in any member."""
        n = self.sampling.n
        used = [m.study.spread(np.ones(m.study.sample.n, bool), n) for m in self.members]
        return self.estimand.localization.rows_of(group, n) & np.any(used, axis=0)
