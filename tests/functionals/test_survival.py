"""Survival, against Kaplan–Meier's curve, survRM2's published figures and known hazards."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import SurvfuncRight

from rieszreg import DataError, FormulaError, RieszError, dml, table
from rieszreg.exceptions import OverlapError

TIMES = [1, 2, 3]


def hazard(x, d):
    return 0.25 * np.exp(0.8 * x - 0.5 * d)


def frail(seed=0, n=600, step=0.0):
    """The frail are likelier to be treated, to die and to leave."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(n)
    d = 1 * (0.4 * x + rng.standard_normal(n) > 0)
    times = rng.exponential([1 / hazard(x, d), 5 * np.exp(-0.8 * x)])
    death, leaving = np.ceil(times / step) * step if step else times
    columns = {"t": np.minimum(death, leaving), "died": 1 * (death <= leaving), "d": d, "x": x}
    return pd.DataFrame(columns | {"w": rng.integers(1, 4, n), "g": rng.integers(0, 2, n)})


def kaplan_meier(data, times=TIMES, weights=None):
    """Give the curve, its errors, and the area under it up to the last time."""
    curve = SurvfuncRight(data.t, data.died, freq_weights=weights and data[weights])
    steps, heights = np.searchsorted(curve.surv_times, times, "right"), np.r_[1, curve.surv_prob]
    widths = np.diff(np.r_[0, curve.surv_times[: steps[-1]], times[-1]])
    return heights[steps], np.r_[0, curve.surv_prob_se][steps], widths @ heights[: len(widths)]


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([0, 0.3, 1]), st.sampled_from([None, "w"]))
def test_with_no_controls_it_is_kaplan_meier(seed, step, weights):
    data = frail(seed, 200, step)
    data.loc[:5, "t"] = 0.0
    result = dml(f"Surv(t, died) ~ ate(d, at={TIMES}) + rmst(d, 3) | 1", data, weights=weights)
    off, on = (kaplan_meier(arm, weights=weights) for _, arm in data.groupby("d"))
    assert_allclose(result.params, [*(on[0] - off[0]), on[2] - off[2]], atol=1e-9)
    assert_allclose(result.survival()["estimate"], [*off[0], *on[0]], atol=1e-9)


@pytest.mark.parametrize("step", [0, 1])
def test_errors_are_greenwoods_in_each_group(step):
    data = frail(n=3000, step=step)
    result = dml("Surv(t, died) ~ ate(d, at=3, by=g) | 1", data)
    curves = np.array([kaplan_meier(cell, [3])[:2] for _, cell in data.groupby(["g", "d"])])
    chances, errors = curves.reshape(2, 2, 2).T
    assert_allclose(result.params, chances[1] - chances[0])
    assert_allclose(result.bse, np.hypot(*errors), rtol=0.02)


def test_discrete_controls_give_the_standardized_curves():
    data = frail(n=3000, step=0.5).assign(x=lambda f: pd.qcut(f.x, 3, labels=False))
    cells = {key: kaplan_meier(cell)[0] for key, cell in data.groupby(["x", "d"])}
    gaps = np.array([cells[x, 1] - cells[x, 0] for x in range(3)])
    for call, rows in ("ate", data), ("att", data[data.d == 1]):
        result = dml(f"Surv(t, died) ~ {call}(d, at={TIMES}) | C(x)", data)
        expected = np.bincount(rows.x) @ gaps / len(rows)
        assert (np.abs(result.params - expected) < 0.3 * result.bse).all()


def test_censoring_may_depend_on_the_controls():
    data = frail(n=8000)
    result = dml("Surv(t, died) ~ apo(d, at=3) | x", data, repeats=1)
    truth = [np.exp(-3 * hazard(data.x, d)).mean() for d in (0, 1)]
    assert (np.abs(result.params - truth) < 3 * result.bse).all()
    assert kaplan_meier(data[data.d == 0])[0][-1] - truth[0] > 8 * result.bse.iloc[0]


def test_several_arms_and_ratios_compare_the_arms_curves():
    data = frail().assign(arm=lambda f: f.d + f.g)
    result = dml("Surv(t, died) ~ ate(arm, at=2, scale='ratio') | 1", data)
    chances = np.ravel([kaplan_meier(arm, [2])[0] for _, arm in data.groupby("arm")])
    assert_allclose(result.params, chances[1:] / chances[0])
    adjusted = dml("Surv(t, died) ~ ate(arm, at=2) | x", data)
    assert list(adjusted.params.index) == [f"ate(arm)[{k} vs 0, time=2]" for k in (1, 2)]


def test_the_mayo_trial_gives_the_published_restricted_mean(shared_data):
    data = pd.read_csv(shared_data / "pbc.csv.gz")
    result = dml("Surv(years, death) ~ rmst(arm, horizon=10) | 1", data)
    assert result.params.item() == pytest.approx(-0.137, abs=5e-4)
    assert_allclose(result.conf_int().to_numpy(), [[-0.939, 0.665]], atol=0.005)


def test_events_may_be_coded_as_in_r():
    data = frail(n=200).assign(
        two=lambda f: f.died + 1, word=lambda f: f.died.map({0: "Censored", 1: "Relapse"})
    )
    outcomes = ["t, died", "t, two", "t, two == 2", "t, word", "event=C(two), time=t"]
    fits = [dml(f"Surv({each}) ~ ate(d, at=2) | x", data, repeats=1) for each in outcomes]
    assert len({fit.params.item() for fit in fits}) == 1
    uncensored = dml("Surv(t) ~ ate(d, at=2) | 1", data).params.item()
    assert uncensored == pytest.approx((data.t > 2).groupby(data.d).mean().diff().iloc[1])


def test_times_before_any_event_get_no_interval():
    result = dml("Surv(t + 1, died) ~ ate(d, at=[0.5, 2]) | 1", frail())
    assert list(result.params.index) == ["ate(d)[time=2]"]
    assert "No row has the event by time 0.5" in " ".join(result.summary().notes)


def test_the_summary_says_when_a_cohort_is_no_longer_followed():
    data = frail(n=1500)
    end = np.where(data.g, 1.2, np.inf)
    cut = data.assign(t=np.minimum(data.t, end), died=data.died * (data.t <= end))
    calls = [("ate(d, at=[1, 2])", data), ("ate(d)", cut)]
    fits = [dml(f"Surv(t, died) ~ {call} | x + g", rows, repeats=1) for call, rows in calls]
    whole, short = (" ".join(fit.summary().notes) for fit in fits)
    assert "extrapolates" not in whole and "From time 1." in short
    for call in ("ate(d, at=[1, 2])", "rmst(d, horizon=2)"):
        with pytest.raises(OverlapError, match="From time 2 on"):
            dml(f"Surv(t, died) ~ {call} | x + g", cut, repeats=1)


def test_a_curve_has_a_band_and_a_plot_of_each_arm():
    result = pickle.loads(pickle.dumps(dml("Surv(t, died) ~ ate(d) | x", frail(), repeats=1)))
    band, arms = result.band(), result.survival()
    assert 15 < len(band) <= 40
    assert (band["lower"] < band["pointwise_lower"]).all()
    off, on = (own["estimate"].to_numpy() for _, own in arms.groupby("curve"))
    assert_allclose(on - off, band["estimate"], atol=1e-9)
    drawn = [line.get_ydata() for line in result.plot_survival().lines]
    assert any(np.array_equal(line, on) for line in drawn)
    assert "Untreated mean" not in table(result).as_text()
    with pytest.raises(RieszError, match="censored"):
        dml("Surv(t, died) ~ rmst(d, 2) | 1", frail()).sensitivity()


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("Surv(t, died) ~ ate(d, at=[1, 900]) | x", DataError, "follow-up of d = . ends at"),
        ("Surv(t, died) ~ rmst(d, horizon=900) | x", DataError, "follow-up"),
        ("Surv(t, died) ~ ate(d, at=-1) | x", FormulaError, "times from 0"),
        ("Surv(t, died * (t > 2)) ~ ate(d, at=1) | x", DataError, "first event is at 2"),
        ("Surv(t, died * (t > 2)) ~ rmst(d, 1) | x", DataError, "not the censored ones"),
        ("Surv(t, died) ~ rmst(d) | x", FormulaError, "horizon=5"),
        ("Surv(t, died) ~ plr(d) | x", FormulaError, "not plr"),
        ("Surv(t, died) ~ ate(d) | x + died", FormulaError, "also among the controls"),
        ("Surv(t, died) ~ ate(d) | x | g", FormulaError, "no fixed effects"),
        ("Surv(t, died) + w ~ ate(d) | x", FormulaError, "Only some"),
        ("Surv(w, t, died) ~ ate(d) | x", FormulaError, "Late entry"),
        ("Surv(t, w) ~ ate(d) | x", DataError, "w == 3"),
        ("Surv(t, 0 * died) ~ ate(d) | x", DataError, "no event"),
        ("Surv(x, died) ~ ate(d) | 1", DataError, "cannot be negative"),
        ("t ~ rmst(d, horizon=2) | x", FormulaError, "needs a duration"),
    ],
)
def test_what_has_no_answer_is_refused(formula, error, words):
    with pytest.raises(error, match=words):
        dml(formula, frail(n=200))
