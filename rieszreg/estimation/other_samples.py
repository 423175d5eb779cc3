"""Reading the frames from outside the data that a functional averages over."""

from __future__ import annotations

from typing import Any

import numpy as np

from rieszreg.crossfit.study import OtherSample, Study
from rieszreg.data import columns
from rieszreg.data.missing import FilledSource
from rieszreg.data.sample import Sample, complete_rows
from rieszreg.data.sources import open_source
from rieszreg.dictionary.factors import is_rowwise
from rieszreg.estimand.checks import check_within_range
from rieszreg.estimand.contract import Estimand
from rieszreg.exceptions import DataError, FormulaError, suggest
from rieszreg.formula.expression import Expression
from rieszreg.learners.nuisances import Functional
from rieszreg.specification.binding import read_weights, with_values
from rieszreg.specification.specification import Specification


def _open(frame: Any, needed: list[str], specification: Specification, label: str) -> Sample:
    if isinstance(frame, Expression | str):
        raise FormulaError(f"{label} needs a data frame. Pass it by name, through context=.")
    source = FilledSource(open_source(frame), specification.sample.fills)
    for name in needed:
        if name not in source.names:
            raise DataError(
                f"The other sample of {label} lacks the column {name!r}. "
                f"{suggest(name, source.names)}"
            )
    if not needed:
        raise FormulaError(f"{label} is zero without controls. List some after the '|'.")
    names = needed + [name for name in source.names if name == specification.weights]
    return complete_rows(source.restricted(names), names, {}, specification.options.missing)


def read_other_samples(
    study: Study, estimand: Estimand, functional: Functional, specification: Specification
) -> list[OtherSample]:
    """Read each frame. Its rows count equally, unless it has the column that weights= names."""
    dictionary, label, weights = study.dictionary, estimand.call, specification.weights
    derived = [e for e in estimand.localization.given.values() if not e.plain]
    mixing = [factor.label for factor in dictionary.factors if factor.pinned]
    mixing += [e.label for e in derived if not is_rowwise(e, study.sample)]
    if mixing:
        raise FormulaError(
            f"{mixing[0]} looks at other rows, so it would be wrong in the other sample of "
            f"{label}. Use center(), standardize() or qcut(), which remember the data's values."
        )
    made = {expression.label for expression in derived}
    reads = [*dictionary.reads, *functional.reads, *(v for e in derived for v in e.variables)]
    needed = [name for name in dict.fromkeys(reads) if name not in made]
    bound = []
    for sign, frame in estimand.design.other_frames:
        sample = with_values(_open(frame, needed, specification, label), derived)
        share = np.ones(sample.n)
        if weights in sample.source.names:
            share = read_weights(sample.column(weights), weights)
        if functional.weight is not None:
            share = share * functional.weight(sample.gather(functional.reads))
        if np.count_nonzero(share) < 2:
            where = f" in {estimand.headings[0].group}" if estimand.headings[0].group else ""
            raise DataError(f"The other sample of {label} has fewer than two rows{where}.")
        spaced = sample.subset(np.arange(0, sample.n, sample.n // 20_000 + 1))
        for name, values in spaced.gather(needed).items():
            observed = study.pilot_rows.get(name, values)
            if not columns.is_labels(observed):
                other = columns.numbers(values, f"{name!r} in the other sample")
                check_within_range(name, other, columns.numbers(observed), label)
        bound.append(OtherSample(sign, sample, share / share.sum(), id(frame)))
    return bound
