"""Fit task fMRI from BIDS events: one subject, or a table of many for a group model.

Example: distglm first-level runs.tsv --tr 2 --contrast "house - face" --out effects.zarr
"""

import argparse
from typing import Any

from distglm.cli.analysis import add_output_arguments, check_output, deliver
from distglm.cli.commands.ingest import add_names, describe, names
from distglm.cli.options import add_cluster_options, cluster
from distglm.errors import DistGLMError
from distglm.storage.addresses import public_address

_PLAIN = (
    "events",
    "confounds",
    "tr",
    "start",
    "hrf",
    "derivatives",
    "censor",
    "errors",
    "mask",
    "mesh",
    "zeros",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bold",
        nargs="+",
        help="one subject's runs, or a table with an id and bold, events and confounds columns",
    )
    one = parser.add_argument_group("one subject")
    one.add_argument("--events", nargs="+", metavar="FILE", help="each run's events")
    one.add_argument("--confounds", nargs="+", metavar="FILE", help="each run's confounds")
    one.add_argument(
        "--test",
        action="append",
        default=[],
        metavar="HYPOTHESIS",
        help='such as "house - face"; may be repeated',
    )
    one.add_argument("--scans", metavar="STORE", help="keep the scans and their design in this store")
    many = parser.add_argument_group("a table of runs")
    many.add_argument(
        "--contrast",
        action="append",
        default=[],
        metavar="[NAME=]EXPRESSION",
        help="name each if there are several",
    )
    many.add_argument("--id", metavar="COLUMN", help="the subject id (default: participant_id or the like)")
    many.add_argument("--by-run", action="store_true", help="give each run a fit and a row of its own")
    model = parser.add_argument_group("model")
    model.add_argument(
        "--tr", type=float, metavar="SECONDS", help="between scans (default: the JSON sidecar's)"
    )
    model.add_argument(
        "--start", type=float, metavar="SECONDS", help="of the first scan (default: the sidecar's, or 0)"
    )
    model.add_argument(
        "--condition", default="trial_type", metavar="COLUMN", help="or 'none' (default: trial_type)"
    )
    model.add_argument("--hrf", default="spm", help="spm (default) or glover")
    model.add_argument("--derivatives", type=int, default=0, help="1: temporal; 2: temporal and dispersion")
    model.add_argument(
        "--high-pass", type=float, default=128.0, metavar="SECONDS", help="default: 128; 0 for none"
    )
    add_names(model, "--regressors", "the confounds to use, or 'none' (default: all, or fMRIPrep's motion)")
    model.add_argument(
        "--censor", action="append", default=[], metavar="RULE", help="such as 'framewise_displacement > 0.5'"
    )
    model.add_argument("--errors", default="AR(1, by=run)", metavar="MODEL", help="default: %(default)s")
    model.add_argument("--no-scale", action="store_true", help="keep the images' units, not percent")
    model.add_argument("--mask", metavar="FILE", help="fit only where this image is not zero")
    model.add_argument("--mesh", metavar="FILE", help="the GIFTI or FreeSurfer mesh of surface data")
    model.add_argument("--zeros", choices=("data", "missing"), help="what a 0 inside the mask means")
    add_output_arguments(parser)
    add_cluster_options(parser)


def run(args: argparse.Namespace) -> None:
    from distglm.cli.printing import describe_test
    from distglm.fmri.analysis import first_level, is_cohort
    from distglm.fmri.runs import as_list

    regressors, many = names(args.regressors), is_cohort(as_list(args.bold))
    options: dict[str, Any] = {name: getattr(args, name) for name in (*_PLAIN, "id", "by_run", "overwrite")}
    options |= {
        "condition": None if args.condition == "none" else args.condition,
        "high_pass": args.high_pass or None,
        "regressors": [] if regressors == ["none"] else regressors or None,
        "scale": not args.no_scale,
    }
    if (many and (args.test or args.correct or args.scans)) or (args.contrast and not many):
        raise DistGLMError(
            "--test, --correct and --scans are for one subject; --contrast is for a table of runs."
        )
    if args.correct and not args.test:
        raise DistGLMError("--correct needs a --test to correct.")
    check_output(argparse.Namespace(**vars(args), data=args.scans or args.bold[0]))
    contrasts = _contrasts(args.contrast) if many else args.test
    with cluster(args):
        result: Any = first_level(
            args.bold, contrasts=contrasts, out=args.out if many else args.scans, **options
        )
        if many:
            print(describe(result, public_address(args.out)))
        else:
            tests = deliver(args, result, [result.test(h) for h in args.test])
            print(result.summary(), *map(describe_test, tests), sep="\n\n")


def _contrasts(given: list[str]) -> dict[str, str]:
    pairs = [text.split("=", 1) if "=" in text else ("effect", text) for text in given]
    named = {name.strip(): expression.strip() for name, expression in pairs}
    if len(named) < len(given):
        raise DistGLMError("Write each of several contrasts as NAME=EXPRESSION, with a name of its own.")
    return named
