"""Run the benchmarks: python -m benchmarks [WORKLOAD ...]. Exits with 1 if a target is missed."""

import argparse
import sys

from benchmarks import fitting, wide

WORKLOADS = {
    "wide": wide.wide,
    "tall": fitting.tall,
    "missing": fitting.missing,
    "robust": fitting.robust,
    "small": fitting.small,
    "correct": fitting.correct,
    "startup": fitting.startup,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    outcomes = [met for name in parser.parse_args().workloads or WORKLOADS for met in WORKLOADS[name]()]
    sys.exit(not all(outcomes))
