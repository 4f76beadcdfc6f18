"""What the commands that analyse a model share: its options, getting the Fit, and correcting and saving."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distglm.cli.commands.ingest import add_table_arguments, table_options
from distglm.cli.options import add_cluster_options
from distglm.errors import DistGLMError

if TYPE_CHECKING:
    import xarray as xr

    from distglm.model.fitted import Fit

_MODEL_OPTIONS = {
    "dim": ("NAME", "the observation dimension, where the predictors don't reveal it"),
    "mask": ("VARIABLE", "fit only the outcomes where this is true"),
    "weights": ("VARIABLE", "inverse variances, or an expression such as '1/variance'"),
    "robust": ("PSI", "bisquare or huber"),
    "errors": ("MODEL", "such as 'AR(1, by=run)' or 'Welch(group)'; 'independent' accepts repeated ids"),
    "vcov": ("KIND", "sandwich errors: HC0 to HC3, or with --cluster CR1 or CR2 (the default)"),
    "cluster": ("VARIABLE", "errors may be dependent within its groups"),
    "absorb": ("FACTOR", "adjust for it without estimating its levels; 'none' never absorbs"),
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", help="a Zarr store's path or URL, a NetCDF file, or a table (CSV, TSV, Parquet, xlsx)"
    )
    add_table_arguments(parser)
    add_cluster_options(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Data, a formula and the model's options; or just a store that holds a fit."""
    add_data_arguments(parser)
    parser.add_argument(
        "formula",
        nargs="?",
        help='such as "y ~ age + sex"; leave it out if data is the --out of an earlier fit',
    )
    add_model_options(parser)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model")
    for name, (metavar, about) in _MODEL_OPTIONS.items():
        model.add_argument(f"--{name}", metavar=metavar, help=about)


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as `dg.fit` takes them."""
    options = {name: value for name in _MODEL_OPTIONS if (value := getattr(args, name)) is not None}
    return options | {"absorb": False} if options.get("absorb") == "none" else options


def add_output_arguments(parser: argparse.ArgumentParser, correct: bool = True) -> None:
    if correct:
        parser.add_argument(
            "--correct", metavar="METHOD", help="bonferroni, holm, hochberg, fdr, fdr_by or fdr_bky"
        )
    parser.add_argument("--out", metavar="STORE", help="write the results to this Zarr store (a path or URL)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")


def check_output(args: argparse.Namespace) -> None:
    """Refuse a bad --correct or --out now, and not after the work."""
    from distglm.model.correction import check_method
    from distglm.storage.addresses import is_within, public_address
    from distglm.storage.writing import check_target

    if getattr(args, "correct", None):
        check_method(args.correct)
    if args.out:
        check_target(args.out, args.overwrite)
        if is_within(args.data, args.out) or is_within(args.out, args.data):
            raise DistGLMError(
                f"--out {public_address(args.out)} would overwrite or alter its input. Choose another place."
            )


def read_data(args: argparse.Namespace) -> Any:
    import distglm as dg
    from distglm.storage.netcdf import is_netcdf

    is_table = Path(args.data).is_file() and not is_netcdf(args.data)
    return dg.read_table(args.data, **table_options(args)) if is_table else dg.open(args.data)


def get_fit(args: argparse.Namespace, check: Callable[[Any, Any], object] | None = None) -> "Fit":
    """Fit or load the model. `check(design, basis)` can refuse a request before the outcome is read."""
    from distglm.model.fitting import Model
    from distglm.model.persistence import load_fit

    check_output(args)
    options = model_options(args)
    if args.formula is None:
        if options:
            raise DistGLMError(f"--{next(iter(options))} needs a formula; a saved fit can't be changed.")
        return load_fit(args.data)
    model = Model(args.formula, read_data(args), **options)
    if check is not None:
        check(model.design, model.basis)
    return model.fit()


def deliver(
    args: argparse.Namespace, fit: "Fit | None", results: Sequence["xr.Dataset"]
) -> list["xr.Dataset"]:
    """Apply --correct, write --out with the fit beside the results, and return them for printing."""
    from distglm.model.correction import correct
    from distglm.model.persistence import save_analysis

    method = getattr(args, "correct", None)
    corrected = [correct(result, method) if method else result for result in results]
    if args.out:
        save_analysis(fit, corrected, args.out, overwrite=args.overwrite)
    return corrected
