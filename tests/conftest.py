"""Settings and fixtures shared by all tests."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Set before NumPy loads: the tests run in parallel, and BLAS threads would fight for the cores.
for variable in ("OPENBLAS", "OMP", "MKL"):
    os.environ[f"{variable}_NUM_THREADS"] = "1"
os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"

# The same examples on every run, however busy the machine.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def no_figure_left_open():
    """Twenty open figures raise a warning, in whichever test comes next."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of replication data, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the replication data in ../shared/data, which we do not distribute")
    return folder
