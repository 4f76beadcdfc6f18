"""The `distglm` command: a thin layer on the library.

Each module in `commands` is one subcommand. Its docstring is its help, `add_arguments(parser)` declares
its options and `run(args)` does the work, importing the library only then so that `--help` is quick.
"""

import argparse
import atexit
import gc
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from distglm import DistGLMError, DistGLMWarning, __version__
from distglm.cli import commands
from distglm.cli.options import may_connect


class Terminated(KeyboardInterrupt):
    """SIGTERM, with which batch systems and Kubernetes ask a process to stop."""


def exit_code(error: DistGLMError | KeyboardInterrupt) -> int:
    """69 and 75 are EX_UNAVAILABLE and EX_TEMPFAIL of sysexits.h."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
    from distglm.jobs.clusters import ClusterError
    from distglm.jobs.failures import is_transient

    return 69 if isinstance(error, ClusterError) else 75 if is_transient(error) else 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distglm", description="The general linear model for data too large for memory."
    )
    parser.add_argument("--version", action="version", version=f"distglm {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name.replace("_", "-"), help=about.partition("\n")[0], description=about
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Exit codes: 0 done, 2 refused, 69 no cluster, 75 worth retrying, 130 and 143 stopped."""
    return _execute(build_parser().parse_args(argv))


def _execute(args: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DistGLMWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except DistGLMError as error:
        print(f"distglm: error: {error}", file=sys.stderr)
        return exit_code(error)
    except KeyboardInterrupt as interruption:
        print("distglm: interrupted", file=sys.stderr)
        return exit_code(interruption)


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the clearing up short
    raise Terminated


def _leave(codes: list[int]) -> None:
    """After a command that ran its course, skip the taking apart of two thousand modules."""
    if codes:
        with suppress(OSError, AttributeError):  # a broken or closed stream is left to the usual exit
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])


def entry() -> None:
    """Run as a process, with no more work at the start and the end than the command needs."""
    codes: list[int] = []
    atexit.register(_leave, codes)  # first, so that it runs after the libraries' own clearing up
    gc.set_threshold(400_000, 50, 100)  # more objects than the imports make
    # By default each of BLAS's threads spins for a tenth of a second on loading, and after every call.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    signal.signal(signal.SIGTERM, _terminate)
    args = build_parser().parse_args()
    if not may_connect(args):
        # Dask and xarray would spend a tenth of a second importing it, only to find no client.
        sys.modules["distributed"] = None  # type: ignore[assignment]
    codes.append(_execute(args))
    sys.exit(*codes)
