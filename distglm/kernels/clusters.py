"""Connected sets of nodes beyond a threshold."""

import numpy as np

from distglm.errors import unknown
from distglm.kernels.jit import jit
from distglm.kernels.neighbours import Neighbours
from distglm.kernels.peaks import by_size

MASSES = ("excess", "sum")


def label_clusters(
    values: np.ndarray, neighbours: Neighbours, threshold: float, two_sided: bool, mass: str = "excess"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the clusters of one map.

    Parameters
    ----------
    values : (n_nodes,) float32 or float64
        A node belongs to a cluster if its value exceeds `threshold`. NaN never does.
    two_sided
        Whether values below `-threshold` form clusters too, apart from the positive ones.
    mass
        Add up each node's extent times its height's `"excess"` over the threshold, or the `"sum"` of
        extent times height. Heights of negative clusters count as positive.

    Returns
    -------
    labels : (n_nodes,) int32
        0 outside clusters, which are numbered from 1 by falling size, then mass.
    sizes, masses : (n_clusters,) float64
        Of cluster k at position k - 1.
    """
    labels, sizes, masses = _find(values, neighbours, threshold, two_sided, mass)
    numbers = by_size(sizes, masses)
    order = np.argsort(numbers)
    return np.insert(numbers, 0, 0)[labels], sizes[order], masses[order]


def cluster_maxima(
    values: np.ndarray, neighbours: Neighbours, threshold: float, two_sided: bool, mass: str = "excess"
) -> tuple[float, float]:
    """The largest size and the largest mass that `label_clusters` finds, or zeros."""
    _, sizes, masses = _find(values, neighbours, threshold, two_sided, mass)
    return float(sizes.max(initial=0)), float(masses.max(initial=0))


def _find(
    values: np.ndarray, graph: Neighbours, threshold: float, two_sided: bool, mass: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if mass not in MASSES:
        raise unknown("mass", mass, MASSES)
    if two_sided and threshold < 0:
        raise ValueError("A two-sided threshold can't be negative.")
    base = float(threshold) if mass == "excess" else 0.0
    return _flood(
        graph.checked(values),
        graph.indptr,
        graph.indices,
        graph.extent,
        float(threshold),
        base,
        bool(two_sided),
    )


@jit
def _flood(
    values: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    extent: np.ndarray,
    threshold: float,
    base: float,
    two_sided: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels, waiting = np.zeros(values.size, np.int32), np.empty(values.size, np.int32)
    sizes, masses, count = np.empty(values.size), np.empty(values.size), 0
    for seed in range(values.size):
        if not (abs(values[seed]) if two_sided else values[seed]) > threshold or labels[seed]:
            continue
        sign = -1.0 if two_sided and values[seed] < 0 else 1.0
        count += 1
        labels[seed], waiting[0], n_waiting, size, mass = count, seed, 1, 0.0, 0.0
        while n_waiting:
            n_waiting -= 1
            node = waiting[n_waiting]
            size += extent[node]
            mass += extent[node] * (sign * values[node] - base)
            for edge in range(indptr[node], indptr[node + 1]):
                other = indices[edge]
                if (sign * values[other] > threshold) & (labels[other] == 0):
                    labels[other], waiting[n_waiting] = count, other
                    n_waiting += 1
        sizes[count - 1], masses[count - 1] = size, mass
    return labels, sizes[:count], masses[:count]
