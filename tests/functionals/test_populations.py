"""Effects in another population and gaps between groups, against least squares in each arm."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.formula.api import ols

from rieszreg import DataError, FormulaError, OverlapError, dml, table


def frames(seed=0, n=1500):
    rng = np.random.default_rng(seed)

    def controls(n, shift):
        x, v = rng.standard_normal((2, n)) + shift
        return pd.DataFrame({"x": x, "v": v, "k": rng.choice(["a", "b", "c"], n)})

    data = controls(n, 0.0)
    data["d"] = 1 * (0.4 * data.v + rng.standard_normal(n) > 0)
    data["y"] = data.d * (1 + 2 * data.x) + data.v + rng.standard_normal(n)
    return data, controls(500, 0.4)


def effects_by_least_squares(data, there):
    """Give each row's effect, and the variance of their mean that the fits bring."""
    fits = [ols("y ~ x + v", data[data.d == arm]).fit(cov_type="HC1") for arm in (0, 1)]
    mean = np.r_[1, there[["x", "v"]].mean()]
    noise = sum(mean @ fit.cov_params() @ mean for fit in fits)
    return fits[1].predict(there) - fits[0].predict(there), noise


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(-1e4, 1e4), st.booleans())
def test_a_linear_effect_is_carried_with_both_samples_noise(seed, shift, lacking):
    data, there = frames(seed)
    data["y"] = (data.y + shift).where((data.index % 3 > 0) | (not lacking))
    result = dml("y ~ ate(d, to=there) | x + v", data, dictionary="linear", missing="weight")
    effects, noise = effects_by_least_squares(data, there)
    assert result.params.item() == pytest.approx(effects.mean())
    assert result.bse.item() == pytest.approx(np.sqrt(noise + effects.var() / 500), rel=0.03)


def test_groups_and_labelled_arms_are_carried():
    data, there = frames()
    data["arm"] = np.where(data.d, "drug", "placebo")
    result = dml("y ~ ate(arm, to=there, by=k) | x + v", data)
    assert_allclose(result.params, 1 + 2 * there.groupby("k").x.mean(), atol=0.3)


def test_a_ratio_has_the_noise_of_the_two_means():
    data, there = frames()
    data["y"] += 10
    result = dml("y ~ ate(d, to=there, scale='ratio') | x + v", data, dictionary="linear")
    effects, noise = effects_by_least_squares(data, there)
    untreated = ols("y ~ x + v", data[data.d == 0]).fit().predict(there)
    excess = effects.mean() / untreated.mean()
    spread = np.sqrt(noise + (effects - excess * untreated).var() / 500) / untreated.mean()
    assert result.params.item() == pytest.approx(1 + excess)
    assert result.bse.item() == pytest.approx(spread, rel=0.08)


def test_the_other_samples_clusters_count():
    data, there = frames()
    data["town"], there["town"] = np.arange(1500), np.arange(500)
    once, copied = (
        dml("y ~ ate(d, to=frame) | x + v", data, cluster="town", context={"frame": frame})
        for frame in (there, pd.concat([there] * 4))
    )
    assert_allclose([copied.params, copied.bse], [once.params, once.bse])


@pytest.mark.parametrize("call", ["ate(d, to=frame)", "dist_shift(frame)"])
@pytest.mark.parametrize("named", [0, 300])
def test_a_row_that_lacks_its_cluster_is_one_by_itself(call, named):
    data, there = frames()
    data["town"], towns = np.arange(1500), pd.Series(np.arange(500))
    gappy, plain = (
        dml(f"y ~ {call} | x + v", data, cluster="town", context={"frame": frame})
        for frame in (there.assign(town=towns.where(towns < named)), there)
    )
    assert_allclose([gappy.params, gappy.bse], [plain.params, plain.bse])


def test_a_few_rows_out_of_range_do_not_stop_it():
    data, there = frames()
    rest = there[4:]
    there.loc[:3, "x"], there.loc[2, "k"] = [999, -50, 0, np.nan], "new"
    result = dml("y ~ ate(d, to=there) | x + v + k", data)
    without = dml("y ~ ate(d, to=rest) | x + v + k", data, context={"rest": rest})
    assert result.params.item() == pytest.approx(without.params.item())
    assert "496 of 500" in str(result)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("ate(d, to=there.assign(x=there.x + 5))", OverlapError, "far outside"),
        ("ate(high, to=there)", OverlapError, "where no row has high = "),
        ("ate(d, to=there[['x']])", DataError, "lacks the column 'v'"),
        ("ate(d, to=there, by=d)", FormulaError, "sets 'd'"),
        ("ate(d, to=x)", FormulaError, "needs a data frame"),
    ],
)
def test_a_population_without_counterparts_is_refused(call, error, words):
    data, there = frames()
    with pytest.raises(error, match=words):
        dml(f"y ~ {call} | x + v", data.assign(high=1 * (data.x > 0)), context={"there": there})


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.floats(-1e4, 1e4), st.sampled_from([0, 1]))
def test_a_linear_gap_is_oaxacas(seed, shift, ref):
    data = frames(seed)[0].assign(y=lambda f: f.y + shift)
    group, reference = data[data.d != ref], data[data.d == ref]
    fit, total = ols("y ~ x + v", reference).fit(), group.y.mean() - reference.y.mean()
    explained = fit.predict(group).mean() - reference.y.mean()
    result = dml(f"y ~ gap(d, ref={ref}) | x + v", data, dictionary="linear")
    assert_allclose(result.params, [total, explained, total - explained], atol=1e-6)
    # Jann's (2008) variance has the noise of the means, and that of the slopes.
    slopes, apart = fit.params[1:], group[["x", "v"]].mean() - reference[["x", "v"]].mean()
    means = sum(rows[["x", "v"]].cov() / len(rows) for rows in (group, reference))
    variance = slopes @ means @ slopes + apart @ fit.cov_params().iloc[1:, 1:] @ apart
    errors = [np.hypot(group.y.sem(), reference.y.sem()), np.sqrt(variance)]
    assert_allclose(result.bse[:2], errors, rtol=0.05)


def test_each_groups_total_is_its_weighted_difference_in_means():
    data = frames()[0].assign(w=lambda f: 1 + f.index % 3)
    cells = data.assign(total=data.y * data.w).groupby(["d", "k"])[["total", "w"]].sum()
    means = cells.total / cells.w
    result = dml("y ~ gap(d, by=k) | x + v", data, weights="w")
    assert_allclose(result.params[:3], means[1] - means[0], atol=1e-6)


def test_a_gap_does_not_speak_of_treatment():
    data = frames(n=500)[0].assign(sex=lambda f: np.where(f.d, "female", "male"))
    result = dml("y ~ gap(sex, ref='male') | x * v", data.assign(y=data.y + 3 * np.abs(data.x)))
    texts = [result, table(result).as_text(), result.diagnostics(), result.plan.to_string()]
    for formula in ("gap(sex) | x", "gap(x) | v", "gap(d) | x | k", "gap(d) | x + sex"):
        with pytest.raises((DataError, FormulaError, OverlapError)) as refusal:
            dml(f"y ~ {formula}", data)
        texts.append(refusal.value)
    assert not any("treat" in str(text).lower() for text in texts)


def test_the_gap_in_chicago_is_the_published_one(shared_data):
    data = pd.read_csv(shared_data / "chicago.csv.gz").rename(columns=lambda n: n.replace(".", ""))
    formula = "exp(lnrealwage) ~ gap(foreignborn) | . - highschool"
    assert_allclose(dml(formula, data, dictionary="linear").params[:2], [-3.016, -0.182], atol=5e-4)
    assert dml(formula, data).params.iloc[1] == pytest.approx(-0.182, abs=0.713 / 2)
