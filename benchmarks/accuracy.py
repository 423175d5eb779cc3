"""Errors and coverage: on simulations, on competitions' data, and in the analyses of a result."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from designs import DESIGNS, SCORECARD, Draw, named, strained
from measure import each, errors, fit, geometric_mean, over_draws, show
from scipy.linalg import toeplitz

from rieszreg import Dantzig, OverlapError, dml
from rieszreg.datasets import simulate_binary

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@cache
def read(name):
    if not (DATA / name).exists():
        raise SystemExit(f"This part needs {DATA / name}.")
    return pd.read_csv(DATA / name)


def _scored(options, draw):
    return errors(draw, fit(draw, **options))


def coverage(options):
    """Coverage and width on designs or sets, by default the scorecard's. It fails where a design
    covers under 94%, up to simulation error, or is wider than allowed."""

    def least(draws):
        return 0.94 - 2.5 * np.sqrt(0.95 * 0.05 / draws)

    learners = {"riesz": Dantzig(), "regression": Dantzig()} if options.dantzig else {}
    lines = []
    for name in named(options.names or SCORECARD):
        mean = over_draws(partial(_scored, learners), name, options).mean(skipna=False)
        line = {"design": name, **mean[["coverage", "half-width", "bias"]]}
        line |= {"RMSE": mean.square**0.5, "SE ÷ RMSE": (mean.variance / mean.square) ** 0.5}
        passes = (
            mean.coverage >= least(options.draws) and line["half-width"] <= DESIGNS[name].widest
        )
        lines.append(line | {"widest": DESIGNS[name].widest, "passes": bool(passes)})
    show(lines)
    passed, mean = pd.DataFrame(lines)[["passes", "coverage"]].mean()
    print(f"{passed * len(lines):.0f} of {len(lines)} designs pass, covering {mean:.3f} in all")
    return passed == 1 and mean >= least(options.draws * len(lines))


def _beside_least_squares(draw):
    try:
        found = errors(draw, fit(draw))
    except OverlapError:
        return {"refused": 1}
    y = draw.data["y"]
    plain = np.linalg.lstsq(draw.data.drop(columns="y").assign(one=1), y)[0][-2]
    return found | {"refused": 0, "OLS": (plain - draw.truth) ** 2, "spread": y.var()}


def untidy(options):
    """The error beside least squares on small samples with long-tailed and duplicated controls."""
    fits = [over_draws(_beside_least_squares, name, options) for name in named(["untidy"])]
    worst = max((own.square.max() / own.variance.median()) ** 0.5 for own in fits)
    ratio = geometric_mean([own.square.mean() / own.OLS.mean() for own in fits]) ** 0.5
    means = pd.concat(fits)[["coverage", "refused"]].mean()
    show([{"RMSE ÷ OLS": ratio, **means, "worst error, in median standard errors": worst}])
    return worst <= 6


def _acic2019_set(rows):
    design = read("acic2019/designs.csv").set_index("design").loc[rows["design"].iloc[0]]
    controls = read(f"acic2019/{design['covariates']}.csv.gz").iloc[rows["row"]]
    data = controls.reset_index(drop=True).assign(y=rows["y"].to_numpy(), d=rows["d"].to_numpy())
    found = _beside_least_squares(Draw(data, "y ~ ate(d) | .", design["effect"]))
    return found | {"design": design.name}


def acic2019(options):
    """The error beside least squares on 50 draws of each design of the 2019 competition."""
    rows = read("acic2019/draws.csv.gz")
    rows = rows[rows["draw"] < rows["draw"].min() + min(options.draws, 50)]
    fits = each(
        _acic2019_set, [own for _, own in rows.groupby(["design", "draw"])], options.workers
    )
    squares = fits[["square", "OLS"]].div(fits["spread"], axis=0)
    means = squares.groupby(fits["design"]).mean()
    ratio, worst = geometric_mean(means.square / means.OLS) ** 0.5, squares.square.max() ** 0.5
    covered, refused = fits[["coverage", "refused"]].mean()
    show([{"RMSE ÷ OLS": ratio, "worst error": worst, "coverage": covered, "refused": refused}])
    return ratio <= 0.97 and worst <= 0.6 and covered >= 0.935 and refused <= 0.01


def _acic_set(rows):
    covariates, treated = read("acic_covariates.csv"), rows["d"].to_numpy() == 1
    result = dml("y ~ att(d) | .", covariates.assign(d=1 * treated, y=rows["y"].to_numpy()))
    missed = result.predict(covariates[treated]).to_numpy() - rows["effect"].to_numpy()[treated]
    lower, upper = result.conf_int().iloc[0]
    found = {"set": rows["set"].iloc[0], "row error": np.sqrt(np.mean(missed**2)) / rows["y"].std()}
    return found | {"estimate": result.params.iloc[0], "lower": lower, "upper": upper}


def acic(options):
    """The default call beside the entries of the 2016 competition, in standard deviations."""
    rows, entries = read("acic_sets.csv.gz"), read("acic_entries.csv.gz")
    sets = [own for _, own in rows.groupby("set")][: options.draws]
    ours = each(_acic_set, sets, options.workers).assign(method="rieszreg")
    fits = pd.concat([ours, entries[entries["set"].isin(ours["set"])]], ignore_index=True)
    truth = fits["set"].map(rows[rows["d"] == 1].groupby("set")["effect"].mean())
    spread = fits["set"].map(rows.groupby("set")["y"].std())
    fits["RMSE"] = ((fits["estimate"] - truth) / spread) ** 2
    fits["coverage"] = truth.between(fits["lower"], fits["upper"])
    fits["length"] = (fits["upper"] - fits["lower"]) / spread
    board = fits.groupby("method")[["RMSE", "coverage", "length", "row error"]].mean()
    board = board.assign(RMSE=board["RMSE"] ** 0.5).sort_values("RMSE")
    show(board)
    own = board.loc["rieszreg"]
    return own.RMSE <= 0.0105 and own.coverage >= 0.93 and own.length <= 0.08


def _placebo_panel(design, rng):
    """Up to ten units, drawn with chances that follow their means, get a treatment of no effect."""
    chances = design.groupby("unit")["pi"].first().to_numpy()
    autocovariance = design.groupby("time")["autocov"].first().to_numpy()
    noise = rng.multivariate_normal(0 * autocovariance, toeplitz(autocovariance), len(chances))
    drawn = np.flatnonzero(rng.random(len(chances)) < chances)
    treated = rng.permutation(drawn if len(drawn) else len(chances))[:10]
    d = design["unit"].isin(treated) & (design["time"] >= len(autocovariance) - 10)
    data = design[["unit", "time"]].assign(y=design["mean"] + noise.ravel(), d=1 * d)
    return Draw(data, "y ~ synth(d, time=time, unit=unit) | 1", 0.0)


def placebo(options):
    """`synth` on the placebo studies of Arkhangelsky and others (2021), beside their errors."""
    lines = []
    for name, design in read("placebo.csv.gz").groupby("design"):
        panel = partial(_placebo_panel, design)
        mean = over_draws(partial(_scored, {}), str(name), options, panel).mean()
        ratio = mean.square**0.5 / design["sdid_rmse"].iloc[0]
        lines.append({"design": name, "RMSE ÷ theirs": ratio, "coverage": mean.coverage})
    board = pd.DataFrame(lines)
    ratio, covered = geometric_mean(board["RMSE ÷ theirs"]), board["coverage"].mean()
    show([*lines, {"design": "all", "RMSE ÷ theirs": ratio, "coverage": covered}])
    return ratio <= 1 and covered >= 0.93


def _ihdp_set(name):
    data = read("ihdp_covariates.csv").assign(y=read("ihdp_outcomes.csv")[name])
    truth = read("ihdp_truth.csv").set_index("set")["ate"][name]
    return {"error": abs(dml("y ~ ate(d) | .", data).params.iloc[0] - truth)}


def _eligibility(controls, seed):
    formula = f"net_tfa ~ ate(e401) | {controls} + db + marr + twoearn + pira + hown"
    result = dml(formula, read("sipp1991.csv"), seed=seed)
    return {"estimate": result.params.iloc[0], "se": result.bse.iloc[0]}


def real(options):
    """The error on the IHDP sets, and the range of the 401(k) estimate over 20 seeds."""
    error = each(_ihdp_set, read("ihdp_truth.csv")["set"][: options.draws], options.workers).error
    print(
        f"IHDP, {len(error)} sets: mean absolute error {error.mean():.3f}, worst {error.max():.2f}"
    )
    for controls in ("age + inc + educ + fsize", "flex(age, inc, educ, fsize)"):
        fits = each(partial(_eligibility, controls), range(20), options.workers)
        low, high, se = fits.estimate.min(), fits.estimate.max(), fits.se.mean()
        print(f"401(k), {controls}: {low:,.0f} to {high:,.0f}, with a standard error of {se:,.0f}")


def _nu2(draw):
    result = fit(draw)
    return {f"refine={r}": result.sensitivity(refine=r).nu2.iloc[0] for r in (True, False)}


def _confounded(rng, n=1500):
    """The effect is 1, and a hidden confounder adds 0.7·u to a noise of unit variance."""
    return simulate_binary(n, 4, hidden=0.7, seed=rng)


def _true_strength():
    """Give cf_y, cf_d and rho, from the short regression and propensity of a large sample."""
    large = _confounded(0, 400_000)
    x, d, chance = large.data.filter(like="x"), large.data.d, large.oracle.propensity
    design = np.column_stack([np.ones(len(d)), x, d, d * x.x1])
    slopes, (squares,), *_ = np.linalg.lstsq(design, large.data.y)
    bias, noise = slopes[-2] - 1, squares / len(d)
    index = x @ np.linalg.lstsq(x, np.log(chance / (1 - chance)))[0]
    coarse = chance.groupby(pd.qcut(index, 200), observed=True).transform("mean")
    short, long = (np.mean(1 / (p * (1 - p))) for p in (coarse, chance))
    return 1 - 1 / noise, 1 - short / long, bias / np.sqrt((noise - 1) * (long - short))


def _bounded(strength, draw):
    result = fit(draw)
    bounds = result.sensitivity(*strength).bounds[["ci_lower", "ci_upper"]]
    intervals = {"the interval covers": result.conf_int(), "the bounds cover": bounds}
    return {name: own.iloc[0, 0] <= 1 <= own.iloc[0, 1] for name, own in intervals.items()}


def sensitivity(options):
    """ν² under weak overlap, and coverage under a hidden confounder of known strength."""
    true = 2 + 2 * np.exp(1.5**2 / 2)  # for normal log odds with a standard deviation of 1.5
    show([{"true ν²": true, **over_draws(_nu2, "weak_overlap", options).mean()}])
    judge = partial(_bounded, _true_strength())
    show([dict(over_draws(judge, "confounded", options, _confounded).mean())])


def _rule(draw):
    result, population = fit(draw), strained.frame(np.random.default_rng(0), 50_000).clip(-4, 4)
    policy, effect = result.policy(), np.asarray(draw.truth(population))
    treated = policy.predict(population).to_numpy()
    gains = np.mean(effect * (treated - 1)), np.mean(effect * treated)
    lower, upper = policy.conf_int().to_numpy().T
    return {
        "a constant effect is rejected": result.targeting().test_constant().pvalue < 0.05,
        "the gains are covered": np.mean((lower <= gains) & (gains <= upper)),
        "treated as is best": np.mean(treated == (effect > 0)),
    }


def rules(options):
    """The test of `targeting()`, and the intervals and choices of `policy()`."""
    show([{"design": n, **over_draws(_rule, n, options).mean()} for n in named(["rules"])])


PARTS = [coverage, untidy, acic, acic2019, placebo, real, sensitivity, rules]
