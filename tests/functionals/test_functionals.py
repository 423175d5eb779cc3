"""The built-in functionals, against truths and against each other."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from rieszreg import DataError, FormulaError, OverlapError, dml
from rieszreg.datasets import simulate_binary, simulate_continuous

BINARY = simulate_binary(4000, 4, seed=1)
CONTINUOUS = simulate_continuous(4000, 4, seed=1)
X = "x1 + x2 + x3 + x4"


def assert_covers(result, truths):
    assert_allclose((result.params - truths) / result.bse, 0, atol=3)


def test_effects_on_each_population_and_the_identities_between_them():
    result = dml(f"y ~ ate(d) + att(d) + atu(d) + apo(d) | {X}", BINARY.data)
    ate, att, atu, untreated, treated = result.params
    share, se = BINARY.data.d.mean(), result.bse["ate(d)"]
    assert list(result.params.index) == ["ate(d)", "att(d)", "atu(d)", "apo(d)[0]", "apo(d)[1]"]
    assert_covers(result, [BINARY.truth[name] for name in ("ate", "att", "atu")] + [0, 1])
    assert ate == pytest.approx(treated - untreated, abs=0.2 * se)
    assert ate == pytest.approx(share * att + (1 - share) * atu, abs=0.2 * se)
    assert result.t_test("att(d) = atu(d)").pvalue < 1e-4


def test_several_levels_are_compared_with_the_reference():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(3000)
    level = np.digitize(x + 2 * rng.standard_normal(3000), [-1, 1])
    y = level * (1 + x) + x + rng.standard_normal(3000)
    data = pd.DataFrame({"y": y, "x": x, "d": np.array(["none", "pill", "jab"])[level]})
    result = dml("y ~ ate(d, ref='pill') + att(d, ref='none') | x", data)
    truths = {
        "ate(d)[jab vs pill]": 1,
        "ate(d)[none vs pill]": -1,
        "att(d)[jab vs none]": 2 + 2 * x[level == 2].mean(),
        "att(d)[pill vs none]": 1 + x[level == 1].mean(),
    }
    assert_covers(result, pd.Series(truths))
    with pytest.raises(DataError, match="ref="):
        dml("y ~ ate(d) | x", data)


def test_tilts_reweight_the_population():
    # Tilting a standard normal by exp(x1/2) moves its mean to 1/2.
    assert_covers(dml(f"y ~ ate(d, tilt=exp(x1/2)) | {X}", BINARY.data), 1.25)
    both = dml(f"y ~ ate(d, tilt=d) + att(d) | {X}", BINARY.data)
    assert both.params.iloc[0] == pytest.approx(both.params.iloc[1])
    with pytest.raises(DataError, match="positive or zero"):
        dml(f"y ~ ate(d, tilt=x1) | {X}", BINARY.data)


def test_derivatives_and_shifts():
    calls = "deriv(d) + transport(d=d + 0.5) + deriv(d=1, x2=-0.5) + deriv(x2)"
    result = dml(f"y ~ {calls} | {X}", CONTINUOUS.data)
    slope, shift, direction, other = result.params
    assert slope == pytest.approx(CONTINUOUS.truth["deriv"], abs=3 * result.bse.iloc[0])
    assert shift == pytest.approx(CONTINUOUS.truth["transport"], abs=3 * result.bse.iloc[1])
    assert direction == pytest.approx(slope - 0.5 * other, abs=0.3 * result.bse.iloc[2])


def test_an_elasticity_is_the_derivative_in_the_log():
    data = CONTINUOUS.data
    in_levels = dml(
        f"log(q) ~ deriv(log(p)) | {X}", data.assign(q=np.exp(data.y), p=np.exp(data.d))
    )
    in_logs = dml(f"y ~ deriv(d) | {X}", data)
    assert in_levels.params.item() == pytest.approx(in_logs.params.item(), abs=1e-3)
    assert in_levels.bse.item() == pytest.approx(in_logs.bse.item(), rel=1e-2)


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(2)

    def draw(n, mean):
        x, g = mean + rng.standard_normal(n), rng.integers(2, size=n)
        return pd.DataFrame({"x": x, "g": g, "y": (1 + 2 * g) * x + rng.standard_normal(n)})

    return {"data": draw(4000, 0), "new": draw(300, 0.4)[["x", "g"]], "old": draw(300, -0.2)}


def test_dist_shift_counts_the_noise_of_each_sample(samples):
    calls = "dist_shift(to=new) + dist_shift(to=new, base=old)"
    result = dml(f"y ~ {calls} | x * g", samples["data"], context=samples)
    data, new, old = ((1 + 2 * frame.g) * frame.x for frame in samples.values())
    assert_allclose(result.params, [new.mean() - data.mean(), new.mean() - old.mean()], atol=0.05)
    errors = np.hypot(new.sem(), [data.sem(), old.sem()])
    assert_allclose(result.bse, errors, rtol=0.05)
    assert result.cov_params().iloc[0, 1] == pytest.approx(new.sem() ** 2, rel=0.1)


def test_dist_shift_by_group_compares_each_group_with_itself(samples):
    result = dml("y ~ dist_shift(to=new, by=g) | x * g", samples["data"], context=samples)
    new, data = (samples[name].groupby("g").x for name in ("new", "data"))
    assert_allclose(result.params, (new.mean() - data.mean()) * [1, 3], atol=0.05)
    assert_allclose(result.bse, np.hypot(new.sem(), data.sem()) * [1, 3], rtol=0.08)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("transport(x=x + 10)", OverlapError, "outside"),
        ("dist_shift(to=new.assign(x=new.x + 10))", OverlapError, "outside"),
        ("dist_shift(to=new[['g']])", DataError, "lacks the column 'x'"),
        ("dist_shift(to=new, along=x)", FormulaError, "no meaning"),
        ("deriv(g)", DataError, r"Use ate\(g\)"),
        ("deriv()", FormulaError, "one variable or a direction"),
        ("deriv(log(x))", DataError, "positive"),
        ("transport()", FormulaError, "needs a change"),
        ("transport(x=x - x.mean())", FormulaError, "rows"),
        ("att(g, by=g)", FormulaError, "no meaning"),
        ("atu(g, tilt=g)", FormulaError, "no meaning"),
    ],
)
def test_refusals_say_why(samples, call, error, message):
    with pytest.raises(error, match=message):
        dml(f"y ~ {call} | x + g", samples["data"], context=samples)


@pytest.mark.parametrize("order", [[3, 1, 2], [3, 2, 1]], ids=str)
def test_a_dose_keeps_its_values_whatever_the_order_of_its_categories(order):
    rng = np.random.default_rng(0)
    dose, (x, noise) = rng.integers(1, 4, 300), rng.standard_normal((2, 300))
    stored = pd.Categorical(dose, order, ordered=True)
    data = pd.DataFrame({"y": 10 * dose + x + noise, "x": x, "k": stored})
    band = dml("y ~ dose(k) | x", data, repeats=1).band()
    assert list(band["point"]) == [1, 2, 3]
    assert_allclose(band["estimate"], [10, 20, 30], atol=0.5)


@pytest.mark.parametrize("groups", [12, 20, 30])
def test_a_shift_that_changes_little_is_estimated_in_many_groups(groups):
    rng = np.random.default_rng(groups)
    data = pd.DataFrame({"x": rng.normal(size=3000), "g": rng.integers(groups, size=3000)})
    data["y"] = data.x + rng.normal(0, 0.1, 3000)
    other = data[::2]
    result = dml("y ~ dist_shift(to=other, by=g) | x", data, repeats=1, dictionary="linear")
    expected = other.groupby("g").x.mean() - data.groupby("g").x.mean()
    assert_allclose(result.params, expected, atol=0.02)


@pytest.mark.parametrize("call", ["deriv(years)", "deriv(years=1)"])
def test_the_slope_in_a_few_values_is_taken_between_neighbours(call):
    rng, levels = np.random.default_rng(0), np.array([9.0, 10, 11, 12, 13, 14, 16])
    means = np.array([0.0, 0.1, 0.1, 0.9, 0.9, 1.0, 1.6])
    position = rng.choice(7, 6000, p=[0.04, 0.04, 0.05, 0.45, 0.1, 0.1, 0.22])
    x, noise = rng.standard_normal((2, 6000))
    data = {"years": levels[position], "x": x, "y": means[position] + x + 0.1 * noise}
    below, above = (position - 1).clip(0), (position + 1).clip(None, 6)
    truth = np.mean((means[above] - means[below]) / (levels[above] - levels[below]))
    assert dml(f"y ~ {call} | x", data).params.iloc[0] == pytest.approx(truth, abs=0.01)
