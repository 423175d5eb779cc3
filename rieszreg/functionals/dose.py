"""The dose–response curve t ↦ E[γ(t, Z)].

The residual plus the mean of γ̂(d, Z) over Z is smoothed, weighted by the representer of redrawing
d. The noise of that mean is counted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rieszreg.data.columns import show
from rieszreg.estimand import curves
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.contract import Estimand, Pool
from rieszreg.estimand.design import NO_ROW_EFFECTS, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.labels import Heading, Section
from rieszreg.estimand.registry import builtin
from rieszreg.functionals.discrete import mean_at
from rieszreg.inference.influence import Estimates
from rieszreg.inference.scores import Score, averaged
from rieszreg.inference.smoothing import Smoother
from rieszreg.learners.nuisances import Functional, Piece
from rieszreg.limits import MAX_NUMERIC_ARMS

_NODE_SHARES = np.r_[0, 0.005, 0.02, np.linspace(0.05, 0.95, 13), 0.98, 0.995, 1]


@dataclass(frozen=True, kw_only=True)
class Traced(curves.Unmoved):
    """The score holds a mean that the pieces trace at some nodes. That mean is estimated too,
    which adds variance (Takatsu and Westling, 2025)."""

    nodes: np.ndarray
    part: np.ndarray  # each row's influence on the mean at each node

    def estimates(self, smoother: Smoother) -> Estimates:
        local = super().estimates(smoother)
        mix = [np.interp(smoother.points, self.nodes, unit) for unit in np.eye(len(self.nodes))]
        return replace(local, parts=[*local.parts, (np.transpose(mix), self.part)])


@dataclass(frozen=True, eq=False, kw_only=True)
class DoseResponse(LinearFunctional):
    """The functional is the mean of f with the dose redrawn on its own. Its pieces are f at the
    nodes, whose means trace the curve."""

    nodes: np.ndarray

    def sections(self, pool: Pool) -> Iterator[Section]:
        return curves.sections(self, pool, self._traced)

    def _traced(self, pool: Pool, score: Score, group: str) -> Traced:
        """Trace t ↦ the mean of γ(t, Z).

        The representer is a ratio of densities. Weighting rows by it makes Z independent of v, so
        the pseudo-outcome is the residual plus the traced mean (Kennedy and others, 2017). Both
        terms take γ̂ as linear between the nodes, so whatever it makes of v alone cancels.
        """
        regression, representer = pool.members[0]["regression"], pool.members[0]["representer"]
        tilt, nodes = self.localization.tilt, self.nodes
        share = pool.rows_of(group) * (1.0 if tilt is None else tilt)
        at_nodes = regression.at_pieces(representer.functional)
        weights = pool.variance.weighted(share) / pool.variance.weighted(share).sum()
        means, ratio = at_nodes @ weights, averaged(representer.values)
        ratio = np.maximum(ratio, 0.05 * np.mean(np.abs(ratio))) * share
        ratio *= representer.study.learned_from
        place, rows = np.interp(pool.v, nodes, np.arange(len(nodes))), np.arange(len(share))
        left = np.minimum(place.astype(int), len(nodes) - 2)
        low, high = (at_nodes[:, node, rows] - means[:, node] for node in (left, left + 1))
        numerator = ratio * (regression.outcome - low - (place - left) * (high - low))
        part = averaged(at_nodes) - averaged(means)[:, None]
        part *= weights
        traced = Score(numerator, ratio[None], outcome=regression.outcome, representer=ratio)
        return Traced(traced, nodes=nodes, part=part)


@builtin(
    "",
    "Mean outcome",
    meaning="Each point is the mean of {outcome}, had all rows that amount of {d}. It is causal "
    "if {d} is as good as random{given}.",
)
def dose(data: Inputs, d: Any) -> list[Estimand]:
    """A dose with few values has an average potential outcome at each, and any other a curve."""
    name = data.name(d)
    values = data.numbers(name)
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= MAX_NUMERIC_ARMS:
        return [
            mean_at(name, arm, Heading(f"{name}={show(level)}", point=float(level), axis=name))
            for arm, level in zip(sorted(data.arms(d).levels), levels, strict=True)
        ]
    nodes = levels
    if len(levels) > len(_NODE_SHARES) + 1:
        # A common value counts for just enough to get a node, which leaves nodes for the rest.
        spread = np.repeat(levels, np.minimum(counts, len(values) // 15 + 1))
        nodes = np.unique(np.r_[np.quantile(spread, _NODE_SHARES, method="nearest"), levels[1]])
    every = slice(None, None, len(values) // 100_000 + 1)
    weights = None if data.weights is None else data.weights[every]
    hats = (np.interp(values[every], nodes, unit) for unit in np.eye(len(nodes)))
    shares = [np.average(hat, weights=weights) for hat in hats]
    pieces = [Piece(share, {name: node}) for share, node in zip(shares, nodes, strict=True)]
    curve = DoseResponse(
        nuisances=nuisances_of(replace(Functional.of(*pieces), traced=True)),
        headings=(Heading(level=True),),
        design=Design(absorbs_controls=False, own_axis=name, stays_in_range=True),
        wording=Wording(no_row_effects=NO_ROW_EFFECTS),
        nodes=nodes,
    )
    return [curve]
