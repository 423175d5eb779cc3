import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from rieszreg import FormulaError, RieszError, dml
from rieszreg.datasets import load_401k, simulate_continuous
from rieszreg.inference.polynomials import Window

BAND = ["point", "estimate", "se", "lower", "upper", "pointwise_lower", "pointwise_upper"]


def sample(n=3000, effect=np.sin, seed=0, v=None):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(n)
    v = rng.uniform(-2, 2, n) if v is None else v(rng, n)
    d = (rng.random(n) < expit(0.6 * x)).astype(int)
    y = x + d * effect(v) + 0.5 * rng.standard_normal(n)
    g = rng.choice(["g2", "g10", "g1"], n)
    return pd.DataFrame({"y": y, "d": d, "x": x, "v": v, "g": g, "w": rng.uniform(1, 3, n)})


def covers(band, truth):
    truth = truth(band["point"].to_numpy())
    return bool(((band["lower"] <= truth) & (truth <= band["upper"])).all())


@pytest.fixture(scope="module")
def curve():
    return dml("y ~ cate(d, v) | x", sample(), repeats=1)


def test_band_spans_the_data_and_covers(curve):
    band = curve.band()
    assert list(band.columns) == BAND
    assert band["point"].iloc[[0, -1]].tolist() == pytest.approx([-1.8, 1.8], abs=0.05)
    assert covers(band, np.sin)
    assert (band["lower"] < band["pointwise_lower"]).all()
    assert (band["upper"] - band["lower"]).mean() < 0.7


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_point_is_a_local_quadratic_of_the_scores_with_hc3_errors(weights):
    data = sample()
    formula = "y ~ cate(d, v, at=[0.5], bandwidth=0.6) | x"
    result = dml(formula, data, repeats=1, weights=weights)
    overall = dml("y ~ ate(d) | x + v", data, repeats=1, weights=weights)
    data["score"] = overall.scores.iloc[:, 0] + overall.params.iloc[0]
    near = data.assign(u=(data.v - 0.5) / 0.6).query("abs(u) < 1")
    kernel = (1 - near.u**2) * (near.w if weights else 1)
    root = np.sqrt(kernel)
    whitened = near.assign(score=near.score * root, one=root, a=near.u * root, b=near.u**2 * root)
    expected = smf.ols("score ~ 0 + one + a + b", whitened).fit(cov_type="HC3")
    assert result.params.iloc[0] == pytest.approx(expected.params["one"], rel=1e-6)
    assert result.bse.iloc[0] == pytest.approx(expected.bse["one"], rel=1e-3)


def test_bandwidth_overrides_and_is_reported(curve):
    wide = curve.band(bandwidth=1.5)
    written = dml("y ~ ate(d, along=v, bandwidth=1.5) | x", sample(), repeats=1)
    pd.testing.assert_frame_equal(wide, written.band())
    assert wide["se"].mean() < 0.7 * curve.band()["se"].mean()
    assert written.summary().facts["Bandwidth"] == "1.5"


def test_summary_is_short_and_tests_the_curve(curve):
    assert len(curve.summary().panels[""]) == 7
    assert curve.test_zero().pvalue < 0.001
    assert curve.test_constant().pvalue < 0.001
    flat = dml("y ~ cate(d, v) | x", sample(effect=np.ones_like), repeats=1)
    assert flat.test_constant().pvalue > 0.05
    assert flat.test_zero().pvalue < 0.001


@settings(max_examples=25)
@given(st.integers(0, 10_000))
def test_worst_bias_is_attained_by_the_curve_that_bends_with_g(seed):
    offsets = np.sort(np.random.default_rng(seed).uniform(-1, 1, 30))
    design, kernel = np.vander(offsets, 3, increasing=True), 1 - offsets**2
    weights = np.linalg.solve(design.T * kernel @ design, design.T * kernel)[0]
    t = np.linspace(-1, 1, 20_001)
    hinges = np.maximum(np.sign(t)[:, None] * (offsets - t[:, None]), 0)
    curve = np.sign(hinges @ weights) @ hinges * (t[1] - t[0])
    window = Window(np.arange(30), offsets, weights, *np.zeros((3, 30)))
    assert window.worst_bias() == pytest.approx(weights @ curve, rel=5e-3)


def test_bias_aware_band_covers_where_the_plain_one_does_not():
    def ripple(v):
        return np.cos(4 * v)

    result = dml("y ~ cate(d, v, bandwidth=1.2) | x", sample(effect=ripple), repeats=1)
    assert not covers(result.band(), ripple)
    assert covers(result.band(smoothness=16), ripple)
    pd.testing.assert_frame_equal(result.band(smoothness=0), result.band(), atol=1e-9)


def test_groups_are_means_of_scores_in_natural_order():
    data = sample()
    data["y"] += data.d * (data.g == "g10")
    result = dml("y ~ gate(d, g) | x + v", data, repeats=1)
    assert list(result.params.index) == ["ate(d)[g=g1]", "ate(d)[g=g2]", "ate(d)[g=g10]"]
    assert np.abs((result.params - [0, 0, 1]) / result.bse).max() < 3
    assert result.test_equal().pvalue < 0.001
    # Groups are independent, so the simultaneous interval is Šidák's.
    joint = result.conf_int(joint=True)
    critical = (joint[1] - result.params) / result.bse
    assert critical.to_numpy() == pytest.approx(stats.norm.isf((1 - 0.95 ** (1 / 3)) / 2), abs=0.04)


def test_groups_may_differ_in_how_a_control_confounds():
    rng = np.random.default_rng(1)
    x, g = rng.standard_normal(2000), rng.integers(0, 2, 2000)
    slope = np.where(g == 1, x, -x)
    d = (rng.random(2000) < expit(0.7 * slope)).astype(int)
    data = pd.DataFrame({"x": x, "g": g, "d": d, "y": d + slope + rng.standard_normal(2000)})
    result = dml("y ~ ate(d, by=g) | x", data)
    assert np.abs((result.params - 1) / result.bse).max() < 3


def test_a_curve_for_each_group():
    def covered(seed):
        data = sample(seed=seed)
        data["y"] += data.d * (data.g == "g1")
        band = dml("y ~ ate(d, by=g, along=v) | x", data, repeats=1).band()
        assert band["curve"].unique().tolist() == ["g=g1", "g=g2", "g=g10"]
        return covers(band, lambda v: np.sin(v) + (band["curve"] == "g=g1"))

    assert sum(map(covered, range(12))) >= 10


def test_few_values_are_not_smoothed():
    def zigzag(v):
        return v % 2

    data = sample(effect=zigzag, v=lambda rng, n: rng.integers(0, 6, n))
    result = dml("y ~ cate(d, v) | x", data)
    assert result.band()["point"].tolist() == [0, 1, 2, 3, 4, 5]
    assert covers(result.band(), zigzag)
    with pytest.raises(RieszError, match=r"never takes the value 2\.5"):
        dml("y ~ cate(d, v, at=[2.5]) | x", data)


def test_a_heap_stands_apart_from_the_curve():
    def jump(v):
        return np.where(v == 0, -2.0, 1.0)

    def heaped(rng, n):
        return rng.uniform(0, 1, n) * (rng.random(n) < 0.7)

    samples = (sample(effect=jump, v=heaped, seed=seed) for seed in range(12))
    bands = [dml("y ~ cate(d, v) | x", data, repeats=1).band() for data in samples]
    assert all(band["point"].iloc[0] == 0 for band in bands)
    assert sum(covers(band, jump) for band in bands) >= 10


@pytest.mark.parametrize(
    ("functional", "key"), [("dose(d)", "dose"), ("deriv(d, along=d)", "slope")]
)
def test_curves_in_the_treatment(functional, key):
    simulation = simulate_continuous(4000, 3)
    band = dml(f"y ~ {functional} | x1 + x2 + x3", simulation.data).band()
    assert covers(band, simulation.truth[key])
    assert band["se"].mean() < 0.25


@pytest.mark.parametrize(
    ("functional", "truth"),
    [("deriv(d", lambda d: 2 * d), ("transport(d=d + 0.3", lambda d: 0.6 * d + 0.09)],
)
def test_the_local_representer_finds_a_bend_that_the_regression_lacks(functional, truth):
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.standard_normal((4000, 2)), columns=["d", "x"]).eval("y = d**2 + x")
    formula = f"y ~ {functional}, along=d, bandwidth=0.8) | d + x"
    band = dml(formula, data, dictionary="as_written").band()
    assert band["estimate"].to_numpy() == pytest.approx(truth(band["point"]), abs=0.05)


def test_projection_is_least_squares_of_the_scores():
    data = sample()
    result = dml("y ~ ate(d) | x + v + g", data, repeats=1)
    data["score"] = result.scores.iloc[:, 0] + result.params.iloc[0]
    expected = smf.ols("score ~ v + I(v**2) + x", data).fit(cov_type="HC3")
    projection = result.project("v + I(v**2) + x")
    assert list(projection.params.index) == ["Intercept", "v", "I(v**2)", "x"]
    assert projection.params.to_numpy() == pytest.approx(expected.params.to_numpy())
    assert projection.bse.to_numpy() == pytest.approx(expected.bse.to_numpy(), rel=1e-3)
    with pytest.raises(RieszError, match="'w' is not among the controls"):
        result.project("w")


def test_duplicated_rows_in_clusters_add_no_precision():
    data = sample(1000).assign(unit=range(1000))
    formula = "y ~ cate(d, v, at=[-1, 0, 1], bandwidth=1) | x"
    once = dml(formula, data)
    fourfold = dml(formula, pd.concat([data] * 4), cluster="unit")
    assert fourfold.bse.to_numpy() == pytest.approx(once.bse.to_numpy(), rel=0.1)


def test_errors_name_the_group_or_point():
    data = sample(600)
    with pytest.raises(RieszError, match="point 7 is outside the data"):
        dml("y ~ cate(d, v, at=[0, 7]) | x", data)
    data.loc[data.index[data.d == 0][:20], "g"] = "rare"
    result = dml("y ~ gate(d, g) | x", data)
    assert not result.params.index.str.contains("rare").any() and "g=rare" in str(result.summary())


@pytest.mark.parametrize("functional", ["gate(e401k, qcut(inc, 5))", "cate(e401k, inc)"])
def test_the_401k_effect_grows_with_income(functional):
    result = dml(f"nettfa ~ {functional} | inc + age + fsize + marr + pira", load_401k())
    assert result.params.iloc[-1] > result.params.iloc[0] + 3
    assert "inc" in result.summary().as_text()
    assert result.plot().has_data()


def test_petrol_elasticity_by_quintile(shared_data):
    data = pd.read_csv(shared_data / "petrol.csv")
    controls = "log(income) + log(age) + log(distance) + C(prov) + C(year) + C(month) + urban"
    result = dml(f"log(gas) ~ deriv(log(price), by=quintile) | {controls}", data)
    slopes = f"log(gas) ~ log(price):C(quintile) + C(quintile) + {controls}"
    ols = smf.ols(slopes.replace("log", "np.log"), data).fit().params.filter(like="price")
    assert np.abs((result.params - ols.to_numpy()) / result.bse).max() < 2
    assert len(result.plot().get_yticklabels()) == 5


def test_memory_grows_with_rows_alone():
    data = sample(200_000)
    tracemalloc.start()
    dml("y ~ cate(d, v) | x", data).band()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * len(data)


@pytest.mark.parametrize(("functional", "edge"), [("ate", -1.5), ("att", -0.5)])
def test_a_curve_stops_where_an_arm_does(functional, edge):
    data = sample()
    unreached = data.v < edge
    data = data.assign(d=data.d * ~unreached, y=data.y - unreached * data.d * np.sin(data.v))
    result = dml(f"y ~ {functional}(d, along=v) | x", data, repeats=1)
    assert edge < result.band()["point"].min() < edge + 0.3
    assert covers(result.band(), np.sin)
    assert any("one arm has no rows for v from -" in note for note in result.summary().notes)
    with pytest.raises(RieszError, match=r"not identified at -1\.7: one arm"):
        dml(f"y ~ {functional}(d, along=v, at=[-1.7]) | x", data, repeats=1)


def test_a_short_end_that_a_rare_arm_misses_by_chance_stays_in_the_curve():
    data = sample(1000)
    rare = (data.index % 10 == 0) & (data.v < data.v.quantile(0.93))
    band = dml("y ~ cate(d, v) | x", data.assign(d=rare), repeats=1).band()
    assert band["point"].max() == pytest.approx(data.v.quantile(0.95), abs=0.01)


def test_a_curve_and_its_plot_skip_a_gap_in_an_arm():
    data = sample()
    result = dml("y ~ cate(d, v) | x", data.assign(d=data.d * (data.v.abs() > 0.2)), repeats=1)
    assert 0.2 < result.band()["point"].abs().min() < 0.3
    sides = [set(np.sign(line.get_xdata())) for line in result.plot().lines if not line.get_gid()]
    assert sides == [{-1}, {1}]


def test_a_curve_stops_where_the_move_leaves_the_data():
    data = sample()
    noise = np.random.default_rng(1).normal(0, 0.3, len(data))
    data = data.assign(y=data.v**3 + noise, k=data.index % 6, square=(data.index % 6) ** 2 + noise)
    band = dml("y ~ transport(v=v + 0.6, along=v) | x", data, repeats=1).band()
    assert 1.3 < band["point"].max() < 1.41
    assert covers(band, lambda v: (v + 0.6) ** 3 - v**3)
    steps = dml("square ~ transport(k=k + 1, along=k) | x", data, repeats=1)
    assert steps.band()["point"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(RieszError, match=r"k=5\] is not identified"):
        dml("square ~ transport(k=k + 1, along=k, at=[5]) | x", data, repeats=1)


def test_a_moved_variable_with_a_heap():
    data = sample().assign(t=lambda data: data.v.clip(lower=0))
    data["y"] = data.t**2 + data.x + np.random.default_rng(1).normal(0, 0.3, len(data))
    slope = dml("y ~ deriv(t, along=t) | x", data, repeats=1).band()
    assert slope["point"].min() > 0
    assert slope.query("point > 0.3")["se"].max() < 1
    assert covers(slope, lambda t: 2 * t)
    jumping = data.assign(y=data.y + (data.t > 0))
    step = dml("y ~ transport(t=t + 0.4, along=t) | x", jumping, repeats=1).band()
    assert step["point"].iloc[0] == 0
    assert covers(step, lambda t: 0.8 * t + 0.16 + (t == 0))


def test_a_curve_along_a_date_is_the_curve_along_its_day_count():
    data = sample().assign(days=lambda data: (200 * data.v).round())
    data["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.days, "D")
    dated = dml("y ~ cate(d, date, at=['2020-01-11']) | x", data, repeats=1)
    counted = dml("y ~ cate(d, days, at=[10]) | x", data, repeats=1)
    assert dated.params["ate(d)[date=2020-01-11]"] == pytest.approx(counted.params.iloc[0])
    whole = dml("y ~ cate(d, date) | x", data, repeats=1)
    assert whole.band()["point"].between("2019-01-01", "2021-01-01").all()
    assert "2020" in [label.get_text() for label in whole.plot().get_xticklabels()]
    with pytest.raises(RieszError, match="2030-01-01 is outside the data: date runs from 2018"):
        dml("y ~ cate(d, date, at=['2030-01-01']) | x", data, repeats=1)


def test_curves_along_two_variables_stay_apart():
    result = dml("y ~ cate(d, v, at=[0, 1]) + cate(d, w, at=[1.5, 2.5]) | x", sample(), repeats=1)
    assert result.band()["curve"].tolist() == ["along v"] * 2 + ["along w"] * 2
    rise = result.t_test(np.array([[1.0, -1, 0, 0]])).statistic
    assert result.test_constant().statistic == pytest.approx(abs(rise))


def test_a_huge_bandwidth_fits_one_parabola(curve):
    band = curve.band(bandwidth=1e9)
    parabola = np.polynomial.Polynomial.fit(band["point"], band["estimate"], 2)
    assert band["estimate"].to_numpy() == pytest.approx(parabola(band["point"].to_numpy()))


def test_at_finds_a_value_that_was_rounded_differently():
    data = sample().assign(v=lambda data: (4 * data.v).round() * 0.1)
    assert not (data.v == 0.3).any()
    chosen = dml("y ~ cate(d, v, at=[0.3]) | x", data, repeats=1).params
    assert chosen.iloc[0] == dml("y ~ cate(d, v) | x", data, repeats=1).params["ate(d)[v=0.3]"]


def test_boolean_groups_and_one_that_a_tilt_empties():
    data = sample().assign(high=lambda data: data.w > 2)
    result = dml("y ~ ate(d, by=high) + ate(d) | x", data, repeats=1)
    assert list(result.params.index) == ["ate(d)[high=False]", "ate(d)[high=True]", "ate(d)"]
    assert list(result.project("x").params.index) == ["Intercept", "x"]
    tilted = dml("y ~ ate(d, along=v, by=high, tilt=high) | x", data, repeats=1)
    assert tilted.params.index.str.contains("high=True").all()
    assert "high=False" in str(tilted.summary())


def test_a_projection_with_factors_weights_and_clusters_is_least_squares_on_the_scores():
    data = sample().assign(school=lambda data: data.index % 60)
    result = dml("y ~ ate(d) | x + v + g", data, weights="w", cluster="school", repeats=1)
    data["score"] = result.scores.iloc[:, 0] + result.params.iloc[0]
    model = smf.wls("score ~ g * v", data, weights=data.w)
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": data.school})
    found = result.project("g * v")
    assert found.params.to_dict() == pytest.approx(expected.params.to_dict())
    assert found.bse.to_dict() == pytest.approx(expected.bse.to_dict(), rel=0.01)


def test_a_small_arm_widens_the_windows_alike_at_both_ends():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"v": np.linspace(-1, 1, 60), "d": 1 * (np.arange(60) % 4 == 1)})
    data["y"] = data.d + rng.standard_normal(60)
    forward, mirrored = (
        dml(f"y ~ ate(d, along=v, at=[{0.9 * sign}]) | 1", data.assign(v=sign * data.v))
        for sign in (1, -1)
    )
    assert forward.params.item() == pytest.approx(mirrored.params.item())


@pytest.mark.parametrize("call", ["dose(d)", "apo(arm)"])
def test_means_by_a_treatment_that_the_written_dictionary_lacks_are_refused(call):
    data = pd.DataFrame(np.random.default_rng(0).standard_normal((500, 3)), columns=[*"ydx"])
    with pytest.raises(FormulaError, match="which the dictionary lacks"):
        dml(f"y ~ {call} | x", data.assign(arm=data.d > 0), dictionary="as_written")


def test_a_dose_that_is_written_in_products_alone_has_diagnostics():
    data = pd.DataFrame(np.random.default_rng(0).standard_normal((500, 3)), columns=[*"ydx"])
    balance = dml("y ~ dose(d) | x + d:x", data, dictionary="as_written").diagnostics().balance
    assert abs(balance.loc[("dose(d)", "x"), "after"]) < 0.1
