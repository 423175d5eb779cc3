"""Measure how time and memory scale, as ratios within one run.

    python benchmarks/scale.py [wide columns curve import dask] [--clock cpu]

Times are the best of a few runs, after a warm-up. Memory beyond the data is the peak of what
Python and NumPy allocate during a fit. The dask part writes 110 bytes a row to a temporary folder,
and reads them all into memory for the comparison with pandas.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from peer_fits import peak_megabytes
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from rieszreg import Dantzig, dml

MILLION = 1_000_000
FILE_ROWS = 250_000
# As docs/large-data.md advises. By default, workers fetch every temporary array from the system.
KEEP_FREED_MEMORY = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Each is a number of rows, of controls and of arms, and the options of the fit.
CLIFFS = {
    "50 arms, 20,000 rows, 10 controls": (20_000, 10, 50, {}),
    "50 arms, 20,000 rows, 20 controls": (20_000, 20, 50, {}),
    "3,000 controls, 2,000 rows": (2_000, 3_000, 2, {}),
    "1,000 controls, 1,000 rows": (1_000, 1_000, 2, {}),
    "the same with `Dantzig()`": (1_000, 1_000, 2, {"riesz": Dantzig(), "regression": Dantzig()}),
}


class Figure(NamedTuple):
    what: str
    value: float
    limit: float | None
    detail: str = ""


def simulate(n: int, controls: int, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((controls, n))
    z = rng.integers(0, 2, n)
    t = 0.5 * x[0] + z - 0.5 + rng.standard_normal(n)
    d = (t > 0).astype(int)
    y = d * (1 + x[1]) + x[0] + 0.3 * x[2] ** 2 + rng.standard_normal(n)
    frame = pd.DataFrame(x.T, copy=False).add_prefix("x")
    return frame.assign(y=y, d=d, t=t, z=z, fold=rng.integers(0, 5, n))


def formula(functional: str, controls: int) -> str:
    return f"y ~ {functional} | " + " + ".join(f"x{j}" for j in range(controls))


def best_times(jobs: list[Callable[[], Any]], clock: str, runs: int = 3) -> list[float]:
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    times = np.empty((runs, len(jobs)))
    for run, job in np.ndindex(times.shape):
        start = CLOCKS[clock]()
        jobs[job]()
        times[run, job] = CLOCKS[clock]() - start
    return list(times.min(axis=0))


def with_peak_bytes(job: Callable[[], Any]) -> tuple[Any, int]:
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def ratio(what: str, seconds: float, base: float, limit: float | None) -> Figure:
    return Figure(what, seconds / base, limit, f"{seconds:.2f} s against {base:.2f} s")


def wide(options: argparse.Namespace) -> Iterator[Figure]:
    default = partial(dml, formula("ate(d)", 100), simulate(MILLION, 100))
    linear = partial(default, dictionary="linear")
    b = np.random.default_rng(0).random((MILLION, 202))
    gram, straight, bent = best_times([lambda: b.T @ b, linear, default], options.clock)
    yield ratio("1M rows, 100 controls: linear ÷ `B.T @ B`", straight, gram, 1.5)
    yield ratio("1M rows, 100 controls: default ÷ linear", bent, straight, 2)
    yield Figure("1M rows, 100 controls: MB beyond the data", with_peak_bytes(linear)[1] / 1e6, 500)


def _cliff(name: str) -> tuple[float, float]:
    n, controls, arms, options = CLIFFS[name]
    data = simulate(n, controls)
    if arms > 2:
        data["d"] = pd.Categorical(np.random.default_rng(1).integers(0, arms, n), ordered=True)
    with threadpool_limits(1):
        fit = partial(dml, formula("ate(d)", controls), data, **options)
        return best_times([fit], "cpu", runs=1)[0], peak_megabytes()


def many_columns(options: argparse.Namespace) -> Iterator[Figure]:
    """Fit dictionaries of thousands of columns on one thread, each in a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (seconds, peak) in zip(CLIFFS, pool.map(_cliff, CLIFFS), strict=True):
            yield Figure(f"{name}: CPU seconds", seconds, None, f"{peak:.0f} MB at its peak")


def curve(options: argparse.Namespace) -> Iterator[Figure]:
    for controls in (5, 20):
        data = simulate(MILLION, controls)
        plain = partial(dml, formula("ate(d)", controls), data)
        along = partial(dml, formula("ate(d, along=x1)", controls), data)
        base, band = best_times([plain, lambda along=along: along().band()], options.clock)
        yield ratio(f"1M rows, {controls} controls: curve and band ÷ `ate`", band, base, 2)


def importing(options: argparse.Namespace) -> Iterator[Figure]:
    code = (
        f"from time import {CLOCKS[options.clock].__name__} as now; start = now()\n"
        "import pandas, scipy.linalg, formulaic; middle = now()\n"
        "import rieszreg; print(middle - start, now() - middle)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(5)]
    base, added = np.array(runs, float).min(axis=0)
    yield ratio("`import rieszreg` ÷ pandas, scipy.linalg and formulaic", added, base, 0.5)


def _peak_memory(dask_worker: Any) -> int:
    return max(dask_worker.monitor.quantities["memory"])


def on_dask(options: argparse.Namespace) -> Iterator[Figure]:
    import dask
    import dask.dataframe as dd
    import psutil
    from distributed import Client, LocalCluster

    def estimate(data: Any) -> tuple[float, float]:
        results = dml(formula("ate(d)", 10), data, folds="fold")
        return results.params.iloc[0], results.bse.iloc[0]

    n = options.dask_rows
    cluster = partial(LocalCluster, host="127.0.0.1", dashboard_address=None, silence_logs=50)
    with tempfile.TemporaryDirectory() as folder:
        for i, start in enumerate(range(0, n, FILE_ROWS)):
            part = simulate(min(FILE_ROWS, n - start), 10, seed=i)
            part.to_parquet(Path(folder) / f"{i:05}.parquet", use_dictionary=False)
        with (
            dask.config.set(KEEP_FREED_MEMORY),
            cluster(n_workers=2, threads_per_worker=1, memory_limit="1GB") as workers,
            Client(workers) as client,
        ):
            frame = dd.read_parquet(folder)
            start = time.perf_counter()
            calm, se = estimate(frame)
            seconds = time.perf_counter() - start
            worker_peak = max(client.run(_peak_memory).values())
            victim = psutil.Process(next(iter(workers.workers.values())).pid)
            killer = threading.Timer(seconds / 2, victim.kill)
            killer.start()
            (disturbed, _), client_peak = with_peak_bytes(partial(estimate, frame))
            killer.cancel()
            if victim.is_running():
                raise RuntimeError("The fit ended before the worker was killed. Use more rows.")
        data = pd.read_parquet(folder)
    start = time.perf_counter()
    expected, _ = estimate(data)
    in_memory = time.perf_counter() - start
    name = f"{n / MILLION:g}M rows on two 1 GB workers"
    detail = f"{seconds:.0f} s against {in_memory:.0f} s"
    yield Figure(f"{name}: wall time ÷ pandas", seconds / in_memory, None, detail)
    yield Figure(f"{name}: a worker's peak MB", worker_peak / 1e6, 1000)
    yield Figure(f"{name}: the client's peak bytes a row", client_peak / n, None)
    yield Figure(f"{name}: gap to pandas, in standard errors", abs(calm - expected) / se, 0.01)
    yield Figure(f"{name}: change when a worker is killed", abs(disturbed - calm) / se, 0)


PARTS = {
    "wide": wide,
    "columns": many_columns,
    "curve": curve,
    "import": importing,
    "dask": on_dask,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--dask-rows", type=int, default=20 * MILLION)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    dml(formula("ate(d, along=x1)", 5), simulate(1_000, 5)).band()
    table = []
    for part in options.parts or PARTS:
        print(f"Measuring {part}", file=sys.stderr)
        for what, value, limit, detail in PARTS[part](options):
            met = "" if limit is None else "yes" if value <= limit else "**no**"
            table.append([what, f"{value:.3g}", "" if limit is None else limit, met, detail])
    headers = ["measure", "value", "at most", "met", "times"]
    print(tabulate(table, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
