"""Cross-fitting, the penalties and double robustness."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from statsmodels.formula.api import ols

from rieszreg import DML, Dantzig, Lasso, OverlapError, RieszError, dml
from rieszreg.datasets import simulate_binary

SIM = simulate_binary(1000, 4, seed=3)
DATA = SIM.data.assign(fold=np.arange(1000) % 4)
FORMULA = "y ~ ate(d) | x1 + x2 + x3 + x4"
SELECTORS = [Lasso, Dantzig]


@pytest.mark.parametrize("selector", SELECTORS)
def test_saturated_unpenalized_fit_is_horvitz_thompson_with_cell_means(selector):
    data = DATA.assign(g=pd.qcut(DATA.x1, 4, labels=False))
    unpenalized = {"riesz": selector(0), "regression": selector(0), "dictionary": "as_written"}
    result = dml("y ~ ate(d) | d * C(g)", data, folds="fold", **unpenalized)
    for k, held_out in data.groupby("fold"):
        train = data[data.fold != k]
        share = held_out.g.map(train.groupby("g").d.mean())
        weights = held_out.d / share - (1 - held_out.d) / (1 - share)
        means = train.groupby(["g", "d"]).y.mean()[zip(held_out.g, held_out.d, strict=True)]
        assert_allclose(result.riesz[held_out.index], weights, rtol=1e-6)
        assert_allclose(result.fittedvalues[held_out.index], means, atol=1e-6)


def test_estimate_and_error_are_those_of_the_doubly_robust_score():
    terms = "d * (x1 + x2 + x3 + x4)"
    options = {
        "riesz": Lasso(),
        "regression": Lasso(0),
        "dictionary": "as_written",
        "folds": "fold",
    }
    result = dml(f"y ~ ate(d) | {terms}", DATA, **options)
    parts = []
    for k, rows in DATA.groupby("fold"):
        predict = ols(f"y ~ {terms}", DATA[DATA.fold != k]).fit().predict
        effect = predict(rows.assign(d=1)) - predict(rows.assign(d=0))
        parts.append(effect + result.riesz[rows.index] * (rows.y - predict(rows)))
    score = pd.concat(parts).sort_index()
    assert result.params.item() == pytest.approx(score.mean())
    assert result.bse.item() == pytest.approx(score.sem())
    assert_allclose(result.scores["ate(d)"], score - score.mean(), atol=1e-8)


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("penalty", ["auto", "cv", "plugin", "paper", 0.01])
def test_every_penalty_learns_both_functions(selector, penalty):
    both = {"riesz": selector(penalty), "regression": selector(penalty)}
    result = dml(FORMULA, DATA, repeats=1, **both)
    assert result.params.item() == pytest.approx(SIM.truth["ate"], abs=3 * result.bse.item())
    assert result.bse.item() < 0.1
    assert np.mean((result.fittedvalues - SIM.oracle.regression) ** 2) < 0.25
    # The representer of an experiment, which ignores the controls, is the mark to beat.
    naive = (DATA.d - DATA.d.mean()) / DATA.d.var()
    errors = [np.mean((alpha - SIM.oracle.representer) ** 2) for alpha in (result.riesz, naive)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_dummy_with_no_treated_row_never_gives_a_wild_number(selector):
    rare = (DATA.d == 0) & (DATA.index < 12)
    data, formula = DATA.assign(rare=rare), FORMULA + " + rare"
    with pytest.raises(OverlapError, match="rare"):
        dml(formula, data, riesz=selector(1e-6))
    result = dml(formula, data, riesz=selector(), repeats=1)
    assert result.riesz.abs().max() < 30
    assert result.params.item() == pytest.approx(SIM.truth["ate"], abs=0.25)


@pytest.mark.parametrize("regression", [Lasso(), Dantzig(), Lasso(0.01), DummyRegressor()], ids=str)
def test_fitted_values_do_not_see_their_own_fold(regression):
    own = DATA.fold == 0
    options = {"folds": "fold", "regression": regression, "dictionary": "linear"}
    before = dml(FORMULA, DATA, **options)
    after = dml(FORMULA, DATA.assign(y=DATA.y + own), **options)
    change = after.fittedvalues - before.fittedvalues
    assert_allclose(change[own], 0, atol=1e-9)
    assert change[~own].mean() == pytest.approx(1 / 3, abs=0.05)


def test_the_seed_fixes_the_split_and_leaves_numpy_alone():
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    first, other = (dml(FORMULA, DATA, seed=seed).bse.item() for seed in (1, 2))
    assert DML.from_formula(FORMULA, DATA, seed=1).fit().bse.item() == first != other
    assert_allclose(np.random.get_state()[1], state)  # noqa: NPY002


def test_repeats_steady_the_estimate_and_add_their_spread():
    def fits(repeats):
        options = {"riesz": Lasso(), "repeats": repeats, "folds": 2}
        return [dml(FORMULA, DATA[:300], seed=seed, **options) for seed in range(10)]

    once, often = fits(1), fits(8)
    spreads = [np.std([fit.params.item() for fit in each]) for each in (once, often)]
    assert spreads[1] < 0.65 * spreads[0]
    assert once[0].bse.item() == pytest.approx(once[0].scores.sem().item())
    assert often[0].bse.item() > 1.005 * often[0].scores.sem().item()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds=1"),
        ({"folds": "fold", "repeats": 3}, "cannot redraw"),
        ({"repeats": 0}, "repeats=0"),
        ({"seed": None}, "seed=None"),
        ({"riesz": DummyRegressor()}, r"must be rieszreg\.Lasso"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(RieszError, match=message):
        dml(FORMULA, DATA, **options)


@pytest.mark.parametrize(
    ("wrong", "biased"),
    [({"regression": Lasso(1e6)}, "plug_in"), ({"riesz": Lasso(1e6)}, "weighting")],
)
def test_one_wrong_function_leaves_the_estimate_right(wrong, biased):
    sim = simulate_binary(20_000, 4, seed=5)
    row = dml(sim.formula, sim.data, **wrong).estimators().loc["ate(d)"]
    assert row.doubly_robust == pytest.approx(sim.truth["ate"], abs=2.5 * row.se)
    assert abs(row[biased] - sim.truth["ate"]) > 20 * row.se
