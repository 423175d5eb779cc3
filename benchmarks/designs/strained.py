"""Designs that strain clusters, bands, small samples and rules. None has a width to meet."""

from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.special import expit

from designs.averages import Draw, coin
from rieszreg import datasets

CONTROLS = "x1 + x2 + x3"


def frame(rng, n, **columns):
    x = rng.standard_normal((3, n))
    return pd.DataFrame({"x1": x[0], "x2": x[1], "x3": x[2]} | columns)


def two_way(rng):
    firm, year = np.divmod(np.arange(40 * 30), 30)

    def shared():
        return rng.standard_normal(40)[firm] + rng.standard_normal(30)[year]

    data = frame(rng, len(firm), firm=firm, year=year)
    data["d"] = coin(rng, 0.5 * data.x1 + 0.7 * shared())
    data["y"] = data.d + data.x1 + 0.7 * shared() + rng.standard_normal(len(firm))
    return Draw(data, f"y ~ ate(d) | {CONTROLS}", 1.0, {"cluster": ["firm", "year"]})


def twenty_clusters(rng, assigned_by_cluster):
    school = np.repeat(np.arange(20), rng.integers(20, 80, 20))
    data = frame(rng, len(school), school=school)
    data["d"] = coin(rng, 0.5 * data.x1 + rng.standard_normal(20)[school])
    if assigned_by_cluster:
        data["d"] = (rng.permutation(20) < 10)[school].astype(int)
    level, gain = rng.standard_normal((2, 20))[:, school]
    data["y"] = data.d * (1 + 0.5 * gain) + data.x1 + level + rng.standard_normal(len(school))
    return Draw(data, f"y ~ ate(d) | {CONTROLS}", 1.0, {"cluster": "school"})


def cluster_dummies(rng):
    state = np.repeat(np.arange(40), 40)
    level, gain = rng.standard_normal((2, 40))[:, state]
    data = frame(rng, len(state), state=state)
    data["d"] = coin(rng, 0.5 * data.x1 + 0.8 * level)
    data["y"] = data.d * (1 + 0.3 * gain) + data.x1 + 2 * level + rng.standard_normal(len(state))
    return Draw(data, f"y ~ ate(d) | {CONTROLS} + C(state)", 1.0, {"cluster": "state"})


def fixed_effects(rng):
    """The same dummies with no clustering, so that the lasso must choose among them."""
    case = cluster_dummies(rng)
    level = rng.standard_normal(40)[case.data.state]
    data = case.data.assign(d=coin(rng, 0.5 * case.data.x1 + 0.8 * level))
    data["y"] = data.d + data.x1 + 0.5 * level + rng.standard_normal(len(data))
    return Draw(data, case.formula, 1.0)


def uneven_groups(rng):
    """Selection and the outcome depend on x1 with a different sign in each group."""
    data = frame(rng, 2000, g=rng.integers(0, 2, 2000))
    slope = np.where(data.g == 1, 1.0, -1.0) * data.x1
    data["d"] = coin(rng, 0.7 * slope)
    data["y"] = data.d + slope + data.x2 + rng.standard_normal(2000)
    return Draw(data, f"y ~ ate(d, by=g) | {CONTROLS}", 1.0)


def effect_along(rng, v, curve, noise=0.0, **columns):
    data = frame(rng, len(v), v=v, **columns)
    data["d"] = coin(rng, 0.6 * data.x1 + 0.3 * np.tanh(v))
    data["y"] = data.d * (curve(v) + noise) + data.x1 + np.tanh(v) + rng.standard_normal(len(v))
    return data


def wave(v):
    return np.sin(2.5 * v)


CATE = f"y ~ cate(d, v) | {CONTROLS}"


def clustered_curve(rng):
    village = np.repeat(np.arange(150), 15)
    v = 0.7 * rng.uniform(-1, 1, 150)[village] + 0.3 * rng.uniform(-1, 1, len(village))
    data = effect_along(rng, v, wave, 0.7 * rng.standard_normal(150)[village], village=village)
    return Draw(data, CATE, wave, {"cluster": "village"})


def weighted_curve(rng):
    gain = rng.standard_normal(4000)
    data = effect_along(rng, rng.uniform(-1, 1, 4000), wave, gain)
    chance = 0.2 + 0.6 * expit(2 * gain)
    return Draw(data.assign(w=1 / chance)[rng.random(4000) < chance], CATE, wave, {"weights": "w"})


def skewed_curve(rng):
    return Draw(effect_along(rng, rng.lognormal(size=2000), np.log), CATE, np.log)


def heaped_curve(rng):
    def jump(v):
        return np.where(v == 0, -1.0, np.sqrt(v))

    v = rng.uniform(0.2, 3, 2000) * (rng.random(2000) < 0.7)
    return Draw(effect_along(rng, v, jump), CATE, jump)


def heavy_tailed_curve(rng):
    """The noise is log-normal, as wealth is."""
    data = effect_along(rng, rng.uniform(-1, 1, 3000), wave)
    data["y"] += 2 * rng.lognormal(sigma=1.2, size=3000)
    return Draw(data, CATE, wave)


def transport_curve(rng):
    data = frame(rng, 2000)
    data["d"] = 0.6 * data.x1 + 0.8 * rng.standard_normal(2000)
    data["y"] = np.sin(data.d) + (1 + 0.5 * data.d) * data.x1 + rng.standard_normal(2000)

    def truth(d):
        return np.sin(d + 0.3) - np.sin(d) + 0.3 * 0.5 * 0.6 * d

    return Draw(data, f"y ~ transport(d=d + 0.3, along=d) | {CONTROLS}", truth)


def worst_curve(rng, smoothness=60.0, bandwidth=0.5):
    """The curve with |θ″| = M that biases the estimate at zero the most, at a wide bandwidth."""
    t = np.linspace(0, 1, 2001)
    u = np.minimum(t / bandwidth, 1)
    kernel = (1 - u**2) * (3 - 7 * u**2)  # the local quadratic's, up to scale
    g = np.cumsum(np.cumsum(kernel[::-1]))[::-1]
    values = smoothness * np.cumsum(np.cumsum(np.sign(g))) * t[1] ** 2

    def curve(v):
        return np.interp(np.abs(v), t, values)

    data = effect_along(rng, rng.uniform(-1, 1, 4000), curve)
    return Draw(data, CATE, curve, band={"smoothness": smoothness, "bandwidth": bandwidth})


def simulated(simulate, key, rng, **options):
    simulation = simulate(seed=int(rng.integers(2**31)), **options)
    return Draw(simulation.data, simulation.formula, simulation.truth[key], simulation.options)


instrument = partial(simulated, datasets.simulate_instrument, "late", n=1000, p=5)
panel = partial(simulated, datasets.simulate_panel, "did", p=3)
event_study = partial(simulated, datasets.simulate_panel, "event_study", p=3)
staggered = {"n": 500, "periods": 4, "cohorts": (3, 4)}


def untidy_sample(rng, n, kind):
    """Give log-normal, mostly-zero and duplicated controls, and each row's effect."""
    z = np.sqrt(0.7) * rng.standard_normal((n, 12)) + np.sqrt(0.3) * rng.standard_normal((n, 1))
    skewed = np.exp(z[:, :4] * [0.5, 1, 1.5, 2])
    seldom = (z[:, 4:8] > [0.5, 1, 1.3, 1.7]) * rng.lognormal(0, 1.5, (n, 4))
    copies = [100 * skewed[:, 1], z[:, 8] + 0.01 * z[:, 11], seldom[:, 0] + seldom[:, 1]]
    x = np.column_stack([skewed, seldom, z[:, 8:11], *copies])
    d = coin(rng, 0.5 * z[:, 1] + 0.4 * z[:, 8] + 0.5 * (seldom[:, 0] > 0) - 0.7)
    base = z[:, 1] + 0.5 * z[:, 2] + 0.5 * np.log1p(seldom[:, 0]) + 0.5 * z[:, 8]
    if kind == "linear":
        base = x[:, :9] @ [0.5, 0.5, 0.2, 0.05, 0.2, 0.1, 0, 0.1, 1]
    effect = 1 + (kind == "varying") * (0.5 * z[:, 1] + 0.5 * z[:, 9])
    y = base + effect * d + rng.standard_normal(n)
    if kind == "binary":
        effect, y = expit(base - 0.5) - expit(base - 1), coin(rng, base - 1 + 0.5 * d)
    return pd.DataFrame(x).add_prefix("x").assign(y=y, d=d), effect


@cache
def risk_difference():
    return untidy_sample(np.random.default_rng(0), 400_000, "binary")[1].mean()


def untidy(rng, n, kind):
    truth = risk_difference() if kind == "binary" else 1.0
    return Draw(untidy_sample(rng, n, kind)[0], "y ~ ate(d) | .", truth)


EFFECTS = {
    "constant": lambda x: 0.3 + 0 * x.x1,
    "smooth": lambda x: 0.5 * x.x1 + 0.5 * x.x2,
    "two_splits": lambda x: np.where((x.x1 > -0.3) & (x.x2 <= 0.5), 1.0, -1.0),
}


def targeted(rng, effect):
    """The truth is each row's effect."""
    data = frame(rng, 1000)
    data["d"] = coin(rng, 0.5 * data.x1 - 0.3 * data.x3)
    data["y"] = data.x1 + np.sin(data.x2) + 0.5 * data.x3 + rng.standard_normal(1000)
    data["y"] += data.d * EFFECTS[effect](data)
    return Draw(data, f"y ~ ate(d) | {CONTROLS}", EFFECTS[effect])
