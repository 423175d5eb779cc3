"""Turning an average over the data's rows into one over the rows of another frame."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.queries import with_design, with_wording
from rieszreg.learners.nuisances import Functional, Nuisance, Piece, Representer

_NOTE = (
    "The effect is averaged over the other sample, whose noise is counted. That assumes that rows "
    "with the same controls have the same effect in both."
)


def _elsewhere(nuisance: Nuisance) -> Nuisance:
    if not isinstance(nuisance, Representer):
        return nuisance
    pieces = nuisance.functional.form({})
    # The data's own rows add nothing, but their pieces still name the arms.
    functional = Functional.of(*(Piece(0.0, piece.changes) for piece in pieces))
    return replace(nuisance, functional=replace(functional, outside=tuple(pieces)))


def averaged_over(estimand: Estimand, frame: Any) -> Estimand:
    """Average over `frame`, if there is one. The pieces must be the same on every row."""
    if frame is None:
        return estimand
    estimand = replace(estimand, nuisances=estimand.nuisances.mapped(_elsewhere))
    return with_wording(
        with_design(estimand, other_frames=((1.0, frame),), own_slopes=True),
        note=f"{estimand.wording.note} {_NOTE}".strip(),
        without_fixed_effects="the other sample has none of its own. List the factor in C().",
        no_curve="{call} has no curve along {variable}. Compare ranges of it, with by=.",
        no_row_effects="{call} is one average. Fit it without to=, and call predict(frame).",
    )
