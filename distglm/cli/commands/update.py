"""Add new observations to a saved least-squares fit, reading only those.

Example: distglm update results.zarr cohort.zarr --test age --correct fdr --out results.zarr --overwrite
"""

import argparse

from distglm.cli.analysis import add_data_arguments, read_data
from distglm.cli.growth import add_result_arguments, check_request, finish
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fit", help="the --out of an earlier fit, update or merge")
    add_data_arguments(parser)
    parser.add_argument(
        "--all-new", action="store_true", help="take every row as new, though they look like the fit's"
    )
    add_result_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.model.persistence import load_fit
    from distglm.storage.addresses import is_within

    in_place = args.out and is_within(args.fit, args.out) and is_within(args.out, args.fit)
    check_request(args, [args.data] if in_place else [args.data, args.fit])
    with cluster(args):
        finish(args, load_fit(args.fit).update(read_data(args), all_new=args.all_new))
