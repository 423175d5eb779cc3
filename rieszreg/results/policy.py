"""A rule for whom to treat, and an out-of-fold estimate of what it gains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.estimand.labels import Label, Section
from rieszreg.estimand.means import mixing_of
from rieszreg.exceptions import RieszError, SizeError, listing, suggest
from rieszreg.inference.influence import Estimates
from rieszreg.inference.means import overall_mean
from rieszreg.inference.mixing import hats, indicators
from rieszreg.inference.notes import Note, VariableName, separated
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.trees import Tree, best_tree, reward_of
from rieszreg.report.interop import TableColumn
from rieszreg.report.summary import Summary
from rieszreg.results.assembly import assemble
from rieszreg.results.new_rows import Reader, on_every_row
from rieszreg.results.parameters import Parameters
from rieszreg.results.prediction import RowEffects, choose_one
from rieszreg.results.rules import Levels, Numbers, Variable, binned

MAX_DEPTH = 4
MAX_LEVELS = 64


def _actions(effects: list[RowEffects]) -> tuple[str, list[Any]]:
    """Name the treatment and its levels, with the reference first. A change that is no contrast
    of two levels has no name, and is made or not."""
    first, levels = effects[0], []
    for effect in effects:
        effect.check_is_an_effect("policy()")
        same = effect.estimand.call == first.estimand.call
        if not same or not np.array_equal(effect.pool.score.masses, first.pool.score.masses):
            raise choose_one(effects, "policy()")
        pieces = effect.functional.form(effect.study.pilot_rows)
        levels.append([value for piece in pieces for value in piece.changes.values()])
    are_contrasts = all(len(pair) == 2 and all(map(np.isscalar, pair)) for pair in levels)
    if are_contrasts and len(first.estimand.nuisances.moves) == 1:
        return first.estimand.nuisances.moves[0], [levels[0][1], *(pair[0] for pair in levels)]
    return "", [False, True]


def _costs(cost: Any, actions: list[Any]) -> list[float]:
    """Give the cost of each action but the first, over that of the first."""
    arms = [show(action) for action in actions[1:]]
    given = dict.fromkeys(arms, cost)
    if isinstance(cost, Mapping):
        given = {show(arm): value for arm, value in cost.items()}
    if set(given) != set(arms):
        raise RieszError(
            f"cost= names {listing(given)}, but needs a number for each of {listing(arms)}."
        )
    for value in given.values():
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise RieszError(
                f"cost= must be a finite number in the outcome's units, or a dict with one for "
                f"each arm, but holds {value if np.isscalar(value) else type(value).__name__!r}."
            )
    return [float(given[arm]) for arm in arms]


def _variables(effect: RowEffects, using: str | Sequence[str] | None) -> list[Variable]:
    """Take the columns behind the controls, as the data have them."""
    study = effect.study
    formula = effect.fit.specification.formula
    reader = effect.reader
    read = list(formula.variables_of(formula.controls.terms))
    read += [name for expression in reader.derived for name in expression.variables]
    adjusted = {name for factor in study.dictionary.factors for name in factor.variables}
    adjusted -= set(effect.estimand.nuisances.moves)
    controls = [name for name in dict.fromkeys(read) if name in adjusted]
    if isinstance(using, str):
        using = [using] if using in controls else [name.strip() for name in using.split("+")]
    variables: list[Variable] = []
    for name in controls if using is None else dict.fromkeys(np.ravel(using).tolist()):
        if name not in controls:
            raise RieszError(
                f"using= names {name!r}, which is not among the controls, so the scores are not "
                f"adjusted for it. {suggest(str(name), controls)}"
            )
        values, has_levels = study.pilot_rows[name], reader.has_levels(name)
        if has_levels or len(columns.levels(values)) <= 2:
            values = study.sample.column(name)  # the pilot may lack a rare level
        seen = columns.levels(values)
        if len(seen) > 2 and not has_levels:
            variables.append(Numbers(name, values))
        elif len(seen) <= MAX_LEVELS:
            variables.append(Levels(name, values))
        elif using is not None:
            raise SizeError(
                f"{name!r} has {len(seen):,} levels, and a rule may use a factor of at most "
                f"{MAX_LEVELS}. Merge levels, or leave it out of using=."
            )
    return variables


def _net_scores(effects: list[RowEffects], costs: list[float]) -> list[Score]:
    """Give each action's effect less its cost. That of the first is zero."""
    net = []
    for effect, cost in zip(effects, costs, strict=True):
        score = effect.pool.score
        net.append(replace(score, numerator=score.numerator - cost * score.masses))
    zeros = np.zeros_like(net[0].numerator)
    return [replace(net[0], numerator=zeros, representer=zeros[0]), *net]


class Policy(Parameters):
    """It holds a rule, and its gain for each row over giving all rows the same treatment.

    The summary gives the rule and then its gains.

    Attributes:
        rule: A frame with a line for each leaf: its condition, its action and its share of rows.
    """

    rule: pd.DataFrame
    _treatment: str
    _actions: list[Any]
    _variables: list[Variable]
    _reader: Reader
    _tree: Tree
    _assigned: np.ndarray

    def __init__(
        self, effects: list[RowEffects], cost: Any, depth: int, using: str | Sequence[str] | None
    ) -> None:
        if not isinstance(depth, Integral) or depth < 1:
            raise RieszError(f"depth={depth!r} must be a whole number from 1 to {MAX_DEPTH}.")
        if depth > MAX_DEPTH:
            raise SizeError(
                f"depth={depth} is past the limit of {MAX_DEPTH}. For a finer rule, treat the rows "
                "where predict() exceeds the cost."
            )
        first = effects[0]
        variance, split = first.pool.variance, first.split
        self._treatment, self._actions = _actions(effects)
        costs = _costs(cost, self._actions)
        scores = _net_scores(effects, costs)
        self._reader, self._variables = first.reader, _variables(first, using)
        codes = binned(first.study.sample, self._variables)
        rewards = np.array([variance.weighted(averaged(score.numerator)) for score in scores])
        ordered = np.array([each.ordered for each in self._variables], bool)
        self._tree = best_tree(codes, rewards, ordered, depth)
        self._assigned = self._tree.assign(codes)
        trees = [self._tree] * split.count  # a rule with no split has nothing to overfit
        if self._tree.children:
            trees = [
                best_tree(codes.compress(rows, 1), rewards.compress(rows, 1), ordered, depth)
                for rows in split.train[:, split.fold]
            ]
        by_fold = np.array([tree.assign(codes) for tree in trees])
        gains = self._gains(effects, scores, codes, by_fold)

        texts = [f"{self._treatment} = {show(action)}" for action in self._actions]
        names = [f"gain over {text} for everyone" for text in texts]
        if len(texts) == 2:
            names = ["gain over treating nobody", "gain over treating everyone"]
            levels = [f" ({text})" if self._treatment else "" for text in texts]
            texts = [f"do not treat{levels[0]}", f"treat{levels[1]}"]
        self.rule = self._leaves(codes, variance.weighted(scores[0].masses), texts)
        sections = [Section([Label(name)], gain) for name, gain in zip(names, gains, strict=True)]
        assembly = assemble(sections[::-1], variance)
        facts = {"Cost": ", ".join(map(show, costs)), "Greatest depth": str(depth)}
        about = first.described(f"Treatment rule for {first.estimand.call}", facts)
        notes = about.notes + self._notes(first, about.measured, assembly.notes)
        about = replace(about, table_facts=about.table_facts | facts, notes=notes)
        super().__init__(*assembly.take(np.arange(len(names))), about)

    def _notes(self, effect: RowEffects, outcome: str, on_errors: list[str]) -> list[str]:
        aim = Note.of(
            "The rule seeks a larger ",
            VariableName(outcome),
            ". Gains are net of cost and averaged over all rows, treated or not. Each row is "
            "valued under a rule learned without its fold.",
        )
        notes = [aim, *on_errors]
        fills = effect.study.sample.fills
        for name in (self._variables[j].name for j in self._used):
            if name in fills:
                filled = f" counts as {show(fills[name])}."
                notes.append(Note.of("A missing ", VariableName(name), filled))
        if not self._tree.children:
            notes.append("No split did clearly better than giving everyone the same.")
        return notes

    def _gains(
        self, effects: list[RowEffects], scores: list[Score], codes: np.ndarray, by_fold: np.ndarray
    ) -> list[Estimates]:
        """Estimate the rule's gain over giving every row one action, for each action in turn.

        `by_fold`, over (folds, rows), holds the actions of the rules learned without each fold. A
        row is valued under the rule that never saw it. The variance of those rules' disagreement
        with the final one is added twice: once since they gain more or less than it does, and once
        since each was learned on the others' rows, which makes the folds covary.
        """
        variance = effects[0].pool.variance
        n = len(self._assigned)
        held_out = by_fold[effects[0].split.fold, np.arange(n)]
        unmixed = {}
        # With fixed effects, let each action's effect vary with the rule's actions and variables.
        for action, effect in enumerate(effects, start=1):
            if mixing := mixing_of(effect.pool):
                splines = [hats(bins, np.arange(n), n) for bins in codes[self._used]]
                basis = np.vstack([indicators(held_out), *splines])
                unmixed[action] = mixing.unmixed(scores[action], basis)
        scores = [unmixed[a].score if a in unmixed else score for a, score in enumerate(scores)]
        rewards = np.array([score.numerator for score in scores])
        alphas = np.array([score.representer for score in scores])
        mean = partial(overall_mean, variance=variance, label="The rule's gain")

        def gain(actions: np.ndarray, others: np.ndarray) -> Estimates:
            terms = reward_of(rewards, actions) - reward_of(rewards, others)
            alpha = reward_of(alphas, actions) - reward_of(alphas, others)
            estimates = mean(replace(scores[0], numerator=terms, representer=alpha))
            for action, each in unmixed.items():
                missed = each.missed.numerator * (1.0 * (actions == action) - (others == action))
                estimates = each.with_noise(estimates, mean(replace(each.missed, numerator=missed)))
            return estimates

        gaps = (gain(self._assigned, each) for each in by_fold)
        noise = 2 * float(np.mean([variance.spread([gap]).covariance for gap in gaps]))
        gains = (gain(held_out, np.full(n, action)) for action in range(len(scores)))
        return [replace(each, extra_variance=noise) for each in gains]

    @property
    def _used(self) -> list[int]:
        return sorted({j for allowed, _ in self._tree.leaves({}) for j in allowed})

    def _leaves(self, codes: np.ndarray, masses: np.ndarray, actions: list[str]) -> pd.DataFrame:
        lines = []
        for allowed, action in self._tree.leaves({}):
            inside = np.ones(len(masses), bool)
            for j, bins in allowed.items():
                inside &= bins[codes[j]]
            if inside.any():
                conditions = [self._variables[j].condition(bins) for j, bins in allowed.items()]
                share = masses[inside].sum() / masses.sum()
                lines.append((" and ".join(conditions) or "everyone", actions[action], share))
        return pd.DataFrame(lines, columns=["if", "then", "share"])

    def predict(self, frame: Any = None) -> pd.Series:
        """Assign each row of a frame, or by default of the data, a level of the treatment.

        The frame needs only the variables that the rule prints. A row that lacks one gets none.

        Args:
            frame: New rows. By default, those of the fit.

        Returns:
            A Series of levels.

        Examples:
            >>> result.policy().predict(applicants)
        """
        actions = pd.Series(self._actions, name=self._treatment or "treat")
        if frame is None:
            return actions.take(self._assigned).set_axis(self._description.index)
        variables = [self._variables[j] for j in self._used]
        sample = self._reader.open(frame, [each.name for each in variables])
        codes = np.zeros((len(self._variables), sample.n), np.uint8)
        codes[self._used] = binned(sample, variables)
        return on_every_row(sample, actions.take(self._tree.assign(codes)))

    def _table_columns(self, alpha: float) -> list[TableColumn]:
        """State the rule, without which a reader could not tell what gains so much."""
        (column,) = super()._table_columns(alpha)
        leaves = [
            Note.of(VariableName(condition), ": ", VariableName(action), f", {share:.0%} of rows")
            for condition, action, share in self.rule.itertuples(index=False)
        ]
        rule = Note.of("The rule is, for ", separated(leaves, "; for "), ".")
        return [column._replace(cautions=[rule, *column.cautions])]

    def _complete(self, summary: Summary) -> None:
        gains = summary.panels[""]
        summary.panels.update({"": self.rule.set_index("if"), "Out of fold": gains})
        summary.decimals["share"] = 2
        if self._tree.children and (gains["lower"] <= 0).any():
            summary.notes.append(
                "The data do not show that this rule beats giving everyone the same."
            )
