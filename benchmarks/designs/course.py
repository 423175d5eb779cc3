"""Designs where a lasso on additive terms is not enough, and those of the rest of a course."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from designs.averages import Draw, coin, covariates, frame, index, terms


def plain(z: np.ndarray, y: np.ndarray, d: np.ndarray, truth: float, call: str = "ate(d)") -> Draw:
    """The formula that most users write: every control once, with no products."""
    return Draw(frame(z, y=y, d=d), f"y ~ {call} | {terms(1, z.shape[1])}", truth)


# Controls that confound jointly


def product(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 2000, 10)
    both = z[:, 0] * z[:, 3]
    d = coin(rng, 0.6 * both + 0.4 * z[:, 0])
    return plain(z, d + both + index(z, 2) + rng.standard_normal(2000), d, 1.0)


def rule(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 3000, 8)
    eligible = (z[:, 0] > 0.3) & (z[:, 4] < 0)
    d = coin(rng, 1.6 * eligible - 0.8 + 0.3 * z[:, 1])
    return plain(z, d + 2 * eligible + z[:, 1] + rng.standard_normal(3000), d, 1.0)


def three_way(rng: np.random.Generator) -> Draw:
    z = np.column_stack([rng.integers(0, 2, (3000, 6)), rng.standard_normal((3000, 4))])
    cell = z[:, 0] * z[:, 1] * (z[:, 6] > 0)
    d = coin(rng, 1.8 * cell - 0.6)
    return plain(z, d + 2.5 * cell + z[:, 7] + rng.standard_normal(3000), d, 1.0)


def wages(rng: np.random.Generator) -> Draw:
    """Children matter by sex, and schooling by region."""
    female, age, region, educ = rng.integers([0, 20, 0, 8], [2, 60, 6, 19], (3000, 4)).T
    kids = rng.poisson(1.1, 3000)
    payoff = np.array([-1, -0.5, 0, 0.2, 0.6, 1])[region] * (educ - 13)
    d = coin(rng, -0.3 + (0.5 - 1.2 * female) * np.minimum(kids, 2) + 0.12 * payoff)
    y = 0.1 * d + 0.08 * educ + 0.04 * age - 0.0004 * age**2 + (0.05 - 0.15 * female) * kids
    y += 0.03 * payoff + 0.4 * rng.standard_normal(3000)
    columns = {"female": female, "kids": kids, "age": age, "educ": educ, "region": region}
    data = pd.DataFrame({"y": y, "d": d, **columns})
    return Draw(data, "y ~ ate(d) | female + kids + age + educ + C(region)", 0.1)


def nie_wager(rng: np.random.Generator) -> Draw:
    """Set-up A of Nie and Wager (2021)."""
    z = rng.uniform(size=(2000, 10))
    wave = np.sin(np.pi * z[:, 0] * z[:, 1])
    d = (rng.random(2000) < wave.clip(0.1, 0.9)).astype(int)
    y = wave + 2 * (z[:, 2] - 0.5) ** 2 + z[:, 3] + 0.5 * z[:, 4]
    y += (d - 0.5) * (z[:, 0] + z[:, 1]) / 2 + 0.5 * rng.standard_normal(2000)
    return plain(z, y, d, 0.5)


def bent_index(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 2000, 20)
    risk = index(z, 0.5)
    d = coin(rng, risk - 0.8)
    return plain(z, d + 1.5 * np.exp(0.7 * risk) + rng.standard_normal(2000), d, 1.0)


def two_cities(rng: np.random.Generator) -> Draw:
    z = rng.uniform(-1, 1, (3000, 5))
    near = np.exp(-((z[:, 0] - 0.4) ** 2 + (z[:, 1] - 0.3) ** 2) / 0.15)
    near += np.exp(-((z[:, 0] + 0.5) ** 2 + (z[:, 1] + 0.4) ** 2) / 0.1)
    d = coin(rng, 2.2 * near - 0.9)
    return plain(z, d + 3 * near + z[:, 2] + rng.standard_normal(3000), d, 1.0)


def product_slope(rng: np.random.Generator, call: str) -> Draw:
    z = covariates(rng, 2000, 10)
    both = z[:, 0] * z[:, 3]
    d = 0.5 * both + 0.5 * z[:, 1] + rng.standard_normal(2000)
    return plain(z, d + both + index(z, 2) + rng.standard_normal(2000), d, 1.0, call)


def product_curve(rng: np.random.Generator) -> Draw:
    z, v = covariates(rng, 4000, 5), rng.uniform(-1, 1, 4000)
    d = coin(rng, 1.5 * v * z[:, 0])
    y = d * (1 + v) + 2 * v * z[:, 0] + rng.standard_normal(4000)
    return Draw(frame(z, y=y, d=d, v=v), f"y ~ ate(d, along=v) | {terms(1, 5)}", lambda v: 1 + v)


def kang_schafer(rng: np.random.Generator) -> Draw:
    """Kang and Schafer's (2007) transformed covariates, with an effect of 10."""
    u = rng.standard_normal((1000, 4))
    d = coin(rng, u @ [-1, 0.5, -0.25, -0.1])
    y = 210 + u @ [27.4, 13.7, 13.7, 13.7] + 10 * d + rng.standard_normal(1000)
    a, b, c, e = u.T
    seen = [np.exp(a / 2), b / (1 + np.exp(a)) + 10, (a * c / 25 + 0.6) ** 3, (b + e + 20) ** 2]
    return plain(np.column_stack(seen), y, d, 10.0)


# Ordinary data with an awkward feature


def twins(rng: np.random.Generator) -> Draw:
    """Earnings in two years, correlated 0.9995, whose change confounds."""
    level, change = rng.standard_normal((2, 1000))
    d = coin(rng, change)
    z = np.column_stack([level, level + 0.03 * change])
    return plain(z, d + level + change + rng.standard_normal(1000), d, 1.0)


def one_typo(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 1000, 3)
    d = z[:, 0] + rng.standard_normal(1000)
    y = d + 2 * z[:, 0] + z[:, 1] + rng.standard_normal(1000)
    z[0, 0] = 1e6
    return plain(z, y, d, 1.0, "plr(d)")


def rare_event(rng: np.random.Generator) -> Draw:
    """The treated arm often has no event at all."""
    z = covariates(rng, 6000, 2)
    d = coin(rng, 0.3 * z[:, 0] - 2.2)
    return plain(z, (rng.random(6000) < 0.002).astype(int), d, 0.0)


def capital_city(rng: np.random.Generator) -> Draw:
    """One of 50 clusters holds half the rows, and the effect varies by cluster."""
    z = covariates(rng, 2000, 3)
    city = np.where(np.arange(2000) < 1000, 0, rng.integers(1, 50, 2000))
    d = coin(rng, 0.5 * z[:, 0])
    y = d * (1 + 0.5 * rng.standard_normal(50)[city]) + z[:, 0] + rng.standard_normal(2000)
    return Draw(
        frame(z, y=y, d=d, city=city), "y ~ ate(d) | x1 + x2 + x3", 1.0, {"cluster": "city"}
    )


def jump(rng: np.random.Generator) -> Draw:
    """The effect steps up at a threshold that the user does not know of."""
    z, v = covariates(rng, 5000, 5), rng.uniform(-1, 1, 5000)
    d = coin(rng, 0.7 * z[:, 0])
    y = d * 2 * (v > 0.3) + z[:, 0] + rng.standard_normal(5000)
    formula = f"y ~ ate(d, along=v) | {terms(1, 5)}"
    return Draw(frame(z, y=y, d=d, v=v), formula, lambda v: 2.0 * (v > 0.3))


# Fixed effects


def layout(units: int, periods: int) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(units), periods), np.tile(np.arange(periods), units)


def short_panel(rng: np.random.Generator) -> Draw:
    unit, year = layout(300, 3)
    ability = rng.standard_normal(300)[unit]
    d = ability + 0.3 * year + rng.standard_normal(900)
    y = d + 2 * ability + 0.5 * year + rng.standard_normal(900)
    data = pd.DataFrame({"y": y, "d": d, "unit": unit, "year": year})
    return Draw(data, "y ~ plr(d) | C(unit) + C(year)", 1.0)


def small_firms(rng: np.random.Generator) -> Draw:
    firm, _ = layout(200, 5)
    quality = rng.standard_normal(200)[firm]
    d = coin(rng, quality)
    data = pd.DataFrame({"y": d + 2 * quality + rng.standard_normal(1000), "d": d, "firm": firm})
    return Draw(data, "y ~ ate(d) | C(firm)", 1.0)


def schools(rng: np.random.Generator) -> Draw:
    """The effect is largest where the arms are uneven, so the within estimate is not the ATE."""
    school, _ = layout(60, 50)
    lean = np.linspace(-1.5, 1.5, 60)[school]
    d = coin(rng, lean)
    y = 2 * lean + d * 2 * lean**2 + rng.standard_normal(3000)
    data = pd.DataFrame({"y": y, "d": d, "school": school})
    return Draw(data, "y ~ ate(d) | C(school)", float(np.mean(2 * lean**2)))


def absorbed(rng: np.random.Generator, call: str, bend: float) -> Draw:
    """An unbalanced panel with serially correlated noise and a control that bends."""
    unit, year = layout(600, 6)
    ability = rng.standard_normal(600)[unit]
    z = covariates(rng, 3600, 5) + 0.5 * ability[:, None]
    shock, noise = rng.standard_normal((2, 600, 6)).cumsum(2).reshape(2, -1) * 0.6
    d = 0.5 * ability + 0.5 * (np.abs(z[:, 0]) - np.sqrt(2.5 / np.pi)) + 0.1 * (year - 2.5) + shock
    y = d + bend * d**2 + 2 * ability + 2 * np.abs(z[:, 0]) + np.sin(year) + noise  # E d = 0
    data = frame(z, y=y, d=d, unit=unit, year=year)[rng.random(3600) < 0.85]
    return Draw(data, f"y ~ {call} | {terms(1, 5)} | unit + year", 1.0)


def state_laws(rng: np.random.Generator) -> Draw:
    """Textbook two-way fixed effects: staggered adoption, and a constant effect."""
    state, year = layout(50, 20)
    d = (year >= np.where(rng.random(50) < 0.8, rng.integers(3, 20, 50), 99)[state]).astype(int)
    noise = 0.3 * rng.standard_normal((50, 20)).cumsum(1).ravel()
    y = d + rng.standard_normal(50)[state] + 0.03 * year + noise
    data = pd.DataFrame({"y": y, "d": d, "state": state, "year": year})
    return Draw(data, "y ~ plr(d) | C(state) + C(year)", 1.0, {"cluster": "state"})


def state_surveys(rng: np.random.Generator) -> Draw:
    """Repeated cross-sections with shocks to each state and year, and no cluster= given."""
    cell, _ = layout(160, 50)
    state, year = cell // 4, cell % 4
    d = ((state < 20) & (year >= 2)).astype(int)
    y = d + rng.standard_normal(40)[state] + 0.3 * rng.standard_normal(160)[cell]
    data = pd.DataFrame({"y": y + rng.standard_normal(8000), "d": d, "state": state, "year": year})
    return Draw(data, "y ~ did(d, time=year, group=state, at=[0]) | 1", [1.0, 1.0])


# Instruments, cut-offs and distributions


def instruments(rng: np.random.Generator, count: int, strength: float) -> Draw:
    z = covariates(rng, 1500, 10)
    w = covariates(rng, 1500, count)
    push = strength * index(w, 2)
    w[:, 0] += np.abs(z[:, 0])
    hidden = rng.standard_normal(1500)
    d = push + np.abs(z[:, 0]) + 0.7 * hidden + 0.7 * rng.standard_normal(1500)
    y = d + 2 * np.abs(z[:, 0]) + z[:, 1] + hidden
    columns = {f"z{j + 1}": w[:, j] for j in range(count)}
    formula = f"y ~ pliv(d, {', '.join(columns)}) | {terms(1, 10)}"
    return Draw(frame(z, y=y, d=d, **columns), formula, 1.0)


def cut_off(rng: np.random.Generator, fuzzy: bool = False, step: float = 0) -> Draw:
    """The controls explain three quarters of the outcome's variance near the cut-off."""
    z, score = covariates(rng, 4000, 10), 2 * rng.beta(2, 3, 4000) - 0.8
    score = np.floor(score / step) * step if step else score
    hidden = rng.standard_normal(4000)
    d = coin(rng, 3 * (score >= 0) - 1.5 + hidden) if fuzzy else (score >= 0).astype(int)
    y = d + np.sin(2 * score) - score**2 * np.sign(score) + 0.87 * index(z, 2) + 0.5 * hidden
    call = "rd(score, cutoff=0, treatment=d)" if fuzzy else "rd(score, cutoff=0)"
    return Draw(frame(z, y=y, d=d, score=score), f"y ~ {call} | {terms(1, 10)}", 1.0)


def quantiles(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 3000, 10)
    d = coin(rng, 0.7 * index(z, 2))
    y = np.exp(0.3 * d + (0.5 + 0.2 * d) * (0.8 * index(z, 2) + 0.6 * rng.standard_normal(3000)))
    levels = [0.1, 0.25, 0.5, 0.75, 0.9]
    truth = np.exp(0.3 + 0.7 * ndtri(levels)) - np.exp(0.5 * ndtri(levels))
    return Draw(frame(z, y=y, d=d), f"y ~ qte(d, at={levels}) | {terms(1, 10)}", list(truth))


def outcomes(rng: np.random.Generator) -> Draw:
    z = covariates(rng, 1500, 10)
    d, common = coin(rng, 0.7 * index(z, 2)), rng.standard_normal(1500)
    effects = [0.0, 0.5, 1.0]
    ys = {
        f"y{k + 1}": effect * d + expit(2 * z[:, k]) + common + 0.5 * rng.standard_normal(1500)
        for k, effect in enumerate(effects)
    }
    return Draw(frame(z, d=d, **ys), f"y1 + y2 + y3 ~ ate(d) | {terms(1, 10)}", effects)
