"""The estimand of `did`, whose comparisons are one batch of problems."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.sample import Sample
from rieszreg.estimand import checks
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.design import Wording
from rieszreg.estimand.labels import (
    DRIFTS,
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
from rieszreg.estimand.thin import MERGE
from rieszreg.exceptions import DataError, listing
from rieszreg.functionals.staggered import sharing
from rieszreg.functionals.staggered.averages import Averages
from rieszreg.functionals.staggered.comparisons import Comparisons
from rieszreg.functionals.staggered.pools import CellPool, Effects, event_heading, grouped
from rieszreg.functionals.staggered.pretrends import pretrend_test
from rieszreg.functionals.staggered.timing import Cell, Timing
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference
from rieszreg.inference.notes import Advice, Note, VariableName, separated
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import Split, is_nested
from rieszreg.learners.selectors import Selector
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS, MOST_NAMED, ROWS_FOR_A_RULE
from rieszreg.overlap.requirements import ArmsMeet, Requirement
from rieszreg.overlap.support import Need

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
        "place of did(). If "
        "groups have no shocks of their own, cluster=False treats cross-sections' rows as "
        "independent."
    ),
    no_row_effects=(
        "{call} compares rows across periods, so it has no effect for each row. "
        'Use by=, or project("x1 + x2"), whose result predicts.'
    ),
)


def headings_of(cell: Cell, timing: Timing) -> list[Heading]:
    overall = [Heading()] if cell.event_time >= 0 else []
    return [*overall, event_heading(cell)] if len(timing.periods) > 2 else overall


@dataclass(frozen=True, eq=False, kw_only=True)
class Staggered(LinearFunctional):
    """The effects on the treated in each cohort and period.

    Its nuisances are those of one typical comparison, which settles the dictionary.
    """

    treatment: str
    timing: Timing
    cells: list[Cell]
    changing: list[str]  # the controls that vary within a unit
    caveats: list[str]  # the notes that a table keeps
    comparisons: Comparisons | None = None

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
        timing, headings = self.timing, set(self.headings)
        cells = [cell for cell in self.cells if headings.intersection(headings_of(cell, timing))]
        if len(variance.clusters) == 1 and is_nested(timing.period, variance.clusters[0]):
            raise DataError(
                f"{self.call} takes out each period's mean, so errors that add up whole periods, "
                "as those of HAC do, see no noise. Leave vcov= out and cluster by the "
                "treated groups, which allows any serial correlation."
            )
        counts = {cell: self._compared(cell, variance) for cell in cells}
        kept = [cell for cell in cells if counts[cell] >= MIN_ARM_CLUSTERS]
        if not any(cell.event_time >= 0 for cell in kept):
            found = max(count for cell, count in counts.items() if cell not in kept)
            raise DataError(
                f"Too few clusters in an arm: {self.call} compares the treated with {found}, and "
                f"needs {MIN_ARM_CLUSTERS}. {self.wording.with_few_clusters}"
            )
        typical = float(np.median([counts[cell] for cell in kept]))
        comparisons = self._comparisons(study, sample, learning, typical)
        caveats = list(self.caveats)
        if len(kept) < len(cells):
            skipped = [timing.label(cell) for cell in cells if counts[cell] < MIN_ARM_CLUSTERS]
            caveats.append(f"did has too few clusters to compare for {listing(skipped, 3)}.")
        if not variance.clusters:
            caveats.append("Rows count as independent, so errors omit any shock to a whole group.")
        noted = with_wording(
            self, note=Advice(f"{self.wording.note} {_columns_used(comparisons)}".strip())
        )
        return replace(noted, cells=kept, caveats=caveats, comparisons=comparisons)

    def pools(self, fitted: Fitted, sample: Sample, variance: Variance) -> Sequence[Pool]:
        assert self.comparisons is not None
        timing, local, headings = self.timing, self.localization, set(self.headings)
        remedy, scale = self.wording.with_few_clusters, self.design.scale
        check_outcome(scale, self.comparisons.y, self.call)
        # A curve's own points go on the scale, and its pool holds differences.
        scale = None if local.along else scale
        averages = Averages(self.comparisons, local, variance, self.uncompared, remedy, scale)
        effects = Effects(self, self.treatment, self.cells, averages, sample)
        wanted: dict[Heading, dict[Cell, float]] = {heading: {} for heading in self.headings}
        for cell in self.cells:
            for heading in headings.intersection(headings_of(cell, timing)):
                wanted[heading][cell] = 1.0
        pools = effects.pools({heading: cells for heading, cells in wanted.items() if cells})
        if local.at is not None and not local.along and len(pools) == 1:
            raise DataError(
                f"{self.call} has too few treated rows or clusters at those points. Change at=."
            )
        return pools

    def _compared(self, cell: Cell, variance: Variance) -> int:
        """Count the clusters in a cell's comparison, or without clusters its rows."""
        parts = self.timing.parts(cell)
        compared = [part.rows for part in parts[: len(parts) // 2]]
        counts = [count for rows in compared for count in variance.counts_among(rows)]
        return int(min(counts or map(len, compared)))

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

    def _comparisons(
        self, study: Study, sample: Sample, learning: Learning, compared: float
    ) -> Comparisons:
        """Settle the columns and the folds. Means need no folds, and so ignore the seed."""
        assert self.design.batch is not None
        timing, rows, width = self.timing, self.design.batch.rows, study.dictionary.static.width
        chosen, splits = np.arange(width), [Split.none(sample.n)] * learning.repeats
        by = self.localization.by
        if width > 1 and (by is None or _variables(study) != {by.name}):
            typical = sharing.narrowed(study, rows, timing)
            drawn, nuisances = learning.splits(typical), self.nuisances.values()
            chosen = sharing.chosen_columns(
                typical, nuisances, drawn[0], learning.learners, compared
            )
            owner = np.arange(sample.n) if timing.unit is None else timing.unit
            place = np.zeros(owner.max() + 1, int)
            place[owner[rows]] = np.arange(len(rows))
            splits = [Split(split.fold[place[owner]], split.train) for split in drawn]
        y = sample.column(self.outcome.column)
        return Comparisons(timing, study, y, chosen, splits, learning.learners)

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
        assert isinstance(pool, CellPool)
        if subtable == DRIFTS and len(self.timing.periods) > 2 and not self.localization.along:
            return [each.estimates for each in self._drifts(pool)], {}
        return pool.effects.table(subtable)

    def _drifts(self, pool: CellPool) -> list[CellPool]:
        """Give every event time as base="varying" does. Differences between the rows of
        base="universal" would mix in the cohorts' coming and going."""
        timing, averages = replace(self.timing, universal=False), pool.effects.averages
        own = replace(self, timing=timing)
        cells = [cell for cell in timing.cells() if timing.has_rows(timing.parts(cell))]
        cells = [cell for cell in cells if own._compared(cell, pool.variance) >= MIN_ARM_CLUSTERS]
        comparisons = replace(averages.comparisons, timing=timing)
        uncompared = replace(own, cells=cells).uncompared
        averages = replace(averages, comparisons=comparisons, uncompared=uncompared)
        effects = Effects(self, self.treatment, cells, averages, pool.sample)
        return effects.pools(grouped(cells, lambda c: event_heading(c)._replace(subtable=DRIFTS)))

    def tests(self, pool: Pool, labels: list[Label], inference: Inference) -> dict[str, JointTest]:
        assert isinstance(pool, CellPool)
        rows = np.flatnonzero([label.point is not None and label.point < 0 for label in labels])
        if not len(rows) or self.localization.along:
            return {}
        cells = [cell for cell in self.cells if cell.event_time < 0]
        hypothesis = f"the pre-trends of {self.call} are parallel"
        test = pretrend_test(pool.effects.averages, cells, inference.subset(rows), hypothesis)
        return {PRETRENDS: test}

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
        return Marks("Adoption", -1.0 if self.timing.universal else None)

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        return []

    def sections(self, pool: Pool) -> Iterator[Section]:
        if self.localization.along is None and isinstance(pool, CellPool):
            comparisons = pool.effects.averages.comparisons
            facts = {
                "Comparison": "not yet treated" if self.timing.not_yet else "never treated",
                "Method": _method(comparisons),
            }
            if comparisons.in_sample:
                facts |= {"Folds": "", "Repeats": ""}
            yield replace(pool.estimates, facts=facts if pool.heading == Heading() else {})
        else:
            yield from super().sections(pool)


def _method(comparisons: Comparisons) -> str:
    if comparisons.in_sample:
        return "means"
    riesz, regression, _ = comparisons.learners
    if not isinstance(regression, Selector):
        own = type(regression).__name__
    else:
        own = "ridge" if regression.is_dense else str(regression)
    return f"DML ({'; '.join(dict.fromkeys(['ridge' if riesz.is_dense else str(riesz), own]))})"


def _columns_used(comparisons: Comparisons) -> str:
    if comparisons.in_sample:
        return "With no controls, each comparison is a difference of means."
    used, width = len(comparisons.chosen) - 1, comparisons.study.dictionary.static.width - 1
    return f"Selection keeps {used} of the controls' {width} columns." if used < width else ""


def _variables(study: Study) -> set[str]:
    terms = study.dictionary.static.terms
    return {name for term in terms for factor in term.factors for name in factor.reads}
