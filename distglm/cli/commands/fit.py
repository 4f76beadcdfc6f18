"""Fit a model to every outcome, test hypotheses and correct them.

Example: distglm fit cohort.zarr "y ~ age + sex" --test age --correct fdr --out results.zarr
"""

import argparse
from typing import Any

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--test",
        action="append",
        default=[],
        metavar="HYPOTHESIS",
        help='a term, a coefficient or an expression such as "a - b"; may be repeated',
    )
    parser.add_argument("--alternative", default="two-sided", help="two-sided (default), greater or less")
    parser.add_argument("--moderate", action="store_true", help="use empirical-Bayes variances")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.printing import describe_test
    from distglm.model.hypothesis import resolve
    from distglm.model.inference import check_options

    def check(design: Any, basis: Any) -> None:
        for h in args.test:
            check_options(resolve(h, design, basis), args.alternative)

    if args.correct and not args.test:
        raise DistGLMError("--correct needs a --test to correct.")
    with cluster(args):
        fit = get_fit(args, check)
        fit = fit.moderate() if args.moderate else fit
        tests = deliver(args, fit, [fit.test(h, args.alternative) for h in args.test])
        print(fit.summary(), *map(describe_test, tests), sep="\n\n")
