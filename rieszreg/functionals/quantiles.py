"""Quantile effects: differences between the quantiles of two potential outcomes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.dictionary.matrices import stack
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.design import NO_ROW_EFFECTS, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs, indicator
from rieszreg.estimand.labels import DISTRIBUTIONS, Heading, Label, Section, Subtable
from rieszreg.estimand.protocols import FurtherTable
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import FormulaError, OverlapError, SizeError
from rieszreg.functionals.discrete import difference
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import Inference
from rieszreg.inference.notes import Advice, Note
from rieszreg.inference.quantiles import Distribution, QuantileGap
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional, Regression
from rieszreg.limits import MAX_COUNT, PILOT_ROWS, ROUNDING
from rieszreg.overlap.propensity import Index, some_rows
from rieszreg.overlap.support import MATERIAL_SHARE

LEVELS = np.arange(2, 19) / 20
_THRESHOLD_SHARES = [0.1, 0.3, 0.5, 0.7, 0.9]
_PLOTTED_SHARES = np.arange(1, 40) / 40
_KNOT_SHARES = np.r_[0.03, np.linspace(0.1, 0.9, 9), 0.97]


@dataclass(frozen=True)
class ArmDistribution:
    """F(t) = E[weight·γₜ + α·(1{Y ≤ t} − γₜ)] / E[weight], for γₜ = P(Y ≤ t | the arm, Z).

    A linear fit of 1{Y ≤ t} misses the S that every chance follows. So at each of some knots, γₜ
    is a logit in two held-out fits: of the outcome's rank, and of the nearest of a few thresholds.
    Between knots it is interpolated. Arrays have the rows last.
    """

    y: np.ndarray
    rows: np.ndarray  # the positions of the arm's own rows
    alpha: np.ndarray  # over (repeats, rows), and zero outside the arm
    weight: np.ndarray
    sampling_weights: np.ndarray
    thresholds: Sequence[float]
    fits: np.ndarray  # under this arm: the rank from the top, and then each threshold
    # Beside fixed effects: see `ArmEffects.arm_score`.
    by_level: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self.y[self.rows])

    def _share(self, values: np.ndarray) -> np.ndarray:
        return self._sorted.searchsorted(values, side="right") / len(self.rows)

    @cached_property
    def _knots(self) -> np.ndarray:
        knots = np.unique(np.quantile(self._sorted, _KNOT_SHARES, method="inverted_cdf"))
        return knots[knots < self._sorted[-1]]

    @cached_property
    def _logits(self) -> list[Index]:
        rows = self.rows[some_rows(len(self.rows), PILOT_ROWS)]
        fits, weights, logits = self.fits[:, rows], self.sampling_weights[rows], []
        for knot in self._knots:
            apart = np.abs(self._share(np.array(self.thresholds)) - self._share(knot))
            used = np.array([0, *(1 + np.argsort(apart, kind="stable")[:1])])
            used = used[fits[used].std(axis=1) > ROUNDING]
            while True:
                logit = Index(used, np.empty(0)).logistic(fits, self.y[rows] <= knot, weights)
                if (logit.slopes > 0).all():
                    break
                # A held-out fit is low where its own fold is high, which a logit must not learn.
                used = used[logit.slopes > 0]
            logits.append(logit)
        return logits

    def _place(self, values: np.ndarray) -> np.ndarray:
        """Number values along the knots, which lie between an end at 0 and an end past them."""
        shares = np.r_[0, self._share(self._knots), 1]
        return np.interp(self._share(values), shares, np.arange(len(shares)))

    def _chance(self, place: int) -> np.ndarray | float:
        """Give γₜ on every row, at a knot or an end."""
        if 0 < place <= len(self._knots):
            return expit(self._logits[place - 1](self.fits))
        return float(place > 0)

    def distributions(self, pool: Pool) -> list[Distribution]:
        """Estimate F in each group, at each of the values that the arm has there."""
        tilt, found = pool.estimand.localization.tilt, []
        for group in pool.group_labels:
            shares = self.sampling_weights * (1.0 if tilt is None else tilt) * pool.rows_of(group)
            alpha = averaged(self.alpha) * shares
            rows = self.rows[shares[self.rows] > 0]
            values, codes = np.unique(self.y[rows], return_inverse=True)
            rest = self.weight * shares - alpha
            places = range(len(self._knots) + 2)
            at_knots = [np.sum(rest * self._chance(place)) for place in places]
            totals = np.cumsum(np.bincount(codes, alpha[rows]))
            totals += np.interp(self._place(values), places, at_knots)
            # Sorting makes it rise, and never takes it further from a function that does.
            chances = np.sort(totals / (self.weight @ shares)).clip(0, 1)
            found.append(Distribution(values, chances, len(rows)))
        return found

    def score(self, points: np.ndarray, group: np.ndarray) -> Score:
        """Give the score of F at a point for each group. `group` numbers each row's."""
        places, chance = self._place(points), np.zeros(len(group))
        for place in np.union1d(np.floor(places), np.ceil(places)):
            chance += np.maximum(1 - np.abs(places - place), 0)[group] * self._chance(int(place))
        below = (self.y <= points[group]).astype(float)
        if self.by_level is None:
            numerator, mass = self.weight * chance + self.alpha * (below - chance), self.weight
        else:
            line, mass = self.by_level(chance, below)
            numerator = np.broadcast_to(line, self.alpha.shape)
        return Score(numerator, mass[None], outcome=below, representer=averaged(self.alpha))


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantileEffect(LinearFunctional):
    """The representer is that of the mean effect. Each arm's own is its part on that arm's rows,
    and it serves 1{Y ≤ t} for every t."""

    levels: tuple[Any, Any]  # the arm and its reference
    on_treated: bool
    thresholds: tuple[float, ...] = ()

    def for_outcome(self, sample: Sample) -> Self:
        y = sample.column(self.outcome.column)
        thresholds = np.unique(np.quantile(y, _THRESHOLD_SHARES, method="inverted_cdf"))
        thresholds = thresholds[thresholds < y.max()]
        made = {"rank": pd.Series(-y).rank(pct=True).to_numpy()}
        made |= {f"below {i}": y <= threshold for i, threshold in enumerate(thresholds)}
        regressions = {name: Regression(f"{self.outcome.column} {name}") for name in made}
        columns = {regressions[name].column: values for name, values in made.items()}
        return replace(
            self,
            nuisances=super().for_outcome(sample).nuisances | regressions,
            design=replace(self.design, columns=columns, responses=(regressions["rank"].column,)),
            thresholds=tuple(thresholds),
        )

    @property
    def quantiles(self) -> np.ndarray:
        at = self.localization.at
        return LEVELS if at is None else at

    def check(self, study: Study) -> None:
        local, outside = self.localization, (self.quantiles <= 0) | (self.quantiles >= 1)
        if outside.any():
            raise FormulaError(
                f"at= in {self.call} holds {show(self.quantiles[outside][0])}, but a quantile lies "
                "strictly between 0 and 1. Write 0.5 for the median."
            )
        count = len(self.quantiles) * len(local.group_labels)
        if count > MAX_COUNT:
            raise SizeError(
                f"{self.call} asks for {count:,} quantile effects, past the limit of "
                f"{MAX_COUNT:,}. Choose fewer with at=, or merge groups."
            )
        super().check(study)
        (functional,) = self.nuisances.functionals
        if functional.direct is not None:
            (name,), rows = functional.moves, study.sample.gather(functional.columns)
            weights = functional.direct(rows) * (2 * indicator(name, self.levels[0])(rows) - 1)
            if -weights.clip(None, 0).sum() > MATERIAL_SHARE * weights.sum():
                raise OverlapError(
                    f"{self.call} is not identified: the fixed effects leave no comparable rows "
                    f"in the other arm of {name!r}, and parallel trends impute a mean but not a "
                    f"quantile. Use att({name}), or drop one of the factors."
                )

    def _arms(self, pool: Pool) -> Iterator[ArmDistribution]:
        (fitted,) = pool.members
        study, representer, (name,) = fitted.study, fitted["representer"], self.nuisances.moves
        y, functional = fitted["regression"].outcome, representer.functional
        names = ["rank", *(f"below {i}" for i in range(len(self.thresholds)))]
        at_arms = np.stack([_at_arms(fitted[each], functional) for each in names], 1)
        effects, weight = self.design.arm_effects, study.weight_of(functional)
        weight = np.ones(len(y)) if weight is None else weight
        for sign, level, own_fits in zip((1, -1), self.levels, at_arms, strict=True):
            rows = indicator(name, level)(study.sample.gather([name])) != 0
            alpha = sign * (representer.values + representer.direct)
            if self.on_treated and sign > 0:  # their own distribution is observed
                alpha = np.where(rows, weight, alpha)
            by_level = None
            if effects is not None:
                by_level = effects.arm_score(rows, averaged(alpha), weight, pool.variance)
            own = np.flatnonzero(rows)
            yield ArmDistribution(
                y, own, rows * alpha, weight, study.weights, self.thresholds, own_fits, by_level
            )

    def sections(self, pool: Pool) -> Iterator[Section]:
        arms = list(self._arms(pool))
        distributions = [arm.distributions(pool) for arm in arms]
        found = [self._at(pool, arms, distributions, level) for level in self.quantiles]
        labels = [
            pool.point_label(group, float(level), show(level), self.design.own_axis)
            for group in pool.group_labels
            for level in self.quantiles
        ]
        gaps = [gap for group in zip(*(gaps for _, gaps in found), strict=True) for gap in group]
        yield Section(labels, _group_by_group([each for each, _ in found]), gaps=gaps)

    def _at(
        self,
        pool: Pool,
        arms: list[ArmDistribution],
        distributions: list[list[Distribution]],
        level: float,
    ) -> tuple[Estimates, list[QuantileGap]]:
        """Give each group's effect at one quantile, with its influence to first order."""
        group, count = pool.places, len(distributions[0])
        scores = []
        for arm, each in zip(arms, distributions, strict=True):
            steps = [(own, own.nearest_step(level)) for own in each]
            score = arm.score(np.array([own.values[step] for own, step in steps]), group)
            # At a mass the step's chance is not the level. A score test wants the level's variance.
            chances = np.clip([own.chances[step] for own, step in steps], 0.01 * level, None)
            chances = np.minimum(chances, 1 - 0.01 * (1 - level))
            scale = np.sqrt(level * (1 - level) / (chances * (1 - chances)))
            scores.append(replace(score, numerator=score.numerator * scale[group], outcome=None))
        means = [_means(pool, score) for score in scores]
        spread = pool.variance.spread(means)
        df = pool.variance.reference_df(means, spread, np.full(2 * count, count > 1))
        gaps, slopes = [], np.zeros((2, count))
        for g, pair in enumerate(zip(*distributions, strict=True)):
            both = [g, count + g]
            covariance = spread.covariance[np.ix_(both, both)]
            varies = np.array([len(own.values) > 1 for own in pair])
            # An arm with one value cannot show how rare others are, so it gets a binomial error.
            for a in np.flatnonzero(~varies).tolist():
                covariance[a], covariance[:, a] = 0.0, 0.0
                covariance[a, a] = level * (1 - level) / pair[a].rows
            freedom = df[both][varies].min(initial=pool.variance.df)
            gaps.append(QuantileGap(pair[0], pair[1], level, covariance, freedom))
            for a, own in enumerate(pair):
                slopes[a, g] = own.slope(level, np.sqrt(covariance[a, a]))
        first, second = scores
        numerator = slopes[1][group] * second.numerator - slopes[0][group] * first.numerator
        alpha = pool.members[0]["representer"].outcome_weights
        linear = _means(pool, Score(numerator, first.denominator, representer=alpha))
        by_repeat = linear.by_repeat - linear.values + [gap.estimate for gap in gaps]
        repeats = len(pool.members[0]["regression"].values)  # as the formula's other calls have
        return replace(linear, by_repeat=np.broadcast_to(by_repeat, (repeats, count))), gaps

    def table(self, pool: Pool, subtable: Subtable) -> FurtherTable:
        return list(self._distributions(pool)) if subtable == DISTRIBUTIONS else [], {}

    def _distributions(self, pool: Pool) -> Iterator[Section]:
        group, groups = pool.places, pool.group_labels
        for level, arm in reversed(list(zip(self.levels, self._arms(pool), strict=True))):
            # The greatest value has a chance of one, with no error to report.
            positions = [
                (own, own.position(_PLOTTED_SHARES).clip(0, max(len(own.values) - 2, 0)))
                for own in arm.distributions(pool)
            ]
            points = np.array([own.values[at] for own, at in positions])
            is_new = np.diff(points, prepend=-np.inf) > 0
            found = [_means(pool, arm.score(each, group)) for each in points.T]
            name = f"{self.outcome.prefix}{self.nuisances.moves[0]} = {show(level)}"
            name += f" among {self.nuisances.moves[0]} = {show(self.levels[0])}" * self.on_treated
            labels = [
                Label(f"{pool.label(groups[g]).text}, {name}, {i}", name, groups[g], points[g, i])
                for g, i in np.argwhere(is_new)
            ]
            estimates = _group_by_group(found, is_new.ravel())
            chances = np.array([own.chances[at] for own, at in positions])[is_new]
            by_repeat = estimates.by_repeat - estimates.values + chances
            yield Section(labels, replace(estimates, by_repeat=by_repeat))

    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterator[str]:
        name = "qtt" if self.on_treated else "qte"
        yield (
            f"{name} compares quantiles of the two arms, which need not be the same people's. "
            "Its tests and intervals invert the distribution functions, and are not symmetric."
        )
        lower, upper = inference.limits(alpha)
        if (lower == upper).any():
            yield Note.of(
                "An interval is one point where both arms' quantiles lie well inside a mass of "
                "equal outcomes, such as zeros.",
                Advice(" distribution() compares the masses."),
            )
        if np.isinf([lower, upper]).any():
            yield "A limit is infinite where an arm has too few rows beyond that quantile."


def _at_arms(fit: CrossFit, functional: Functional) -> np.ndarray:
    """Give a regression under the arm and its reference. A level's effect is that of its other
    rows, and is left out where those cannot show it in each arm, as in matched pairs."""
    values = averaged(fit.without_offsets().at_pieces(functional))[:2]
    if fit.by_arm is None or fit.study.effects is None:
        return values
    level, weights = fit.study.effects.factors[0], fit.study.weights
    own = weights / (np.bincount(level, weights)[level] - weights)
    return values + fit.mean_offsets - own * averaged(fit.residuals)


def _means(pool: Pool, score: Score) -> Estimates:
    return pool.means(pool.pooled(lambda _: score)).estimates


def _group_by_group(found: list[Estimates], kept: np.ndarray | slice = slice(None)) -> Estimates:
    """Join the means at some points, each for all groups, so that a group's lie together."""
    by_repeat = np.hstack([each.by_repeat for each in found])
    order = np.arange(by_repeat.shape[1]).reshape(len(found), -1).T.ravel()[kept]
    part = stack([each.parts[0][1] for each in found])[order]
    corrections = [correction for each in found for correction in each.corrections]
    support = None if found[0].support is None else np.tile(found[0].support, len(found))[order]
    ordered = [corrections[i] for i in order]
    return Estimates(by_repeat[:, order], [(None, part)], support=support, corrections=ordered)


def _effects(data: Inputs, d: Any, ref: Any, on_treated: bool) -> list[Estimand]:
    arms = data.arms(d)
    wording = Wording(
        no_curve=(
            "{option}={variable} has no meaning for {call}, which is a curve in the quantile "
            "already. Use by= or tilt= with a control, or qtt() for the treated."
        ),
        intervals="test-inversion",
        no_row_effects=NO_ROW_EFFECTS,
        no_bounds=(
            "{call} is no mean, so the bounds do not apply. Bound the effect on the chance of "
            f"lying below a value instead, as in I(y <= 100) ~ ate({arms.name})."
        ),
    )
    estimands: list[Estimand] = []
    for level, base, label in arms.contrasts(ref):
        functional = difference(arms.name, level, base, level if on_treated else None)
        estimand = QuantileEffect(
            nuisances=nuisances_of(replace(functional, traced=True)),
            headings=(Heading(label),),
            design=Design(own_axis="quantile", own_options=("at",)),
            wording=wording,
            levels=(level, base),
            on_treated=on_treated,
        )
        estimands.append(estimand)
    return estimands


@builtin(
    "QTE",
    "Quantile effect of {d}",
    meaning="Each row is the effect of {d} on a quantile of {outcome}, {whom}. It is causal if "
    "{d} is as good as random{given}.",
)
def qte(data: Inputs, d: Any, ref: Any = None) -> list[Estimand]:
    """The quantile effect is Q₁(τ) − Q₀(τ), for the quantiles of the two potential outcomes."""
    return _effects(data, d, ref, on_treated=False)


@builtin(
    "QTT",
    "Quantile effect of {d} on the treated",
    meaning="Each row is the effect of {d} on a quantile of {outcome}, among the treated. It is "
    "causal if {d} is as good as random{given}.",
)
def qtt(data: Inputs, d: Any, ref: Any = None) -> list[Estimand]:
    """The quantile effect on the treated takes both quantiles among those with D = 1."""
    return _effects(data, d, ref, on_treated=True)
