"""Functions of several estimates: joint tests, hypotheses written as text, and transforms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, ndtri

from rieszreg.exceptions import RieszError, listing
from rieszreg.inference.intervals import DRAWS, Inference, drawn_statistics
from rieszreg.inference.variance import correlation_spectrum
from rieszreg.limits import MOST_NAMED, ROUNDING, TINY

_LOG_STEP = 0.1  # between the points at which a transform is compared with a power


@dataclass(frozen=True, repr=False)
class JointTest:
    """It holds the outcome of a test, with the attributes `statistic` and `pvalue`."""

    hypothesis: str
    method: str
    statistic: float
    pvalue: float
    df_num: int | None = None  # for a Wald test, the number of restrictions
    df_denom: float = np.inf

    def __repr__(self) -> str:
        p = "p < 0.001" if self.pvalue < 0.001 else f"p = {self.pvalue:.3f}"
        return f"Test that {self.hypothesis}: {self.method} = {self.statistic:.2f}, {p}."


def restrictions_test(
    inference: Inference, matrix: np.ndarray, target: np.ndarray | float, hypothesis: str
) -> JointTest:
    """Test that Rθ = q, in a way that allows the denominators of any ratios to be weak."""
    contrasts = replace(inference.mapped(matrix), nulls=target)
    test = inference.restricted(matrix)
    return wald_test(contrasts, hypothesis, test.least(target) if test else None)


def wald_test(contrasts: Inference, hypothesis: str, given: float | None = None) -> JointTest:
    """Test that all contrasts c are zero, by c′V⁻c or by a `given` statistic with the same
    reference. Restrictions that repeat others count once."""
    size, roots, vectors = correlation_spectrum(contrasts.covariance)
    kept = roots > ROUNDING
    if not kept.any():
        raise RieszError("The hypothesis restricts nothing that varies. Name at least one row.")
    rotated = (contrasts.departures / size) @ vectors[:, kept]
    statistic, rank = float(rotated**2 @ (1 / roots[kept])), int(kept.sum())
    if given is not None:
        statistic = given
    elif rank == 1 and contrasts.denominator_variance.any():
        statistic = float(np.max(contrasts.statistics**2))
    if contrasts.bias.any():
        # The biases add at most this much to the root of the statistic.
        precision, bias = vectors[:, kept] / roots[kept] @ vectors[:, kept].T, contrasts.bias / size
        statistic = max(np.sqrt(statistic) - np.sqrt(bias @ np.abs(precision) @ bias), 0.0) ** 2
    left = max(contrasts.joint_df - rank + 1, 1.0)  # as in Hotelling's T²
    df = min(contrasts.df.min(), left)
    if left < contrasts.joint_df:
        statistic *= left / contrasts.joint_df
    if np.isinf(df):
        pvalue = float(chdtrc(rank, statistic))
        return JointTest(hypothesis, f"chi2({rank})", statistic, pvalue, rank)
    pvalue = float(fdtrc(rank, df, statistic / rank))
    return JointTest(hypothesis, f"F({rank}, {df:.0f})", statistic / rank, pvalue, rank, df)


def sup_test(contrasts: Inference, hypothesis: str) -> JointTest:
    """It rejects just when the simultaneous band leaves out the null somewhere."""
    as_normal = -ndtri(contrasts.pvalues.min() / 2)
    exceeded = (drawn_statistics(contrasts.covariance).max(axis=1) >= as_normal).sum()
    pvalue = min((exceeded + 1) / (DRAWS + 1), len(contrasts.values) * contrasts.pvalues.min())
    largest = float(np.abs(contrasts.statistics).max())
    return JointTest(hypothesis, "max |t|", largest, float(pvalue))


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
    """Write one restriction as text, with its positive terms first."""
    used = sorted(np.flatnonzero(row), key=lambda i: row[i] < 0)
    terms = []
    for i in used[:MOST_NAMED]:
        multiple = "" if abs(row[i]) == 1 else f"{abs(row[i]):g} * "
        terms.append(f"{'-' if row[i] < 0 else '+'} {multiple}{labels[i]}")
    left = " ".join(terms).removeprefix("+ ") + " ..." * (len(used) > MOST_NAMED)
    return f"{left} = {value:zg}"


def restrictions(hypothesis: Any, labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Give R and q of Rθ = q, from text, a dict, a matrix or a pair (R, q), as in statsmodels."""
    from patsy import DesignInfo, PatsyError

    stated, names = hypothesis, labels
    try:
        if isinstance(stated, Mapping):
            rows = [key if isinstance(key, str) else labels[key] for key in stated]
            stated = [f"{row} = {value}" for row, value in zip(rows, stated.values(), strict=True)]
        if isinstance(stated, list | tuple) and all(isinstance(each, str) for each in stated):
            stated = ", ".join(stated)
        if isinstance(stated, str):
            names = [f"row_{i}_" for i in range(len(labels))]
            stated = _with_plain_names(stated, labels, names).replace("==", "=")
        elif isinstance(stated, tuple) and len(stated) == 2 and np.ndim(stated[1]) == 0:
            stated = (stated[0], np.full(len(np.atleast_2d(stated[0])), stated[1]))
        with np.errstate(all="ignore"):
            parsed = DesignInfo(names).linear_constraint(stated)
        matrix, target = parsed.coefs, parsed.constants.ravel()
        if not (matrix.any(axis=1).all() and np.isfinite(matrix.T + target).all()):
            raise ValueError("unusable restriction")
        return matrix, target
    except (PatsyError, IndexError, ValueError, TypeError, RecursionError):
        raise RieszError(
            f"Cannot read the hypothesis {hypothesis!r}. Write linear equations in the rows "
            f"{listing(labels)}, or pass a matrix with {len(labels)} "
            f"column{'s' * (len(labels) > 1)}."
        ) from None


def _evaluate(function: Any, params: pd.Series, name: str | None = None) -> pd.Series:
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


def _jacobian(function: Any, params: pd.Series, se: np.ndarray) -> np.ndarray:
    size = np.abs(params.to_numpy())
    steps = np.maximum(1e-5 * np.where(size > 0, np.minimum(size, se), se), 1e-8 * size + TINY)
    slopes = [
        (_evaluate(function, params + step) - _evaluate(function, params - step)) / (2 * step.sum())
        for step in np.diag(steps)
    ]
    if not np.any(slopes):
        raise RieszError(
            "The transform does not vary with the estimates, so it has no standard error. "
            "Use a smooth function, without rounding or comparisons."
        )
    return np.column_stack(slopes)


def _delta_method(
    function: Any, inference: Inference, names: list[str], values: np.ndarray, jacobian: np.ndarray
) -> Inference:
    """A function a + b·ratioᵏ of one row, such as 1 − ratio or 1 / ratio, is on the log scale too,
    with a for its floor, so it keeps that row's test and interval."""
    plain, heights = inference.mapped(jacobian, values), np.nan_to_num(inference.heights)
    used = jacobian != 0
    if not heights.any():
        return plain
    moved = (inference.centres + heights * np.expm1(_LOG_STEP * k) for k in (-1, 0, 1, 2))
    with suppress(RieszError), np.errstate(all="ignore"):
        at = np.array([_evaluate(function, pd.Series(each, names)) for each in moved])
        first, second, third = np.diff(at, axis=0)
        growth, own = second / first, used @ heights
        is_power = np.isclose(third / second, growth, rtol=1e-7) & ~np.isclose(growth, 1)
        is_power &= (used.sum(axis=1) == 1) & (own != 0)
        height = second / (growth - 1)
        slopes = used * (np.log(growth) / _LOG_STEP * height / own)[:, None]
        kept = inference.mapped(np.where(is_power[:, None], slopes, jacobian), values)
        shift = np.where(is_power, at[1] - values, plain.shift)
        return replace(kept, shift=shift, floor=np.where(is_power, at[1] - height, np.nan))
    return plain


def transformed(
    function: Any, given: Inference, names: list[str], name: str | None, null: Any, log: bool
) -> tuple[list[str], Inference, np.ndarray]:
    """Give the labels, the inference and the Jacobian for `Parameters.transform`."""
    params = pd.Series(given.values, names)
    values = _evaluate(function, params, name)
    jacobian = _jacobian(function, params, given.se)
    labels = [str(label) for label in values.index]
    inference = _delta_method(function, given, names, values.to_numpy(), jacobian)
    has_null = np.isfinite(given.floor) | (given.nulls != 0)
    if null is None:
        null = float(log)
        if not log and has_null[jacobian.any(axis=0)].all():
            with suppress(RieszError):  # it may have no value where no row has an effect
                null = _evaluate(function, pd.Series(given.nulls, names)).to_numpy()
    elif not isinstance(null, Real) or not (0 if log else -np.inf) < float(null) < np.inf:
        kind = "positive" if log else "finite"
        raise RieszError(f"null={null!r} must be a {kind} number, such as 1 for a ratio.")
    if not log:
        return labels, replace(inference, nulls=null), jacobian
    for i in np.flatnonzero(np.minimum(inference.values, inference.centres) <= 0):
        raise RieszError(
            f"{labels[i]} is {inference.values[i]:.3g}, which is not positive or is too near zero "
            "for the log scale. Leave out log=True."
        )
    return labels, replace(inference, nulls=null, floor=0.0), jacobian
