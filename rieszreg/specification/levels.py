"""Factors as codes for their levels, and how columns vary with them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Values
from rieszreg.data.sample import Sample
from rieszreg.learners.folds import combine, is_nested

Parts = Sequence[str]  # the columns of a factor, which has a level for each of their combinations


def parts_of(name: str, known: Collection[str]) -> Parts:
    """Split a^b, unless a column has that name."""
    return [name] if name in known else name.split("^")


def level_of(sample: Sample, parts: Parts) -> np.ndarray:
    """Number each row's level, in order of appearance."""
    codes = [columns.identifier_codes(v, name) for name, v in sample.gather(parts).items()]
    return codes[0] if len(codes) == 1 else combine(codes, sample.n)


def with_crossed(sample: Sample, factors: Sequence[Parts]) -> Sample:
    """Give each factor of several parts a column, named as in a^b."""
    return sample.assign({"^".join(own): level_of(sample, own) for own in factors if own[1:]})


def is_fixed_by(values: Values, *factors: np.ndarray) -> bool:
    """Tell whether a column has one value for each combination of the factors' levels."""
    cell = factors[0] if len(factors) == 1 else combine(factors, len(values))
    return is_nested(cell, values.codes if columns.is_labels(values) else values)


def level_means(values: np.ndarray, level: np.ndarray) -> np.ndarray:
    return np.bincount(level, values) / np.bincount(level)


def within(values: np.ndarray, level: np.ndarray) -> np.ndarray:
    return values - level_means(values, level)[level]
