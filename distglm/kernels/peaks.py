"""The pieces and the local maxima of a finished map. Nothing is compiled, so that an export needs no Numba."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distglm.kernels.neighbours import Neighbours


def pieces_of(kinds: np.ndarray, neighbours: Neighbours) -> np.ndarray:
    """Number the connected sets of nodes of one kind from 0, in the order of their first nodes."""
    starts, ends = _edges(neighbours)
    alike = kinds[starts] == kinds[ends]
    return _connected(starts[alike], ends[alike], neighbours.size)


def by_size(sizes: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Each cluster's number from 1, by falling size and then mass."""
    return np.argsort(np.lexsort((-masses, -sizes))).astype(np.int32) + 1


def find_peaks(heights: np.ndarray, labels: np.ndarray, neighbours: Neighbours) -> np.ndarray:
    """The nodes of clusters that have no higher neighbour in their own cluster; of a plateau, the first."""
    heights = neighbours.checked(heights)
    starts, ends = _edges(neighbours, labels > 0)
    within = labels[starts] == labels[ends]
    here, there = heights[starts], heights[ends]
    level = within & (here == there)
    plateau = _connected(starts[level], ends[level], neighbours.size)
    first = np.unique(plateau, return_index=True)[1]
    is_peak = labels[first] > 0
    is_peak[plateau[starts[within & (here < there)]]] = False
    return np.sort(first[is_peak])


def _edges(neighbours: Neighbours, leaving: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of every edge from the nodes `leaving`."""
    counts = np.diff(neighbours.indptr)
    ends = neighbours.indices if np.all(leaving) else neighbours.indices[np.repeat(leaving, counts)]
    return np.repeat(np.arange(neighbours.size, dtype=np.int32), counts * leaving), ends


def _connected(starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    graph = sparse.csr_array((np.ones(starts.size, bool), (starts, ends)), shape=(size, size))
    return connected_components(graph, directed=False)[1]
