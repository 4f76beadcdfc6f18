"""Compare two nested models at every outcome, by an F test.

Example: distglm compare cohort.zarr "y ~ poly(age, 3) + sex" --against "y ~ age + sex" --correct fdr
"""

import argparse
from pathlib import Path

from distglm.cli.analysis import add_model_arguments, add_output_arguments, check_output, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--against", required=True, metavar="MODEL", help="the other formula, or the --out of an earlier fit"
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.persistence import load_fit

    is_formula = "~" in args.against and not Path(args.against).expanduser().is_dir()
    if is_formula and args.formula is None:
        raise DistGLMError("A saved fit can only be compared --against another saved fit.")
    second = argparse.Namespace(**{**vars(args), "formula" if is_formula else "data": args.against})
    check_output(args)
    check_output(second)
    with cluster(args):
        other = get_fit(second) if is_formula else load_fit(args.against)
        fit = get_fit(args)
        [result] = deliver(args, fit, [fit.compare(other)])
        print(describe_table(result, fit.specification.grid.dims))
