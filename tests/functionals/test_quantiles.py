"""Quantile effects and the distribution functions behind them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.special import expit, ndtr, ndtri

from rieszreg import FormulaError, OverlapError, RieszError, dml
from rieszreg.inference.quantiles import Distribution, QuantileGap

QUARTILES = np.array([0.25, 0.5, 0.75])
AT = "at=[0.25, 0.5, 0.75]"


def sample(n, confounding=0.7, seed=0):
    """The untreated outcome is standard normal, and the treated one is 1 + 2 × that."""
    rng = np.random.default_rng(seed)
    x, noise = rng.standard_normal((2, n))
    d, latent = 1 * (rng.random(n) < expit(confounding * x)), 0.8 * x + 0.6 * noise
    columns = {"x": x, "d": d, "latent": latent, "g": rng.integers(2, size=n)}
    return pd.DataFrame(columns | {"y": d + (1 + d) * latent})


@pytest.fixture(scope="module")
def data():
    return sample(4000)


@pytest.fixture(scope="module")
def curve(data):
    return dml("y ~ qte(d) | x", data, repeats=1)


def test_the_quartile_effects_of_401k_eligibility_are_those_of_doubleml(shared_data):
    controls = "age + inc + educ + fsize + marr + twoearn + db + pira + hown"
    sipp = pd.read_csv(shared_data / "sipp1991.csv")
    result = dml(f"net_tfa ~ qte(e401, {AT}) | {controls}", sipp)
    published, se = np.array([1000, 4601, 12410]), np.array([245, 448, 1018])
    assert (np.abs(result.params - published) < 1.5 * se).all()


def test_the_band_holds_the_true_curve(curve):
    band = curve.band()
    truth = 1 + ndtri(band["point"])
    assert len(band) == 17
    assert ((band["lower"] < truth) & (truth < band["upper"])).all()
    assert (band["upper"] - band["lower"]).max() < 0.7


def test_each_arm_has_its_true_distribution_function(curve):
    bands = dict(list(curve.distribution().groupby("curve")))
    for name, (mean, size) in {"d = 0": (0, 1), "d = 1": (1, 2)}.items():
        band = bands[name]
        truth = ndtr((band["point"] - mean) / size)
        assert ((band["lower"] < truth) & (truth < band["upper"])).all()
        assert (band["upper"] - band["lower"]).max() < 0.08


def test_effects_on_the_treated_are_those_of_their_own_potential_outcomes(data):
    result = dml(f"y ~ qtt(d, {AT}) | x", data, repeats=1)
    truth = 1 + np.quantile(data.loc[data["d"] == 1, "latent"], QUARTILES)
    assert (np.abs(result.params - truth) < 2.5 * result.bse).all()
    assert (truth - 1 - ndtri(QUARTILES) > 3 * result.bse).all()  # the overall effect would fail


def test_an_experiment_has_the_textbook_estimates_and_errors():
    data = sample(20_000, confounding=0)
    result = dml(f"y ~ qte(d, {AT}) | 1", data)
    arms = data.groupby("d")["y"].quantile(QUARTILES)
    np.testing.assert_allclose(result.params, arms[1] - arms[0], atol=0.003)
    density = np.exp(-(ndtri(QUARTILES) ** 2) / 2) / np.sqrt(2 * np.pi)
    se = np.sqrt((1 + 4) * QUARTILES * (1 - QUARTILES) / 10_000) / density
    np.testing.assert_allclose(result.bse, se, rtol=0.2)


def test_weights_and_groups_give_weighted_quantiles_within_each(data):
    data = data.assign(w=1 + 3 * (data["y"] > 0), y=data["y"] * (1 + data["g"]))
    result = dml(f"y ~ qte(d, {AT}, by=g) | 1", data, weights="w", repeats=1)
    arms = data.loc[data.index.repeat(data["w"])].groupby(["d", "g"])["y"].quantile(QUARTILES)
    assert result.params.index[3] == "qte(d)[g=1, quantile=0.25]"
    assert (np.abs(result.params.to_numpy() - (arms[1] - arms[0])) < 0.4 * result.bse.values).all()


def test_copies_of_a_row_in_one_cluster_add_no_precision(data):
    few = data[:1500]
    copies = few.loc[few.index.repeat(4)].reset_index(names="row")
    plain = dml(f"y ~ qte(d, {AT}) | x", few, repeats=1)
    clustered = dml(f"y ~ qte(d, {AT}) | x", copies, cluster="row", repeats=1)
    np.testing.assert_allclose(clustered.bse, plain.bse, rtol=0.2)


def test_a_mass_at_zero_has_no_effect_inside_it_and_doubt_at_its_edge(data):
    edge = ndtr(-0.5)  # the treated arm's mass ends here
    result = dml(f"pmax(y, 0) ~ qte(d, at=[0.1, {edge}, 0.7]) | x", data, repeats=1)
    inside, at_edge, above = result.conf_int().to_numpy()
    assert list(inside) == [0, 0]
    assert result.pvalues.iloc[0] == 1
    assert at_edge[0] == 0 < at_edge[1]
    assert above[0] < 1 + ndtri(0.7) < above[1]
    assert "inside a mass" in " ".join(result.summary().notes)


@pytest.mark.parametrize("seed", range(4))
def test_a_binary_outcome_near_its_step_allows_both_values(seed):
    """The untreated median is zero, by a hair."""
    data = sample(1000, seed=seed)
    result = dml("I(latent + d > 0.01) ~ qte(d, at=0.5) | x", data, repeats=1)
    assert result.conf_int(joint=True, alpha=0.01).to_numpy().tolist() == [[0, 1]]
    assert result.bse.item() > 0


@pytest.mark.parametrize("outcome", ["y", "I(d * (y > 1))"])
def test_a_quantile_past_the_last_rows_has_no_false_limit(data, outcome):
    limits = dml(f"{outcome} ~ qte(d, at=[0.5, 0.98]) | 1", data[:200], repeats=1).conf_int()
    assert np.isfinite(limits.iloc[0]).all()
    assert np.isinf(limits.iloc[1]).all()


def test_tests_and_intervals_agree(data):
    result = dml("y ~ qte(d, at=[0.12, 0.2]) | x", data, repeats=1)
    for row, pvalue in enumerate(result.pvalues):
        wide, narrow = (result.conf_int(pvalue * f).iloc[row] for f in (0.95, 1.05))
        assert wide[0] <= 0 <= wide[1]
        assert not narrow[0] <= 0 <= narrow[1]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(0.2, 0.8), st.floats(-0.9, 0.9), st.floats(0.2, 5))
def test_straight_quantile_functions_give_walds_interval(level, correlation, slope):
    chances = np.linspace(0, 1, 200_001)
    first, second = (Distribution(s * chances, chances, len(chances)) for s in (slope, 1))
    covariance = 1e-5 * np.array([[1, correlation], [correlation, 1]])
    lower, upper = QuantileGap(first, second, level, covariance, np.inf).limits(2)
    contrast = np.array([slope, -1])
    assert upper - lower == pytest.approx(4 * np.sqrt(contrast @ covariance @ contrast), rel=0.02)


def test_several_outcomes_and_a_mean_share_one_fit(data):
    result = dml(f"y + I(-y) ~ qte(d, {AT}) + ate(d) | x", data, repeats=1)
    own, mirrored = (each.params.to_numpy() for each in result.by_outcome.values())
    np.testing.assert_allclose(own, -mirrored[[2, 1, 0, 3]], atol=0.02)
    assert result.distribution()["curve"].nunique() == 4


def test_each_method_works_or_says_why(curve):
    again = pickle.loads(pickle.dumps(curve))
    assert again.plot(ax=Figure().subplots()).get_xlabel() == "quantile"
    assert again.plot_distribution(ax=Figure().subplots()).get_xlabel() == "y"
    assert again.test_constant().pvalue < 0.01
    assert again.diagnostics().balance["after"].abs().max() < 0.1
    for method in (again.sensitivity, again.estimators, lambda: again.project("x")):
        with pytest.raises(RieszError):
            method()


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("qte(d, at=[25, 50]) | x", "between 0 and 1"),
        ("qte(d, along=x) | x", "no meaning"),
        ("qte(d, by=d) | x", "qtt"),
    ],
)
def test_what_has_no_meaning_is_refused(data, right, message):
    with pytest.raises(FormulaError, match=message):
        dml(f"y ~ {right}", data)


def in_levels(count, size, seed=0):
    """A level's effect confounds, and the treatment adds one to every quantile."""
    rng = np.random.default_rng(seed)
    g = rng.integers(count, size=count * size)
    level, (x, noise) = rng.standard_normal(count)[g], rng.standard_normal((2, len(g)))
    d = 1 * (rng.logistic(size=len(g)) < 0.7 * level + 0.6 * x)
    return pd.DataFrame({"g": g, "x": x, "d": d, "y": d + level + x + noise})


@pytest.mark.parametrize("call", ["qte", "qtt"])
def test_a_factor_of_many_small_levels_is_absorbed_and_leaves_no_bias(call):
    result = dml(f"y ~ {call}(d, {AT}) | x + C(g)", in_levels(2000, 10))
    assert "where g has both arms" in result.params.index[0]
    assert (np.abs(result.params - 1) < 3 * result.bse).all() and (result.bse < 0.045).all()
    assert len(pickle.loads(pickle.dumps(result)).distribution()) == 78


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(4, 30))
def test_with_levels_alone_the_quantiles_are_those_of_the_stratified_weights(seed, size):
    data = in_levels(60, size, seed)
    found = dml(f"y ~ qte(d, {AT}) | 1 | g", data, repeats=1)
    share = data.groupby("g")["d"].transform("mean")
    both = data.assign(w=1 / np.where(data["d"], share, 1 - share))[(share > 0) & (share < 1)]
    treated, untreated = (
        np.quantile(arm["y"], QUARTILES, weights=arm["w"], method="inverted_cdf")
        for arm in (both[both["d"] == 1], both[both["d"] == 0])
    )
    assert (np.abs(found.params - (treated - untreated)) < found.bse).all()


def test_parallel_trends_are_not_taken_to_impute_a_quantile():
    state, year = np.divmod(np.arange(600), 15)
    d = 1 * ((state < 20) & (year >= 5 + state % 4))
    y = d + np.random.default_rng(0).standard_normal(600)
    data = pd.DataFrame({"y": y, "d": d, "state": state, "year": year})
    with pytest.raises(OverlapError, match="not a quantile"):
        dml("y ~ qtt(d) | C(state) + C(year)", data)


def test_quantiles_and_a_mean_share_one_formula(data):
    both = dml("y ~ qte(d, at=0.5) + ate(d) | x", data, repeats=2)
    assert np.allclose(both.params, 1, atol=0.2) and both.cov_params().iloc[0, 1] > 0


def test_an_overwhelming_effect_shows_a_round_cap_on_its_statistic(data):
    result = dml(f"I(y + 100 * d) ~ qte(d, {AT}) | x", data)
    assert result.tvalues.tolist() == pytest.approx([40] * 3, abs=1e-3)
    assert (result.pvalues == 0).all()
