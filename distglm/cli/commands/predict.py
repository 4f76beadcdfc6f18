"""Predict every outcome for new observations, with confidence and prediction intervals.

Example: distglm predict cohort.zarr "y ~ age + sex" --new patients.csv --out predicted.zarr
"""

import argparse
from pathlib import Path

from distglm.cli.analysis import (
    add_model_arguments,
    add_output_arguments,
    check_output,
    deliver,
    get_fit,
    read_data,
)
from distglm.cli.options import cluster
from distglm.errors import DistGLMError
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--new", required=True, metavar="DATA", help="a table or store of the new predictors")
    parser.add_argument("--level", type=float, default=0.95, help="of the intervals (default: 0.95)")
    add_output_arguments(parser, correct=False)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.results import check_level

    new = argparse.Namespace(**{**vars(args), "data": args.new})
    check_level(args.level)
    check_output(new)
    with cluster(args):
        new_data = read_data(new)
        fit = get_fit(args)
        dim = None if Path(args.new).is_file() else args.dim
        [result] = deliver(args, fit, [fit.predict(new_data, args.level, dim=dim)])
        if not result["estimate"].chunks:
            print(describe_table(result, fit.specification.grid.dims))
        elif args.out:
            print(f"Wrote the predictions for {result.attrs['hypothesis']} to {public_address(args.out)}")
        else:
            raise DistGLMError("These predictions are too many to show. Write them with --out.")
