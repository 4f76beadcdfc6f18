"""A cluster of pods, made by the Dask operator."""

import asyncio
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dask_kubernetes.operator import KubeCluster, make_cluster_spec

from distglm.errors import DistGLMError
from distglm.jobs.clusters.connection import LOOPBACK
from distglm.jobs.clusters.description import ClusterError, ClusterSettings
from distglm.settings import scratch_folder

log = logging.getLogger(__name__)

# The operator must reach the scheduler's HTTP port, so by default that serves nothing but a health check.
_HEALTH_ONLY = {"name": "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES", "value": '["distributed.http.health"]'}
_DELETE_SECONDS = 60
_IDLE_SECONDS = 1800


def cluster_spec(settings: ClusterSettings, name: str) -> dict[str, Any]:
    """The DaskCluster resource."""
    size = {"cpu": str(settings.threads), "memory": str(settings.memory_bytes)}
    # The operator deletes an idle cluster, as is left by a driver that was killed.
    idle = int(max(_IDLE_SECONDS, 2 * settings.patience))
    resource = make_cluster_spec(name, image=settings.image, n_workers=settings.workers, idle_timeout=idle)
    pods = resource["spec"]["worker"]["spec"], resource["spec"]["scheduler"]["spec"]
    worker, scheduler = (pod["containers"][0] for pod in pods)

    worker["args"] = ["dask", "worker", "--name", "$(DASK_WORKER_NAME)", "--nthreads", size["cpu"]]
    worker["args"] += ["--memory-limit", size["memory"], "--no-dashboard", "--dashboard-address", LOOPBACK]
    worker["resources"] = {"requests": size, "limits": {"memory": size["memory"]}}
    # Kubernetes would expand $(NAME) in a value, and reads $$ as $.
    worker["env"] = [{"name": key, "value": value.replace("$", "$$")} for key, value in settings.env.items()]
    worker["envFrom"] = [{"secretRef": {"name": secret}} for secret in settings.secrets]
    del worker["ports"]

    # Without a limit of its own, the scheduler is given one of five minutes by the operator.
    scheduler["args"] = ["dask", "scheduler", "--idle-timeout", f"{2 * idle}s"]
    scheduler["resources"] = {"requests": {"cpu": "1", "memory": "2Gi"}}
    del scheduler["livenessProbe"]  # which a scheduler busy with a large graph would fail
    # The scheduler unpickles the graph, which can open stores.
    scheduler["env"], scheduler["envFrom"] = list(worker["env"]), worker["envFrom"]
    if not settings.dashboard:
        scheduler["args"].append("--no-dashboard")
        scheduler["env"].append(_HEALTH_ONLY)

    volumes = {f"volume-{k}": item for k, item in enumerate(settings.volumes.items())}
    for pod in pods:
        pod["volumes"] = [
            {"name": k, "persistentVolumeClaim": {"claimName": v[0]}} for k, v in volumes.items()
        ]
        pod["containers"][0]["volumeMounts"] = [{"name": k, "mountPath": v[1]} for k, v in volumes.items()]
        if settings.service_account:
            pod["serviceAccountName"] = settings.service_account
    return resource


@contextmanager
def kube_cluster(settings: ClusterSettings) -> Iterator[KubeCluster]:
    """Create the cluster, and afterwards delete it, also if it never came up."""
    scratch = Path(scratch_folder())
    if not any(scratch.is_relative_to(mount) for mount in settings.volumes.values()):
        raise DistGLMError(
            f"The pods would not see the scratch folder {scratch}. Put `scratch` on one of the `volumes`, which "
            "this process must have under the same path."
        )
    made: list[KubeCluster] = []

    class Bounded(KubeCluster):
        async def _start(self) -> None:  # which by itself waits forever for the scheduler's pod
            made.append(self)
            await asyncio.wait_for(super()._start(), settings.patience)

    name = f"distglm-{uuid.uuid4().hex[:10]}"
    try:
        try:
            cluster = Bounded(
                custom_cluster_spec=cluster_spec(settings, name),
                namespace=settings.namespace,
                shutdown_on_close=True,
                quiet=True,
            )
        except Exception as error:  # of the operator's client, the Kubernetes client or HTTP
            late = f"its scheduler did not start within the timeout of {settings.patience:g} s"
            raise ClusterError(f"Can't create the DaskCluster {name}: {str(error) or late}") from error
        yield cluster
    finally:
        for started in made:
            try:
                started.sync(started._close, timeout=_DELETE_SECONDS, callback_timeout=2 * _DELETE_SECONDS)
            except Exception as error:  # the operator deletes it once it is idle
                log.warning("Can't delete the DaskCluster %s: %r", name, error)
            started.shutdown_on_close = False  # or it is tried again at exit
