"""Settings, read from Dask's configuration under `distglm` (or from DASK_DISTGLM__... variables)."""

import sys
import tempfile
from typing import Any
from weakref import WeakKeyDictionary

import dask.base
import dask.config
from dask.utils import parse_bytes

IDLE_WORKER_BYTES = 280 * 2**20  # Python, the libraries and the compiled kernels
USABLE_SHARE = 0.8  # of a worker's memory limit, beyond which Dask pauses it
_LARGEST_BLOCK, _SMALLEST_BLOCK = 128 * 2**20, 8 * 2**20
_BLOCKS_PER_TASK = 4

_block_by_client: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def active_client() -> Any:
    """The `distributed` client that Dask would use now, or None."""
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


def block_bytes() -> int:
    """The most data that one task should hold at a time. Unless it is set, small workers lower it."""
    if (chosen := dask.config.get("distglm.block-size", None)) is not None:
        return parse_bytes(chosen)
    if (client := active_client()) is None:
        return _LARGEST_BLOCK
    if client not in _block_by_client:
        if not (workers := client.scheduler_info(n_workers=-1)["workers"].values()):
            return _LARGEST_BLOCK
        _block_by_client[client] = min(block_for(each["memory_limit"], each["nthreads"]) for each in workers)
    return _block_by_client[client]


def block_for(memory_limit: int | None, threads: int) -> int:
    """The default block for a worker. It goes by halves, so that similar workers give the same bits."""
    block = _LARGEST_BLOCK
    while memory_limit and block > _SMALLEST_BLOCK:
        if IDLE_WORKER_BYTES + threads * _BLOCKS_PER_TASK * block <= USABLE_SHARE * memory_limit:
            break
        block //= 2
    return block


def summary_bytes() -> int:
    """The most per-outcome summaries that a fit keeps in memory; beyond this they live in scratch."""
    return parse_bytes(dask.config.get("distglm.summary-memory", "1 GiB"))


def scratch_folder() -> str:
    """Where temporary stores go. Every worker must see it."""
    default = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    return str(dask.config.get("distglm.scratch", default))


def show_progress() -> bool:
    return bool(dask.config.get("distglm.progress", sys.stderr.isatty() or "ipykernel" in sys.modules))
