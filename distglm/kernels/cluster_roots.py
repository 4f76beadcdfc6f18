"""The CR2 adjustment (I - H_gg)^-1/2 q_g, where H_gg = q_g q_g' and q is (n_obs, rank) and orthonormal.

It equals q_g (I - q_g'q_g)^-1/2, so the smaller of the two products serves. Clusters are too small to vectorise
over, so each lane of a vector works on another one: entry (i, j) of a matrix starts at [i, j * LANES].
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.own_basis import FULL_LEVERAGE
from distglm.kernels.products import aligned_zeros
from distglm.kernels.triangular import add_scaled
from distglm.kernels.vectors import LANES, load, splat, store

_LARGEST_SIDE, _LENGTH = 64, 48  # of a block's short side, and of its long side at a time
_ITERATIONS = 12  # enough for a leverage of 0.995
_CONVERGED = 1e-8
_STEP = np.uint64(LANES)
_REST, _ROOT, _ONE, _TWO = range(4)


@jit
def adjust_clusters(q: np.ndarray, starts: np.ndarray, adjust: bool) -> tuple[np.ndarray, np.ndarray]:
    """The adjusted q if `adjust`, and the directions that one cluster decides alone."""
    rank, out = q.shape[1], q.copy()
    alone, n_alone, most = np.empty((rank, rank)), 0, 0
    for g in range(starts.size - 1):
        most = max(most, min(starts[g + 1] - starts[g], rank, _LARGEST_SIDE))
    work = aligned_zeros(4 * most, most * LANES).reshape(4, most, most * LANES)
    blocks, left_over = aligned_zeros(2 * most, (_LENGTH + 1) * LANES), np.empty((1, LANES))
    for first in range(0, starts.size - 1, LANES):
        edges = starts[first : first + LANES + 1]
        _iterate(q, edges, adjust, work, blocks, left_over, out)
        for lane in range(edges.size - 1):
            if left_over[0, lane] < _CONVERGED:
                continue
            left, singular, right = np.linalg.svd(q[edges[lane] : edges[lane + 1]], full_matrices=False)
            for k in range(singular.size):
                full = singular[k] ** 2 > FULL_LEVERAGE
                for c in range(rank if full and n_alone < rank else 0):
                    alone[n_alone, c] = right[k, c]
                n_alone += full and n_alone < rank
                change = (0.0 if full else 1 / np.sqrt(1 - singular[k] ** 2)) - 1
                for i in range(len(left) if adjust else 0):
                    add_scaled(change * singular[k] * left[i, k], right[k], out[edges[lane] + i])
    return out, alone[:n_alone]


@leaf
def _iterate(
    q: np.ndarray,
    edges: np.ndarray,
    adjust: bool,
    work: np.ndarray,
    blocks: np.ndarray,
    left_over: np.ndarray,
    out: np.ndarray,
) -> None:
    """Adjust the clusters between these edges, but for those whose `left_over` does not vanish."""
    rank, height = q.shape[1], 0
    for lane in range(edges.size - 1):
        height = max(height, edges[lane + 1] - edges[lane])
    side, length, tall = min(height, rank), max(height, rank), height > rank
    store(left_over, 0, 0, splat(1.0))
    if side > _LARGEST_SIDE:
        return
    block, result = blocks[:side], blocks[side : 2 * side]
    for start in range(0, length, _LENGTH):
        _gather(q, edges, tall, start, min(_LENGTH, length - start), block)
        _add_product(block, block, side, min(_LENGTH, length - start), 1.0 * (start > 0), work[_REST])
    _newton_schulz(work, side, left_over)
    for start in range(0, length if adjust else 0, _LENGTH):
        count = min(_LENGTH, length - start)
        if length > _LENGTH:
            _gather(q, edges, tall, start, count, block)
        for i in range(side):
            for j in range(0, count * LANES, LANES):
                total = splat(0.0)
                for k in range(side):
                    total = total + load(work[_ROOT], i, k * LANES) * load(block, k, j)
                store(result, i, j, total)
        for lane in range(edges.size - 1):
            top, n_rows, left, n_columns = _extent(edges, lane, tall, start, count, rank)
            for i in range(n_rows if left_over[0, lane] < _CONVERGED else np.uint64(0)):
                for c in range(n_columns):
                    a, b = (c, i) if tall else (i, c)
                    out[top + i, left + c] = result[a, b * _STEP + np.uint64(lane)]


@leaf
def _extent(edges: np.ndarray, lane: int, tall: bool, start: int, count: int, rank: int) -> tuple:
    """The first row, the rows, the first column and the columns of a stretch of a cluster's long side."""
    top, n_rows, left, n_columns = edges[lane], edges[lane + 1] - edges[lane], start, count
    if tall:
        top, n_rows, left, n_columns = top + start, max(min(n_rows - start, count), 0), 0, rank
    return np.uint64(top), np.uint64(n_rows), np.uint64(left), np.uint64(n_columns)


@leaf
def _gather(q: np.ndarray, edges: np.ndarray, tall: bool, start: int, count: int, block: np.ndarray) -> None:
    for i in range(len(block)):
        for j in range(count):
            store(block, i, j * LANES, splat(0.0))
    for lane in range(edges.size - 1):
        top, n_rows, left, n_columns = _extent(edges, lane, tall, start, count, q.shape[1])
        for i in range(n_rows):
            for c in range(n_columns):
                a, b = (c, i) if tall else (i, c)
                block[a, b * _STEP + np.uint64(lane)] = q[top + i, left + c]


@leaf
def _add_product(a: np.ndarray, b: np.ndarray, side: int, length: int, kept: float, out: np.ndarray) -> None:
    """out = kept * out + a b', which must be symmetric."""
    for i in range(side):
        for j in range(0, i + 1, 2):
            other = min(j + 1, i)
            one, two = splat(kept) * load(out, i, j * LANES), splat(kept) * load(out, i, other * LANES)
            for k in range(0, length * LANES, LANES):
                one, two = one + load(a, i, k) * load(b, j, k), two + load(a, i, k) * load(b, other, k)
            for column, total in ((j, one), (other, two)):
                store(out, i, column * LANES, total)
                store(out, column, i * LANES, total)


@leaf
def _newton_schulz(work: np.ndarray, side: int, left_over: np.ndarray) -> None:
    """From E = H and Z = I, keep Z (I - H) Z = I - E while E vanishes. The error left is the last trace, squared."""
    rest, root, one, two = work[_REST], work[_ROOT], work[_ONE], work[_TWO]
    for i in range(side):
        for j in range(side):
            store(root, i, j * LANES, splat(1.0 * (i == j)))
    for _ in range(_ITERATIONS):
        trace, unfinished = splat(0.0), 0
        _add_product(root, rest, side, side, 0.0, one)
        for i in range(side):
            trace = trace + load(rest, i, i * LANES)
            for j in range(0, side * LANES, LANES):
                store(root, i, j, load(root, i, j) + splat(0.5) * load(one, i, j))
        store(left_over, 0, 0, trace)
        for lane in range(LANES):
            unfinished += left_over[0, lane] >= _CONVERGED
        if not unfinished:
            return
        _add_product(rest, rest, side, side, 0.0, one)
        _add_product(one, rest, side, side, 0.0, two)
        for i in range(side):
            for j in range(0, side * LANES, LANES):
                store(rest, i, j, splat(0.75) * load(one, i, j) + splat(0.25) * load(two, i, j))
