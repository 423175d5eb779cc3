"""Difference-in-differences, with trends that are parallel only given the controls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from rieszreg.datasets.ingredients import (
    Seed,
    check_count,
    coefficients,
    draw_controls,
    formula_for,
    normal_grid,
    observed_frame,
)
from rieszreg.datasets.simulation import Simulation
from rieszreg.exceptions import RieszError

NEVER = 0


def simulate_panel(
    n: int = 1000,
    p: int = 5,
    *,
    periods: int = 2,
    cohorts: Sequence[int] | None = None,
    selection: float = 0.8,
    growth: float = 0.5,
    cross_sections: bool = False,
    seed: Seed = 0,
) -> Simulation:
    """Draw a long panel in which cohorts adopt a treatment for good, and about half never do.

    A unit's cohort is the period in which it is first treated. It follows a multinomial logit in
    s = b′x, with high s adopting early. With b sparse and of unit length, and x (fixed in time),
    the unit's level and the noise independent standard normals:

        y = level + (ever treated) + s + time·(0.2 + s/2) + d·effect + noise
        effect = 1 + s/2 + growth·(time − cohort)

    Args:
        n: Number of units, which is the number of rows in each period.
        p: Number of controls.
        periods: Time runs from 1 to this.
        cohorts: The periods in which some units adopt; by default all but the first.
        selection: How strongly s decides the cohort. At 0, trends are parallel without controls.
        growth: What each further period of exposure adds to the effect.
        cross_sections: Whether to draw new units in each period. The data then have no `unit`,
            but a `group`: the cohort, or 0 for those never treated.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `unit` or `group`, `time`, `y`, `d`, `x1`, .... The truths are `did`, the mean of
            all effects after adoption weighted by cohort size (Callaway and Sant'Anna's "simple"
            aggregation), and the functions `group_time(cohort, time)` and
            `event_study(time - cohort)`, which are 0 before adoption and NaN where no unit is
            seen. The oracle has the `cohort`, the `propensity` of that cohort, the `regression`
            of y on cohort, time and x, and each row's realised `effect`.
    """
    starts = _adoption_periods(periods, cohorts)
    check_count("n", n)
    rng = np.random.default_rng(seed)
    people = n * periods if cross_sections else n
    controls = draw_controls(rng, people, p)
    index = controls @ coefficients(p)
    chances = _cohort_chances(selection * index, len(starts))
    choice = rng.multinomial(1, chances).argmax(axis=1)
    level = rng.standard_normal(people)

    time = np.tile(np.arange(1, periods + 1), n)
    person = np.arange(people) if cross_sections else np.repeat(np.arange(n), periods)
    cohort = np.append(NEVER, starts)[choice[person]]
    s = index[person]
    d = ((cohort != NEVER) & (time >= cohort)).astype(int)
    gain = d * _effect(s, time - cohort, growth)
    regression = (cohort != NEVER) + s + time * (0.2 + s / 2) + gain
    y = regression + level[person] + rng.standard_normal(len(time))

    key, labels = ("group", cohort) if cross_sections else ("unit", person + 1)
    oracle = {
        "cohort": cohort,
        "propensity": chances[person, choice[person]],
        "regression": regression,
        "effect": gain,
    }
    return Simulation(
        data=observed_frame(controls[person], **{key: labels}, time=time, y=y, d=d),
        truth=_truths(starts, periods, selection, growth),
        formula=formula_for(f"did(d, time=time, {key}={key})", p),
        oracle=pd.DataFrame(oracle),
    )


def _adoption_periods(periods: int, cohorts: Sequence[int] | None) -> np.ndarray:
    check_count("periods", periods, least=2)
    allowed = range(2, periods + 1)
    starts = set(allowed if cohorts is None else cohorts)
    if not starts or not starts.issubset(allowed):
        raise RieszError(f"cohorts must list periods from 2 to {periods}, but is {cohorts!r}.")
    return np.array(sorted(starts), dtype=int)


def _cohort_chances(pull: np.ndarray, count: int) -> np.ndarray:
    """A column for the never treated, then one per cohort from the earliest on."""
    logits = np.outer(pull, np.linspace(1, 0.5, count)) - np.log(count)
    return softmax(np.column_stack([np.zeros(len(pull)), logits]), axis=1)


def _effect(index: np.ndarray, exposure: np.ndarray, growth: float) -> np.ndarray:
    return 1 + index / 2 + growth * exposure


def _truths(starts: np.ndarray, periods: int, selection: float, growth: float) -> dict[str, Any]:
    nodes, weights = normal_grid()
    chances = _cohort_chances(selection * nodes, len(starts))[:, 1:]
    shares = weights @ chances
    mean_index = (weights * nodes) @ chances / shares

    # One cell per cohort and period. The effect is linear in the index, so its mean will do.
    cell_cohort, cell_time = starts[:, None], np.arange(1, periods + 1)
    cell_exposure = cell_time - cell_cohort
    cell_effect = (cell_exposure >= 0) * _effect(mean_index[:, None], cell_exposure, growth)

    def average(cells: np.ndarray) -> float:
        size = cells * shares[:, None]
        return float(np.average(cell_effect, weights=size)) if cells.any() else np.nan

    def group_time(cohort: int, time: int) -> float:
        return average((cell_cohort == cohort) & (cell_time == time))

    def event_study(exposure: int) -> float:
        return average(cell_exposure == exposure)

    return {
        "did": average(cell_exposure >= 0),
        "group_time": np.vectorize(group_time, otypes=[float]),
        "event_study": np.vectorize(event_study, otypes=[float]),
    }
