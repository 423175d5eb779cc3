"""plr with a link, and fitted values that stay in range, against statsmodels and closed forms."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit

from rieszreg import DataError, FormulaError, Lasso, dml
from rieszreg.solvers.glm import LOG, LOGIT, given_counts, ridge_glm, separated

POISSON, LOGISTIC = "plr(d, link='log')", "plr(d, link='logit')"


@pytest.fixture(scope="module")
def panel():
    rng, n = np.random.default_rng(0), 1000
    firm, year, group = np.arange(n) // 5, np.arange(n) % 5, rng.integers(0, 2, n)
    size, x = rng.standard_normal(n // 5)[firm], rng.standard_normal(n)
    d = 0.5 * size + 0.5 * x + rng.standard_normal(n)
    index = 0.7 * size + (0.2 + 0.2 * group) * d + 0.5 * x
    outcomes = {"y": rng.poisson(np.exp(index - 1)), "event": 1 * (rng.random(n) < expit(index))}
    columns = {"firm": firm, "year": year, "g": group, "x": x, "d": d, "w": rng.uniform(1, 3, n)}
    return pd.DataFrame(outcomes | columns)


def test_trade_is_fixests(shared_data):
    trade = pd.read_csv(shared_data / "trade.csv.gz")
    formula = "Euros ~ plr(log(dist_km), link='log') | 1 | Origin + Destination + Product + Year"
    result = dml(formula, trade, cluster="Origin")
    assert result.params.item() == pytest.approx(-1.527874, abs=1e-6)
    assert result.bse.item() == pytest.approx(0.1157, abs=5e-5)


@pytest.mark.parametrize(
    ("outcome", "call", "family"),
    [("y", POISSON, sm.families.Poisson()), ("event", LOGISTIC, sm.families.Binomial())],
)
def test_without_controls_it_is_the_glm(panel, outcome, call, family):
    result = dml(f"{outcome} ~ {call} | 1", panel)
    glm = smf.glm(f"{outcome} ~ d", panel, family=family).fit(cov_type="HC1")
    assert result.params.item() == pytest.approx(glm.params["d"], rel=1e-6)
    assert result.bse.item() == pytest.approx(glm.bse["d"], rel=0.05)
    assert pickle.loads(pickle.dumps(result)).fittedvalues.equals(result.fittedvalues)


def test_weights_and_separated_levels_match_dummies(panel):
    kept = panel[panel.groupby("firm")["y"].transform("sum") > 0]
    options = {"family": sm.families.Poisson(), "var_weights": kept["w"]}
    result = dml(f"y ~ {POISSON} | 1 | firm + year", panel, weights="w")
    glm = smf.glm("y ~ d + C(firm) + C(year)", kept, **options).fit()
    assert result.params.item() == pytest.approx(glm.params["d"], rel=1e-6)
    assert result.nobs == len(kept) < len(panel)
    lost = panel["firm"].nunique() - kept["firm"].nunique()
    assert result.plan.loc["Separated levels", "choice"] == f"{lost} of firm"


@pytest.mark.parametrize("effects", ["", "| firm"])
def test_groups_recover_their_own_coefficients(panel, effects):
    level = np.sin(panel["firm"]) * bool(effects)
    exact = panel.assign(y=np.exp(level + (0.2 + 0.5 * panel["g"]) * panel["d"] + panel["g"]))
    result = dml(f"y ~ plr(d, link='log', by=g) | 1 {effects}", exact)
    assert_allclose(result.params, [0.2, 0.7], rtol=1e-6)


def test_a_dozen_events_do_not_inflate_the_logit():
    rng, gaps = np.random.default_rng(3), []
    for _ in range(8):
        x = rng.standard_normal((400, 10))
        d = 0.5 * x[:, 0] + rng.standard_normal(400)
        y = 1 * (rng.random(400) < expit(0.5 * d + x[:, 0] - 4))
        result = dml(f"y ~ {LOGISTIC} | .", pd.DataFrame(x).add_prefix("x").assign(d=d, y=y))
        gaps.append((result.params.item() - 0.5) / result.bse.item())
    assert np.abs(gaps).max() < 3


def test_each_outcome_has_its_own_weights(panel):
    both = dml(f"y + event ~ {POISSON} | x", panel)
    alone = [dml(f"{name} ~ {POISSON} | x", panel).params.item() for name in ("y", "event")]
    assert_allclose(both.params, alone, rtol=1e-8)


@pytest.mark.parametrize("periods", [2, 5])
def test_a_logit_with_small_levels_is_the_conditional_logit(panel, periods):
    data = panel[panel["year"] < periods]
    result = dml(f"event ~ {LOGISTIC} | 1 | firm", data, cluster=False)
    varying = data[data.groupby("firm")["event"].transform("nunique") == 2]
    peer = ConditionalLogit(varying["event"], varying[["d"]], groups=varying["firm"])
    peer = peer.fit(method="newton")
    assert result.params.item() == pytest.approx(peer.params["d"], rel=1e-3)
    clustered = dml(f"event ~ {LOGISTIC} | 1 | firm", data, cluster="firm")
    assert clustered.bse.item() == pytest.approx(peer.bse["d"], rel=0.15)


def test_the_search_finds_a_confounder_on_the_links_scale():
    rng = np.random.default_rng(1)
    a, b, c, noise = rng.standard_normal((4, 2000))
    d = 0.6 * a * b + noise
    data = pd.DataFrame({"a": a, "b": b, "c": c, "d": d})
    data["y"] = rng.poisson(np.exp(0.3 * d + 0.6 * a * b + c))
    result = dml(f"y ~ {POISSON} | a + b + c", data)
    assert abs(result.params.item() - 0.3) < 3 * result.bse.item() < 0.1
    assert smf.poisson("y ~ d + a + b + c", data).fit(disp=0).params["d"] > 0.5


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        (f"x ~ {POISSON} | w", DataError, "not negative, but 'x' runs from"),
        (f"y ~ {LOGISTIC} | x", DataError, "from 0 to 1, but 'y' runs from"),
        (f"I(1 * (w > 2.998)) ~ {POISSON} | x", DataError, "above 0 in only"),
        ("y ~ plr(d, link='probit') | x", FormulaError, "must be 'log'"),
        ("I(y * g) ~ plr(g, link='log') | x", DataError, "is infinite"),
        (f"I(1 * (d > 0) * (w > 0)) ~ {LOGISTIC} | x", DataError, "is infinite"),
        (f"I(w / 3) ~ {LOGISTIC} | x | firm", DataError, "cannot absorb 'firm'"),
        ("y ~ plr(d, link='log', along=x) | x", FormulaError, "no curve in x"),
        ("y ~ plr(d, link='log', tilt=w) | x", FormulaError, "not tilt="),
    ],
)
def test_refusals(panel, formula, error, words):
    with pytest.raises(error, match=words):
        dml(formula, panel)


@pytest.mark.parametrize("effects", ["", "| firm"])
def test_a_row_that_outweighs_the_rest_is_named(panel, effects):
    def fit(typo):
        data = panel.assign(y=panel["y"].mask(panel.index == 7, typo)).rename(lambda i: i + 100)
        return " ".join(str(dml(f"y ~ {POISSON} | x {effects}", data).summary()).split())

    assert "of the total" not in fit(20)
    assert "row 107, whose outcome is 2,000, holds" in fit(2000)
    with pytest.raises(DataError, match=r"row 107, whose outcome is 1e\+07, holds 100%"):
        fit(10**7)


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.sampled_from([LOG, LOGIT]))
def test_separated_rows_are_those_of_a_linear_program(seed, link):
    rng = np.random.default_rng(seed)
    (a, b), y = rng.integers(0, 4, (2, 12)), rng.integers(0, 2, 12)
    design = np.hstack([np.eye(4)[a], np.eye(4)[b]])
    limits = np.vstack([design[y < link.highest], -design[y > 0]])
    programs = (
        linprog(row * (1 - 2 * own), limits, np.zeros(len(limits)), bounds=(-1, 1))
        for row, own in zip(design, y, strict=True)
    )
    assert separated(link, y, [a, b]).tolist() == [each.fun < -1e-9 for each in programs]


@settings(max_examples=25)
@given(st.lists(st.floats(-4, 4), min_size=2, max_size=9), st.integers(0, 100))
def test_conditional_chances_are_those_of_enumeration(indexes, count):
    index, n = np.array(indexes), len(indexes)
    sets = np.array([np.isin(range(n), own) for own in combinations(range(n), 1 + count % (n - 1))])
    odds = np.exp(sets @ index)
    chances = given_counts(1.0 * sets[0], index, np.zeros(n, int))[0]
    assert_allclose(chances, odds @ sets / odds.sum(), atol=1e-9)


def test_fitted_risks_and_effects_stay_in_range():
    rng = np.random.default_rng(2)
    x, d = rng.standard_normal(2000), rng.integers(0, 2, 2000)
    data = pd.DataFrame({"x": x, "d": d, "y": 1 * (rng.random(2000) < expit(2 * x + d - 2))})
    result, linear = (dml("y ~ ate(d) | x", data, regression=each) for each in (None, Lasso()))
    assert result.plan.loc["Link of fitted values", "choice"] == "logit"
    assert linear.fittedvalues.min() < 0 < result.fittedvalues.min() < result.fittedvalues.max() < 1
    assert_allclose(result.fittedvalues + result.resid, data["y"], atol=1e-12)
    truth = expit(2 * x - 1) - expit(2 * x - 2)
    errors = [np.std(each - truth) for each in (result.predict(), result.predict(data))]
    assert max(errors) < np.std(linear.predict() - truth)


def test_a_linear_outcome_keeps_its_line(panel):
    data = panel.assign(y=12 + 2 * panel["x"] + 2 * panel["g"] + panel["w"])
    result = dml("y ~ ate(g) | x + w + d", data)
    assert result.plan.loc["Link of fitted values", "choice"].startswith("none")
    assert_allclose(result.predict(), 2, atol=0.01)


@pytest.mark.parametrize("link", [LOG, LOGIT], ids=["log", "logit"])
def test_a_ridge_fit_comes_within_a_hundredth_of_a_standard_error_of_the_minimum(link):
    rng, ridge = np.random.default_rng(0), 2.0
    design = np.vstack([np.ones(400), rng.standard_normal((3, 400))])
    mean, weights = link.mean(1 + 2 * design[1]), rng.uniform(0.5, 2, 400)
    y = rng.poisson(mean) if link is LOG else rng.binomial(1, mean)
    t = ridge_glm(link, design, y, weights, ridge)
    fitted = link.mean(t @ design)
    gradient = design @ (weights * (y - fitted)) - ridge * t
    curvature = design * (weights * link.variance(fitted)) @ design.T + ridge * np.eye(4)
    assert gradient @ np.linalg.solve(curvature, gradient) < 0.01**2


@pytest.mark.parametrize("model", [f"y ~ {POISSON}", f"event ~ {LOGISTIC}"])
def test_balance_is_measured_under_the_weights_of_the_link(panel, model):
    balance = dml(f"{model} | x", panel, dictionary="as_written").diagnostics().balance
    assert balance["before"].item() > 0.1
    assert balance["after"].item() == pytest.approx(0, abs=1e-6)
