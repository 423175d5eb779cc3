"""One odd row costs about a row, and a long tail that matters costs nothing."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.formula.api import ols

from rieszreg import OverlapError, dml

pytestmark = pytest.mark.filterwarnings("error")


def confounded(n=1000, seed=0):
    rng = np.random.default_rng(seed)
    x, z, shock, noise = rng.standard_normal((4, n))
    male = 1.0 * (rng.random(n) < 0.4)
    t = x + male + shock
    d = 1 * (x + male + rng.logistic(size=n) > 0.4)
    y = t + d + 2 * x + 2 * male + z + noise
    return pd.DataFrame({"y": y, "t": t, "d": d, "x": x, "z": z, "male": male})


def with_value(data, name, value, rows=1):
    return data.assign(**{name: data[name].mask(data.index < rows, value)})


def fit(formula, data, **options):
    result = dml(formula, data, repeats=1, **options)
    return result.params.iloc[0], result.bse.iloc[0]


def with_a_dummy(data, rows, controls):
    """Give least squares with a dummy for the first rows, whose control is unknown."""
    marked = data.assign(coded=data.index < rows)
    result = ols(f"y ~ t + coded + {controls}", marked).fit()
    return result.params["t"], result.bse["t"]


def assert_close(found, expected, within=0.5):
    assert abs(found[0] - expected[0]) < within * expected[1]
    assert found[1] == pytest.approx(expected[1], rel=0.25)


@pytest.mark.parametrize(
    ("formula", "name", "value"),
    [
        ("plr(t) | x + z + male + d", "x", 1e6),
        ("plr(t) | x + z + male + d", "x", -15),
        ("plr(t) | x + z + male + d", "male", 99),
        ("plr(t) | x + I(x**2) + z + male + d", "x", -1e100),
        ("plr(t) | bs(x, df=5) + z + male + d", "x", 999999),
        ("plr(t) | scale(x) + z + male + d", "x", 1e9),
        ("deriv(t) | x * z + male + d", "x", 1e6),
        ("ate(d) | x + z + I(x * z) + male + t", "x", -9999),
    ],
)
def test_one_wild_value_is_like_one_row_less(formula, name, value):
    data = confounded()
    assert_close(fit(f"y ~ {formula}", with_value(data, name, value)), fit(f"y ~ {formula}", data))


def test_a_code_in_many_rows_may_itself_confound():
    data = with_value(confounded(), "x", 999999, rows=15)
    data.loc[:14, "t"] += 3
    data.loc[:14, "y"] += 3 + 10
    result = dml("y ~ plr(t) | x + z + male + d", data, repeats=1)
    assert abs(result.params.iloc[0] - 1) < 3 * result.bse.iloc[0] < 0.15
    assert "Far values fitted apart: x" in " ".join(result.summary().as_text().split())


def test_a_code_is_like_a_dummy_for_its_rows():
    data, controls = with_value(confounded(4000), "x", -9999, rows=120), "x + z + male + d"
    expected = with_a_dummy(data, 120, controls)
    assert_close(fit(f"y ~ plr(t) | {controls}", data, dictionary="linear"), expected)
    assert (
        abs(fit(f"y ~ plr(t) | {controls}", data)[0] - 1) < abs(expected[0] - 1) + expected[1] / 2
    )


def test_typos_of_several_sizes_leave_the_slope_alone():
    data, formula = confounded(), "y ~ ate(d) | x + z + male + t"
    typos = data.copy()
    typos.loc[:5, "x"] = [20, 300, 1e4, 1e7, -50, -1e5]
    assert_close(fit(formula, typos), fit(formula, data))


@pytest.mark.parametrize("term", ["poly(x, 3)", "cr(x, df=4)", "bs(x, df=5)"])
def test_typos_inside_a_basis_cost_their_own_rows(term):
    data = confounded(2000).assign(x=lambda f: f.x + 5)
    typos = data.assign(x=data.x.mask(data.index < 10, 1000 * data.x))
    formula = f"y ~ ate(d) | {term} + z + male + t"
    assert_close(fit(formula, typos), fit(formula, data))


def test_a_second_currency_keeps_its_own_values():
    rng = np.random.default_rng(0)
    abroad, (rich, noise) = rng.random(3000) < 0.08, rng.standard_normal((2, 3000))
    d = 1 * (0.8 * rich + rng.logistic(size=3000) > 0)
    income = np.exp(10 + 0.4 * rich) * np.where(abroad, 150, 1)
    data = pd.DataFrame({"y": d + 2 * rich + noise / 2, "d": d, "income": income, "abroad": abroad})
    expected = ols("y ~ d + np.log(income) + abroad", data).fit()
    found = fit("y ~ ate(d) | log(income) + abroad", data)
    assert_close(found, (expected.params["d"], expected.bse["d"]))


def test_a_wild_value_that_the_pilot_does_not_hold():
    dd = pytest.importorskip("dask.dataframe")
    data, formula = confounded(30_000), "y ~ plr(t) | x + z + male + d"
    unseen = np.setdiff1d(data.index, np.random.default_rng(0).choice(30_000, 20_000, False))[0]
    typo = data.assign(x=data["x"].mask(data.index == unseen, 1e200))
    found = fit(formula, typo)
    assert_close(found, fit(formula, data))
    assert_close(fit(formula, dd.from_pandas(typo, npartitions=3)), found, within=1e-6)


@pytest.mark.parametrize(("term", "effect", "far"), [("inc", abs, 4), ("log(inc)", np.log, 20)])
def test_a_far_value_that_the_outcome_follows_is_kept(term, effect, far):
    data = confounded()
    data["inc"] = np.exp(data["x"])
    data.loc[0, "inc"] = far * data["inc"].max()
    shock, noise = np.random.default_rng(1).standard_normal((2, 1000))
    data["t"] = 0.2 * effect(data["inc"]) + shock
    data["y"] = data["t"] + 5 * effect(data["inc"]) + noise
    result = dml(f"y ~ plr(t) | {term}", data, repeats=1, dictionary="linear")
    design = np.column_stack([data["t"], effect(data["inc"]), np.ones(1000)])
    least_squares = np.linalg.lstsq(design, data["y"], rcond=None)[0][0]
    assert_close((result.params.iloc[0], result.bse.iloc[0]), (least_squares, 1000**-0.5), 1)


@pytest.mark.parametrize("call", ["ate(d) | t +", "plr(t) | d +"])
def test_a_held_out_product_of_ordinary_values_cannot_explode(call):
    """Two amounts never occur together, but for rounding and for one row."""
    data, rng = confounded(), np.random.default_rng(1)
    large, small = rng.uniform(1, 2, 1000), rng.uniform(0, 1e-4, 1000)
    data["a"], data["b"] = np.where(data["male"] > 0, [large, small], [small, large])
    data["y"] += 2e4 * data["a"] * data["b"]
    odd = with_value(with_value(data, "a", 1.5), "b", 1.5)
    formula = f"y ~ {call} x + z + a * b"
    assert_close(*(fit(formula, each, dictionary="additive") for each in (odd, data)), within=1)
    assert_close(fit(formula, odd), fit(formula, data), within=1.5)


@pytest.mark.parametrize("seed", [1, 13, 28])
def test_a_long_tailed_confounder_is_selected(seed):
    rng = np.random.default_rng(seed)
    level, z, _, noise = rng.standard_normal((4, 1000))
    d = 1 * (0.7 * level + rng.logistic(size=1000) > 0)
    inc = np.exp(2 * level)
    data = {"y": d + inc + z + noise, "d": d, "inc": inc, "z": z}
    estimate, error = fit("y ~ ate(d) | inc + z", data)
    assert abs(estimate - 1) < 2.5 * error < 0.3


def test_one_household_does_not_decide_its_group(shared_data):
    data = pd.read_csv(shared_data / "sipp1991.csv")
    data["cell"] = 2 * data["marr"] + data["hown"]
    controls = "age + inc + educ + fsize + marr + twoearn + db + pira + hown"
    result = dml(f"net_tfa ~ ate(e401, by=cell) | {controls}", data)
    assert result.params.iloc[0] == pytest.approx(2600, abs=900)
    assert result.bse.iloc[0] < 1200


@pytest.mark.parametrize("kind", ["codes beside ages", "an extra zero"])
def test_a_miscode_just_past_the_real_values(kind):
    rng = np.random.default_rng(0)
    level, shock, noise = rng.standard_normal((3, 1000))
    x = rng.integers(18, 66, 1000) * 1.0 if "ages" in kind else np.exp(10 + 0.6 * level)
    t = 2 * x / x.std() + shock
    data = pd.DataFrame({"y": t + 3 * x / x.std() + noise, "t": t, "x": x})
    miscoded = with_value(data, "x", 99, 4) if "ages" in kind else with_value(data, "x", 10 * x[0])
    assert miscoded["x"].max() < 2.5 * x.max()
    expected = with_a_dummy(miscoded, 4 if "ages" in kind else 1, "x")
    assert_close(fit("y ~ plr(t) | x", miscoded), expected)


@pytest.mark.parametrize("effect", [np.log1p, lambda x: np.minimum(x, 2)])
def test_a_long_tail_whose_effect_flattens_out_is_kept(effect):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.poisson(np.exp(rng.standard_normal(1000) - 1))
        t = 2 * effect(x) + rng.standard_normal(1000)
        data = {"y": t + 2 * effect(x) + rng.standard_normal(1000), "t": t, "x": x}
        estimate, error = fit("y ~ plr(t) | x", data)
        assert abs(estimate - 1) < 3 * error < 0.12


def test_one_wild_row_of_another_sample_is_refused():
    data = confounded()
    context = {"other": with_value(data, "x", 99999)}
    with pytest.raises(OverlapError, match=r"needs x .* 0\.1% of rows .* miscoded"):
        dml("y ~ dist_shift(to=other) | x + z", data, context=context)
