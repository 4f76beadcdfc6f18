"""Watch a cluster while work runs: vet its workers, replace lost ones, and end a job that has none."""

import asyncio
import concurrent.futures
import logging
import os
import pkgutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import dask.config
from distributed import Client, WorkerPlugin

from distglm import __version__
from distglm.engine.graph import one_blas_thread
from distglm.jobs.clusters.description import ClusterError, ClusterSettings

if TYPE_CHECKING:
    from distglm.jobs.clusters.batch import BatchQueue

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 60
# Probes come from the standard library, so that they also run where distglm is missing.
_VERSION_PROBE = (pkgutil.resolve_name, "distglm:__version__")


class _SameSettings(WorkerPlugin):
    """Runs in each worker, present or future, before it takes tasks."""

    def __init__(self) -> None:
        self.settings = {**dask.config.get("distglm", {}), "progress": False}

    def setup(self, worker: Any) -> None:
        dask.config.set(distglm=self.settings)
        one_blas_thread()  # in force until the limit is lifted, which it never is


class Supervisor:
    """Entering waits for a worker. From then on a thread watches, and closes the client if all is lost."""

    def __init__(
        self, client: Client, settings: ClusterSettings, probe: Path, queue: "BatchQueue | None"
    ) -> None:
        self._client, self._settings, self._probe, self._queue = client, settings, probe, queue
        self._vetted: set[str] = set()
        self._last_worker = time.monotonic()
        self._failure: str | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="distglm-supervisor", daemon=True)
        self._plugin = f"distglm-{client.id}"

    def __enter__(self) -> Self:
        try:
            self._prepare()
        except OSError as error:
            raise ClusterError(f"The cluster failed while it was being prepared: {error!r}") from error
        self._thread.start()
        return self

    def _prepare(self) -> None:
        try:
            version = self._ask(self._client.run_on_scheduler, *_VERSION_PROBE)
        except ImportError as error:
            version = error
        _require_version("The scheduler", version)
        log.info("Dashboard at %s; waiting for workers", self._client.dashboard_link)
        while not self._check():
            time.sleep(_POLL_SECONDS / 2)
        self._ask(self._client.register_plugin, _SameSettings(), name=self._plugin)

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if self._client.status == "running" and self._client.cluster is None:  # the cluster lives on
            with suppress(OSError, ValueError):
                self._ask(self._client.unregister_worker_plugin, self._plugin)

    def diagnosis(self, error: BaseException) -> str | None:
        """Why the work ended with `error`, if the cluster is the cause."""
        cancelled = isinstance(error, concurrent.futures.CancelledError | asyncio.CancelledError)
        if self._failure is None and (cancelled or self._client.status != "running"):
            return f"The Dask scheduler was lost, or it cancelled the work: {error}"
        return self._failure

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            try:
                self._check()
            except Exception as error:  # whatever it is, the job must not wait on unwatched
                self._failure = str(error) or repr(error)
                self._client.close()
                return

    def _ask(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call a method of the client with a time limit. On the client's loop, its methods are awaitable."""

        async def call() -> Any:
            return await method(*args, **options)

        return self._client.sync(call, callback_timeout=_ANSWER_SECONDS)

    def _check(self) -> bool:
        """Whether there is a worker fit for work."""
        scheduler = self._client.scheduler
        if self._client.status != "running" or scheduler is None:  # which has cancelled all work
            raise ClusterError("The connection to the Dask scheduler was lost.")
        workers: dict[str, Any] = {}
        with suppress(OSError):  # a scheduler that doesn't answer counts as having no workers
            workers = self._ask(scheduler.identity, n_workers=-1)["workers"]
            self._vet(sorted(workers.keys() - self._vetted))
            if self._queue:
                self._queue.maintain({worker["name"] for worker in workers.values()})
        states = {workers[address]["status"] for address in self._vetted & workers.keys()}
        if states - {"paused"}:
            self._last_worker = time.monotonic()
            return True
        if time.monotonic() - self._last_worker > self._settings.patience:
            what = "All workers were lost, and none came back" if self._vetted else "No worker started"
            advice = self._queue.advice() if self._queue else "Check the workers' logs."
            if states:
                what = "All workers paused for lack of memory, and none resumed"
                advice = "Give each more `memory` or fewer `threads`, or lower distglm.block-size."
            raise ClusterError(
                f"{what} within the cluster's timeout of {self._settings.patience:g} s. {advice}"
            )
        return False

    def _vet(self, addresses: list[str]) -> None:
        if not addresses:
            return
        versions = self._ask(self._client.run, *_VERSION_PROBE, workers=addresses, on_error="return")
        writable = self._ask(
            self._client.run, os.access, self._probe, os.W_OK, workers=addresses, on_error="return"
        )
        for address in addresses:
            if isinstance(versions[address], OSError) or isinstance(writable[address], Exception):
                continue  # it left in the meantime
            _require_version(f"The worker {address}", versions[address])
            if not writable[address]:
                self._lacks_scratch(address)
            self._vetted.add(address)
            log.info("The worker %s joined", address)

    def _lacks_scratch(self, address: str) -> None:
        """Another's cluster may well have no shared disk. Most work needs none, and the rest says so."""
        message = (
            f"The worker {address} can't see or write this process's files in the scratch folder "
            f"{self._probe.parent}. Set `scratch` under [cluster], or DASK_DISTGLM__SCRATCH, to a folder "
            "that both have under the same path, as the same user."
        )
        if self._settings.kind != "scheduler":
            raise ClusterError(message)
        if not self._vetted:
            log.warning("%s Until then, work that needs scratch space will be refused.", message)


def _require_version(who: str, version: object) -> None:
    if version != __version__:
        found = f"has distglm {version}" if isinstance(version, str) else f"can't import distglm ({version})"
        raise ClusterError(f"{who} {found}, but this process has {__version__}. Install the same everywhere.")
