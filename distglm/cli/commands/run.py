"""Run a job file: its data, model, tests, outputs and cluster.

It does only what has changed since the last run, and resumes an interrupted one. Exit codes: 0 done, 2 refused,
69 no cluster, 75 failed but worth retrying, 130 interrupted, 143 terminated.
"""

import argparse
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from distglm.errors import DistGLMError

_FORESEEN = {
    "unchanged": "do nothing",
    "fitted": "compute everything",
    "updated": "update the fit",
    "reused": "reuse the fit",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(reads_jobs=True)
    parser.add_argument("job", help="a TOML file")
    parser.add_argument("--force", action="store_true", help="compute everything again")
    parser.add_argument(
        "--check", action="store_true", help="check the job and say what a run would do, without running it"
    )


def run(args: argparse.Namespace) -> int:
    from distglm import cli

    with _logged() as log:
        try:
            from distglm.jobs import running

            outcome = running.run(args.job, force=args.force, check=args.check)
        except DistGLMError as error:
            log.error("%s", error)
            return cli.exit_code(error)
        except KeyboardInterrupt as interruption:
            log.error("Interrupted. Finished work is kept, and the same command resumes from it.")
            return cli.exit_code(interruption)
    if args.check:
        print(f"The job is valid. A run would {_FORESEEN[outcome.action]}, since {outcome.reason}.")
    else:
        print(f"{outcome.action}: {outcome.path}")
    return 0


@contextmanager
def _logged() -> Iterator[logging.Logger]:
    """Timestamped lines on stderr, for runs that nobody watches."""
    log, handler = logging.getLogger("distglm"), logging.StreamHandler(sys.stderr)
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler.setFormatter(formatter)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield log
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
