"""The first stage of `pliv`: instruments net of the controls, combined for each treatment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rieszreg.crossfit.partialling import net_of_controls
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal
from rieszreg.dictionary.matrices import lengths
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.instruments import Instrument, width_of
from rieszreg.estimand.pooling import too_few
from rieszreg.estimand.thin import for_each_group
from rieszreg.exceptions import ClustersError, DataError, MarkedClustersError, OverlapError, listing
from rieszreg.functionals.partially_linear import TREATMENT
from rieszreg.inference.combinations import FEW_INSTRUMENTS, Combination
from rieszreg.inference.influence import Estimates
from rieszreg.inference.means import projection
from rieszreg.inference.relevance import InstrumentChecks
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.limits import MIN_ROWS, ROUNDING, TINY
from rieszreg.overlap.amounts import LEAST_VARIANCE

_OWN_SHARE = 0.6  # of the first stage, that clusters may learn from themselves alone
MUST_VARY = (
    "An instrument must vary among rows with the same controls, and cannot be one of them. "
    "If it marks a threshold in a control, use rd(score, cutoff=..., treatment=...). Otherwise, "
    "remove it from the instruments, or remove what restates it from the controls."
)


class Endogenous(NamedTuple):
    """A treatment that is instrumented."""

    name: str
    position: int  # in its call

    @property
    def column(self) -> str:
        return f"{TREATMENT} {self.position}" if self.position else TREATMENT

    @property
    def instrument(self) -> str:
        """It names the column of its only instrument, or of its combination of several."""
        return internal(f"instrument {self.position}")


class GroupFindings(NamedTuple):
    """It is what combining the instruments found in one group."""

    rank: int
    effective_f: np.ndarray  # of each treatment, given the others
    overidentification: float
    dependence: np.ndarray  # see `Combination.dependence`


class FirstStage(NamedTuple):
    """It is what combining several instruments found. With one, it has no groups."""

    groups: Mapping[str, GroupFindings] = {}
    coefficients: Sequence[Estimates] = ()  # on each treatment, where the instruments are few
    thin: Mapping[str, str] = {}  # why a group has no first stage


@dataclass(frozen=True)
class Combining:
    """It takes the controls out of the instruments within each group, and combines what is left."""

    estimand: Estimand
    treatments: tuple[Endogenous, ...]
    study: Study
    variance: Variance

    @property
    def instruments(self) -> tuple[Instrument, ...]:
        return self.estimand.design.instruments

    def run(self, held_out: np.ndarray | None) -> tuple[np.ndarray, FirstStage]:
        """Give the instruments that result, over (treatments, rows), with what was found.

        Several instruments need `held_out`, the residuals of the outcome and of each treatment.
        """
        study, variance, call = self.study, self.variance, self.estimand.call
        local, n = self.estimand.localization, study.sample.n
        weights = study.weights if local.tilt is None else study.weights * local.tilt
        # A lone instrument needs no first stage here, so it keeps what predicts only the treatment.
        design, count = self.estimand.design, width_of(self.instruments)
        treatments = [] if held_out is None else [design.columns[t.column] for t in self.treatments]
        values = np.vstack([*(z.matrix() for z in self.instruments), *treatments])
        values -= values.mean(axis=1, keepdims=True)
        index, varies = np.zeros((len(self.treatments), n)), np.zeros(count, bool)

        def fill(group: str) -> tuple[GroupFindings | None, Sequence[Estimates]]:
            rows = np.flatnonzero(local.rows_of(group, n))
            raw, root = values if len(rows) == n else values[:, rows], np.sqrt(weights[rows])
            where = f"{call} in the group {group}" if group else call
            net, controls, kept = self._net_of_controls(rows, weights[rows], raw, where)
            varies[kept] = True
            if held_out is None:
                _check_is_spread(weights[rows] * net[0] ** 2, rows, variance, where)
                index[0, rows] = net[0]
                return None, ()
            whole = len(rows) == n and local.tilt is None and kept.all()
            coefficients = self._each_coefficient(net[:count], net[count:]) if whole else ()
            net *= root
            usable, stages = net[:count] if kept.all() else net[:count][kept], net[count:]
            blocks = [codes[rows] for codes in variance.clusters]
            residuals, absorbed = held_out[:, rows] * root, variance.absorbed * len(rows) / n
            combination = Combination(usable, stages, residuals, blocks, absorbed)
            if len(stages) > 1:
                size = np.maximum(lengths(raw[count:] * root), TINY)[:, None]
                self._check_is_identified(combination.rank, stages / size, where)
            checks = InstrumentChecks(usable, combination.orthonormal, variance, rows)
            units = min(*variance.counts_among(rows), len(rows), variance.df + 1)
            is_testable = len(stages) < combination.rank <= units / 2
            strengths, agreement = checks.conditional_f(stages, controls), np.nan
            if is_testable:
                agreement = checks.overidentification(residuals, combination.products)
            _check_clusters(combination, variance, where)
            combined, slopes = combination.index(), np.zeros((len(stages), len(raw)))
            slopes[:, :count][:, kept] = combination.coefficients
            # Each treatment gets the combination that moves no other, in standard deviations.
            turn = np.linalg.inv(combined @ stages.T) if len(stages) > 1 else np.eye(1)
            turn /= np.sqrt([np.cov(each, aweights=root**2) for each in turn @ slopes @ raw])[
                :, None
            ]
            index[:, rows] = turn @ combined / root
            dependence = np.tensordot(turn, combination.dependence(), 1)
            return GroupFindings(combination.rank, strengths, agreement, dependence), coefficients

        few = too_few(self.estimand, study)
        found, thin = for_each_group(fill, [g for g in local.group_labels if g not in few])
        self._check_each_varies(varies)
        groups = {group: each for group, (each, _) in found.items() if each}
        return index, FirstStage(groups, next(iter(found.values()))[1], thin)

    def _net_of_controls(
        self, rows: np.ndarray, weights: np.ndarray, raw: np.ndarray, where: str
    ) -> tuple[np.ndarray, int, np.ndarray]:
        """Give the residuals, the number of controls, and the instruments that still vary."""
        if len(rows) < MIN_ROWS:
            raise DataError(f"{where} has {len(rows)} rows, and needs {MIN_ROWS}. Merge groups.")
        count = width_of(self.instruments)
        net, controls = net_of_controls(self.study, rows, weights, raw, count)
        left = np.einsum("kn,kn->k", net, net)
        spread = np.array([line.var() * len(rows) if np.ptp(line) else np.inf for line in raw])
        kept = (left > LEAST_VARIANCE * spread)[:count]
        if not kept.any():
            names = listing(instrument.label for instrument in self.instruments)
            raise OverlapError(
                f"{where} is not identified: the controls or fixed effects determine "
                f"{names}. {MUST_VARY}"
            )
        return net, controls, kept

    def _check_each_varies(self, varies: np.ndarray) -> None:
        ends = np.cumsum([instrument.width for instrument in self.instruments])
        for instrument, own in zip(self.instruments, np.split(varies, ends[:-1]), strict=True):
            if not own.any():
                raise OverlapError(
                    f"In {self.estimand.call}, the controls or fixed effects determine the "
                    f"instrument {instrument.label!r}. {MUST_VARY}"
                )

    def _check_is_identified(self, rank: int, treatments: np.ndarray, where: str) -> None:
        """`treatments` are what the controls leave of lines of length one."""
        if rank < len(treatments):
            raise OverlapError(
                f"{where} has {len(treatments)} treatments, but its instruments vary in only "
                f"{rank} way{'s' * (rank > 1)} at given controls. Add instruments that restate "
                "neither each other nor the controls."
            )
        roots, vectors = np.linalg.eigh(treatments @ treatments.T)
        if roots[0] < ROUNDING:
            tied = (t.name for t in self.treatments if vectors[t.position, 0] ** 2 > ROUNDING)
            raise OverlapError(
                f"{where} is not identified: at given controls, a combination of "
                f"{listing(tied)} never varies. Remove one, or the control that ties them."
            )

    def _each_coefficient(self, net: np.ndarray, treatments: np.ndarray) -> list[Estimates]:
        if len(net) > FEW_INSTRUMENTS or np.linalg.cond(np.corrcoef(net)) > 1e10:
            return []
        names = [name for instrument in self.instruments for name in instrument.names()]
        return [projection(Score(d[None], None), self.variance, net, names) for d in treatments]


def _check_clusters(combination: Combination, variance: Variance, where: str) -> None:
    shares = combination.own_shares() if combination.rank > 1 else []
    for share, name in zip(shares, variance.cluster_names, strict=False):
        if share > _OWN_SHARE:
            raise MarkedClustersError(
                f"{where} is not identified with clusters of {name}: each "
                "instrument varies in one cluster only, or marks it, so its effect cannot be "
                "told from that cluster's own noise. Cluster at the level at which the "
                "instrument is assigned, such as the case or the shift, and not by judge."
            )


def _check_is_spread(squares: np.ndarray, rows: np.ndarray, variance: Variance, where: str) -> None:
    """Refuse an instrument whose variation lies in too few units to measure their noise."""
    for way in variance.ways:
        if found := variance.dominant(squares, rows, way, 2):
            raise ClustersError(
                f"{where} rests on one or two rows or clusters, too few to measure its noise: "
                f"{found[0]} holds {found[1]:.0%} of the instrument's variation. Check the "
                "instrument for a code such as 999999, or use data in which it varies more widely."
            )
