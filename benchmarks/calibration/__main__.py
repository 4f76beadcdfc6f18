"""Tabulate the false-positive rates and power of every estimator and correction, on simulated data.

Exits with 1 if a default is liberal under its own assumptions.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence

import distglm as dg
from benchmarks.calibration import analyses, corrections, estimators, fields, permutation
from benchmarks.calibration.rates import Case, tabulate

SECTIONS: dict[str, list[Case]] = {
    "least-squares": estimators.LEAST_SQUARES,
    "robust": estimators.ROBUST,
    "sandwich": estimators.SANDWICH,
    "covariance": estimators.COVARIANCE,
    "mixed": estimators.MIXED,
    "multivariate": analyses.MULTIVARIATE,
    "ranks": analyses.RANKS,
    "diagnostics": analyses.DIAGNOSTICS,
    "corrections": corrections.CASES,
    "permutation": permutation.CASES,
    "fields": fields.CASES,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default: all")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose names contain this")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of trials")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if not args.scale > 0 or args.seed < 0:
        parser.error("--scale must be positive, and --seed not negative")
    chosen = {
        name: cases
        for name in args.sections or SECTIONS
        if (cases := [case for case in SECTIONS[name] if args.only in case.name])
    }
    if not chosen:
        parser.error(f"no row's name contains {args.only!r}")
    liberal = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.DistGLMWarning)
        for name, cases in chosen.items():
            print(f"\n## {name}\n")
            liberal += tabulate(cases, args.scale, args.seed)
    print("\nLiberal: " + "; ".join(liberal) if liberal else "\nNo default is liberal.")
    return int(bool(liberal))


if __name__ == "__main__":
    sys.exit(main())
