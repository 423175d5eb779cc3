"""The formula language: each way of writing a model against a plainer one."""

import math

import numpy as np
import pandas as pd
import pytest
from helpers.study import fit, same, study

from rieszreg import dml

pytestmark = pytest.mark.filterwarnings("error")
DATA = study().eval("flag = z > 0").assign(one=lambda data: (data.k > 60).astype(int))
X, Z, K, FLAG = DATA.x, DATA.z, DATA.k, DATA.flag


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("log(k)", np.log(K)),
        ("ln(k)", np.log(K)),
        ("np.log(k)", np.log(K)),
        ("log(k, 2)", np.log2(K)),
        ("sqrt(k)", K**0.5),
        ("exp10(x / 3)", 10 ** (X / 3)),
        ("abs(x)", X.abs()),
        ("I(x^2)", X * X),
        ("{x**2}", X * X),
        ("I(x^2 + z)", X * X + Z),
        ("I(-x^2 + 2^z)", 2**Z - X * X),
        ("I(k %% 7)", K % 7),
        ("I(x > 0 & flag)", (X > 0) & FLAG),
        ("I(one & x > 0)", (X > 0) & (K > 60)),
        ("I((x > 0) & ~flag)", (X > 0) & (Z <= 0)),
        ("I(x > 1 | k != 30 & !flag)", (X > 1) | ((K != 30) & (Z <= 0))),
        ("I(flag + (x > 0))", 1 * FLAG + 1 * (X > 0)),
        ("I(-flag * x)", -X.where(FLAG, 0)),
        ("I(g == 'north')", DATA.g == "north"),
        ("ifelse(x > 0, z, 1e-1)", Z.where(X > 0, 0.1)),
        ("pmax(x, z)", np.maximum(X, Z)),
        (
            "I(x - x.groupby(g, observed=True).transform('mean'))",
            X - X.groupby(DATA.g).transform("mean"),
        ),
        ("factor(k // 30)", "level " + (K // 30).astype(str)),
        ("as.factor(k // 30)", "level " + (K // 30).astype(str)),
        ("cut(k, c(0, 50, 90, 200))", np.select([K <= 50, K <= 90], ["a", "b"], "c")),
        ("qcut(x, 3)", pd.qcut(X, 3, labels=list("abc"))),
        ("pd.qcut(x, 3, labels=False).astype('category')", pd.qcut(X, 3, labels=list("abc"))),
    ],
)
def test_a_transform_equals_its_column(written, values):
    expected = fit(DATA.assign(v=values), "y ~ ate(d) | v")
    assert same(fit(DATA, f"y ~ ate(d) | {written}"), expected)


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("x * z", "x + z + x:z"),
        ("(x + z + k)^2", "x + z + k + x:z + x:k + z:k"),
        ("(x + z + k)**2 - x:z", "x + z + k + x:k + z:k"),
        ("g / x", "g + g:x"),
        ("g + x %in% g", "g + g:x"),
        ("x + + z + -1", "x + z"),
        (".", "p + x + z + k + g + flag + one"),
        (". - x - one", "p + z + k + g + flag"),
        (". - y - d", "."),
        ("\n  x +\n  z  # a comment, with z's name\n  + k \\\n + g\n", "x + z + k + g"),
        ("(. - p - k - flag - one)^2 - y", "(x + z + g)^2"),
        ("flex(x)", "x"),
        ("flex(. - p - k - g - flag - one)", "flex(x, z)"),
    ],
)
def test_the_algebra_of_terms(written, plain):
    assert same(fit(DATA, f"y ~ ate(d) | {written}"), fit(DATA, f"y ~ ate(d) | {plain}"))


def test_the_summary_shows_a_formula_without_its_comments():
    commented = fit(DATA, "y ~ ate(d) | x  # one\n + z  # two")
    assert str(commented.summary()) == str(fit(DATA, "y ~ ate(d) | x + z").summary())


def test_the_dot_leaves_out_every_column_with_another_part():
    data = DATA.assign(school=DATA.index // 4, fold=DATA.index // 4 % 3)
    options = {"weights": "p", "cluster": "school", "folds": "fold"}
    result = fit(data, "log(k) ~ ate(d) | .", **options)
    assert same(result, fit(data, "log(k) ~ ate(d) | y + x + z + g + flag + one", **options))


@pytest.mark.parametrize(
    ("written", "values"),
    [("log(p)", np.log(DATA.p)), ("I(y - k)", DATA.y - K), ("I(y > 3)", 1.0 * (DATA.y > 3))],
)
def test_a_transformed_outcome(written, values):
    expected = fit(DATA.assign(v=values), "v ~ ate(d) | x + k")
    assert same(fit(DATA, f"{written} ~ ate(d) | x + k"), expected)


def test_no_controls_give_the_difference_in_means():
    arms = DATA.groupby("d").y
    se = np.sqrt((arms.var() / arms.size()).sum())
    result = dml("y ~ ate(d) | 1", DATA)
    assert result.params.iloc[0] == pytest.approx(arms.mean().diff()[1], abs=0.02 * se)
    assert result.bse.iloc[0] == pytest.approx(se, rel=0.02)


def test_a_formula_with_two_thousand_terms():
    noise = pd.DataFrame(np.random.default_rng(1).standard_normal((len(DATA), 1998)))
    data = DATA.join(noise.add_prefix("v"))
    terms = ["x", "z", *(f"v{i}" for i in noise)]
    result = fit(data, f"y ~ ate(d) | {' + '.join(terms)}", dictionary="linear", folds=2)
    assert len(result.diagnostics().balance.filter(regex=r"^\(.*, '\w+'\)$", axis=0)) == 2000
    assert abs(result.params.iloc[0] - 1) < 3 * result.bse.iloc[0]


def test_the_callers_functions_and_variables():
    limit, outside = 0.5, Z.to_numpy()  # noqa: F841

    def capped(values):
        return values.clip(upper=limit)

    result = dml("y ~ ate(d) | capped(x) + I(k * limit) + outside", DATA)
    assert same(result, dml("y ~ ate(d) | v + k + z", DATA.assign(v=capped(X))))


def test_a_callers_variable_hides_neither_a_transform_nor_a_column():
    center, log, C, x = 3, math.log, "text", np.zeros(len(DATA))  # noqa: F841
    result = dml("y ~ ate(d) | center(x) + log(k) + C(g)", DATA)
    assert same(result, dml("y ~ ate(d) | x + v + g", DATA.assign(v=np.log(K))))


def test_a_function_that_the_caller_wrote_is_used_whatever_its_name():
    def scale(values):
        return values.abs()

    assert same(dml("y ~ ate(d) | scale(x)", DATA), dml("y ~ ate(d) | abs(x)", DATA))
