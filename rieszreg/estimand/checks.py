"""Checks that estimands choose from. Each refuses what would give a number that means nothing."""

from __future__ import annotations

from functools import partial

import numpy as np

from rieszreg.crossfit.study import Blocks, Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.data.sample import Sample
from rieszreg.dictionary.factors import treats_rows_alone
from rieszreg.exceptions import FormulaError, OverlapError, span
from rieszreg.learners.blocks import Block
from rieszreg.learners.nuisances import Functional, Representer
from rieszreg.limits import PROBE_ROWS, ROUNDING

OUTSIDE_SHARE = 0.25  # of the rows, that may lie outside the data's range
_FAR_SHARE = 0.01  # and that may lie a standard deviation beyond it


def check_within_range(name: str, moved: np.ndarray, observed: np.ndarray, call: str) -> None:
    """Refuse to extrapolate: straight tails carry a fit a little past the data, but not far."""
    low, high = observed.min(), observed.max()
    beyond = np.maximum(low - moved, moved - high) / (observed.std() or 1.0)
    outside = max(np.mean(beyond > 1e-3), beyond.clip(0).mean())  # one row may be far enough
    if outside > OUTSIDE_SHARE or np.mean(beyond > 1) > _FAR_SHARE:
        raise OverlapError(
            f"{call} needs {name} from {span(moved.min(), moved.max())}, but the data "
            f"run from {span(low, high)}, and {100 * np.mean(beyond > 0):.3g}% of rows fall "
            "outside. Look for a miscoded value, use a smaller change, or cap it at that range."
        )


def check_moves_within_range(study: Study, functional: Functional, call: str) -> None:
    for piece in functional.form(study.pilot_rows):
        for name, moved in piece.changes.items():
            if name not in study.arm_codes:
                observed = columns.numbers(study.sample.column(name), repr(name))
                check_within_range(name, np.atleast_1d(columns.numbers(moved)), observed, call)


def _is_zero(functional: Functional, blocks: Blocks) -> bool:
    for block, _ in blocks:
        drive = block.compact_drive(Representer(functional))
        if drive[np.unique(block.dictionary.pairs[:, 0])].any():
            return False
    return True


def check_functional(study: Study, functional: Functional, call: str, group: str) -> None:
    """Refuse a functional that carries no weight, is zero, or mixes rows."""
    weight = study.weight_of(functional)
    if weight is not None and not weight.any():
        where = f" where {group}" if group else ""
        raise FormulaError(
            f"{call} has no meaning{where}: none of the rows that it averages over carry weight. "
            "Use another variable in by= or tilt=."
        )
    # A functional may concern so few rows that the pilot has none of them.
    suspect = functional not in study.other_samples and _is_zero(functional, [(study.pilot, None)])
    if suspect and all(study.map(partial(_is_zero, functional), np.zeros(study.sample.n, bool))):
        raise FormulaError(
            f"{call} is zero on the whole dictionary, so there is nothing to estimate. It must "
            "change a variable that the dictionary holds; with 'as_written', list it after the '|'."
        )

    def drive(rows: Rows) -> np.ndarray:
        return Block(study.dictionary, rows).drive(Representer(functional))

    if functional.reads and not treats_rows_alone(drive, study.pilot_rows, functional.moves):
        raise FormulaError(
            f"The method does not cover {call}: it mixes rows, so that one row's value depends "
            "on the others. Compute any mean or quantile first, and pass it as a number."
        )


def check_moves_are_held(study: Study, functional: Functional, call: str) -> None:
    held = {name for term in study.dictionary.moving.terms for name in term.variables}
    if functional.moves and held.isdisjoint(functional.moves):
        raise FormulaError(
            f"{call} changes {functional.moves[0]!r}, which the dictionary lacks, so every value "
            "of it would give the same mean. With 'as_written', list it after the '|'."
        )


def ignores_a_constant(sample: Sample, functional: Functional) -> bool:
    """Tell whether adding a constant to the outcome leaves m as it is, on a spread of rows."""
    rows = sample.subset(np.arange(0, sample.n, sample.n // PROBE_ROWS + 1))
    values = rows.gather(functional.columns)
    terms = [piece.coefficient for piece in functional.pieces(values)]
    terms += [functional.direct(values)] if functional.direct else []
    return bool(np.all(np.abs(sum(terms)) <= ROUNDING * sum(map(np.abs, terms))))
