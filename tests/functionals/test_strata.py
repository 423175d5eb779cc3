"""Effects that vary with absorbed levels, against stratified means and imputation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from statsmodels.formula.api import ols

from rieszreg import Lasso, OverlapError, dml, table


def blocks(count=60, size=25, treated=(4, 12), seed=0, spread=2.0):
    rng, n = np.random.default_rng(seed), count * size
    block, seat = np.divmod(np.arange(n), size)
    d = 1 * (seat < np.take(treated, block % 2))
    effect, x = 1 + spread * (block % 2 - 0.5), rng.standard_normal(n)
    y = effect * d + rng.standard_normal(count)[block] + rng.standard_normal(n)
    return pd.DataFrame({"y": y, "d": d, "block": block, "x": x, "w": rng.uniform(1, 3, n)})


def stratified(data, among=None, weights=None):
    w = pd.Series(1.0, data.index) if weights is None else data[weights]
    cells = [data.d, data.block]
    means = (w * data.y).groupby(cells).sum() / w.groupby(cells).sum()
    effects = data.block.map(means[1] - means[0])
    counted = effects.notna() & (True if among is None else data.d == among)
    return np.average(effects[counted], weights=w[counted])


def laws(ends=99, seed=0):
    rng, (state, year) = np.random.default_rng(seed), np.divmod(np.arange(480), 12)
    age = year - np.where(np.arange(40) < 28, rng.integers(2, 11, 40), 99)[state]
    d = 1 * ((age >= 0) & (age < ends))
    x = rng.standard_normal(480) + 0.1 * year * (state < 28)
    y = 0.5 * (age + 1) * d + x + rng.standard_normal(40)[state] + np.sin(year)
    columns = {"d": d, "x": x, "state": state, "year": year, "late": age >= 2}
    return pd.DataFrame({"y": y + rng.standard_normal(480) / 2, **columns})


def imputed(data):
    return data.y - ols("y ~ x + C(state) + C(year)", data[data.d == 0]).fit().predict(data)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sampled_from([("ate", None), ("att", 1), ("atu", 0)]),
    st.sampled_from([(60, 5, (1, 3)), (60, 25, (4, 12)), (30, 40, (6, 20)), (8, 60, (10, 30))]),
    st.sampled_from(["C(block)", "1 | block"]),
    st.sampled_from([None, "w"]),
)
def test_a_blocked_experiment_gives_the_stratified_estimate(call, shape, controls, weights):
    data = blocks(*shape)
    result = dml(f"y ~ {call[0]}(d) | {controls}", data, weights=weights, cluster=False)
    assert result.params.item() == pytest.approx(stratified(data, call[1], weights), abs=1e-6)


def test_any_functional_that_sets_an_arm_is_stratified():
    data = blocks()
    means = data.groupby(["d", "block"]).y.mean()
    assert_allclose(dml("y ~ apo(d) | C(block)", data).params, [means[0].mean(), means[1].mean()])
    moved = dml("y ~ transport(d=1) | 1 | block", data).params.item()
    assert moved == pytest.approx(means[1].mean() - data.y.mean())


def test_plr_keeps_the_textbook_coefficient():
    data = blocks()
    expected = ols("y ~ d + C(block)", data).fit().params["d"]
    both = dml("y ~ plr(d) + ate(d) | 1 | block", data)
    assert_allclose(both.params, [expected, stratified(data)])
    assert_allclose(both.estimators()["least_squares"], expected)


@pytest.mark.parametrize("call", ["ate", "att"])
def test_the_label_says_whom_the_estimate_is_for(call):
    data = blocks()
    data["d"] = data.d.mask(data.block < 5, 1).mask(data.block > 56, 0)
    result = dml(f"y ~ {call}(d) | 1 | block", data)
    assert list(result.params.index) == [f"{call}(d)[where block has both arms]"]
    assert result.params.item() == pytest.approx(stratified(data, {"att": 1}.get(call)))
    assert "where block has both arms" in " ".join(table(result).as_text().split())


def test_an_effect_that_no_level_identifies_is_refused():
    data = laws().assign(d=lambda f: 1 * ((f.state < 20) & (f.year > 5)))
    with pytest.raises(OverlapError, match=r"atu\(d\) is not identified.*att\(d\)"):
        dml("y ~ atu(d) | 1 | state + year", data)


@pytest.mark.parametrize("ends", [99, 4])
def test_the_effect_on_the_treated_imputes_from_untreated_rows(ends):
    data = laws(ends)
    result = dml("y ~ att(d) | x | state + year", data, dictionary="linear")
    assert result.params.item() == pytest.approx(imputed(data)[data.d == 1].mean(), abs=1e-6)
    default = dml("y ~ att(d) | x | state + year", data)
    assert default.params.item() == pytest.approx(result.params.item(), abs=0.1 * result.bse.item())


def test_each_units_trend_comes_from_its_untreated_rows():
    data = laws().assign(y=lambda f: f.y + f.year * np.cos(f.state))
    fit = ols("y ~ x + C(state) * year + C(year)", data[data.d == 0]).fit()
    result = dml("y ~ att(d) | x + C(state):year | state + year", data, dictionary="linear")
    expected = (data.y - fit.predict(data))[data.d == 1].mean()
    assert result.params.item() == pytest.approx(expected, abs=1e-4)


def test_groups_of_the_treated_share_the_imputation():
    data = laws()
    result = dml("y ~ att(d, by=state < 14) | x | state + year", data, dictionary="linear")
    expected = imputed(data)[data.d == 1].groupby(data.state < 14).mean()
    assert_allclose(result.params, expected, atol=1e-6)


def test_an_event_study_by_imputation():
    data = laws(4)
    data["event"] = data.groupby("state").d.cumsum() * data.d
    result = dml("y ~ att(d, by=event) | x | state + year", data, dictionary="linear")
    assert_allclose(result.params, imputed(data)[data.d == 1].groupby(data.event).mean(), atol=1e-6)


def test_a_treatment_that_stays_on_has_no_effect_before_adoption():
    data = laws()
    average, treated = (dml(f"y ~ {call}(d) | x | state + year", data) for call in ("ate", "att"))
    assert list(average.params.index) == ["ate(d)[treated rows with untreated counterparts]"]
    assert average.params.item() == pytest.approx(treated.params.item())
    with pytest.raises(OverlapError, match="stays on once adopted"):
        dml("y ~ atu(d) | x | state + year", data)


def test_a_period_with_one_untreated_unit_is_left_out():
    data = laws().query("state < 29")
    result = dml("y ~ att(d) | x | state + year", data, dictionary="linear")
    compared = (data.d == 1) & ((1 - data.d).groupby(data.year).transform("sum") > 1)
    assert "both arms" in result.params.index[0]
    assert result.params.item() == pytest.approx(imputed(data)[compared].mean(), abs=1e-6)


@pytest.mark.parametrize("call", ["ate", "plr"])
def test_pairs_of_clusters_have_the_paired_error(call):
    data = blocks(30, 40, (20, 20), spread=0).assign(school=lambda f: 2 * f.block + f.d)
    data["y"] += np.random.default_rng(1).standard_normal(60)[data.school]
    means = data.groupby(["d", "block"]).y.mean()
    result = dml(f"y ~ {call}(d) | 1 | block", data, cluster="school")
    assert result.bse.item() == pytest.approx((means[1] - means[0]).sem(), rel=0.03)


def test_matched_pairs_have_the_paired_error_and_adjust_for_a_control():
    data = blocks(150, 2, (1, 1))
    gaps = data.y[data.d == 1].to_numpy() - data.y[data.d == 0].to_numpy()
    for cluster in (False, "block"):
        result = dml("y ~ ate(d) | 1 | block", data, cluster=cluster)
        assert_allclose([result.params, result.bse], [[gaps.mean()], [pd.Series(gaps).sem()]], 0.01)
    data = data.assign(x=data.x + data.d, y=data.y + 2 * (data.x + data.d))
    result = dml("y ~ ate(d) | x | block", data)
    assert abs(result.params.item() - 1) < 3 * result.bse.item() < 0.6


@pytest.mark.parametrize(("size", "treated"), [(5, 1), (10, 2), (25, 4)])
@pytest.mark.parametrize("call", ["ate", "att"])
def test_unclustered_errors_count_the_noise_of_small_arms(call, size, treated):
    data = blocks(600, size, (treated, treated), spread=0)
    expected = np.sqrt((1 / treated + 1 / (size - treated)) / 600)
    result = dml(f"y ~ {call}(d) | 1 | block", data, cluster=False)
    assert result.bse.item() == pytest.approx(expected, rel=0.08)


def test_an_instrument_in_blocks_gives_a_ratio_of_stratified_effects():
    data = blocks().assign(z=lambda f: f.d)
    taken = data.z * (data.w > 1.6)
    result = dml("y ~ late(taken, z) | 1 | block", data.assign(taken=taken))
    assert result.params.item() == pytest.approx(
        stratified(data) / stratified(data.assign(y=taken))
    )


def test_several_arms_and_outcomes():
    data = blocks().assign(arm=lambda f: np.where(f.d, "b", np.where(f.index % 2, "a", "c")))
    result = dml("y + x ~ ate(arm, ref='a') | 1 | block", data)
    pairs = [data[data.arm != other].assign(d=lambda f: 1 * (f.arm != "a")) for other in "cb"]
    means = [p.groupby(["d", "block"]).y.mean() for p in pairs]
    assert_allclose(result.params.iloc[:2], [(m[1] - m[0]).mean() for m in means])


@pytest.mark.parametrize(
    "options", [{"riesz": Lasso()}, {"regression": LinearRegression()}, {"regression": Lasso("cv")}]
)
def test_other_learners_and_every_analysis(options):
    data = blocks().assign(y=lambda f: f.y + f.x + f.d * f.x)
    result = pickle.loads(pickle.dumps(dml("y ~ ate(d) | x | block", data, **options)))
    assert abs(result.params.item() - 1) < 0.2
    assert result.diagnostics().balance["after"].abs().max() < 0.05
    assert "Robustness" in str(result.sensitivity().summary()).title()
    assert result.project("x").params.iloc[1] == pytest.approx(1, abs=0.2)
    if "regression" not in options:
        assert np.corrcoef(result.predict(), data.x)[0, 1] > 0.95
        assert result.predict(data[["x"]]).mean() == pytest.approx(1, abs=0.4)


def test_a_curve_and_a_dask_frame():
    dd = pytest.importorskip("dask.dataframe")
    data = blocks().assign(y=lambda f: f.y + f.d * f.x)
    band = dml("y ~ ate(d, along=x) | x | block", data).band()
    assert ((band["lower"] < 1 + band["point"]) & (1 + band["point"] < band["upper"])).all()
    local, lazy = (dml("y ~ att(d) | x | block", f) for f in (data, dd.from_pandas(data, 3)))
    assert_allclose(lazy.params, local.params)
