"""A simulator for each design, with its truths in closed form or by quadrature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri, softmax

from rieszreg.exceptions import RieszError, suggest

Curve = Callable[[np.ndarray], np.ndarray]
Seed = int | np.random.Generator
Sparsity = Literal["sparse", "dense"]

_SPARSE_TERMS = 4
_NEVER = 0  # the cohort of those who are never treated


@dataclass(frozen=True, eq=False)
class Simulation:
    """This holds a sample and its truths, for `dml(sim.formula, sim.data, **sim.options)`.

    Attributes:
        data: What a researcher would observe.
        truth: Population values by name: numbers, and curves as vectorised functions.
        formula: A formula for the first entry of `truth`.
        options: Any further arguments that `dml` needs.
        oracle: What a researcher would not observe, such as the true regression and Riesz
            representer, indexed like `data`.
    """

    data: pd.DataFrame = field(repr=False)
    truth: dict[str, Any]
    formula: str
    options: dict[str, Any] = field(default_factory=dict)
    oracle: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)


def _assemble(
    functional: str, controls: np.ndarray, observed: dict, truth: dict, oracle: dict
) -> Simulation:
    """Put the `observed` columns before the (n, p) controls, which are named x1 to xp."""
    names = [f"x{j + 1}" for j in range(controls.shape[1])]
    data = pd.DataFrame(observed | dict(zip(names, controls.T, strict=True)))
    formula = f"y ~ {functional} | {' + '.join(names)}"
    return Simulation(data, truth, formula, oracle=pd.DataFrame(oracle))


def _check_count(name: str, value: int, least: int = 1) -> None:
    """Refuse a value that is no whole number, or is below `least`."""
    if not isinstance(value, Integral) or value < least:
        raise RieszError(f"{name} must be a whole number, at least {least}, but is {value!r}.")


def _draw_controls(
    seed: Seed, n: int, p: int, sparsity: Sparsity = "sparse"
) -> tuple[np.random.Generator, np.ndarray, np.ndarray]:
    """Give the generator, (n, p) independent standard normals x, and b′x, which is one too."""
    _check_count("n", n)
    _check_count("p", p)
    rng = np.random.default_rng(seed)
    controls = rng.standard_normal((n, p))
    return rng, controls, controls @ _coefficients(p, sparsity)


def _coefficients(p: int, sparsity: Sparsity = "sparse") -> np.ndarray:
    """Give a vector of unit length: the first few entries alone, or all p, fading slowly."""
    position = np.arange(p)
    shapes = {"sparse": np.maximum(_SPARSE_TERMS - position, 0), "dense": (position + 1) ** -0.5}
    if sparsity not in shapes:
        raise RieszError(f"Unknown sparsity {sparsity!r}. {suggest(str(sparsity), shapes)}")
    return shapes[sparsity] / np.linalg.norm(shapes[sparsity])


def _normal_density(value: np.ndarray) -> np.ndarray:
    """Give the density of the standard normal."""
    return np.exp(-(value**2) / 2) / np.sqrt(2 * np.pi)


def _normal_grid(points: int = 201) -> tuple[np.ndarray, np.ndarray]:
    """Give nodes and weights for means over a standard normal.

    An even grid reaches rounding error on smooth functions, and unlike Gauss–Hermite nodes it
    stays accurate on kinks and steep logits.
    """
    nodes = np.linspace(-8, 8, points)
    density = _normal_density(nodes)
    return nodes, density / density.sum()


def linear_effect(x1: np.ndarray) -> np.ndarray:
    """Give the default effect of a binary treatment, 1 + x1/2."""
    return 1 + 0.5 * x1


def simulate_binary(
    n: int = 1000,
    p: int = 10,
    *,
    outcome: Sparsity = "sparse",
    propensity: Sparsity = "sparse",
    selection: float = 0.8,
    hidden: float = 0.0,
    effect: Curve = linear_effect,
    seed: Seed = 0,
) -> Simulation:
    """Draw a binary treatment whose effect varies with the first control.

    With b and c of unit length, and x, u and the noise independent standard normals:

        P(d = 1) = logistic(selection·c′x + hidden·u)
        y = d·effect(x1) + 2·b′x + hidden·u + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        outcome: Whether b loads on four controls ("sparse") or on all ("dense").
        propensity: The same for c.
        selection: 0 is an experiment; from about 1.5, overlap is weak.
        hidden: Strength of the confounder u, which the data omit. Unless it is 0, no estimate
            from the data alone is right.
        effect: The effect as a vectorised function of x1; by default 1 + x1/2.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; truths `ate`, `att`, `atu` and the curve `cate` in x1.
            The oracle has `propensity`, `regression` and the `representer` of `ate`, all given
            x and u, each row's `effect`, and u as `confounder`.

    Examples:
        >>> drawn = simulate_binary(500)
        >>> dml(drawn.formula, drawn.data)
    """
    rng, controls, index = _draw_controls(seed, n, p, outcome)
    confounder, noise = rng.standard_normal((2, n))
    slopes = selection * _coefficients(p, propensity)
    chance = expit(controls @ slopes + hidden * confounder)
    d = rng.binomial(1, chance)

    def cate(x1: np.ndarray) -> np.ndarray:
        x1 = np.asarray(x1, dtype=float)
        return effect(x1) + np.zeros_like(x1)  # a constant effect may come back as one number

    gain = cate(controls[:, 0])
    regression = d * gain + 2 * index + hidden * confounder
    oracle = {
        "propensity": chance,
        "regression": regression,
        "representer": _inverse_propensity(d, chance),
        "effect": gain,
        "confounder": confounder,
    }
    truth = {**_average_effects(cate, slopes, hidden), "cate": cate}
    return _assemble("ate(d)", controls, {"y": regression + noise, "d": d}, truth, oracle)


def _average_effects(cate: Curve, slopes: np.ndarray, hidden: float) -> dict[str, float]:
    # Given x1, the rest of the logit is a single normal, so two dimensions suffice.
    x1, x1_weights = _normal_grid(2001)
    rest, rest_weights = _normal_grid(65)
    rest_scale = np.hypot(np.linalg.norm(slopes[1:]), hidden)
    treated_share = expit(slopes[0] * x1[:, None] + rest_scale * rest) @ rest_weights
    populations = {"ate": 1, "att": treated_share, "atu": 1 - treated_share}
    return {
        name: float(np.average(cate(x1), weights=x1_weights * share))
        for name, share in populations.items()
    }


def simulate_continuous(
    n: int = 1000, p: int = 10, *, selection: float = 0.6, shift: float = 0.5, seed: Seed = 0
) -> Simulation:
    """Draw a continuous treatment whose slope varies with its level and with the first control.

    With b sparse and of unit length, and x, v and the noise independent standard normals:

        d = selection·b′x + v
        y = d + cos(d) + d·x1/2 + 2·b′x + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        selection: How strongly the controls move the treatment.
        shift: The policy whose effect is `truth["transport"]`: `transport(d=d + shift)`.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; truths `deriv` and `transport`, and the curves `dose`, for
            `dose(d)`, and `slope`, for `deriv(d, along=d)`. The oracle has `treatment_mean`,
            `regression`, the `representer` of `deriv` and the `transport_representer`.

    Examples:
        >>> drawn = simulate_continuous(500)
        >>> dml(drawn.formula, drawn.data)
    """
    rng, controls, index = _draw_controls(seed, n, p)
    surprise, noise = rng.standard_normal((2, n))
    d = selection * index + surprise
    regression = _dose(d) + d * controls[:, 0] / 2 + 2 * index

    variance = 1 + selection**2
    x1_per_dose = selection * _coefficients(p)[0] / variance  # E[x1 | d] is this times d

    def slope(level: np.ndarray) -> np.ndarray:
        return 1 - np.sin(level) + x1_per_dose * np.asarray(level) / 2

    # d is a centred normal: E sin(d) = 0 and E cos(d) = exp(−variance/2).
    transport = float(shift + (np.cos(shift) - 1) * np.exp(-variance / 2))
    oracle = {
        "treatment_mean": selection * index,
        "regression": regression,
        "representer": surprise,
        "transport_representer": np.expm1(shift * surprise - shift**2 / 2),
    }
    truth = {"deriv": 1.0, "transport": transport, "dose": _dose, "slope": slope}
    return _assemble("deriv(d)", controls, {"y": regression + noise, "d": d}, truth, oracle)


def _dose(level: np.ndarray) -> np.ndarray:
    return level + np.cos(level)


def simulate_partially_linear(
    n: int = 1000,
    p: int = 10,
    *,
    effect: float = 1.0,
    selection: float = 0.8,
    binary: bool = False,
    seed: Seed = 0,
) -> Simulation:
    """Draw from the partially linear model.

    With b sparse and of unit length, and x, v and the noise independent standard normals:

        d = selection·b′x + v,   or   P(d = 1) = logistic(selection·b′x)
        y = effect·d + 2·b′x + cos(x1) + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        effect: The coefficient on d.
        selection: How strongly the controls move the treatment.
        binary: Whether d is 0 or 1.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `x1`, ...; the truth `plr`. The oracle has `treatment_mean`, the
            `regression` of y on d and x, and the `representer`: d's residual over its variance.

    Examples:
        >>> drawn = simulate_partially_linear(500)
        >>> dml(drawn.formula, drawn.data)
    """
    rng, controls, index = _draw_controls(seed, n, p)
    if binary:
        treatment_mean = expit(selection * index)
        d = rng.binomial(1, treatment_mean)
        nodes, weights = _normal_grid()
        residual_variance = weights @ (expit(selection * nodes) * expit(-selection * nodes))
    else:
        treatment_mean = selection * index
        d = treatment_mean + rng.standard_normal(n)
        residual_variance = 1.0
    regression = effect * d + 2 * index + np.cos(controls[:, 0])
    oracle = {
        "treatment_mean": treatment_mean,
        "regression": regression,
        "representer": (d - treatment_mean) / residual_variance,
    }
    y = regression + rng.standard_normal(n)
    return _assemble("plr(d)", controls, {"y": y, "d": d}, {"plr": float(effect)}, oracle)


def simulate_instrument(
    n: int = 2000, p: int = 10, *, strength: float = 0.5, one_sided: bool = False, seed: Seed = 0
) -> Simulation:
    """Draw an instrument that is valid given the controls, and a treatment that is confounded.

    People take the treatment if their reluctance x1 + u is below a threshold, which the
    instrument raises. With b sparse and of unit length, and x, the unobserved u and the noise
    independent standard normals:

        P(z = 1) = logistic(0.6·b′x)
        y = d·(1 − reluctance/2) + 2·b′x − u + noise

    Args:
        n: Number of rows.
        p: Number of controls.
        strength: The share of compliers, which is the first stage. At the default n, 0.5 is
            strong, 0.05 is weak and 0.01 is next to useless.
        one_sided: Whether nobody is treated without the instrument. If false, a quarter of those
            who do not comply always take the treatment.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `y`, `d`, `z`, `x1`, ...; truths `late` and `first_stage`. The oracle has the
            instrument's `propensity` and `representer`, the `regression` of y and the
            `treatment_mean` of d on z and x, each row's `effect`, and who is a `complier`.

    Examples:
        >>> drawn = simulate_instrument(500)
        >>> dml(drawn.formula, drawn.data)
    """
    if not 0 < strength <= 1:
        raise RieszError(f"strength is the share of compliers, in (0, 1], but is {strength!r}.")
    rng, controls, index = _draw_controls(seed, n, p)
    confounder, noise = rng.standard_normal((2, n))
    x1 = controls[:, 0]
    chance = expit(0.6 * index)
    z = rng.binomial(1, chance)

    always_takers = 0.0 if one_sided else (1 - strength) / 4
    quantiles = ndtri([always_takers, always_takers + strength])
    thresholds = np.sqrt(2) * quantiles  # by value of z; reluctance has variance 2
    reluctance = x1 + confounder
    d = (reluctance < thresholds[z]).astype(int)
    gain = 1 - reluctance / 2
    y = d * gain + 2 * index - confounder + noise

    # Both of these are means of a truncated normal.
    complier_reluctance = -np.sqrt(2) * np.diff(_normal_density(quantiles))[0] / strength
    room = thresholds[z] - x1
    mean_gain = (1 - x1 / 2) * ndtr(room) + _normal_density(room) / 2
    oracle = {
        "propensity": chance,
        "regression": mean_gain + 2 * index,
        "treatment_mean": ndtr(room),
        "representer": _inverse_propensity(z, chance),
        "effect": gain,
        "complier": (thresholds[0] <= reluctance) & (reluctance < thresholds[1]),
    }
    truth = {"late": float(1 - complier_reluctance / 2), "first_stage": float(strength)}
    return _assemble("late(d, z)", controls, {"y": y, "d": d, "z": z}, truth, oracle)


def _inverse_propensity(treated: np.ndarray, propensity: np.ndarray) -> np.ndarray:
    """Give the representer of an average effect: the signed Horvitz–Thompson weight."""
    return 1 / np.where(treated, propensity, propensity - 1)


def simulate_panel(
    n: int = 1000,
    p: int = 5,
    *,
    periods: int = 2,
    cohorts: Sequence[int] | None = None,
    selection: float = 0.8,
    growth: float = 0.5,
    cross_sections: bool = False,
    seed: Seed = 0,
) -> Simulation:
    """Draw a long panel in which cohorts adopt a treatment for good, and about half never do.

    A unit's cohort is the period in which it is first treated. It follows a multinomial logit in
    s = b′x, with high s adopting early. With b sparse and of unit length, and x (fixed in time),
    the unit's level and the noise independent standard normals:

        y = level + (ever treated) + s + time·(0.2 + s/2) + d·effect + noise
        effect = 1 + s/2 + growth·(time − cohort)

    Args:
        n: Number of units, which is the number of rows in each period.
        p: Number of controls.
        periods: Time runs from 1 to this.
        cohorts: The periods in which some units adopt; by default all but the first.
        selection: How strongly s decides the cohort. At 0, trends are parallel without controls.
        growth: What each further period of exposure adds to the effect.
        cross_sections: Whether to draw new units in each period. The data then have no `unit`,
            but a `group`: the cohort, or 0 for those never treated.
        seed: An integer or a NumPy generator.

    Returns:
        Columns `unit` or `group`, `time`, `y`, `d`, `x1`, .... The truths are `did`, the mean of
            all effects after adoption weighted by cohort size (Callaway and Sant'Anna's "simple"
            aggregation), and the functions `group_time(cohort, time)` and
            `event_study(time - cohort)`, which are 0 before adoption and NaN where no unit is
            seen. The oracle has the `cohort`, the `propensity` of that cohort, the `regression`
            of y on cohort, time and x, and each row's realised `effect`.

    Examples:
        >>> drawn = simulate_panel(500)
        >>> dml(drawn.formula, drawn.data)
    """
    _check_count("n", n)
    _check_count("periods", periods, least=2)
    allowed = range(2, periods + 1)
    asked = set(allowed if cohorts is None else cohorts)
    if not asked or not asked.issubset(allowed):
        raise RieszError(f"cohorts must list periods from 2 to {periods}, but is {cohorts!r}.")
    starts = np.array(sorted(asked), dtype=int)
    people = n * periods if cross_sections else n
    rng, controls, index = _draw_controls(seed, people, p)
    chances = _cohort_chances(selection * index, len(starts))
    choice = rng.multinomial(1, chances).argmax(axis=1)
    level = rng.standard_normal(people)

    time = np.tile(np.arange(1, periods + 1), n)
    person = np.arange(people) if cross_sections else np.repeat(np.arange(n), periods)
    cohort = np.append(_NEVER, starts)[choice[person]]
    s = index[person]
    d = ((cohort != _NEVER) & (time >= cohort)).astype(int)
    gain = d * _effect(s, time - cohort, growth)
    regression = (cohort != _NEVER) + s + time * (0.2 + s / 2) + gain
    y = regression + level[person] + rng.standard_normal(len(time))

    key, labels = ("group", cohort) if cross_sections else ("unit", person + 1)
    propensity = chances[person, choice[person]]
    oracle = {"cohort": cohort, "propensity": propensity, "regression": regression, "effect": gain}
    truth = _truths(starts, periods, selection, growth)
    observed = {key: labels, "time": time, "y": y, "d": d}
    return _assemble(f"did(d, time=time, {key}={key})", controls[person], observed, truth, oracle)


def _cohort_chances(pull: np.ndarray, count: int) -> np.ndarray:
    """Give a column for the never treated, then one per cohort from the earliest on."""
    logits = np.outer(pull, np.linspace(1, 0.5, count)) - np.log(count)
    return softmax(np.column_stack([np.zeros(len(pull)), logits]), axis=1)


def _effect(index: np.ndarray, exposure: np.ndarray, growth: float) -> np.ndarray:
    return 1 + index / 2 + growth * exposure


def _truths(starts: np.ndarray, periods: int, selection: float, growth: float) -> dict[str, Any]:
    nodes, weights = _normal_grid()
    chances = _cohort_chances(selection * nodes, len(starts))[:, 1:]
    shares = weights @ chances
    mean_index = (weights * nodes) @ chances / shares

    # One cell per cohort and period. The effect is linear in the index, so its mean will do.
    cell_cohort, cell_time = starts[:, None], np.arange(1, periods + 1)
    cell_exposure = cell_time - cell_cohort
    cell_effect = (cell_exposure >= 0) * _effect(mean_index[:, None], cell_exposure, growth)

    def average(cells: np.ndarray) -> float:
        size = cells * shares[:, None]
        return float(np.average(cell_effect, weights=size)) if cells.any() else np.nan

    def group_time(cohort: int, time: int) -> float:
        return average((cell_cohort == cohort) & (cell_time == time))

    def event_study(exposure: int) -> float:
        return average(cell_exposure == exposure)

    return {
        "did": average(cell_exposure >= 0),
        "group_time": np.vectorize(group_time, otypes=[float]),
        "event_study": np.vectorize(event_study, otypes=[float]),
    }
