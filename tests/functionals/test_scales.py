"""Effects as ratios, odds ratios and percentages."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import chi2
from statsmodels.stats.contingency_tables import Table2x2

from rieszreg import DataError, FormulaError, RieszError, coefplot, dml, table

RATIO = "scale='ratio'"


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 3000
    x, g, d, z = rng.standard_normal(n), rng.integers(0, 3, n), *rng.integers(0, 2, (2, n))
    taken = np.where(rng.random(n) < 0.6, z, d)
    columns = {"x": x, "g": g, "d": d, "z": z, "taken": taken, "v": rng.random(n)}
    columns["y"] = 1 * (rng.random(n) < expit(x - 0.7 + 0.5 * d))
    columns["visits"] = rng.poisson(np.exp(0.5 + 0.3 * x + 0.4 * taken))
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def groups(data):
    return dml(f"y ~ ate(d, {RATIO}, by=g) | x + C(g)", data)


def counted(events, sizes):
    """Make a trial from the untreated arm's counts and the treated one's."""
    y = np.concatenate([np.arange(n) < k for k, n in zip(events, sizes, strict=True)])
    return pd.DataFrame({"y": 1 * y, "d": np.repeat([0, 1], sizes)})


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.tuples(st.integers(100, 500), st.integers(100, 500)))
def test_a_trial_gives_the_two_by_two_table(events):
    frame = counted(events, [900, 700])
    known = Table2x2([[events[1], 700 - events[1]], [events[0], 900 - events[0]]])
    fit = dml(f"y ~ ate(d, {RATIO}) + ate(d, scale='odds') + att(d, scale='percent') | 1", frame)
    ratio = [known.riskratio, *known.riskratio_confint()]
    expected = [ratio, [known.oddsratio, *known.oddsratio_confint()], ratio]
    found = np.column_stack([fit.params, fit.conf_int()])
    found[2] = 1 + found[2] / 100
    np.testing.assert_allclose(found, expected, rtol=0.005)
    z = known.log_riskratio / known.log_riskratio_se
    np.testing.assert_allclose(fit.tvalues.iloc[[0, 2]], z, rtol=0.02, atol=0.01)


def test_transform_of_the_means_agrees(data):
    fit = dml(f"y ~ ate(d, {RATIO}) | x", data)
    means = dml("y ~ apo(d) | x", data)
    ratio = means.transform(lambda p: p.iloc[1] / p.iloc[0], log=True)
    np.testing.assert_allclose(ratio.conf_int(), fit.conf_int(), rtol=0.002)
    assert ratio.tvalues.iloc[0] == pytest.approx(fit.tvalues.iloc[0], rel=0.01)
    plain = means.transform(lambda p: p.iloc[1] / p.iloc[0], null=1)
    assert plain.tvalues.iloc[0] == pytest.approx(((plain.params - 1) / plain.bse).iloc[0])
    share = fit.transform(lambda p: p / (1 + p))
    assert share.tvalues.iloc[0] == pytest.approx(((share.params - 0.5) / share.bse).iloc[0])
    with pytest.raises(RieszError, match="not positive"):
        means.transform(lambda p: p.iloc[0] - p.iloc[1], log=True)
    with pytest.raises(RieszError, match="null=0 must be a positive"):
        means.transform(lambda p: p.iloc[0], null=0, log=True)


@pytest.mark.parametrize("events", [[90, 40], [30, 2], [30, 0]])
def test_a_function_of_a_ratio_keeps_its_test_and_interval(events):
    fit = dml(f"y ~ ate(d, {RATIO}) | 1", counted(events, [1000, 1000]))
    functions = [lambda p: 100 * (1 - p)] + [lambda p: 1 / p, np.sqrt] * (events[1] > 0)
    for function in functions:
        found = fit.transform(function)
        assert found.pvalues.iloc[0] == pytest.approx(fit.pvalues.iloc[0], rel=1e-4)
        ends = np.sort(function(fit.conf_int().iloc[0]))
        np.testing.assert_allclose(found.conf_int().iloc[0], ends, rtol=1e-5)
    again = fit.transform(functions[0]).transform(lambda p: 1 - p / 100)
    assert again.tvalues.iloc[0] == pytest.approx(fit.tvalues.iloc[0])
    assert str(again.summary()).count("delta method") == 1


def test_scales_do_not_share_a_line_of_a_table(data):
    fits = [dml(f"y ~ ate(d{scale}) | 1", data) for scale in ("", f", {RATIO}", ", scale='odds'")]
    shown = str(table([*fits, smf.ols("y ~ d", data).fit()]))
    assert "ATE of d (ratio)" in shown
    assert "ATE of d (odds ratio)" in shown


def test_missing_outcomes_count_in_the_observed_mean(data):
    chance = 0.3 + 0.6 * (data.g == 2)
    frame = data.assign(y=(data.y + data.g).where(data.v < chance))
    for call, rows in [("transport(d=1", data.d >= 0), ("atu(d", data.d == 0)]:
        fit = dml(f"y ~ {call}, scale='percent') + {call}) | C(g)", frame, missing="weight")
        mean = frame.groupby(["g", "d"]).y.transform("mean")[rows].mean()
        assert fit.params.iloc[0] == pytest.approx(100 * fit.params.iloc[1] / mean, rel=0.005)


def test_every_test_is_on_the_log_scale(groups):
    logs, names = np.log(groups.params.to_numpy()), groups.params.index
    covariance = (groups.cov_params() / np.outer(groups.params, groups.params)).to_numpy()
    assert 3 * groups.wald_test().statistic == pytest.approx(
        logs @ np.linalg.solve(covariance, logs)
    )
    gaps = np.diff(np.eye(3), axis=0)
    wald = gaps @ logs @ np.linalg.solve(gaps @ covariance @ gaps.T, gaps @ logs)
    assert groups.test_equal().pvalue == pytest.approx(chi2.sf(wald, 2), abs=0.005)
    z = gaps[0] @ logs / np.sqrt(gaps[0] @ covariance @ gaps[0])
    assert groups.t_test(f"{names[1]} = {names[0]}").statistic == pytest.approx(z, rel=1e-4)
    at_the_limit = groups.t_test({names[0]: groups.conf_int().iloc[0, 0]})
    assert at_the_limit.pvalue == pytest.approx(0.05)
    np.testing.assert_allclose(at_the_limit.conf_int(), groups.conf_int().iloc[:1])
    np.testing.assert_allclose(np.log(groups.conf_int(joint=True)).mean(axis=1), logs)


def test_reports_name_the_scale_and_mark_no_effect(groups):
    assert "ATE of d (ratio)" in str(table([groups]))
    assert "against 1" in " ".join(str(groups.summary()).split())
    for ax in (groups.plot(), coefplot([groups])):
        assert [line.get_xdata()[0] for line in ax.lines if line.get_gid() == "zero"] == [1]
    assert pickle.loads(pickle.dumps(groups)).tidy().equals(groups.tidy())


def test_a_flat_ratio_over_a_bending_mean(data):
    rate = np.exp(np.sin(5 * data.v) + 1) * (1 + 0.2 * data.d)
    frame = data.assign(y=rate * np.random.default_rng(1).uniform(0.95, 1.05, len(data)))
    fit = dml(f"y ~ ate(d, {RATIO}, along=v) | v", frame)
    np.testing.assert_allclose(fit.band()[["estimate", "lower", "upper"]], 1.2, rtol=0.03)
    assert fit.test_zero().pvalue < 0.001 < fit.test_constant().pvalue
    ax = dml(f"y ~ ate(d, {RATIO}, along=v) | v", data).plot()
    assert [line.get_ydata()[0] for line in ax.lines if line.get_gid() == "zero"] == [1]


def test_compliers_ratio_is_that_of_two_reduced_forms(data):
    fit = dml(f"visits + y ~ late(taken, z, {RATIO}) | 1", data)
    for outcome, estimate in zip(["visits", "y"], fit.params, strict=True):
        parts = [data[outcome] * (data.taken - k) for k in (0, 1)]
        treated, untreated = (part.groupby(data.z).mean().diff().iloc[1] for part in parts)
        assert estimate == pytest.approx(treated / untreated, rel=0.002)
    np.testing.assert_allclose(fit.estimators().least_squares, fit.params, rtol=0.002)
    with pytest.raises(DataError, match="must be 0 or 1"):
        dml(f"y ~ late(visits, z, {RATIO}) | 1", data)


def test_transport_divides_by_the_observed_mean(data):
    fit = dml("visits ~ transport(x=x + 0.2, scale='percent') + transport(x=x + 0.2) | x", data)
    assert fit.params.iloc[0] == pytest.approx(100 * fit.params.iloc[1] / data.visits.mean())


def test_columns_may_be_named_scale_and_ratio(data):
    frame = data.rename(columns={"d": "scale", "x": "ratio"})
    for ours, theirs in [
        ("transport(scale=1)", "transport(d=1)"),
        (f"ate(scale, {RATIO})", f"ate(d, {RATIO})"),
    ]:
        found = dml(f"y ~ {ours} | ratio", frame).params.iloc[0]
        assert found == pytest.approx(dml(f"y ~ {theirs} | x", data).params.iloc[0])


def test_fixed_effects_give_the_ratio_of_stratified_means(data):
    frame = data.assign(site=np.arange(len(data)) % 40)
    means = frame.groupby(["site", "d"]).y.mean().unstack().mean()
    fit = dml(f"y ~ ate(d, {RATIO}) | 1 | site", frame)
    assert fit.params.iloc[0] == pytest.approx(means[1] / means[0], rel=0.002)
    untreated = dml(f"y ~ atu(d, {RATIO}) | x | site", frame)
    mirrored = dml(f"y ~ att(d, ref=1, {RATIO}) | x | site", frame)
    np.testing.assert_allclose(untreated.conf_int(), 1 / mirrored.conf_int()[[1, 0]], rtol=0.002)


def test_did_divides_by_the_counterfactual():
    rng, unit, t = np.random.default_rng(2), np.repeat(np.arange(600), 3), np.tile([0, 1, 2], 600)
    frame = pd.DataFrame({"unit": unit, "t": t, "ever": unit % 2, "d": unit % 2 * (t == 2)})
    frame["y"] = rng.poisson(rng.gamma(3, 1, 600)[unit] + t + 2 * frame.d)
    fit = dml(f"y ~ did(d, time=t, unit=unit, {RATIO}) | 1", frame)
    cells = smf.ols("y ~ 0 + C(ever):C(t)", frame[t > 0])
    cells = cells.fit(cov_type="cluster", cov_kwds={"groups": unit[t > 0]})
    above, below = np.array([0, 0, 0, 1]), np.array([-1, 1, 1, 0])
    ratio = above @ cells.params / (below @ cells.params)
    slopes = (above - ratio * below) / (below @ cells.params)
    assert fit.params.iloc[0] == pytest.approx(ratio) == fit.by_cohort.params.iloc[0]
    assert fit.bse.iloc[0] == pytest.approx(np.sqrt(slopes @ cells.cov_params() @ slopes), rel=0.01)
    plain = dml("y ~ did(d, time=t, unit=unit) | 1", frame)
    assert fit.test_pretrends().pvalue == pytest.approx(plain.test_pretrends().pvalue)


def test_did_allows_a_treated_mean_near_zero():
    unit, t = np.repeat(np.arange(400), 2), np.tile([0, 1], 400)
    frame = pd.DataFrame({"unit": unit, "t": t, "d": unit % 2 * t})
    frame["y"] = np.where(frame.d, unit < 6, np.random.default_rng(0).poisson(1, 800))
    fit = dml(f"y ~ did(d, time=t, unit=unit, {RATIO}) | 1", frame)
    lower, upper = fit.conf_int().iloc[0]
    assert 0 < lower < 3 / 200 < upper < 0.1


def test_an_arm_without_events():
    frame = counted([30, 0], [1000, 1000])
    fit = dml(f"y ~ ate(d, {RATIO}) | 1", frame)
    lower, upper = fit.conf_int().iloc[0]
    exact = 0.025 ** (-1 / 30) - 1  # from the binomial split of the 30 events
    assert lower == fit.params.iloc[0] == pytest.approx(0, abs=0.002)
    assert exact < upper < 3 * exact
    with pytest.raises(DataError, match="too near zero to divide by"):
        dml(f"y ~ ate(d, ref=1, {RATIO}) | 1", frame)


@pytest.mark.parametrize("controls", ["1", "x"])
def test_a_small_reference_arm_of_zeros(data, controls):
    frame = data.assign(d=data.v > 0.1, y=np.exp(data.x) * (data.v > 0.1))
    with pytest.raises(DataError, match=r"not positive|too near zero"):
        dml(f"y ~ ate(d, {RATIO}) | {controls}", frame)


def test_a_group_without_a_ratio_is_left_out(data):
    frame = data.assign(y=data.y * ((data.g > 0) | (data.d == 1)))
    fit = dml(f"y ~ ate(d, {RATIO}, by=g) | C(g)", frame)
    assert [name[-4:-1] for name in fit.params.index] == ["g=1", "g=2"]
    assert "next to no events" in " ".join(str(fit.summary()).split())


@pytest.mark.parametrize(
    ("call", "effects", "regression", "rows"),
    [
        ("ate(d", "", "d + x", "x == x"),
        ("att(d", "| g", "d + x + C(g)", "d == 1"),
        ("atu(d", "| g", "d + x + C(g)", "d == 0"),
        ("ate(d, by=g", "", "d * C(g) + x", "g == 0"),
    ],
)
def test_least_squares_gives_the_ratio_of_its_predictions(data, call, effects, regression, rows):
    found = dml(f"visits ~ {call}, {RATIO}) | x {effects}", data).estimators().iloc[0]
    ols, rows = smf.ols(f"visits ~ {regression}", data).fit(), data.query(rows)
    above, below = (ols.predict(rows.assign(d=level)).mean() for level in (1, 0))
    assert found.least_squares == pytest.approx(above / below)
    np.testing.assert_allclose(found[["plug_in", "weighting"]], found.doubly_robust, atol=0.1)


def test_a_summary_says_where_least_squares_differs(data):
    frame = data.assign(d=1 * (data.v < expit(data.x**2 - 1)), y=data.visits + data.x**2)
    summary = " ".join(str(dml(f"y ~ ate(d, {RATIO}) | x", frame).summary()).split())
    assert f"for the difference behind ate(d, {RATIO}), which differs" in summary
    assert "the bend in x" in summary


def test_refusals(data, groups):
    with pytest.raises(DataError, match="not positive"):
        dml(f"I(x - 1) ~ ate(d, {RATIO}) | 1", data)
    with pytest.raises(DataError, match="outcome from 0 to 1"):
        dml("visits ~ ate(d, scale='odds') | 1", data)
    with pytest.raises(FormulaError, match="'ratio', 'odds', 'percent'"):
        dml("y ~ ate(d, scale='log') | 1", data)
    for method in (
        groups.predict,
        groups.sensitivity,
        lambda: groups.project("x"),
    ):
        with pytest.raises(RieszError, match="without scale="):
            method()


def test_right_heart_catheterization(shared_data):
    frame = pd.read_csv(shared_data / "rhc.csv.gz").drop(columns="t3d30").fillna({"cat2": "none"})
    fit = dml(f"dth30 ~ ate(rhc, {RATIO}) | .", frame)
    assert abs(fit.params.iloc[0] - 1.189) < fit.bse.iloc[0]
