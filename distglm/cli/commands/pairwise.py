"""Compare all pairs of a factor's levels at every outcome, by Tukey-Kramer.

Example: distglm pairwise cohort.zarr "y ~ age + site" --factor site --out pairs.zarr
"""

import argparse

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.marginal_options import add_marginal_arguments, values_at
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_marginal_arguments(parser)
    parser.add_argument(
        "--adjust",
        default="tukey",
        metavar="METHOD",
        help="for one outcome's pairs: tukey (default), bonferroni, scheffe or none. "
        "--correct covers all pairs and outcomes, so it is most powerful with none",
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.marginal import plan_pairs
    from distglm.model.analyses.results import check_level

    at = values_at(args)
    check_level(args.level)
    with cluster(args):
        fit = get_fit(args, lambda design, _: plan_pairs(design, args.factor, args.by, at, args.adjust))
        fit = fit.moderate() if args.moderate else fit
        pairs = fit.pairwise(args.factor, by=args.by, at=at, adjust=args.adjust, level=args.level)
        print(describe_table(deliver(args, fit, [pairs])[0], fit.specification.grid.dims))
