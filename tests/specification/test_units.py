"""When errors are clustered unasked, and by what; and the trends that go beside fixed effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.signal import lfilter

from rieszreg import DataError, FormulaError, dml, table


def laws(units, periods, treated=None):
    """Laws stay in force, and the noise wanders within each unit."""
    rng, (a, b) = np.random.default_rng(0), np.divmod(np.arange(units * periods), periods)
    first = rng.integers(3, periods - 2, units)
    d = 1 * (b >= first[a]) * (a < (treated or 0.8 * units))
    y = d + 0.3 * rng.standard_normal((units, periods)).cumsum(axis=1).ravel()
    return pd.DataFrame({"y": y, "d": d, "a": a, "b": b})


def clusters_of(result):
    return result.table_facts.get("Clusters")


@pytest.mark.parametrize("units", [8, 15, 20, 50])
@pytest.mark.parametrize("rest", ["1 | a + b", "1 | b + a", "C(b) + C(a)", "C(a) | b"])
def test_a_panel_is_clustered_by_its_units_in_any_order_of_rows(units, rest):
    data = laws(units, 20).sample(frac=1, random_state=0)
    found = dml(f"y ~ plr(d) | {rest}", data)
    assert clusters_of(found) == str(units)
    asked = dml("y ~ plr(d) | 1 | a + b", data, cluster="a")
    assert found.bse.item() == pytest.approx(asked.bse.item())


def test_the_largest_error_is_used_and_named():
    data, rng = laws(60, 20), np.random.default_rng(1)
    exposure, shocks = rng.normal(size=60)[data.a], rng.normal(size=(2, 20))[:, data.b]
    data["d"] = exposure * shocks[0] + rng.normal(size=len(data))
    data["y"] = data.d + exposure * shocks[1] + rng.normal(size=len(data))
    found, asked = (dml("y ~ plr(d) | 1 | a + b", data, cluster=c) for c in (None, "b"))
    assert found.bse.item() == pytest.approx(asked.bse.item())
    assert "20 (b)" in found.summary().as_text()
    assert "clustered by b" in " ".join(table([found]).as_text().split())


def test_an_effect_that_varies_with_the_periods_does_not_make_them_the_clusters():
    data, rng = laws(60, 20), np.random.default_rng(1)
    data["y"] = data.d * data.b + rng.normal(size=len(data))
    assert clusters_of(dml("y ~ att(d) | 1 | b + a", data)) == "60"


def test_shocks_to_each_period_that_an_arm_shares_make_them_the_clusters():
    data, rng = laws(60, 20), np.random.default_rng(1)
    exposed = rng.choice([-1, 1], size=60)[data.a] * rng.choice([-1, 1], size=20)[data.b]
    data["d"] = 1 * (exposed + rng.logistic(size=len(data)) > 0)
    data["y"] = data.d + exposed * rng.normal(size=20)[data.b] + 0.3 * rng.normal(size=len(data))
    assert clusters_of(dml("y ~ ate(d) | 1 | a + b", data)) == "20"


def test_a_triple_difference_is_clustered_by_a_part_of_its_factors():
    young, old = laws(30, 6).assign(old=0, d=0), laws(30, 6).assign(old=1)
    data = pd.concat([young.assign(y=np.random.default_rng(1).normal(0, 0.1, len(young))), old])
    assert clusters_of(dml("y ~ plr(d) | 1 | b^old + a^b + old^a", data)) == "30"


def test_two_treated_units_are_refused_where_periods_outnumber_units():
    with pytest.raises(DataError, match="only 2 of the clusters by a"):
        dml("y ~ plr(d) | 1 | b + a", laws(15, 30, treated=2))


def test_a_law_in_the_last_two_periods_is_not_refused():
    data = laws(50, 12).eval("d = (a < 20) * (b > 9)")
    assert clusters_of(dml("y ~ plr(d) | 1 | b + a", data)) == "50"


@pytest.mark.parametrize("rest", ["C(k)", "x + C(k) + C(sex)", "C(k) + C(age)", "x | k"])
def test_a_job_code_in_a_cross_section_is_not_clustered(rest):
    rng = np.random.default_rng(0)
    k, x, (d, sex) = (
        rng.integers(40, size=1000),
        rng.normal(size=1000),
        rng.integers(2, size=(2, 1000)),
    )
    y = d * rng.normal(size=40)[k] + x + rng.normal(size=1000)
    data = {"y": y, "d": d, "k": k, "x": x, "sex": sex, "age": rng.integers(20, 45, 1000)}
    assert dml(f"y ~ ate(d) | {rest}", data).cov_type == "robust"


def test_a_few_long_series_of_slightly_uneven_length_are_clustered():
    firm = np.repeat(range(12), [60] * 11 + [45])
    for seed in range(10):
        shocks = np.random.default_rng(seed).normal(size=(2, len(firm)))
        d, noise = lfilter([1], [1, -0.7], shocks)
        fit = dml("y ~ plr(d) | 1 | firm", {"y": d + noise, "d": d, "firm": firm})
        assert clusters_of(fit) == "12"


def test_people_whose_chance_of_treatment_follows_a_law_are_clustered():
    data = laws(30, 12).sample(3000, replace=True, random_state=0)
    data["d"] = 1 * (np.random.default_rng(0).random(3000) < 0.1 + 0.7 * data.d)
    assert dml("y ~ plr(d) | C(a) + C(b)", data).cov_type == "cluster"


def test_blocks_listed_by_arm_are_not_clustered():
    rng, (block, seat) = np.random.default_rng(0), np.divmod(np.arange(1500), 25)
    d = 1 * (seat < np.where(block % 2, 12, 4))
    data = {"y": 2 * d * (block % 2) + rng.normal(size=1500), "d": d, "block": block}
    assert dml("y ~ ate(d) | C(block)", data).cov_type == "robust"


@pytest.mark.parametrize(
    ("rest", "even", "shuffled"),
    [
        ("1 | a", True, True),
        ("1 | a", False, False),
        ("b | a", False, True),
        ("C(a)", True, True),
        ("C(a)", False, False),
    ],
)
def test_a_lone_factor_with_a_lasting_treatment_is_clustered(rest, even, shuffled):
    data = laws(40, 28) if even else laws(40, 60).query("b < 20 + a")
    data = data.sample(frac=1, random_state=0) if shuffled else data
    assert clusters_of(dml(f"y ~ plr(d) | {rest}", data)) == "40"


@pytest.mark.parametrize("effects", ["court", "court^year"])
def test_judges_are_refused_only_for_clusters_that_were_asked_for(effects):
    rng, judge = np.random.default_rng(0), np.arange(3600) // 30
    hidden, year = rng.standard_normal(3600), rng.integers(3, size=3600)
    d = 1 * (0.6 * rng.standard_normal(120)[judge] + hidden > 0)
    data = {"y": d + hidden, "d": d, "judge": judge, "court": judge // 6, "year": year}
    formula = f"y ~ pliv(d, C(judge)) | 1 | {effects}"
    found = dml(formula, data)
    assert found.params.item() == pytest.approx(1, abs=3 * found.bse.item())
    with pytest.raises(DataError, match="not identified with clusters of court"):
        dml(formula, data, cluster="court")


def test_clusters_by_a_pair_of_columns():
    data, formula = laws(40, 10).eval("trade = a % 4"), "y ~ plr(d) | 1 | a + b"
    expected = dml(formula, data, cluster=data.trade * 10 + data.b).bse.item()
    for pair in ("trade^b", "b ^ trade"):
        assert dml(formula, data, cluster=pair).bse.item() == pytest.approx(expected)
    assert clusters_of(dml(formula, data, cluster="a + trade^b")) == "40 and 40"
    with pytest.raises(FormulaError, match="Did you mean 'trade'"):
        dml(formula, data, cluster="trades^b")


def test_the_order_of_two_way_clusters_does_not_matter():
    data = laws(20, 20).assign(x=np.random.default_rng(1).normal(size=400))
    first, second = (dml("y ~ plr(x) | d", data, cluster=c) for c in ("a + b", "b + a"))
    np.testing.assert_allclose([first.params, first.bse], [second.params, second.bse])


@pytest.mark.parametrize("units", [30, 80], ids=["dense", "sparse"])
@pytest.mark.parametrize("origin", [1980, 20_000_000])
def test_the_origin_of_a_trend_does_not_matter(units, origin):
    data, formula = laws(units, 20), "y ~ plr(d) | C(a):b | a + b"
    near, far = (dml(formula, data.assign(b=data.b + shift)) for shift in (0, origin))
    np.testing.assert_allclose([far.params, far.bse], [near.params, near.bse], rtol=1e-4)
    peer = smf.ols("y ~ d + C(a) * I(b - 10) + C(b)", data).fit()
    assert far.params.item() == pytest.approx(peer.params["d"], abs=far.bse.item() / 4)


@pytest.mark.parametrize("trend", ["x", "x ** 2 * 0.7", "2 * (g == 1)"])
@pytest.mark.parametrize("rest", ["treated + post + x + C(g)", "x + C(g) | post + treated"])
def test_trends_that_differ_with_a_control(trend, rest):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=4000), "post": rng.integers(2, size=4000)})
    data["g"] = rng.integers(3, size=4000)
    data["treated"] = 1 * (data.eval(trend) + rng.logistic(size=4000) > 0.5)
    data["d"] = data.treated * data.post
    data["y"] = data.eval(f"d + treated + post * (1 + {trend})") + rng.normal(size=4000)
    found = dml(f"y ~ plr(d) | {rest}", data)
    assert found.params.item() == pytest.approx(1, abs=3 * found.bse.item())


def test_a_perfectly_balanced_design():
    row = np.arange(1200)
    data = {"d": row % 2, "k": row // 2 % 5, "h": row // 30 % 2}
    data["y"] = np.random.default_rng(0).standard_normal(1200)
    peer = smf.ols("y ~ d + C(k) + C(h)", data).fit()
    found = dml("y ~ plr(d) | C(k) + C(h)", data)
    assert found.params.item() == pytest.approx(peer.params["d"], abs=0.005)
