"""Regression discontinuity: the jump in the outcome's mean where a score passes a cut-off."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, internal, show
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Design, Wording
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import Binned, Diagnosis, Forest, Heading, Label, Section
from rieszreg.estimand.protocols import Tabulate
from rieszreg.estimand.ratios import Ratio
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.thin import for_each_group
from rieszreg.exceptions import DataError, FormulaError, listing
from rieszreg.formula.expression import Expression
from rieszreg.functionals.partially_linear import TREATMENT
from rieszreg.inference.bins import binned_means, density_test, fitted_lines, histogram
from rieszreg.inference.intervals import Inference
from rieszreg.inference.jumps import (
    Cut,
    Jump,
    best_corrected_jump,
    corrected_jump,
    curvature,
    honest_width,
)
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis, check_smoothness
from rieszreg.learners.nuisances import Functional, Given, Nuisances, Piece, Regression
from rieszreg.limits import FEW_VALUES, HELD_VALUES, MIN_ARM, MIN_ROWS, PILOT_ROWS, ROUNDING
from rieszreg.overlap.requirements import Requirement

_FEWEST_IN_A_ZONE = 100  # rows, from which to learn how the controls act there
_MOST_TRAINING = {-2: 2_500, -1: 10_000, 1: 10_000, 2: 2_500}  # rows of each zone
_RESTATED = 0.01  # the share of a control's variance that the score leaves
_DECISIVE = 5.0  # standard errors of a control's jump
_MULTIPLES = (0.5, 0.75, 1.0, 1.5, 2.0)  # of the bandwidth

_TRAINING = internal("trains")


@dataclass(frozen=True)
class CutPool(Pool):
    jumps: dict[str, Jump]  # for each reported group

    def representer(self, member: Fitted) -> np.ndarray:
        """Give the local representer: the weight of each row in its group's jump."""
        weights, score = np.zeros(self.variance.n), member.score()
        for jump in self.jumps.values():
            gap = jump.window(score)
            weights[gap.rows] = gap.weights * member.study.weights[jump.cut.axis.rows].sum()
        return weights / member.study.weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Discontinuity(Estimand):
    """The jump of Y − η(Z), which is that of Y, since no function of the controls Z jumps.

    η is the cross-fitted regression at the cut-off, averaged over the two sides. That choice has
    the least variance (Noack, Olma and Rothe, 2021), and a poor fit brings no bias.
    """

    cut: Cut
    at_cutoff: Functional | None  # it takes the regression to η, if there are controls
    controls: tuple[str, ...]
    given_smoothness: float | None
    removes_bias: bool  # it is estimated and removed, rather than bounded

    @property
    def smoothness(self) -> float | None:
        later = self.localization.smoothness
        return self.given_smoothness if later is None else later

    @property
    def corrects(self) -> bool:
        return self.removes_bias and self.localization.smoothness is None

    def check(self, study: Study) -> None:
        """The rows that count are known only with the bandwidth, so `_jump` checks them."""

    def requirements(self, study: Study) -> Iterator[Requirement]:
        yield from ()

    # From the regression to estimates

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        return [self.adjusted(fitted, "regression")]

    def adjusted(self, fitted: Fitted, regression: str) -> Score:
        """Give a regression's outcome less η, at its own level near the cut-off."""
        fit = fitted[regression]
        if self.at_cutoff is None:
            return Score(fit.outcome[None], None, outcome=fit.outcome)
        eta, effects = fit.applied[self.at_cutoff], fitted.study.effects
        if effects is not None and not self.controls:
            eta = eta - effects.within(eta)  # the folds' noise goes, and the rest cancels in a jump
        cutoff, width = self.cut.cutoff, self.cut.pilot_width(1)
        near = self.cut.axis.between(cutoff - width, cutoff + width).rows
        return Score(fit.outcome - eta + eta[:, near].mean(), None, outcome=fit.outcome)

    def pools(self, fitted: Fitted, sample: Sample, variance: Variance) -> Sequence[CutPool]:
        """Choose each group's bandwidths once, or say why it has none."""
        choose = partial(self._jump, fitted, fitted.score(), variance)
        jumps, thin = for_each_group(choose, self.localization.group_labels)
        return [CutPool(self.headings[0], [fitted], sample, variance, jumps, thin=thin)]

    def _jumps(self, pool: Pool) -> dict[str, Jump]:
        if isinstance(pool, CutPool) and self is pool.estimand:
            return pool.jumps
        return self.pools(pool.members[0], pool.sample, pool.variance)[0].jumps  # another bandwidth

    def _jump(self, fitted: Fitted, score: Score, variance: Variance, group: str) -> Jump:
        local, axis, width = self.localization, self.cut.axis, self.localization.bandwidth
        if local.tilt is not None:
            variance = replace(variance, weights=variance.weighted(local.tilt))
        if group or local.tilt is not None:
            axis = axis.keeping(local.rows_of(group, variance.n)[axis.rows])
            axis = replace(axis, name=axis.name + (f" in {group}" if group else ""))
        cut = Cut(axis, self.cut.cutoff, variance)
        cut.check(np.inf, MIN_ROWS, 2, "Check cutoff=, merge small groups, or cluster more finely.")
        if width is not None:
            cut.check(width, MIN_ARM, 2, "Use a larger bandwidth=, or leave it out.")
        if self.smoothness is None:
            cut.check(np.inf, 0, 3, "Two cannot show a bend, so bound it with smoothness=.")
        if self.corrects:
            jump = corrected_jump(cut, width) if width else best_corrected_jump(cut, score)
        else:
            bound = curvature(cut, score) if self.smoothness is None else self.smoothness
            jump = Jump(cut, width or honest_width(cut, score, bound), smoothness=bound)
        if fitted.study.effects:  # they join the fits, but not the choice of their widths
            jump = replace(jump, cut=replace(cut, effects=fitted.study.effects.codes))
        return self._bounding_the_effect(fitted, jump)

    def _bounding_the_effect(self, fitted: Fitted, jump: Jump) -> Jump:
        """In a sharp design, the outcome's own bend is all that biases the estimate."""
        return jump

    def section(self, pool: Pool, group: str, jump: Jump) -> Section:
        score, label = pool.members[0].score(), pool.label(group)._replace(local=True)
        gap = jump.window(score)
        return Section([label], jump.estimates(label.text, gap, score.outcome, pool.variance))

    def sections(self, pool: Pool) -> Iterator[Section]:
        """Each fact lists the groups in the order of their rows."""
        jumps = self._jumps(pool)
        sections = [self.section(pool, group, jump) for group, jump in jumps.items()]
        facts = list(map(self._facts, jumps.values(), sections))
        joined = {name: "; ".join(each[name] for each in facts) for name in facts[0]}
        yield replace(sections[0], facts=joined)
        yield from sections[1:]

    # The summary

    def _facts(self, jump: Jump, section: Section) -> dict[str, str]:
        (below, above), unit = jump.cut.within(jump.width).sides, " days" * self.cut.axis.dated
        facts = {
            "Bandwidth": f"{jump.width:.4g}{unit}",
            "Rows below cut-off": f"{len(below.rows):,}",
            "Rows above cut-off": f"{len(above.rows):,}",
        }
        if self.corrects:
            return facts | {"Bias bandwidth": f"{jump.bias_width:.4g}{unit}"}
        bias = section.estimates.corrections[0].bias
        return facts | {"Smoothness": f"{jump.smoothness:.4g}", "Largest bias": f"{bias:.4g}"}

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        method = "rd fits a line on each side, with a triangular kernel."
        if self.corrects:
            yield (
                f"{method} Estimates, standard errors, tests and intervals are all corrected for "
                "smoothing bias, as in Calonico, Cattaneo and Titiunik."
            )
            return
        bound = "the sharpest bend of a quartic on each side"
        if self.smoothness is not None:
            bound = f"a second derivative of {self.smoothness:g}"
        yield (
            f"{method} Tests and intervals allow for the largest bias that {bound} can bring, as "
            "in Armstrong and Kolesár."
        )

    def figure(self, pool: Pool, regression: str = "regression", ylabel: str = "") -> Binned:
        score = self.adjusted(pool.members[0], regression)
        figure = self._binned([(*each, score) for each in self._jumps(pool).items()], ylabel)
        return figure._replace(detail=", net of the controls" * (self.at_cutoff is not None))

    def _binned(self, drawn: Sequence[tuple[str, Jump, Score]], ylabel: str) -> Binned:
        means = pd.concat(binned_means(jump, score).assign(group=g) for g, jump, score in drawn)
        lines = pd.concat(fitted_lines(jump, score).assign(group=g) for g, jump, score in drawn)
        axis = self.cut.axis
        return Binned(means, lines, self.cut.cutoff, axis.name, ylabel, dated=axis.dated)

    # Diagnostics

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        found = [*self._density(pool), *self._balance(pool, tabulate)]
        return [*found, self._bandwidths(pool, tabulate)]

    def _density(self, pool: Pool) -> Iterator[Diagnosis]:
        tests, drawn = {}, []
        for group, jump in self._jumps(pool).items():
            bins, heights, noise = histogram(jump.cut)
            if bins.highest_degree >= 2:
                in_density = best_corrected_jump(bins, heights)
                tests[bins.axis.name] = density_test(in_density, heights, noise)
                drawn.append((group, in_density, heights))
        if tests:
            note = "A jump in the density suggests that units chose their side of the cut-off."
            table, figure = pd.DataFrame(tests).T, self._binned(drawn, "Density")
            yield Diagnosis("density", "Density at the cut-off", table, figure, note)

    def _balance(self, pool: Pool, tabulate: Tabulate) -> Iterator[Diagnosis]:
        tables, spreads = [], []
        for group, own in self._jumps(pool).items():
            jump = Jump(replace(own.cut, effects=()), own.width, own.bias_width)
            if not jump.bias_width and jump.cut.highest_degree >= 2:
                jump = corrected_jump(jump.cut, jump.width)
            rows = jump.cut.within(jump.bias_width or jump.width).axis.rows
            for _, name, values in _as_numbers(pool.sample, self.controls, rows):
                label = Label(", ".join(filter(None, [name, group])), local=True)
                gap = jump.window(Score(values[None], None))
                estimates = jump.estimates(label.text, gap, values, pool.variance)
                tables.append(tabulate(Section([label], estimates)))
                spreads.append(values[rows].std())
        if tables:
            table = pd.concat(tables)
            order = np.argsort(table["pvalue"].to_numpy(), kind="stable")
            figure = Forest(table.div(spreads, axis=0).iloc[order], "Jump, in standard deviations")
            note = (
                "No control should jump. One in twenty has a p-value below 0.05 by chance, and the "
                "smallest come first. Each jump is corrected for smoothing bias."
            )
            yield Diagnosis("balance", "Jumps in the controls", table.iloc[order], figure, note)

    def _bandwidths(self, pool: Pool, tabulate: Tabulate) -> Diagnosis:
        tables = {}
        for group, jump in self._jumps(pool).items():
            for multiple in _MULTIPLES:
                width = multiple * jump.width
                if width >= min(jump.width, jump.cut.bounded(0.0, 2)):
                    tried = replace(jump, width=width, bias_width=multiple * jump.bias_width)
                    tried = self._bounding_the_effect(pool.members[0], tried)
                    table = tabulate(self.section(pool, group, tried))
                    tables[", ".join(filter(None, [group, f"{width:.4g}"]))] = table.iloc[0]
        table = pd.DataFrame(tables).T
        figure = Forest(table, "Estimate at each bandwidth")
        return Diagnosis("bandwidths", "Estimates by bandwidth", table, figure)


@dataclass(frozen=True, eq=False, kw_only=True)
class FuzzyDiscontinuity(Discontinuity, Ratio):
    """The jump in the outcome over that in the treatment. The outcome alone sets the bandwidth,
    since a rule that used the ratio would be erratic with a weak first stage."""

    weak = "first stage"

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        yield from super().cautions(labels, inference, alpha)
        yield from Ratio.cautions(self, labels, inference, alpha)

    def check(self, study: Study) -> None:
        taken = self.design.columns[TREATMENT]
        if study.effects and study.effects.within(taken).var() < ROUNDING * taken.var():
            raise self._no_first_stage(self.call)

    def _no_first_stage(self, label: str) -> DataError:
        return DataError(
            f"{label} is not identified: {self.stage_outcome!r} does not change at the cut-off. "
            "Check cutoff=, treatment= and any fixed effects."
        )

    def _bounding_the_effect(self, fitted: Fitted, jump: Jump) -> Jump:
        """The ratio's bias comes from the bend of the outcome net of the effect."""
        if self.corrects or self.smoothness is not None:
            return jump
        score, taken = fitted.score(), self.adjusted(fitted, "treatment")
        gap, stage = (jump.cut.gap(each, jump.width, 1).estimate for each in (score, taken))
        net = score.numerator - (gap / stage if stage else 0.0) * taken.numerator
        return replace(jump, smoothness=curvature(jump.cut, Score(net, None)))

    def section(self, pool: Pool, group: str, jump: Jump) -> Section:
        score, taken = pool.members[0].score(), self.adjusted(pool.members[0], "treatment")
        label = pool.label(group)._replace(local=True)
        in_stage = jump if self.corrects else replace(jump, smoothness=curvature(jump.cut, taken))
        gap, stage = jump.window(score), jump.window(taken)
        if not np.ptp(self.design.columns[TREATMENT][jump.cut.within(jump.width).axis.rows]):
            raise self._no_first_stage(label.text)
        ratio = gap.estimate / stage.estimate
        effect = gap._replace(
            weights=gap.weights / stage.estimate,
            by_repeat=ratio + (gap.by_repeat - ratio * stage.by_repeat) / stage.estimate,
            residuals=gap.residuals - ratio * stage.residuals,
        )
        estimates = jump.estimates(label.text, effect, score.outcome, pool.variance)
        below = in_stage.estimates(label.text, stage, None, pool.variance)
        return Section([label], estimates, Section([self._stage_label(label)], below))

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        stages = [section.denominators for section in self.sections(pool)]
        table = pd.concat(map(tabulate, filter(None, stages)))
        figure = self.figure(pool, "treatment", self.stage_outcome)
        stage = Diagnosis("first_stage", "First stage", table, figure)
        return [*super().diagnoses(pool, tabulate), stage]


def _as_numbers(
    sample: Sample, names: Sequence[str], rows: np.ndarray
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each column that varies in these rows, or a dummy for each level, with its name and
    label. Other rows hold zeros."""
    rows, size = np.sort(rows), max(HELD_VALUES // len(rows), 1)
    for start in range(0, len(names), size):
        for name, values in sample.subset(rows).gather(names[start : start + size]).items():
            if columns.is_labels(values):
                counts = values.value_counts().sort_values(ascending=False, kind="stable")
                levels = counts.index[: 1 if np.count_nonzero(counts) == 2 else FEW_VALUES]
                lines = {f"{name}[{show(level)}]": 1.0 * (values == level) for level in levels}
            else:
                lines = {name: columns.numbers(values)}
            for label in (label for label, line in lines.items() if np.ptp(line)):
                everywhere = np.zeros(sample.n)
                everywhere[rows] = lines[label]
                yield name, label, everywhere


def _following_the_score(cut: Cut, sample: Sample, names: Sequence[str]) -> list[str]:
    """List the controls that restate the score, or plainly jump, as a treatment's dummy does."""
    below, n, count = len(cut.sides[0].rows), len(cut.axis.rows), PILOT_ROWS // 2
    places = np.r_[np.linspace(0, below - 1, count), np.linspace(below, n - 1, count)]
    cut = cut.keeping(np.unique(places.round().astype(int)))
    width, found = cut.pilot_width(2), []
    rows = cut.within(width).axis.rows
    for name, _, values in _as_numbers(sample, names, rows):
        gap = cut.gap(Score(values[None], None), width, 2)
        restates = gap.residuals.var() < _RESTATED * values[rows].var()
        if restates or gap.estimate**2 > _DECISIVE**2 * cut.gap_variance(gap):
            found.append(name)
    return list(dict.fromkeys(found))


def _zones(cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """Give each row's zone, ±1 near the cut-off and ±2 beyond, and its rank counted from there.

    The near zones hold about twice the rows of a usual bandwidth. Every row trains the regression,
    but the controls may act otherwise in those zones, where it is read.
    """
    n, below = cut.variance.n, len(cut.sides[0].rows)
    radius = np.quantile(np.abs(cut.axis.values - cut.cutoff), min(2.5 * n ** (-1 / 5), 1))
    zone, rank = np.empty(n, np.int8), np.empty(n)
    # Ties share a rank, or a control that sets the score would seem to have a slope in it.
    ordered = cut.axis.values
    middle = (ordered.searchsorted(ordered) + ordered.searchsorted(ordered, "right")) / 2
    rank[cut.axis.rows] = (middle - below) / n
    for sign, side, near in zip((-1, 1), cut.sides, cut.within(radius).sides, strict=True):
        outward, values = side.rows[::sign], sign * side.values[::sign]
        count = min(max(len(near.rows), _FEWEST_IN_A_ZONE), len(outward))
        count = values.searchsorted(values[count - 1], "right")
        zone[outward] = sign
        if len(outward) >= count + _FEWEST_IN_A_ZONE:
            zone[outward[count:]] = 2 * sign
    return zone, rank


def _training_rows(zone: np.ndarray) -> np.ndarray:
    """Mark a sample of each zone, where the rows are many. Errors in η add noise but no bias, so
    more rows would cost time and gain next to nothing."""
    rng, chosen = np.random.default_rng(0), np.zeros(len(zone), bool)
    for code, most in _MOST_TRAINING.items():
        rows = np.flatnonzero(zone == code)
        chosen[rng.choice(rows, min(most, len(rows)), replace=False)] = True
    return chosen


def _read_cutoff(cutoff: Any, score: Expression, values: Values, call: str) -> float:
    """Give the cut-off as a number, and a date as days."""
    if isinstance(cutoff, Expression):
        raise FormulaError(
            f"cutoff= in {call} must be one value. If it differs by row, subtract it from the "
            f"score: rd({score.label} - {cutoff.bracketed}). For a fuzzy design, write "
            f"treatment={cutoff.label}."
        )
    kind, example = ("a date", "'2020-01-31'") if values.dtype.kind == "M" else ("a number", "0.5")
    value = np.nan
    if values.dtype.kind == "M" and not isinstance(cutoff, Real | list):
        date = pd.to_datetime(cutoff, errors="coerce")
        if isinstance(date, pd.Timestamp):
            value = float(columns.numbers(date.tz_localize(None).to_datetime64()))
    elif values.dtype.kind != "M" and isinstance(cutoff, Real):
        stored: Any = np.float32(cutoff) if values.dtype == np.float32 else cutoff
        value = float(columns.as_written(stored))
    if not np.isfinite(value):
        raise FormulaError(
            f"In {call}, the cut-off is {cutoff!r}, but it must be {kind}, like {score.label}. "
            f"Write, say, cutoff={example}."
        )
    return value


def _read_score(data: Inputs, score: Any, cutoff: Any) -> Cut:
    if not isinstance(score, Expression):
        raise data.not_a_column(score)
    values = score.values(data.sample.gather(score.variables), data.sample.n)
    v = columns.numbers(columns.as_written(values), f"The running variable {score.label!r}")
    threshold = _read_cutoff(cutoff, score, values, data.call)
    v = np.where(np.abs(v - threshold) <= 1e-14 * abs(threshold), threshold, v)  # 0.7 + 0.1 is 0.8
    order = np.argsort(v)
    axis = Axis(score.label, order, v[order], dated=values.dtype.kind == "M")
    cut = Cut(axis, threshold, Variance(len(v), data.weights))
    if not v.min() < threshold <= v.max():
        raise DataError(
            f"The cut-off {axis.show(threshold)} of {data.call} leaves every row on one side: "
            f"the data have {axis.span(v.min(), v.max())}. Give the threshold with cutoff=."
        )
    cut.check(np.inf, MIN_ROWS, 2, "Check cutoff=, and the rows lost to missing values.")
    return cut


def _corrects(bias: Any, smoothness: Any, call: str) -> bool:
    if not isinstance(bias, str) or bias not in ("bound", "correct"):
        raise FormulaError(
            f"In {call}, bias={bias!r} is unknown. Write bias='bound' to allow for the largest "
            "smoothing bias, or bias='correct' to estimate and remove it."
        )
    if bias == "correct" and smoothness is not None:
        raise FormulaError(
            f"In {call}, smoothness={smoothness!r} bounds the bias that bias='correct' would "
            "remove. Give one of the two."
        )
    return bias == "correct"


_WORDING = Wording(
    no_curve=(
        "{call} rests on the few rows near its cut-off, so it has no curve. Compare groups, as "
        "with by=qcut({variable}, 3)."
    ),
    no_bounds=(
        "{call} is identified by continuity at the cut-off, and not by its controls. Use "
        "diagnostics() to test that, and smoothness= to bound its bias."
    ),
)


@builtin(
    "RD",
    "Effect of {treatment} at {score} = {cutoff}",
    "Jump at {score} = {cutoff}",
    meaning="This is the effect on {outcome} for rows at the cut-off of {score}. It is causal if "
    "nothing else jumps there.",
)
def rd(
    data: Inputs,
    score: Any,
    cutoff: Any = 0,
    treatment: Any = None,
    smoothness: Any = None,
    ref: Any = None,
    bias: Any = "bound",
) -> list[Estimand]:
    """The mean outcome just at or above the cut-off, less that just below it.

    With a `treatment`, it is divided by the same jump in the treatment.
    """
    corrects = _corrects(bias, smoothness, data.call)
    cut = _read_score(data, score, cutoff)
    own = [*score.variables, *([] if treatment is None else [data.name(treatment)])]
    controls = tuple(name for name in data.controls if name not in own)
    left_out = _following_the_score(cut, data.sample, controls) if controls else []
    derived: Rows = {}
    at_cutoff, given, note = None, Given(), ""
    if len(left_out) < len(controls) or data.absorbs:
        zone, rank = f"zone({score.label})", f"rank({score.label})"
        derived[zone], derived[rank] = _zones(cut)
        at_cutoff = Functional.of(*(Piece(0.5, {zone: side, rank: 0.0}) for side in (-1, 1)))
        if data.sample.n > sum(_MOST_TRAINING.values()):
            derived[_TRAINING], given = _training_rows(derived[zone]), Given(rows=_TRAINING)
    if left_out:
        note = (
            f"These controls jump at the cut-off or restate {score.label}, so they are left out: "
            f"{listing(left_out)}. Unless they follow from the treatment, that is evidence "
            "against the design."
        )
    fields: dict[str, Any] = {
        "cut": cut,
        "at_cutoff": at_cutoff,
        "controls": controls,
        "given_smoothness": check_smoothness(smoothness),
        "removes_bias": corrects,
        "wording": _WORDING._replace(
            note=note, intervals="bias-corrected" if corrects else "bias-aware"
        ),
    }
    design = Design(
        columns=derived,
        excluded=(*own, *left_out),
        stands_alone=True,
        absorbs_controls=False,  # among the controls, a level needs no rows on both sides
        effects_cancel=True,  # they join the local fits
        own_options=("bandwidth",),
    )
    regression = Regression(OUTCOME, given, at=() if at_cutoff is None else (at_cutoff,))
    nuisances = Nuisances(regression=regression)
    if treatment is None:
        if ref is not None:
            raise FormulaError(f"In {data.call}, ref= needs a treatment=. Remove it.")
        return [Discontinuity(nuisances=nuisances, design=design, **fields)]
    name, amount, label = data.amount(treatment, ref, binary=False)
    estimand = FuzzyDiscontinuity(
        nuisances=nuisances | {"treatment": replace(regression, target=TREATMENT)},
        design=replace(design, columns=derived | {TREATMENT: amount(data.sample.gather([name]))}),
        headings=(Heading(label),),
        denominator=("treatment", ""),
        stage_name=f"jump in {name}",
        stage_outcome=name,
        **fields,
    )
    return [estimand]
