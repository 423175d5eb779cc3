"""Tests of several estimates at once, and hypotheses written as text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtri

from rieszreg.exceptions import RieszError, listing
from rieszreg.inference.intervals import DRAWS, Inference, largest_statistics

_SHOWN_TERMS = 4


@dataclass(frozen=True, repr=False)
class JointTest:
    """The outcome of a test, with the attributes `statistic` and `pvalue`."""

    hypothesis: str
    method: str
    statistic: float
    pvalue: float
    df_num: int | None = None  # for a Wald test, the number of restrictions
    df_denom: float = np.inf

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
    if len(rotated) == 1 and contrasts.denominators is not None:
        return float(np.max(contrasts.statistics**2)), 1
    return float(rotated**2 @ (1 / roots[kept])), int(kept.sum())


def wald_test(contrasts: Inference, hypothesis: str) -> JointTest:
    statistic, rank = wald_statistic(contrasts)
    df = contrasts.df.min()
    if np.isinf(df):
        pvalue = float(chdtrc(rank, statistic))
        return JointTest(hypothesis, f"chi2({rank})", statistic, pvalue, rank)
    pvalue = float(fdtrc(rank, df, statistic / rank))
    return JointTest(hypothesis, f"F({rank}, {df:.0f})", statistic / rank, pvalue, rank, df)


def sup_test(contrasts: Inference, hypothesis: str) -> JointTest:
    """It rejects just when the simultaneous band leaves out zero somewhere."""
    as_normal = -ndtri(contrasts.pvalues.min() / 2)
    exceeded = (largest_statistics(contrasts.covariance) >= as_normal).sum()
    pvalue = min((exceeded + 1) / (DRAWS + 1), len(contrasts.values) * contrasts.pvalues.min())
    return JointTest(
        hypothesis, "max |t|", float(np.abs(contrasts.statistics).max()), float(pvalue)
    )


def check_consistent(matrix: np.ndarray, target: np.ndarray) -> None:
    solution = np.linalg.lstsq(matrix, target)[0]
    if not np.allclose(matrix @ solution, target, rtol=0, atol=1e-8 * np.abs(target).max()):
        raise RieszError("The restrictions contradict each other. Test them apart, with t_test.")


def _with_plain_names(text: str, labels: list[str], names: list[str]) -> str:
    """Spaces inside a label don't matter, and nor do the brackets of a functional's only row."""
    stems = [label[: label.rfind(")[") + 1] for label in labels]
    known = {s: name for s, name in zip(stems, names, strict=True) if s and stems.count(s) == 1}
    known |= dict(zip(labels, names, strict=True))
    longest_first = sorted(known, key=len, reverse=True)
    patterns = (r"\s*".join(map(re.escape, "".join(label.split()))) for label in longest_first)
    pattern = r"(?<!\w)(?:" + "|".join(f"({each})" for each in patterns) + r")(?![\w\[])"
    return re.sub(pattern, lambda match: known[longest_first[(match.lastindex or 1) - 1]], text)


def equation(row: np.ndarray, value: float, labels: list[str]) -> str:
    """One restriction as text, with its positive terms first."""
    used = sorted(np.flatnonzero(row), key=lambda i: row[i] < 0)
    terms = [
        ("- " if row[i] < 0 else "+ ") + f"{abs(row[i]):g} * " * bool(abs(row[i]) != 1) + labels[i]
        for i in used[:_SHOWN_TERMS]
    ]
    left = " ".join(terms).removeprefix("+ ") + " ..." * (len(used) > _SHOWN_TERMS)
    return f"{left} = {value:zg}"


def restrictions(hypothesis: Any, labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """R and q of Rθ = q, from text, a matrix or a pair (R, q), as in statsmodels."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    names = [f"row_{i}" for i in range(len(labels))]
    if isinstance(hypothesis, list | tuple) and all(isinstance(h, str) for h in hypothesis):
        hypothesis = ", ".join(hypothesis)
    specification = hypothesis
    if isinstance(hypothesis, str):
        specification = _with_plain_names(hypothesis, labels, names)
    try:
        parsed = LinearConstraints.from_spec(specification, variable_names=names)
        matrix = np.asarray(parsed.constraint_matrix, float)
        target = np.asarray(parsed.constraint_values, float)
        if not (len(matrix) and matrix.any(axis=1).all() and np.isfinite(matrix.T + target).all()):
            raise ValueError("unusable restriction")
        return matrix, target
    except (FormulaicError, KeyError, ValueError, TypeError, RuntimeError, AttributeError):
        raise RieszError(
            f"Cannot read the hypothesis {hypothesis!r}. Write linear equations in the rows "
            f"{listing(labels)}, or pass a matrix with {len(labels)} "
            f"column{'s' * (len(labels) > 1)}."
        ) from None
