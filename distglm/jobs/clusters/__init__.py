"""Where work runs: `with connect(ClusterSettings(kind="local", workers=4)): ...`."""

from distglm.jobs.clusters.connection import connect
from distglm.jobs.clusters.description import ClusterError, ClusterSettings

__all__ = ["ClusterError", "ClusterSettings", "connect"]
