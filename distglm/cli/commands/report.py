"""Write one self-contained HTML file about a results store.

Example: distglm report results.zarr --out report.html
"""

import argparse
from pathlib import Path

from distglm.cli.analysis import read_data
from distglm.cli.commands.clusters import add_atlas_arguments, atlas_options
from distglm.cli.commands.ingest import add_table_arguments
from distglm.cli.options import add_cluster_options, cluster
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", help="a store that fit or another analysis wrote")
    parser.add_argument("--out", metavar="FILE", help="default: the store's name with .html, in this folder")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing report")
    parser.add_argument("--title", help="the page's heading")
    parser.add_argument("--alpha", type=float, help="the significance level (default: 0.05)")
    add_atlas_arguments(parser)
    parser.add_argument(
        "--background", metavar="FILE", help="an anatomical image for slices, or 'mni' (needs nilearn)"
    )
    parser.add_argument("--data", help="the fitted store if it has moved, or the fitted table")
    add_table_arguments(parser)
    add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.reporting.page import report

    options = {
        name: getattr(args, name) for name in ("title", "alpha", "background", "overwrite")
    } | atlas_options(args)
    out = args.out or f"{Path(public_address(args.results)).resolve().stem}.html"
    with cluster(args):
        print(report(args.results, out, data=read_data(args) if args.data else None, **options))
