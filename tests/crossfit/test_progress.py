"""The bar appears in terminals and notebooks once a fit is slow, and never in logs."""

import io
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
import tqdm

from rieszreg import FormulaError, dml
from rieszreg.crossfit import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def slowly(x):
    time.sleep(0.02)
    return x


def make_data(n):
    x, noise, chance = np.random.default_rng(0).standard_normal((3, n))
    d = (x + chance > 0).astype(int)
    return pd.DataFrame({"y": d + x + noise, "d": d, "x": x})


def written(monkeypatch, stream, delay, formula="y ~ ate(d) | slowly(x)", **options):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(sys, "stderr", stream)
    dml(formula, make_data(200), **options)
    return stream.getvalue()


def test_a_slow_fit_shows_a_bar_in_a_terminal_and_then_clears_it(monkeypatch):
    text = written(monkeypatch, Terminal(), 0.001)
    assert "rieszreg:" in text
    assert "\n" not in text and not text.rstrip("\r").rpartition("\r")[2].strip()


def test_a_quick_fit_shows_nothing_and_leaves_no_timer(monkeypatch):
    assert written(monkeypatch, Terminal(), 600) == ""
    assert not any(isinstance(thread, threading.Timer) for thread in threading.enumerate())


def test_a_log_gets_no_bar_unless_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # importing it does not make a notebook
    assert written(monkeypatch, io.StringIO(), 0.001) == ""
    assert "rieszreg:" in written(monkeypatch, io.StringIO(), 600, progress=True)


def test_the_bar_can_be_switched_off(monkeypatch):
    assert written(monkeypatch, Terminal(), 0.001, progress=False) == ""


def test_an_error_clears_the_bar(monkeypatch):
    stream = Terminal()
    with pytest.raises(FormulaError):
        written(monkeypatch, stream, 600, "y ~ ate(d) | x + I(x.nothing)", progress=True)
    assert "rieszreg:" in stream.getvalue() and stream.getvalue().endswith("\r")


@pytest.mark.parametrize(
    ("n", "formula"), [(300, "y ~ ate(d) + plr(d) | x"), (25_000, "y ~ ate(d) + att(d) | x")]
)
def test_the_bar_rises_to_the_end_and_no_further(monkeypatch, n, formula):
    monkeypatch.setattr("rieszreg.data.sources.PARTITION_ROWS", 4_000)
    steps = []
    monkeypatch.setattr(tqdm.tqdm, "update", lambda bar, step: steps.append(step / bar.total))
    dml(formula, make_data(n), progress=True, repeats=5)  # it stays at zero, so steps are levels
    assert len(steps) > 10 and steps == sorted(steps)
    assert steps[-2] < steps[-1] == 1


def test_a_notebook_counts_as_watched(monkeypatch):
    iostream = pytest.importorskip("ipykernel.iostream")

    class Cell(io.StringIO):
        __module__ = iostream.OutStream.__module__

    assert "rieszreg:" in written(monkeypatch, Cell(), 0.001)
