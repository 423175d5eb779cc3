"""scikit-learn estimators as the regression."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

from rieszreg import RieszError, dml
from rieszreg.datasets import simulate_binary, simulate_continuous

SIM = simulate_binary(1000, 2, seed=2)
DATA = SIM.data.assign(fold=np.arange(1000) % 2, w=np.exp(SIM.data.y / 3))
FORMULA = "y ~ ate(d) | x1 + x2"
FOREST = RandomForestRegressor(20, min_samples_leaf=5)
BOOSTING = GradientBoostingRegressor(n_estimators=40, learning_rate=0.2)
PIPELINE = make_pipeline(PolynomialFeatures(), StandardScaler(), LinearRegression())


@pytest.mark.parametrize("learner", [FOREST, BOOSTING, PIPELINE], ids=["forest", "boost", "pipe"])
def test_learners_recover_the_effect_and_are_left_unfitted(learner):
    result = dml(FORMULA, DATA, regression=learner, repeats=1)
    assert result.params.item() == pytest.approx(SIM.truth["ate"], abs=3 * result.bse.item())
    assert 0.9 < result.resid.std() < 1.25  # below the noise, they would not be out of fold
    assert not hasattr(learner, "n_features_in_")


def test_the_seed_reaches_a_learner_inside_a_pipeline():
    options = {"regression": make_pipeline(StandardScaler(), FOREST), "folds": "fold"}
    first, again, other = (dml(FORMULA, DATA, seed=s, **options).params.item() for s in (1, 1, 2))
    assert first == again != other
    assert FOREST.random_state is None


@pytest.mark.parametrize(
    "learner",
    [
        LinearRegression(),
        make_pipeline(StandardScaler(), LinearRegression()),
        TransformedTargetRegressor(LinearRegression(), transformer=StandardScaler()),
        GridSearchCV(LinearRegression(), {"fit_intercept": [True]}, cv=2),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_weights_reach_the_learner(learner):
    result = dml(FORMULA, DATA, regression=learner, folds="fold", weights="w")
    train, test, x = DATA[DATA.fold == 1], DATA[DATA.fold == 0], ["d", "x1", "x2"]
    expected = LinearRegression().fit(train[x], train.y, train.w).predict(test[x])
    assert_allclose(result.fittedvalues[test.index], expected, atol=1e-8)


def test_a_classifier_gives_probabilities():
    data = DATA.assign(y=np.where(DATA.y > 0, "yes", "no"))
    result = dml(FORMULA, data, regression=LogisticRegression(), folds="fold")
    train, test, x = data[data.fold == 1], data[data.fold == 0], ["d", "x1", "x2"]
    expected = LogisticRegression().fit(train[x], train.y).predict_proba(test[x])[:, 1]
    assert_allclose(result.fittedvalues[test.index], expected, atol=1e-3)
    assert result.params.item() == pytest.approx(dml(FORMULA, data).params.item(), abs=0.03)


@pytest.mark.parametrize("learner", [FOREST, BOOSTING], ids=["forest", "boosting"])
def test_trees_have_a_useful_derivative(learner):
    sim = simulate_continuous(1500, 2, seed=0)
    row = dml(sim.formula, sim.data, regression=learner, repeats=1).estimators().iloc[0]
    assert row.plug_in == pytest.approx(1, abs=0.2)  # a narrow difference would find steps flat
    assert row.doubly_robust == pytest.approx(1, abs=3 * row.se)
    assert row.se < 0.07


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (KNeighborsRegressor(), {"weights": "w"}, "cannot take sampling weights"),
        (make_pipeline(KNeighborsRegressor()), {"weights": "w"}, "cannot take sampling weights"),
        (LogisticRegression(), {}, "two values"),
        (LinearSVC(), {}, "predict_proba"),
        (RandomForestRegressor, {}, "not an estimator"),
        (RandomForestRegressor(-1), {}, "could not be fitted"),
        (KNeighborsRegressor(5000), {}, "could not predict"),
    ],
)
def test_unusable_learners_are_refused(learner, options, message):
    with pytest.raises(RieszError, match=message):
        dml(FORMULA, DATA, regression=learner, **options)
