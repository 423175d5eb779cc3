"""Reading a frame of new rows, and refusing those that the fit's data say nothing about."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, show
from rieszreg.data.sample import Sample, complete_rows, every_row
from rieszreg.data.sources import open_source
from rieszreg.dictionary.factors import Factor, is_rowwise
from rieszreg.exceptions import DataError, FormulaError, span, suggest
from rieszreg.formula.expression import Expression
from rieszreg.specification.binding import with_values


@dataclass(frozen=True)
class Reader:
    """It reads new rows as the fit read its own."""

    data: Sample
    pilot: Rows  # some of the data's rows, which settle most checks
    factors: Sequence[Factor]
    derived: Sequence[Expression] = ()  # those that became columns, under their labels

    def open(self, frame: Any, names: Iterable[str], optional: Iterable[str] = ()) -> Sample:
        """Give the frame's rows that have all of these columns. `optional` ones come unchecked."""
        names = list(names)
        derived = [e for e in self.derived if e.label in names and not e.plain]
        for expression in derived:
            if not is_rowwise(expression, self.data):
                raise _looks_at_other_rows(expression.label)
        made = {expression.label for expression in derived}
        read = [*names, *(name for expression in derived for name in expression.variables)]
        needed = [name for name in dict.fromkeys(read) if name not in made]
        source, stored = open_source(_as_frame(frame)), self.data.stored(needed)
        for name in stored:
            if name not in source.names:
                raise DataError(
                    f"The frame lacks the column {name!r}, which the predictions use. "
                    f"{suggest(name, source.names)}"
                )
        spare = [name for name in optional if name in source.names]
        if not needed:  # any column tells how many rows there are
            return every_row(source.restricted(source.names[:1], spare), source.names[:1], {})
        source, fills = source.restricted(stored, spare), self.data.fills
        sample = replace(complete_rows(source, stored, {}, "drop", fills), fills=fills)
        return with_values(self._checked(sample, needed), derived)

    def _some(self, name: str) -> Values:
        return self.pilot[name] if name in self.pilot else self.data.column(name)

    def has_levels(self, name: str) -> bool:
        """Tell whether a column holds labels, or numbers that the fit took as levels."""
        values = self._some(name)
        coded = [f.levels for f in self.factors if f.variables == {name} and f.levels is not None]
        return columns.is_labels(values) or any(
            columns.levels(values).isin(levels).all() for levels in coded
        )

    def _checked(self, sample: Sample, names: list[str]) -> Sample:
        """Code labels as the fit did, and leave out the rows with a value that it dropped."""
        levelled = [name for name in names if self.has_levels(name)]
        suspect = self._past_the_pilot(sample, [name for name in names if name not in levelled])
        usable = np.ones(sample.n, bool)
        for name, values in sample.gather([*levelled, *suspect]).items():
            known = self.data.column(name)
            if name in levelled:
                levels = columns.levels(known)
                codes = _codes_among(values, levels)
                unknown = codes < 0
                example = np.unique(columns.codes(known, levels), return_index=True)[1]
                sample = sample.assign({name: known[example][codes]})
            else:
                seen, asked = columns.numbers(known), columns.numbers(values)
                unknown = _far_above(asked, seen) | _far_above(-asked, -seen)
            refused = np.flatnonzero(unknown)
            if len(refused) and self.data.stored([name])[0] in self.data.source.names:
                whole = Sample(self.data.source, self.data.bounds, fills=self.data.fills)
                levels = columns.levels(whole.column(name))
                refused = refused[_codes_among(values[refused], levels) < 0]
            if len(refused):
                row = sample.index[refused[:1]].tolist()[0]
                value = show(pd.Index(values)[refused[0]])
                raise (_unseen if name in levelled else _far)(name, value, row, known)
            usable &= ~unknown
        if not usable.any():
            raise DataError("Every row has a value that occurs only in rows that the fit dropped.")
        return sample.subset(np.flatnonzero(usable))

    def _past_the_pilot(self, sample: Sample, names: list[str]) -> list[str]:
        """List the numeric columns that leave the pilot's range, from one pass over the rows."""
        if not names:
            return []
        asked = np.hstack(list(sample.map(_extremes, names)))
        seen = _extremes({name: self._some(name) for name in names})
        past = (asked.min(axis=1) < seen[:, 0]) | (asked.max(axis=1) > seen[:, 1])
        return list(compress(names, past))


def _as_frame(frame: Any) -> Any:
    """Take a Series, or a dict of single values, as one row."""
    if isinstance(frame, pd.Series):
        return pd.DataFrame([frame.to_dict()], index=[frame.name or 0])
    if isinstance(frame, Mapping) and not any(map(pd.api.types.is_list_like, frame.values())):
        return pd.DataFrame([frame])
    return frame


def _codes_among(values: Values, levels: pd.Index) -> np.ndarray:
    """Match labels by their text too, since a few rows of "1", "2" and "3+" may read as numbers."""
    code_of = {show(level): code for code, level in enumerate(levels)}
    code_of |= {level: code for code, level in enumerate(levels)}
    own = columns.levels(values)
    recoded = np.array([code_of.get(level, code_of.get(show(level), -1)) for level in own])
    return recoded[columns.codes(values, own)]


def _unseen(name: str, value: str, row: object, known: Values) -> DataError:
    hint = suggest(value, map(show, columns.levels(known)))
    return DataError(f"{name!r} is {value!r} in row {row}, a level that the fit never saw. {hint}")


def _far(name: str, value: str, row: object, known: Values) -> DataError:
    ends = np.array([known.min(), known.max()])
    dated = known.dtype.kind == "M"
    ran = " to ".join(map(show, pd.Index(ends))) if dated else span(*columns.numbers(ends))
    return DataError(
        f"{name!r} is {value} in row {row}, far outside the data, where it runs from {ran}. "
        "Check its units and any code for a missing value, or drop such rows."
    )


def _extremes(rows: Rows) -> np.ndarray:
    each = (columns.numbers(values, repr(name)) for name, values in rows.items())
    return np.array([(values.min(), values.max()) for values in each])


def _far_above(asked: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Mark values past the largest by the data's whole range, or by more if its tail is long.

    A tail that grows r-fold from its 80th percentile to its end may grow as much again.
    """
    centre, top = np.median(seen), seen.max()
    limit = top + np.ptp(seen)
    if top > centre:
        growth = (top - centre) / np.quantile(seen[seen > centre] - centre, 0.8)
        limit = max(limit, centre + growth * (top - centre))
    return (asked > top) & (asked >= limit)


def _looks_at_other_rows(label: str) -> FormulaError:
    return FormulaError(
        f"{label} looks at other rows, so it would be wrong in a new frame. Use center(), "
        "standardize() or qcut(), which remember the data's values, or make it a column."
    )


def check_replayable(factors: Iterable[Factor]) -> None:
    for factor in factors:
        if factor.pinned:
            raise _looks_at_other_rows(factor.label)


def on_every_row(sample: Sample, values: pd.DataFrame | pd.Series) -> Any:
    """Put values for a sample's rows on its frame's index, with gaps where it dropped a row."""
    if sample.kept is not None:
        values = values.set_axis(sample.kept).reindex(range(sample.total))
    return values.set_axis(Sample(sample.source, sample.bounds).index)
