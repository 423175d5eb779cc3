"""The partially linear coefficient of a treatment, for any number of instruments of any kind."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc

from rieszreg.crossfit.partialling import net_of_controls
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, show
from rieszreg.data.sample import Sample
from rieszreg.dictionary.factors import Factor, FactorMaker
from rieszreg.exceptions import DataError, FormulaError, OverlapError, SizeError, listing
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import parse_python, split
from rieszreg.functionals.definition import nuisances_of
from rieszreg.functionals.estimand import Estimand, Fitted, Pool
from rieszreg.functionals.inputs import Inputs
from rieszreg.functionals.labels import Heading, Label, Section
from rieszreg.functionals.late import Instrumented
from rieszreg.functionals.partially_linear import (
    TREATMENT,
    PartiallyLinear,
    discounting_wild_rows,
    partialling_out,
)
from rieszreg.functionals.ratios import FIRST_STAGE
from rieszreg.functionals.registry import builtin
from rieszreg.inference.combinations import FEW_INSTRUMENTS, Combination
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import Sampling
from rieszreg.inference.means import projection
from rieszreg.inference.scores import Score
from rieszreg.learners.nuisances import Nuisance, Regression
from rieszreg.limits import MIN_ROWS
from rieszreg.overlap.amounts import LEAST_VARIANCE, determined_by
from rieszreg.overlap.requirements import Population, Requirement, Varies

INSTRUMENT = columns.internal("instrument")  # the only one, or the combination of several
MAX_INSTRUMENTS = 2_000
MAX_CELLS = 200_000_000  # instruments × rows
_OWN_SHARE = 0.6  # of the first stage, that clusters may learn from themselves alone
_DOMINANT = 0.9
_MOVE_IT = (
    "An instrument must vary among rows with the same controls, and cannot be one of them. "
    "If it marks a threshold in a control, use rd(score, cutoff=..., treatment=...). Otherwise, "
    "remove it from the instruments, or remove what restates it from the controls."
)


@dataclass(frozen=True)
class Instrument:
    """It is the product of some factors, of which those with levels give a dummy for each."""

    factors: tuple[Factor, ...]
    rows: Rows

    @property
    def label(self) -> str:
        return " * ".join(factor.label for factor in self.factors)

    @property
    def variables(self) -> set[str]:
        return {name for factor in self.factors for name in factor.variables}

    @property
    def _skipped(self) -> int:
        """A few levels are compared with the first. Many are shrunk, and so are treated alike."""
        first, *others = self.factors
        return int(not others and first.levels is not None and first.width <= FEW_INSTRUMENTS)

    @property
    def width(self) -> int:
        return prod(factor.width for factor in self.factors) - self._skipped

    def names(self) -> list[str]:
        names = self.factors[0].names()
        for factor in self.factors[1:]:
            names = [f"{a} * {b}" for a in names for b in factor.names()]
        is_dummy = self.width == 1 and names[-1] in (f"{self.label}[1]", f"{self.label}[True]")
        return [self.label] if is_dummy else names[self._skipped :]

    def matrix(self) -> np.ndarray:
        """Give the columns, over (width, rows)."""
        first, *others = (factor.matrix(self.rows) for factor in self.factors)
        for other in others:
            first = (first[:, None] * other).reshape(-1, first.shape[1])
        return first[self._skipped :]


@dataclass(frozen=True)
class VariesGivenControls(Varies):
    """The treatment and each instrument must vary at given controls."""

    values: np.ndarray  # on the pilot's rows

    def check(self, population: Population, tilt: np.ndarray, label: str) -> None:
        found = determined_by(population.controls, self.values[population.rows])
        if found is not None:
            raise OverlapError(
                f"{label} is not identified: the {self.name} is a function of {found[0]}, up to "
                f"{found[1]:.2%} of its variance. {self.remedy}"
            )


class GroupFindings(NamedTuple):
    """It is what combining the instruments found in one group."""

    rank: int
    effective_f: float
    overidentification: float
    dependence: np.ndarray  # see `Combination.dependence`


@dataclass(frozen=True, eq=False, kw_only=True)
class PartiallyLinearIV(Instrumented, PartiallyLinear):
    """θ = E[Z̃·Ỹ] / E[Z̃·D̃], where a tilde marks a residual from the controls.

    Z is the instrument, or a combination of several that each unit takes from the others.
    """

    instruments: tuple[Instrument, ...]
    learned: tuple[GroupFindings, ...] = ()  # for each group, where there are several instruments
    coefficients: Section | None = None  # each instrument's own first stage, where they are few

    @property
    def treatments(self) -> list[str]:
        return []

    @property
    def _count(self) -> int:
        return sum(instrument.width for instrument in self.instruments)

    @property
    def _combines(self) -> bool:
        return self._count > 1

    @property
    def responses(self) -> list[str]:
        """A combination is not yet known, but shows in the treatment."""
        return super().responses if self._combines else [*super().responses, INSTRUMENT]

    def accept(self, given: dict[str, Expression]) -> dict[str, Expression]:
        if self._combines and "along" in given:
            raise FormulaError(
                f"along= needs a single instrument, but {self.call} has several, whose best "
                f"combination may change along the curve. Keep one, or use groups, as in "
                f"by=qcut({given['along'].label}, 4)."
            )
        return super().accept(given)

    def check_takes_fixed_effects(self, sample: Sample) -> None:
        """They cancel, since they are taken out of the instruments too."""

    def check(self, study: Study) -> None:
        """Unless the dictionary is as written, it stands for any function of the controls."""
        super().check(study)
        controls = {name for factor in study.dictionary.factors for name in factor.variables}
        for instrument in self.instruments if study.dictionary.static.tidy else ():
            if instrument.variables <= controls:
                raise OverlapError(
                    f"In {self.call}, the instrument {instrument.label!r} reads only "
                    f"{listing(sorted(instrument.variables))}, which the controls or options hold "
                    f"fixed. {_MOVE_IT} For a unit's share times a period's shock, absorb "
                    "the units and periods in the formula's third part instead."
                )

    def requirements(self, study: Study) -> Iterator[Requirement]:
        name, values = f"treatment {self.excluded[0]!r}", study.pilot_rows[TREATMENT]
        yield VariesGivenControls(name, TREATMENT, "Remove the controls that restate it.", values)
        # This search is slow, so many instruments are checked by least squares alone.
        for instrument in self.instruments[:FEW_INSTRUMENTS]:
            if instrument.width == 1:
                name, values = f"instrument {instrument.label!r}", instrument.matrix()[0]
                yield VariesGivenControls(name, INSTRUMENT, _MOVE_IT, values[study.pilot_positions])

    def prepared(
        self, study: Study, sampling: Sampling, residuals: Callable[[list[Nuisance]], np.ndarray]
    ) -> Self:
        """Take the controls out of the instruments within each group, combine what is left, and
        put that in the study's column."""
        local, n = self.localization, study.sample.n
        regressions = [self.nuisances["regression"], self.nuisances["treatment"]]
        held_out = residuals(regressions) if self._combines else None
        weights = study.weights if local.tilt is None else study.weights * local.tilt
        # A lone instrument needs no first stage here, so it keeps what predicts only the treatment.
        treatment = [self.columns[TREATMENT]] if self._combines else []
        values = np.vstack([*(z.matrix() for z in self.instruments), *treatment])
        values -= values.mean(axis=1, keepdims=True)
        index, learned, coefficients = np.zeros(n), [], None
        varies = np.zeros(self._count, bool)
        for group in local.group_labels:
            rows = np.flatnonzero(local.rows_of(group, n))
            raw, root = values if len(rows) == n else values[:, rows], np.sqrt(weights[rows])
            where = f"{self.call} in the group {group}" if group else self.call
            net, controls, kept = self._net_of_controls(study, rows, weights[rows], raw, where)
            varies |= kept
            if held_out is None:
                index[rows] = net[0]
                _check_is_spread(weights[rows] * net[0] ** 2, rows, sampling, where)
                continue
            if len(rows) == n and local.tilt is None and kept.all():
                coefficients = self._each_coefficient(net, sampling)
            net *= root
            usable = net[:-1] if kept.all() else net[:-1][kept]
            clusters = [cluster[rows] for cluster in sampling.clusters]
            absorbed = sampling.absorbed * len(rows) / n
            combination = Combination(usable, net[-1], held_out[:, rows] * root, clusters, absorbed)
            self._check_clusters(combination, sampling, where)
            slopes = np.zeros(len(raw))
            slopes[:-1][kept] = combination.coefficients
            spread = np.sqrt(np.cov(slopes @ raw, aweights=root**2))
            index[rows] = combination.index() / root / spread
            tests = combination.effective_f(controls), combination.overidentification()
            learned.append(
                GroupFindings(combination.rank, *tests, combination.dependence() / spread)
            )
        self._check_each_varies(varies)
        study.overwrite({INSTRUMENT: index})
        return replace(self, learned=tuple(learned), coefficients=coefficients)

    def _net_of_controls(
        self, study: Study, rows: np.ndarray, weights: np.ndarray, raw: np.ndarray, where: str
    ) -> tuple[np.ndarray, int, np.ndarray]:
        """Give the residuals, the number of controls, and the instruments that still vary."""
        if len(rows) < MIN_ROWS:
            raise DataError(f"{where} has {len(rows)} rows, and needs {MIN_ROWS}. Merge groups.")
        net, controls = net_of_controls(study, rows, weights, raw, self._count)
        left = np.einsum("kn,kn->k", net, net)
        spread = np.array([line.var() * len(rows) if np.ptp(line) else np.inf for line in raw])
        kept = (left > LEAST_VARIANCE * spread)[: self._count]
        if not kept.any():
            names = listing(instrument.label for instrument in self.instruments)
            raise OverlapError(
                f"{where} is not identified: the controls or fixed effects determine "
                f"{names}. {_MOVE_IT}"
            )
        return net, controls, kept

    def _check_each_varies(self, varies: np.ndarray) -> None:
        ends = np.cumsum([instrument.width for instrument in self.instruments])
        for instrument, own in zip(self.instruments, np.split(varies, ends[:-1]), strict=True):
            if not own.any():
                raise OverlapError(
                    f"In {self.call}, the controls or fixed effects determine the instrument "
                    f"{instrument.label!r}. {_MOVE_IT}"
                )

    def _check_clusters(self, combination: Combination, sampling: Sampling, where: str) -> None:
        shares = combination.own_shares() if combination.rank > 1 else []
        for share, (name, _) in zip(shares, sampling.cluster_columns, strict=False):
            if share > _OWN_SHARE:
                raise DataError(
                    f"{where} is not identified with clusters of {name.strip('()')}: each "
                    "instrument varies in one cluster only, or marks it, so its effect cannot be "
                    "told from that cluster's own noise. Cluster at the level at which the "
                    "instrument is assigned, such as the case or the shift, and not by judge."
                )

    def _each_coefficient(self, net: np.ndarray, sampling: Sampling) -> Section | None:
        if len(net) - 1 > FEW_INSTRUMENTS or np.linalg.cond(np.corrcoef(net[:-1])) > 1e10:
            return None
        treatment = self.stage_outcome
        names = [name for instrument in self.instruments for name in instrument.names()]
        texts = [f"effect of {name} on {treatment}" for name in names]
        labels = [Label(text, text, panel=FIRST_STAGE, outcome=treatment) for text in texts]
        return Section(labels, projection(Score(net[-1:], None), sampling, net[:-1], names))

    def score(self, fitted: Fitted) -> Score:
        return discounting_wild_rows(super().score(fitted), fitted.study)

    def stage_score(self, fitted: Fitted) -> Score:
        residuals = fitted["representer"].values + fitted["representer"].direct
        score = replace(super().stage_score(fitted), denominator=residuals**2)
        return discounting_wild_rows(score, fitted.study)

    def sections(self, pool: Pool) -> Iterator[Section]:
        for section in super().sections(pool):
            yield self._with_dependence(section, pool) if self.learned else section
        if self.coefficients is not None:
            estimates, repeats = self.coefficients.estimates, len(section.estimates.by_repeat)
            estimates = replace(estimates, by_repeat=estimates.by_repeat.repeat(repeats, axis=0))
            yield replace(self.coefficients, estimates=estimates)

    def _with_dependence(self, section: Section, pool: Pool) -> Section:
        """Add the covariance between units, which no row carries, as that of another sample."""
        assert section.denominators is not None
        ratio, stage, count = section.estimates, section.denominators.estimates, len(self.learned)
        group = self.localization.group_codes(pool.sampling.n)
        mass = np.bincount(group, pool.sampling.weighted(pool.pooled(self.stage_score).masses))
        # Another sample's covariance is multiplied by size / (size − 1).
        roots = np.array([each.dependence for each in self.learned]) * np.sqrt(1 - 0.5 / count)
        of_outcome, of_treatment = roots.transpose(1, 0, 2) / mass[:, None]
        of_ratio = (of_outcome - ratio.values[:, None] * of_treatment) / stage.values[:, None]
        ratio = replace(ratio, outside={id(self): block_diag(*of_ratio)})
        stage = replace(stage, outside={id(self): block_diag(*of_treatment)})
        below = replace(section.denominators, estimates=stage)
        return replace(section, estimates=ratio, denominators=below)

    def effective_f(self, pool: Pool) -> Sequence[float]:
        return [each.effective_f for each in self.learned] or super().effective_f(pool)

    def overidentification(self) -> JointTest | None:
        """Add up the statistics of the groups, which have first stages of their own."""
        tested = [each for each in self.learned if each.rank > 1]
        statistic = sum(each.overidentification for each in tested)
        if not tested or np.isnan(statistic):
            return None
        df = sum(each.rank - 1 for each in tested)
        hypothesis = f"the instruments of {self.call} agree"
        return JointTest(hypothesis, f"J({df})", statistic, float(chdtrc(df, statistic)), df)

    def facts(self, pool: Pool) -> dict[str, str]:
        count = max((each.rank for each in self.learned), default=1)
        facts, test = {"Instruments": f"{count:,}"}, self.overidentification()
        facts |= super().facts(pool)
        return facts if test is None else facts | {"Overid. p-value": f"{test.pvalue:.3f}"}

    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        """Give the residuals of the reduced form, which holds the instrument too."""
        residuals = super().unexplained(fitted, estimate)
        instrument, weights = fitted["representer"].outcome_weights, fitted.study.weights
        slopes = residuals @ (instrument * weights) / (instrument**2 @ weights)
        return residuals - slopes[:, None] * instrument


def _check_is_spread(squares: np.ndarray, rows: np.ndarray, sampling: Sampling, where: str) -> None:
    """Refuse an instrument whose variation lies in too few units to measure their noise."""
    ways: list[int | None] = [*range(len(sampling.clusters))] or [None]
    for way in ways:
        unit = np.arange(len(rows)) if way is None else sampling.clusters[way][rows]
        shares = np.bincount(unit, squares) / squares.sum()
        if np.partition(np.append(shares, 0.0), -2)[-2:].sum() > _DOMINANT:
            name = sampling.name(rows[(unit == shares.argmax()).argmax()], way)
            raise DataError(
                f"{where} rests on one or two rows or clusters, too few to measure its noise: "
                f"{name} holds {shares.max():.0%} of the instrument's variation. Check the "
                "instrument for a code such as 999999, or use data in which it varies more widely."
            )


def _operands(
    expression: Expression, operator: type[ast.operator], scope: Scope
) -> list[Expression]:
    """Cut a sum or a product into its parts, if each of them reads a column."""
    node, parts = None if expression.plain else parse_python(expression.text), []
    while isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        parts.append(node.right)
        node = node.left
    if node is None or not parts:
        return [expression]
    operands = [Expression(ast.unparse(part), scope) for part in [node, *reversed(parts)]]
    return operands if all(each.variables for each in operands) else [expression]


def _instruments(data: Inputs, given: Sequence[Any], treatment: str) -> list[Instrument]:
    """Read each argument. As among the controls, + parts terms, and * multiplies their columns."""
    for argument in given:
        if not isinstance(argument, Expression):
            raise data.not_a_column(argument)
        if treatment in argument.variables:
            raise FormulaError(
                f"In {data.call} the treatment is its own instrument. Use plr({treatment})."
            )
    rows = data.sample.gather(name for argument in given for name in argument.variables)
    maker = FactorMaker(data.sample, rows, np.arange(data.sample.n))

    def factor(expression: Expression) -> Factor:
        made = maker.make(expression)
        if made.column is not None:
            data.numbers(made.column)
        elif made.levels is not None and made.width == 1:
            raise DataError(
                f"The instrument {made.label} has one level, {show(made.levels[0])}, in the rows "
                "used. Check the column, and the rows lost to missing values."
            )
        return made

    addends = [each for argument in given for each in _operands(argument, ast.Add, data.scope)]
    terms = [_operands(addend, ast.Mult, data.scope) for addend in addends]
    distinct = {tuple(part.label for part in term): term for term in terms}
    return [Instrument(tuple(map(factor, term)), maker.pilot) for term in distinct.values()]


def _check_dot(instruments: list[Instrument], data: Inputs) -> None:
    """`.` leaves out both columns of z * x, though x is usually meant as a control."""
    if data.beside_dot is None:
        return
    settled = data.beside_dot.union(*(z.variables for z in instruments if len(z.variables) == 1))
    for instrument in instruments:
        if not instrument.variables <= settled:
            name = min(instrument.variables - settled)
            raise FormulaError(
                f"{name!r} is part of the instrument {instrument.label}, so it is unclear whether "
                f"`.` should take it in. Write `. + {name}` to control for it, or `. - {name}`."
            )


def _check_size(instruments: list[Instrument], data: Inputs) -> None:
    count, n = sum(instrument.width for instrument in instruments), data.sample.n
    if count > MAX_INSTRUMENTS or (count > 1 and count * n > MAX_CELLS):
        widest = max(instruments, key=lambda instrument: instrument.width)
        raise SizeError(
            f"{data.call} has {count:,} instruments on {n:,} rows, past the limit of "
            f"{MAX_INSTRUMENTS:,} instruments or {MAX_CELLS:,} values: {widest.label} gives "
            f"{widest.width:,}. Merge rare levels, or use one instrument, such as each judge's "
            "mean treatment in their other cases."
        )


@builtin
def pliv(data: Inputs, d: Any, *instruments: Any, ref: Any = None) -> list[Estimand]:
    """The coefficient is θ in Y = θ·D + g(X) + noise, where the noise is unrelated to the
    instruments at given controls X."""
    name, amount, label = data.amount(d, ref, binary=False)
    if name not in data.sample.source.names and len(split(name, "+")) > 1:
        raise FormulaError(
            f"{data.call} takes one treatment, but + lists several, as it does for instruments. "
            f"For the effect of their sum, write I({name})."
        )
    if not instruments:
        raise FormulaError(
            f"{data.call} needs an instrument after the treatment, as in pliv({name}, z1, z2). "
            f"Without one, use plr({name})."
        )
    read = _instruments(data, instruments, name)
    _check_size(read, data)
    _check_dot(read, data)
    first = read[0].matrix()[0] if read[0].width == 1 else np.arange(data.sample.n) % 2.0
    if not np.ptp(first):
        raise DataError(f"The instrument {read[0].label} is {show(first[0])} in every row used.")
    stage, note = f"effect of {read[0].names()[0]} on {name}", ""
    if len(read) > 1 or read[0].width > 1:
        stage = f"effect of the combined instruments on {name}"
        note = (
            "The combined first stage is the effect of one standard deviation of the instruments' "
            "best combination, which each row or cluster takes from the others."
        )
    functional = partialling_out(lambda rows: rows[INSTRUMENT], INSTRUMENT)
    estimand = PartiallyLinearIV(
        nuisances=nuisances_of(functional) | {"treatment": Regression(TREATMENT)},
        denominator=("treatment", "representer"),
        stage_name=stage,
        stage_outcome=name,
        headings=(Heading(label),),
        columns={TREATMENT: amount(data.sample.gather([name])), INSTRUMENT: first - first.mean()},
        excluded=(name,),
        instruments=tuple(read),
        note=note,
    )
    return [estimand]
