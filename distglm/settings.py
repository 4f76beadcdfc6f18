"""Settings, read from Dask's configuration under `distglm` (or from DASK_DISTGLM__... variables)."""

import sys
import tempfile

import dask.config
from dask.utils import parse_bytes


def block_bytes() -> int:
    """The most data that one task should hold at a time."""
    return parse_bytes(dask.config.get("distglm.block-size", "128 MiB"))


def summary_bytes() -> int:
    """The most per-outcome summaries that a fit keeps in memory; beyond this they live in scratch."""
    return parse_bytes(dask.config.get("distglm.summary-memory", "1 GiB"))


def scratch_folder() -> str:
    """Where temporary stores go. Every worker must see it."""
    default = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    return str(dask.config.get("distglm.scratch", default))


def show_progress() -> bool:
    return bool(dask.config.get("distglm.progress", sys.stderr.isatty() or "ipykernel" in sys.modules))
