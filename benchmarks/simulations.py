"""Coverage with clusters, of bands, and of instruments, panels and partially linear models.

python benchmarks/simulations.py [clusters | bands | course | DESIGN ...] [--draws 1000] [--seed 0]
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # one thread a worker; set before NumPy loads

import argparse
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from coverage_designs import DESIGNS, SETS, score_draw


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SETS), help=", ".join([*SETS, *DESIGNS]))
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    if unknown := set(args.names) - {*SETS, *DESIGNS}:
        parser.error(f"unknown designs: {', '.join(sorted(unknown))}")
    print("| design | coverage | bias | standard error / RMSE | median half-width |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(args.workers) as pool:
        for name in (name for group in args.names for name in SETS.get(group, [group])):
            seeds = [(args.seed, zlib.crc32(name.encode()), i) for i in range(args.draws)]
            draws = np.array(list(pool.map(partial(score_draw, name), seeds, chunksize=10)))
            coverage, bias, squared_error, variance = draws[:, :4].mean(axis=0)
            print(
                f"| {name} | {coverage:.3f} | {bias:+.3f} | {np.sqrt(variance / squared_error):.2f}"
                f" | {np.median(draws[:, 4]):.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
