"""What the diagnostics measure of a regression and its representer."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from rieszreg.crossfit.second_stage import arm_codes
from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.protocols import HasSensitivity
from rieszreg.estimand.queries import is_smoothed_along_its_axis
from rieszreg.inference.scores import averaged
from rieszreg.learners.blocks import Block, LinearFunction
from rieszreg.learners.nuisances import Nuisance
from rieszreg.limits import DRAWN_BINS

_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}


class Measures:
    """It measures one stage of an estimand, whose α̂ is reported times `tilt` and over `mass`."""

    def __init__(self, member: Fitted, tilt: np.ndarray, mass: float) -> None:
        self.member, self._tilt, self._mass = member, tilt, mass
        self._study = member.study
        self._representer = member["representer"]
        self._weights = self._representer.study.weights  # under a link, the working weights
        self._slopes, self._plain_loss = self._unadjusted()

    def _unadjusted(self) -> tuple[np.ndarray, float]:
        """Fit a representer without controls, on the treatment's unpenalized columns.

        Give its slope on each moving column, and the loss of the tilt times it.
        """
        study = self._study
        functional = self._representer.functional
        dictionary = study.dictionary
        pilot = study.pilot
        positions = study.pilot_positions
        weights = study.weights[positions]
        tilt = self._tilt[positions]
        free = dictionary.pairs[dictionary.free & (dictionary.pairs[:, 1] == 0), 0]
        used = np.union1d(free if functional.moves else [], [0]).astype(np.intp)
        design = pilot.moving[used]
        drives = pilot.drive(self._representer.nuisance)[used]
        own = 1.0 if functional.weight is None else functional.weight(pilot.rows)
        for other in study.other_samples.get(functional, []):
            drives += other.sign * own * pilot.moved(other.changes)[used]
        mass, design = weights / weights.sum() * tilt, design * study.learned_from[positions]
        slopes = np.linalg.lstsq((design * mass) @ design.T, drives @ mass, rcond=None)[0]
        losses = (slopes @ design) ** 2 - 2 * slopes @ drives
        return np.bincount(used, slopes, len(pilot.moving)), float(losses @ (mass * tilt))

    @property
    def alpha(self) -> np.ndarray:
        return self._representer.outcome_weights * self._tilt / self._mass

    @property
    def arms(self) -> dict[str, np.ndarray]:
        study = self._study
        functional = self._representer.functional
        arms = self.member.arms or {"all": np.ones(study.sample.n, bool)}
        weight = study.weight_of(functional)
        if functional.direct and weight is not None:
            arms["own outcomes"] = weight > 0
        # A subsample's arms are named after it, and that name labels the row already.
        own = "" if study.positions is None else f"{functional.moves[0]} = "
        return {label.removeprefix(own): rows & study.learned_from for label, rows in arms.items()}

    def _expected_sign(self, rows: np.ndarray) -> int:
        """Give the sign of the true representer on an arm's rows, or 0 if it may take either."""
        if is_smoothed_along_its_axis(self.member.estimand):
            return 1  # it is a ratio of densities, though the pieces that trace it may be negative
        study, representer = self._study, self._representer
        functional, arms = representer.functional, np.unique(arm_codes(representer, {})[rows])
        pieces = functional.pieces(study.sample.gather(functional.columns))
        asked = [p.coefficient * np.isin(arm_codes(representer, p.changes), arms) for p in pieces]
        for other in study.other_samples.get(functional, []):
            asked.append(other.sign * np.isin(arm_codes(representer, other.changes), arms))
        asked.append(representer.direct * rows)
        return int(any((a > 0).any() for a in asked)) - any((a < 0).any() for a in asked)

    def distribution(self, rows: np.ndarray) -> dict[str, float]:
        """Give an arm's quantiles, and Kish's size: how many equal weights would be as precise.

        Within an arm, weights of the wrong sign cancel others. Where α has both signs by design, as
        a derivative's does, its sum is zero, so sizes are added.
        """
        alpha = self.alpha[rows]
        sign = self._expected_sign(rows) * np.sign(self._mass)
        sizes = (alpha if sign else np.abs(alpha)) * self._weights[rows]
        found = {"rows": len(alpha), "effective": sizes.sum() ** 2 / (sizes @ sizes or 1.0)}
        found["wrong_sign"] = np.mean(sign * alpha < 0) if sign else np.nan
        quantiles = np.quantile(alpha, list(_QUANTILES.values()))
        return found | dict(zip(_QUANTILES, quantiles, strict=True))

    def held_out_fit(self) -> dict[str, float]:
        """Measure both fits. Losses are on the scale of the reported α̂."""
        member = self.member
        tilt = self._tilt
        mass = self._mass
        weights = self._study.weights
        estimand = member.estimand
        regression = member["regression"]
        y = regression.outcome
        used = weights * self._study.learned_from
        error = np.average(averaged(regression.residuals**2), weights=used)
        variance = np.average((y - np.average(y, weights=used)) ** 2, weights=used)
        r2 = 1 - error / variance if variance else np.nan
        loss = np.nan
        plain = np.nan
        if isinstance(estimand, HasSensitivity) and not self._representer.is_nested:
            squares = tilt**2 * estimand.second_moments(member, refine=False)
            loss = -np.average(squares, weights=weights) / mass**2
            plain = estimand.unadjusted_loss(member, tilt, mass, self._plain_loss)
        return {"r2": r2, "rmse": np.sqrt(error), "riesz_loss": loss, "unadjusted_loss": plain}

    def calibration(self) -> pd.DataFrame:
        """Give the means of the outcome and its out-of-fold regression, in bins of the latter."""
        regression = self.member["regression"]
        study, fitted = regression.study, averaged(regression.values)
        weights = study.weights * study.learned_from
        edges = np.quantile(fitted, np.linspace(0, 1, DRAWN_BINS + 1)[1:-1])
        bins = edges.searchsorted(fitted)
        mass = np.bincount(bins, weights)
        sums = {"fitted": fitted * weights, "observed": regression.outcome * weights}
        table = pd.DataFrame({name: np.bincount(bins, values) for name, values in sums.items()})
        return table[mass > 0].div(mass[mass > 0], axis=0).reset_index(drop=True)

    def selected_terms(self, name: str) -> pd.DataFrame | None:
        """Give the terms that any fold's linear fit holds, the most often selected first."""
        linear = [
            f.coefficients for f in self.member[name].functions if isinstance(f, LinearFunction)
        ]
        if not linear:
            return None
        fits = np.concatenate(linear)
        dictionary = self._study.dictionary
        table = pd.DataFrame(
            {"selected": (fits != 0).mean(axis=0), "coefficient": fits.mean(axis=0)},
            pd.Index(dictionary.names(), name="term"),
        ).assign(penalized=~dictionary.free)
        return table[table["selected"] > 0].sort_values("selected", ascending=False, kind="stable")

    def balance(self) -> pd.DataFrame:
        """Give a row for each control, in its standard deviations.

        The representer satisfies E[α·s] = E[m(W, s)] for every control s. The gap between the sides
        is the difference in means between arms, or a continuous treatment's covariance with s.
        """
        study, representer, probe = self._study, self._representer, 0
        dictionary, functional = study.dictionary, representer.functional
        if is_smoothed_along_its_axis(self.member.estimand):
            # Redrawing a treatment leaves each control's mean alone, and removes their covariance.
            own_terms = [t for t in dictionary.moving.terms if t.variables == set(functional.moves)]
            if own_terms:  # a dictionary as written may hold the treatment in products alone
                probe = int(dictionary.moving.positions(own_terms[0])[0])
        mass = self._weights * self._tilt
        passed = np.column_stack([averaged(representer.values), mass, study.learned_from])
        sums = study.total(partial(_sums, representer.nuisance, self._slopes, probe), passed)
        means = sums / sums[2, 0]
        (centre, contrast, square), own = means[2:], study.weight_of(functional)
        share = 1.0 if own is None else float(np.average(own, weights=mass))
        gaps = means[:2] - share * study.other_totals(functional)[0]
        in_means = functional in study.other_samples or self.member.arms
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


def _sums(
    representer: Nuisance, slopes: np.ndarray, probe: int, block: Block, passed: np.ndarray
) -> np.ndarray:
    """Sum each static column times the gaps before and after, one, the contrast, and itself."""
    (alpha, mass, used), t = passed.T, block.moving[probe]
    drive = block.drive(representer)[probe]
    before = used * (slopes @ block.moving) * t - drive
    factors = np.array([before, alpha * t - drive, np.ones(block.n), before**2]) * mass
    return np.vstack([(block.static @ factors.T).T, (block.static * block.static) @ mass])
