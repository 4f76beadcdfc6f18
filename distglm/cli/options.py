"""Options that several commands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from distglm.errors import DistGLMError


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("where to run (default: threads)").add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="start a local cluster of N processes")
    where.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask scheduler")


def may_connect(args: argparse.Namespace) -> bool:
    """Whether a command's options name a cluster, or it reads job files, which can."""
    return any(getattr(args, option, None) is not None for option in ("workers", "scheduler", "reads_jobs"))


@contextmanager
def cluster(args: argparse.Namespace) -> Iterator[None]:
    if args.workers is None and args.scheduler is None:
        yield
        return
    if args.workers is not None and args.workers < 1:
        raise DistGLMError(f"--workers must be at least 1; got {args.workers}.")
    from distglm.jobs.clusters import ClusterSettings, connect

    if args.workers:
        settings = ClusterSettings(kind="local", workers=args.workers)
    else:
        settings = ClusterSettings(kind="scheduler", address=args.scheduler.strip() or None)
    with connect(settings):
        yield
