"""What a fit's summary and its columns of a table hold."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from rieszreg.estimand.labels import FIRST_STAGE, Section
from rieszreg.estimand.protocols import HasCautions
from rieszreg.estimand.thin import left_out_note
from rieszreg.exceptions import RieszError
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.notes import Joint
from rieszreg.report.interop import TableColumn, read_estimates
from rieszreg.report.summary import Summary
from rieszreg.results import curves, description, subtables
from rieszreg.results.fit import AssembledFit

_ROWS_OF_A_CURVE = 7


def summary(fit: AssembledFit, alpha: float) -> Summary:
    main = fit.main
    notes = _cautions(fit, alpha) + description.curve_notes(fit.sections)
    hidden = [text for section in fit.sections for text in _unlisted(section)]
    stages = [s.denominators for s in fit.sections if s.denominators]
    unlisted = hidden + [text for section in stages for text in _unlisted(section)]
    tables = {}
    for subtable in dict.fromkeys([None, *(label.subtable for label in fit.assembly.labels)]):
        if subtable is None or subtable.summarized:
            rows = fit.table(fit.assembly, subtable)
            table = rows._inference.table(rows._names, alpha)
            if subtable is None and len(fit.specification.outcomes) > 1:
                table.insert(4, "adj. P", main.adjusted_pvalues)
                notes.append(
                    f"adj. P allows for testing all {len(table)} rows (Romano–Wolf). "
                    "conf_int(joint=True) gives simultaneous intervals."
                )
            tables[subtable.title if subtable else ""] = table[~table.index.isin(unlisted)]
    if hidden:
        notes.append(f"The table leaves out {len(hidden)} points; band() and plot() give all.")
    groups = [label for label in main._labels if label.group and label.point is None]
    if len(fit.on_curve) > 1 or len(groups) > 1:
        notes.append("These intervals hold one at a time; band() gives simultaneous ones.")
    notes += _tests(fit) + fit.least_squares.notes()
    return main._summary(tables, description.bandwidth_fact(fit.sections), notes, alpha)


def table_columns(fit: AssembledFit, alpha: float) -> list[TableColumn]:
    main = fit.main
    if len(fit.specification.outcomes) > 1:
        return _outcome_columns(fit, alpha)
    column = main._table_column(alpha)
    cautions = main._description.notes + _cautions(fit, alpha)
    cautions += description.curve_notes(fit.sections)
    if len(fit.on_curve) > 1 or sum(bool(label.group) for label in main._labels) > 1:
        cautions.append(Joint("Tests and intervals hold one at a time, not jointly."))
    for pool, sections in zip(fit.pools, fit.by_pool, strict=True):
        own = column.estimates.index.isin([p.text for each in sections for p in each.labels])
        unnamed = column.estimates["interval"] == ""
        column.estimates.loc[own & unnamed, "interval"] = pool.estimand.wording.intervals
    if len(fit.assembly.subtable(FIRST_STAGE)):
        stage = fit.table(fit.assembly, FIRST_STAGE)
        rows = read_estimates(stage, alpha)
        column = column._replace(first_stage=rows, instrumented=stage.outcome)
    facts = column.facts | description.bandwidth_fact(fit.sections)
    return [column._replace(facts=facts, cautions=[*cautions, *map(Joint, _tests(fit))])]


def _outcome_columns(fit: AssembledFit, alpha: float) -> list[TableColumn]:
    columns, adjusted = [], fit.main.adjusted_pvalues
    family = (
        f"Adjusted p-values allow for the {len(adjusted)} tests (Romano–Wolf). "
        "Stars and intervals do not."
    )
    for position, outcome in enumerate(fit.specification.outcomes.values()):
        (column,) = table_columns(AssembledFit(*fit.of_outcome(position)), alpha)
        names = [f"{outcome}: {name}" for name in column.estimates.index]
        column.estimates["adjusted"] = adjusted[names].to_numpy()
        shared = description.lacking_outcomes(fit.specification)
        columns.append(column._replace(cautions=[*column.cautions, *shared, family]))
    return columns


def _cautions(fit: AssembledFit, alpha: float) -> list[str]:
    """Ask each estimand what a reader must know of its intervals."""
    cautions: list[str] = []
    start = 0
    for pool, sections in zip(fit.pools, fit.by_pool, strict=True):
        labels = [label for section in sections for label in section.labels]
        inference = fit.assembly.inference.subset(start + np.arange(len(labels)))
        cautions += [left_out_note(pool.left_out)] if pool.left_out else []
        if isinstance(pool.estimand, HasCautions):
            cautions += pool.estimand.cautions(labels, inference, alpha)
        start += len(labels)
    return list(dict.fromkeys(cautions))


def _tests(fit: AssembledFit) -> list[str]:
    """Give the joint tests that suit these rows, each as a sentence."""
    notes: list[str] = []
    zero, constant = partial(curves.test_zero, fit), partial(curves.test_constant, fit)
    groups = [label for label in fit.main._labels if label.group and label.point is None]
    tests: list[Callable[[], JointTest]] = []
    if len({label.group for label in groups}) > 1:
        tests.append(fit.main.test_equal)
    if any(section.smoother and len(section.labels) > 1 for section in fit.sections):
        tests += [zero, constant]
    elif any(len(section.gaps) > 1 for section in fit.sections):
        tests.append(zero)
    for test in tests:
        with suppress(RieszError):  # the table stands without it, and the method says why
            notes.append(repr(test()))
    return [repr(test) for own in subtables.tests(fit) for test in own.values()] + notes


def _unlisted(section: Section) -> list[str]:
    """List the points of a long curve that a summary leaves out."""
    if section.smoother is None or len(section.labels) <= 20:
        return []
    shown = np.linspace(0, len(section.labels) - 1, _ROWS_OF_A_CURVE).round()
    return [label.text for i, label in enumerate(section.labels) if i not in shown]
