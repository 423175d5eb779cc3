"""Derivatives of a user's function of the estimates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.exceptions import RieszError, listing


def _evaluate(function: Any, params: pd.Series, name: str | None) -> pd.Series:
    value: Any
    try:
        with np.errstate(all="ignore"):
            if isinstance(function, Mapping):
                value = {label: each(params.copy()) for label, each in function.items()}
            else:
                value = function(params.copy())
        if np.ndim(value) == 0 and not isinstance(value, Mapping):
            own = getattr(function, "__name__", "")
            value = {name or (own if own.isidentifier() else "transform"): value}
        values = pd.Series(value, dtype=float)
    except Exception as error:
        raise RieszError(
            f"The transform failed ({type(error).__name__}: {error}). Pass a function of a Series "
            f"with the rows {listing(params.index)}, as in lambda p: p.iloc[1] / p.iloc[0]."
        ) from error
    if not len(values) or not np.isfinite(values).all():
        raise RieszError("The transform is not finite at the estimates. Check any log or ratio.")
    return values.set_axis([name]) if name and len(values) == 1 else values


def delta_method(
    function: Any, params: pd.Series, se: np.ndarray, name: str | None
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The labels, values and Jacobian of the function at the estimates."""
    values = _evaluate(function, params, name)
    size = np.abs(params.to_numpy())
    steps = np.maximum(1e-5 * np.where(size > 0, np.minimum(size, se), se), 1e-8 * size + 1e-300)
    slopes = [
        (_evaluate(function, params + step, name) - _evaluate(function, params - step, name))
        / (2 * step.sum())
        for step in np.diag(steps)
    ]
    if not np.any(slopes):
        raise RieszError(
            "The transform does not vary with the estimates, so it has no standard error. "
            "Use a smooth function, without rounding or comparisons."
        )
    return [str(label) for label in values.index], values.to_numpy(), np.column_stack(slopes)
