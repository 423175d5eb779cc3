"""What an estimand settles before any fit: its nuisances, its rows, its options and checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import Rows, internal
from rieszreg.data.sample import Sample
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.functionals import checks
from rieszreg.functionals.labels import Heading
from rieszreg.functionals.localization import Localization
from rieszreg.functionals.strata import ArmEffects
from rieszreg.functionals.thin import why_too_few, within
from rieszreg.learners.nuisances import Functional, Nuisance, PerRow, Regression, Representer
from rieszreg.overlap.requirements import ArmsMeet, Requirement, Varies

OUTCOME = internal("outcome")


def outcome_column(position: int) -> str:
    """Name the column that holds one of the formula's outcomes. The first is OUTCOME."""
    return f"{OUTCOME} {position}" if position else OUTCOME


def nuisances_of(functional: Functional) -> dict[str, Nuisance]:
    """Name the two functions that debias the mean of one functional of the outcome."""
    return {"representer": Representer(functional), "regression": Regression(OUTCOME)}


@dataclass(frozen=True, eq=False)
class Subsample:
    """The rows on which an estimand is learned, where these are not all of them."""

    positions: np.ndarray
    outcome: Callable[[np.ndarray], np.ndarray]  # from the whole outcome to one for these rows
    pilot: np.ndarray | None = None  # those among them from which to draw the pilot, if not all


@dataclass(frozen=True, eq=False, kw_only=True)
class Definition:
    """It is the part of an `Estimand` that needs no fitted function."""

    nuisances: Mapping[str, Nuisance]
    headings: tuple[Heading, ...] = (Heading(),)
    subsample: Subsample | None = None
    training: np.ndarray | None = None  # among its rows, those that train the fits, if not all
    columns: Rows = field(default_factory=dict)  # derived columns, over its own rows
    excluded: tuple[str, ...] = ()  # columns that must stay out of the dictionary
    other_frames: tuple[tuple[float, Any], ...] = ()  # m adds sign × the mean of f over each
    cluster: str | None = None  # a column to cluster by, unless the user names a coarser one
    default_cluster: str | None = None  # one to cluster by, unless the user names any other
    varies_by_level: bool = False  # whether each arm is to have absorbed effects of its own
    call: str = ""  # the pipeline fills in this and the rest
    outcome: str = OUTCOME  # the column of its outcome
    prefix: str = ""  # the start of `call` that names the outcome, where there are several
    localization: Localization = field(default_factory=Localization)
    own_group: str = ""  # the group of by= to which its weight confines it, if any
    spans_arms: bool = False  # whether it averages over that group's rows in every arm
    arm_effects: ArmEffects | None = None
    unstratified: Functional | None = None  # its functional before those effects were taken out

    stands_alone: ClassVar = False  # whether it ignores the treatments of the formula's other calls
    is_local: ClassVar = False  # whether it is a limit at a point, and so has a bandwidth
    needs_controls: ClassVar = True  # if not, any term that reads an `excluded` column is dropped
    stays_in_range: ClassVar = False  # whether its moves can never leave the data
    own_axis: ClassVar = ""  # what it is a curve in, if that is no variable; at= picks the points
    without_overlap: ClassVar = (
        "Otherwise change the target: pass trim=0.05 to keep the rows where the arms meet, use "
        "overlap weights with ato(d), or use att(d) or atu(d) if one arm has counterparts "
        "throughout."
    )
    with_few_clusters: ClassVar = "Cluster at a finer level."
    without_fixed_effects: ClassVar = (
        "it depends on the level of the outcome, which they take out. Use a contrast or a slope, "
        "such as ate(d) or deriv(d), or list the factor among the controls, in C()."
    )

    @property
    def outcome_label(self) -> str:
        """It names the outcome where the formula has several, and is otherwise empty."""
        return self.prefix.removesuffix(": ")

    @property
    def is_average(self) -> bool:
        """It tells whether its rows are means of one score, not points of a curve or a limit."""
        return not (self.localization.along or self.is_local or self.own_axis)

    @property
    def functionals(self) -> list[Functional]:
        return [n.functional for n in self.nuisances.values() if isinstance(n, Representer)]

    @property
    def moves(self) -> list[str]:
        return list(dict.fromkeys(name for f in self.functionals for name in f.moves))

    @property
    def treatments(self) -> list[str]:
        """It gives the columns that the formula's other calls hold fixed."""
        return [] if self.stands_alone else self.moves

    @property
    def takes_fixed_effects(self) -> bool:
        """It tells whether m looks only at the fit's own rows, whose fixed effects are known."""
        traced = any(functional.traced for functional in self.functionals)
        return self.subsample is None and not self.other_frames and not traced

    @property
    def responses(self) -> list[str]:
        """It gives the columns whose regressions the dictionary is shaped to suit."""
        return [n.outcome for n in self.nuisances.values() if isinstance(n, Regression)]

    def for_outcome(self, sample: Sample) -> Self:
        """Turn to the column `self.outcome`, and keep the representers.

        An estimand is built once, for OUTCOME. A copy for each outcome is then asked this.
        """
        swap: dict[Nuisance, Nuisance] = {Regression(OUTCOME): Regression(self.outcome)}
        return replace(self, nuisances={k: swap.get(n, n) for k, n in self.nuisances.items()})

    def pooled(self) -> Self:
        """Give the estimand for a regression whose arms share their fixed effects."""
        if self.unstratified is None:
            return self
        nuisances = {**self.nuisances, "representer": Representer(self.unstratified)}
        return replace(self, nuisances=nuisances, arm_effects=None, unstratified=None)

    def unprefixed(self) -> Self:
        return replace(self, call=self.call.removeprefix(self.prefix), prefix="")

    # Options

    def accept(self, given: dict[str, Expression]) -> dict[str, Expression]:
        """Refuse a tilt=, by= or along= that has no meaning, and return those that apply."""
        for key, value in given.items():
            clash = set(value.variables) & set(self.excluded)
            if clash:
                raise FormulaError(
                    f"{key}={value.label} has no meaning for {self.call}, which cannot hold "
                    f"{min(clash)!r} fixed. Use a variable that is set before treatment."
                )
        return given

    def changes(self, variable: Expression) -> bool:
        """Tell whether localizing by a variable needs representers of its own."""
        return not set(self.moves).isdisjoint(variable.variables)

    def smoothed(self, bandwidth: float | None, smoothness: float | None) -> Self:
        """Give the estimand to report with another bandwidth, or under a bound on the curvature."""
        if bandwidth is None:
            return self
        return replace(self, localization=replace(self.localization, bandwidth=bandwidth))

    def weighted(self, extra: PerRow, column: str) -> Self:
        """Multiply each functional by a weight that reads one column."""
        nuisances = dict(self.nuisances)
        for name, nuisance in nuisances.items():
            if isinstance(nuisance, Representer):
                nuisances[name] = Representer(nuisance.functional.weighted(extra, column))
        return replace(self, nuisances=nuisances)

    # Checks

    def check_takes_fixed_effects(self, sample: Sample) -> None:
        """Refuse a formula's third part, unless the fixed effects cancel in θ."""
        cancel = (checks.ignores_a_constant(sample, functional) for functional in self.functionals)
        if not self.takes_fixed_effects or not all(cancel):
            raise FormulaError(f"{self.call} takes no fixed effects: {self.without_fixed_effects}")

    def check_beside(self, other: Definition) -> None:
        """Refuse to stand in one formula with another call."""

    def check(self, study: Study) -> None:
        """Refuse what would give a number that means nothing."""
        for functional in self.functionals:
            if not self.stays_in_range:
                checks.check_moves_within_range(study, functional, self.call)
            checks.check_functional(study, functional, self.call, self.headings[0].group)

    def needed_rows(self, study: Study) -> dict[str, np.ndarray]:
        """Give the sets of rows, such as the arms, of which each estimate needs enough."""
        return {arm: rows for f in self.functionals for arm, rows in study.compared_arms(f).items()}

    def too_few(self, study: Study) -> dict[str, str]:
        """Give the reason why a group gets no estimate, under its label, which may be empty."""
        by, arms = self.localization.by, self.needed_rows(study)
        why = partial(why_too_few, clusters=study.clusters, remedy=self.with_few_clusters)
        if by is not None:
            codes = study.own(by.codes)
            members = ((group, codes == code) for code, group in enumerate(by.labels))
            reasons = {group: why(within(arms, rows), group=group) for group, rows in members}
        elif self.own_group:
            counted = np.asarray(study.weight_of(self.functionals[0])) != 0
            own = within(arms if self.spans_arms else {}, counted)
            if not counted.any() and self.changes(self.localization.given["by"]):
                return {}  # no data could fill it, which `check` says
            reasons = {"": why(arms, group="") or why(own, group=self.own_group)}
        else:
            reasons = {"": why(arms, group="")}
        return {group: reason for group, reason in reasons.items() if reason}

    def is_left_out(self, study: Study) -> bool:
        return len(self.too_few(study)) == len(self.localization.group_labels)

    def requirements(self, study: Study) -> Iterator[Requirement]:
        """Yield what must hold in each reported population for the data to identify θ."""
        for functional in self.functionals:
            yield ArmsMeet.of(study, functional, self.without_overlap)
        for name in self.moves:
            if name not in study.arm_codes:
                yield Varies(name, name, "write")


def wanted_by(estimands: Iterable[Definition]) -> dict[Nuisance, list[Functional]]:
    """List each nuisance once. An estimand's functionals are applied to its regressions."""
    wanted: dict[Nuisance, list[Functional]] = {}
    for estimand in estimands:
        for nuisance in estimand.nuisances.values():
            applied = wanted.setdefault(nuisance, [])
            if isinstance(nuisance, Regression):
                applied += [f for f in estimand.functionals if f not in applied]
    return wanted
