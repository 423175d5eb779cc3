"""The one timer, the one loop over draws, and the tables that they fill."""

import re
import time
import tracemalloc
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from designs import DESIGNS
from tabulate import tabulate

from rieszreg import dml


def fit(draw, **options):
    return dml(draw.formula, draw.data, progress=False, **draw.options | options)


def timed(job, clock=time.process_time):
    """Give a job's result and its seconds, by default those of the processor."""
    start = clock()
    return job(), clock() - start


def seconds(*jobs, runs=3, clock=time.process_time):
    """Give each job's best time. They take turns, so that a slow spell falls on all of them."""
    return np.min([[timed(job, clock)[1] for job in jobs] for _ in range(runs)], axis=0)


def peak_bytes(job):
    """Give the most that Python and NumPy allocate during a job, which tracing slows down."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def silence():
    """Printing warnings takes time, and some peers reset the filters."""
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *args, **kwargs: None


def _with_process_peak(job):
    spent = timed(job)[1]
    # getrusage would not do: its peak is inherited from the parent process.
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return spent, int(peak[1]) / 1024 if peak else np.nan


def alone(job):
    """Run a job in a new process. Give its seconds, and on Linux the process's peak MB."""
    with ProcessPoolExecutor(1, get_context("spawn"), silence) as pool:
        return pool.submit(_with_process_peak, job).result()


def each(judge, cases, workers):
    """Give a frame with a row for what `judge` makes of each case."""
    if workers == 1:
        return pd.DataFrame(map(judge, cases), dtype=float)
    with ProcessPoolExecutor(workers, initializer=silence) as pool:
        return pd.DataFrame(pool.map(judge, cases), dtype=float)


def _on_a_draw(judge, design, seed):
    return judge(design(np.random.default_rng(seed)))


def over_draws(judge, name, options, design=None):
    """Judge draws of a design, by default the registry's. Every judge gets the same draws."""
    seeds = [(options.seed, zlib.crc32(name.encode()), i) for i in range(options.draws)]
    return each(partial(_on_a_draw, judge, design or DESIGNS[name].draw), seeds, options.workers)


def errors(draw, result):
    """Set a result beside the truth. A band, or several rows, must cover at every point."""
    if callable(draw.truth):
        band = result.band(**draw.band)
        truth = draw.truth(band["point"].to_numpy())
        estimate, se, lower, upper = band[["estimate", "se", "lower", "upper"]].to_numpy().T
    else:
        truth = np.ravel(draw.truth)
        columns = result.params, result.bse, result.conf_int(joint=truth.size > 1)
        estimate, se, lower, upper = np.column_stack(columns)[: truth.size].T
    return {
        "coverage": np.all((lower <= truth) & (truth <= upper)),
        "half-width": np.mean(upper - lower) / 2,
        "bias": np.mean(estimate - truth),
        "square": np.mean((estimate - truth) ** 2),
        "variance": np.mean(se**2),
    }


def geometric_mean(values):
    return np.exp(np.log(values).mean())


def show(lines):
    """Print lines, each a mapping from headings to values, as a Markdown table."""
    print(tabulate(lines, "keys", "github", floatfmt=".3g"), end="\n\n", flush=True)
