"""The first stage of `pliv`: instruments net of the controls, combined for each treatment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rieszreg.crossfit.partialling import net_of_controls
from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal
from rieszreg.dictionary.matrices import lengths
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.pooling import too_few
from rieszreg.estimand.thin import for_each_group
from rieszreg.exceptions import ClustersError, DataError, MarkedClustersError, OverlapError, listing
from rieszreg.functionals.partially_linear import TREATMENT
from rieszreg.inference.combinations import FEW_INSTRUMENTS, Combination
from rieszreg.inference.influence import Estimates
from rieszreg.inference.means import projection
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
    heading: Heading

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
    coefficients: list[Estimates]  # on each treatment, if instruments are few and all rows count


class FirstStage(NamedTuple):
    groups: dict[str, GroupFindings]  # there are none with a lone instrument
    thin: dict[str, str]  # why a group has no first stage
    systems: dict[object, Any]  # those of several treatments, which are solved once for all


def first_stage(
    estimand: Estimand,
    treatments: Sequence[Endogenous],
    study: Study,
    variance: Variance,
    held_out: np.ndarray | None,
) -> tuple[np.ndarray, FirstStage]:
    """Take the controls out of the instruments within each group, and combine what is left.

    Give the instruments that result, over (treatments, rows), with what was found. Several
    instruments need `held_out`, the residuals of the outcome and of each treatment.
    """
    call, local, instruments = estimand.call, estimand.localization, estimand.design.instruments
    n, count = study.sample.n, width_of(instruments)
    weights = study.weights if local.tilt is None else study.weights * local.tilt
    # A lone instrument needs no first stage here, so it keeps what predicts only the treatment.
    amounts = [] if held_out is None else [estimand.design.columns[t.column] for t in treatments]
    values = np.vstack([*(z.matrix() for z in instruments), *amounts])
    values -= values.mean(axis=1, keepdims=True)
    index, varies = np.zeros((len(treatments), n)), np.zeros(count, bool)

    def fill(group: str) -> GroupFindings | None:
        rows = np.flatnonzero(local.rows_of(group, n))
        raw, root = values if len(rows) == n else values[:, rows], np.sqrt(weights[rows])
        where = f"{call} in the group {group}" if group else call
        if len(rows) < MIN_ROWS:
            raise DataError(f"{where} has {len(rows)} rows, and needs {MIN_ROWS}. Merge groups.")
        net, controls = net_of_controls(study, rows, weights[rows], raw, count)
        spread = np.array([line.var() if np.ptp(line) else np.inf for line in raw[:count]])
        kept = lengths(net[:count]) ** 2 > LEAST_VARIANCE * spread * len(rows)
        if not kept.any():
            raise OverlapError(
                f"{where} is not identified: the controls or fixed effects determine "
                f"{listing(z.label for z in instruments)}. {MUST_VARY}"
            )
        varies[kept] = True
        if held_out is None:
            _check_is_spread(weights[rows] * net[0] ** 2, rows, variance, where)
            index[0, rows] = net[0]
            return None

        usable, stages = net[:count], net[count:]
        coefficients = []
        is_whole = len(rows) == n and local.tilt is None and kept.all()
        if is_whole and count <= FEW_INSTRUMENTS and np.linalg.cond(np.corrcoef(usable)) <= 1e10:
            names = [name for z in instruments for name in z.names()]
            coefficients = [
                projection(Score(d[None], None), variance, usable, names) for d in stages
            ]

        net *= root
        usable = usable if kept.all() else usable[kept]
        combination = Combination(usable, stages, held_out[:, rows] * root, variance, rows)
        if len(stages) > 1:
            size = np.maximum(lengths(raw[count:] * root), TINY)[:, None]
            _check_is_identified(combination.rank, treatments, stages / size, where)
        strengths = combination.conditional_f(controls)
        agreement = combination.overidentification()
        _check_clusters(combination, variance, where)

        combined, slopes = combination.index(), np.zeros((len(stages), len(raw)))
        slopes[:, :count][:, kept] = combination.coefficients
        # Each treatment gets the combination that moves no other, in standard deviations.
        turn = np.linalg.inv(combined @ stages.T) if len(stages) > 1 else np.eye(1)
        turn /= np.sqrt([[np.cov(each, aweights=root**2)] for each in turn @ slopes @ raw])
        index[:, rows] = turn @ combined / root
        dependence = np.tensordot(turn, combination.dependence(), 1)
        return GroupFindings(combination.rank, strengths, agreement, dependence, coefficients)

    few = too_few(estimand, study)
    found, thin = for_each_group(fill, [g for g in local.group_labels if g not in few])
    ends = np.cumsum([instrument.width for instrument in instruments])
    for instrument, own in zip(instruments, np.split(varies, ends[:-1]), strict=True):
        if not own.any():
            raise OverlapError(
                f"In {call}, the controls or fixed effects determine the instrument "
                f"{instrument.label!r}. {MUST_VARY}"
            )
    return index, FirstStage({group: each for group, each in found.items() if each}, thin, {})


def _check_is_identified(
    rank: int, treatments: Sequence[Endogenous], left: np.ndarray, where: str
) -> None:
    """`left` is what the controls leave of the treatments, as lines of length one."""
    if rank < len(left):
        raise OverlapError(
            f"{where} has {len(left)} treatments, but its instruments vary in only "
            f"{rank} way{'s' * (rank > 1)} at given controls. Add instruments that restate "
            "neither each other nor the controls."
        )
    roots, vectors = np.linalg.eigh(left @ left.T)
    if roots[0] < ROUNDING:
        tied = (each.name for each in treatments if vectors[each.position, 0] ** 2 > ROUNDING)
        raise OverlapError(
            f"{where} is not identified: at given controls, a combination of "
            f"{listing(tied)} never varies. Remove one, or the control that ties them."
        )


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
