"""Fit a model to every outcome, test hypotheses and correct them.

Example: distglm fit cohort.zarr "y ~ age + sex" --test age --correct fdr --out results.zarr
"""

import argparse
from pathlib import Path

from distglm.cli.options import add_cluster_options, cluster
from distglm.errors import DistGLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a Zarr store's path or URL, or a table (CSV, TSV, Parquet, xlsx)")
    parser.add_argument("formula", help='such as "y ~ age + sex"')
    model = parser.add_argument_group("model")
    model.add_argument("--dim", help="the observation dimension, where the predictors don't reveal it")
    model.add_argument("--mask", metavar="VARIABLE", help="fit only the outcomes where this is true")
    model.add_argument("--weights", metavar="VARIABLE", help="inverse variances of the observations")
    model.add_argument("--robust", metavar="PSI", help="bisquare or huber")
    model.add_argument("--errors", metavar="MODEL", help="'independent' accepts repeated subject ids")
    tests = parser.add_argument_group("tests")
    tests.add_argument(
        "--test",
        action="append",
        default=[],
        metavar="HYPOTHESIS",
        help='a term, a coefficient or an expression such as "a - b"; may be repeated',
    )
    tests.add_argument("--alternative", default="two-sided", help="two-sided (default), greater or less")
    tests.add_argument(
        "--correct", metavar="METHOD", help="bonferroni, holm, hochberg, fdr, fdr_by or fdr_bky"
    )
    parser.add_argument("--out", metavar="STORE", help="write the tests and the fit to this Zarr store")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")
    add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    import distglm as dg
    from distglm.cli.printing import describe_test
    from distglm.model.correction import check_method
    from distglm.model.fitting import Model
    from distglm.model.hypothesis import resolve
    from distglm.model.inference import check_options
    from distglm.model.persistence import save_analysis
    from distglm.storage.writing import check_target

    if args.correct:
        check_method(args.correct)
        if not args.test:
            raise DistGLMError("--correct needs a --test to correct.")
    if args.out:
        target, source = check_target(args.out, args.overwrite), Path(args.data).expanduser().resolve()
        if source.is_relative_to(target) or target.is_relative_to(source):
            raise DistGLMError(f"--out {args.out} would overwrite or alter the data. Choose another place.")
    with cluster(args):
        data = dg.read_table(args.data) if Path(args.data).is_file() else args.data
        model = Model(
            args.formula,
            data,
            dim=args.dim,
            mask=args.mask,
            weights=args.weights,
            robust=args.robust,
            errors=args.errors,
        )
        for h in args.test:
            check_options(resolve(h, model.design, model.basis), args.alternative)
        fit = model.fit()
        tests = [fit.test(h, args.alternative) for h in args.test]
        tests = [dg.correct(test, args.correct) for test in tests] if args.correct else tests
        if args.out:
            save_analysis(fit, tests, args.out, overwrite=args.overwrite)
        print(
            fit.summary(),
            *map(describe_test, tests),
            *([f"Saved to {args.out}"] if args.out else []),
            sep="\n\n",
        )
