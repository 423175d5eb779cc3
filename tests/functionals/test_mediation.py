"""Natural direct and indirect effects, against closed forms and the product of coefficients."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.formula.api import ols

from rieszreg import FormulaError, Lasso, OverlapError, RieszError, dml, table


def linear(seed=0, n=2000):
    """The direct effect is 0.5, and the indirect one 0.6 × (0.8 + 0.8 g)."""
    rng = np.random.default_rng(seed)
    x, a, b, c = rng.standard_normal((4, n))
    d, g = 1 * (0.5 * x + a > 0), rng.integers(0, 2, n)
    m = 0.6 * d + 0.5 * x + b
    y = 0.5 * d + 0.8 * (1 + g) * m + x + c
    columns = {"y": y, "d": d, "m": m, "x": x, "g": g}
    return pd.DataFrame(columns | {"w": rng.uniform(0.5, 2, n), "school": np.arange(n) // 20})


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_discrete_mediator_gives_pearls_formula(weights):
    data = linear().assign(m=lambda f: 1 * (f.m > 0.3))
    data["mass"] = data["w"] if weights else 1.0
    cells = data.assign(total=data.y * data.mass).groupby(["d", "m"])[["total", "mass"]].sum()
    means, untreated = cells.total / cells.mass, cells.mass[0] / cells.mass[0].sum()
    result = dml("y ~ mediate(d, m) | 1", data, weights=weights)
    assert abs(result.params.iloc[1] - (means[1] - means[0]) @ untreated) < 0.1 * result.bse.iloc[1]


def test_a_linear_model_gives_the_product_of_coefficients():
    data = linear(n=8000).query("g == 0")
    first, second = ols("m ~ d + x", data).fit(), ols("y ~ d + m + x", data).fit()
    a, b = first.params["d"], second.params["m"]
    sobel = np.hypot(a * second.bse["m"], b * first.bse["d"])
    result = dml("y ~ mediate(d, m) | x", data)
    assert list(result.params.index) == [
        f"mediate(d, m)[{k}]" for k in ("total", "direct", "indirect")
    ]
    assert_allclose(result.params[1:], [second.params["d"], a * b], atol=0.7 * sobel)
    assert 0.9 * sobel < result.bse.iloc[2] < 1.5 * sobel


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([{}, {"cluster": "school"}, {"weights": "w"}]))
def test_the_parts_add_up_to_the_average_effect(seed, options):
    data = linear(seed, 600)
    total, direct, indirect = dml("y ~ mediate(d, m) | x", data, **options).params
    assert direct + indirect == pytest.approx(total)
    assert total == pytest.approx(dml("y ~ ate(d) | x", data, **options).params.item())


def test_a_larger_direct_effect_leaves_the_errors_alone():
    data = linear()
    small, large = (
        dml("y ~ mediate(d, m) | x", data.assign(y=data.y + k * data.d)) for k in (0, 100)
    )
    assert_allclose(large.bse, small.bse, rtol=0.02)
    assert_allclose(large.params - small.params, [100, 100, 0], atol=0.02)


@pytest.mark.parametrize("options", [{}, {"riesz": Lasso(), "regression": Lasso()}], ids=str)
def test_groups_have_their_own_effects(options):
    result = dml("y ~ mediate(d, m, by=g) | x", linear(n=4000), **options)
    truth = [0.98, 1.46, 0.5, 0.5, 0.48, 0.96]
    assert (np.abs(result.params - truth) < 3 * result.bse).all()


def test_an_estimator_learns_each_stage():
    from sklearn.linear_model import LinearRegression

    result = dml(
        "y ~ mediate(d, m) | x", linear(n=4000).query("g == 0"), regression=LinearRegression()
    )
    assert (np.abs(result.params - [0.98, 0.5, 0.48]) < 3 * result.bse).all()


def test_a_mediator_that_only_the_treated_can_have_is_identified():
    data = linear().assign(took=lambda f: f.d * (f.m > 0.6))
    data["y"] = data.d + 2 * data.took + data.y - 0.8 * (1 + data.g) * data.m
    result = dml("y ~ mediate(d, took) | x", data)
    assert abs(result.params.iloc[1] - 1.5) < 3 * result.bse.iloc[1]


def test_outcomes_tables_and_diagnostics_come_for_free():
    data = linear(n=600).assign(twice=lambda f: 2 * f.y)
    result = dml("y + twice ~ mediate(d, m) | x", data)
    assert_allclose(result.params[3:], 2 * result.params[:3], rtol=1e-4)
    alone = result.by_outcome["y"]
    assert "Effect of d, indirect" in table(alone).as_text()
    assert_allclose(alone.estimators()["doubly_robust"], alone.params)
    balance = alone.diagnostics().balance.loc["mediate(d, m) given m"]
    assert abs(balance.loc["m", "after"]) < 0.2 * abs(balance.loc["m", "before"])


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("mediate(d) | x", FormulaError, "needs a mediator"),
        ("mediate(d, m) | x + m", FormulaError, "also among the controls"),
        ("mediate(d, m + g) | x", FormulaError, "put commas"),
        ("mediate(d, d) | x", FormulaError, "is a treatment"),
        ("mediate(d, m, by=m > 0) | x", FormulaError, "cannot hold 'm' fixed"),
        ("mediate(d, m) | x | school", FormulaError, "no fixed effects"),
        ("mediate(d, copy) | x", OverlapError, "not identified"),
    ],
)
def test_what_has_no_answer_is_refused(formula, error, words):
    with pytest.raises(error, match=words):
        dml(f"y ~ {formula}", linear(n=600).assign(copy=lambda f: f.d))


def test_it_has_no_bounds_and_no_row_effects():
    result = dml("y ~ mediate(d, m) | x", linear(n=600))
    for method in (result.sensitivity, result.predict):
        with pytest.raises(RieszError, match="mediate"):
            method()
