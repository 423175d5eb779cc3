"""Score rieszreg's default call on designs with known truths.

    python benchmarks/scorecard.py [SET | DESIGN ...] [--draws 500] [--seed 0]

A design passes when no draw raises, the 95% intervals (for a local parameter, the simultaneous
band) cover at least 94% of the time up to simulation error, and they are no wider on average than
WIDEST. The designs together must cover 94% too. Use few draws while working; report figures from
the default number, with a seed that you have not tuned to. With no names, every set runs but
`unsolved`, which no method that we know of passes.
"""

from __future__ import annotations

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # one thread a worker; set before NumPy loads

import argparse
import re
import sys
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import hard_designs
import more_designs
import numpy as np
import pandas as pd
from designs import GLOBAL, LOCAL, Design, Draw

import rieszreg

SETS = more_designs.SETS | hard_designs.SETS

# Mean half-widths: about 1.15 times those of a prototype that covered, or 1.25 to 1.4 times those
# of an estimator that is told the true model. For cut-offs, 1.15 times those of rdrobust.
WIDEST = {
    "small": 0.301,
    "sparse": 0.16,
    "dense_outcome": 0.168,
    "dense_propensity": 0.166,
    "both_dense": 0.171,
    "wide": 0.274,
    "weak_overlap": 0.136,
    "rare_treatment": 0.192,
    "nonlinear": 0.114,
    "curved": 0.132,
    "treated": 0.169,
    "clustered": 0.537,
    "survey": 0.132,
    "derivative": 0.072,
    "transport": 0.022,
    "dist_shift": 0.153,
    "groups": 0.292,
    "sine": 0.588,
    "kink": 0.363,
    "bump": 0.376,
    "treated_curve": 0.528,
    "abrevaya_hsu_lieli": 0.108,
    "dose": 0.437,
    "slope_curve": 0.624,
    "product": 0.108,
    "rule": 0.094,
    "three_way": 0.092,
    "wages": 0.039,
    "nie_wager": 0.075,
    "bent_index": 0.129,
    "two_cities": 0.09,
    "product_plr": 0.052,
    "product_deriv": 0.052,
    "product_curve": 0.42,
    "twins": 0.172,
    "one_typo": 0.094,
    "rare_event": 0.006,
    "capital_city": 0.98,
    "jump": 0.55,
    "short_panel": 0.105,
    "small_firms": 0.213,
    "schools": 0.115,
    "absorbed_plr": 0.072,
    "absorbed_deriv": 0.098,
    "state_laws": 0.341,
    "state_surveys": 0.37,
    "one_instrument": 0.13,
    "many_instruments": 0.14,
    "weak_instruments": np.inf,
    "sharp": 0.151,
    "fuzzy": 0.29,
    "stepped": 0.17,
    "quantiles": 0.136,
    "outcomes": 0.16,
    "kang_schafer": 0.45,
    "small_dense": 0.5,
    "small_dense_att": 0.62,
    "firm_size": 0.125,
    "two_currencies": 0.05,
    "network": 0.12,
    "geography": 0.095,
    "many_rules": 0.125,
    "age_dummies": 0.21,
    "blocks": 0.12,
    "absorbed_blocks": 0.25,
    "growing_effect": 0.33,
    "laws_that_end": 0.15,
    "fifteen_states": 0.65,
    "periods_first": 0.33,
    "triple_difference": 0.57,
    "steep": 0.7,
    "elections": 0.06,
}


def check_grid(points: np.ndarray, draw: Draw) -> None:
    """A band may not skip the hard parts of a curve."""
    variable = re.findall(r"(?:along=|dose\()(\w+)", draw.formula)[0]
    low, high = draw.data[variable].quantile([0.06, 0.94])
    if points.min() > low or points.max() < high or np.diff(points).max() > (high - low) / 30:
        raise ValueError("the grid must span the 5th to 95th percentiles in 40 steps or more")


def least_coverage(draws: int) -> float:
    return 0.94 - 2.5 * np.sqrt(0.95 * 0.05 / draws)


def score_draw(design: Design, seed: tuple[int, ...]) -> dict[str, float]:
    draw = design(np.random.default_rng(seed))
    start = time.perf_counter()
    result = rieszreg.dml(draw.formula, draw.data, **draw.options)
    if callable(draw.truth):
        band = result.band()
        truth = draw.truth(band["point"].to_numpy())
        estimate, lower, upper = band[["estimate", "lower", "upper"]].to_numpy().T
        check_grid(band["point"].to_numpy(), draw)
    else:
        truth = np.asarray(draw.truth)
        estimate = result.params.to_numpy()
        if truth.size != estimate.size:
            raise ValueError(f"expected {truth.size} rows, but got {list(result.params.index)}")
        lower, upper = result.conf_int(joint=truth.size > 1).to_numpy().T
    return {
        "coverage": np.all((lower <= truth) & (truth <= upper)),
        "half_width": np.mean(upper - lower) / 2,
        "bias": np.mean(estimate - truth),
        "rmse": np.mean((estimate - truth) ** 2),
        "seconds": time.perf_counter() - start,
    }


def score(name: str, design: Design, draws: int, seed: int, widest: float) -> tuple[bool, float]:
    """Print one design's line; return whether it passes, and its coverage."""
    seeds = [(seed, zlib.crc32(name.encode()), i) for i in range(draws)]
    try:
        with ProcessPoolExecutor() as pool:
            rows = list(pool.map(partial(score_draw, design), seeds))
    except Exception as error:
        print(f"{name:20} FAILS: {type(error).__name__}: {error}", flush=True)
        return False, 0.0
    mean = pd.DataFrame(rows, dtype=float).mean(skipna=False)
    floor = least_coverage(draws)
    passes = bool(mean["coverage"] >= floor and mean["half_width"] <= widest)
    print(
        f"{name:20} coverage {mean['coverage']:.3f} (at least {floor:.3f})"
        f"  half-width {mean['half_width']:.3f} (at most {widest:.3f})"
        f"  bias {mean['bias']:+.3f}  rmse {np.sqrt(mean['rmse']):.3f}"
        f"  {mean['seconds']:.2f} s a fit  {'passes' if passes else 'FAILS'}",
        flush=True,
    )
    return passes, mean["coverage"]


def score_all(designs: dict[str, Design], draws: int, seed: int, widest: dict[str, float]) -> int:
    """Print every line and a verdict; return the exit status."""
    scored = {name: score(name, designs[name], draws, seed, widest[name]) for name in designs}
    failed = [name for name, (passes, _) in scored.items() if not passes]
    coverage = np.mean([coverage for _, coverage in scored.values()])
    floor = least_coverage(draws * len(designs))
    print(
        f"{len(designs) - len(failed)} of {len(designs)} designs pass,"
        f" covering {coverage:.3f} in all (at least {floor:.3f})",
        *failed,
        sep="; not ",
    )
    return int(bool(failed) or coverage < floor)


def main() -> int:
    groups = {"global": GLOBAL, "local": LOCAL} | SETS
    designs = {name: design for group in groups.values() for name, design in group.items()}
    sets = {name: list(group) for name, group in groups.items()} | {
        name: [name] for name in designs
    }
    solved = [name for name in groups if name != "unsolved"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=solved, help=", ".join(sets))
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.names) - set(sets):
        parser.error(f"unknown designs: {', '.join(sorted(unknown))}")
    chosen = {name: designs[name] for group in args.names for name in sets[group]}
    return score_all(chosen, args.draws, args.seed, WIDEST)


if __name__ == "__main__":
    sys.exit(main())
