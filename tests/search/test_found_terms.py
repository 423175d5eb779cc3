"""The default call, where controls confound together."""

import pickle
from itertools import combinations

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers.study import fit, same
from scipy.special import expit
from scipy.stats import zscore

from rieszreg import OverlapError, dml

CONTROLS = "a + b + c + g"


def draw(n=1500, seed=0, strength=1.0):
    """a × b confounds d, the amount p and the outcome. The effects of d and of p are 1."""
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.standard_normal((4, n))
    both = strength * a * b
    d = (rng.random(n) < expit(0.8 * both)).astype(int)
    p = 0.7 * both + rng.standard_normal(n)
    return pd.DataFrame(
        {"y": d + both + c + noise, "q": p + both + c + noise, "d": d, "p": p}
        | {"a": a, "b": b, "c": c, "g": rng.choice(["u", "v", "w"], n)}
        | {"school": np.arange(n) % 75, "w": rng.uniform(0.5, 2, n)}
    )


def errors(result, truth=1.0):
    return np.abs((result.params - truth) / result.bse)


def found(result):
    return "; ".join(result.diagnostics().found)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("y ~ ate(d)", {}),
        ("y ~ att(d)", {"weights": "w"}),
        ("y ~ ato(d)", {"cluster": "school"}),
        ("y ~ ate(d, by=g)", {}),
        ("y ~ ate(d, along=c, at=[-0.5, 0.5])", {}),
        ("q ~ plr(p)", {}),
        ("q ~ deriv(p)", {}),
        ("q ~ transport(p=p + 1)", {}),
    ],
)
def test_a_confounding_product_is_adjusted_for(call, options):
    data, formula = draw(3000), f"{call} | {CONTROLS}"
    assert errors(fit(data, formula, **options)).max() < 3
    assert errors(fit(data, formula, dictionary="additive", **options)).max() > 4


def test_a_shift_in_a_correlation_is_seen():
    data, other = draw(), draw(seed=1).assign(b=lambda rows: 0.6 * rows.a + 0.8 * rows.b)
    truth = (other.a * other.b + other.c).mean() - (data.a * data.b + data.c).mean()
    result = fit(data, "y ~ dist_shift(to=other) | a + b + c + d", context={"other": other})
    assert truth > 0.4
    assert abs(result.params.iloc[0] - truth) < 0.1


def test_the_shape_of_a_dose_may_change_with_a_control():
    rng = np.random.default_rng(0)
    a, c, noise = rng.standard_normal((3, 3000))
    p = rng.uniform(-2, 2, 3000) + 0.5 * a
    data = pd.DataFrame({"y": p**2 * a + 0.5 * noise, "p": p, "a": a, "c": c})
    result = fit(data, "y ~ deriv(p) | a + c")
    assert "spline(p) × a" in found(result)
    assert abs(result.params.iloc[0] - np.mean(2 * p * a)) < 0.05


def test_the_summary_and_the_balance_name_the_term():
    result = fit(draw(), f"y ~ ate(d) | {CONTROLS}")
    assert found(result) == "a × b"
    before, after = result.diagnostics().balance.filter(like="a × b", axis=0).iloc[0]
    assert abs(after) < 0.1 < 0.5 < abs(before)
    assert found(pickle.loads(pickle.dumps(result))) == "a × b"


def test_with_nothing_to_find_the_estimate_is_the_additive_one():
    data, formula = draw(strength=0), f"y ~ ate(d) | {CONTROLS}"
    assert same(fit(data, formula), fit(data, formula, dictionary="additive"), 0)


def test_a_product_that_is_written_is_not_found_again():
    assert found(fit(draw(), "y ~ ate(d) | a * b + c")) == ""


@pytest.mark.parametrize("seed", range(3))
def test_units_directions_names_and_order_do_not_matter(seed):
    data = draw(seed=seed)
    data["y"] += 2 * (data.c > 0.4) * (data.g == "v") + np.exp(-((data.a - data.c) ** 2))
    changed = data.assign(
        a=7 - 1e4 * data.a,
        b=data.b / 50 + 3,
        c=-data.c,
        g=data.g.map({"u": "z", "v": "y", "w": "x"}),
    )
    result = fit(data, f"y ~ ate(d) | {CONTROLS}")
    assert found(result).count(";") >= 1
    assert same(fit(changed, "y ~ ate(d) | g + c + b + a"), result, 1e-3)


def test_a_product_too_weak_for_the_pilot_is_found_on_dask_too():
    data = draw(400_000, strength=0.025)[["y", "d", "a", "b", "c"]]
    assert found(dml("y ~ ate(d) | a + b + c", data.iloc[:20_000], repeats=1)) == ""
    result = dml("y ~ ate(d) | a + b + c", data)
    assert found(result) == "a × b"
    assert same(dml("y ~ ate(d) | a + b + c", dd.from_pandas(data, npartitions=3)), result)


@pytest.mark.parametrize(
    "barred",
    [lambda x: (x.a > 0.2) & (x.c < 0.1), lambda x: x.a * x.b > 0.3],
    ids=["box", "product"],
)
def test_a_rule_in_a_product_is_refused(barred):
    data = draw(3000, strength=0)
    data.loc[barred(data), "d"] = 0
    with pytest.raises(OverlapError, match="no row has d = 1"):
        fit(data, f"y ~ ate(d) | {CONTROLS}")
    assert np.isfinite(fit(data, f"y ~ att(d) | {CONTROLS}").bse.iloc[0])


def test_an_amount_that_is_a_product_is_refused():
    with pytest.raises(OverlapError, match="the controls 'a', 'b'"):
        fit(draw().assign(p=lambda rows: rows.a * rows.b), f"q ~ plr(p) | {CONTROLS}")


@pytest.mark.parametrize("seed", range(5))
def test_a_fitted_column_does_not_get_good_data_refused(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((250, 25))
    index = x.sum(axis=1) / 5
    d = rng.random(250) < 0.1 + 0.8 * expit(2 * np.abs(index) + index - 2)
    data = pd.DataFrame(x).add_prefix("x").assign(d=d, y=d + np.exp(index) + x[:, 0] * x[:, 1])
    assert errors(fit(data, "y ~ ate(d) | .")).max() < 4


def test_a_product_is_found_within_fixed_effects():
    data = draw(3000).assign(unit=np.arange(3000) // 4)
    ability = np.random.default_rng(1).standard_normal(750)[data.unit]
    data = data.assign(p=data.p + ability, q=data.q + 5 * ability)
    result = fit(data, "q ~ plr(p) | a + b + c | unit")
    assert found(result) == "a × b"
    assert errors(result).max() < 3


@pytest.mark.parametrize("copies", [2, 5])
def test_duplicated_rows_are_not_learned_by_heart(copies):
    data = pd.concat([draw(300)] * copies)
    result = fit(data, f"q ~ plr(p) | {CONTROLS}")
    written = fit(data, f"q ~ plr(p) | {CONTROLS} + a:b", dictionary="additive")
    assert found(result) == "a × b"
    assert abs(result.params.iloc[0] - written.params.iloc[0]) < written.bse.iloc[0] / 2


@pytest.mark.parametrize("options", [{}, {"cluster": "state"}], ids=["undeclared", "declared"])
@pytest.mark.parametrize("states", [20, 50])
def test_a_policy_and_controls_that_are_set_by_state_are_not_refused(states, options):
    data = draw(states, strength=0).iloc[np.arange(3000) % states]
    c, noise = np.random.default_rng(1).standard_normal((2, 3000))
    data = data.assign(state=data.index, c=c, q=data.p + data.a + c + noise)
    assert abs(fit(data, "q ~ plr(p) | a + b + c", **options).params.iloc[0] - 1) < 0.1


@pytest.mark.parametrize("ages", [8, 40])
def test_a_rule_in_coarse_controls_is_not_taken_for_clusters(ages):
    data = draw().assign(age=np.arange(1500) % ages, man=lambda rows: rows.a > 0)
    data["d"] = (data.age >= ages / 2) ^ data.man
    with pytest.raises(OverlapError, match="no row has"):
        fit(data, "y ~ ate(d) | age + man")


def test_factors_that_all_act_in_pairs_are_removed():
    rng, n = np.random.default_rng(1), 5000
    codes = rng.integers(5, size=(10, n))
    cells = (rng.standard_normal((5, 5))[a, b] for a, b in combinations(codes, 2))
    confounder = zscore(sum(cells))
    d = 1.0 * (rng.logistic(size=n) < 0.8 * confounder)
    y = d + confounder + rng.standard_normal(n)
    data = pd.DataFrame(codes.T).add_prefix("f").astype("category").assign(d=d, y=y)
    result = dml("y ~ ate(d) | .", data)
    assert result.params.item() == pytest.approx(1, abs=3 * result.bse.item())
    assert result.bse.item() < 0.05


@pytest.mark.parametrize(("controls", "products"), [(20, 40), (30, 100)])
def test_dozens_of_products_that_confound_are_all_removed(controls, products):
    rng, n = np.random.default_rng(2), 3000
    x = rng.standard_normal((controls, n))
    first, second = rng.integers(controls, size=(2, products))
    confounder = np.sum(x[first] * x[second] - (first == second)[:, None], axis=0)
    d = 1.0 * (rng.logistic(size=n) < confounder / 20)
    y = d + confounder / 2 + rng.standard_normal(n)
    result = dml("y ~ ate(d) | .", pd.DataFrame(x.T).add_prefix("x").assign(d=d, y=y))
    told_the_truth = sm.OLS(y, np.c_[d, confounder, np.ones(n)]).fit()
    assert result.params.item() == pytest.approx(1, abs=3 * told_the_truth.bse[0])
    assert result.bse.item() < 1.25 * told_the_truth.bse[0]
