"""What a referee asks of a fit: the checks of its nuisances, or those that its design has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.contract import Fitted
from rieszreg.estimand.labels import Diagnosis, Section
from rieszreg.estimand.protocols import HasFigures
from rieszreg.exceptions import RieszError, suggest
from rieszreg.inference.influence import influence_chunks
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Regression, Representer
from rieszreg.limits import MOST_NAMED, MOST_SHOWN
from rieszreg.report import figures
from rieszreg.report.canvas import Canvas
from rieszreg.report.summary import Summarized, Summary
from rieszreg.results.assembly import Assembly, assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.measures import Measures
from rieszreg.results.nuisances import named_members
from rieszreg.results.portable import Portable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KINDS = ("balance", "riesz", "influence", "fit", "terms")
_INFLUENTIAL_ROWS = 10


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
        influence: The ten rows whose removal would `change` an estimate most.
        fit: Out-of-fold `r2` and `rmse` of the regression, and the representer's `riesz_loss`
            beside the `unadjusted_loss` of one that ignores the controls.
        terms: The share of each function's fits that `selected` a term, and its mean coefficient.
        found: The formula of each term that the search found, with controls centred. `max(x, 3)` is
            a slope above 3, and `(x near 40 ± 5)` a bell curve. `index(...)` is a fitted sum of
            controls, `distance(...)` has their squares too, and `surface(...)` is many products
            of waves in them. `d × ...` says that the effect changes with the term.
    """

    def __init__(self, fit: AssembledFit) -> None:
        self._about = about = fit.description
        self._facts = {name: about.facts[name] for name in ("Formula", "No. observations")}
        # Under each functional's label: its design's checks by kind, or else its stage's measures.
        self._diagnoses: dict[str, dict[str, Diagnosis]] = {}
        self._stages: dict[str, Measures] = {}
        for pool in fit.pools:
            if isinstance(pool.estimand, HasFigures):
                for each in pool.estimand.diagnoses(pool, partial(_tabulate, pool.variance)):
                    self._diagnoses.setdefault(pool.label().text, {})[each.name] = each
        if not self._diagnoses:
            self._measure(fit)
        elif len(self._diagnoses) < len(fit.pools):
            label = min(self._diagnoses)
            raise RieszError(f"{label} has diagnostics of its own. Fit it in a formula alone.")
        for kind in self._of_each_kind:
            tables = {
                label: own[kind].table for label, own in self._diagnoses.items() if kind in own
            }
            setattr(self, kind, self._short(pd.concat(tables, names=["functional"])))

    @property
    def _of_each_kind(self) -> dict[str, Diagnosis]:
        return {kind: each for own in self._diagnoses.values() for kind, each in own.items()}

    def _short(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.droplevel(0) if len(self._diagnoses or self._stages) == 1 else table

    def _measure(self, fit: AssembledFit) -> None:
        balances = {}
        spreads = {}
        fits = {}
        terms = {}
        found = dict[str, Any]()
        for label, (member, tilt, mass) in _stages(fit).items():
            self._stages[label] = stage = Measures(member, tilt, mass)
            fits[label] = stage.held_out_fit()
            balances[label] = stage.balance()
            for arm, rows in stage.arms.items():
                spreads[label, arm] = stage.distribution(rows)
            for name in ("representer", "regression"):
                terms[label, name] = stage.selected_terms(name)
            found |= member.study.dictionary.found
            member.study.release()
        self.balance = pd.concat(balances, names=["functional"])
        self.riesz = pd.DataFrame.from_dict(spreads, "index").rename_axis(["functional", "arm"])
        self.wrong_sign = self.riesz.pop("wrong_sign")
        self.effective_size = self.riesz["effective"]
        self.influence = _influential_rows(fit.assembly, self._about.index)
        self.fit = pd.DataFrame.from_dict(fits, "index").rename_axis("functional")
        self.terms = pd.concat(terms, names=["functional", "function"])
        self.found = list(found)

    def summary(self) -> Summary:
        """Give the head of each table, as text, HTML, LaTeX or Markdown."""
        if self._stages:
            return self._summary_of_stages()
        panels = {}
        notes = [each.note for each in self._of_each_kind.values() if each.note]
        for kind, each in self._of_each_kind.items():
            table = getattr(self, kind)
            panels[each.title] = table.head(MOST_SHOWN)
            if len(table) > MOST_SHOWN:
                notes.append(f"The attribute {kind} has {len(table) - MOST_SHOWN:,} more rows.")
        return Summary("Diagnostics", self._facts, panels, notes, statistic="t")

    def _summary_of_stages(self) -> Summary:
        worst = np.argsort(-self.balance.abs().max(axis=1).to_numpy(), kind="stable")
        counts = self.terms.groupby(level=[0, 1], sort=False)["selected"].sum()
        fit = self.fit.set_axis(["R-squared", "RMSE", "Riesz loss", "unadjusted"], axis=1)
        influence = self.influence.head(MOST_NAMED).rename(columns={"in_se": "in std err"})
        riesz = self.riesz.round({"effective": 0})
        signed = self.wrong_sign.notna().any()
        if signed:
            riesz.insert(2, "wrong sign", self.wrong_sign)
        panels = {
            "Balance": self._short(self.balance.iloc[worst[:MOST_SHOWN]]),
            "Representer": self._short(riesz),
            "Most influential rows": influence,
            "Out-of-fold fit": fit,
            "Selected terms": self._short(counts.to_frame("terms in the average fit")),
        }
        notes = [
            "Balance is the difference in means between arms or samples, in standard deviations of "
            "the control; for a continuous or partialled-out variable, it is their correlation.",
            "A row's change is about what dropping it would do to the estimate. A lower Riesz loss "
            "is better, and 'unadjusted' is that of a representer without controls. Balancing "
            "weights hold no rows out, so their loss is measured on a lasso's.",
        ]
        if signed:
            notes.append(
                "'wrong sign' is the share of an arm's rows whose weight points the wrong way. "
                "They cancel other rows, which lowers the effective size; a large share means "
                "that the fit extrapolates."
            )
        if len(self.balance) > MOST_SHOWN:
            notes[0] += f" These are the worst {MOST_SHOWN} of {len(self.balance):,} rows."
        if len(self._stages) == 1:
            chosen = self._short(self.terms[self.terms["penalized"]])
            for function, rows in chosen.groupby(level=0, sort=False):
                if len(rows) > MOST_NAMED and (rows["selected"] == 1).all():
                    continue  # a dense fit holds every term
                names = ", ".join(rows.index.get_level_values("term")[:MOST_NAMED])
                notes.append(f"Selected most often for the {function}: {names}.")
        if self.found:
            more = len(self.found) - MOST_SHOWN
            listed = "; ".join(self.found[:MOST_SHOWN]) + f"; and {more} more" * (more > 0)
            notes.append(f"The search found these terms: {listed}.")
        filled = {name: panel for name, panel in panels.items() if len(panel)}
        decimals = dict.fromkeys(["before", "after", "R-squared", "in std err"], 3)
        decimals |= {"terms in the average fit": 1, "wrong sign": 2}
        return Summary("Diagnostics", self._facts, filled, notes, decimals=decimals)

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
        labels = list(self._diagnoses or self._stages)
        of = labels[0] if of is None else of
        if of not in labels:
            raise RieszError(f"No functional is labelled {of!r}. {suggest(str(of), labels)}")
        kinds = list(self._diagnoses.get(of, KINDS))
        if kind is None and ax is None:
            figure, axes = figures.new_grid(of)
            for each, panel in zip(kinds, axes, strict=False):
                self._draw(each, of, Canvas(panel, label, color))
            for unused in axes[len(kinds) :]:
                unused.remove()
            return figure
        if kind is None or kind not in kinds:
            raise RieszError(f"kind={kind!r} names no single plot. {suggest(str(kind), kinds)}")
        return self._draw(kind, of, Canvas(ax, label, color))

    def _draw(self, kind: str, of: str, canvas: Canvas) -> Axes:
        if self._diagnoses:
            return figures.draw(canvas, self._diagnoses[of][kind].figure, self._about.measured)
        stage = self._stages[of]
        if kind == "riesz":
            return figures.plot_riesz(canvas, {k: stage.alpha[v] for k, v in stage.arms.items()})
        if kind == "influence":
            return figures.plot_influence(canvas, self.influence["in_se"])
        if kind == "fit":
            outcome = stage.member.estimand.outcome.label or self._about.outcome
            return figures.plot_calibration(canvas, stage.calibration(), outcome)
        table = getattr(self, kind)
        own = table[table.index.get_level_values(0) == of].droplevel(0)
        return (figures.plot_balance if kind == "balance" else figures.plot_terms)(canvas, own)


def _tabulate(variance: Variance, section: Section) -> pd.DataFrame:
    labels = [label._replace(subtable=None) for label in section.labels]
    assembly = assemble([replace(section, labels=labels)], variance)
    table = assembly.inference.table([label.text for label in assembly.labels], 0.05)
    return table.iloc[: len(section.labels)]


def _stages(fit: AssembledFit) -> dict[str, tuple[Fitted, np.ndarray, float]]:
    """Name each stage of each estimand, and give it with the estimand's tilt and mass."""
    stages: dict[str, tuple[Fitted, np.ndarray, float]] = {}
    for label, (pool, member) in named_members(fit, shared=False).items():
        first, scale = member, pool.scale(member)
        if member["representer"].is_nested:  # its study has the columns that it reads
            first = replace(member, study=member["representer"].study)
        for name, stage in ({label: first} | dict(_later_stages(member))).items():
            stages.setdefault(name, (stage, *scale))
    return stages


def _later_stages(member: Fitted) -> Iterator[tuple[str, Fitted]]:
    """Yield each nested representer with the regression beside it, and what both are given."""
    for weights in member.fits.values():
        given = weights.study.given
        if isinstance(weights.nuisance, Representer) and given != member.study.given:
            beside = (f for f in member.fits.values() if f.study.given == given)
            for regression in [f for f in beside if isinstance(f.nuisance, Regression)][:1]:
                name = ", ".join(term.label for term in given.terms) or "the rows in use"
                fits = {"regression": regression, "representer": weights}
                stage = Fitted(member.estimand, weights.study, fits)
                yield f"{member.estimand.call} given {name}", stage


def _influential_rows(assembly: Assembly, index: pd.Index) -> pd.DataFrame:
    """Give the rows that move some reported estimate by the most standard errors."""
    reported, se = assembly.subtable(), assembly.inference.se
    se = np.where(se > 0, se, np.inf)[reported]
    found = []
    for span, every in influence_chunks(assembly.groups, len(index)):
        influence = every[reported]
        relative = np.abs(influence) / se[:, None]
        for row in np.argsort(-relative.max(axis=0), kind="stable")[:_INFLUENTIAL_ROWS]:
            k = relative[:, row].argmax()
            label, change = assembly.labels[reported[k]].text, -influence[k, row]
            found.append((span.start + row, label, change, change / se[k]))
    found.sort(key=lambda entry: -abs(entry[-1]))
    table = pd.DataFrame(found[:_INFLUENTIAL_ROWS], columns=["row", "of", "change", "in_se"])
    rows = index[table.pop("row").to_numpy()]
    return table.set_index(rows if any(rows.names) or rows.nlevels > 1 else rows.rename("row"))
