"""What `did` tells the analyst, and what it tells a paper's reader."""

import numpy as np
import pandas as pd
import pytest

from rieszreg import dml, table

FORMULA = "y ~ did(d, time=t, unit=unit) | 1"


@pytest.fixture(scope="module")
def panel():
    unit, t = np.repeat(np.arange(50), 11), np.tile(np.arange(11), 50)
    first = np.repeat([5, 6, 7, 8, 9, 99], [1, 13, 4, 2, 1, 29])[unit]
    y = np.random.default_rng(0).standard_normal(len(t))
    return pd.DataFrame({"y": y, "unit": unit, "t": t, "d": 1 * (t >= first)})


def words(shown):
    return " ".join(str(shown).split())


def test_a_table_of_one_estimate_is_short(panel):
    fit = dml(FORMULA, panel)
    shown, summary = table([fit], keep=[fit.params.index[0]]), words(fit.summary())
    assert len(str(shown).splitlines()) <= 20
    for advice in ("compares each cohort", "get no row alone", "difference of means"):
        assert advice in summary
        assert advice not in words(shown)
    assert "Folds" not in summary
    assert "Repeats" not in summary


def test_a_table_keeps_what_its_reader_needs(panel):
    gappy = panel.assign(d=panel.d | (panel.unit == 49)).drop(index=20)
    shown = words(table([dml(FORMULA, gappy)]))
    assert "The estimator leaves out 11 rows" in shown
    assert "The panel is unbalanced" in shown
    two = panel[panel.t.isin([0, 10])].assign(ever=lambda frame: frame.unit < 21)
    assert "Rows count as independent" in words(table([dml("y ~ did(ever, time=t) | 1", two)]))
