"""Estimate marginal means at every outcome.

Example: distglm means cohort.zarr "y ~ age + sex * site" --factor site --by sex --at age=50
"""

import argparse

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.marginal_options import add_marginal_arguments, values_at
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_marginal_arguments(parser)
    add_output_arguments(parser, correct=False)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.reference_grid import ReferenceGrid
    from distglm.model.analyses.results import check_level

    at = values_at(args)
    check_level(args.level)
    with cluster(args):
        fit = get_fit(args, lambda design, _: ReferenceGrid.of(design, [*args.by, *args.factor], at))
        fit = fit.moderate() if args.moderate else fit
        [result] = deliver(args, fit, [fit.means(*args.factor, by=args.by, at=at, level=args.level)])
        print(describe_table(result, fit.specification.grid.dims))
