"""Run one method in a process of its own, which gives it its own peak memory and a time-out.

A worker takes a method and CSV files. For each file it prints `fit` and the fields of a `Fit`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PYTHON_METHODS = ["rieszreg-linear", "rieszreg-default", "doubleml", "econml"]
R_METHODS = ["grf", "hdm"]
METHODS = PYTHON_METHODS + R_METHODS
THREAD_VARIABLES = [
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
]
START_UP_SECONDS = 120


class Fit(NamedTuple):
    estimate: float
    lower: float
    upper: float
    seconds: float
    peak_megabytes: float


class Run(NamedTuple):
    fits: list[Fit]
    failure: str | None = None


def is_installed(method: str) -> bool:
    if method in PYTHON_METHODS:
        return find_spec(method.partition("-")[0]) is not None
    if shutil.which("Rscript") is None:
        return False
    probe = subprocess.run(["Rscript", "-e", f"library({method})"], capture_output=True)
    return probe.returncode == 0


def run_method(method: str, warm_up: Path, files: list[Path], threads: int, timeout: float) -> Run:
    """Fit each file in turn, and stop at the first fit that fails or outlasts the time-out."""
    if method in R_METHODS:
        worker = ["Rscript", str(HERE / "peer_fits.R")]
    else:
        worker = [sys.executable, str(HERE / "peer_fits.py")]
    command = [*worker, method, str(warm_up), *map(str, files)]
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    fits: list[Fit] = []
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process,
        ThreadPoolExecutor(1) as reader,
    ):
        reports = (line.split()[1:] for line in process.stdout or () if line.startswith("fit "))
        try:
            for limit in [START_UP_SECONDS] + [timeout] * len(files):
                fields = reader.submit(next, reports, None).result(limit)
                if fields is None:
                    return Run(fits[1:], "an error")
                fits.append(Fit(*map(float, fields)))
        except TimeoutError:
            return Run(fits[1:], f"over {limit:g} s")
        finally:
            process.kill()
    return Run(fits[1:])  # the first is the warm-up
