"""Synthetic control, against exact panels, refits without a donor, and published estimates."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rieszreg import Lasso, RieszError, dml
from rieszreg.functionals.synthetic.weights import donor_weights

CALL = "synth(d, time=year, unit=state)"
PLAIN = f"y ~ {CALL} | 1"


def panel(seed=0, units=25, periods=16, adoption=(12,), noise=1.0, trend=1.0):
    """The first states adopt on these dates and have steeper trends. The effect grows from 1."""
    rng = np.random.default_rng(seed)
    state, year = np.divmod(np.arange(units * periods), periods)
    first = np.append(adoption, np.full(units - len(adoption), np.inf))[state]
    slope = rng.normal(size=units)[state] + np.isfinite(first)
    y = 5 * rng.normal(size=units)[state] + rng.normal(size=periods)[year] + trend * slope * year
    effect = (year - first + 1).clip(0)
    y += effect + noise * rng.normal(size=len(y))
    columns = {"state": state, "year": year, "first": first, "effect": effect, "y": y}
    return pd.DataFrame(columns).assign(d=1 * (year >= first))


def test_proposition_99_lies_among_the_published_estimates(shared_data):
    data = pd.read_csv(shared_data / "prop99.csv.gz")
    result = dml("PacksPerCapita ~ synth(treated, time=Year, unit=State) | 1", data)
    assert -27 < result.params.iloc[0] < -11
    assert result.params.iloc[1:].mean() == pytest.approx(result.params.iloc[0])
    assert result.params.index[1] == "synth(treated)[Year 1989]"
    assert result.table_facts["Least p-value"] == f"{1 / 39:.3f}"


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 99), st.lists(st.integers(5, 14), min_size=1, max_size=4), st.booleans())
def test_parallel_paths_give_the_exact_effects(seed, adoption, has_gaps):
    data = panel(seed, adoption=adoption, noise=0, trend=0)
    data = data.sample(frac=0.96 if has_gaps else 1, random_state=seed)
    treated = data[data["d"] == 1]
    truth = [treated["effect"].mean(), *treated.groupby("year")["effect"].mean()]
    np.testing.assert_allclose(dml(PLAIN, data).params, truth, atol=1e-6)


def test_a_placebo_has_the_weights_of_a_ridge_fit_without_it():
    rng = np.random.default_rng(0)
    x, variance = rng.normal(size=(12, 4)), rng.uniform(1, 3, 12)
    match = donor_weights(x, x[:, :2] + rng.normal(size=(12, 2)), variance, np.arange(12))
    precision = 1 / variance / np.sum(1 / variance)
    x = x - precision @ x
    x /= np.sqrt(precision @ np.sum(x**2, axis=1))
    squares = np.sum((x[:, None] - x) ** 2, axis=2)
    near = (precision * np.exp(-np.sqrt(squares[0] / np.median(squares))))[1:]
    near /= near.sum()
    design = np.column_stack([np.ones(11), x[1:]])
    weighted = design.T * precision[1:]
    slopes = np.linalg.solve(weighted @ design + match.penalty * np.diag([0, 1, 1, 1, 1]), weighted)
    expected = near + (x[0] - near @ x[1:]) @ slopes[1:]
    np.testing.assert_allclose(match.weights[0], [0, *expected], atol=1e-8)


@pytest.mark.parametrize("adoption", [(12,), (9, 11, 11, 13)])
def test_intervals_cover_where_trends_differ(adoption):
    covered, errors = [], []
    for seed in range(50):
        data = panel(seed, adoption=adoption)
        result, truth = dml(PLAIN, data), data.query("d == 1")["effect"].mean()
        lower, upper = result.conf_int().iloc[0]
        covered.append(lower < truth < upper)
        errors.append([result.params.iloc[0] - truth, result.bse.iloc[0]])
    rmse, se = np.sqrt(np.mean(np.square(errors), axis=0))
    assert np.mean(covered) >= 0.9
    assert rmse < 1.5  # a plain difference is off by 8
    assert se < 1.6 * rmse


def test_a_noisy_treated_unit_gets_a_wider_interval():
    data = panel(periods=40, adoption=[35], trend=0)
    extra = 4 * np.random.default_rng(1).normal(size=len(data)) * (data["state"] == 0)
    noisy = dml(PLAIN, data.assign(y=data["y"] + extra))
    assert 3 < noisy.bse.iloc[0] / dml(PLAIN, data).bse.iloc[0] < 6


def test_treated_units_that_share_shocks_count_as_fewer():
    data = panel(units=60, periods=30, adoption=[25] * 20, trend=0)
    shock = 2 * np.random.default_rng(1).normal(size=30)[data["year"]] * (data["state"] < 20)
    shared = dml(PLAIN, data.assign(y=data["y"] + shock))
    assert shared.bse.iloc[0] > 3 * dml(PLAIN, data).bse.iloc[0]


def test_a_control_is_held_fixed_beyond_the_range_of_the_donors():
    data = panel(noise=0.1, trend=0)
    data["x"] = np.random.default_rng(1).normal(size=len(data)) + 6 * data["d"]
    result = dml(f"y ~ {CALL} | x", data.assign(y=data["y"] + 3 * data["x"]))
    np.testing.assert_allclose(result.params, [2.5, 1, 2, 3, 4], atol=0.4)


def test_a_fixed_control_may_predict_the_later_periods():
    data = panel(noise=0.1, trend=0)
    data["x"] = np.append(1.5, np.random.default_rng(1).normal(size=24))[data["state"]]
    data["y"] += 2 * data["x"] * (data["year"] >= 12)
    assert dml(f"y ~ {CALL} | x", data).params.iloc[0] == pytest.approx(2.5, abs=0.4)


def test_other_ways_to_write_a_panel_agree():
    data = panel(adoption=(10, 12))
    expected = dml(PLAIN, data)
    relabelled = data.assign(
        state="s" + (99 - data["state"]).astype(str),
        year=pd.to_datetime((2000 + data["year"]).astype(str)),
        d=data["d"].map({0: "no", 1: "yes"}),
    )
    for result in [
        dml("y ~ synth(adoption=first, time=year, unit=state) | 1", data),
        dml("y ~ synth(d, time=year, group=state) | 1", pd.concat([data, data])),
        dml(PLAIN, relabelled.sample(frac=1, random_state=0)),
        dml(f"y + effect ~ {CALL} | 1", data).by_outcome["y"],
        pickle.loads(pickle.dumps(expected)),
    ]:
        np.testing.assert_allclose(result.conf_int(), expected.conf_int(), rtol=1e-6)


def test_the_last_to_adopt_are_donors_where_all_do():
    data = panel(units=12, adoption=[8] * 4 + [13] * 8, noise=0, trend=0)
    result = dml(PLAIN, data)
    np.testing.assert_allclose(result.params, [3, 1, 2, 3, 4, 5])
    assert "fewer than 5 untreated units" in " ".join(str(result.summary()).split())


def test_weights_and_paths_give_back_the_estimates():
    data = panel(adoption=(10, 12)).assign(w=lambda rows: 1 + rows["state"])
    result, treated = dml(PLAIN, data, weights="w"), data["d"] == 1
    effect, checks = result.params.iloc[0], result.diagnostics()
    assert np.average(result.riesz * data["y"], weights=data["w"]) == pytest.approx(effect)
    assert np.average(result.resid[treated], weights=data["w"][treated]) == pytest.approx(effect)
    np.testing.assert_allclose([checks.units.sum(), checks.periods.sum()], 1)
    np.testing.assert_allclose(result.by_cohort.params.iloc[1:], checks.fit["effect"])
    np.testing.assert_allclose(result.by_event_time.params.iloc[1:], checks.paths["gap"].loc[0:])


def test_the_plot_has_both_paths_and_every_placebo():
    data = panel()
    result = dml(PLAIN, data)
    paths, gaps = result.plot().figure.axes
    treated, synthetic = (line.get_ydata() for line in paths.lines[:2])
    np.testing.assert_allclose(treated, data["y"][:16])
    np.testing.assert_allclose((treated - synthetic)[12:], result.params.iloc[1:])
    assert sum(line.get_gid() == "placebo" for line in gaps.lines) == 24
    assert len(result.diagnostics().plot().axes) == 4


@pytest.mark.parametrize(
    ("formula", "rows", "options", "message"),
    [
        (PLAIN, "state < 5", {}, "has 4 untreated units .* needs 5"),
        (PLAIN, "year > 9", {}, "has 2 before adoption, and needs 3"),
        (PLAIN, "year >= 0", {"cluster": "region"}, "group="),
        (PLAIN, "year >= 0", {"regression": Lasso()}, "Remove riesz= and regression="),
        ("y ~ synth(d, time=year) | 1", "year >= 0", {}, "unit= or group="),
        (PLAIN.replace(")", ", by=region)"), "year >= 0", {}, "takes no by="),
        ("y ~ did(d, time=year, unit=state) | 1", "year >= 0", {}, r"synth\("),
        ("y ~ plr(d) | 1 | state + year", "year >= 0", {}, r"synth\("),
    ],
)
def test_refusals_say_what_to_do(formula, rows, options, message):
    data = panel().query(rows).assign(region=lambda rows: rows["state"] // 3)
    with pytest.raises(RieszError, match=message):
        dml(formula, data, **options)


def test_donors_that_never_differ_cannot_measure_the_noise():
    data = panel()
    with pytest.raises(RieszError, match="all 24 donors move in parallel"):
        dml(PLAIN, data.assign(y=data["y"] * (data["state"] == 0)))


def test_donors_may_be_at_zero_until_adoption():
    data = panel(trend=0)
    data["y"] *= (data["state"] == 0) | (data["year"] >= 12)
    result = dml(PLAIN, data)
    np.testing.assert_allclose(result.diagnostics().units, 1 / 24)
    assert result.bse.iloc[0] > 1


def test_a_level_helps_to_foretell_the_later_periods_but_is_not_extrapolated():
    data = panel(noise=0.1, trend=0, units=60)
    level = data["y"].where(data["year"] < 12).groupby(data["state"]).transform("mean")
    level = np.where(data["state"] == 0, level.max(), level)
    data["y"] += level - data["y"].where(data["year"] < 12).groupby(data["state"]).transform("mean")
    data["y"] += 0.2 * level * (data["year"] >= 12)
    unmatched = 0.2 * (level.max() - level.mean())  # the error of a plain difference
    effect = dml(PLAIN, data).params.iloc[0]
    assert abs(effect - 2.5) < 0.7 * unmatched
    raised = data.assign(y=data["y"] + 1000 * (data["state"] == 0))
    assert dml(PLAIN, raised).params.iloc[0] == pytest.approx(effect)
