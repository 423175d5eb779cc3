"""Nuisances with a link, with rows of their own, and in a system, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from rieszreg import Lasso, dml
from rieszreg.estimand.average import LinearFunctional
from rieszreg.estimand.design import OUTCOME, Design, nuisances_of
from rieszreg.estimand.registry import REGISTRY, Entry
from rieszreg.functionals.discrete import difference
from rieszreg.inference.scores import Solved
from rieszreg.learners.nuisances import AS_OBSERVED, Given, Nuisances, Regression, Representer
from rieszreg.solvers.glm import LOG, LOGIT

UNPENALIZED = {"dictionary": "as_written", "riesz": Lasso(0), "regression": Lasso(0)}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, a, b = rng.standard_normal((3, 4000))
    d, seen = 1 * (0.5 * x + a > 0), 1 * (x + b > -0.5)
    count = rng.poisson(np.exp(0.5 * d + 0.7 * x))
    return pd.DataFrame({"count": count, "any": 1 * (count > 1), "d": d, "x": x, "seen": seen})


@pytest.mark.parametrize(
    ("outcome", "link", "family"),
    [("count", LOG, sm.families.Poisson()), ("any", LOGIT, sm.families.Binomial())],
)
def test_a_linked_regression_is_the_glm(data, monkeypatch, outcome, link, family):
    def linked(inputs, d):
        nuisances = nuisances_of(difference(inputs.name(d), 1, 0))
        return [
            LinearFunctional(nuisances=nuisances | {"regression": Regression(OUTCOME, link=link)})
        ]

    monkeypatch.setitem(REGISTRY, "linked", Entry(linked))
    result = dml(f"{outcome} ~ linked(d) | d + x", data, **UNPENALIZED)
    glm = smf.glm(f"{outcome} ~ d + x", data, family=family).fit()
    assert_allclose(result.fittedvalues, glm.fittedvalues, rtol=0.1, atol=1e-3)  # ours are held out
    effect = np.mean(glm.predict(data.assign(d=1)) - glm.predict(data.assign(d=0)))
    assert abs(result.params.item() - effect) < result.bse.item()


@pytest.mark.parametrize("options", [{}, UNPENALIZED], ids=["default", "unpenalized"])
def test_fits_on_some_rows_are_averaged_over_all(data, monkeypatch, options):
    def everyone(inputs, seen):
        given, design = Given(rows="marked"), Design(columns={"marked": inputs.numbers("seen")})
        regression, weights = Regression(OUTCOME, given), Representer(AS_OBSERVED, given)
        nuisances = Nuisances(representer=weights, regression=regression)
        return [LinearFunctional(nuisances=nuisances, design=design)]

    monkeypatch.setitem(REGISTRY, "everyone", Entry(everyone))
    data = data.assign(y=np.where(data.seen, data.x + data.d, 1e3))
    result = dml("y ~ everyone(seen) | x + d", data, **options)
    assert result.params.item() == pytest.approx(np.mean(data.x + data.d), abs=1e-3)
    assert (result.riesz[data.seen == 0] == 0).all()


def test_a_system_of_moments_is_least_squares(data):
    y, design = data["count"].to_numpy(), data[["d", "x"]].to_numpy().T
    terms = design[:, None, None] * np.vstack([y, design])[:, None]
    system = Solved.of(terms, np.ones(4000), np.zeros(4000, int))
    solved = np.array([system.score(j).numerator[0] for j in range(2)])
    peer = sm.OLS(y, design.T).fit(cov_type="HC0")
    assert_allclose(solved.mean(axis=1), peer.params)
    assert_allclose(np.cov(solved, ddof=0) / 4000, peer.cov_params())


def test_the_plan_gives_each_choice_with_its_reason_and_override():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(601), 6)
    d = rng.standard_normal(601)
    frame = pd.DataFrame({"y": d + rng.standard_normal(601), "d": d, "firm": firm, "year": year})
    result = dml("y ~ plr(d) | 1 | firm + year", frame)
    assert result.plan.loc["Clustered by", "choice"] == "firm"
    assert result.plan.loc["Dropped, singletons", "choice"] == "1"
    assert (result.plan != "").all(axis=None)
    told = dml("y ~ plr(d) | 1 | firm + year", frame, cluster="firm", repeats=2)
    assert {"Clustered by", "Repeats"}.isdisjoint(told.plan.index)


@pytest.mark.parametrize("periods", [2, 4])
@pytest.mark.parametrize("panel", [True, False])
def test_did_takes_the_learners_that_it_is_given(periods, panel):
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(600 * periods), periods)
    x = rng.standard_normal(600)
    d = (0.5 * x + rng.standard_normal(600) > 0)[unit] * (year >= periods // 2)
    y = d + x[unit] * year + rng.standard_normal(len(unit))
    frame = pd.DataFrame({"y": y, "d": 1 * d, "x": x[unit], "unit": unit, "year": year})
    formula = f"y ~ did(d, time=year, {'unit' if panel else 'group'}=unit) | x"
    default = dml(formula, frame)
    for option in ("riesz", "regression"):
        result = dml(formula, frame, **{option: Lasso()})
        assert 0 < abs(result.params.iloc[0] - default.params.iloc[0]) < 0.5 * default.bse.iloc[0]
        assert "lasso" in str(result)
        assert result.diagnostics().balance["after"].abs().max() < 0.15
