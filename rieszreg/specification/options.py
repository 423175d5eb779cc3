"""The options of a fit, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from rieszreg.crossfit.passes import Learners
from rieszreg.dictionary.build import STYLES
from rieszreg.estimand.registry import OPTIONS
from rieszreg.exceptions import RieszError, suggest
from rieszreg.learners.estimators import check_learner
from rieszreg.learners.selectors import Selector
from rieszreg.limits import MAX_COUNT, MAX_FOLDS

# What other packages call our options.
_ELSEWHERE = dict.fromkeys(["vce", "cov_type", "cov_kwds", "groups"], "cluster")
_ELSEWHERE |= {"random_state": "seed", "n_rep": "repeats", "cv": "folds"}


def unknown_option(name: str, known: Sequence[str]) -> RieszError:
    remedy = suggest(_ELSEWHERE.get(name, name), known)
    if name in (*OPTIONS, "ref", "link", "time", "unit", "cutoff"):
        remedy = f"It belongs to a call in the formula, so write {name}= inside its parentheses."
    return RieszError(f"{name}= is not an option of the fit. {remedy}")


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise RieszError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, choices))}.")


def check_count(name: str, value: Any, least: int, most: float, otherwise: str = "") -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        span = f"of at least {least}" if most == float("inf") else f"from {least} to {most:,}"
        raise RieszError(f"{name}={value!r} must be a whole number {span}{otherwise}.")


@dataclass(frozen=True)
class Options:
    missing: str
    dictionary: str
    folds: Any  # their number, or a column of labels
    repeats: int | str
    seed: int
    riesz: Selector
    regression: Any
    max_columns: int
    progress: bool | str
    trim: float | bool | None = None

    def __post_init__(self) -> None:
        _check_choice("missing", self.missing, ("drop", "raise", "indicator", "weight"))
        _check_choice("dictionary", self.dictionary, STYLES)
        _check_choice("progress", self.progress, ("auto", True, False))
        check_count("seed", self.seed, 0, float("inf"))
        check_count("max_columns", self.max_columns, 1, float("inf"))
        if not self.has_given_folds:
            check_count("folds", self.folds, 2, MAX_FOLDS, ", or the name of a column")
        if self.repeats != "auto":
            check_count("repeats", self.repeats, 1, MAX_COUNT, ", or 'auto'")
            if self.has_given_folds and self.repeats != 1:
                raise RieszError(
                    f"repeats={self.repeats} cannot redraw folds that a column fixes. "
                    "Leave one of the two out."
                )
        cutoff = isinstance(self.trim, Real) and 0 <= float(self.trim) < 0.5
        if not (cutoff or self.trim is None or self.trim is True):
            raise RieszError(
                f"trim={self.trim!r} must be a propensity score below 0.5, such as 0.05 to keep "
                "scores from 0.05 to 0.95, or True to have one chosen."
            )
        if not isinstance(self.riesz, Selector):
            raise RieszError(
                f"riesz= must be rieszreg.Lasso() or rieszreg.Dantzig(), not {self.riesz!r} from "
                f"{type(self.riesz).__module__}. Other learners can serve as regression=."
            )
        if not isinstance(self.regression, Selector):
            check_learner(self.regression)

    @property
    def has_given_folds(self) -> bool:
        return isinstance(self.folds, str) or np.ndim(self.folds) > 0

    @property
    def learners(self) -> Learners:
        return Learners(self.riesz, self.regression, self.seed)

    @property
    def fits_all_rows(self) -> bool:
        """It tells whether both functions have a fit on all rows, on which an average rests."""
        return self.riesz.is_dense and isinstance(self.regression, Selector)

    @property
    def method(self) -> str:
        own = isinstance(self.regression, Selector)
        regression = str(self.regression) if own else type(self.regression).__name__
        return regression if regression == str(self.riesz) else f"{self.riesz}; {regression}"
