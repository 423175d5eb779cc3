"""The distribution functions behind quantile effects, with their bands and plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import DISTRIBUTIONS, SURVIVAL, Subtable
from rieszreg.estimand.protocols import HasTables
from rieszreg.exceptions import RieszError
from rieszreg.report.canvas import Canvas
from rieszreg.report.plots import plot_curves
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What each kind of curve shows, and the fit that has it.
_KINDS = {
    DISTRIBUTIONS: ("Share at or below", "qte(d) or qtt(d)"),
    SURVIVAL: ("Share surviving", "'Surv(time, event) ~ ate(d)'"),
}


def distribution_bands(
    pools: Sequence[Pool], alpha: float, kind: Subtable = DISTRIBUTIONS
) -> pd.DataFrame:
    """Give each curve's points, with limits that are simultaneous over all curves."""
    sections = {}
    for pool in pools:
        if not isinstance(pool.estimand, HasTables):
            continue
        for section in pool.estimand.table(pool, kind)[0]:
            # Several contrasts share their reference arm, which is listed once.
            first, tilt = section.labels[0], pool.estimand.localization.given.get("tilt")
            name = first.family + ("" if tilt is None else f", tilt={tilt.label}")
            sections[name, first.group, pool.heading.point] = section
    if not sections:
        raise RieszError(f"These results hold no {kind.title.lower()}. Fit {_KINDS[kind][1]}.")
    assembly = assemble(list(sections.values()), pools[0].variance)
    band = pd.DataFrame(assembly.inference.band(alpha)).clip(0, 1)
    curves = [
        ", ".join(filter(None, [name, label.group]))
        for (name, *_), section in sections.items()
        for label in section.labels
    ]
    band.insert(0, "point", [label.point for label in assembly.labels])
    order = np.argsort(pd.factorize(np.array(curves))[0], kind="stable")
    return band.assign(curve=curves).iloc[order].reset_index(drop=True)


def plot_distributions(
    fit: AssembledFit,
    alpha: float,
    ax: Axes | None,
    label: str | None,
    color: Any,
    kind: Subtable = DISTRIBUTIONS,
) -> Axes:
    band = distribution_bands(fit.pools, alpha, kind)
    xlabel, ylabel = fit.pools[0].heading.axis or fit.main._description.measured, _KINDS[kind][0]
    few = band["point"].nunique() < 12
    ax = plot_curves(Canvas(ax, label, color), band, xlabel, ylabel, discrete=few, alpha=alpha)
    ax.set_yticks(np.linspace(0, 1, 5))
    if not few:
        ax.locator_params("x", nbins=5)
    return ax
