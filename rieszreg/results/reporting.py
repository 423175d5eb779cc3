"""What a whole fit adds to the summary of its estimates, and to their columns of a table."""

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
from rieszreg.inference.notes import Joint, Note, VariableName
from rieszreg.inference.smoothing import Smoother
from rieszreg.report.interop import TableColumn, read_estimates
from rieszreg.report.summary import Summary
from rieszreg.results import curves
from rieszreg.results.description import value_range
from rieszreg.results.fit import AssembledFit
from rieszreg.results.notes import lacking_outcomes

_ROWS_OF_A_CURVE = 7


def complete(summary: Summary, fit: AssembledFit) -> None:
    """Add the fit's other tables, its cautions and its tests."""
    panels, notes = summary.panels, summary.notes
    notes += _cautions(fit, summary.alpha)
    if len(fit.specification.outcomes) > 1:
        panels[""].insert(4, "adj. P", fit.main.adjusted_pvalues)
        notes.append(
            f"adj. P allows for testing all {len(panels[''])} rows (Romano–Wolf). "
            "conf_int(joint=True) gives simultaneous intervals."
        )
    for subtable in dict.fromkeys(label.subtable for label in fit.assembly.labels):
        if subtable and subtable.summarized:
            rows = fit.table(fit.assembly, subtable)
            panels[subtable.title] = rows._inference.table(rows._names, summary.alpha)
    hidden = [text for section in fit.sections for text in _unlisted(section)]
    if hidden:
        notes.append(f"The table leaves out {len(hidden)} points; band() and plot() give all.")
    hidden += [text for s in fit.sections if s.denominators for text in _unlisted(s.denominators)]
    panels.update({title: panel[~panel.index.isin(hidden)] for title, panel in panels.items()})
    groups = [label for label in fit.main._labels if label.group and label.point is None]
    if len(fit.on_curve) > 1 or len(groups) > 1:
        notes.append("These intervals hold one at a time; band() gives simultaneous ones.")
    notes += _tests(fit) + fit.least_squares.notes()
    summary.facts.update(_bandwidth(fit))


def table_column(fit: AssembledFit, alpha: float) -> TableColumn:
    """Give the column of a fit that has one outcome."""
    main = fit.main
    column = main._table_column(alpha)
    cautions = main._description.notes + _cautions(fit, alpha)
    if len(fit.on_curve) > 1 or sum(bool(label.group) for label in main._labels) > 1:
        cautions.append(Joint("Tests and intervals hold one at a time, not jointly."))
    for pool, rows in zip(fit.pools, fit.rows, strict=True):
        own = column.estimates.index.isin([fit.assembly.labels[i].text for i in rows])
        unnamed = column.estimates["interval"] == ""
        column.estimates.loc[own & unnamed, "interval"] = pool.estimand.wording.intervals
    if len(fit.assembly.subtable(FIRST_STAGE)):
        stage = fit.table(fit.assembly, FIRST_STAGE)
        column = column._replace(
            first_stage=read_estimates(stage, alpha), instrumented=stage.outcome
        )
    cautions += map(Joint, _tests(fit))
    return column._replace(facts=column.facts | _bandwidth(fit), cautions=cautions)


def outcome_columns(fit: AssembledFit, alpha: float) -> list[TableColumn]:
    columns, adjusted = [], fit.main.adjusted_pvalues
    shared = lacking_outcomes(fit.specification)
    shared.append(
        f"Adjusted p-values allow for the {len(adjusted)} tests (Romano–Wolf). "
        "Stars and intervals do not."
    )
    for position, outcome in enumerate(fit.specification.outcomes.values()):
        column = table_column(AssembledFit(*fit.of_outcome(position)), alpha)
        names = [f"{outcome}: {name}" for name in column.estimates.index]
        column.estimates["adjusted"] = adjusted[names].to_numpy()
        columns.append(column._replace(cautions=[*column.cautions, *shared]))
    return columns


def _bandwidth(fit: AssembledFit) -> dict[str, str]:
    widths = [h for s in fit.sections if s.smoother for h in s.smoother.bandwidths if h > 0]
    return {"Bandwidth": value_range(widths, ".3g")} if widths else {}


def _cautions(fit: AssembledFit, alpha: float) -> list[str]:
    """Ask each estimand and each curve what a reader must know of its intervals."""
    cautions: list[str] = []
    for pool, rows in zip(fit.pools, fit.rows, strict=True):
        cautions += [left_out_note(pool.left_out)] if pool.left_out else []
        if isinstance(pool.estimand, HasCautions):
            labels, inference, _ = fit.assembly.take(rows)
            cautions += pool.estimand.cautions(labels, inference, alpha)
    cautions += [note for s in fit.sections if s.smoother for note in _curve_notes(s.smoother)]
    return list(dict.fromkeys(cautions))


def _curve_notes(smoother: Smoother) -> list[Note]:
    axis, biases = smoother.axis, smoother.biases
    notes = [
        Note.of("The curve skips a stretch: ", axis.describe(s), ".") for s in axis.unidentified
    ]
    if biases.any():
        rough = smoother.points[biases > 0]
        allowance = (
            "The curve may jump or turn sharply, so tests and intervals allow for a bias "
            f"of up to {biases.max():.3g} at some points, with "
        )
        notes.append(Note.of(allowance, axis.span(rough.min(), rough.max()), "."))
    if axis.mass_points:
        each = f"Each {'mass point' if len(axis.rows) else 'value'} of "
        alone = " is estimated from its own rows, with no smoothing."
        notes.append(Note.of(each, VariableName(axis.name), alone))
    return notes


def _tests(fit: AssembledFit) -> list[str]:
    """Give the joint tests that suit these rows, each as a sentence."""
    notes = [repr(test) for test in fit.tests()]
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
    return notes


def _unlisted(section: Section) -> list[str]:
    """List the points of a long curve that a summary leaves out."""
    if section.smoother is None or len(section.labels) <= 20:
        return []
    shown = np.linspace(0, len(section.labels) - 1, _ROWS_OF_A_CURVE).round()
    return [label.text for i, label in enumerate(section.labels) if i not in shown]
