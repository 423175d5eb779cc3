"""How well the omitted-variable bounds hold: ν² under weak overlap, and their coverage.

python benchmarks/referee.py [--draws 100]
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # set before NumPy loads

import argparse

import numpy as np
import pandas as pd

from rieszreg import dml
from rieszreg.datasets import simulate_binary

LARGE = 400_000
SELECTION = 1.5  # the standard deviation of the log odds


def nu2_of(chance):
    return np.mean(1 / (chance * (1 - chance)))


def leading_control(seed):
    """Neighbouring controls correlate at 0.5, and the j-th enters as 1/j²."""
    rng, j = np.random.default_rng(seed), np.arange(1, 31)
    covariance = 0.5 ** np.abs(j[:, None] - j)
    x = rng.standard_normal((2000, 30)) @ np.linalg.cholesky(covariance).T
    slopes = j**-2.0
    index = x @ slopes / np.sqrt(slopes @ covariance @ slopes)
    d = (rng.logistic(size=len(x)) < SELECTION * index).astype(int)
    y = 2 * index + d * (1 + 0.5 * x[:, 0]) + rng.standard_normal(len(x))
    return pd.DataFrame(x).add_prefix("x").assign(y=y, d=d)


def four_controls(seed):
    return simulate_binary(2000, 30, selection=SELECTION, seed=seed).data


def weak_overlap(draws):
    """2,000 rows and 30 controls, with normal log odds."""
    lines = {"ν² under weak overlap, true": f"{2 + 2 * np.exp(SELECTION**2 / 2):.2f}"}
    designs = {"one leading control": leading_control, "four independent ones": four_controls}
    for name, draw in designs.items():
        fits = (dml("y ~ ate(d) | .", draw(seed), progress=False) for seed in range(1, draws + 1))
        found = [[f.sensitivity(refine=r).nu2.iloc[0] for r in (True, False)] for f in fits]
        refined, plain = np.transpose(found)
        lines[f"mean estimate (s.d.), selection on {name}"] = (
            f"{refined.mean():.2f} ({refined.std():.2f}); {plain.mean():.2f} with refine=False"
        )
    return lines


def confounded(n, seed):
    """The effect is 1, and the confounder adds 0.7·u to a noise of unit variance."""
    return simulate_binary(n, 4, hidden=0.7, seed=seed)


def true_strength():
    """cf_y, cf_d and rho, from the short regression and propensity of a large sample."""
    large = confounded(LARGE, 0)
    x, d, chance = large.data.filter(like="x"), large.data.d, large.oracle.propensity
    design = np.column_stack([np.ones(len(d)), x, d, d * x.x1])
    slopes, (squares,), *_ = np.linalg.lstsq(design, large.data.y)
    bias, noise = slopes[-2] - 1, squares / len(d)
    index = x @ np.linalg.lstsq(x, np.log(chance / (1 - chance)))[0]
    short = nu2_of(chance.groupby(pd.qcut(index, 200), observed=True).transform("mean"))
    long = nu2_of(chance)
    return 1 - 1 / noise, 1 - short / long, bias / np.sqrt((noise - 1) * (long - short))


def hidden_confounder(draws):
    cf_y, cf_d, rho = true_strength()
    covered = []
    for sample in (confounded(1500, seed) for seed in range(1, draws + 1)):
        fit = dml(sample.formula, sample.data, progress=False)
        limits = [fit.sensitivity(cf_y, cf_d, r).bounds[["ci_lower", "ci_upper"]] for r in (1, rho)]
        intervals = [table.iloc[0] for table in (fit.conf_int(), *limits)]
        covered.append([low <= 1 <= high for low, high in intervals])
    usual, worst, exact = np.mean(covered, axis=0)
    return {
        "hidden confounder: cf_y, cf_d, rho": f"{cf_y:.3f}, {cf_d:.3f}, {rho:.3f}",
        "coverage of the usual interval": f"{usual:.2f}",
        "of the limits, at rho = 1": f"{worst:.2f}",
        "of the limits, at the true rho": f"{exact:.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=100)
    draws = parser.parse_args().draws
    print(f"| what, over {draws} draws | result |\n|---|---|")
    for measure in (weak_overlap, hidden_confounder):
        for name, value in measure(draws).items():
            print(f"| {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
