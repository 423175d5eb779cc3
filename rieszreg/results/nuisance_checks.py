"""The checks of a regression and a representer: balance, weights, influence, fit and terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.learners.linear import LinearFunction
from rieszreg.learners.nuisances import Regression, Representer
from rieszreg.limits import MOST_NAMED, MOST_SHOWN
from rieszreg.report import figures
from rieszreg.report.canvas import Canvas
from rieszreg.report.summary import Summary
from rieszreg.results import measures
from rieszreg.results.assembly import Assembly
from rieszreg.results.description import Description

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KINDS = ("balance", "riesz", "influence", "fit", "terms")
_SHOWN_CONTROLS = 12


def named_members(pools: Sequence[Pool], shared: bool) -> dict[str, tuple[Pool, Fitted]]:
    """Name each estimand once, or with `shared` each regression."""
    found: dict[object, tuple[str, tuple[Pool, Fitted]]] = {}
    for pool in pools:
        for member in pool.members:
            estimand, name = member.estimand, pool.label().text
            if estimand.wording.title:
                name = estimand.outcome.prefix + estimand.wording.title
            key = member["regression"] if shared else member.estimand
            found.setdefault(key, (name, (pool, member)))
    return dict(found.values())


def _later_stages(member: Fitted) -> Iterator[tuple[str, Fitted]]:
    """Yield each nested representer with the regression beside it, and what both are given."""
    for weights in member.fits.values():
        given = weights.study.given
        if isinstance(weights.nuisance, Representer) and given != member.study.given:
            beside = (f for f in member.fits.values() if f.study.given == given)
            for regression in [f for f in beside if isinstance(f.nuisance, Regression)][:1]:
                name = ", ".join(term.label for term in given.terms) or "the rows in use"
                fits = {"regression": regression, "representer": weights}
                yield f"given {name}", Fitted(member.estimand, weights.study, fits)


def _by_arm(member: Fitted) -> dict[str, np.ndarray]:
    study, functional = member.study, member["representer"].functional
    arms = member.arms or {"all": np.ones(study.sample.n, bool)}
    weight = study.weight_of(functional)
    if functional.direct and weight is not None:
        arms["own outcomes"] = weight > 0
    # A subsample's arms are named after it, and that name labels the row already.
    own = "" if study.positions is None else f"{functional.moves[0]} = "
    return {label.removeprefix(own): rows & study.learned_from for label, rows in arms.items()}


class NuisanceChecks:
    """It measures the two fitted functions of each estimand."""

    def __init__(self, pools: Sequence[Pool], assembly: Assembly, about: Description) -> None:
        self._members: dict[str, tuple[Fitted, np.ndarray, float]] = {}
        for label, (pool, member) in named_members(pools, shared=False).items():
            stages = {f"{member.estimand.call} {k}": v for k, v in _later_stages(member)}
            if member["representer"].is_nested:  # its study has the columns that it reads
                stages = {label: replace(member, study=member["representer"].study)} | stages
            for name, stage in ({label: member} | stages).items():
                self._members.setdefault(name, (stage, *pool.scale(member)))
        self.kinds: dict[str, Sequence[str]] = dict.fromkeys(self._members, KINDS)
        self._about = about
        balances, spreads, wrong, fits, terms = {}, {}, {}, {}, {}
        for label, (member, tilt, mass) in self._members.items():
            weights, alpha = member["representer"].study.weights, self._weights(label)
            plain = measures.Unadjusted.of(member, tilt)
            fits[label] = measures.held_out_fit(member, tilt, mass, plain.loss)
            balances[label] = measures.balance(member, weights * tilt, plain)
            for arm, own in _by_arm(member).items():
                sign = measures.expected_sign(member, own) * np.sign(mass)
                spreads[label, arm] = measures.distribution(alpha[own], weights[own], sign != 0)
                wrong[label, arm] = np.mean(sign * alpha[own] < 0) if sign else np.nan
            for name in ("representer", "regression"):
                linear = [f for f in member[name].functions if isinstance(f, LinearFunction)]
                if linear:
                    terms[label, name] = measures.selected_terms(member.study.dictionary, linear)
            member.study.release()
        studies = dict.fromkeys(member.study for member, *_ in self._members.values())
        self.found = list(dict.fromkeys(text for s in studies for text in s.dictionary.found))
        self.balance = pd.concat(balances, names=["functional"])
        self.riesz = pd.DataFrame.from_dict(spreads, "index").rename_axis(["functional", "arm"])
        self.wrong_sign = pd.Series(list(wrong.values()), self.riesz.index, name="wrong_sign")
        self.fit = pd.DataFrame.from_dict(fits, "index").rename_axis("functional")
        self.terms = pd.concat(terms, names=["functional", "function"])
        self.influence = measures.influential_rows(assembly, about.index)

    @property
    def tables(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*KINDS, "wrong_sign", "found")}
        return own | {"effective_size": self.riesz["effective"]}

    def summary(self, facts: dict[str, str]) -> Summary:
        worst = np.argsort(-self.balance.abs().max(axis=1).to_numpy(), kind="stable")
        counts = self.terms.groupby(level=[0, 1], sort=False)["selected"].sum()
        fit = self.fit.set_axis(["R-squared", "RMSE", "Riesz loss", "unadjusted"], axis=1)
        influence = self.influence.head(MOST_NAMED).rename(columns={"in_se": "in std err"})
        riesz = self.riesz.round({"effective": 0})
        signed = self.wrong_sign.notna().any()
        if signed:
            riesz.insert(2, "wrong sign", self.wrong_sign)
        panels = {
            "Balance": self._short(self.balance.iloc[worst[:_SHOWN_CONTROLS]]),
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
        if len(self.balance) > _SHOWN_CONTROLS:
            notes[0] += f" These are the worst {_SHOWN_CONTROLS} of {len(self.balance):,} rows."
        if len(self._members) == 1:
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
        return Summary("Diagnostics", facts, filled, notes, decimals=decimals)

    def _weights(self, label: str) -> np.ndarray:
        member, tilt, mass = self._members[label]
        return member["representer"].outcome_weights * tilt / mass

    def _short(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.droplevel(0) if len(self._members) == 1 else table

    def draw(self, kind: str, of: str, canvas: Canvas) -> Axes:
        member = self._members[of][0]

        def own(table: pd.DataFrame) -> pd.DataFrame:
            return table[table.index.get_level_values(0) == of].droplevel(0)

        if kind == "balance":
            return figures.plot_balance(canvas, own(self.balance))
        if kind == "riesz":
            alpha = self._weights(of)
            return figures.plot_riesz(
                canvas, {arm: alpha[rows] for arm, rows in _by_arm(member).items()}
            )
        if kind == "influence":
            return figures.plot_influence(canvas, self.influence["in_se"])
        if kind == "fit":
            bins = measures.calibration(member["regression"])
            outcome = member.estimand.outcome.label or self._about.outcome
            return figures.plot_calibration(canvas, bins, outcome)
        return figures.plot_terms(canvas, own(self.terms))
