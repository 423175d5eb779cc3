"""The results of a fit."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rieszreg.exceptions import RieszError
from rieszreg.functionals.did import GROUP_TIME
from rieszreg.inference import hypotheses
from rieszreg.inference.hypotheses import JointTest
from rieszreg.planning.estimands import check_bandwidth
from rieszreg.planning.intake import Intake
from rieszreg.planning.options import Options
from rieszreg.report.plots import plot_curves
from rieszreg.report.summary import Summary
from rieszreg.results import description
from rieszreg.results.assembly import FIRST_STAGE, Assembled, assemble
from rieszreg.results.parameters import Parameters
from rieszreg.results.projection import project
from rieszreg.scores import Fitted, Score, averaged
from rieszreg.targets import Part, Target

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS_OF_A_CURVE = 7


class Results(Parameters):
    """Debiased estimates, with the cross-fitted functions behind them."""

    def __init__(self, intake: Intake, options: Options, targets: list[Target]) -> None:
        sampling = targets[0].sampling
        self._intake, self._options, self._targets = intake, options, targets
        self._parts = [part for target in targets for part in target.parts()]
        self._all = assemble(self._parts, sampling)
        self._description = description.describe(intake, options, targets, sampling)
        self.__dict__.update(self._panel(self._all, "").__dict__)

    def _panel(self, assembled: Assembled, name: str, title: str = "") -> Parameters:
        rows = assembled.panel(name)
        about = replace(self._description, title=title or name or self._description.title)
        places = [assembled.places[i] for i in rows]
        return Parameters(
            places, assembled.inference.subset(rows), partial(assembled.scores, rows), about
        )

    def _named_panel(self, name: str, needs: str) -> Parameters:
        if not len(self._all.panel(name)):
            raise RieszError(f"These results have no {name.lower()}, which only {needs} gives.")
        return self._panel(self._all, name)

    @property
    def first_stage(self) -> Parameters:
        """For `late`: the effect of the instrument on the treatment."""
        return self._named_panel(FIRST_STAGE, "late(d, z)")

    @property
    def group_time(self) -> Parameters:
        """For `did` with more than two periods: the effect for each cohort and period."""
        return self._named_panel(GROUP_TIME, "did() with more than two periods")

    def _by_row(
        self, values: Callable[[Target, Fitted], np.ndarray], shared: bool
    ) -> pd.Series | pd.DataFrame:
        """A Series, or a column for each function where there are several."""
        found: dict[int, tuple[str, np.ndarray]] = {}
        for target in self._targets:
            for member in target.members:
                spread = np.full(self.nobs, np.nan)
                positions = member.study.positions
                spread[slice(None) if positions is None else positions] = values(target, member)
                label = target.place().label if positions is None else member.effect.moves[0]
                found.setdefault(id(member.study if shared else member.effect), (label, spread))
        frame = pd.DataFrame(dict(found.values()), index=self._description.index)
        return frame.iloc[:, 0] if frame.shape[1] == 1 else frame

    @property
    def riesz(self) -> pd.Series | pd.DataFrame:
        """The out-of-fold representer α̂, with a column for each functional if there are several."""
        return self._by_row(Target.representer, shared=False)

    @property
    def fittedvalues(self) -> pd.Series | pd.DataFrame:
        """The out-of-fold regression γ̂."""
        return self._by_row(lambda _, member: averaged(member.regression()), shared=True)

    @property
    def resid(self) -> pd.Series | pd.DataFrame:
        """The outcome less `fittedvalues`."""
        return self._by_row(lambda _, member: averaged(member.residuals()), shared=True)

    def estimators(self) -> pd.DataFrame:
        """The plug-in, weighting and doubly robust estimates. Only the last has a standard error,
        as the other two carry the bias of one regularized fit."""
        if any(target.estimand.along for target in self._targets):
            raise RieszError("estimators() compares averages. Fit the functional without a curve.")
        targets = [target for target in self._targets if not target.row.panel]

        def column(numerator: Callable[[Fitted, int], np.ndarray]) -> np.ndarray:
            def score(member: Fitted) -> Score:
                return member.ratio(partial(numerator, member))

            return np.concatenate([t.means(t.pooled(score))[1].values for t in targets])

        columns = {"plug_in": column(Fitted.plug_in), "weighting": column(Fitted.weighted_outcome)}
        return pd.DataFrame(columns | {"doubly_robust": self.params, "se": self.bse})

    @property
    def _curve(self) -> np.ndarray:
        return np.flatnonzero([place.point is not None for place in self._places])

    def _require_curve(self) -> np.ndarray:
        if not len(self._curve):
            raise RieszError("These results hold no curve. Add along=v to the functional.")
        return self._curve

    def band(
        self,
        alpha: float = 0.05,
        *,
        bandwidth: float | None = None,
        smoothness: float | None = None,
    ) -> pd.DataFrame:
        """Simultaneous (`lower`, `upper`) and pointwise limits at each point or group.

        Args:
            alpha: One minus the level.
            bandwidth: The half-width of the windows, in place of the data-driven one.
            smoothness: A bound M on |θ″|. The band then allows for the worst bias of such a curve.
        """
        smoothed = any(part.smoother for part in self._parts)
        if not smoothed and (bandwidth is not None or smoothness is not None):
            raise RieszError("bandwidth= and smoothness= need a smooth curve. Add along=v.")
        parts, assembled = self._parts, self._all
        if check_bandwidth(bandwidth) is not None:
            parts = [part for target in self._targets for part in target.parts(bandwidth)]
            assembled = assemble(parts, assembled.sampling)
        rows = assembled.panel("")
        on_curve = [i for i in rows if assembled.places[i].point is not None]
        rows = np.array(on_curve) if on_curve else rows
        places = [assembled.places[i] for i in rows]
        bias = None if smoothness is None else _worst_biases(parts, smoothness)[rows]
        points = [p.point if on_curve else p.group or p.label for p in places]
        band = pd.DataFrame({"point": points} | assembled.inference.subset(rows).band(alpha, bias))
        families, groups = {p.family for p in places}, {p.group for p in places}
        if len(families) > 1 or (on_curve and len(groups) > 1):
            named = len(families) > 1
            band["curve"] = [
                ", ".join(filter(None, [p.family * named, p.group * bool(on_curve)]))
                for p in places
            ]
        return band

    def test_zero(self) -> JointTest:
        """A sup-t test that the curve is zero at every point."""
        return hypotheses.sup_test(
            self._inference.subset(self._require_curve()), "the curve is zero"
        )

    def test_constant(self) -> JointTest:
        """A sup-t test that each curve is flat."""
        self._require_curve()
        keys = [None if p.point is None else (p.family, p.group) for p in self._places]
        if (contrasts := self._from_their_mean(keys)) is None:
            raise RieszError("A curve at one point is always constant. Give at= more points.")
        return hypotheses.sup_test(contrasts, "the curve is constant")

    def project(self, terms: str) -> Parameters:
        """The best linear projection of the effect on some controls, such as `"age + educ"`."""
        frame = sys._getframe(1)
        caller = {**frame.f_globals, **frame.f_locals}
        targets = [t for t in self._targets if t.row.point is None and not t.row.panel]
        if not targets:
            raise RieszError("These results are a curve, which has no effect for each row.")
        prefixes = [f"{target.place().label}: " * (len(targets) > 1) for target in targets]
        parts = [
            project(target, terms, self._intake, caller, prefix)
            for target, prefix in zip(targets, prefixes, strict=True)
        ]
        title = f"Best linear projection of {', '.join(dict.fromkeys(t.estimand.label for t in targets))}"
        return self._panel(assemble(parts, self._all.sampling), "", title)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The regression table, with `as_text()`, `as_html()`, `as_latex()` and `as_markdown()`."""
        table = self._inference.table(self._labels, alpha)
        notes = description.instrument_notes(self._inference, self._labels, alpha)
        notes += description.heap_notes(self._parts)
        hidden = {place.label for part in self._parts for place in _unlisted(part)}
        panels = {"": table.drop(index=list(hidden))}
        if len(self._all.panel(FIRST_STAGE)):
            stage = self.first_stage
            panels[FIRST_STAGE] = stage._inference.table(stage._labels, alpha).drop(
                index=list(hidden), errors="ignore"
            )
        if hidden:
            notes.append(f"The table leaves out {len(hidden)} points; band() and plot() give all.")
        groups = [place for place in self._places if place.group and place.point is None]
        if len(self._curve) > 1 or len(groups) > 1:
            notes.append("These intervals hold one at a time; band() gives simultaneous ones.")
        if len({place.group for place in groups}) > 1:
            notes.append(repr(self.test_equal()))
        if any(part.smoother and len(part.places) > 1 for part in self._parts):
            notes += [repr(self.test_zero()), repr(self.test_constant())]
        return self._summary(panels, description.bandwidth_fact(self._parts), notes, alpha)

    def plot(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        bandwidth: float | None = None,
        smoothness: float | None = None,
    ) -> Axes:
        """A curve with both bands and the data's density, or else a forest plot."""
        if not len(self._curve) and bandwidth is None and smoothness is None:
            return super().plot(alpha, ax)
        band = self.band(alpha, bandwidth=bandwidth, smoothness=smoothness)
        places = [self._places[i] for i in self._curve]
        if len(axes := {place.axis for place in places}) > 1:
            raise RieszError("The curves run along different variables. Fit and plot each alone.")
        families = {place.family for place in places}
        ylabel = f"{families.pop()} on {self.outcome}" if len(families) == 1 else self.outcome
        smoothed = [t for t in self._targets if t.estimand.along]
        smooth = any(p.smoother and p.smoother.bandwidths.any() for p in self._parts)
        discrete = not smooth or any(
            t.estimand.at is not None and len(t.estimand.at) < 12 for t in smoothed
        )
        density = _density(smoothed[0], band["point"]) if smooth else None
        return plot_curves(
            band,
            xlabel=axes.pop(),
            ylabel=ylabel,
            density=density,
            discrete=discrete,
            alpha=alpha,
            ax=ax,
        )


def _unlisted(part: Part) -> list:
    if part.smoother is None or len(part.places) <= 20:
        return []
    shown = np.linspace(0, len(part.places) - 1, _ROWS_OF_A_CURVE).round()
    return [place for i, place in enumerate(part.places) if i not in shown]


def _worst_biases(parts: list[Part], smoothness: float) -> np.ndarray:
    if not isinstance(smoothness, Real) or not 0 <= smoothness < np.inf:
        raise RieszError(f"smoothness={smoothness!r} must be a bound on |θ″|: zero or more.")
    each = [
        part.smoother.worst_bias(part.score)
        if part.smoother and part.score
        else [0.0] * len(part.places)
        for part in parts
    ]
    return smoothness * np.concatenate(each)


def _density(target: Target, points: pd.Series) -> pd.DataFrame | None:
    if points.min() == points.max():
        return None
    from scipy.ndimage import gaussian_filter1d

    span = (points.min(), points.max())
    counts, edges = np.histogram(target.v, 100, span, weights=target.sampling.weights)
    width = max(40 * target.sampling.n**-0.25, 50 / len(np.unique(points)))
    centres = np.linspace(edges[0], edges[-1], len(counts))
    return pd.DataFrame(
        {"point": centres, "density": gaussian_filter1d(counts / counts.sum(), width)}
    )
