"""Other samples of the controls, over which a functional averages the regression."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from rieszreg.crossfit.study import SHARE, Outside, Study
from rieszreg.data import columns
from rieszreg.data.sample import Sample, complete_rows
from rieszreg.data.sources import open_source
from rieszreg.dictionary.factors import treats_rows_alone
from rieszreg.exceptions import DataError, FormulaError, suggest
from rieszreg.formula.expression import Expression
from rieszreg.planning.checks import check_within_range
from rieszreg.planning.intake import Intake, read_weights


def _rowwise(expression: Expression, study: Study) -> bool:
    rows = study.sample.gather(expression.variables)
    return treats_rows_alone(lambda part: expression.values(part, columns.length(part)), rows, rows)


def _open(frame: Any, needed: list[str], intake: Intake, missing: str, label: str) -> Sample:
    if isinstance(frame, Expression | str):
        raise FormulaError(f"{label} needs a data frame. Pass it by name, through context=.")
    source = open_source(frame)
    for name in needed:
        if name not in source.names:
            raise DataError(
                f"The other sample of {label} lacks the column {name!r}. "
                f"{suggest(name, source.names)}"
            )
    if not needed:
        raise FormulaError(f"{label} is zero without controls. List some after the '|'.")
    names = needed + ([intake.weights] if intake.weights in source.names else [])
    return complete_rows(source.restricted(names), names, {}, missing)


def bind_samples(
    study: Study,
    index: int,
    derived: Iterable[Expression],
    intake: Intake,
    missing: str,
    label: str,
) -> list[Outside]:
    """A sample's rows count equally, unless it has the column that weights= names."""
    dictionary, effect = study.task.dictionary, study.task.effects[index]
    if len({id(frame) for _, frame in effect.samples}) < len(effect.samples):
        raise FormulaError(f"{label} compares a sample with itself. Give base= another, or none.")
    derived = [expression for expression in derived if not expression.plain]
    mixing = [f.label for f in dictionary.factors if f.pinned]
    if mixing := mixing + [e.label for e in derived if not _rowwise(e, study)]:
        raise FormulaError(
            f"{mixing[0]} looks at other rows, so it would be wrong in the other sample of "
            f"{label}. Use center(), standardize() or qcut(), which remember the data's values."
        )
    made = {expression.label for expression in derived}
    reads = [*dictionary.reads, *effect.reads, *(v for e in derived for v in e.variables)]
    needed = [name for name in dict.fromkeys(reads) if name not in made]
    bound = []
    for sign, frame in effect.samples:
        sample = _open(frame, needed, intake, missing, label)
        sample = sample.assign(
            {e.label: e.values(sample.gather(e.variables), sample.n) for e in derived}
        )
        share = np.ones(sample.n)
        if intake.weights in sample.source.names:
            share = read_weights(sample.column(intake.weights), intake.weights)
        if effect.weight is not None:
            share = share * effect.weight(sample.gather(effect.reads))
        if np.count_nonzero(share) < 2:
            where = f" in {effect.rows[0].group}" if effect.rows[0].group else ""
            raise DataError(f"The other sample of {label} has fewer than two rows{where}.")
        spaced = sample.subset(np.arange(0, sample.n, sample.n // 20_000 + 1))
        for name, values in spaced.gather(needed).items():
            if not columns.is_labels(observed := study.pilot_rows.get(name, values)):
                as_numbers = partial(columns.numbers, name=f"{name!r} in the other sample")
                check_within_range(name, as_numbers(values), as_numbers(observed), label)
        bound.append(Outside(sign, sample.assign({SHARE: share / share.sum()}), id(frame)))
    return bound
