"""Look for blow-ups of the default call, beside least squares, on small and untidy samples.

    python benchmarks/sturdiness.py [--draws 100] [--seed 0]

Twenty designs mix log-normal, mostly-zero and duplicated controls, in 100 to 2,000 rows. `worst` is
the largest error over the design's median standard error. `largest` is the largest risk difference.
"""

from __future__ import annotations

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # one thread a worker; set before NumPy loads

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import rieszreg

ROWS = (100, 200, 500, 1000, 2000)
KINDS = ("linear", "logs", "varying", "binary")
MOST_ERRORS = 6


def draw(rng: np.random.Generator, n: int, kind: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Give the data, and each row's effect."""
    z = np.sqrt(0.7) * rng.standard_normal((n, 12)) + np.sqrt(0.3) * rng.standard_normal((n, 1))
    skewed = np.exp(z[:, :4] * [0.5, 1, 1.5, 2])
    seldom = (z[:, 4:8] > [0.5, 1, 1.3, 1.7]) * rng.lognormal(0, 1.5, (n, 4))
    copies = [100 * skewed[:, 1], z[:, 8] + 0.01 * z[:, 11], seldom[:, 0] + seldom[:, 1]]
    x = np.column_stack([skewed, seldom, z[:, 8:11], *copies])
    d = rng.random(n) < expit(0.5 * z[:, 1] + 0.4 * z[:, 8] + 0.5 * (seldom[:, 0] > 0) - 0.7)
    base = z[:, 1] + 0.5 * z[:, 2] + 0.5 * np.log1p(seldom[:, 0]) + 0.5 * z[:, 8]
    if kind == "linear":
        base = x[:, :9] @ [0.5, 0.5, 0.2, 0.05, 0.2, 0.1, 0, 0.1, 1]
    effect = 1 + (kind == "varying") * (0.5 * z[:, 1] + 0.5 * z[:, 9])
    y = base + effect * d + rng.standard_normal(n)
    if kind == "binary":
        effect = expit(base - 0.5) - expit(base - 1)
        y = 1.0 * (rng.random(n) < expit(base - 1 + 0.5 * d))
    return pd.DataFrame(x).add_prefix("x").assign(y=y, d=1 * d), effect


@cache
def risk_difference() -> float:
    return draw(np.random.default_rng(0), 400_000, "binary")[1].mean()


def fit(case: tuple[int, str, int, int]) -> dict[str, object]:
    n, kind, seed, index = case
    truth = risk_difference() if kind == "binary" else 1
    data, _ = draw(np.random.default_rng([seed, n, KINDS.index(kind), index]), n, kind)
    try:
        result = rieszreg.dml("y ~ ate(d) | .", data)
    except rieszreg.OverlapError:
        return {"kind": kind, "rows": n, "refused": 1}
    estimate, (lower, upper) = result.params.iloc[0], result.conf_int().iloc[0]
    design = data.drop(columns="y").assign(one=1)
    plain = np.linalg.lstsq(design, data["y"], rcond=None)[0][-2]
    errors = {"error": estimate - truth, "plain": plain - truth, "se": result.bse.iloc[0]}
    risk = abs(estimate) if kind == "binary" else np.nan
    covers = lower <= truth <= upper
    return {"kind": kind, "rows": n, "refused": 0, "covers": 1 * covers, "risk": risk, **errors}


def summarize(fits: pd.DataFrame) -> pd.Series:
    rmse, plain = np.sqrt((fits[["error", "plain"]] ** 2).mean())
    return pd.Series(
        {
            "coverage": fits["covers"].mean(),
            "rmse": rmse,
            "over OLS": rmse / plain,
            "median se": fits["se"].median(),
            "worst": fits["error"].abs().max() / fits["se"].median(),
            "largest": fits["risk"].max(),
            "refused": fits["refused"].sum(),
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        cases = product(ROWS, KINDS, [args.seed], range(args.draws))
        fits = pd.DataFrame(pool.map(fit, cases, chunksize=10))
    board = fits.groupby(["kind", "rows"]).apply(summarize, include_groups=False)
    print(board.round(3).to_string())
    worst, largest = board["worst"].max(), board["largest"].max()
    print(
        f"{len(fits):,} draws: coverage {fits['covers'].mean():.3f}, RMSE over that of OLS "
        f"{np.exp(np.log(board['over OLS']).mean()):.3f}, worst error {worst:.1f} standard errors "
        f"(at most {MOST_ERRORS}), largest risk difference {largest:.2f}"
    )
    return int(worst > MOST_ERRORS or largest > 1)


if __name__ == "__main__":
    raise SystemExit(main())
