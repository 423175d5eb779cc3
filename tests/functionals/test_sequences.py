"""Treatments over time, against the g-formula and linear models that can be solved by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rieszreg import DataError, FormulaError, OverlapError, dml

TWO = "y ~ sequence(d1, [s2], d2{}) | x"


def linear(seed=0, n=1500):
    """d1 adds 0.5 + 0.8 + 0.4, d2 adds 0.7 + 0.6, and d3 adds 1."""
    rng = np.random.default_rng(seed)
    x, a, b, c, u, v, e = rng.standard_normal((7, n))
    d1 = 1 * (0.4 * x + a > 0)
    s2 = 0.8 * d1 + 0.5 * x + u
    d2 = 1 * (0.4 * s2 + 0.6 * d1 + b > 0.5)
    s3 = 0.6 * d2 + 0.5 * s2 + v
    d3 = 1 * (0.3 * s3 + d2 + c > 0.7)
    y = 0.5 * d1 + 0.7 * d2 + d3 + s2 + s3 + x + e
    columns = {"y": y, "x": x, "d1": d1, "s2": s2, "d2": d2, "s3": s3, "d3": d3}
    return pd.DataFrame(columns | {"w": rng.uniform(0.5, 2, n), "school": np.arange(n) // 15})


def g_formula(data, first, second):
    began = data[data.d1 == first]
    kept = began[began.d2 == second]
    means = (kept.y * kept.w).groupby(kept.s2).sum() / kept.w.groupby(kept.s2).sum()
    return np.average(began.s2.map(means), weights=began.w)


@pytest.mark.parametrize(("plan", "ref"), [([1, 1], [0, 0]), ([1, 0], [0, 1]), ([1, 1], [1, 0])])
def test_a_discrete_control_gives_the_g_formula(plan, ref):
    data = linear().assign(s2=lambda f: 1 * (f.s2 > 0.4))
    result = dml(f"y ~ sequence(d1, [s2], d2, plan={plan}, ref={ref}) | 1", data, weights="w")
    expected = g_formula(data, *plan) - g_formula(data, *ref)
    assert abs(result.params.item() - expected) < 0.1 * result.bse.item()


def test_a_ratio_divides_the_two_plans_means():
    data = linear().assign(s2=lambda f: 1 * (f.s2 > 0.4), y=lambda f: f.y + 12, w=1.0)
    result = dml("y ~ sequence(d1, [s2], d2, scale='ratio') | 1", data)
    expected = g_formula(data, 1, 1) / g_formula(data, 0, 0)
    assert abs(result.params.item() - expected) < 0.1 * result.bse.item()


@pytest.mark.parametrize(("more", "truth"), [("", 4.0), (", plan=[0, 1, 1]", 2.3)])
def test_three_periods_count_the_paths_through_later_controls(more, truth):
    result = dml(f"y ~ sequence(d1, [s2], d2, [s3], d3{more}) | x", linear(n=4000))
    assert abs(result.params.item() - truth) < 3 * result.bse.item() < 0.5


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([{}, {"cluster": "school"}, {"weights": "w"}]))
def test_a_constant_in_the_outcome_changes_nothing(seed, options):
    data = linear(seed, 600)
    plain, raised = (dml(TWO.format(""), data.assign(y=data.y + k), **options) for k in (0, 1000))
    assert_allclose([raised.params, raised.bse], [plain.params, plain.bse], rtol=1e-4)


def test_labels_give_the_same_estimate_and_results_pickle():
    data = linear(n=600)
    labelled = data.assign(d1=data.d1.map({0: "no", 1: "yes"}), d2=data.d2.map({0: "B", 1: "A"}))
    result = pickle.loads(pickle.dumps(dml(TWO.format(", ref=['no', 'B']"), labelled)))
    assert list(result.params.index) == ["sequence(d1, [s2], d2)[yes-A vs no-B]"]
    assert result.params.item() == pytest.approx(dml(TWO.format(""), data).params.item())
    assert result.diagnostics().balance["after"].abs().max() < 0.05


def test_job_corps_gives_the_doubly_robust_estimate_of_linear_models(shared_data):
    data = pd.read_csv(shared_data / "jobcorps.csv.gz")
    before, between = " + ".join(data.columns[1:29]), ", ".join(data.columns[29:36])
    formula = f"earny4 ~ sequence(trainy1, [{between}], trainy2) | {before}"
    result = dml(formula, data, dictionary="linear")
    assert_allclose([result.params.item(), result.bse.item()], [43.0, 5.1], atol=0.5)


@pytest.mark.parametrize(
    ("steps", "error", "words"),
    [
        ("d1", FormulaError, "end with another"),
        ("d1, d2, [s3]", FormulaError, "end with another"),
        ("d1, s2, d2", DataError, "goes in brackets"),
        ("d1, ['absent'], d2", FormulaError, "must list columns"),
        ("d1, [d3], d2, d3", FormulaError, "is a treatment"),
        ("d1, d1", FormulaError, "twice"),
        ("d1, d2, plan=[1]", FormulaError, "each of the 2"),
        ("d1, d2, plan=[1, 2]", DataError, "plan='2' is not a level"),
        ("d1, d2, plan=0", FormulaError, "are the same"),
        ("d1, d2, by=d2", FormulaError, "cannot hold 'd2' fixed"),
        ("d1, [s2], copy, d3, plan=[1, 0, 0]", DataError, "through period 2: 0 have"),
        ("d1, [s2], rule", OverlapError, r"\(period 2\)"),
    ],
)
def test_what_has_no_answer_is_refused(steps, error, words):
    data = linear(n=600).assign(copy=lambda f: f.d1, rule=lambda f: 1 * (f.s2 > 0.4))
    with pytest.raises(error, match=words):
        dml(f"y ~ sequence({steps}) | x", data)
