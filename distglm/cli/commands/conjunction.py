"""Find where every one of several tests shows an effect.

Example: distglm conjunction faces.zarr houses.zarr --correct fdr --out both.zarr
"""

import argparse

from distglm.cli.analysis import add_output_arguments, check_output, deliver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", help="results stores; all of their tests are combined")
    parser.add_argument(
        "--null",
        default="conjunction",
        help="conjunction (default): all effects are present; global: at least one is, of independent tests",
    )
    parser.add_argument("--any-sign", action="store_true", help="let two-sided effects differ in direction")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.printing import describe_test
    from distglm.formats.exporting import tests_in
    from distglm.model.fields.conjunction import conjunction

    for path in args.results:
        check_output(argparse.Namespace(**vars(args), data=path))
    tests = [test for path in args.results for test in tests_in(path)]
    if args.correct:
        tests = [test.drop_vars("p_adj", errors="ignore") for test in tests]
    result = conjunction(tests, null=args.null, same_sign=not args.any_sign)
    print(describe_test(deliver(args, None, [result])[0]))
