"""Options that several commands share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from distglm.errors import DistGLMError


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("where to run (default: threads)").add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="start a local cluster of N processes")
    where.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask scheduler")


@contextmanager
def cluster(args: argparse.Namespace) -> Iterator[None]:
    if args.workers is None and args.scheduler is None:
        yield
        return
    if args.workers is not None and args.workers < 1:
        raise DistGLMError(f"--workers must be at least 1; got {args.workers}.")
    from distributed import Client

    local = {
        "n_workers": args.workers,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    try:
        client = Client(args.scheduler) if args.scheduler else Client(**local)
    except (OSError, ValueError) as error:
        raise DistGLMError(f"Can't reach the Dask cluster: {error}") from error
    with client:
        yield
