"""The tables of the diagnostics, other than balance."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from rieszreg.representer import Representer
from rieszreg.results.assembly import Assembled
from rieszreg.results.balance import Unadjusted
from rieszreg.scores import Fitted, averaged
from rieszreg.targets import Target

INFLUENTIAL_ROWS = 10
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
_CHUNK_CELLS = 1 << 22
_FIT_BINS = 20


def expected_sign(member: Fitted, alpha: Representer, rows: np.ndarray) -> int:
    """The sign of the true representer on an arm's rows, or 0 if it may take either."""
    if member.effect.profile is not None:
        return 1  # a ratio of densities, though the pieces that trace it may be negative
    arms = np.unique(alpha.observed.arm[rows])
    asked = [p.coefficient * np.isin(p.arm, arms) for p in (*alpha.pieces, *alpha.outside)]
    asked.append(member.direct() * rows)
    return int(any((each > 0).any() for each in asked)) - any((each < 0).any() for each in asked)


def distribution(alpha: np.ndarray, weights: np.ndarray, signed: bool) -> dict[str, float]:
    """Quantiles, and Kish's effective size: how many equal weights would be as precise.

    Within an arm, weights of the wrong sign cancel others. Where α has both signs by design, as a
    derivative's does, its sum is zero, so sizes are added.
    """
    sizes = alpha * weights if signed else np.abs(alpha * weights)
    effective = sizes.sum() ** 2 / (sizes @ sizes or 1.0)
    quantiles = np.quantile(alpha, list(_QUANTILES.values()))
    return {"rows": len(alpha), "effective": effective} | dict(
        zip(_QUANTILES, quantiles, strict=True)
    )


def riesz_losses(
    target: Target, member: Fitted, alpha: Representer, weights: np.ndarray, plain: Unadjusted
) -> dict[str, float]:
    """On the scale of the reported α̂, so that each is about minus its mean square."""
    mean = partial(np.average, weights=weights)
    (tilt, total), direct = target.scale(member), member.direct()
    if member.effect.per and not member.effect.moves:
        # A partialled-out treatment's representer is its residual over that residual's variance.
        centred = direct - np.average(direct * np.ones(len(tilt)), weights=weights * tilt)
        fitted = mean(target.representer(member) ** 2)
        unadjusted = mean((tilt * centred) ** 2) / mean(tilt * centred**2) ** 2
    else:
        own_outcomes = mean((tilt * direct) ** 2)
        fitted = (mean(tilt**2 * alpha.second_moments(alpha.clipped)) + own_outcomes) / total**2
        unadjusted = (own_outcomes - plain.loss) / total**2
    return {"riesz_loss": -float(fitted), "unadjusted_loss": -float(unadjusted)}


def held_out_fit(member: Fitted, weights: np.ndarray) -> dict[str, float]:
    y = member.outcome()
    error = np.average(averaged(member.residuals() ** 2), weights=weights)
    variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    return {"r2": 1 - error / variance if variance else np.nan, "rmse": np.sqrt(error)}


def calibration(member: Fitted, weights: np.ndarray) -> pd.DataFrame:
    """Means of the outcome and its out-of-fold regression, in bins of the latter."""
    fitted = averaged(member.regression())
    edges = np.quantile(fitted, np.linspace(0, 1, _FIT_BINS + 1)[1:-1])
    bins = edges.searchsorted(fitted)
    mass = np.bincount(bins, weights)
    values = {"fitted": fitted, "observed": member.outcome()}
    return pd.DataFrame(
        {k: np.bincount(bins, v * weights)[mass > 0] / mass[mass > 0] for k, v in values.items()}
    )


def selected_terms(member: Fitted, problem: int) -> pd.DataFrame:
    """The terms that any fold's fit holds, the most often selected first."""
    dictionary = member.study.task.dictionary
    fits = np.concatenate([repeat.coefficients[problem] for repeat in member.repeats])
    table = pd.DataFrame(
        {"selected": (fits != 0).mean(axis=0), "coefficient": fits.mean(axis=0)},
        pd.Index(dictionary.names(), name="term"),
    ).assign(penalized=~dictionary.free)
    return table[table["selected"] > 0].sort_values("selected", ascending=False, kind="stable")


def influential_rows(assembled: Assembled, index: pd.Index) -> pd.DataFrame:
    """The rows that move some reported estimate by the most standard errors."""
    reported, se = assembled.panel(""), assembled.inference.se
    se = np.where(se > 0, se, np.inf)[reported]
    size, found = max(_CHUNK_CELLS // len(assembled.places), 1024), []
    for start in range(0, len(index), size):
        span = slice(start, start + size)
        influence = np.concatenate([group.influence(span) for group in assembled.groups])[reported]
        relative = np.abs(influence) / se[:, None]
        for row in np.argsort(-relative.max(axis=0), kind="stable")[:INFLUENTIAL_ROWS]:
            k = relative[:, row].argmax()
            label, change = assembled.places[reported[k]].label, -influence[k, row]
            found.append((start + row, label, change, change / se[k]))
    found.sort(key=lambda entry: -abs(entry[-1]))
    table = pd.DataFrame(found[:INFLUENTIAL_ROWS], columns=["row", "of", "change", "in_se"])
    rows = index[table.pop("row").to_numpy()]
    return table.set_index(rows if any(rows.names) or rows.nlevels > 1 else rows.rename("row"))
