"""Synthetic control, for as few as one treated unit. `synthetic/` holds the parts.

It weights donors and periods and corrects what is left by regression, like the triply robust
estimator of Athey, Imbens, Qu and Viviano. Each donor in turn is a placebo, whose error both tunes
the fit and measures its noise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import comb
from typing import Any, Self

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import show
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import OUTCOME, Batch, Design, Wording
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import (
    BY_COHORT,
    BY_EVENT_TIME,
    BY_PERIOD,
    Diagnosis,
    Heading,
    Paths,
    Section,
    Subtable,
)
from rieszreg.estimand.protocols import FurtherTable, Tabulate
from rieszreg.estimand.registry import builtin
from rieszreg.exceptions import DataError, FormulaError, RieszError, SizeError
from rieszreg.functionals.staggered.panel import Panel, event_heading, fill, read_panel
from rieszreg.functionals.synthetic.effects import MOST_PLACEBOS, Gaps
from rieszreg.functionals.synthetic.grid import PanelGrid, net_paths, read_grid
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Nuisances, Regression
from rieszreg.learners.selectors import Selector
from rieszreg.limits import MAX_DENSE_COLUMNS, MAX_VALUES
from rieszreg.plan import Choice

_NO_ROWS = "{call} compares whole paths, so it has no effect for each row. See diagnostics().fit."
_WORDING = Wording(
    without_fixed_effects=(
        "its weights already take out those of units and periods. Remove the third part."
    ),
    no_curve="{call} has a row for each period, and no curve in {variable}. Remove along=.",
    no_row_effects=_NO_ROWS,
    no_bounds=(
        "{call} is identified by the paths before adoption, and not by its controls. Use "
        "diagnostics(), and backdate the adoption to test it."
    ),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Synthetic(Estimand):
    """The mean effect on the treated cells, and then that in each period."""

    grid: PanelGrid
    fit: Gaps | None = None
    repeats: int = 1  # those of the formula's other calls

    @property
    def gaps(self) -> Gaps:
        assert self.fit is not None
        return self.fit

    def check(self, study: Study) -> None:
        for option in [*self.localization.given, *["at"] * (self.localization.at is not None)]:
            raise FormulaError(
                f"{self.call} takes no {option}=. For the effect on some treated units, fit them "
                "with the donors alone. diagnostics().fit has each one's effect."
            )
        width = study.dictionary.static.width
        if width > MAX_DENSE_COLUMNS or width * self.grid.observed.size > MAX_VALUES / 5:
            raise SizeError(
                f"The controls of {self.call} make {width:,} columns, too many for "
                f"{self.grid.observed.size:,} cells. Use fewer, or pass dictionary='as_written'."
            )

    def prepared(
        self, study: Study, sample: Sample, variance: Variance, learning: Learning
    ) -> Self:
        grid, owner = self.grid, self.design.cluster
        learners = learning.learners.riesz, learning.learners.regression
        if not all(isinstance(each, Selector) and each.is_dense for each in learners):
            raise RieszError(f"{self.call} learns its own weights. Remove riesz= and regression=.")
        units = len(pd.unique(sample.column(str(owner))))
        if (variance.words.name, variance.cluster_counts) != ("clustered", [units]):
            raise DataError(
                f"{self.call} takes each {owner} as a placebo, and so needs no cluster=, strata= "
                "or vcov=. If whole clusters are treated, name them with group= in place of unit=."
            )
        outcome = grid.means(sample.column(self.outcome.column)[None])[0]
        written, added = _controls(study, grid)
        paths, covariance = net_paths(grid, outcome, written, added)
        rng = np.random.default_rng(learning.learners.seed)
        placebos = np.sort(rng.permutation(grid.donors)[:MOST_PLACEBOS])
        fit = Gaps(grid, outcome, paths, covariance, written, placebos)
        penalties = ", ".join(dict.fromkeys(f"{cohort.penalty:.2g}" for cohort in fit.cohorts))
        reason = "It best predicts each donor's last periods from the other donors."
        study.choices += (
            Choice("Repeats", "1", "Each donor is left out in turn, so no split is drawn.", ""),
            Choice(f"{self.outcome.prefix}Ridge penalty", penalties, reason, "", False),
        )
        return replace(self, fit=fit, repeats=learning.repeats)

    def pools(self, fitted: Fitted, sample: Sample, variance: Variance) -> Sequence[Pool]:
        grid, study = self.grid, fitted.study
        synthetic = np.full(grid.observed.shape, np.nan)
        synthetic[grid.donors :] = self.gaps.outcome[grid.donors :] - self.gaps.gaps
        values, (rows, cells) = np.full((1, sample.n), np.nan), grid.shares.nonzero()
        values[0, rows] = synthetic.ravel()[cells]
        study, nuisance = replace(study, sample=sample), self.nuisances["regression"]
        fits = {"regression": CrossFit(study, nuisance, [Split.none(sample.n)], [], values)}
        return [GapPool(Heading(), [replace(fitted, fits=fits)], sample, variance)]

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        raise RieszError(_NO_ROWS.replace("{call}", self.call))

    def _section(self, pool: Pool, keys: np.ndarray, heading: Callable[[int], Heading]) -> Section:
        """Give the mean effect, and then one for the treated cells that have each key."""
        keys = np.broadcast_to(keys, self.grid.since.shape)
        found, subtable = np.unique(keys[self.grid.treated]), pool.heading.subtable
        headings = [pool.heading, *(heading(key)._replace(subtable=subtable) for key in found)]
        labels = [replace(pool, heading=each).label() for each in headings]
        return Section(labels, self.gaps.means(found.searchsorted(keys), self.repeats))

    def _by_period(self, pool: Pool) -> Section:
        periods, time = self.grid.periods, self.design.own_axis
        positions = np.arange(len(periods))
        points = columns.numbers(periods) if periods.dtype.kind in "iufM" else positions

        def heading(t: int) -> Heading:
            return Heading(f"{time} {show(periods[t])}", point=float(points[t]), axis=time)

        section = self._section(pool, positions, heading)
        dated = [label._replace(dated=periods.dtype.kind == "M") for label in section.labels]
        return replace(section, labels=dated)

    def sections(self, pool: Pool) -> Iterator[Section]:
        grid, treated = self.grid, len(self.grid.start)
        least = 1 / comb(len(self.gaps.placebos) + treated, treated)
        facts = {
            "Method": "synthetic control",
            **dict.fromkeys(["Folds", "Repeats", "Clusters"], ""),
            "Covariance": "from placebos",
            "Treated units": f"{treated:,}",
            "Donors": f"{grid.donors:,}",
            "Least p-value": f"{least:.3f}" if least >= 0.001 else "< 0.001",
        }
        if treated == 1:
            facts["Placebo p-value"] = f"{self.gaps.placebo_pvalues[0]:.3f}"
        yield replace(self._by_period(pool), facts=facts)

    def table(self, pool: Pool, subtable: Subtable) -> FurtherTable:
        grid, pool = self.grid, replace(pool, heading=Heading(subtable=subtable))
        if subtable == BY_PERIOD:
            return [self._by_period(pool)], {}
        if subtable == BY_EVENT_TIME:
            return [self._section(pool, grid.since, event_heading)], {}
        if subtable == BY_COHORT:
            cohorts = (grid.since >= 0).argmax(axis=1)[:, None]
            shown = grid.periods.map(show)
            return [self._section(pool, cohorts, lambda t: Heading(f"cohort {shown[t]}"))], {}
        return [], {}

    def figure(self, pool: Pool) -> Paths:
        return self.gaps.figure()

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        return self.gaps.diagnoses()


class GapPool(Pool):
    def representer(self, member: Fitted) -> np.ndarray:
        """Give the weight of each row's outcome, net of its controls, in the mean effect."""
        assert isinstance(member.estimand, Synthetic)
        gaps, weights = member.estimand.gaps, member.study.weights
        return gaps.grid.shares @ gaps.cell_weights.ravel() * weights.sum() / weights


def _controls(study: Study, grid: PanelGrid) -> tuple[np.ndarray, np.ndarray]:
    """Give the formula's columns and the dictionary's others, over (columns, units, periods).

    The first are not clipped, since a treated unit may lie beyond every donor.
    """
    dictionary, block, static = study.dictionary, study.whole_block(), study.dictionary.static
    listed = [0, *(i for term in dictionary.written for i in static.positions(term))]
    added = grid.means(block.static[np.setdiff1d(np.arange(static.width), listed)])
    written = [grid.means(term.matrix(block.rows)) for term in dictionary.features if term.factors]
    return np.concatenate([added[:0], *written]), added


def _within(panel: Panel, y: np.ndarray) -> np.ndarray:
    """Take out the untreated means of units and then of periods."""
    untreated = panel.period < panel.cohort
    for codes in (panel.ids, panel.period):
        y = y - (np.bincount(codes, y * untreated) / np.bincount(codes, untreated).clip(1))[codes]
    return y


@builtin(
    "ATT",
    "ATT of {d}",
    "ATT",
    meaning="This is the effect of {d} on {outcome}, in the treated units. It is causal if the "
    "donors show what those would have done without it.",
    fill=fill,
)
def synth(
    data: Inputs,
    d: Any = None,
    time: Any = None,
    unit: Any = None,
    group: Any = None,
    ref: Any = None,
    adoption: Any = None,
) -> list[Estimand]:
    """The effect on the treated, where their past shows which untreated units they move with."""
    if unit is None and group is None:
        raise FormulaError(
            f"{data.call} needs unit= or group=, as in synth(d, time=year, unit=state). With "
            "group=, a state's rows in a year are averaged."
        )
    panel = read_panel(data, d, adoption, ref, time, unit, group)
    grid, untreated = read_grid(data, panel), panel.period < panel.cohort
    note = (
        "synth takes each donor in turn as a placebo. By rank among placebos, no p-value can be "
        "below the least p-value; those in the table come from a t distribution fitted to them."
    )
    design = Design(
        batch=Batch(np.flatnonzero(untreated), partial(_within, panel)),
        excluded=panel.reads,
        stands_alone=True,
        cluster=panel.owner,
        is_panel=True,
        untreated=untreated,
        own_axis=panel.time,
        own_options=("at",),
    )
    wording = _WORDING._replace(note=" ".join([note, *grid.notes]))
    nuisances = Nuisances(regression=Regression(OUTCOME))
    return [Synthetic(nuisances=nuisances, design=design, wording=wording, grid=grid)]
