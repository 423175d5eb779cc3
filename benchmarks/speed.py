"""How time and memory grow, and what large inputs cost. Memory is what is used beyond the data."""

import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from designs import Draw
from designs.averages import binary
from designs.large import AXES, CALLS, PANEL, Size, sized, sized_data
from measure import alone, fit, peak_bytes, seconds, show, timed
from threadpoolctl import threadpool_limits

from rieszreg import Dantzig, FormulaError, RieszError, coefplot, table

LIMIT = 11
LEAST = (0.005, 1e5)  # smaller times and peaks count as these, since their ratios are noise
MILLION = 1_000_000


def _chosen(names, options):
    return [name for name in names if any(text in name for text in options.names or [""])]


def _both_sizes(axis, options):
    size, field = AXES[axis]
    return size.times(options.scale), size.times(options.scale).times(10, field)


def _growth(small, large):
    """Give the ratios of two pairs of time and memory, and mark any that is past the limit."""
    ratios = np.maximum(large, LEAST) / np.maximum(small, LEAST)
    return " / ".join(f"{ratio:.1f}" + "!" * int(ratio > LIMIT) for ratio in ratios)


def growth(options):
    """Time / memory of each call at ten times the size. A dash marks a formula that is refused."""
    lines = {name: {"call": name} for name in _chosen(CALLS, options)}
    for axis in options.axes:
        for name, line in lines.items():
            jobs = [partial(fit, sized(name, size)) for size in _both_sizes(axis, options)]
            try:
                peaks = [peak_bytes(job) for job in jobs]  # first, so that imports are not timed
                line[axis] = _growth(*zip(seconds(*jobs, runs=1), peaks, strict=True))
            except FormulaError:
                line[axis] = "-"
            except RieszError as error:
                line[axis] = f"{type(error).__name__}!"
    show(lines.values())


def frames(options):
    """Each call's seconds on pandas, and the ratios to it of polars and of Dask's local threads."""
    import dask.dataframe as dd
    import polars as pl

    def check(draw, expected):
        np.testing.assert_allclose(fit(draw).params, expected, rtol=1e-6, err_msg=draw.formula)

    lines = {name: {"call": name} for name in _chosen(CALLS, options)}
    for size in (Size(400), Size(40_000).times(options.scale)):
        for name, line in lines.items():
            draw = sized(name, size)
            held = draw.data, pl.from_pandas(draw.data), dd.from_pandas(draw.data, npartitions=4)
            expected = fit(draw).params
            jobs = [partial(check, replace(draw, data=data), expected) for data in held]
            base, *others = seconds(*jobs, runs=1 if size.units > 400 else 2)
            rows = f"{len(draw.data):,}"
            line |= {
                rows: base,
                f"polars, {rows}": others[0] / base,
                f"Dask, {rows}": others[1] / base,
            }
    show(lines.values())


def _drawn(axes):
    from matplotlib import pyplot

    figure = np.ravel(axes)[0].figure
    figure.canvas.draw()
    pyplot.close(figure)


METHODS = {
    "summary": lambda r: str(r.summary()),
    "conf_int": lambda r: r.conf_int(joint=True),
    "tests": lambda r: (r.wald_test(), r.t_test(np.eye(len(r.params))), r.adjusted_pvalues),
    "transform": lambda r: r.transform(lambda p: 2 * p.iloc[0]),
    "table": lambda r: table(r).as_latex(),
    "plot": lambda r: _drawn(r.plot()),
    "coefplot": lambda r: _drawn(coefplot(r)),
    "pickle": lambda r: pickle.loads(pickle.dumps(r)),
    "scores": lambda r: r.scores,
    "resid, riesz": lambda r: (r.resid, r.fittedvalues, r.riesz),
    "estimators": lambda r: r.estimators(),
    "diagnostics": lambda r: str(r.diagnostics()),
    "sensitivity": lambda r: str(r.sensitivity()),
    "benchmark": lambda r: r.sensitivity(benchmark="x2"),
    "project": lambda r: r.project("x0 + x1"),
    "predict": lambda r: r.predict(),
    "predict(frame)": lambda r: r.predict(sized_data(Size(r.nobs // 5))),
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
# A call, an axis, and the methods to call.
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


def methods(options):
    """Each method's time beside its fit's, and its time / memory at ten times the size."""
    lines = []
    for name, axis, every in RESULTS:
        if axis not in options.axes or not _chosen(every, options):
            continue
        fits = [timed(partial(fit, sized(name, size))) for size in _both_sizes(axis, options)]
        stored = [pickle.dumps(result) for result, _ in fits]
        for method in _chosen(every, options):
            costs = []
            for own in stored:  # each call gets a fresh copy, since results keep what they compute
                traced, *jobs = (partial(METHODS[method], pickle.loads(own)) for _ in range(3))
                costs.append((peak_bytes(traced), seconds(*jobs, runs=1).min())[::-1])
            line = {"method": method, "of": name, "÷ fit": costs[1][0] / fits[1][1]}
            lines.append(line | {"axis": axis, "growth": _growth(*costs)})
    show(lines)


def _plain(n, controls, seed=0):
    return binary(np.random.default_rng(seed), n, controls)


def _ratio(what, spent, base):
    return {"measure": what, "value": spent / base, "times": f"{spent:.2f} s against {base:.2f} s"}


def million(options):
    """Fits on a million rows, beside one product of their dictionary and beside each other."""
    draw, b = _plain(MILLION, 100), np.random.default_rng(0).random((MILLION, 202))
    linear = partial(fit, draw, dictionary="linear")
    gram, straight, bent = seconds(lambda: b.T @ b, linear, partial(fit, draw), runs=2)
    few = _plain(MILLION, 20)
    curve = replace(few, formula=few.formula.replace("ate(d)", "ate(d, along=x1)"))
    band, mean = seconds(lambda: fit(curve).band(), partial(fit, few), runs=2)
    lines = [
        _ratio("100 controls: linear ÷ B.T @ B", straight, gram),
        _ratio("100 controls: default ÷ linear", bent, straight),
        {"measure": "100 controls: MB beyond the data", "value": peak_bytes(linear) / 1e6},
        _ratio("20 controls: curve and band ÷ ate", band, mean),
    ]
    show(lines)


def _in_levels(call, levels, size):
    data = _plain(levels * size, 3).data
    data["g"] = np.random.default_rng(1).integers(levels, size=len(data))
    return Draw(data, f"y ~ {call} | x1 + x2 + x3 + C(g)", 1.0)


def wide(options):
    """Seconds and a process's peak MB, with thousands of columns or of levels."""
    arms = _plain(20_000, 20)
    arms.data["d"] = pd.Categorical(np.random.default_rng(1).integers(0, 50, 20_000), ordered=True)
    dantzig = {"riesz": Dantzig(), "regression": Dantzig()}
    draws = {
        "50 arms, 20,000 rows, 20 controls": arms,
        "3,000 controls, 2,000 rows": _plain(2_000, 3_000),
        "1,000 controls, 1,000 rows": _plain(1_000, 1_000),
        "the same with Dantzig()": replace(_plain(1_000, 1_000), options=dantzig),
        "ate, 2,000 levels of 10 rows": _in_levels("ate(d)", 2_000, 10),
        "qte, 2,000 levels of 10 rows": _in_levels("qte(d)", 2_000, 10),
        "ate, 2,000 levels of 50 rows": _in_levels("ate(d)", 2_000, 50),
        "qte, 2,000 levels of 50 rows": _in_levels("qte(d)", 2_000, 50),
    }
    costs = {name: alone(partial(fit, draw)) for name, draw in draws.items()}
    show([{"fit": name, "seconds": spent, "MB": peak} for name, (spent, peak) in costs.items()])


def imports(options):
    """What `import rieszreg` adds to importing pandas, scipy.linalg and formulaic."""
    code = (
        "from time import process_time as now; start = now()\n"
        "import pandas, scipy.linalg, formulaic; middle = now()\n"
        "import rieszreg; print(now() - middle, middle - start)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(5)]
    show([_ratio("import", *np.array(runs, float).min(axis=0))])


def _worker_peak(dask_worker):
    return max(dask_worker.monitor.quantities["memory"])


def cluster(options):
    """Wall time on 20 million rows of Parquet, with two Dask workers of 1 GB and with pandas."""
    import dask
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    # As docs/large-data.md advises. By default, workers fetch every array from the system.
    setting = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    local = partial(LocalCluster, host="127.0.0.1", dashboard_address=None, silence_logs=50)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(int(80 * options.scale)):
            draw = _plain(MILLION // 4, 10, i)
            draw.data.to_parquet(Path(folder) / f"{i:05}.parquet", use_dictionary=False)

        def fitted(data):
            return timed(partial(fit, replace(draw, data=data)), time.perf_counter)

        with (
            dask.config.set(setting),
            local(n_workers=2, threads_per_worker=1, memory_limit="1GB") as workers,
            Client(workers) as client,
        ):
            result, spent = fitted(dd.read_parquet(folder))
            peak = max(client.run(_worker_peak).values())
        with threadpool_limits(2):
            expected, base = fitted(pd.read_parquet(folder))
    gap = abs(result.params - expected.params).item() / expected.bse.item()
    lines = {"a worker's peak MB": peak / 1e6, "the gap to pandas, in standard errors": gap}
    others = [{"measure": what, "value": value} for what, value in lines.items()]
    show([_ratio("Dask ÷ pandas", spent, base), *others])


PARTS = [growth, frames, methods, million, wide, imports, cluster]
