"""Accuracy on the IHDP sets, and the stability of the 401(k) estimate over seeds.

python benchmarks/real_data.py [ihdp] [401k]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from rieszreg import dml

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def ihdp():
    controls = pd.read_csv(DATA / "ihdp_covariates.csv")
    outcomes = pd.read_csv(DATA / "ihdp_outcomes.csv")
    truth = pd.read_csv(DATA / "ihdp_truth.csv").set_index("set")["ate"]
    estimates = [
        dml("y ~ ate(d) | .", controls.assign(y=outcomes[name])).params.iloc[0]
        for name in truth.index
    ]
    errors = np.abs(estimates - truth)
    print(
        f"IHDP, {len(errors)} sets: mean absolute error {errors.mean():.3f}, "
        f"largest {errors.max():.2f}"
    )


def eligibility():
    data = pd.read_csv(DATA / "sipp1991.csv")
    dummies = "db + marr + twoearn + pira + hown"
    for controls in ("age + inc + educ + fsize", "flex(age, inc, educ, fsize)"):
        formula = f"net_tfa ~ ate(e401) | {controls} + {dummies}"
        fits = [dml(formula, data, seed=seed) for seed in range(20)]
        estimates = np.array([fit.params.iloc[0] for fit in fits])
        se = np.mean([fit.bse.iloc[0] for fit in fits])
        print(
            f"401(k), {controls}: {estimates.min():,.0f} to {estimates.max():,.0f} over 20 seeds, "
            f"standard error {se:,.0f}, spread {estimates.std(ddof=1) / se:.2f} standard errors"
        )


if __name__ == "__main__":
    if not DATA.is_dir():
        sys.exit(f"The data are not at {DATA}.")
    parts = {"ihdp": ihdp, "401k": eligibility}
    for name in sys.argv[1:] or parts:
        parts[name]()
