"""Test hypotheses, and correct peaks and clusters by random field theory.

Example: distglm rft cohort.zarr "y ~ age + sex" --test age --out results.zarr
"""

import argparse
from typing import Any

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.commands.clusters import describe_clusters
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--test",
        action="append",
        required=True,
        metavar="HYPOTHESIS",
        help="a term, a coefficient or an expression; may be repeated",
    )
    parser.add_argument("--alternative", default="two-sided", help="two-sided (default), greater or less")
    parser.add_argument(
        "--cluster-threshold",
        type=float,
        default=0.001,
        metavar="P",
        help="form clusters below this p (default: 0.001)",
    )
    parser.add_argument("--connectivity", type=int, metavar="N", help="6 (default), 18 or 26")
    region = parser.add_argument_group("small-volume correction")
    either = region.add_mutually_exclusive_group()
    either.add_argument("--search-mask", metavar="MASK", help="an image, or a variable of the data")
    either.add_argument(
        "--search-sphere", nargs=4, type=float, metavar=("X", "Y", "Z", "RADIUS"), help="in millimetres"
    )
    region.add_argument(
        "--resample", action="store_true", help="accept a mask on another grid of the same space"
    )
    add_output_arguments(parser, correct=False)


def run(args: argparse.Namespace) -> None:
    from distglm.arguments import search_region
    from distglm.cli.printing import describe_test
    from distglm.model.fields.clusters import clusters
    from distglm.model.fields.random_field import check_threshold
    from distglm.model.hypothesis import resolve
    from distglm.model.inference import check_options

    def check(design: Any, basis: Any) -> None:
        for h in args.test:
            check_options(resolve(h, design, basis), args.alternative)

    check_threshold(args.cluster_threshold)
    with cluster(args):
        fit = get_fit(args, check)
        options = {
            "cluster_threshold": args.cluster_threshold,
            "connectivity": args.connectivity,
            "mask": search_region(
                fit.specification.grid, args.search_mask, args.search_sphere, args.resample
            ),
        }
        results = deliver(args, fit, [fit.rft(h, args.alternative, **options) for h in args.test])
    for result in results:
        print(
            describe_test(result),
            describe_clusters(clusters(result, alpha=0.05)),
            result.attrs["methods"],
            sep="\n\n",
            end="\n\n",
        )
