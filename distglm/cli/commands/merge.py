"""Merge the saved least-squares fits of several sites into the fit of all their rows.

Example: distglm merge north.zarr south.zarr --constant site=north,south --test age --out both.zarr
"""

import argparse

from distglm.cli.growth import add_result_arguments, check_request, finish
from distglm.cli.options import add_cluster_options, cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fits", nargs="+", metavar="FIT", help="the --out of each site's fit")
    parser.add_argument(
        "--constant",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="a factor with one level in each fit; leave a place empty for a fit that has it; may be repeated",
    )
    parser.add_argument("--formula", help="the merged model; by default the fits' own plus each --constant")
    add_cluster_options(parser)
    add_result_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.model.merging import merge
    from distglm.model.persistence import load_fit

    constants: dict[str, list] = {}
    for text in args.constant:
        name, _, values = (part.strip() for part in text.partition("="))
        if not (name and values) or name in (*constants, "fits", "formula"):
            raise DistGLMError(f"--constant needs a new name and its levels, as in site=A,B; got {text!r}.")
        constants[name] = [value.strip() or None for value in values.split(",")]
    check_request(args, args.fits)
    with cluster(args):
        finish(args, merge([load_fit(path) for path in args.fits], args.formula, **constants))
