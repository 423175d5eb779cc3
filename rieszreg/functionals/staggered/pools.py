"""How `did` is reported: the overall effect and the event study at once, and the rest if asked."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rieszreg.crossfit.fits import CrossFit
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool, unprefixed
from rieszreg.estimand.labels import (
    BY_COHORT,
    BY_EVENT_TIME,
    BY_PERIOD,
    GROUP_TIME,
    Heading,
    Label,
    Section,
    Subtable,
)
from rieszreg.estimand.protocols import FurtherTable
from rieszreg.estimand.queries import with_wording
from rieszreg.estimand.thin import left_out_note
from rieszreg.exceptions import DataError, SizeError
from rieszreg.functionals.staggered.averages import Averages, Shares
from rieszreg.functionals.staggered.members import member
from rieszreg.functionals.staggered.timing import Cell

MAX_LISTED_CELLS = 2_000


def event_heading(cell: Cell) -> Heading:
    since = cell.event_time
    return Heading(f"event time {since}", point=float(since), axis="periods since adoption")


def grouped(cells: Iterable[Cell], heading: Callable[[Cell], Heading]) -> dict[Heading, Shares]:
    found: dict[Heading, dict[Cell, float]] = defaultdict(dict)
    for cell in cells:
        found[heading(cell)][cell] = 1.0
    return dict(found)


@dataclass(eq=False)
class Effects:
    """All cells of one call, from which its pools and its further tables are made."""

    estimand: Estimand
    name: str  # of the treatment
    cells: list[Cell]
    averages: Averages
    sample: Sample
    _members: dict[Cell, Fitted] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_members": {}}

    def members(self, cells: Sequence[Cell]) -> list[Fitted]:
        comparisons = self.averages.comparisons
        for fit in comparisons.fit(set(cells) - set(self._members)):
            title = f"{self.name} ({comparisons.timing.label(fit.cell)})"
            self._members[fit.cell] = member(
                comparisons, fit, with_wording(self.estimand, title=title)
            )
        return [self._members[cell] for cell in cells]

    def pools(self, wanted: Mapping[Heading, Shares]) -> list[CellPool]:
        """Give a pool for each heading that has an estimate. The overall effect must have one."""
        variance, groups = self.averages.variance, self.estimand.localization.group_labels
        pools = {}
        for heading, shares in wanted.items():
            pool = CellPool(heading, Members(self, list(shares)), self.sample, variance, self)
            pools[pool.label().text] = pool
        shares_by_name = {name: wanted[pool.heading] for name, pool in pools.items()}
        found = self.averages.of(shares_by_name)
        overall = found.get(self.estimand.call)
        if overall is not None and overall.estimates is None:
            raise DataError(next(iter(overall.thin.values())))
        estimated, reasons = [], dict[str, str]()
        for name, (codes, estimates, thin) in found.items():
            reasons |= {pools[name].label(groups[code]).text: why for code, why in thin.items()}
            if estimates is not None:
                labels = [pools[name].label(groups[code]) for code in codes]
                section = Section(labels, estimates, scale=self.averages.scale)
                estimated.append(replace(pools[name], section=section, reported=codes))
        return [replace(first, left_out=reasons) for first in estimated[:1]] + estimated[1:]

    def table(self, subtable: Subtable) -> FurtherTable:
        """Give a further table's sections, and the rows that each of its plain means is over."""
        timing, local = self.averages.comparisons.timing, self.estimand.localization
        if len(timing.periods) == 2 or local.given.get("along"):
            return [], {}
        after = [cell for cell in self.cells if cell.event_time >= 0]
        if subtable == GROUP_TIME:
            if len(self.cells) > MAX_LISTED_CELLS:
                raise SizeError(
                    f"{len(self.cells):,} group-time effects are more than the "
                    f"{MAX_LISTED_CELLS:,} that can be listed. Use by_cohort or by_period."
                )
            wanted = grouped(self.cells, lambda cell: Heading(timing.label(cell)))
        elif subtable == BY_COHORT:
            counts = Counter(cell.cohort for cell in after)
            wanted = {Heading("mean over cohorts"): {c: 1 / counts[c.cohort] for c in after}}
            wanted |= grouped(after, lambda c: Heading(f"cohort {timing.shown[c.cohort]}"))
        elif subtable == BY_PERIOD:
            after.sort(key=lambda cell: cell.period)
            names = [f"{timing.name} {period}" for period in timing.shown]
            wanted = grouped(after, lambda cell: Heading(names[cell.period]))
        elif subtable == BY_EVENT_TIME:
            wanted = grouped(sorted(after, key=lambda cell: cell.event_time), event_heading)
        else:
            return [], {}
        pools = self.pools({h._replace(subtable=subtable): shares for h, shares in wanted.items()})
        means: dict[Label, list[Label]] = defaultdict(list)
        over = {BY_PERIOD: "mean over periods", BY_EVENT_TIME: "mean over event times"}.get(
            subtable
        )
        for pool in pools if over else ():
            mean = replace(pool, heading=Heading(str(over), subtable=subtable))
            for label in pool.estimates.labels:
                means[mean.label(label.group)].append(label)
        notes = [left_out_note(pool.left_out) for pool in pools if pool.left_out]
        return [replace(pool.estimates, notes=notes) for pool in pools], means


@dataclass(frozen=True)
class Members(Sequence[Fitted]):
    """A pool's cells, which are fitted again when something needs their rows."""

    effects: Effects
    cells: list[Cell]

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.effects.members(self.cells[position])
        return self.effects.members([self.cells[position]])[0]

    def __iter__(self) -> Iterator[Fitted]:
        return iter(self.effects.members(self.cells))


@dataclass(frozen=True)
class CellPool(Pool):
    """A pool whose means are known without its members."""

    members: Members
    effects: Effects
    section: Section | None = None
    reported: np.ndarray | None = None

    @property
    def estimand(self) -> Estimand:
        return self.effects.estimand

    @property
    def groups(self) -> np.ndarray:
        assert self.reported is not None
        return self.reported

    @property
    def estimates(self) -> Section:
        assert self.section is not None
        return self.section

    @property
    def described(self) -> Sequence[Fitted]:
        """One stand-in holds what all cells share, so that a summary fits none of them."""
        shared, nuisance = self.effects.averages.comparisons, self.estimand.nuisances["regression"]
        fit = CrossFit(shared.study, nuisance, shared.splits, [], np.empty(0))
        return [Fitted(self.estimand, shared.study, {"regression": fit})]

    @cached_property
    def arms(self) -> list[np.ndarray]:
        treated = np.zeros(self.variance.n, bool)
        for each in self.members:
            treated |= each.study.spread(np.asarray(each["representer"].direct) > 0, len(treated))
        return [*super().arms, treated]

    def without_prefix(self, done: dict[object, Any]) -> Pool:
        plain = replace(self.effects, estimand=unprefixed(self.estimand), _members={})
        effects = done.setdefault(self.effects, plain)
        pool = replace(self, members=Members(effects, self.members.cells), effects=effects)
        labels = [pool.label(label.group) for label in self.estimates.labels]
        return replace(pool, section=replace(self.estimates, labels=labels))
