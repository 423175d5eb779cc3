"""The scale √(σ²ν²) of each estimate's omitted-variable bias, as one more score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rieszreg.exceptions import RieszError
from rieszreg.inference.influence import joint_spread
from rieszreg.inference.sensitivity import Exposure
from rieszreg.representer import Representer
from rieszreg.scores import Fitted, Score, averaged
from rieszreg.targets import Target


def why_unbounded(target: Target) -> str:
    """The reason why the bounds do not cover a target, if they do not."""
    label = target.estimand.label
    if target.estimand.along is not None:
        return (
            f"{label} is a curve, whose value at a point has no representer of finite variance, "
            "so its bound is infinite. Fit the average, or groups with by=."
        )
    if target.is_instrumented:
        return (
            f"{label} is a ratio of two effects, each with a bias of its own. It is zero where the "
            f"reduced form is, so bound that: fit ate({target.members[0].effect.moves[0]})."
        )
    return ""


def bounded_targets(targets: Sequence[Target]) -> list[Target]:
    chosen = [target for target in targets if not target.row.panel and not why_unbounded(target)]
    if not chosen:
        raise RieszError(f"sensitivity() has nothing to bound: {why_unbounded(targets[0])}")
    return chosen


class _Cell:
    """One of the effects that a target pools. Sums are taken within the groups of by=."""

    def __init__(self, target: Target, member: Fitted) -> None:
        rows = slice(None) if member.study.positions is None else member.study.positions
        by, n = target.estimand.by, member.study.sample.n
        self._member = member
        self._group = np.zeros(n, np.intp) if by is None else by.codes[rows]
        self._weights = 1.0 if target.sampling.weights is None else target.sampling.weights[rows]
        self.tilt = np.ones(n) if target.tilt is None else target.tilt[rows]

    def total(self, values: np.ndarray) -> np.ndarray:
        """On each row, the weighted sum over its group."""
        return np.bincount(self._group, values * self._weights)[self._group]

    def squared_residuals(self) -> np.ndarray:
        member = self._member
        residuals = member.residuals()
        if member.effect.per:
            # With the treatment partialled out, the regression is the partially linear one.
            score = member.score().times(self.tilt)
            top, below = averaged(score.numerator), score.mean_denominator()
            assert below is not None
            residuals = residuals - self.total(top) / self.total(below) * member.residuals(1)
        return residuals**2 * (self.tilt > 0)

    def scale(self, squares: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Rows that sum to √(Σ squares × Σ moments), and give its first-order noise."""
        first, second = self.total(averaged(squares)), self.total(moments)
        root = np.sqrt(first * np.maximum(second, 0))
        return (second * squares + first * moments) / np.where(root > 0, 2 * root, np.inf)


def _second_moments(member: Fitted, refine: bool) -> tuple[np.ndarray, np.ndarray]:
    """Two estimates of α² on each row: the debiased one, and the square of α̂."""
    squares = (averaged(member.riesz()) + member.direct()) ** 2
    if member.effect.per:
        return squares, squares
    alpha = Representer.of(member)
    moments = alpha.second_moments(alpha.refined() if refine else alpha.clipped)
    # Rows that enter by their own outcome lie in an arm that the pieces do not reach.
    return moments + member.direct() ** 2, squares


def exposure(targets: Sequence[Target], df: np.ndarray, refine: bool) -> Exposure:
    """A pooled row's bias is at most the sum of its cells', so their scales add up."""
    known: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    estimates, scales, sigma2 = [], [], []
    for target in targets:
        score, n = target.score, target.sampling.n
        scale, noise, count = np.zeros_like(score.numerator), np.zeros(n), np.zeros(n)
        for member in target.members:
            if id(member.effect) not in known:
                known[id(member.effect)] = _second_moments(member, refine)
            cell = _Cell(target, member)
            debiased, plain = (moments * cell.tilt**2 for moments in known[id(member.effect)])
            squares = cell.squared_residuals()
            moments = np.where(cell.total(debiased) > 0, debiased, plain)
            scale += member.on_all_rows(cell.scale(squares, moments), n)
            noise += member.on_all_rows(averaged(squares), n)
            count += member.on_all_rows(cell.tilt > 0, n)
        estimates.append(target.means(score)[1])
        scales.append(target.means(Score(scale, score.denominator))[1])
        sigma2.append(target.means(Score(noise[None], count[None]))[1].values)
    covariance = joint_spread(estimates + scales, targets[0].sampling).covariance
    own = np.arange(len(df))
    beside = own + len(df)
    return Exposure(
        np.concatenate([each.values for each in estimates]),
        np.concatenate(sigma2),
        np.abs(np.concatenate([each.values for each in scales])),
        covariance[own, own],
        covariance[own, beside],
        covariance[beside, beside],
        df,
    )
