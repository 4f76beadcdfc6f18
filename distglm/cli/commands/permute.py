"""Test hypotheses by shuffling, with family-wise p-values for outcomes, clusters or TFCE.

Example: distglm permute cohort.zarr "y ~ age + sex" --test age --statistic tfce --out results.zarr
"""

import argparse
import inspect
from pathlib import Path
from typing import Any

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError
from distglm.storage.addresses import is_within


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--test", action="append", required=True, metavar="HYPOTHESIS", help="as for fit; may be repeated"
    )
    parser.add_argument("--alternative", help="two-sided (default), greater or less")
    parser.add_argument("--statistic", help="stat (t or F; the default), cluster_size, cluster_mass or tfce")
    parser.add_argument("--step-down", action="store_true", help="Westfall and Young's step-down p-values")
    parser.add_argument(
        "--pareto", action="store_true", help="fit the tail of the null for the smallest p-values"
    )

    how = parser.add_argument_group("shuffles").add_argument
    how(
        "-n",
        "--n",
        "--shuffles",
        type=int,
        metavar="N",
        help="how many, the observed included (default: 5000)",
    )
    how("--seed", type=int, help="default: 0")
    how("--method", help="freedman-lane (default), smith or wild")
    how("--shuffle", metavar="HOW", help="permute, flip or both (default: as the hypothesis needs)")
    how("--blocks", nargs="+", metavar="VARIABLE", help="groups of dependent rows, from the outermost in")
    how(
        "--exchange", nargs="+", metavar="HOW", help="within (default), whole or both; for all blocks or each"
    )
    how(
        "--variance-groups",
        metavar="VARIABLE",
        help="shuffle Welch's statistic, with a variance for each level",
    )
    how("--checkpoint", metavar="FILE", help="save progress here; run again to resume, or to add shuffles")

    space = parser.add_argument_group("clusters and TFCE").add_argument
    space(
        "--cluster-threshold",
        type=float,
        metavar="P",
        help="the p-value that forms clusters (default: 0.001)",
    )
    space("--mass", help="excess (over the threshold; the default) or sum")
    space("--tfce-e", type=float, metavar="E", help="the power of extent (default: 0.5; 1 on meshes)")
    space("--tfce-h", type=float, metavar="H", help="the power of height (default: 2)")
    space("--connectivity", type=int, metavar="N", help="6 (default), 18 or 26")
    space(
        "--adjacency",
        action="append",
        metavar="[DIM=]FILE",
        help="a square matrix of neighbours (NumPy .npy or SciPy sparse .npz), or DIM=none; may be repeated",
    )
    space(
        "--wrap",
        nargs="*",
        metavar="DIM",
        help="the dimensions whose ends touch (default: a global longitude)",
    )
    space("--extent", help="area (the default on meshes) or count")
    add_output_arguments(parser, correct=False)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.printing import describe_test
    from distglm.model.hypothesis import resolve
    from distglm.model.inference import check_options
    from distglm.model.resampling.permutation import permute
    from distglm.model.resampling.request import Request

    options = {
        name: parameter.default if getattr(args, name, None) is None else getattr(args, name)
        for name, parameter in inspect.signature(permute).parameters.items()
        if name not in ("fit", "h")
    }
    options["adjacency"] = _adjacency(args.adjacency) if args.adjacency else None
    Request.of({**options, "h": None})  # refuses bad options before the fit
    if args.checkpoint and len(args.test) > 1:
        raise DistGLMError("A checkpoint holds one test. Run each --test with its own.")
    if args.checkpoint and args.out and is_within(args.checkpoint, args.out):
        raise DistGLMError("Keep the checkpoint outside --out, which is written whole at the end.")

    def check(design: Any, basis: Any) -> None:
        for h in args.test:
            check_options(resolve(h, design, basis), options["alternative"])

    with cluster(args):
        fit = get_fit(args, check)
        results = deliver(args, fit, [fit.permute(h, **options) for h in args.test])
        print(*(f"{describe_test(each)}\n{each.attrs['methods']}" for each in results), sep="\n\n")


def _adjacency(entries: list[str]) -> Any:
    from distglm.arguments import read_matrix

    if len(entries) == 1 and Path(entries[0]).is_file():
        return read_matrix(entries[0])
    parts = [entry.partition("=") for entry in entries]
    if bad := [name for name, equals, _ in parts if not equals]:
        raise DistGLMError(
            f"--adjacency takes one existing file, or DIM=FILE for each dimension; got {bad[0]!r}."
        )
    return {dim: False if path == "none" else read_matrix(path) for dim, _, path in parts}
