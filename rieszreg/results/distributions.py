"""The distribution functions behind quantile effects, with their bands and plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import DISTRIBUTIONS
from rieszreg.estimand.protocols import HasTables
from rieszreg.exceptions import RieszError
from rieszreg.report.plots import plot_curves
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def distribution_bands(pools: Sequence[Pool], alpha: float) -> pd.DataFrame:
    """Give each curve's points, with limits that are simultaneous over all curves."""
    sections = {}
    for pool in pools:
        if not isinstance(pool.estimand, HasTables):
            continue
        for section in pool.estimand.table(pool, DISTRIBUTIONS)[0]:
            # Several contrasts share their reference arm, which is listed once.
            first, tilt = section.labels[0], pool.estimand.localization.given.get("tilt")
            name = first.family + ("" if tilt is None else f", tilt={tilt.label}")
            sections[name, first.group] = section
    if not sections:
        raise RieszError("These results hold no distributions. Fit qte(d) or qtt(d).")
    assembly = assemble(list(sections.values()), pools[0].variance)
    band = pd.DataFrame(assembly.inference.band(alpha)).clip(0, 1)
    curves = [
        ", ".join(filter(None, [name, label.group]))
        for (name, _), section in sections.items()
        for label in section.labels
    ]
    band.insert(0, "point", [label.point for label in assembly.labels])
    return band.assign(curve=curves)


def plot_distributions(
    fit: AssembledFit, alpha: float, ax: Axes | None, label: str | None, color: Any
) -> Axes:
    band = distribution_bands(fit.pools, alpha)
    xlabel, ylabel = fit.main._description.measured, "Share at or below"
    few = band["point"].nunique() < 12
    ax = plot_curves(
        band,
        xlabel=xlabel,
        ylabel=ylabel,
        discrete=few,
        alpha=alpha,
        ax=ax,
        label=label,
        color=color,
    )
    ax.set_yticks(np.linspace(0, 1, 5))
    if not few:
        ax.locator_params("x", nbins=5)
    return ax
