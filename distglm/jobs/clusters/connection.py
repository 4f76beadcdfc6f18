"""Start or reach a cluster, make it the active one, and take it down again."""

import asyncio
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask.config

from distglm.engine.scratch import Scratch, prepared
from distglm.errors import DistGLMError
from distglm.jobs.clusters.description import BATCH_KINDS, ClusterError, ClusterSettings

if TYPE_CHECKING:
    from distributed import Client

LOOPBACK = "127.0.0.1:0"
_CONNECT_SECONDS = 30  # for a scheduler that should be running already


@contextmanager
def connect(settings: ClusterSettings) -> Iterator["Client | None"]:
    """Run the body on the cluster that `settings` describe. Whatever this starts, it also stops.

    Yields
    ------
    distributed.Client or None
        The active client, once it has a worker. None for kind 'threads'.

    Raises
    ------
    ClusterError
        If the cluster can't be started or reached, has no workers for `settings.timeout`, or has workers
        with another version of distglm or without the scratch folder. Also from within the body.
    """
    settings = settings.relative_to(Path.cwd())
    settings.require_packages()
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_configuration(settings)))
        yield None if settings.kind == "threads" else stack.enter_context(_supervised(settings))


def _configuration(settings: ClusterSettings) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if scratch := settings.scratch or dask.config.get("distglm.scratch", None):
        config["distglm.scratch"] = str(Path(scratch).expanduser().absolute())
    elif settings.kind not in ("threads", "local"):
        config["distglm.scratch"] = str(Path.cwd())  # each node has a temporary folder of its own
    if settings.kind == "threads" and (settings.workers or "threads" in settings.model_fields_set):
        config["num_workers"] = (settings.workers or 1) * settings.threads
    return config


@contextmanager
def _supervised(settings: ClusterSettings) -> Iterator["Client"]:
    from distributed import Client, KilledWorker
    from distributed.utils import LoopRunner

    from distglm.jobs.clusters.supervision import Supervisor

    with ExitStack() as stack:
        stack.enter_context(_unwinding_on_signals())
        private = Scratch()
        stack.callback(private.remove)
        prepared(private.path)
        # The loop outlives the client, so that closing the client wakes a waiting thread.
        runner = LoopRunner()
        runner.start()
        stack.callback(runner.stop)
        queue = None
        if settings.kind == "local":
            where = {"address": stack.enter_context(_local_cluster(settings))}
        elif settings.kind in BATCH_KINDS:
            from distglm.jobs.clusters.batch import BatchQueue

            queue = BatchQueue(settings, private.path)
            where = {"address": stack.enter_context(queue.running())}
        elif settings.image:
            from distglm.jobs.clusters.kubernetes import kube_cluster

            where = {"address": stack.enter_context(kube_cluster(settings))}
        else:
            where = _existing_scheduler(settings)
        # Should the client close, work must fail, not move to this machine's threads.
        stack.enter_context(dask.config.set(scheduler="dask.distributed"))
        try:
            client = stack.enter_context(Client(**where, loop=runner.loop))
        except (OSError, ValueError, TypeError) as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise ClusterError(f"Can't reach the Dask cluster: {error}{cause}") from error
        supervisor = stack.enter_context(Supervisor(client, settings, private.path, queue))
        try:
            yield client
        except KilledWorker as error:
            raise ClusterError(
                f"{error.allowed_failures + 1} workers in a row died in the task {error.task}, most likely for "
                "lack of memory. Give each more `memory` or fewer `threads`, or lower distglm.block-size."
            ) from error
        except (Exception, asyncio.CancelledError) as error:
            if failure := supervisor.diagnosis(error):
                raise ClusterError(failure) from error
            raise


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Batch systems and Kubernetes stop a process with SIGTERM, which by default skips all cleaning up."""
    main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


def _local_cluster(settings: ClusterSettings) -> Any:
    from distributed import LocalCluster

    try:
        return LocalCluster(
            n_workers=settings.n_workers,
            threads_per_worker=settings.threads,
            memory_limit=settings.memory_bytes or "auto",
            host="127.0.0.1",  # which the workers' own HTTP servers follow
            dashboard_address=settings.dashboard or LOOPBACK,
            death_timeout=settings.patience,
        )
    except (OSError, RuntimeError) as error:
        raise ClusterError(f"Can't start a local cluster: {error}") from error


def _existing_scheduler(settings: ClusterSettings) -> dict[str, Any]:
    """The arguments of a client."""
    from distributed import Security

    # Without files of its own, TLS follows Dask's configuration.
    files = {
        "tls_ca_file": settings.tls_ca,
        "tls_client_cert": settings.tls_cert,
        "tls_client_key": settings.tls_key,
    }
    try:
        security = Security(require_encryption=True, **files) if settings.tls_ca else Security()
        context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise DistGLMError(f"Can't load the files named by tls_ca, tls_cert and tls_key: {error}") from error
    timeout = min(settings.patience, _CONNECT_SECONDS)
    if settings.scheduler_file:
        address = _address_in(Path(settings.scheduler_file), settings.patience)
    elif settings.address:
        address = settings.address
    elif address := dask.config.get("scheduler-address", None):
        timeout = settings.patience  # a DaskJob starts its runner and its scheduler together
    else:
        needed = "'image'" if settings.kind == "kubernetes" else "'address' or 'scheduler_file'"
        raise DistGLMError(
            f"A cluster of kind {settings.kind!r} needs {needed}, unless DASK_SCHEDULER_ADDRESS is set, as it is "
            "in a DaskJob."
        )
    if security.require_encryption and "://" not in address:
        address = f"tls://{address}"
    if security.require_encryption and not address.startswith(("tls://", "wss://")):
        raise DistGLMError(
            f"TLS is asked for, but the scheduler's address {address!r} doesn't begin with tls://."
        )
    if address.startswith("tls://") and context is None:
        raise DistGLMError(f"The scheduler at {address} uses TLS. Give tls_ca, tls_cert and tls_key.")
    return {"address": address, "security": security, "timeout": timeout}


def _address_in(scheduler_file: Path, patience: float) -> str:
    """Wait for a scheduler to write its file. Dask's own wait has no limit."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return json.loads(scheduler_file.read_text())["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"No scheduler's address in {scheduler_file} after {patience:g} s: {error}"
                ) from error
        time.sleep(0.2)
