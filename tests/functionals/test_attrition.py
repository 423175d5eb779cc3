"""Missing outcomes: weighting against closed forms, and bounds against Lee's trimming."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import norm

from rieszreg import DataError, FormulaError, OverlapError, RieszError, dml


def survey(seed=0, n=2000):
    """Those who gain most are the likeliest to answer. `full` is the outcome of everyone."""
    rng = np.random.default_rng(seed)
    x, u, m = rng.standard_normal((3, n))
    z, g = rng.integers(0, 2, (2, n))
    d = 1 * (1.5 * z + u > 0.7)
    full = d * (1 + 2 * x) + x + g + m + rng.standard_normal(n)
    y = np.where(rng.random(n) < expit(0.3 + x + d), full, np.nan)
    columns = {"y": y, "full": full, "d": d, "z": z, "x": x, "g": g, "m": m}
    return pd.DataFrame(columns | {"w": rng.uniform(0.5, 2, n), "school": np.arange(n) // 20})


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_discrete_control_gives_post_stratification(weights):
    data = survey().assign(high=lambda f: 1 * (f.x > 0), mass=lambda f: f.w if weights else 1.0)
    seen = data.dropna().assign(total=lambda f: f.y * f.mass)
    cells = seen.groupby(["d", "high"])[["total", "mass"]].sum()
    means, shares = cells.total / cells.mass, data.groupby("high").mass.sum() / data.mass.sum()
    result = dml("y ~ ate(d) | high", data, missing="weight", weights=weights)
    assert result.params.item() == pytest.approx((means[1] - means[0]) @ shares)
    assert result.nobs == len(data)
    assert result.resid.isna().equals(data.y.isna())
    assert (result.riesz[data.y.isna()] == 0).all()


@pytest.mark.parametrize(
    "call", ["att(d, by=g)", "plr(d)", "late(d, z)", "mediate(d, m)", "gap(d)", "deriv(m)"]
)
def test_each_estimand_is_that_of_everyone(call):
    data, controls = survey(n=3000), "x + g" + " + d" * (call == "deriv(m)")
    result = dml(f"y ~ {call} | {controls}", data, missing="weight")
    whole = dml(f"full ~ {call} | {controls}", data)
    assert (np.abs(result.params - whole.params) < 2 * result.bse).all()
    assert (result.bse > 0.95 * whole.bse).all()
    assert result.diagnostics().balance["after"].abs().max() < 0.05


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from(["ate(d)", "plr(d)"]), st.floats(-1e4, 1e4))
def test_the_level_of_the_outcome_changes_nothing(seed, call, shift):
    data = survey(seed, 500)
    plain, moved = (
        dml(f"y ~ {call} | x", frame, missing="weight", cluster="school")
        for frame in (data, data.assign(y=data.y + shift))
    )
    assert_allclose([moved.params, moved.bse], [plain.params, plain.bse], rtol=1e-4)


def blocked(seed=0, size=4, n=600):
    """Half of each block is treated. The blocks differ in their outcomes and their losses."""
    rng = np.random.default_rng(seed)
    block, (x, noise) = np.arange(n) // size, rng.standard_normal((2, n))
    d, level = np.arange(n) % 2, rng.standard_normal(n // size)[block]
    full = d * (1 + x) + x + 3 * level + noise
    y = np.where(rng.random(n) < expit(1.3 + 0.7 * x + 0.5 * d + 0.4 * level), full, np.nan)
    return pd.DataFrame({"y": y, "full": full, "d": d, "x": x, "block": block})


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from(["ate", "att"]), st.sampled_from([2, 4, 30]))
def test_blocks_count_by_all_of_their_rows(seed, call, size):
    data = blocked(seed, size)[lambda f: (f.index % 7 > 0) | (size < 30)]
    means = data.groupby(["block", "d"]).y.mean().unstack()
    sizes = data[(data.d == 1) | (call == "ate")].groupby("block").size()
    effects = (means[1] - means[0]).dropna()
    result = dml(f"y ~ {call}(d) | 1 | block", data, missing="weight")
    assert result.params.item() == pytest.approx(np.average(effects, weights=sizes[effects.index]))
    assert result.fittedvalues.isna().equals(data.y.isna())


@pytest.mark.parametrize("size", [2, 4])
def test_small_blocks_give_everyones_effect_and_its_noise(size):
    data = blocked(size=size, n=6000)
    both = dml("y + full ~ ate(d) | x + C(block)", data, missing="weight")
    dropped = dml("y ~ ate(d) | x + C(block)", data)
    assert abs(np.diff(both.params)) < 1.5 * both.bse.iloc[0] < dropped.params.item() - 1
    assert both.bse.iloc[1] < both.bse.iloc[0] < 1.15 * dropped.bse.item()


def test_a_cut_off_keeps_the_fixed_effects_of_rows_it_does_not_learn_from():
    data = blocked(size=2000, n=30_000)
    result = dml("full ~ rd(x, cutoff=0) | d | block", data)
    assert np.corrcoef(result.fittedvalues, data.full)[0, 1] > 0.8
    assert (result.resid.abs() > 1e-9).all()


def test_bounds_take_fixed_effects_as_dummies():
    data = blocked(size=20)
    absorbed, listed = (
        dml(f"y ~ ate(d) | x {blocks}", data, cluster=False).attrition_bounds()
        for blocks in ("| block", "+ C(block)")
    )
    assert_allclose([absorbed.params, absorbed.bse], [listed.params, listed.bse])
    assert "clustered" in str(dml("y ~ ate(d) | x | block", data).attrition_bounds())
    with pytest.raises(RieszError, match="1,500 levels"):
        dml("y ~ ate(d) | x | block", blocked(n=8000)).attrition_bounds()


def test_each_outcome_has_its_own_rows():
    data = survey(n=800).assign(other=lambda f: f.full.where(f.index % 5 > 0))
    together = dml("y + other + full ~ ate(d) | x + m", data, missing="weight")
    alone = [dml(f"{y} ~ ate(d) | x + m", data, missing="weight") for y in ("y", "other", "full")]
    assert_allclose(together.params, [each.params.item() for each in alone])
    assert_allclose(together.by_outcome["other"].bse, alone[1].bse)
    assert "other is missing in" in str(together)


def test_a_ratio_is_that_of_the_two_means():
    data = survey().assign(y=lambda f: (f.full > 1).astype(float).where(f.y.notna()))
    means = dml("y ~ apo(d) | x", data, missing="weight").params
    ratio = dml("y ~ ate(d, scale='ratio') | x", data, missing="weight")
    assert ratio.params.item() == pytest.approx(means.iloc[1] / means.iloc[0], rel=0.01)


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("y ~ qte(d) | x", FormulaError, "does not cover qte"),
        ("y ~ plr(d) | x | school", FormulaError, r"among the controls, in C\(\)"),
        ("young ~ ate(d) | x", OverlapError, "and an outcome"),
        ("treated ~ ate(d) | x", DataError, "Too few rows"),
    ],
)
def test_what_weights_cannot_answer_is_refused(formula, error, words):
    data = survey().assign(young=lambda f: f.y.where(f.x < 0), treated=lambda f: f.y.where(f.d > 0))
    with pytest.raises(error, match=words):
        dml(formula, data, missing="weight")


def test_the_summary_tells_of_uneven_losses():
    data = survey().assign(even=lambda f: f.full.where(f.index % 4 > 0))
    (note,) = (n for n in dml("y ~ ate(d) | x", data).summary().notes if "different rates" in n)
    for rate in data.y.isna().groupby(data.d).mean():
        assert f"{rate:.1%}" in note
    assert "missing='weight'" in note and "attrition_bounds()" in note
    assert "different rates" not in " ".join(dml("even ~ ate(d) | x", data).summary().notes)


@pytest.mark.parametrize(
    ("formula", "remedies"),
    [
        ("y ~ ate(d) | x", [True, True]),
        ("y ~ plr(d) | x", [True, False]),
        ("y ~ plr(d) | x | later", [False, False]),
        ("y ~ ate(d) | x | later", [True, True]),
        ("y ~ sequence(d, [x], later) | 1", [False, False]),
        ("Surv(np.exp(y)) ~ rmst(d, 1) | x", [False, False]),
    ],
)
def test_the_summary_names_only_remedies_that_apply(formula, remedies):
    data = survey().assign(later=lambda f: f.index % 2)
    notes = " ".join(dml(formula, data, repeats=1).summary().notes)
    assert "different rates" in notes and "Missing values cost" in notes
    assert ["missing='weight'" in notes, "attrition_bounds()" in notes] == remedies


def trimmed_by_hand(data):
    """Lee's bounds, where the treated are seen more often."""
    treated, untreated = (np.sort(data.y[data.d == arm].dropna()) for arm in (1, 0))
    kept = len(untreated) / (data.d == 0).sum() * (data.d == 1).sum()
    shares = np.clip(kept - np.arange(len(treated)), 0, 1) / kept
    return np.array([treated @ shares, treated[::-1] @ shares]) - untreated.mean()


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.booleans(), st.sampled_from(["drop", "weight"]))
def test_without_controls_the_bounds_are_lees(seed, tied, missing):
    data = survey(seed, 600)
    data["y"] = (data.y / 4).round() if tied else data.y
    bounds = dml("y ~ ate(d) | 1", data, missing=missing).attrition_bounds()
    assert_allclose(bounds.params, trimmed_by_hand(data), atol=1e-8)
    mirrored = dml("y ~ ate(d, ref=1) | 1", data).attrition_bounds()
    assert_allclose(mirrored.params, -bounds.params[::-1], atol=1e-8)


def test_groups_have_their_own_bounds_and_intervals():
    data = survey()
    bounds = pickle.loads(pickle.dumps(dml("y ~ ate(d, by=g) | 1", data))).attrition_bounds()
    by_hand = [trimmed_by_hand(rows) for _, rows in data.groupby("g")]
    assert_allclose(bounds.params, np.ravel(by_hand), atol=1e-8)
    assert list(bounds.effect_interval().index) == ["ate(d)[g=0]", "ate(d)[g=1]"]
    # Where the bounds are far apart, each end needs one tail alone.
    ends = bounds.params + norm.ppf(0.95) * bounds.bse * [-1, 1, -1, 1]
    assert_allclose(bounds.effect_interval().to_numpy().ravel(), ends, atol=1e-3)


def test_controls_tighten_the_bounds_to_the_sharp_ones():
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 6000))
    d = 1 * (rng.random(6000) < expit(0.5 * x))
    y = np.where(rng.random(6000) < 0.6 + 0.2 * d, d + 3 * x + noise, np.nan)
    data = pd.DataFrame({"y": y, "d": d, "x": x})
    bounds = dml("y ~ ate(d) | x", data).attrition_bounds()
    reach = norm.pdf(norm.ppf(0.75)) / 0.75
    assert (np.abs(bounds.params - [1 - reach, 1 + reach]) < 2.5 * bounds.bse).all()
    moved = dml("I(y + 1000) ~ ate(d) | x", data).attrition_bounds()
    assert_allclose([moved.params, moved.bse], [bounds.params, bounds.bse], rtol=1e-4)
    assert "95% interval for ate(d)" in str(bounds)


@pytest.mark.parametrize(
    ("formula", "words"), [("full ~ ate(d) | x", "no attrition"), ("y ~ plr(d) | x", "Fit ate")]
)
def test_bounds_need_attrition_and_arms(formula, words):
    with pytest.raises(RieszError, match=words):
        dml(formula, survey(n=400)).attrition_bounds()


def test_job_corps_has_the_bounds_of_pyleebounds(shared_data):
    data = pd.read_csv(shared_data / "jobcorps.csv.gz")
    data["y"] = np.log(data.earny4.where(data.earny4 > 0))
    bounds = dml("y ~ ate(assignment) | 1", data).attrition_bounds()
    assert_allclose(bounds.params, [-0.0115, 0.1304], atol=5e-4)  # it trims whole rows


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(0, 999))
def test_bounds_never_cross_where_the_arms_lose_alike(seed):
    data = survey(seed, 600).assign(y=lambda f: f.full.where(f.index % 5 > 0))
    bounds = dml("y ~ ate(z, by=g) | x + m + C(school)", data, cluster=False).attrition_bounds()
    assert (np.diff(bounds.params)[::2] >= -1e-12).all()
