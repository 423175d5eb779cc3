"""A logit's chances given each level's count of events, in which the level's effect cancels."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from rieszreg.limits import ROUNDING

_FREQUENCIES = 7
_PERIOD = 7.0  # in standard deviations of a count
_CENTRINGS, _LONGEST_STEP = 30, 2.0


def has_events(y: np.ndarray) -> bool:
    return bool(((y == 0) | (y == 1)).all())


def given_counts(
    y: np.ndarray, index: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each row's conditional chance (Chamberlain, 1980), its slope in the index net of the
    level, and the change in the level's effect that fits its count.

    A count's chances come from its characteristic function, so the work is linear in the rows.
    """
    counts = np.bincount(codes, y)
    varies = (counts > 0) & (counts < np.bincount(codes))
    shift = np.zeros(len(counts))
    for _ in range(_CENTRINGS):  # the sums below are precise only near a count's mean
        p = expit(index + shift[codes])
        gaps, variance = (counts - np.bincount(codes, p)) * varies, np.bincount(codes, p * (1 - p))
        if np.abs(gaps).max() < 0.1:
            break
        shift += (gaps / (variance + ROUNDING)).clip(-_LONGEST_STEP, _LONGEST_STEP)
    spacing = 2 * np.pi / np.maximum(2 * _FREQUENCIES + 1, _PERIOD * np.sqrt(variance))
    joint, total = p / 2, np.full(len(counts), 0.5)
    for k in range(1, _FREQUENCIES + 1):
        event = p * np.exp(1j * k * spacing)[codes]
        either = 1 - p + event
        angle = np.bincount(codes, np.angle(either)) - k * spacing * counts
        wave = np.exp(np.bincount(codes, np.log(np.abs(either))) + 1j * angle)
        joint, total = joint + (wave[codes] * event / either).real, total + wave.real
    chance = np.where(varies[codes], joint / np.maximum(total, ROUNDING)[codes], y).clip(0, 1)
    # A level's outcomes then have nearly the covariance of residuals under these weights.
    slope = chance * (1 - chance) + ROUNDING
    free = 1 - np.bincount(codes, slope**2) / np.bincount(codes, slope) ** 2
    shift += gaps / (variance + 0.1)
    return chance, slope / np.maximum(free, 0.25)[codes], shift[codes]
