"""The tables of the diagnostics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.fits import CrossFit
from rieszreg.crossfit.passes import other_totals
from rieszreg.crossfit.second_stage import arm_codes
from rieszreg.crossfit.study import Blocks
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.protocols import HasSensitivity
from rieszreg.inference.influence import influence_chunks
from rieszreg.inference.scores import averaged
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.nuisances import Nuisance
from rieszreg.limits import DRAWN_BINS
from rieszreg.results.assembly import Assembly

INFLUENTIAL_ROWS = 10
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}


def expected_sign(member: Fitted, rows: np.ndarray) -> int:
    """Give the sign of the true representer on an arm's rows, or 0 if it may take either."""
    if member.estimand.design.along:
        return 1  # it is a ratio of densities, though the pieces that trace it may be negative
    representer, study = member["representer"], member.study
    functional, arms = representer.functional, np.unique(arm_codes(representer, {})[rows])
    pieces = functional.pieces(study.sample.gather(functional.columns))
    asked = [p.coefficient * np.isin(arm_codes(representer, p.changes), arms) for p in pieces]
    for other in study.other_samples.get(functional, []):
        asked.append(other.sign * np.isin(arm_codes(representer, other.changes), arms))
    asked.append(representer.direct * rows)
    return int(any((each > 0).any() for each in asked)) - any((each < 0).any() for each in asked)


def distribution(alpha: np.ndarray, weights: np.ndarray, signed: bool) -> dict[str, float]:
    """Give quantiles, and Kish's effective size: how many equal weights would be as precise.

    Within an arm, weights of the wrong sign cancel others. Where α has both signs by design, as a
    derivative's does, its sum is zero, so sizes are added.
    """
    sizes = alpha * weights if signed else np.abs(alpha * weights)
    effective = sizes.sum() ** 2 / (sizes @ sizes or 1.0)
    quantiles = np.quantile(alpha, list(_QUANTILES.values()))
    named = dict(zip(_QUANTILES, quantiles, strict=True))
    return {"rows": len(alpha), "effective": effective, **named}


def held_out_fit(member: Fitted, tilt: np.ndarray, mass: float, plain: float) -> dict[str, float]:
    """Measure both fits. Losses are on the scale of the reported α̂, and `plain` is unadjusted."""
    estimand, regression, weights = member.estimand, member["regression"], member.study.weights
    y, used = regression.outcome, weights * member.study.learned_from
    error = np.average(averaged(regression.residuals**2), weights=used)
    variance = np.average((y - np.average(y, weights=used)) ** 2, weights=used)
    found = {"r2": 1 - error / variance if variance else np.nan, "rmse": np.sqrt(error)}
    if not isinstance(estimand, HasSensitivity) or member["representer"].is_nested:
        return found | {"riesz_loss": np.nan, "unadjusted_loss": np.nan}
    squares = tilt**2 * estimand.second_moments(member, refine=False)
    return found | {
        "riesz_loss": -np.average(squares, weights=weights) / mass**2,
        "unadjusted_loss": estimand.unadjusted_loss(member, tilt, mass, plain),
    }


def calibration(regression: CrossFit) -> pd.DataFrame:
    """Give the means of the outcome and its out-of-fold regression, in bins of the latter."""
    study, fitted = regression.study, averaged(regression.values)
    weights = study.weights * study.learned_from
    edges = np.quantile(fitted, np.linspace(0, 1, DRAWN_BINS + 1)[1:-1])
    bins = edges.searchsorted(fitted)
    mass = np.bincount(bins, weights)
    sums = {"fitted": fitted * weights, "observed": regression.outcome * weights}
    table = pd.DataFrame({name: np.bincount(bins, values) for name, values in sums.items()})
    return table[mass > 0].div(mass[mass > 0], axis=0).reset_index(drop=True)


def selected_terms(dictionary: Dictionary, functions: list[LinearFunction]) -> pd.DataFrame:
    """Give the terms that any fold's fit holds, the most often selected first."""
    fits = np.concatenate([function.coefficients for function in functions])
    table = pd.DataFrame(
        {"selected": (fits != 0).mean(axis=0), "coefficient": fits.mean(axis=0)},
        pd.Index(dictionary.names(), name="term"),
    ).assign(penalized=~dictionary.free)
    return table[table["selected"] > 0].sort_values("selected", ascending=False, kind="stable")


def influential_rows(assembly: Assembly, index: pd.Index) -> pd.DataFrame:
    """Give the rows that move some reported estimate by the most standard errors."""
    reported, se = assembly.subtable(), assembly.inference.se
    se = np.where(se > 0, se, np.inf)[reported]
    found = []
    for span, every in influence_chunks(assembly.groups, len(index)):
        influence = every[reported]
        relative = np.abs(influence) / se[:, None]
        for row in np.argsort(-relative.max(axis=0), kind="stable")[:INFLUENTIAL_ROWS]:
            k = relative[:, row].argmax()
            label, change = assembly.labels[reported[k]].text, -influence[k, row]
            found.append((span.start + row, label, change, change / se[k]))
    found.sort(key=lambda entry: -abs(entry[-1]))
    table = pd.DataFrame(found[:INFLUENTIAL_ROWS], columns=["row", "of", "change", "in_se"])
    rows = index[table.pop("row").to_numpy()]
    return table.set_index(rows if any(rows.names) or rows.nlevels > 1 else rows.rename("row"))


@dataclass(frozen=True)
class Unadjusted:
    """The representer of a fit without controls, on the treatment's unpenalized columns."""

    moving: np.ndarray
    slopes: np.ndarray
    loss: float  # of the tilt times this representer

    @classmethod
    def of(cls, member: Fitted, tilt: np.ndarray) -> Unadjusted:
        study, representer = member.study, member["representer"]
        dictionary, functional = study.dictionary, representer.functional
        pilot, positions = study.pilot, study.pilot_positions
        weights, tilt = study.weights[positions], tilt[positions]
        free = dictionary.pairs[dictionary.free & (dictionary.pairs[:, 1] == 0), 0]
        moving = np.union1d(free if functional.moves else [], [0]).astype(np.intp)
        design, drives = pilot.moving[moving], pilot.drive(representer.nuisance)[moving]
        own = 1.0 if functional.weight is None else functional.weight(pilot.rows)
        for other in study.other_samples.get(functional, []):
            drives += other.sign * own * pilot.moved(other.changes)[moving]
        mass, design = weights / weights.sum() * tilt, design * study.learned_from[positions]
        slopes = np.linalg.lstsq((design * mass) @ design.T, drives @ mass, rcond=None)[0]
        losses = (slopes @ design) ** 2 - 2 * slopes @ drives
        return cls(moving, slopes, float(losses @ (mass * tilt)))


def _sums(representer: Nuisance, plain: Unadjusted, probe: int, blocks: Blocks) -> np.ndarray:
    """Sum each static column times the gaps before and after, one, the contrast, and itself."""
    each = []
    for block, passed in blocks:
        (alpha, mass, used), t = passed.T, block.moving[probe]
        drive = block.drive(representer)[probe]
        before = used * (plain.slopes @ block.moving[plain.moving]) * t - drive
        factors = np.array([before, alpha * t - drive, np.ones(block.n), before**2]) * mass
        each.append(np.vstack([(block.static @ factors.T).T, (block.static * block.static) @ mass]))
    return np.sum(each, axis=0)


def balance(member: Fitted, mass: np.ndarray, plain: Unadjusted) -> pd.DataFrame:
    """Give a row for each control, in its standard deviations. `mass` weights the study's rows.

    The representer satisfies E[α·s] = E[m(W, s)] for every control s. The gap between the two sides
    is the difference in means between arms, or for a continuous treatment its covariance with s.
    """
    study, representer, probe = member.study, member["representer"], 0
    dictionary, functional = study.dictionary, representer.functional
    if member.estimand.design.along:
        # Redrawing a treatment leaves each control's mean alone, and removes their covariance.
        term = next(t for t in dictionary.moving.terms if t.variables == set(functional.moves))
        probe = int(dictionary.moving.positions(term)[0])
    passed = np.column_stack([averaged(representer.values), mass, study.learned_from])
    sums = np.sum(list(study.map(partial(_sums, representer.nuisance, plain, probe), passed)), 0)
    means = sums / sums[2, 0]
    (centre, contrast, square), own = means[2:], study.weight_of(functional)
    share = 1.0 if own is None else float(np.average(own, weights=mass))
    gaps = means[:2] - share * other_totals(study, functional)[0]
    in_means = functional in study.other_samples or member.arms
    size = share if in_means else np.sqrt(contrast[0]) or 1.0
    spread = np.sqrt(np.maximum(square - centre**2, 0))
    shown = spread > 1e-6 * np.sqrt(square)
    for term in dictionary.static.terms:
        is_surface = term.is_learned and term.width > 1
        if is_surface or any(factor.is_bend for factor in term.factors):
            shown[dictionary.static.positions(term)] = False
    centred = (gaps - gaps[:, :1] * centre)[:, shown] / spread[shown] / size
    names = pd.Index(dictionary.static.names(), name="control")[shown]
    return pd.DataFrame(centred.T, names, ["before", "after"])
