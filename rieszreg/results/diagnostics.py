"""What a referee asks of a fit: the checks of its nuisances, or those that its design has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Diagnosis, Section
from rieszreg.estimand.protocols import HasFigures
from rieszreg.exceptions import RieszError, suggest
from rieszreg.inference.variance import Variance
from rieszreg.limits import MOST_SHOWN
from rieszreg.report.canvas import Canvas
from rieszreg.report.figures import draw, new_grid
from rieszreg.report.summary import Summarized, Summary
from rieszreg.results.assembly import Assembly, assemble
from rieszreg.results.description import Description
from rieszreg.results.nuisance_checks import NuisanceChecks
from rieszreg.results.portable import Portable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _tabulate(variance: Variance, section: Section) -> pd.DataFrame:
    labels = [label._replace(subtable=None) for label in section.labels]
    assembly = assemble([replace(section, labels=labels)], variance)
    table = assembly.inference.table([label.text for label in assembly.labels], 0.05)
    return table.iloc[: len(section.labels)]


class _DesignChecks:
    """It holds the checks that estimands supply themselves, under each one's label."""

    def __init__(self, found: dict[str, list[Diagnosis]], about: Description) -> None:
        self._found = {label: {each.name: each for each in own} for label, own in found.items()}
        self._named = {each.name: each for own in found.values() for each in own}
        self.kinds: dict[str, Sequence[str]] = {k: list(own) for k, own in self._found.items()}
        self.tables: dict[str, Any] = {}
        self._about = about
        for kind in self._named:
            tables = {label: own[kind].table for label, own in self._found.items() if kind in own}
            joined = pd.concat(tables, names=["functional"])
            self.tables[kind] = joined.droplevel(0) if len(found) == 1 else joined

    def summary(self, facts: dict[str, str]) -> Summary:
        shown, notes = {}, [each.note for each in self._named.values() if each.note]
        for kind, table in self.tables.items():
            shown[self._named[kind].title] = table.head(MOST_SHOWN)
            if len(table) > MOST_SHOWN:
                notes.append(f"The attribute {kind} has {len(table) - MOST_SHOWN:,} more rows.")
        return Summary("Diagnostics", facts, shown, notes, statistic="t")

    def draw(self, kind: str, of: str, canvas: Canvas) -> Axes:
        return draw(canvas, self._found[of][kind].figure, self._about.measured)


class Diagnostics(Portable, Summarized):
    """It holds checks on the two fitted functions. Tables are indexed first by functional.

    A design with checks of its own has those instead: for `rd`, they are `density`, `balance`,
    `bandwidths` and `first_stage`, and for `synth`, `units`, `periods`, `fit` and `paths`.

    Attributes:
        balance: Each control's imbalance `before` and `after` weighting by α̂: the difference in
            means in standard deviations, or for a continuous treatment a correlation.
        riesz: The quantiles of α̂ in each arm, with its `rows` and `effective` size.
        effective_size: The effective sample size of each arm, (Σα̂)² / Σα̂². Where α has both signs
            by design, as for `deriv` and `plr`, it takes |α̂|, and `wrong_sign` is NaN.
        wrong_sign: The share of each arm's rows where α̂ has the sign that the true α cannot.
        influence: The rows whose removal would `change` an estimate most.
        fit: Out-of-fold `r2` and `rmse` of the regression, and the representer's `riesz_loss`
            beside the `unadjusted_loss` of one that ignores the controls.
        terms: The share of each function's fits that `selected` a term, and its mean coefficient.
        found: The formula of each term that the search found, with controls centred. `max(x, 3)` is
            a slope above 3, and `(x near 40 ± 5)` a bell curve. `index(...)` is a fitted sum of
            controls, `distance(...)` has their squares too, and `surface(...)` is many products
            of waves in them. `d × ...` says that the effect changes with the term.
    """

    def __init__(self, pools: Sequence[Pool], assembly: Assembly, about: Description) -> None:
        tabulate, found = partial(_tabulate, assembly.variance), {}
        for pool in pools:
            if isinstance(pool.estimand, HasFigures):
                found[pool.label().text] = pool.estimand.diagnoses(pool, tabulate)
        found = {label: own for label, own in found.items() if own}
        if 0 < len(found) < len(pools):
            raise RieszError(f"{min(found)} has diagnostics of its own. Fit it in a formula alone.")
        self._facts = {name: about.facts[name] for name in ("Formula", "No. observations")}
        self._checks = (
            _DesignChecks(found, about) if found else NuisanceChecks(pools, assembly, about)
        )
        self.__dict__.update(self._checks.tables)

    def summary(self) -> Summary:
        """Give the head of each table, as text, HTML, LaTeX or Markdown."""
        return self._checks.summary(self._facts)

    def plot(
        self,
        kind: str | None = None,
        *,
        of: str | None = None,
        ax: Axes | None = None,
        label: str | None = None,
        color: Any = None,
    ) -> Axes | Figure:
        """Draw one plot on its axes, or without `kind` a figure with the first four.

        Args:
            kind: "balance", "riesz", "influence", "fit" or "terms". For `rd`, it is "density",
                "balance", "bandwidths" or "first_stage". For `synth`, it is "units", "periods",
                "fit" or "paths".
            of: The functional, as the tables label it. The default is the first. The plot of
                influence covers all functionals.
            ax: Axes to draw one kind on.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The axes, or without `kind` the figure.

        Examples:
            >>> result.diagnostics().plot("balance")
        """
        of = next(iter(self._checks.kinds)) if of is None else of
        if of not in self._checks.kinds:
            raise RieszError(
                f"No functional is labelled {of!r}. {suggest(str(of), self._checks.kinds)}"
            )
        kinds = self._checks.kinds[of]
        if kind is None and ax is None:
            figure, axes = new_grid(of)
            for each, panel in zip(kinds, axes, strict=False):
                self._checks.draw(each, of, Canvas(panel, label, color))
            for unused in axes[len(kinds) :]:
                unused.remove()
            return figure
        if kind is None or kind not in kinds:
            raise RieszError(f"kind={kind!r} names no single plot. {suggest(str(kind), kinds)}")
        return self._checks.draw(kind, of, Canvas(ax, label, color))
