"""Designs for ratios and links, for estimands learned in stages, and for dependent rows."""

from __future__ import annotations

from functools import cache

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, ndtri

import rieszreg
from designs.averages import Draw, coin, covariates, frame, index, terms
from designs.course import layout, plain

NORMAL = ndtri((np.arange(20_000) + 0.5) / 20_000)  # a mean over these is a normal expectation


# Ratios and links


def risk_ratio(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 3000, 30)
    risk = 1.5 * index(z, 0.5)
    d = coin(rng, 0.5 * risk)
    truth = expit(1.5 * NORMAL - 2.5).mean() / expit(1.5 * NORMAL - 3).mean()
    return plain(z, coin(rng, risk - 3 + 0.5 * d), d, truth, "ate(d, scale='ratio')")


def visits(rng: np.random.Generator) -> Draw:
    """An overdispersed count."""
    z = covariates(rng, 3000, 10)
    need = 0.9 * index(z, 0.5)
    d = coin(rng, 0.7 * need)
    y = rng.poisson(np.exp(need + 0.3 * d) * rng.gamma(2, 0.5, 3000))
    return plain(z, y, d, 100 * np.expm1(0.3), "ate(d, scale='percent')")


def patents(rng: np.random.Generator) -> Draw:
    """Counts in a panel, with many zeros, and firms that never have one."""
    firm, year = layout(400, 8)
    size, z = rng.standard_normal(400)[firm], covariates(rng, 3200, 5)
    d = 0.5 * size + 0.6 * np.abs(z[:, 0]) + 0.7 * rng.standard_normal(3200)
    rate = np.exp(size - 1 + 0.1 * year + 0.3 * d - 0.7 * np.abs(z[:, 0]))
    y = rng.poisson(rate * rng.gamma(4, 0.25, 3200))
    formula = f"y ~ plr(d, link='log') | {terms(1, 5)} | firm + year"
    return Draw(frame(z, y=y, d=d, firm=firm, year=year), formula, 0.3)


def log_odds(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 4000, 10)
    both = z[:, 0] * z[:, 3]
    d = coin(rng, 0.6 * both + 0.4 * z[:, 0])
    y = coin(rng, 0.5 * d + 0.8 * both + index(z, 2) - 1)
    return plain(z, y, d, 0.5, "plr(d, link='logit')")


# Estimands learned in stages


def attrition(rng: np.random.Generator) -> Draw:
    """Those who gain most are the likeliest to answer."""
    z = covariates(rng, 3000, 8)
    d = coin(rng, 0.4 * z[:, 1])
    y = d * (1 + z[:, 0]) + z[:, 0] + z[:, 1] + rng.standard_normal(3000)
    y = np.where(coin(rng, 0.6 + 0.8 * z[:, 0] + 0.4 * d), y, np.nan)
    return Draw(frame(z, y=y, d=d), f"y ~ ate(d) | {terms(1, 8)}", 1.0, {"missing": "weight"})


def mediation(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 3000, 8)
    both = z[:, 0] * z[:, 4]
    d = coin(rng, 0.6 * z[:, 0] + 0.4 * both)
    m1 = 0.6 * d + 0.5 * z[:, 0] + np.abs(z[:, 2]) + rng.standard_normal(3000)
    m2 = 0.3 * d + 0.3 * m1 + rng.standard_normal(3000)
    y = 0.5 * d + (0.8 + 0.4 * d) * m1 + 0.5 * m2 + z[:, 0] + 0.5 * both + rng.standard_normal(3000)
    direct, indirect = 0.5 + 0.4 * np.sqrt(2 / np.pi), 1.2 * 0.6 + 0.5 * (0.3 + 0.3 * 0.6)
    formula = f"y ~ mediate(d, m1, m2) | {terms(1, 8)}"
    return Draw(frame(z, y=y, d=d, m1=m1, m2=m2), formula, [direct + indirect, direct, indirect])


def two_periods(rng: np.random.Generator) -> Draw:
    """The first treatment moves a control of the second, so no single regression is right."""
    z = covariates(rng, 4000, 8)
    d1 = coin(rng, 0.6 * z[:, 0])
    health = 0.8 * d1 + 0.6 * z[:, 0] + rng.standard_normal(4000)
    d2 = coin(rng, 0.7 * health + 0.8 * d1 - 0.8)
    y = 0.5 * d1 + 0.7 * d2 + health + 0.3 * health**2 + z[:, 0] + rng.standard_normal(4000)
    formula = f"y ~ sequence(d1, [health], d2) | {terms(1, 8)}"
    return Draw(frame(z, y=y, d1=d1, d2=d2, health=health), formula, 2 + 0.3 * 0.8**2)


def hazard(z: np.ndarray, d: np.ndarray | int) -> np.ndarray:
    return 0.3 * np.exp(0.6 * z[:, 0] + 0.4 * z[:, 1] * z[:, 4] - 0.5 * d)


@cache
def survival_truths() -> dict[str, list[float]]:
    z = covariates(np.random.default_rng(0), 1_000_000, 5)
    treated, untreated = hazard(z, 1), hazard(z, 0)
    alive = [np.mean(np.exp(-t * treated) - np.exp(-t * untreated)) for t in (1, 2, 3)]
    years = np.mean(np.expm1(-3 * untreated) / untreated - np.expm1(-3 * treated) / treated)
    return {"ate(d, at=[1, 2, 3])": alive, "rmst(d, horizon=3)": [years]}


def survival(rng: np.random.Generator, call: str) -> Draw:
    """The frail are likelier both to be treated and to drop out."""
    z = covariates(rng, 3000, 8)
    d = coin(rng, 0.7 * np.log(hazard(z, 0) / 0.3))
    death = rng.exponential(1 / hazard(z, d))
    leaving = np.minimum(rng.exponential(1 / (0.15 * np.exp(0.5 * z[:, 0] + 0.3 * d))), 5)
    data = frame(z, time=np.minimum(death, leaving), died=(death <= leaving).astype(int), d=d)
    return Draw(data, f"Surv(time, died) ~ {call} | {terms(1, 8)}", survival_truths()[call])


def other_population(rng: np.random.Generator) -> Draw:
    """A trial's effect is carried to a sample that has only the controls."""
    z, there = covariates(rng, 2000, 5), covariates(rng, 3000, 5) + 0.4
    d = rng.integers(0, 2, 2000)
    y = d * (1 + z[:, 0] + 0.5 * z[:, 1] ** 2) + z[:, 2] + rng.standard_normal(2000)
    formula, options = f"y ~ ate(d, to=there) | {terms(1, 5)}", {"context": {"there": frame(there)}}
    return Draw(frame(z, y=y, d=d), formula, 1.4 + 0.5 * 1.16, options)


def wage_gap(rng: np.random.Generator) -> Draw:
    d = rng.integers(0, 2, 3000)
    z = covariates(rng, 3000, 6) - 0.4 * d[:, None] * (np.arange(6) < 2)
    y = z[:, 0] - 0.25 * z[:, 1] ** 2 + d * (0.2 * z[:, 0] - 0.1) + 0.7 * rng.standard_normal(3000)
    explained, unexplained = -0.4 - 0.25 * 0.16, -0.08 - 0.1
    return plain(z, y, d, [explained + unexplained, explained, unexplained], "gap(d)")


# Dependent rows, and several treatments


def monthly(rng: np.random.Generator) -> Draw:
    """Every series is persistent. The rows are not in the order of time."""
    series = lfilter([0.7], [1, -0.7], rng.standard_normal((650, 5)), axis=0)[50:]
    z, shock, noise = series[:, :3], series[:, 3], series[:, 4]
    d = np.abs(z[:, 0]) + shock
    data = frame(z, y=d + np.abs(z[:, 0]) + noise, d=d, t=np.arange(600)).iloc[rng.permutation(600)]
    return Draw(data, f"y ~ plr(d) | {terms(1, 3)}", 1.0, {"vcov": rieszreg.HAC("t")})


def neighbours(rng: np.random.Generator) -> Draw:
    """Towns share shocks that reach about 60 km."""
    place, sources = rng.uniform(0, 12, (2000, 2)), rng.uniform(0, 12, (1500, 2))
    reach = np.exp(-(((place[:, None] - sources) / 0.2) ** 2).sum(2))
    shock, noise = rng.standard_normal((2, 1500)) @ reach.T + 0.5 * rng.standard_normal((2, 2000))
    z = covariates(rng, 2000, 3)
    d = z[:, 0] + shock
    data = frame(z, y=d + z[:, 0] + noise, d=d, lat=place[:, 0] - 6, lon=place[:, 1] + 174)
    data["lon"] = (data["lon"] + 180) % 360 - 180
    options = {"vcov": rieszreg.Conley("lat", "lon", km=80)}
    return Draw(data, f"y ~ plr(d) | {terms(1, 3)}", 1.0, options)


def stratified(rng: np.random.Generator) -> Draw:
    """Sampling units are numbered 1 to 4 within each of 20 strata, whose effects differ."""
    unit, _ = layout(80, 30)
    stratum, z = unit // 4, covariates(rng, 2400, 3)
    effect, weight = np.linspace(-1, 3, 20)[stratum], 1.0 + stratum % 3
    d = coin(rng, 0.5 * z[:, 0])
    y = d * (effect + 0.3 * rng.standard_normal(80)[unit]) + z[:, 0] + rng.standard_normal(2400)
    data = frame(z, y=y, d=d, stratum=stratum, psu=unit % 4 + 1, w=weight)
    options = {"strata": "stratum", "cluster": "psu", "weights": "w"}
    return Draw(data, f"y ~ ate(d) | {terms(1, 3)}", np.average(effect, weights=weight), options)


def two_prices(rng: np.random.Generator) -> Draw:
    z, (z1, z2, z3, hidden) = covariates(rng, 2500, 6), rng.standard_normal((4, 2500))
    z1 = z1 + np.abs(z[:, 0])
    d1 = 0.6 * z1 + 0.3 * z2 + hidden + 0.7 * rng.standard_normal(2500)
    d2 = 0.3 * z1 + 0.6 * z2 + 0.3 * z3 + hidden + 0.7 * rng.standard_normal(2500)
    y = d1 - 0.5 * d2 + np.abs(z[:, 0]) + hidden + 0.5 * rng.standard_normal(2500)
    formula = f"y ~ pliv([d1, d2], z1, z2, z3) | {terms(1, 6)}"
    return Draw(frame(z, y=y, d1=d1, d2=d2, z1=z1, z2=z2, z3=z3), formula, [1.0, -0.5])
