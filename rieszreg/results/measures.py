"""The tables of the diagnostics, other than balance."""

from __future__ import annotations

import numpy as np
import pandas as pd

from rieszreg.representer import Representer
from rieszreg.results.assembly import Assembled
from rieszreg.results.balance import Unadjusted
from rieszreg.scores import Fitted, averaged

INFLUENTIAL_ROWS = 10
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
_CHUNK_CELLS = 1 << 22
_FIT_BINS = 20


def distribution(alpha: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Quantiles, and Kish's effective size: how many equal weights would be as precise."""
    sizes = np.abs(alpha * weights)
    effective = sizes.sum() ** 2 / (sizes @ sizes or 1.0)
    quantiles = np.quantile(alpha, list(_QUANTILES.values()))
    return {"rows": len(alpha), "effective": effective} | dict(
        zip(_QUANTILES, quantiles, strict=True)
    )


def held_out_fit(member: Fitted, weights: np.ndarray, plain: Unadjusted) -> dict[str, float]:
    y, alpha = member.outcome(), Representer.of(member)
    error = np.average(averaged(member.residuals() ** 2), weights=weights)
    variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    return {
        "r2": 1 - error / variance if variance else np.nan,
        "rmse": np.sqrt(error),
        "riesz_loss": -np.average(alpha.second_moments(alpha.clipped), weights=weights),
        "unadjusted_loss": plain.loss,
    }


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
