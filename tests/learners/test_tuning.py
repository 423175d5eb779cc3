"""Short cuts in tuning, against the whole problem or a known answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.formula.api import ols

from rieszreg import Lasso, dml
from rieszreg.learners import tuning
from rieszreg.learners.grams import Grams
from rieszreg.learners.training import Programs


def wide(n, p):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, p))
    x[:, 1:] += 0.5 * x[:, :-1]
    data = pd.DataFrame(x).add_prefix("x")
    formula = "y ~ ate(d) | " + " + ".join(data.columns)
    d = (x[:, 0] + rng.logistic(size=n) > 0).astype(int)
    return formula, data.assign(d=d, y=d + x[:, :5].sum(axis=1) + rng.standard_normal(n))


@pytest.mark.parametrize("penalty", ["auto", "cv", "plugin", "paper", 0.3])
def test_a_working_set_gives_the_lasso_on_all_columns(penalty, monkeypatch):
    formula, data = wide(500, 200)
    lasso = Lasso(penalty=penalty)
    options = {"riesz": lasso, "regression": lasso, "dictionary": "linear", "repeats": 1}
    quick = dml(formula, data, **options)
    monkeypatch.setattr(Grams, "has_roots", False)
    whole = dml(formula, data, **options)
    assert_allclose(quick.resid, whole.resid, atol=1e-7)
    assert_allclose(quick.riesz, whole.riesz, atol=1e-7)


def test_a_path_ends_before_it_selects_hundreds_of_idle_columns(monkeypatch):
    formula, data = wide(600, 600)
    counts, selected = [], tuning._selected

    def counting(*arguments):
        counts.append(selected(*arguments))
        return counts[-1]

    monkeypatch.setattr(tuning, "_selected", counting)
    early = dml(formula, data, riesz=Lasso(), dictionary="linear", repeats=1)
    most = max(counts)
    monkeypatch.setattr(tuning, "SMOOTH_SUPPORT", np.inf)
    monkeypatch.setattr(tuning, "DEAR_SUPPORT", np.inf)
    patient = dml(formula, data, riesz=Lasso(), dictionary="linear", repeats=1)
    assert_allclose(early.riesz, patient.riesz)
    assert 2 * most < max(counts)


def test_a_contrast_among_many_arms_weights_its_own_two_by_their_propensities():
    rng, n, arms = np.random.default_rng(0), 12_000, 6
    x = rng.integers(0, 2, n)
    chances = np.array([np.arange(2, 2 + arms), np.arange(2, 2 + arms)[::-1]]) / 27
    d = (rng.random(n)[:, None] > chances.cumsum(axis=1)[x]).sum(axis=1)
    data = pd.DataFrame({"x": x, "d": d, "y": d * x + 3 * x + rng.standard_normal(n)})
    result = dml("y ~ ate(d) | x", data, repeats=1)
    for arm in range(1, arms):
        truth = (1.0 * (d == arm) - (d == 0)) / chances[x, d]
        assert np.std(result.riesz.iloc[:, arm - 1] - truth) < 0.1 * truth.std()
    assert (np.abs(result.params - np.arange(1, arms) / 2) < 3 * result.bse).all()


def test_many_arms_written_without_products_have_the_errors_of_least_squares():
    rng, n = np.random.default_rng(0), 3000
    d = rng.integers(6, size=n)
    x = 0.3 * d + rng.standard_normal(n)
    data = pd.DataFrame({"d": d, "x": x, "y": d + x + rng.standard_normal(n)})
    result = dml("y ~ ate(d) | 0 + C(d) + x", data, dictionary="as_written", repeats=1)
    expected = ols("y ~ C(d) + x", data).fit(cov_type="HC1").bse.iloc[1:6]
    assert_allclose(result.bse, expected, rtol=0.01)
    assert result.riesz.iloc[:, -1].groupby(d).mean().iloc[1:5].abs().max() < 0.1


def test_a_path_gives_up_before_the_lasso_runs_out_of_rows(monkeypatch):
    formula, data = wide(150, 500)
    proofs, exclude = [], Programs._exclude
    monkeypatch.setattr(Programs, "_exclude", lambda *given: proofs.append(exclude(*given)))
    early = dml(formula, data, riesz=Lasso(), dictionary="linear", repeats=1)
    assert not proofs
    monkeypatch.setattr(tuning, "DEAR_SUPPORT", np.inf)
    patient = dml(formula, data, riesz=Lasso(), dictionary="linear", repeats=1)
    assert proofs
    assert_allclose(early.riesz, patient.riesz)
