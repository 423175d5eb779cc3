"""Effects on a censored duration: on the chance of surviving past each time, or on its mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from numbers import Real
from typing import Any, Self

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.estimand.average import Average
from rieszreg.estimand.censored import event_column
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import NO_ROW_EFFECTS, Design, Wording
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import SURVIVAL, Heading, Label, Subtable
from rieszreg.estimand.pooling import lacking
from rieszreg.estimand.protocols import FurtherTable
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.exceptions import DataError, FormulaError, OverlapError, SizeError
from rieszreg.functionals.discrete import difference
from rieszreg.functionals.life_tables import ArmSurvival, LifeTable
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional, Nuisances, Piece, Regression, Representer
from rieszreg.limits import MAX_COUNT, MAX_VALUES, MIN_ARM, MIN_ROWS, ROUNDING
from rieszreg.overlap.support import MATERIAL_SHARE

_MOST_DRAWN = 40  # times, where at= gives none
_LAST_SHARE = 0.1  # of an arm, which is still at risk where a curve ends
_WORDING = Wording(
    "Censoring is assumed to be as good as random, given the treatment and the controls.",
    without_fixed_effects="survival is not additive. List the factor among the controls, in C().",
    no_curve="{option}={variable} has no meaning for {call}. Use by= or tilt= with a control.",
    no_row_effects=NO_ROW_EFFECTS,
    no_bounds="{call} has a censored outcome, so the bounds do not apply.",
)


def _drawn_times(time: np.ndarray, died: np.ndarray, cells: list[np.ndarray]) -> np.ndarray:
    """Give round times, from the first few events until one of the cells runs low on rows."""
    each = [np.sort(time[rows]) for rows in cells if rows.sum() >= MIN_ARM] or [np.sort(time)]
    counts = (int(np.clip(MIN_ROWS, _LAST_SHARE * len(own), len(own) / 2)) for own in each)
    last = min(own[-count] for own, count in zip(each, counts, strict=True))
    deaths = np.sort(time[died & (time <= last)])
    points = np.unique(deaths)
    if len(points) > min(_MOST_DRAWN, len(deaths) / 2):  # the times are not a few tied ones
        steps = 10 ** np.floor(np.log10(last / _MOST_DRAWN)) * np.array([1, 2, 2.5, 5, 10])
        step = steps[steps.searchsorted(last / _MOST_DRAWN)]
        points = np.array([float(f"{k * step:.6g}") for k in range(1, _MOST_DRAWN + 1)])
    so_far = deaths.searchsorted(points, "right")
    points = points[(so_far >= MIN_ARM) & (np.diff(so_far, prepend=0) > 0) & (points <= last)]
    return points if len(points) else np.array([last])


def _martingale_residuals(
    time: np.ndarray, ended: np.ndarray, arms: list[np.ndarray], stop: float
) -> np.ndarray:
    """Give each row's events by `stop`, less those that its arm's hazard predicts, about the arm's
    rate of events."""
    residuals = 1.0 * (ended & (time <= stop))
    for rows in arms:
        table = LifeTable(time[rows], ended[rows], np.ones(rows.sum()))
        expected = table.cumulative_hazard(np.minimum(table.times, stop))[table.codes]
        residuals[rows] -= expected - expected.mean()
    return residuals


def _held_out(fitted: Fitted, name: str) -> np.ndarray:
    """Give a fit under each arm. A fold's level is taken out: it is low where its rows are high."""
    each = fitted[name].at_pieces(fitted["representer"].functional).copy()
    group = fitted.estimand.localization.group_codes(fitted.study.sample.n).astype(np.intp)
    for arms, split in zip(each, fitted[name].splits, strict=True):
        cell = group * split.count + split.fold
        for values in arms:
            values -= (np.bincount(cell, values) / np.bincount(cell).clip(1))[cell]
    return averaged(each)


@dataclass(frozen=True, eq=False, kw_only=True)
class Survival(Average):
    """The representer is that of the mean effect. The regressions are of martingale residuals, and
    sum up what the controls say of early and later events, and of censoring."""

    levels: tuple[Any, ...]  # the arm, and any reference
    horizon: float | None = None  # that of a restricted mean
    points: tuple[float, ...] = ()
    too_early: tuple[float, ...] = ()  # those of at= that come before any event
    _scores: dict[CrossFit, list[list[Score]]] = field(default_factory=dict, init=False)
    _thin: dict[Study, dict[str, str]] = field(default_factory=dict, init=False)

    def _durations(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Give each row's time, and whether it ends in the event."""
        return sample.column(self.outcome.column), sample.column(event_column(self.outcome.column))

    def _arms(self, study: Study) -> dict[str, np.ndarray]:
        """Mark the rows of each of the `levels`, under its description."""
        (name,) = self.nuisances.moves
        rows = study.sample.gather(self.nuisances.moves)
        return {
            f"{name} = {show(level)}": indicator(name, level)(rows) > 0 for level in self.levels
        }

    def for_outcome(self, sample: Sample) -> Self:
        column, local, (name,) = self.outcome.column, self.localization, self.nuisances.moves
        time, died = self._durations(sample)
        codes = np.unique(np.asarray(sample.column(name)), return_inverse=True)[1]
        arms = [codes == code for code in range(codes.max() + 1)]
        points, headings = local.at, self.headings
        if self.horizon is not None:
            if points is not None:
                raise FormulaError(f"{self.call} takes horizon=, not at=. Remove it.")
            points = np.array([self.horizon])
        elif points is None:
            groups = [local.rows_of(group, sample.n) for group in local.group_labels]
            points = _drawn_times(time, died, [arm & own for arm in arms for own in groups])
        self._check_points(points, sample.n)
        first = time[died].min(initial=np.inf)
        if points.max() < first:
            raise DataError(
                f"{self.call} looks no further than time {show(points.max())}, but the first event "
                f"is at {show(first)}. Choose a later time, and check that Surv() marks the rows "
                "with the event, not the censored ones."
            )
        # Before any event the scores do not vary, and an interval would have no width.
        is_early = (points > 0) & (points < first)
        too_early, points = points[is_early], points[~is_early]
        if self.horizon is None:
            headings = tuple(
                headings[0]._replace(group=f"time={show(t)}", point=float(t), axis="time")
                for t in points
            )
        last = points.max()
        made = {"regression": (died, last), "censoring": (~died & (time < last), last)}
        made["early"] = died, np.median(time[died & (time <= last)])
        regressions = {key: Regression(f"{column} {key} by {last}") for key in made}
        columns = {
            regressions[key].column: _martingale_residuals(time, ended, arms, stop)
            for key, (ended, stop) in made.items()
        }
        return replace(
            self,
            nuisances=self.nuisances | regressions,
            headings=headings,
            design=replace(self.design, columns=columns, responses=tuple(columns)[:2]),
            points=tuple(points.tolist()),
            too_early=tuple(too_early.tolist()),
        )

    def _check_points(self, points: np.ndarray, n: int) -> None:
        if points.min() < 0:
            raise FormulaError(f"at= in {self.call} holds {show(points.min())}. Use times from 0.")
        most = min(MAX_COUNT // len(self.localization.group_labels), MAX_VALUES // n)
        if len(points) > most:
            raise SizeError(
                f"{self.call} asks for {len(points):,} times, past the limit of {most:,} for these "
                "rows and groups. Choose fewer with at=."
            )

    def too_few(self, study: Study) -> dict[str, str]:
        if study in self._thin:  # each point of a curve asks
            return self._thin[study]
        arms, time = self._arms(study), study.sample.column(self.outcome.column)
        reasons = self._thin[study] = lacking(self, study, arms)
        for group in self.localization.group_labels:
            counted = self.localization.rows_of(group, len(time))
            end, arm = min((time[own & counted].max(initial=0), k) for k, own in arms.items())
            if end < max(self.points) and group not in reasons:
                reasons[group] = (
                    f"{self.call} needs survival to time {show(max(self.points))}, but the "
                    f"follow-up of {arm}{group and f' in the group {group}'} ends at {show(end)}. "
                    "Choose a time no later than that."
                )
        return reasons

    def _curves(self, fitted: Fitted) -> list[list[Score]]:
        """Give each arm's score at each time."""
        key = fitted["regression"]
        if key not in self._scores:
            if self.horizon is not None or self.localization.at is not None:
                for cause in self._unmatched(fitted, MATERIAL_SHARE):
                    raise OverlapError(f"{self.call} is not identified. {cause} Use earlier times.")
            fits = np.stack([_held_out(fitted, k) for k in fitted.fits if k != "representer"], 1)
            each = zip(self._arms(fitted.study).values(), (1, -1), fits, strict=False)
            self._scores[key] = [list(self._curve(fitted, *arm)) for arm in each]
        return self._scores[key]

    def _curve(
        self, fitted: Fitted, own: np.ndarray, sign: int, fits: np.ndarray
    ) -> Iterator[Score]:
        study, local, representer = fitted.study, self.localization, fitted["representer"]
        time, died = self._durations(study.sample)
        n = len(own)
        points = np.array(self.points)
        weight = study.weight_of(representer.functional)
        population = np.ones(n) if weight is None else weight
        # An arm that is the whole population stands for itself.
        alpha = sign * representer.outcome_weights if population[~own].any() else population
        mass = study.weights * (1.0 if local.tilt is None else local.tilt)
        values, loadings = np.zeros((len(points), n)), np.zeros((len(points), n), np.float32)
        for group in set(local.group_labels) - set(self.too_few(study)):
            at = np.flatnonzero(local.rows_of(group, n))
            at = at[np.lexsort((time[at], own[at]))]
            arm = ArmSurvival(
                time[at], died[at], own[at].sum(), alpha[at], population[at], mass[at], fits[:, at]
            )
            for end, alive, lived, weights in arm.scores(points):
                k = self.points.index(end)
                values[k][at] = alive if self.horizon is None else lived
                loadings[k][at[-len(weights) :]] = weights.astype(np.float32)
        below = None if weight is None else weight[None]
        for t, numerator, loading in zip(points, values, loadings, strict=True):
            outcome = 1.0 - (died & (time <= t)) if self.horizon is None else None
            yield Score(numerator[None], below, outcome=outcome, representer=loading)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        curves = self._curves(fitted)
        return curves[0] if len(curves) == 1 else list(map(_less, *curves))

    def reference(self, pool: Pool, arm: int = -1) -> Score:
        """Give the score of one arm, which by default is the reference."""
        place = 0 if pool.heading.point is None else self.points.index(pool.heading.point)
        return pool.pooled(lambda fitted: self._curves(fitted)[arm][place])

    def table(self, pool: Pool, subtable: Subtable) -> FurtherTable:
        if subtable != SURVIVAL or self.horizon is not None:
            return [], {}
        sections, study, point = [], pool.members[0].study, pool.heading.point
        arms = self._arms(study)
        weight = study.weight_of(self.nuisances.functionals[0])
        alone = [
            name for name, own in arms.items() if weight is not None and not weight[~own].any()
        ]
        for arm, name in reversed(list(enumerate(arms))):
            section = pool.means(self.reference(pool, arm))
            curve = " among ".join([self.outcome.prefix + name, *alone])
            labels = [Label(f"{k.text}, {curve}", curve, k.group, point) for k in section.labels]
            sections.append(replace(section, labels=labels))
        return sections, {}

    def _unmatched(self, fitted: Fitted, least: float) -> Iterator[str]:
        """Name the first time at which this share is censored, with none like them at risk."""
        time, died = self._durations(fitted.study.sample)
        pairs = zip(self._arms(fitted.study).items(), _held_out(fitted, "censoring"), strict=False)
        arms = [(name, time[own], fit[own], fit[own & ~died]) for (name, own), fit in pairs]
        for t, (name, times, proneness, censored) in product(sorted(self.points), arms):
            left = proneness[times >= t]
            share = np.sum(censored > left.max(initial=-np.inf) + ROUNDING) / len(times)
            if share > least and share * len(left) > MIN_ARM:  # more than by chance
                yield (
                    f"{self.outcome.prefix}From time {show(t)} on, the estimate extrapolates: "
                    f"{share:.0%} of the rows with {name} are censored, with none like them still "
                    "followed."
                )
                return

    def notes(self, fitted: Fitted) -> Iterator[str]:
        _, died = self._durations(fitted.study.sample)
        what = "chance of no event by each time" if self.horizon is None else "mean time"
        yield (
            f"{self.outcome.prefix}The outcome is the {what}"
            f"{'' if self.horizon is None else ' without the event, up to the horizon'}. "
            f"{died.sum():,} rows have the event, and {(~died).sum():,} are censored."
        )
        yield from self._unmatched(fitted, _LAST_SHARE)
        if self.too_early:
            yield (
                f"{self.outcome.prefix}No row has the event by time {show(max(self.too_early))}, "
                "so there is no estimate until then."
            )


def _less(own: Score, base: Score) -> Score:
    assert own.representer is not None and base.representer is not None
    numerator, weights = own.numerator - base.numerator, own.representer - base.representer
    return replace(own, numerator=numerator, representer=weights)


def _survival(functional: Functional, heading: Heading, **fields: Any) -> Estimand:
    return Survival(
        nuisances=Nuisances(representer=Representer(replace(functional, traced=True))),
        headings=(heading,),
        design=Design(own_axis="time", own_options=("at",), absorbs_controls=False),
        wording=_WORDING,
        **fields,
    )


def _contrasts(
    data: Inputs, d: Any, ref: Any, among: str, scale: Any, horizon: float | None = None
) -> list[Estimand]:
    arms, estimands = data.arms(d), []
    for level, base, label in arms.contrasts(ref):
        arm = {"all": None, "treated": level, "untreated": base}[among]
        functional = difference(arms.name, level, base, arm)
        estimand = _survival(functional, Heading(label), levels=(level, base), horizon=horizon)
        estimands.append(on_scale(estimand, scale, data.call))
    return estimands


@builtin(for_durations=True)
def ate(data: Inputs, d: Any, ref: Any = None, *, scale: Any = None) -> list[Estimand]:
    """The effect on survival is P(T₁ > t) − P(T₀ > t)."""
    return _contrasts(data, d, ref, "all", scale)


@builtin(for_durations=True)
def att(data: Inputs, d: Any, ref: Any = None, *, scale: Any = None) -> list[Estimand]:
    """It takes both chances among those with D = 1."""
    return _contrasts(data, d, ref, "treated", scale)


@builtin(for_durations=True)
def atu(data: Inputs, d: Any, ref: Any = None, *, scale: Any = None) -> list[Estimand]:
    """It takes both chances among those with D = 0."""
    return _contrasts(data, d, ref, "untreated", scale)


@builtin(for_durations=True)
def apo(data: Inputs, d: Any) -> list[Estimand]:
    """The survival curve at each level k is P(Tₖ > t)."""
    arms = data.arms(d)
    means = {level: Functional.of(Piece(1.0, {arms.name: level})) for level in arms.levels}
    return [_survival(f, Heading(show(k), level=True), levels=(k,)) for k, f in means.items()]


@builtin(
    "RMST difference",
    "Effect of {d} on mean survival to {horizon}",
    meaning="The estimate is how much {d} adds to the mean time without the event, up to time "
    "{horizon}. It is causal if {d} is as good as random{given}.",
    for_durations=True,
)
def rmst(
    data: Inputs, d: Any, horizon: Any = None, ref: Any = None, *, scale: Any = None
) -> list[Estimand]:
    """The effect on the restricted mean survival time is E[min(T₁, h) − min(T₀, h)]."""
    if not isinstance(horizon, Real) or not float(horizon) > 0:
        raise FormulaError(
            f"{data.call} needs a positive time to stop at, as in rmst({data.name(d)}, horizon=5)."
        )
    if scale == "odds":
        raise FormulaError(f"{data.call} compares times, which have no odds. Use scale='ratio'.")
    return _contrasts(data, d, ref, "all", scale, float(horizon))
