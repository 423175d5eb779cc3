"""Measure how CPU time and memory grow along each axis, as ratios within one run.

    OMP_NUM_THREADS=1 python benchmarks/growth.py [fits frames methods] [--only TEXT ...]

`fits` multiplies each axis by ten for every functional, `frames` passes the same fits through
polars and Dask, and `methods` calls each method of a result. Memory is the peak of what Python and
NumPy allocate beyond the data, and is traced in a run of its own.

Fits use one split and no search, whose cost hardly grows and would hide what does. The line
"ate(d), searching" has the search. A ratio far below ten still means that fixed costs weigh, and
--scale multiplies the units of every design. The whole takes about five CPU minutes.
"""

from __future__ import annotations

import argparse
import pickle
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import pyplot
from tabulate import tabulate

from rieszreg import FormulaError, RieszError, RieszWarning, coefplot, dml, register, table

LIMIT = 11
ENOUGH_SECONDS = 0.05  # a shorter job is run again, and its better time counts
LEAST = (0.005, 1e5)  # smaller times and peaks count as these, since their ratios are noise
SEARCHING, PANEL = "ate(d), searching", "did, panel"
CALLS = [
    *("ate(d)", "att(d)", "atu(d)", "apo(d)", "ato(d)", "plr(t)", "deriv(t)"),
    *("transport(t=t + 0.3)", "dist_shift(to=other)", "dose(t)", "late(d, z)", "pliv(t, z, z2)"),
    *("qte(d)", "qtt(d)", "rd(score)", "rd(score, treatment=taken)"),
    *("ate(d, by=group)", "ate(d, tilt=z)", "ate(d, along=x1)", "deriv(t, along=t)"),
]
FUNCTIONALS = {call: call for call in CALLS} | {
    "did, two periods": "did(adopts, time=late)",
    "did, cross-sections": "did(adoption=first, time=period, group=unit)",
    PANEL: "did(adoption=first, time=period, unit=unit)",
    "registered": "cap(t, 1)",
    SEARCHING: "ate(d)",
}

Job = Callable[[], Any]
Lines = Iterator[dict[str, str]]


@register
def cap(data: pd.DataFrame, f: Callable[..., Any], column: str, limit: float) -> Any:
    return f(data.assign(**{column: data[column].clip(upper=limit)})) - f(data)


@dataclass(frozen=True)
class Design:
    """It is a balanced panel, and the way in which a fit treats it."""

    units: int
    periods: int = 5
    outcomes: int = 1
    levels: int = 0  # of a factor among the controls
    groups: int = 0  # of by=, which is added to the call
    cluster: tuple[str, ...] = ()
    absorbed: bool = False


# Each axis has its smaller design, and the field that grows tenfold. Clusters keep their size, so
# the rows grow with them, as they do with units and periods.
AXES = {
    "rows": (Design(6_000), "units"),
    "clusters": (Design(3_000, cluster=("unit",)), "units"),
    "two-way": (Design(2_000, cluster=("unit", "market")), "units"),
    "units": (Design(3_000, absorbed=True), "units"),
    "periods": (Design(500, periods=20, absorbed=True), "periods"),
    "outcomes": (Design(800, outcomes=2), "outcomes"),
    "levels": (Design(2_000, levels=20), "levels"),
    "groups": (Design(1_500, groups=2), "groups"),
}


def both_sizes(axis: str, scale: float) -> tuple[Design, Design]:
    small, field = AXES[axis]
    small = replace(small, units=int(small.units * scale))
    return small, replace(small, **{field: 10 * getattr(small, field)})


@lru_cache(maxsize=2 * len(AXES))
def simulate(design: Design) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(design.units * design.periods), design.periods)
    n = len(unit)
    x0, x1, x2, z2, score, push = rng.standard_normal((6, n))
    z = rng.integers(2, size=n)
    t = 0.4 * x0 + z - 0.5 + 0.3 * z2 + push
    d = 1 * (t > 0)
    dates = np.r_[0, 0, 2:5] * design.periods // 5  # two fifths never adopt
    first = rng.choice(dates, design.units)[unit]
    columns = {"unit": unit, "period": period, "first": first, "x0": x0, "x1": x1, "x2": x2}
    columns |= {"z": z, "z2": z2, "t": t, "d": d, "score": score}
    columns["adopts"], columns["late"] = 1 * (first > 0), 1 * (period >= design.periods / 2)
    columns["taken"] = 1 * (2 * (score > 0) + push > 1)
    columns["market"] = rng.integers(design.units // 10, size=n)
    columns["unit_market"] = rng.integers(design.units // 10, size=design.units)[unit]
    columns["level"] = rng.integers(design.levels or 1, size=n)
    columns["group"] = rng.integers(design.groups or 4, size=design.units)[unit]
    signal = d * (1 + x1) + x0 + 0.3 * x2**2 + rng.standard_normal(design.units)[unit] / 2
    outcomes = {f"y{k}": signal + rng.standard_normal(n) for k in range(design.outcomes)}
    return pd.DataFrame(columns | outcomes)


def fitting(name: str, design: Design, convert: Callable[..., Any] = pd.DataFrame) -> Job:
    data, call = simulate(design), FUNCTIONALS[name]
    if design.groups and "by=" not in call:
        call = call.removesuffix(")") + ", by=group)"
    outcomes = " + ".join(f"y{k}" for k in range(design.outcomes))
    formula = f"{outcomes} ~ {call} | x0 + x1 + x2"
    if design.levels:
        formula += " + C(level)"
    if design.absorbed and "adoption=" not in call:  # that did takes them out itself
        formula += " | unit + period"
    if name == PANEL:  # its clusters must hold units whole
        data = data.assign(market=data.unit_market)
    return partial(
        dml,
        formula,
        convert(data),
        cluster=list(design.cluster) or None,
        context={"other": data[data.z == 1]} if "other" in call else None,
        dictionary="auto" if name == SEARCHING else "additive",
        repeats=1,
        progress=False,
    )


class Cost(NamedTuple):
    seconds: float
    peak: int


def timed(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def seconds(job: Job) -> float:
    first = timed(job)
    return first if first > ENOUGH_SECONDS else min(first, timed(job))


def peak_bytes(job: Job) -> int:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(small: Cost, large: Cost) -> str:
    """Give the ratios of time and of memory, and mark any that is past the limit."""
    ratios = np.maximum(large, LEAST) / np.maximum(small, LEAST)
    return " / ".join(f"{ratio:.1f}" + "!" * int(ratio > LIMIT) for ratio in ratios)


def chosen(names: Iterable[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if any(text in name for text in options.only)]


def fits(options: argparse.Namespace) -> Lines:
    """Time / memory at ten times the size. A dash marks a formula that is refused."""
    for name in chosen(FUNCTIONALS, options):
        line = {"functional": name}
        for axis in options.axes:
            jobs = (fitting(name, design) for design in both_sizes(axis, options.scale))
            try:
                line[axis] = growth(*(Cost(seconds(job), peak_bytes(job)) for job in jobs))
            except FormulaError:
                line[axis] = "-"
            except RieszError as error:  # these data are ordinary, so it is a fault
                line[axis] = f"{type(error).__name__}!"
        yield line


def frames(options: argparse.Namespace) -> Lines:
    """Time beside the same fit's on pandas. Dask has four partitions, on its local threads."""
    import dask.dataframe as dd
    import polars as pl

    converters = {"polars": pl.from_pandas, "Dask": partial(dd.from_pandas, npartitions=4)}
    design = Design(int(12_000 * options.scale))
    for convert in converters.values():
        fitting("ate(d)", Design(200), convert)()
    for name in chosen(FUNCTIONALS, options):
        base = seconds(fitting(name, design))
        line = {f"{len(simulate(design)):,} rows": name, "pandas, seconds": f"{base:.2f}"}
        for kind, convert in converters.items():
            line[kind] = f"{seconds(fitting(name, design, convert)) / base:.1f}"
        yield line


def drawn(axes: Any) -> None:
    figure = np.ravel(axes)[0].figure
    figure.canvas.draw()
    pyplot.close(figure)


METHODS: dict[str, Callable[[Any], Any]] = {
    "summary": lambda r: str(r.summary()),
    "conf_int": lambda r: r.conf_int(joint=True),
    "tests": lambda r: (r.wald_test(), r.t_test(np.eye(len(r.params))), r.adjusted_pvalues),
    "transform": lambda r: r.transform(lambda p: 2 * p.iloc[0]),
    "table": lambda r: table(r).as_latex(),
    "plot": lambda r: drawn(r.plot()),
    "coefplot": lambda r: drawn(coefplot(r)),
    "pickle": lambda r: pickle.loads(pickle.dumps(r)),
    "scores": lambda r: r.scores,
    "resid, riesz": lambda r: (r.resid, r.fittedvalues, r.riesz),
    "estimators": lambda r: r.estimators(),
    "diagnostics": lambda r: str(r.diagnostics()),
    "sensitivity": lambda r: str(r.sensitivity()),
    "benchmark": lambda r: r.sensitivity(benchmark="x2"),
    "project": lambda r: r.project("x0 + x1"),
    "predict": lambda r: r.predict(),
    "predict(frame)": lambda r: r.predict(simulate(Design(r.nobs // 5))),
    "targeting": lambda r: str(r.targeting()),
    "policy": lambda r: str(r.policy()),
    "band": lambda r: r.band(),
    "band(bandwidth=)": lambda r: r.band(bandwidth=0.5, smoothness=1),
    "curve's tests": lambda r: (r.test_zero(), r.test_constant()),
    "distribution": lambda r: r.distribution(),
    "first_stage": lambda r: (str(r.first_stage.summary()), r.test_overidentification()),
    "group_time": lambda r: r.group_time,
    "by_cohort": lambda r: (r.by_cohort, r.by_period, r.by_event_time),
    "test_pretrends": lambda r: r.test_pretrends(),
    "by_outcome": lambda r: r.by_outcome,
}
EVERY_RESULT = list(METHODS)[: list(METHODS).index("band")]
# A functional, an axis, and the methods to call.
RESULTS = [
    ("ate(d)", "rows", EVERY_RESULT),
    ("ate(d)", "units", ["diagnostics", "sensitivity", "project", "targeting", "policy"]),
    ("ate(d)", "outcomes", ["summary", "table", "diagnostics", "sensitivity", "by_outcome"]),
    ("ate(d, along=x1)", "clusters", ["band", "band(bandwidth=)", "curve's tests", "plot"]),
    ("qte(d)", "clusters", ["summary", "band", "distribution"]),
    ("rd(score)", "clusters", ["plot", "diagnostics"]),
    ("pliv(t, z, z2)", "clusters", ["first_stage", "sensitivity"]),
    (PANEL, "clusters", ["diagnostics", "sensitivity", "estimators", "project", "resid, riesz"]),
    (PANEL, "periods", ["summary", "group_time", "by_cohort", "test_pretrends", "pickle"]),
]


def costs_of_methods(fit: Job, names: list[str]) -> tuple[float, dict[str, Cost]]:
    """Give the fit's time, and each method's cost on a fresh copy of the result."""
    start = time.process_time()
    result = fit()
    base = time.process_time() - start
    stored = pickle.dumps(result)
    costs = {}
    for name in names:
        # One timing may hold a collection of garbage that takes longer than the method.
        traced, *others = (partial(METHODS[name], pickle.loads(stored)) for _ in range(3))
        costs[name] = Cost(min(map(timed, others)), peak_bytes(traced))
    return base, costs


def methods(options: argparse.Namespace) -> Lines:
    """Each method's time beside the larger fit's, and its time / memory at ten times the size."""
    costs_of_methods(fitting("ate(d)", Design(200)), EVERY_RESULT)  # for their imports
    for name, axis, every in RESULTS:
        names = chosen(every, options)
        if axis not in options.axes or not names:
            continue
        jobs = (fitting(name, design) for design in both_sizes(axis, options.scale))
        (_, small), (base, large) = (costs_of_methods(job, names) for job in jobs)
        for method in names:
            line = {"method": method, "of": name, "÷ fit": f"{large[method].seconds / base:.2f}"}
            yield line | {"axis": axis, "growth": growth(small[method], large[method])}


PARTS = {"fits": fits, "frames": frames, "methods": methods}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--only", nargs="+", default=[""], help="text in a functional or a method")
    parser.add_argument("--axes", nargs="+", choices=AXES, default=list(AXES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the units")
    options = parser.parse_args()
    for unknown in set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown!r}; choose from {', '.join(PARTS)}")
    warnings.simplefilter("ignore", RieszWarning)
    pyplot.switch_backend("Agg")
    for name in (SEARCHING, "deriv(t, along=t)", "qte(d)", "rd(score)"):  # for their imports
        fitting(name, Design(200))()
    for part in map(PARTS.get, options.parts or PARTS):
        lines = tabulate(part(options), "keys", tablefmt="github", disable_numparse=True)
        print(f"{part.__doc__}\n\n{lines}\n", flush=True)


if __name__ == "__main__":
    main()
