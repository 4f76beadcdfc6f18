"""Check every outcome's residuals for non-normality, unequal variance, outliers and serial correlation.

Example: distglm diagnose cohort.zarr "y ~ age + sex" --correct fdr --out checks.zarr
"""

import argparse

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--influence",
        action="store_true",
        help="write each observation's leverage, scaled residuals and Cook's distance to --out instead",
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import distglm as dg
    from distglm.cli.tables import describe_table

    if args.influence and (args.correct or not args.out):
        raise DistGLMError("--influence needs --out, and has no p-values to --correct.")
    with cluster(args):
        fit = get_fit(args)
        if args.influence:
            dg.save(fit.influence(), args.out, overwrite=args.overwrite)
            print(f"Saved each observation's influence to {public_address(args.out)}")
            return
        (result,) = deliver(args, fit, [fit.diagnostics()])
    dims = fit.specification.grid.dims
    tests = [name for name in result if "statistic" in result[name].dims]
    rows = [name for name in result if str(name).endswith("_row") and result[name].size > 1]  # have no median
    measures = result.drop_vars([*tests, *rows, "statistic"]).assign_attrs(hypothesis="residuals")
    print(
        describe_table(measures, dims),
        describe_table(result[tests].assign_attrs(hypothesis="tests"), dims),
        sep="\n\n",
    )
