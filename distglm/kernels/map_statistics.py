"""Statistics of whole maps, whose maxima over shuffles give family-wise p-values."""

from dataclasses import dataclass

import numpy as np

from distglm.kernels.clusters import cluster_maxima, label_clusters
from distglm.kernels.neighbours import Neighbours
from distglm.kernels.tfce import tfce, tfce_maximum


@dataclass(frozen=True)
class Clusters:
    """The size of clusters beyond `threshold`, or their mass if `mass` says how to add it up."""

    neighbours: Neighbours
    two_sided: bool
    threshold: float
    mass: str | None
    dtype = np.dtype(np.float64)
    rounding = 0.0

    def maximum(self, values: np.ndarray) -> float:
        found = cluster_maxima(values, self.neighbours, self.threshold, self.two_sided, self.mass or "excess")
        return found[self.mass is not None]

    def describe(self, values: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each node's statistic, and further maps by name."""
        labels, *totals = label_clusters(
            values, self.neighbours, self.threshold, self.two_sided, self.mass or "excess"
        )
        return np.append(0.0, totals[self.mass is not None])[labels], {"cluster": labels}


@dataclass(frozen=True)
class Enhancement:
    """TFCE. The shuffled maps are kept in float32, which sorts faster."""

    neighbours: Neighbours
    two_sided: bool
    e: float
    h: float
    dtype = np.dtype(np.float32)

    @property
    def rounding(self) -> float:
        """A bound on the relative error of `maximum`."""
        return (self.h + 1) * float(np.finfo(self.dtype).eps)

    def maximum(self, values: np.ndarray) -> float:
        return tfce_maximum(values, self.neighbours, self.e, self.h, self.two_sided)

    def describe(self, values: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return tfce(values, self.neighbours, self.e, self.h, self.two_sided), {}


MapStatistic = Clusters | Enhancement
