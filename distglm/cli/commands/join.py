"""Add a table's columns to a store, without rewriting its images."""

import argparse

from distglm.cli.commands.ingest import add_names, add_table_arguments, describe, names, table_options
from distglm.storage.addresses import public_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", help="a store that ingest wrote")
    parser.add_argument("table", help="the new covariates")
    add_names(
        parser, "--on", "the columns to match (default: the subject id, and the visit if the table has it)"
    )
    add_names(parser, "--columns", "the columns to add (default: all)")
    parser.add_argument("--in-order", action="store_true", help="pair rows with observations by position")
    parser.add_argument(
        "--allow-missing", action="store_true", help="accept a table that lacks some subjects"
    )
    parser.add_argument("--replace", action="store_true", help="replace covariates of the same name")
    add_table_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.formats.joining import join

    dataset = join(
        args.store,
        args.table,
        on=names(args.on),
        columns=names(args.columns),
        in_order=args.in_order,
        allow_missing=args.allow_missing,
        replace=args.replace,
        **table_options(args),
    )
    print(describe(dataset, public_address(args.store)))
