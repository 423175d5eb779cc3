"""The dose–response curve t ↦ E[γ(t, Z)]."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rieszreg.data.columns import show
from rieszreg.exceptions import FormulaError
from rieszreg.formula.expression import Expression
from rieszreg.functionals.definition import nuisances_of
from rieszreg.functionals.discrete import mean_at
from rieszreg.functionals.estimand import Estimand, Pool
from rieszreg.functionals.inputs import Inputs
from rieszreg.functionals.labels import Heading
from rieszreg.functionals.registry import builtin
from rieszreg.inference.curves import Localized, Traced
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional, Piece
from rieszreg.limits import MAX_NUMERIC_ARMS

_NODE_SHARES = np.r_[0, 0.005, 0.02, np.linspace(0.05, 0.95, 13), 0.98, 0.995, 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class DoseResponse(Estimand):
    """The functional is the mean of f with the dose redrawn on its own. Its pieces are f at the
    nodes, whose means trace the curve."""

    nodes: np.ndarray

    has_row_effects = False
    is_density_ratio = True
    stays_in_range = True

    def accept(self, given: dict[str, Expression]) -> dict[str, Expression]:
        (name,) = self.moves
        for key, value in given.items():
            if key == "along" or name in value.variables:
                raise FormulaError(
                    f"{key}={value.label} has no meaning for {self.call}, which is a curve in "
                    f"{name} already. Use by= or tilt= with another variable, or at=."
                )
        return given | {"along": Expression.column(name)}

    def changes(self, variable: Expression) -> bool:
        return False

    def curve(self, pool: Pool, score: Score, group: str) -> Localized:
        """Trace t ↦ the mean of γ(t, Z).

        The representer is a ratio of densities. Weighting rows by it makes Z independent of v, so
        the pseudo-outcome is the residual plus the traced mean (Kennedy and others, 2017). Both
        terms take γ̂ as linear between the nodes, so whatever it makes of v alone cancels.
        """
        regression, representer = pool.members[0]["regression"], pool.members[0]["representer"]
        tilt, nodes = self.localization.tilt, self.nodes
        share = pool.rows_of(group) * (1.0 if tilt is None else tilt)
        at_nodes = regression.at_pieces(representer.functional)
        weights = pool.sampling.weighted(share) / pool.sampling.weighted(share).sum()
        means, ratio = at_nodes @ weights, averaged(representer.values)
        ratio = np.maximum(ratio, 0.05 * np.mean(np.abs(ratio))) * share
        place, rows = np.interp(pool.v, nodes, np.arange(len(nodes))), np.arange(len(share))
        left = np.minimum(place.astype(int), len(nodes) - 2)
        low, high = (at_nodes[:, node, rows] - means[:, node] for node in (left, left + 1))
        numerator = ratio * (regression.outcome - low - (place - left) * (high - low))
        part = averaged(at_nodes) - averaged(means)[:, None]
        part *= weights
        traced = Score(numerator, ratio[None], outcome=regression.outcome, representer=ratio)
        return Traced(traced, nodes, part)


@builtin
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
    nuisances = nuisances_of(replace(Functional.of(*pieces), traced=True))
    return [DoseResponse(nuisances=nuisances, headings=(Heading(level=True),), nodes=nodes)]
