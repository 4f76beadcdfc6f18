"""Test several responses jointly: Pillai, Wilks, Hotelling-Lawley and Roy.

Example: distglm manova cohort.zarr "y ~ group + age" --over visit --test group --transform differences
"""

import argparse
from typing import Any

from distglm.cli.analysis import add_model_arguments, add_output_arguments, deliver, get_fit
from distglm.cli.options import cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--over", metavar="DIMENSION", help='of the responses; not needed for "y1 + y2 ~ x"')
    parser.add_argument(
        "--test",
        action="append",
        metavar="HYPOTHESIS",
        help="a term, a coefficient or an expression; may be repeated (default: every term)",
    )
    parser.add_argument("--type", help="1, 2 or 3, for terms (default without --test: 2)")
    parser.add_argument(
        "--transform",
        metavar="M",
        help='differences, mean, or combinations of the responses such as "1,-1,0; 0,1,-1"',
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.tables import describe_table
    from distglm.model.analyses.manova import ROY, hypotheses_of

    tests, transform = args.test or [None], _transform(args.transform)

    def check(design: Any, basis: Any) -> None:
        for h in tests:
            hypotheses_of(h, args.type, design, basis)

    with cluster(args):
        fit = get_fit(args, check)
        results = [fit.manova(h, args.over, transform=transform, type=args.type) for h in tests]
        tables = [describe_table(each, fit.specification.grid.dims) for each in deliver(args, fit, results)]
    print(*tables, ROY, sep="\n\n")


def _transform(text: str | None) -> Any:
    """A name, or a matrix whose columns are the combinations."""
    if text is None or text.isalpha():
        return text
    try:
        return list(zip(*([float(w) for w in each.split(",")] for each in text.split(";")), strict=True))
    except ValueError:
        raise DistGLMError(
            f'--transform needs a weight for each response in every combination, as in "1,-1,0; 0,1,-1"; got {text!r}.'
        ) from None
