"""The estimands whose rows are means of a score: overall, by group, or along a curve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rieszreg.crossfit.second_stage import SecondStage, cross_fitted
from rieszreg.estimand import curves, scales
from rieszreg.estimand.contract import Estimand, Fitted, Pool
from rieszreg.estimand.design import REFERENCE
from rieszreg.estimand.labels import Section
from rieszreg.estimand.means import averages
from rieszreg.estimand.queries import unstratified
from rieszreg.inference.scores import Score, averaged
from rieszreg.learners.nuisances import Functional
from rieszreg.overlap.propensity import odds_against


@dataclass(frozen=True, eq=False, kw_only=True)
class Average(Estimand):
    """A subclass gives its `moments`, and gets by=, tilt= and along=."""

    def sections(self, pool: Pool) -> Iterator[Section]:
        if self.design.scale is not None:
            yield from scales.sections(pool)
        elif self.localization.along is None:
            yield averages(pool)
        else:
            yield from curves.sections(self, pool)


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearFunctional(Average):
    """θ = E[m(W, γ)] / E[weight], from the nuisances named "regression" and "representer".

    It has an effect for each row, and omitted-variable bounds.
    """

    def moments(self, fitted: Fitted) -> Sequence[Score]:
        weight = fitted.study.weight_of(fitted["representer"].functional)
        return [fitted.over(None if weight is None else weight[None])]

    def reference(self, pool: Pool) -> Score:
        return pool.pooled(self.reference_of)

    def reference_of(self, fitted: Fitted) -> Score:
        """It has the representer named REFERENCE, or else is the mean of the outcome as it is."""
        own = fitted.score()
        if REFERENCE in fitted.fits:
            term, weights = fitted.term(representer=REFERENCE), fitted[REFERENCE]
            own = replace(own, outside=fitted["regression"].outside(weights.functional))
            return replace(own, numerator=term, representer=weights.outcome_weights)
        observed = np.broadcast_to(own.masses * own.outcome, own.numerator.shape)
        return replace(own, numerator=observed, representer=own.masses)

    def row_effect(self) -> Functional:
        return replace(unstratified(self).nuisances.functionals[0], weight=None)

    def unit_change(self, fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        representer = fitted["representer"]
        functional, offsets = representer.functional, representer.mean_offsets
        pieces = functional.pieces(fitted.study.sample.gather(functional.columns))
        values = averaged(representer.at_pieces(functional)) - offsets
        terms = [piece.coefficient * at for piece, at in zip(pieces, values, strict=True)]
        return averaged(representer.values) - offsets, np.sum(terms, axis=0)

    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        return fitted.residuals(estimate)

    def second_moments(self, fitted: Fitted, refine: bool) -> np.ndarray:
        if self.design.arm_effects is not None:
            return fitted["representer"].outcome_weights ** 2
        stage = SecondStage(cross_fitted(fitted["representer"], fitted["regression"].splits))
        if fitted.study.effects is not None:
            # A bent or clipped α̂ would leave the functions in which the fixed effects add.
            return stage.second_moments(lambda values, arm: values)
        odds = partial(odds_against, fitted.study)
        moments = stage.second_moments(stage.refined(odds) if refine else stage.clipped)
        # Rows that enter by their own outcome lie in an arm that the pieces do not reach.
        return moments + fitted["representer"].direct ** 2

    def unadjusted_loss(self, fitted: Fitted, tilt: np.ndarray, mass: float, loss: float) -> float:
        direct = tilt * fitted["representer"].direct
        return float(loss - np.average(direct**2, weights=fitted.study.weights)) / mass**2
