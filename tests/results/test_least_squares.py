"""The textbook estimate beside the debiased one, and the note where they differ."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyfixest as pf
import pytest
import statsmodels.formula.api as smf
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

from rieszreg import dml, table
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.factors import Factor
from rieszreg.estimand import textbook
from rieszreg.learners.nuisances import Regression
from rieszreg.results.least_squares import parts_of_gap, plain_name

CONTROLS = "x + w + C(k)"


def draw(n=1500, seed=0, bend=0.0, varying=0.0, together=0.0):
    rng = np.random.default_rng(seed)
    x, w, u, z2 = rng.standard_normal((4, n))
    data = pd.DataFrame({"x": x, "w": w, "z2": z2, "k": rng.integers(4, size=n)})
    data = data.assign(g=rng.integers(3, size=n), unit=np.arange(n) // 15, t=np.arange(n) % 15)
    index = 0.5 * x + 0.4 * bend * (x**2 - 1) + 0.6 * together * x * w
    chance = 0.1 + 0.8 / (1 + np.exp(-index))
    d, z = (rng.random((2, n)) < chance).astype(int)
    level = x + w + data.k + bend * x**2 + together * x * w + rng.standard_normal(n)
    amount = index + rng.standard_normal(n)
    taken = ((2 * z + 0.3 * z2 + u) > 1).astype(int)
    return data.assign(
        d=d, z=z, a=amount, taken=taken, arm=rng.choice(list("abc"), n), wt=rng.uniform(0.5, 2, n)
    ).assign(y=level + d * (1 + varying * x), ya=level + amount, yz=level + taken + u)


@pytest.fixture(scope="module")
def data():
    return draw(bend=1, varying=1)


def least_squares(formula, data, **options):
    return dml(formula, data, repeats=1, **options).estimators()["least_squares"].to_numpy()


def textbook_estimates(result):
    return next(textbook.Textbook(result._pools[0].members).estimates())


def note_of(result):
    return " ".join(note for note in result.summary().notes if "east squares on the" in note)


@pytest.mark.parametrize("weights", [None, "wt"])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((f"{kind}(d)", "d") for kind in ("ate", "att", "atu", "ato", "plr")),
        ("ate(d, tilt=x > 0)", "d"),
        ("plr(a)", "a"),
        ("deriv(a)", "a"),
        ("transport(a=a + 1)", "a"),
    ],
)
def test_it_is_the_coefficient_with_its_robust_error(data, call, name, weights):
    result = dml(f"y ~ {call} | {CONTROLS}", data, weights=weights, repeats=1)
    own = data.wt if weights else 1.0
    ols = smf.wls(f"y ~ {name} + {CONTROLS}", data, weights=own).fit(cov_type="HC0")
    assert_allclose(result.estimators()["least_squares"], ols.params[name], rtol=1e-6)
    assert_allclose(np.linalg.norm(textbook_estimates(result).influence), ols.bse[name], rtol=1e-6)


def test_several_arms_outcomes_and_treatments(data):
    arms = [smf.ols(f"{y} ~ arm + x", data).fit().params.iloc[1:3] for y in ("y", "ya")]
    assert_allclose(
        least_squares("y + ya ~ ate(arm, ref='a') | x", data), np.concatenate(arms), rtol=1e-6
    )
    both = smf.ols("y ~ d + a + x", data).fit().params[["d", "a"]]
    for calls in ("ate(d) + deriv(a)", "plr(d) + plr(a)"):
        assert_allclose(least_squares(f"y ~ {calls} | x", data), both, rtol=1e-6)


@pytest.mark.parametrize("style", ["auto", "linear", "as_written"])
@pytest.mark.parametrize("terms", ["d*x + w", "d + x + d:I(x**2)", "d + x:w + d:C(k) + C(k)"])
def test_written_terms_stay_and_no_others_join(data, terms, style):
    ols = smf.ols(f"y ~ {terms}", data).fit()
    off, on = (ols.predict(data.assign(d=level)) for level in (0, 1))
    expected = [(on - off)[data.d == 1].mean(), off.mean(), on.mean()]
    found = least_squares(f"y ~ att(d) + apo(d) | {terms}", data, dictionary=style)
    assert_allclose(found, expected, rtol=1e-6)


def test_a_shift_to_another_sample(data):
    other = data[data.x > 0].iloc[:300]
    ols = smf.ols("y ~ x + w", data).fit()
    found = least_squares("y ~ dist_shift(other) | x + w", data, context={"other": other})
    assert_allclose(found, ols.predict(other).mean() - data.y.mean(), rtol=1e-6)


def test_a_row_that_is_predicted_far_out_keeps_its_prediction():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.arange(400.0) % 20, "w": np.arange(400.0) // 20})
    data = data.assign(d=rng.integers(2, size=400), y=1.0 * (data.x + data.w > 19))
    data.loc[0, ["x", "w", "y"]] = 34.0, 34.0, 1.0
    ols = smf.ols("y ~ d + I(x + w)", data).fit()
    assert ols.fittedvalues.max() > 1.5
    result = dml("y ~ apo(d) | d + I(x + w)", data, dictionary="as_written", repeats=1)
    expected = [ols.predict(data.assign(d=level)).mean() for level in (0, 1)]
    assert_allclose(result.estimators()["least_squares"], expected, rtol=1e-6)


def test_powers_of_a_year_lose_no_digits(data):
    found = least_squares("y ~ ate(d) | t + I(t**2) + I(t**3)", data.assign(t=data.t + 2000.0))
    ols = smf.ols("y ~ d + t + I(t**2) + I(t**3)", data).fit()
    assert_allclose(found, ols.params["d"], rtol=1e-6)


@pytest.mark.parametrize("call", ["ate(d", "att(d", "plr(d", "deriv(a", "plr(a"])
def test_groups_are_interacted_with_the_treatment(data, call):
    result = dml(f"y ~ {call}, by=g) | {CONTROLS}", data, weights="wt", repeats=1)
    model = smf.wls(f"y ~ C(g) + C(g):{call[-1]} + {CONTROLS}", data, weights=data.wt)
    ols = model.fit(cov_type="HC0")
    assert_allclose(result.estimators()["least_squares"], ols.params.filter(like=":"), rtol=1e-6)
    errors = np.linalg.norm(textbook_estimates(result).influence, axis=1)
    assert_allclose(errors, ols.bse.filter(like=":"), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "peer"),
    [
        ("ate(d)", "y ~ d + x + w | unit + t"),
        ("plr(a)", "y ~ a + x + w | unit + t"),
        ("ate(d, by=g)", "y ~ d0 + d1 + d2 + C(g) + x + w | unit + t"),
        ("plr(d, by=g)", "y ~ d0 + d1 + d2 + C(g) + x + w | unit + t"),
        ("pliv(taken, z, z2)", "y ~ x + w | unit + t | taken ~ z + z2"),
    ],
)
def test_fixed_effects_are_absorbed(data, call, peer):
    data = data.assign(**{f"d{g}": data.d * (data.g == g) for g in range(3)})
    expected = pf.feols(peer, data, weights="wt").coef()
    expected = expected.filter(regex=r"^(d\d?|a|taken)$")
    found = least_squares(f"y ~ {call} | x + w | unit + t", data, weights="wt")
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("kind", "instruments"), [("late", ["z"]), ("pliv", ["z2"]), ("pliv", ["z", "z2"])]
)
def test_instruments_give_two_stage_least_squares(data, kind, instruments, grouped):
    groups = pd.get_dummies(data.g * grouped, dtype=float)
    each = [groups.mul(data[name], axis=0).add_prefix(name + ":") for name in instruments]
    treated = groups.mul(data.taken, axis=0).add_prefix("taken")
    controls = data[["x", "w"]].join(groups.add_prefix("g"))
    peer = IV2SLS(data.yz, controls, treated, pd.concat(each, axis=1), weights=data.wt).fit()
    call = f"{kind}(taken, {', '.join(instruments)}{', by=g' * grouped})"
    result = dml(f"yz ~ {call} | x + w", data, weights="wt", repeats=1)
    assert_allclose(result.estimators()["least_squares"], peer.params[treated.columns], rtol=1e-6)
    errors = np.linalg.norm(textbook_estimates(result).influence, axis=1)
    assert_allclose(errors, peer.std_errors[treated.columns], rtol=1e-6)


@pytest.mark.parametrize("call", ["ate(d, by=g)", "plr(d, by=g)"])
def test_dask_beyond_the_pilot(call):
    data = draw(24_000, bend=1)
    frame = dd.from_pandas(data[["y", "d", "g", "x", "w"]], npartitions=3)
    result = dml(f"y ~ {call} | x + w", frame, dictionary="additive")
    ols = smf.ols("y ~ C(g) + C(g):d + x + w", data).fit()
    assert_allclose(result.estimators()["least_squares"], ols.params.filter(like=":"), rtol=1e-6)
    assert "leaves out: the bend in x" in note_of(result)


def test_it_is_missing_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((80, 100))).add_prefix("x")
    data = data.assign(d=rng.integers(2, size=80), y=data.x0 + rng.standard_normal(80))
    result = dml("y ~ ate(d) | .", data, repeats=1)
    assert result.estimators().isna().any().to_dict() == {
        "least_squares": True,
        "plug_in": False,
        "weighting": False,
        "doubly_robust": False,
        "se": False,
    }
    assert not note_of(result)


def test_it_is_missing_for_did_and_curves_get_no_note(data):
    panel = data.assign(on=(data.unit % 2) * (data.t > 12)).query("t > 10")
    result = dml("y ~ did(on, time=t, unit=unit) | x", panel, repeats=1)
    assert result.estimators()["least_squares"].isna().all()
    assert not note_of(result)
    assert not note_of(dml("y ~ qte(d) | x", data, repeats=1))
    mixed = note_of(dml("y ~ ate(d, along=w) + ate(d) | x + w", data, repeats=1))
    assert "for ate(d)," in mixed and "along" not in mixed


@pytest.mark.parametrize(
    ("formula", "design", "cause"),
    [
        ("y ~ ate(d)", {"bend": 1}, "the bend in x"),
        ("ya ~ plr(a)", {"bend": 1}, "the bend in x"),
        ("yz ~ late(taken, z)", {"bend": 1}, "the bend in x"),
        ("y ~ att(d)", {"varying": 2}, "the effect varying with x"),
        ("y ~ ate(d)", {"together": 1}, "w × x acting together"),
    ],
)
def test_the_note_names_what_least_squares_leaves_out(formula, design, cause):
    result = dml(f"{formula} | {CONTROLS}", draw(4000, **design), repeats=1)
    assert f"Most of the gap comes from what it leaves out: {cause}" in note_of(result)
    assert note_of(result).startswith("Two-stage") == ("late" in formula)
    assert "east squares" not in table(result).as_text()


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ ate(d) | d*x + d*I(x**2) + w",
        "ya ~ plr(a) | x + I(x**2) + w",
        "yz ~ pliv(taken, z) | x + I(x**2) + w",
    ],
)
def test_the_parts_add_up_as_in_gelbach(data, formula, monkeypatch):
    """Against a longer least-squares regression, the decomposition is an identity."""
    result = dml(formula, data, dictionary="as_written", weights="wt", repeats=1)
    member = result._pools[0].members[0]
    long = textbook_estimates(result)
    wanted = {n: [] for n in member.estimand.nuisances.values() if isinstance(n, Regression)}
    regressions = list(textbook._unpenalized(member.study, wanted).values())
    dictionary = member.study.dictionary
    kept = tuple(term for term in dictionary.features if term.label in ("d", "x", "w"))
    monkeypatch.setitem(vars(dictionary), "features", kept)
    short = textbook_estimates(result)._replace(regressions=regressions)
    parts = parts_of_gap(short, 0, np.full(len(data), long.values[0]))
    assert_allclose(sum(parts.values()), short.values - long.values, rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "unit"])
def test_the_gap_is_tested_by_the_difference_of_the_influences(cluster):
    data = draw(6000, bend=0.4)
    data["y"] += data.x**2 * data.d * np.random.default_rng(0).standard_normal(400)[data.unit]
    result = dml("y ~ ate(d) | x + w", data, cluster=cluster, repeats=1)
    ols = smf.ols("y ~ d + x + w", data).fit()
    theirs = np.linalg.pinv(ols.model.exog)[1] * ols.resid
    apart = result._scores()[0] / len(data) - theirs
    totals = apart.groupby(data.unit).sum() if cluster else apart
    (found,) = result._fit.least_squares._compare(0)
    statistic = abs(ols.params["d"] - result.params.item()) / np.linalg.norm(totals)
    df = 399 if cluster else np.inf
    assert stats.t.isf(found.pvalue / 2, df) == pytest.approx(statistic, rel=0.005)


def test_a_balanced_experiment_has_an_answer(data):
    """The treatment's moments with the controls are then rounding alone."""
    rows = np.arange(len(data))
    balanced = data.assign(d=rows % 2, k=rows // 2 % 5, g=rows // 10 % 3)
    ols = smf.ols("y ~ d + C(k) + C(g)", balanced).fit()
    found = least_squares("y ~ plr(d) | C(k) + C(g)", balanced, dictionary="linear")
    assert_allclose(found, ols.params["d"], rtol=1e-6)


def test_there_is_no_note_where_the_line_is_right():
    for seed in range(5):
        assert not note_of(dml(f"y ~ ate(d) | {CONTROLS}", draw(seed=seed), repeats=1))


def test_an_estimator_has_no_terms_to_name(data):
    learner = HistGradientBoostingRegressor(max_iter=40)
    note = note_of(dml("y ~ ate(d) | x + w", data, regression=learner, repeats=1))
    assert note.endswith("by more than chance (p < 0.001).")


@pytest.mark.parametrize(
    ("moving", "static", "name"),
    [
        ([], ["tail of x"], "the tail of x"),
        ([], ["upper tail of x"], "the tail of x"),
        (["d"], ["tail of x"], "the effect varying with x"),
        (["d"], [], "the bend in d"),
        (["other"], ["x"], "other × x acting together"),
        ([], list("abcefg"), "a × b × c × e × 2 others acting together"),
    ],
)
def test_terms_have_plain_names(moving, static, name):
    def term(names):
        return Term(tuple(Factor(each, frozenset([each]), (each,), None, 1) for each in names))

    assert plain_name(term(moving), term(static), ["d"]) == name


def test_names_stay_text(data):
    named = data.rename(columns={"x": "<b>_%"})
    summary = dml("y ~ ate(d) | `<b>_%` + w", named, repeats=1).summary()
    assert "bend in &lt;b&gt;_%" in summary.as_html()
    assert "_%" not in summary.as_latex().replace(r"\_\%", "")


def test_it_is_fitted_once_and_only_when_asked(data, monkeypatch):
    calls, fit = [], textbook._unpenalized
    monkeypatch.setattr(textbook, "_unpenalized", lambda *given: calls.append(1) or fit(*given))
    result = dml("y ~ ate(d) | x + w", data, repeats=1)
    table(result).as_text()
    assert not calls
    note = note_of(result)
    result.estimators()
    assert note and note_of(pickle.loads(pickle.dumps(result))) == note
    assert len(calls) == 1


def test_a_summary_skips_it_on_thousands_of_columns(monkeypatch):
    noise = pd.DataFrame(np.random.default_rng(1).standard_normal((2100, 2000))).add_prefix("v")
    data = draw(2100, bend=1)[["y", "d", "x"]].join(noise)
    result = dml("y ~ ate(d) | d + .", data, repeats=1, folds=2, dictionary="as_written")
    monkeypatch.setattr(textbook.Textbook, "estimates", lambda self: pytest.fail("fitted"))
    assert not note_of(result)


def test_a_summary_prints_when_the_data_cannot_be_read(data, monkeypatch):
    def lost(*_):
        raise RuntimeError("the cluster has shut down")

    result = dml("y ~ ate(d) | x + w", data, repeats=1)
    monkeypatch.setattr(textbook, "_unpenalized", lost)
    assert "ate(d)" in result.summary().as_text()
