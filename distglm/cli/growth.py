"""What `update` and `merge` share: testing the new fit, and saving it."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from distglm.cli.analysis import add_output_arguments, check_output, deliver
from distglm.errors import DistGLMError

if TYPE_CHECKING:
    from distglm.model.fitted import Fit


def add_result_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--test", action="append", default=[], metavar="HYPOTHESIS", help="as for fit; may be repeated"
    )
    parser.add_argument("--alternative", default="two-sided", help="two-sided (default), greater or less")
    add_output_arguments(parser)


def check_request(args: argparse.Namespace, protected: Sequence[str]) -> None:
    """`protected` are the inputs that --out must leave alone."""
    if args.correct and not args.test:
        raise DistGLMError("--correct needs a --test to correct.")
    for address in protected:
        check_output(argparse.Namespace(**{**vars(args), "data": address}))


def finish(args: argparse.Namespace, fit: "Fit") -> None:
    from distglm.cli.printing import describe_test

    summary = fit.summary()  # now, since --out may replace the store that the summaries are in
    tests = deliver(args, fit, [fit.test(h, args.alternative) for h in args.test])
    print(summary, *map(describe_test, tests), sep="\n\n")
