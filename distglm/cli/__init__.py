"""The `distglm` command: a thin layer on the library.

Each module in `commands` is one subcommand. Its docstring is its help, `add_arguments(parser)` declares
its options and `run(args)` does the work, importing the library only then so that `--help` is quick.
"""

import argparse
import gc
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from distglm import DistGLMError, DistGLMWarning, __version__
from distglm.cli import commands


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
    """Run a command. Exit codes: 0 done, 2 refused, 130 interrupted."""
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DistGLMWarning)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except DistGLMError as error:
        print(f"distglm: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("distglm: interrupted", file=sys.stderr)
        return 130


def entry() -> None:
    """Run as a process. Collecting garbage among the libraries' many objects would slow start-up and exit."""
    gc.set_threshold(200_000, 50, 100)
    code = main()
    gc.freeze()
    sys.exit(code)
