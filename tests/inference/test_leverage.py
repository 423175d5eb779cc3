"""Uneven weights and clusters: the jackknife, its degrees of freedom, refusals and notes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.regression.linear_model import OLS

from rieszreg import DataError, dml
from rieszreg.inference.intervals import critical_values
from rieszreg.inference.means import group_means, overall_mean
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance


def mean_of(values, variance):
    estimates = overall_mean(Score(values[None], None), variance, "mean")
    spread = variance.spread([estimates])
    df = variance.reference_df([estimates], spread, np.array([False]))
    return estimates.values.item(), spread.covariance.item(), df


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    x, v, noise = rng.standard_normal((3, n))
    z = rng.integers(2, size=n)
    d = np.where(rng.random(n) < 0.8, z, 1 - z)
    columns = {"y": d + x + noise, "d": d, "z": z, "x": x, "v": v, "k": np.arange(n) % 2}
    return pd.DataFrame(columns, index=[f"p{row}" for row in range(n)])


def text(result):
    return " ".join(result.summary().as_text().split())


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.booleans())
def test_the_variance_is_that_of_leaving_each_unit_out(seed, clustered):
    rng, n = np.random.default_rng(seed), 120
    y, weights = rng.standard_normal(n), np.r_[60, rng.uniform(1, 3, n - 1)]
    unit = np.arange(n) % 12 if clustered else np.arange(n)
    variance = Variance(n, weights / weights.mean(), (unit,) * clustered)
    estimate, variance, _ = mean_of(y, variance)
    without = np.array([np.average(y[unit != g], weights=weights[unit != g]) for g in set(unit)])
    assert variance == pytest.approx((1 - 1 / len(without)) * np.sum((without - estimate) ** 2))


@pytest.mark.parametrize(("largest", "plain"), [(12, False), (200, True)])
def test_similar_clusters_and_plain_sampling_give_crv1(largest, plain):
    cluster = np.repeat(np.arange(20), [largest] + [10] * 19)
    y = np.random.default_rng(0).standard_normal(len(cluster))
    expected = OLS(y, np.ones(len(y))).fit(cov_type="cluster", cov_kwds={"groups": cluster})
    _, variance, _ = mean_of(y, Variance(len(y), None, (cluster,), plain=plain))
    assert variance == pytest.approx(expected.bse.item() ** 2)


def test_a_group_of_a_few_clusters_gets_its_own_t_interval():
    cluster = np.repeat(np.arange(40), 5)
    y, variance = np.random.default_rng(0).standard_normal(200), Variance(200, None, (cluster,))
    estimates = group_means(Score(y[None], None), variance, 1 * (cluster >= 4), ["a", "b"])
    means = y.reshape(40, 5).mean(axis=1)[:4]
    variance = variance.spread([estimates]).covariance[0, 0]
    assert variance == pytest.approx(means.var(ddof=1) / 4)
    assert estimates.corrections[0].df == pytest.approx(3)


@pytest.mark.parametrize("largest", [50, 200])
def test_intervals_cover_with_one_large_cluster(largest):
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(26), [largest] + [2] * 25)
    variance, covered = Variance(len(cluster), None, (cluster,)), []
    for _ in range(300):
        y = rng.standard_normal(26)[cluster] + rng.standard_normal(len(cluster))
        estimate, square, df = mean_of(y, variance)
        covered.append(abs(estimate) < critical_values(0.025, df) * np.sqrt(square))
    assert np.mean(covered) > 0.93


CALLS = ["ate(d)", "att(d)", "plr(d)", "late(d, z)", "ate(d, by=k)", "ate(d, along=v)"]


@pytest.mark.parametrize("call", CALLS)
def test_one_large_cluster_leaves_few_degrees_of_freedom(data, call):
    city = np.maximum(np.arange(600) // 10, 29)
    assert dml(f"y ~ {call} | x", data, cluster=city, repeats=1).df.max() < 10


def test_a_dominant_weight_is_named_where_it_costs_a_group(data):
    weights = np.where(data.index == data.index[data.d == 1][3], 999_999, 1)
    result = dml("y ~ ate(d, by=k) | x", data, weights=weights, repeats=1)
    assert len(result.params) == data.k.nunique() - 1
    assert f"row {data.index[weights.argmax()]} has " in " ".join(str(result).split())


@pytest.mark.parametrize("call", CALLS[:-2])
def test_a_dominant_weight_is_refused_by_its_label(data, call):
    weights = np.where(data.index == data.index[data.d == 1][3], 999_999, 1)
    with pytest.raises(DataError, match=rf"row {data.index[weights.argmax()]} has .* the weight"):
        dml(f"y ~ {call} | x", data, weights=weights, repeats=1)


def test_a_dominant_cluster_is_refused_by_its_label(data):
    city = np.where(np.arange(600) < 560, "Lima", (np.arange(600) // 4).astype(str))
    with pytest.raises(DataError, match=r"city = '?Lima'? has 93\.3%"):
        dml("y ~ ate(d) | x", data.assign(city=city), cluster="city", repeats=1)


def test_the_summary_names_a_row_that_decides_the_estimate(data):
    wild = data.assign(y=data.y + 500 * (data.index == "p77"), firm=np.arange(600) // 10)
    assert "row p77 moves ate(d)" in text(dml("y ~ ate(d) | x", wild.iloc[5:]))
    assert "row p77, in the cluster firm = 7," in text(dml("y ~ ate(d) | x", wild, cluster="firm"))
    assert "On its own" not in text(dml("y ~ ate(d) | x", data))


@pytest.mark.parametrize("size", [1, 2, 3, 8, 20])
@pytest.mark.parametrize("unit", [1.0, 0.3, 7.1])
def test_rounding_does_not_decide_whether_a_hundred_equal_clusters_are_corrected(size, unit):
    cluster = np.arange(300 * size) // size
    values = np.random.default_rng(0).standard_normal((1, len(cluster)))
    score = Score(values, np.full(values.shape, unit))
    variance = Variance(len(cluster), clusters=(cluster,))
    estimates = group_means(score, variance, cluster % 3, ["a", "b", "c"])
    assert not any(each.factors for each in estimates.corrections)
