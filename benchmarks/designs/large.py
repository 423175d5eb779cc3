"""Designs for timing: some beside a peer, and one panel of any size that every call can fit."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd

from designs.averages import Draw, coin, frame, terms
from rieszreg import HAC, Conley, register
from rieszreg.datasets import simulate_panel


def panel(rng, units):
    """Half of the 20 periods of each unit are seen."""
    unit, year = np.divmod(np.sort(rng.choice(20 * units, 10 * units, replace=False)), 20)
    level = rng.standard_normal(units)[unit]
    x = rng.standard_normal((10, len(unit))) + 0.5 * level
    d = level + 0.5 * x[0] + 0.05 * year + rng.standard_normal(len(unit))
    y = d + 2 * level + x[:3].sum(axis=0) + np.sin(year) + rng.standard_normal(len(unit))
    data = frame(x.T, y=y, d=d, unit=unit, year=year)
    return Draw(data, f"y ~ plr(d) | {terms(1, 10)} | unit + year", 1.0)


def staggered(rng, units, cohorts=None):
    simulation = simulate_panel(units, 3, periods=30, cohorts=cohorts, seed=rng)
    data = simulation.data.assign(first=simulation.oracle["cohort"])
    return Draw(data, simulation.formula, simulation.truth["did"])


def instrumented(rng, n, count):
    x, z, hidden = (rng.standard_normal(shape) for shape in ((n, 20), (count, n), n))
    d = 0.5 * z.sum(axis=0) / np.sqrt(count) + x[:, 0] + hidden
    y = d + x[:, 0] + x[:, 1] ** 2 / 2 + 0.9 * hidden + 0.44 * rng.standard_normal(n)
    named = {f"z{j}": values + x[:, 0] / 2 for j, values in enumerate(z)}
    formula = f"y ~ pliv(d, {', '.join(named)}) | {terms(1, 20)}"
    return Draw(frame(x, y=y, d=d, **named), formula, 1.0)


def cut_off(rng, controls, n=1_000_000):
    score, x = rng.uniform(-1, 1, n), rng.standard_normal((controls, n)).T
    y = (score >= 0) + np.sin(2 * score) + np.abs(x[:, :3]).sum(axis=1) + rng.standard_normal(n)
    return Draw(frame(x, y=y, score=score), f"y ~ rd(score) | {terms(1, controls) or 1}", 1.0)


@register
def cap(data, f, column, limit):
    return f(data.assign(**{column: data[column].clip(upper=limit)})) - f(data)


PANEL = "did(adoption=first, time=period, unit=unit)"
# Each call, with its kind of outcome and its options.
CALLS = dict.fromkeys(
    [
        *("ate(d)", "att(d)", "atu(d)", "apo(d)", "ato(d)", "plr(t)", "deriv(t)", "dose(t)"),
        *("transport(t=t + 0.3)", "dist_shift(to=other)", "late(d, z)", "pliv(t, z, z2)"),
        *("qte(d)", "qtt(d)", "rd(score)", "rd(score, treatment=taken)", "cap(t, 1)"),
        *("ate(d, by=group)", "ate(d, tilt=z)", "ate(d, along=x1)", "deriv(t, along=t)"),
        *("did(adopts, time=late)", "did(adoption=first, time=period, group=unit)", PANEL),
        *("mediate(d, m)", "sequence(z, [m], taken)", "ate(d, to=other)", "gap(d)"),
        *("pliv([t, m], z, z2, score)", "synth(law, time=period, unit=unit)"),
    ],
    ("y#", {}),
) | {
    "ate(d); searching": ("y#", {"dictionary": "auto"}),
    "ate(d, scale='ratio')": ("count#", {}),
    "plr(t, link='log')": ("count#", {}),
    "plr(t, link='logit')": ("event#", {}),
    "ate(d, at=[0.5, 1])": ("Surv(time#, event#)", {}),
    "rmst(d, horizon=1)": ("Surv(time#, event#)", {}),
    "ate(d); attrition": ("seen#", {"missing": "weight"}),
    "ate(d); strata": ("y#", {"strata": "group", "cluster": "unit"}),
    "plr(t); HAC": ("y#", {"vcov": HAC("date")}),
    "plr(t); Conley": ("y#", {"vcov": Conley("lat", "lon", km=50)}),
}


@dataclass(frozen=True)
class Size:
    """It is a balanced panel, and the way in which a fit treats it."""

    units: int
    periods: int = 5
    outcomes: int = 1
    levels: int = 0  # of a factor among the controls
    groups: int = 0  # of by=, which is added to the call
    cluster: tuple[str, ...] = ()
    absorbed: bool = False

    def times(self, factor, field="units"):
        return replace(self, **{field: int(factor * getattr(self, field))})


# Each axis has its smaller size, and the field that grows tenfold. Clusters keep their size, so
# the rows grow with them, as they do with units and periods.
AXES = {
    "rows": (Size(6_000), "units"),
    "clusters": (Size(3_000, cluster=("unit",)), "units"),
    "two-way": (Size(2_000, cluster=("unit", "market")), "units"),
    "units": (Size(3_000, absorbed=True), "units"),
    "periods": (Size(500, periods=20, absorbed=True), "periods"),
    "outcomes": (Size(800, outcomes=2), "outcomes"),
    "levels": (Size(2_000, levels=20), "levels"),
    "groups": (Size(1_500, groups=2), "groups"),
}


@lru_cache(maxsize=4)
def sized_data(size):
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(size.units * size.periods), size.periods)
    n = len(unit)
    x0, x1, x2, z2, score, push = rng.standard_normal((6, n))
    z = rng.integers(2, size=n)
    t = 0.4 * x0 + z - 0.5 + 0.3 * z2 + push
    d, late = 1 * (t > 0), 1 * (period >= size.periods / 2)
    first = rng.choice(np.r_[0, 0, 2:5] * size.periods // 5, size.units)[unit]  # 0 is never
    columns = {"unit": unit, "period": period, "first": first, "x0": x0, "x1": x1, "x2": x2}
    columns |= {"z": z, "z2": z2, "t": t, "d": d, "score": score, "late": late}
    columns |= {"adopts": 1 * (first > 0), "law": late * (unit < 10), "date": np.arange(n)}
    columns["taken"] = 1 * (2 * (score > 0) + push > 1)
    columns["m"] = 0.5 * (d + score) + rng.standard_normal(n)
    columns["market"] = rng.integers(size.units // 10, size=n)
    columns["unit_market"] = rng.integers(size.units // 10, size=size.units)[unit]
    columns["level"] = rng.integers(size.levels or 1, size=n)
    columns["group"] = rng.integers(size.groups or 4, size=size.units)[unit]
    columns["lat"], columns["lon"] = rng.uniform(0, np.sqrt(n) / 10, (2, n))  # at a fixed density
    signal = d * (1 + x1) + x0 + 0.3 * x2**2 + rng.standard_normal(size.units)[unit] / 2
    for k in range(size.outcomes):
        y, rate = signal + rng.standard_normal(n), np.exp(0.3 * signal)
        columns |= {f"y{k}": y, f"seen{k}": np.where(coin(rng, 1 + 0.5 * x0), y, np.nan)}
        columns |= {f"count{k}": rng.poisson(rate), f"event{k}": coin(rng, 0.5 * signal)}
        columns[f"time{k}"] = rng.exponential(1 / rate)
    return pd.DataFrame(columns)


def sized(name, size):
    """Give one of CALLS at some size. It has one split and no search, whose cost hardly grows and
    would hide what does."""
    data, call, (outcome, options) = sized_data(size), name.partition(";")[0], CALLS[name]
    if size.groups and "by=" not in call:
        call = call.removesuffix(")") + ", by=group)"
    outcomes = " + ".join(outcome.replace("#", str(k)) for k in range(size.outcomes))
    formula = f"{outcomes} ~ {call} | x0 + x1 + x2" + " + C(level)" * bool(size.levels)
    if size.absorbed and "time=period" not in call:  # those calls take them out themselves
        formula += " | unit + period"
    if "unit=unit" in call:  # its clusters must hold units whole
        data = data.assign(market=data.unit_market)
    shared = {"dictionary": "additive", "repeats": 1, "cluster": list(size.cluster) or None}
    if "other" in call:
        shared["context"] = {"other": data[data.z == 1]}
    return Draw(data, formula, np.nan, shared | options)
