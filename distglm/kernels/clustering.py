"""The small-sample theory of clustered errors: the CR2 adjustment and its degrees of freedom.

After Bell and McCaffrey (2002), with the approximate Hotelling test of Pustejovsky and Tipton (2018).
The basis q is (n_obs, rank) and orthonormal, with the rows of cluster g from starts[g] on.
"""

import numpy as np

from distglm.kernels.jit import jit, leaf
from distglm.kernels.own_basis import FULL_LEVERAGE
from distglm.kernels.triangular import add_scaled, dot

_SERIES_LEVERAGE = 0.3  # below this, a power series is quicker than an eigendecomposition
_SHARED = 2.0  # a cluster's effect, over the variance of its rows' own errors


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


@jit
def effective_df(q: np.ndarray, starts: np.ndarray, contrast: np.ndarray) -> tuple[float, float, float]:
    """The df of the Wishart matrix that is as variable as a (k, rank) contrast's CR2 covariance.

    For one row they are Satterthwaite's. Then come the share of them that is left, and the true variance over CR2's
    mean, if each cluster's errors share an effect. No matrix of clusters by clusters is formed.
    """
    (k, rank), adjusted = contrast.shape, adjust_clusters(q, starts, True)[0]
    unit = contrast.copy()
    for s in range(k):
        for t in list(range(s)) * 2:  # twice is enough for Gram-Schmidt
            add_scaled(-dot(unit[s], unit[t]), unit[t], unit[s])
        unit[s] /= np.sqrt(dot(unit[s], unit[s]))
    sums = np.zeros((starts.size - 1, rank))
    for g in range(len(sums)):
        for i in range(starts[g], starts[g + 1]):
            add_scaled(1.0, q[i], sums[g])
    if k > 1:  # principal axes, so that it does not matter how the hypothesis is written
        shared = np.dot(sums, unit.T)
        unit = np.dot(np.linalg.eigh(np.dot(shared.T, shared))[1].T, unit)
    # The estimate's moments follow from P_gh = [g = h] u_g'u_g - v_g'v_h, with v_g = q_g'u_g.
    v = np.zeros((starts.size - 1, k * rank))
    u = np.dot(adjusted, unit.T)
    variability = _within_clusters(q, u, starts, v, np.empty((k, k)))
    across = np.dot(v.T, v).reshape(k, rank, k, rank)
    for s, a, t, b in np.ndindex(k, rank, k, rank):
        variability += across[s, a, t, b] * (across[s, a, t, b] + across[t, a, s, b])
    left = inflation = 0.0
    for s in range(k):
        own = u[:, s].copy(), v[:, s * rank : (s + 1) * rank].copy(), sums, starts, unit[s].copy()
        df, ratio = _under_dependence(*own, _SHARED)
        usual = _under_dependence(*own, 0.0)[0] if k > 1 else 2 / variability
        left, inflation = left + df / usual / k, inflation + ratio / k
    return k * (k + 1) / variability, left, inflation


@jit
def _under_dependence(
    u: np.ndarray, v: np.ndarray, f: np.ndarray, starts: np.ndarray, unit: np.ndarray, tau: float
) -> tuple[float, float]:
    """Satterthwaite's df, and the true variance over CR2's mean, where clusters have effects of variance tau.

    With s_g and f_g the sums of u_g and q_g, the clusters' scores have the covariance
    [g = h] (u_g'u_g + tau s_g^2) + a_g'b_h, where a = [v, s f] and b = [v (tau f'f - I) - tau s f, -tau v].
    """
    (n_clusters, rank), true = v.shape, 1.0
    own = np.empty(n_clusters)
    a, b = np.zeros((n_clusters, 2 * rank)), np.zeros((n_clusters, 2 * rank))
    for g in range(n_clusters):
        scores, total = u[starts[g] : starts[g + 1]], 0.0
        for i in range(starts[g], starts[g + 1]):
            total += u[i]
        own[g] = dot(scores, scores) + tau * total**2
        true += tau * dot(f[g], unit) ** 2
        add_scaled(1.0, v[g], a[g])
        add_scaled(total, f[g], a[g, rank:])
    pulled, mean, squares = np.dot(v, np.dot(f.T, f)), 0.0, 0.0
    for g in range(n_clusters):
        for c in range(rank):
            b[g, c], b[g, rank + c] = tau * (pulled[g, c] - a[g, rank + c]) - v[g, c], -tau * v[g, c]
        shared = dot(a[g], b[g])
        mean, squares = mean + own[g] + shared, squares + own[g] * (own[g] + 2 * shared)
    across = np.dot(a.T, b)
    for c, d in np.ndindex(2 * rank, 2 * rank):
        squares += across[c, d] * across[d, c]
    return mean**2 / squares, true / mean


@leaf
def _within_clusters(
    q: np.ndarray, u: np.ndarray, starts: np.ndarray, v: np.ndarray, own: np.ndarray
) -> float:
    """Fill `v`, and return what the pairs g = h add to the variability beyond their v_g'v_g."""
    k, rank, total = u.shape[1], q.shape[1], 0.0
    for g in range(len(v)):
        own[:] = 0.0
        for i in range(starts[g], starts[g + 1]):
            for s in range(k):
                add_scaled(u[i, s], q[i], v[g, s * rank :])
                add_scaled(u[i, s], u[i], own[s])
        own_trace = projected_trace = 0.0
        for s in range(k):
            for t in range(k):
                projected = dot(v[g, s * rank : (s + 1) * rank], v[g, t * rank :])
                total += own[s, t] * (own[s, t] - 2 * projected)
                projected_trace += projected if s == t else 0.0
            own_trace += own[s, s]
        total += own_trace * (own_trace - 2 * projected_trace)
    return total


@jit
def cluster_rows(
    observed: np.ndarray, order: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The observed rows in `order`, which groups them by cluster, and where each cluster starts among them."""
    used, starts, count, n_clusters = (
        np.empty(order.size, np.uint64),
        np.empty(order.size + 1, np.int64),
        0,
        0,
    )
    for i in order:
        if observed[i]:
            if count == 0 or clusters[i] != clusters[used[count - 1]]:
                starts[n_clusters] = count
                n_clusters += 1
            used[count] = i
            count += 1
    starts[n_clusters] = count
    return used[:count], starts[: n_clusters + 1]
