"""The small-sample correction of an estimate that rests on few rows, clusters or events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rieszreg.exceptions import ClustersError, DataError
from rieszreg.inference.influence import Correction, Estimates, Spread, Way, bessel, corrections_of
from rieszreg.inference.notes import Advice
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance, covering_df
from rieszreg.limits import DOMINANT, MOST_NOTES, PROBE_ROWS, ROUNDING, TINY

_SLIGHT = 0.01  # where no leverage is larger, the plain covariance stands
_ALIKE = 0.75  # and so it does where the effective units are this share of them all
_PLENTY_OF_EVENTS, _PLENTY_IF_ABSORBED = 50, 10
# With fixed effects, readers expect the textbook standard error. It stands unless a unit has this
# leverage, and so do its degrees of freedom unless fewer units than this count.
_DOMINATING, _PLENTY_OF_UNITS = 0.25, 30
_USUAL_SHARE = 0.2  # of the rows; an outcome with no value so common has no events


def left_by(leverage: np.ndarray) -> np.ndarray:
    """Give what a fit leaves of a row's error. As in HC3, a residual is divided by it."""
    return 1 - leverage.clip(0, DOMINANT)


@dataclass(frozen=True)
class Events:
    """The rows whose outcome departs from its usual value, such as the ones among zeros."""

    happened: np.ndarray
    size: float  # of the mean departure
    direction: float  # from -1 if all are downward to 1 if all are upward
    binary: bool
    clump: float  # how many come together in a cluster
    plenty: int  # of events in an arm, at which no adjustment is left

    @classmethod
    def of(cls, outcome: np.ndarray, variance: Variance) -> Events | None:
        values, counts = np.unique(outcome[:: len(outcome) // PROBE_ROWS + 1], return_counts=True)
        if counts.max() < _USUAL_SHARE * counts.sum():
            return None
        usual = values[counts.argmax()]
        happened = outcome != usual
        jumps = outcome[happened] - usual
        if not len(jumps):
            return None
        rate, size, clump = happened.mean(), np.abs(jumps).mean(), 1.0
        for cluster in () if variance.absorbed else variance.clusters:  # a unit's own rate cancels
            excess = np.bincount(cluster, happened - rate)
            clump = max(clump, excess @ excess / (len(jumps) * (1 - rate)))
        plenty = _PLENTY_IF_ABSORBED if variance.absorbed else _PLENTY_OF_EVENTS
        return cls(happened, size, jumps.mean() / size, np.ptp(jumps) == 0, clump, plenty)

    def pull(self, rows: np.ndarray | slice, arm: np.ndarray) -> float:
        """Tell how far one more event and one more non-event move the sum of arm × outcome.

        This is Agresti and Caffo's (2000) adjustment at the arm's effective size. It fades to
        nothing as events become plenty.
        """
        total = arm.sum()
        count = max(total**2 / (arm @ arm) / self.clump, 1.0)
        rate = arm @ self.happened[rows] / total
        if rate > 0.5 and not self.binary:
            return 0.0
        added = max(1 - count * min(rate, 1 - rate) / self.plenty, 0.0)
        return total * self.size * added * (1 - 2 * rate) / (count + 2 * added)


def _degrees_of_freedom(*parts: np.ndarray) -> float:
    """Welch's, for a sum of weighted means that each have Kish's effective number of units."""
    variances = np.array([part @ part for part in parts])
    counts = np.array([part.sum() for part in parts]) ** 2 / variances
    counts *= [1 - 1 / np.count_nonzero(part) for part in parts]
    shares = variances / variances.sum()
    return float(1 / np.sum(shares**2 / np.maximum(counts, 1)))


def _arms(loadings: np.ndarray) -> dict[int, np.ndarray]:
    """Give the sizes of the loadings of each sign. A few stray signs do not make an arm."""
    arms = {sign: np.maximum(sign * loadings, 0) for sign in (1, -1)}
    total = sum(arm.sum() for arm in arms.values())
    return {sign: arm for sign, arm in arms.items() if arm.sum() > 0.05 * total}


class Corrector:
    """It finds the `Correction` of each estimate that is a weighted sum of one score."""

    def __init__(self, score: Score, variance: Variance, by_row: bool = True) -> None:
        """Without `by_row`, the influence already allows for the leverage of single rows."""
        self._variance, self._by_row, self._representer = variance, by_row, score.representer
        self._denominator = None if score.instrumented else score.mean_denominator()
        self._events = None if score.outcome is None else Events.of(score.outcome, variance)
        self._even = variance.weights is None and not variance.clusters and self._events is None

    def __call__(
        self,
        label: str,
        rows: np.ndarray | slice,
        weights: np.ndarray,
        masses: np.ndarray | None = None,
    ) -> Correction:
        """The estimate is weights @ numerator[rows], where a slice stands for all rows.

        A row's leverage is its share of masses × denominator, and the masses are by default the
        weights. The two arms are the rows whose outcomes enter with each sign.
        """
        variance = self._variance
        if variance.plain or (self._even and (self._denominator is None or not self._by_row)):
            return Correction()
        leverage = self.leverage(label, rows, weights if masses is None else masses)
        if len(weights) > 2 * PROBE_ROWS and self._is_ample(rows, weights, leverage):
            return Correction()
        arms = {}
        if self._representer is not None and not self._even:
            arms = _arms(weights * self._representer[rows])
        factors, df = {}, np.inf
        for way in variance.ways:
            own = variance.totals(leverage, rows, way)
            in_arms = [variance.totals(arm, rows, way) for arm in arms.values()]
            effective = min(_degrees_of_freedom(own), _degrees_of_freedom(*in_arms or [own]))
            count = variance.n if way is None else variance.cluster_counts[way]
            if effective >= _ALIKE * (count - 1):
                continue
            is_textbook = variance.absorbed and own.max() <= _DOMINATING
            if variance.absorbed:
                scale = np.sqrt(bessel(count)) if is_textbook else 1 / np.maximum(1 - own, ROUNDING)
                effective = self._matching_df(rows, weights, way, scale)
            df = min(df, effective)
            if way is None and in_arms:
                # A heavy row also sways its arm's regression, which the other folds rely on.
                own = np.maximum(own, np.minimum(sum(arm / arm.sum() for arm in in_arms), 0.5))
            is_slight = own.max() <= _SLIGHT + ROUNDING  # as with just 100 equal units
            if not (is_textbook or is_slight) and (way is not None or self._by_row):
                units = np.flatnonzero(own)
                factor = np.sqrt(1 - 1 / max(len(units), 2)) / np.maximum(1 - own[units], ROUNDING)
                factors[way] = (np.arange(count)[rows][units] if way is None else units), factor
        if self._events is None:
            return Correction(factors, df)
        pulls = np.array([sign * self._events.pull(rows, arm) for sign, arm in arms.items()])
        return Correction(factors, df, self._events.direction * pulls.sum(), pulls @ pulls)

    def _matching_df(
        self, rows: np.ndarray | slice, weights: np.ndarray, way: Way, factor: np.ndarray
    ) -> float:
        """Give the degrees of freedom that make a 95% interval cover for like, independent errors.

        `factor` scales the units' residuals. The variance then has Bell and McCaffrey's (2002)
        degrees of freedom, which are lowered to allow for any shortfall in its mean.
        """
        alpha = 1.0 if self._representer is None else self._representer[rows]
        leverage = self._variance.totals(np.abs(weights) * alpha**2, rows, way)
        noise = self._variance.totals((weights * alpha) ** 2, rows, way)
        if np.count_nonzero(noise) < 2:  # as where two rules differ in one unit alone
            return 1.0
        h, v = leverage / leverage.sum(), noise / noise.sum()
        h, u, v = h * factor, (h / 2 - v) * factor, v * factor**2  # the covariance is v + hu′ + uh′
        mean = v.sum() + 2 * h @ u
        df = mean**2 / (v @ v + 4 * (v * h) @ u + 2 * (h @ h) * (u @ u) + 2 * (h @ u) ** 2)
        return float(covering_df(max(df, 2), min(mean, 1))) if df < _PLENTY_OF_UNITS else np.inf

    def leverage(self, label: str, rows: np.ndarray | slice, masses: np.ndarray) -> np.ndarray:
        """Give each row's, and refuse an estimate that a row or two, or one cluster, decide."""
        variance = self._variance
        if self._denominator is not None:
            if variance.weights is not None:  # a fit on all rows hides a heavy row's denominator
                self._check_rows(label, rows, masses * (self._denominator[rows] != 0))
            masses = masses * self._denominator[rows]
        leverage = masses / masses.sum()
        if variance.weights is not None:
            self._check_rows(label, rows, leverage)
        for way in range(len(variance.clusters)):
            if found := variance.dominant(leverage, rows, way, 1):
                raise ClustersError(
                    f"{label} rests on one cluster, too few to measure its noise: {found[0]} has "
                    f"{found[1]:.1%} of the weight. Add clusters like it, leave it out, or cluster "
                    "at a finer level if its parts are independent."
                )
        return leverage

    def _check_rows(self, label: str, rows: np.ndarray | slice, weights: np.ndarray) -> None:
        if found := self._variance.dominant(weights, rows, None, 2):
            raise DataError(
                f"{label} rests on a row or two, too few to measure its noise: {found[0]} has "
                f"{found[1]:.1%} of the weight. Check weights= for a code such as 999999, cap the "
                "largest weights, or merge small groups."
            )

    @cached_property
    def _peak(self) -> float:
        """It gives how many times its leverage a unit's share of an arm can be, roughly."""
        if self._representer is None:
            return 1.0
        sizes = np.abs(self._representer)
        return 2 * sizes.max() / max(sizes.mean(), TINY)

    def _is_ample(
        self, rows: np.ndarray | slice, weights: np.ndarray, leverage: np.ndarray
    ) -> bool:
        """Tell quickly whether a large sample needs no correction."""
        largest = max(self._variance.totals(leverage, rows, w).max() for w in self._variance.ways)
        if largest * self._peak > _SLIGHT:
            return False
        if self._events is None or self._representer is None:
            return True
        # If some of the rows have plenty of events, so do all. A stride could miss an arm.
        some = np.random.default_rng(0).choice(len(weights), PROBE_ROWS, replace=False)
        probed = some if isinstance(rows, slice) else rows[some]
        arms = _arms(weights[some] * self._representer[probed])
        return not any(self._events.pull(probed, arm) for arm in arms.values())


def small_sample_notes(
    groups: Sequence[Estimates], variance: Variance, spread: Spread, labels: Mapping[int, str]
) -> list[str]:
    """Name each row or cluster that holds most of the variance of some estimate.

    `labels` holds the estimates to speak of, under their positions.
    """
    corrections = corrections_of(groups)
    lines = [(group, j) for group in groups for j in range(len(group.values))]
    notes: dict[str, str] = {}
    # A share above a half needs a sum of squared shares above a quarter, so most fits stop here.
    for k in [k for k in labels if spread.concentration[k] > 0.25]:
        group, j = lines[k]
        influence = group.line(j)
        for way in variance.ways:
            cluster = np.arange(variance.n) if way is None else variance.clusters[way]
            totals = np.bincount(cluster, influence)
            if way in corrections[k].factors:
                units, factor = corrections[k].factors[way]
                totals[units] *= factor
            unit = np.abs(totals).argmax()
            share = totals[unit] ** 2 / max(totals @ totals, spread.covariance[k, k])
            # Among a dozen units, one often holds half by chance.
            if share <= np.clip(10 / np.maximum(np.count_nonzero(totals), 1), 0.5, 0.8):
                continue
            within = influence * (cluster == unit)
            row = np.abs(within).argmax()
            name = variance.label(row, way)
            if way is not None and within[row] ** 2 > 0.5 * max(within.sum() ** 2, within @ within):
                name = f"{variance.label(row)}, in {name},"
            note = (
                f"On its own, {name} moves {labels[k]} by about {totals[unit]:.3g} and holds "
                f"{share:.0%} of its variance. Check its values."
            )
            notes.setdefault(name, Advice(note))
    found = list(notes.values())[:MOST_NOTES]
    if any(corrections[k].variance > 1e-3 * spread.covariance[k, k] for k in labels):
        found.append(
            "Events are few, so tests and intervals add up to one to each arm (Agresti–Caffo), "
            "and are not centred on the estimate."
        )
    return found
