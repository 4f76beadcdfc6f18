"""Average a store's images within the regions of an atlas, masks or spheres."""

import argparse

from distglm.cli.commands.ingest import describe
from distglm.cli.options import add_cluster_options, cluster
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="the data")
    parser.add_argument("--out", required=True, metavar="STORE", help="the Zarr store to write")
    parser.add_argument(
        "--atlas", metavar="FILE", help="an image of whole numbers, 0 where there is no region"
    )
    parser.add_argument("--labels", metavar="TABLE", help="the atlas's names, in the columns index and name")
    parser.add_argument(
        "--mask", action="append", default=[], metavar="FILE", help="a region; may be repeated"
    )
    parser.add_argument(
        "--sphere",
        action="append",
        default=[],
        nargs=4,
        type=float,
        metavar=("X", "Y", "Z", "RADIUS"),
        help="a region, in millimetres; may be repeated",
    )
    parser.add_argument(
        "--resample", action="store_true", help="accept volumes on another grid of the same space"
    )
    parser.add_argument("--outcome", help="the variable to average (default: the ingested outcome)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")
    add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.formats.averaging import regions

    options = {
        name: getattr(args, name) for name in ("atlas", "labels", "resample", "outcome", "out", "overwrite")
    }
    with cluster(args):
        print(
            describe(
                regions(args.store, masks=args.mask, spheres=args.sphere, **options), public_address(args.out)
            )
        )
