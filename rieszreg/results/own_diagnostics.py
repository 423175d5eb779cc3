"""The figures and diagnostics that an estimand supplies itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from rieszreg.exceptions import RieszError
from rieszreg.functionals.estimand import Pool
from rieszreg.functionals.labels import Binned, Diagnosis, Forest, Section
from rieszreg.inference.influence import Sampling
from rieszreg.report.plots import plot_binned, plot_forest
from rieszreg.report.summary import Summary
from rieszreg.results.assembly import assemble
from rieszreg.results.description import Description
from rieszreg.results.diagnosed import Diagnosed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_ROWS = 15


def draw(
    figure: Binned | Forest, about: Description, ax: Axes | None, label: str | None, color: Any
) -> Axes:
    if isinstance(figure, Forest):
        return plot_forest(
            figure.rows.head(_SHOWN_ROWS), xlabel=figure.xlabel, ax=ax, label=label, color=color
        )
    return plot_binned(
        figure.means,
        figure.lines,
        threshold=figure.threshold,
        xlabel=figure.xlabel,
        ylabel=(figure.ylabel or about.measured) + figure.detail,
        dated=figure.dated,
        ax=ax,
        label=label,
        color=color,
    )


def _tabulate(sampling: Sampling, section: Section) -> pd.DataFrame:
    labels = [label._replace(panel=None) for label in section.labels]
    assembly = assemble([replace(section, labels=labels)], sampling)
    table = assembly.inference.table([label.text for label in assembly.labels], 0.05)
    return table.iloc[: len(section.labels)]


class OwnDiagnostics(Diagnosed):
    """It holds the checks of a design that has its own, as `rd` does. Each table is an attribute.

    With several functionals, the tables are indexed first by functional.
    """

    def __init__(self, found: dict[str, list[Diagnosis]], about: Description) -> None:
        self._found = {label: {each.name: each for each in own} for label, own in found.items()}
        self._tables = {each.name: each for own in found.values() for each in own}
        super().__init__({label: list(own) for label, own in self._found.items()}, about)
        for kind in self._tables:
            tables = {label: own[kind].table for label, own in self._found.items() if kind in own}
            joined = pd.concat(tables, names=["functional"])
            setattr(self, kind, joined.droplevel(0) if len(found) == 1 else joined)

    @classmethod
    def of(cls, pools: Sequence[Pool], about: Description) -> OwnDiagnostics | None:
        """Give them, unless no estimand has any."""
        tabulate = partial(_tabulate, pools[0].sampling)
        found = {pool.label().text: pool.estimand.diagnoses(pool, tabulate) for pool in pools}
        if not any(found.values()):
            return None
        if not all(found.values()):
            label = next(label for label in found if found[label])
            raise RieszError(f"{label} has diagnostics of its own. Fit it in a formula alone.")
        return cls(found, about)

    def summary(self) -> Summary:
        """Give the head of each table, as text, HTML, LaTeX or Markdown."""
        panels, notes = {}, [each.note for each in self._tables.values() if each.note]
        for kind, each in self._tables.items():
            table = getattr(self, kind)
            panels[each.title] = table.head(_SHOWN_ROWS)
            if len(table) > _SHOWN_ROWS:
                notes.append(f"The attribute {kind} has {len(table) - _SHOWN_ROWS:,} more rows.")
        return Summary("Diagnostics", self._facts, panels, notes, statistic="t")

    def _draw(self, kind: str, of: str, ax: Axes | None, label: str | None, color: Any) -> Axes:
        return draw(self._found[of][kind].figure, self._about, ax, label, color)
