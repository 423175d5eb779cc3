"""Contrasts. patsy computes them, but its classes are slow to import and do not pickle."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from rieszreg.data.columns import show


@dataclass(frozen=True)
class Coding:
    """This stands for patsy's class of the same name."""

    name: str
    omitted: Any = None  # a level, or its position
    scores: Any = None


CONTRASTS: dict[str, Any] = {
    "Treatment": lambda reference=None: Coding("Treatment", reference),
    "Sum": lambda omit=None: Coding("Sum", omit),  # each level against the mean of all
    "Helmert": lambda: Coding("Helmert"),  # against the mean of those before it
    "Diff": lambda: Coding("Diff"),  # against the next
    "Poly": lambda scores=None: Coding("Poly", scores=scores),  # orthogonal polynomials
}


def code(contrast: Any, levels: list[Any]) -> tuple[Any, list[str]]:
    """Turn a contrast, a matrix or None into a matrix of columns by levels, and their names."""
    if contrast is None:
        contrast = Coding("Treatment")
    elif callable(contrast):
        contrast = contrast()
    if isinstance(contrast, Coding):
        omitted = None if contrast.omitted is None else _position(contrast.omitted, levels)
        if contrast.name == "Treatment":  # the default stays sparse, where patsy's is dense
            others = np.delete(np.arange(len(levels)), omitted or 0)
            dummies = sparse.eye_array(len(levels), format="csr")[others]
            return dummies, [f"T.{show(levels[i])}" for i in others]
        import patsy

        options: dict[str, Any] = {} if omitted is None else {"omit": omitted}
        if contrast.scores is not None:
            options["scores"] = list(contrast.scores)  # patsy centres them in place
        contrast, levels = getattr(patsy, contrast.name)(**options), list(map(show, levels))
    if hasattr(contrast, "code_without_intercept"):
        with np.errstate(all="ignore"):
            contrast = contrast.code_without_intercept(levels)
    matrix = np.asarray(getattr(contrast, "matrix", contrast), float)
    if matrix.ndim != 2 or len(matrix) != len(levels) or not np.isfinite(matrix).all():
        raise ValueError("they need a row of finite numbers for each level")
    names = getattr(contrast, "column_suffixes", [f"custom{i}" for i in range(matrix.shape[1])])
    return matrix.T, [name.removeprefix("[").removesuffix("]") for name in names]


def _position(level: Any, levels: list[Any]) -> int:
    for known in (levels, list(map(show, levels))):
        if level in known:
            return known.index(level)
    if isinstance(level, Integral) and -len(levels) <= int(level) < len(levels):
        return int(level) % len(levels)
    raise ValueError(f"there is no level {level!r}")
