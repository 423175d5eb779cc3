"""The results object: statsmodels' names, tests of hypotheses and the delta method."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

from rieszreg import DML, RieszError, dml, table
from rieszreg.datasets import simulate_binary, simulate_instrument

DATA = simulate_binary(1000, 2, seed=4).data.eval("sick = y > 0")


@pytest.fixture(scope="module")
def risks():
    return dml("sick ~ apo(d) | x1 + x2", DATA)


def test_statsmodels_names_hold_what_they_do_there(risks):
    se = np.sqrt(np.diag(risks.cov_params()))
    assert risks.nobs == 1000
    assert_allclose(risks.bse, se)
    assert_allclose(risks.tvalues, risks.params / se)
    assert_allclose(risks.pvalues, 2 * stats.norm.sf(risks.params / se))
    assert_allclose(risks.conf_int(0.1).T, stats.norm(risks.params, se).interval(0.9))
    tidy = risks.tidy(0.1).set_index("term")
    assert_allclose(tidy[["conf.low", "conf.high"]], risks.conf_int(0.1))
    assert tidy.estimate.to_dict() == risks.params.to_dict()


def test_joint_intervals_cover_all_rows_at_their_level(risks):
    lower, upper = risks.conf_int(joint=True).T.to_numpy()
    normal = stats.multivariate_normal(risks.params, risks.cov_params(), seed=0)
    assert normal.cdf(upper, lower_limit=lower) == pytest.approx(0.95, abs=0.005)


def test_rows_are_indexed_like_the_data():
    data = DATA.set_axis([f"id{i}" for i in DATA.index]).iloc[::-1].copy()
    data.loc["id7", "x1"] = np.nan
    result = dml("y ~ ate(d) | x1 + x2", data)
    used = data.dropna()
    for values in (result.riesz, result.fittedvalues, result.resid, result.scores):
        assert values.index.equals(used.index)
    assert_allclose(result.fittedvalues + result.resid, used.y)
    assert result.estimators().weighting.item() == pytest.approx((result.riesz * used.y).mean())


@pytest.mark.parametrize(
    "hypothesis",
    [
        "apo(d)[1] - apo(d)[0] = 0.1",
        "apo( d )[1]=apo(d)[0]+0.1",
        ["apo(d)[1] - 0.1 = apo(d)[0]"],
        ([-1, 1], 0.1),
        (np.array([[-1, 1]]), [0.1]),
    ],
    ids=str,
)
def test_a_hypothesis_may_be_written_in_several_ways(risks, hypothesis):
    contrast = np.array([-1, 1])
    z = (contrast @ risks.params - 0.1) / np.sqrt(contrast @ risks.cov_params() @ contrast)
    t_test, wald = risks.t_test(hypothesis), risks.wald_test(hypothesis)
    assert t_test.tvalue.item() == pytest.approx(z)
    assert wald.statistic == pytest.approx(z**2)
    assert_allclose([t_test.pvalue, wald.pvalue], 2 * stats.norm.sf(abs(z)))
    assert f"{z:.3f}" in str(t_test)


def test_wald_test_of_several_restrictions_counts_each_once(risks):
    gap = risks.params - [0.5, 0.6]
    expected = gap @ np.linalg.solve(risks.cov_params(), gap)
    test = risks.wald_test("apo(d)[0] = 0.5, apo(d)[1] = 0.6, apo(d)[1] - apo(d)[0] = 0.1")
    assert (test.statistic, test.df_num) == (pytest.approx(expected), 2)
    assert test.pvalue == pytest.approx(stats.chi2(2).sf(expected))
    assert f"chi2(2) = {expected:.2f}" in str(test)


def test_the_only_row_of_a_functional_needs_no_brackets():
    result = dml("y ~ ate(d) | x1", DATA.assign(d=DATA.d.map({0: "no", 1: "yes"})))
    assert result.t_test("ate(d) = 0").tvalue.item() == result.tvalues["ate(d)[yes vs no]"]


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("apo(d) = 0", "Cannot read"),
        ("apo(d)[2] = 0", "Cannot read"),
        ("apo(d)[1] / apo(d)[0] = 1", "Cannot read"),
        ([1, 0, 0], "2 columns"),
        ([1, np.nan], "Cannot read"),
        ("apo(d)[0] = 0, apo(d)[0] = 1", "contradict"),
    ],
)
def test_unusable_hypotheses_are_refused(risks, hypothesis, message):
    with pytest.raises(RieszError, match=message):
        risks.wald_test(hypothesis)


def test_a_risk_ratio_has_the_textbook_standard_error(risks):
    ratio = risks.transform(lambda p: p["apo(d)[1]"] / p["apo(d)[0]"], name="risk ratio")
    low, high = risks.params
    gradient = np.array([-high / low**2, 1 / low])
    assert ratio.params.to_dict() == {"risk ratio": pytest.approx(high / low)}
    assert ratio.bse.item() == pytest.approx(np.sqrt(gradient @ risks.cov_params() @ gradient))
    assert_allclose(ratio.scores["risk ratio"], risks.scores @ gradient, atol=1e-6)
    for shown in (str(ratio), ratio.summary().as_latex(), str(table([risks, ratio]))):
        assert "risk ratio" in shown
        assert f"{high / low:.2f}"[:3] in shown


def test_transforms_compose_and_keep_groups():
    groups = dml("y ~ ate(d, by=x1 > 0) | x1 + x2", DATA)
    back = groups.transform(np.exp).transform(np.log)
    assert_allclose(back.cov_params(), groups.cov_params(), rtol=1e-5, atol=1e-12)
    assert back.test_equal().statistic == pytest.approx(groups.test_equal().statistic, rel=1e-5)
    several = groups.transform({"sum": sum, "gap": lambda p: p.iloc[1] - p.iloc[0]})
    assert_allclose(several.bse, groups.t_test([[1, 1], [-1, 1]]).sd, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p: p["ate(d)"], r"'apo\(d\)\[0\]'"),
        (lambda p: np.log(-p), "not finite"),
        (lambda p: p.iloc[1] > p.iloc[0], "does not vary"),
    ],
)
def test_unusable_transforms_are_refused(risks, function, message):
    with pytest.raises(RieszError, match=message):
        risks.transform(function)


def test_summaries_show_the_estimates_in_every_format(risks):
    summary = risks.summary(alpha=0.1)
    for text in (summary.as_text(), summary.as_html(), summary.as_latex()):
        assert "1,000" in text or "1{,}000" in text
        assert "0.95" in text
        assert f"{risks.tvalues.iloc[1]:.3f}" in text
    assert risks._repr_html_() == risks.summary().as_html()


def test_results_survive_pickling_and_careless_edits(risks):
    before = risks.params.copy()
    edited = risks.params
    edited[:] = 0
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(risks)).params, before)


@pytest.mark.parametrize(
    ("labels", "event", "sign"),
    [(["Employed", "Jobless"], "Jobless", 1), (["yes", "no"], "yes", -1)],
)
def test_a_labelled_outcome_says_which_label_is_one(labels, event, sign):
    data = simulate_instrument(600, 2).data
    high = 1 * (data["y"] > data["y"].median())
    data = data.assign(high=high, status=pd.Categorical.from_codes(high, labels, ordered=True))
    fit, coded = (dml(f"{y} ~ late(d, z) | x1", data, repeats=1) for y in ("status", "high"))
    assert fit.params.item() == pytest.approx(sign * coded.params.item())
    for text in (str(fit), table(fit).as_text()):
        assert re.search(rf"Outcome is 1 for:? +{event}", text)
    assert fit.plot(ax=Figure().subplots()).get_xlabel() == f"Estimate for status = {event}"
    assert "is 1 for" not in str(coded) + str(fit.first_stage)


def test_an_unfitted_model_pickles():
    def bent(x):
        return x.abs()

    data = simulate_instrument(300, 2).data
    model = DML.from_formula("y ~ ate(d) | bs(x1) + bent(x2)", data, context={"bent": bent})
    assert pickle.loads(pickle.dumps(model)).fit().params.equals(model.fit().params)


def test_without_groups_the_arms_of_each_outcome_are_compared():
    data = DATA.assign(arm=np.array(list("abc"))[DATA.index % 3])
    effects = dml("y ~ ate(arm, ref='a') | x1", data)
    assert_allclose(effects.test_equal().pvalue, effects.t_test([1, -1]).pvalue)
    means = dml("y ~ apo(arm) | x1", data).test_equal()
    assert_allclose(means.pvalue, effects.wald_test().pvalue, atol=0.02)
    assert dml("y + x2 ~ apo(arm) | x1", data).test_equal().df_num == 4
