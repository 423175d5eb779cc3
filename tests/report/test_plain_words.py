"""A summary speaks to the analyst in plain words, and a table only of what it shows."""

import numpy as np
import pandas as pd
import pytest

from rieszreg import dml, table


def words(printed):
    return " ".join(str(printed).split())


@pytest.fixture(scope="module")
def states():
    """Two cohorts are too small for the longest event times to have a row."""
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(550), 11)
    first = np.repeat([5, 6, 7, 9, 99], [1, 13, 5, 2, 29])[state]
    law = 1 * (year >= first)
    y = 0.2 * law + rng.standard_normal(50)[state] + 0.3 * rng.standard_t(2, 550)
    return pd.DataFrame({"y": y, "law": law, "state": state, "year": year})


def test_a_table_of_one_row_speaks_of_no_other(states):
    result = dml("y ~ did(law, time=year, unit=state) | 1", states)
    assert "There is no estimate for" in words(result)
    text = table(result, keep=result.params.index[0], drop="*event time*").as_text()
    for part in ("event time", "one at a time", "pre-trends", "Dictionary"):
        assert part not in words(text)
    assert "pre-trends" in words(table(result))


def test_did_att_and_a_regression_share_a_line(states):
    from statsmodels.formula.api import ols

    results = [
        dml("y ~ did(law, time=year, unit=state) | 1", states),
        dml("y ~ att(law) | 1 | state + year", states),
        ols("y ~ law + C(state) + C(year)", states).fit(),
    ]
    cells = table(results, keep="law").as_frame().loc["law"]
    assert (np.asarray(cells) != "").all()


@pytest.fixture(scope="module")
def dated():
    rng = np.random.default_rng(0)
    a, b, noise = rng.standard_normal((3, 3000))
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 700, 3000), "D")
    d = rng.integers(0, 2, 3000)
    y = d + 3 * a * b + 6 * (day > "2021-03-01") * (a > 0) + noise
    return pd.DataFrame({"y": y, "d": d, "a": a, "b": b, "day": day})


def test_the_summary_names_controls_and_diagnostics_give_formulas_with_dates(dated):
    result = dml("y ~ ate(d) | a + b + day", dated)
    assert "a, b" in result.plan.loc["Acting together", "choice"]
    assert "Acting together" in str(result)
    assert "×" not in str(result).partition("Least squares")[0]
    assert any("day > 2021-0" in term for term in result.diagnostics().found)


@pytest.mark.parametrize(("share", "told"), [(0.05, False), (0.2, True)])
def test_many_missing_values_are_named_with_a_remedy(dated, share, told):
    gappy = dated.assign(b=dated.b.mask(dated.index < 3000 * share))
    result = dml("y ~ ate(d) | a + b", gappy)
    assert ("20% of the rows: b (600)" in words(result)) is told
    assert ("missing='indicator'" in words(result)) is told
    assert "missing=" not in words(table(result))


@pytest.mark.parametrize(
    ("options", "whom"),
    [
        ("", "over all rows"),
        (", by=b > 0", "in each group of b > 0"),
        (", along=b", "at each value of b"),
        (", to=other", "over the other sample"),
    ],
)
def test_the_summary_says_for_whom(dated, options, whom):
    result = dml(f"y ~ ate(d{options}) | a", dated[:600], context={"other": dated[600:900]})
    assert f"effect of d on y, {whom}. It is causal if d is as good as random" in words(result)
