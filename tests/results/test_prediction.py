"""Each row's effect, the check on it, and rules for whom to treat."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from rieszreg import DataError, FormulaError, RieszError, SizeError, dml, table

CONTROLS = "x + v + g"


def simulate(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        rng.normal(size=(n, 3)), columns=["x", "v", "e"], index=np.arange(n) * 2 + 7
    )
    data["g"] = rng.choice(["1", "2", "3+", "none"], n)
    data["d"] = rng.binomial(1, 1 / (1 + np.exp(-data.x / 2)))
    data["p"] = data.x / 2 + rng.normal(size=n)
    data["w"], data["school"] = rng.uniform(0.5, 2, n), np.arange(n) // 10
    data["y"] = data.x + data.d * (1 + 2 * data.v) + data.e / 2
    data["good"] = (data.x > 0.3) & data.g.isin(["1", "3+"])
    data["stepped"] = data.x + data.d * np.where(data.good, 2, -1) + data.e / 2
    return data


def fit(formula, data=None, **options):
    return dml(formula, DATA if data is None else data, **{"repeats": 1} | options)


def error(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


DATA, NEW = simulate(), simulate(300, 1)
FRAME = NEW[["x", "v", "g"]]


@pytest.fixture(scope="module")
def result():
    return fit(f"y ~ ate(d) | {CONTROLS}")


@pytest.fixture(scope="module")
def policy():
    return fit(f"stepped ~ ate(d) | {CONTROLS}", repeats=2).policy()


@pytest.mark.parametrize("call", ["ate(d)", "att(d)", "atu(d)", "ate(d, by=qcut(x, 2))"])
def test_predictions_are_the_conditional_effect(call):
    result = fit(f"y ~ {call} | {CONTROLS}", weights="w", cluster="school")
    for learner in (None, LinearRegression()):
        found = result.predict(FRAME, learner=learner)
        assert found.index.equals(FRAME.index)
        assert error(found, 1 + 2 * NEW.v) < 0.15
        assert error(result.predict(learner=learner), 1 + 2 * DATA.v) < 0.15


def test_out_of_fold_predictions_are_least_squares_on_the_other_folds():
    data = DATA.assign(fold=np.arange(len(DATA)) % 3)
    result = fit("y ~ ate(d) | keep(d * v + x)", data, folds="fold", dictionary="as_written")
    lines = [smf.ols("y ~ d * v + x", data[data.fold != k]).fit().params for k in range(3)]
    each = np.array([line["d"] + line["d:v"] * data.v for line in lines])
    assert_allclose(result.predict(), each[data.fold, np.arange(len(data))], atol=1e-8)
    assert_allclose(result.predict(data), each.mean(axis=0), atol=1e-8)


def test_any_frame_gives_the_same(result):
    expected = result.predict(FRAME).to_numpy()
    for frame in (pl.from_pandas(FRAME), dd.from_pandas(FRAME, 3), FRAME.astype({"g": "category"})):
        assert_allclose(result.predict(frame), expected)
    digits = (FRAME.g == "2").to_numpy()  # alone, these labels read as numbers
    assert_allclose(result.predict(FRAME[digits].to_dict("list")), expected[digits])
    gappy = result.predict(FRAME.assign(x=FRAME.x.mask(digits)).set_axis([0] * len(FRAME)))
    assert_allclose(gappy, np.where(digits, np.nan, expected))


def test_a_fit_on_dask_gives_the_same(result):
    lazy = fit(f"y ~ ate(d) | {CONTROLS}", dd.from_pandas(DATA, 2))
    assert_allclose(lazy.predict(FRAME), result.predict(FRAME))
    assert_allclose(lazy.targeting().params, result.targeting().params)
    assert_allclose(lazy.policy().params, result.policy().params)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="v"), "lacks the column 'v'"),
        (FRAME.replace({"g": {"none": "None"}}), r"'g' is 'None' in row \d+.*mean 'none'"),
        (FRAME.assign(v=FRAME.v.mask(FRAME.index == 11, 40)), "'v' is 40 in row 11, far outside"),
        (FRAME.assign(v=-99), "'v' is -99 in row 7"),
        (FRAME.assign(v="high"), "'v' must be numeric"),
    ],
)
def test_rows_that_the_data_say_nothing_about_are_named(result, frame, message):
    for predictor in (result, result.project("v + g")):
        with pytest.raises(DataError, match=message):
            predictor.predict(frame)


def test_values_that_only_dropped_rows_hold_get_no_prediction():
    lost = DATA.index.isin([7, 9])
    data = DATA.assign(y=DATA.y.mask(lost), k=DATA.school % 3)
    data.loc[7, "k"], data.loc[9, "v"] = 8, 999
    result = fit("y ~ ate(d) | C(k) + v", data)
    assert (result.predict(data).isna() == lost).all()
    with pytest.raises(DataError, match="'k' is '5' in row 7, a level"):
        result.predict(data.replace({"k": {8: 5}}))


def test_long_tails_pass():
    data = DATA[:400].assign(income=np.exp(1.5 * DATA.x))
    result = fit("y ~ ate(d) | log(income) + v", data)
    income = np.random.default_rng(2).lognormal(0, 1.5, 20_000)
    assert income.max() > 2 * data.income.max()
    assert result.predict({"income": income, "v": 0 * income}).notna().all()


def test_a_term_that_looks_at_other_rows_is_refused():
    with pytest.raises(FormulaError, match="looks at other rows"):
        fit("y ~ ate(d) | I(x - x.mean())").predict(FRAME)


def test_a_slope_is_predicted_at_the_rows_own_treatment():
    data = DATA.assign(y=DATA.p**2 + DATA.p * DATA.v + DATA.e / 4)
    result = fit("y ~ deriv(p) | p * v + I(p**2) + x", data, dictionary="as_written")
    assert error(result.predict(NEW), 2 * NEW.p + NEW.v) < 0.05
    assert result.targeting().test_constant().pvalue < 0.001
    with pytest.raises(DataError, match="lacks the column 'p'"):
        result.predict(FRAME)


def test_levels_and_outcomes_get_a_column_each():
    levels = fit(f"y ~ apo(d) | {CONTROLS}")
    assert error(levels.predict(FRAME)["apo(d)[0]"], NEW.x) < 0.15
    with pytest.raises(RieszError, match="needs an effect"):
        levels.policy()
    both = fit(f"y + stepped ~ ate(d) | {CONTROLS}")
    assert list(both.predict(FRAME)) == list(both.params.index)
    with pytest.raises(RieszError, match="effect='y: ate"):
        both.policy()
    assert both.targeting(effect="stepped: ate(d)").outcome == "stepped"


def test_fixed_effects_cancel_in_an_effect():
    data = DATA.assign(y=DATA.y + 5 * np.sin(DATA.school))
    result = fit("y ~ ate(d) | x + v | school", data)
    assert error(result.predict(FRAME), 1 + 2 * NEW.v) < 0.15
    assert result.targeting().params.iloc[-1] == pytest.approx(1.7, abs=0.25)


def test_one_slope_needs_a_learner():
    result = fit(f"y ~ plr(d) | {CONTROLS}")
    with pytest.raises(RieszError, match=r"one slope.*learner="):
        result.predict(FRAME)
    assert error(result.predict(FRAME, learner=LinearRegression()), 1 + 2 * NEW.v) < 0.25


@pytest.mark.parametrize("call", ["late(d, z)", "dose(p)", "did(d, time=t)"])
def test_functionals_without_an_effect_for_each_row_say_so(call):
    data = DATA[:400].assign(z=DATA.d.mask(DATA.e > 1, 1 - DATA.d), t=DATA.school % 2)
    result = fit(f"y ~ {call} | x", data)
    for method in (result.predict, result.targeting, result.policy):
        with pytest.raises(RieszError, match="effect for each row"):
            method()
    if call != "dose(p)":
        assert result.project("x").predict(FRAME).notna().all(axis=None)


def test_a_projection_predicts_as_least_squares_on_the_scores(result):
    data = DATA.assign(score=result.scores.iloc[:, 0] + result.params.item())
    line = smf.ols("score ~ v + g", data).fit(cov_type="HC3")
    expected = line.get_prediction(FRAME).summary_frame().iloc[:, :4]
    assert_allclose(result.project("v + g").predict(FRAME), expected, atol=1e-3)
    assert_allclose(result.project("1").predict(FRAME).estimate, result.params.item())
    assert_allclose(result.project("v + g").predict().estimate, line.fittedvalues)


def test_the_curve_and_groups_are_those_of_the_sorted_effects(result):
    check = pickle.loads(pickle.dumps(result.targeting(groups=2)))
    band = check.band()
    effects = np.sort(1 + 2 * DATA.v)[::-1]
    truth = band.point.map(lambda q: effects[: round(q * len(effects))].mean()) - effects.mean()
    assert truth.between(band.lower, band.upper).all()
    expected = [effects[750:].mean(), effects[:750].mean(), truth.sum() / 20]
    assert (abs(check.params - expected) < 3 * check.bse).all()
    assert "p < 0.001" in str(check)
    assert len(check.plot(ax=Figure().subplots()).lines[0].get_xdata()) == 20
    assert len(check.plot(ax=Figure().subplots(), kind="groups").get_yticks()) == 2


def test_a_fold_is_ranked_by_earlier_folds_alone():
    """The first two folds' effects have opposite slopes, so the second is ranked backwards."""
    fold = np.arange(len(DATA)) % 3
    data = DATA.assign(fold=fold, y=DATA.d * DATA.v * np.array([1, -1, 9])[fold] + DATA.e / 4)
    check = fit("y ~ ate(d) | v", data, folds="fold").targeting(learner=LinearRegression())
    terms = check.scores.iloc[:, -1] + check.params.iloc[-1] * 1.5 * (fold > 0)
    assert_allclose(terms[fold == 0], 0, atol=1e-9)
    assert terms[fold == 1].mean() < -0.5


def test_a_learner_that_memorizes_finds_nothing_in_a_constant_effect():
    result = fit(
        "y ~ ate(d) | d + x", DATA.assign(y=DATA.x + DATA.d + DATA.e), dictionary="as_written"
    )
    assert result.targeting(learner=KNeighborsRegressor(1)).test_constant().pvalue > 0.05
    flat = result.targeting()
    assert flat.test_constant().pvalue == 1
    assert "the same for all rows" in str(flat)


def test_a_two_split_rule_is_recovered_and_valued(policy):
    treated = policy.rule[policy.rule["then"] == "treat (d = 1)"]
    assert len(policy.rule) == 3
    assert "g in {1, 3+}" in treated["if"].item()
    assert (policy.predict(NEW[["x", "g"]]) == NEW.good).mean() > 0.98
    share = 0.382 / 2
    assert (abs(policy.params - [1 - share, 2 * share]) < 3 * policy.bse).all()
    assert policy.predict().equals(policy.predict(DATA))
    assert "gain over treating nobody" in table(pickle.loads(pickle.dumps(policy))).as_latex()


def test_the_printed_rule_is_the_one_applied():
    data = DATA.assign(v=DATA.v * 1234.5)
    policy = fit("y ~ ate(d) | x + v", data).policy(cost=2, depth=1)
    for condition, action, share in policy.rule.to_numpy():
        rows = data.query(condition.replace("≤", "<="))
        assert len(rows) / len(data) == pytest.approx(share)
        assert set(policy.predict(rows)) == {int(action == "treat (d = 1)")}
    assert policy.predict().mean() == pytest.approx((DATA.v > 0.5).mean(), abs=0.04)


def test_a_rule_says_how_it_reads_a_gap():
    data = DATA.assign(v=DATA.v.mask(DATA.p > 1.5))
    policy = fit("y ~ ate(d) | x + v", data, missing="indicator").policy(cost=2, depth=1)
    assert "A missing v counts as" in " ".join(str(policy).split())
    assert policy.predict(data).equals(policy.predict())


def test_a_rule_that_fits_noise_is_not_vouched_for(policy):
    noise = fit("e ~ ate(d) | x + v + p", dictionary="linear").policy()
    assert "do not show that this rule" in str(noise)
    assert "do not show" not in str(policy)


def test_a_rule_with_no_split_gains_the_average_effect():
    result = fit(f"y ~ ate(d) | {CONTROLS}", weights="w", cluster="school")
    policy = result.policy(cost=-20)
    assert list(policy.rule["if"]) == ["everyone"]
    assert_allclose(policy.params, [0, result.params.item() + 20])
    assert_allclose(policy.bse, [0, result.bse.item()])
    assert list(policy.predict({"anything": [1, 2]})) == [1, 1]


def test_a_rule_chooses_among_arms():
    arm = np.random.default_rng(3).choice(["none", "low", "high"], len(DATA))
    gain = np.select([arm == "low", arm == "high"], [2, 3 + 2 * np.sign(DATA.v)])
    result = fit("y ~ ate(arm, ref='none') | x + v", DATA.assign(arm=arm, y=gain + DATA.e))
    for cost, below in [(1, "low"), ({"low": 3, "high": 2}, "none")]:
        found = result.policy(cost).predict(NEW)
        assert (found == np.where(NEW.v > 0, "high", below)).mean() > 0.98


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"depth": 5}, SizeError, "limit of 4"),
        ({"depth": 1.5}, RieszError, "whole number"),
        ({"cost": np.nan}, RieszError, "finite number"),
        ({"cost": {"a": 1}}, RieszError, "each of '1'"),
        ({"using": "x + d"}, RieszError, "'d', which is not among the controls"),
        ({"effect": "att(d)"}, RieszError, "not in these results"),
    ],
)
def test_bad_options_of_a_policy_are_named(result, options, kind, message):
    with pytest.raises(kind, match=message):
        result.policy(**options)


def test_one_row_may_be_a_series_or_a_dict(result):
    expected = result.predict(FRAME.head(1))
    pd.testing.assert_series_equal(result.predict(FRAME.iloc[0]), expected)
    assert_allclose(result.predict(FRAME.iloc[0].to_dict()), expected)


def test_an_outcome_names_its_effect_and_a_table_states_the_rule():
    policy = fit(f"y + stepped ~ ate(d) | {CONTROLS}").policy(effect="stepped")
    assert policy.outcome == "stepped"
    notes = " ".join(table(policy, labels={"x": "Income", "stepped": "Pay"}).notes)
    for condition, action, share in policy.rule.itertuples(index=False):
        assert f"for {condition.replace('x', 'Income')}: {action}, {share:.0%} of rows" in notes
    assert "Income >" in notes
    assert "seeks a larger Pay." in notes


def test_a_clustered_targeting_band_does_not_depend_on_the_outcomes_units():
    # Beside fixed effects, clusters with no ranked row have an influence of rounding error alone.
    rng, n = np.random.default_rng(0), 1000
    data = pd.DataFrame({"g": np.arange(n) // 10, "x": rng.normal(size=n), "z": rng.normal(size=n)})
    data["d"] = 1 * (rng.random(n) < 0.5)
    data["y"] = data.d * (1 + data.x) + data.z + rng.normal(size=100)[data.g] + rng.normal(size=n)
    plain, scaled = (
        dml("y ~ ate(d) | x + z | g", frame).targeting().band()[["lower", "upper"]]
        for frame in (data, data.assign(y=3.7 * data.y, z=3.7 * data.z))
    )
    np.testing.assert_allclose(scaled / 3.7, plain, atol=1e-7)
