"""Measure rieszreg's accuracy and speed: ./run benchmark PART [NAME ...] [options]"""

import os

# One thread a worker, and no windows. These are read when NumPy and Matplotlib load.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import argparse
import sys

import accuracy
import peers
import speed
from designs.large import AXES
from measure import silence

PARTS = {part.__name__: part for module in (accuracy, peers, speed) for part in module.PARTS}


def main():
    listed = (f"  {name:12} {' '.join(part.__doc__.split())}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["parts:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("part", choices=PARTS, metavar="PART")
    add("names", nargs="*", help="designs, sets or contests; or text in a call or a method")
    add("--draws", type=int, default=200, help="of each design (default: 200)")
    add("--seed", type=int, default=0)
    add("--workers", type=int, help="processes for the draws (default: one a core)")
    add("--dantzig", action="store_true", help="for coverage: use Dantzig() for both fits")
    add("--axes", nargs="+", choices=AXES, default=list(AXES), help="for growth and methods")
    add("--scale", type=float, default=1.0, help="multiplies the rows of those, frames and cluster")
    options = parser.parse_args()
    silence()
    passes = PARTS[options.part](options)  # None where there is no target to meet
    return int(passes is not None and not passes)


if __name__ == "__main__":
    sys.exit(main())
