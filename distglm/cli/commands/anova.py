"""Test every term of a model at every outcome: ANOVA and ANCOVA of type I, II or III.

Example: distglm anova cohort.zarr "y ~ age + sex * site" --type 3 --correct fdr --out anova.zarr
"""

import argparse

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--type", default="2", help="1, 2 (default) or 3")
    parser.add_argument("--moderate", action="store_true", help="use empirical-Bayes variances")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.anova import check_request

    with cluster(args):
        fit = get_fit(args, lambda design, _: check_request(design, args.type))
        fit = fit.moderate() if args.moderate else fit
        [result] = deliver(args, fit, [fit.anova(args.type)])
        print(describe_table(result, fit.specification.grid.dims))
