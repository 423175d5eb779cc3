"""Output that one page, or one pair of axes, cannot hold."""

import re

import pytest
from helpers.latex import compile_latex, pdf_text
from matplotlib import pyplot

from rieszreg import dml, table
from rieszreg.datasets import load_401k, simulate_panel


@pytest.mark.parametrize("caption", [None, "Effects over time"])
def test_a_long_event_study_continues_on_further_pages(caption, tmp_path):
    simulation = simulate_panel(600, 3, periods=18)
    panel = simulation.data.assign(first=simulation.oracle["cohort"])
    result = dml("y ~ did(adoption=first, time=time, unit=unit) | 1", panel)
    assert len(result.params) > 25
    pages = pdf_text(compile_latex(table(result, caption=caption).as_latex(), tmp_path)).split("\f")
    times = re.findall(r"event time (\S+) .*\n+ *\(\d", "\f".join(pages))  # each above its error
    expected = [str(int(point)).replace("-", "−") for point in result.band()["point"]]
    assert times == expected
    assert ("Table 1 (continued)" in "".join(pages)) == bool(caption)
    assert sum("Observations" in page for page in pages) == 1


def test_each_outcome_is_drawn_in_its_own_units():
    data = load_401k().iloc[::10].assign(dollars=lambda rows: 1000 * rows.nettfa)
    result = dml("dollars + pira ~ ate(e401k) | age", data)
    first = result.plot(label="A")
    result.plot(ax=first, label="B")
    dollars, share = first.figure.axes
    assert "pira" in share.get_xlabel()
    assert max(share.get_xlim()) < 1 < 1000 < max(dollars.get_xlim())
    assert {"A", "B"} <= {text.get_text() for text in share.get_legend().get_texts()}
    _, own = pyplot.subplots()
    assert len(result.plot(ax=own).get_yticks()) == 2
    pyplot.close("all")
