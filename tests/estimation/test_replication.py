"""Published results, and other packages' on the same public data."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from rieszreg import Dantzig, Lasso, dml

PAPER = {"riesz": Dantzig("paper"), "regression": Dantzig("paper"), "dictionary": "as_written"}
CONTROLS = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]


@pytest.fixture(scope="module")
def sipp(shared_data):
    return pd.read_csv(shared_data / "sipp1991.csv")


@pytest.fixture(scope="module")
def fit_401k(sipp):
    degrees = dict.fromkeys(CONTROLS, 1) | {"age": 6, "inc": 8, "educ": 4, "fsize": 2}
    powers = [(v, k) for v, degree in degrees.items() for k in range(1, degree + 1)]
    terms = {f"{v}{k}": sipp[v].astype(float) ** k for v, k in powers}
    for (a, i), (b, j) in combinations(powers, 2):
        if a != b:
            terms[f"{a}{i}_{b}{j}"] = terms[f"{a}{i}"] * terms[f"{b}{j}"]
    x = pd.DataFrame(terms)
    data = sipp.join((x - x.mean()) / x.std())
    formula = f"net_tfa ~ ate(e401) | e401 * ({' + '.join(terms)})"

    def fit(rows, folds, **options):
        return dml(formula, data.query(rows), folds=folds, **PAPER | options)

    return fit


@pytest.mark.parametrize(
    ("quintile", "estimate", "se", "with_lasso"),
    [
        (1, 4500.33, 924.12, 4477.43),
        (2, 1051.60, 1501.03, 1119.06),
        (3, 5204.93, 1199.87, 4919.65),
        (4, 9515.58, 2141.92, 8837.39),
        (5, 19354.00, 7934.70, 14138.37),
    ],
)
def test_401k_quintiles_match_the_paper(fit_401k, quintile, estimate, se, with_lasso):
    result = fit_401k(f"quintile == {quintile}", "quintile_fold")
    assert result.table_facts["Dictionary size"] == "552"
    assert result.params.item() == pytest.approx(estimate, abs=0.02 * se)
    assert result.bse.item() == pytest.approx(se, rel=0.01)
    lasso = fit_401k(f"quintile == {quintile}", "quintile_fold", regression=Lasso("paper"))
    assert lasso.params.item() == pytest.approx(with_lasso, abs=0.02 * se)


def test_401k_whole_sample_is_near_the_paper(fit_401k):
    result = fit_401k("support == 1", "fold")
    assert result.nobs == 9869
    assert result.params.item() == pytest.approx(7607.95, abs=0.5 * 1394.92)


@pytest.fixture(scope="module")
def petrol(shared_data):
    data = pd.read_csv(shared_data / "petrol.csv")
    logs = np.log(data[["gas", "price", "income", "age", "distance"]])
    factors = data[["driver", "hhsize", "month", "prov", "year"]].astype("category")
    dummies = pd.get_dummies(factors, drop_first=True, dtype=float)
    w = ["age", "income", "I(age**2)", "I(income**2)", *dummies]
    terms = f"({' + '.join(w)}) * (price + I(price**2)) + urban + youngsingle + distance"
    return f"gas ~ deriv(price) | {terms}", data.assign(**logs).join(dummies)


@pytest.mark.parametrize(
    ("quintile", "elasticity"),
    [(None, -0.28), (1, -0.84), (2, -0.36), (3, -1.40), (4, -1.06), (5, -0.11)],
)
def test_petrol_elasticities_match_the_paper(petrol, quintile, elasticity):
    formula, data = petrol
    if quintile is None:
        result = dml(formula, data, folds="fold", **PAPER)
        assert result.bse.item() == pytest.approx(0.06, abs=0.005)
    else:
        result = dml(formula, data[data.quintile == quintile], folds="quintile_fold", **PAPER)
    assert result.params.item() == pytest.approx(elasticity, abs=0.01)


def test_smoking_and_birth_weight_agree_with_statsmodels_aipw(shared_data):
    from statsmodels.formula.api import ols, probit
    from statsmodels.treatment.treatment_effects import TreatmentEffect

    births = pd.read_stata(shared_data / "cattaneo2.dta")
    controls = "mmarried + mage + fbaby + medu + prenatal1"
    ours = dml(f"bweight ~ ate(mbsmoke) | {controls}", births)
    smokes = (births.mbsmoke == "Smoker").astype(int)
    selection = probit(f"smokes ~ {controls}", births.assign(smokes=smokes)).fit(disp=0)
    theirs = TreatmentEffect(ols(f"bweight ~ {controls}", births), smokes.to_numpy(), selection)
    expected = theirs.aipw(return_results=False)[0]
    assert list(ours.params.index) == ["ate(mbsmoke)[Smoker vs Nonsmoker]"]
    assert ours.params.item() == pytest.approx(expected, abs=ours.bse.item())

    doses = dml(f"bweight ~ ate(msmoke) | {controls}", births)
    levels = births.msmoke.cat.categories
    assert list(doses.params.index) == [f"ate(msmoke)[{k} vs {levels[0]}]" for k in levels[1:]]
    assert (doses.conf_int(joint=True)[1] < 0).all()


@pytest.mark.parametrize("functional", ["late(p401, e401)", "plr(e401)"])
def test_401k_agrees_with_doubleml(sipp, functional):
    from doubleml import DoubleMLData, DoubleMLIIVM, DoubleMLPLR

    forest = {"n_estimators": 25, "max_depth": 7, "min_samples_leaf": 5, "max_features": 4}
    mean = RandomForestRegressor(**forest, random_state=0)
    chance = RandomForestClassifier(**forest, random_state=0)
    if functional.startswith("late"):
        data = DoubleMLData(sipp, "net_tfa", "p401", CONTROLS, "e401")
        one_sided = {"always_takers": False, "never_takers": True}
        peer = DoubleMLIIVM(data, mean, chance, chance, subgroups=one_sided)
    else:
        peer = DoubleMLPLR(DoubleMLData(sipp, "net_tfa", "e401", CONTROLS), mean, chance)
    fold = np.random.default_rng(0).permutation(len(sipp)) % 5
    peer.set_sample_splitting(
        [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(5)]
    )
    peer.fit()
    formula = f"net_tfa ~ {functional} | {' + '.join(CONTROLS)}"
    # The search fits the long tail of assets more closely than a shallow forest can.
    lassos = {"dictionary": "additive", "riesz": Lasso(), "regression": Lasso()}
    for options, errors in ((lassos, 0.5), ({}, 1.0)):
        ours = dml(formula, sipp, **options)
        assert ours.params.item() == pytest.approx(peer.coef[0], abs=errors * ours.bse.item())
        assert ours.bse.item() == pytest.approx(peer.se[0], rel=0.15)
