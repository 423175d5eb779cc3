"""Binding a formula to its data: the columns, rows, weights and clusters that it uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values, show
from rieszreg.data.sample import (
    Sample,
    Source,
    complete_rows,
    every_row,
    on_all_rows,
    rows_with,
    with_gaps_filled,
)
from rieszreg.data.sources import as_series, open_source
from rieszreg.estimand.censored import Censored, event_column
from rieszreg.estimand.design import outcome_column
from rieszreg.estimand.inputs import Arms
from rieszreg.exceptions import DataError, FormulaError, RieszError
from rieszreg.formula.expression import Expression, Scope, shape_of
from rieszreg.formula.parse import parse_formula
from rieszreg.formula.text import is_called, names_in, normalize, on_one_line
from rieszreg.learners.selectors import Selector
from rieszreg.specification.dependence import Survey, check_options
from rieszreg.specification.derived import with_derived_columns
from rieszreg.specification.formula import BoundFormula
from rieszreg.specification.levels import parts_of, with_crossed
from rieszreg.specification.options import Options
from rieszreg.specification.specification import WEIGHT, Specification

_ARRAYS = (np.ndarray, pd.Series, pd.Categorical, pd.Index, list)
# It gives the rows' dependence, the sample with the columns that this reads, and the clusters.
_Locate = Callable[[Sample], tuple[Any, Sample, tuple[str, ...]]]


def with_values(sample: Sample, given: Iterable[Expression], as_labels: bool = True) -> Sample:
    """Add each expression's values to the sample, under its label."""
    made = [e for e in given if not e.plain]
    values = {e.label: e.values(sample.gather(e.variables), sample.n, as_labels) for e in made}
    return sample.assign(values)


def read_weights(values: Values, name: str) -> np.ndarray:
    weights = columns.numbers(values, f"The weights {name!r}")
    if weights.min() < 0:
        raise DataError(
            f"The weights {name!r} hold a negative value, {show(weights.min())}. Sampling weights "
            "cannot be negative: mark such codes as missing."
        )
    if not weights.any():
        raise DataError(f"No rows are left: the weights {name!r} are all zero. Check the column.")
    return weights / weights.max()


def _aligned(values: Any, name: str, source: Source) -> Values:
    """An array from outside the frame. A Series is matched to the rows by its index."""
    if isinstance(values, pd.Series) and source.index is not None:
        values = columns.aligned(values, source.index, name)
    if len(shape_of(values) or ()) != 1:
        raise DataError(f"{name} must be the name of a column, or one value a row.")
    return columns.clean(as_series(values, name), name)


class _Columns:
    """Collect the columns that a fit uses, in the frame and outside it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.outside: Rows = {}

    def option(self, option: str, value: Any) -> str:
        """Name the column behind weights=, cluster= or folds=."""
        if isinstance(value, str):
            if value not in self.source.names:
                raise Scope(self.source.names).unknown_column(value)
            return value
        name = f"({option})"
        self.outside[name] = _aligned(value, f"{option}=", self.source)
        return name

    def clusters(self, cluster: Any) -> tuple[str, ...]:
        if cluster is None or cluster is False:
            return ()
        kinds = [cluster]
        if isinstance(cluster, str) and cluster not in self.source.names:
            kinds = [name.strip() for name in cluster.split("+")]
        elif isinstance(cluster, pd.DataFrame):
            kinds = [values for _, values in cluster.items()]
        elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
            kinds = list(cluster.T)
        elif isinstance(cluster, list | tuple) and len(cluster) <= 4:
            kinds = list(cluster)
        if len(kinds) > 2:
            raise RieszError(f"cluster= takes one or two variables, not {len(kinds)}.")
        names = ["cluster"] if len(kinds) == 1 else ["cluster 1", "cluster 2"]
        return tuple(dict.fromkeys(map(self._cluster, names, kinds)))

    def _cluster(self, option: str, value: Any) -> str:
        if not isinstance(value, str) or value in self.source.names or "^" not in value:
            return self.option(option, value)
        return "^".join(self.option(option, part.strip()) for part in value.split("^"))

    def apart(self, names: Collection[str]) -> Sample:
        """Give these columns on every row. Any from outside the frame then drop no more rows."""
        outside = {name: self.outside.pop(name) for name in names if name in self.outside}
        inside = [name for name in dict.fromkeys(names) if name not in outside]
        inside = inside or list(self.source.names)[:1]
        return every_row(self.source.restricted(inside), inside, outside)

    def scope(self, text: str, context: Mapping[str, Any], caller: Mapping[str, Any]) -> Scope:
        """Only the formula's names are kept. An array with a value a row counts as a column."""
        known = dict.fromkeys(self.source.names)
        mentioned = names_in(text)

        def needed(names: Mapping[str, Any]) -> dict[str, Any]:
            """A variable that merely shares a column's name must stay out of a pickled result."""
            found = {name: names[name] for name in mentioned if name in names}
            unused = {name for name in found if mentioned[name] or name in known}
            unused -= {name for name in found if callable(found[name]) and is_called(name, text)}
            return {name: value for name, value in found.items() if name not in unused}

        context, caller = needed(context), needed(caller) | {"__name__": caller.get("__name__")}
        rows = None if self.source.index is None else (len(self.source.index),)
        for name, value in (caller | context).items():
            if rows and isinstance(value, _ARRAYS) and shape_of(value) == rows:
                known[name] = None
        return Scope(known, context, caller)

    def sample(
        self, formula: BoundFormula, in_options: list[str], missing: str, optional: list[str]
    ) -> Sample:
        used, scope = [*formula.variables, *in_options], formula.scope
        read_all = any(call.entry.written for call in formula.calls)
        stored = set(self.source.names)
        for name in used:
            if name not in stored and name not in self.outside:
                self.outside[name] = _aligned(scope.lookup(name, False), name, self.source)
        inside = [name for name in dict.fromkeys(used) if name in stored]
        if not inside:
            raise FormulaError("The formula uses no column of the data. Check the column names.")
        source = self.source.restricted(inside, self.source.names if read_all else ())
        if any(call.entry.fill for call in formula.calls):
            self.outside |= _filled(formula, every_row(source, inside, self.outside), missing)
            inside = [name for name in inside if name not in self.outside] or inside[:1]
        return complete_rows(source, inside, self.outside, missing, frozenset(optional))


def _filled(formula: BoundFormula, sample: Sample, missing: str) -> Rows:
    """Let each call fill the gaps that have a meaning for it. All must agree to fill a control."""
    controls = formula.in_controls
    controls += [n for call in formula.calls for e in call.variable_options for n in e.variables]
    agreed = missing != "raise" and all(call.entry.fill for call in formula.calls)
    fillable = sorted(set(sample.gaps).intersection(controls).difference(formula.in_outcomes))
    filled: Rows = {}
    for call in formula.calls:
        if call.entry.fill and sample.n:
            bound = inspect.signature(call.entry.build).bind(None, *call.arguments, **call.keywords)
            filled |= call.entry.fill(sample, bound.arguments, fillable if agreed else [])
    return filled


def _outcome_values(outcome: Expression, sample: Sample) -> tuple[np.ndarray, str]:
    """The outcome as numbers, and the label that counts as 1 if it has two labels."""
    values, event = outcome.values(sample.gather(outcome.variables), sample.n), ""
    if columns.is_labels(values) and len(columns.levels(values)) == 2:
        arms = Arms.of(outcome.label, values, "The outcome")
        if arms.levels.dtype.kind not in "iuf":
            values, event = columns.codes(values, arms.levels), show(arms.levels[1])
    y = columns.numbers(values, f"The outcome {outcome.label!r}")
    columns.check_magnitude(max(y.max(), -y.min()), f"The outcome {outcome.label!r}")
    if y.min() == y.max():
        raise DataError(
            f"The outcome {outcome.label!r} is {show(y[0])} in every row used, so there is "
            "nothing to explain. Check the column."
        )
    return y, event


def bind(
    text: str,
    data: Any,
    options: Options,
    *,
    cluster: Any,
    weights: Any,
    strata: Any,
    vcov: Any,
    context: Mapping[str, Any],
    caller: Mapping[str, Any],
) -> Specification:
    """Read a formula and its data. `caller` holds the variables where the formula was written."""
    source = open_source(data)
    if source.index is None and not isinstance(options.regression, Selector):
        raise RieszError(
            f"regression={type(options.regression).__name__}() needs all rows in memory, so it "
            "cannot run on a Dask frame. Use Lasso() or Dantzig(), or pass frame.compute()."
        )
    normalized = normalize(text, set(source.names))
    parsed, binder = parse_formula(normalized), _Columns(source)
    scope = binder.scope(normalized, context, caller)
    clusters = binder.clusters(cluster)
    check_options(vcov, strata, clusters)
    weights = None if weights is None else binder.option("weights", weights)
    strata = None if strata is None else binder.option("strata", strata)
    sites = {k: binder.option(k, v) for k, v in vcov.columns.items()} if vcov else {}
    # A row that lacks its site is an error, and so is not dropped with the incomplete ones.
    located = binder.apart(sites.values()) if sites else None
    if options.has_given_folds:
        options = replace(options, folds=binder.option("folds", options.folds), repeats=1)
    parts = [part for name in clusters for part in parts_of(name, source.names)]
    in_options = [n for n in (*parts, weights, strata, options.folds) if isinstance(n, str)]
    taken = {*in_options, *sites.values(), *source.index_names}
    spare = [name for name in source.names if name not in taken]
    formula = BoundFormula.of(on_one_line(text), parsed, scope, spare, options.max_columns)

    beside_outcomes = {*replace(formula, outcomes=()).variables, *in_options}
    lacking = [name for name in formula.in_outcomes if name not in beside_outcomes]
    optional = []
    if options.missing == "indicator":
        required = {*formula.without(formula.variables).variables, *in_options}
        optional = [name for name in formula.variables if name not in required]
    read = partial(binder.sample, formula, in_options, options.missing)
    sample = read(lacking if options.missing == "weight" else optional)
    wider = None
    if not (sample.gaps.keys().isdisjoint(lacking) or any(c.entry.fill for c in formula.calls)):
        wider = sample if options.missing == "weight" else read(optional + lacking)
    locate: _Locate | None = None
    if located is not None:
        locate = partial(replace(vcov, **sites).read, located)
    elif strata is not None:
        locate = partial(Survey.read, strata, clusters, parts, binder.apart([strata, *parts]))
    start = Specification(formula, options, sample, weights, clusters, cluster is False)
    complete = partial(_completed, optional, locate)
    everyone = None if wider is None else partial(complete, replace(start, sample=wider))
    return replace(complete(start), everyone=everyone)


def _completed(optional: list[str], locate: _Locate | None, start: Specification) -> Specification:
    """Add the weights, the outcomes and the derived columns to the rows that were read."""
    formula, sample, weights = start.formula, start.sample, start.weights
    for name, constant in formula.comparisons:
        columns.check_comparable(sample.column(name), constant, name)
    dropped = {"missing": sample.total - sample.n}
    if weights is not None:
        values = read_weights(sample.column(weights), weights)
        dropped["zero weight"] = int(np.sum(values == 0))
        sample = sample.subset(np.flatnonzero(values))
        sample = sample.assign({WEIGHT: values[values > 0] / values[values > 0].mean()})
    sample = with_gaps_filled(sample, optional)
    formula = reduce(BoundFormula.marking_gaps, sample.fills, formula)
    events, values_of, seen, patterns = {}, {}, {}, dict[bytes, str]()
    for position, outcome in enumerate(formula.outcomes):
        column, rows = outcome_column(position), rows_with(sample, outcome.variables)
        if not rows.any():
            raise DataError(f"The outcome {outcome.label!r} is missing in every row used.")
        own = sample.subset(np.flatnonzero(rows))
        y, events[outcome.label] = _outcome_values(outcome, own)
        values_of[column] = on_all_rows(y, rows)
        if isinstance(outcome, Censored):
            ended = outcome.events(own.gather(outcome.variables))
            values_of[event_column(column)] = on_all_rows(ended, rows)
        if not rows.all():  # outcomes that have the same rows share a study
            seen[outcome.label] = patterns.setdefault(rows.tobytes(), f"{column} seen")
            values_of[seen[outcome.label]] = rows.astype(np.int8)
    formula, derived = with_derived_columns(formula)
    sample = with_values(sample.assign(values_of), derived)
    sample = with_values(sample, [e for call in formula.calls for e in call.variable_options])
    sample = with_values(sample, chain(*formula.absorbed), as_labels=False)
    crossed = [parts_of(name, sample.source.names) for name in start.clusters]
    sample = with_crossed(sample, [*crossed, *formula.absorbed_parts])
    absorbed = tuple(dict.fromkeys(map("^".join, formula.absorbed_parts)))
    dependence, sample, clusters = locate(sample) if locate else (None, sample, start.clusters)
    bound = replace(start, formula=formula, sample=sample, dropped=dropped, events=events)
    return replace(bound, absorbed=absorbed, seen=seen, clusters=clusters, dependence=dependence)
