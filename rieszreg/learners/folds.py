"""Splitting rows into folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Split:
    """Row i is in `fold[i]`, and fold k is trained on the folds j where `train[k, j]`."""

    fold: np.ndarray
    train: np.ndarray

    @classmethod
    def leave_one_out(cls, fold: np.ndarray, count: int) -> Split:
        return cls(fold.astype(np.int16), ~np.eye(count, dtype=bool))

    @classmethod
    def none(cls, n: int) -> Split:
        """Make one fold that is trained on itself, for a fit that cannot overfit."""
        return cls(np.zeros(n, np.int16), np.ones((1, 1), bool))

    @property
    def count(self) -> int:
        return len(self.train)


def combine(codes: Sequence[np.ndarray], n: int) -> np.ndarray:
    """Number the n rows' combinations of codes as they first appear, so labels do not matter."""
    joint = np.zeros(n, np.int64)
    for code in codes:
        joint = pd.factorize(joint * (int(code.max()) + 1) + code)[0]
    return joint


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Tell whether each level of one set of codes lies within a single level of another."""
    example = np.empty(inner.max() + 1, outer.dtype)
    example[inner] = outer
    return bool((example[inner] == outer).all())


def _deal(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffle within strata, and deal the units out like cards."""
    shuffled = rng.permutation(len(strata))
    compact = strata.astype(np.min_scalar_type(strata.max()))  # small types sort by radix
    order = shuffled[np.argsort(compact[shuffled], kind="stable")]
    fold = np.empty(len(strata), np.int16)
    fold[order] = np.tile(np.arange(count, dtype=np.int16), len(strata) // count + 1)[: len(strata)]
    return fold


def _deal_clusters(
    cluster: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    size = cluster.max() + 1
    low, high = np.full(size, strata.max()), np.zeros(size, np.int64)
    np.minimum.at(low, cluster, strata)
    np.maximum.at(high, cluster, strata)
    return _deal(combine([low, high], size), count, rng)[cluster]


def draw_split(
    strata: np.ndarray, clusters: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> Split:
    """Clusters stay whole. With two kinds, a fold trains on rows that share neither with it."""
    folds = [_deal_clusters(cluster, strata, count, rng) for cluster in clusters]
    if len(folds) < 2:
        return Split.leave_one_out(folds[0] if folds else _deal(strata, count, rng), count)
    fold, cells = pd.factorize(folds[0] * count + folds[1])
    first, second = np.divmod(cells, count)
    return Split(fold.astype(np.int16), (first[:, None] != first) & (second[:, None] != second))
