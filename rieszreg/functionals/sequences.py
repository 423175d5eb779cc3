"""Treatments over time, whose later controls respond to earlier treatments."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal, show
from rieszreg.estimand.average import Average
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Design, Wording
from rieszreg.estimand.inputs import Arms, Inputs, indicator
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.pooling import lacking
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.scales import on_scale
from rieszreg.exceptions import DataError, FormulaError, SizeError, listing
from rieszreg.formula.expression import Expression
from rieszreg.formula.text import parse_python
from rieszreg.functionals.discrete import difference
from rieszreg.inference.scores import Score
from rieszreg.learners.nuisances import (
    AS_OBSERVED,
    Derived,
    Functional,
    Given,
    Nuisance,
    Nuisances,
    Piece,
    Regression,
    Representer,
)
from rieszreg.limits import MAX_TREATMENTS, MIN_ARM
from rieszreg.overlap.requirements import ArmsMeet, Requirement
from rieszreg.overlap.support import Need

_SHAPE = "sequence(d1, [s2, s3], d2)"
_OTHER_PLANS = "Compare plans that more rows follow, with plan= and ref=, or use fewer periods."
_WORDING = Wording(
    "Each treatment is assumed to be as good as random, given the controls and treatments that "
    "come before it.",
    without_overlap=_OTHER_PLANS,
    without_fixed_effects="its fits are nested. List the factor among the controls, in C().",
)

Followers = dict[str, np.ndarray]  # the rows that have kept to each plan, under its description


class Period(NamedTuple):
    """A treatment, with all the later controls that are known by then."""

    arms: Arms
    controls: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanContrast(Average):
    """Robins's (1986) g-formula. Each stage learns from the rows that have kept to either plan,
    and its weights make those stand for the ones that had kept to it a stage before."""

    followers: dict[Given, Followers]  # in the order of time

    def too_few(self, study: Study) -> dict[str, str]:
        return lacking(self, study, list(self.followers.values())[-1])

    def requirements(self, study: Study) -> Iterator[Requirement]:
        stages, rows = list(self.followers), study.pilot_positions
        stage, needs = stages.index(study.given), []
        for plan, (label, members) in enumerate(self.followers[study.given].items()):
            asking = np.ones(len(members), bool)
            if stage:  # plans that agree so far have one entry
                asking = [*self.followers[stages[stage - 1]].values()][-plan]
            needs.append(Need(label, members[rows], asking[rows]))
        yield ArmsMeet(needs, study.pilot.weights, _OTHER_PLANS, if_decided=_OTHER_PLANS)

    def _score(self, fitted: Fitted, prefix: str) -> Score:
        suffixes = _suffixes(len(self.followers))
        terms = [fitted.term(f"{prefix}regression{t}", f"{prefix}representer{t}") for t in suffixes]
        weights, y = fitted[f"{prefix}representer"].outcome_weights, fitted["regression"].outcome
        return Score(np.sum(terms, axis=0), None, outcome=y, representer=weights)

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        return [self._score(fitted, "")]

    def reference(self, pool: Pool) -> Score:
        return pool.pooled(lambda fitted: self._score(fitted, "reference "))


def _suffixes(stages: int) -> list[str]:
    """Number the nuisances of all stages but the last, which are the estimand's own."""
    return [*(f" {stage}" for stage in range(1, stages)), ""]


def _listed(step: Any, data: Inputs) -> list[Any] | None:
    """Give the controls in a pair of brackets, or None for a treatment."""
    node = parse_python(step.text) if isinstance(step, Expression) else None
    if isinstance(node, ast.List | ast.Tuple):
        step = [Expression(ast.unparse(each), data.scope) for each in node.elts]
    if not isinstance(step, list | tuple):
        return None
    if not all(isinstance(each, Expression) and each.variables for each in step):
        raise FormulaError(f"The brackets of {data.call} must list columns, as in {_SHAPE}.")
    return list(step)


def _periods(data: Inputs, steps: Sequence[Any]) -> list[Period]:
    lists = [_listed(step, data) for step in steps]
    names = [data.name(step) for step, own in zip(steps, lists, strict=True) if own is None]
    if len(names) < 2 or lists[0] is not None or lists[-1] is not None:
        raise FormulaError(
            f"{data.call} must begin with one treatment and end with another, as in {_SHAPE}. "
            "Controls from before the first go after the '|', and any after the last are left out."
        )
    if len(names) > MAX_TREATMENTS:
        raise SizeError(
            f"sequence() has {len(names):,} treatments, past the limit of {MAX_TREATMENTS}. Merge "
            "periods."
        )
    for name in (name for name in names if names.count(name) > 1):
        raise FormulaError(f"{data.call} lists {name!r} twice. Give each period its own column.")
    periods, known = [], []
    for step, own in zip(steps, lists, strict=True):
        known += own or []
        if own is None:
            try:
                arms = data.arms(step)
            except DataError as error:
                cause = str(error).partition(". ")[0]
                raise DataError(f"{cause}. A control goes in brackets, as in {_SHAPE}.") from None
            periods.append(Period(arms, data.later_controls(known, "later control", *names)))
    return periods


def _levels(given: Any, keyword: str, periods: list[Period], call: str) -> list[Any]:
    """Read a plan: a level for each period, or one for all."""
    each = list(given) if np.ndim(given) == 1 else [given] * len(periods)
    if isinstance(given, Expression) or len(each) != len(periods):
        raise FormulaError(
            f"{keyword}= in {call} must list a level for each of the {len(periods)} treatments, "
            f"as in {keyword}={[1] + [0] * (len(periods) - 1)}."
        )
    try:
        return [period.arms.reference(level) for period, level in zip(periods, each, strict=True)]
    except DataError as error:
        raise DataError(str(error).replace("ref=", f"{keyword}=")) from None


def _treated(arms: Arms, base: Any, is_untreated: bool, call: str) -> Any:
    """Give a period's level in the plan of always treating. A listed `base` may be treated too."""
    if len(arms.levels) > 2:
        raise DataError(
            f"{arms.name!r} has the levels {listing(map(show, arms.levels))}, so {call} needs "
            "plan=, with a level for each treatment. If it is a control, put it in brackets."
        )
    return arms.pair(None if arms.ordered and not is_untreated else base, call)[0]


def _followers(data: Inputs, periods: list[Period], plans: list[list[Any]]) -> list[Followers]:
    """Mark who has kept to each plan after each period, and refuse a plan that too few follow."""
    found: list[Followers] = [{} for _ in periods]
    for plan in plans:
        kept, path = np.ones(data.sample.n, bool), []
        for t, ((arms, _), level) in enumerate(zip(periods, plan, strict=True)):
            kept = kept & (indicator(arms.name, level)(data.sample.gather([arms.name])) > 0)
            path.append(f"{arms.name} = {show(level)}")
            if kept.sum() < MIN_ARM:
                raise DataError(
                    f"Too few rows follow a plan of {data.call} through period {t + 1}: "
                    f"{kept.sum()} have {', '.join(path)}, and it needs {MIN_ARM}. {_OTHER_PLANS}"
                )
            found[t][f"{', '.join(path)} (period {t + 1})"] = kept
    return found


def _chain(stages: list[Given], fork: int, move: Functional, prefix: str) -> dict[str, Nuisance]:
    """Name the weights from the first stage on, and the regressions from the last one back. The
    stage `fork` sets the plan, and the others take it as they find it."""
    named: dict[str, Nuisance] = {}
    functionals = [move if t == fork else AS_OBSERVED for t in range(len(stages))]
    each = list(zip(_suffixes(len(stages)), stages, functionals, strict=True))
    before = None
    for suffix, given, functional in each:
        named[f"{prefix}representer{suffix}"] = weights = Representer(functional, given, before)
        before = Derived.of(weights)
    target: str | Derived = OUTCOME
    for suffix, given, functional in each[::-1]:
        named[f"{prefix}regression{suffix}"] = regression = Regression(target, given)
        target = Derived.of(regression, functional)
    return named


@builtin(
    "",
    "Effect of a plan of treatments",
    meaning="The estimate compares the mean of {outcome} if everyone kept to one plan of "
    "treatments with that under another: by default, always treated against never treated.",
)
def sequence(
    data: Inputs, *steps: Any, plan: Any = None, ref: Any = None, scale: Any = None
) -> list[Estimand]:
    """The effect is E[Y(plan) − Y(ref)], which by default compares always with never."""
    periods = _periods(data, steps)
    base = _levels(ref, "ref", periods, data.call)
    if plan is None:
        each = zip(periods, base, strict=True)
        plan = [_treated(period.arms, b, np.ndim(ref) == 0, data.call) for period, b in each]
    levels = _levels(plan, "plan", periods, data.call)
    if levels == base:
        raise FormulaError(f"plan= and ref= in {data.call} are the same. Change one of them.")
    # Among those who keep to either plan, the first treatment in which they differ tells which.
    fork = next(t for t in range(len(periods)) if levels[t] != base[t])
    contrast = difference(periods[fork].arms.name, levels[fork], base[fork])
    # Treatments with no control between them are one stage.
    ends = [t for t, (a, b) in enumerate(pairwise(periods)) if len(a.controls) < len(b.controls)]
    ends.append(len(periods) - 1)
    kept, followers, columns = _followers(data, periods, [levels, base]), {}, {}
    for t in ends:
        either, name = np.any([*kept[t].values()], axis=0), internal(f"follows {t}")
        columns[name] = 1.0 * either
        is_everyone = either.all() and t < ends[-1]
        followers[Given(periods[t].controls, "" if is_everyone else name)] = kept[t]
    forking = next(t for t in ends if t >= fork)
    named = _chain(list(followers), ends.index(forking), contrast, "")
    if scale is not None:
        untreated = Functional.of(Piece(1.0, {periods[fork].arms.name: base[fork]}))
        named |= _chain(list(followers), ends.index(forking), untreated, "reference ")
    others = tuple(period.arms.name for period in periods if period is not periods[fork])
    label = " vs ".join("-".join(map(show, each)) for each in (levels, base))
    is_usual = set(levels) == {1} and set(base) == {0}
    estimand = PlanContrast(
        nuisances=Nuisances(**named),
        headings=(Heading("" if is_usual else label),),
        design=Design(columns=columns, excluded=others, stands_alone=True),
        wording=_WORDING,
        followers=followers,
    )
    return [on_scale(estimand, scale, data.call)]
