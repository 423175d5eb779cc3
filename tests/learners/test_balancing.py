"""The default representer and regression, against closed forms and least squares."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from statsmodels.formula.api import ols

from rieszreg import Lasso, dml
from rieszreg.solvers.ridge import RidgeProgram


def dense(n=200, p=40, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, p))
    total = x.sum(axis=1) / np.sqrt(p)
    d = 1 * (total + rng.logistic(size=n) > 0)
    return pd.DataFrame(x).add_prefix("x").assign(d=d, y=d + 2 * total + rng.standard_normal(n))


def hills(n=1500, varies=0.0, seed=0):
    rng = np.random.default_rng(seed)
    place = rng.uniform(size=(n, 2))
    height = np.cos(place @ rng.normal(0, 9, (2, 100)) + rng.uniform(0, 7, 100)).sum(axis=1)
    height = (height - height.mean()) / height.std()
    d = 1 * (height + rng.logistic(size=n) > 0)
    effect = 1 + varies * height
    y = effect * d + height + rng.standard_normal(n)
    return pd.DataFrame({"y": y, "d": d, "a": place[:, 0], "b": place[:, 1]}), effect


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(40, 300), st.sampled_from(["ate", "att"]), st.booleans())
def test_with_no_controls_the_effect_is_the_difference_of_means(seed, n, call, weighted):
    rng = np.random.default_rng(seed)
    d, y = rng.permutation(np.arange(n) % 3 == 0), rng.lognormal(size=n)
    w = rng.uniform(1, 3, n) if weighted else np.ones(n)
    result = dml(f"y ~ {call}(d) | 1", {"y": y, "d": d}, seed=seed, weights=w if weighted else None)
    expected = np.average(y[d], weights=w[d]) - np.average(y[~d], weights=w[~d])
    assert result.params.item() == pytest.approx(expected, abs=1e-10)


def test_groups_with_no_controls_are_differences_of_means():
    data = dense().assign(g=lambda f: np.arange(len(f)) % 3)
    means = data.groupby(["d", "g"]).y.mean()
    assert_allclose(dml("y ~ ate(d, by=g) | 1", data).params, means[1] - means[0], atol=1e-8)


def test_the_weights_balance_each_listed_control_and_ignore_the_outcome():
    data = dense()
    alpha = dml("y ~ ate(d) | .", data, dictionary="linear").riesz
    assert_allclose(alpha @ data.filter(like="x") / len(data), 0, atol=1e-7)
    assert (alpha * data.d).mean() == pytest.approx(1)
    other = dml("y ~ ate(d) | .", data.assign(y=data.x0**2), dictionary="linear", seed=5)
    assert_allclose(other.riesz, alpha, atol=1e-8)


def test_a_linear_plr_is_least_squares():
    data = dense()
    expected = ols("y ~ " + " + ".join(data.columns[:-1]), data).fit().params["d"]
    assert dml("y ~ plr(d) | .", data, dictionary="linear").params.item() == pytest.approx(expected)


@pytest.mark.parametrize("p", [40, 80])
def test_many_small_confounders_cost_no_more_than_in_least_squares(p):
    table = pd.concat(dml("y ~ ate(d) | .", dense(p=p, seed=s)).estimators() for s in range(12))
    errors = np.sqrt(((table[["doubly_robust", "least_squares"]] - 1) ** 2).mean())
    assert errors["doubly_robust"] < 1.2 * errors["least_squares"]


def test_a_product_that_rests_on_a_few_small_values_cannot_explode():
    data = dense(100, 3).assign(rare=0.0)
    treated, untreated = (data.index[data.d == arm] for arm in (1, 0))
    data.loc[treated[:3], ["rare", "y"]] += np.array([[0.01, 3], [0.02, 4], [0.03, 5]])
    data.loc[untreated[:6], "rare"] = [5, 10, 15, 20, 25, 30]
    table = dml("y ~ ate(d) | .", data).estimators().iloc[0]
    assert abs(table["doubly_robust"] - table["least_squares"]) < table["se"] < 0.5


def test_a_risk_difference_stays_within_one():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(25):
        data = pd.DataFrame(rng.lognormal(size=(80, 15))).add_prefix("x")
        d = 1 * (np.log(data.x0) + rng.logistic(size=80) > 0)
        y = 1 * (rng.random(80) < 0.02 + 0.96 * d)
        estimates.append(dml("y ~ ate(d) | .", data.assign(d=d, y=y)).params.item())
    assert max(estimates) == 1


def test_the_second_moment_of_a_coin_flips_representer_is_four():
    data = dense(300, 70).assign(d=np.arange(300) % 2)
    assert dml("y ~ ate(d) | .", data).diagnostics().fit["riesz_loss"].item() > -4.2


def test_thousands_of_skewed_controls_fit():
    rng = np.random.default_rng(0)
    data = (
        pd.DataFrame(rng.lognormal(size=(400, 1500))).add_prefix("x").assign(d=np.arange(400) % 2)
    )
    data["y"] = data.d + data.x0 + rng.standard_normal(400)
    result = dml("y ~ ate(d) | .", data, dictionary="linear")
    assert abs(result.params.item() - 1) < 3 * result.bse.item() < 0.6


def test_the_regression_is_dense_only_where_that_predicts_better():
    data = dense()
    default, lasso = (dml("y ~ ate(d) | .", data, regression=r, repeats=1) for r in (None, Lasso()))
    assert default.resid.var() < 0.8 * lasso.resid.var()
    data["y"] -= 2 * data.filter(regex=r"x[1-9]").sum(axis=1) / 40**0.5
    default, lasso = (dml("y ~ ate(d) | .", data, regression=r, repeats=1) for r in (None, Lasso()))
    assert default.resid.var() < 1.02 * lasso.resid.var()


def test_the_error_counts_the_noise_of_the_regressions_correction():
    """A saturated regression makes the estimate a mean of strata, whose variance is known."""
    rng, n = np.random.default_rng(0), 600
    x = np.arange(n) % 2
    d = 1 * (rng.random(n) < np.where(x, 0.5, 0.08))
    data = pd.DataFrame({"x": x, "d": d, "y": 3 * d * x + x + rng.standard_normal(n)})
    cells = data.groupby(["d", "x"]).y
    effects = cells.mean()[1] - cells.mean()[0]
    error = np.sqrt((cells.var() / cells.size()).sum() / 4 + effects.var(ddof=0) / n)
    result = dml("y ~ ate(d) | x", data)
    assert result.params.item() == pytest.approx(effects.mean(), abs=0.05 * error)
    assert result.bse.item() == pytest.approx(error, rel=0.08)


@pytest.mark.parametrize("call", ["ate", "plr"])
def test_a_map_with_many_hills_is_balanced(call):
    result = dml(f"y ~ {call}(d) | a + b", hills()[0])
    assert abs(result.params.item() - 1) < 2.5 * result.bse.item() < 0.25
    assert result.diagnostics().found[0].startswith("surface(")


def test_an_effect_that_follows_the_hills_has_an_error_of_the_right_size():
    data, effect = hills(varies=1)
    result = dml("y ~ att(d) | a + b", data)
    assert abs(result.params.item() - effect[data.d == 1].mean()) < 2.5 * result.bse.item()
    assert result.bse.item() == pytest.approx(0.109, rel=0.15)  # the RMSE over seeds 0 to 39
    assert result.diagnostics().found[0].startswith("surface(")


def test_surface_columns_that_cancel_each_other_do_not_inflate_the_error():
    # Kang and Schafer's (2007) design, whose estimates spread by 0.2. Here weak columns of the
    # surface are nearly spanned by the others, and counting them alone gives an error of 15.
    rng = np.random.default_rng((2041, 1535532445, 11))
    u = rng.standard_normal((1000, 4))
    d = 1 * (rng.random(1000) < expit(u @ [-1, 0.5, -0.25, -0.1]))
    y = 210 + u @ [27.4, 13.7, 13.7, 13.7] + 10 * d + rng.standard_normal(1000)
    a, b, c, e = u.T
    seen = [np.exp(a / 2), b / (1 + np.exp(a)) + 10, (a * c / 25 + 0.6) ** 3, (b + e + 20) ** 2]
    data = pd.DataFrame(np.column_stack(seen)).add_prefix("x").assign(d=d, y=y)
    result = dml("y ~ ate(d) | x0 + x1 + x2 + x3", data)
    assert result.diagnostics().found[0].startswith("surface(")
    assert abs(result.params.item() - 10) < 2 * result.bse.item() < 1.5


def test_a_surface_ignores_names_units_and_directions():
    data, _ = hills()
    changed = data.assign(a=5 - 1000 * data.a).rename(columns={"a": "z"})
    first, second = dml("y ~ ate(d) | a + b", data), dml("y ~ ate(d) | b + z", changed)
    assert abs(first.params.item() - second.params.item()) < 0.05 * first.bse.item()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_lava_minimizes_its_objective(seed):
    rng, p = np.random.default_rng(seed), 6
    x = rng.standard_normal((30, p))
    G, M = x.T @ x / 30, rng.standard_normal(p)
    ridge, bounds, slack = rng.uniform(0.5, 5, p), rng.uniform(0.05, 0.5, p), np.full(p, 0.1)

    def objective(parts):
        smooth, up, down = parts.reshape(3, p)
        t = smooth + up - down
        penalty = ridge @ smooth**2 + 2 * bounds @ (up + down) + slack @ (up - down) ** 2
        return t @ G @ t - 2 * M @ t + penalty

    limits = [(None, None)] * p + [(0, None)] * 2 * p
    smooth, up, down = minimize(objective, np.zeros(3 * p), bounds=limits, tol=1e-13).x.reshape(
        3, p
    )
    found = RidgeProgram(G.copy(), np.arange(p), ridge).with_lasso(G, G.dot, M, bounds, slack)
    assert_allclose(found, smooth + up - down, atol=1e-4)
