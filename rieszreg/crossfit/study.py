"""A study: some rows and one dictionary, on which any number of nuisances are learned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.crossfit.pilot import draw_pilot
from rieszreg.data.columns import Rows, internal, level_codes, show, take
from rieszreg.data.sample import Sample
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.learners.blocks import Block, cut_into_blocks
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Changes, Functional, Given
from rieszreg.plan import Choice
from rieszreg.solvers.effects import FixedEffects

_PASSED = internal("passed")

# The blocks of one partition, each with its part of an array that has a value a row.
Blocks = Iterable[tuple[Block, Any]]


def side_by_side(parts: Iterable[Any]) -> Any:
    """Join arrays that have rows last, or the like arrays of several lists."""
    first, *rest = parts
    if not rest:
        return first
    if isinstance(first, list):
        return [side_by_side(each) for each in zip(first, *rest, strict=True)]
    return np.concatenate([first, *rest], axis=-1)


class OtherSample(NamedTuple):
    """Rows from outside the data. A functional adds sign × the mean of f over them."""

    sign: float
    sample: Sample
    shares: np.ndarray  # each row's weight in that mean
    key: int  # the same for the same frame, whose noise the estimates then share
    changes: Changes  # those that were made to its rows
    clusters: np.ndarray | None


@dataclass(eq=False)
class Study:
    """Tuning that needs rows uses the pilot, a sample of them that fits in memory."""

    dictionary: Dictionary
    sample: Sample
    positions: np.ndarray | None  # among the rows of the whole fit; None for all
    reads: list[str]  # every column that a block needs
    weight: str | None  # the column of sampling weights
    pilot_rows: Rows
    pilot_positions: np.ndarray
    clusters: list[np.ndarray]  # the kinds that folds keep whole
    strata: list[np.ndarray]  # codes whose levels every fold should hold in equal shares
    other_samples: dict[Functional, list[OtherSample]] = field(default_factory=dict)
    given: Given = field(default_factory=Given)
    effects: FixedEffects | None = None  # taken out of every nuisance
    choices: tuple[Choice, ...] = ()  # those made for it alone
    _other_totals: dict[Functional, np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def pilot(self) -> Block:
        return Block(self.dictionary, self.pilot_rows, self.weight)

    @property
    def fits_in_pilot(self) -> bool:
        return len(self.pilot_positions) == self.sample.n

    def release(self) -> None:
        """Free the pilot's matrices, which are built again when they are needed."""
        self.__dict__.pop("pilot", None)
        if self.effects is not None:
            self.effects.release()

    @property
    def learned_from(self) -> np.ndarray:
        """It marks the rows that train the fits. All are scored."""
        rows = self.given.rows
        return self.sample.column(rows) != 0 if rows else np.ones(self.sample.n, bool)

    def for_training(self, split: Split) -> tuple[Study, Split]:
        """Narrow the study and a split to the rows that are learned from."""
        if not self.given.rows:
            return self, split
        rows = np.flatnonzero(self.learned_from)
        sample, fold = self.sample.subset(rows), split.fold[rows]
        return replace(self, sample=sample, pilot_positions=np.arange(0)), replace(split, fold=fold)

    def with_columns(self, new: Rows) -> Study:
        """Copy the study, with more derived columns for its blocks to read."""
        pilot_rows = self.pilot_rows | take(new, self.pilot_positions)
        reads = list(dict.fromkeys([*self.reads, *new]))
        copy = replace(self, sample=self.sample.assign(new), reads=reads, pilot_rows=pilot_rows)
        if "pilot" in self.__dict__:
            copy.pilot = self.pilot.with_rows(pilot_rows)
        return copy

    def on(self, rows: np.ndarray, new: Rows) -> Study:
        """Copy the study for some of its rows, with new columns on those and a pilot of its own."""
        sample = self.sample.subset(rows).assign(new)
        reads = list(dict.fromkeys([*self.reads, *new]))
        positions, pilot = draw_pilot(sample, reads, [f.label for f in self.dictionary.arms], [])
        clusters = [pd.factorize(cluster[rows])[0] for cluster in self.clusters]
        dictionary, weight = self.dictionary, self.weight
        return Study(dictionary, sample, rows, reads, weight, pilot, positions, clusters, [])

    def whole_block(self) -> Block:
        """Give all rows at once, as an estimator needs them."""
        return Block(self.dictionary, self.sample.gather(self.reads), self.weight)

    def overwrite(self, new: Rows) -> None:
        """Give new values to derived columns that the dictionary does not read."""
        self.sample = self.sample.assign(new)
        self.pilot_rows = self.pilot_rows | take(new, self.pilot_positions)
        self.release()

    @property
    def weights(self) -> np.ndarray:
        return np.ones(self.sample.n) if self.weight is None else self.sample.column(self.weight)

    def own(self, values: np.ndarray) -> np.ndarray:
        """Take the study's rows from an array over those of the whole fit."""
        return values if self.positions is None else values[self.positions]

    def spread(self, values: np.ndarray, n: int) -> np.ndarray:
        """Spread an array over (..., the study's rows) over all n rows, with zeros elsewhere."""
        if self.positions is None:
            return values
        spread = np.zeros((*values.shape[:-1], n), values.dtype)
        spread[..., self.positions] = values
        return spread

    def weight_of(self, functional: Functional) -> np.ndarray | None:
        return functional.weight and functional.weight(self.sample.gather(functional.columns))

    def other_totals(self, functional: Functional) -> np.ndarray:
        """Give the signed means of moving × static over the other samples, as a matrix."""
        if functional not in self._other_totals:
            totals = np.zeros((self.dictionary.moving.width, self.dictionary.static.width))
            for other in self.other_samples.get(functional, []):
                totals += other.sign * self.total(_column_totals, other.shares, other.sample)
            self._other_totals[functional] = totals
        return self._other_totals[functional]

    @cached_property
    def arm_codes(self) -> dict[str, np.ndarray]:
        arms = self.dictionary.arms
        return {f.label: f.codes(self.sample.gather(f.reads)).astype(np.int8) for f in arms}

    def compared_arms(self, functional: Functional) -> dict[str, np.ndarray]:
        """For each level that the functional moves rows to, give its description and its rows."""
        pieces = functional.form(self.pilot_rows)
        arms = {}
        for factor in self.dictionary.arms:
            name, levels = factor.label, factor.levels
            assert levels is not None
            values = [piece.changes[name] for piece in pieces if name in piece.changes]
            for code in sorted({c for value in values for c in level_codes(value, levels)}):
                arms[f"{name} = {show(levels[code])}"] = self.arm_codes[name] == code
        return arms

    def map(
        self, function: Callable[[Blocks], Any], passed: np.ndarray, sample: Sample | None = None
    ) -> Iterator[Any]:
        """Yield function(blocks) for each partition. `passed` has rows on its first axis.

        The function may be sent to other processes, so it must not hold the study. A `sample` of
        other rows needs only the dictionary's columns.
        """
        if sample is not None and sample is not self.sample:
            reads, weight = self.dictionary.reads, None
        elif self.fits_in_pilot:
            return iter([function([(self.pilot, passed)])])
        else:
            sample, reads, weight = self.sample, self.reads, self.weight
        on_rows = partial(_on_blocks, function, self.dictionary, weight)
        return sample.assign({_PASSED: passed}).map(on_rows, [*reads, _PASSED])

    def by_row(
        self,
        function: Callable[..., Any],
        passed: np.ndarray | None = None,
        sample: Sample | None = None,
        join: Callable[[Iterable[Any]], Any] = side_by_side,
    ) -> Any:
        """Join function(block) over all blocks, or function(block, its part of `passed`)."""
        on_blocks = partial(_join_blocks, join, function, passed is not None)
        if passed is None:
            passed = np.zeros((self.sample if sample is None else sample).n, bool)
        return join(self.map(on_blocks, passed, sample))

    def total(
        self, function: Callable[..., Any], passed: np.ndarray, sample: Sample | None = None
    ) -> Any:
        """Add up function(block, its part of `passed`) over all blocks."""
        return self.by_row(function, passed, sample, partial(reduce, iadd))


def _column_totals(block: Block, shares: np.ndarray) -> np.ndarray:
    return block.totals(block.moving * shares)


def _join_blocks(join: Callable, function: Callable, passes: bool, blocks: Blocks) -> Any:
    return join(function(block, own) if passes else function(block) for block, own in blocks)


def _on_blocks(
    function: Callable[[Blocks], Any], dictionary: Dictionary, weight: str | None, rows: Rows
) -> Any:
    blocks = cut_into_blocks(dictionary, rows, weight)
    return function((block, rows[_PASSED][span]) for block, span in blocks)
