"""What both kinds of diagnostics share: the head of their summary, and the choice of a plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rieszreg.exceptions import RieszError, suggest
from rieszreg.report.diagnostic_plots import new_grid
from rieszreg.report.summary import Summarized
from rieszreg.results.description import Description
from rieszreg.results.portable import Portable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Diagnosed(Portable, Summarized):
    """`kinds` lists the plots of each functional, under its label."""

    def __init__(self, kinds: dict[str, Sequence[str]], about: Description) -> None:
        self._kinds, self._about = kinds, about

    @property
    def _facts(self) -> dict[str, str]:
        return {name: self._about.facts[name] for name in ("Formula", "No. observations")}

    def _draw(self, kind: str, of: str, ax: Axes | None, label: str | None, color: Any) -> Axes:
        raise NotImplementedError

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
                "balance", "bandwidths" or "first_stage".
            of: The functional, as the tables label it. The default is the first. The plot of
                influence covers all functionals.
            ax: Axes to draw one kind on.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.
        """
        of = next(iter(self._kinds)) if of is None else of
        if of not in self._kinds:
            raise RieszError(f"No functional is labelled {of!r}. {suggest(str(of), self._kinds)}")
        kinds = self._kinds[of]
        if kind is None and ax is None:
            figure, axes = new_grid(of)
            for each, panel in zip(kinds, axes, strict=False):
                self._draw(each, of, panel, label, color)
            for unused in axes[len(kinds) :]:
                unused.remove()
            return figure
        if kind is None or kind not in kinds:
            raise RieszError(f"kind={kind!r} names no single plot. {suggest(str(kind), kinds)}")
        return self._draw(kind, of, ax, label, color)
