"""The gap between each treated unit and its synthetic control, its noise, and its figures."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from rieszreg.data.columns import show
from rieszreg.estimand.labels import Bars, Diagnosis, Paths
from rieszreg.functionals.staggered.panel import Uncached
from rieszreg.functionals.synthetic.grid import MIN_BEFORE, PanelGrid
from rieszreg.functionals.synthetic.weights import donor_weights, period_weights, variances
from rieszreg.inference.influence import Correction, Estimates
from rieszreg.limits import ROUNDING, TINY

MOST_PLACEBOS = 500
_MOST_DRAWN = 100  # placebos
_BACKDATES = 4  # earlier dates, at which the treated units' shared error is measured


class Matched(NamedTuple):
    """Some treated units and the placebos, all matched on the periods before `start`."""

    start: int
    units: np.ndarray  # positions among the treated
    periods: np.ndarray  # weights, over (earlier periods, later periods)
    donors: np.ndarray  # weights, over (units, donors)
    gaps: np.ndarray  # over (units, periods)
    placebo_gaps: np.ndarray
    variance: np.ndarray  # each unit's, beside the donors' mean
    noise: np.ndarray  # each placebo's own errors at a variance of one, over the later periods
    residuals: np.ndarray  # each donor's at its own variance
    error_variance: np.ndarray  # each unit's with that of its donors, on the scale of `noise`
    penalty: float


def _noisier(gaps: np.ndarray, placebos: slice) -> np.ndarray:
    """Give how many times the treated gaps' variance before adoption is the placebos', or one
    where that is within two standard errors. Donors that are all alike cannot foretell it."""
    jumps = np.sum(np.diff(gaps) ** 2, axis=1)
    usual, own = jumps[placebos].mean(), jumps[placebos.stop :]
    if usual <= ROUNDING**2 * own.max():
        return np.ones(len(own))
    return np.where(own > usual * (1 + np.sqrt(8 / (gaps.shape[1] - 1))), own / usual, 1.0)


@dataclass(frozen=True, eq=False)
class Gaps(Uncached):
    """It holds the synthetic controls for one outcome."""

    grid: PanelGrid
    outcome: np.ndarray  # over (units, periods)
    paths: np.ndarray
    covariance: np.ndarray
    controls: np.ndarray  # as written, over (columns, units, periods)
    placebos: np.ndarray  # positions among the donors

    def _traits(self, values: np.ndarray, rows: np.ndarray, start: int) -> np.ndarray:
        """Give the means of `values` before `start`, over (units, columns). Those that vary among
        the donors are kept, and together vary by one."""
        seen = self.grid.observed[rows, :start]
        means = ((values[:, rows, :start] * seen).sum(axis=2) / seen.sum(axis=1).clip(1)).T
        means[~seen.any(axis=1)] = means[seen.any(axis=1)].mean(axis=0)
        spread = means[: self.grid.donors].std(axis=0)
        varies = spread > ROUNDING * np.abs(means).max(axis=0)
        return means[:, varies] / spread[varies] / np.sqrt(varies.sum())

    def _match(self, units: np.ndarray, start: int, end: int) -> Matched:
        count, placebos = self.grid.donors, self.placebos
        rows = np.concatenate([np.arange(count), count + units])
        paths, targets = self.paths[rows, :end], np.append(placebos, np.arange(count, len(rows)))
        before, periods = paths[:, :start], period_weights(paths[:count], start, self.covariance)
        errors = paths - before @ np.column_stack([*[periods.mean(axis=1)] * start, periods])
        later, past = errors[:count, start:], before - before.mean(axis=1, keepdims=True)
        # A path may jump with the donors, and only what a first match leaves of that is noise.
        variance = variances(before, donor_weights(past, later, np.ones(count), placebos).residuals)
        fit = partial(donor_weights, errors=later, variance=variance[:count], targets=targets)
        match, size = fit(past), np.sqrt(past[:count].var(axis=0).sum()) or 1.0
        if (traits := self._traits(self.controls, rows, start)).size:
            other = fit(wider := np.hstack([past, size * traits]))
            # Idle controls only add noise, so they must meet Schwarz's criterion.
            if other.loss * len(placebos) ** (1 / len(placebos)) < match.loss:
                match, past = other, wider
        # Units at one level often move alike, but too faintly for a few donors to tell. So fits
        # with and without it count equally, and it is not extrapolated.
        usual = self.outcome[:count].mean(axis=0, where=self.grid.observed[:count])
        level = size * self._traits((self.outcome - usual)[None], rows, start)
        other = fit(np.hstack([past, level.clip(level[:count].min(0), level[:count].max(0))]))
        weights = (match.weights + other.weights) / 2
        gaps = errors[targets] - weights @ errors[:count]
        total = variance[targets] + weights**2 @ variance[:count]
        placebo, own = slice(len(placebos)), slice(len(placebos), None)
        excess = total[own] * (_noisier(gaps[:, :start] / np.sqrt(total)[:, None], placebo) - 1)
        # A cell that was filled in has no noise of its own.
        seen = self.grid.observed[placebos, start:end].mean(axis=1).clip(0.5)
        return Matched(
            start=start,
            units=units,
            periods=periods,
            donors=weights[own],
            gaps=gaps[own],
            placebo_gaps=gaps[placebo],
            variance=variance[count:] + excess,
            noise=gaps[placebo, start:] / np.sqrt(total[placebo] * seen)[:, None],
            residuals=(match.residuals + other.residuals) / 2,
            error_variance=total[own] + excess,
            penalty=(match.penalty + other.penalty) / 2,
        )

    @cached_property
    def cohorts(self) -> list[Matched]:
        starts, end = self.grid.start, len(self.grid.periods)
        return [self._match(np.flatnonzero(starts == s), int(s), end) for s in np.unique(starts)]

    @cached_property
    def gaps(self) -> np.ndarray:
        """They are over (treated units, periods), and zero where a cell is missing."""
        gaps = np.zeros(self.grid.since.shape)
        for cohort in self.cohorts:
            gaps[cohort.units] = cohort.gaps
        return gaps * self.grid.observed[self.grid.donors :]

    @cached_property
    def shared(self) -> float:
        """Give the variance that treated units share, as a multiple of one unit's.

        They were not drawn at random, so their errors need not cancel as the placebos' do. With
        adoption backdated, their mean gap shows how much is left.
        """
        grid = self.grid
        end = np.sort(grid.start)[(len(grid.start) - 1) // 2]
        seen = grid.observed[grid.donors :, :end]
        units = np.flatnonzero((grid.start >= end) & (2 * seen.sum(axis=1) > end))
        if len(units) < 2 or end < MIN_BEFORE:
            return 0.0
        length, shares = min(len(grid.periods) - end, end // 3), grid.mass[units]
        shares, excesses = shares / shares.sum(), []
        for start in np.unique(np.linspace(end // 3, end - length, _BACKDATES).round().astype(int)):
            early = self._match(units, start, start + length)
            noise = np.mean(early.noise.mean(axis=1) ** 2)
            donors = np.sum((shares @ early.donors * early.residuals.mean(axis=1)) ** 2)
            expected = noise * shares**2 @ early.variance + donors
            excess = (shares @ early.gaps[:, start:].mean(axis=1)) ** 2 - expected
            excesses.append(excess / (noise * (shares @ np.sqrt(early.variance)) ** 2 + TINY))
        return max(float(np.mean(excesses)), 0.0)

    def means(self, groups: np.ndarray, repeats: int) -> Estimates:
        """Estimate the mean effect on all treated cells, and then in each group of them.

        `groups` numbers the cells from zero. The donors' rows carry their own noise, and the
        placebos stand in for that of the treated.
        """
        grid, placebos = self.grid, len(self.placebos)
        count, masses = groups[grid.treated].max() + 2, grid.treated * grid.mass[:, None]
        totals = np.append(masses.sum(), np.bincount(groups[grid.treated], masses[grid.treated]))
        values, donors = np.zeros(count), np.zeros((count, grid.donors))
        common, outside = np.zeros((count, placebos)), {}
        for cohort in self.cohorts:
            later = slice(cohort.start, None)
            keys = np.where(grid.treated, groups, -1)[cohort.units, later]
            patterns, kinds = np.unique(keys, axis=0, return_inverse=True)
            for kind, pattern in enumerate(patterns):  # units that lack the same cells
                mass = grid.mass[cohort.units] * (kinds.ravel() == kind)
                shares = np.vstack([pattern >= 0, pattern == np.arange(count - 1)[:, None]])
                shares = shares / totals[:, None]
                values += shares @ (mass @ self.gaps[cohort.units, later])
                donors -= shares @ cohort.residuals.T * (mass @ cohort.donors)
                noise = shares @ cohort.noise.T / np.sqrt(placebos)
                common += noise * (mass @ np.sqrt(cohort.variance))
                key = hash((id(grid), cohort.start, kind))
                outside[key] = noise * np.sqrt(mass**2 @ cohort.variance)
        outside[id(grid)] = common * np.sqrt(self.shared)
        # Satterthwaite's degrees of freedom, which are few where the placebos have long tails.
        # The placebos are alike by design, so only their squares' spread about the mean counts.
        squares = (common / (np.abs(common).max(axis=1, keepdims=True) + TINY)) ** 2
        df = 2 * placebos * squares.mean(axis=1) ** 2 / (squares.var(axis=1) + ROUNDING)
        corrections = [Correction(df=each, df_is_final=True) for each in df.clip(2, placebos - 1)]
        # Each donor's influence is spread over the rows of its last period.
        last = len(grid.periods) * np.arange(1, grid.donors + 1) - 1
        last -= grid.observed[: grid.donors, ::-1].argmax(axis=1)
        influence = sparse.csr_array(donors) @ sparse.csr_array(grid.shares[:, last].T)
        by_repeat = np.tile(values, (repeats, 1))
        return Estimates(by_repeat, [(None, influence)], outside, corrections=corrections)

    @property
    def cell_weights(self) -> np.ndarray:
        """It gives the weight of each cell's outcome in the mean effect, over (units, periods)."""
        grid, shares = self.grid, self.grid.treated_shares
        weights = np.zeros(grid.observed.shape)
        for cohort in self.cohorts:
            own = shares[cohort.units, cohort.start :]
            own = np.hstack([-own @ cohort.periods.T, own])
            weights[grid.donors + cohort.units] = own
            weights[: grid.donors] -= cohort.donors.T @ own
        return weights

    @property
    def placebo_pvalues(self) -> np.ndarray:
        """They rank each treated unit's mean gap among the placebos', in units of their noise."""
        pvalues = np.ones(len(self.gaps))
        for cohort in self.cohorts:
            cells = self.grid.treated[cohort.units, cohort.start :]
            own = np.sum(cohort.gaps[:, cohort.start :] * cells, axis=1)
            own = np.abs(own) / np.sqrt(cohort.error_variance)
            larger = np.sum(np.abs(cohort.noise @ cells.T) >= own, axis=0)
            pvalues[cohort.units] = (1 + larger) / (1 + len(self.placebos))
        return pvalues

    def figure(self) -> Paths:
        """Average the treated units' paths. With several dates, they are lined up at adoption."""
        grid, count = self.grid, len(self.placebos)
        since = grid.since - grid.since.min()
        masses = grid.observed[grid.donors :] * grid.mass[:, None]
        totals = np.bincount(since.ravel(), masses.ravel())
        used = np.unique(since)

        def mean(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(since.ravel(), (masses * values).ravel())
            return (sums / np.where(totals > 0, totals, np.nan))[used]

        def placebo(first: int) -> np.ndarray:
            """Put a donor in the place of each treated unit."""
            gaps = np.zeros(since.shape)
            for cohort in self.cohorts:
                gaps[cohort.units] = cohort.placebo_gaps[(first + cohort.units) % count]
            return mean(gaps)

        index = pd.Index(used + grid.since.min(), name="periods since adoption")
        onset = int(np.sum(index < 0))
        if (since == since[0]).all():
            index = grid.periods
        treated, gap = mean(self.outcome[grid.donors :]), mean(self.gaps)
        placebos = pd.DataFrame({i: placebo(i) for i in range(min(count, _MOST_DRAWN))}, index)
        gaps = Paths(pd.DataFrame({"gap": gap}, index), onset, "Gap in {outcome}", placebos)
        lines = pd.DataFrame({"treated": treated, "synthetic": treated - gap}, index)
        return Paths(lines, onset, "{outcome}", below=(gaps,))

    def diagnoses(self) -> list[Diagnosis]:
        grid, weights, drawn = self.grid, self.cell_weights, self.figure()
        names, shares = pd.Index(map(show, grid.units)), grid.treated_shares
        of_donors, earlier, measures = np.zeros(grid.donors), np.zeros(len(grid.periods)), []
        pvalues = self.placebo_pvalues
        for cohort in self.cohorts:
            units, start = cohort.units, cohort.start
            of_donors += shares[units].sum(axis=1) @ cohort.donors
            earlier[:start] -= weights[grid.donors + units, :start].sum(axis=0)
            seen = grid.observed[grid.donors + units, :start]
            own = {
                "effect": np.mean(self.gaps[units], axis=1, where=grid.treated[units]),
                "placebo_pvalue": pvalues[units],
                "periods_before": seen.sum(axis=1),
                "rmse_before": np.std(cohort.gaps[:, :start], axis=1, where=seen),
                "placebo_rmse": np.median(cohort.placebo_gaps[:, :start].std(axis=1)),
            }
            measures.append(pd.DataFrame(own, names[grid.donors + units]))
        donors = pd.Series(of_donors, names[: grid.donors], name="weight")
        donors = donors.sort_values(ascending=False)
        periods = pd.Series(earlier, [*map(show, grid.periods)], name="weight")
        periods = periods.head(grid.start.max())[::-1]
        (gaps,) = drawn.below
        table = drawn.lines.join(gaps.lines)
        return [
            Diagnosis(
                "units",
                "Weights of donors",
                donors.to_frame(),
                Bars(donors, "Weight of the donor"),
                "Each set of weights sums to one. Negative weights extrapolate.",
            ),
            Diagnosis("periods", "Weights of periods", periods.to_frame(), Bars(periods, "Weight")),
            Diagnosis(
                "fit",
                "Fit of each treated unit",
                pd.concat(measures),
                gaps,
                "placebo_rmse is the median of rmse_before among the placebos.",
            ),
            Diagnosis("paths", "Paths", table, drawn._replace(below=())),
        ]
