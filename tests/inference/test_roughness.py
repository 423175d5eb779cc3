import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

from rieszreg import dml
from rieszreg.inference import influence
from rieszreg.inference.polynomials import LocalPolynomial, epanechnikov
from rieszreg.inference.roughness import Roughness
from rieszreg.inference.scores import Score
from rieszreg.inference.smoothing import Smoother
from rieszreg.inference.variance import Variance
from rieszreg.inference.windows import Axis


def step(v):
    return 2.0 * (v > 0.3)


def axis_of(v):
    return Axis.of("v", v, np.arange(len(v)), moved=False)


def steps_of(v, y, **variance):
    """Give the places that a step may follow."""
    found = Roughness(axis_of(v), Score(y[None], None), Variance(len(v), **variance))
    return found.bins.values[found.sizes.any(axis=0)]


def sample(effect=step, n=3000, seed=0):
    rng = np.random.default_rng(seed)
    v, x = rng.uniform(-1, 1, n), rng.standard_normal(n)
    d = 1 * (0.4 * x + rng.standard_normal(n) > 0)
    noise = x + 0.5 * rng.standard_normal(n)
    columns = {"g": np.arange(n) % 2, "school": np.arange(n) % 61, "w": rng.uniform(1, 4, n)}
    return pd.DataFrame(
        {"y": d * effect(v) + noise, "noise": noise, "d": d, "v": v, "x": x} | columns
    )


def covers(band, truth):
    return ((band["lower"] <= truth) & (truth <= band["upper"])).all()


def jump_notes(result):
    return [note for note in result.summary().notes if "may jump" in note]


@pytest.mark.parametrize(
    ("curve", "widest"),
    [
        pytest.param(lambda v: 2 * expit(30 * v), 0.3, id="steep"),
        pytest.param(lambda v: 0.6 * np.floor(2.5 * v + 0.5), 0.5, id="staircase"),
        pytest.param(lambda v: np.exp(-((v / 0.05) ** 2)), 0.45, id="spike"),
        pytest.param(lambda v: step(v) - step(v - 0.12), 0.45, id="two jumps"),
        pytest.param(lambda v: 1e6 + 1e3 * step(v) + np.sin(3 * v), 0.8, id="huge jump"),
    ],
)
def test_the_band_covers_a_rough_curve(curve, widest):
    def band_of(seed):
        return dml("y ~ ate(d, along=v) | x", sample(curve, seed=seed), repeats=1).band()

    bands = list(map(band_of, range(12)))
    assert sum(covers(band, curve(band["point"])) for band in bands) >= 10
    assert np.median([band["upper"] - band["lower"] for band in bands]) / 2 < widest


@pytest.mark.parametrize("curve", [np.zeros_like, lambda v: np.sin(np.pi * v), lambda v: v**2])
def test_few_smooth_curves_allow_for_any_bias(curve):
    def is_rough(seed):
        rng = np.random.default_rng(seed)
        v = rng.uniform(-1, 1, 3000)
        return len(steps_of(v, curve(v) + rng.standard_normal(3000))) > 0

    assert sum(map(is_rough, range(100))) <= 20


def test_without_noise_only_a_real_jump_is_rough():
    v = np.linspace(-1, 1, 1000)
    assert not len(steps_of(v, 0.1 + 0 * v))
    assert not len(steps_of(v, 3 * v - v * v))
    assert np.abs(steps_of(v, step(v) + v) - 0.3).min() < 0.005


def test_shocks_to_clusters_are_no_jumps():
    rng = np.random.default_rng(0)
    cluster = np.arange(6000) % 150
    v, shock = rng.standard_normal((2, 150))[:, cluster]
    y = shock + 0.3 * rng.standard_normal(6000)
    assert len(steps_of(v, y))
    assert not len(steps_of(v, y, clusters=(cluster,)))


@pytest.mark.parametrize(
    ("call", "options"),
    [("ate", {}), ("att", {}), ("ate", {"weights": "w"}), ("ate", {"cluster": "school"})],
)
def test_the_band_covers_a_jump(call, options):
    def covered(seed):
        result = dml(f"y ~ {call}(d, along=v) | x", sample(seed=seed), repeats=1, **options)
        band = result.band()
        assert jump_notes(result)
        return covers(band, step(band["point"])), (band["upper"] - band["lower"]).median()

    covering, widths = zip(*map(covered, range(6)), strict=True)
    assert sum(covering) >= 5
    assert np.mean(widths) < 0.55


def test_a_few_clusters_can_show_a_jump():
    def covered(seed):
        data = sample(seed=seed).assign(state=np.arange(3000) % 8)
        band = dml("y ~ ate(d, along=v) | x", data, cluster="state", repeats=1).band()
        return covers(band, step(band["point"]))

    assert sum(map(covered, range(6))) >= 5


def test_at_finds_a_value_in_single_precision():
    data = sample().assign(grade=lambda f: (2.5 + f.v / 2).round(1))
    frames = data, data.astype({"grade": "float32"})
    fits = [dml("y ~ ate(d, along=grade, at=[2.3]) | 1", each, repeats=1) for each in frames]
    assert fits[1].params.iloc[0] == pytest.approx(fits[0].params.iloc[0], abs=1e-4)


def test_a_point_whose_side_is_unknown_spans_both():
    data = sample().query("abs(v - 0.3) > 0.02")
    band = dml("y ~ ate(d, along=v, at=[0.2, 0.3, 0.4]) | x", data, repeats=1).band()
    assert band["estimate"][[0, 2]].tolist() == pytest.approx([0, 2], abs=0.3)
    assert band["pointwise_lower"][1] < 0 < 2 < band["pointwise_upper"][1]


@pytest.mark.parametrize("threshold", [50, 64])
def test_a_jump_at_a_round_age(threshold):
    data = sample().assign(age=lambda f: 25 + f.index % 41)
    data["y"] = data.noise + 2 * data.d * (data.age >= threshold)
    result = dml("y ~ ate(d, along=age, at=[49, 50, 63, 64]) | x", data, repeats=1)
    low, high = result.conf_int().to_numpy().T
    assert (high - low).max() < 1
    expected = [2 * (age >= threshold) for age in (49, 50, 63, 64)]
    assert result.bse.max() < 0.2
    assert (np.abs(result.params - expected) < 3.5 * result.bse).all()


def test_a_dose_curve_jumps():
    data = sample().assign(y=lambda f: f.noise + f.v + step(f.v))
    band = dml("y ~ dose(v) | x", data, repeats=1).band()
    assert covers(band, band["point"] + step(band["point"]))


@pytest.mark.parametrize("bandwidth", [None, 0.8])
def test_only_the_group_that_jumps_allows_for_it(bandwidth):
    data = sample(n=5000, seed=1).assign(y=lambda f: f.noise + f.d * f.g * step(f.v))
    result = dml("y ~ ate(d, along=v, by=g) | x", data, repeats=1)
    (note,) = jump_notes(result)
    assert "g=1" in note
    band = result.band(bandwidth=bandwidth)
    assert covers(band, (band["curve"] == "g=1") * step(band["point"]))


def test_a_one_sided_window_is_weighted_least_squares():
    data = sample()
    v, y = data.v.to_numpy(), data.y.to_numpy()
    above = axis_of(v).between(0.3, np.inf)
    window = LocalPolynomial(above, Score(y[None], None), 0.3, 0.4, 2, epanechnikov).window()
    near = (v >= 0.3) & (v < 0.7)
    u = (v[near] - 0.3) / 0.4
    expected = sm.WLS(y[near], np.vander(u, 3), 1 - u**2).fit(cov_type="HC3")
    assert window.by_repeat[0] == pytest.approx(expected.params[-1])
    assert np.linalg.norm(window.influence) == pytest.approx(expected.bse[-1])


def test_the_shortcut_for_many_rows_takes_windows_of_any_width(monkeypatch):
    data = sample(n=40_000)
    score, variance = Score(data.y.to_numpy()[None], None), Variance(len(data))
    points, widths = np.array([0.1, 0.2, 0.4, 0.5]), np.array([0.4, 0.05, 0.1, 0.4])
    smoother = Smoother(axis_of(data.v.to_numpy()), points, widths, np.zeros(4), variance)
    plain = variance.spread([smoother.estimates(score)]).covariance
    monkeypatch.setattr(influence, "MANY_ROWS", 0)
    assert variance.spread([smoother.estimates(score)]).covariance == pytest.approx(plain)


def test_one_jump_does_not_hide_the_others():
    found = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        v = rng.uniform(0, 1, 4000)
        places = steps_of(v, 0.8 * np.floor(5 * v) + rng.standard_normal(4000))
        found += sum(np.abs(places - k / 5).min() < 0.005 for k in range(1, 5))
    assert found == 40


def test_a_first_stage_does_not_take_the_curves_bias():
    data = sample().assign(taken=lambda f: f.d * (f.index % 5 > 0))
    data["y"] = data.noise + data.taken * step(data.v)
    result = dml("y ~ late(taken, d, along=v) | x", data, repeats=1)
    band = result.band()
    assert covers(band, step(band["point"]))
    stage = result.first_stage
    assert (np.ptp(stage.conf_int().to_numpy(), axis=1) < 2 * 2.2 * stage.bse).all()
