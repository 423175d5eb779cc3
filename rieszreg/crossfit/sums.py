"""G and M, summed by fold. Sums add up over blocks and partitions, and a training set's are
those of its folds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rieszreg.crossfit.task import FOLD, Block, Task
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import add_gram, observations, times


@dataclass
class Sums:
    # Over (folds, arms, columns, columns). Where the arms decide the moving columns, these are
    # Grams of the static columns alone, at a quarter of the cost.
    grams: np.ndarray
    moments: np.ndarray  # over (folds, problems × moving, static)
    weight: np.ndarray
    count: np.ndarray

    @classmethod
    def empty(cls, task: Task, folds: int) -> Sums:
        dictionary = task.dictionary
        patterns, static = dictionary.patterns, dictionary.static.width
        arms, width = (1, dictionary.size) if patterns is None else (patterns.shape[1], static)
        drives = (len(task.effects) + len(task.outcomes)) * dictionary.moving.width
        grams = np.zeros((folds, arms, width, width))
        return cls(grams, np.zeros((folds, drives, static)), np.zeros(folds), np.zeros(folds))

    def __iadd__(self, other: Sums) -> Sums:
        self.grams += other.grams
        self.moments += other.moments
        self.weight += other.weight
        self.count += other.count
        return self

    def add(self, block: Block, fold: np.ndarray) -> None:
        dictionary = block.task.dictionary
        folds, arms = self.grams.shape[:2]
        cell = fold if dictionary.patterns is None else (fold * arms + block.arms).astype(np.int16)
        order = np.argsort(cell, kind="stable")
        ends = np.searchsorted(cell[order], np.arange(folds * arms + 1))
        static = observations(block.static, order)
        drives = block.drives.reshape(-1, block.n).take(order, axis=1)
        if block.weights is not None:
            root = np.sqrt(block.weights[order])
            static, drives = times(static, root), drives * root
        matrix = static
        if dictionary.patterns is None:
            matrix = dictionary.product(block.moving.take(order, axis=1), static)
        for i in np.flatnonzero(np.diff(ends)):
            add_gram(self.grams[divmod(i, arms)], matrix[:, ends[i] : ends[i + 1]])
        for k in range(folds):
            span = slice(ends[k * arms], ends[(k + 1) * arms])
            self.moments[k] += drives[:, span] @ static[:, span].T
        self.weight += np.bincount(fold, block.weights, folds)
        self.count += np.bincount(fold, minlength=folds)

    def fold_grams(self, dictionary: Dictionary) -> np.ndarray:
        """Σ w·b·b′ for each fold."""
        patterns = dictionary.patterns
        if patterns is None:
            return self.grams[:, 0]
        folds, arms, width, _ = self.grams.shape
        result = np.empty((folds, dictionary.size, dictionary.size))
        by_arm = self.grams.reshape(folds, arms, -1)
        for i, a in enumerate(dictionary.segments):
            for b in dictionary.segments[: i + 1]:
                mixed = (patterns[a.moving] * patterns[b.moving]) @ by_arm
                block = mixed.reshape(folds, width, width)[:, a.static][:, :, b.static]
                result[:, a.span, b.span] = block
                result[:, b.span, a.span] = block.transpose(0, 2, 1)
        return result

    def fold_moments(self, dictionary: Dictionary) -> np.ndarray:
        """Σ w·m(W, b) or Σ w·Y·b, over (problems, folds, dictionary)."""
        shape = (len(self.moments), -1, dictionary.moving.width, dictionary.static.width)
        return dictionary.select(self.moments.reshape(shape)).transpose(1, 0, 2)


def sum_partition(task: Task, folds: int, rows: Rows) -> Sums:
    sums = Sums.empty(task, folds)
    for span, block in task.blocks(rows):
        sums.add(block, rows[FOLD][span])
    return sums
