"""Everything that a fit starts from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.estimand.attrition import for_everyone
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import OUTCOME, Outcome, outcome_column
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.options import localize
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import is_nested
from rieszreg.learners.selectors import Selector
from rieszreg.plan import Choice, Plan
from rieszreg.solvers.effects import FixedEffects
from rieszreg.specification.dependence import Dependence, FittedColumns
from rieszreg.specification.formula import BoundFormula
from rieszreg.specification.levels import level_of
from rieszreg.specification.options import Options

WEIGHT = columns.internal("weight")


@dataclass(frozen=True)
class Specification:
    """A specification holds a formula, its options and the rows that it uses."""

    formula: BoundFormula
    options: Options
    sample: Sample  # it holds the outcomes, any WEIGHT, and expressions that became columns
    weights: str | None
    clusters: tuple[str, ...]
    unclustered: bool  # whether the user turned default clustering off
    dropped: Mapping[str, int] = field(default_factory=dict)  # why rows were left out, and how many
    events: Mapping[str, str] = field(default_factory=dict)  # an outcome's label that counts as 1
    absorbed: tuple[str, ...] = ()  # the column of each fixed effect
    panel: str | None = None  # the absorbed column whose levels the folds keep whole
    candidates: tuple[str, ...] = ()  # to cluster by unasked; the first is in use
    dependence: Dependence | None = None  # from strata= or vcov=
    plan: Plan = field(default_factory=Plan)
    seen: Mapping[str, str] = field(default_factory=dict)  # `Outcome.seen`, under its label
    everyone: Callable[[], Specification] | None = None  # adds the rows that lack an outcome

    def choosing(self, *choices: Choice, **units: Any) -> Specification:
        """Record choices, and any `panel` or `candidates`. Nothing that is cached rests on them."""
        chosen = replace(self, plan=self.plan.with_choices(choices), **units)
        vars(chosen).update(vars(self) | vars(chosen))
        return chosen

    @cached_property
    def fixed_effects(self) -> dict[str, np.ndarray]:
        """It gives each fixed effect's codes."""
        self.sample.gather(self.absorbed)  # in one pass over the partitions
        return {name: level_of(self.sample, [name]) for name in self.absorbed}

    @cached_property
    def effects(self) -> FixedEffects | None:
        """It gives the absorbed factors under the sampling weights, if there are any."""
        codes = list(self.fixed_effects.values())
        return FixedEffects(codes, self.weight_values, self.absorbed) if codes else None

    def codes(self, name: str) -> np.ndarray:
        return self.fixed_effects[name] if name in self.absorbed else level_of(self.sample, [name])

    @property
    def outcomes(self) -> dict[str, str]:
        """It gives each outcome's label, under the name of the column that holds it."""
        return {outcome_column(i): e.label for i, e in enumerate(self.formula.outcomes)}

    @property
    def outcome_values(self) -> list[np.ndarray]:
        return list(self.sample.gather(self.outcomes).values())

    def of_outcome(self, position: int) -> Specification:
        """Keep one outcome, on the same rows."""
        formula = replace(self.formula, outcomes=(self.formula.outcomes[position],))
        sample = self.sample.assign({OUTCOME: self.sample.column(outcome_column(position))})
        return replace(self, formula=formula, sample=sample)

    @property
    def weight_values(self) -> np.ndarray | None:
        return None if self.weights is None else self.sample.column(WEIGHT)

    @cached_property
    def calls(self) -> list[list[Estimand]]:
        """It gives the estimands of each outcome and call, with the call's options applied."""
        calls, outcomes = self._built(), self.outcomes
        copies = []
        for column, label in outcomes.items():
            outcome = Outcome(column, label if len(outcomes) > 1 else "", self.seen.get(label, ""))
            for call in calls:
                named = [replace(e, call=outcome.prefix + e.call, outcome=outcome) for e in call]
                copies.append([for_everyone(e.for_outcome(self.sample)) for e in named])
        return copies

    @property
    def estimands(self) -> list[Estimand]:
        return [estimand for call in self.calls for estimand in call]

    @property
    def treatments(self) -> Rows:
        """It gives the columns that the estimands move or partial out, over all rows."""
        found: Rows = {}
        for e in self.estimands:
            names = [*e.nuisances.moves, *e.design.excluded]
            found |= self.sample.gather(name for name in names if name not in e.design.columns)
            found |= {name: e.design.columns[name] for name in names if name in e.design.columns}
        return found

    def _built(self) -> list[list[Estimand]]:
        formula = self.formula
        calls: list[list[Estimand]] = []
        rough = not isinstance(self.options.regression, Selector)
        controls = tuple(dict.fromkeys(formula.in_controls))
        named = frozenset(formula.variables_of([tuple(formula.controls.named)]))
        beside_dot = named if formula.controls.has_dot else None
        for call in formula.calls:
            inputs = Inputs(self.sample, formula.scope, self.weight_values, call.label, rough)
            inputs = replace(inputs, controls=controls, absorbs=bool(self.absorbed))
            inputs = replace(inputs, beside_dot=beside_dot, earlier=tuple(c[0] for c in calls))
            built = call.entry.build(inputs, *call.arguments, **call.keywords)
            for outcome in formula.outcomes:
                if set(outcome.variables) <= set(built[0].nuisances.moves):
                    raise FormulaError(
                        f"{call.label} changes the outcome {outcome.label}, which is no "
                        "argument of the regression. Change a treatment or a control."
                    )
            for name in (n for e in built for f in e.nuisances.functionals for n in f.columns):
                if name in self.sample.fills:
                    raise DataError(
                        f"{call.label} needs the values of {name!r}, which has gaps, so "
                        "missing='indicator' cannot keep those rows. Drop them first."
                    )
            calls.append(localize(built, call.options, inputs))
        return calls

    def variance(self, estimands: Sequence[Estimand]) -> Variance:
        """Say how the rows were drawn."""
        sample, dependence = self.sample, self.dependence or Dependence()
        designs = [estimand.design for estimand in estimands]
        units = list(
            dict.fromkeys(each.cluster for each in designs if each.cluster and each.is_panel)
        )
        defaults = [each.cluster for each in designs if each.cluster]
        unasked = units if self.unclustered else [*units, *defaults, *self.candidates]
        names = self.clusters or unasked[:1]
        clusters = tuple(map(self._cluster_codes, names))
        for unit, (name, cluster) in product(units, zip(names, clusters, strict=True)):
            if not is_nested(self._cluster_codes(unit), cluster):
                raise dependence.splits_a_unit(name, unit, estimands[0].call)
        named = tuple(sample.gather(names).items())
        variance = Variance(sample.n, self.weight_values, clusters, sample.index, named)
        has_others = any(each.other_frames for each in designs)
        model = FittedColumns(sample, self._factors, self._sides(), has_others)
        return dependence.variance(variance, model).absorbing(self.fixed_effects.values())

    def _sides(self) -> Iterator[Iterable[columns.Values]]:
        yield self.treatments.values()
        yield self.outcome_values

    def _factors(self, strata: str) -> Iterator[np.ndarray]:
        """Yield the codes of the fixed effects, and of controls that may mark the strata."""
        yield from self.fixed_effects.values()
        for text in dict.fromkeys(text for term in self.formula.controls.terms for text in term):
            for name in self.formula.variables_of([(text,)]):
                if name == strata or text.startswith(("C(", "factor(")):
                    yield pd.factorize(self.sample.column(name), use_na_sentinel=False)[0]

    def _cluster_codes(self, name: str) -> np.ndarray:
        codes = self.codes(name)
        if not codes.any():
            raise DataError(
                f"{name!r} puts every row in one cluster, which leaves no way to measure noise. "
                "Cluster at a finer level, or leave cluster= out."
            )
        return codes

    def keeping(self, positions: np.ndarray, reason: str) -> Specification:
        """Keep these rows, and record the others under `reason`."""
        sample = self.sample.subset(positions)
        if self.weights is not None:
            weights = sample.column(WEIGHT)
            sample = sample.assign({WEIGHT: weights / weights.mean()})
        dropped = {**self.dropped, reason: self.dropped.get(reason, 0) + self.sample.n - sample.n}
        return replace(self, sample=sample, dropped=dropped)
