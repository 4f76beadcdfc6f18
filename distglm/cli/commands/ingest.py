"""Gather a participant table and its images into a store.

Without --images, the first argument is the data itself: a table, a NetCDF file or a 4-D image.
"""

import argparse
from typing import Any

from distglm import DistGLMError
from distglm.cli.options import add_cluster_options, cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", help="the participant table (CSV, TSV, xlsx or Parquet), or the data")
    parser.add_argument("--out", required=True, metavar="STORE", help="the Zarr store to write")
    parser.add_argument(
        "--images",
        "--data",
        metavar="SOURCE",
        help="a column of paths, a pattern such as 'sub-{id}/gm.nii.gz', or one file of all observations",
    )
    parser.add_argument("--id", metavar="COLUMN", help="the subject id (default: participant_id or the like)")
    add_names(
        parser, "--visit", "the columns that tell a subject's rows apart (default: session or the like)"
    )
    parser.add_argument("--mask", metavar="FILE", help="keep only where this image is not zero")
    parser.add_argument("--mesh", metavar="FILE", help="the GIFTI or FreeSurfer mesh of surface data")
    parser.add_argument("--zeros", choices=("data", "missing"), help="what a 0 inside the mask means")
    parser.add_argument("--name", help="the outcome's name (default: y)")
    parser.add_argument(
        "--also", action="append", default=[], metavar="NAME=SOURCE", help="another image for each row"
    )
    parser.add_argument(
        "--in-order", action="store_true", help="pair rows with unnamed observations by position"
    )
    parser.add_argument("--variable", help="the NetCDF variable to read")
    parser.add_argument("--dim", help="the NetCDF dimension of observations")
    add_names(
        parser, "--outcomes", "a lone table's columns to gather into the outcome: 'gene_*' or FIRST:LAST"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")
    growing = parser.add_argument_group("adding rows")
    growing.add_argument("--append", action="store_true", help="add to the store, with its own settings")
    growing.add_argument("--skip-existing", action="store_true", help="leave out the rows that it has")
    growing.add_argument(
        "--allow-missing", action="store_true", help="let the table lack some of its columns"
    )
    add_table_arguments(parser)
    add_cluster_options(parser)


def add_names(parser: Any, option: str, about: str) -> None:
    parser.add_argument(
        option, nargs="+", action="extend", type=_commas, default=[], metavar="COLUMN", help=about
    )


def _commas(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def names(given: list[list[str]]) -> list[str]:
    """The names of an `add_names` option, whether spaces or commas parted them."""
    return [name for group in given for name in group]


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading tables")
    add_names(group, "--factors", "columns of numbers that are labels, such as site codes")
    group.add_argument("--decimal", choices=(".", ","), metavar="SIGN", help="'.' or ',', if it is ambiguous")
    group.add_argument("--missing", action="append", metavar="VALUE", help="a value that means missing")
    group.add_argument("--sheet", help="the Excel sheet (default: the first)")


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "factors": names(args.factors),
        "decimal": args.decimal,
        "missing": args.missing,
        "sheet": args.sheet,
    }


def describe(dataset: Any, store: str, headline: str | None = None) -> str:
    """What a store holds, so that a column of the wrong type is seen at once."""
    lines = [headline or f"Wrote {store}"]
    kinds: dict[str, list[str]] = {"numbers": [], "factors": [], "other": []}
    for name, variable in dataset.data_vars.items():
        if variable.ndim > 1:
            shape = " x ".join(f"{size:,} {dim}" for dim, size in variable.sizes.items())
            lines.append(f"  {name}: {shape}, {variable.dtype}")
        elif "levels" in variable.attrs:
            kinds["factors"].append(f"{name} ({len(variable.attrs['levels'])})")
        else:
            kinds["numbers" if variable.dtype.kind in "biuf" else "other"].append(name)
    for kind, found in kinds.items():
        if found:
            more = f" and {len(found) - 20} more" if len(found) > 20 else ""
            lines.append(f"  {kind}: {', '.join(found[:20])}{more}")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    from distglm.formats.existing import Existing
    from distglm.formats.ingestion import ingest
    from distglm.storage.addresses import public_address

    also = dict(item.partition("=")[::2] for item in args.also)
    if len(also) < len(args.also) or not all(also.values()):
        raise DistGLMError("Write each --also as NAME=SOURCE, with a name of its own.")
    plain = ("images", "id", "mask", "mesh", "zeros", "name", "in_order", "variable", "dim", "overwrite")
    growing = ("append", "skip_existing", "allow_missing")
    with cluster(args):
        before = Existing(args.out, None) if args.append else None
        dataset = ingest(
            args.table,
            args.out,
            visit=names(args.visit),
            outcomes=names(args.outcomes),
            also=also,
            **{option: getattr(args, option) for option in (*plain, *growing)},
            **table_options(args),
        )
        if before is None:
            print(describe(dataset, public_address(args.out)))
        elif added := dataset.sizes[before.dim] - before.n_rows:
            print(
                describe(
                    dataset, before.path, f"Appended {added:,} to the {before.n_rows:,} rows of {before.path}"
                )
            )
        else:
            print(f"{before.path} already has every row.")
