"""Operators, transforms and contrasts, against patsy and against values that R printed."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rieszreg import RieszError, dml
from rieszreg.estimand.registry import REGISTRY
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.terms import parse_controls
from rieszreg.formula.text import normalize

X = np.array([1.0, 2, 4, 7, 11, 16])
Z = np.array([9.0, 1, 5, 3, 12, 2])


def evaluate(text, x=X):
    rows = {"x": x.copy(), "z": Z.copy(), "g": pd.Categorical(list("abcabc"))}
    value = Expression(normalize(text, rows), Scope(rows))(rows)
    return np.asarray(getattr(value, "values", value))


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 400))
    d, k = rng.integers(0, 2, 400), rng.integers(0, 5, 400)
    g = np.array(["east", "north", "west"])[rng.integers(0, 3, 400)]
    return pd.DataFrame({"y": d * k + x + noise, "d": d, "x": x, "k": k, "g": g})


@pytest.fixture(scope="module")
def result(data):
    return dml("y ~ ate(d) | x + C(k) + g", data, repeats=1)


@pytest.mark.parametrize(
    ("written", "terms"),
    [
        ("a*b %in% c", "a b:c a:b:c"),
        ("a %in% b*c", "c a:b a:b:c"),
        ("a %in% (b+c)", "a:b:c"),
        ("(a+b) %in% c", "a:c b:c"),
        ("a/b %in% c", "a a:b:c"),
        ("a %in% b/c", "a:b a:b:c"),
        ("(a+b)^2 %in% c", "a:c b:c a:b:c"),
        ("a*b/c", "a b a:b a:b:c"),
    ],
)
def test_terms_expand_as_in_r(written, terms):
    assert set(map(":".join, parse_controls(written, [], 100).terms)) == set(terms.split())


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("x %in% c(1, 7)", [1, 0, 0, 1, 0, 0]),
        ("2 <= x < 11", [0, 1, 1, 1, 0, 0]),
        ("x in [1, 7]", [1, 0, 0, 1, 0, 0]),
        ("x not in [1, 7]", [0, 1, 1, 0, 1, 1]),
        ("x %in% c(c(1, 2), 7)", [1, 1, 0, 1, 0, 0]),
        ("x %in% 2:7", [0, 1, 1, 1, 0, 0]),
        ("g %in% 'a'", [1, 0, 0, 1, 0, 0]),
        ("!g %in% c('a', 'c') & x > 2", [0, 0, 0, 0, 1, 0]),
        ("z * x %in% c(1, 7) + 1", [10, 1, 1, 4, 1, 1]),
        ("(2 * x) %in% c(2, 4)", [1, 1, 0, 0, 0, 0]),
        ("2 * x %% 3 %in% 2", [0, 2, 0, 0, 2, 0]),
        ("2 * x %% 3", [2, 4, 2, 2, 4, 2]),
        ("(2 * x) %% 3", [2, 1, 2, 2, 1, 2]),
        ("-x %% 3", [2, 1, 2, 2, 1, 2]),
        ("x^2 %% 5", [1, 4, 1, 4, 1, 1]),
        ("3 * x %/% 2", [0, 3, 6, 9, 15, 24]),
        ("pmax(x, z, 6)", [9, 6, 6, 7, 12, 16]),
        ("pmin(10, x, z, 2 * x)", [1, 1, 4, 3, 10, 2]),
        ("ifelse(no=z, yes=0, test=x > 4)", [9, 1, 5, 0, 0, 0]),
        ("log(x, base=2)", np.log2(X)),
        ("round(center(x), digits=1)", [-5.8, -4.8, -2.8, 0.2, 4.2, 9.2]),
        ("scale(x, center=40, scale=10)", (X - 40) / 10),
        ("scale(x, 1, 1)", X - 1),
        ("scale(x, scale=FALSE)", X - X.mean()),
        ("scale(x)", (X - X.mean()) / X.std(ddof=1)),
        ("scale(x, center=FALSE)", 0.1057624 * X),
        ("scale(x, center=4)", 0.4574957 * (X - 4) / 3),
        ("poly(x, 2)[:, 1]", [0.4424977, 0.1896419, -0.2054454, -0.5215151, -0.4266942, 0.5215151]),
        ("cut(x, c(16, 1, 7), FALSE, TRUE, FALSE)", [1, 1, 1, 2, 2, 2]),
        ("cut(x, 3, labels=FALSE)", [1, 1, 1, 2, 2, 3]),
        ("cut(x, breaks=c(1, 7, Inf), labels=c(5, 6), include.lowest=TRUE)", [5, 5, 5, 5, 6, 6]),
        ("cut(x, bins=[0, 7, 20], labels=[5, 6], right=False)", [5, 5, 5, 6, 6, 6]),
        ("qcut(x, 3, labels=False)", [0, 0, 1, 1, 2, 2]),
        ("factor(g, c('c', 'b', 'a'), c(7, 8, 7))", [7, 8, 7, 7, 8, 7]),
        ("factor(x > 4, labels=c(7, 8))", [7, 7, 7, 8, 8, 8]),
    ],
)
def test_an_expression_has_rs_value(written, expected):
    assert_allclose(evaluate(written).astype(float), expected, atol=1e-6)


def test_dates_may_be_listed_as_text():
    days = pd.date_range("2020-01-01", periods=3).to_numpy()
    assert evaluate("x %in% c('2020-01-01', '2020-01-03')", days).tolist() == [True, False, True]


@given(st.lists(st.integers(-5, 20), min_size=1, max_size=6))
def test_pmax_and_pmin_use_every_argument(numbers):
    written = ", ".join(map(str, numbers))
    assert_allclose(evaluate(f"pmax(x, {written})"), X.clip(min=max(numbers)))
    assert_allclose(evaluate(f"pmin({written}, x)"), X.clip(max=min(numbers)))


@pytest.mark.parametrize(
    "written",
    [
        "standardize(x, False, True, 1)",
        "bs(x, None, [3, 8], 2, True, 0, 20)",
        "bs(x, 5, [3, 8])",
        "cr(x, None, [3, 8], 0, 20)",
        "cc(x, 3, None, 0, 20, 'center')",
    ],
)
def test_arguments_come_in_patsys_order(written):
    assert_allclose(
        evaluate(written).squeeze(),
        np.squeeze(patsy.dmatrix(f"0 + {written}", {"x": X})),
        atol=1e-9,
    )


def test_knots_are_placed_within_the_bounds_as_in_r():
    bounds = "lower_bound=2, upper_bound=11"
    assert_allclose(evaluate(f"bs(x, 5, {bounds})"), evaluate(f"bs(x, knots=c(4, 7), {bounds})"))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("sqrt(x, z)", "only one argument"),
        ("np.log(x, 2)", "only one argument"),
        ("np.maximum(x, z, x)", "only 2 arguments"),
        ("exp(x, where=z > 2)", "only one argument"),
        ("np.clip(x, 0, 1, z)", "overwrite"),
        ("pmax(x, z, na.rm=TRUE)", "na_rm"),
        ("ns(x, Boundary.knots=c(0, 9))", "Boundary_knots.*takes x, df, knots"),
        ("cr(x, cyclic=True)", "cyclic"),
        ("sum(x, z)", r"I\(a \+ b\)"),
        ("max(x, 0)", "pmax"),
        ("as.numeric(x)", "not defined"),
        ("center(x, 40)", "too many"),
        ("ifelse(g, 1, 0)", "must be numeric"),
        ("standardize(x, center=40)", "True or False, not 40"),
        ("scale(x, center=z)", "take a number"),
        ("poly(x, 2, 3)", "raw= must be True or False"),
        ("bs(x, df=9, knots=[3])", "does not match"),
        ("ns(x, df=9, knots=[3])", "does not match"),
        ("qcut(x, [0.25, 0.5, 0.75])", "from 0 to 1"),
        ("qcut(x, 3, ['a', 'b'])", "one for each group"),
        ("factor(g, labels=c('u', 'v'))", "one for each level: 'a', 'b', 'c'"),
        ("factor(g, c('a', 'b'))", "omits 'c'"),
        ("C(g, Sum, 2)", "must be a list"),
        ("C(g, Helmert(scale=True))", "scale"),
    ],
)
def test_an_argument_that_is_not_understood_is_an_error(written, message):
    with pytest.raises(RieszError, match=message):
        evaluate(written)


@pytest.mark.parametrize(
    "written",
    [
        "C(k, Treatment(1))",
        "C(g, Treatment('west'))",
        "C(k, Sum)",
        "C(g, Sum('east'))",
        "C(k, Helmert)",
        "C(k, Diff)",
        "C(k, Poly)",
        "C(g, Poly([1, 2, 9]))",
        "C(g, Sum, levels=['west', 'east', 'north'])",
        "C(g, [[1, 0], [0, 2], [3, 3]])",
    ],
)
def test_contrasts_have_patsys_labels_and_coefficients(data, result, written):
    design = patsy.dmatrix(written, data, return_type="dataframe")
    expected = np.linalg.lstsq(design, result.scores.iloc[:, 0] + result.params.iloc[0])[0]
    found = result.project(written).params
    assert_allclose(found, expected, atol=1e-8)
    suffixes = [name.removeprefix(written).strip("[]") for name in design.columns[1:]]
    assert list(found.index[1:]) == [f"{written}[{suffix}]" for suffix in suffixes]


def test_numeric_levels_may_be_quoted(result):
    quoted = result.project("C(k, Treatment('2'), levels=['4', '3', '2', '1', '0'])").params
    assert_allclose(quoted, result.project("C(k, Treatment(2))").params.iloc[[0, 4, 3, 2, 1]])


def test_rs_names_of_contrasts_and_a_fit_with_them_pickles(data, result):
    theirs = result.project("C(k, contr.helmert)").params
    assert_allclose(theirs, result.project("C(k, Helmert)").params)
    fit = dml("y ~ ate(d) | C(k, Diff()) + np.exp(x) + I(g %in% 'east')", data, repeats=1)
    assert pickle.loads(pickle.dumps(fit)).params.equals(fit.params)


def test_a_function_that_shares_a_columns_name_is_kept_only_where_it_is_called(data):
    secret = "a token that the fit never reads"

    def x(values):
        return values**3 if secret else values

    fit = dml("y ~ ate(d) | x", data)
    assert secret.encode() not in pickle.dumps(fit)
    called = dml("y ~ ate(d) | x + x(x)", data)
    assert_allclose(called.params, dml("y ~ ate(d) | x + I(x**3)", data).params)


def test_membership_and_labels_in_a_functional(data):
    def by(written):
        return dml(f"y ~ ate(d, by={written}) | x + C(k)", data, repeats=1).params

    assert_allclose(by("k %in% c(3, 4)"), by("k > 2"))
    labelled = by("factor(k > 2, c(TRUE, FALSE), c('many', 'few'))")
    assert_allclose(labelled, by("k > 2")[::-1])
    assert labelled.index[0].endswith("=many]")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y.diff() ~ ate(d) | x", r"a difference a column first"),
        ("y ~ ate(d) | log(k + 1).shift(-1)", r"a difference a column first"),
        ("y ~ ate(d) | lag(x)", r"a difference a column first"),
        ("y ~ ate(d) | I(1 / k)", r"k = 0\. Drop such rows"),
        ("y ~ ate(d) | cut(k, c(0, 2, 4))", r"k = 0\. The breaks must cover"),
        ("y ~ ate(d) | k %in% c(1, 2)", r"Write I\(k %in% c\(1, 2\)\)"),
        ("y ~ ate(d) | I(g %in% c('east', 'North'))", "Did you mean 'north'"),
        ("y ~ ate(d) | flex(x, df=3)", "take only terms"),
        ("y ~ ate(C(d, Treatment(1))) | x", "ref="),
        ("y ~ ate(factor(d, levels=c(1, 0))) | x", "ref="),
        ("y ~ ate(firm) | x", "at most 50 levels, but 'firm' has 100. Merge"),
    ],
)
def test_a_message_names_the_true_cause(data, formula, message):
    with pytest.raises(RieszError, match=message):
        dml(formula, data.assign(firm=pd.Categorical(data.index % 100)))


def test_an_unknown_functional_is_shown_every_known_one(data):
    with pytest.raises(RieszError) as error:
        dml("y ~ xyzzy(d) | x", data)
    assert all(repr(name) in str(error.value) for name in REGISTRY)


@pytest.mark.parametrize(
    "term", ["I(x.diff() > 0)", "ifelse(0 < z / z, x, 0)", "I(x.shift() %in% c(1, 2))"]
)
def test_an_undefined_value_is_not_compared_as_false(term):
    rng = np.random.default_rng(0)
    y, x, d, z = *rng.standard_normal((2, 200)), *rng.integers(0, 2, (2, 200))
    with pytest.raises(RieszError, match="comparison is undefined"):
        dml(f"y ~ ate(d) | {term}", {"y": y, "x": x, "d": d, "z": z})
