"""List the clusters and peaks of a results store.

Example: distglm clusters results.zarr --atlas atlas.nii.gz --labels atlas.tsv --out clusters.csv
"""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 30


def add_atlas_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--atlas", metavar="FILE", help="name the clusters' regions from this image of whole numbers"
    )
    parser.add_argument("--labels", metavar="TABLE", help="the atlas's names, in the columns index and name")
    parser.add_argument(
        "--resample", action="store_true", help="accept volumes on another grid of the same space"
    )


def atlas_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"atlas": args.atlas, "labels": args.labels, "resample": args.resample}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", help="a store that fit, permute, rft or conjunction wrote")
    parser.add_argument("--threshold", type=float, metavar="P", help="form clusters below this uncorrected p")
    parser.add_argument(
        "--alpha", type=float, metavar="P", help="list only what has at most this corrected p"
    )
    parser.add_argument(
        "--min-size", type=int, default=1, metavar="N", help="the fewest outcomes in a cluster"
    )
    parser.add_argument(
        "--peaks", type=int, default=3, metavar="N", help="the most peaks in a cluster (default: 3)"
    )
    parser.add_argument(
        "--min-distance", type=float, default=8.0, metavar="MM", help="between peaks (default: 8)"
    )
    parser.add_argument(
        "--connectivity", type=int, metavar="N", help="6, 18 or 26 (default: the result's, or 6)"
    )
    add_atlas_arguments(parser)
    parser.add_argument("--out", metavar="CSV", help="write the whole table to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def describe_clusters(table: "pd.DataFrame") -> str:
    if table.empty:
        return f"{table.attrs['description']} There are none."
    shown = table.head(_SHOWN_ROWS).drop(columns=["i", "j", "k", "voxel"] if "volume_mm3" in table else [])
    text = shown.to_string(index=False, float_format="{:.4g}".format)
    more = f"\n... and {len(table) - len(shown)} more peaks" if len(table) > len(shown) else ""
    return f"{table.attrs['description']}\n{text}{more}"


def run(args: argparse.Namespace) -> None:
    from distglm.arguments import one_table
    from distglm.findings import clusters
    from distglm.formats.exporting import tests_in, write_table
    from distglm.storage.addresses import is_url
    from distglm.storage.uploads import upload

    names = ("threshold", "alpha", "min_size", "peaks", "min_distance", "connectivity")
    options = {name: getattr(args, name) for name in names} | atlas_options(args)
    tables = [
        (test.attrs.get("hypothesis", "test"), clusters(test, **options)) for test in tests_in(args.results)
    ]
    if args.out:
        if is_url(args.out):
            upload(lambda path: write_table(one_table(tables), path), args.out, args.overwrite)
        else:
            write_table(one_table(tables), args.out, args.overwrite)
    print(*(f"{name}: {describe_clusters(table)}" for name, table in tables), sep="\n\n")
