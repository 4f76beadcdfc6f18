"""The small-sample theory of clustered errors: the CR2 adjustment and its degrees of freedom.

After Bell and McCaffrey (2002), with the approximate Hotelling test of Pustejovsky and Tipton (2018).
The basis q is (n_obs, rank) and orthonormal, with the rows of cluster g from starts[g] on.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.triangular import add_scaled, dot

FULL_LEVERAGE = 1 - 1e-9
_SERIES_LEVERAGE = 0.3  # below this, a power series is quicker than an eigendecomposition


@jit
def adjust_clusters(q: np.ndarray, starts: np.ndarray, adjust: bool) -> tuple[np.ndarray, np.ndarray]:
    """(I - H_gg)^-1/2 q_g for each cluster if `adjust`, and the directions that one cluster decides alone."""
    rank, out = q.shape[1], q.copy()
    alone, n_alone = np.empty((rank, rank)), 0
    hat, term = np.empty((rank, rank)), np.empty((2, rank, rank))
    for g in range(starts.size - 1):
        block, result = q[starts[g] : starts[g + 1]], out[starts[g] : starts[g + 1]]
        leverage = dot(block.ravel(), block.ravel())
        if leverage < FULL_LEVERAGE and not adjust:
            continue
        if leverage < _SERIES_LEVERAGE and len(block) <= rank:
            _inverse_root_series(block, leverage, hat, term, result)
            continue
        left, singular, right = np.linalg.svd(block, full_matrices=False)
        for k in range(singular.size):
            full = singular[k] ** 2 > FULL_LEVERAGE
            if full and n_alone < rank:
                alone[n_alone] = right[k]
                n_alone += 1
            change = (0.0 if full else 1 / np.sqrt(1 - singular[k] ** 2)) - 1
            for i in range(len(block) if adjust else 0):
                add_scaled(change * singular[k] * left[i, k], right[k], result[i])
    return out, alone[:n_alone]


@leaf
def _inverse_root_series(
    block: np.ndarray, leverage: float, hat: np.ndarray, term: np.ndarray, out: np.ndarray
) -> None:
    """Add ((I - H)^-1/2 - I) block to `out`, by the binomial series in Horner's form."""
    n = len(block)
    for i in range(n):
        for j in range(n):
            hat[i, j], term[0, i, j], term[1, i, j] = dot(block[i], block[j]), 0.0, 0.0
    for power in range(int(-33 / np.log(leverage)) + 1, 0, -1):
        for i in range(n):
            for j in range(n):
                product = hat[i, j]
                for k in range(n):
                    product += hat[i, k] * term[power % 2, k, j]
                term[1 - power % 2, i, j] = product * (1 - 0.5 / power)
    for i in range(n):
        for j in range(n):
            add_scaled(term[0, i, j], block[j], out[i])


def effective_df(q: np.ndarray, starts: np.ndarray, contrast: np.ndarray) -> float:
    """The df of the Wishart matrix that is as variable as a (k, rank) contrast's CR2 covariance.

    For one row they are Satterthwaite's. No matrix of clusters by clusters is formed.
    """
    k, rank = contrast.shape
    u = adjust_clusters(q, starts, True)[0] @ np.linalg.qr(contrast.T)[0]
    # The estimate's moments follow from P_gh = [g = h] u_g'u_g - v_g'v_h, with v_g = q_g'u_g.
    own, v = _cluster_products(u, u, starts), _cluster_products(u, q, starts)
    projected = v @ v.transpose(0, 2, 1)
    flat = v.reshape(len(v), k * rank)
    across = (flat.T @ flat).reshape(k, rank, k, rank)
    all_pairs = np.einsum("satb,tasb->", across, across) + np.square(across).sum()
    return k * (k + 1) / (all_pairs - _variability(projected) + _variability(own - projected))


def _variability(blocks: np.ndarray) -> float:
    return np.square(blocks).sum() + np.square(np.einsum("gss->g", blocks)).sum()


@jit
def _cluster_products(a: np.ndarray, b: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """a_g'b_g for each cluster."""
    out = np.zeros((starts.size - 1, a.shape[1], b.shape[1]))
    for g in range(len(out)):
        for i in range(starts[g], starts[g + 1]):
            for s in range(a.shape[1]):
                for t in range(b.shape[1]):
                    out[g, s, t] += a[i, s] * b[i, t]
    return out
