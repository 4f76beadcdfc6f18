"""Write every test of a results store as images or tables."""

import argparse

from distglm.cli.commands.clusters import add_atlas_arguments, atlas_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", help="a store that fit wrote")
    parser.add_argument("--out", required=True, metavar="FOLDER", help="the folder to write to")
    parser.add_argument(
        "--format",
        nargs="+",
        action="extend",
        default=[],
        help="nifti, gifti, cifti, netcdf, csv or parquet (default: the kind of data that was ingested)",
    )
    parser.add_argument("--prefix", default="", help="the start of every name, such as task-faces")
    parser.add_argument("--overwrite", action="store_true", help="replace files of the same names")
    add_atlas_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.findings import export

    for path in export(
        args.results,
        args.out,
        formats=args.format,
        prefix=args.prefix,
        overwrite=args.overwrite,
        **atlas_options(args),
    ):
        print(path)
