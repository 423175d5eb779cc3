"""Weights on periods and on donors, tuned by predicting the donors' own last periods.

Paths are over (units, periods), less the donors' mean in each period.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rieszreg.limits import ROUNDING, TINY

_PERSISTENCES = (0.0, 0.5, 0.8)
_ROUNDS = 15  # of updates to the sizes of a covariance's parts
_DECAYS = np.array([0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 9])  # for each period
_OWN_SHARES = np.linspace(0, 0.95, 8)  # of a unit's variance, that its own past tells
_HEAVIEST, _LIGHTEST, _PENALTIES = 5.0, 1e-3, 9  # as multiples of the features' sum of squares
_DONORS_PER_TEST = 3.0  # their errors rest on each other, and so count as fewer


def serial_covariance(paths: np.ndarray) -> np.ndarray:
    """Fit a path's covariance about its own level by maximum likelihood, as a sum of passing
    shocks, a random walk, and a trend whose slope wanders."""
    count = paths.shape[1]
    time = np.arange(1.0, count + 1)
    walk, lags = np.minimum.outer(time, time), np.abs(time[:, None] - time)
    trend = walk.cumsum(axis=0).cumsum(axis=1) + count * np.outer(time, time)
    parts = np.array([*(each**lags for each in _PERSISTENCES), walk, trend])
    parts -= parts.mean(axis=1, keepdims=True)
    parts -= parts.mean(axis=2, keepdims=True)
    parts *= count / np.einsum("kii->k", parts)[:, None, None]
    centred = paths - paths.mean(axis=1, keepdims=True)
    centred = centred / np.sqrt(np.mean(centred**2) + TINY)
    root = np.transpose(np.linalg.qr(centred, "r")) / np.sqrt(len(paths))
    sizes, level = np.full(len(parts), 1 / len(parts)), 1 + ROUNDING * count * np.eye(count)
    for _ in range(_ROUNDS):
        precision = np.linalg.inv(np.tensordot(sizes, parts, 1) + level)
        solved = precision @ root
        seen, expected = (np.tensordot(parts, each, 2) for each in (solved @ solved.T, precision))
        sizes = sizes * (seen.clip(0) / expected) ** 0.75
    return np.tensordot(sizes, parts, 1) + level


def _chances(losses: np.ndarray, count: float) -> np.ndarray:
    """Weigh candidates by the likelihood of `count` errors with these mean squares. Few donors
    cannot tell near ones apart, and the best of them would be a noisy choice."""
    likelihoods = ((losses.min() + TINY) / (losses + TINY)) ** (count / 2)
    return likelihoods / likelihoods.sum()


def period_weights(donors: np.ndarray, start: int, covariance: np.ndarray) -> np.ndarray:
    """Give each earlier period's weight for each period from `start` on. Each column sums to one.

    They are the mean of the best linear forecast, and of weights that decay into the past.
    """
    targets = np.column_stack([np.ones(start), covariance[:start, start : donors.shape[1]]])
    level, *_ = solved = np.linalg.solve(covariance[:start, :start], targets).T
    forecast = solved[1:].T + np.outer(level / level.sum(), 1 - solved[1:].sum(axis=1))
    decaying = np.exp(-np.outer(_DECAYS, np.arange(start)[::-1]))
    decaying /= decaying.sum(axis=1, keepdims=True)
    losses = (donors[:, start:].mean(axis=1) - decaying @ donors[:, :start].T).var(axis=1)
    return (forecast + (_chances(losses, len(donors)) @ decaying)[:, None]) / 2


def variances(before: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Give each unit's variance beside the donors' mean, from how much its past path jumps.

    The donors come first, and their `errors` show how far that can be trusted.
    """
    count = len(errors)
    jumps = np.sum(np.diff(before) ** 2, axis=1)
    if not jumps[:count].any():
        return np.ones(len(before))
    jumps /= jumps[:count].mean()
    tried = 1 + _OWN_SHARES[:, None] * (jumps - 1)
    known = tried[:, :count]
    losses = (np.mean(errors**2, axis=1) / known).mean(axis=1) * np.exp(np.log(known).mean(axis=1))
    return _chances(losses, count) @ tried


class Match(NamedTuple):
    weights: np.ndarray  # over (targets, donors); each row sums to one
    residuals: np.ndarray  # each donor's own noise in each later period
    penalty: float
    loss: float


def donor_weights(
    features: np.ndarray, errors: np.ndarray, variance: np.ndarray, targets: np.ndarray
) -> Match:
    """Weight the donors by nearness, and correct what is left unbalanced by ridge regression.

    Args:
        features: Each unit's past, with the donors first.
        errors: What the period weights leave of the donors' later outcomes.
        variance: Each donor's, up to a factor.
        targets: The units to match. A donor among them is a placebo: it is matched to the others,
            and its error tunes the penalty.
    """
    count = len(errors)
    precision = 1 / variance / np.sum(1 / variance)
    features = features - precision @ features[:count]
    spread = np.sqrt(precision @ np.sum(features[:count] ** 2, axis=1))
    features = features / spread if spread > ROUNDING * np.abs(features).max() else 0 * features
    donors, placebo = features[:count], np.flatnonzero(targets < count)
    own, lengths = targets[placebo], np.sum(features**2, axis=1)
    squares = lengths[targets, None] + lengths[:count] - 2 * features[targets] @ donors.T
    distance = np.sqrt(squares.clip(0) / (np.median(squares[placebo]) + ROUNDING))
    distance[placebo, own] = np.inf
    near = precision * np.exp(distance.min(axis=1, keepdims=True) - distance)
    near /= near.sum(axis=1, keepdims=True)

    roots, vectors = np.linalg.eigh((donors.T * precision) @ donors)
    scores = donors @ vectors
    lacking, weighted = features[targets] @ vectors - near @ scores, scores.T * precision
    centred = errors - precision @ errors

    # Beside a dominant trend, other patterns are small, and need penalties as light as the noise.
    noise = np.median(roots[-count + 1 :])
    penalties = np.geomspace(_HEAVIEST, np.clip(noise, np.sqrt(ROUNDING), _LIGHTEST), _PENALTIES)
    mean, inverses = centred.mean(axis=1), 1 / (roots + penalties[:, None])
    slopes = inverses * (weighted @ mean)
    leverage = precision[own] * (1 + inverses @ (scores[own] ** 2).T)
    held_out = (mean[own] - slopes @ scores[own].T) / (1 - leverage)
    missed = mean[own] - near[placebo] @ mean - slopes @ lacking[placebo].T
    missed += inverses @ (lacking[placebo].T * weighted[:, own]) * held_out
    losses = missed**2 @ (1 / variance[own]) / len(own)
    penalty = float(np.exp(_chances(losses, len(own) / _DONORS_PER_TEST) @ np.log(penalties)))

    solved = weighted / (roots + penalty)[:, None]
    leverage = precision + np.sum(scores * solved.T, axis=1)
    weights = near + lacking @ solved
    # A fit without a donor is the fit in which the others' prediction stands for its outcome.
    others = (precision + scores[own] @ solved) / (1 - leverage[own, None])
    weights[placebo] += weights[placebo, own][:, None] * others
    weights[placebo, own] = 0.0
    residuals = (centred - scores @ (solved @ centred)) / np.sqrt(1 - leverage)[:, None]
    return Match(weights, residuals, penalty, float(losses.min()))
