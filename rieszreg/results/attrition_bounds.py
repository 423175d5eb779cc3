"""Lee's (2009) bounds, from the dual of trimming.

Let S mark the rows seen, and let arm H be seen more often than arm L. For any function q(X), the
effect on those seen in both arms, times their share, is at most the average effect on S·(Y − q),
with its negative part cut off in H. So a poor q only widens a bound, and the best is the quantile
at which Lee trims. The lower bound is minus the upper bound for −Y.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from rieszreg.crossfit.graph import cross_fit
from rieszreg.crossfit.passes import Learners
from rieszreg.data.columns import internal
from rieszreg.estimand.attrition import can_be_bounded
from rieszreg.estimand.contract import Fitted, Pool, unprefixed
from rieszreg.estimand.design import OUTCOME, outcome_column
from rieszreg.estimand.labels import Section
from rieszreg.estimation.pipeline import estimate
from rieszreg.exceptions import DataError, RieszError, SizeError, check_alpha
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import identifier
from rieszreg.inference.intervals import upper_tail
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Given, Nuisances, Regression, wanted_by
from rieszreg.limits import MAX_DENSE_COLUMNS, MIN_ARM, MOST_NOTES, ROUNDING, TINY
from rieszreg.report.numbers import format_number, shared_decimals
from rieszreg.report.summary import Summary
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.parameters import Parameters
from rieszreg.specification.levels import with_crossed
from rieszreg.specification.specification import Specification

_SIDES, _SEEN = ("lower", "upper"), outcome_column(1)
_FACTS = ("Formula", "Dep. variable", "No. observations", "Covariance", "Weights")
_ASSUMED = (
    "The bounds are for those whose outcome would be seen in either arm. They assume that the "
    "treatment moves everyone's chance of being seen the same way."
)


class AttritionBounds(Parameters):
    """Each effect has a row for its lower bound, and then one for its upper bound.

    The summary gives the interval for each effect in a note.
    """

    _effects: list[str]

    def effect_interval(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give `lower` and `upper` limits that cover each effect (Imbens and Manski, 2004).

        Args:
            alpha: One minus the level.
        """
        check_alpha(alpha)
        inference, limits = self._inference, {}
        for i, name in zip(range(0, len(self._labels), 2), self._effects, strict=True):
            ends, se = inference.values[i : i + 2], inference.se[i : i + 2]
            width = np.ptp(ends) / max(se.max(), TINY)
            df = inference.df[i : i + 2].min()
            critical = brentq(_missed, -10, 1e6, (width, df, alpha))
            limits[name] = ends + critical * se * [-1, 1]
        return pd.DataFrame.from_dict(limits, "index", columns=list(_SIDES))

    def _complete(self, summary: Summary) -> None:
        alpha, notes = summary.alpha, []
        intervals = self.effect_interval(alpha)
        for (name, ends), se in zip(intervals.iterrows(), self.bse.iloc[::2], strict=True):
            low, high = map(format_number, ends, shared_decimals(list(ends), [se] * 2))
            notes.append(f"A {100 * (1 - alpha):g}% interval for {name} is [{low}, {high}].")
        if len(notes) > MOST_NOTES:
            notes = ["effect_interval() gives an interval for each effect."]
        summary.notes.extend(notes)


def _missed(critical: float, width: float, df: np.ndarray, alpha: float) -> float:
    return float(upper_tail(np.array([critical, critical + width]), df).sum() - alpha)


def lee_bounds(fit: AssembledFit) -> AttritionBounds:
    """Bound each effect of a fit, on all rows that have its treatment and its controls."""
    given = fit.specification
    everyone = given if given.everyone is None else given.everyone()
    labels = [label for label in given.outcomes.values() if label in everyone.seen]
    if not labels:
        raise RieszError(
            "No row lacks only the outcome, so there is no attrition to bound. Keep such rows in "
            "the data, with NaN for the outcome."
        )
    if given.options.trim:
        raise RieszError("attrition_bounds() takes no trim=. Drop those rows beforehand.")
    levels = sum(codes.max() + 1 for codes in given.fixed_effects.values())
    if levels > MAX_DENSE_COLUMNS:
        raise SizeError(
            f"attrition_bounds() takes {MAX_DENSE_COLUMNS:,} levels of fixed effects, and these "
            f"have {levels:,}. Absorb a coarser factor. If the chance of treatment is the same in "
            "every level, leave the factor out and name it in cluster=."
        )
    # The fixed effects become controls, since q must not rest on a row's own outcome.
    factors = [Expression(f"C({identifier(name)})", Scope([name])) for name in everyone.absorbed]
    formula = replace(everyone.formula.with_controls(factors), absorbed=())
    plain = replace(everyone, formula=formula, absorbed=(), seen={}, everyone=None)
    if given.candidates and not plain.clusters:  # the fit chose its own
        name = given.candidates[0]
        parts = [] if name in everyone.absorbed or name in plain.sample.source.names else [name]
        crossed = [each.split("^") for each in parts]
        plain = replace(plain, sample=with_crossed(plain.sample, crossed), clusters=(name,))
    for first, *_ in plain.calls:
        if not can_be_bounded(first, plain.sample):
            raise RieszError(
                f"attrition_bounds() needs a difference in the arms' means, and {first.call} is "
                "not one here. Fit ate(d), att(d) or atu(d), with no scale=, to=, along= or Surv()."
            )
    sections, effects, rows = list[Section](), list[str](), list[int]()
    for label in labels:
        prefix = f"{label}: " * (len(given.outcomes) > 1)
        pools = estimate(_with_response(plain, label, everyone.seen[label]))
        for pool in (p for p in pools if p.estimand.outcome.column == _SEEN):
            (member,) = pool.members
            estimand = replace(member.estimand, call=prefix + unprefixed(member.estimand).call)
            pool = replace(pool, members=[replace(member, estimand=estimand)])
            count = len(pool.groups)
            rows += [len(rows) + group + k for group in range(count) for k in (0, count)]
            effects += [pool.label(group).text for group in pool.group_labels]
            sections += _sections(pool, given.options.learners)
    assembly, about = assemble(sections, pools[0].variance), fit.description
    facts = {name: text for name, text in about.facts.items() if name in _FACTS}
    facts["No. observations"] = f"{plain.sample.n:,}"
    about = replace(about, title="Lee bounds", index=plain.sample.index, notes=[_ASSUMED])
    about = replace(about, facts=facts, table_facts={})
    about = about.with_facts_of(sections) if len(effects) == 1 else about
    named, inference, scores = assembly.take(np.array(rows))
    # Where next to nothing is trimmed, noise can cross the bounds. They then meet halfway.
    crossed = np.maximum(inference.values[::2] - inference.values[1::2], 0)
    inference = replace(inference, values=inference.values + np.kron(crossed, [-0.5, 0.5]))
    bounds = AttritionBounds(named, inference, scores, about)
    bounds._effects = effects
    return bounds


def _with_response(plain: Specification, label: str, seen: str) -> Specification:
    """Give one outcome, and then whether it is seen, so that the dictionary suits both."""
    alone = plain.of_outcome(list(plain.outcomes.values()).index(label))
    outcomes = (*alone.formula.outcomes, Expression.column(f"seen({label})"))
    sample = alone.sample.assign({_SEEN: 1.0 * alone.sample.column(seen)})
    return replace(alone, formula=replace(alone.formula, outcomes=outcomes), sample=sample)


class _Rows(NamedTuple):
    """The rows of one group. Each pair is for arm H, and then for arm L."""

    y: np.ndarray
    seen: np.ndarray
    weights: np.ndarray  # the pair that makes each arm stand for the group, and is zero outside it

    def target(self, sign: int, centre: np.ndarray | float, kept: np.ndarray | float) -> np.ndarray:
        """Give S·(Y − q), where q keeps this share of H: its highest rows if the sign is 1."""
        gaps, mass = sign * (self.y - centre), self.weights[0] * self.seen
        order = np.flatnonzero(mass)[np.argsort(-gaps[mass != 0])]
        shares = np.maximum.accumulate(np.cumsum(mass[order])) / mass.sum()
        gaps = gaps - gaps[order[shares.searchsorted(kept - ROUNDING).clip(max=len(order) - 1)]]
        return sign * self.seen * np.where(self.weights[0] != 0, gaps.clip(0), gaps)

    def reach(self, ends: list[np.ndarray]) -> float:
        """Give the rough width of the interval that these two targets would yield."""
        weights = self.weights
        means = np.array(ends) @ weights.T / weights.sum(axis=1)
        spreads = np.linalg.norm(ends * weights.sum(axis=0) - means @ weights, axis=1)
        return float((ends[1] - ends[0]) @ (weights[0] - weights[1]) + 1.645 * spreads.sum())

    def narrowest(self, centre: np.ndarray | None, chances: np.ndarray) -> list[np.ndarray]:
        """Give the targets for the least and the most that H can exceed L by. The quantile is
        Lee's, or follows H's regression, or also each row's own share to trim."""
        trimmed, tried = self.trimmed, list[tuple[Any, Any]]([(0.0, 1 - self.trimmed)])
        if centre is not None:
            own = np.clip(1 - chances[1] / np.maximum(chances[0], ROUNDING), trimmed / 10, 0.95)
            tried += [(centre, 1 - trimmed), (centre, 1 - own)]
        return min(
            ([self.target(sign, *each) for sign in (-1, 1)] for each in tried), key=self.reach
        )

    @property
    def trimmed(self) -> float:
        high, low = self.weights @ self.seen
        return float(1 - low / high)


def _sections(pool: Pool, learners: Learners) -> Iterator[Section]:
    """Bound one contrast, given its pool for the chance of being seen."""
    (member,) = pool.members
    study, response, representer = member.study, member["regression"], member["representer"]
    functional, seen, y = representer.functional, response.outcome, study.sample.column(OUTCOME)
    moves = (piece.changes for piece in functional.form(study.pilot_rows))
    arms = np.array(
        [study.sample.column(n) == level for each in moves for n, level in each.items()]
    )
    weights = arms * [[1], [-1]] * study.weights * pool.representer(member)
    chances, centres = averaged(response.at_pieces(functional)), None
    if study.dictionary.static.width > 1:
        mean = Regression(OUTCOME, Given(rows=_SEEN))
        fits = cross_fit([replace(study, given=mean.given)], {mean: []}, learners, response.splits)
        centres = averaged(fits[mean].at_pieces(functional))
    targets, shares = np.zeros((3, len(y))), []
    for group in pool.group_labels:
        own = np.flatnonzero(pool.rows_of(group))
        high = int(np.argmax(weights[:, own] @ seen[own]))
        pair = [high, 1 - high]
        rows = _Rows(y[own], seen[own], weights[pair][:, own])
        for arm in (arm for arm in pair if (arms[arm, own] * seen[own]).sum() < MIN_ARM):
            raise DataError(
                f"{pool.label(group).text} has fewer than {MIN_ARM} outcomes in its "
                f"{['treated', 'reference'][arm]} arm, too few to bound. Merge or drop those rows."
            )
        centre = None if centres is None else centres[high, own]
        ends = rows.narrowest(centre, chances[pair][:, own])
        always = (2 * high - 1) * seen[own] * arms[1 - high, own]  # its effect is their share
        targets[:, own] = *(ends[::-1] if high else ends), always
        shares.append(f"{rows.trimmed:.1%} of the {['treated', 'reference'][high]} arm")
    regressions = {name: Regression(internal(name)) for name in (*_SIDES, "always seen")}
    graph = Nuisances(representer=representer.nuisance, **regressions)
    study = study.with_columns(dict(zip(map(internal, regressions), targets, strict=True)))
    fits = cross_fit([study], wanted_by([graph]), learners, response.splits)
    fitted = Fitted(member.estimand, study, {name: fits[each] for name, each in graph.items()})
    always, alpha = fitted.term("always seen"), representer.outcome_weights
    tilt = pool.estimand.localization.tilt
    for side in _SIDES:
        score = Score(fitted.term(side), always, representer=alpha, instrumented=True)
        contrast = ", ".join(filter(None, [pool.heading.contrast, side]))
        named = replace(pool, heading=pool.heading._replace(contrast=contrast))
        section = named.means(score if tilt is None else score.times(tilt))
        yield replace(section, facts={"Trimmed": shares[0]})
    study.release()
