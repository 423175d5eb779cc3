"""What `synth` draws, and its tables of weights and of the fit before adoption."""

from __future__ import annotations

import numpy as np
import pandas as pd

from rieszreg.data.columns import show
from rieszreg.estimand.labels import Bars, Diagnosis, Paths
from rieszreg.functionals.synthetic.effects import Gaps

_MOST_DRAWN = 100  # placebos


def paths(fit: Gaps, time: str) -> Paths:
    """Average the treated units' paths. With several dates, they are lined up at adoption."""
    grid, count = fit.grid, len(fit.placebos)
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
        for cohort in fit.cohorts:
            gaps[cohort.units] = cohort.placebo_gaps[(first + cohort.units) % count]
        return mean(gaps)

    index = pd.Index(used + grid.since.min(), name="periods since adoption")
    onset = int(np.sum(index < 0))
    if (since == since[0]).all():
        index = grid.periods.rename(time)
    treated, gap = mean(fit.outcome[grid.donors :]), mean(fit.gaps)
    placebos = pd.DataFrame({i: placebo(i) for i in range(min(count, _MOST_DRAWN))}, index)
    gaps = Paths(pd.DataFrame({"gap": gap}, index), onset, "Gap in {outcome}", placebos)
    lines = pd.DataFrame({"treated": treated, "synthetic": treated - gap}, index)
    return Paths(lines, onset, "{outcome}", below=(gaps,))


def diagnoses(fit: Gaps, time: str) -> list[Diagnosis]:
    grid, weights, drawn = fit.grid, fit.cell_weights, paths(fit, time)
    names, shares = pd.Index(map(show, grid.units)), grid.treated_shares
    of_donors, earlier, measures = np.zeros(grid.donors), np.zeros(len(grid.periods)), []
    pvalues = fit.placebo_pvalues
    for cohort in fit.cohorts:
        units, start = cohort.units, cohort.start
        of_donors += shares[units].sum(axis=1) @ cohort.donors
        earlier[:start] -= weights[grid.donors + units, :start].sum(axis=0)
        seen = grid.observed[grid.donors + units, :start]
        own = {
            "effect": np.mean(fit.gaps[units], axis=1, where=grid.treated[units]),
            "placebo_pvalue": pvalues[units],
            "periods_before": seen.sum(axis=1),
            "rmse_before": np.std(cohort.gaps[:, :start], axis=1, where=seen),
            "placebo_rmse": np.median(cohort.placebo_gaps[:, :start].std(axis=1)),
        }
        measures.append(pd.DataFrame(own, names[grid.donors + units]))
    donors = pd.Series(of_donors, names[: grid.donors], name="weight").sort_values(ascending=False)
    periods = pd.Series(earlier, grid.periods.map(show), name="weight")[: grid.start.max()][::-1]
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
