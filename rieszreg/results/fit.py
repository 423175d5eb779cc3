"""A fit's pools and the estimates assembled from them, which every analysis reads."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Subtable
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
        self.assembly = assemble(self.sections, pools[0].variance)
        self.plan = plan_of(specification, pools)
        self.description = describe(specification, pools, self.plan).with_facts_of(self.sections)
        for member in (member for pool in pools for member in pool.described):
            for study in member.studies:
                study.release()
        self.main = self.table(self.assembly, None)

    def table(self, assembly: Assembly, subtable: Subtable | None, title: str = "") -> Parameters:
        """Give one subtable of these estimates, or of others made from the same scores."""
        rows, about = assembly.subtable(subtable), self.description
        labels = [assembly.labels[i] for i in rows]
        about = replace(about, title=subtable.title if subtable else title or about.title)
        if subtable is None:
            about = replace(about, notes=about.notes + assembly.notes)
        about = replace(about, notes=about.notes + assembly.scale_notes(rows))
        if any(label.outcome for label in labels):
            about = about.of_outcome(", ".join(dict.fromkeys(label.outcome for label in labels)))
        scores = partial(assembly.scores, rows)
        return Parameters(labels, assembly.inference.subset(rows), scores, about)

    @property
    def on_curve(self) -> np.ndarray:
        """These are the positions, in `main`, of the points of curves."""
        return np.flatnonzero([label.point is not None for label in self.main._labels])

    @cached_property
    def least_squares(self) -> LeastSquares:
        return LeastSquares(self.pools, self.by_pool, self.main.bse.to_dict())

    def of_outcome(self, position: int) -> tuple[Specification, list[Pool]]:
        """Give what a fit of one outcome alone would hold."""
        column = list(self.specification.outcomes)[position]
        renamed: dict[object, Any] = {}
        pools = [
            p.without_prefix(renamed) for p in self.pools if p.estimand.outcome.column == column
        ]
        return self.specification.of_outcome(position), pools
