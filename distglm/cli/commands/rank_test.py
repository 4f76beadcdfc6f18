"""Test every outcome by ranks: Wilcoxon signed-rank, Mann-Whitney, Kruskal-Wallis or Spearman.

"y ~ 1" or "I(after - before) ~ 1" is the signed-rank test, "y ~ group" compares groups, and "y ~ x" with
numbers is Spearman's. Example: distglm rank-test cohort.zarr "y ~ group" --correct fdr --out ranks.zarr
"""

import argparse

from distglm.cli.analysis import add_data_arguments, add_output_arguments, check_output, deliver, read_data
from distglm.cli.options import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("formula", help="with one predictor at most")
    parser.add_argument("--dim", metavar="NAME", help="the observation dimension, if no predictor reveals it")
    parser.add_argument("--mask", metavar="VARIABLE", help="test only the outcomes where this is true")
    parser.add_argument("--errors", metavar="MODEL", help="'independent' accepts repeated subject ids")
    parser.add_argument("--levels", nargs="+", metavar="LEVEL", help="the groups to compare, in this order")
    parser.add_argument("--alternative", default="two-sided", help="two-sided (default), greater or less")
    parser.add_argument("--no-exact", dest="exact", action="store_false", help="approximate every p-value")
    parser.add_argument(
        "--no-continuity", dest="continuity", action="store_false", help="omit the continuity correction"
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import distglm as dg
    from distglm.cli.tables import describe_table

    check_output(args)
    names = ("dim", "mask", "errors", "levels", "alternative", "exact", "continuity")
    with cluster(args):
        result = dg.rank_test(args.formula, read_data(args), **{name: getattr(args, name) for name in names})
        (result,) = deliver(args, None, [result])
    print(describe_table(result, [str(dim) for dim in result["p"].dims]), result.attrs["methods"], sep="\n\n")
