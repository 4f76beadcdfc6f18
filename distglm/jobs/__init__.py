"""Analyses described in a TOML file, and run unattended."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distglm.jobs.description import Job, load
    from distglm.jobs.running import Outcome, run

__all__ = ["Job", "Outcome", "load", "run"]

_HOMES = {"Job": "description", "load": "description", "Outcome": "running", "run": "running"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
