"""Bad input gets an error that names the cause, the value and the remedy."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers.study import FORMULA, fit, same, study

from rieszreg import DataError, FormulaError, RieszError, RieszWarning, SizeError, dml

pytestmark = pytest.mark.filterwarnings("error")
DATA = study()
ROW = DATA.index.to_series()


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ("x^2", r"I\(x\^2\)"),
        ("z + x**2", r"I\(x\*\*2\)"),
        ("log(k)^2", r"I\(log\(k\)\^2\)"),
        ("d * x^2", r"I\(x\^2\)"),
        ("(x + z)^0.5", r"Write I\("),
        ("x-k", "'x-k'.*not a range"),
        (". - log(k)", r"removes log\(k\)"),
        ("x#z + k", "a:b"),
        ("x ## z", r"a\*b"),
        ("k +\n x#z", "a:b"),
        ("i.g", r"C\(g\)"),
        ("x z", r"Join terms with \+"),
        ("x +", "term is missing"),
        ("x / 100", r"I\(x / 100\)"),
        ("log(x", "closing"),
        ("x | g | z", r"more than two '\|'"),
        ("xx", "no column 'xx'.*Did you mean 'x'"),
        ("K", "Did you mean 'k'"),
        (". - id", "no column 'id'"),
        ("sqr(k)", "Did you mean 'sqrt'"),
        ("x + y", "outcome 'y' is also among the controls"),
        ("I(y > 0):x", "outcome 'y' is also among the controls"),
        ("I(d - d.mean()):x", r"other rows.*center\(\)"),
        ("I(d - d.min()):x", "other rows"),
        ("I(d / d.max()):x", "other rows"),
        ("I(d.cumsum())", "other rows"),
        ("I(x * (d == d.max()))", "other rows"),
        ("frame.d:x", "outside the data"),
        ("I(x * frame['z'])", "outside the data"),
        ("I(x.fillna(0)) + I(x.isna())", "dropped before.*assign"),
        ("I(k & 4)", "conditions"),
        ("C(g, Treatment('south'))", "'east', 'north', 'west'"),
        ("I(x.mean())", "value for each row"),
    ],
)
def test_bad_controls(controls, message):
    with pytest.raises(FormulaError, match=message):
        fit(DATA, f"y ~ ate(d) | {controls}", context={"frame": DATA})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ ate(d)", r"lacks the '\|'.*'\| 1'"),
        ("y ~ ate(d) + x", r"lacks the '\|'"),
        ("ate(d) | x", "outcome"),
        ("y ~ d | x", "'d' is not a functional"),
        ("y ~ aet(d) | x", "no functional 'aet'.*Did you mean"),
        ("y ~ ate(D) | x", "Did you mean 'd'"),
        ("Y ~ ate(d) | x", "Did you mean 'y'"),
        ("y + k - 1 ~ ate(d) | x", "one outcome or several"),
        ("y + y ~ ate(d) | x", "outcome y twice"),
        ("y + ~ ate(d) | x", "outcome is missing"),
        ("y ~ ate(d, group=g) | x", "'group'.*takes d, ref, scale, to, tilt, by"),
        ("y ~ ate(d, by=y > 0) | x", "outcome 'y' is also in the functional"),
        ("y ~ ate(d, tilt=abs(y)) | x", "outcome 'y'"),
        ("y ~ ate(d, along=y) | x", "outcome 'y'"),
        ("y ~ ate(p) | x", r"'p' is continuous.*deriv\(p\)"),
        ("y ~ ate(d, ref=2) | x", "'2' is not a level of 'd'"),
        ("y ~ ate(d) | log(k - k.min())", "undefined.*k = 20.*log1p"),
        ("y ~ ate(d) | log(x)", r"log\(x\) is undefined.*x = -"),
        ("log(y) ~ ate(d) | x", r"log\(y\) is undefined.*y = -"),
        ("y ~ transport(k=k - 1) | log(k - 19)", r"counterfactual.*is undefined.*k = 19"),
        ("y ~ transport(g='south') | x", "'south'.*'east', 'north', 'west'"),
        ("y ~ transport(p=p.mean() + 0 * p) | x", "mixes rows"),
        ("y ~ deriv(p) | I(p > 1)", "step in p"),
        ("y ~ ate(d) | I(g == 'North')", "'g' with 'North'.*Did you mean 'north'"),
        ("y ~ ate(d, by=1 != g) | x", "'g' with 1.*'east'"),
        ("I(k == '30') ~ ate(d) | x", "'k' with '30'.*quotes"),
        ("g ~ ate(d) | x", "outcome 'g' must be numeric"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(RieszError, match=message):
        fit(DATA, formula)


def one_changed(name, value):
    return DATA[name].astype(object).mask(ROW == 7, value)


BAD_COLUMNS = {
    "thousands": ("k", [f"{k * 37:,}" for k in DATA.k], "'k' looks like numbers.*thousands="),
    "decimal commas": ("x", [f"{x:.1f}".replace(".", ",") for x in DATA.x], "'x'.*decimal="),
    "few decimal commas": ("x", np.where(DATA.x > 0, "12,5", "7,5"), "'x'.*'7,5'"),
    "n/a": ("k", one_changed("k", "n/a"), "'k'.*'n/a'.*na_values="),
    "a dot": ("d", one_changed("d", "."), r"'d'.*'\.'.*na_values="),
    "a word": ("x", one_changed("x", "refused"), "'x'.*'refused'"),
    "a value label": ("k", pd.Categorical(one_changed("k", "refused"), ordered=True), "'refused'"),
    "currency": ("k", [f"${k}" for k in DATA.k], "'k' looks like numbers"),
    "units": ("k", [f"{k} kg" for k in DATA.k], "'k' looks like numbers"),
    "dates": ("k", [f"2020-{k % 12 + 1}-{k // 12}" for k in DATA.k], "'k'.*to_datetime"),
    "text outcome": ("y", one_changed("y", "n/a"), "'y'.*'n/a'"),
    "case": ("d", np.where(ROW == 7, "Yes", np.where(DATA.d, "yes", "no")), "'d'.*only by case"),
    "spaces": ("d", np.where(ROW == 7, "no ", np.where(DATA.d, "yes", "no")), "'no '.*replace"),
    "case in a control": ("g", one_changed("g", "West"), "'g'.*only by case"),
    "wide letters": ("g", one_changed("g", "ｗｅｓｔ"), "'g'.*typography"),
    "a full stop": ("g", one_changed("g", "west."), r"'west\.'.*typography"),
    "typeset minus": ("x", [f"{x:.3f}".replace("-", "−") for x in DATA.x], "such as '−"),
    "no order": ("d", np.where(DATA.d, "cash", "voucher"), "'d'.*no order.*ref="),
    "one level": ("d", 1, "'d' has one level"),
    "small arm": ("d", ROW < 3, "d = 1 has 3"),
    "infinite control": ("x", one_changed("x", np.inf).astype(float), "'x' holds infinite"),
    "infinite outcome": ("y", one_changed("y", -np.inf), "'y' holds infinite"),
    "huge": ("x", DATA.x * 1e200, "x has values of size.*units"),
    "tiny": ("x", DATA.x * 1e-200, "x has values of size.*units"),
    "huge outcome": ("y", DATA.y * 1e200, "'y' has values of size"),
    "all missing": ("z", np.nan, "No rows are left.*'z' lacks 240"),
    "constant outcome": ("y", 2.5, "'y' is 2.5 in every row"),
    "outcome again": ("z", np.exp(DATA.y), "'z' is the outcome 'y'"),
    "lists": ("z", [[1]] * len(DATA), "'z' holds values such as"),
    "complex": ("z", DATA.z * 1j, "'z' holds values such as"),
}


@pytest.mark.parametrize("fault", BAD_COLUMNS)
def test_bad_columns(fault):
    name, values, message = BAD_COLUMNS[fault]
    with pytest.raises(DataError, match=message):
        fit(DATA.assign(**{name: values}))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("person", ROW),
        ("person", np.random.default_rng(0).permutation(len(DATA)) + 1001),
        ("person", [f"P-{row}" for row in ROW]),
        ("Unnamed: 0", ROW * 3),
    ],
)
def test_an_identifier_taken_in_by_the_dot(name, values):
    data = DATA.assign(**{name: values})
    with pytest.raises(DataError, match=f"'{name}'.*identifier"):
        fit(data, "y ~ ate(d) | .")
    assert same(fit(data, f"y ~ ate(d) | . - `{name}`"), fit(DATA, "y ~ ate(d) | ."))


def test_a_name_like_an_identifier_brings_advice_and_blocks_nothing():
    data = DATA.assign(hhid=ROW * 7919 % 100)
    with pytest.warns(RieszWarning, match="'hhid'.*identifier"):
        dotted = fit(data, "y ~ ate(d) | .")
    assert same(dotted, fit(data, "y ~ ate(d) | . + hhid"))


@pytest.mark.parametrize(
    ("values", "message"), [(DATA.k + 1e15, "rounding"), (DATA.p * 1e300, "size")]
)
def test_a_continuous_treatment_beyond_floating_point(values, message):
    with pytest.raises(DataError, match=f"'p'.*{message}"):
        fit(DATA.assign(p=values), "y ~ deriv(p) | x")


def test_a_shift_from_a_sample_to_itself():
    with pytest.raises(FormulaError, match="with itself"):
        fit(DATA, "y ~ dist_shift(to=other, base=other) | x", context={"other": DATA[::2]})


def test_a_stored_square_of_the_treatment():
    with pytest.raises(RieszError, match="'psq'"):
        fit(DATA.assign(psq=DATA.p**2), "y ~ deriv(p) | x + psq")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "x"}, "'x' hold a negative value"),
        ({"weights": 0 * ROW}, "all zero"),
        ({"weights": "g"}, "'g' must be numeric"),
        ({"weights": "pp"}, "Did you mean 'p'"),
        ({"weights": np.ones(7)}, "7 values.*240 rows"),
        ({"weights": DATA.p[1:]}, "index of weights="),
        ({"cluster": 0 * ROW}, "one cluster"),
        ({"cluster": ROW % 4, "folds": 5}, r"more folds \(5\) than clusters \(4\)"),
        ({"cluster": ["g", "k", "d"]}, "one or two"),
        ({"dictionary": "full"}, "'auto' or 'additive' or 'linear'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RieszError, match=message):
        fit(DATA, **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.concat([DATA, DATA.x], axis=1), "2 columns named 'x'"),
        (DATA[:0], "No rows are left"),
        (DATA[:6], "Only 6 rows"),
        (DATA.to_numpy(), "not ndarray"),
        ("study.csv", "Read a file with pandas"),
        (DATA.to_dict("list") | {"d": [0, 1]}, "'d'.*one value a row"),
    ],
)
def test_bad_frames(data, message):
    with pytest.raises(DataError, match=message):
        fit(data)


@pytest.fixture(scope="module")
def large():
    wide = np.random.default_rng(0).standard_normal((len(DATA), 300))
    tall = pd.concat([DATA] * 210, ignore_index=True)
    return {
        "wide": DATA.join(pd.DataFrame(wide).add_prefix("v")),
        "tall": tall.assign(firm=tall.index % 50_000),
    }


def first(count, separator):
    return separator.join(f"v{i}" for i in range(count))


TOO_LARGE = {
    "flex": ("wide", f"flex({first(300, ', ')})"),
    "flex, once expanded": ("wide", f"flex({first(110, ', ')})"),
    "power": ("wide", f"({first(300, ' + ')})**99999"),
    "product": ("wide", first(60, " * ")),
    "levels": ("tall", "C(firm):x"),
    "levels with contrasts": ("tall", "C(firm, Helmert):x"),
    "crossed levels": ("tall", "C(firm % 200):C(k)"),
    **{
        call: ("wide", call)
        for call in (
            *(f"{name}(x, df=10**9)" for name in ("bs", "ns", "cr", "cc")),
            *(f"{name}(x, 10**9)" for name in ("poly", "cut", "qcut")),
            "bs(x, degree=10**6)",
            "te(bs(x, 200), bs(z, 200), bs(p, 200))",
        )
    },
    "nesting": ("wide", "(" * 5_000 + "x" + ")" * 5_000),
    "nested calls": ("wide", "I(" * 5_000 + "x" + ")" * 5_000),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_dictionary_too_large_is_refused_before_it_is_built(case, large):
    frame, controls = TOO_LARGE[case]
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(SizeError, match=r"limit of|more than \d+"):
            dml(f"y ~ ate(d) | {controls}", large[frame])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6
    assert time.process_time() - start < 5


@pytest.mark.parametrize("formula", ["y ~ ate(d) | I({})", "y ~ ate(d, tilt={}) | x"])
@pytest.mark.parametrize("count", [600, 20_000])
def test_an_endless_expression(formula, count):
    with pytest.raises(FormulaError):
        fit(DATA, formula.format(" + ".join(["p"] * count)))


def test_the_limit_on_columns_can_be_raised():
    with pytest.raises(SizeError, match=r"limit of 10.*max_columns="):
        fit(DATA, FORMULA, max_columns=10)
    assert same(fit(DATA, FORMULA, max_columns=100), fit(DATA))


@pytest.mark.parametrize(
    ("option", "remedy"),
    [("clusters", "mean 'cluster'"), ("vce", "mean 'cluster'"), ("by", "inside its parentheses")],
)
def test_an_unknown_option_is_named(option, remedy):
    with pytest.raises(RieszError, match=f"{option}= is not an option.*{remedy}"):
        dml(FORMULA, DATA, **{option: "g"})
