"""Repeated-measures ANOVA, with Mauchly's test and corrections for non-sphericity.

Example: distglm rm-anova scores.csv "score ~ group" --within phase hour --subject id
"""

import argparse

from distglm.cli.analysis import add_data_arguments, add_output_arguments, check_output, deliver, read_data
from distglm.cli.commands.ingest import add_names, names
from distglm.cli.options import cluster

_NOT_PRINTED = ["p_hf", "ss_error", "mauchly_w", "df_num_univariate", "df_univariate", "epsilon_hf"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("formula", help='the between-subject model, such as "y ~ group", or "y ~ 1"')
    add_names(parser, "--within", "the within-subject factors: columns, or dimensions of the outcome")
    parser.add_argument("--subject", metavar="COLUMN", help="the subject id (default: the store's)")
    parser.add_argument("--dim", metavar="NAME", help="the observation dimension, where nothing reveals it")
    parser.add_argument("--mask", metavar="VARIABLE", help="test only the outcomes where this is true")
    parser.add_argument("--type", default="3", help="1, 2 or 3 (default)")
    parser.add_argument(
        "--sphericity",
        default="multivariate",
        help="multivariate (default), wilks (never on fewer components), gg (Greenhouse-Geisser) or hf (Huynh-Feldt)",
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.repeated import rm_anova

    check_output(args)
    options = {name: getattr(args, name) for name in ("subject", "dim", "mask", "type", "sphericity")}
    with cluster(args):
        result = rm_anova(args.formula, read_data(args), within=names(args.within), **options)
        (result,) = deliver(args, None, [result])
    table = describe_table(result.drop_vars(_NOT_PRINTED), [str(dim) for dim in result["n"].dims])
    print(table, result.attrs["note"], sep="\n\n")
