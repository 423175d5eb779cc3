"""Regression discontinuity, against published figures, statsmodels and known truths."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rieszreg import DataError, FormulaError, OverlapError, RieszError, dml, table


def draw(n=2000, seed=0):
    """The effect is 1. The controls x and z explain most of the outcome, and x bends."""
    rng = np.random.default_rng(seed)
    score, (x, z, noise) = rng.uniform(-1, 1, n), rng.standard_normal((3, n))
    above = (score >= 0).astype(int)
    taken = (rng.random(n) < 0.2 + 0.6 * above).astype(int)
    rest = score - 0.5 * score**2 + 2 * np.abs(x) + z + 0.3 * noise
    columns = {"score": score, "x": x, "z": z, "above": above, "taken": taken}
    others = {"g": rng.choice(["a", "b"], n), "w": rng.uniform(0.5, 2, n)}
    return pd.DataFrame({"y": above + rest, "fuzzy": taken + rest} | columns | others)


@pytest.fixture(scope="module")
def data():
    return draw()


@pytest.fixture(scope="module")
def adjusted(data):
    return dml("y ~ rd(score) | x + z", data, repeats=1)


def least_squares(data, formula, width, weights=1.0, **options):
    near = data.assign(kernel=weights * (1 - data.score.abs() / width)).query("kernel > 0")
    return smf.wls(formula, near, weights=near.kernel).fit(**options)


# Published figures


def test_the_senate(shared_data):
    data = pd.read_csv(shared_data / "senate.csv")
    assert abs(dml("vote ~ rd(margin) | 1", data).params.iloc[0] - 7.414) < 1.459 / 2
    same = dml("vote ~ rd(margin, bandwidth=17.754) | 1", data)
    assert same.params.iloc[0] == pytest.approx(7.414, abs=1e-3)
    assert same.bse.iloc[0] == pytest.approx(1.459, rel=2e-3)
    robust = dml("vote ~ rd(margin, bias='correct') | 1", data)
    assert robust.conf_int().iloc[0].tolist() == pytest.approx([4.094, 10.919], abs=0.3)
    assert float(robust.table_facts["Bandwidth"]) == pytest.approx(17.754, rel=0.05)


def test_retirement(shared_data):
    data = pd.read_csv(shared_data / "retirement.csv.gz")
    low, high = dml("log(cn) ~ rd(elig_year, treatment=retired) | 1", data).conf_int().iloc[0]
    assert low < -0.0906 - 0.0716 < -0.0906 + 0.0716 < high
    result = dml("log(cn) ~ rd(elig_year, treatment=retired, bias='correct') | 1", data)
    assert abs(result.params.iloc[0] + 0.0906) < 0.0716 / 2
    same = dml("log(cn) ~ rd(elig_year, treatment=retired, bandwidth=9.55) | 1", data)
    assert same.params.iloc[0] == pytest.approx(-0.0906, abs=1e-4)
    assert same.first_stage.params.iloc[0] == pytest.approx(0.348, abs=1e-3)


def test_lees_honest_interval(shared_data):
    data = pd.read_csv(shared_data / "lee08.csv")
    result = dml("voteshare ~ rd(margin, bandwidth=8, smoothness=0.1) | 1", data)
    assert result.params.iloc[0] == pytest.approx(5.8739, abs=1e-4)
    assert result.bse.iloc[0] == pytest.approx(1.3489, rel=1e-3)
    assert float(result.table_facts["Largest bias"]) == pytest.approx(0.6706, abs=1e-4)
    assert result.conf_int().iloc[0].tolist() == pytest.approx([2.934, 8.813], rel=0.02)
    band = dml("voteshare ~ rd(margin) | 1", data).band(bandwidth=8, smoothness=0.1)
    for limits in (["lower", "upper"], ["pointwise_lower", "pointwise_upper"]):
        np.testing.assert_allclose(band[limits], result.conf_int())


# Closed forms


def test_a_given_bandwidth_is_weighted_least_squares(data):
    """With one bandwidth, the corrected line is the local quadratic."""
    result = dml("y ~ rd(score, bandwidth=0.4) | 1", data, weights="w")
    line = least_squares(data, "y ~ above * score", 0.4, data.w)
    assert result.params.iloc[0] == pytest.approx(line.params["above"])
    bend = least_squares(data, "y ~ above * (score + I(score**2))", 0.4, data.w, cov_type="HC3")
    corrected = dml("y ~ rd(score, bandwidth=0.4, bias='correct') | 1", data, weights="w")
    assert corrected.params.iloc[0] == pytest.approx(bend.params["above"])
    assert corrected.bse.iloc[0] == pytest.approx(bend.bse["above"], rel=1e-3)
    assert np.average(result.riesz * data.y, weights=data.w) == pytest.approx(line.params["above"])
    assert result.table_facts["Rows below cut-off"] == str(data.score.between(-0.4, 0).sum())


def test_clusters_agree_with_statsmodels(data):
    school = pd.qcut(data.score, 200, labels=False)
    data = data.assign(y=data.y + 3 * np.random.default_rng(1).standard_normal(200)[school])
    result = dml("y ~ rd(score, bandwidth=1, bias='correct') | 1", data, cluster=school)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": school}}
    bend = least_squares(data, "y ~ above * (score + I(score**2))", 1, **options)
    assert 1 < result.bse.iloc[0] / bend.bse["above"] < 1.1
    assert result.bse.iloc[0] > 2 * dml("y ~ rd(score, bandwidth=1) | 1", data).bse.iloc[0]


@pytest.mark.parametrize("more", [", bias='correct'", ", smoothness=2"])
def test_fuzzy_limits_are_where_a_sharp_test_of_the_net_outcome_rejects(data, more):
    result = dml(f"fuzzy ~ rd(score, treatment=taken, bandwidth=0.5{more}) | 1", data)
    for limit in result.conf_int().iloc[0]:
        net = data.assign(net=data.fuzzy - limit * data.taken)
        test = dml(f"net ~ rd(score, bandwidth=0.5{more}) | 1", net)
        assert test.pvalues.iloc[0] == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("more", ["", ", bias='correct'", ", smoothness=2"])
def test_no_first_stage_leaves_the_effect_unbounded(data, more):
    result = dml(f"y ~ rd(score, treatment=w{more}) | 1", data.assign(y=data.y - data.above))
    assert result.conf_int().iloc[0].tolist() == [-np.inf, np.inf]
    assert "first stage is too weak" in str(result.summary())


def test_full_take_up_is_the_sharp_design(data):
    sharp, fuzzy = (dml(f"y ~ rd(score{d}) | 1", data) for d in ("", ", treatment=score >= 0"))
    np.testing.assert_allclose(fuzzy.conf_int(), sharp.conf_int())


def test_the_largest_bias_is_that_of_two_opposed_parabolas(data):
    data = data.assign(y=3 / 2 * data.score * data.score.abs())
    result = dml("y ~ rd(score, smoothness=3, bandwidth=0.5) | 1", data)
    assert float(result.table_facts["Largest bias"]) == pytest.approx(-result.params.iloc[0], 1e-3)
    assert result.pvalues.iloc[0] == pytest.approx(0.5)
    assert result.wald_test().pvalue > 0.5


def test_a_bias_aware_interval_is_a_folded_normal_quantile(data):
    result = dml("y ~ rd(score, smoothness=5) | 1", data)
    ratio = float(result.table_facts["Largest bias"]) / result.bse.iloc[0]
    assert ratio == pytest.approx(0.5, abs=0.1)  # as at the least mean squared error
    half = np.ptp(result.conf_int().to_numpy()) / 2 / result.bse.iloc[0]
    assert half == pytest.approx(stats.foldnorm.ppf(0.95, ratio), rel=0.02)


@pytest.mark.parametrize("more", ["", ", bias='correct'", ", smoothness=4"])
def test_the_estimate_its_interval_and_its_test_agree(more):
    data = draw(20_000).assign(y=lambda f: f.above + 2 * f.score * f.score.abs() + f.z)
    result = dml(f"y ~ rd(score, bandwidth=1{more}) | 1", data, repeats=1)
    low, high = result.conf_int().iloc[0]
    assert low < 1 < high
    assert (low + high) / 2 == pytest.approx(result.params.iloc[0])
    assert result.tvalues.iloc[0] == pytest.approx(result.params.iloc[0] / result.bse.iloc[0])
    moved = data.assign(y=data.y - low * data.above)
    at_limit = dml(f"y ~ rd(score, bandwidth=1{more}) | 1", moved, repeats=1)
    assert at_limit.pvalues.iloc[0] == pytest.approx(0.05, abs=1e-4)


def test_the_default_bound_is_the_sharpest_bend_of_a_quartic_on_each_side(data):
    bends = []
    for _, side in data.groupby("above"):
        quartic = np.polyfit(side.score, side.y, 4, w=np.sqrt(side.w))
        near = side.score[side.score.abs() <= side.score.abs().quantile(0.95)]
        bends.append(np.abs(np.polyval(np.polyder(quartic, 2), near)).max())
    result = dml("y ~ rd(score) | 1", data, weights="w")
    assert float(result.table_facts["Smoothness"]) == pytest.approx(max(bends), rel=0.02)


def test_the_default_covers_on_lees_curve():
    def covers(seed):
        rng = np.random.default_rng(seed)
        margin = 2 * rng.beta(2, 4, 5000) - 1
        lost = np.polyval([7.33, 21.54, 20.21, 7.18, 1.27, 0.48], margin)
        won = np.polyval([3.56, -9.01, 7.99, -3.0, 0.84, 0.52], margin)
        y = np.where(margin < 0, lost, won) + 0.1295 * rng.standard_normal(5000)
        data = pd.DataFrame({"y": y, "margin": margin})
        low, high = dml("y ~ rd(margin) | 1", data, repeats=1).conf_int().iloc[0]
        return low < 0.04 < high

    assert sum(map(covers, range(60))) >= 57


@settings(max_examples=10)
@given(st.floats(-100, 100), st.floats(1e-3, 1e3), st.floats(1e-3, 1e3), st.sampled_from([-1, 1]))
def test_units_and_direction_do_not_matter(origin, stretch, scale, sign):
    data = draw(300)
    base = dml("y ~ rd(score) | 1", data, repeats=1)
    moved = data.assign(y=scale * data.y + 7, score=origin + sign * stretch * data.score)
    result = dml("y ~ rd(score, cutoff=origin) | 1", moved, repeats=1)
    expected = np.sort(sign * scale * base.conf_int().to_numpy())
    np.testing.assert_allclose(result.conf_int(), expected, rtol=1e-5)


# Controls


def test_controls_that_bend_cut_the_noise(data, adjusted):
    assert adjusted.bse.iloc[0] < 0.3 * dml("y ~ rd(score) | 1", data).bse.iloc[0]
    assert abs(adjusted.params.iloc[0] - 1) < 2.5 * adjusted.bse.iloc[0]


@pytest.mark.parametrize(
    "more", ["score + I(score**2) + x:score", "above", "C(above) + age + exp(age)", "label"]
)
def test_controls_that_restate_the_score_change_nothing(data, adjusted, more):
    data = data.assign(age=5 + data.score, label=np.where(data.above, "yes", "no"))
    result = dml(f"y ~ rd(score) | x + z + {more}", data, repeats=1)
    np.testing.assert_allclose(result.conf_int(), adjusted.conf_int())


def test_a_control_that_jumps_is_left_out_and_named(data, adjusted):
    result = dml("y ~ rd(score) | .", data[["y", "score", "x", "z", "taken"]], repeats=1)
    np.testing.assert_allclose(result.conf_int(), adjusted.conf_int())
    assert "left out: 'taken'" in " ".join(str(result.summary()).split())


def test_the_adjustment_follows_the_controls_near_the_cut_off():
    """Far from the cut-off, z acts the other way. The rows are enough to be sampled."""
    data = draw(30_000)
    noise = 0.1 * np.random.default_rng(1).standard_normal(len(data))
    data["y"] = data.above + data.z * np.where(data.score.abs() < 0.45, 1, -1) + noise
    result, plain = (dml(f"y ~ rd(score, bandwidth=0.2) | {z}", data) for z in ("z", "1"))
    assert result.bse.iloc[0] < 0.2 * plain.bse.iloc[0]
    assert abs(result.params.iloc[0] - 1) < 3 * result.bse.iloc[0]


def test_a_tree_serves_as_the_regression(data):
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(min_samples_leaf=10)
    result = dml("y ~ rd(score) | x + z + above", data, regression=tree, repeats=1)
    assert abs(result.params.iloc[0] - 1) < 2.5 * result.bse.iloc[0] < 0.4


# Fixed effects


@pytest.fixture(scope="module")
def panel(data):
    rng = np.random.default_rng(2)
    school, year = rng.integers(0, [[40], [3]], (2, len(data)))
    y = data.y + 5 * rng.standard_normal(40)[school] + year
    return data.assign(y=y, school=school, year=year)


def test_fixed_effects_are_dummies_in_the_local_fits(panel):
    result = dml("y ~ rd(score, bandwidth=0.5) | 1 | school + year", panel, weights="w", repeats=1)
    dummies = "C(school) + C(year)"
    line = least_squares(panel, f"y ~ above * score + {dummies}", 0.5, panel.w)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": panel.school[panel.score.abs() < 0.5]}}
    formula = f"y ~ above * (score + I(score**2)) + {dummies}"
    bend = least_squares(panel, formula, 0.5, panel.w, **options)
    assert result.params.iloc[0] == pytest.approx(line.params["above"])
    formula = "y ~ rd(score, bandwidth=0.5, bias='correct') | 1 | school + year"
    corrected = dml(formula, panel, weights="w", repeats=1)
    assert corrected.params.iloc[0] == pytest.approx(bend.params["above"])
    assert corrected.bse.iloc[0] == pytest.approx(bend.bse["above"], rel=0.06)


def test_fixed_effects_and_controls_both_cut_the_noise(panel, adjusted):
    result = dml("y ~ rd(score) | x + z | school + year", panel, repeats=1)
    assert result.bse.iloc[0] < 1.5 * adjusted.bse.iloc[0]
    assert abs(result.params.iloc[0] - 1) < 2.5 * result.bse.iloc[0]
    assert np.mean(result.riesz * panel.y) == pytest.approx(1, abs=1)


def test_a_factor_that_sets_the_score_can_be_a_control_but_no_fixed_effect(panel):
    panel = panel.assign(district=np.arange(len(panel)) // 10)
    panel["score"] = panel.groupby("district")["score"].transform("first")
    with pytest.raises(OverlapError, match="fixed effects determine score"):
        dml("x ~ rd(score) | 1 | district", panel, repeats=1)
    with pytest.raises(DataError, match="'year' does not change"):
        dml("x ~ rd(score, treatment=year) | 1 | year", panel, repeats=1)
    result = dml("x ~ rd(score) | C(district)", panel, cluster="district", repeats=1)
    assert result.pvalues.iloc[0] > 0.05


# Running variables and options


def test_few_values_are_exact_for_a_quadratic():
    data = pd.DataFrame({"score": np.repeat([-3, -2, -1, 0, 1, 2], 20)})
    data["y"] = 2 * (data.score >= 0) + data.score * data.score.abs() + np.tile([-0.1, 0.1], 60)
    assert dml("y ~ rd(score, bias='correct') | 1", data).params.iloc[0] == pytest.approx(2)
    assert dml("y ~ rd(score) | 1", data).table_facts["Smoothness"] == "2"
    two = data.query("-2 <= score <= 1")
    with pytest.raises(DataError, match=r"2 distinct values below .* smoothness="):
        dml("y ~ rd(score) | 1", two)
    low, high = dml("y ~ rd(score, smoothness=2) | 1", two).conf_int().iloc[0]
    assert low < 2 < high


def test_no_events_near_the_cut_off_do_not_narrow_the_window(data):
    result = dml("I(score + z / 100 > 0.9) ~ rd(score) | 1", data)
    low, high = result.conf_int().iloc[0]
    assert low < 0 < high
    assert float(result.table_facts["Bandwidth"]) > 0.2


def test_dates_and_single_precision_split_where_they_read(data):
    days = np.floor(100 * data.score)
    expected = dml("y ~ rd(days) | 1", data.assign(days=days))
    dated = data.assign(day=pd.Timestamp("2020-03-01") + pd.to_timedelta(days, "D"))
    result = dml("y ~ rd(day, cutoff='2020-03-01') | 1", dated)
    np.testing.assert_allclose(result.conf_int(), expected.conf_int())
    assert result.table_facts["Bandwidth"].endswith("days")
    with pytest.raises(FormulaError, match="must be a date"):
        dml("y ~ rd(day) | 1", dated)
    single = data.assign(share=(0.7 + days / 100).astype(np.float32))
    result = dml("y ~ rd(share, cutoff=0.7) | 1", single)
    np.testing.assert_allclose(result.conf_int(), expected.conf_int(), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float[pyarrow]"])
@pytest.mark.parametrize(
    "call",
    [
        "rd(grade - 2.3)",
        "rd(grade, cutoff=2.3)",
        "rd(10 * grade, cutoff=23)",
        "rd(grade - stored)",
        "ate(I(grade >= 2.3))",
        "ate(I(grade > 1.1))",
        "ate(I(grade == 2.3))",
        "ate(I(grade in [2.3, 2.4]))",
        "ate(above, by=cut(grade, [-1, 1.1, 5]))",
    ],
)
def test_single_precision_reads_as_it_was_written(data, call, dtype):
    data = data.assign(grade=(2 + 2 * np.tanh(data.z)).round(1))
    expected = dml(f"y ~ {call} | 1", data, repeats=1, context={"stored": 2.3})
    single = data.astype({"grade": dtype})
    result = dml(f"y ~ {call} | 1", single, repeats=1, context={"stored": np.float32(2.3)})
    np.testing.assert_allclose(result.conf_int(), expected.conf_int())


def test_groups_and_tilts_are_fits_to_their_own_rows(data):
    grouped = dml("y ~ rd(score, by=g) | 1", data)
    alone = dml("y ~ rd(score) | 1", data.query("g == 'b'"))
    tilted = dml("y ~ rd(score, tilt=g == 'b') | 1", data)
    for result in (grouped, tilted):
        np.testing.assert_allclose(result.conf_int().iloc[-1], alone.conf_int().iloc[0], rtol=1e-2)
    assert grouped.table_facts["Bandwidth"].endswith("; " + alone.table_facts["Bandwidth"])


def test_dask_pickles_and_tables(data, adjusted):
    import dask.dataframe as dd

    lazy = dml("y ~ rd(score) | x + z", dd.from_pandas(data, 3), repeats=1)
    copy = pickle.loads(pickle.dumps(adjusted))
    np.testing.assert_allclose(lazy.band(bandwidth=0.3).lower, copy.band(bandwidth=0.3).lower)
    np.testing.assert_allclose(lazy.diagnostics().balance, copy.diagnostics().balance)
    assert "Rows above cut-off" in table([adjusted, lazy]).as_latex()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("rd(score, cutoff=5)", DataError, "cut-off 5 .* every row on one side: .* score from"),
        ("rd(score, cutoff=0.997)", DataError, r"\d rows? at or above the cut-off 0.997"),
        ("rd(score, bandwidth=0.001)", DataError, "within 0.001 of it.* larger bandwidth="),
        ("rd(score, by=I(score + z) > 3.5)", FormulaError, "cannot hold 'score' fixed"),
        ("rd(score, cutoff=z)", FormulaError, r"rd\(score - z\)"),
        ("rd(score, cutoff='high')", FormulaError, "must be a number"),
        ("rd(score, smoothness=-1)", RieszError, "zero or more"),
        ("rd(score, bias='robust')", FormulaError, "bias='robust' is unknown"),
        ("rd(score, bias='correct', smoothness=1)", FormulaError, "one of the two"),
        ("rd(score, along=z)", FormulaError, "has no curve"),
        ("rd(g)", DataError, "running variable 'g' must be numeric"),
        ("rd(above, cutoff=1)", DataError, "1 distinct value below"),
        ("rd(score, treatment=score > 0.9, bandwidth=0.5)", DataError, "does not change at"),
    ],
)
def test_errors_name_the_cause(data, call, error, message):
    with pytest.raises(error, match=message):
        dml(f"y ~ {call} | 1", data)


def test_a_group_with_few_rows_on_a_side_is_named(data):
    result = dml("y ~ rd(score, by=z > 2.7) | 1", data)
    assert len(result.params) == 1
    assert "score in (z > 2.7)=True has" in " ".join(str(result).split())


def test_what_has_no_meaning_says_why(data, adjusted):
    for method in (adjusted.sensitivity, adjusted.estimators, lambda: adjusted.project("x")):
        with pytest.raises(RieszError, match=r"cut-off|each row"):
            method()
    with pytest.raises(RieszError, match="trim= has no meaning"):
        dml("y ~ rd(score) | x", data, trim=0.1)
    with pytest.raises(DataError, match="2 clusters below"):
        dml("y ~ rd(score) | 1", data, cluster=np.digitize(data.score, [-0.5, 0, 0.2, 0.4, 0.6]))


def test_a_threshold_rule_points_to_rd(data):
    with pytest.raises(OverlapError, match=r"threshold rule.* rd\(score, cutoff="):
        dml("y ~ ate(above) | score + x", data)
    with pytest.raises(FormulaError, match=r"rd\(score, cutoff="):
        dml("y ~ ate(score >= 0) | score + x", data)
    for copy in (data.above, data.above * data.w):  # a side with one value has no line
        with pytest.raises(OverlapError) as copied:
            dml("y ~ ate(above) | copy + x", data.assign(copy=copy))
        assert "rd(" not in str(copied.value)


# Figures and diagnostics


def test_the_plot_shows_bins_and_lines_whose_gap_is_the_estimate(adjusted):
    ax = adjusted.plot()
    left, right = (line for line in ax.lines if line.get_gid() == "fit")
    assert right.get_ydata()[0] - left.get_ydata()[0] == pytest.approx(adjusted.params.iloc[0])
    (means,) = (line for line in ax.lines if line.get_gid() == "means")
    assert np.sum(means.get_xdata() < 0) == np.sum(means.get_xdata() > 0) == 20
    assert ax.get_ylabel() == "y, net of the controls"


@pytest.mark.parametrize("step", [0, 0.007, 0.1])
def test_the_density_test_sees_sorting_but_not_rounding(step):
    data = draw(10_000)
    if step:
        data["score"] = np.floor(data.score / step) * step
    honest = dml("y ~ rd(score) | 1", data, repeats=1).diagnostics().density.iloc[0]
    assert honest["pvalue"] > 0.05
    assert honest[["below", "above"]].tolist() == pytest.approx([0.5, 0.5], abs=0.08)
    sorting = dml("y ~ rd(score) | 1", data.query("score >= 0 or z > 0"), repeats=1)
    assert sorting.diagnostics().density["pvalue"].iloc[0] < 0.01


def test_the_density_test_sees_a_heap_at_the_cut_off(data):
    heaped = data.assign(score=data.score.where(data.z < 1.3, 0))
    assert dml("y ~ rd(score) | 1", heaped).diagnostics().density["pvalue"].iloc[0] < 0.001


def test_diagnostics_test_each_control_and_vary_the_bandwidth(data):
    data = data.assign(z=data.z + 0.7 * data.above)
    call = "rd(score, treatment=taken, bandwidth=0.4)"
    result = dml(f"fuzzy ~ {call} | x + z + g", data, repeats=1)
    checks = result.diagnostics()
    assert checks.balance.index[0] == "z"
    alone = dml("z ~ rd(score, bandwidth=0.4, bias='correct') | 1", data)
    assert checks.balance["pvalue"].iloc[0] == pytest.approx(alone.pvalues.iloc[0])
    wide = result.band(bandwidth=0.8)[["estimate", "lower", "upper"]]
    np.testing.assert_allclose(checks.bandwidths.loc["0.8", wide.columns], wide.iloc[0])
    assert len(checks.plot().axes) == 4
    assert "Jumps in the controls" in checks.summary().as_html()
    np.testing.assert_allclose(
        checks.balance.statistic * checks.balance.se, checks.balance.estimate
    )


def test_a_summary_without_controls_calls_the_dictionary_a_constant(data):
    assert "Dictionary" not in " ".join(str(dml("y ~ rd(score) | 1", data)).split())
