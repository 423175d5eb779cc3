"""Reading the frames from outside the data that a functional averages over."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import OtherSample, Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows, Values
from rieszreg.data.sample import Sample, complete_rows, rows_with
from rieszreg.data.sources import open_source
from rieszreg.dictionary.factors import is_rowwise
from rieszreg.estimand.checks import OUTSIDE_SHARE, check_within_range
from rieszreg.estimand.contract import Estimand
from rieszreg.exceptions import DataError, FormulaError, OverlapError, suggest
from rieszreg.formula.expression import Expression
from rieszreg.learners.nuisances import AS_OBSERVED, Changes, Functional
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS, PILOT_ROWS, ROWS_FOR_A_RULE
from rieszreg.plan import Choice
from rieszreg.specification.binding import read_weights, with_values
from rieszreg.specification.levels import level_of, parts_of
from rieszreg.specification.specification import Specification

_FEW_SHARE = 0.05  # of the rows; with more that are new or far, the frames are likely coded apart


def _open(frame: Any, needed: list[str], specification: Specification, label: str) -> Sample:
    if isinstance(frame, Expression | str):
        raise FormulaError(f"{label} needs a data frame. Pass it by name, through context=.")
    source, fills = open_source(frame), specification.sample.fills
    needed = specification.sample.stored(needed)
    for name in needed:
        if name not in source.names:
            raise DataError(
                f"The other sample of {label} lacks the column {name!r}. "
                f"{suggest(name, source.names)}"
            )
    if not needed:
        raise FormulaError(
            f"{label} needs controls, by which the samples differ. List some after the '|'."
        )
    needed = needed + [name for name in source.names if name == specification.weights]
    optional = set(_cluster_columns(specification, source.names)).difference(needed)
    names, missing = list(dict.fromkeys([*needed, *optional])), specification.options.missing
    sample = complete_rows(source.restricted(names), names, {}, missing, {*optional, *fills})
    return replace(sample, fills=fills)


def read_other_samples(
    study: Study, estimand: Estimand, functional: Functional, specification: Specification
) -> list[OtherSample]:
    """Read each frame. If it has the columns that weights= and cluster= name, they apply."""
    dictionary, label, weights = study.dictionary, estimand.call, specification.weights
    options = estimand.localization.given.values()
    derived = [each for each in options if not each.plain]
    mixing = [factor.label for factor in dictionary.factors if factor.pinned]
    mixing += [e.label for e in derived if not is_rowwise(e, study.sample)]
    if mixing:
        raise FormulaError(
            f"{mixing[0]} looks at other rows, so it would be wrong in the other sample of "
            f"{label}. Use center(), standardize() or qcut(), which remember the data's values."
        )
    made = {expression.label for expression in derived}
    reads = [*dictionary.reads, *functional.reads, *(v for e in derived for v in e.variables)]
    pieces = functional.outside or AS_OBSERVED.form({})
    moved = {name for piece in pieces for name in piece.changes}
    for name in moved.intersection(name for each in options for name in each.variables):
        raise FormulaError(f"{label} sets {name!r}, so by= and tilt= cannot use it. Use a control.")
    needed = [name for name in dict.fromkeys(reads) if name not in {*made, *moved}]
    bound = []
    for sign, frame in estimand.design.other_frames:
        sample = with_values(_open(frame, needed, specification, label), derived)
        if moved:
            sample = _within_reach(sample, study, needed, label)
        share = np.ones(sample.n)
        if weights in sample.source.names:
            share = read_weights(sample.column(weights), weights)
        if functional.weight is not None:
            share = share * functional.weight(sample.gather(functional.reads))
        if np.count_nonzero(share) < 2:
            where = f" in {estimand.headings[0].group}" if estimand.headings[0].group else ""
            raise DataError(f"The other sample of {label} has fewer than two rows{where}.")
        counted = np.flatnonzero(share) if moved else np.arange(sample.n)
        probed = sample.subset(counted[:: len(counted) // PILOT_ROWS + 1]).gather(needed)
        share, clusters = share / share.sum(), _clusters(sample, specification)
        key = hash((id(frame), sample.n))  # another call may keep other rows of the same frame
        for coefficient, changes in pieces:
            _check_is_covered(probed, study, changes, label)
            own = sample.assign({n: _in_arm(study, n, v, sample.n) for n, v in changes.items()})
            bound.append(OtherSample(sign * coefficient, own, share, key, changes, clusters))
    return bound


def _clusters(sample: Sample, specification: Specification) -> np.ndarray | None:
    """Number a frame's clusters. A row that lacks its cluster is one by itself."""
    names, codes = _cluster_columns(specification, sample.source.names), -1 - np.arange(sample.n)
    named = np.flatnonzero(rows_with(sample, names))
    if len(named):
        codes[named] = level_of(sample.subset(named), names)
    codes = pd.factorize(codes)[0]
    return codes if codes.max() + 1 >= MIN_ARM_CLUSTERS else None


def _cluster_columns(specification: Specification, names: Collection[str]) -> list[str]:
    """Give those of the first kind of cluster that a frame has. Units in strata take two."""
    first = specification.clusters[:1]
    return [part for name in first for part in parts_of(name, names) if part in names]


def _in_arm(study: Study, name: str, level: Any, n: int) -> Values:
    """Repeat a level in the type that its column has."""
    values = study.pilot_rows[name]
    return values[[np.argmax(values == level)]].repeat(n)


def _beyond(values: Values, observed: np.ndarray, name: str) -> np.ndarray:
    """Give each value's distance from the observed range, which is negative inside it."""
    values = columns.numbers(values, f"{name!r} in the other sample")
    return np.maximum(observed.min() - values, values - observed.max())


def _within_reach(sample: Sample, study: Study, needed: list[str], label: str) -> Sample:
    """Leave out a few rows that the data say nothing of: a new level, or a far value."""
    rows, far = sample.gather([*needed, *sample.derived]), {}
    for factor in study.dictionary.factors:
        if factor.levels is not None and rows.keys() >= set(factor.reads):
            far[factor.label] = columns.codes(factor.evaluate(rows), factor.levels) < 0
    lost = np.any([np.zeros(sample.n, bool), *far.values()], axis=0)
    for name in needed:
        if name in study.pilot_rows and not columns.is_labels(study.pilot_rows[name]):
            observed = columns.numbers(study.sample.column(name))
            beyond = _beyond(rows[name], observed, name)
            far[name] = far.get(name, False) | (beyond > observed.std())
            lost |= beyond > np.ptp(observed)  # straight tails carry a fit to the others
    if np.any(list(far.values()), axis=0).sum() > max(_FEW_SHARE * sample.n, MIN_ARM):
        name = max(far, key=lambda name: far[name].sum())
        raise OverlapError(
            f"{label} is not identified: {far[name].mean():.0%} of the other sample has values of "
            f"{name} that are new, or far outside the range of the data. Check that both frames "
            "code it alike, or keep the rows that the data resemble."
        )
    sample = sample.subset(np.flatnonzero(~lost))
    kept = f"{sample.n:,}" + f" of {sample.total:,}" * (sample.n < sample.total)
    reason = "Those that lack a control, or have a new level or a far value, are left out."
    study.choices += (Choice("Rows averaged over", kept, reason, "correct or drop them in to="),)
    return sample


def _check_is_covered(rows: Rows, study: Study, changes: Changes, label: str) -> None:
    """Refuse rows that lie where the data, or the arm that they are moved to, have none."""
    used = study.learned_from[study.pilot_positions]
    for name, level in changes.items():
        used = used & (study.pilot_rows[name] == level)
    for name, values in rows.items():
        observed = study.pilot_rows[name][used] if name in study.pilot_rows else values
        if not changes:
            if not columns.is_labels(observed):
                other = columns.numbers(values, f"{name!r} in the other sample")
                check_within_range(name, other, columns.numbers(observed), label)
        elif len(observed) >= ROWS_FOR_A_RULE:
            if columns.is_labels(observed):
                share = np.mean(columns.codes(values, columns.levels(observed)) < 0)
            else:
                share = np.mean(_beyond(values, columns.numbers(observed), name) > 0)
            if share > OUTSIDE_SHARE:
                arm = " and ".join(f"{n} = {columns.show(v)}" for n, v in changes.items())
                raise OverlapError(
                    f"{label} is not identified: {share:.0%} of the other sample lies at values of "
                    f"{name} where no row has {arm}. Keep the rows that both arms resemble."
                )
