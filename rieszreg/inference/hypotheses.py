"""Tests of several estimates at once, and hypotheses written as text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtri

from rieszreg.exceptions import RieszError, listing
from rieszreg.inference.intervals import DRAWS, Inference, largest_statistics


@dataclass(frozen=True, repr=False)
class JointTest:
    """The outcome of a test, with the attributes `statistic` and `pvalue`."""

    hypothesis: str
    method: str
    statistic: float
    pvalue: float

    def __repr__(self) -> str:
        p = "p < 0.001" if self.pvalue < 0.001 else f"p = {self.pvalue:.3f}"
        return f"Test that {self.hypothesis}: {self.method} = {self.statistic:.2f}, {p}."


def wald_statistic(contrasts: Inference) -> tuple[float, int]:
    """The statistic and its degrees of freedom. Restrictions that repeat others count once."""
    size = np.where(contrasts.se > 0, contrasts.se, np.inf)
    roots, vectors = np.linalg.eigh(contrasts.covariance / size / size[:, None])
    kept = roots > 1e-10
    if not kept.any():
        raise RieszError("The hypothesis restricts nothing that varies. Name at least one row.")
    rotated = (contrasts.values / size) @ vectors[:, kept]
    return float(rotated**2 @ (1 / roots[kept])), int(kept.sum())


def wald_test(contrasts: Inference, hypothesis: str) -> JointTest:
    statistic, rank = wald_statistic(contrasts)
    df = contrasts.df.min()
    if np.isinf(df):
        return JointTest(hypothesis, f"chi2({rank})", statistic, float(chdtrc(rank, statistic)))
    pvalue = float(fdtrc(rank, df, statistic / rank))
    return JointTest(hypothesis, f"F({rank}, {df:.0f})", statistic / rank, pvalue)


def sup_test(contrasts: Inference, hypothesis: str) -> JointTest:
    """It rejects just when the simultaneous band leaves out zero somewhere."""
    as_normal = -ndtri(contrasts.pvalues.min() / 2)
    exceeded = (largest_statistics(contrasts.covariance) >= as_normal).sum()
    pvalue = min((exceeded + 1) / (DRAWS + 1), len(contrasts.values) * contrasts.pvalues.min())
    return JointTest(
        hypothesis, "max |t|", float(np.abs(contrasts.statistics).max()), float(pvalue)
    )


def restrictions(hypothesis: Any, labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """R and q of Rθ = q, from text, a matrix or a pair (R, q), as in statsmodels."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    names = [f"row_{i}" for i in range(len(labels))]
    if isinstance(hypothesis, list | tuple) and all(isinstance(h, str) for h in hypothesis):
        hypothesis = ", ".join(hypothesis)
    specification = hypothesis
    if isinstance(hypothesis, str):
        longest_first = sorted(labels, key=len, reverse=True)
        pattern = r"(?<!\w)(?:" + "|".join(map(re.escape, longest_first)) + r")(?!\w)"
        specification = re.sub(pattern, lambda match: names[labels.index(match[0])], hypothesis)
    try:
        parsed = LinearConstraints.from_spec(specification, variable_names=names)
        matrix = np.asarray(parsed.constraint_matrix, float)
        if not matrix.any(axis=1).all() or not len(matrix):
            raise ValueError("empty restriction")
        return matrix, np.asarray(parsed.constraint_values, float)
    except (FormulaicError, KeyError, ValueError, TypeError, RuntimeError, AttributeError):
        raise RieszError(
            f"Cannot read the hypothesis {hypothesis!r}. Write linear equations in the rows "
            f"{listing(labels)}, or pass a matrix with {len(labels)} columns."
        ) from None
