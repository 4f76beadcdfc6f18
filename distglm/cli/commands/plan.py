"""Say how a job or a fit would run, and what it would cost, without running it.

Examples: distglm plan job.toml
          distglm plan cohort.zarr "y ~ age + sex" --robust bisquare --workers 20 --memory 4GB
"""

import argparse

from distglm.cli.analysis import add_model_options, model_options, read_data
from distglm.cli.commands.ingest import add_table_arguments
from distglm.errors import DistGLMError

_OWN_OPTIONS = ("shuffles", "statistic", "workers", "threads", "memory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads_jobs=True)
    parser.add_argument("data", help="a job file; or with a formula, a store's path or URL, or a table")
    parser.add_argument("formula", nargs="?", help='such as "y ~ age + sex"')
    add_table_arguments(parser)
    add_model_options(parser)
    parser.add_argument("-n", "--shuffles", type=int, metavar="N", help="add a permutation test")
    parser.add_argument("--statistic", help="stat (the default), cluster_size, cluster_mass or tfce")
    cluster = parser.add_argument_group(
        "the cluster to plan for (default: the job's, or threads)"
    ).add_argument
    cluster("--workers", type=int, metavar="N")
    cluster("--threads", type=int, metavar="N", help="of each worker")
    cluster("--memory", metavar="SIZE", help="of each worker, such as 4GB")


def run(args: argparse.Namespace) -> None:
    own = {name: value for name in _OWN_OPTIONS if (value := getattr(args, name)) is not None}
    if args.formula is not None:
        from distglm.model.planning import plan

        print(plan(args.formula, read_data(args), **own, **model_options(args)))
        return
    if not args.data.lower().endswith(".toml"):
        raise DistGLMError("plan takes a job file (.toml), or data and a formula.")
    if stray := [*model_options(args), *(name for name in ("shuffles", "statistic") if name in own)]:
        raise DistGLMError(f"--{stray[0]} needs a formula; a job's model and tests come from its file.")
    from distglm.jobs import load
    from distglm.jobs.planning import plan_job

    print(plan_job(load(args.data), **own))
