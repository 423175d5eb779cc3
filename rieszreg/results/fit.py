"""A fit's pools and the estimates assembled from them, which every analysis reads."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Label, Section, Subtable
from rieszreg.estimand.protocols import HasTables, HasTests
from rieszreg.exceptions import RieszError
from rieszreg.inference.hypotheses import JointTest
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS
from rieszreg.results.assembly import Assembly, assemble
from rieszreg.results.description import describe, plan_of
from rieszreg.results.least_squares import LeastSquares
from rieszreg.results.parameters import Parameters
from rieszreg.specification.specification import Specification


class AssembledFit:
    """It holds every estimate of a fit, in whichever subtable. `main` is the table of `params`."""

    def __init__(self, specification: Specification, pools: list[Pool]) -> None:
        self.specification, self.pools = specification, pools
        self.by_pool = [list(pool.estimand.sections(pool)) for pool in pools]
        self.sections = [section for sections in self.by_pool for section in sections]
        sizes = [sum(len(section.labels) for section in own) for own in self.by_pool]
        self.rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])  # of each pool
        self.assembly = assemble(self.sections, pools[0].variance)
        variance = self.assembly.variance
        described = {member.estimand: member for pool in pools for member in pool.described}
        self.members = members = list(described.values())
        self.plan = plan_of(specification, members, variance)
        about = describe(specification, members, variance, self.plan)
        self.description = about.with_facts_of(self.sections)
        for member in members:
            for study in member.studies:
                study.release()
        self.main = self.table(self.assembly, None)
        # The positions, in `main`, of the points of curves.
        self.on_curve = np.flatnonzero([label.point is not None for label in self.main._labels])

    @cached_property
    def least_squares(self) -> LeastSquares:
        return LeastSquares(self.pools, self.by_pool, self.main.bse.to_dict())

    def table(self, assembly: Assembly, subtable: Subtable | None) -> Parameters:
        """Give one subtable of these estimates, or of others made from the same scores."""
        rows, about = assembly.subtable(subtable), self.description
        title, notes = (subtable.title, []) if subtable else (about.title, assembly.notes)
        about = replace(about, title=title, notes=about.notes + notes + assembly.scale_notes(rows))
        outcomes = dict.fromkeys(assembly.labels[i].outcome for i in rows)
        if any(outcomes):
            about = about.of_outcome(", ".join(outcomes))
        return Parameters(*assembly.take(rows), about)

    def _calls(self) -> list[tuple[Pool, np.ndarray]]:
        """Give one pool of each call, which speaks for the others, and the rows of them all."""
        pools, rows = {}, dict[object, list[int]]()
        for pool, own in zip(self.pools, self.rows, strict=True):
            call = pool.estimand.localization, pool.estimand.outcome.column
            pools[call] = pool
            rows.setdefault(call, []).extend(own)
        return [(pool, np.array(rows[call], int)) for call, pool in pools.items()]

    def further(self, subtable: Subtable) -> Parameters:
        """Make a table that the fit does not store."""
        sections = list[Section]()
        means = dict[Label, list[Label]]()
        for pool, _ in self._calls():
            if isinstance(pool.estimand, HasTables):
                own, their_means = pool.estimand.table(pool, subtable)
                sections += own
                means |= their_means
        if not sections:
            raise RieszError(
                f"These results have no {subtable.title.lower()}. They need did() with more than "
                f"two periods and no along=, and {MIN_ARM} treated rows in {MIN_ARM_CLUSTERS} "
                "clusters for a row."
            )
        table = self.table(assemble(sections, self.assembly.variance), subtable)
        labels = table._labels
        scores = table._scores
        about = table._description
        about.notes.extend(dict.fromkeys(note for section in sections for note in section.notes))
        if not means:
            return table
        shares = [[(label in over) / len(over) for label in labels] for over in means.values()]
        matrix = np.vstack([shares, np.eye(len(labels))])
        inference = table._inference.mapped(matrix)
        return Parameters([*means, *labels], inference, lambda: matrix @ scores(), about)

    def tests(self, kind: str | None = None) -> list[JointTest]:
        """Give the calls' tests of their own assumptions: all, or those of one kind."""
        found: list[JointTest] = []
        for pool, rows in self._calls():
            if isinstance(pool.estimand, HasTests):
                labels, inference, _ = self.assembly.take(rows)
                own = pool.estimand.tests(pool, labels, inference)
                found += [test for name, test in own.items() if kind in (None, name)]
        return found

    def of_outcome(self, position: int) -> tuple[Specification, list[Pool]]:
        """Give what a fit of one outcome alone would hold."""
        column = list(self.specification.outcomes)[position]
        renamed: dict[object, Any] = {}
        own = (pool for pool in self.pools if pool.estimand.outcome.column == column)
        return self.specification.of_outcome(position), [p.without_prefix(renamed) for p in own]
