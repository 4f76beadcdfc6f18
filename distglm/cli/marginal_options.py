"""The options that `means` and `pairwise` share."""

import argparse

from distglm.errors import DistGLMError


def add_marginal_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--factor",
        action="append",
        required=True,
        metavar="NAME",
        help="may be repeated, for the factors' cells",
    )
    parser.add_argument("--by", action="append", default=[], metavar="NAME", help="within each of its levels")
    parser.add_argument(
        "--at",
        action="append",
        default=[],
        metavar="NAME=VALUE[,VALUE...]",
        help="a covariate's values (default: its mean), or the levels of a factor to keep; may be repeated",
    )
    parser.add_argument(
        "--level", type=float, default=0.95, help="of the confidence intervals (default: 0.95)"
    )
    parser.add_argument("--moderate", action="store_true", help="use empirical-Bayes variances")


def values_at(args: argparse.Namespace) -> dict[str, list[str]]:
    at: dict[str, list[str]] = {}
    for each in args.at:
        name, _, values = each.partition("=")
        if not values:
            raise DistGLMError(f"--at needs the form NAME=VALUE, such as age=40; got {each!r}.")
        at.setdefault(name.strip(), []).extend(value.strip() for value in values.split(","))
    return at
