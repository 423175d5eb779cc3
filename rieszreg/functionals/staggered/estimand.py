"""The estimand of `did`, whose comparisons are one batch of problems."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.sample import Sample
from rieszreg.estimand import checks
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Fitted, Pool, unprefixed
from rieszreg.estimand.design import Wording
from rieszreg.estimand.labels import (
    BY_COHORT,
    BY_EVENT_TIME,
    BY_PERIOD,
    DRIFTS,
    GROUP_TIME,
    PRETRENDS,
    Diagnosis,
    Heading,
    Label,
    Marks,
    Section,
    Subtable,
)
from rieszreg.estimand.protocols import FurtherTable, Tabulate
from rieszreg.estimand.queries import with_wording
from rieszreg.estimand.scales import check_outcome
from rieszreg.estimand.thin import MERGE, left_out_note
from rieszreg.exceptions import ClustersError, DataError, SizeError, listing, refusal
from rieszreg.functionals.staggered.averages import Averages, Shares
from rieszreg.functionals.staggered.comparisons import Comparisons, columns_and_splits
from rieszreg.functionals.staggered.panel import Uncached, event_heading
from rieszreg.functionals.staggered.timing import Cell, Timing
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import Inference
from rieszreg.inference.notes import Advice, Note, VariableName, separated
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import is_nested
from rieszreg.learners.selectors import Selector
from rieszreg.limits import MAX_FACTORED, MIN_ARM, MIN_ARM_CLUSTERS, MOST_NAMED, ROWS_FOR_A_RULE
from rieszreg.overlap.requirements import ArmsMeet, Requirement
from rieszreg.overlap.support import Need

_PLAIN_MEANS = {BY_PERIOD: "mean over periods", BY_EVENT_TIME: "mean over event times"}
ONE_DOSE_AT_A_TIME = (
    "If it is a dose, no untreated unit shares it: for the effect of a range of doses, fit the "
    "units in that range together with the untreated ones."
)
_IF_DECIDED = (
    "That variable tells the treated from their comparison, so leave it out of the controls and "
    f"of by=, along= and tilt=. {ONE_DOSE_AT_A_TIME}"
)

WORDING = Wording(
    without_overlap="Otherwise keep only the units that have counterparts in the other arm.",
    without_fixed_effects=(
        "its differences already take out those of units, groups and periods. Remove the third "
        "part, and list any factor whose levels have trends of their own among the controls."
    ),
    # Adoption is decided for whole clusters, so finer ones would only hide the noise.
    with_few_clusters=(
        "Fewer cannot tell an effect from their own shocks, and finer clusters would hide that. "
        "Add clusters, or for one or two treated ones use a synthetic control: write synth() in "
        "place of did(). If groups have no shocks of their own, cluster=False treats "
        "cross-sections' rows as independent."
    ),
    no_row_effects=(
        "{call} compares rows across periods, so it has no effect for each row. "
        'Use by=, or project("x1 + x2"), whose result predicts.'
    ),
)


def _grouped(cells: Iterable[Cell], heading: Callable[[Cell], Heading]) -> dict[Heading, Shares]:
    found: dict[Heading, dict[Cell, float]] = defaultdict(dict)
    for cell in cells:
        found[heading(cell)][cell] = 1.0
    return dict(found)


def by_event_time(cells: list[Cell]) -> dict[Heading, Shares]:
    in_order = sorted(cells, key=lambda cell: cell.event_time)
    return _grouped(in_order, lambda cell: event_heading(cell.event_time))


@dataclass(frozen=True, eq=False, kw_only=True)
class Staggered(LinearFunctional, Uncached):
    """The effects on the treated in each cohort and period.

    Its nuisances are those of one typical comparison, which settles the dictionary.
    """

    treatment: str
    timing: Timing
    cells: list[Cell]
    universal: bool  # whether periods before adoption have the same base as those after it
    changing: list[str]  # the controls that vary within a unit
    caveats: list[str]  # the notes that a table keeps
    comparisons: Comparisons | None = None  # `prepared` gives it this and the variance
    variance: Variance | None = None

    def check(self, study: Study) -> None:
        checks.check_functional(study, self.nuisances.functionals[0], self.call, "")

    def requirements(self, study: Study) -> Iterator[Requirement]:
        """Require counterparts for the treated as a whole, and for each cohort of some size."""
        timing, rows = self.timing, study.pilot_positions
        cohort, period, weights = timing.cohort[rows], timing.period[rows], study.weights[rows]
        overall = ArmsMeet.of(study, self.nuisances.functionals[0], self.wording.without_overlap)
        yield replace(overall, if_decided=_IF_DECIDED)
        for g in timing.cohorts if len(timing.periods) > 2 else ():
            own, compared = cohort == g, timing.compared(cohort, Cell(g - 1, g, g))
            if own.sum() < ROWS_FOR_A_RULE:
                continue
            whose = f" of those who adopt in {timing.name} {timing.shown[g]}"
            arms = {"the part of a comparison" + whose * timing.not_yet: compared}
            if timing.unit is None:
                arms["the untreated periods" + whose] = own & (period < g)
                own = own & (period >= g)
            needs = [Need(label, members, own) for label, members in arms.items()]
            remedy = f"These are the rows{whose}. {self.wording.without_overlap}"
            yield ArmsMeet(needs, own * weights, remedy, if_decided=_IF_DECIDED)

    def prepared(
        self, study: Study, sample: Sample, variance: Variance, learning: Learning
    ) -> Self:
        """Keep the cells that have clusters to compare, and settle how all are to be fitted."""
        timing, points = self.timing, {heading.point for heading in self.headings}
        cells = [cell for cell in self.cells if cell.event_time >= 0 or cell.event_time in points]
        if len(variance.clusters) == 1 and is_nested(timing.period, variance.clusters[0]):
            raise DataError(
                f"{self.call} takes out each period's mean, so errors that add up whole periods, "
                "as those of HAC do, see no noise. Leave vcov= out and cluster by the "
                "treated groups, which allows any serial correlation."
            )
        counts = {cell: timing.count_compared(cell, variance) for cell in cells}
        kept = [cell for cell in cells if counts[cell] >= MIN_ARM_CLUSTERS]
        if not any(cell.event_time >= 0 for cell in kept):
            found = max(count for cell, count in counts.items() if cell not in kept)
            raise ClustersError(
                f"Too few clusters in an arm: {self.call} compares the treated with {found}, and "
                f"needs {MIN_ARM_CLUSTERS}. {self.wording.with_few_clusters}"
            )
        typical = float(np.median([counts[cell] for cell in kept]))
        chosen, splits = columns_and_splits(self, timing, study, learning, typical)
        y = sample.column(self.outcome.column)
        check_outcome(self.design.scale, y, self.call)
        comparisons = Comparisons(timing, study, y, chosen, splits, learning.learners)
        caveats = list(self.caveats)
        if len(kept) < len(cells):
            skipped = [timing.label(cell) for cell in cells if counts[cell] < MIN_ARM_CLUSTERS]
            caveats.append(f"did has too few clusters to compare for {listing(skipped, 3)}.")
        if not variance.clusters:
            caveats.append("Rows count as independent, so errors omit any shock to a whole group.")
        note = self.wording.note
        used, width = len(chosen) - 1, study.dictionary.static.width - 1
        if comparisons.in_sample:
            note += " With no controls, each comparison is a difference of means."
        elif used < width:
            note += f" Selection keeps {used} of the controls' {width} columns."
        ready = replace(self, cells=kept, comparisons=comparisons, variance=variance)
        return with_wording(replace(ready, caveats=caveats), note=Advice(note))

    @cached_property
    def averages(self) -> Averages:
        assert self.comparisons is not None and self.variance is not None
        local, remedy = self.localization, self.wording.with_few_clusters
        # A curve's own points go on the scale, and its pool holds differences.
        scale = None if local.along else self.design.scale
        return Averages(self.comparisons, local, self.variance, self.uncompared, remedy, scale)

    def _pools(self, wanted: Mapping[Heading, Shares], sample: Sample) -> list[CellPool]:
        pools, shares = {}, {}
        for heading, own in wanted.items():
            pool = CellPool(heading, Members(self, list(own)), sample, self.averages.variance)
            name = pool.label().text
            pools[name], shares[name] = pool, own
        found = self.averages.of(shares)
        return [replace(pools[name], estimates=own, thin=thin) for name, own, thin in found]

    def pools(self, fitted: Fitted, sample: Sample, variance: Variance) -> Sequence[Pool]:
        """Give the overall effect, which must have an estimate, and the event study."""
        every, local = by_event_time(self.cells), self.localization
        every[Heading()] = {cell: 1.0 for cell in self.cells if cell.event_time >= 0}
        overall, *others = self._pools({h: every[h] for h in self.headings if h in every}, sample)
        if overall.estimates is None:
            raise refusal(next(iter(overall.thin.values())))
        if local.at is not None and not local.along and not any(p.estimates for p in others):
            raise ClustersError(
                f"{self.call} has too few treated rows or clusters at those points. Change at=."
            )
        return [overall, *others]

    @cached_property
    def _members(self) -> dict[Cell, Fitted]:
        return {}

    def members(self, cells: Sequence[Cell]) -> list[Fitted]:
        comparisons = self.averages.comparisons
        for fit in comparisons.fit(set(cells) - set(self._members)):
            title = f"{self.treatment} ({self.timing.label(fit.cell)})"
            self._members[fit.cell] = comparisons.member(fit, with_wording(self, title=title))
        return [self._members[cell] for cell in cells]

    def too_few(self, study: Study) -> dict[str, str]:
        return self.uncompared

    @cached_property
    def uncompared(self) -> dict[str, str]:
        """It gives the groups whose treated rows lack a comparison in some cell."""
        by, reasons = self.localization.by, dict[str, str]()
        if by is None:
            return reasons
        for cell in self.cells:
            parts, count = self.timing.parts(cell), len(by.labels)
            *sizes, treated = (np.bincount(by.codes[p.rows], minlength=count) for p in parts)
            for part, size in zip(parts, sizes, strict=False):
                least = 1 if part.arm.startswith("treated") else MIN_ARM
                for code in np.flatnonzero((treated > 0) & (size < least)):
                    reasons.setdefault(
                        by.labels[code],
                        f"Too few rows in an arm: for {self.timing.label(cell)}, {part.arm!r} has "
                        f"{size[code]} in the group {by.labels[code]}, and needs {least}. {MERGE}",
                    )
        return reasons

    def notes(self, fitted: Fitted) -> Iterator[str]:
        yield from self.caveats
        if self.changing:
            yield Note.of(
                "Controls that change over time (",
                separated(map(VariableName, self.changing[:MOST_NAMED]), ", "),
                ", ..." * (len(self.changing) > MOST_NAMED),
                ") are read only at each comparison's base period, so their later changes are "
                "not held fixed.",
                Advice(" To hold them fixed, use att(d) with the units and periods absorbed."),
            )

    def table(self, pool: Pool, subtable: Subtable) -> FurtherTable:
        timing, source = self.timing, self
        if len(timing.periods) == 2 or self.localization.given.get("along"):
            return [], {}
        if subtable == DRIFTS:
            # Differences between the rows of a universal base would mix in the cohorts' coming
            # and going, so each period is set against the one before it.
            cells = [cell for cell in timing.cells(universal=False) if timing.has_rows(cell)]
            counts = {cell: timing.count_compared(cell, pool.variance) for cell in cells}
            source = replace(self, cells=[c for c in cells if counts[c] >= MIN_ARM_CLUSTERS])
        wanted = {h._replace(subtable=subtable): own for h, own in source._rows(subtable).items()}
        pools = source._pools(wanted, pool.sample)
        thin = {own.label(g).text: why for own in pools for g, why in own.thin.items()}
        notes = [left_out_note(thin)] if thin and subtable != DRIFTS else []
        sections = [replace(own.section, notes=notes) for own in pools if own.estimates]
        means: dict[Label, list[Label]] = defaultdict(list)
        if subtable in _PLAIN_MEANS:
            mean = replace(pool, heading=Heading(_PLAIN_MEANS[subtable], subtable=subtable))
            for label in (label for section in sections for label in section.labels):
                means[mean.label(label.group)].append(label)
        return sections, means

    def _rows(self, subtable: Subtable) -> dict[Heading, Shares]:
        """Give the cells that each row of a further table averages."""
        timing, after = self.timing, [cell for cell in self.cells if cell.event_time >= 0]
        if subtable == GROUP_TIME:
            if len(self.cells) > MAX_FACTORED:
                raise SizeError(
                    f"{len(self.cells):,} group-time effects are more than the "
                    f"{MAX_FACTORED:,} that can be listed. Use by_cohort or by_period."
                )
            return _grouped(self.cells, lambda cell: Heading(timing.label(cell)))
        if subtable == BY_COHORT:
            counts = Counter(cell.cohort for cell in after)
            mean: Shares = {cell: 1 / counts[cell.cohort] for cell in after}
            cohorts = _grouped(after, lambda cell: Heading(f"cohort {timing.shown[cell.cohort]}"))
            return {Heading("mean over cohorts"): mean} | cohorts
        if subtable == BY_PERIOD:
            after.sort(key=lambda cell: cell.period)
            return _grouped(after, lambda c: Heading(f"{timing.name} {timing.shown[c.period]}"))
        if subtable == BY_EVENT_TIME:
            return by_event_time(after)
        return by_event_time(self.cells) if subtable == DRIFTS else {}

    def tests(self, pool: Pool, labels: list[Label], inference: Inference) -> dict[str, JointTest]:
        rows = np.flatnonzero([label.point is not None and label.point < 0 for label in labels])
        if not len(rows) or self.localization.along:
            return {}
        cells = [cell for cell in self.cells if cell.event_time < 0]
        hypothesis = f"the pre-trends of {self.call} are parallel"
        return {PRETRENDS: self.averages.pretrend_test(cells, inference.subset(rows), hypothesis)}

    def reference(self, pool: Pool) -> Score:
        """Give the treated's mean outcome, less the effect."""
        assert isinstance(pool, CellPool) and self.comparisons is not None
        levels, effect, tilt = np.zeros(pool.variance.n), pool.score, self.localization.tilt
        for cell in pool.members.cells:
            treated = self.timing.parts(cell)[-1]
            levels[treated.rows] += treated.level(self.comparisons.y)
        levels *= 1.0 if tilt is None else tilt
        return Score(levels - effect.numerator, effect.denominator)

    def figure(self, pool: Pool) -> Marks:
        return Marks("Adoption", -1.0 if self.universal else None)

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        return []

    def sections(self, pool: Pool) -> Iterator[Section]:
        if self.localization.along is None and isinstance(pool, CellPool):
            yield replace(pool.section, facts=self._facts() if pool.heading == Heading() else {})
        else:
            yield from super().sections(pool)

    def _facts(self) -> dict[str, str]:
        facts = {"Comparison": "not yet treated" if self.timing.not_yet else "never treated"}
        if self.averages.comparisons.in_sample:
            return facts | {"Method": "means", "Folds": "", "Repeats": ""}
        riesz, regression, _ = self.averages.comparisons.learners
        names = dict.fromkeys(map(_name_of, (riesz, regression)))
        return facts | {"Method": f"DML ({'; '.join(names)})"}


def _name_of(learner: object) -> str:
    if isinstance(learner, Selector):
        return "ridge" if learner.is_dense else str(learner)
    return type(learner).__name__


@dataclass(frozen=True)
class Members(Sequence[Fitted]):
    """A pool's cells, which are fitted again when something needs their rows."""

    estimand: Staggered
    cells: list[Cell]

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return Members(self.estimand, self.cells[position])
        return self.estimand.members([self.cells[position]])[0]

    def __iter__(self) -> Iterator[Fitted]:
        return iter(self.estimand.members(self.cells))


@dataclass(frozen=True)
class CellPool(Pool):
    """A pool whose means are known without its members."""

    members: Members
    estimates: Estimates | None = None  # those of the groups that are not thin, if any

    @property
    def estimand(self) -> Staggered:
        return self.members.estimand

    @property
    def section(self) -> Section:
        assert self.estimates is not None
        labels = [self.label(group) for group in self.group_labels]
        return Section(labels, self.estimates, scale=self.estimand.averages.scale)

    @property
    def described(self) -> Sequence[Fitted]:
        """One stand-in holds what all cells share, so that a summary fits none of them."""
        shared, nuisance = self.estimand.averages.comparisons, self.estimand.nuisances["regression"]
        fit = CrossFit(shared.study, nuisance, shared.splits, [], np.empty(0))
        return [Fitted(self.estimand, shared.study, {"regression": fit})]

    @cached_property
    def arms(self) -> list[np.ndarray]:
        treated = np.zeros(self.variance.n, bool)
        for each in self.members:
            treated |= each.study.spread(np.asarray(each["representer"].direct) > 0, len(treated))
        return [*super().arms, treated]

    def without_prefix(self, done: dict[object, Any]) -> Pool:
        plain = done.setdefault(self.estimand, unprefixed(self.estimand))
        return replace(self, members=Members(plain, self.members.cells))
