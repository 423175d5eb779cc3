"""What the dictionary holds, on observed and on counterfactual rows. patsy is the oracle."""

import numpy as np
import patsy
import pytest
from helpers.study import fit, same, study
from scipy.linalg import orth

from rieszreg import Lasso
from rieszreg.dictionary.additions import stored_powers
from rieszreg.dictionary.matrices import dense

pytestmark = pytest.mark.filterwarnings("error")
DATA = study().assign(
    h=lambda data: np.array(list("abcd"))[data.index % 4],
    flag=lambda data: data.z > 0,
    state=lambda data: (data.k // 25).astype("category"),
    firm=lambda data: data.index // 3,
    **{"my col": lambda data: data.z * data.k},
)
NAMES = {
    "np": np,
    "knots": [-0.5, 0.5],
    "cube": lambda values: values**3,
    "contrast": np.array([[1.0], [0.0], [3.0]]),
    "theirs": patsy.Sum(),
}


def matrix(formula, changes=None, **options):
    """b(X), as rows by columns."""
    member = fit(DATA, formula, context=NAMES, **options)._pools[0].members[0]
    dictionary, rows = member.study.dictionary, member.study.pilot_rows
    static = dictionary.static.matrix(rows, len(DATA))
    return dense(dictionary.product(dictionary.moved(rows, changes or {}), static)).T


def patsy_matrix(controls, *frames):
    environment = patsy.EvalEnvironment([NAMES])
    design = patsy.dmatrix(controls, DATA, eval_env=environment).design_info
    return np.vstack([patsy.build_design_matrices([design], frame)[0] for frame in frames])


def span(columns):
    size = np.linalg.norm(columns, axis=0)
    basis = orth(columns / np.where(size > 0, size, 1), rcond=1e-10)
    return basis @ basis.T


PATSY = [
    'd + Q("my col") + I(x * z) + np.log(k) + cube(x)',
    "d * (center(x) + standardize(z) + scale(k))",
    "center(d):x + standardize(d)",
    "(d + x + g)**2",
    "(d + x + g + h)**3 - g:h",
    "d * flag * state",
    "d + g / x + h / g",
    "d + g:h",
    "d + x:g:h",
    "d + x + x:g + z:h",
    "d:g + d:x",
    "C(d):g:h + h",
    "0 + C(d) + g + h",
    "d + g:x - 1",
    "0 + d:x + g:h + flag",
    "d + bs(x, df=5) + d:bs(z, knots=knots, degree=2)",
    "0 + d + bs(x, df=6, include_intercept=True)",
    "d:bs(x, df=4, lower_bound=-9, upper_bound=9) + d:bs(z, df=2, degree=1)",
    "d + d:cr(x, df=4) + cc(z, df=3)",
    "d + cr(x, df=4, constraints='center') + cr(z, knots=knots)",
    "d + te(cr(x, df=3), cr(z, df=3))",
    "d * C(g, Treatment('north'))",
    "d * C(g, Treatment(reference='west'))",
    "d * C(g, Treatment(1))",
    "d * C(k // 25, Treatment(2))",
    "d * C(g, Sum) + C(h, Helmert) + C(state, Diff)",
    "d * C(h, Poly) + C(g, Sum(omit='east'))",
    "d * C(h, Poly([1, 2, 5, 10])) + C(g, Helmert())",
    "d * C(g, levels=['west', 'east', 'north'])",
    "d * C(g, contrast) + C(h, theirs)",
    "d + C(firm) + d:x",
    "d + (x + g):(z + h)",
    "d + (0 + k) + x",
]


@pytest.mark.parametrize("controls", PATSY)
def test_as_written_spans_patsys_columns_in_both_arms(controls):
    formula = f"y ~ ate(d) | {controls}"
    ours = np.vstack([matrix(formula, {"d": d}, dictionary="as_written") for d in (0, 1)])
    theirs = patsy_matrix(controls, DATA.assign(d=0), DATA.assign(d=1))
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(span(ours), span(theirs), atol=1e-7)


@pytest.mark.parametrize("controls", [c for c in PATSY if "C(g" in c or "C(k" in c])
def test_contrasts_give_patsys_very_columns(controls):
    """A lasso depends on the coding as well as on the span."""
    ours = matrix(f"y ~ ate(d) | {controls}", dictionary="as_written")
    theirs = patsy_matrix(controls, DATA)
    assert np.abs(ours[:, :, None] - theirs[:, None]).max(axis=0).min(axis=0).max() < 1e-9


@pytest.mark.parametrize("controls", PATSY)
def test_the_default_dictionary_holds_what_is_written(controls):
    ours, theirs = matrix(f"y ~ ate(d) | {controls}"), patsy_matrix(controls, DATA)
    if "C(firm)" in controls:  # its levels are small, so they are absorbed and have no columns
        assert "firm fixed effects" in fit(DATA, f"y ~ ate(d) | {controls}").table_facts
        ours = np.hstack([ours, patsy_matrix("C(firm)", DATA)])
    np.testing.assert_allclose(span(ours) @ theirs, theirs, atol=1e-6)


def test_the_linear_dictionary_is_the_controls_in_each_arm():
    ours = matrix("y ~ ate(d) | x + z + g", dictionary="linear")
    np.testing.assert_allclose(span(ours), span(patsy_matrix("d * (x + z + g)", DATA)), atol=1e-9)


def test_only_continuous_controls_bend():
    def added(controls):
        formula = f"y ~ ate(d) | {controls}"
        return matrix(formula).shape[1] - matrix(formula, dictionary="linear").shape[1]

    assert added("x + z") == 2 * 2 * 3
    assert added("flag + g + bs(x)") == 0


def test_spline_and_polynomial_spans():
    def ours(term):
        return span(matrix(f"y ~ ate(d) | d + {term}", dictionary="as_written"))

    for term, oracle in {
        "bs(x)": "bs(x, df=6)",
        "ns(x, 3)": f"cr(x, knots={DATA.x.quantile([1 / 3, 2 / 3]).tolist()})",
        "poly(x, 3)": "x + I(x**2) + I(x**3)",
        "poly(x, 2, raw=TRUE)": "x + I(x**2)",
    }.items():
        np.testing.assert_allclose(ours(term), span(patsy_matrix(f"d + {oracle}", DATA)), atol=1e-8)


@pytest.mark.parametrize("term", ["bs(p)", "ns(p)", "cr(p)"])
def test_splines_continue_in_a_straight_line_past_the_data(term):
    beyond = DATA.p.max() + np.linspace(0, 1, len(DATA))
    columns = matrix(f"y ~ deriv(p) | {term}", {"p": beyond}, dictionary="as_written")
    np.testing.assert_allclose(np.diff(columns, 2, axis=0), 0, atol=1e-10)
    assert np.ptp(columns, axis=0).max() > 0.1


@pytest.mark.parametrize("term", ["I(p**2)", "poly(p, 2)", "I(center(p)**2)", "I(scale(p)^2)"])
def test_transformed_terms_move_with_the_treatment(term):
    data = DATA.assign(y=DATA.p**2 + np.log(DATA.p) + 1e-6 * DATA.z)
    formula = f"y ~ deriv(p) + transport(p=p + 0.05) | p + log(p) + {term} + x"
    result = fit(data, formula.replace("p + log(p) + poly", "log(p) + poly"), **UNPENALIZED)
    p = DATA.p
    truth = [(2 * p + 1 / p).mean(), (0.1 * p + 0.05**2 + np.log1p(0.05 / p)).mean()]
    np.testing.assert_allclose(result.params, truth, rtol=1e-4)


UNPENALIZED = {"dictionary": "as_written", "regression": Lasso(penalty=0)}


def test_keep_leaves_a_term_unpenalized():
    heavy = {"dictionary": "linear", "regression": Lasso(penalty=1e6)}
    kept, penalized = (fit(DATA, f"y ~ ate(d) | {x} + z", **heavy) for x in ("keep(x)", "x"))
    assert abs(kept.resid.corr(DATA.x)) < 0.05 < 0.3 < penalized.resid.corr(DATA.x)


def test_a_parabola_in_calendar_years_is_found():
    year = 1990 + DATA.k // 4
    data = DATA.assign(year=year, y=(year - 2007) ** 2 / 10 + DATA.z)
    result = fit(data, "y ~ ate(d) | year + I(year**2)", dictionary="linear")
    assert result.resid.std() < 1.1


def test_only_exact_powers_count_as_stored_ones():
    age, x = DATA.k.to_numpy("int8"), DATA.x.to_numpy()
    rows = {
        "age": age,
        "square": (age**2.0 / 100).astype("float32"),
        "fourth": -(age**4.0),
        "nearly": age**2.0 + 50 * x,
        "far": 1e9 + x,
        "copy": 1e9 + x,
        "dummy": 1 * (x > 0),
        "same dummy": 1 * (x > 0),
    }
    assert stored_powers(rows, list(rows)) == {"square": "age", "fourth": "age"}


def test_a_stored_square_equals_a_written_one():
    expected = fit(DATA, "y ~ ate(d) | x + k + I(k**2)")
    assert same(fit(DATA.assign(ksq=DATA.k**2), "y ~ ate(d) | x + k + ksq"), expected)
