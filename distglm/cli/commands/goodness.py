"""Report R squared, the log-likelihood, AIC, BIC and the overall F test at every outcome.

Example: distglm goodness cohort.zarr "y ~ age + sex + site" --vif
"""

import argparse

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--vif", action="store_true", help="report each term's variance inflation instead")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table

    if args.vif and args.correct:
        raise DistGLMError("--vif gives no p-values to --correct.")
    with cluster(args):
        fit = get_fit(args)
        [result] = deliver(args, fit, [fit.vif() if args.vif else fit.goodness()])
        print(describe_table(result, fit.specification.grid.dims))
