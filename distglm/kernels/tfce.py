"""Threshold-free cluster enhancement (Smith and Nichols 2009), integrated exactly.

A node of height v scores the integral from 0 to v of extent(u)^e u^h du, where extent(u) is that of its
cluster at the threshold u. The extent changes only at the nodes' own heights, so one sweep from the highest
node down, joining clusters as they meet, gives the integral piece by piece.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distglm.kernels.jit import jit, leaf
from distglm.kernels.neighbours import Neighbours

# A cluster's state: its extent, that to the power e, the level it has reached, and its best score so far.
_EXTENT, _WEIGHT, _LEVEL, _SCORE = range(4)
_AHEAD = 8


def tfce(values: np.ndarray, neighbours: Neighbours, e: float, h: float, two_sided: bool) -> np.ndarray:
    """Enhance one map.

    Parameters
    ----------
    values : (n_nodes,) float32 or float64
        NaN joins nothing and scores 0.
    e, h
        The powers of extent and height.
    two_sided
        Whether negative values are enhanced too, apart from positive ones. Otherwise they score 0.

    Returns
    -------
    (n_nodes,) float64, with the signs of `values`.
    """
    scores = np.zeros(neighbours.size)
    _enhance(values, neighbours, e, h, two_sided, scores)
    return scores


def tfce_maximum(values: np.ndarray, neighbours: Neighbours, e: float, h: float, two_sided: bool) -> float:
    """The largest absolute value of `tfce`, up to rounding: it adds the same terms in the opposite order."""
    return _enhance(values, neighbours, e, h, two_sided, np.empty(0))


def _enhance(
    values: np.ndarray, graph: Neighbours, e: float, h: float, two_sided: bool, scores: np.ndarray
) -> float:
    values, largest = graph.checked(values), 0.0
    for sign in (1.0, -1.0) if two_sided else (1.0,):
        nodes, heights = _descending(values, sign)
        levels = _cubes(heights) if h == 2 else heights.astype(float) ** (h + 1) / (h + 1)
        largest = max(
            largest, _sweep(nodes, levels, graph.indptr, graph.indices, graph.extent, float(e), sign, scores)
        )
    return largest


def _descending(values: np.ndarray, sign: float) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of one sign and their heights, from the highest."""
    if values.dtype == np.float32:
        # NumPy sorts integers several times faster than it finds an order.
        keys = _keys(values, values.view(np.uint32), np.float32(sign))
        keys.sort()
        nodes, bits = _unpack(keys)
        return nodes, bits.view(np.float32)
    nodes = np.flatnonzero(sign * values > 0)
    nodes = nodes[np.argsort(-sign * values[nodes])]
    return nodes.astype(np.uint32), sign * values[nodes]


@jit
def _keys(values: np.ndarray, bits: np.ndarray, sign: np.floating) -> np.ndarray:
    keys, count = np.empty(values.size, np.int64), 0
    for node in range(values.size):
        keys[np.uint32(count)] = (np.int64(bits[node] & 0x7FFFFFFF) << 32) | node
        count += sign * values[node] > 0
    return keys[:count]


@jit
def _unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nodes, bits = np.empty(keys.size, np.uint32), np.empty(keys.size, np.uint32)
    for step in range(keys.size):
        key = keys[np.uint64(keys.size - 1 - step)]
        nodes[step], bits[step] = key & 0xFFFFFFFF, key >> 32
    return nodes, bits


@jit
def _cubes(heights: np.ndarray) -> np.ndarray:
    levels = np.empty(heights.size)
    for step in range(heights.size):
        height = np.float64(heights[step])
        levels[step] = height * height * height * (1 / 3)
    return levels


@intrinsic
def _prefetch_intrinsic(_: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *(cgutils.int32_t(flag) for flag in (0, 3, 1))])

    return types.void(array, types.intp), generate


_prefetch: Any = _prefetch_intrinsic  # callers leave out the first argument


@leaf
def _lower(state: np.ndarray, cluster: Any, level: float) -> None:
    """Integrate a cluster's best score down to `level`."""
    if state[cluster, _LEVEL] > level:  # not so for ties, which may be infinite
        state[cluster, _SCORE] += state[cluster, _WEIGHT] * (state[cluster, _LEVEL] - level)
    state[cluster, _LEVEL] = level


@jit
def _sweep(
    nodes: np.ndarray,
    levels: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    extent: np.ndarray,
    e: float,
    sign: float,
    scores: np.ndarray,
) -> float:
    """Return the best score, and fill `scores` unless it is empty. A level is height^(h + 1) / (h + 1).

    Each peak starts a cluster, numbered from 1. `current` maps every such number straight to the cluster that
    now holds it, so that reading a node's neighbours takes no search and no branch. A merger renumbers the
    side with fewer peaks, which `ring` links. Unsigned indices spare Numba's check for negative ones.
    """
    u = np.uint32
    count = nodes.size
    joined = np.zeros(extent.size, u)
    current, ring, peaks = np.empty(count + 1, u), np.empty(count + 1, u), np.empty(count + 1, u)
    state = np.empty((count + 1, 4))
    recorded = count if scores.size else 0
    weights, absorbed, absorbed_at = np.empty(recorded), np.empty(recorded, u), np.empty(recorded, u)
    current[0] = n_clusters = n_mergers = 0

    for step in range(count):
        if step + 3 * _AHEAD < count:
            _prefetch(indptr, nodes[u(step + 3 * _AHEAD)])
            soon = nodes[u(step + 2 * _AHEAD)]
            _prefetch(indices, indptr[soon])
            _prefetch(indices, indptr[soon] + 5)
            _prefetch(extent, soon)
            _prefetch(joined, soon)
        node, level = nodes[step], levels[step]
        first, last = u(indptr[node]), u(indptr[node + u(1)])
        highest, lowest = u(0), u(0xFFFFFFFF)
        edge = first
        while edge != last:
            other = current[joined[u(indices[edge])]]
            highest, lowest = max(highest, other), min(lowest, u(other - u(1)))  # 0 wraps to the largest
            edge = u(edge + u(1))

        cluster = highest
        if cluster == 0:
            n_clusters += 1
            cluster = u(n_clusters)
            current[cluster], ring[cluster], peaks[cluster] = cluster, cluster, 1
            state[cluster, _EXTENT], state[cluster, _LEVEL], state[cluster, _SCORE] = 0.0, level, 0.0
        else:
            _lower(state, cluster, level)
            if u(lowest + u(1)) != highest:
                for each in range(first, last):
                    other = current[joined[u(indices[each])]]
                    if (other == 0) | (other == cluster):
                        continue
                    _lower(state, other, level)
                    if peaks[other] > peaks[cluster]:
                        cluster, other = other, cluster
                    member = other
                    for _ in range(peaks[other]):
                        current[member] = cluster
                        member = ring[member]
                    ring[cluster], ring[other] = ring[other], ring[cluster]
                    peaks[cluster] += peaks[other]
                    state[cluster, _EXTENT] += state[other, _EXTENT]
                    state[cluster, _SCORE] = max(state[cluster, _SCORE], state[other, _SCORE])
                    if recorded:
                        absorbed[n_mergers], absorbed_at[n_mergers] = other, step
                        n_mergers += 1

        joined[node] = cluster
        size = state[cluster, _EXTENT] + extent[node]
        weight = np.sqrt(size) if e == 0.5 else size if e == 1 else np.exp(e * np.log(max(size, 1e-300)))
        state[cluster, _EXTENT], state[cluster, _WEIGHT] = size, weight
        if recorded:
            weights[step] = weight

    best = 0.0
    for number in range(1, n_clusters + 1):
        if current[number] == number:
            _lower(state, number, 0.0)
            best = max(best, state[number, _SCORE])
        state[number, _SCORE] = 0.0

    # Back up from zero, so that small scores are sums of small terms and not differences of large ones.
    for step in range(recorded - 1, -1, -1):
        node, level = nodes[step], levels[step]
        cluster = joined[node]
        if level > state[cluster, _LEVEL]:
            state[cluster, _SCORE] += weights[step] * (level - state[cluster, _LEVEL])
        state[cluster, _LEVEL] = level
        scores[node] = sign * state[cluster, _SCORE]
        while n_mergers and absorbed_at[n_mergers - 1] == step:
            n_mergers -= 1
            state[absorbed[n_mergers], _SCORE] = state[cluster, _SCORE]
    return best
